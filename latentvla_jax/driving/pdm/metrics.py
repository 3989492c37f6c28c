"""Box geometry, and the PDM metrics for drivable area, progress, lane keeping, driving direction and comfort."""

import functools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy

from latentvla_jax.driving.pdm.chunking import (
    LazyGather,
    compute_bounds,
    concatenate_columns,
    expand_ranges,
    find_overlapping_bounds,
    map_in_chunks,
    reduce_segments,
)
from latentvla_jax.driving.pdm.scene import (
    AXLE_TO_CENTER,
    DT,
    EGO_CORNERS,
    HALF_LENGTH,
    HALF_WIDTH,
    STEPS,
    Area,
    Polygons,
    ScoringScene,
)
from latentvla_jax.driving.pdm.simulator import ROLLOUT_CHUNK_SIZE, Rollouts

# Oriented boxes. A frame is the rear axle's (x, y, cos, sin). All arrays broadcast.


class OrientedBox(NamedTuple):
    """An oriented box. A box of zero width is a line segment."""

    x: Any
    y: Any
    cos: Any
    sin: Any
    half_length: Any
    half_width: Any

    def to_ego_frame(self, frame: Any) -> "OrientedBox":
        x, y, cos, sin = frame
        dx, dy = self.x - x, self.y - y
        rotation = self.cos * cos + self.sin * sin, self.sin * cos - self.cos * sin
        return OrientedBox(dx * cos + dy * sin, dy * cos - dx * sin, *rotation, self.half_length, self.half_width)

    def intersects_ego(self, center: Any = AXLE_TO_CENTER, half_length: float = HALF_LENGTH) -> Any:
        """Returns whether this box touches or overlaps the ego-wide box at x = `center` with `half_length`.

        The defaults describe the ego's box. The result is False for NaN.
        """
        x, cos, sin = self.x - center, abs(self.cos), abs(self.sin)
        return (
            (abs(x) <= half_length + self.half_length * cos + self.half_width * sin)
            & (abs(self.y) <= HALF_WIDTH + self.half_length * sin + self.half_width * cos)
            & (abs(x * self.cos + self.y * self.sin) <= self.half_length + half_length * cos + HALF_WIDTH * sin)
            & (abs(self.y * self.cos - x * self.sin) <= self.half_width + half_length * sin + HALF_WIDTH * cos)
        )


def compute_ego_point(frame: Any, forward: Any, left: Any = 0.0) -> tuple[Any, Any]:
    """Returns the x and y of the point at (`forward`, `left`) in the ego's `frame`."""
    x, y, cos, sin = frame
    return x + forward * cos - left * sin, y + forward * sin + left * cos


def compute_swept_bounds(frames: np.ndarray, forward_shift: float | np.ndarray = 0.0) -> np.ndarray:
    """Returns bounds [N, 4] of the ego's boxes at `frames` [N, 4, STEPS], extended by `forward_shift` [N, STEPS]."""
    frame = frames.swapaxes(0, 1)
    end_offsets = AXLE_TO_CENTER - HALF_LENGTH, AXLE_TO_CENTER + HALF_LENGTH + forward_shift
    axis = np.concatenate([compute_ego_point(frame, end_offset) for end_offset in end_offsets], axis=-1)
    return compute_bounds(np.moveaxis(axis, 0, -1), HALF_WIDTH + 1e-6)


# Map occupancy

SceneGroups = Sequence[tuple[ScoringScene, slice]]  # Each scene, with the slice of its rollouts.

# Six points of the ego are tested against each polygon, and each result is one bit of a byte.
_EGO_TEST_POINTS = [*EGO_CORNERS.tolist(), (AXLE_TO_CENTER, 0.0), (0.0, 0.0)]
_CORNER_BITS, _CENTER_BIT, _AXLE_BIT = 0b1111, 1 << 4, 1 << 5
_EDGE_CHUNK_SIZE = 1024


class MapOccupancyFlags(NamedTuple):
    """Boolean flags, each [N, STEPS]."""

    off_road: np.ndarray
    in_multiple_lanes: np.ndarray
    off_route: np.ndarray
    center_in_intersection: np.ndarray
    axle_in_intersection: np.ndarray


class _PolygonPairs(NamedTuple):
    """The candidate (rollout, polygon) pairs, and the edges [E, 2, 2] of each pair that can affect a test."""

    rollout: np.ndarray
    label: np.ndarray
    pair_of_edge: np.ndarray
    edges: np.ndarray

    def map_edges(self, kernel: jax.stages.Wrapped, frames: np.ndarray) -> np.ndarray:
        return map_in_chunks(kernel, _EDGE_CHUNK_SIZE, LazyGather(frames, self.rollout[self.pair_of_edge]), self.edges)

    def reduce_edges(self, operation: np.ufunc, edge_values: np.ndarray) -> np.ndarray:
        return reduce_segments(operation, edge_values, self.pair_of_edge, len(self.rollout))

    def compute_contained_points(self, frames: np.ndarray) -> np.ndarray:
        """Returns the bits [pairs, STEPS] of the points strictly inside, whose rays cross an odd number of edges."""
        crossed, touched = self.map_edges(_cast_rays, frames)
        return self.reduce_edges(np.bitwise_xor, crossed) & ~self.reduce_edges(np.bitwise_or, touched)


def compute_map_occupancy(groups: SceneGroups, frames: np.ndarray, bounds: np.ndarray) -> MapOccupancyFlags:
    """Returns the flags of the rollouts `frames` [N, 4, STEPS], whose boxes stay within `bounds` [N, 4]."""
    pairs = _find_polygon_pairs([(scene.areas, scene.area_kinds, span) for scene, span in groups], bounds)
    contained = pairs.compute_contained_points(frames)

    def reduce_areas(area_type: Area, values: np.ndarray, operation: np.ufunc = np.bitwise_or) -> np.ndarray:
        is_selected = (pairs.label & area_type) != 0
        return reduce_segments(operation, values[is_selected], pairs.rollout[is_selected], len(frames))

    corners, intersections = contained & _CORNER_BITS, reduce_areas(Area.INTERSECTION, contained)
    lanes_entered = reduce_areas(Area.LANE, (corners != 0).astype(np.int32), np.add)
    return MapOccupancyFlags(
        off_road=reduce_areas(Area.DRIVABLE, corners) != _CORNER_BITS,
        in_multiple_lanes=(lanes_entered > 1) & ~reduce_areas(Area.LANE, corners == _CORNER_BITS),
        off_route=(reduce_areas(Area.ON_ROUTE, contained) & _CENTER_BIT) == 0,
        center_in_intersection=(intersections & _CENTER_BIT) != 0,
        axle_in_intersection=(intersections & _AXLE_BIT) != 0,
    )


def detect_red_light_violations(groups: SceneGroups, frames: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    """Returns whether [N, STEPS] the ego's box intersects the boundary of a red light's area or is inside it."""
    pairs = _find_polygon_pairs([(scene.lights, scene.red, span) for scene, span in groups], bounds)
    intersects = pairs.reduce_edges(np.bitwise_or, pairs.map_edges(_intersect_edges_with_ego, frames)) | (
        pairs.compute_contained_points(frames) != 0
    )
    return reduce_segments(np.bitwise_or, intersects & pairs.label, pairs.rollout, len(frames))


def _find_polygon_pairs(maps: Sequence[tuple[Polygons, np.ndarray, slice]], bounds: np.ndarray) -> _PolygonPairs:
    scene_columns, count = [], 0
    for (vertices, is_edge, starts), labels, span in maps:
        lengths = np.diff(starts)
        non_empty = np.flatnonzero(lengths)
        extents = np.hstack([extreme.reduceat(vertices, starts[non_empty]) for extreme in (np.minimum, np.maximum)])
        rollout, candidates = find_overlapping_bounds(bounds[span], extents)
        rollout, polygon = rollout + span.start, non_empty[candidates]
        pair, vertex = expand_ranges(starts[polygon], lengths[polygon] - 1)
        # Rays point in the +x direction, so they never cross an edge that is entirely behind or beside a rollout.
        (x, y), (low_x, low_y, _, high_y) = vertices.T, bounds[rollout].T
        y0, y1 = y[vertex], y[vertex + 1]
        is_candidate = (np.maximum(y0, y1) >= low_y[pair]) & (np.minimum(y0, y1) <= high_y[pair]) & is_edge[vertex]
        pair, vertex = pair[is_candidate], vertex[is_candidate]
        is_candidate = np.maximum(x[vertex], x[vertex + 1]) >= low_x[pair]
        scene_columns.append(
            (rollout, labels[polygon], count + pair[is_candidate], vertices[vertex[is_candidate, None] + (0, 1)])
        )
        count += len(rollout)
    return _PolygonPairs(*concatenate_columns(scene_columns))


@jax.jit
def _cast_rays(frames: jax.Array, edges: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the bits [E, STEPS] of the points whose +x ray crosses each edge, and of those that lie on the edge."""
    (x0, y0), (x1, y1) = edges.transpose(1, 2, 0)[..., None]
    crossed, touched = [], []
    for bit, offset in enumerate(_EGO_TEST_POINTS):
        x, y = compute_ego_point(frames.swapaxes(0, 1), *offset)
        # The products are compared, not subtracted: a fused multiply-add would round only one of them.
        left, right = (x1 - x0) * (y - y0), (y1 - y0) * (x - x0)
        crosses = ((y0 > y) != (y1 > y)) & ((left > right) == (y1 > y0))
        touches = (left == right) & ((x - x0) * (x - x1) <= 0) & ((y - y0) * (y - y1) <= 0)
        crossed.append(jnp.where(crosses, 1 << bit, 0))
        touched.append(jnp.where(touches, 1 << bit, 0))
    return _pack_bits(crossed), _pack_bits(touched)


def _pack_bits(bits: list[jax.Array]) -> jax.Array:
    return functools.reduce(operator.or_, bits).astype(jnp.uint8)


@jax.jit
def _intersect_edges_with_ego(frames: jax.Array, edges: jax.Array) -> jax.Array:
    (x0, y0), (x1, y1) = edges.transpose(1, 2, 0)[..., None]
    heading = jnp.arctan2(y1 - y0, x1 - x0)
    edge = OrientedBox(
        (x0 + x1) / 2, (y0 + y1) / 2, jnp.cos(heading), jnp.sin(heading), jnp.hypot(x1 - x0, y1 - y0) / 2, 0.0
    )
    return edge.to_ego_frame(frames.swapaxes(0, 1)).intersects_ego()


# Progress, lane keeping and driving direction

_SEGMENTS_PER_BLOCK = 64  # Centerline segments in one row of a kernel's input.
_ROUTE_CHUNK_SIZE = 512
_LANE_TOLERANCE = 0.5
_MAX_DEVIATION_STEPS = 20  # Consecutive steps outside the lane at which LK becomes 0.
_DIRECTION_WINDOW = 10  # Steps before the current one.


class RouteMetrics:
    """The centerlines of scenes, split into equal blocks, and the paths [N, STEPS, 2] of the ego's center."""

    def __init__(self, groups: SceneGroups, frames: np.ndarray) -> None:
        self.centers = np.stack(compute_ego_point(frames.swapaxes(0, 1), AXLE_TO_CENTER), axis=-1)
        scene_columns, count = [], 0
        for scene, span in groups:
            line = scene.centreline
            arc_lengths = np.append(0.0, np.hypot(*np.diff(line, axis=0).T).cumsum())
            index = np.minimum(
                np.arange(0, len(line) - 1, _SEGMENTS_PER_BLOCK)[:, None] + np.arange(_SEGMENTS_PER_BLOCK + 1),
                len(line) - 1,
            )
            rollout, block_index = np.divmod(np.arange((span.stop - span.start) * len(index)), len(index))
            scene_columns.append((span.start + rollout, count + block_index, line[index], arc_lengths[index]))
            count += len(index)
        self._rollout, self._block_index, self._blocks, self._arc_lengths = concatenate_columns(scene_columns)

    def compute_progress(self) -> np.ndarray:
        """Returns the meters [N] along the route from the first center to the last, or 0 if that is negative."""
        endpoints, block_index = LazyGather(self.centers[:, [0, -1]], self._rollout), self._block_index
        squared_distances, arc_lengths = map_in_chunks(
            _project_on_blocks,
            _ROUTE_CHUNK_SIZE,
            endpoints,
            LazyGather(self._blocks, block_index),
            LazyGather(self._arc_lengths, block_index),
        )
        is_nearest = squared_distances == self._reduce_min(squared_distances)[self._rollout]
        first, last = self._reduce_min(np.where(is_nearest, arc_lengths, np.inf)).T
        return np.maximum(last - first, 0.0)

    def compute_lane_keeping(self, in_intersection: np.ndarray) -> np.ndarray:
        """Returns LK [N]."""
        paths = compute_bounds(self.centers, _LANE_TOLERANCE)[self._rollout]
        blocks = compute_bounds(self._blocks)[self._block_index]
        is_candidate = (paths[:, :2] <= blocks[:, 2:]).all(axis=1) & (blocks[:, :2] <= paths[:, 2:]).all(axis=1)
        rollout, block_index = self._rollout[is_candidate], self._block_index[is_candidate]
        is_near_line = map_in_chunks(
            _is_near_line, ROLLOUT_CHUNK_SIZE, LazyGather(self.centers, rollout), LazyGather(self._blocks, block_index)
        )
        in_lane = reduce_segments(np.bitwise_or, is_near_line, rollout, len(self.centers))
        return map_in_chunks(_score_lane_keeping, ROLLOUT_CHUNK_SIZE, in_lane, in_intersection)

    def compute_wrong_way(self, oncoming: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the meters [N, STEPS] driven in each `oncoming` step, and DDC [N]."""
        return map_in_chunks(_score_wrong_way, ROLLOUT_CHUNK_SIZE, self.centers, oncoming)

    def _reduce_min(self, values: np.ndarray) -> np.ndarray:
        return reduce_segments(np.minimum, values, self._rollout, len(self.centers))


def compute_direction_score(meters: Any) -> Any:
    """Returns DDC for the maximum `meters` driven against traffic in any window."""
    return 0.5 * (meters < 2.0) + 0.5 * (meters < 6.0)


def _project_on_segments(points: jax.Array, blocks: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the squared distances [R, K, segments] of `points` [R, K, 2], and their fractions along each segment."""
    x, y = (points[..., axis, None] - blocks[:, None, :-1, axis] for axis in range(2))
    dx, dy = (jnp.diff(blocks[:, None, :, axis]) for axis in range(2))
    fraction = jnp.clip((x * dx + y * dy) / jnp.maximum(dx**2 + dy**2, 1e-300), 0.0, 1.0)
    return (x - fraction * dx) ** 2 + (y - fraction * dy) ** 2, fraction


@jax.jit
def _project_on_blocks(points: jax.Array, blocks: jax.Array, arc_lengths: jax.Array) -> tuple[jax.Array, jax.Array]:
    squared_distances, fraction = _project_on_segments(points, blocks)
    positions = arc_lengths[:, None, :-1] + fraction * jnp.diff(arc_lengths[:, None])
    nearest = squared_distances.argmin(axis=-1, keepdims=True)
    return squared_distances.min(axis=-1), jnp.take_along_axis(positions, nearest, axis=-1)[..., 0]


@jax.jit
def _is_near_line(points: jax.Array, blocks: jax.Array) -> jax.Array:
    return (_project_on_segments(points, blocks)[0] <= _LANE_TOLERANCE**2).any(axis=-1)


@jax.jit
def _score_lane_keeping(in_lane: jax.Array, in_intersection: jax.Array) -> jax.Array:
    """Returns LK. Steps in an intersection neither increment nor reset the count of consecutive deviations."""
    deviation_count = jnp.cumsum(~in_lane & ~in_intersection, axis=1)
    count_at_last_reset = jax.lax.cummax(jnp.where(in_lane & ~in_intersection, deviation_count, 0), axis=1)
    return ((deviation_count - count_at_last_reset).max(axis=1) < _MAX_DEVIATION_STEPS).astype(float)


@jax.jit
def _score_wrong_way(centers: jax.Array, oncoming: jax.Array) -> tuple[jax.Array, jax.Array]:
    meters = oncoming * jnp.linalg.norm(jnp.diff(centers, axis=1, prepend=centers[:, :1]), axis=-1)
    windows = np.triu(np.tril(np.ones((STEPS, STEPS))), -_DIRECTION_WINDOW)
    return meters, compute_direction_score((meters @ windows.T).max(axis=1))


# The comfort metrics: bounds on filtered accelerations, jerks and yaw rates. Signals are [N, samples].

_MAX_RMS_DIFFERENCES = (0.7, 0.5, 0.1, 0.1)  # Of acceleration, jerk, yaw rate and yaw acceleration.


@functools.cache
def make_savitzky_golay_matrix(samples: int, window: int, order: int, derivative: int) -> np.ndarray:
    """Returns the Savitzky-Golay filter of the official scorer as a matrix [samples, samples]."""
    return scipy.signal.savgol_filter(np.eye(samples), window, order, derivative, DT, axis=0)


def compute_comfort(rollouts: Rollouts) -> np.ndarray:
    """Returns v1's comfort score [N]."""
    return map_in_chunks(_compute_comfort_v1, ROLLOUT_CHUNK_SIZE, rollouts.heading, rollouts.ax, rollouts.ay)


def compute_history_comfort(rollouts: Rollouts, pasts: list[np.ndarray]) -> np.ndarray:
    """Returns HC [N]: the comfort of the box center over each rollout's past [H, 3] and its simulated states."""
    center_ax = rollouts.ax + AXLE_TO_CENTER * (rollouts.yaw_rate**2 + rollouts.yaw_acceleration)
    simulated = np.stack([rollouts.heading, rollouts.ax, rollouts.ay, center_ax], axis=-1)
    lengths, scores = np.array([len(past) for past in pasts]), np.empty(len(pasts))
    for length in np.unique(lengths):
        indices = np.flatnonzero(lengths == length)
        # Logs have no yaw rate, so the past ax is not shifted to the center.
        past = np.stack([pasts[index] for index in indices])[..., [0, 1, 2, 1]]
        scores[indices] = map_in_chunks(
            _compute_comfort_v2, ROLLOUT_CHUNK_SIZE, *np.hstack([past, simulated[indices]]).transpose(2, 0, 1)
        )
    return scores


def compute_two_frame_comfort(rollouts: Rollouts, previous_rollouts: Rollouts, shifts: np.ndarray) -> np.ndarray:
    """Returns EC [N]: whether each rollout is consistent with one that started `shifts` [N] steps earlier.

    Only the steps that both rollouts cover are compared.
    """
    current, previous = (
        np.stack([states.heading, np.hypot(states.ax, states.ay)], axis=1) for states in (rollouts, previous_rollouts)
    )
    scores = np.empty(len(shifts))
    for shift in np.unique(shifts):
        indices = shifts == shift
        scores[indices] = map_in_chunks(
            _is_consistent, ROLLOUT_CHUNK_SIZE, current[indices, :, : STEPS - shift], previous[indices, :, shift:]
        )
    return scores


def _apply_filter(signal: jax.Array, window: int, order: int = 2, derivative: int = 0) -> jax.Array:
    return jnp.round(signal @ make_savitzky_golay_matrix(signal.shape[1], window, order, derivative).T, 8)


def _is_comfortable(
    heading: jax.Array, ax: jax.Array, ay: jax.Array, longitudinal: jax.Array, *, smoothing: int, jerk_window: int
) -> jax.Array:
    bounded = [
        (-4.05, _apply_filter(longitudinal, smoothing), 2.40),
        (-4.89, _apply_filter(ay, smoothing), 4.89),
        (-8.37, _apply_filter(_apply_filter(jnp.hypot(ax, ay), 8), jerk_window, derivative=1), 8.37),
        (-4.13, _apply_filter(_apply_filter(longitudinal, 8), jerk_window, derivative=1), 4.13),
        (-0.95, _apply_filter(heading, 5, derivative=1), 0.95),
        (-1.93, _apply_filter(heading, 5, order=3, derivative=2), 1.93),
    ]
    return jnp.stack([(low < signal) & (signal < high) for low, signal, high in bounded]).all((0, 2)).astype(float)


@jax.jit
def _compute_comfort_v1(heading: jax.Array, ax: jax.Array, ay: jax.Array) -> jax.Array:
    return _is_comfortable(heading, ax, ay, ax, smoothing=STEPS, jerk_window=STEPS)


_compute_comfort_v2 = jax.jit(functools.partial(_is_comfortable, smoothing=8, jerk_window=15))


@jax.jit
def _is_consistent(current: jax.Array, previous: jax.Array) -> jax.Array:
    def compute_features(signals: jax.Array) -> jax.Array:
        heading, acceleration = signals[:, 0], _apply_filter(signals[:, 1], 8)
        yaw_derivatives = _apply_filter(heading, 5, derivative=1), _apply_filter(heading, 5, derivative=2)
        return jnp.stack([acceleration, _apply_filter(acceleration, 15, derivative=1), *yaw_derivatives], axis=1)

    rms_differences = jnp.sqrt(jnp.mean((compute_features(current) - compute_features(previous)) ** 2, axis=-1))
    return (rms_differences <= np.array(_MAX_RMS_DIFFERENCES)).all(axis=1).astype(float)
