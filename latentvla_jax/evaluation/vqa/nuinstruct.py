"""NuInstruct's metrics, following LECDrive's scripts. As in its table, accuracy, MAP and BLEU are percentages."""

import contextlib
import re
from collections.abc import Sequence

import numpy as np

from latentvla_jax.driving.scene import MAX_COORDINATE
from latentvla_jax.evaluation.vqa.base import (
    Question,
    Reply,
    VQAMetrics,
    compute_category_means,
    compute_language_scores,
    compute_named_mean,
)
from latentvla_jax.utils.errors import InputError, add_error_context, make_unknown_name_error

_SCALAR_TASKS = ("perception-speed", "perception-instance_count")
_VECTOR_TASKS = ("perception-distance", "prediction-motion_ego", "prediction-motion_other")
_CLASSIFICATION_TASKS = (
    *("perception-closest", "perception-status", "perception-in_the_same_road"),
    *("prediction-status_ego", "prediction-status_others"),
)
_TASKS_EXCLUDED_FROM_MAP = ("risk-braking", "risk-overtaking", "risk-non")
_OBJECT_CLASSES = (
    *("animal", "barrier", "bicycle", "bicycle_rack", "bus", "car", "construction", "debris", "emergency"),
    *("motorcycle", "pedestrian", "pushable_pullable", "trafficcone", "trailer", "truck"),
)
_IOU_THRESHOLDS = np.arange(50, 100, 5) / 100
_RECALL_LEVELS = np.arange(11) / 10

_CLASS_TAG_PATTERN = re.compile(r"<([^<>]*+)>")
_VECTOR_PATTERN = re.compile(r"\(([^(),]++,[^()]++)\)")
_BOX_PATTERN = re.compile(r"\[[^\[\],]*+,([^\[\]]++)\]")  # Captures the numbers after the camera's name.


def score_nuinstruct(questions: Sequence[Question], replies: Sequence[Reply]) -> VQAMetrics:
    """Returns each metric as a mean over its tasks, and `score` if all four metrics have questions."""
    columns = {name: np.full(len(questions), np.nan) for name in ("mae", "accuracy", "map")}
    reasoning_pairs = []
    for index, (question, reply) in enumerate(zip(questions, replies, strict=True)):
        category, ground_truth = question.category, question.ground_truth
        with add_error_context(question.location):
            if category in (*_SCALAR_TASKS, *_VECTOR_TASKS):
                columns["mae"][index] = _compute_absolute_error(reply.text, ground_truth, category in _VECTOR_TASKS)
            elif category in _CLASSIFICATION_TASKS:
                columns["accuracy"][index] = 100 * (
                    not reply.failure and _parse_class_name(reply.text) == _parse_class_name(ground_truth)
                )
            elif category.startswith("risk-"):
                columns["map"][index] = (
                    0 if reply.failure else 100 * _compute_mean_average_precision(reply.text, ground_truth)
                )
            elif category.startswith("reasoning"):
                reasoning_pairs.append((reply.text, ground_truth))
            else:
                raise make_unknown_name_error(
                    "NuInstruct task",
                    category,
                    (*_SCALAR_TASKS, *_VECTOR_TASKS, *_CLASSIFICATION_TASKS, "risk-*", "reasoning"),
                )
    tasks = {name: compute_category_means(questions, values) for name, values in columns.items()}
    metrics: dict[str, float] = {}
    for name, means in tasks.items():
        metrics |= compute_named_mean(
            name, (mean for category, mean in means.items() if category not in _TASKS_EXCLUDED_FROM_MAP)
        )
    language = compute_language_scores(*zip(*reasoning_pairs, strict=True)) if reasoning_pairs else {}
    if language:
        metrics["bleu"] = 100 * language["bleu_4"]
    if len(metrics) == 4:
        metrics = {
            "score": max((metrics["accuracy"] + metrics["map"] + metrics["bleu"] - metrics["mae"]) / 4, 0),
            **metrics,
        }
    return VQAMetrics(metrics | {"tasks": tasks, "reasoning": language}, columns)


def _parse_numbers(text: str, count: int) -> np.ndarray | None:
    with contextlib.suppress(ValueError):
        numbers = np.array([float(number) for number in text.split(",")])
        if len(numbers) == count and (np.abs(numbers) < MAX_COORDINATE).all():
            return numbers
    return None


def _parse_quantity(text: str, is_vector: bool) -> np.ndarray | None:
    if not is_vector:
        return _parse_numbers(text, 1)
    return _parse_numbers(match[1], 2) if (match := _VECTOR_PATTERN.search(text)) else None


def _compute_absolute_error(reply: str, ground_truth: str, is_vector: bool) -> float:
    """Returns the absolute error. For a reply that does not parse, returns the L1 norm of `ground_truth`."""
    predicted, target = _parse_quantity(reply, is_vector), _parse_quantity(ground_truth, is_vector)
    if target is None:
        expected = "(x, y)" if is_vector else "a number"
        raise InputError(f"Ground-truth reply should be {expected}, not {ground_truth[:60]!r}.")
    if predicted is None:
        return np.abs(target).sum()
    return np.abs(predicted - target).sum() // 2 if is_vector else np.abs(predicted - target).sum()


def _parse_class_name(text: str) -> str:
    return match[1] if (match := _CLASS_TAG_PATTERN.search(text)) else text


def _parse_boxes(text: str) -> dict[str, list[np.ndarray]]:
    """Returns the boxes (x0, y0, x1, y1) per class in `<car>[c0,1,2,3,4];...`. The scripts ignore the camera too."""
    objects: dict[str, list[np.ndarray]] = {}
    for item in text.split(";"):
        name, coordinates = _CLASS_TAG_PATTERN.search(item), _BOX_PATTERN.search(item)
        if (
            name
            and coordinates
            and name[1].lower() in _OBJECT_CLASSES
            and (box := _parse_numbers(coordinates[1], 4)) is not None
        ):
            objects.setdefault(name[1].lower(), []).append(box)
    return objects


def _compute_mean_average_precision(reply: str, ground_truth: str) -> float:
    """Returns the mean AP over the classes in either text, or NaN if neither has any.

    LECDrive's script first converts its model's percentages to pixels, which drops all but one box. This does not.
    """
    predicted, target = _parse_boxes(reply), _parse_boxes(ground_truth)
    precisions = [
        _compute_average_precision(np.array(predicted[name]), np.array(target[name]))
        if name in predicted and name in target
        else 0.0
        for name in sorted(predicted | target)
    ]
    return float(np.mean(precisions)) if precisions else np.nan


def _compute_average_precision(predicted: np.ndarray, target: np.ndarray) -> float:
    """Returns the 11-point AP of boxes [n, 4] in their order in the reply, averaged over the IoU thresholds."""
    intersection = _compute_area(
        np.maximum(predicted[:, None, :2], target[:, :2]), np.minimum(predicted[:, None, 2:], target[:, 2:])
    )
    union = (
        _compute_area(predicted[:, :2], predicted[:, 2:])[:, None]
        + _compute_area(target[:, :2], target[:, 2:])
        - intersection
    )
    ious = np.divide(intersection, union, out=np.zeros_like(intersection), where=union > 0)
    # Each box is assigned to the target with its highest IoU. Only a target's first box is a true positive.
    exceeds_threshold = ious.max(axis=1) >= _IOU_THRESHOLDS[:, None]
    is_assigned = ious.argmax(axis=1)[:, None] == range(len(target))
    true_positives = np.logical_or.accumulate(exceeds_threshold[..., None] & is_assigned, axis=1).sum(axis=2)
    precision, recall = true_positives / np.arange(1, len(predicted) + 1), true_positives / len(target)
    return float((precision[..., None] * (recall[..., None] >= _RECALL_LEVELS)).max(axis=1).mean())


def _compute_area(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    return np.maximum(high - low, 0).prod(axis=-1)
