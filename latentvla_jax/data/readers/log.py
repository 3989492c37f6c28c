"""Converts the frames of a driving log to samples. All readers of raw logs use this module."""

import bisect
import dataclasses
import logging
import math
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from latentvla_jax.data.readers.log_validation import LogMotion
from latentvla_jax.data.readers.road_map import RoadMap
from latentvla_jax.data.sample import CAN_BUS_SIZE, POINTS_PER_LANE, ImageInput, Sample
from latentvla_jax.driving.camera import Camera
from latentvla_jax.driving.geometry import from_frame, make_yaw_matrix, resample_line, to_frame
from latentvla_jax.driving.reasoning import describe
from latentvla_jax.driving.scene import PLAN_STEPS, STATIONARY_SPEED, STEP_SECONDS, EgoState, Scene, Track
from latentvla_jax.tokenization.prompts import PROMPT_FORMATS
from latentvla_jax.tokenization.trajectory import to_finite_array
from latentvla_jax.utils.arguments import check_instance, check_items
from latentvla_jax.utils.errors import InputError, add_error_context
from latentvla_jax.utils.files import wrap_parse_errors

log = logging.getLogger(__name__)

HISTORY_STEPS = 3
FUTURE_FRAME_STEPS = (1, 2)

_WINDOW_FRAMES = HISTORY_STEPS + 1 + PLAN_STEPS
_MAX_RARE_GAPS = 2  # A log with more gaps has a systematic fault, if they leave no sample.
_MAX_POSE_VALUE = 1e15  # Larger than Earth in millimeters, and too small for a difference to overflow.
_TRACK_RANGE = 75.0  # meters; covers the 100 m square that nuScenes scores
_TURN_OFFSET = 2.0  # meters to one side at the step that determines the command


@dataclasses.dataclass(frozen=True, eq=False)
class Objects:
    """The annotated objects of one frame.

    Attributes:
        ids: an object keeps its id from frame to frame.
        categories: the nouns that reasoning uses, such as "car".
        boxes: [N, (x, y, z, length, width, height, heading)], centered, in this frame's ego coordinates.
        labels: the dataset's own class names, if they are not the categories.
    """

    ids: Sequence[str]
    categories: Sequence[str]
    boxes: ArrayLike
    labels: Sequence[str] | None = None

    def __post_init__(self) -> None:
        for name in ("ids", "categories") if self.labels is None else ("ids", "categories", "labels"):
            check_items(name, getattr(self, name), Hashable, "a string")


@dataclasses.dataclass(frozen=True, eq=False)
class Frame:
    """One time step of a log.

    Attributes:
        time: in seconds.
        pose: (x, y, heading) of the rear axle, in a world frame in meters and radians.
        images, cameras: images and calibration, keyed by camera name. The prompt uses "front".
        velocity, acceleration: (x, y) in the ego frame. By default they are estimated from the past poses.
        command: one of `COMMANDS`. By default it is derived from the future poses, which leaks the turn.
        objects: None if the frame is not annotated, and then no reasoning is written.
        route, red_lights: the map's lane groups that are on the route, and its lanes that start at a red light.
        ego_to_world: [4, 4], `pose` with the height and tilt. By default the ground is level.
        lanes: centerlines [any number of points, 3] in this frame's ego coordinates; None if they are not known.
        can_bus, questions: as in `Sample`.
    """

    token: str
    time: float
    pose: ArrayLike
    images: Mapping[str, ImageInput]
    cameras: Mapping[str, Camera] = dataclasses.field(default_factory=dict)
    velocity: ArrayLike | None = None
    acceleration: ArrayLike | None = None
    command: str | None = None
    objects: Objects | None = None
    route: Collection[str] = ()
    red_lights: Collection[str] = ()
    ego_to_world: ArrayLike | None = None
    can_bus: ArrayLike | None = None
    lanes: Sequence[ArrayLike] | None = None
    questions: Sequence[tuple[str, str]] = ()

    def __post_init__(self) -> None:
        check_instance("images", self.images, Mapping, 'a dict from camera name to image, such as {"front": path}')
        check_instance("cameras", self.cameras, Mapping, "a dict from camera name to Camera")
        check_items("cameras", self.cameras.values(), Camera, "a Camera")
        check_instance("command", self.command, str | None, "a string")
        check_instance("objects", self.objects, Objects | None, "an Objects")
        check_items("route", self.route, Hashable, "a string")
        check_items("red_lights", self.red_lights, Hashable, "a string")
        check_items("questions", self.questions, tuple | list, "a (question, reply) pair")


class LogSamples(Sequence):
    """The samples of `frames`, which are 0.5 s apart, with NAVSIM's prompt and rule-generated reasoning.

    Raises InputError if the poses are physically implausible, or if gaps in time leave no sample.

    Args:
        frame_indices: the frames to use, as a benchmark selects them. Their windows are truncated only at a step that
            a label cannot contain. The default is all frames with 1.5 s of history and 4 s of future without a gap.
        every_frame: whether to use all frames, with history and future truncated at gaps. A short history is
            extrapolated at the first known velocity. A frame with a short future has no answer.
        split_at_jumps: whether a jump of the pose is a gap rather than an error. It is for published datasets, which
            users cannot correct. Poses in a wrong unit are still an error.
        command_step: the future step, from 1, whose lateral offset determines the command of a frame that has none.
    """

    def __init__(
        self,
        name: str,
        frames: Sequence[Frame],
        road_map: RoadMap | None = None,
        frame_indices: Sequence[int] | None = None,
        every_frame: bool = False,
        split_at_jumps: bool = False,
        command_step: int = PLAN_STEPS,
    ) -> None:
        check_instance("frames", frames, Sequence, "a list of Frame")
        check_items("frames", frames, Frame, "a Frame")
        check_instance("road_map", road_map, RoadMap | None, "a RoadMap")
        check_instance("every_frame", every_frame, bool, "True or False")
        self.name, self.frames, self.road_map, self._command_step = name, frames, road_map, command_step
        self._times, self._poses = np.zeros(len(frames)), np.zeros((len(frames), 3))
        self._velocities = np.full((len(frames), 2), np.nan)
        self._track_indices: dict[str, int] = {}
        self._track_classes: list[tuple[str, str]] = []  # The category and label of each track index.
        self._observations = []
        for index, frame in enumerate(frames):
            with wrap_parse_errors(self._format_location(index)):
                self._times[index] = to_finite_array(frame.time, (), "`time`")
                self._poses[index] = to_finite_array(frame.pose, (3,), "`pose` (x, y, heading)")
                if np.abs(self._poses[index]).max() > _MAX_POSE_VALUE:
                    raise InputError(f"`pose` (x, y, heading) is out of range: {self._poses[index].tolist()}.")
                if frame.velocity is not None:
                    self._velocities[index] = to_finite_array(frame.velocity, (2,), "`velocity`")
                self._observations.append(self._observe_objects(frame.objects or Objects((), (), ()), index))
        motion = LogMotion(self._times, self._poses)
        self._validate_motion(motion, split_at_jumps)
        is_boundary = motion.is_jump | motion.is_gap if frame_indices is None else motion.find_long_steps()
        if (is_boundary & motion.is_jump).any():
            log.warning("%s No history or answer spans it", self._describe_largest_jump(motion))
        self._segment_starts = [0, *(np.flatnonzero(is_boundary) + 1).tolist(), len(frames)]
        if frame_indices is None:
            frame_indices = [index for index in range(len(frames)) if self._has_full_window(index)]
            self._report_omitted_samples(motion, len(frame_indices), allow_rare_gaps=every_frame or split_at_jumps)
            frame_indices = range(len(frames)) if every_frame else frame_indices
        self.frame_indices = frame_indices

    def __len__(self) -> int:
        return len(self.frame_indices)

    def __getitem__(self, index: Any) -> Any:
        frame_index, prompt_format = self.frame_indices[index], PROMPT_FORMATS["navsim"]
        frame = self.frames[frame_index]
        with wrap_parse_errors(self._format_location(frame_index)):
            for calibration in frame.cameras.values():
                calibration.check_calibration()
            scene, camera = self._build_scene(frame_index), frame.cameras.get("front")
            has_full_future = len(scene.future) == PLAN_STEPS
            future_views = [
                later.images for later in self.frames[frame_index + 1 : frame_index + 1 + PLAN_STEPS] if has_full_future
            ]
            return Sample(
                source_location=self._format_location(frame_index),
                images=[frame.images["front"]],
                prompt=prompt_format.format_prompt(scene.ego),
                answer=prompt_format.trajectory.format_waypoints(scene.future) if has_full_future else "",
                reasoning=describe(scene) if has_full_future and frame.objects is not None else "",
                ego=scene.ego,
                camera=camera,
                token=frame.token,
                scene=scene,
                future_images=[future_views[step - 1]["front"] for step in FUTURE_FRAME_STEPS if has_full_future],
                views=frame.images,
                log=self.name,
                time=float(self._times[frame_index] - self._times[0]),
                cameras=(camera,) if camera else (),
                pose=_get_ego_to_world(frame, self._poses[frame_index]),
                can_bus=_parse_can_bus(frame),
                lanes=_resample_lanes(frame),
                questions=tuple(frame.questions),
                clip=[images["front"] for images in future_views]
                if all("front" in images for images in future_views)
                else [],
            )

    def _format_location(self, index: int) -> str:
        return f"log {self.name}, frame {index + 1} ({self.frames[index].token})"

    def _validate_motion(self, motion: LogMotion, split_at_jumps: bool) -> None:
        with add_error_context(f"log {self.name}"):
            motion.check_frame_rate()
            motion.check_position_unit()
            if split_at_jumps or not (np.abs(self._velocities) < STATIONARY_SPEED).all():
                motion.check_not_geographic()
            if not split_at_jumps:
                motion.check_position_noise()
            motion.check_heading_unit()
        if split_at_jumps:
            return
        if motion.is_jump.any():
            raise InputError(
                f"{self._describe_largest_jump(motion)} Correct or remove the frame, or split the log there."
            )
        with add_error_context(f"log {self.name}"):
            motion.check_velocities(self._velocities)

    def _describe_largest_jump(self, motion: LogMotion) -> str:
        index, description = motion.describe_largest_jump()
        return f"{self._format_location(index)}: {description}"

    def _report_omitted_samples(self, motion: LogMotion, full_window_count: int, allow_rare_gaps: bool) -> None:
        """Raises InputError if gaps leave no frame with a full window, and otherwise logs how many they omit."""
        expected_count, gap_indices = len(self.frames) - _WINDOW_FRAMES + 1, np.flatnonzero(motion.is_gap)
        if expected_count < 1:
            log.warning("log %s has %d frames, and a plan needs %d", self.name, len(self.frames), _WINDOW_FRAMES)
        if expected_count < 1 or not len(gap_indices):
            return
        start, end = self._times[gap_indices[0] : gap_indices[0] + 2] - self._times[0]
        message = (
            f"log {self.name}: `time` has {len(gap_indices)} gap(s), the first from {start:g} s to {end:g} s, so only "
            f"{full_window_count} of {expected_count} frames have 1.5 s of history and 4 s of future"
        )
        if not full_window_count and len(gap_indices) > (_MAX_RARE_GAPS if allow_rare_gaps else 0):
            raise InputError(
                f"{message}. Frames were probably dropped: resample the log every {STEP_SECONDS} s, or remove it."
            )
        log.warning("%s", message)

    def _get_window(self, frame_index: int) -> slice:
        """Returns the slice of history and future frames around `frame_index`, truncated at gaps."""
        segment_index = bisect.bisect_right(self._segment_starts, frame_index)
        return slice(
            max(frame_index - HISTORY_STEPS, self._segment_starts[segment_index - 1]),
            min(frame_index + PLAN_STEPS + 1, self._segment_starts[segment_index]),
        )

    def _has_full_window(self, frame_index: int) -> bool:
        return self._get_window(frame_index) == slice(frame_index - HISTORY_STEPS, frame_index + PLAN_STEPS + 1)

    def _observe_objects(self, objects: Objects, index: int) -> np.ndarray:
        """Returns [N, (track index, frame index, world x, y, heading, z, length, width, height)]."""
        count = len(objects.ids)
        boxes = to_finite_array(objects.boxes, (count, 7), "`boxes`") if count else np.zeros((0, 7))
        labels = objects.categories if objects.labels is None else objects.labels
        for name, category, label in zip(objects.ids, objects.categories, labels, strict=True):
            if name not in self._track_indices:
                self._track_indices[name] = len(self._track_classes)
                self._track_classes.append((str(category), str(label)))
        track_indices, first = np.unique([self._track_indices[name] for name in objects.ids], return_index=True)
        poses = from_frame(boxes[first][:, [0, 1, 6]], self._poses[index])
        return np.column_stack([track_indices, np.full(len(track_indices), index), poses, boxes[first, 2:6]])

    def _build_scene(self, frame_index: int) -> Scene:
        frame, pose = self.frames[frame_index], self._poses[frame_index]
        window = self._get_window(frame_index)
        times, poses = self._times[window], _to_local_poses(self._poses[window], pose)
        if missing_steps := HISTORY_STEPS - (frame_index - window.start):
            times, poses = _extrapolate_history(times, poses, missing_steps)
        past, future = np.split(poses, [HISTORY_STEPS + 1])
        velocity, acceleration = _estimate_motion(times[HISTORY_STEPS - 2 : HISTORY_STEPS + 1], past[-3:, :2])
        if frame.velocity is not None:
            velocity = self._velocities[frame_index]
        if frame.acceleration is not None:
            acceleration = to_finite_array(frame.acceleration, (2,), "`acceleration`")
        history = tuple(map(tuple, past[:-1].tolist()))
        command = frame.command or _infer_command(future[: self._command_step])
        ego = EgoState(tuple(velocity.tolist()), tuple(acceleration.tolist()), history, command)
        scene = Scene(ego, future, dict(frame.cameras), self._build_tracks(window, frame_index))
        if not self.road_map or len(future) < PLAN_STEPS:
            return scene
        return self.road_map.annotate(scene, pose, frame.route, frame.red_lights)

    def _build_tracks(self, window: slice, frame_index: int) -> tuple[Track, ...]:
        observations = np.concatenate(self._observations[window])
        observations = observations[np.argsort(observations[:, 0], kind="stable")]
        times, poses = (
            STEP_SECONDS * (observations[:, 1] - frame_index),
            _to_local_poses(observations[:, 2:5], self._poses[frame_index]),
        )
        in_range, poses_float32 = np.hypot(poses[:, 0], poses[:, 1]) < _TRACK_RANGE, poses.astype(np.float32)
        tracks = []
        for track_index in np.unique(observations[in_range, 0]).astype(int).tolist():
            rows = slice(*observations[:, 0].searchsorted([track_index, track_index + 1]))
            z, length, width, height = observations[rows][np.abs(times[rows]).argmin(), 5:].tolist()
            category, label = self._track_classes[track_index]
            size, elevation = (length, width, height), z - height / 2
            tracks.append(
                Track(track_index, category, size, times[rows], poses_float32[rows], elevation=elevation, label=label)
            )
        return tuple(tracks)


def parse_unit_quaternion(fields: Mapping[str, Any], key: str) -> np.ndarray:
    """Returns the normalized quaternion (w, x, y, z) in `fields[key]`."""
    quaternion = to_finite_array(fields[key], (4,), f"`{key}`")
    if not 0.9 < (norm := math.hypot(*quaternion)) < 1.1:
        raise InputError(f"`{key}` should be a unit quaternion.")
    return quaternion / norm


def _get_ego_to_world(frame: Frame, pose: np.ndarray) -> np.ndarray:
    if frame.ego_to_world is not None:
        return to_finite_array(frame.ego_to_world, (4, 4), "`ego_to_world`")
    matrix = np.eye(4)
    matrix[:3, :3], matrix[:2, 3] = make_yaw_matrix(pose[2]), pose[:2]
    return matrix


def _parse_can_bus(frame: Frame) -> np.ndarray | None:
    if frame.can_bus is None:
        return None
    return to_finite_array(frame.can_bus, (CAN_BUS_SIZE,), "`can_bus`").astype(np.float32)


def _resample_lanes(frame: Frame) -> np.ndarray | None:
    if frame.lanes is None:
        return None
    lines = [to_finite_array(line, (np.shape(line)[0], 3), "Each of `lanes`") for line in frame.lanes]
    return np.array([resample_line(line, POINTS_PER_LANE) for line in lines], np.float32).reshape(
        -1, POINTS_PER_LANE, 3
    )


def _extrapolate_history(times: np.ndarray, poses: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Prepends `count` entries to `times` [N] and `poses` [N, 3] by repeating the first step."""
    seconds, step = (times[1] - times[0], poses[1] - poses[0]) if len(times) > 1 else (STEP_SECONDS, np.zeros(3))
    step_offsets = np.arange(-count, 0)
    return np.concatenate([times[0] + step_offsets * seconds, times]), np.concatenate(
        [poses[0] + np.outer(step_offsets, step), poses]
    )


def _to_local_poses(poses: np.ndarray, origin: np.ndarray) -> np.ndarray:
    local = to_frame(poses, origin)
    local[:, 2] -= math.tau * np.round(local[:, 2] / math.tau)
    return local


def _estimate_motion(times: np.ndarray, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns velocity and acceleration [2] at the last of `points` [3, 2], from the parabola through them."""
    steps = np.diff(times)
    if steps.min() <= 0:
        raise InputError("The timestamps of the preceding frames are not increasing.")
    earlier, later = np.diff(points, axis=0) / steps[:, None]
    acceleration = (later - earlier) / steps.mean()
    return later + acceleration * steps[1] / 2, acceleration


def _infer_command(future: np.ndarray) -> str:
    offset = future[-1, 1] if len(future) else 0.0
    return "MOVE FORWARD" if abs(offset) < _TURN_OFFSET else "TURN LEFT" if offset > 0 else "TURN RIGHT"
