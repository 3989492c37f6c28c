"""OneDrive's 3-D position embeddings, and its decoder layer with query tokens."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name

from latentvla_jax.data.sample import POINTS_PER_LANE
from latentvla_jax.layers.attention import LayerKVCache, compute_attention
from latentvla_jax.layers.linear import LayerNorm, Linear, Params, RMSNorm, einsum
from latentvla_jax.layers.remat import PROJECTION_CHECKPOINT
from latentvla_jax.layers.sharding import constrain_batch_sharding
from latentvla_jax.methods.onedrive.settings import OneDriveSettings
from latentvla_jax.models.decoder import DecoderConfig, GatedMLP, SelfAttention, SharedLayerInputs, apply_feed_forward

# OneDrive's 3-D position embeddings: of image tokens from their rays, and of queries from their reference points.

MOTION_SIZE = 13
"""The age of a remembered query, and the [3, 4] pose of its frame."""

_FRUSTUM_HALF_EXTENT = np.array([61.2, 61.2, 10.0], np.float32)  # Meters.
_HEIGHT_RANGE = (-3.0, 5.0)  # The paper's -5 to 3 m are relative to a lidar on the roof.
_FOURIER_FREQUENCIES = 2.0 ** np.arange(6, dtype=np.float32)
_POINT_HIDDEN_SIZE = 1024
_BEARING_FREQUENCIES = (7.0, 2.0)  # Radians of phase per radian of bearing, in the first and the last attention head.


class MLP(nn.Module):
    """Linear layers with these output `sizes` and ReLU between them, in float32."""

    sizes: Sequence[int]

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = x.astype(jnp.float32)
        for index, size in enumerate(self.sizes):
            x = Linear(size, True, name=f"net_{index}")(jax.nn.relu(x) if index else x)
        return x


def get_query_bounds(max_range: float) -> tuple[np.ndarray, np.ndarray]:
    """Returns the minimum and maximum corners of the box that the queries cover, in meters."""
    low, high = [-max_range, -max_range, _HEIGHT_RANGE[0]], [max_range, max_range, _HEIGHT_RANGE[1]]
    return np.array(low, np.float32), np.array(high, np.float32)


def normalize_points(points: jax.Array, max_range: float) -> jax.Array:
    low, high = get_query_bounds(max_range)
    return (points - low) / (high - low)


def shift_points(points: jax.Array, offsets: jax.Array, max_range: float) -> jax.Array:
    """Adds `offsets` to the logits of `points` [..., 3] in meters, which keeps them within the query bounds."""
    low, high = get_query_bounds(max_range)
    return low + (high - low) * jax.nn.sigmoid(_compute_clipped_logit(normalize_points(points, max_range)) + offsets)


def _compute_clipped_logit(fractions: jax.Array) -> jax.Array:
    return jax.scipy.special.logit(jnp.clip(fractions, 1e-5, 1 - 1e-5))


def compute_fourier_features(x: jax.Array, frequencies: np.ndarray = _FOURIER_FREQUENCIES) -> jax.Array:
    """[..., n] -> [..., 2 * frequencies * n]: sines, then cosines. The default frequencies are 1, 2, ..., 32."""
    angles = (x[..., None] * frequencies).reshape(*x.shape[:-1], x.shape[-1] * len(frequencies))
    return jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], axis=-1)


def compute_sinusoidal_embedding(x: jax.Array, max_wavelength: float, count: int = 32) -> jax.Array:
    """[..., n] -> [..., 2 * count * n], at wavelengths from `max_wavelength` down to a hundredth of it."""
    return compute_fourier_features(x, (2 * np.pi / max_wavelength * np.geomspace(1, 100, count)).astype(np.float32))


def compute_token_rays(camera_rays: jax.Array, token_centers: np.ndarray) -> jax.Array:
    """Returns rays [batch, views, tokens, 3] of unit depth through `token_centers` [tokens, 2] of each view."""
    homogeneous = np.pad(token_centers, ((0, 0), (0, 1)), constant_values=1)
    return einsum("bvij,tj->bvti", camera_rays, jnp.asarray(homogeneous))


def compute_frustum_points(rays: jax.Array, camera_positions: jax.Array, depth_count: int) -> jax.Array:
    """Returns points [batch, views, tokens, depths, 3] along `rays`, from 1 m on, at linearly increasing intervals."""
    index = np.arange(depth_count, dtype=np.float32)
    depths = 1 + (_FRUSTUM_HALF_EXTENT[0] - 1) * index * (index + 1) / (depth_count * (depth_count + 1))
    return camera_positions[:, :, None, None] + rays[..., None, :] * depths[:, None]


def compute_bearing_embedding(directions: jax.Array, config: DecoderConfig, strength: float) -> jax.Array:
    """[..., 3] -> [..., heads * head dim], which makes tokens of similar bearing attend to each other untrained.

    Two embeddings add `strength` to an attention logit if their bearings are equal, and less as they diverge. The wave
    vectors of each head are distributed evenly over a hemisphere.
    """
    count = config.head_dim // 2
    index = np.arange(count) + 0.5
    heights, azimuths = index / count, np.pi * (1 + 5**0.5) * index
    axes = np.stack([np.sqrt(1 - heights**2) * np.cos(azimuths), np.sqrt(1 - heights**2) * np.sin(azimuths), heights])
    frequency_scales = 0.5 + index * 2**0.5 % 1  # With equal frequencies, the similarity would have side lobes.
    wave_vectors = np.geomspace(*_BEARING_FREQUENCIES, config.num_heads)[:, None, None] * axes * frequency_scales
    unit_directions = directions * jax.lax.rsqrt(jnp.square(directions).sum(-1, keepdims=True) + 1e-6)
    angles = einsum("...i,hin->...hn", unit_directions, jnp.asarray(wave_vectors, jnp.float32))
    embedding = jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], axis=-1).reshape(*directions.shape[:-1], -1)
    return embedding * (strength * config.head_dim**0.5 / count) ** 0.5


class PositionEmbedder(nn.Module):
    """Computes embeddings [..., heads * head dim] that are added to attention queries and keys."""

    config: DecoderConfig
    settings: OneDriveSettings

    def setup(self) -> None:
        size = self.config.num_heads * self.config.head_dim
        self.ray_mlp = MLP((size, size))
        self.point_mlp = MLP((min(_POINT_HIDDEN_SIZE, 2 * size), size))
        self.age_mlp, self.motion_mlp, self.norm = MLP((size,)), MLP((size, 2 * size)), LayerNorm(1e-5)
        self.to_input = Linear(self.config.hidden_size)

    def embed_rays(self, rays: jax.Array, camera_positions: jax.Array) -> jax.Array:
        """Returns [batch, views * tokens, size] for `rays` [batch, views, tokens, 3] from [batch, views, 3]."""
        points = compute_frustum_points(rays, camera_positions, self.settings.depths)
        logits = _compute_clipped_logit(points / (2 * _FRUSTUM_HALF_EXTENT) + 0.5)
        embedding = self.ray_mlp(logits.reshape(*rays.shape[:3], -1)) + self.embed_bearings(rays)
        return embedding.reshape(len(embedding), -1, embedding.shape[-1])

    def embed_points(self, points: jax.Array, motion: jax.Array | None = None) -> jax.Array:
        """Embeds `points` [..., 1 or LANE_POINTS, 3]. Points from the memory have a `motion` [..., MOTION_SIZE]."""
        polyline = jnp.broadcast_to(
            normalize_points(points, self.settings.reach), (*points.shape[:-2], POINTS_PER_LANE, 3)
        )
        embedding = self.point_mlp(
            compute_fourier_features(polyline.reshape(*polyline.shape[:-2], 3 * POINTS_PER_LANE))
        )
        if motion is not None:
            scale, shift = jnp.split(self.motion_mlp(compute_fourier_features(motion)), 2, axis=-1)
            embedding = self.norm(embedding) * (1 + scale) + shift
        age = jnp.zeros(1) if motion is None else motion[..., :1]
        return embedding + self.age_mlp(compute_fourier_features(age))

    def embed_bearings(self, directions: jax.Array) -> jax.Array | float:
        strength = self.settings.bearing_strength
        return compute_bearing_embedding(directions, self.config, strength) if strength else 0.0

    def project_to_inputs(self, embedding: jax.Array) -> jax.Array:
        return self.to_input(embedding)

    def init_params(self) -> None:
        """Uses every parameter that the settings enable."""
        embedding = self.embed_rays(jnp.ones((1, 1, 1, 3)), jnp.zeros((1, 1, 3)))
        if self.settings.tasks:
            self.embed_points(jnp.zeros((1, 3)), jnp.zeros(MOTION_SIZE) if self.settings.memory_frames else None)
        if self.settings.coded_inputs:
            self.project_to_inputs(embedding)


# A decoder layer whose sequence contains groups of query tokens.

QUERY_ATTENTION = "query_attention"


@dataclasses.dataclass(frozen=True)
class QueryLayout:
    """The positions of the query tokens in the sequence.

    Attributes:
        start: the index of the first query token.
        groups: the name of each group's FFN and its token count, in order.
        bidirectional_count: the number of leading query tokens that also attend to each other bidirectionally.
        residual: whether query tokens have a residual connection around causal attention, as other tokens do.
    """

    start: int
    groups: tuple[tuple[str, int], ...]
    bidirectional_count: int
    residual: bool = False

    @property
    def stop(self) -> int:
        return self.start + sum(count for _, count in self.groups)

    @property
    def spans(self) -> dict[str, slice]:
        """The slice of the sequence that each group occupies."""
        boundaries = list(itertools.accumulate((count for _, count in self.groups), initial=self.start))
        return {name: slice(*boundaries[index : index + 2]) for index, (name, _) in enumerate(self.groups)}


class PositionedStates(NamedTuple):
    """States [batch, tokens, hidden_size] and their position embeddings [batch, tokens, num_heads * head_dim]."""

    states: jax.Array
    position_embeddings: jax.Array


class MixedLayerOutput(NamedTuple):
    """The auxiliary outputs of a `MixedLayer`.

    Attributes:
        new_kv_cache: the layer's keys and values.
        states: each group's output, [batch, tokens, hidden_size].
        attention_queries: each group's attention queries, [batch, tokens, num_heads, head_dim].
    """

    new_kv_cache: LayerKVCache
    states: dict[str, jax.Array]
    attention_queries: dict[str, jax.Array]


class QueryAttention(nn.Module):
    """Bidirectional attention of query tokens to each other and to a memory. Keys and values are not normalized."""

    config: DecoderConfig

    @nn.compact
    def __call__(self, queries: PositionedStates, memory: PositionedStates | None) -> jax.Array:
        config, count = self.config, queries.states.shape[1]
        key_states, key_position_embeddings = (
            jax.tree.map(lambda *x: jnp.concatenate(x, axis=1), queries, memory) if memory else queries
        )
        normalized = RMSNorm(config.norm_eps, name="norm")(queries.states)
        q = Linear(config.num_heads * config.head_dim, True, name="query")(normalized) + queries.position_embeddings
        # `compute_attention` requires as many queries as keys.
        q = jnp.pad(q, ((0, 0), (0, key_states.shape[1] - count), (0, 0)))
        k, v = jnp.split(Linear(2 * config.num_heads * config.head_dim, True, name="key_value")(key_states), 2, axis=-1)
        q, k, v = (
            constrain_batch_sharding(y.reshape(*key_states.shape[:2], config.num_heads, -1), tensor_axis=2)
            for y in (q, k + key_position_embeddings, v)
        )
        attention_output = compute_attention(q, k, v, causal=False)[:, :count]
        return queries.states + Linear(config.hidden_size, True, name="o_proj")(
            attention_output.reshape(len(attention_output), count, -1)
        )


class MixedLayer(nn.Module):
    """A `DecoderLayer`, with the same parameters for image and text tokens and a separate FFN per query group."""

    config: DecoderConfig
    layout: QueryLayout

    @nn.compact
    def __call__(
        self, x: jax.Array, shared_inputs: tuple[SharedLayerInputs, PositionedStates | None], _layer_inputs: None
    ) -> tuple[jax.Array, MixedLayerOutput]:
        config, layout, x, (context, memory) = self.config, self.layout, constrain_batch_sharding(x), shared_inputs
        if layout.bidirectional_count:
            assert context.position_embedding is not None
            span = slice(layout.start, layout.start + layout.bidirectional_count)
            query_states = QueryAttention(config, name=QUERY_ATTENTION)(
                PositionedStates(x[:, span], context.position_embedding[:, span]), memory
            )
            x = jnp.concatenate([x[:, : span.start], query_states, x[:, span.stop :]], axis=1)
        norm = RMSNorm(config.norm_eps, name="input_layernorm")
        attention_output, new_kv, attention_queries = SelfAttention(config, name="self_attn")(
            constrain_batch_sharding(norm(x)), context, None
        )
        attention_output = checkpoint_name(constrain_batch_sharding(attention_output), PROJECTION_CHECKPOINT)
        x += attention_output
        states = {}
        for name, span in layout.spans.items():
            group_states = (x if layout.residual else attention_output)[:, span]
            states[name] = group_states + constrain_batch_sharding(
                GatedMLP(config.intermediate_size, name=name)(constrain_batch_sharding(norm(group_states)))
            )
        non_query_states = apply_feed_forward(
            config, jnp.concatenate([x[:, : layout.start], x[:, layout.stop :]], axis=1)
        )
        x = jnp.concatenate(
            [non_query_states[:, : layout.start], *states.values(), non_query_states[:, layout.start :]], axis=1
        )
        return x, MixedLayerOutput(
            new_kv, states, {name: attention_queries[:, span] for name, span in layout.spans.items()}
        )


class MixedLayerBlocks(nn.Module):
    """The parameters of one additional block, a `QueryAttention` or an FFN, for each of `count` mixed layers."""

    config: DecoderConfig
    count: int
    is_attention: bool
    dtype: Any = jnp.float32

    @nn.compact
    def init_params(self) -> None:
        """Uses every parameter, so that `init` creates all of them."""
        config = self.config
        x = jnp.zeros((1, 1, config.hidden_size))
        for name in (f"layers_{index}" for index in range(self.count)):
            if self.is_attention:
                QueryAttention(config, name=name)(
                    PositionedStates(x, jnp.zeros((1, 1, config.num_heads * config.head_dim))), None
                )
            else:
                GatedMLP(config.intermediate_size, name=name)(x)


def bind_mixed_layers(
    config: DecoderConfig, layout: QueryLayout, count: int, decoder: Params, block_params_by_name: Mapping[str, Params]
) -> list[nn.Module]:
    """Returns the decoder's first `count` layers, each bound with its blocks of the named `MixedLayerBlocks`."""
    names = (f"layers_{index}" for index in range(count))
    layer_params = (
        {**decoder[name], **{block: block_params[name] for block, block_params in block_params_by_name.items()}}
        for name in names
    )
    return [MixedLayer(config, layout).bind({"params": params}) for params in layer_params]
