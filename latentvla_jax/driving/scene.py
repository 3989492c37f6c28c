"""The ego state, plans and annotated scenes.

All coordinates are in the ego frame at time 0, whose origin is the rear axle. A plan is an array [steps, 3] of
(x, y, heading), without the current pose.
"""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from latentvla_jax.driving.camera import Camera
from latentvla_jax.driving.geometry import interpolate_pose
from latentvla_jax.utils.arguments import check_instance, to_numeric_array

COMMANDS = ("MOVE FORWARD", "TURN LEFT", "TURN RIGHT")
STEP_SECONDS = 0.5
PLAN_STEPS = 8
STATIONARY_SPEED = 0.5  # m/s
MAX_COORDINATE = 1e6  # Larger than any road or image coordinate, and far too small for a squared distance to overflow.

# The dimensions of NAVSIM's vehicle, in meters from the rear axle.
EGO_FRONT = 4.049
EGO_REAR = 1.127
EGO_WIDTH = 2.297


@dataclasses.dataclass(frozen=True)
class EgoState:
    """Motion in the ego frame: x forward, y left, in meters, seconds and radians.

    Attributes:
        velocity: (vx, vy).
        acceleration: (ax, ay).
        history: past poses (x, y, heading), oldest first, excluding the current pose.
        command: one of `COMMANDS`.
        history_velocities, history_accelerations: the (x, y) values at each pose of `history`, in that pose's frame.
            Only the Impromptu prompt reads them, and it estimates them from `history` if they are empty.
    """

    velocity: Sequence[float]
    acceleration: Sequence[float] = (0.0, 0.0)
    history: Sequence[Sequence[float]] = ()
    command: str = "MOVE FORWARD"
    history_velocities: Sequence[Sequence[float]] = ()
    history_accelerations: Sequence[Sequence[float]] = ()

    def __post_init__(self) -> None:
        to_numeric_array("velocity", self.velocity, "2 numbers (vx, vy)", (2,))
        to_numeric_array("acceleration", self.acceleration, "2 numbers (ax, ay)", (2,))
        to_numeric_array("history", self.history, "a list of poses (x, y, heading)", (-1, 3))
        for name in ("history_velocities", "history_accelerations"):
            to_numeric_array(name, getattr(self, name), "a list of (x, y) values", (-1, 2))
        check_instance("command", self.command, str, f"one of {', '.join(COMMANDS)}")


def plan_constant_velocity(ego: EgoState, steps: int = PLAN_STEPS, dt: float = STEP_SECONDS) -> np.ndarray:
    """Returns the plan [steps, 3] that keeps the current velocity and heading."""
    return np.outer(dt * np.arange(1, steps + 1), (ego.velocity[0], ego.velocity[1], 0.0))


def compute_waypoint_distances(plans: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Returns the xy distance [..., steps] between the waypoints of `plans` and `targets` [..., steps, 2 or 3]."""
    plans, targets = np.asarray(plans), np.asarray(targets)
    if plans.shape[-2] != targets.shape[-2]:
        raise ValueError(f"plans have {plans.shape[-2]} waypoints, but targets have {targets.shape[-2]}.")
    return np.linalg.norm(plans[..., :2] - targets[..., :2], axis=-1)


def prepend_origin(waypoints: np.ndarray) -> np.ndarray:
    """Returns the xy path [1 + points, 2] of `waypoints`, with the origin prepended."""
    return np.vstack([(0.0, 0.0), waypoints[:, :2]])


def is_plan_in_range(plans: np.ndarray) -> np.ndarray:
    """Returns whether all values of each of `plans` [..., points, dims] have a magnitude below `MAX_COORDINATE`."""
    return (np.abs(plans) < MAX_COORDINATE).all(axis=(-1, -2))


def get_plan_error(waypoints: np.ndarray | None, shape: tuple[int, ...]) -> str:
    """Returns the reason why `waypoints` is not a valid plan of `shape`, or "" if it is valid."""
    if waypoints is None:
        return "no waypoints could be parsed"
    if np.shape(waypoints) != shape:
        actual, expected = (" x ".join(map(str, dims)) for dims in (np.shape(waypoints), shape))
        return f"waypoints have shape {actual}, expected {expected}"
    return "" if is_plan_in_range(waypoints) else "a waypoint coordinate is out of range"


@dataclasses.dataclass(frozen=True, eq=False)
class Track:
    """An agent's box over time.

    Attributes:
        id: unique in its scene.
        category: a noun such as "car", "truck" or "pedestrian".
        size: (length, width, height).
        times: [T] ascending seconds; 0 is the current frame.
        poses: [T, 3] of the box's center.
        elevation: the height of the box's bottom face.
        label: the dataset's class name, such as "vehicle.bus.rigid".
    """

    id: int
    category: str
    size: tuple[float, float, float]
    times: np.ndarray
    poses: np.ndarray
    parked: bool = False
    elevation: float = 0.0
    label: str = ""

    def box_at(self, time: float) -> np.ndarray:
        """Returns the centered box (x, y, z, length, width, height, heading) [7] at `time`."""
        x, y, heading = interpolate_pose(self.times, self.poses, time).tolist()
        return np.array([x, y, self.elevation + self.size[2] / 2, *self.size, heading])

    def compute_speed(self, time: float) -> float:
        """Returns the mean speed over the recorded interval that contains `time`, or 0 for a track with one pose."""
        if len(self.times) < 2:
            return 0.0
        next_index = min(max(int(self.times.searchsorted(time)), 1), len(self.times) - 1)
        distance = math.dist(self.poses[next_index, :2].tolist(), self.poses[next_index - 1, :2].tolist())
        return distance / float(self.times[next_index] - self.times[next_index - 1])


@dataclasses.dataclass(frozen=True, eq=False)
class Lane:
    """A lane whose `centreline` [N, 2] runs in the direction of travel."""

    centreline: np.ndarray
    width: float


@dataclasses.dataclass(frozen=True, eq=False)
class TrafficLight:
    """A traffic light that controls the ego's lane.

    Attributes:
        state: "red" or "green", constant over the scene.
        box: [7], the lamp.
        stop_line: [2, 2], the right and left endpoints.
    """

    state: str
    box: np.ndarray
    stop_line: np.ndarray


@dataclasses.dataclass(frozen=True, eq=False)
class Scene:
    """The ego's state and ground-truth future, with the annotations that the source provides.

    Attributes:
        future: [steps, 3] poses, `STEP_SECONDS` apart like the ego's history.
        route: the ego's current lane, continued according to its command.
        drivable: polygons [N, 2] whose union is the road.
        markings: polygons [N, 2] of road markings.
        edges: polylines [N, 2] of the road boundaries in a map.
    """

    ego: EgoState
    future: np.ndarray
    cameras: dict[str, Camera] = dataclasses.field(default_factory=dict)
    tracks: tuple[Track, ...] = ()
    lanes: tuple[Lane, ...] = ()
    route: Lane | None = None
    drivable: tuple[np.ndarray, ...] = ()
    markings: tuple[np.ndarray, ...] = ()
    lights: tuple[TrafficLight, ...] = ()
    edges: tuple[np.ndarray, ...] = ()

    def interpolate_ego_pose(self, time: float) -> np.ndarray:
        """Returns the ego's pose [3] at `time`, which must be between its oldest history pose and its last waypoint."""
        poses = np.concatenate([np.reshape(self.ego.history, (-1, 3)), np.zeros((1, 3)), self.future])
        times = STEP_SECONDS * np.arange(-len(self.ego.history), len(self.future) + 1)
        return interpolate_pose(times, poses, time)

    def get_camera(self, name: str, time: float, size: tuple[int, int]) -> Camera:
        """Returns the camera `name` at its pose at `time`, resized to `size` (width, height)."""
        if name not in self.cameras:
            raise ValueError(f"Unknown camera {name!r}. Available cameras: {', '.join(self.cameras) or 'none'}.")
        camera = self.cameras[name].with_size(*size)
        return camera.with_ego_pose(self.interpolate_ego_pose(time)) if time else camera
