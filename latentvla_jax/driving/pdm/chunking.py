"""Runs fixed-shape kernels over arrays of any length, and reduces their results."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from latentvla_jax.utils.errors import InputError


class LazyGather(NamedTuple):
    """The array `table[rows]`, which is materialized one chunk at a time."""

    table: np.ndarray
    rows: np.ndarray


def map_in_chunks(kernel: Callable[..., Any], chunk_size: int, *arguments: np.ndarray | LazyGather) -> Any:
    """Applies `kernel` to all rows of `arguments`, `chunk_size` rows at a time, on the CPU in float64."""
    gathers = [
        argument if isinstance(argument, LazyGather) else LazyGather(argument, np.arange(len(argument)))
        for argument in arguments
    ]
    count = len(gathers[0].rows)
    results = []
    with jax.enable_x64(True), jax.default_device(get_cpu_device()):
        if not count:
            shapes = (jax.ShapeDtypeStruct((chunk_size, *table.shape[1:]), table.dtype) for table, _ in gathers)
            return jax.tree.map(
                lambda output: np.zeros((0, *output.shape[1:]), output.dtype), jax.eval_shape(kernel, *shapes)
            )
        for start in range(0, count, chunk_size):
            # The last chunk is padded with the last row.
            chunk_indices = np.minimum(np.arange(start, start + chunk_size), count - 1)
            results.append(jax.tree.map(np.asarray, kernel(*(table[rows[chunk_indices]] for table, rows in gathers))))
    return jax.tree.map(lambda *chunks: np.concatenate(chunks)[:count], *results)


def enable_cpu_backend() -> None:
    """Appends "cpu" to `jax_platforms` if it is missing, as with JAX_PLATFORMS=tpu.

    This takes effect only before JAX initializes its backends. The CPU comes last, so it is not the default device.
    """
    platforms = jax.config.values["jax_platforms"]
    if platforms and "cpu" not in platforms.split(","):
        jax.config.update("jax_platforms", f"{platforms},cpu")


def get_cpu_device() -> Any:
    enable_cpu_backend()
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError as error:
        raise InputError(
            f"The scorer runs on the CPU, which JAX cannot use ({error}). "
            "Unset JAX_PLATFORMS, or add the CPU to it, as in JAX_PLATFORMS=tpu,cpu."
        ) from error


def reduce_segments(operation: np.ufunc, values: np.ndarray, segment_ids: np.ndarray, count: int) -> np.ndarray:
    """Reduces `values` by ascending `segment_ids` into `count` rows. Empty segments are 0."""
    reduced = np.zeros((count, *values.shape[1:]), values.dtype)
    segment_starts = np.flatnonzero(np.diff(segment_ids, prepend=-1))
    reduced[segment_ids[segment_starts]] = operation.reduceat(values, segment_starts, axis=0)
    return reduced


def expand_ranges(starts: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the range id and the value of every integer in the ranges given by `starts` and `lengths`."""
    range_ids = np.repeat(np.arange(len(starts)), lengths)
    return range_ids, np.arange(len(range_ids)) + (starts - lengths.cumsum() + lengths)[range_ids]


def compute_bounds(points: np.ndarray, margin: float | np.ndarray = 0.0) -> np.ndarray:
    """Returns (min x, min y, max x, max y) [N, 4] of `points` [N, T, 2], ignoring NaN."""
    x, y = points[..., 0], points[..., 1]
    low, high = np.fmin.reduce, np.fmax.reduce
    return np.stack([low(x, 1) - margin, low(y, 1) - margin, high(x, 1) + margin, high(y, 1) + margin], axis=1)


def find_overlapping_bounds(bounds: np.ndarray, others: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the indices of all intersecting pairs of `bounds` [N, 4] and `others` [M, 4], in ascending order."""
    (x0, y0, x1, y1), (other_x0, other_y0, other_x1, other_y1) = bounds.T[..., None], others.T
    rows, columns = np.nonzero((x0 <= other_x1) & (other_x0 <= x1) & (y0 <= other_y1) & (other_y0 <= y1))
    return rows, columns


def concatenate_columns(scene_columns: Sequence[Sequence[np.ndarray]]) -> list[np.ndarray]:
    """Concatenates each column over all scenes."""
    return [np.concatenate(column) for column in zip(*scene_columns, strict=True)]
