"""LECDrive on the device: the dense heads and their losses."""

import functools
from collections.abc import Collection, Mapping, Sequence
from typing import ClassVar, NamedTuple, override

import jax
import jax.numpy as jnp
import numpy as np

from latentvla_jax.layers.linear import Params
from latentvla_jax.layers.sharding import constrain_batch_sharding, gather_positions
from latentvla_jax.methods.base import Loss, Losses, Method, OutputComponents
from latentvla_jax.methods.lecdrive.experts import (
    EXPERT_GRID,
    EXPERT_TOKENS,
    compute_pixel_losses,
    compute_pixel_weights,
    make_expert_head,
    scale_layer_indices,
    to_teacher_format,
)
from latentvla_jax.methods.lecdrive.processor import LECDriveProcessor, LECDriveSettings
from latentvla_jax.methods.model_inputs import ModelInputs
from latentvla_jax.methods.registry import register
from latentvla_jax.models.decoder import DecoderOutput
from latentvla_jax.models.vision import ImageFeatures
from latentvla_jax.weights.components import Component

HEAD_NAMES = {expert: f"{expert}_head" for expert in EXPERT_TOKENS}


class LECDriveLatents(NamedTuple):
    """The last hidden `states` [batch, views * expert tokens, hidden size], and what `predict_perception` needs.

    `predict_perception` runs the decoder again, so that a plan without perception stores no intermediate states.
    """

    states: jax.Array
    inputs: ModelInputs
    features: ImageFeatures


@register
class LECDrive(Method):
    """Supervises expert tokens with dense teachers. The losses are "main", "features", "classes" and "depth"."""

    name = "lecdrive"
    settings_class = LECDriveSettings
    processor_class = LECDriveProcessor
    tensor_prefixes: ClassVar[Mapping[str, str]] = {head: f"{head}." for head in HEAD_NAMES.values()}
    outputs: ClassVar[OutputComponents] = {
        **Method.outputs,
        "latents": (),
        "perception": (*HEAD_NAMES.values(), "decoder"),
    }
    loss_names = ("main", *HEAD_NAMES)
    loss_components = HEAD_NAMES
    processor: LECDriveProcessor

    @property
    @override
    def available_outputs(self) -> OutputComponents:
        outputs = dict(Method.outputs)
        if self.processor.expert_block.offsets:
            outputs["latents"] = ()
        if self.settings.experts:
            outputs["perception"] = (*(HEAD_NAMES[expert] for expert in self.settings.experts), "decoder")
        return outputs

    @override
    def make_component(self, name: str) -> Component:
        if name not in HEAD_NAMES.values():
            return super().make_component(name)
        settings, expert = self.settings, name.removesuffix("_head")
        grid = self.processor.image_token_grid.shape if settings.heads_on_images else EXPERT_GRID
        hidden_size, layer_count = self.decoder.config.hidden_size, len(settings.tap_layers)
        head = make_expert_head(expert, hidden_size, layer_count, grid, settings.get_target_shape(expert), self.dtype)
        return Component(head, (jax.ShapeDtypeStruct((1, 1, 1, hidden_size * layer_count), jnp.float32),))

    @override
    def compute_losses(self, params: Params, inputs: ModelInputs, losses: Collection[str]) -> Losses:
        experts = [expert for expert in self.settings.experts if expert in losses]
        hidden, states = self._compute_head_inputs(params, inputs, self.encode_images(params, inputs.images), experts)
        result = {"main": self.compute_response_loss(params, inputs, hidden)} if "main" in losses else {}
        return result | {
            expert: self._compute_expert_loss(expert, params, inputs, states[expert]) for expert in experts
        }

    @override
    def extract_latents(
        self, params: Params, inputs: ModelInputs, decoder_output: DecoderOutput, features: ImageFeatures
    ) -> LECDriveLatents:
        offsets = np.array(list(self.processor.expert_block.offsets.values()), np.int32).ravel()
        positions = (inputs.image_spans[:, :, 2:] + offsets).reshape(inputs.batch_size, -1)
        return LECDriveLatents(gather_positions(decoder_output.hidden, positions), inputs, features)

    def get_latent_states(self, latents: LECDriveLatents) -> jax.Array:
        return latents.states

    def predict_perception(self, params: Params, latents: LECDriveLatents) -> dict[str, jax.Array]:
        _, states = self._compute_head_inputs(params, latents.inputs, latents.features, self.settings.experts)

        def predict_view(expert: str, view_states: jax.Array) -> jax.Array:
            return to_teacher_format(expert, self.bind_component(HEAD_NAMES[expert], params)(view_states))

        return {
            expert: jax.lax.map(functools.partial(predict_view, expert), expert_states.swapaxes(0, 1)).swapaxes(0, 1)
            for expert, expert_states in states.items()
        }

    def _compute_head_inputs(
        self, params: Params, inputs: ModelInputs, features: ImageFeatures, experts: Sequence[str]
    ) -> tuple[jax.Array, dict[str, jax.Array]]:
        """Returns the hidden states, and each head's input [batch, views, rows, columns, layers * hidden size]."""
        if not experts:
            return self.run_decoder(params, inputs, features).hidden, {}
        on_images, spans = self.settings.heads_on_images, inputs.image_spans[..., None, None, None]
        if on_images:
            positions = spans[:, :, 0] + self.processor.image_token_grid[None]
        else:
            positions = spans[:, :, 2] + np.stack([self.processor.expert_block.offsets[expert] for expert in experts])
        decoder_output = self.run_decoder(
            params, inputs, features, hidden_state_positions=positions.reshape(len(positions), -1)
        )
        layer_indices = scale_layer_indices(self.settings.tap_layers, self.decoder.config.num_layers)
        states = jnp.concatenate([decoder_output.hidden_states[index] for index in layer_indices], -1).reshape(
            *positions.shape, -1
        )
        return decoder_output.hidden, {
            expert: states[:, :, 0 if on_images else index] for index, expert in enumerate(experts)
        }

    def _compute_expert_loss(self, expert: str, params: Params, inputs: ModelInputs, states: jax.Array) -> Loss:
        targets = inputs.extras[expert]
        weights = compute_pixel_weights(expert, targets) * inputs.extras[f"{expert}_has_teacher"][..., None, None]

        def sum_losses(arrays: Sequence[jax.Array]) -> jax.Array:
            state, target, weight = arrays
            predicted = constrain_batch_sharding(
                self.bind_component(HEAD_NAMES[expert], params)(constrain_batch_sharding(state))
            )
            return (compute_pixel_losses(expert, predicted, target) * weight).sum()

        if not self.stack_config.remat_policy:
            return sum_losses([x.reshape(-1, *x.shape[2:]) for x in (states, targets, weights)]), weights.sum()
        # At full size each layer of a head needs 280 MB per view, so views run one at a time and are rematerialized.
        by_view = [x.swapaxes(0, 1) for x in (states, targets, weights)]
        return jax.lax.map(jax.checkpoint(sum_losses, prevent_cse=False), by_view).sum(), weights.sum()
