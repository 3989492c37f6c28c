"""Parses a `metric_cache.pkl` into a `ScoringScene`, with inert stubs for the classes that it names."""

import contextlib
import gc
import itertools
import lzma
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import shapely

from latentvla_jax.driving.geometry import from_frame, make_yaw_matrix, to_frame, wrap_angle
from latentvla_jax.driving.pdm import scene as pdm
from latentvla_jax.driving.pdm.scene import (
    AXLE_TO_CENTER,
    DT,
    OBJECT_STEPS,
    STEPS,
    Area,
    InitialEgoState,
    Polygons,
    ScoringScene,
)
from latentvla_jax.driving.scene import PLAN_STEPS
from latentvla_jax.utils import safe_pickle
from latentvla_jax.utils.errors import InputError
from latentvla_jax.utils.safe_pickle import LAZY_NUMPY_STUBS

# The allowlist of globals that a metric cache's pickle may name, and the inert stub that replaces each.


class ObjectStub(list):
    """An instance's raw pickled state. Most instances are never read, so setting their attributes would waste time."""

    __slots__ = ()
    __setstate__ = list.append

    def get_fields(self) -> dict[str, Any]:
        state = self[0] if self else {}
        if type(state) is tuple:  # A class with slots stores two dicts, of which the first may be None.
            return {**(state[0] or {}), **state[1]}
        return state

    def __getattr__(self, name: str) -> Any:
        if name not in (fields := self.get_fields()):
            raise AttributeError(f"The pickled object has no field {name!r}")
        return fields[name]


class AgentStub(ObjectStub):
    """A tracked object that has a velocity."""

    __slots__ = ()


class _EnumStub:
    """A stub of an enum class, which unpickles each member as its integer value."""

    def __init__(self, **members: int) -> None:
        self.members = members

    def __call__(self, value: int) -> int:
        return value


def _get_enum_member(enum: _EnumStub, name: str) -> int:
    """Replaces `getattr(enum, name)`, which early Python 3.11 releases pickle. Members that no metric uses are -1."""
    if type(enum) is not _EnumStub:
        raise InputError("The pickle calls getattr on an object that is not an enum.")
    return enum.members.get(name, -1)


def _capture_arguments(*arguments: Any) -> tuple:
    return arguments


_ACTOR_PACKAGE = "nuplan.common.actor_state"
_SIMULATION_PACKAGE = "nuplan.planning.simulation"
_PLANNER_PACKAGE = "navsim.planning.simulation.planner.pdm_planner"

# Classes that are pickled as their state.
_STATE_CLASSES = (
    "navsim.common.dataclasses.Trajectory",
    "navsim.planning.metric_caching.metric_cache.MapParameters",
    "navsim.planning.metric_caching.metric_cache.MetricCache",
    f"{_PLANNER_PACKAGE}.observation.pdm_observation.PDMObservation",
    f"{_SIMULATION_PACKAGE}.observation.observation_type.DetectionsTracks",
    f"{_SIMULATION_PACKAGE}.trajectory.trajectory_sampling.TrajectorySampling",
    f"{_ACTOR_PACKAGE}.car_footprint.CarFootprint",
    f"{_ACTOR_PACKAGE}.dynamic_car_state.DynamicCarState",
    f"{_ACTOR_PACKAGE}.ego_state.EgoState",
    f"{_ACTOR_PACKAGE}.oriented_box.OrientedBox",
    f"{_ACTOR_PACKAGE}.scene_object.SceneObjectMetadata",
    f"{_ACTOR_PACKAGE}.state_representation.Point2D",
    f"{_ACTOR_PACKAGE}.state_representation.StateSE2",
    f"{_ACTOR_PACKAGE}.state_representation.StateVector2D",
    f"{_ACTOR_PACKAGE}.state_representation.TimePoint",
    f"{_ACTOR_PACKAGE}.static_object.StaticObject",
    f"{_ACTOR_PACKAGE}.tracked_objects.TrackedObjects",
)
# Classes that are pickled as a constructor call.
_CONSTRUCTOR_CLASSES = (
    "pathlib.PosixPath",
    "pathlib._local.PosixPath",
    "pathlib.WindowsPath",
    "pathlib._local.WindowsPath",
    f"{_PLANNER_PACKAGE}.observation.pdm_occupancy_map.PDMDrivableMap",
    f"{_PLANNER_PACKAGE}.observation.pdm_occupancy_map.PDMOccupancyMap",
    f"{_PLANNER_PACKAGE}.utils.pdm_path.PDMPath",
    f"{_SIMULATION_PACKAGE}.trajectory.interpolated_trajectory.InterpolatedTrajectory",
    f"{_ACTOR_PACKAGE}.vehicle_parameters.VehicleParameters",
)

OBJECT_TYPES = _EnumStub(VEHICLE=0, PEDESTRIAN=1, BICYCLE=2, EGO=7)  # Only the agent types.
MAP_LAYERS = _EnumStub(LANE=0, INTERSECTION=1, DRIVABLE_AREA=5, LANE_CONNECTOR=11, CARPARK_AREA=15, ROADBLOCK=17)
FRAME_TYPES = _EnumStub(ORIGINAL=0, SYNTHETIC=1)

METRIC_CACHE_ALLOWLIST = {
    **LAZY_NUMPY_STUBS,  # A v2 cache has some 15,000, nearly all in tracks that no metric reads.
    **dict.fromkeys(_STATE_CLASSES, ObjectStub),
    **dict.fromkeys(_CONSTRUCTOR_CLASSES, _capture_arguments),
    f"{_ACTOR_PACKAGE}.agent.Agent": AgentStub,
    f"{_ACTOR_PACKAGE}.tracked_objects_types.TrackedObjectType": OBJECT_TYPES,
    "nuplan.common.maps.maps_datatypes.SemanticMapLayer": MAP_LAYERS,
    "navsim.common.enums.SceneFrameType": FRAME_TYPES,
    "builtins.getattr": _get_enum_member,
    "shapely.io.from_wkb": bytes.__bytes__,  # Geometry stays in WKB form, to be decoded in one vectorized call.
}


MAX_PICKLE_BYTES = 256 * 2**20  # A dense scene has a few megabytes.
# A tiny LZMA file can expand to millions of empty containers, whereas a dense scene is also a large file.
_MIN_OPCODE_LIMIT, _OPCODES_PER_COMPRESSED_BYTE = 1 << 19, 8
_MAX_OBJECT_COUNT = 100_000
_MAX_PAST_US = 60 * 10**6

_AREA_FLAGS_BY_LAYER = {
    MAP_LAYERS.members[layer]: int(area_flags)
    for layer, area_flags in {
        "ROADBLOCK": Area.DRIVABLE,
        "CARPARK_AREA": Area.DRIVABLE,
        "DRIVABLE_AREA": Area.DRIVABLE,
        "INTERSECTION": Area.DRIVABLE | Area.INTERSECTION,
        "LANE": Area.LANE,
        "LANE_CONNECTOR": Area.LANE,
    }.items()
}
# The WKB (well-known binary) encoding of a box: little-endian, a polygon, one ring, five points.
_BOX_WKB_DTYPE = np.dtype([("header", "S13"), ("corners", "<f8", (5, 2))])
_BOX_WKB_HEADER = shapely.box(0, 0, 1, 1).wkb[:13]


def parse_metric_cache(compressed: bytes) -> ScoringScene:
    """Returns the scene of an LZMA-compressed NAVSIM v1 or v2 metric cache."""
    with _pause_garbage_collection():
        try:
            content = _decompress_pickle(compressed)
            max_opcodes = max(_MIN_OPCODE_LIMIT, _OPCODES_PER_COMPRESSED_BYTE * len(compressed))
            cache = safe_pickle.load_restricted_pickle(content, METRIC_CACHE_ALLOWLIST, max_opcodes=max_opcodes)
            return _build_scoring_scene(cache)
        except InputError:
            raise
        except (
            AttributeError,
            LookupError,
            TypeError,
            ValueError,
            OverflowError,
            shapely.errors.ShapelyError,
        ) as error:
            raise InputError(f"The file is not a NAVSIM metric cache ({type(error).__name__}: {error}).") from error


@contextlib.contextmanager
def _pause_garbage_collection() -> Iterator[None]:
    """Pauses the garbage collector, whose scans of a cache's tens of thousands of acyclic objects double the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _decompress_pickle(compressed: bytes) -> bytes:
    decompressor = lzma.LZMADecompressor(memlimit=MAX_PICKLE_BYTES)
    try:
        content = decompressor.decompress(compressed, MAX_PICKLE_BYTES)
    except lzma.LZMAError as error:
        raise InputError(f"The file is corrupt, or not LZMA-compressed ({error}).") from error
    if decompressor.eof:
        return content
    if decompressor.needs_input:
        raise InputError("The file is truncated. Copy or build it again.")
    raise InputError(f"The file decompresses to more than {MAX_PICKLE_BYTES >> 20} MiB, the limit for a metric cache.")


def _build_scoring_scene(cache: Any) -> ScoringScene:
    is_v2 = hasattr(cache, "scene_type")
    origin, time_us = _get_rear_axle_pose(cache.ego_state), int(cache.ego_state._time_point.time_us)
    observation = cache.observation
    occupancy = [
        observation._occupancy_maps[observation._global_to_local_idcs[step]][:2]
        for step in range(STEPS if is_v2 else OBJECT_STEPS)
    ]
    times, poses = _parse_trajectory(cache.trajectory, origin, time_us)
    points = map(ObjectStub.get_fields, cache.centerline[0])
    centerline = to_frame(_to_finite_array([(point["x"], point["y"], 0.0) for point in points]), origin)[:, :2]
    if len(centerline) < 2:
        raise InputError(f"The route's centerline has {len(centerline)} points, and needs at least 2.")
    polygon_ids, layers, polygons, *_ = cache.drivable_area_map
    route_ids = set(cache.route_lane_ids)
    area_flags = np.array([_AREA_FLAGS_BY_LAYER.get(layer, 0) for layer in layers], np.uint8)
    on_route = (area_flags == Area.LANE) & [
        polygon_id in route_ids for polygon_id, _ in zip(polygon_ids, polygons, strict=True)
    ]
    return ScoringScene(
        source="v2" if is_v2 else "v1",
        start=InitialEgoState(time_us, _get_ego_motion(cache.ego_state)),
        reference=pdm.interpolate_samples(
            pdm.compute_time_offsets_us(time_us, DT * np.arange(STEPS)), times, pdm.unwrap_headings(poses)
        ),
        centreline=centerline,
        areas=_parse_polygons(polygons, origin),
        area_kinds=(area_flags | on_route * Area.ON_ROUTE).astype(np.uint8),
        **_parse_objects(observation, occupancy, origin),
        **_parse_traffic_lights(observation._red_light_token, occupancy if is_v2 else [], origin),
        **(_parse_v2_fields(cache, origin, time_us) if is_v2 else {"past": np.zeros((0, 3))}),
    )


def _to_finite_array(values: Any) -> np.ndarray:
    array = np.array(values, float)
    if not (np.abs(array) < 1e12).all():
        raise InputError("The metric cache contains a number that is not finite, or whose magnitude is at least 1e12.")
    return array


def _get_rear_axle_pose(ego: Any) -> np.ndarray:
    center = ego._car_footprint._center
    return from_frame(np.array([-AXLE_TO_CENTER, 0.0, 0.0]), _to_finite_array((center.x, center.y, center.heading)))


def _get_ego_motion(ego: Any) -> np.ndarray:
    state = ego._dynamic_car_state
    vectors = state._rear_axle_velocity_2d, state._rear_axle_acceleration_2d
    return _to_finite_array([(vector._x, vector._y) for vector in vectors]).reshape(4)


def _parse_trajectory(trajectory: Any, origin: np.ndarray, time_us: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the microseconds [K] since `time_us`, and the rear axle's poses [K, 3] in the frame of `origin`."""
    states = trajectory[0]
    centers = [state._car_footprint._center for state in states]
    poses = to_frame(_to_finite_array([(center.x, center.y, center.heading) for center in centers]), origin)
    poses[:, :2] -= AXLE_TO_CENTER * np.column_stack([np.cos(poses[:, 2]), np.sin(poses[:, 2])])
    poses[:, 2] = list(map(wrap_angle, poses[:, 2]))
    return np.array([int(state._time_point.time_us) - time_us for state in states], np.int64), poses


def _to_local_points(points: np.ndarray, origin: np.ndarray) -> np.ndarray:
    return (_to_finite_array(points) - origin[:2]) @ make_yaw_matrix(origin[2])[:2, :2]


def _parse_polygons(wkb_polygons: Sequence[bytes], origin: np.ndarray) -> Polygons:
    polygons = Polygons.from_shapes(shapely.from_wkb(np.array(wkb_polygons, object)))
    return polygons._replace(vertices=_to_local_points(polygons.vertices, origin))


def _parse_objects(observation: Any, occupancy: list[tuple], origin: np.ndarray) -> dict[str, Any]:
    tracks = list(observation._unique_objects.values())
    if len(tracks) > _MAX_OBJECT_COUNT:
        raise InputError(f"The scene has {len(tracks):,} objects, over the limit of {_MAX_OBJECT_COUNT:,}.")
    indices_by_token = {token: index for index, token in enumerate(observation._unique_objects)}
    tokens = list(itertools.chain.from_iterable(step_tokens for step_tokens, _ in occupancy))
    indices_by_token.update({token: -1 for token in set(tokens) if observation._red_light_token in token})
    track_indices = np.fromiter(map(indices_by_token.__getitem__, tokens), int, len(tokens))
    steps = np.repeat(np.arange(len(occupancy)), [len(step_tokens) for step_tokens, _ in occupancy])
    is_object = track_indices >= 0
    wkb_polygons = itertools.compress(
        itertools.chain.from_iterable(boxes for _, boxes in occupancy), is_object.tolist()
    )
    track_indices, steps = track_indices[is_object], steps[is_object]
    boxes = np.frombuffer(b"".join(wkb_polygons), _BOX_WKB_DTYPE)

    corners = _to_local_points(boxes["corners"][:, :3].reshape(-1, 2), origin).view(complex).reshape(-1, 3)
    front_left, rear_left, rear_right = corners.T
    length, width, center = front_left - rear_left, rear_left - rear_right, (front_left + rear_right) / 2
    sizes = _to_finite_array([(track._box._length, track._box._width) for track in tracks]).reshape(-1, 2)
    has_track_size = np.allclose(np.abs([length, width]).T, sizes[track_indices], 0, 1e-5)
    if (boxes["header"] != _BOX_WKB_HEADER).any() or not has_track_size:
        raise InputError("An object's polygon is not a box with the length and width of its first observation.")
    poses = np.full((len(tracks), len(occupancy), 3), np.nan)
    poses[track_indices, steps] = np.column_stack([center.real, center.imag, np.angle(length - 1j * width)])
    speeds = [
        math.hypot(track._velocity._x, track._velocity._y) if type(track) is AgentStub else 0.0 for track in tracks
    ]
    agent_types = OBJECT_TYPES.members.values()
    return {
        "object_poses": poses,
        "object_sizes": sizes,
        "object_is_agent": np.array([track._tracked_object_type in agent_types for track in tracks], bool),
        "object_is_stopped": np.array(speeds) <= pdm.STOPPED_SPEED,
    }


def _parse_traffic_lights(token_prefix: str, occupancy: list[tuple], origin: np.ndarray) -> dict[str, Any]:
    red_steps: dict[bytes, np.ndarray] = {}
    light_tokens = {
        token for token in set().union(*(tokens for tokens, _ in occupancy)) if token.startswith(token_prefix)
    }
    for step, (tokens, polygons) in enumerate(occupancy):
        for polygon in itertools.compress(polygons, map(light_tokens.__contains__, tokens)):
            red_steps.setdefault(polygon, np.zeros(STEPS, bool))[step] = True
    return {
        "lights": _parse_polygons(list(red_steps), origin),
        "red": np.array(list(red_steps.values()), bool).reshape(-1, STEPS),
    }


def _parse_v2_fields(cache: Any, origin: np.ndarray, time_us: int) -> dict[str, Any]:
    """Returns the fields that only v2 stores: the human driver's past and future, the log and the scene type."""
    synthetic = cache.scene_type == FRAME_TYPES.members["SYNTHETIC"]
    times, poses = _parse_trajectory(cache.past_human_trajectory, origin, time_us)
    if times[-1] - times[0] > _MAX_PAST_US:
        raise InputError(f"The human driver's past trajectory is longer than {_MAX_PAST_US // 10**6} s.")
    accelerations = [_get_ego_motion(state)[2:] for state in cache.past_human_trajectory[0]]
    return {
        "past": pdm.sample_past(times, np.column_stack([poses[:, 2], accelerations])),
        "human": None if synthetic else _to_finite_array(cache.human_trajectory.poses).reshape(PLAN_STEPS, 3),
        "log": str(cache.log_name),
        "synthetic": synthetic,
    }
