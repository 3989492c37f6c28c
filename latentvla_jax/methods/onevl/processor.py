"""OneVL on the host: its settings, the block of latent markers, and the targets of its decoders and head."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Collection, Sequence
from typing import Annotated, Any, NamedTuple, override

import numpy as np
from pydantic import Field
from tokenizers import Encoding

from latentvla_jax.data.batch import Arrays, pad_to_bucket
from latentvla_jax.data.images import read_image_size
from latentvla_jax.data.row_validation import map_valid_items
from latentvla_jax.data.sample import Sample
from latentvla_jax.methods.processor import Processor
from latentvla_jax.methods.sample_statistics import infer_setting
from latentvla_jax.methods.settings import MethodSettings
from latentvla_jax.models import ibq
from latentvla_jax.tokenization.frames import FrameVocabulary, extract_frame_markers, parse_frames, parse_grid_shape
from latentvla_jax.tokenization.trajectory import parse_waypoints
from latentvla_jax.utils.errors import InputError

RECIPE_CODEBOOK_SIZE = 131_072
MAX_TARGET_TOKENS = 32_768
_FUTURE_FRAME_COUNT = 2
_UNUSED_TOKEN_COUNT = 5  # Between the text tokens and the first frame code.

FutureGrid = tuple[int, int, int]
"""The (frames, rows, columns) of a sample's future-frame codes."""


@dataclasses.dataclass(frozen=True)
class OneVLSettings(MethodSettings):
    """The defaults match the released checkpoints.

    Attributes:
        num_latent, num_latent_vis: the numbers of language and visual markers. 0 disables that decoder.
        language_decoder, visual_decoder: False disables that decoder and keeps its markers.
        post_norm_states: take latent states after the final norm, as the official code does under transformers 5.
        language_condition, visual_condition: that decoder also attends to the current frame's image tokens.
        frame_codes: the size of the frame codebook.
        future_grid: (frames, rows, columns). By default, the Emu3.5 tokenizer's grid for the input image.
        waypoint_shape: the (points, dims) that the head predicts.
    """

    num_latent: Annotated[int, Field(ge=0, le=256)] = 2
    num_latent_vis: Annotated[int, Field(ge=0, le=256)] = 4
    language_decoder: bool = True
    visual_decoder: bool = True
    post_norm_states: bool = False
    language_condition: bool = True
    visual_condition: bool = True
    frame_codes: Annotated[int, Field(ge=1, le=10**6)] = RECIPE_CODEBOOK_SIZE
    future_grid: Sequence[int] | None = None
    waypoint_shape: Sequence[int] = (8, 3)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_shape("waypoint_shape", "points", "dims")
        if self.future_grid:
            self.check_shape("future_grid", "frames", "rows", "columns")


class LatentSpans(NamedTuple):
    """Token offsets of the latent block from the start of the response.

    The markers are ordinary text, so their length depends on the tokenizer: with Qwen's, 4 + 2 markers are 35 + 20
    tokens.
    """

    visual: range
    language: range
    length: int


class OneVLProcessor(Processor):
    """Adds the tokens of the reasoning and of the future frames, and the head's waypoints, to each example."""

    token_array_names = Processor.token_array_names.extend(
        sequences=("language_target", "visual_target"), counts=("language_length", "visual_length")
    )

    @classmethod
    @override
    def infer_settings(cls, samples: Sequence[Sample], assets: Arrays) -> dict[str, Any]:
        planning_samples = (sample for sample in samples if not sample.task)
        settings = super().infer_settings(samples, assets)
        settings |= infer_setting("waypoint_shape", lambda sample: _parse_answer(sample).shape, planning_samples)
        if grid := infer_future_grid(samples):
            settings["future_grid"] = grid
        if "frame_codebook" in assets:
            settings["frame_codes"] = len(assets["frame_codebook"])
        return settings

    @classmethod
    @override
    def get_tokenizer_texts(cls, settings: OneVLSettings, sample: Sample) -> list[str]:
        return [*super().get_tokenizer_texts(settings, sample), *extract_frame_markers(sample.future())]

    @classmethod
    @override
    def get_response_prefix(cls, settings: OneVLSettings) -> str:
        return format_latent_block(settings.num_latent_vis, settings.num_latent)

    @functools.cached_property
    def latent_spans(self) -> LatentSpans:
        return find_latent_spans(self.chat.tokenize, self.settings.num_latent_vis, self.settings.num_latent)

    @functools.cached_property
    def frame_vocabulary(self) -> FrameVocabulary:
        tokenizer = self.backbone.tokenizer
        return FrameVocabulary(tokenizer, tokenizer.get_vocab_size() + _UNUSED_TOKEN_COUNT, self.settings.frame_codes)

    def get_future_grid(self, height: int, width: int) -> FutureGrid:
        return self.settings.future_grid or get_recipe_future_grid(height, width)

    @override
    def encode_example(self, sample: Sample, losses: Collection[str]) -> Arrays:
        arrays = super().encode_example(sample, losses)
        if "language" in losses:
            arrays |= self._encode_target("language", self.chat.encode_text(sample.reasoning))
        if "visual" in losses or "pretraining" in losses:
            arrays |= self._encode_target("visual", self.frame_vocabulary.encode_array(sample.future()))
        if "head" in losses:
            waypoints = np.zeros(self.settings.waypoint_shape, np.float32) if sample.task else _parse_answer(sample)
            arrays |= {"waypoints": waypoints, "is_plan": np.array(not sample.task)}
        return arrays

    def _encode_target(self, modality: str, tokens: Sequence[int] | np.ndarray) -> Arrays:
        target = np.concatenate([tokens, [self.chat.end_of_turn_id]]) if len(tokens) else tokens
        if len(target) > MAX_TARGET_TOKENS:
            raise InputError(f"The {modality} target has {len(target):,} tokens; the limit is {MAX_TARGET_TOKENS:,}.")
        return {f"{modality}_target": pad_to_bucket(target), f"{modality}_length": np.array(len(target), np.int32)}

    @override
    def get_missing_labels(self, sample: Sample) -> dict[str, str]:
        missing_labels = {} if sample.reasoning else {"language": "`think_steps`"}
        if not sample.future():
            missing_labels |= dict.fromkeys(("visual", "pretraining"), "`future_image_tokens`")
        return missing_labels | ({"head": "a trajectory as its answer"} if sample.task else {})

    @override
    def check_sample(self, sample: Sample) -> None:
        settings = self.settings
        if not sample.task and (shape := _parse_answer(sample).shape) != settings.waypoint_shape:
            raise InputError(f"The answer has the shape {shape}, but most rows have {settings.waypoint_shape}.")
        frames = parse_frames(sample.future())
        if any(frame.max() >= settings.frame_codes for frame in frames):
            raise InputError(f"A future frame has a code outside the codebook of frame_codes={settings.frame_codes}.")
        _get_common_grid(frames)

    @override
    def get_consistency_keys(self, sample: Sample) -> dict[str, str]:
        if not (grid := parse_grid_shape(sample.future())):
            return {}
        height, width = read_image_size(sample.images[-1])
        return {f"an image of {width}x{height}": _format_grid(grid)}

    @override
    def get_warnings(self, sample: Sample) -> dict[str, str]:
        warnings, block = super().get_warnings(sample), self.get_response_prefix(self.settings)
        if sample.latent_block not in ("", block):
            category = f"the latent block is replaced with the config's, of {describe_latent_block(block)}"
            warnings[category] = f"the row has {describe_latent_block(sample.latent_block)}"
        if not (grid := parse_grid_shape(sample.future())):
            return warnings
        if (expected := self.settings.future_grid) and grid != expected:
            category = (
                f"the future is trained on as it is, but inference uses settings.future_grid, {_format_grid(expected)}"
            )
            warnings[category] = f"the row has {_format_grid(grid)}"
        height, width = read_image_size(sample.images[-1])
        recipe_grid = get_recipe_future_grid(height, width)
        if self.settings.frame_codes == RECIPE_CODEBOOK_SIZE and grid != recipe_grid:
            warnings["the future's token grid is not the recipe's, and is trained on as it is"] = (
                f"the row has {_format_grid(grid)}, "
                f"but the recipe gives {_format_grid(recipe_grid)} for {width}x{height}"
            )
        return warnings


def _parse_answer(sample: Sample) -> np.ndarray:
    waypoints = parse_waypoints(sample.answer)
    if waypoints is None:
        raise InputError(f"The answer is not a list of waypoints: {sample.answer[:80]!r}")
    return waypoints.astype(np.float32)


def format_latent_block(visual_count: int, language_count: int) -> str:
    def format_markers(name: str, count: int) -> str:
        return f"<|start-{name}|>{f'<|{name}|>' * count}<|end-{name}|>" if count else ""

    return format_markers("latent-vis", visual_count) + format_markers("latent", language_count)


def describe_latent_block(block: str) -> str:
    """Returns a phrase such as "4 visual and 2 language markers"."""
    visual_count, language_count = block.count("<|latent-vis|>"), block.count("<|latent|>")
    if block != format_latent_block(visual_count, language_count):
        return f"a malformed block, {block[:200]}"
    return f"{visual_count} visual and {language_count} language markers"


def find_latent_spans(tokenize: Callable[[str], Encoding], visual_count: int, language_count: int) -> LatentSpans:
    """The language span starts at the `|` of its first marker, because the `<` merges with the `>` before it."""
    block = format_latent_block(visual_count, language_count)
    token_starts = [start for start, _ in tokenize(block + "<answer>").offsets]

    def count_tokens_through(character_index: int) -> int:
        return sum(start <= character_index for start in token_starts)

    length = count_tokens_through(len(block) - 1)
    boundary = count_tokens_through(len(format_latent_block(visual_count, 0)) + 1) - 1 if language_count else length
    return LatentSpans(range(boundary if visual_count else 0), range(boundary, length), length)


def get_recipe_future_grid(height: int, width: int) -> FutureGrid:
    """Returns the grid that the Emu3.5 tokenizer produces for the frames that follow an image of this size."""
    return _FUTURE_FRAME_COUNT, *ibq.compute_code_grid_shape(height, width)


def infer_future_grid(samples: Sequence[Sample]) -> FutureGrid | None:
    """Returns the one grid to use for any image, or None if there are no futures or the image size determines it."""

    def get_grid_and_size(sample: Sample) -> tuple[FutureGrid | None, tuple[int, int]]:
        return _get_common_grid(parse_frames(sample.future())), read_image_size(sample.images[-1])

    grid_by_size: dict[tuple[int, int], FutureGrid] = {}
    for (grid, size), _ in collections.Counter(map_valid_items(get_grid_and_size, samples)).most_common():
        if grid:
            grid_by_size.setdefault(size, grid)
    # The recipe is preferred because it also covers image sizes that are too rare to be in `samples`.
    follows_recipe = all(grid == get_recipe_future_grid(*size) for size, grid in grid_by_size.items())
    grids = set(grid_by_size.values())
    return None if follows_recipe or len(grids) > 1 else grids.pop()


def _get_common_grid(frames: Sequence[np.ndarray]) -> FutureGrid | None:
    if len({frame.shape for frame in frames}) > 1:
        grids = ", ".join("*".join(map(str, frame.shape)) for frame in frames[:8])
        raise InputError(f"The future frames have different grids: {grids}.")
    return (len(frames), len(frames[0]), frames[0].shape[1]) if frames else None


def _format_grid(grid: Sequence[int]) -> str:
    frame_count, rows, columns = grid
    return f"{frame_count} frame{'s' * (frame_count != 1)} of {rows}*{columns}"
