"""Generates a scene from a seed: the road layout, the expert trajectory and the traffic."""

import dataclasses
import math
import operator
import random
from typing import NamedTuple

import numpy as np

from latentvla_jax.driving.camera import Camera
from latentvla_jax.driving.geometry import from_frame
from latentvla_jax.driving.scene import (
    COMMANDS,
    EGO_FRONT,
    PLAN_STEPS,
    STEP_SECONDS,
    EgoState,
    Lane,
    Scene,
    Track,
    TrafficLight,
)

# Road layouts for right-hand traffic: a two-way road with one bend, and a four-way junction.

LANE_WIDTH = 4.0
# Lateral offsets from the center of the ego lane, positive to the left.
RIGHT_EDGE = -2.75
LEFT_EDGE = LANE_WIDTH - RIGHT_EDGE
_DIVIDER_OFFSETS = (LANE_WIDTH / 2 - 0.2, LANE_WIDTH / 2 + 0.2)

JUNCTION_RADIUS = 10.0  # The distance from the center of a junction to each stop line.
_CORNER_CHAMFER = 4.0
_ROAD_START, _ROAD_END = -60.0, 120.0
_BEND_FRACTIONS = np.linspace(0.0, 1.0, 17)


@dataclasses.dataclass(frozen=True)
class RoadPath:
    """A straight segment, an arc between the distances `bend_start` and `bend_end`, and another straight segment.

    At distance 0 the path passes through the origin along the x axis. `bend_end` is not negative.
    """

    curvature: float = 0.0
    bend_start: float = 0.0
    bend_end: float = 0.0

    def compute_poses(self, distances: np.ndarray, offset: float = 0.0) -> np.ndarray:
        """Returns the poses [N, 3] at `distances` [N] along the path and `offset` to its left."""
        poses = np.zeros((len(distances), 3))
        if not self.curvature:
            poses[:, 0], poses[:, 1] = distances, offset
            return poses
        straight_length = max(self.bend_start, 0.0)
        arc_distances = np.minimum(np.maximum(distances, self.bend_start), self.bend_end)
        headings = self.curvature * (arc_distances - straight_length)
        center = straight_length + 1j / self.curvature
        points = center + np.exp(1j * headings) * (distances - arc_distances + 1j * (offset - 1 / self.curvature))
        poses[:, 0], poses[:, 1], poses[:, 2] = points.real, points.imag, headings
        return poses

    def compute_polyline(self, offset: float = 0.0) -> np.ndarray:
        """Returns the complete path as a polyline [N, 2], `offset` to its left."""
        fractions = _BEND_FRACTIONS if self.curvature else np.empty(0)
        bend = self.bend_start + (self.bend_end - self.bend_start) * fractions
        return self.compute_poses(np.concatenate([[_ROAD_START], bend, [_ROAD_END]]), offset)[:, :2]

    def compute_polygon(self, right: float, left: float) -> np.ndarray:
        """Returns the polygon [N, 2] between the lateral offsets `right` and `left`."""
        return np.concatenate([self.compute_polyline(right), self.compute_polyline(left)[::-1]])


@dataclasses.dataclass(frozen=True, eq=False)
class RoadLayout:
    """The map fields of a `Scene`, and the `path` that the ego follows along its `route`."""

    path: RoadPath
    route: Lane
    lanes: tuple[Lane, ...]
    drivable: tuple[np.ndarray, ...]
    markings: tuple[np.ndarray, ...]
    lights: tuple[TrafficLight, ...] = ()


def make_open_road(path: RoadPath) -> RoadLayout:
    """Returns a two-way road whose right lane follows `path`."""
    lanes = Lane(path.compute_polyline(), LANE_WIDTH), Lane(path.compute_polyline(LANE_WIDTH)[::-1], LANE_WIDTH)
    return RoadLayout(
        path,
        lanes[0],
        lanes,
        (path.compute_polygon(RIGHT_EDGE, LEFT_EDGE),),
        (path.compute_polygon(*_DIVIDER_OFFSETS),),
    )


def make_junction(stop_line: float, command: str, light: str) -> RoadLayout:
    """Returns a four-way junction whose stop line is `stop_line` meters ahead, with the route for `command`."""
    paths = {
        "MOVE FORWARD": RoadPath(),
        "TURN LEFT": _make_quarter_turn(stop_line, JUNCTION_RADIUS + LANE_WIDTH / 2),
        "TURN RIGHT": _make_quarter_turn(stop_line, -(JUNCTION_RADIUS - LANE_WIDTH / 2)),
    }
    routes = {name: Lane(path.compute_polyline(), LANE_WIDTH) for name, path in paths.items()}
    through_lanes, road, divider, corners = (shape + np.array([stop_line, 0.0]) for shape in _JUNCTION_GEOMETRY)
    lanes = (*routes.values(), *(Lane(line, LANE_WIDTH) for line in through_lanes[1:]))
    traffic_light = TrafficLight(
        light,
        box=np.array([stop_line + 1.0, RIGHT_EDGE - 2.0, 3.6, 1.0, 2.4, 2.4, 0.0]),
        stop_line=np.array([[stop_line, RIGHT_EDGE], [stop_line, LANE_WIDTH / 2]]),
    )
    drivable = road[0], road[1], corners.reshape(-1, 2)
    return RoadLayout(paths[command], routes[command], lanes, drivable, tuple(divider), (traffic_light,))


def compute_approach_pose(stop_line: float, arm: int) -> np.ndarray:
    """Returns the pose [3] on the stop line of a junction's `arm`: 0 is the ego's, 1 right, 2 opposite, 3 left."""
    center = np.array([stop_line + JUNCTION_RADIUS, LANE_WIDTH / 2, arm * math.pi / 2])
    return from_frame(np.array([-JUNCTION_RADIUS, -LANE_WIDTH / 2, 0.0]), center)


def _make_quarter_turn(start: float, signed_radius: float) -> RoadPath:
    return RoadPath(1 / signed_radius, start, start + abs(signed_radius) * math.pi / 2)


def _replicate_on_arms(*points: tuple[float, float]) -> np.ndarray:
    """Returns `points`, given relative to an arm's stop line, on all four arms [4, N, 2] of a junction at 0."""
    poses = np.pad(points, ((0, 0), (0, 1)))
    return np.stack([from_frame(poses, compute_approach_pose(0.0, arm))[:, :2] for arm in range(4)])


# All junctions are congruent, so the lanes, roads, dividers and chamfered corners are built once and translated.
_CHAMFER_START = JUNCTION_RADIUS - (LEFT_EDGE - RIGHT_EDGE) / 2 - _CORNER_CHAMFER
_JUNCTION_GEOMETRY = (
    _replicate_on_arms((-_ROAD_END, 0.0), (_ROAD_END, 0.0)),
    _replicate_on_arms(
        (-_ROAD_END, RIGHT_EDGE), (_ROAD_END, RIGHT_EDGE), (_ROAD_END, LEFT_EDGE), (-_ROAD_END, LEFT_EDGE)
    ),
    _replicate_on_arms(
        (-100.0, _DIVIDER_OFFSETS[0]),
        (0.0, _DIVIDER_OFFSETS[0]),
        (0.0, _DIVIDER_OFFSETS[1]),
        (-100.0, _DIVIDER_OFFSETS[1]),
    ),
    _replicate_on_arms((_CHAMFER_START, LEFT_EDGE), (_CHAMFER_START, RIGHT_EDGE)),
)


# The expert driver: the intelligent driver model (IDM) along a path, with a jerk limit.

CRUISE_SPEED = 10.0
_MAX_LATERAL_ACCELERATION = 2.5  # m/s^2
_MAX_ACCELERATION = 1.5
_COMFORTABLE_DECELERATION = 2.0
_MAX_DECELERATION = 3.8
_MAX_JERK = 4.0
_MIN_GAP = 1.0
_TIME_HEADWAY = 0.6  # seconds
_SUBSTEPS = 5


class Obstacle(NamedTuple):
    """A stop line or the rear of a vehicle, `gap` meters along the path from the ego's front bumper."""

    gap: float
    speed: float = 0.0


NO_OBSTACLE = Obstacle(math.inf)


def compute_speed_limit(path: RoadPath, distance: float) -> float:
    """Returns the target speed at `distance`: `CRUISE_SPEED`, or less in the bend and on the approach to it."""
    if not path.curvature or distance > path.bend_end:
        return CRUISE_SPEED
    distance_to_bend = max(path.bend_start - distance, 0.0)
    return min(
        math.sqrt(_MAX_LATERAL_ACCELERATION / abs(path.curvature) + _COMFORTABLE_DECELERATION * distance_to_bend),
        CRUISE_SPEED,
    )


def compute_max_initial_speed(path: RoadPath, obstacle: Obstacle) -> float:
    """Returns the highest initial speed from which the expert can slow down for the bend and `obstacle`."""
    # Solves v * reaction_time + v^2 / (2 * deceleration) = free_distance for the closing speed v.
    deceleration, reaction_time, free_distance = 3.2, 0.7, max(obstacle.gap - _MIN_GAP, 0.0)
    closing_speed = (
        math.sqrt((deceleration * reaction_time) ** 2 + 2 * deceleration * free_distance) - deceleration * reaction_time
    )
    return min(obstacle.speed + closing_speed, 1.15 * compute_speed_limit(path, 0.0), CRUISE_SPEED)


def plan_expert_trajectory(path: RoadPath, speed: float, obstacle: Obstacle = NO_OBSTACLE) -> np.ndarray:
    """Returns the plan [PLAN_STEPS, 3] from the origin, starting at `speed` with zero acceleration."""
    dt = STEP_SECONDS / _SUBSTEPS
    distance = acceleration = 0.0
    distances = []
    for step in range(PLAN_STEPS * _SUBSTEPS):
        gap = obstacle.gap + obstacle.speed * step * dt - distance
        # The front bumper enters a bend first, and the rear axle leaves it last.
        speed_limit = min(compute_speed_limit(path, distance + EGO_FRONT), compute_speed_limit(path, distance))
        target_acceleration = _compute_idm_acceleration(speed, speed_limit, gap, obstacle.speed)
        acceleration += min(max(target_acceleration - acceleration, -_MAX_JERK * dt), _MAX_JERK * dt)
        next_speed = max(speed + acceleration * dt, 0.0)
        distance += (speed + next_speed) / 2 * dt
        speed = next_speed
        distances.append(distance)
    return path.compute_poses(np.array(distances[_SUBSTEPS - 1 :: _SUBSTEPS]))


def _compute_idm_acceleration(speed: float, speed_limit: float, gap: float, obstacle_speed: float) -> float:
    braking_gap = speed * (speed - obstacle_speed) / (2 * math.sqrt(_MAX_ACCELERATION * _COMFORTABLE_DECELERATION))
    desired_gap = _MIN_GAP + max(speed * _TIME_HEADWAY + braking_gap, 0.0)
    return max(_MAX_ACCELERATION * (1 - (speed / speed_limit) ** 4 - (desired_gap / gap) ** 2), -_MAX_DECELERATION)


# The other agents. Each has a constant speed, and only the lead vehicle ever blocks the ego.

HISTORY_STEPS = 3
TRACK_TIMES = STEP_SECONDS * np.arange(-HISTORY_STEPS, PLAN_STEPS + 1)
TRACK_TIMES.setflags(write=False)  # Shared by all tracks.

_AGENT_SIZES = {"car": (4.5, 2.0, 1.6), "truck": (7.0, 2.4, 3.0), "pedestrian": (0.7, 0.7, 1.8)}
_TRUCK_SPEED = 3.0
_WALKING_SPEED = 1.3


class Agent(NamedTuple):
    """A track without an id. `poses` is [len(TRACK_TIMES), 3]."""

    category: str
    poses: np.ndarray
    parked: bool = False


def make_tracks(rng: random.Random, agents: list[Agent]) -> tuple[Track, ...]:
    """Returns tracks with consecutive ids from a random start, because the renderer selects colors by id."""
    first_id = int(rng.random() * 1000)
    return tuple(
        Track(first_id + index, agent.category, _AGENT_SIZES[agent.category], TRACK_TIMES, agent.poses, agent.parked)
        for index, agent in enumerate(agents)
    )


def sample_lead_vehicle(rng: random.Random, path: RoadPath) -> tuple[Agent, Obstacle]:
    """Samples a lead vehicle whose speed is evident from one frame: a stopped car, a slow truck or a cruising car."""
    candidates = [("car", 0.0), ("truck", _TRUCK_SPEED), ("car", compute_speed_limit(path, path.bend_start))]
    category, speed = rng.choices(candidates, weights=(6, 3, 1))[0]
    # A faster lead vehicle starts farther ahead, so that its history does not overlap that of a slower ego.
    gap = rng.uniform(4.0 + 0.6 * speed, 20.0)
    center = EGO_FRONT + gap + _AGENT_SIZES[category][0] / 2
    return Agent(category, _compute_agent_poses(path, center, speed)), Obstacle(gap, speed)


def sample_roadside_traffic(rng: random.Random, path: RoadPath) -> list[Agent]:
    """Samples oncoming cars, a parked car and a pedestrian, each independently."""
    agents = []
    oncoming_speed = -rng.uniform(4.0, 7.0)
    for min_distance in (5.0, 35.0):
        if rng.random() < 0.4:
            start = min_distance + rng.uniform(0.0, 22.0)
            agents.append(Agent("car", _compute_agent_poses(path, start, oncoming_speed, LANE_WIDTH)))
    if rng.random() < 0.3:
        agents.append(Agent("car", _compute_agent_poses(path, rng.uniform(-15.0, 35.0), 0.0, RIGHT_EDGE - 1.8), True))
    if rng.random() < 0.3:
        walking_speed = _WALKING_SPEED if rng.random() < 0.5 else -_WALKING_SPEED
        agents.append(
            Agent("pedestrian", _compute_agent_poses(path, rng.uniform(5.0, 25.0), walking_speed, LEFT_EDGE + 1.5))
        )
    return agents


def sample_junction_traffic(rng: random.Random, stop_line: float, command: str, light: str) -> list[Agent]:
    """Samples cars on the other three arms, which drive straight or wait, depending on `light`."""
    # The ego's left turn is protected: oncoming cars wait for it.
    green_arms = (1, 3) if light == "red" else () if command == "TURN LEFT" else (2,)
    agents = []
    for arm in (1, 2, 3):
        if rng.random() < 0.4:
            start, speed = (rng.uniform(-15.0, 10.0), 6.0) if arm in green_arms else (-4.0, 0.0)
            poses = from_frame(_compute_agent_poses(RoadPath(), start, speed), compute_approach_pose(stop_line, arm))
            agents.append(Agent("car", poses))
    return agents


def _compute_agent_poses(path: RoadPath, start: float, speed: float, offset: float = 0.0) -> np.ndarray:
    """Returns poses [len(TRACK_TIMES), 3] along `path`. A negative `speed` reverses the heading."""
    poses = path.compute_poses(start + speed * TRACK_TIMES, offset)
    if speed < 0:
        poses[:, 2] += np.pi
    return poses


# Scene sampling

# The cameras are high, wide and pitched down, so that bends and distances span many pixels of a small image.
CAMERAS = {
    name: Camera.from_mounting((1.0, 0.0, 5.0), math.radians(yaw), math.radians(22), math.radians(100), (128, 64))
    for name, yaw in {"front": 0, "left": 90, "right": -90, "back": 180}.items()
}


def make_scene(seed: int) -> Scene:
    """Returns the scene for a non-negative `seed`."""
    if seed < 0:
        raise ValueError(f"seed must not be negative, got {seed}.")
    # The stream of `random.Random` is stable across Python versions; NumPy does not guarantee that.
    rng = random.Random(operator.index(seed))
    return _sample_junction_scene(rng) if rng.random() < 0.3 else _sample_open_road_scene(rng)


def _sample_junction_scene(rng: random.Random) -> Scene:
    command = rng.choices(COMMANDS)[0]
    light = "red" if rng.random() < 0.5 else "green"
    stop_line = Obstacle(gap=rng.uniform(1.5, 20.0))
    layout = make_junction(EGO_FRONT + stop_line.gap, command, light)
    agents = sample_junction_traffic(rng, EGO_FRONT + stop_line.gap, command, light)
    # The ego can stop in time even if the light is green, so that its speed does not reveal the light's state.
    speed = _sample_speed(rng, layout.path, stop_line)
    return _build_scene(rng, layout, agents, command, speed, stop_line if light == "red" else NO_OBSTACLE)


def _sample_open_road_scene(rng: random.Random) -> Scene:
    path = RoadPath() if rng.random() < 0.12 else _sample_bend(rng)
    agents = sample_roadside_traffic(rng, path)
    obstacle = NO_OBSTACLE
    if rng.random() < 0.35:
        lead, obstacle = sample_lead_vehicle(rng, path)
        agents.append(lead)
    speed = _sample_speed(rng, path, obstacle)
    return _build_scene(rng, make_open_road(path), agents, "MOVE FORWARD", speed, obstacle)


def _sample_bend(rng: random.Random) -> RoadPath:
    curvature = rng.uniform(1 / 70, 1 / 20)
    start = rng.uniform(-15.0, 6.0)
    # The bend extends beyond the plan, so its end, which is barely visible, never affects the plan.
    return RoadPath(curvature if rng.random() < 0.5 else -curvature, start, max(start, 0.0) + 42.0)


def _sample_speed(rng: random.Random, path: RoadPath, obstacle: Obstacle) -> float:
    """Samples a multiple of 0.1 m/s, which a prompt with one decimal represents exactly."""
    return math.floor(10 * rng.uniform(0.45, 1.0) * compute_max_initial_speed(path, obstacle)) / 10


def _build_scene(
    rng: random.Random,
    layout: RoadLayout,
    agents: list[Agent],
    command: str,
    speed: float,
    obstacle: Obstacle,
) -> Scene:
    """Returns a scene with a history at constant `speed` and the expert's plan as its future."""
    path = layout.path
    history = path.compute_poses(speed * TRACK_TIMES[:HISTORY_STEPS])
    lateral_acceleration = speed**2 * path.curvature if path.bend_start < 0 else 0.0
    return Scene(
        ego=EgoState((speed, 0.0), (0.0, lateral_acceleration), tuple(map(tuple, history.tolist())), command),
        future=plan_expert_trajectory(path, speed, obstacle),
        cameras=dict(CAMERAS),
        tracks=make_tracks(rng, agents),
        lanes=layout.lanes,
        route=layout.route,
        drivable=layout.drivable,
        markings=layout.markings,
        lights=layout.lights,
    )
