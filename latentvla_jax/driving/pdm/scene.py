"""The inputs of the PDM scorer: score versions and scenes. This module does not import JAX."""

import dataclasses
import enum
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import shapely

from latentvla_jax.driving.scene import EGO_FRONT, EGO_REAR, EGO_WIDTH, PLAN_STEPS, STEP_SECONDS, Lane, Scene, Track
from latentvla_jax.utils.arguments import check_instance
from latentvla_jax.utils.errors import InputError, make_unknown_name_error

# The official names of the sub-scores.
NC = "no_at_fault_collisions"
DAC = "drivable_area_compliance"
DDC = "driving_direction_compliance"
TLC = "traffic_light_compliance"
EP = "ego_progress"
TTC = "time_to_collision_within_bound"
COMFORT = "comfort"
LK = "lane_keeping"
HC = "history_comfort"
EC = "two_frame_extended_comfort"


@dataclasses.dataclass(frozen=True)
class Version:
    """A scorer version. Its score is the product of `multipliers` times the weighted mean of `weights`' sub-scores."""

    name: str
    metric: str
    cache: str
    multipliers: tuple[str, ...]
    weights: tuple[tuple[str, int], ...]

    @property
    def extended(self) -> bool:
        return self.cache == "v2"

    @property
    def sub_scores(self) -> tuple[str, ...]:
        return (*self.multipliers, *dict(self.weights))

    def check_source(self, source: str) -> None:
        """Raises an InputError if `source` is the metric cache of the other major version."""
        if source not in (self.cache, "annotations"):
            raise InputError(
                f"Got a NAVSIM {source} metric cache, but scorer {self.name} ({self.metric}) needs a {self.cache} "
                "cache. Choose the matching benchmark: navsim for v1, navsim_v2 for v2."
            )


_V1_WEIGHTS = ((EP, 5), (TTC, 5), (COMFORT, 2))
VERSIONS = {
    version.name: version
    for version in (
        Version("v1.1", "PDMS", "v1", (NC, DAC), (*_V1_WEIGHTS, (DDC, 0))),
        Version("v1.0", "PDMS", "v1", (NC, DAC, DDC), _V1_WEIGHTS),
        Version("v2.2", "EPDMS", "v2", (NC, DAC, DDC, TLC), ((EP, 5), (TTC, 5), (LK, 2), (HC, 2), (EC, 2))),
    )
}
_SHORT_NAMES = {"v1": "v1.1", "v2": "v2.2"}


def find_version(name: str) -> Version:
    check_instance("version", name, str, f"one of {', '.join(VERSIONS)}")
    if (version := VERSIONS.get(_SHORT_NAMES.get(name, name))) is None:
        raise make_unknown_name_error("scorer version", name, VERSIONS)
    return version


# The scorer's input for a scene, as NumPy arrays. The ego's rear axle starts at the origin, facing +x.

DT = 0.1
STEPS = 41  # States in a rollout, including the initial state.
OBJECT_STEPS = 50  # v1 looks ahead 0.9 s past the last state.
STOPPED_SPEED = 0.05
MAX_FRAME_GAP_US = 550_000  # Between the two frames of extended comfort.

AXLE_TO_CENTER = (EGO_FRONT - EGO_REAR) / 2
HALF_LENGTH = (EGO_FRONT + EGO_REAR) / 2
HALF_WIDTH = EGO_WIDTH / 2

# Front left, rear left, rear right and front right, in half lengths and half widths.
UNIT_BOX_CORNERS = np.array([[1.0, 1.0], [-1.0, 1.0], [-1.0, -1.0], [1.0, -1.0]])
EGO_CORNERS = UNIT_BOX_CORNERS * (HALF_LENGTH, HALF_WIDTH) + (AXLE_TO_CENTER, 0)


class Area(enum.IntFlag):
    """The area types of a map polygon."""

    DRIVABLE = 1
    INTERSECTION = 2
    LANE = 4
    ON_ROUTE = 8


class Polygons(NamedTuple):
    """Polygons with any number of rings, concatenated.

    Attributes:
        vertices: [V, 2]; each ring ends with its first vertex.
        joined: [V], whether an edge runs from this vertex to the next.
        starts: [P + 1], the index of each polygon's first vertex in `vertices`.
    """

    vertices: np.ndarray
    joined: np.ndarray
    starts: np.ndarray

    @classmethod
    def from_shapes(cls, shapes: Sequence[shapely.Geometry] | np.ndarray) -> "Polygons":
        """Converts Shapely polygons or multipolygons."""
        parts, shape_of_part = shapely.get_parts(np.asarray(shapes, object), return_index=True)
        rings, part_of_ring = shapely.get_rings(parts, return_index=True)
        vertices, ring = shapely.get_coordinates(rings, return_index=True)
        starts = shape_of_part[part_of_ring[ring]].searchsorted(np.arange(len(shapes) + 1))
        return cls(vertices, np.diff(ring, append=-1) == 0, starts)

    def get_rings(self, index: int) -> list[np.ndarray]:
        """Returns the closed rings [N, 2] of polygon `index`: the exterior, then the holes."""
        span = slice(self.starts[index], self.starts[index + 1])
        return np.split(self.vertices[span], np.flatnonzero(~self.joined[span]) + 1)[:-1]


class InitialEgoState(NamedTuple):
    """The ego's state at the start of a plan. `motion` [4] is (vx, vy, ax, ay)."""

    time_us: int
    motion: np.ndarray


@dataclasses.dataclass(frozen=True, eq=False)
class ScoringScene:
    """One scene. Steps are `DT` apart, and step 0 is the current frame.

    Attributes:
        source: "v1" or "v2" for an official metric cache. "annotations" marks an approximation, whose reference is the
            recorded driver instead of NAVSIM's planner.
        reference: [STEPS, 3], the poses whose progress normalizes a plan's progress.
        centreline: [N, 2] of the route.
        area_kinds: [P], the `Area` flags of each of `areas`.
        object_poses: [O, steps, 3] of the box centers; NaN while an object is absent.
        object_sizes: [O, 2], length and width.
        object_is_agent: [O], True for vehicles, pedestrians and bicycles.
        object_is_stopped: [O], at the first observation.
        red: [L, STEPS], the steps at which the ego must not intersect each of `lights`, the areas past a signal.
        past: [H, 3] of (heading, ax, ay), the samples that history comfort prepends to a rollout.
        human: [8, 3], the recorded driver's plan, where the source has it.
        synthetic: whether this is a follow-up scene of two-stage scoring.
    """

    source: str
    start: InitialEgoState
    reference: np.ndarray
    centreline: np.ndarray
    areas: Polygons
    area_kinds: np.ndarray
    object_poses: np.ndarray
    object_sizes: np.ndarray
    object_is_agent: np.ndarray
    object_is_stopped: np.ndarray
    lights: Polygons
    red: np.ndarray
    past: np.ndarray
    human: np.ndarray | None = None
    log: str = ""
    synthetic: bool = False

    def get_polygons(self, area_type: Area) -> list[list[np.ndarray]]:
        """Returns the rings of each map polygon of `area_type`."""
        return [self.areas.get_rings(index) for index in np.flatnonzero(self.area_kinds & area_type).tolist()]

    def compute_object_corners(self, step: int) -> np.ndarray:
        """Returns the corners [O, 4, 2] of each object at `step`, or NaN for an absent object."""
        poses, offsets = self.object_poses[:, step, None], UNIT_BOX_CORNERS * self.object_sizes[:, None] / 2
        rotated = (offsets[..., 0] + 1j * offsets[..., 1]) * np.exp(1j * poses[..., 2])
        return poses[..., :2] + np.stack([rotated.real, rotated.imag], axis=-1)


def compute_time_offsets_us(time_us: int | np.ndarray, seconds: np.ndarray) -> np.ndarray:
    """Returns the microseconds [..., T] from `time_us` [...] to each of `seconds` [T] later, rounded as in NAVSIM.

    The official scorer adds seconds to a Unix time and truncates. That moves poses by up to 1e-5 m, which can change a
    score that is at a threshold.
    """
    start = np.asarray(time_us, np.int64)[..., None]
    return ((seconds + start * 1e-6) * 1e6).astype(np.int64) - start


def interpolate_samples(times: np.ndarray, sample_times: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Returns `values` [K, C] at `times` [T], interpolated linearly and constant outside `sample_times`."""
    return np.stack([np.interp(times, sample_times, column) for column in values.T], axis=1)


def unwrap_headings(poses: np.ndarray) -> np.ndarray:
    """Returns `poses` [..., T, 3] with headings unwrapped, so that consecutive ones differ by at most pi."""
    return np.concatenate([poses[..., :2], np.unwrap(poses[..., 2:], axis=-2)], axis=-1)


def sample_past(times_us: np.ndarray, states: np.ndarray) -> np.ndarray:
    """Returns `ScoringScene.past` from (heading, ax, ay) [K, 3] at `times_us` [K], which ends at the current time."""
    states = np.column_stack([np.unwrap(states[::-1, 0])[::-1], states[:, 1:]])
    return interpolate_samples(np.arange(times_us[0], times_us[-1], round(DT * 1e6))[:-1], times_us, states)


# Conversion of scenes that have annotations but no metric cache, such as the sandbox's

_STATIC_CATEGORY_KEYWORDS = ("cone", "barrier", "sign", "object", "debris")
_OBJECT_TIMES = np.arange(OBJECT_STEPS) / round(1 / DT)


def from_scene(scene: Scene) -> ScoringScene:
    """Returns an approximation of NAVSIM's scoring inputs. Scores computed from it must be labeled as approximate.

    The reference is `scene.future`, no area is an intersection, and a red light applies to the meter past its stop
    line.
    """
    check_instance("scene", scene, Scene, "a Scene")
    if scene.route is None or not scene.drivable or len(scene.future) < PLAN_STEPS:
        raise InputError(f"Scoring requires scene.route, scene.drivable and {PLAN_STEPS} poses in scene.future.")
    human = np.asarray(scene.future[:PLAN_STEPS], float)
    knots = unwrap_headings(np.concatenate([np.zeros((1, 3)), human]))
    lanes = [scene.route, *(lane for lane in scene.lanes if lane is not scene.route)]
    lane_flags = [Area.LANE | Area.ON_ROUTE] + [Area.LANE] * (len(lanes) - 1)
    stop_lines = [shapely.LineString(light.stop_line) for light in scene.lights if light.state == "red"]
    tracks = scene.tracks
    is_agent = np.array(
        [not any(keyword in track.category for keyword in _STATIC_CATEGORY_KEYWORDS) for track in tracks], bool
    )
    speeds = np.array([track.compute_speed(0.0) for track in tracks])
    return ScoringScene(
        source="annotations",
        start=InitialEgoState(0, np.array([*scene.ego.velocity, *scene.ego.acceleration], float)),
        reference=interpolate_samples(_OBJECT_TIMES[:STEPS], STEP_SECONDS * np.arange(len(knots)), knots),
        centreline=scene.route.centreline,
        areas=Polygons.from_shapes([*map(shapely.Polygon, scene.drivable), *map(_make_lane_polygon, lanes)]),
        area_kinds=np.array([Area.DRIVABLE] * len(scene.drivable) + lane_flags, np.uint8),
        object_poses=np.reshape([_resample_track(track) for track in tracks], (-1, OBJECT_STEPS, 3)),
        object_sizes=np.reshape([track.size[:2] for track in tracks], (-1, 2)).astype(float),
        object_is_agent=is_agent,
        object_is_stopped=~is_agent | (speeds <= STOPPED_SPEED),
        # A stop line runs from right to left, so the area past it is on its right.
        lights=Polygons.from_shapes([line.buffer(-1.0, single_sided=True) for line in stop_lines]),
        red=np.ones((len(stop_lines), STEPS), bool),
        past=_estimate_past_states(scene),
        human=human,
    )


def _make_lane_polygon(lane: Lane) -> shapely.Geometry:
    return shapely.LineString(lane.centreline).buffer(lane.width / 2, cap_style="flat", join_style="mitre")


def _resample_track(track: Track) -> np.ndarray:
    """Returns poses [OBJECT_STEPS, 3].

    As in NAVSIM, a track with one pose is always present. A track that lasts until the end of the plan is extrapolated.
    """
    times, poses = track.times, unwrap_headings(track.poses)
    if len(times) == 1:
        return np.repeat(poses, OBJECT_STEPS, axis=0)
    if times[-1] >= _OBJECT_TIMES[STEPS - 1]:
        extrapolated_pose = poses[-1] + (poses[-1] - poses[-2]) / (times[-1] - times[-2])
        times, poses = np.append(times, times[-1] + 1.0), np.vstack([poses, extrapolated_pose])
    is_present = (times[0] <= _OBJECT_TIMES) & (times[-1] >= _OBJECT_TIMES)
    return np.where(is_present[:, None], interpolate_samples(_OBJECT_TIMES, times, poses), np.nan)


def _estimate_past_states(scene: Scene) -> np.ndarray:
    """Returns `ScoringScene.past`. Past accelerations are not recorded, so the current acceleration is repeated."""
    headings = [*(pose[2] for pose in scene.ego.history), 0.0]
    times_us = np.arange(1 - len(headings), 1) * round(STEP_SECONDS * 1e6)
    return sample_past(times_us, np.array([(heading, *scene.ego.acceleration) for heading in headings]))
