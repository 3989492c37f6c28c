"""Exceptions for invalid input and for termination requests, as distinct from bugs in the library."""

import contextlib
import difflib
import numbers
from collections.abc import Iterable, Iterator, Mapping


class InputError(ValueError):
    """An invalid file, row or flag. Commands print the message without a traceback."""


class Terminated(BaseException):
    """A termination request, raised after the job saved its state. `except Exception` does not catch it."""


def make_unknown_name_error(category: str, name: str, choices: Iterable[str]) -> InputError:
    """Returns the error for a `name` that is not in `choices`. It suggests the closest match, or lists all choices."""
    choices = list(choices)
    matches = difflib.get_close_matches(name, choices, n=1)
    hint = f"Did you mean {matches[0]!r}?" if matches else f"Choose from: {', '.join(choices)}."
    return InputError(f"Unknown {category} {name!r}. {hint}")


def check_ranges(settings: object, ranges: Mapping[str, tuple[float, float]]) -> None:
    """Raises unless each attribute of `settings` that `ranges` names is within its inclusive (minimum, maximum)."""
    for name, (minimum, maximum) in ranges.items():
        value = getattr(settings, name)
        if not isinstance(value, numbers.Real) or not minimum <= float(value) <= maximum:
            raise InputError(f"{name} should be between {minimum:,} and {maximum:,}, not {value!r}.")


@contextlib.contextmanager
def add_error_context(source_location: str) -> Iterator[None]:
    """Prefixes the message of any `InputError` raised in the block with `source_location`: a file, row or flag."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{source_location}: {error}") from error
