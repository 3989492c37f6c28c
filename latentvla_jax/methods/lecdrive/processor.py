"""LECDrive on the host: its settings, the expert tokens after each view, and the teachers' arrays as targets."""

import dataclasses
import functools
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Annotated, Any, NamedTuple, override

import numpy as np
from pydantic import Field

from latentvla_jax.data.batch import Arrays
from latentvla_jax.data.sample import SURROUND_VIEWS, ImageInput, Sample
from latentvla_jax.data.teachers import TEACHER_AXES, validate_teacher_array
from latentvla_jax.methods.lecdrive.experts import CLASS_PROMPT, EXPERT_GRID, EXPERT_TOKENS, PAPER_LAYER_COUNT
from latentvla_jax.methods.lecdrive.perception_report import draw_dense_predictions, score_dense_predictions
from latentvla_jax.methods.processor import Processor
from latentvla_jax.methods.sample_statistics import infer_teacher_shapes
from latentvla_jax.methods.settings import MethodSettings
from latentvla_jax.tokenization.prompts import format_view_captions
from latentvla_jax.utils.errors import InputError, make_unknown_name_error

_SHAPE_SAMPLE_COUNT = 16


@dataclasses.dataclass(frozen=True)
class LECDriveSettings(MethodSettings):
    """LECDrive's settings.

    Attributes:
        experts: the experts whose tokens follow each view, in order.
        tap_layers: the layers whose hidden states the heads receive, numbered as in a decoder of 28 layers.
        heads_on_images: add no expert tokens, and apply the heads to the image tokens.
        features_shape, classes_shape, depth_shape: the shapes of one view's targets, inferred from the data.
        stand_in_views: the number of views in a synthetic sample, such as the one that `memory` uses.
    """

    experts: Sequence[str] = tuple(EXPERT_TOKENS)
    tap_layers: Annotated[Sequence[Annotated[int, Field(ge=0, le=PAPER_LAYER_COUNT)]], Field(min_length=1)] = (
        4,
        10,
        18,
        28,
    )
    heads_on_images: bool = False
    features_shape: Sequence[int] = (35, 70, 1280)
    classes_shape: Sequence[int] = (560, 1120)
    depth_shape: Sequence[int] = (560, 1120)
    stand_in_views: Annotated[int, Field(ge=1, le=len(SURROUND_VIEWS))] = 3

    def __post_init__(self) -> None:
        super().__post_init__()
        for expert in EXPERT_TOKENS:
            self.check_shape(f"{expert}_shape", *TEACHER_AXES[expert][1:])
        for expert in set(self.experts) - EXPERT_TOKENS.keys():
            raise make_unknown_name_error("expert", expert, EXPERT_TOKENS)
        if len(set(self.experts)) < len(self.experts):
            raise InputError(f"experts={self.experts} is invalid: each expert may appear at most once.")
        if self.heads_on_images and not self.frame_size:
            raise InputError("heads_on_images needs a frame_size, so that every view has the same grid of tokens.")

    def get_target_shape(self, expert: str) -> tuple[int, ...]:
        return getattr(self, f"{expert}_shape")


class ExpertBlock(NamedTuple):
    """The `tokens` that follow each view, and each expert's `offsets` [rows, columns] into them."""

    tokens: list[int]
    offsets: dict[str, np.ndarray]


class LECDriveProcessor(Processor):
    """Inserts the expert tokens after each image, and adds each expert's target to each example."""

    score_perception = staticmethod(score_dense_predictions)
    draw_perception = staticmethod(draw_dense_predictions)

    @classmethod
    @override
    def infer_settings(cls, samples: Sequence[Sample], assets: Arrays) -> dict[str, Any]:
        return super().infer_settings(samples, assets) | infer_teacher_shapes(
            samples[:_SHAPE_SAMPLE_COUNT], EXPERT_TOKENS
        )

    @classmethod
    @override
    def get_special_tokens(cls, settings: LECDriveSettings) -> Sequence[str]:
        return () if settings.heads_on_images else [EXPERT_TOKENS[expert] for expert in settings.experts]

    @classmethod
    @override
    def get_tokenizer_texts(cls, settings: LECDriveSettings, sample: Sample) -> list[str]:
        return [*super().get_tokenizer_texts(settings, sample), CLASS_PROMPT]

    @classmethod
    @override
    def complete_synthetic_sample(cls, settings: LECDriveSettings, sample: Sample) -> Sample:
        view_count = settings.stand_in_views
        return dataclasses.replace(
            sample,
            images=[sample.images[0]] * view_count,
            prompt=format_view_captions(SURROUND_VIEWS[:view_count])
            + sample.prompt.removeprefix(format_view_captions(["front"])),
            teachers={expert: _make_zero_target(settings, expert, view_count) for expert in settings.experts},
        )

    @functools.cached_property
    def expert_block(self) -> ExpertBlock:
        tokens: list[int] = []
        offsets, token_count = {}, math.prod(EXPERT_GRID)
        for expert in () if self.settings.heads_on_images else self.settings.experts:
            tokens += self.chat.encode_text(CLASS_PROMPT) if expert == "classes" else []
            offsets[expert] = len(tokens) + np.arange(token_count).reshape(EXPERT_GRID)
            tokens += self.backbone.tokenizer.encode(EXPERT_TOKENS[expert] * token_count, add_special_tokens=False).ids
        return ExpertBlock(tokens, offsets)

    @functools.cached_property
    def image_token_grid(self) -> np.ndarray:
        return self.chat.compute_token_grid(*self.settings.frame_size[::-1])

    @property
    @override
    def required_teachers(self) -> Mapping[str, str]:
        return {expert: f"set the stage's losses.{expert} to 0" for expert in self.settings.experts}

    @override
    def build_inputs(
        self, images: Sequence[ImageInput], prompt: str, response: Sequence[int], max_length: int, **options: Any
    ) -> Arrays:
        return super().build_inputs(
            images, prompt, response, max_length, after_image=self.expert_block.tokens, **options
        )

    @override
    def encode_example(self, sample: Sample, losses: Collection[str]) -> Arrays:
        """A held-out sample may have no teacher array, and then does not contribute to that expert's loss."""
        arrays, view_count = super().encode_example(sample, losses), len(sample.images)
        for expert in (expert for expert in self.settings.experts if expert in losses):
            has_teacher, expected_shape = expert in sample.teachers, self.settings.get_target_shape(expert)
            if has_teacher:
                target = validate_teacher_array(expert, sample.teachers[expert], view_count)
            else:
                target = _make_zero_target(self.settings, expert, view_count)
            if target.shape[1:] != expected_shape:
                raise InputError(
                    f"The teacher array {expert!r} has the [{', '.join(TEACHER_AXES[expert][1:])}] "
                    f"{list(target.shape[1:])}, but the training rows have {list(expected_shape)}."
                )
            arrays |= {expert: target, f"{expert}_has_teacher": np.full(view_count, has_teacher)}
        return arrays


def _make_zero_target(settings: LECDriveSettings, expert: str, view_count: int) -> np.ndarray:
    return np.zeros((view_count, *settings.get_target_shape(expert)), np.uint8 if expert == "classes" else np.float32)
