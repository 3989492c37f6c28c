"""Validates values from flags, files and keyword arguments against type annotations."""

import functools
import typing
from typing import Any

import numpy as np
import pydantic

from latentvla_jax.utils.errors import InputError

_CONFIG = pydantic.ConfigDict(strict=True, arbitrary_types_allowed=True)


def validate_value(name: str, value: Any, annotation: Any) -> Any:
    """Returns `value` with lists as tuples and NumPy scalars as Python scalars.

    Args:
        name: identifies the value in the error message.
        annotation: the expected type. Bounds are given as in `Annotated[int, pydantic.Field(ge=0)]`.

    Raises:
        InputError: if `value` has another type or is out of range. Strings are not converted to numbers.
    """
    value = _to_builtin(value)
    try:
        return _make_adapter(annotation).validate_python(value)
    except pydantic.ValidationError as error:
        detail = error.errors()[0]
        reason = detail["msg"].replace("Input", "each item" if detail["loc"] else "it", 1)
        raise InputError(f"{name}={value!r:.200} is invalid: {reason}.") from None


def validate_fields(instance: Any) -> None:
    """Applies `validate_value` in place to every field of a dataclass instance, frozen or not."""
    annotations = _get_annotations(instance.__class__)
    for name, value in vars(instance).items():
        vars(instance)[name] = validate_value(name, value, annotations[name])


@functools.cache
def _get_annotations(dataclass_type: Any) -> dict[str, Any]:
    return typing.get_type_hints(dataclass_type, include_extras=True)


@functools.cache
def _make_adapter(annotation: Any) -> pydantic.TypeAdapter:
    return pydantic.TypeAdapter(annotation, config=_CONFIG)


def _to_builtin(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return tuple(map(_to_builtin, value))
    return value.item() if isinstance(value, np.generic) else value
