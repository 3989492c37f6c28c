"""Simple metrics and images of OneDrive's boxes and lanes. The official detection metrics are the nuScenes devkit's."""

import collections
import itertools
from collections.abc import Iterable

import numpy as np
import scipy

from latentvla_jax.data.batch import Arrays
from latentvla_jax.data.images import read_pixels
from latentvla_jax.data.sample import Sample
from latentvla_jax.driving import visualization
from latentvla_jax.methods.onedrive.settings import VEHICLE_CLASSES
from latentvla_jax.methods.onedrive.targets import find_visible_objects
from latentvla_jax.tokenization.trajectory import parse_waypoints

SCORED_RANGE = 30.0  # Meters from the ego vehicle.
MATCH_DISTANCE = 2.0  # Meters between centers.


def score_detections(perceptions: Iterable[Arrays], samples: Iterable[Sample]) -> dict[str, float]:
    """Returns the recall and precision of vehicles, and the mean point error of lanes."""
    counts: collections.Counter[str] = collections.Counter()
    lane_errors: list[float] = []
    for perception, sample in zip(perceptions, samples, strict=True):
        if "boxes" in perception and (objects := find_visible_objects(sample, np.inf)):
            is_vehicle = (perception["scores"] >= visualization.SCORE_THRESHOLD) & (
                perception["labels"] < len(VEHICLE_CLASSES)
            )
            true_centers = objects.boxes[objects.labels < len(VEHICLE_CLASSES), :2]
            counts.update(count_vehicle_matches(perception["boxes"][is_vehicle, :2], true_centers))
        if "lanes" in perception and sample.lanes is not None:
            differences = sample.lanes[:, None] - perception["lanes"][: len(sample.lanes)]
            distances = np.linalg.norm(differences, axis=-1).mean(-1)
            lane_errors += distances[scipy.optimize.linear_sum_assignment(distances)].tolist()
    lane_metrics = {"lane_error": float(np.mean(lane_errors))} if lane_errors else {}
    if not counts["ground_truth"]:
        return lane_metrics
    return {
        "vehicles": counts["ground_truth"],
        "vehicle_recall": counts["true_positives"] / counts["ground_truth"],
        "vehicle_precision": counts["true_positives"] / max(counts["true_positives"] + counts["false_positives"], 1),
        **lane_metrics,
    }


def count_vehicle_matches(predicted_centers: np.ndarray, true_centers: np.ndarray) -> dict[str, int]:
    """Greedily matches `predicted_centers` [n, 2] to `true_centers` [m, 2], and counts within `SCORED_RANGE`."""
    is_unmatched, false_positives = np.ones(len(true_centers), bool), 0
    for center in predicted_centers:
        distances = np.where(is_unmatched, np.linalg.norm(true_centers - center, axis=-1), np.inf)
        if distances.min(initial=np.inf) <= MATCH_DISTANCE:
            is_unmatched[distances.argmin()] = False
        else:
            false_positives += int(np.linalg.norm(center) <= SCORED_RANGE)
    is_in_range = np.linalg.norm(true_centers, axis=-1) <= SCORED_RANGE
    return {
        "ground_truth": int(is_in_range.sum()),
        "true_positives": int((is_in_range & ~is_unmatched).sum()),
        "false_positives": false_positives,
    }


def draw_detections(perception: Arrays, sample: Sample, max_range: float) -> dict[str, np.ndarray]:
    """Returns images of one frame's boxes, lanes, plan and attention."""
    views = itertools.zip_longest(map(read_pixels, sample.images), sample.cameras, perception.get("attention", ()))
    objects = find_visible_objects(sample, max_range)
    return visualization.draw_perception(
        [visualization.CameraView(f"view {number}", *view) for number, view in enumerate(views, 1)],
        boxes=zip(perception.get("boxes", ()), perception.get("scores", ()), strict=True),
        lanes=zip(perception.get("lanes", ()), perception.get("lane_scores", ()), strict=True),
        plan=perception.get("waypoints"),
        true_boxes=objects.boxes if objects else (),
        true_lanes=() if sample.lanes is None else sample.lanes,
        true_plan=parse_waypoints(sample.answer),
        max_range=max_range,
    )
