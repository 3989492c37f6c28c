"""The interface and shared layers of the vision towers, and the insertion of image tokens into a sequence."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from latentvla_jax.layers.attention import compute_attention
from latentvla_jax.layers.linear import (
    Linear,
    Params,
    apply_parallel_linears,
    exact_gelu,
    make_torch_initializer,
    matmul,
)
from latentvla_jax.layers.remat import MLP_CHECKPOINT, PROJECTION_CHECKPOINT, UNROLLED_STACK, LayerStackConfig
from latentvla_jax.layers.sharding import constrain_batch_sharding, gather_positions
from latentvla_jax.models.decoder import QKV_NAMES, Decoder


@dataclasses.dataclass(frozen=True)
class VisionTowerConfig:
    """The sizes of a vision tower. `merge_size` x `merge_size` patches form one token."""

    hidden_size: int
    intermediate_size: int
    num_layers: int
    num_heads: int
    output_size: int
    patch_size: int
    merge_size: int
    mean: tuple[float, ...]
    std: tuple[float, ...]

    def count_attention_pairs(self, rows: int, columns: int) -> int:
        """Returns the number of query-key pairs in all layers, for a grid of `rows` x `columns` patches."""
        return self.num_layers * (rows * columns) ** 2


class VisionTower(nn.Module):
    config: Any
    dtype: Any = jnp.float32
    stack_config: LayerStackConfig = UNROLLED_STACK

    def __call__(self, pixels: jax.Array, grids: jax.Array) -> list[jax.Array]:
        """Encodes each image independently.

        Args:
            pixels: uint8 [images, patches, patch_size^2 * 3]: each [height, width, 3] image, flattened and padded.
            grids: [images, 2], the rows and columns of patches, or zeros for a padding image.

        Returns:
            The tokens in raster order, then each DeepStack feature: all [images, patches / merge_size^2, output_size].
        """
        raise NotImplementedError

    @property
    def min_patches_per_side(self) -> int:
        """The minimum side of an image, in patches."""
        return self.config.merge_size

    def init_params(self) -> list[jax.Array]:
        """Uses every parameter, so that `init` creates all of them."""
        side = self.min_patches_per_side
        return self(jnp.zeros((1, side**2, self.config.patch_size**2 * 3), jnp.uint8), jnp.full((1, 2), side))


def split_into_squares(x: jax.Array, count: int, side: int) -> jax.Array:
    """Maps [tiles, (count * side)^2 * channels], in any shape, to [tiles, count^2, side, side, channels]."""
    return x.reshape(len(x), count, side, count, side, -1).swapaxes(2, 3).reshape(len(x), count**2, side, side, -1)


def shuffle_pixels(x: jax.Array, side: int, factor: int) -> jax.Array:
    """Maps [tiles, side^2, channels] to [tiles, (side / factor)^2, factor^2 * channels]."""
    return split_into_squares(x, side // factor, factor).reshape(len(x), -1, x.shape[-1] * factor**2)


def normalize_pixels(config: VisionTowerConfig, pixels: jax.Array, dtype: Any) -> jax.Array:
    """Scales uint8 [..., 3] by 1 / 255 and standardizes each channel."""
    return ((pixels.astype(jnp.float32) / 255 - jnp.asarray(config.mean)) / jnp.asarray(config.std)).astype(dtype)


class PatchProjection(nn.Module):
    """A convolution whose stride is the patch size. `temporal_shape` is the time axis of Qwen's kernels."""

    hidden_size: int
    temporal_shape: tuple[int, ...]
    use_bias: bool

    @nn.compact
    def __call__(self, patches: jax.Array) -> jax.Array:
        """Maps `patches` [images, patches, y, x, 3] to float32 [images, patches, hidden_size]."""
        patch_shape = patches.shape[2:4]
        shape = (self.hidden_size, 3, *self.temporal_shape, *patch_shape)
        initializer = make_torch_initializer(math.prod(shape[1:]))
        # A still image is repeated in every temporal slice, so the slices' weights are summed.
        temporal_slices = (
            self.param("weight", initializer, shape).astype(jnp.float32).reshape(self.hidden_size, 3, -1, *patch_shape)
        )
        weight = temporal_slices.sum(2).transpose(0, 2, 3, 1).reshape(self.hidden_size, -1)
        x = matmul(patches.reshape(*patches.shape[:2], -1), weight, jnp.float32)
        return x + self.param("bias", initializer, (self.hidden_size,)) if self.use_bias else x


class PatchEmbedding(nn.Module):
    config: VisionTowerConfig
    dtype: Any
    temporal_shape: tuple[int, ...] = ()
    use_bias: bool = True
    projection_name: str = "proj"

    @nn.compact
    def __call__(self, patches: jax.Array) -> jax.Array:
        projection = PatchProjection(
            self.config.hidden_size, self.temporal_shape, self.use_bias, name=self.projection_name
        )
        return projection(normalize_pixels(self.config, patches, self.dtype))


class TileAttention(nn.Module):
    """Bidirectional self-attention over the first `token_count` positions of x [tiles, length, hidden_size]."""

    num_heads: int
    token_count: int
    qkv_bias: bool
    output_name: str

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        hidden_size = x.shape[-1]
        q, k, v = (
            constrain_batch_sharding(
                checkpoint_name(y, PROJECTION_CHECKPOINT).reshape(*x.shape[:2], self.num_heads, -1), tensor_axis=2
            )
            for y in apply_parallel_linears(self, x, dict.fromkeys(QKV_NAMES, hidden_size), self.qkv_bias)
        )
        attention_output = compute_attention(
            q, k, v, causal=False, lengths=jnp.full(len(x), self.token_count, jnp.int32)
        )
        return Linear(hidden_size, True, name=self.output_name)(attention_output.reshape(x.shape))


class VisionMLP(nn.Module):
    """Two linear layers named `names`, with an activation between them."""

    intermediate_size: int
    names: tuple[str, str]
    activation: Callable[[jax.Array], jax.Array]

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        preactivation = checkpoint_name(
            constrain_batch_sharding(Linear(self.intermediate_size, True, name=self.names[0])(x), tensor_axis=-1),
            MLP_CHECKPOINT,
        )
        return Linear(x.shape[-1], True, name=self.names[1])(self.activation(preactivation))


def project_tokens(x: jax.Array, output_sizes: tuple[int, int], names: tuple[str, str]) -> jax.Array:
    """Applies the two linear layers between a tower and its decoder. Their parameters belong to the calling module."""
    hidden = exact_gelu(constrain_batch_sharding(Linear(output_sizes[0], True, name=names[0])(x), tensor_axis=-1))
    return constrain_batch_sharding(Linear(output_sizes[1], True, name=names[1])(hidden))


class ImageFeatures(NamedTuple):
    """The features of each example's images, concatenated and right-padded.

    Attributes:
        tokens: [batch, max tokens, hidden_size].
        deepstack: arrays with the shape of `tokens`, one for each of the first decoder layers.
        counts: [batch], the number of tokens that are not padding.
    """

    tokens: jax.Array
    deepstack: tuple[jax.Array, ...]
    counts: jax.Array


def concatenate_padded(arrays: Sequence[jax.Array], counts: Sequence[jax.Array | int], multiple: int = 1) -> jax.Array:
    """Concatenates right-padded [batch, length, features] `arrays`, and moves all padding to the right.

    If there are several arrays, the result's length is rounded up to a multiple of `multiple`.
    """
    concatenated = jnp.concatenate(arrays, axis=1)
    if len(arrays) == 1:
        return concatenated
    length = concatenated.shape[1] + -concatenated.shape[1] % multiple
    indices = jnp.broadcast_to(jnp.arange(length), (len(concatenated), length))
    source_indices, valid_count = indices, jnp.zeros((1, 1), jnp.int32)
    for array, count in zip(arrays[:-1], counts[:-1], strict=True):
        array_count = jnp.reshape(count, (-1, 1))
        valid_count += array_count
        source_indices += jnp.where(indices >= valid_count, array.shape[1] - array_count, 0)
    return gather_positions(concatenated, source_indices)


def encode_images(tower: Any, params: Params, pixels: jax.Array, grids: jax.Array) -> ImageFeatures:
    """Runs `tower` on `pixels` [batch, images, patches, values] and `grids` [batch, images, 2]."""
    batch_size, image_count = grids.shape[:2]
    outputs = tower.bind({"params": params})(pixels.reshape(-1, *pixels.shape[2:]), grids.reshape(-1, 2))
    counts = grids.prod(-1) // tower.config.merge_size**2
    tokens, *deepstack = (
        concatenate_padded(list(x.reshape(batch_size, image_count, *x.shape[1:]).swapaxes(0, 1)), list(counts.T))
        for x in outputs
    )
    return ImageFeatures(tokens, tuple(deepstack), counts.sum(-1))


def embed_multimodal_inputs(
    decoder: Decoder, params: Params, tokens: jax.Array, is_image: jax.Array, features: ImageFeatures
) -> tuple[jax.Array, list[jax.Array]]:
    """Returns the input embeddings and DeepStack features of `tokens` [batch, length].

    Positions where `is_image` is true take their values from `features`.
    """
    chex.assert_equal_shape([tokens, is_image])
    # Without the barrier, XLA recomputes the cumulative sum for every gathered element.
    indices = jax.lax.optimization_barrier(jnp.cumsum(is_image, axis=1) - 1)

    def scatter_features(image_states: jax.Array, fill_value: jax.Array | int) -> jax.Array:
        return jnp.where(is_image[..., None], gather_positions(image_states, indices), fill_value)

    token_embeddings = decoder.bind({"params": params}).embed(tokens)
    return scatter_features(features.tokens, token_embeddings), [
        scatter_features(image_states, 0) for image_states in features.deepstack
    ]
