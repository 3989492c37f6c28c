"""`Method`: the device side of the plugin contract. It defines components, losses and the prefill."""

import dataclasses
import functools
from collections.abc import Collection, Mapping
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp

from latentvla_jax.data.batch import Arrays
from latentvla_jax.layers.attention import DecodeMask
from latentvla_jax.layers.linear import Params
from latentvla_jax.layers.remat import UNROLLED_STACK, LayerStackConfig
from latentvla_jax.methods.model_inputs import ImageInputs, ModelInputs, PrefillState, make_prefill_state
from latentvla_jax.methods.processor import Processor, SampleValidator
from latentvla_jax.methods.settings import MethodSettings
from latentvla_jax.models import vision
from latentvla_jax.models.decoder import Decoder, DecoderOutput, compute_next_token_loss
from latentvla_jax.models.vision import ImageFeatures
from latentvla_jax.utils.errors import make_unknown_name_error
from latentvla_jax.weights.backbone import Backbone
from latentvla_jax.weights.components import Component

Loss = tuple[jax.Array, jax.Array]
"""A sum and a weight. The trainer divides their totals, so sharding and gradient accumulation are exact."""

Losses = dict[str, Loss]
OutputComponents = Mapping[str, tuple[str, ...]]


class Method:
    """The base of every method, and the simplest one: it generates `<answer>waypoints</answer>` as text.

    A method holds no parameters. Its functions are pure, and take `params`: a parameter tree for each component.

    Attributes:
        name: identifies the method in configs and exports.
        settings_class, processor_class: the method's settings and its host side.
        tensor_prefixes: for each component besides "vision" and "decoder", the prefix of its tensors in an export.
        outputs: the components that each output needs. Those of "answer" run the prefill. For a generated output,
            the first component is its decoder.
        plan_output: the output that is the plan, "answer" or "head".
        loss_names: the losses that a stage may select.
        loss_components: the component that a loss requires. Stages skip both if the settings disable that component.
    """

    name: ClassVar[str] = "text"
    settings_class: ClassVar[type[MethodSettings]] = MethodSettings
    processor_class: ClassVar[type[Processor]] = Processor
    tensor_prefixes: ClassVar[Mapping[str, str]] = {}
    outputs: ClassVar[OutputComponents] = {"answer": ("decoder", "vision")}
    plan_output: ClassVar[str] = "answer"
    loss_names: ClassVar[tuple[str, ...]] = ("main",)
    loss_components: ClassVar[Mapping[str, str]] = {}

    def __init__(
        self,
        backbone: Backbone,
        settings: Any,
        dtype: Any = jnp.float32,
        stack_config: LayerStackConfig = UNROLLED_STACK,
        assets: Arrays | None = None,
    ) -> None:
        self.settings, self.dtype, self.stack_config = settings, jnp.dtype(dtype), stack_config
        self.processor = self.processor_class(backbone, settings, assets)
        self.backbone, self.assets = self.processor.backbone, self.processor.assets
        self.decoder = Decoder(self.backbone.decoder_config, self.dtype, stack_config)
        self._components: dict[str, Component] = {}

    @classmethod
    def make_settings(cls, values: Mapping[str, Any]) -> Any:
        field_names = [field.name for field in dataclasses.fields(cls.settings_class)]
        for name in values.keys() - field_names:
            raise make_unknown_name_error(f"{cls.name} setting", name, field_names)
        return cls.settings_class(**values)

    def with_settings(self, overrides: Mapping[str, Any]) -> Self:
        """Returns the method with some settings replaced, as a stage may request."""
        if not overrides:
            return self
        settings = self.make_settings(dataclasses.asdict(self.settings) | dict(overrides))
        return type(self)(self.backbone, settings, self.dtype, self.stack_config, self.assets)

    def with_stack_config(self, stack_config: LayerStackConfig) -> Self:
        """Returns the method with another remat policy or layer scanning."""
        return type(self)(self.backbone, self.settings, self.dtype, stack_config, self.assets)

    def make_validator(self, trained_losses: Collection[str] | None = None) -> SampleValidator:
        """Returns the validator of training samples for `trained_losses`, or by default that of held-out samples."""
        trained = None if trained_losses is None else tuple(sorted(trained_losses))
        return SampleValidator(self.processor, self.available_losses, trained)

    # Components.

    def make_component(self, name: str) -> Component:
        """Builds a component. Override it for the names in `tensor_prefixes`."""
        if name == "vision":
            return self.backbone.make_vision_component(self.dtype, self.stack_config)
        if name == "decoder":
            return self.backbone.make_decoder_component(self.decoder)
        raise NotImplementedError(f"{type(self).__qualname__}.make_component does not build the component {name!r}.")

    def get_component(self, name: str) -> Component:
        """Returns the cached result of `make_component`, with the name's entry in `tensor_prefixes` if it has one."""
        if name not in self._components:
            component = self.make_component(name)
            prefix = self.tensor_prefixes.get(name, component.tensor_prefix)
            self._components[name] = dataclasses.replace(component, tensor_prefix=prefix)
        return self._components[name]

    def bind_component(self, name: str, params: Params) -> Any:
        """Returns the component's Flax module, bound to its parameters and ready to call."""
        return self.get_component(name).module.bind({"params": params[name]})

    def postprocess_initial_params(self, params: Params, loaded_names: Collection[str], key: jax.Array) -> Params:
        """Returns the parameters that a run starts from. `loaded_names` are the components read from `init_from`."""
        return params

    # What the settings enable.

    @property
    def available_outputs(self) -> OutputComponents:
        """The entries of `outputs` that the settings enable."""
        return self.outputs

    @property
    def default_outputs(self) -> tuple[str, ...]:
        """The outputs that a plan has unless the caller chooses others."""
        return (self.plan_output,)

    @property
    def component_names(self) -> tuple[str, ...]:
        """The components of `available_outputs`. Override it to add those that only training uses."""
        return tuple(dict.fromkeys(name for names in self.available_outputs.values() for name in names))

    @property
    def disabled_names(self) -> frozenset[str]:
        """The components that the settings disable, and the losses that require them."""
        components = self.tensor_prefixes.keys() - self.component_names
        return frozenset({*components, *(loss for loss, name in self.loss_components.items() if name in components)})

    @functools.cached_property
    def available_losses(self) -> tuple[str, ...]:
        return tuple(loss for loss in self.loss_names if loss not in self.disabled_names)

    @property
    def latent_pass_count(self) -> int:
        """The number of decoder forward passes in `prefill` after the one over the prompt."""
        return 0

    # Forward passes and losses.

    def encode_images(self, params: Params, images: ImageInputs) -> ImageFeatures:
        return vision.encode_images(self.get_component("vision").module, params["vision"], images.pixels, images.grids)

    def run_decoder(
        self, params: Params, inputs: ModelInputs, features: ImageFeatures, **options: Any
    ) -> DecoderOutput:
        """Runs the decoder over the complete sequence. `options` are passed to `Decoder.compute_hidden_states`."""
        x, deepstack = vision.embed_multimodal_inputs(
            self.decoder, params["decoder"], inputs.tokens, inputs.is_image, features
        )
        return self.bind_component("decoder", params).compute_hidden_states(
            x, inputs.positions, deepstack_features=deepstack, **options
        )

    def run_decoder_with_cache(
        self, params: Params, state: PrefillState, x: jax.Array, **options: Any
    ) -> DecoderOutput:
        """Runs the embeddings `x` [batch, length, hidden size] after `state`, without modifying its cache."""
        batch_size, length = x.shape[:2]
        mask = DecodeMask(state.lengths, jnp.broadcast_to(jnp.tri(length, dtype=bool), (batch_size, length, length)))
        positions = state.positions[:, None] + jnp.arange(length)
        return self.bind_component("decoder", params).compute_hidden_states(
            x, positions, cache=state.cache, decode_mask=mask, **options
        )

    def compute_response_loss(self, params: Params, inputs: ModelInputs, hidden: jax.Array) -> Loss:
        """Returns the cross-entropy of `inputs.response`, given the decoder's `hidden` [batch, length, hidden size]."""
        targets = inputs.response_start, inputs.response, inputs.response_length
        return compute_next_token_loss(
            self.decoder, params["decoder"], hidden, *targets
        ).sum(), inputs.response_length.sum()

    def compute_losses(self, params: Params, inputs: ModelInputs, losses: Collection[str]) -> Losses:
        """Returns at least the losses named in `losses`. Their weights must not depend on `params`."""
        hidden = self.run_decoder(params, inputs, self.encode_images(params, inputs.images)).hidden
        return {"main": self.compute_response_loss(params, inputs, hidden)}

    def prefill(self, params: Params, inputs: ModelInputs, features: ImageFeatures) -> tuple[PrefillState, Any]:
        """Returns the state from which the answer is decoded, and the latents from which other outputs are computed."""
        decoder_output = self.run_decoder(params, inputs, features)
        state = make_prefill_state(decoder_output, inputs.positions, inputs.length)
        return state, self.extract_latents(params, inputs, decoder_output, features)

    def extract_latents(
        self, params: Params, inputs: ModelInputs, decoder_output: DecoderOutput, features: ImageFeatures
    ) -> Any:
        """Returns the pytree that the method's capabilities receive as `latents`."""
        return None
