"""The vision towers of Qwen2.5-VL and Qwen3-VL.

Image sizes are array values, not shapes, so one compilation serves every size in a bucket.
"""

import abc
import dataclasses
import itertools
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name

from latentvla_jax.layers import attention
from latentvla_jax.layers.attention import (
    AttentionWindows,
    compute_attention,
    compute_window_attention,
    make_attention_windows,
)
from latentvla_jax.layers.linear import Embedding, LayerNorm, Linear, RMSNorm
from latentvla_jax.layers.remat import PROJECTION_CHECKPOINT, run_layers
from latentvla_jax.layers.sharding import constrain_batch_sharding, lookup_embeddings
from latentvla_jax.models.decoder import GatedMLP
from latentvla_jax.models.vision import PatchEmbedding, VisionMLP, VisionTower, VisionTowerConfig, project_tokens

VISION_NORM_EPS, VISION_ROPE_THETA = 1e-6, 10_000.0


@dataclasses.dataclass(frozen=True)
class QwenVisionConfig(VisionTowerConfig, abc.ABC):
    """`VisionTowerConfig` with a patch kernel that spans `temporal_patch_size` video frames."""

    temporal_patch_size: int

    @abc.abstractmethod
    def make_norm(self, name: str) -> nn.Module: ...

    @abc.abstractmethod
    def make_mlp(self, name: str) -> nn.Module: ...


def compute_patch_coordinates(grids: jax.Array, patch_count: int, merge_size: int) -> jax.Array:
    """Maps `grids` [images, 2] to each patch's (row, column), [images, patch_count, 2], in merge-block order."""
    block, index_in_block = jnp.divmod(jnp.arange(patch_count), merge_size * merge_size)
    block_row, block_column = jnp.divmod(block, jnp.maximum(grids[:, 1:] // merge_size, 1))
    coordinates = jnp.stack(
        [
            block_row * merge_size + index_in_block // merge_size,
            block_column * merge_size + index_in_block % merge_size,
        ],
        -1,
    )
    return jnp.minimum(coordinates, jnp.maximum(grids[:, None] - 1, 0))


def extract_patches(pixels: jax.Array, grids: jax.Array, coordinates: jax.Array, patch_size: int) -> jax.Array:
    """Maps flattened images [images, patches, patch_size^2 * 3] to patches [images, patches, y, x, 3]."""
    image_count, patch_count, _ = pixels.shape
    # Each entry is one pixel row of one patch.
    pixel_rows = pixels.reshape(image_count, patch_count * patch_size, patch_size * 3)
    y_indices = coordinates[..., :1] * patch_size + jnp.arange(patch_size)
    index = y_indices * grids[:, 1, None, None] + coordinates[..., 1:]
    return jax.vmap(lambda image, indices: image[indices])(pixel_rows, index).reshape(
        image_count, patch_count, patch_size, patch_size, 3
    )


class VisionAttentionInputs(NamedTuple):
    """RoPE and the attention mask.

    A patch attends to its image's first `lengths` [images] patches, or only to its window if `windows` is set.
    """

    rope: attention.RopeSinCos
    lengths: jax.Array
    windows: AttentionWindows | None = None


def make_vision_attention_inputs(
    config: VisionTowerConfig, grids: jax.Array, coordinates: jax.Array
) -> VisionAttentionInputs:
    """Returns the attention inputs. Half of the RoPE frequencies encode the row, and half the column."""
    frequency_count = config.hidden_size // config.num_heads // 4
    frequencies = np.tile(attention.compute_inverse_frequencies(frequency_count, VISION_ROPE_THETA), 2)
    rope = attention.compute_rope(coordinates, frequencies, (0,) * frequency_count + (1,) * frequency_count)
    return VisionAttentionInputs(rope, jnp.maximum(grids.prod(-1), 1).astype(jnp.int32))


class QwenVisionAttention(nn.Module):
    num_heads: int

    @nn.compact
    def __call__(self, x: jax.Array, attention_inputs: VisionAttentionInputs) -> jax.Array:
        qkv = checkpoint_name(
            constrain_batch_sharding(Linear(3 * x.shape[-1], True, name="qkv")(x), tensor_axis=-1),
            PROJECTION_CHECKPOINT,
        )
        q, k, v = (
            constrain_batch_sharding(y.reshape(*x.shape[:2], self.num_heads, -1), tensor_axis=2)
            for y in jnp.split(qkv, 3, axis=-1)
        )
        q, k = attention.apply_rope(q, attention_inputs.rope), attention.apply_rope(k, attention_inputs.rope)
        if attention_inputs.windows:
            attention_output = compute_window_attention(q, k, v, attention_inputs.windows)
        else:
            attention_output = compute_attention(q, k, v, causal=False, lengths=attention_inputs.lengths)
        return Linear(x.shape[-1], True, name="proj")(attention_output.reshape(x.shape))


class QwenVisionLayer(nn.Module):
    config: QwenVisionConfig

    @nn.compact
    def __call__(self, x: jax.Array, attention_inputs: VisionAttentionInputs, _: None) -> tuple[jax.Array, None]:
        config, x = self.config, constrain_batch_sharding(x)
        attention_output = QwenVisionAttention(config.num_heads, name="attn")(
            constrain_batch_sharding(config.make_norm("norm1")(x)), attention_inputs
        )
        x = checkpoint_name(x + constrain_batch_sharding(attention_output), PROJECTION_CHECKPOINT)
        mlp_output = config.make_mlp("mlp")(constrain_batch_sharding(config.make_norm("norm2")(x)))
        return x + constrain_batch_sharding(mlp_output), None


@dataclasses.dataclass(frozen=True)
class Qwen25VisionConfig(QwenVisionConfig):
    """The sizes of Qwen2.5-VL's vision tower, in which most layers use window attention.

    Attributes:
        window_size: the side of a window in patches. Windows start at the top left.
        full_attention_layers: the layers that attend to the entire image.
    """

    window_size: int
    full_attention_layers: frozenset[int]

    def make_norm(self, name: str) -> nn.Module:
        return RMSNorm(VISION_NORM_EPS, name=name)

    def make_mlp(self, name: str) -> nn.Module:
        return GatedMLP(self.intermediate_size, use_bias=True, name=name)

    def count_attention_pairs(self, rows: int, columns: int) -> int:
        row_pairs, column_pairs = (
            side // self.window_size * self.window_size**2 + (side % self.window_size) ** 2 for side in (rows, columns)
        )
        full_layer_count = len(self.full_attention_layers)
        return (
            full_layer_count * (rows * columns) ** 2 + (self.num_layers - full_layer_count) * row_pairs * column_pairs
        )


class Qwen25PatchMerger(nn.Module):
    config: Qwen25VisionConfig

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        config = self.config
        x = config.make_norm("ln_q")(x).reshape(len(x), -1, config.hidden_size * config.merge_size**2)
        return project_tokens(x, (x.shape[-1], config.output_size), ("mlp_0", "mlp_2"))


class Qwen25VisionTower(VisionTower):
    config: Qwen25VisionConfig

    @nn.compact
    def __call__(self, pixels: jax.Array, grids: jax.Array) -> list[jax.Array]:
        config, patch_count = self.config, pixels.shape[1]
        coordinates = compute_patch_coordinates(grids, patch_count, config.merge_size)
        window_ids = (
            coordinates[..., 0] // config.window_size * grids[:, 1:] + coordinates[..., 1] // config.window_size
        )
        window_ids = jnp.where(jnp.arange(patch_count) < grids.prod(-1, keepdims=True), window_ids, patch_count)
        # Sorts patches by window, with padding last. The sort is stable, so each token's patches stay adjacent.
        order = jnp.argsort(window_ids, stable=True)
        coordinates = jnp.take_along_axis(coordinates, order[..., None], axis=1)
        full_inputs = make_vision_attention_inputs(config, grids, coordinates)
        window_inputs = full_inputs._replace(
            windows=make_attention_windows(jnp.take_along_axis(window_ids, order, axis=1), config.window_size**2)
        )

        embedding = PatchEmbedding(
            config, self.dtype, (config.temporal_patch_size,), use_bias=False, name="patch_embed"
        )
        patches = extract_patches(pixels, grids, coordinates, config.patch_size)
        x = constrain_batch_sharding(embedding(patches)).astype(self.dtype)
        for is_full, indices in itertools.groupby(range(config.num_layers), config.full_attention_layers.__contains__):
            blocks = [QwenVisionLayer(config, name=f"blocks_{index}") for index in indices]
            x, _ = run_layers(blocks, self.stack_config, x, full_inputs if is_full else window_inputs)
        raster_order = jnp.argsort(order[:, :: config.merge_size**2])
        return [jnp.take_along_axis(Qwen25PatchMerger(config, name="merger")(x), raster_order[..., None], axis=1)]


@dataclasses.dataclass(frozen=True)
class Qwen3VisionConfig(QwenVisionConfig):
    """The sizes of Qwen3-VL's vision tower.

    Attributes:
        position_grid_size: the side of the square table of learned position embeddings.
        deepstack_layers: the layers whose outputs are added to the first decoder layers.
    """

    position_grid_size: int
    deepstack_layers: tuple[int, ...]

    def make_norm(self, name: str) -> nn.Module:
        return LayerNorm(VISION_NORM_EPS, name=name)

    def make_mlp(self, name: str) -> nn.Module:
        # The tanh approximation, without casts, so that XLA can fuse it into the matmul on a GPU.
        return VisionMLP(self.intermediate_size, ("linear_fc1", "linear_fc2"), jax.nn.gelu, name=name)


def interpolate_position_embeddings(table: jax.Array, side: int, grids: jax.Array, coordinates: jax.Array) -> jax.Array:
    """Samples `table` [side * side, hidden_size] at each patch, bilinearly with aligned corners."""
    spans = jnp.maximum(grids[:, None] - 1, 1)
    low, remainder = jnp.divmod(coordinates * (side - 1), spans)
    fraction = remainder / spans
    corners = ((low, 1 - fraction), (jnp.minimum(low + 1, side - 1), fraction))
    terms = [
        lookup_embeddings(table, row[..., 0] * side + column[..., 1]) * (row_weight[..., :1] * column_weight[..., 1:])
        for row, row_weight in corners
        for column, column_weight in corners
    ]
    return sum(terms[1:], terms[0])


class Qwen3PatchMerger(nn.Module):
    """Merges each block of patches into one token. DeepStack's mergers normalize after concatenating the patches."""

    config: Qwen3VisionConfig
    norm_after_merge: bool

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        config = self.config
        norm = config.make_norm("norm")
        merged_shape = (len(x), -1, config.hidden_size * config.merge_size**2)
        x = norm(x.reshape(merged_shape)) if self.norm_after_merge else norm(x).reshape(merged_shape)
        return project_tokens(x, (x.shape[-1], config.output_size), ("linear_fc1", "linear_fc2"))


class Qwen3VisionTower(VisionTower):
    config: Qwen3VisionConfig

    @nn.compact
    def __call__(self, pixels: jax.Array, grids: jax.Array) -> list[jax.Array]:
        config = self.config
        coordinates = compute_patch_coordinates(grids, pixels.shape[1], config.merge_size)
        patches = extract_patches(pixels, grids, coordinates, config.patch_size)
        x = PatchEmbedding(config, self.dtype, (config.temporal_patch_size,), name="patch_embed")(patches)
        table = Embedding(config.position_grid_size**2, config.hidden_size, name="pos_embed")()
        x = (
            constrain_batch_sharding(x)
            + interpolate_position_embeddings(table, config.position_grid_size, grids, coordinates)
        ).astype(self.dtype)

        attention_inputs = make_vision_attention_inputs(config, grids, coordinates)
        blocks = [QwenVisionLayer(config, name=f"blocks_{index}") for index in range(config.num_layers)]
        deepstack = []
        boundaries = sorted({0, *(layer_index + 1 for layer_index in config.deepstack_layers), config.num_layers})
        for start, end in itertools.pairwise(boundaries):
            x, _ = run_layers(blocks[start:end], self.stack_config, x, attention_inputs)
            if end - 1 in config.deepstack_layers:
                name = f"deepstack_merger_list_{config.deepstack_layers.index(end - 1)}"
                deepstack.append(Qwen3PatchMerger(config, True, name=name)(x))
        return [Qwen3PatchMerger(config, False, name="merger")(x), *deepstack]
