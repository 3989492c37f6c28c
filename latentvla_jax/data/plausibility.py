"""Rejects labels and ego states that no vehicle can produce. A model's predictions are scored, never checked here."""

import itertools
import math
import re
from collections.abc import Sequence

import numpy as np

from latentvla_jax.data.sample import Sample
from latentvla_jax.driving.limits import MAX_ACCELERATION, MAX_LABEL_ACCELERATION, MAX_SPEED
from latentvla_jax.driving.scene import PLAN_STEPS, STEP_SECONDS, EgoState
from latentvla_jax.tokenization.prompts import (
    detect_prompt_format,
    find_unbounded_ego_number,
    parse_ego_state,
    parse_position_history,
)
from latentvla_jax.tokenization.trajectory import parse_waypoints
from latentvla_jax.utils.errors import InputError

_MAX_STEP_SECONDS = 1.0  # Assumed for waypoints whose interval is unknown.
_MAX_HEADING = round(2 * math.pi, 1)  # Allows [0, 2 pi) and unwrapped headings, after rounding.
_IMAGE_COORDINATE_RANGE = (-1_000, 10_000)  # An annotated path may extend beyond the image.
_NON_FINITE_PATTERN = re.compile(r"[\[,]\s*+[-+]?+(nan|inf|infinity|null|none|[\d.]++e\+?+\d{3,}+)\s*+[,\]]", re.I)

type _Points = Sequence[Sequence[float]]


def check_sample(sample: Sample) -> None:
    """Raises unless the ego state, the prompt's numbers and the trajectory of `sample` are physically possible."""
    if text := find_unbounded_ego_number(sample.prompt):
        raise InputError(f"The prompt's ego state has a number that is not finite or is too large: {text!r}.")
    for ego in (sample.ego or parse_ego_state(sample.prompt), sample.scene and sample.scene.ego):
        if ego:
            check_ego_state(ego)
    _check_steps(parse_position_history(sample.prompt), "The ego history", _MAX_STEP_SECONDS)
    if sample.scene:
        poses = [(0.0, 0.0, 0.0), *np.asarray(sample.scene.future).tolist()]
        _check_poses(poses, "`scene.future`", STEP_SECONDS)
        _check_accelerations(poses, "`scene.future`", STEP_SECONDS)
    if not sample.task:
        check_answer(sample.answer, sample.prompt)


def check_ego_state(ego: EgoState) -> None:
    """Raises unless the speeds, accelerations and past poses of `ego` are physically possible."""
    for name, vectors, limit, unit in (
        ("velocity", (ego.velocity, *ego.history_velocities), MAX_SPEED, "m/s"),
        ("acceleration", (ego.acceleration, *ego.history_accelerations), MAX_ACCELERATION, "m/s^2"),
    ):
        for vector in vectors:
            if not math.hypot(*vector) <= limit:
                raise InputError(
                    f"The ego {name} {_format_point(vector)} is not within {limit:g} {unit}. Convert it to {unit}."
                )
    _check_poses([*ego.history, (0.0, 0.0, 0.0)], "The ego history", _MAX_STEP_SECONDS)


def check_answer(answer: str, prompt: str) -> None:
    """Raises if the label `answer` is a list of waypoints that are impossible in the unit that `prompt` implies.

    For a prompt of no known format, waypoints without a heading may be in meters or in image coordinates.
    """
    if (waypoints := parse_waypoints(answer)) is None:
        if match := _NON_FINITE_PATTERN.search(answer):
            raise InputError(f"The answer contains {match[1][:40]}, which is not a finite number.")
        return
    prompt_format = detect_prompt_format(prompt)
    step_seconds = prompt_format.step_seconds if prompt_format else _MAX_STEP_SECONDS
    minimum, maximum = _IMAGE_COORDINATE_RANGE
    is_in_image = minimum <= waypoints.min() and waypoints.max() <= maximum
    if step_seconds is None:
        if not is_in_image:
            raise InputError(
                f"The answer ranges from {waypoints.min():g} to {waypoints.max():g}, "
                f"but image coordinates should be between {minimum:,} and {maximum:,}."
            )
    elif prompt_format or waypoints.shape[1] == 3 or not is_in_image:
        has_headings = waypoints.shape[1] == 3 and (prompt_format or len(waypoints) == PLAN_STEPS)
        check_points = _check_poses if has_headings else _check_steps
        points = [[0.0] * waypoints.shape[1], *waypoints.tolist()]
        check_points(points, "The answer", step_seconds)
        if prompt_format:
            _check_accelerations(points, "The answer", step_seconds)


def _check_poses(poses: _Points, name: str, step_seconds: float) -> None:
    for pose in poses:
        if len(pose) == 3 and not abs(pose[2]) <= _MAX_HEADING:
            raise InputError(f"{name} has the heading {pose[2]:g}. Headings should be in radians, not degrees.")
    _check_steps(poses, name, step_seconds)


def _check_steps(points: _Points, name: str, step_seconds: float) -> None:
    max_distance = MAX_SPEED * step_seconds
    for start, end in itertools.pairwise(points):
        if not math.hypot(*(b - a for a, b in zip(start, end, strict=False))) <= max_distance:
            raise InputError(
                f"{name} moves from {_format_point(start)} to {_format_point(end)}, more than {max_distance:g} m in "
                "one step. Positions should be in meters, in the frame of the current ego pose."
            )


def _check_accelerations(points: _Points, name: str, step_seconds: float) -> None:
    for before, point, after in zip(points, points[1:], points[2:], strict=False):
        acceleration = math.hypot(*(before[axis] - 2 * point[axis] + after[axis] for axis in (0, 1))) / step_seconds**2
        if acceleration > MAX_LABEL_ACCELERATION:
            raise InputError(
                f"{name} moves from {_format_point(before)} through {_format_point(point)} to {_format_point(after)}, "
                f"an acceleration of {acceleration:.0f} m/s^2, more than {MAX_LABEL_ACCELERATION:g}. A waypoint is "
                "probably an outlier, or not in meters in the frame of the current ego pose."
            )


def _format_point(point: Sequence[float]) -> str:
    return f"[{', '.join(f'{value:g}' for value in point)}]"
