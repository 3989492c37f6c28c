"""Metrics and images that compare LECDrive's dense predictions with the teachers' arrays."""

import collections
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from latentvla_jax.data.batch import Arrays
from latentvla_jax.data.images import read_pixels
from latentvla_jax.data.sample import Sample
from latentvla_jax.data.teachers import TEACHER_CLASSES, teacher_array
from latentvla_jax.methods.lecdrive.experts import MAX_DEPTH

_CLASS_COLORS = np.array(
    [(40, 40, 48), (0, 150, 255), (255, 70, 110), (255, 200, 0), (255, 120, 0), (240, 240, 240), (60, 200, 110)],
    np.uint8,
)
_MIN_COLORED_DEPTH = 2.0  # Meters.


def _get_ground_truth(perception: Arrays, sample: Sample) -> Arrays:
    """Returns the sample's teacher arrays that have the same shape as the prediction."""
    arrays = {name: teacher_array(sample, name) for name in perception if name in sample.teachers}
    return {name: array for name, array in arrays.items() if array.shape == perception[name].shape}


def score_dense_predictions(perceptions: Iterable[Arrays], samples: Iterable[Sample]) -> dict[str, float]:
    """Returns each head's metrics, and those of two constant baselines that are optimal for these samples.

    The baseline "_constant" predicts one value everywhere, and "_pixel_constant" one fixed image for each view.
    """
    accumulators: dict[str, _RegressionMetrics | _SegmentationMetrics] = {
        "features": _RegressionMetrics(),
        "classes": _SegmentationMetrics(),
        "depth": _RegressionMetrics(MAX_DEPTH),
    }
    for perception, sample in zip(perceptions, samples, strict=True):
        for name, targets in _get_ground_truth(perception, sample).items():
            for view_index, (predicted, target) in enumerate(zip(perception[name], targets, strict=True)):
                accumulators[name].add_view(view_index, predicted, target)
    return {
        f"{name}_{metric}": float(value)
        for name, accumulator in accumulators.items()
        for metric, value in accumulator.compute_metrics().items()
    }


class _RegressionMetrics:
    """Accumulates the root mean squared error. With `max_value`, only targets in (0, `max_value`] count."""

    def __init__(self, max_value: float | None = None) -> None:
        self._max_value, self._squared_error, self._squared_target = max_value, 0.0, 0.0
        self._counts: dict[int, Any] = collections.defaultdict(int)
        self._sums: dict[int, Any] = collections.defaultdict(float)

    def add_view(self, view_index: int, predicted: np.ndarray, target: np.ndarray) -> None:
        predicted, target = np.atleast_3d(predicted, target.astype(np.float64))
        is_valid = (target > 0) & (target <= self._max_value) if self._max_value else np.ones(target.shape, bool)
        self._squared_error += np.square(predicted - target).sum(where=is_valid)
        self._squared_target += np.square(target).sum(where=is_valid)
        self._counts[view_index] += is_valid
        self._sums[view_index] += target * is_valid

    def compute_metrics(self) -> dict[str, float]:
        counts, sums = np.array(list(self._counts.values())), np.array(list(self._sums.values()))
        if not counts.any():
            return {}

        def compute_error_of_mean(axes: tuple[int, ...]) -> float:
            return self._squared_target - (np.square(sums.sum(axes)) / np.maximum(counts.sum(axes), 1)).sum()

        squared_errors = {
            "rmse": self._squared_error,
            "rmse_constant": compute_error_of_mean((0, 1, 2)),
            "rmse_pixel_constant": compute_error_of_mean(()),
        }
        return {name: np.sqrt(max(error, 0) / counts.sum()) for name, error in squared_errors.items()}


class _SegmentationMetrics:
    """Accumulates pixel accuracy and the mean IoU of the classes that occur. Baselines predict the mode."""

    def __init__(self) -> None:
        self._confusion = np.zeros((len(TEACHER_CLASSES), len(TEACHER_CLASSES)), int)  # [predicted, true]
        self._counts: dict[int, Any] = collections.defaultdict(int)

    def add_view(self, view_index: int, predicted: np.ndarray, target: np.ndarray) -> None:
        np.add.at(self._confusion, (predicted, target), 1)
        self._counts[view_index] += np.eye(len(TEACHER_CLASSES), dtype=np.int32)[target]

    def compute_metrics(self) -> dict[str, float]:
        if not self._counts:
            return {}
        counts = np.reshape(list(self._counts.values()), (-1, len(TEACHER_CLASSES)))
        confusions = {"": self._confusion}
        for suffix, groups in {"_constant": counts.sum(0, keepdims=True), "_pixel_constant": counts}.items():
            confusions[suffix] = np.zeros_like(self._confusion)
            np.add.at(confusions[suffix], groups.argmax(1), groups)
        accuracies = {f"accuracy{suffix}": matrix.trace() / matrix.sum() for suffix, matrix in confusions.items()}
        return accuracies | {f"miou{suffix}": _compute_mean_iou(matrix) for suffix, matrix in confusions.items()}


def _compute_mean_iou(confusion: np.ndarray) -> float:
    intersections, true_counts = confusion.diagonal(), confusion.sum(0)
    unions = true_counts + confusion.sum(1) - intersections
    return (intersections[true_counts > 0] / unions[true_counts > 0]).mean()


def draw_dense_predictions(perception: Arrays, sample: Sample) -> dict[str, np.ndarray]:
    """Returns the input views side by side, and an image for each head with any ground truth below its prediction."""
    frames = [read_pixels(image) for image in sample.images]
    if len({frame.shape for frame in frames}) == 1:
        images = {"views": np.hstack(frames)}
    else:
        images = {f"view {number}": frame for number, frame in enumerate(frames, 1)}
    ground_truth = _get_ground_truth(perception, sample)
    for name in (name for name in _COLORIZERS if name in perception):
        rows = np.stack([perception[name], *([ground_truth[name]] if name in ground_truth else [])])
        caption = f"{name}: model over teacher" if name in ground_truth else name
        images[caption] = np.vstack([np.hstack(row) for row in _COLORIZERS[name](rows)])
    return images


def _colorize_features(rows: np.ndarray) -> np.ndarray:
    """Maps the three principal components of the last row, which is the teacher's if there is one, to RGB."""
    cells = rows[-1].reshape(-1, rows.shape[-1])
    centered = cells - cells.mean(0)
    colors = rows @ np.linalg.eigh(centered.T @ centered)[1][:, ::-1].take(range(3), axis=1, mode="clip")
    low, high = np.percentile(colors[-1].reshape(-1, 3), (1, 99), axis=0)
    return (255 * np.clip((colors - low) / np.maximum(high - low, 1e-9), 0, 1)).astype(np.uint8)


def _colorize_depth(rows: np.ndarray) -> np.ndarray:
    """Maps 2 m to red and 60 m to blue. Depths that are unknown or beyond `MAX_DEPTH` are black."""
    import matplotlib  # Slow to import, and most plans draw nothing.

    proximity = np.log(MAX_DEPTH / np.clip(rows, _MIN_COLORED_DEPTH, MAX_DEPTH)) / np.log(
        MAX_DEPTH / _MIN_COLORED_DEPTH
    )
    return matplotlib.colormaps["turbo"](proximity, bytes=True)[..., :3] * ((rows > 0) & (rows <= MAX_DEPTH))[..., None]


_COLORIZERS: Mapping[str, Callable[[np.ndarray], np.ndarray]] = {
    "features": _colorize_features,
    "classes": _CLASS_COLORS.__getitem__,
    "depth": _colorize_depth,
}
