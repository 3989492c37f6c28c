"""Type checks for arguments of the Python API that are objects or arrays. Each error names the argument."""

import reprlib
from typing import Any

import numpy as np

from latentvla_jax.utils.errors import InputError


def check_instance(name: str, value: object, expected_type: Any, description: str) -> None:
    """Raises InputError unless the argument `name` is an instance of `expected_type`, which `description` names."""
    if not isinstance(value, expected_type):
        raise _make_type_error(name, value, description)


def check_items(name: str, values: Any, item_type: Any, description: str) -> None:
    """Raises InputError unless the argument `name` is a collection, other than a string, of `item_type` instances."""
    if isinstance(values, str | bytes) or not hasattr(values, "__len__"):
        raise _make_type_error(name, values, f"a list, each item {description}")
    for index, value in enumerate(values):
        check_instance(f"{name}[{index}]", value, item_type, description)


def to_numeric_array(name: str, value: Any, description: str, shape: tuple[int, ...] | None = None) -> np.ndarray:
    """Returns the argument `name` as an array of integers or floats. In `shape`, -1 matches any length, including 0."""
    try:
        array = np.asarray(value)
    except (TypeError, ValueError) as error:
        raise _make_type_error(name, value, description) from error
    if shape and shape[0] == -1:
        shape = (len(array), *shape[1:]) if array.ndim and len(array) else array.shape or shape
    if array.dtype.kind not in "iuf" or shape not in (None, array.shape):
        raise _make_type_error(name, value, description)
    return array


def _make_type_error(name: str, value: object, description: str) -> InputError:
    return InputError(f"`{name}` should be {description}, got {reprlib.repr(value)}.")
