"""The decode loop: speculative decoding that verifies a tree of draft tokens in each forward pass.

Each pass accepts the longest path of the tree that greedy decoding would have produced, plus the model's next token,
and writes only that path to the KV cache. Wrong draft tokens cost time but never change the output. Plain decoding is
the case of a tree with one node. Sampling replaces the argmax with a draw whose noise depends only on the sequence's
seed and the position, so its output does not depend on the draft either.
"""

import dataclasses
import functools
import time
from collections.abc import Collection, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from latentvla_jax.data.batch import round_up_to_bucket
from latentvla_jax.inference.speculative.tree import UNCONSTRAINED_TOKEN, DraftTree, Proposer
from latentvla_jax.layers.attention import DecodeMask, LayerKVCache
from latentvla_jax.layers.linear import Params, get_current_device
from latentvla_jax.layers.sharding import gather_positions
from latentvla_jax.methods.model_inputs import PrefillState
from latentvla_jax.models.decoder import Decoder, KVCache
from latentvla_jax.utils.runtime import CUBLAS_COMPILER_OPTIONS

_CACHE_LENGTH_STEP = 128


@dataclasses.dataclass(frozen=True)
class SamplingParams:
    """The options of `generate_tokens`.

    Attributes:
        stop_token_ids: the tokens that end a sequence. They are included in the output.
        tree_sizes: ascending node counts. Each pass is padded to the first that fits, and each is compiled once.
        expected_tokens: the KV cache is allocated for this many tokens, and grows if more are generated.
        allowed_tokens: restricts the tokens that the model may choose.
        temperature: 0 is greedy decoding.
    """

    stop_token_ids: Collection[int]
    max_tokens: int
    tree_sizes: Sequence[int] = (1,)
    expected_tokens: int = 192
    allowed_tokens: range | None = None
    temperature: float = 0.0


@dataclasses.dataclass
class CompletionOutput:
    """One generated sequence. `pass_count` excludes the prefill, and `draft_seconds` is the total for the batch."""

    tokens: list[int] = dataclasses.field(default_factory=list)
    log_probs: list[float] = dataclasses.field(default_factory=list)
    entropies: list[float] = dataclasses.field(default_factory=list)
    pass_count: int = 0
    is_finished: bool = False
    is_truncated: bool = False
    draft_seconds: float = 0.0

    def append_tokens(self, selections: np.ndarray, sampling: SamplingParams) -> None:
        """Appends `selections` [tokens, (token, log-probability, entropy)], up to the first `UNCONSTRAINED_TOKEN`."""
        for token, log_prob, entropy in selections.tolist():
            if token == UNCONSTRAINED_TOKEN or self.is_finished:
                return
            self.tokens.append(int(token))
            self.log_probs.append(log_prob)
            self.entropies.append(entropy)
            self.is_truncated = token not in sampling.stop_token_ids and len(self.tokens) >= sampling.max_tokens
            self.is_finished = token in sampling.stop_token_ids or self.is_truncated


class _TreeBatch(NamedTuple):
    """Draft trees on the device, as [batch, nodes] arrays. In `mask`, a node's ancestors include the node itself."""

    tokens: jax.Array
    parents: jax.Array
    forced_tokens: jax.Array
    positions: jax.Array
    mask: DecodeMask


def _pack_trees(trees: Sequence[DraftTree], size: int, lengths: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Returns int32 [batch, (token, parent, forced token, root position, cache length), size], for a single transfer.

    Padding nodes are their own parents, so no path from the root reaches them.
    """
    packed = np.zeros((len(trees), 5, size), np.int32)
    packed[:, 1], packed[:, 2] = np.arange(size), UNCONSTRAINED_TOKEN
    packed[:, 3], packed[:, 4] = positions[:, None], lengths[:, None]
    for packed_tree, tree in zip(packed, trees, strict=True):
        for field, values in zip(packed_tree, tree, strict=False):
            field[: len(values)] = values
    return packed


def _unpack_trees(packed: jax.Array) -> _TreeBatch:
    tokens, parents, forced_tokens, root_positions, lengths = packed.swapaxes(0, 1)
    index = jnp.arange(tokens.shape[1])
    ancestors, jumps = (index == index[:, None]) | (index == parents[..., None]), parents
    for _ in range((len(index) - 1).bit_length() - 1):  # Pointer jumping: each iteration doubles the distance covered.
        jumps = gather_positions(jumps, jumps)
        ancestors |= gather_positions(ancestors, jumps)
    positions = root_positions + ancestors.sum(-1) - 1
    return _TreeBatch(tokens, parents, forced_tokens, positions, DecodeMask(lengths[:, 0], ancestors))


class _SelectionConfig(NamedTuple):
    """The fields of `SamplingParams` that are static arguments of the compiled functions."""

    allowed_tokens: range | None
    temperature: float


def _sample_token(logits: jax.Array, seed: jax.Array, position: jax.Array) -> jax.Array:
    return jax.random.categorical(jax.random.fold_in(jax.random.key(seed), position), logits)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _select_tokens(
    decoder: Decoder,
    config: _SelectionConfig,
    params: Params,
    hidden: jax.Array,
    forced_tokens: jax.Array,
    seeds: jax.Array | None,
    positions: jax.Array,
) -> jax.Array:
    """hidden [batch, nodes, hidden size] -> float32 [batch, nodes, (token, log-probability, entropy)].

    `positions` [batch, nodes] are those of the tokens being selected.
    """
    logits = decoder.bind({"params": params}).compute_logits(hidden, config.allowed_tokens)
    first_token = config.allowed_tokens.start if config.allowed_tokens else 0
    if config.temperature and seeds is not None:
        logits /= config.temperature
        indices = jax.vmap(jax.vmap(_sample_token, (0, None, 0)))(logits, seeds, positions)
    else:
        indices = logits.argmax(-1)
    tokens = jnp.where(forced_tokens == UNCONSTRAINED_TOKEN, indices + first_token, forced_tokens)
    shifted_logits = logits - logits.max(-1, keepdims=True)
    weights = jnp.exp(shifted_logits)
    total = weights.sum(-1)
    selected_logits = jnp.take_along_axis(shifted_logits, (tokens - first_token)[..., None], -1, mode="clip")[..., 0]
    # The `where` prevents XLA from rewriting this as a dot product, whose long running sum loses a digit.
    entropy = jnp.log(total) - jnp.where(weights > 0, weights * shifted_logits, 0).sum(-1) / total
    return jnp.stack([tokens.astype(jnp.float32), selected_logits - jnp.log(total), entropy], axis=-1)


class _FirstLayersOutput(NamedTuple):
    """The hidden states after the first layers, and their new keys and values as one array [layers, 2, ...]."""

    hidden: jax.Array
    new_kv_cache: jax.Array


@functools.partial(jax.jit, static_argnums=0, compiler_options=CUBLAS_COMPILER_OPTIONS)
def _run_first_layers(decoder: Decoder, params: Params, cache: KVCache, packed: jax.Array) -> _FirstLayersOutput:
    """Runs the layers that `cache` covers.

    Dispatch takes time for each argument array, over a millisecond for a 4B model. An accelerator runs these layers
    while the host dispatches the rest.
    """
    trees, bound_decoder = _unpack_trees(packed), decoder.bind({"params": params})
    x = bound_decoder.embed(trees.tokens)
    hidden, new_kv_cache = bound_decoder(
        x, trees.positions, cache=cache, decode_mask=trees.mask, layers=slice(len(cache))
    )
    return _FirstLayersOutput(hidden, jnp.array(new_kv_cache))


@functools.partial(jax.jit, static_argnums=(0, 1), donate_argnames="cache", compiler_options=CUBLAS_COMPILER_OPTIONS)
def _verify_trees(
    decoder: Decoder,
    config: _SelectionConfig,
    params: Params,
    cache: KVCache,
    packed: jax.Array,
    seeds: jax.Array | None,
    first_layers: _FirstLayersOutput | None,
) -> tuple[KVCache, jax.Array]:
    """Runs the layers after `first_layers`. Returns the updated cache and the selections on each accepted path."""
    trees, bound_decoder = _unpack_trees(packed), decoder.bind({"params": params})
    if first_layers:
        x, first_kv_cache = first_layers.hidden, [LayerKVCache(*pair) for pair in first_layers.new_kv_cache]
    else:
        x, first_kv_cache = bound_decoder.embed(trees.tokens), []
    layers = slice(len(first_kv_cache), None)
    hidden, new_kv_cache = bound_decoder(x, trees.positions, cache=cache[layers], decode_mask=trees.mask, layers=layers)
    selections = _select_tokens(decoder, config, params, hidden, trees.forced_tokens, seeds, trees.positions + 1)

    ancestors = trees.mask.ancestors
    index = jnp.arange(ancestors.shape[1])
    is_match = (trees.tokens == gather_positions(selections[..., 0], trees.parents)) | (index == 0)
    is_accepted = ancestors[..., 0] & (is_match[:, None] | ~ancestors).all(-1)
    is_on_path = gather_positions(ancestors, (is_accepted * ancestors.sum(-1)).argmax(-1))
    # Parents precede their children, so step i of the path follows all nodes whose cumulative count is at most i.
    path = jnp.minimum((jnp.cumsum(is_on_path, -1)[:, None] <= index[:, None]).sum(-1), len(index) - 1)

    @jax.vmap
    def write_path(cached: jax.Array, new: jax.Array, node_indices: jax.Array, length: jax.Array) -> jax.Array:
        accepted = jnp.take(new, node_indices, axis=1, mode="clip")
        return jax.lax.dynamic_update_slice_in_dim(cached, accepted, length, axis=1, allow_negative_indices=False)

    # The second term is always 0. With one node, no other dependency orders the writes after the reads, and XLA would
    # copy the entire cache.
    lengths = trees.mask.lengths + (selections[:, 0, 0] < UNCONSTRAINED_TOKEN)
    new_kv_cache = (*first_kv_cache, *new_kv_cache)
    cache = jax.tree.map(lambda cached, new: write_path(cached, new, path, lengths), cache, new_kv_cache)
    is_valid = index < is_on_path.sum(-1, keepdims=True)
    return cache, jnp.where(is_valid[..., None], gather_positions(selections, path), UNCONSTRAINED_TOKEN)


@functools.partial(jax.jit, static_argnums=1)
def _pad_cache(cache: KVCache, slot_count: int) -> KVCache:
    return jax.tree.map(lambda x: jnp.pad(x, ((0, 0), (0, 0), (0, slot_count - x.shape[2]), (0, 0))), cache)


@functools.partial(jax.jit, static_argnums=1)
def _concatenate_states(states: Sequence[PrefillState], repeats: int) -> PrefillState:
    return jax.tree.map(lambda *leaves: jnp.repeat(jnp.concatenate(leaves), repeats, axis=0), *states)


def _get_slot_count(cache: KVCache) -> int:
    return cache[0].keys.shape[2]


def _get_first_layer_count(decoder: Decoder) -> int:
    return 0 if get_current_device().platform == "cpu" else decoder.config.num_layers // 3


def generate_tokens(
    decoder: Decoder,
    params: Params,
    states: Sequence[PrefillState],
    proposers: Sequence[Proposer],
    sampling: SamplingParams,
    seeds: Sequence[int] | None = None,
) -> list[CompletionOutput]:
    """Generates one sequence for each proposer, in one batch. Each advances by as many tokens as are accepted.

    Args:
        states: the prefills. With n times as many proposers as their total batch size, each starts n sequences.
        seeds: one for each sequence, for sampling.
    """
    config = _SelectionConfig(sampling.allowed_tokens, sampling.temperature)
    repeats = len(proposers) // sum(len(state.hidden) for state in states)
    device_seeds = None if seeds is None else jnp.asarray(np.array(seeds, np.uint32))
    capacity = min(sampling.max_tokens, sampling.expected_tokens) + sampling.tree_sizes[-1]
    slot_count = round_up_to_bucket(
        max(_get_slot_count(state.cache) for state in states) + capacity, _CACHE_LENGTH_STEP
    )
    states = [state._replace(cache=_pad_cache(state.cache, slot_count)) for state in states]
    hidden, cache, lengths, positions = (
        states[0] if len(states) == repeats == 1 else _concatenate_states(states, repeats)
    )
    del states  # Frees the padded copies.

    forced_tokens = np.array([proposer([], 1).forced or [UNCONSTRAINED_TOKEN] for proposer in proposers], np.int32)
    selections = _select_tokens(
        decoder, config, params, hidden[:, None], forced_tokens, device_seeds, positions[:, None]
    )
    selections, lengths, positions = jax.device_get((selections, lengths, positions))
    outputs = [CompletionOutput() for _ in proposers]
    draft_seconds, first_layer_count = 0.0, _get_first_layer_count(decoder)
    while True:
        for output, output_selections in zip(outputs, selections, strict=True):
            output.append_tokens(output_selections, sampling)
        if all(output.is_finished for output in outputs):
            return [dataclasses.replace(output, draft_seconds=draft_seconds) for output in outputs]

        start_time = time.perf_counter()
        trees = [
            DraftTree([0], [0]) if output.is_finished else proposer(output.tokens, sampling.tree_sizes[-1])
            for output, proposer in zip(outputs, proposers, strict=True)
        ]
        draft_seconds += time.perf_counter() - start_time
        size = next(size for size in sampling.tree_sizes if size >= max(len(tree.tokens) for tree in trees))
        cached_counts = np.array([len(output.tokens) - 1 for output in outputs])  # The newest token is the root.
        if (lengths + cached_counts).max() + size > _get_slot_count(cache):
            capacity *= 2
            cache = _pad_cache(cache, round_up_to_bucket(_get_slot_count(cache) + capacity, _CACHE_LENGTH_STEP))
        packed = _pack_trees(trees, size, lengths + cached_counts, positions + cached_counts)
        first_layers = (
            _run_first_layers(decoder, params, cache[:first_layer_count], packed) if first_layer_count else None
        )
        cache, selections = _verify_trees(decoder, config, params, cache, packed, device_seeds, first_layers)
        selections = np.asarray(selections)
        for output in outputs:
            output.pass_count += not output.is_finished
