"""The host's part of a plan: converts a caller's arguments to a `Sample`, and a sample to a `Request`."""

import dataclasses
import os
import time
from typing import Any

import numpy as np
from PIL import Image

from latentvla_jax.data.batch import Arrays
from latentvla_jax.data.images import read_pixels, resize_into
from latentvla_jax.data.plausibility import check_ego_state, check_sample
from latentvla_jax.data.rows import FIELD_PARSERS
from latentvla_jax.data.sample import Sample
from latentvla_jax.driving.camera import Camera
from latentvla_jax.driving.scene import EgoState
from latentvla_jax.methods.processor import AssistantPrefix, Processor
from latentvla_jax.methods.settings import ImageSize, MethodSettings
from latentvla_jax.methods.trained_inputs import format_trained_prompt, select_image_sizes, select_system_prompt
from latentvla_jax.tokenization.prompts import (
    IMAGE_TAG,
    PROMPT_FORMATS,
    PromptFormat,
    detect_prompt_format,
    find_prompt_format,
    get_prompt_format_name,
)
from latentvla_jax.utils.errors import InputError, make_unknown_name_error

_PLANNER_LOG_NAME = "planner"
_FRAME_METADATA_ARGUMENTS = ("cameras", "pose", "time", "can_bus")


@dataclasses.dataclass(frozen=True)
class Request:
    """One scene, resized and tokenized.

    Attributes:
        arrays, assistant_prefix, unavailable_outputs, answer_is_reasoning: as in `EncodedPrompt`.
        prompt, prompt_format: the user's prompt and its format, from which draft tokens are proposed.
        image_shape: the shape of the last image at its training size, before the backbone's own resizing.
        seconds: the duration of preprocessing.
    """

    arrays: Arrays
    assistant_prefix: AssistantPrefix
    prompt: str
    prompt_format: PromptFormat | None
    image_shape: tuple[int, ...] = ()
    seconds: float = 0.0
    unavailable_outputs: frozenset[str] = frozenset()
    answer_is_reasoning: bool = False


def get_prompt_format(processor: Processor) -> PromptFormat | None:
    """Returns the prompt format that the model was trained on, if it is known."""
    name = processor.settings.prompt_format
    return find_prompt_format(name) if name else None


def make_sample(
    settings: MethodSettings, images: Any, ego: EgoState | None, prompt: str | None, system: str, **frame_metadata: Any
) -> Sample:
    """Builds a sample from the arguments of `Planner.plan`, which are validated like the keys of a row."""
    for name in frame_metadata.keys() - _FRAME_METADATA_ARGUMENTS:
        raise make_unknown_name_error("argument", name, _FRAME_METADATA_ARGUMENTS)
    images = images if isinstance(images, list | tuple) or getattr(images, "ndim", 0) == 4 else [images]
    images = [_validate_image(image) for image in images]
    cameras = _validate_cameras(frame_metadata.pop("cameras", None), len(images))
    for name, value in frame_metadata.items():
        if value is not None:
            _check_numeric(name, value)
    if prompt is None:
        prompt = _format_prompt(settings, ego, len(images))
    elif ego is not None:
        raise InputError("Pass either ego or prompt=, not both.")
    fields = {name: FIELD_PARSERS[name](value) for name, value in frame_metadata.items() if value is not None}
    if ("pose" in fields) != ("time" in fields):
        raise InputError("Pass both pose and time, or neither.")
    _check_strings(prompt=prompt, system=system)
    sample = Sample("", images, prompt, log=_PLANNER_LOG_NAME, cameras=cameras, system=system, **fields)
    check_sample(sample)
    return sample


def make_request(
    processor: Processor, prompt_format: PromptFormat | None, sample: Sample, answer_prefix: str, question: str
) -> Request:
    """`prompt_format` is the model's. It applies to a prompt that matches no benchmark's format."""
    start_time = time.perf_counter()
    _check_strings(prompt=sample.prompt, answer_prefix=answer_prefix, question=question)
    # A format name without ":" does not fix the number of images, because the training rows may have differed in it.
    if prompt_format and not sample.task and ":" in processor.settings.prompt_format:
        trained_formats = processor.settings.prompt_formats  # The formats of a mixture may differ in it too.
        if len(trained_formats) < 2 or get_prompt_format_name(sample.prompt) not in trained_formats:
            _check_image_count(prompt_format, len(sample.images))
    frames = [read_pixels(image) for image in sample.images]
    sizes = select_image_sizes(processor.settings, [(frame.shape[1], frame.shape[0]) for frame in frames])
    frames = list(map(_resize_frame, frames, sizes))
    sample = dataclasses.replace(sample, images=frames, system=select_system_prompt(processor.settings, sample))
    encoded = processor.encode_prompt(sample, answer_prefix, question)
    return Request(
        **encoded._asdict(),
        prompt=sample.prompt,
        prompt_format=detect_prompt_format(sample.prompt) or prompt_format,
        image_shape=frames[-1].shape,
        seconds=time.perf_counter() - start_time,
    )


def _check_strings(**arguments: Any) -> None:
    for name, value in arguments.items():
        if not isinstance(value, str):
            raise InputError(f"{name} should be a string, not {value!r:.80}.")


def _resize_frame(frame: np.ndarray, size: ImageSize) -> np.ndarray:
    width, height = size
    if frame.shape[:2] == (height, width):
        return frame
    resize_into(frame, resized := np.empty((height, width, 3), np.uint8))
    return resized


def _format_prompt(settings: MethodSettings, ego: Any, image_count: int) -> str:
    """Returns the prompt for `ego` that the model was trained on."""
    if not settings.prompt_format:
        if settings.prompt_template is None:
            raise InputError("The training prompts have no known format. Pass prompt=, worded like the training rows.")
        raise InputError(f"Pass prompt=, or load the model with benchmark= one of {', '.join(PROMPT_FORMATS)}.")
    prompt_format = find_prompt_format(settings.prompt_format)
    if ego is not None:
        _check_ego(ego, prompt_format)
    prompt = format_trained_prompt(settings.prompt_template, prompt_format, ego)
    if ego is not None:
        check_ego_state(ego)
    _check_image_count(
        dataclasses.replace(prompt_format, image_count=prompt.count(IMAGE_TAG) or prompt_format.image_count),
        image_count,
    )
    return prompt


def _check_ego(ego: Any, prompt_format: PromptFormat) -> None:
    if not isinstance(ego, EgoState):
        raise InputError(f"ego should be a latentvla_jax.EgoState, not {ego!r:.80}.")
    if prompt_format.name == "navsim" and not np.size(ego.history):
        raise InputError(
            "This model needs ego.history: the poses (x, y, heading) 1.5, 1.0 and 0.5 s ago, in the current ego frame. "
            "For a straight drive at 4 m/s: EgoState(velocity=(4, 0), history=[(-6, 0, 0), (-4, 0, 0), (-2, 0, 0)])."
        )


def _check_numeric(name: str, value: Any) -> None:
    """Raises unless `value` is a number or a rectangular array of numbers. NumPy alone would convert strings."""
    try:
        is_numeric = np.asarray(value).dtype.kind in "iuf"
    except ValueError:  # The rows have different lengths.
        is_numeric = False
    if not is_numeric:
        raise InputError(f"{name} should be a number or a rectangular array of numbers, not {value!r:.80}.")


def _validate_image(image: Any) -> Any:
    """Returns `image`, with `~` expanded if it is a path."""
    if isinstance(image, str | os.PathLike):
        return os.path.expanduser(image)
    if not (isinstance(image, bytes) or hasattr(image, "__array__") or isinstance(image, Image.Image)):
        raise InputError(f"images should be paths, encoded files, uint8 arrays or Pillow images, not {image!r:.80}.")
    return image


def _check_image_count(prompt_format: PromptFormat, image_count: int) -> None:
    if image_count != prompt_format.image_count:
        views = f" ({', '.join(prompt_format.views)})" if prompt_format.views else ""
        raise InputError(f"This model takes {prompt_format.image_count} image(s){views}, not {image_count}.")


def _validate_cameras(cameras: Any, image_count: int) -> tuple[Camera, ...]:
    cameras = [] if cameras is None else cameras if isinstance(cameras, list | tuple) else [cameras]
    if not all(isinstance(camera, Camera) for camera in cameras):
        raise InputError("`cameras` should be a latentvla_jax.Camera, or a list with one for each image.")
    if len(cameras) not in (0, image_count):
        raise InputError(f"Got {len(cameras)} `cameras` for {image_count} image(s).")
    return FIELD_PARSERS["cameras"]([vars(camera) for camera in cameras])
