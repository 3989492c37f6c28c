"""AdamW over flat {path: array} parameters, with each parameter's moments in its dtype.

Stochastic rounding lets bf16 weights and moments accumulate updates that are smaller than their precision.
"""

import zlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from ml_collections import ConfigDict

from latentvla_jax.training.stages import Stage


def hash_uint32(x: jax.Array) -> jax.Array:
    """Applies MurmurHash3's uint32 finalizer. `jax.random` costs ten times as much, and would dominate an update."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


def round_to_bfloat16(x: jax.Array, seed: jax.Array) -> jax.Array:
    """Rounds float32 `x` to one of its two bf16 neighbors, with expectation `x`, independently of the sharding."""
    index = jnp.zeros(x.shape, jnp.uint32)
    for axis, size in enumerate(x.shape):
        index = index * np.uint32(size) + jax.lax.broadcasted_iota(jnp.uint32, x.shape, axis)
    noise = hash_uint32(index * np.uint32(0x9E3779B1) + seed) >> 16
    bits = jax.lax.bitcast_convert_type(x, jnp.uint32)
    bits = jnp.where(jnp.isfinite(x), bits + noise, bits)  # A carry could turn a NaN into zero.
    return jax.lax.bitcast_convert_type((bits >> 16).astype(jnp.uint16), jnp.bfloat16)


def upcast_to_float32(tree: Any) -> Any:
    """Casts the bf16 leaves of `tree` to float32."""
    return jax.tree.map(lambda x: x.astype(jnp.float32) if x.dtype == jnp.bfloat16 else x, tree)


def downcast_stochastically(tree: Any, reference: Any, seed: jax.Array) -> Any:
    """Rounds the leaves of `tree` that are bf16 in `reference`, with independent noise for each leaf."""

    def round_leaf(path: Any, x: jax.Array, reference_leaf: jax.Array) -> jax.Array:
        path_hash = np.uint32(zlib.crc32(jax.tree_util.keystr(path).encode()))
        return round_to_bfloat16(x, hash_uint32(seed ^ path_hash)) if reference_leaf.dtype == jnp.bfloat16 else x

    return jax.tree.map_with_path(round_leaf, tree, reference)


def make_optimizer(stage: Stage, optimizer_config: ConfigDict) -> optax.GradientTransformationExtraArgs:
    """Returns AdamW with gradient clipping. Its `update` takes the `seed` and `finite` of `commit_if_finite`.

    Frozen parameters have no state and no weight decay, and do not count toward the gradient norm.
    """
    adamw = optax.chain(
        _scale_by_adam(optimizer_config.b1, optimizer_config.b2, optimizer_config.eps),
        # Biases and norm scales have no weight decay.
        optax.add_decayed_weights(
            optimizer_config.weight_decay,
            lambda params: {path: getattr(leaf, "ndim", 0) > 1 for path, leaf in params.items()},
        ),
        optax.scale_by_learning_rate(stage.schedule),
    )
    return optax.multi_transform(
        {"train": optax.chain(_clip_by_global_norm(optimizer_config.clip_norm), adamw), "frozen": optax.set_to_zero()},
        lambda params: {path: "train" if path in stage.trainable else "frozen" for path in params},
    )


def commit_if_finite(new: Any, old: Any, seed: jax.Array, finite: jax.Array) -> Any:
    """Returns `new`, stochastically rounded to the dtypes of `old`, if `finite` is true, and otherwise `old`.

    int32 counters always advance, so that the learning rate depends only on the step.
    """
    return jax.tree.map(
        lambda x, y: x if x.dtype == jnp.int32 else jnp.where(finite, x, y),
        downcast_stochastically(new, old, seed),
        old,
    )


def _clip_by_global_norm(max_norm: float) -> optax.GradientTransformation:
    """Equals `optax.clip_by_global_norm`, for whose division XLA would allocate a second copy of the gradients."""
    return optax.stateless(lambda grads, _: optax.tree.scale(jnp.minimum(max_norm / optax.tree.norm(grads), 1), grads))


def _scale_by_adam(b1: float, b2: float, eps: float) -> optax.GradientTransformationExtraArgs:
    """Equals `optax.scale_by_adam`, but derives the update from the committed moments, so XLA writes them in place."""
    adam = optax.scale_by_adam(b1, b2, eps)

    def update(grads: Any, state: Any, params: Any = None, *, seed: jax.Array, finite: jax.Array) -> tuple[Any, Any]:
        state = commit_if_finite(adam.update(grads, upcast_to_float32(state))[1], state, seed, finite)
        state = jax.tree.map(jax.lax.optimization_barrier, state)  # Prevents a recomputation from a copy.
        first_moment = optax.tree.bias_correction(upcast_to_float32(state.mu), b1, state.count)
        second_moment = optax.tree.bias_correction(upcast_to_float32(state.nu), b2, state.count)
        return jax.tree.map(lambda m, v: m / (jnp.sqrt(v) + eps), first_moment, second_moment), state

    return optax.GradientTransformationExtraArgs(adam.init, update)  # type: ignore[arg-type]
