"""LaST-VLA on the device: the structured attention mask, the adapters and their losses."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, ClassVar, override

import jax
import jax.numpy as jnp
import numpy as np

from latentvla_jax.layers.attention_kernels import SegmentMask
from latentvla_jax.layers.linear import Params
from latentvla_jax.layers.sharding import gather_positions
from latentvla_jax.methods.base import Losses, Method, OutputComponents
from latentvla_jax.methods.last_vla.feature_adapter import FeatureAdapter
from latentvla_jax.methods.last_vla.processor import (
    STREAM_GROUP_COUNTS,
    LastVLAProcessor,
    LastVLASettings,
    LatentStream,
)
from latentvla_jax.methods.model_inputs import ModelInputs, PrefillState
from latentvla_jax.methods.registry import register
from latentvla_jax.models.decoder import DecoderOutput
from latentvla_jax.models.vision import ImageFeatures
from latentvla_jax.weights.components import Component

SEGMENT_NAMES = ("image", "prompt", "dynamics", "geometry", "answer")
SEGMENT_ATTENTION = np.array(
    [
        [1, 0, 0, 0, 0],
        [0, 1, 0, 0, 0],  # Otherwise the image would reach the answer through the prompt.
        [1, 1, 1, 0, 0],
        [1, 1, 0, 1, 0],
        [0, 1, 1, 1, 1],
    ],
    bool,
)
"""[query segment, key segment]: whether the structured mask allows attention."""


@register
class LastVLA(Method):
    """Prefills two streams of latents, from which adapters regress the teachers' features in training.

    The losses are "main" (the answer), and "dynamics" and "geometry" (the adapters' mean squared errors).
    """

    name = "last_vla"
    settings_class = LastVLASettings
    processor_class = LastVLAProcessor
    tensor_prefixes: ClassVar[Mapping[str, str]] = {
        f"{stream}_adapter": f"_{stream}_adapter." for stream in STREAM_GROUP_COUNTS
    }
    outputs: ClassVar[OutputComponents] = {**Method.outputs, "latents": ()}
    loss_names = ("main", *STREAM_GROUP_COUNTS)
    loss_components: ClassVar[Mapping[str, str]] = {stream: f"{stream}_adapter" for stream in STREAM_GROUP_COUNTS}

    @property
    @override
    def available_outputs(self) -> OutputComponents:
        return self.outputs if self.settings.streams else Method.outputs

    @property
    @override
    def component_names(self) -> tuple[str, ...]:
        return *super().component_names, *(stream.adapter_name for stream in self.settings.supervised_streams)

    @property
    def uses_structured_mask(self) -> bool:
        """False without latents, because the mask would then hide the image from the answer completely."""
        return bool(self.settings.structured_mask and self.settings.streams)

    @override
    def make_component(self, name: str) -> Component:
        settings, hidden_size = self.settings, self.decoder.config.hidden_size
        for stream in settings.streams:
            if name == stream.adapter_name:
                cell_count, channels = math.prod(stream.teacher_shape[-3:-1]), stream.teacher_shape[-1]
                adapter = FeatureAdapter(
                    hidden_size, settings.adapter_width, settings.adapter_blocks, cell_count, channels
                )
                shapes = (1, cell_count, hidden_size), (1, 1, 1, hidden_size)
                return Component(adapter, tuple(jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes))
        return super().make_component(name)

    @override
    def run_decoder(
        self, params: Params, inputs: ModelInputs, features: ImageFeatures, **options: Any
    ) -> DecoderOutput:
        segments = build_structured_mask(inputs, self.settings.streams) if self.uses_structured_mask else None
        return super().run_decoder(params, inputs, features, segments=segments, **options)

    @override
    def prefill(self, params: Params, inputs: ModelInputs, features: ImageFeatures) -> tuple[PrefillState, Any]:
        state, latents = super().prefill(params, inputs, features)
        return drop_image_slots(state, inputs.is_image) if self.uses_structured_mask else state, latents

    @override
    def extract_latents(
        self, params: Params, inputs: ModelInputs, decoder_output: DecoderOutput, features: ImageFeatures
    ) -> jax.Array:
        offsets = jnp.arange(sum(stream.length for stream in self.settings.streams))
        return gather_positions(decoder_output.hidden, inputs.extras["latent_start"][:, None] + offsets)

    def get_latent_states(self, latents: jax.Array) -> jax.Array:
        return latents

    @override
    def compute_losses(self, params: Params, inputs: ModelInputs, losses: Collection[str]) -> Losses:
        features = self.encode_images(params, inputs.images)
        hidden = self.run_decoder(params, inputs, features).hidden
        result = {"main": self.compute_response_loss(params, inputs, hidden)} if "main" in losses else {}
        for stream in self.settings.supervised_streams:
            if stream.name in losses:
                predicted = self.predict_teacher_features(params, inputs, stream, hidden, features)
                errors = jnp.square(predicted - inputs.extras[f"{stream.name}_features"]).mean((1, 2, 3))
                has_teacher = inputs.extras[f"{stream.name}_has_teacher"]
                result[stream.name] = (errors * has_teacher).sum(), has_teacher.sum()
        return result

    def predict_teacher_features(
        self, params: Params, inputs: ModelInputs, stream: LatentStream, hidden: jax.Array, features: ImageFeatures
    ) -> jax.Array:
        """Returns the adapter's prediction of the standardized teacher features, [batch, groups, cells, channels]."""
        offsets = stream.offset + jnp.arange(stream.length).reshape(stream.group_count, stream.latents_per_group)
        latents = gather_positions(hidden, inputs.extras["latent_start"][:, None, None] + offsets)
        image_tokens = gather_positions(features.tokens, inputs.extras[f"{stream.name}_token_indices"])
        image_tokens *= inputs.extras[f"{stream.name}_is_visible"][..., None]
        return self.bind_component(stream.adapter_name, params)(image_tokens, latents)


def build_structured_mask(inputs: ModelInputs, streams: Sequence[LatentStream]) -> SegmentMask:
    """Returns each token's segment. All text before the latents is prompt, and all text after them is answer."""
    latent_names = [stream.name for stream in streams for _ in range(stream.length)]
    segment_ids = jnp.array([SEGMENT_NAMES.index(name) for name in ("prompt", *latent_names, "answer")])
    offsets = jnp.arange(inputs.tokens.shape[1]) - inputs.extras["latent_start"][:, None]
    text_segment_ids = segment_ids[(offsets + 1).clip(0, len(segment_ids) - 1)]
    return SegmentMask(jnp.where(inputs.is_image, SEGMENT_NAMES.index("image"), text_segment_ids), SEGMENT_ATTENTION)


def drop_image_slots(state: PrefillState, is_image: jax.Array) -> PrefillState:
    """Removes the image tokens from the KV cache, so that decoding needs no mask. Keys keep their positions."""
    order = jnp.argsort(is_image, axis=1, stable=True)
    reorder_slots = jax.vmap(lambda slots, indices: jnp.take(slots, indices, axis=1, mode="clip"))
    cache = jax.tree.map(lambda slots: reorder_slots(slots, order), state.cache)
    return state._replace(cache=cache, lengths=state.lengths - is_image.sum(1))
