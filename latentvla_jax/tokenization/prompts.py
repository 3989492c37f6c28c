"""The prompt and answer format of each benchmark, as used to evaluate the released models."""

import dataclasses
import itertools
import math
import re
from collections.abc import Callable, Sequence

import numpy as np

from latentvla_jax.driving.scene import COMMANDS, STEP_SECONDS, EgoState
from latentvla_jax.tokenization.impromptu import (
    IMPROMPTU_COMMANDS,
    IMPROMPTU_REQUEST,
    format_impromptu_question,
    parse_impromptu_ego_state,
)
from latentvla_jax.tokenization.trajectory import DECIMAL_PATTERN, TrajectoryFormat, parse_waypoints, to_finite_array
from latentvla_jax.utils.errors import InputError, make_unknown_name_error

IMAGE_TAG = "<image>"

NAVSIM_INSTRUCTION = (
    "Output the reasoning in <think></think> and the predicted trajectory in <answer></answer>. "
    "For the content in <answer></answer>, Only generate the predicted future waypoints in pure text format: "
    "[x_1, y_1, heading_1], [x_2, y_2, heading_2], ..., [x_8, y_8, heading_8]. "
    "Output exactly 8 waypoints in the format [x, y, heading], with numbers in decimal form and exactly "
    "2 digits after the decimal point. Separate waypoints using comma. "
    "Do not include extra text, brackets, or invalid values. The output must strictly follow this structure."
)
_PATHWAY_INSTRUCTION = "Based on the current image, predict the future drivable pathway for the ego vehicle."

_CAPTION_PATTERN = re.compile(rf"{IMAGE_TAG} is the ([\w -]{{1,40}}?) view\. ")
_HISTORY_LIST_PATTERN = re.compile(r"(?<=Historical trajectory: )\[[-\d.e, \[\]]{1,2000}\]", re.ASCII)

_VECTOR = rf"\[{DECIMAL_PATTERN}, ?{DECIMAL_PATTERN}\]"
_POSE = rf"\[{DECIMAL_PATTERN}, ?{DECIMAL_PATTERN}, ?{DECIMAL_PATTERN}\]"
_COMMAND_PATTERN = re.compile(r"Command: ([A-Za-z][A-Za-z _-]{0,39}+)\.", re.ASCII)
_VELOCITY_PATTERN = re.compile(rf"Velocity: ({_VECTOR})", re.ASCII)
_ACCELERATION_PATTERN = re.compile(rf"Acceleration: ({_VECTOR})", re.ASCII)
_POSE_HISTORY_PATTERN = re.compile(rf"Historical trajectory: \[?((?:{_POSE}(?:, ?)?+){{1,64}}+)", re.ASCII)
_SPEED_PATTERN = re.compile(rf"(?:Speed|current_speed \(m/s\)): ({DECIMAL_PATTERN})", re.ASCII)
_POSITION_HISTORY_PATTERN = re.compile(
    rf"history_xy \([^()]{{0,80}}+\): \[?((?:{_VECTOR}(?:, ?)?+){{1,64}}+)", re.ASCII
)
# A number of the ego state that `DECIMAL_PATTERN` does not match completely.
_UNBOUNDED_NUMBER_PATTERN = re.compile(
    r"(?:(?:Velocity|Acceleration|Speed|Historical trajectory|"
    r"current_\w{1,12} \(m/s[^()]{0,2}\)|dt=0\.1s\)):|\(t-\d\.\ds\))"
    r"[-\d.,\[\] XY]{1,2000}?(?:(?i:nan|inf|infinity)\b|(?<![\d.])\d{7}|\d[eE]\+?\d++)",
    re.ASCII,
)

_NAVSIM_HISTORY_FORMAT = TrajectoryFormat(points=3, dims=3, decimals=2, outer_brackets=True)
_APR1_FORMAT = TrajectoryFormat(points=8, dims=2, decimals=1, outer_brackets=True)
_IMPROMPTU_FORMAT = TrajectoryFormat(
    points=10, dims=2, decimals=2, outer_brackets=True, padded=True, leading_text=" ", trailing_text=".\n"
)
_SANDBOX_FORMAT = TrajectoryFormat(points=8, dims=3, decimals=1, negative_zero=False)


@dataclasses.dataclass(frozen=True)
class PromptFormat:
    """The format of a model's prompt and answer.

    Attributes:
        name: the key in `PROMPT_FORMATS`.
        image_count: the number of images in the prompt.
        trajectory: the serialization of the answer.
        format_question: returns the text that follows the images, or that has one image tag at their position.
        views: the camera name of each image, if the prompt has captions.
        step_seconds: the interval between waypoints. None if they are image coordinates.
    """

    name: str
    image_count: int
    trajectory: TrajectoryFormat
    format_question: Callable[[EgoState | None], str] = dataclasses.field(repr=False)
    views: tuple[str, ...] = ()
    step_seconds: float | None = STEP_SECONDS

    def format_prompt(self, ego: EgoState | None) -> str:
        """Returns the prompt for `ego`, with a tag for each image."""
        image_tags, question = (
            format_view_captions(self.views) or IMAGE_TAG * self.image_count,
            self.format_question(ego),
        )
        return question.replace(IMAGE_TAG, image_tags) if IMAGE_TAG in question else image_tags + question


def format_view_captions(views: Sequence[str]) -> str:
    """Returns an image tag and a caption for each of `views`. For ("front",) this is NAVSIM's exact text."""
    return "".join(f"{IMAGE_TAG} is the {name.replace('_', ' ')} view. " for name in views)


def parse_captioned_views(prompt: str) -> tuple[str, ...]:
    """Returns the camera names in the captions of `prompt`."""
    return tuple(name.replace(" ", "_") for name in _CAPTION_PATTERN.findall(prompt))


def remove_view_captions(prompt: str) -> str:
    return _CAPTION_PATTERN.sub("", prompt)


def _require_ego(ego: EgoState | None) -> EgoState:
    if not isinstance(ego, EgoState):
        raise InputError(f"The prompt format requires the ego state: pass an EgoState or prompt=, got {ego!r}.")
    return ego


def _get_command(ego: EgoState) -> str:
    if ego.command not in COMMANDS:
        raise make_unknown_name_error("command", str(ego.command), COMMANDS)
    return ego.command


def _get_velocity(ego: EgoState) -> np.ndarray:
    return to_finite_array(ego.velocity, (2,), "The ego velocity (vx, vy)")


def _get_acceleration(ego: EgoState) -> np.ndarray:
    return to_finite_array(ego.acceleration, (2,), "The ego acceleration (ax, ay)")


def _format_navsim_question(ego: EgoState | None) -> str:
    ego = _require_ego(ego)
    history = to_finite_array(ego.history, (3, 3), "The ego history (x, y, heading at -1.5, -1.0 and -0.5 s)")
    return (
        f"Command: {_get_command(ego)}. "
        f"Velocity: {_NAVSIM_HISTORY_FORMAT.format_point(_get_velocity(ego))}. "
        f"Acceleration: {_NAVSIM_HISTORY_FORMAT.format_point(_get_acceleration(ego))}. "
        f"Historical trajectory: {_NAVSIM_HISTORY_FORMAT.format_waypoints(history)}. {NAVSIM_INSTRUCTION}"
    )


def _format_roadwork_question(ego: EgoState | None) -> str:
    return _PATHWAY_INSTRUCTION


def _format_impromptu_question(ego: EgoState | None) -> str:
    return format_impromptu_question(_require_ego(ego))


def _format_apr1_question(ego: EgoState | None) -> str:
    ego = _require_ego(ego)
    history = to_finite_array(ego.history, (7, 3), "The ego history (x, y, heading over the last 1.5 s)")
    return (
        f"{_PATHWAY_INSTRUCTION}\n\nMotion context (based on current ego pose):\n"
        "- history_xy (meters, ego frame, dt=0.1s): "
        f"{_APR1_FORMAT.format_waypoints(np.vstack([history[:, :2], (0, 0)]))}\n"
        f"- current_speed (m/s): {_APR1_FORMAT.format_number(math.hypot(*_get_velocity(ego)))}\n"
        f"- current_acceleration (m/s^2): {_APR1_FORMAT.format_number(math.hypot(*_get_acceleration(ego)))}"
    )


def _format_sandbox_question(ego: EgoState | None) -> str:
    ego = _require_ego(ego)
    return f"Command: {_get_command(ego)}. Speed: {_SANDBOX_FORMAT.format_number(math.hypot(*_get_velocity(ego)))}."


PROMPT_FORMATS = {
    prompt_format.name: prompt_format
    for prompt_format in (
        PromptFormat("navsim", 1, TrajectoryFormat(8, 3, decimals=2), _format_navsim_question, ("front",)),
        PromptFormat(
            "roadwork",
            1,
            TrajectoryFormat(20, 2, 0, outer_brackets=True, negative_zero=False),
            _format_roadwork_question,
            step_seconds=None,
        ),
        PromptFormat("impromptu", 1, _IMPROMPTU_FORMAT, _format_impromptu_question),
        PromptFormat("apr1", 4, _APR1_FORMAT, _format_apr1_question, step_seconds=0.9),
        PromptFormat("sandbox", 1, _SANDBOX_FORMAT, _format_sandbox_question),
    )
}

# APR1's prompt contains ROADWork's, so its pattern comes first.
_FORMAT_PATTERNS = {
    "navsim": r"Acceleration: \[[^\[\]]*\]\. Historical trajectory:",
    "apr1": r"history_xy \(meters, ego frame",
    "roadwork": re.escape(_PATHWAY_INSTRUCTION),
    "impromptu": re.escape(IMPROMPTU_REQUEST),
    "sandbox": r"Command: [A-Z ]+\. Speed: \d",
}


def find_prompt_format(name: str) -> PromptFormat:
    """Returns the format `name`. A suffix sets the image count ("sandbox:3") or views ("navsim:front_left,front")."""
    name, _, image_spec = name.partition(":")
    if name not in PROMPT_FORMATS:
        raise make_unknown_name_error("benchmark", name, PROMPT_FORMATS)
    if not image_spec:
        return PROMPT_FORMATS[name]
    views = () if re.fullmatch(r"[1-9]\d?", image_spec) else tuple(image_spec.split(","))
    return dataclasses.replace(PROMPT_FORMATS[name], image_count=len(views) or int(image_spec), views=views)


def get_prompt_format_name(prompt: str) -> str | None:
    """Returns the name for which `find_prompt_format` returns the format and images of `prompt`, or None."""
    if not (prompt_format := detect_prompt_format(prompt)):
        return None
    views, image_count = parse_captioned_views(prompt), prompt.count(IMAGE_TAG)
    if len(views) == image_count and views not in ((), prompt_format.views):
        return f"{prompt_format.name}:{','.join(views)}"
    if image_count in (0, prompt_format.image_count):
        return prompt_format.name
    return f"{prompt_format.name}:{image_count}"


def detect_prompt_format(prompt: str) -> PromptFormat | None:
    """Returns the format of `prompt`, in its training or its test variant, or None if no format matches."""
    return next(
        (PROMPT_FORMATS[name] for name, pattern in _FORMAT_PATTERNS.items() if re.search(pattern, prompt)), None
    )


def parse_ego_state(prompt: str) -> EgoState | None:
    """Returns the ego state in `prompt`, or None if it has neither a velocity nor a speed.

    A speed is read as the velocity (speed, 0). Fields that are missing from `prompt` keep their defaults.
    """
    velocity = _parse_numbers(_VELOCITY_PATTERN, prompt) or (*_parse_numbers(_SPEED_PATTERN, prompt), 0.0)
    if len(velocity) < 2:
        return parse_impromptu_ego_state(prompt)
    command = _COMMAND_PATTERN.search(prompt)
    return EgoState(
        velocity,
        _parse_numbers(_ACCELERATION_PATTERN, prompt) or EgoState.acceleration,
        tuple(itertools.batched(_parse_numbers(_POSE_HISTORY_PATTERN, prompt), 3)),
        command[1] if command else EgoState.command,
    )


def has_command(prompt: str, command: str) -> bool:
    """Returns whether `prompt` states `command`, in its own or in Impromptu's wording."""
    return command in prompt or (command in IMPROMPTU_COMMANDS and "the navigation command is " in prompt)


def find_unbounded_ego_number(prompt: str) -> str:
    """Returns the text up to an ego state's number that `parse_ego_state` cannot represent, such as nan, or ""."""
    match = _UNBOUNDED_NUMBER_PATTERN.search(prompt)
    return match[0][:200] if match else ""


def parse_position_history(prompt: str) -> tuple[tuple[float, ...], ...]:
    """Returns the (x, y) positions of an APR1 prompt, oldest first. `EgoState` omits them, as they have no heading."""
    return tuple(itertools.batched(_parse_numbers(_POSITION_HISTORY_PATTERN, prompt), 2))


def _parse_numbers(pattern: re.Pattern[str], prompt: str) -> tuple[float, ...]:
    match = pattern.search(prompt)
    return tuple(map(float, re.findall(DECIMAL_PATTERN, match[1]))) if match else ()


def rewrite_history(prompt: str, format_history: Callable[[np.ndarray], str]) -> str:
    """Replaces the history of a NAVSIM prompt with `format_history(poses [n, 3])`. Other prompts are unchanged."""

    def replace_history(match: re.Match[str]) -> str:
        poses = parse_waypoints(match[0])
        return match[0] if poses is None or poses.shape[1] != 3 else format_history(poses)

    return _HISTORY_LIST_PATTERN.sub(replace_history, prompt, count=1)


def remove_history_brackets(prompt: str) -> str:
    """Removes the outer brackets from the history of a NAVSIM prompt, as in the official OneVL training rows."""
    return re.sub(r"(?<=Historical trajectory: )\[(\[[-\d., \[\]]{1,200}\])\]", r"\1", prompt)
