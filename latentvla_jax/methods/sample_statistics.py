"""Statistics of training samples before data validation. Invalid samples are skipped here and reported there."""

import collections
import functools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence

import numpy as np

from latentvla_jax.data.row_validation import map_valid_items
from latentvla_jax.data.sample import Sample
from latentvla_jax.data.teachers import TEACHER_AXES, teacher_array


def infer_setting[T: Hashable](
    name: str, get_value: Callable[[Sample], T | None], samples: Iterable[Sample]
) -> dict[str, T]:
    """Returns `{name: value}` for the most common value in `samples`, or `{}` if every value is None."""
    counts = collections.Counter(value for value in map_valid_items(get_value, samples) if value is not None)
    return {name: counts.most_common(1)[0][0]} if counts else {}


def infer_teacher_shapes(samples: Sequence[Sample], teacher_names: Iterable[str]) -> dict[str, tuple[int, ...]]:
    """Returns the setting `NAME_shape` for each teacher in `samples`. The shape excludes the axis of views."""

    def get_shape(name: str, sample: Sample) -> tuple[int, ...]:
        return teacher_array(sample, name).shape[TEACHER_AXES[name].count("views") :]

    settings: dict[str, tuple[int, ...]] = {}
    for name in teacher_names:
        settings |= infer_setting(f"{name}_shape", functools.partial(get_shape, name), samples)
    return settings


def iterate_evenly_spaced(samples: Sequence[Sample], max_count: int) -> Iterator[Sample]:
    indices = np.linspace(0, len(samples) - 1, min(len(samples), max_count), dtype=int)
    return map_valid_items(samples.__getitem__, indices.tolist())
