"""OneVL on the device: its components and losses."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any, ClassVar, NamedTuple, override

import jax
import jax.numpy as jnp

from latentvla_jax.layers.linear import MATMUL_ALIGNMENT, Params
from latentvla_jax.layers.sharding import gather_positions
from latentvla_jax.methods.base import Losses, Method, OutputComponents
from latentvla_jax.methods.model_inputs import ModelInputs, PrefillState
from latentvla_jax.methods.onevl.processor import OneVLProcessor, OneVLSettings
from latentvla_jax.methods.registry import register
from latentvla_jax.models.decoder import Decoder, DecoderOutput, compute_next_token_loss
from latentvla_jax.models.heads import LatentProjection, WaypointHead
from latentvla_jax.models.vision import ImageFeatures, concatenate_padded
from latentvla_jax.weights.components import Component
from latentvla_jax.weights.hf_configs.base import pad_vocab_size


class OneVLLatents(NamedTuple):
    """The inputs of the auxiliary decoders and the head.

    Attributes:
        states: [batch, latent tokens, hidden size].
        image_tokens: [batch, slots, hidden size], right-padded.
        image_counts: [batch].
    """

    states: jax.Array
    image_tokens: jax.Array
    image_counts: jax.Array


@register
class OneVL(Method):
    """Prefills a block of latent tokens before the answer, and decodes explanations from their states.

    The losses are "main" (the response), "language" and "visual" (the two auxiliary decoders), "head" (waypoints),
    and "pretraining" (the visual decoder on image tokens alone).
    """

    name = "onevl"
    settings_class = OneVLSettings
    processor_class = OneVLProcessor
    tensor_prefixes: ClassVar[Mapping[str, str]] = {
        "language_decoder": "_latent_cot_aux_decoder.",
        "language_projection": "_latent_cot_latent_proj.",
        "visual_decoder": "_latent_cot_visual_aux_decoder.",
        "visual_projection": "_latent_cot_visual_latent_proj.",
        "waypoint_head": "_latent_cot_float_head.",
    }
    outputs: ClassVar[OutputComponents] = {
        **Method.outputs,
        "head": ("waypoint_head",),
        "latents": (),
        "reasoning": ("language_decoder", "language_projection"),
        "future": ("visual_decoder", "visual_projection"),
    }
    loss_names = ("main", "language", "visual", "head", "pretraining")
    loss_components: ClassVar[Mapping[str, str]] = {
        "language": "language_decoder",
        "visual": "visual_decoder",
        "pretraining": "visual_decoder",
        "head": "waypoint_head",
    }
    processor: OneVLProcessor

    @property
    @override
    def available_outputs(self) -> OutputComponents:
        spans, settings = self.processor.latent_spans, self.settings
        is_enabled = {
            "answer": True,
            "head": spans.length,
            "latents": spans.length,
            "reasoning": settings.language_decoder and spans.language,
            "future": settings.visual_decoder and spans.visual,
        }
        return {output: names for output, names in self.outputs.items() if is_enabled.get(output, True)}

    @override
    def make_component(self, name: str) -> Component:
        hidden_size = self.decoder.config.hidden_size
        example_inputs = (jax.ShapeDtypeStruct((1, hidden_size), jnp.float32),)
        match name:
            case "language_decoder":
                return self.backbone.make_decoder_component(self.decoder, self.tensor_prefixes[name])
            case "visual_decoder":
                config = dataclasses.replace(self.decoder.config, vocab_size=self._get_visual_vocab_size())
                decoder = Decoder(config, self.dtype, self.stack_config)
                return self.backbone.make_decoder_component(decoder, self.tensor_prefixes[name])
            case "language_projection" | "visual_projection":
                return Component(LatentProjection(hidden_size), example_inputs)
            case "waypoint_head":
                return Component(WaypointHead(hidden_size, self.settings.waypoint_shape), example_inputs)
        return super().make_component(name)

    def _get_visual_vocab_size(self) -> int:
        """Returns the size of the checkpoint's embedding, whatever its padding, or a padded size for a new one."""
        vocabulary = self.processor.frame_vocabulary
        minimum_size = vocabulary.first_code_id + vocabulary.codebook_size
        component = self.backbone.make_decoder_component(self.decoder, self.tensor_prefixes["visual_decoder"])
        directory, tensor_name = self.backbone.directory, component.get_tensor_name(("embed_tokens", "weight"))
        if directory and tensor_name in directory.shards:
            return max(minimum_size, *directory.read_shapes(directory.shards[tensor_name]).get(tensor_name, (0,))[:1])
        return pad_vocab_size(max(minimum_size, self.decoder.config.vocab_size))

    @override
    def extract_latents(
        self, params: Params, inputs: ModelInputs, decoder_output: DecoderOutput, features: ImageFeatures
    ) -> OneVLLatents:
        positions = inputs.response_start[:, None] + jnp.arange(self.processor.latent_spans.length)
        states = gather_positions(decoder_output.hidden, positions)
        if self.settings.post_norm_states:
            states = self.bind_component("decoder", params).apply_final_norm(states)
        return OneVLLatents(states, jax.lax.stop_gradient(features.tokens), features.counts)

    def get_latent_states(self, latents: OneVLLatents) -> jax.Array:
        return latents.states

    def predict_waypoints(self, params: Params, latents: OneVLLatents, key: jax.Array | None = None) -> jax.Array:
        return self.bind_component("waypoint_head", params)(latents.states[:, -1])

    def prefill_explanation(self, output: str, params: Params, latents: OneVLLatents) -> PrefillState:
        modality = {"reasoning": "language", "future": "visual"}[output]
        segments, counts = self._build_context(modality, params, latents)
        hidden, cache = self.bind_component(f"{modality}_decoder", params)(
            concatenate_padded(segments, counts, MATMUL_ALIGNMENT)
        )
        lengths = jnp.asarray(sum(counts))
        return PrefillState(gather_positions(hidden, lengths - 1), cache, lengths, lengths)

    @override
    def compute_losses(self, params: Params, inputs: ModelInputs, losses: Collection[str]) -> Losses:
        features = self.encode_images(params, inputs.images)
        result: Losses = {}
        if "pretraining" in losses:
            sums = self._compute_decoder_loss("visual", params, inputs, [features.tokens], [features.counts])
            result["pretraining"] = sums.sum(), inputs.extras["visual_length"].sum()
        if set(losses) == {"pretraining"}:
            return result
        decoder_output = self.run_decoder(params, inputs, features)
        latents = self.extract_latents(params, inputs, decoder_output, features)
        if "main" in losses:
            result["main"] = self.compute_response_loss(params, inputs, decoder_output.hidden)
        for modality in sorted({"language", "visual"} & set(losses)):
            sums = self._compute_decoder_loss(modality, params, inputs, *self._build_context(modality, params, latents))
            # As in the official code at micro-batch size 1: each example's mean, weighted by its response length.
            means = sums / jnp.maximum(inputs.extras[f"{modality}_length"], 1)
            result[modality] = (means * inputs.response_length).sum(), inputs.response_length.sum()
        if "head" in losses:
            errors = jnp.abs(self.predict_waypoints(params, latents) - inputs.extras["waypoints"])
            is_plan = inputs.extras["is_plan"]
            result["head"] = (errors.sum((1, 2)) * is_plan).sum(), is_plan.sum() * errors[0].size
        return result

    def _build_context(
        self, modality: str, params: Params, latents: OneVLLatents
    ) -> tuple[list[jax.Array], list[jax.Array]]:
        """Returns the segments [batch, slots, hidden size] that precede a decoder's target, and their lengths."""
        span = getattr(self.processor.latent_spans, modality)
        projected = self.bind_component(f"{modality}_projection", params)(latents.states[:, span.start : span.stop])
        count = jnp.full(len(projected), len(span))
        if getattr(self.settings, f"{modality}_condition"):
            return [latents.image_tokens, projected], [latents.image_counts, count]
        return [projected], [count]

    def _compute_decoder_loss(
        self, modality: str, params: Params, inputs: ModelInputs, segments: list[jax.Array], counts: list[jax.Array]
    ) -> jax.Array:
        """Returns each example's summed cross-entropy [batch] for an auxiliary decoder's target after `segments`."""
        name = f"{modality}_decoder"
        target, length = inputs.extras[f"{modality}_target"], inputs.extras[f"{modality}_length"]
        bound_decoder = self.bind_component(name, params)
        hidden, _ = bound_decoder(
            concatenate_padded([*segments, bound_decoder.embed(target)], [*counts, length], MATMUL_ALIGNMENT)
        )
        decoder: Any = self.get_component(name).module
        return compute_next_token_loss(decoder, params[name], hidden, jnp.asarray(sum(counts)), target, length)
