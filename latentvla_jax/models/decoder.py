"""The causal transformer decoder that every method uses, and its cross-entropy loss."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from latentvla_jax.layers import attention
from latentvla_jax.layers.attention import DecodeMask, LayerKVCache, compute_attention, compute_cached_attention
from latentvla_jax.layers.attention_kernels import SegmentMask
from latentvla_jax.layers.linear import (
    MATMUL_ALIGNMENT,
    Embedding,
    Linear,
    Params,
    RMSNorm,
    apply_parallel_linears,
    matmul,
)
from latentvla_jax.layers.remat import (
    LOGITS_CHECKPOINT,
    MLP_CHECKPOINT,
    PROJECTION_CHECKPOINT,
    REMAT_POLICIES,
    UNROLLED_STACK,
    LayerStackConfig,
    run_layers,
)
from latentvla_jax.layers.sharding import constrain_batch_sharding, gather_positions, lookup_embeddings

KVCache = tuple[LayerKVCache, ...]

QKV_NAMES = ("q_proj", "k_proj", "v_proj")
GATE_UP_NAMES = ("gate_proj", "up_proj")


_CHUNK_LOGITS = 1 << 26  # The logits materialized at a time for one example: 256 MiB.
_CHUNK_ALIGNMENT = 128


@dataclasses.dataclass(frozen=True)
class DecoderConfig:
    """The sizes of a decoder. `rope_axes` lists, for each RoPE frequency, the position axis that it encodes."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    rope_axes: tuple[int, ...]
    rope_theta: float
    norm_eps: float
    attention_bias: bool
    tie_word_embeddings: bool
    output_bias: bool = False
    qk_norm: bool = True


class SharedLayerInputs(NamedTuple):
    """The inputs that all layers share in one forward pass. See `Decoder.compute_hidden_states`."""

    rope: attention.RopeSinCos
    decode_mask: DecodeMask | None = None
    segments: SegmentMask | None = None
    hidden_state_positions: jax.Array | None = None
    position_embedding: jax.Array | None = None


class DecoderOutput(NamedTuple):
    """The output of one forward pass.

    Attributes:
        hidden: [batch, length, hidden_size], the last layer's output before the final norm.
        cache: the keys and values of the input tokens.
        hidden_states: [num_layers + 1, batch, positions, hidden_size], if requested. As in transformers, the first
            entry is the input and the last is after the final norm.
    """

    hidden: jax.Array
    cache: KVCache
    hidden_states: Any = None


class SelfAttention(nn.Module):
    config: DecoderConfig

    @nn.compact
    def __call__(
        self, x: jax.Array, shared_inputs: SharedLayerInputs, cache: LayerKVCache | None
    ) -> tuple[jax.Array, LayerKVCache, jax.Array]:
        """Returns the output, the new keys and values, and the queries [batch, length, num_heads, head_dim]."""
        config, rope, decode_mask = self.config, shared_inputs.rope, shared_inputs.decode_mask
        head_counts = config.num_heads, config.num_kv_heads, config.num_kv_heads
        output_sizes = {name: count * config.head_dim for name, count in zip(QKV_NAMES, head_counts, strict=True)}
        q, k, v = (
            constrain_batch_sharding(
                checkpoint_name(y, PROJECTION_CHECKPOINT).reshape(*x.shape[:2], -1, config.head_dim), tensor_axis=2
            )
            for y in apply_parallel_linears(self, x, output_sizes, config.attention_bias)
        )
        if config.qk_norm:
            q, k = RMSNorm(config.norm_eps, name="q_norm")(q), RMSNorm(config.norm_eps, name="k_norm")(k)
        q, k = attention.apply_rope(q, rope), attention.apply_rope(k, rope)
        # A position embedding differs between heads, so heads cannot share keys if one is given or was cached.
        if shared_inputs.position_embedding is not None or (cache and cache.keys.shape[1] != config.num_kv_heads):
            k, v = (jnp.repeat(y, config.num_heads // config.num_kv_heads, axis=2) for y in (k, v))
        if shared_inputs.position_embedding is not None:
            q, k = (y + shared_inputs.position_embedding.reshape(y.shape).astype(y.dtype) for y in (q, k))
        new_kv = LayerKVCache(k.swapaxes(1, 2), v.swapaxes(1, 2))
        if cache and decode_mask:
            attention_output = compute_cached_attention(q, new_kv, cache, decode_mask)
        else:
            attention_output = compute_attention(q, k, v, causal=True, segments=shared_inputs.segments)
        output = Linear(config.hidden_size, config.output_bias, name="o_proj")(
            attention_output.reshape(*x.shape[:2], -1)
        )
        return output, new_kv, q


class GatedMLP(nn.Module):
    intermediate_size: int
    use_bias: bool = False

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        projections = apply_parallel_linears(
            self, x, dict.fromkeys(GATE_UP_NAMES, self.intermediate_size), use_bias=self.use_bias
        )
        gate, up = (checkpoint_name(constrain_batch_sharding(y, tensor_axis=-1), MLP_CHECKPOINT) for y in projections)
        hidden = (jax.nn.silu(gate.astype(jnp.float32)) * up).astype(x.dtype)
        return Linear(x.shape[-1], self.use_bias, name="down_proj")(hidden)


def apply_feed_forward(config: DecoderConfig, x: jax.Array) -> jax.Array:
    """Applies a layer's norm, MLP and residual connection. Their parameters belong to the calling module."""
    normalized = constrain_batch_sharding(RMSNorm(config.norm_eps, name="post_attention_layernorm")(x))
    return x + constrain_batch_sharding(GatedMLP(config.intermediate_size, name="mlp")(normalized))


class DecoderLayer(nn.Module):
    config: DecoderConfig

    @nn.compact
    def __call__(
        self, x: jax.Array, shared_inputs: SharedLayerInputs, cache: LayerKVCache | None
    ) -> tuple[jax.Array, tuple]:
        """Returns the output, the new keys and values, and the input states at `hidden_state_positions`."""
        config, x = self.config, constrain_batch_sharding(x)
        selected_states = (
            None
            if shared_inputs.hidden_state_positions is None
            else gather_positions(x, shared_inputs.hidden_state_positions)
        )
        normalized = constrain_batch_sharding(RMSNorm(config.norm_eps, name="input_layernorm")(x))
        attention_output, new_kv, _ = SelfAttention(config, name="self_attn")(normalized, shared_inputs, cache)
        x = checkpoint_name(x + constrain_batch_sharding(attention_output), PROJECTION_CHECKPOINT)
        return apply_feed_forward(config, x), (new_kv, selected_states)


def compute_decoder_rope(config: DecoderConfig, positions: jax.Array) -> attention.RopeSinCos:
    """Computes RoPE for `positions` [batch, length, axes], or [batch, length] if all axes are equal."""
    axes = config.rope_axes
    if positions.ndim == 2:
        positions, axes = positions[..., None], (0,) * len(axes)
    return attention.compute_rope(positions, attention.compute_inverse_frequencies(len(axes), config.rope_theta), axes)


def run_decoder_layers(
    layers: Sequence[nn.Module],
    stack_config: LayerStackConfig,
    x: jax.Array,
    shared_inputs: Any,
    deepstack_features: Sequence[jax.Array] = (),
    cache: KVCache | None = None,
) -> tuple[jax.Array, list[Any]]:
    """Calls `run_layers`, and adds `deepstack_features[i]` to the output of layer i."""
    outputs = []
    for start, end in itertools.pairwise(sorted({*range(min(len(deepstack_features), len(layers)) + 1), len(layers)})):
        x, layer_outputs = run_layers(layers[start:end], stack_config, x, shared_inputs, cache and cache[start:end])
        outputs += layer_outputs
        if start < len(deepstack_features):
            x += deepstack_features[start]
    return x, outputs


class Decoder(nn.Module):
    """A stack of causal transformer layers, with its token embedding and language-model head."""

    config: DecoderConfig
    dtype: Any = jnp.float32
    stack_config: LayerStackConfig = UNROLLED_STACK

    def setup(self) -> None:
        config = self.config
        self.embed_tokens = Embedding(config.vocab_size, config.hidden_size)
        self.layers = [DecoderLayer(config) for _ in range(config.num_layers)]
        self.norm = RMSNorm(config.norm_eps)
        if not config.tie_word_embeddings:
            self.lm_head = Embedding(config.vocab_size, config.hidden_size)

    def __call__(self, x: jax.Array, positions: jax.Array | None = None, **options: Any) -> tuple[jax.Array, KVCache]:
        """Returns `hidden` and `cache` of `compute_hidden_states`. By default `positions` start at 0."""
        if positions is None:
            positions = jnp.broadcast_to(jnp.arange(x.shape[1]), x.shape[:2])
        return self.compute_hidden_states(x, positions, **options)[:2]

    def compute_hidden_states(
        self,
        x: jax.Array,
        positions: jax.Array,
        *,
        deepstack_features: Sequence[jax.Array] = (),
        cache: KVCache | None = None,
        decode_mask: DecodeMask | None = None,
        segments: SegmentMask | None = None,
        hidden_state_positions: jax.Array | None = None,
        position_embedding: jax.Array | None = None,
        layers: slice | None = None,
    ) -> DecoderOutput:
        """Runs a right-padded sequence, or new tokens that attend to `cache` under `decode_mask`.

        Args:
            x: [batch, length, hidden_size].
            positions: [batch, length, axes], or [batch, length] for the same position on every axis.
            deepstack_features: arrays with the shape of `x`, added to the outputs of the first layers.
            segments: an additional mask, for a complete sequence.
            hidden_state_positions: [batch, count], the sequence indices at which to return every layer's state.
            position_embedding: [batch, length, num_heads * head_dim], added to every layer's queries and keys after
                RoPE. The returned keys and values then have `num_heads` heads.
            layers: the layers to run. `deepstack_features`, `cache` and the outputs are indexed from the first.
        """
        shared_inputs = SharedLayerInputs(
            compute_decoder_rope(self.config, positions),
            decode_mask,
            segments,
            hidden_state_positions,
            position_embedding,
        )
        x, outputs = run_decoder_layers(
            self.layers[layers or slice(None)], self.stack_config, x, shared_inputs, deepstack_features, cache
        )
        new_kv_cache, selected_states = (tuple(output[index] for output in outputs) for index in (0, 1))
        if hidden_state_positions is None:
            return DecoderOutput(x, new_kv_cache)
        final_states = self.norm(gather_positions(x, hidden_state_positions))
        return DecoderOutput(x, new_kv_cache, jnp.stack([*selected_states, final_states]))

    def embed(self, tokens: jax.Array) -> jax.Array:
        return lookup_embeddings(self.embed_tokens(), tokens).astype(self.dtype)

    def apply_final_norm(self, hidden: jax.Array) -> jax.Array:
        return self.norm(hidden)

    def get_lm_head_weight(self) -> jax.Array:
        return self.embed_tokens() if self.config.tie_word_embeddings else self.lm_head()

    def compute_logits(self, hidden: jax.Array, token_range: range | None = None) -> jax.Array:
        """Maps `hidden` [..., hidden_size], before the final norm, to float32 logits of `token_range` or all tokens."""
        lm_head_weight = self.get_lm_head_weight()
        return matmul(
            self.norm(hidden),
            lm_head_weight[token_range.start : token_range.stop] if token_range else lm_head_weight,
            jnp.float32,
        )

    def init_params(self) -> jax.Array:
        """Uses every parameter, so that `init` creates all of them."""
        tokens = jnp.zeros((1, 1), jnp.int32)
        return self.compute_logits(self(self.embed(tokens), tokens)[0])


def compute_next_token_loss(
    decoder: Decoder, params: Params, hidden: jax.Array, starts: jax.Array, targets: jax.Array, counts: jax.Array
) -> jax.Array:
    """Returns each example's summed cross-entropy, [batch]. Logits are computed only at the target positions.

    Args:
        hidden: [batch, length, hidden_size], before the final norm.
        starts: [batch], the sequence index of the first target.
        targets: [batch, max targets] token ids. Those after the first `counts` [batch] are padding.
    """
    chex.assert_shape([starts, counts], targets.shape[:1])
    offsets = jnp.arange(targets.shape[1])
    log_probs = compute_token_log_probs(
        decoder, params, gather_positions(hidden, starts[:, None] - 1 + offsets), targets
    )
    return jnp.where(offsets < counts[:, None], -log_probs, 0).sum(-1)


def compute_token_log_probs(
    decoder: Decoder, params: Params, hidden: jax.Array, targets: jax.Array, temperature: float = 1.0
) -> jax.Array:
    """Returns the log-probabilities of `targets` [batch, count], given `hidden` [batch, count, hidden_size].

    The logits of a complete sequence are saved for the backward pass only under `remat_policy=logits`.
    """
    bound_decoder, target_count = decoder.bind({"params": params}), targets.shape[1]
    states = constrain_batch_sharding(bound_decoder.apply_final_norm(hidden))
    lm_head_weight = bound_decoder.get_lm_head_weight()
    vocab_size, hidden_size = lm_head_weight.shape

    def score_chunk(weight_rows: jax.Array, token_ids: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns the log-sum-exp over `token_ids`, and the target's logit, or 0 if it is not in `token_ids`."""
        logits = (
            constrain_batch_sharding(
                checkpoint_name(matmul(states, weight_rows, jnp.float32), LOGITS_CHECKPOINT), tensor_axis=-1
            )
            / temperature
        )
        target_logits = jnp.where(token_ids == targets[..., None], logits, 0).sum(-1)
        return jax.nn.logsumexp(jnp.where(token_ids < vocab_size, logits, -jnp.inf), axis=-1), target_logits

    chunk_count = -(-target_count * vocab_size // _CHUNK_LOGITS)
    if chunk_count == 1:
        log_normalizer, target_logits = score_chunk(lm_head_weight, jnp.arange(vocab_size))
    elif LOGITS_CHECKPOINT in REMAT_POLICIES.get(decoder.stack_config.remat_policy or "", ()):
        lm_head_weight = jnp.pad(lm_head_weight.astype(states.dtype), ((0, -vocab_size % MATMUL_ALIGNMENT), (0, 0)))
        score_with_saved_logits = jax.checkpoint(
            score_chunk, policy=jax.checkpoint_policies.save_only_these_names(LOGITS_CHECKPOINT)
        )
        log_normalizer, target_logits = score_with_saved_logits(lm_head_weight, jnp.arange(len(lm_head_weight)))
    else:
        # Chunks the vocabulary rather than the sequence, so each weight row is gathered and its gradient written only
        # once. Chunks are interleaved, so each is sharded over the tensor axis like the weight.
        lm_head_weight = jnp.pad(
            lm_head_weight.astype(states.dtype), ((0, -vocab_size % (chunk_count * _CHUNK_ALIGNMENT)), (0, 0))
        )
        chunk_inputs = (
            lm_head_weight.reshape(-1, chunk_count, hidden_size).swapaxes(0, 1),
            jnp.arange(len(lm_head_weight)).reshape(-1, chunk_count).T,
        )
        chunk_log_normalizers, chunk_target_logits = jax.lax.map(
            jax.checkpoint(lambda chunk: score_chunk(*chunk), prevent_cse=False), chunk_inputs
        )
        log_normalizer, target_logits = jax.nn.logsumexp(chunk_log_normalizers, axis=0), chunk_target_logits.sum(0)
    return target_logits - log_normalizer
