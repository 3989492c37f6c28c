"""SmolVLM's SigLIP vision tower and pixel-shuffle connector. Each input image is one square tile."""

import dataclasses
from typing import Any

import flax.linen as nn
import jax
from jax.ad_checkpoint import checkpoint_name

from latentvla_jax.layers.linear import Embedding, LayerNorm, Linear
from latentvla_jax.layers.remat import PROJECTION_CHECKPOINT, LayerStackConfig, run_layers
from latentvla_jax.layers.sharding import constrain_batch_sharding
from latentvla_jax.models.vision import (
    PatchProjection,
    TileAttention,
    VisionMLP,
    VisionTower,
    VisionTowerConfig,
    normalize_pixels,
    shuffle_pixels,
    split_into_squares,
)


@dataclasses.dataclass(frozen=True)
class SiglipConfig(VisionTowerConfig):
    """`VisionTowerConfig` for square tiles of `patches_per_side` x `patches_per_side` patches."""

    patches_per_side: int
    norm_eps: float


class SiglipEmbeddings(nn.Module):
    config: SiglipConfig
    dtype: Any

    @nn.compact
    def __call__(self, pixels: jax.Array) -> jax.Array:
        """Maps uint8 [tiles, patches, patch_size^2 * 3] to [tiles, patches, hidden_size]."""
        config = self.config
        patches = normalize_pixels(
            config, split_into_squares(pixels, config.patches_per_side, config.patch_size), self.dtype
        )
        x = constrain_batch_sharding(
            PatchProjection(config.hidden_size, (), use_bias=True, name="patch_embedding")(patches)
        )
        return (x + Embedding(config.patches_per_side**2, config.hidden_size, name="position_embedding")()).astype(
            self.dtype
        )


class SiglipLayer(nn.Module):
    config: SiglipConfig

    @nn.compact
    def __call__(self, x: jax.Array, _shared_inputs: None, _layer_inputs: None) -> tuple[jax.Array, None]:
        config, x = self.config, constrain_batch_sharding(x)

        def apply_branch(module: nn.Module, norm_name: str, x: jax.Array) -> jax.Array:
            return constrain_batch_sharding(
                module(constrain_batch_sharding(LayerNorm(config.norm_eps, name=norm_name)(x)))
            )

        attention = TileAttention(config.num_heads, config.patches_per_side**2, True, "out_proj", name="self_attn")
        x = checkpoint_name(x + apply_branch(attention, "layer_norm1", x), PROJECTION_CHECKPOINT)
        mlp = VisionMLP(config.intermediate_size, ("fc1", "fc2"), jax.nn.gelu, name="mlp")
        return x + apply_branch(mlp, "layer_norm2", x), None


class SiglipEncoder(nn.Module):
    config: SiglipConfig
    stack_config: LayerStackConfig

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        layers = [SiglipLayer(self.config, name=f"layers_{index}") for index in range(self.config.num_layers)]
        return run_layers(layers, self.stack_config, x, None)[0]


class SiglipTransformer(nn.Module):
    config: SiglipConfig
    dtype: Any
    stack_config: LayerStackConfig

    @nn.compact
    def __call__(self, pixels: jax.Array) -> jax.Array:
        x = SiglipEmbeddings(self.config, self.dtype, name="embeddings")(pixels)
        x = SiglipEncoder(self.config, self.stack_config, name="encoder")(x)
        return LayerNorm(self.config.norm_eps, name="post_layernorm")(x)


class PixelShuffleConnector(nn.Module):
    config: SiglipConfig

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        """Maps [tiles, patches, hidden_size] to [tiles, patches / merge_size^2, output_size]."""
        config = self.config
        projection = Linear(config.output_size, name="modality_projection.proj")
        return constrain_batch_sharding(projection(shuffle_pixels(x, config.patches_per_side, config.merge_size)))


class SiglipTower(VisionTower):
    config: SiglipConfig

    @property
    def min_patches_per_side(self) -> int:
        return self.config.patches_per_side

    @nn.compact
    def __call__(self, pixels: jax.Array, grids: jax.Array) -> list[jax.Array]:
        config = self.config
        x = SiglipTransformer(config, self.dtype, self.stack_config, name="vision_model")(
            pixels[:, : config.patches_per_side**2]
        )
        return [PixelShuffleConnector(config, name="connector")(x)]
