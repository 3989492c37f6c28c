"""The parser of `WxH` flag values. This module does not import JAX."""

import argparse
import re

from latentvla_jax.utils.errors import InputError


class SizeError(InputError, argparse.ArgumentTypeError):
    """An invalid size. argparse prints the message after the flag's name if `parse_size` is the flag's `type`."""


def parse_size(text: str, min_side: int = 1, max_side: int = 99_999) -> tuple[int, int]:
    """Returns (width, height) of `text`, such as "1920x1080" or "1920X1080"."""
    match = re.fullmatch(r"([0-9]{1,9})[xX]([0-9]{1,9})", text)
    if not match or not all(min_side <= int(side) <= max_side for side in match.groups()):
        raise SizeError(
            f"Size {text!r} should be like 1920x1080: a width and a height, each from {min_side} to {max_side}."
        )
    return int(match[1]), int(match[2])
