"""Records the inputs that a model is trained on, and reproduces them at inference or raises."""

import contextlib
import dataclasses
import math
import re
from collections.abc import Iterable, Sequence
from typing import Any

from latentvla_jax.data.images import read_image_size
from latentvla_jax.data.input_summary import ASPECT_RATIO_TOLERANCE, InputSummary
from latentvla_jax.data.row_validation import map_valid_items
from latentvla_jax.data.sample import Sample
from latentvla_jax.driving.scene import COMMANDS, EgoState
from latentvla_jax.methods.settings import ImageSize, MethodSettings
from latentvla_jax.tokenization.prompts import (
    PromptFormat,
    detect_prompt_format,
    find_prompt_format,
    get_prompt_format_name,
    parse_ego_state,
    parse_position_history,
)
from latentvla_jax.utils.errors import InputError

_MAX_LISTED_SIZES = 8

# A value of the ego state in a benchmark's prompt, with its label.
_LABEL = (
    r"Command|Velocity|Acceleration|Historical trajectory|Speed|history_xy \([^()]{0,80}\)"
    r"|current_speed \(m/s\)|current_acceleration \(m/s\^2\)"
)
_NUMBER = r"-?\d++(?:\.\d++)?+(?:e-\d++)?+"
_POINT = rf"\[{_NUMBER}(?:, ?{_NUMBER})*+\]"
_POINTS = rf"{_POINT}(?:, ?{_POINT})*+"
_FIELD_PATTERN = re.compile(rf"({_LABEL}): ({'|'.join(COMMANDS)}|{_NUMBER}|\[{_POINTS}\]|{_POINTS})")
_VALUE_PLACEHOLDER, _BARE_LIST_PLACEHOLDER = "{value}", "{items}"
_PLACEHOLDER_PATTERN = re.compile(rf"({_LABEL}): (\{{value\}}|\{{items\}})")


def infer_input_settings(samples: Sequence[Sample], prompt_format_name: str | None) -> dict[str, Any]:
    """Returns the settings that describe the images, prompts and system turns of the training `samples`."""
    summary = InputSummary()
    for sample in samples:
        summary.add_sample(sample, next(map_valid_items(read_image_sizes, [sample]), ()))
    prompts = [sample.prompt for sample in samples if not sample.task]
    template = _infer_prompt_template(prompts, prompt_format_name) if prompts else ""
    return summary.build_settings() | {"prompt_template": template}


def read_image_sizes(sample: Sample) -> tuple[ImageSize, ...]:
    return tuple((width, height) for height, width in map(read_image_size, sample.images))


def select_image_sizes(settings: MethodSettings, sizes: Sequence[ImageSize]) -> list[ImageSize]:
    """Returns the size to which each image of one sample is resized before the model's own preprocessing.

    An image is compared with the training images at the same index, or with all of them if no training row had this
    many images. Among those with its aspect ratio, the closest in size is selected.
    """
    if not settings.image_sizes:
        return list(sizes)
    same_count = [row_sizes for row_sizes in settings.image_sizes if len(row_sizes) == len(sizes)]
    all_sizes = [size for row_sizes in settings.image_sizes for size in row_sizes]
    selected = []
    for index, size in enumerate(sizes):
        trained_sizes = [row_sizes[index] for row_sizes in same_count] or all_sizes
        description = f"Image {index + 1} of {len(sizes)}" if len(sizes) > 1 else "The image"
        is_model_size = size == tuple(settings.frame_size)  # The caller has already resized it.
        selected.append(size if is_model_size else _find_closest_size(size, trained_sizes, description))
    return selected


def _find_closest_size(size: ImageSize, trained_sizes: Sequence[ImageSize], description: str) -> ImageSize:
    width, height = size
    candidates = [
        candidate
        for candidate in trained_sizes
        if abs(width * candidate[1] / (height * candidate[0]) - 1) <= ASPECT_RATIO_TOLERANCE
    ]
    if not candidates:
        distinct_sizes = list(dict.fromkeys(trained_sizes))
        names = " or ".join("{}x{}".format(*trained_size) for trained_size in distinct_sizes[:_MAX_LISTED_SIZES])
        if len(distinct_sizes) > _MAX_LISTED_SIZES:
            names += f" or {len(distinct_sizes) - _MAX_LISTED_SIZES} more"
        raise InputError(
            f"{description} is {width}x{height}, but the model was trained on {names}, with another aspect ratio. "
            "Crop or resize it to the field of view of the training images. To plan on it unchanged, pass "
            "--keep_image_size to infer, or set image_sizes=()."
        )
    return min(
        candidates, key=lambda candidate: abs(math.log(candidate[0] / width)) + abs(math.log(candidate[1] / height))
    )


def check_prompt_format(settings: MethodSettings, sample: Sample) -> None:
    """Raises if `sample` requests a plan in a known format, or with views, that the model was not trained on."""
    if not settings.prompt_format or sample.task:
        return
    expected = {settings.prompt_format, *settings.prompt_formats}
    if (name := get_prompt_format_name(sample.prompt)) and name not in expected:
        raise InputError(
            f"The model was trained on {' and '.join(sorted(expected))} prompts, but this is a {name} prompt. To plan "
            "on it anyway, pass --allow_other_prompts to infer, or load the Planner with allow_other_prompts=True."
        )


def select_system_prompt(settings: MethodSettings, sample: Sample) -> str:
    """Returns the sample's system turn or, for a plan without one, the system turn of the training rows."""
    trained = settings.system_prompts
    if sample.system or sample.task or not trained or "" in trained:
        return sample.system
    if len(trained) > 1:
        raise InputError(
            f"The model was trained with several system turns, such as {trained[0][:80]!r} and {trained[1][:80]!r}. "
            "Give the row a system turn, or pass system=."
        )
    return trained[0]


def format_trained_prompt(template: str | None, prompt_format: PromptFormat, ego: EgoState | None) -> str:
    """Returns the prompt for `ego` in the training rows' wording. `template` is the setting `prompt_template`."""
    if template is None:
        raise InputError(
            f"The training prompts differ from the {prompt_format.name} format in a way that cannot be written from an "
            "EgoState. Pass prompt=, worded like the training rows."
        )
    return _fill_template(template, prompt_format, ego) if template else prompt_format.format_prompt(ego)


def _fill_template(template: str, prompt_format: PromptFormat, ego: EgoState | None) -> str:
    values = dict(_FIELD_PATTERN.findall(prompt_format.format_question(ego)))

    def format_field(match: re.Match[str]) -> str:
        label, placeholder = match.groups()
        if label not in values:
            raise InputError(f"prompt_template has the field {label!r}, which {prompt_format.name} prompts do not.")
        return f"{label}: {values[label][1:-1] if placeholder == _BARE_LIST_PLACEHOLDER else values[label]}"

    return _PLACEHOLDER_PATTERN.sub(format_field, template)


def _infer_prompt_template(prompts: Iterable[str], prompt_format_name: str | None) -> str | None:
    """Returns "" if some prompt has the format's own wording, else the prompts' only template, else None."""
    if not prompt_format_name:
        return None
    prompt_format, templates = find_prompt_format(prompt_format_name), set()
    for prompt in prompts:
        if (detected := detect_prompt_format(prompt)) and detected.name == prompt_format.name:
            with contextlib.suppress(InputError):  # The prompt states no valid ego state.
                templates.add(_extract_template(prompt, prompt_format))
    templates.discard(None)
    return "" if "" in templates else templates.pop() if len(templates) == 1 else None


def _extract_template(prompt: str, prompt_format: PromptFormat) -> str | None:
    """Returns the template that reproduces `prompt` from its ego state, "" for the format's own, or else None."""

    def replace_value(match: re.Match[str]) -> str:
        label, value = match.groups()
        is_bare_list = value.count("[") > 1 and not value.startswith("[[")
        return f"{label}: {_BARE_LIST_PLACEHOLDER if is_bare_list else _VALUE_PLACEHOLDER}"

    ego = _parse_stated_values(prompt)
    if prompt_format.format_prompt(ego) == prompt:
        return ""
    template = _FIELD_PATTERN.sub(replace_value, prompt)
    if ego and template == prompt:  # The ego state is in no known field, so the template would ignore it.
        return None
    return template if _fill_template(template, prompt_format, ego) == prompt else None


def _parse_stated_values(prompt: str) -> EgoState | None:
    """Returns an ego state with the values in `prompt`, including APR1's, which has no headings or directions."""
    ego = parse_ego_state(prompt)
    if ego and (positions := parse_position_history(prompt)):
        acceleration = re.search(rf"current_acceleration \(m/s\^2\): ({_NUMBER})", prompt)
        return dataclasses.replace(
            ego,
            acceleration=(float(acceleration[1]) if acceleration else 0.0, 0.0),
            history=[(*position, 0.0) for position in positions[:-1]],
        )
    return ego
