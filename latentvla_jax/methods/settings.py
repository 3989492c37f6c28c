"""The settings that every method has."""

import dataclasses
from collections.abc import Sequence
from typing import Annotated

from pydantic import Field

from latentvla_jax.data.images import MAX_PIXELS
from latentvla_jax.tokenization.encodings import EncodingSettings
from latentvla_jax.utils.errors import InputError
from latentvla_jax.utils.type_checks import validate_fields

type ImageSize = tuple[Annotated[int, Field(ge=1)], Annotated[int, Field(ge=1)]]
"""(width, height)."""


@dataclasses.dataclass(frozen=True)
class MethodSettings(EncodingSettings):
    """The options that an export stores. The defaults match the released checkpoints, which store none.

    Every field, in subclasses too, is validated against its annotation. Lists become tuples, because Flax modules hash
    their settings, so annotate them as `Sequence`.

    Attributes:
        prompt_format: the name of the prompt template that the model was trained on, if it is a known one.
        min_pixels, max_pixels: bounds on an image's area after resizing.
        max_tiles: the maximum number of tiles per image, for a backbone that tiles images.
        frame_size: if given, the (width, height) that every image is resized to instead.
        max_length: the maximum number of tokens in a training sequence.
        images_first: at inference, move all images in front of the text, regardless of their tags.
        think: generate the reasoning as text before the answer.
        phrases: typical reasoning text, from which speculative decoding proposes draft tokens.
        image_sizes: the sizes of a training row's images, for each combination that occurs or, if there are many, for
            each aspect ratio. Inference resizes images to them. If empty, images of any size are used as they are.
        prompt_template: the training prompt, with placeholders for the ego state, if its wording is not that of
            `prompt_format`. None if the training prompts cannot be written from an ego state.
        prompt_formats: the names of all known prompt formats among the training rows.
        system_prompts: the system turns of the training rows, including "" if only some rows have one.
        untrained_components: the components that an export contains only because a forward pass needs them. Their
            predictions are not returned.
    """

    prompt_format: str | None = None
    min_pixels: Annotated[int, Field(ge=1, le=MAX_PIXELS)] = 256**2
    max_pixels: Annotated[int, Field(ge=1, le=2**31)] = 1792**2
    max_tiles: int = 12
    frame_size: Sequence[int] = ()
    max_length: Annotated[int, Field(ge=1, le=2**31)] = 4096
    images_first: bool = True
    think: bool = False
    phrases: Sequence[str] = ()
    image_sizes: Sequence[Sequence[ImageSize]] = ()
    prompt_template: str | None = ""
    prompt_formats: Sequence[str] = ()
    system_prompts: Sequence[str] = ()
    untrained_components: Sequence[str] = ()

    def __post_init__(self) -> None:
        validate_fields(self)
        if any(width * height > MAX_PIXELS for sizes in self.image_sizes for width, height in sizes):
            raise InputError(f"image_sizes={self.image_sizes} has a size over the limit of {MAX_PIXELS:,} pixels.")

    def check_shape(self, name: str, *axes: str) -> None:
        """Raises unless the setting `name` has one positive size for each of `axes`."""
        if len(shape := getattr(self, name)) != len(axes) or min(shape) < 1:
            raise InputError(f"{name}={shape} is invalid: it should be ({', '.join(axes)}), each greater than 0.")
