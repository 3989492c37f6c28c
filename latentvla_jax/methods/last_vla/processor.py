"""LaST-VLA on the host: its settings, the block of latent tokens, and the teachers' features as targets."""

import contextlib
import dataclasses
import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Annotated, Any, NamedTuple, override

import numpy as np
from pydantic import Field

from latentvla_jax.data.batch import Arrays
from latentvla_jax.data.images import read_image_size
from latentvla_jax.data.sample import ImageInput, Sample
from latentvla_jax.data.teachers import SPAN_COUNT, TEACHER_AXES, validate_teacher_array
from latentvla_jax.methods.last_vla.feature_adapter import ADAPTER_HEAD_DIM
from latentvla_jax.methods.processor import Processor
from latentvla_jax.methods.sample_statistics import infer_teacher_shapes, iterate_evenly_spaced
from latentvla_jax.methods.settings import MethodSettings
from latentvla_jax.utils.errors import InputError

STREAM_GROUP_COUNTS = {"dynamics": SPAN_COUNT, "geometry": 1}
"""The latent streams in sequence order, with their numbers of groups. A stream's teacher and loss have its name."""

MAX_STATISTICS_SAMPLES = 512
_MIN_STD = 1e-6  # A channel that varies less is centered but not scaled.
_END_TOKEN = "<|latents-end|>"  # It predicts the answer's first token, so the structured mask counts it as answer.


class LatentStream(NamedTuple):
    """The latent tokens that correspond to one teacher.

    Attributes:
        offset: the position of its first token in the latent block.
        is_supervised: it has an adapter and a loss.
        teacher_shape: the shape of the teacher's array.
    """

    name: str
    offset: int
    group_count: int
    latents_per_group: int
    is_supervised: bool
    teacher_shape: tuple[int, ...]

    @property
    def length(self) -> int:
        return self.group_count * self.latents_per_group

    @property
    def adapter_name(self) -> str:
        return f"{self.name}_adapter"


@dataclasses.dataclass(frozen=True)
class LastVLASettings(MethodSettings):
    """LaST-VLA's settings.

    Attributes:
        dynamics_latents, geometry_latents: the number of latents in each group. 0 disables the stream.
        dynamics_adapter, geometry_adapter: False keeps the stream's latents, without an adapter or a teacher.
        dynamics_shape, geometry_shape: the shapes of the teachers' arrays, inferred from the data. The defaults are
            typical of a video tokenizer and of VGGT on a 16:9 frame.
        image_mask_rate: the fraction of the image tokens that is hidden from an adapter.
        structured_mask: the answer attends to the image only through the latents, and neither stream attends to the
            other.
    """

    dynamics_latents: Annotated[int, Field(ge=0, le=256)] = 12
    geometry_latents: Annotated[int, Field(ge=0, le=256)] = 12
    dynamics_adapter: bool = True
    geometry_adapter: bool = True
    dynamics_shape: Sequence[int] = (SPAN_COUNT, 36, 64, 16)
    geometry_shape: Sequence[int] = (21, 37, 2048)
    adapter_width: Annotated[int, Field(ge=ADAPTER_HEAD_DIM, le=8192, multiple_of=ADAPTER_HEAD_DIM)] = 512
    adapter_blocks: Annotated[int, Field(ge=1, le=32)] = 2
    image_mask_rate: Annotated[float, Field(ge=0, le=1)] = 0.5
    structured_mask: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in STREAM_GROUP_COUNTS:
            self.check_shape(f"{name}_shape", *TEACHER_AXES[name])

    @property
    def streams(self) -> list[LatentStream]:
        """The streams that have latents."""
        streams: list[LatentStream] = []
        for name, group_count in STREAM_GROUP_COUNTS.items():
            latent_count, has_adapter, shape = (
                getattr(self, f"{name}_{key}") for key in ("latents", "adapter", "shape")
            )
            if latent_count:
                offset = sum(stream.length for stream in streams)
                streams.append(LatentStream(name, offset, group_count, latent_count, has_adapter, shape))
        return streams

    @property
    def supervised_streams(self) -> list[LatentStream]:
        return [stream for stream in self.streams if stream.is_supervised]


class LastVLAProcessor(Processor):
    """Inserts the latent block before the response, and adds each stream's regression targets."""

    @classmethod
    @override
    def infer_settings(cls, samples: Sequence[Sample], assets: Arrays) -> dict[str, Any]:
        return super().infer_settings(samples, assets) | infer_teacher_shapes(samples, STREAM_GROUP_COUNTS)

    @classmethod
    @override
    def compute_assets(cls, settings: LastVLASettings, samples: Sequence[Sample]) -> Arrays:
        return super().compute_assets(settings, samples) | compute_teacher_statistics(
            samples, settings.supervised_streams
        )

    @classmethod
    @override
    def complete_synthetic_sample(cls, settings: LastVLASettings, sample: Sample) -> Sample:
        teachers = {stream.name: np.zeros(stream.teacher_shape, np.float32) for stream in settings.supervised_streams}
        return dataclasses.replace(sample, teachers=teachers)

    @classmethod
    @override
    def get_special_tokens(cls, settings: LastVLASettings) -> Sequence[str]:
        """Returns the latent block, in which every latent has a distinct token."""
        tokens = [
            f"<|{stream.name}-{group}-{index}|>"
            for stream in settings.streams
            for group, index in np.ndindex(stream.group_count, stream.latents_per_group)
        ]
        return [*tokens, _END_TOKEN] if tokens else []

    @functools.cached_property
    def latent_block(self) -> list[int]:
        return self.backbone.tokenizer.encode(
            "".join(self.get_special_tokens(self.settings)), add_special_tokens=False
        ).ids

    @property
    @override
    def required_teachers(self) -> Mapping[str, str]:
        streams = self.settings.supervised_streams
        return {stream.name: f"pass --config.settings.{stream.adapter_name}=false" for stream in streams}

    @functools.cached_property
    @override
    def fingerprint(self) -> str:
        """Ignores `structured_mask`, which changes no array, so that one data validation serves every stage."""
        if self.settings.structured_mask:
            settings = dataclasses.replace(self.settings, structured_mask=False)
            return type(self)(self.backbone, settings, self.assets).fingerprint
        return super().fingerprint

    @override
    def build_inputs(
        self, images: Sequence[ImageInput], prompt: str, response: Sequence[int], max_length: int, **options: Any
    ) -> Arrays:
        """The latents start the assistant's turn at `latent_start`, but are not targets of the response loss."""
        arrays = super().build_inputs(images, prompt, [*self.latent_block, *response], max_length, **options)
        start = arrays["response_start"]
        return arrays | {"latent_start": start, "response_start": np.array(start + len(self.latent_block), np.int32)}

    @override
    def encode_example(self, sample: Sample, losses: Collection[str]) -> Arrays:
        arrays = super().encode_example(sample, losses)
        for stream in self.settings.supervised_streams:
            if stream.name in losses:
                stream_arrays = self._encode_stream(sample, stream, arrays["image_spans"][:, 1])
                arrays |= {f"{stream.name}_{key}": array for key, array in stream_arrays.items()}
        return arrays

    def _encode_stream(self, sample: Sample, stream: LatentStream, image_token_counts: np.ndarray) -> Arrays:
        """Returns, for each cell of the teacher's grid, its features, its token of the front image and a random mask.

        A held-out sample may have no teacher array, and then `has_teacher` is false.
        """
        rows, columns, channels = stream.teacher_shape[-3:]
        front_index = sample.front_index
        tokens = find_tokens_under_cells(
            self.chat.compute_token_grid(*read_image_size(sample.front_image)), rows, columns
        )
        rng = np.random.default_rng([sample.augmentation_seed or 0, *stream.name.encode()])
        has_teacher = stream.name in sample.teachers
        if has_teacher:
            features = standardize_features(sample, stream, self.assets)
        else:
            features = np.zeros((stream.group_count, len(tokens), channels), np.float32)
        return {
            "features": features,
            "has_teacher": np.array(has_teacher),
            "token_indices": (image_token_counts[:front_index].sum() + tokens).astype(np.int32),
            "is_visible": rng.random(image_token_counts[front_index])[tokens] >= self.settings.image_mask_rate,
        }


def compute_teacher_statistics(samples: Sequence[Sample], streams: Sequence[LatentStream]) -> Arrays:
    """Returns each channel's mean and standard deviation over evenly spaced samples, skipping invalid ones."""
    moments: dict[LatentStream, list[tuple[np.ndarray, np.ndarray]]] = {stream: [] for stream in streams}
    for sample in iterate_evenly_spaced(samples, MAX_STATISTICS_SAMPLES if streams else 0):
        for stream in (stream for stream in streams if stream.name in sample.teachers):
            with contextlib.suppress(InputError):
                cells = _read_cells(sample, stream)
                moments[stream].append((cells.mean(0, np.float64), cells.var(0, np.float64)))
    assets = {}
    for stream in filter(moments.get, streams):
        means, variances = np.stack(moments[stream], axis=1)
        std = np.sqrt(variances.mean(0) + means.var(0))
        assets[f"{stream.name}_mean"] = means.mean(0).astype(np.float32)
        assets[f"{stream.name}_scale"] = np.where(std < _MIN_STD, 1, std).astype(np.float32)
    return assets


def standardize_features(sample: Sample, stream: LatentStream, assets: Arrays) -> np.ndarray:
    """Returns float32 [groups, cells, channels]. Without statistics in `assets`, the values are unchanged."""
    mean, scale = assets.get(f"{stream.name}_mean", 0), assets.get(f"{stream.name}_scale", 1)
    return ((_read_cells(sample, stream) - mean) / scale).reshape(stream.group_count, -1, stream.teacher_shape[-1])


def _read_cells(sample: Sample, stream: LatentStream) -> np.ndarray:
    array = validate_teacher_array(stream.name, sample.teachers[stream.name], len(sample.images))
    if array.shape != stream.teacher_shape:
        raise InputError(
            f"The teacher array {stream.name!r} has the shape {list(array.shape)}, "
            f"but most rows have {list(stream.teacher_shape)}."
        )
    return array.reshape(-1, array.shape[-1])


def find_tokens_under_cells(token_grid: np.ndarray, rows: int, columns: int) -> np.ndarray:
    """Returns [rows * columns]: the entry of `token_grid` at the center of each cell of a grid on the same image."""
    row_indices, column_indices = (
        (2 * np.arange(count) + 1) * size // (2 * count)
        for count, size in zip((rows, columns), token_grid.shape, strict=True)
    )
    return token_grid[np.ix_(row_indices, column_indices)].ravel()
