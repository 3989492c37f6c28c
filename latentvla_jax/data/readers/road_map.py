"""Annotates scenes from a road map with road edges, lanes, the route and its red lights."""

import dataclasses
import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import shapely

from latentvla_jax.driving.geometry import locate_on_line, make_yaw_matrix, wrap_angle
from latentvla_jax.driving.scene import Lane, Scene, TrafficLight
from latentvla_jax.utils.arguments import check_instance, check_items, to_numeric_array

# All values are in meters, except `_START_HEADING` (radians).
_MAP_RADIUS = 50.0  # Radius of a scene's edges and lanes, and length of the route beyond the plan's end.
_LANE_WIDTH = 3.5
_GAP_TOLERANCE = 0.1  # Gaps this narrow between adjacent polygons are closed, because they are not road edges.
_SIMPLIFY_TOLERANCE = 0.02
_START_OFFSET, _START_MARGIN, _START_HEADING = 2.5, 0.5, 0.8
_LIGHT_RANGE = 40.0
_TIE_TOLERANCE = 0.25

_EDGE_VERTICES = 16
_MAX_ROUTES, _MAX_ROUTE_LANES = 64, 64


class MapLane(NamedTuple):
    """`centreline` [N, 2] runs in the direction of travel. `group` is what a `Frame.route` lists."""

    centreline: np.ndarray
    successors: Sequence[str] = ()
    group: str = ""


class RoadMap:
    """The road is the union of the Shapely polygons `drivable`. Everything is in the frames' world coordinates."""

    def __init__(self, drivable: Sequence[Any], lanes: Mapping[str, MapLane] | None = None) -> None:
        check_items("drivable", drivable, shapely.Geometry, "a Shapely polygon")
        check_instance("lanes", lanes, Mapping | None, "a dict from lane id to MapLane")
        for name, lane in (lanes or {}).items():
            check_instance(f"lanes[{name!r}]", lane, MapLane, "a MapLane")
            to_numeric_array(f"lanes[{name!r}].centreline", lane.centreline, "an array of points [N, 2]")
        dilated = shapely.buffer(shapely.make_valid(list(drivable)), _GAP_TOLERANCE, join_style="mitre")
        road = shapely.buffer(shapely.union_all(dilated), -_GAP_TOLERANCE, join_style="mitre")
        rings = [shapely.get_coordinates(ring) for ring in shapely.get_rings(shapely.get_parts(road))]
        # A city's outline is one long ring. Split it so that a scene includes only the nearby segments.
        self._edges = [
            ring[start : start + _EDGE_VERTICES + 1]
            for ring in map(_simplify_line, rings)
            for start in range(0, len(ring) - 1, _EDGE_VERTICES)
        ]
        simplified_lanes = {
            name: lane._replace(centreline=_simplify_line(lane.centreline)) for name, lane in (lanes or {}).items()
        }
        self._lanes = {name: lane for name, lane in simplified_lanes.items() if len(lane.centreline) > 1}
        self._lane_names = list(self._lanes)
        lines = [shapely.LineString(lane.centreline) for lane in self._lanes.values()]
        self._lengths = {name: line.length for name, line in zip(self._lanes, lines, strict=True)}
        self._edge_tree = shapely.STRtree([shapely.LineString(edge) for edge in self._edges])
        self._lane_tree = shapely.STRtree(lines)

    def annotate(self, scene: Scene, pose: np.ndarray, groups: Collection[str], red_lanes: Collection[str]) -> Scene:
        """Returns `scene` with the map elements around the ego's world `pose`."""
        edges = (self._edges[index] for index in _query_nearby(self._edge_tree, pose, _MAP_RADIUS))
        lanes = (self._lanes[self._lane_names[index]] for index in _query_nearby(self._lane_tree, pose, _MAP_RADIUS))
        scene = dataclasses.replace(
            scene,
            edges=tuple(_to_ego_frame(edge, pose) for edge in edges),
            lanes=tuple(Lane(_to_ego_frame(lane.centreline, pose), _LANE_WIDTH) for lane in lanes),
        )
        names = self._select_route(pose, scene.future, groups)
        if not names:
            return scene
        line = self._join_centerlines(names, pose)
        lights = (
            _make_red_light(_to_ego_frame(self._lanes[name].centreline, pose), line)
            for name in names
            if name in red_lanes
        )
        return dataclasses.replace(scene, route=Lane(line, _LANE_WIDTH), lights=tuple(filter(None, lights)))

    def _select_route(self, pose: np.ndarray, future: np.ndarray, groups: Collection[str]) -> tuple[str, ...]:
        """Returns the lane sequence from the ego's lane that is closest to `future`. Ties prefer lanes in `groups`."""
        route_length = _MAP_RADIUS + np.linalg.norm(np.diff(future[:, :2], axis=0, prepend=0), axis=1).sum()
        routes = [
            route
            for name, length_behind in self._find_start_lanes(pose)
            for route in itertools.islice(self._enumerate_routes((name,), length_behind + route_length), _MAX_ROUTES)
        ]
        if not routes:
            return ()
        lines = [self._join_centerlines(route, pose) for route in routes]
        offsets = [np.abs(locate_on_line(future[:, :2], line)[1]).mean() for line in lines]

        def get_rank(index: int) -> tuple[int, float]:
            on_route = [self._lanes[name].group in groups for name in routes[index]]
            off_route_count = len(on_route) - [*on_route, False].index(False)
            dx, dy = lines[index][-1] - lines[index][-2]
            return off_route_count if groups else 0, abs(np.arctan2(dy, dx))

        return routes[min((i for i, x in enumerate(offsets) if x <= min(offsets) + _TIE_TOLERANCE), key=get_rank)]

    def _find_start_lanes(self, pose: np.ndarray) -> list[tuple[str, float]]:
        """Returns (name, length behind the ego) of each candidate ego lane. Lanes overlap in intersections."""
        candidates = []
        for name in (self._lane_names[index] for index in _query_nearby(self._lane_tree, pose, _START_OFFSET)):
            (arc_length,), (offset,), (heading,) = locate_on_line(pose[None, :2], self._lanes[name].centreline)
            if abs(wrap_angle(heading - pose[2])) < _START_HEADING:
                candidates.append((abs(offset), name, arc_length))
        return [
            (name, arc_length)
            for offset, name, arc_length in candidates
            if offset <= min(candidates)[0] + _START_MARGIN
        ]

    def _enumerate_routes(self, chain: tuple[str, ...], length: float) -> Iterator[tuple[str, ...]]:
        length -= self._lengths[chain[-1]]
        successors = [name for name in self._lanes[chain[-1]].successors if name in self._lanes and name not in chain]
        if length <= 0 or not successors or len(chain) == _MAX_ROUTE_LANES:
            yield chain
            return
        for name in successors:
            yield from self._enumerate_routes((*chain, name), length)

    def _join_centerlines(self, names: Sequence[str], pose: np.ndarray) -> np.ndarray:
        """Returns the concatenated centerlines of the lanes `names` in the ego frame.

        The line is extended straight ahead, so that the map's boundary is not mistaken for a lane change.
        """
        line = _to_ego_frame(_simplify_line(np.concatenate([self._lanes[name].centreline for name in names])), pose)
        direction = line[-1] - line[-2]
        return np.vstack([line, line[-1] + direction * (2 * _MAP_RADIUS / np.linalg.norm(direction))])


def _query_nearby(tree: shapely.STRtree, pose: np.ndarray, distance: float) -> list[int]:
    return sorted(tree.query(shapely.Point(pose[:2]), "dwithin", distance).tolist())


def _simplify_line(line: np.ndarray) -> np.ndarray:
    """Returns `line` [N, 2] with fewer vertices and no consecutive duplicates."""
    points = shapely.get_coordinates(shapely.LineString(line).simplify(_SIMPLIFY_TOLERANCE))
    return points[np.append(True, np.diff(points, axis=0).any(axis=1))]


def _to_ego_frame(points: np.ndarray, pose: np.ndarray) -> np.ndarray:
    return (points - pose[:2]) @ make_yaw_matrix(pose[2])[:2, :2]


def _make_red_light(lane: np.ndarray, route: np.ndarray) -> TrafficLight | None:
    """Returns the light at the start of `lane`, or None if it is behind the ego or beyond `_LIGHT_RANGE`.

    Maps do not locate the lamp, so its box has size zero.
    """
    (ego, start), _, (_, heading) = locate_on_line(np.array([(0.0, 0.0), lane[0]]), route)
    if not 0 < start - ego < _LIGHT_RANGE:
        return None
    left = np.array([-np.sin(heading), np.cos(heading)]) * _LANE_WIDTH / 2
    return TrafficLight("red", np.array([*lane[0], 0, 0, 0, 0, heading]), np.array([lane[0] - left, lane[0] + left]))
