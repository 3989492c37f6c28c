"""Attention masks, and the attention kernels for GPU, TPU and CPU."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import PartitionSpec

from latentvla_jax.layers.linear import einsum
from latentvla_jax.layers.remat import ATTENTION_CHECKPOINT
from latentvla_jax.layers.sharding import get_batch_axes

MASK_VALUE = -1e30
"""The attention score of a masked key."""

MAX_SEGMENTS = 32
_MIN_BLOCK_SIZE = 128


class SegmentBits(NamedTuple):
    """Two uint32 [batch, tokens] bit sets: the segments that each token attends to, and the token's segment."""

    query_bits: jax.Array
    key_bits: jax.Array

    def to_attention_mask(self) -> jax.Array:
        """Returns the boolean attention mask [batch, queries, keys]."""
        return (self.query_bits[:, :, None] & self.key_bits[:, None]) != 0

    def pad_tokens(self, query_padding: int, key_padding: int) -> "SegmentBits":
        """Pads both arrays. Padding joins the last token's segment, so that it attends to itself."""
        return SegmentBits(
            *(
                jnp.pad(x, ((0, 0), (0, padding)), mode="edge")
                for x, padding in zip(self, (query_padding, key_padding), strict=True)
            )
        )


class SegmentMask(NamedTuple):
    """A mask that is combined with the causal mask. Every segment must attend to itself.

    Attributes:
        ids: [batch, length], each token's segment.
        table: bool [segments, segments], true where one segment (row) attends to another (column).
    """

    ids: jax.Array
    table: np.ndarray

    def to_bits(self) -> SegmentBits:
        if len(self.table) > MAX_SEGMENTS:
            raise ValueError(f"A segment mask supports at most {MAX_SEGMENTS} segments, got {len(self.table)}.")
        segment_bits = jnp.uint32(1) << jnp.arange(len(self.table), dtype=jnp.uint32)
        return SegmentBits(jnp.where(self.table, segment_bits, 0).sum(-1)[self.ids], segment_bits[self.ids])


class KernelMask(NamedTuple):
    """The mask in the form that the kernels take. Keys from index `lengths` [batch] on are padding."""

    lengths: jax.Array | None
    segment_bits: SegmentBits | None


def compute_fused_attention(
    kernel: str, q: jax.Array, k: jax.Array, v: jax.Array, kernel_mask: KernelMask, causal: bool
) -> jax.Array:
    """Implements `compute_attention` with `_FUSED_KERNELS[kernel]`, and the padding and sharding it requires."""
    (batch_size, length), (lengths, segment_bits) = q.shape[:2], kernel_mask
    length_multiple = _MIN_BLOCK_SIZE if segment_bits else 2  # JAX rejects an odd length in cuDNN's backward pass.
    # The block size must divide the length, and small blocks are slow on long sequences.
    if kernel.startswith("splash"):
        length_multiple = 2 * _MIN_BLOCK_SIZE if length > 1024 else _MIN_BLOCK_SIZE
    if padding := -length % length_multiple:
        q, k, v = (jnp.pad(x, ((0, 0), (0, padding), (0, 0), (0, 0))) for x in (q, k, v))
        if lengths is None and not causal:
            lengths = jnp.full(batch_size, length, jnp.int32)
        kernel_mask = KernelMask(lengths, segment_bits and segment_bits.pad_tokens(padding, padding))
    kernel_function: Any = functools.partial(_FUSED_KERNELS[kernel], causal=causal)
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.size > 1:  # XLA cannot partition these kernels, so each device gets complete examples and heads.
        batch_spec = PartitionSpec(get_batch_axes(batch_size))
        qkv_spec = PartitionSpec(*batch_spec, None, "tensor") if k.shape[2] % mesh.shape["tensor"] == 0 else batch_spec
        kernel_function = jax.shard_map(
            kernel_function, in_specs=(qkv_spec, qkv_spec, qkv_spec, batch_spec), out_specs=qkv_spec, check_vma=False
        )
    return kernel_function(q, k, v, kernel_mask)[:, :length]


def _compute_cudnn_attention(
    q: jax.Array, k: jax.Array, v: jax.Array, kernel_mask: KernelMask, causal: bool, implementation: Any
) -> jax.Array:
    mask = kernel_mask.segment_bits.to_attention_mask()[:, None] if kernel_mask.segment_bits else None
    return jax.nn.dot_product_attention(
        q, k, v, mask=mask, is_causal=causal, key_value_seq_lengths=kernel_mask.lengths, implementation=implementation
    )


def _compute_splash_attention(
    q: jax.Array, k: jax.Array, v: jax.Array, kernel_mask: KernelMask, causal: bool, interpret: bool
) -> jax.Array:
    from jax.experimental.pallas.ops.tpu import splash_attention as splash  # Slow to import.

    (batch_size, length, num_heads, head_dim), (lengths, segment_bits) = q.shape, kernel_mask
    block_size = next(candidate for candidate in (512, 256, _MIN_BLOCK_SIZE) if length % candidate == 0)
    block_sizes = splash.BlockSizes(
        block_q=block_size,
        block_kv=block_size,
        block_q_dkv=block_size,
        block_kv_dkv=block_size,
        use_fused_bwd_kernel=True,
    )
    # Padding is a separate segment, so that every query attends to at least one key.
    is_padding = jnp.zeros((batch_size, length), bool) if lengths is None else jnp.arange(length) >= lengths[:, None]
    segment_ids = splash.SegmentIds(*[is_padding.astype(jnp.int32)] * 2)
    q, k, v = (x.swapaxes(1, 2) for x in (q * head_dim**-0.5, k, v))  # Splash does not scale the scores.

    def run_example(mask: Any, *example_inputs: Any) -> Any:
        options: Any = {
            "block_sizes": block_sizes,
            "residual_checkpoint_name": ATTENTION_CHECKPOINT,
            "interpret": interpret,
        }
        kernel_function = splash.make_splash_mha_single_device(mask, **options)
        if segment_bits:  # Splash converts this flag to an array and then branches on it, which fails under tracing.
            kernel_function.fwd_mask_info = kernel_function.fwd_mask_info._replace(is_dynamic_mask=True)
        return kernel_function(*example_inputs)

    if not segment_bits:
        mask = (splash.CausalMask if causal else splash.FullMask)((length, length))
        return jax.vmap(functools.partial(run_example, splash.MultiHeadMask([mask] * num_heads)))(
            q, k, v, segment_ids
        ).swapaxes(1, 2)
    # Splash's segments attend only to themselves, so the segment mask is passed as a dense single-head mask. Splash
    # skips its empty blocks, which differ between examples.
    masks = segment_bits.to_attention_mask()[:, None] & (jnp.tri(length, dtype=bool) if causal else True)
    return jax.lax.map(lambda example_inputs: run_example(*example_inputs), (masks, q, k, v, segment_ids)).swapaxes(
        1, 2
    )


_FUSED_KERNELS = {
    "cudnn": functools.partial(_compute_cudnn_attention, implementation="cudnn"),
    "xla": functools.partial(_compute_cudnn_attention, implementation="xla"),
    "splash": functools.partial(_compute_splash_attention, interpret=False),
    "splash_interpreted": functools.partial(_compute_splash_attention, interpret=True),
}


class AttentionTiling(NamedTuple):
    """The tile sizes, each of which divides its sequence length, and the number of query heads per KV head."""

    queries_per_tile: int
    keys_per_tile: int
    group_size: int
    causal: bool

    def slice_queries(self, x: jax.Array, query_tile: jax.Array) -> jax.Array:
        return jax.lax.dynamic_slice_in_dim(x, query_tile * self.queries_per_tile, self.queries_per_tile, 1)

    def slice_keys(self, x: jax.Array, key_tile: jax.Array) -> jax.Array:
        return jax.lax.dynamic_slice_in_dim(x, key_tile * self.keys_per_tile, self.keys_per_tile, 1)

    def count_key_tiles(self, query_tile: jax.Array, k: jax.Array) -> jax.Array | int:
        """Returns the number of key tiles that `query_tile` attends to."""
        last_token = (
            ((query_tile + 1) * self.queries_per_tile - 1) // self.group_size if self.causal else k.shape[1] - 1
        )
        return last_token // self.keys_per_tile + 1

    def compute_scores(
        self, q: jax.Array, k: jax.Array, kernel_mask: KernelMask, query_tile: jax.Array, key_tile: jax.Array
    ) -> jax.Array:
        assert kernel_mask.lengths is not None
        key_limit = kernel_mask.lengths[:, None, None]
        if self.causal:
            key_limit = jnp.minimum(
                key_limit,
                (query_tile * self.queries_per_tile + jnp.arange(self.queries_per_tile)[:, None]) // self.group_size
                + 1,
            )
        attention_mask = key_tile * self.keys_per_tile + jnp.arange(self.keys_per_tile) < key_limit
        if segment_bits := kernel_mask.segment_bits:
            attention_mask &= SegmentBits(
                self.slice_queries(segment_bits.query_bits, query_tile),
                self.slice_keys(segment_bits.key_bits, key_tile),
            ).to_attention_mask()
        return jnp.where(attention_mask, einsum("bqd,bkd->bqk", q, k) * q.shape[-1] ** -0.5, MASK_VALUE)


def _concatenate_tiles(tiles: jax.Array) -> jax.Array:
    """Reshapes [tiles, batch, rows, head_dim] to [batch, tiles * rows, head_dim]."""
    return tiles.swapaxes(0, 1).reshape(tiles.shape[1], -1, tiles.shape[-1])


def _compute_head_forward(
    tiling: AttentionTiling, kernel_mask: KernelMask, head_inputs: tuple[jax.Array, ...]
) -> tuple[jax.Array, jax.Array]:
    """Returns the attention output of one KV head, and each query's log-sum-exp."""
    q, k, v = head_inputs

    def process_query_tile(query_tile: jax.Array) -> tuple[jax.Array, jax.Array]:
        queries = tiling.slice_queries(q, query_tile)

        def process_key_tile(key_tile: jax.Array, state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            previous_max, weight_sum, accumulator = state
            scores = tiling.compute_scores(queries, tiling.slice_keys(k, key_tile), kernel_mask, query_tile, key_tile)
            running_max = jnp.maximum(previous_max, scores.max(-1, keepdims=True))
            weights, rescale = jnp.exp(scores - running_max), jnp.exp(previous_max - running_max)
            tile_output = einsum("bqk,bkd->bqd", weights.astype(v.dtype), tiling.slice_keys(v, key_tile))
            return (
                running_max,
                rescale * weight_sum + weights.sum(-1, keepdims=True),
                rescale * accumulator + tile_output,
            )

        zeros = jnp.zeros((*queries.shape[:2], 1))
        initial_state = zeros + MASK_VALUE, zeros, jnp.zeros(queries.shape)
        running_max, weight_sum, accumulator = jax.lax.fori_loop(
            0, tiling.count_key_tiles(query_tile, k), process_key_tile, initial_state
        )
        return (accumulator / weight_sum).astype(q.dtype), running_max + jnp.log(weight_sum)

    output, logsumexp = jax.lax.map(process_query_tile, jnp.arange(q.shape[1] // tiling.queries_per_tile))
    return _concatenate_tiles(output), _concatenate_tiles(logsumexp)


def _compute_head_backward(
    tiling: AttentionTiling, kernel_mask: KernelMask, head_inputs: tuple[jax.Array, ...]
) -> tuple[jax.Array, ...]:
    q, k, v, output, logsumexp, d_output = head_inputs
    delta = (output.astype(jnp.float32) * d_output).sum(-1, keepdims=True)

    def accumulate_tile(gradients: jax.Array, key_tile: jax.Array, tile: jax.Array) -> jax.Array:
        return jax.lax.dynamic_update_slice_in_dim(
            gradients, tiling.slice_keys(gradients, key_tile) + tile, key_tile * tiling.keys_per_tile, 1
        )

    def process_query_tile(
        gradients: tuple[jax.Array, ...], query_tile: jax.Array
    ) -> tuple[tuple[jax.Array, ...], jax.Array]:
        queries, tile_d_output, tile_logsumexp, tile_delta = (
            tiling.slice_queries(x, query_tile) for x in (q, d_output, logsumexp, delta)
        )

        def process_key_tile(key_tile: jax.Array, gradients: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            d_q, d_k, d_v = gradients
            keys, values = tiling.slice_keys(k, key_tile), tiling.slice_keys(v, key_tile)
            weights = jnp.exp(tiling.compute_scores(queries, keys, kernel_mask, query_tile, key_tile) - tile_logsumexp)
            d_scores = weights * (einsum("bqd,bkd->bqk", tile_d_output, values) - tile_delta) * q.shape[-1] ** -0.5
            weights, d_scores = weights.astype(q.dtype), d_scores.astype(q.dtype)
            return (
                d_q + einsum("bqk,bkd->bqd", d_scores, keys),
                accumulate_tile(d_k, key_tile, einsum("bqd,bqk->bdk", queries, d_scores).swapaxes(1, 2)),
                accumulate_tile(d_v, key_tile, einsum("bqd,bqk->bdk", tile_d_output, weights).swapaxes(1, 2)),
            )

        d_q, *kv_gradients = jax.lax.fori_loop(
            0, tiling.count_key_tiles(query_tile, k), process_key_tile, (jnp.zeros(queries.shape), *gradients)
        )
        return tuple(kv_gradients), d_q

    zeros: tuple[jax.Array, ...] = jnp.zeros(k.shape), jnp.zeros(v.shape)
    (d_k, d_v), d_q = jax.lax.scan(process_query_tile, zeros, jnp.arange(q.shape[1] // tiling.queries_per_tile))
    return tuple(x.astype(q.dtype) for x in (_concatenate_tiles(d_q), d_k, d_v))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def compute_tiled_attention(
    tiling: AttentionTiling, q: jax.Array, k: jax.Array, v: jax.Array, kernel_mask: KernelMask
) -> jax.Array:
    """Computes attention in tiles that fit a CPU's cache, and skips the tiles above the causal diagonal.

    Args:
        q: [num_kv_heads, batch, tokens * group_size, head_dim], with each token's heads adjacent.
        k, v: [num_kv_heads, batch, tokens, head_dim].
        kernel_mask: its `segment_bits.query_bits` has one entry for each row of `q`.
    """
    return _compute_tiled_forward(tiling, q, k, v, kernel_mask)[0]


def _compute_tiled_forward(
    tiling: AttentionTiling, q: jax.Array, k: jax.Array, v: jax.Array, kernel_mask: KernelMask
) -> tuple[jax.Array, tuple]:
    results = jax.lax.map(functools.partial(_compute_head_forward, tiling, kernel_mask), (q, k, v))
    output, logsumexp = (checkpoint_name(x, ATTENTION_CHECKPOINT) for x in results)
    return output, (kernel_mask, q, k, v, output, logsumexp)


def _compute_tiled_backward(tiling: AttentionTiling, residuals: tuple, d_output: jax.Array) -> tuple:
    return *jax.lax.map(
        functools.partial(_compute_head_backward, tiling, residuals[0]), (*residuals[1:], d_output)
    ), None


compute_tiled_attention.defvjp(_compute_tiled_forward, _compute_tiled_backward)
