"""Rotary position embeddings (RoPE), and full, cached and windowed attention.

RoPE has the half-split layout and any number of position axes. Queries are [batch, length, num_heads, head_dim]. Keys
and values have `num_kv_heads`, a divisor of `num_heads`.
"""

import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name

from latentvla_jax.layers.attention_kernels import (
    MASK_VALUE,
    AttentionTiling,
    KernelMask,
    SegmentMask,
    compute_fused_attention,
    compute_tiled_attention,
)
from latentvla_jax.layers.linear import einsum, get_current_device, is_bf16_emulated
from latentvla_jax.layers.remat import ATTENTION_CHECKPOINT

_MAX_UNTILED_LENGTH, _MAX_KEYS_PER_TILE = 256, 512

RopeSinCos = tuple[jax.Array, jax.Array]
"""Cosines and sines, each [batch, length, 1, head_dim / 2]."""


def compute_inverse_frequencies(count: int, theta: float) -> np.ndarray:
    return (1 / theta ** (np.arange(count, dtype=np.float32) / np.float32(count))).astype(np.float32)


def get_interleaved_rope_axes(count: int, sections: Sequence[int]) -> tuple[int, ...]:
    """Returns Qwen3-VL's M-RoPE axes: frequencies cycle through time, height and width, and the rest use time."""
    return tuple(i % 3 if i < 3 * sections[i % 3] else 0 for i in range(count))


def get_sectioned_rope_axes(sections: Sequence[int]) -> tuple[int, ...]:
    """Returns Qwen2.5-VL's M-RoPE axes: the highest frequencies use time, the next height, and the lowest width."""
    return tuple(axis % 3 for axis, count in enumerate(sections) for _ in range(count))


def compute_rope(positions: jax.Array, inverse_frequencies: np.ndarray, axes: Sequence[int]) -> RopeSinCos:
    """Computes RoPE for `positions` [batch, length, axes]. Frequency i encodes position axis `axes[i]`."""
    angles = (positions[..., np.asarray(axes)].astype(jnp.float32) * inverse_frequencies)[:, :, None]
    # Without the barrier, XLA recomputes the sines and cosines for every head of every layer.
    return jax.lax.optimization_barrier((jnp.cos(angles), jnp.sin(angles)))


def apply_rope(x: jax.Array, rope: RopeSinCos) -> jax.Array:
    """Applies `rope` to `x` [batch, length, num_heads, head_dim]."""
    cos, sin = rope
    first_half, second_half = jnp.split(x.astype(jnp.float32), 2, axis=-1)
    rotated = (first_half * cos - second_half * sin, second_half * cos + first_half * sin)
    return jnp.concatenate([half.astype(x.dtype) for half in rotated], axis=-1)


class LayerKVCache(NamedTuple):
    """The KV cache of one layer. Both arrays are [batch, num_kv_heads, cache length, head_dim]."""

    keys: jax.Array
    values: jax.Array


class DecodeMask(NamedTuple):
    """The attention mask of a decode step.

    Attributes:
        lengths: [batch], the number of filled cache positions.
        ancestors: [batch, new tokens, new tokens], true where a new token (row) attends to a new token (column),
            including itself.
    """

    lengths: jax.Array
    ancestors: jax.Array


def select_attention_kernel(device: Any, dtype: Any, head_dim: int) -> str:
    """Returns the name of the attention kernel for `device`.

    cuDNN requires an Ampere or later GPU, half precision, and a `head_dim` that is a multiple of 8 and at most 128.
    """
    has_cudnn = device.platform == "gpu" and re.match(r"([89]|\d\d)\.", device.compute_capability)
    if has_cudnn and dtype in (jnp.bfloat16, jnp.float16) and head_dim % 8 == 0 and head_dim <= 128:
        return "cudnn"
    return "splash" if device.platform == "tpu" else "blockwise"


def compute_attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    *,
    causal: bool,
    lengths: jax.Array | None = None,
    segments: SegmentMask | None = None,
    kernel: str | None = None,
) -> jax.Array:
    """Computes self-attention without materializing the full score matrix of a long sequence.

    Args:
        lengths: [batch], at least 1. Keys from this index on are padding. Right-padded causal inputs can omit it.
        segments: an additional mask. cuDNN and splash receive it as a dense [length, length] array for all heads.
        kernel: "cudnn", "splash" or "blockwise"; by default selected for the device. For tests, "xla" and
            "splash_interpreted" run the cuDNN and splash code paths on any device, slowly.
    """
    kernel = kernel or select_attention_kernel(get_current_device(), q.dtype, q.shape[-1])
    kernel_mask = KernelMask(lengths, segments.to_bits() if segments else None)
    if kernel == "blockwise":
        return _compute_blockwise_attention(q, k, v, kernel_mask, causal)
    return compute_fused_attention(kernel, q, k, v, kernel_mask, causal)


def _group_query_heads(q: jax.Array, num_kv_heads: int) -> jax.Array:
    """Reshapes `q` to [batch, num_kv_heads, length * group size, head_dim], with each token's heads adjacent."""
    batch_size, length, _, head_dim = q.shape
    return (
        q.reshape(batch_size, length, num_kv_heads, -1).swapaxes(1, 2).reshape(batch_size, num_kv_heads, -1, head_dim)
    )


def _ungroup_query_heads(output: jax.Array, num_heads: int) -> jax.Array:
    batch_size, num_kv_heads, _, head_dim = output.shape
    return (
        output.reshape(batch_size, num_kv_heads, -1, num_heads // num_kv_heads * head_dim)
        .swapaxes(1, 2)
        .reshape(batch_size, -1, num_heads, head_dim)
    )


def _compute_masked_scores(q: jax.Array, k: jax.Array, attention_mask: jax.Array) -> jax.Array:
    """Maps q [..., queries, head_dim] and k [..., keys, head_dim] to float32 scores [..., queries, keys]."""
    return jnp.where(attention_mask, einsum("...qd,...kd->...qk", q, k) * q.shape[-1] ** -0.5, MASK_VALUE)


def _weight_values(weights: jax.Array, v: jax.Array) -> jax.Array:
    return einsum("...qk,...kd->...qd", weights.astype(v.dtype), v)


def _compute_blockwise_attention(
    q: jax.Array, k: jax.Array, v: jax.Array, kernel_mask: KernelMask, causal: bool
) -> jax.Array:
    lengths, segment_bits = kernel_mask
    dtype, (batch_size, length, num_heads, _), num_kv_heads = q.dtype, q.shape, k.shape[2]
    group_size, operand_dtype = num_heads // num_kv_heads, jnp.float32 if is_bf16_emulated() else dtype
    q, k, v = (
        x.astype(operand_dtype) for x in (_group_query_heads(q, num_kv_heads), k.swapaxes(1, 2), v.swapaxes(1, 2))
    )
    if segment_bits:
        segment_bits = segment_bits._replace(query_bits=jnp.repeat(segment_bits.query_bits, group_size, axis=1))
    if length <= _MAX_UNTILED_LENGTH:
        key_indices = jnp.arange(length)
        attention_mask = (
            key_indices <= jnp.arange(length * group_size)[:, None] // group_size if causal else jnp.bool_(True)
        )
        if segment_bits:
            attention_mask &= segment_bits.to_attention_mask()[:, None]
        scores = _compute_masked_scores(
            q, k, attention_mask if lengths is None else attention_mask & (key_indices < lengths[:, None, None, None])
        )
        weights = jnp.exp(scores - jax.lax.stop_gradient(scores.max(-1, keepdims=True)))
        output = checkpoint_name(_weight_values(weights, v) / weights.sum(-1, keepdims=True), ATTENTION_CHECKPOINT)
        return _ungroup_query_heads(output, num_heads).astype(dtype)

    tile_count = 2 * math.ceil(length / (2 * _MAX_KEYS_PER_TILE))
    keys_per_tile = 8 * math.ceil(length / tile_count / 8)
    padding = tile_count * keys_per_tile - length
    q, k, v = (
        jnp.pad(x, ((0, 0), (0, 0), (0, padding * repeats), (0, 0))).swapaxes(0, 1)
        for x, repeats in ((q, group_size), (k, 1), (v, 1))
    )
    kernel_mask = KernelMask(
        jnp.full(batch_size, length) if lengths is None else lengths,
        segment_bits and segment_bits.pad_tokens(padding * group_size, padding),
    )
    output = compute_tiled_attention(
        AttentionTiling(2 * keys_per_tile, keys_per_tile, group_size, causal), q, k, v, kernel_mask
    )
    return _ungroup_query_heads(output.swapaxes(0, 1)[:, :, : length * group_size], num_heads).astype(dtype)


def compute_cached_attention(
    q: jax.Array, new_kv: LayerKVCache, cache: LayerKVCache, decode_mask: DecodeMask
) -> jax.Array:
    """Computes the attention of new tokens to the filled positions of a read-only `cache` and to their ancestors."""
    dtype, num_heads, num_kv_heads = q.dtype, q.shape[2], new_kv.keys.shape[1]
    q = _group_query_heads(q, num_kv_heads)
    is_filled = jnp.arange(cache.keys.shape[2]) < decode_mask.lengths[:, None]
    cache_scores = _compute_masked_scores(q, cache.keys, is_filled[:, None, None])
    new_scores = _compute_masked_scores(
        q, new_kv.keys, jnp.repeat(decode_mask.ancestors[:, None], num_heads // num_kv_heads, axis=2)
    )
    # Computes one softmax over both score arrays, because concatenating the keys would copy the cache.
    max_score = jax.lax.stop_gradient(jnp.maximum(cache_scores.max(-1), new_scores.max(-1)))[..., None]
    cache_weights, new_weights = jnp.exp(cache_scores - max_score), jnp.exp(new_scores - max_score)
    weight_sum = cache_weights.sum(-1, keepdims=True) + new_weights.sum(-1, keepdims=True)
    return _ungroup_query_heads(
        (_weight_values(cache_weights, cache.values) + _weight_values(new_weights, new_kv.values)) / weight_sum,
        num_heads,
    ).astype(dtype)


class AttentionWindows(NamedTuple):
    """The windows of a sequence. Each is contiguous and at most one block long.

    Attributes:
        ids: [batch, blocks, block_size], each position's window, or -1 after the end of the sequence.
    """

    ids: jax.Array


def make_attention_windows(ids: jax.Array, max_window_size: int) -> AttentionWindows:
    """Returns the windows for non-negative window `ids` [batch, length]."""
    return AttentionWindows(_split_blocks(ids, max_window_size, -1))


def _split_blocks(x: jax.Array, block_size: int, fill_value: int = 0) -> jax.Array:
    """Pads and reshapes [batch, length, ...] to [batch, blocks, block_size, ...]."""
    padding = ((0, 0), (0, -x.shape[1] % block_size), *[(0, 0)] * (x.ndim - 2))
    return jnp.pad(x, padding, constant_values=fill_value).reshape(len(x), -1, block_size, *x.shape[2:])


def _concatenate_neighbors(x: jax.Array, fill_value: int = 0) -> jax.Array:
    """Maps [batch, blocks, block_size, ...] to [batch, blocks, 3 * block_size, ...]."""
    x = jnp.pad(x, ((0, 0), (1, 1), *[(0, 0)] * (x.ndim - 2)), constant_values=fill_value)
    return jnp.concatenate([x[:, :-2], x[:, 1:-1], x[:, 2:]], axis=2)


def compute_window_attention(q: jax.Array, k: jax.Array, v: jax.Array, windows: AttentionWindows) -> jax.Array:
    """Computes attention within `windows`, for q, k and v [batch, length, num_heads, head_dim].

    The window count and sizes are array values. The cost is linear in the length, because a block and its two neighbors
    contain every window that overlaps the block.
    """
    (batch_size, length, num_heads, head_dim), block_size = q.shape, windows.ids.shape[2]
    k, v = (_concatenate_neighbors(_split_blocks(x, block_size)) for x in (k, v))
    attention_mask = windows.ids[..., None] == _concatenate_neighbors(windows.ids, -1)[:, :, None]
    scores = einsum("bsqhd,bskhd->bshqk", _split_blocks(q, block_size), k) * head_dim**-0.5
    weights = jax.nn.softmax(jnp.where(attention_mask[:, :, None], scores, MASK_VALUE))
    attention_output = einsum("bshqk,bskhd->bsqhd", weights.astype(v.dtype), v).astype(q.dtype)
    return checkpoint_name(
        attention_output.reshape(batch_size, -1, num_heads, head_dim)[:, :length], ATTENTION_CHECKPOINT
    )
