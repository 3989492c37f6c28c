"""The layouts of the distillation targets in `Sample.teachers`, and `teacher_array`, which reads and validates one.

| Name | Type and shape | Describes |
|---|---|---|
| geometry | float [rows, columns, channels] | the current front frame |
| dynamics | float [3, rows, columns, channels] | the short, medium and long span of the future clip |
| features | float [views, rows, columns, channels] | each image |
| classes | uint8 [views, height, width], indices into `TEACHER_CLASSES` | each image |
| depth | float [views, height, width], meters; 0 where unknown | each image |

`views` is `len(sample.images)`, in that order. A grid covers its entire image, even if their aspect ratios differ.
"""

from collections.abc import Sequence

import numpy as np

from latentvla_jax.data.sample import Sample
from latentvla_jax.utils.errors import InputError, add_error_context, make_unknown_name_error

TEACHER_CLASSES = ("background", "vehicle", "pedestrian", "traffic sign", "traffic light", "road marking", "road edge")
SPAN_COUNT = 3

TEACHER_AXES = {
    "geometry": ("rows", "columns", "channels"),
    "dynamics": ("spans", "rows", "columns", "channels"),
    "features": ("views", "rows", "columns", "channels"),
    "classes": ("views", "height", "width"),
    "depth": ("views", "height", "width"),
}


def get_span_ends[T](clip: Sequence[T]) -> list[T]:
    """Returns the last frame of each span of a future `clip`. For 8 frames 0.5 s apart, those at 1, 2.5 and 4 s."""
    return [clip[(span + 1) * len(clip) // SPAN_COUNT - 1] for span in range(SPAN_COUNT)]


def teacher_array(sample: Sample, name: str) -> np.ndarray:
    """Returns the sample's validated teacher array `name`: uint8 for "classes" and float32 for the others."""
    if name not in TEACHER_AXES:
        raise make_unknown_name_error("teacher", name, TEACHER_AXES)
    with add_error_context(sample.source_location):
        if name not in sample.teachers:
            raise InputError(format_missing_teacher_error(name))
        return validate_teacher_array(name, sample.teachers[name], len(sample.images))


def format_missing_teacher_error(name: str) -> str:
    return (
        f"The sample has no {name!r} target. Train on records that `prepare` wrote with --{name}=MODEL "
        "or --teacher_arrays=DIRECTORY: see docs/teachers.md."
    )


def validate_teacher_array(name: str, array: np.ndarray, view_count: int) -> np.ndarray:
    """Returns `array` in the dtype of `teacher_array`. Raises unless it has the layout of `name` for `view_count`."""
    array = np.asarray(array)
    _check_teacher_shape(name, array.shape, view_count)
    if name == "classes":
        if array.dtype.kind not in "iu" or array.min() < 0 or array.max() >= len(TEACHER_CLASSES):
            actual = f"{array.min()} to {array.max()}" if array.dtype.kind in "iu" else array.dtype
            raise InputError(f"'classes' should be integers from 0 to {len(TEACHER_CLASSES) - 1}, not {actual}.")
        return array.astype(np.uint8, copy=False)
    if array.dtype.kind != "f" and array.dtype.name != "bfloat16":
        raise InputError(f"{name!r} should be floating-point numbers, not {array.dtype}.")
    with np.errstate(over="ignore"):
        array = array.astype(np.float32, copy=False)
    if not np.isfinite(array).all() or (name == "depth" and array.min() < 0):
        requirement = "in meters, with 0 for unknown values" if name == "depth" else "finite"
        raise InputError(f"{name!r} should be {requirement}, but it ranges from {array.min()} to {array.max()}.")
    return array


def _check_teacher_shape(name: str, shape: tuple[int, ...], view_count: int) -> None:
    fixed_sizes = {"views": view_count, "spans": SPAN_COUNT}
    axes = TEACHER_AXES[name]
    if len(shape) != len(axes) or 0 in shape or shape[0] != fixed_sizes.get(axes[0], shape[0]):
        expected = ", ".join(f"{fixed_sizes[axis]} {axis}" if axis in fixed_sizes else axis for axis in axes)
        raise InputError(f"{name!r} should have the shape [{expected}], not {list(shape)}.")
