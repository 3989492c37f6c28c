"""OneDrive's ground truth on the host: boxes, lanes, the trajectory, obstacles and question-answer pairs."""

from typing import NamedTuple

import numpy as np

from latentvla_jax.data.batch import Arrays, round_up_to_bucket
from latentvla_jax.data.sample import Sample
from latentvla_jax.driving.scene import STEP_SECONDS, Track
from latentvla_jax.methods.onedrive.settings import DETECTION_CLASSES, OneDriveSettings, PerceptionTask
from latentvla_jax.tokenization.prompts import remove_view_captions
from latentvla_jax.tokenization.trajectory import parse_waypoints
from latentvla_jax.utils.errors import InputError

# nuScenes' categories, as its detection benchmark groups them. It ignores the others, such as strollers.
_CLASS_BY_CATEGORY = {
    "movable_object.barrier": "barrier",
    "movable_object.trafficcone": "traffic_cone",
    "vehicle.construction": "construction_vehicle",
    **{f"vehicle.{name}": name for name in ("car", "truck", "trailer", "motorcycle", "bicycle")},
    **{f"vehicle.bus.{name}": "bus" for name in ("bendy", "rigid")},
    **{f"human.pedestrian.{n}": "pedestrian" for n in ("adult", "child", "construction_worker", "police_officer")},
    "vehicle": "car",  # NAVSIM has one category for all vehicles.
}
_MIN_BOX_SIZE = 0.01


class AnnotatedObjects(NamedTuple):
    """Centered `boxes` [n, 7], `velocities` [n, 2] (NaN if observed once) and `labels` [n] into `DETECTION_CLASSES`."""

    boxes: np.ndarray
    velocities: np.ndarray
    labels: np.ndarray


def find_visible_objects(sample: Sample, max_range: float) -> AnnotatedObjects | None:
    """Returns the objects of a detection class whose center is in some image, occluded or not. None if unannotated."""
    if sample.scene is None or not (sample.scene.tracks or sample.reasoning):
        return None  # Readers write reasoning for every annotated frame, so with reasoning, no tracks means no objects.
    tracks = [
        track for track in sample.scene.tracks if _get_class_name(track) in DETECTION_CLASSES and 0 in track.times
    ]
    boxes = np.array([track.box_at(0.0) for track in tracks]).reshape(-1, 7)
    is_in_view = np.zeros(len(tracks), bool)
    for camera in sample.cameras:
        pixels, depths = camera.project(boxes[:, :3])
        is_in_view |= (depths > 0) & ((pixels >= 0) & (pixels <= (camera.width, camera.height))).all(-1)
    is_selected = is_in_view & (np.abs(boxes[:, :2]) < max_range).all(-1)
    velocities = np.array([_estimate_velocity(track) for track in tracks]).reshape(-1, 2)
    labels = np.array([DETECTION_CLASSES.index(_get_class_name(track)) for track in tracks], np.int32)
    return AnnotatedObjects(boxes[is_selected], velocities[is_selected], labels[is_selected])


def _get_class_name(track: Track) -> str:
    name = track.label or track.category
    return _CLASS_BY_CATEGORY.get(name, name.replace(" ", "_"))


def _estimate_velocity(track: Track) -> np.ndarray:
    index = int(track.times.searchsorted(0.0))
    before, after = max(index - 1, 0), min(index + 1, len(track.times) - 1)
    seconds = track.times[after] - track.times[before]
    return (track.poses[after, :2] - track.poses[before, :2]) / (seconds or np.nan)


def get_task_targets(sample: Sample, task_name: str, max_range: float) -> tuple[np.ndarray, np.ndarray] | None:
    """Returns a task's regression targets [n, values] and class labels [n], or None if the sample is unannotated."""
    if task_name == "lanes":
        lanes = sample.lanes
        return None if lanes is None else (lanes.reshape(len(lanes), 3 * lanes.shape[1]), np.zeros(len(lanes), int))
    if (objects := find_visible_objects(sample, max_range)) is None:
        return None
    centers, sizes, headings = np.split(objects.boxes, [3, 6], axis=1)
    log_sizes = np.log(np.maximum(sizes, _MIN_BOX_SIZE))
    return np.hstack([centers, log_sizes, np.sin(headings), np.cos(headings), objects.velocities]), objects.labels


def encode_task_targets(sample: Sample, task: PerceptionTask, max_range: float) -> Arrays:
    targets = get_task_targets(sample, task.name, max_range)
    values, labels = targets or (np.zeros((0, len(task.loss_weights))), np.zeros(0))
    arrays = {
        "values": _pad_rows(np.nan_to_num(values), np.float32),
        "is_valid": _pad_rows(np.isfinite(values), bool),
        "labels": _pad_rows(labels, np.int32),
        "count": np.array(len(labels), np.int32),
        "is_annotated": np.array(targets is not None),
    }
    return {f"{task.name}_{name}": array for name, array in arrays.items()}


def get_target_trajectory(sample: Sample, shape: tuple[int, ...]) -> np.ndarray | None:
    """Returns the answer cropped to `shape`, or None for a question or for a frame at the end of a sequence."""
    if sample.task or not sample.answer.strip():
        return None
    waypoints = parse_waypoints(sample.answer)
    if waypoints is None or np.less(waypoints.shape, shape).any():
        raise InputError(f"The answer must have {shape[0]} waypoints of {shape[1]} values: {sample.answer[:80]!r}")
    return waypoints[: shape[0], : shape[1]].astype(np.float32)


def encode_target_trajectory(sample: Sample, shape: tuple[int, ...]) -> Arrays:
    waypoints = get_target_trajectory(sample, shape)
    has_plan = waypoints is not None
    return {"waypoints": waypoints if has_plan else np.zeros(shape, np.float32), "has_plan": np.array(has_plan)}


def encode_obstacles(sample: Sample, step_count: int) -> Arrays:
    """Returns every agent's box at each step of the plan, [agents, steps, 7], with zeros where it is not observed."""
    tracks = sample.scene.tracks if sample.scene else ()
    boxes = np.zeros((len(tracks), step_count, 7))
    for agent, step in np.ndindex(boxes.shape[:2]):
        if (time := STEP_SECONDS * (step + 1)) in tracks[agent].times:
            boxes[agent, step] = tracks[agent].box_at(time)
    return {"obstacles": _pad_rows(boxes, np.float32)}


def get_question_pairs(sample: Sample, settings: OneDriveSettings) -> list[tuple[str, str]]:
    """Returns the (question, reply) pairs from which the text loss samples one."""
    if sample.task:
        return [(remove_view_captions(sample.prompt), sample.answer)]
    reasoning_pairs = [(settings.question, sample.reasoning)] if settings.question and sample.reasoning else []
    return [*sample.questions, *reasoning_pairs]


def _pad_rows(rows: np.ndarray, dtype: type) -> np.ndarray:
    result: np.ndarray = np.zeros((round_up_to_bucket(len(rows)), *rows.shape[1:]), dtype)
    result[: len(rows)] = rows
    return result
