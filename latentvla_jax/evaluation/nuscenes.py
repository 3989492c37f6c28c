"""The nuScenes collision rate, and the parsing, submission and drawing of detections."""

import collections
import itertools
import json
import logging
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from etils import epath

from latentvla_jax.data.images import read_pixels
from latentvla_jax.data.sample import Sample
from latentvla_jax.driving.camera import Camera
from latentvla_jax.driving.geometry import compute_box_corners
from latentvla_jax.driving.scene import MAX_COORDINATE, STEP_SECONDS, Track, prepend_origin
from latentvla_jax.driving.visualization import BEV_CAPTION, SCORE_THRESHOLD, CameraView, draw_perception
from latentvla_jax.evaluation.matching import EvalExample
from latentvla_jax.evaluation.metrics import MetricColumns
from latentvla_jax.evaluation.predictions import Prediction
from latentvla_jax.evaluation.scores import MatchedResults
from latentvla_jax.utils.errors import InputError, add_error_context, make_unknown_name_error
from latentvla_jax.utils.files import open_atomic_path

log = logging.getLogger(__name__)

# nuScenes' collision rate, under OmniDrive's protocol, which OneDrive reports.
#
# All geometry is rounded to a grid of 0.1 m cells over 100 x 100 m, in the same steps as in OmniDrive. Only the cells
# under the ego vehicle are tested, so the grid is never allocated.

COLLISION_CONVENTION = "OmniDrive's, as OneDrive reports: any step up to that time, vehicles only, on a 0.1 m grid"

_CELL_SIZE, _GRID_RANGE, _CELLS_PER_SIDE = 0.1, 50.0, 1000
_GRID_CENTER = (_CELLS_PER_SIDE - 1) / 2
_MIN_STEP_LENGTH = 1.0  # Meters. After a shorter step, the ego box has heading 0.
_EGO_LENGTH, _EGO_WIDTH, _EGO_CENTER_OFFSET = 4.084, 1.85, 0.5 + 0.985793
_FOOTPRINT_CORNERS = [0, 2, 6, 4]  # The indices of a box's bottom corners, in polygon order.


def _get_cell_offsets(center: float, size: float) -> np.ndarray:
    low, high = (center - size / 2) / _CELL_SIZE + _GRID_CENTER, (center + size / 2) / _CELL_SIZE + _GRID_CENTER
    return np.arange(np.ceil(low), high) - _GRID_CENTER


# The centers of the cells under the ego vehicle, as x + iy in cells from its rear axle.
_EGO_CELLS = (
    _get_cell_offsets(_EGO_CENTER_OFFSET, _EGO_LENGTH)[:, None] + 1j * _get_cell_offsets(0, _EGO_WIDTH)
).ravel()


def detect_plan_collisions(plan: np.ndarray, ground_truth: np.ndarray, tracks: Sequence[Track]) -> np.ndarray:
    """Returns [steps], whether `plan` [steps, 2] overlaps a vehicle at a step where `ground_truth` does not."""
    polygons = _compute_vehicle_polygons(tracks, len(plan))
    return _detect_overlaps(plan, polygons) & ~_detect_overlaps(ground_truth, polygons)


def mask_filled_cells(polygon: np.ndarray, cells: np.ndarray) -> np.ndarray:
    """Returns [n], which `cells` [n, 2] OpenCV fills for the convex `polygon` [corners, 2]: edges and interior."""
    segments = zip(polygon, np.roll(polygon, 1, axis=0), strict=True)
    edges = np.concatenate([_rasterize_line(*endpoints) for endpoints in segments])
    in_row = cells[:, 1:] == edges[:, 1]
    return (in_row & (edges[:, 0] <= cells[:, :1])).any(axis=1) & (in_row & (edges[:, 0] >= cells[:, :1])).any(axis=1)


def _compute_vehicle_polygons(tracks: Sequence[Track], step_count: int) -> list[np.ndarray]:
    """Returns for each step the corner cells [vehicles, 4, 2] of the vehicles annotated at time 0 and at that step."""
    step_boxes: list[list[np.ndarray]] = [[] for _ in range(step_count)]
    for track in tracks:
        if track.label.startswith("vehicle.") and track.times[0] <= 0:
            for step, boxes in enumerate(step_boxes, start=1):
                if step * STEP_SECONDS <= track.times[-1]:
                    boxes.append(track.box_at(step * STEP_SECONDS))
    corners = (compute_box_corners(np.reshape(boxes, (-1, 7)))[:, _FOOTPRINT_CORNERS, :2] for boxes in step_boxes)
    return [np.round((points + _GRID_RANGE) / _CELL_SIZE).astype(int) for points in corners]


def _detect_overlaps(plan: np.ndarray, step_polygons: Sequence[np.ndarray]) -> np.ndarray:
    deltas = np.diff(prepend_origin(plan) @ (1, 1j))
    headings = np.where(np.abs(deltas) < _MIN_STEP_LENGTH, 0, np.angle(deltas))
    rotated = _EGO_CELLS * np.exp(1j * headings)[:, None]
    ego_cells = (
        np.round(np.stack([rotated.real, rotated.imag], axis=-1) + _GRID_CENTER) + plan[:, None, :2] / _CELL_SIZE
    )
    overlaps = []
    for cells, polygons in zip(np.clip(ego_cells, 0, _CELLS_PER_SIDE - 1).astype(int), step_polygons, strict=True):
        is_near = (polygons.max(axis=1) >= cells.min(axis=0)) & (polygons.min(axis=1) <= cells.max(axis=0))
        overlaps.append(any(mask_filled_cells(polygon, cells).any() for polygon in polygons[is_near.all(axis=1)]))
    return np.array(overlaps)


def _rasterize_line(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Returns Bresenham's cells [n, 2]. The line starts at its left endpoint, and ties are rounded toward it."""
    start, span = (first, second - first) if first[0] <= second[0] else (second, first - second)
    length = max(np.abs(span).max(), 1)
    return start + np.sign(span) * ((2 * np.arange(length + 1)[:, None] * np.abs(span) + length - 1) // (2 * length))


# Parses the boxes, lanes and attention of a result row, and writes nuScenes' detection submission.

_MAX_BOXES_PER_SAMPLE = 500  # In a submission.

# Maps each class to its attributes when stationary and when moving. Models predict none, so the speed selects one.
_CLASS_ATTRIBUTES = {
    **dict.fromkeys(("car", "truck", "trailer", "construction_vehicle"), ("vehicle.parked", "vehicle.moving")),
    "bus": ("vehicle.stopped", "vehicle.moving"),
    **dict.fromkeys(("bicycle", "motorcycle"), ("cycle.without_rider", "cycle.with_rider")),
    "pedestrian": ("pedestrian.standing", "pedestrian.moving"),
    **dict.fromkeys(("traffic_cone", "barrier"), ("", "")),
}
_MOVING_SPEED = 0.2
# `use_external` is true because the language model was pretrained on external data.
_SUBMISSION_META = {"use_camera": True, "use_lidar": False, "use_radar": False, "use_map": False, "use_external": True}


class Detections(NamedTuple):
    """Centered boxes [n, 7], velocities [n, 2], class names and scores [n] in the ego frame, highest score first."""

    boxes: np.ndarray
    velocities: np.ndarray
    labels: list[str]
    scores: np.ndarray


def read_boxes(row: dict[str, Any]) -> Detections:
    """Returns the `boxes` of a result row, sorted by descending score."""
    items = _get_objects(row, "boxes")
    boxes, velocities, scores = (
        _parse_float_array([item.get(key) for item in items], shape, f"`{key}` of each item of `boxes`")
        for key, shape in (("box", (7,)), ("velocity", (2,)), ("score", ()))
    )
    if (boxes[:, 3:6] <= 0).any():
        raise InputError("Length, width and height of each item of `boxes` should be above 0.")
    order = np.argsort(-scores, kind="stable")
    labels = [str(items[index].get("label")) for index in order]
    return Detections(boxes[order], velocities[order], labels, scores[order])


def read_lanes(row: dict[str, Any]) -> list[tuple[np.ndarray, float]]:
    """Returns each lane's points [n, 3] and score."""
    items = _get_objects(row, "lanes")
    scores = _parse_float_array([item.get("score") for item in items], (), "`score` of each item of `lanes`")
    lines = [_parse_float_array(item.get("points"), (3,), "Each of the `points` of `lanes`") for item in items]
    return list(zip(lines, scores.tolist(), strict=True))


def read_attention(row: dict[str, Any], image_count: int) -> list[np.ndarray]:
    """Returns the attention weights [rows, columns] of each image, or an empty list if the row has none."""
    if not (grids := row.get("attention")):
        return []
    message = f"`attention` should be {image_count} grid(s) of non-negative weights, one for each image."
    try:
        arrays = [np.array(grid, float) for grid in grids]
    except (TypeError, ValueError, OverflowError) as error:
        raise InputError(message) from error
    is_valid = (grid.ndim == 2 and grid.size and ((grid >= 0) & (grid < MAX_COORDINATE)).all() for grid in arrays)
    if len(arrays) != image_count or not all(is_valid):
        raise InputError(message)
    return arrays


def format_detection_entries(token: str, detections: Detections, pose: np.ndarray) -> list[dict[str, Any]]:
    """Returns one sample's entries of the submission. `pose` [4, 4] transforms its ego frame to the world frame."""
    from scipy.spatial.transform import Rotation  # Slow to import, and only a submission needs it.

    boxes, velocities, labels, scores = Detections._make(field[:_MAX_BOXES_PER_SAMPLE] for field in detections)
    if unknown_labels := set(labels) - _CLASS_ATTRIBUTES.keys():
        raise make_unknown_name_error("detection class", min(unknown_labels), _CLASS_ATTRIBUTES)
    if not labels:
        return []
    ego_rotation = pose[:3, :3]
    rotations = Rotation.from_matrix(ego_rotation) * Rotation.from_rotvec(boxes[:, 6:] * (0, 0, 1))
    arrays = {
        "translation": boxes[:, :3] @ ego_rotation.T + pose[:3, 3],
        "size": boxes[:, [4, 3, 5]],  # Width first.
        "rotation": rotations.as_quat(scalar_first=True),
        "velocity": velocities @ ego_rotation[:2, :2].T,
        "detection_score": scores,
    }
    fields = {name: values.tolist() for name, values in arrays.items()}
    return [
        {"sample_token": token, "detection_name": label}
        | {"attribute_name": _CLASS_ATTRIBUTES[label][math.hypot(*velocities[index]) > _MOVING_SPEED]}
        | {name: values[index] for name, values in fields.items()}
        for index, label in enumerate(labels)
    ]


def write_detection_submission(path: epath.Path, samples: Iterable[tuple[str, list[dict[str, Any]]]]) -> None:
    """Streams each token's entries to `path`, because a complete split has about a gigabyte of them."""
    with open_atomic_path(path) as temporary_path, temporary_path.open("w") as file:
        file.write(f'{{"meta": {json.dumps(_SUBMISSION_META)}, "results": {{')
        for index, (token, entries) in enumerate(samples):
            separator = "," if index else ""
            file.write(f"{separator}\n{json.dumps(token)}: {json.dumps(entries)}")
        file.write("\n}}\n")


def _get_objects(row: dict[str, Any], key: str) -> list[dict[str, Any]]:
    items = row.get(key) or []
    if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
        raise InputError(f"`{key}` should be a list of objects.")
    return items


def _parse_float_array(values: Any, shape: tuple[int, ...], description: str) -> np.ndarray:
    """Returns `values` as floats [n, *shape]. `description` starts the error message."""
    message = f"{description} should be {math.prod(shape)} finite number(s)."
    try:
        array = np.array(values, float) if values != [] else np.zeros((0, *shape))
    except (TypeError, ValueError, OverflowError) as error:
        raise InputError(message) from error
    if not array.ndim or array.shape[1:] != shape or not (np.abs(array) < MAX_COORDINATE).all():
        raise InputError(message)
    return array


# The steps of `NuScenesEvaluator`.

_PERCEPTION_RANGE = 50.0  # Meters.


def score_collisions(results: MatchedResults) -> list[MetricColumns]:
    """Returns each model's collision rates, in which a failed plan counts as a collision.

    The columns are empty if ground-truth waypoints were prefilled or the examples are not annotated.
    """
    if results.model_with_prefilled_waypoints:
        return [{} for _ in results.models]
    collisions = _detect_collisions(results)
    if collisions is None:
        log.warning("The collision rate is omitted: it needs annotated rows from `prepare nuscenes` as --test_set_path")
        return [{} for _ in results.models]
    model_columns = []
    for model_collisions in collisions:
        rates = {
            f"collision_{seconds}s": model_collisions[:, : round(seconds / STEP_SECONDS)].max(axis=1)
            for seconds in results.protocol.l2_seconds
        }
        model_columns.append(rates | {"collision": np.mean(list(rates.values()), axis=0)})
    return model_columns


def submit_detections(results: MatchedResults, path: epath.Path) -> None:
    """Writes the first model's boxes. The devkit requires every sample, so one with no result has an empty list."""
    examples, model = results.examples, results.models[0]
    _check_key_frames(examples)

    def iterate_entries() -> Iterator[tuple[str, list[dict[str, Any]]]]:
        missing_count = 0
        for example, prediction in zip(examples, model.predictions, strict=True):
            pose, row, token = example.load_sample().pose, prediction.read_row(), example.identity.token
            if pose is None or not token:
                raise InputError(
                    f"{example.identity.location} needs a `token` and a `pose`. Pass `prepare`'s --test_set_path."
                )
            missing_count += row.get("boxes") is None
            with add_error_context(prediction.identity.location):
                entries = format_detection_entries(token, read_boxes(row), pose)
            yield token, entries
        if missing_count == len(examples):
            raise InputError(f"--submission: No row of {model.name} has `boxes`.")
        if missing_count:
            log.warning("%d of %d samples have no `boxes`, and are submitted with none", missing_count, len(examples))

    write_detection_submission(path, iterate_entries())


def draw_nuscenes_prediction(example: EvalExample, prediction: Prediction) -> dict[str, np.ndarray]:
    """Returns images, keyed by caption, of the predicted and ground-truth boxes, lanes and plan, and of attention."""
    sample, row = example.load_sample(), prediction.read_row()
    if not (sample.scene or any(row.get(key) for key in ("boxes", "lanes", "attention"))):
        return {}
    with add_error_context(prediction.identity.location):
        detections, lanes = read_boxes(row), read_lanes(row)
        attention = read_attention(row, len(sample.images))
    tracks = sample.scene.tracks if sample.scene else ()
    images = draw_perception(
        list(_iterate_camera_views(sample, attention)),
        boxes=zip(detections.boxes, detections.scores, strict=True),
        lanes=lanes,
        plan=prediction.plan,
        true_boxes=[track.box_at(0) for track in tracks if track.times[0] <= 0 <= track.times[-1]],
        true_lanes=() if sample.lanes is None else sample.lanes,
        true_plan=example.ground_truth,
        max_range=_PERCEPTION_RANGE,
    )
    legend = (
        "Bird's-eye view. The ground truth is blue. The model's boxes are orange and its lanes green, "
        f"from a score of {SCORE_THRESHOLD}."
    )
    return {legend if caption == BEV_CAPTION else caption: image for caption, image in images.items()}


def _detect_collisions(results: MatchedResults) -> np.ndarray | None:
    """Returns [models, examples, steps], or None if an example has no scene or ground truth, or none has a vehicle."""
    collisions = np.ones((len(results.models), len(results.examples), results.protocol.shape[0]))
    has_vehicles = False
    for index, example in enumerate(results.examples):
        scene = example.load_sample().scene
        if not scene or example.ground_truth is None:
            return None
        has_vehicles |= any(track.label.startswith("vehicle.") for track in scene.tracks)
        for model_index, model in enumerate(results.models):
            if (plan := model.predictions[index].plan) is not None:
                collisions[model_index, index] = detect_plan_collisions(plan, example.ground_truth, scene.tracks)
    return collisions if has_vehicles else None


def _check_key_frames(examples: Sequence[EvalExample]) -> None:
    """Raises unless each scene's key frames start at time 0, and each one that has a future has a successor."""
    frames_by_log: dict[str, list[tuple[float, bool]]] = collections.defaultdict(list)
    for sample in (example.load_sample() for example in examples):
        if sample.log:
            frames_by_log[sample.log].append((sample.time, bool(sample.scene and len(sample.scene.future))))
    for name, frames in frames_by_log.items():
        has_gap = any(
            has_future and next_time - time > 1.5 * STEP_SECONDS
            for (time, has_future), (next_time, _) in itertools.pairwise([*sorted(frames), (np.inf, False)])
        )
        if min(frames)[0] > 0 or has_gap:
            raise InputError(
                f"--submission: --test_set_path is missing key frames of {name}, and the devkit needs all of them. "
                "Write it with `prepare nuscenes --every_frame`, and run infer on that file."
            )


def _iterate_camera_views(sample: Sample, attention: Sequence[np.ndarray]) -> Iterator[CameraView]:
    """Yields the input images and then the record's other views, if readable and with a calibration or attention."""
    image_count, names = len(sample.images), sample.image_views
    if len(set(names)) < image_count:
        names = tuple(f"camera {index + 1}" for index in range(image_count))
    placeholders: list[Any] = [None] * image_count
    cameras: Sequence[Camera | None] = sample.cameras or [*placeholders[1:], sample.camera]
    views: list[tuple] = list(zip(names, sample.images, cameras, attention or placeholders, strict=False))
    scene_cameras = sample.scene.cameras if sample.scene else {}
    views += [(name, view, scene_cameras.get(name), None) for name, view in sample.views.items() if name not in names]
    for name, image, camera, weights in views:
        if camera or weights is not None:
            try:
                yield CameraView(name.replace("_", " "), read_pixels(image), camera, weights)
            except InputError as error:
                log.warning("%s: %s", sample.source_location, error)
