"""OneDrive on the device: its components, their initialization, and its losses."""

import dataclasses
import functools
from collections.abc import Collection, Mapping
from typing import Any, ClassVar, override

import jax
import jax.numpy as jnp
import numpy as np

from latentvla_jax.data.batch import Arrays
from latentvla_jax.driving.scene import COMMANDS
from latentvla_jax.layers.linear import Params, normal_init
from latentvla_jax.methods.base import Losses, Method, OutputComponents
from latentvla_jax.methods.capabilities import init_batch_memory
from latentvla_jax.methods.model_inputs import Batch, ModelInputs, PrefillState, make_prefill_state
from latentvla_jax.methods.onedrive.heads import DetectionHead, PlanHead, compute_plan_losses, compute_set_loss
from latentvla_jax.methods.onedrive.layers import QUERY_ATTENTION, MixedLayerBlocks, PositionEmbedder
from latentvla_jax.methods.onedrive.memory import make_initial_memory
from latentvla_jax.methods.onedrive.network import (
    POSITION_EMBEDDER,
    MixedLayersOutput,
    OneDriveLatents,
    OneDriveNetwork,
    get_ffn_name,
)
from latentvla_jax.methods.onedrive.processor import OneDriveProcessor
from latentvla_jax.methods.onedrive.settings import PLAN_LOSSES, OneDriveSettings
from latentvla_jax.methods.registry import register
from latentvla_jax.models.vision import ImageFeatures
from latentvla_jax.utils.errors import InputError
from latentvla_jax.weights.components import Component

EARLY_DECODER = "early_decoder"
"""The component with only the decoder's embedding and mixed layers."""

_QUERY_GROUPS = ("detection", "lanes", "plan")
_FFN_NAMES = tuple(map(get_ffn_name, _QUERY_GROUPS))
_COMPONENT_NAMES = (POSITION_EMBEDDER, QUERY_ATTENTION, *_QUERY_GROUPS, *_FFN_NAMES)
_PERCEPTION_KEYS = {
    "detection": ("boxes", "velocities", "labels", "scores"),
    "lanes": ("lanes", "lane_scores"),
    "plan": ("waypoints", "modes", "mode_scores", "attention"),
}


class _FFNComponent(Component):
    """A component whose parameters are initialized with the backbone's standard deviation of 0.02."""

    @override
    def init(self, key: jax.Array) -> Params:
        leaves, tree = jax.tree.flatten(super().init(key))
        return jax.tree.unflatten(
            tree, [normal_init(jax.random.fold_in(key, i), x.shape) for i, x in enumerate(leaves)]
        )


@register
class OneDrive(Method):
    """Predicts boxes, lanes and a plan in the decoder's first layers. The remaining layers only answer questions.

    The losses are "detection", "lanes", "plan" and "text", and two that the paper lacks: "collision" and "comfort".
    """

    name = "onedrive"
    settings_class = OneDriveSettings
    processor_class = OneDriveProcessor
    tensor_prefixes: ClassVar[Mapping[str, str]] = {
        component: f"onedrive.{component}." for component in _COMPONENT_NAMES
    }
    outputs: ClassVar[OutputComponents] = {
        "answer": ("decoder", "vision", *_COMPONENT_NAMES),
        "head": ("plan",),
        "latents": (),
        "perception": _QUERY_GROUPS,
    }
    loss_names = ("detection", "lanes", *PLAN_LOSSES, "text")
    loss_components: ClassVar[Mapping[str, str]] = {
        "detection": "detection",
        "lanes": "lanes",
        **dict.fromkeys(PLAN_LOSSES, "plan"),
    }
    processor: OneDriveProcessor

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        settings, layer_count = self.settings, self.decoder.config.num_layers
        if settings.mixed_layers > layer_count:
            raise InputError(f"mixed_layers={settings.mixed_layers} exceeds the decoder's {layer_count} layers.")
        self._query_groups = (*(task.name for task in settings.tasks), *["plan"] * settings.planning)
        self._float32_components = (*[POSITION_EMBEDDER] * bool(settings.depths), *self._query_groups)
        self._added_components = (
            *self._float32_components,
            *map(get_ffn_name, self._query_groups),
            *[QUERY_ATTENTION] * bool(settings.tasks),
        )

    # What the settings enable.

    @property
    @override
    def available_outputs(self) -> OutputComponents:
        outputs: dict[str, tuple[str, ...]] = {"answer": ("decoder", "vision", *self._added_components)}
        if self.plan_output == "head":
            outputs["head"] = ("plan",)
        return outputs | ({"latents": (), "perception": self._query_groups} if self._query_groups else {})

    @property
    @override
    def default_outputs(self) -> tuple[str, ...]:
        return tuple(output for output in ("head", "perception") if output in self.available_outputs)

    @property
    @override
    def plan_output(self) -> str:  # type: ignore[override]
        return "head" if self.settings.planning and "plan" not in self.settings.untrained_components else "answer"

    @property
    @override
    def disabled_names(self) -> frozenset[str]:
        has_text_loss = self.settings.text_loss and self.settings.has_source("text")
        return super().disabled_names | (set() if has_text_loss else {"text"})

    @property
    def early_exit_components(self) -> tuple[str, ...]:
        return EARLY_DECODER, "vision", *self._added_components

    # Components.

    @override
    def make_component(self, name: str) -> Component:
        settings, config = self.settings, self.decoder.config
        tasks = {task.name: task for task in settings.tasks}
        if name == EARLY_DECODER:
            early_config = dataclasses.replace(config, num_layers=settings.mixed_layers, tie_word_embeddings=True)
            branches = ("embed_tokens.", "norm.", *(f"layers.{index}." for index in range(settings.mixed_layers)))
            component = self.backbone.make_decoder_component(self.decoder.clone(config=early_config))
            # A component with the decoder's scope would also own `lm_head.weight`, so the scope becomes its prefix.
            return dataclasses.replace(component, tensor_prefix=component.scope, scope="", branches=branches)
        if name == POSITION_EMBEDDER:
            return Component(PositionEmbedder(config, settings), init_method="init_params")
        if name in tasks:
            return Component(DetectionHead(tasks[name], config.hidden_size, settings), init_method="init_params")
        if name == "plan":
            return Component(PlanHead(config, settings.anchors, settings.waypoint_shape), init_method="init_params")
        if name == QUERY_ATTENTION or name in _FFN_NAMES:
            module = MixedLayerBlocks(config, settings.mixed_layers, name == QUERY_ATTENTION, self.dtype)
            component_class = Component if name == QUERY_ATTENTION else _FFNComponent
            return component_class(module, init_method="init_params", is_transformer=True)
        return super().make_component(name)

    @override
    def postprocess_initial_params(self, params: Params, loaded_names: Collection[str], key: jax.Array) -> Params:
        """Applies `pretrained_ffn` and `pretrained_attention`, unless `init_from` is already a OneDrive model."""
        if any(name in loaded_names for name in _FFN_NAMES):
            return params
        decoder, layer_names = dict(params["decoder"]), [f"layers_{i}" for i in range(self.settings.mixed_layers)]
        ffn_params = {}
        if self.settings.pretrained_ffn:
            pretrained = {layer: decoder[layer]["mlp"] for layer in layer_names}
            ffn_params = {
                name: jax.tree.map(_copy_like, pretrained, params[name]) for name in _FFN_NAMES if name in params
            }
        if not self.settings.pretrained_attention:
            random_params = jax.jit(self.get_component(EARLY_DECODER).init)(key)
            for layer in layer_names:
                attention = jax.tree.map(_copy_like, random_params[layer]["self_attn"], decoder[layer]["self_attn"])
                decoder[layer] = decoder[layer] | {"self_attn": attention}
        return params | ffn_params | {"decoder": decoder}

    @functools.cached_property
    def network(self) -> OneDriveNetwork:
        settings = self.settings
        shapes: dict[str, tuple] = {f"{t.name}_points": (t.query_count, t.point_count, 3) for t in settings.tasks}
        shapes["plan_anchors"] = (len(COMMANDS), settings.anchors, settings.waypoint_shape[0], 2)
        for name, shape in shapes.items():
            if np.shape(self.assets.get(name, ())) != shape:
                raise InputError(f"The settings need the asset {name} with shape {shape}, which this model lacks.")
        modules = {name: self.get_component(name).module for name in self._float32_components}
        return OneDriveNetwork(settings, self.decoder, modules, self.processor.image_layout, self.assets)

    # Inference.

    def run_early_exit(self, params: Params, inputs: ModelInputs, features: ImageFeatures) -> OneDriveLatents:
        params = params | {"decoder": params[EARLY_DECODER]}
        mixed = self.network.run_mixed_layers(params, inputs, features, with_text=False)
        return self.network.decode_predictions(mixed, inputs)

    @override
    def prefill(
        self, params: Params, inputs: ModelInputs, features: ImageFeatures
    ) -> tuple[PrefillState, OneDriveLatents]:
        mixed = self.network.run_mixed_layers(params, inputs, features, with_text=True)
        shifted = _shift_past_queries(inputs, mixed)
        state = make_prefill_state(self.network.run_remaining_layers(params, mixed), shifted.positions, shifted.length)
        return state, self.network.decode_predictions(mixed, inputs)

    def predict_waypoints(self, params: Params, latents: OneDriveLatents, key: jax.Array) -> jax.Array:
        return latents.perception["waypoints"]

    def predict_perception(self, params: Params, latents: OneDriveLatents) -> dict[str, jax.Array]:
        untrained = {key for name in self.settings.untrained_components for key in _PERCEPTION_KEYS.get(name, ())}
        return {key: array for key, array in latents.perception.items() if key not in untrained}

    def get_latent_states(self, latents: OneDriveLatents) -> jax.Array:
        return latents.query_states

    def init_memory(self) -> Arrays:
        return make_initial_memory(self.settings, self.decoder.config.hidden_size)

    def get_next_memory(self, latents: OneDriveLatents) -> Batch:
        return latents.memory

    # Training.

    @override
    def compute_losses(self, params: Params, inputs: ModelInputs, losses: Collection[str]) -> Losses:
        """Uses the initial memory if `inputs` has none."""
        memory = inputs.memory or init_batch_memory(self, inputs.batch_size)
        return self.compute_losses_and_memory(params, dataclasses.replace(inputs, memory=memory), losses)[0]

    def compute_losses_and_memory(
        self, params: Params, inputs: ModelInputs, losses: Collection[str]
    ) -> tuple[Losses, Batch]:
        features = self.encode_images(params, inputs.images)
        mixed = self.network.run_mixed_layers(params, inputs, features, with_text="text" in losses, all_layers=True)
        tasks = (task for task in self.settings.tasks if task.name in losses)
        result = {task.name: compute_set_loss(task, mixed.detections[task.name], inputs.extras) for task in tasks}
        if mixed.plan and "waypoints" in inputs.extras:
            result |= compute_plan_losses(mixed.plan, mixed.ego_inputs, inputs.extras)
        if "text" in losses:
            hidden = self.network.run_remaining_layers(params, mixed).hidden
            result["text"] = self.compute_response_loss(params, _shift_past_queries(inputs, mixed), hidden)
        return {name: result[name] for name in losses}, mixed.memory


def _shift_past_queries(inputs: ModelInputs, mixed: MixedLayersOutput) -> ModelInputs:
    """Returns `inputs` with the lengths and positions of the sequence that includes the queries."""
    query_count = mixed.query_layout.stop - mixed.query_layout.start
    return dataclasses.replace(
        inputs,
        length=inputs.length + query_count,
        response_start=inputs.response_start + query_count,
        positions=mixed.decoder_inputs.positions,
    )


def _copy_like(source: jax.Array, template: jax.Array) -> jax.Array:
    """Returns a copy of `source` with the dtype and sharding of `template`."""
    return jax.jit(lambda x: jnp.copy(x).astype(template.dtype), out_shardings=template.sharding)(source)
