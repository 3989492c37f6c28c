"""Serialization and parsing of waypoints as text."""

import dataclasses
import re
from collections.abc import Iterable

import numpy as np
from numpy.typing import ArrayLike

from latentvla_jax.utils.errors import InputError

ANSWER_START = "<answer>"
ANSWER_END = "</answer>"
THINK_START = "<think>"
THINK_END = "</think>"
END_OF_TURN = "<|im_end|>"
END_OF_TURN_PATTERN = re.compile(r"<\|im_end\|>|<end_of_utterance>")  # Qwen and InternVL, or SmolVLM.
MAX_INTEGER_DIGITS = 3  # The maximum number of integer digits in a drafted number, and in the offset of a motion token.

DECIMAL_PATTERN = r"-?\d{1,6}+(?:\.\d{1,20}+)?+(?:e-\d{1,3}+)?+"  # A number in a prompt. Its magnitude is below 1e6.

# Possessive quantifiers do not backtrack, so matching takes linear time on degenerate output.
_NUMBER = r"\s*+[-+]?+\d++(?:\.\d++)?+(?:[eE][-+]?+\d++)?+\s*+"
_POINT = rf"\s*+\[{_NUMBER}(?:,{_NUMBER})++\]\s*+"
_POINTS = rf"{_POINT}(?:,{_POINT})*+"
# Outer brackets may be unbalanced: the official ROADWork script prefills one, and the model closes two.
_ANSWER_PATTERN = re.compile(rf"\s*+(?:\[(?=\s*+\[))?({_POINTS})(\]?)\s*+\.?\s*+", re.ASCII)
_FIRST_POINT_PATTERN = re.compile(r"(?:\[\s*+)?\[\s*+[-+]?\d", re.ASCII)
_PAIR_PATTERN = re.compile(rf"\[({_NUMBER}),({_NUMBER})\]", re.ASCII)


@dataclasses.dataclass(frozen=True)
class TrajectoryFormat:
    """The serialization of a benchmark's waypoints.

    Attributes:
        points: the number of waypoints in an answer.
        dims: the numbers per waypoint: x, y and optionally the heading.
        decimals: the number of decimals to round to; 0 writes integers.
        outer_brackets: whether an additional pair of brackets encloses the waypoints.
        negative_zero: whether a negative number that rounds to zero is written as `-0.0`.
        padded: whether numbers are padded with trailing zeros to `decimals`.
        leading_text, trailing_text: the text between the answer tags and the brackets.
    """

    points: int
    dims: int
    decimals: int
    outer_brackets: bool = False
    negative_zero: bool = True
    padded: bool = False
    leading_text: str = ""
    trailing_text: str = ""

    def format_waypoints(self, waypoints: ArrayLike) -> str:
        """Returns the text between the answer tags."""
        rows = to_finite_array(waypoints, (self.points, self.dims), "The waypoints")
        text = ", ".join(self.format_point(row) for row in rows.tolist())
        return self.leading_text + (f"[{text}]" if self.outer_brackets else text) + self.trailing_text

    def format_point(self, point: Iterable[float]) -> str:
        return f"[{', '.join(map(self.format_number, point))}]"

    def format_number(self, number: float) -> str:
        if not self.decimals:
            return str(round(number))
        rounded = round(float(number), self.decimals)
        rounded = rounded if rounded or self.negative_zero else 0.0
        return f"{rounded:.{self.decimals}f}" if self.padded else str(rounded)


def to_finite_array(values: ArrayLike, shape: tuple[int, ...], name: str) -> np.ndarray:
    """Returns `values` as a float64 array. Raises an InputError about `name` unless it is finite and has `shape`."""
    requirement = f"{name} must be {' x '.join(map(str, shape))} finite numbers"
    try:
        array = np.asarray(values, dtype=np.float64)
    except (TypeError, ValueError, OverflowError):
        raise InputError(f"{requirement}, got {values!r}.") from None
    if array.shape != shape:
        raise InputError(f"{requirement}, got shape {array.shape}.")
    if not np.isfinite(array).all():
        raise InputError(f"{requirement}, got {array.tolist()}.")
    return array


def convert_planning_tags(text: str) -> str:
    """Returns the waypoints of a `<PLANNING>` element, which Impromptu-VLA precedes with prose, in answer tags.

    Returns `text` unchanged unless it has exactly one such element with waypoints, outside any reasoning.
    """
    preceding_text, opened, element = text.rpartition(THINK_END)[2].partition("<PLANNING>")
    content, closed, _ = element.partition("</PLANNING>")
    first_point = _FIRST_POINT_PATTERN.search(content)
    if not first_point or opened in element or THINK_START in preceding_text:
        return text
    return ANSWER_START + content[first_point.start() :].rstrip() + (ANSWER_END if closed else "")


def extract_final_answer(text: str) -> tuple[str, bool, bool]:
    """Returns (the answer in a turn, whether a tag opens it, whether a tag or the end of the turn closes it)."""
    turn, *ended = END_OF_TURN_PATTERN.split(text, maxsplit=1)
    preceding_text, opened, answer = convert_planning_tags(turn).rpartition(THINK_END)[2].rpartition(ANSWER_START)
    answer, closed, _ = answer.partition(ANSWER_END)
    # An answer inside unclosed reasoning is not final, and two answers are ambiguous.
    return (
        "" if THINK_START in preceding_text or ANSWER_START in preceding_text else answer,
        bool(opened),
        bool(closed or ended),
    )


def parse_waypoints(text: str) -> np.ndarray | None:
    """Returns the waypoints [n, dims] of an answer, or None if it is malformed, ragged, truncated or not finite.

    The reasoning and the tags are optional. The caller checks n and dims against the benchmark.
    """
    answer, opened, closed = extract_final_answer(text)
    if not (match := _ANSWER_PATTERN.fullmatch(answer)):
        return None
    # Text that ends after a waypoint is truncated if a tag or an outer bracket is still open.
    is_unclosed = opened or "[" in answer[: match.start(1)]
    if is_unclosed and not (closed or match[2]):
        return None
    rows = [point.split(",") for point in re.findall(r"\[([^\]]*)\]", match[1])]
    if any(len(row) != len(rows[0]) for row in rows):
        return None
    waypoints = np.array([[float(number) for number in row] for row in rows])
    return waypoints if np.isfinite(waypoints).all() else None


def extract_tag_content(text: str, tag: str) -> str | None:
    """Returns the content of the first `<tag>` element, or None if it is missing or unclosed."""
    content, closed, _ = text.partition(f"<{tag}>")[2].partition(f"</{tag}>")
    return content.strip() if closed else None


def parse_waypoints_leniently(text: str) -> np.ndarray:
    """Returns the complete `[x, y]` pairs [n, 2] of an answer, ignoring other text like the official OneVL script."""
    answer = convert_planning_tags(text).rpartition(THINK_END)[2].partition(ANSWER_END)[0]
    return np.array([[float(x), float(y)] for x, y in _PAIR_PATTERN.findall(answer)]).reshape(-1, 2)
