"""Runs a stack of identical layers, unrolled or scanned, under a rematerialization policy."""

import dataclasses
import functools
import itertools
import operator
import re
from collections.abc import Callable, Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from latentvla_jax.layers.linear import Params

ATTENTION_CHECKPOINT = "attention"
PROJECTION_CHECKPOINT = "projection"
MLP_CHECKPOINT = "hidden"
LOGITS_CHECKPOINT = "logits"

REMAT_POLICIES = {
    "logits": (ATTENTION_CHECKPOINT, PROJECTION_CHECKPOINT, MLP_CHECKPOINT, LOGITS_CHECKPOINT),
    "products": (ATTENTION_CHECKPOINT, PROJECTION_CHECKPOINT, MLP_CHECKPOINT),
    "projections": (ATTENTION_CHECKPOINT, PROJECTION_CHECKPOINT),
    "attention": (ATTENTION_CHECKPOINT,),
    "full": (),
}
"""The `checkpoint_name` values that each policy saves besides the layer input, from most memory to least."""


@dataclasses.dataclass(frozen=True)
class LayerStackConfig:
    """How a layer stack is compiled.

    Attributes:
        remat_policy: a key of `REMAT_POLICIES`, or None to save all residuals.
        scan_layers: whether to compile one layer and scan over the stack.
    """

    remat_policy: str | None = None
    scan_layers: bool = False


UNROLLED_STACK = LayerStackConfig()
_LAYER_NAME = re.compile(r"(layers|layer|blocks)_\d+")


def is_repeated_layer(name: str) -> bool:
    """Returns whether the submodule `name`, such as "layers_3", is one layer of a transformer stack."""
    return bool(_LAYER_NAME.fullmatch(name))


@functools.cache
def _make_checkpoint_policy(names: tuple[str, ...]) -> Callable[..., bool]:
    save_named = jax.checkpoint_policies.save_only_these_names(*names)

    def should_save(primitive: Any, *arguments: Any, **options: Any) -> bool:
        # cuDNN's backward pass reads unnamed softmax statistics, so all outputs of its forward call are saved.
        is_cudnn = primitive.name.startswith("dot_product_attention_fwd")
        return (is_cudnn and ATTENTION_CHECKPOINT in names) or save_named(primitive, *arguments, **options)

    return should_save


# These functions are jitted so that identical layers are traced, differentiated and lowered only once.
@jax.jit(static_argnums=0)
def _init_layer(layer: nn.Module, key: jax.Array, x: jax.Array, shared_inputs: Any, layer_inputs: Any) -> Params:
    return dict(layer.init(key, x, shared_inputs, layer_inputs)["params"])


@jax.jit(static_argnums=(0, 1, 2))
def _apply_layer(
    layer: nn.Module,
    remat_policy: str | None,
    is_scanned: bool,
    shared_inputs: Any,
    x: jax.Array,
    inputs: tuple[Params, Any],
) -> tuple[jax.Array, Any]:
    def run_forward(x: jax.Array, inputs: tuple[Params, Any]) -> Any:
        return layer.apply({"params": inputs[0]}, x, shared_inputs, inputs[1])

    if not remat_policy:
        return run_forward(x, inputs)
    return jax.checkpoint(
        run_forward, policy=_make_checkpoint_policy(REMAT_POLICIES[remat_policy]), prevent_cse=not is_scanned
    )(x, inputs)


@jax.jit(static_argnums=1)
def _stack_layer_inputs(layers: Sequence[Any], dtype: Any) -> Any:
    return jax.tree.map(lambda *xs: jnp.stack([x.astype(dtype) if x.ndim > 1 else x for x in xs]), *layers)


@jax.jit(static_argnums=1)
def _unstack_layer_outputs(stacked: Any, count: int) -> list[Any]:
    return [jax.tree.map(operator.itemgetter(index), stacked) for index in range(count)]


def run_layers(
    layers: Sequence[nn.Module],
    stack_config: LayerStackConfig,
    x: jax.Array,
    shared_inputs: Any,
    layer_inputs: Sequence[Any] | None = None,
) -> tuple[jax.Array, list[Any]]:
    """Applies bound `layers` in order, each as `x, output = layer(x, shared_inputs, layer_inputs[i])`.

    The layers must differ only in their parameters. Parameters are stored per layer, so freezing, optimizer state and
    checkpoints do not depend on `scan_layers`. A scan stacks them while casting them to the dtype of `x`.
    """
    if not layers:
        return x, []
    unbound_layer, inputs, outputs = layers[0].clone(parent=None, name=None), [], []
    for layer, layer_input in zip(layers, layer_inputs or [None] * len(layers), strict=True):
        if layer.is_initializing() and not layer.variables.get("params"):
            initial_params = _init_layer(unbound_layer, layer.make_rng("params"), x, shared_inputs, layer_input)
            for name, value in initial_params.items():
                layer.put_variable("params", name, value)
        inputs.append((layer.variables["params"], layer_input))
    for _, group in itertools.groupby(inputs, jax.tree.structure):  # LoRA adapters may be on a subset of the layers.
        group_inputs = list(group)
        is_scanned = stack_config.scan_layers and len(group_inputs) > 1
        apply_layer = functools.partial(
            _apply_layer, unbound_layer, stack_config.remat_policy, is_scanned, shared_inputs
        )
        if is_scanned:
            x, stacked = jax.lax.scan(apply_layer, x, _stack_layer_inputs(group_inputs, x.dtype))
            outputs += _unstack_layer_outputs(stacked, len(group_inputs))
        else:
            for single_inputs in group_inputs:
                x, output = apply_layer(x, single_inputs)
                outputs.append(output)
    return x, outputs
