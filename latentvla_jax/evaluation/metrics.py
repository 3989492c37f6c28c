"""Displacement errors, future-frame metrics and bootstrap confidence intervals.

The metrics that `evaluate` reports for a plan are defined in `plan_metrics`.
"""

import contextlib
import io
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import tqdm
from etils import epath
from PIL import Image

from latentvla_jax.data.images import read_pixels, resize_into
from latentvla_jax.data.sample import ImageInput, Sample
from latentvla_jax.driving.scene import STEP_SECONDS, compute_waypoint_distances
from latentvla_jax.evaluation.matching import EvalExample
from latentvla_jax.evaluation.options import PlanProtocol
from latentvla_jax.evaluation.predictions import Prediction
from latentvla_jax.tokenization.frames import parse_frames
from latentvla_jax.utils.errors import InputError, add_error_context

if TYPE_CHECKING:
    from latentvla_jax.evaluation.frame_codec import FrameCodec


# Means with bootstrap confidence intervals.

_RESAMPLE_COUNT = 2000
_MIN_LOG_COUNT = 10  # Fewer logs do not estimate the variance between logs reliably.

MetricColumns = dict[str, np.ndarray]
"""Maps each metric to its values [examples] for the scenes or questions, with NaN where it does not apply."""


class MeanEstimate(NamedTuple):
    """A mean over `sample_count` values, and its 95% confidence interval."""

    mean: float
    low: float
    high: float
    sample_count: int


def assign_log_ids(logs: Sequence[str]) -> np.ndarray | None:
    """Returns a zero-based id [examples] for each log name, or None if one is empty or too few differ to resample."""
    names, log_ids = np.unique(logs, return_inverse=True)
    return log_ids if all(logs) and len(names) >= _MIN_LOG_COUNT else None


def bootstrap_means(columns: Mapping[str, np.ndarray], log_ids: np.ndarray | None = None) -> dict[str, MeanEstimate]:
    """Returns the mean and the seeded percentile interval of each column that has any value.

    The frames of a log are correlated, so with `log_ids` [examples] entire logs are resampled.
    """
    columns = {name: values for name, values in columns.items() if not np.isnan(values).all()}
    if not columns:
        return {}
    table = np.stack(list(columns.values()), axis=1)
    counts, sums = (~np.isnan(table)).astype(float), np.nan_to_num(table)
    if log_ids is not None:
        counts, sums = (np.stack([np.bincount(log_ids, row) for row in array.T], axis=1) for array in (counts, sums))
    rng, size = np.random.default_rng(0), len(sums)
    resamples = (np.bincount(rng.integers(size, size=size), minlength=size) for _ in range(_RESAMPLE_COUNT))
    with np.errstate(invalid="ignore"):  # A resample may contain no value of a sparse column.
        means = [weights @ sums / (weights @ counts) for weights in (draw.astype(float) for draw in resamples)]
    low, high = np.nanquantile(means, (0.025, 0.975), axis=0).tolist()
    return {
        name: MeanEstimate(float(np.nanmean(column)), low[index], high[index], int(counts[:, index].sum()))
        for index, (name, column) in enumerate(columns.items())
    }


def compute_paired_differences(columns: MetricColumns, baseline: MetricColumns) -> MetricColumns:
    """Subtracts `baseline` per example, so that the variance due to scene difficulty cancels."""
    return {name: values - baseline[name] for name, values in columns.items() if name in baseline}


# Displacement errors between plans and ground-truth trajectories: ADE, FDE and L2.

IMAGE_COORDINATE_RANGE = 1000


def compute_displacement(
    plans: Sequence[np.ndarray | None],
    targets: Sequence[np.ndarray],
    protocol: PlanProtocol,
    scales: np.ndarray | None = None,
    prefilled_counts: Sequence[int] = (),
) -> MetricColumns:
    """Like `compute_lenient_displacement`, but scores a failed plan as a stationary one.

    A stationary plan stays at the origin, or in image coordinates at the first ground-truth point.
    """
    starts = [target[:1] if protocol.in_image_coordinates else np.zeros_like(target[:1]) for target in targets]
    filled_plans = [
        start.repeat(len(target) - protocol.prefix_length, axis=0) if plan is None else plan
        for plan, target, start in zip(plans, targets, starts, strict=True)
    ]
    return compute_lenient_displacement(filled_plans, targets, protocol, scales, prefilled_counts)


def compute_lenient_displacement(
    plans: Sequence[np.ndarray | None],
    targets: Sequence[np.ndarray],
    protocol: PlanProtocol,
    scales: np.ndarray | None = None,
    prefilled_counts: Sequence[int] = (),
) -> MetricColumns:
    """Returns the errors as the official OneVL code does: NaN for no plan, and over the shorter of unequal lengths.

    Args:
        plans: each [points, dims], without the protocol's prefix. `targets` include the prefix.
        scales: [examples, 2], the size of one unit of x and of y.
        prefilled_counts: the number of each plan's leading waypoints that are ground truth and are not scored.
    """
    l2_steps = [round(seconds / STEP_SECONDS) - 1 for seconds in protocol.l2_seconds]
    table = np.full((len(plans), 2 + 2 * len(l2_steps)), np.nan)
    for index, (plan, target) in enumerate(zip(plans, targets, strict=True)):
        skipped_count = max(prefilled_counts[index] - protocol.prefix_length, 0) if prefilled_counts else 0
        if plan is not None and skipped_count < len(plan):
            scale = 1 if scales is None else scales[index]
            target = target[protocol.prefix_length :][: len(plan)]
            errors = compute_waypoint_distances(plan[: len(target), :2] * scale, target[:, :2] * scale)
            errors[:skipped_count] = np.nan
            cumulative_means = (errors[: step + 1].mean() for step in l2_steps)
            table[index] = errors[skipped_count:].mean(), errors[-1], *errors[l2_steps], *cumulative_means
    columns = {"ade": table[:, 0], "fde": table[:, 1]}
    if l2_steps:
        l2_errors, averaged_errors = np.split(table.T[2:], 2)
        conventions = {"l2": l2_errors} | ({"l2_averaged": averaged_errors} if protocol.l2_averaged else {})
        for name, rows in conventions.items():
            columns |= {f"{name}_{seconds}s": row for seconds, row in zip(protocol.l2_seconds, rows, strict=True)}
            columns[name] = rows.mean(axis=0)
    return columns


def compute_pixel_scales(examples: Sequence[EvalExample], image_size: tuple[int, int] | None) -> np.ndarray:
    """Returns the pixels per image coordinate unit [examples, 2], for `image_size` or else each example's image."""
    return np.array([image_size or _read_image_size(example) for example in examples]) / IMAGE_COORDINATE_RANGE


def _read_image_size(example: EvalExample) -> tuple[int, int]:
    try:
        image = example.load_sample().images[0]
        with io.BytesIO(image) if isinstance(image, bytes) else epath.Path(str(image)).open("rb") as file:
            return Image.open(file).size
    except (OSError, ValueError, IndexError, Image.DecompressionBombError) as error:
        raise InputError(
            f"{example.identity.location}: Cannot read the image, whose size converts errors to pixels ({error}). "
            "Pass --image_base_path, or --image_size=WxH (1920x1080 for ROADWork)."
        ) from error


# Token accuracy and PSNR of predicted future frames.

_MAX_PSNR = 100.0  # The PSNR of identical images.


def compute_future_columns(
    examples: Sequence[EvalExample], predictions: Sequence[Prediction], codec: "FrameCodec | None"
) -> MetricColumns:
    """Returns `token_accuracy`, `psnr` and `psnr_decoded`. Missing, malformed or wrongly sized frames score 0."""
    example_scores = []
    progress = tqdm.tqdm(examples, "future frames", unit="scene", mininterval=1, delay=2)
    for example, prediction in zip(progress, predictions, strict=True):
        with add_error_context(prediction.identity.location):
            example_scores.append(_score_grids(example.load_sample(), _parse_predicted_grids(prediction), codec))
    names = ("token_accuracy", "psnr", "psnr_decoded")
    return {name: np.array([scores.get(name, np.nan) for scores in example_scores]) for name in names}


def _parse_predicted_grids(prediction: Prediction) -> list[np.ndarray]:
    """Returns the code grids, or an empty list for malformed frames, which are not repaired."""
    with contextlib.suppress(InputError):
        return parse_frames(prediction.read_future_text() if prediction.read_future_text else "")
    return []


def _compute_psnr(image: np.ndarray, target: np.ndarray) -> float:
    squared_error = np.mean((image.astype(float) - target) ** 2)
    return min(_MAX_PSNR, float(10 * np.log10(255**2 / squared_error))) if squared_error else _MAX_PSNR


def _score_grids(sample: Sample, grids: list[np.ndarray], codec: "FrameCodec | None") -> dict[str, float]:
    """PSNR is computed against the sample's camera frames if it has them, and otherwise against its decoded tokens."""
    with add_error_context(sample.source_location):
        target_grids = parse_frames(sample.future())
    camera_frames = sample.future_images if codec else ()
    if not target_grids and not camera_frames:
        return {}
    psnr_name = "psnr" if camera_frames else "psnr_decoded"
    if target_grids:
        has_valid_shapes = [grid.shape for grid in grids] == [target.shape for target in target_grids]
    else:
        has_valid_shapes = all(codec and grid.size <= codec.max_codes_per_frame for grid in grids)
    if not has_valid_shapes or (camera_frames and len(grids) != len(camera_frames)):
        return {"token_accuracy": 0.0} | ({psnr_name: 0.0} if codec else {})
    scores = {}
    if codec:
        images = codec.decode_grids(grids)
        if camera_frames:
            targets = [_resize_to_shape(frame, image.shape) for frame, image in zip(camera_frames, images, strict=True)]
        else:
            targets = codec.decode_grids(target_grids)
        target_grids = target_grids or [codec.encode(target) for target in targets]
        scores[psnr_name] = float(np.mean(list(map(_compute_psnr, images, targets))))
    is_correct = np.concatenate([np.ravel(grid == target) for grid, target in zip(grids, target_grids, strict=True)])
    return {"token_accuracy": float(is_correct.mean())} | scores


def _resize_to_shape(image: ImageInput, shape: tuple[int, ...]) -> np.ndarray:
    resized = np.empty(shape, np.uint8)
    resize_into(read_pixels(image), resized)
    return resized
