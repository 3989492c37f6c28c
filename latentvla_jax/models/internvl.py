"""InternVL's vision tower and projector. Each input image is one square tile."""

import dataclasses
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from latentvla_jax.layers.linear import MATMUL_ALIGNMENT, LayerNorm, exact_gelu, normal_init
from latentvla_jax.layers.remat import PROJECTION_CHECKPOINT, LayerStackConfig, run_layers
from latentvla_jax.layers.sharding import constrain_batch_sharding
from latentvla_jax.models.vision import (
    PatchEmbedding,
    TileAttention,
    VisionMLP,
    VisionTower,
    VisionTowerConfig,
    project_tokens,
    shuffle_pixels,
    split_into_squares,
)

_PROJECTOR_EPS = 1e-5


@dataclasses.dataclass(frozen=True)
class InternVisionConfig(VisionTowerConfig):
    """`VisionTowerConfig` for square tiles. `layer_scale` is the initial scale of each residual branch."""

    patches_per_side: int
    attention_bias: bool
    norm_eps: float
    layer_scale: float

    def count_attention_pairs(self, rows: int, columns: int) -> int:
        return self.num_layers * (rows * columns + 1) ** 2


class InternVisionEmbeddings(nn.Module):
    config: InternVisionConfig
    dtype: Any

    @nn.compact
    def __call__(self, pixels: jax.Array) -> jax.Array:
        """Returns [tiles, 1 + patches, hidden_size], with the class token first."""
        config = self.config
        embedding = PatchEmbedding(config, self.dtype, projection_name="projection", name="patch_embeddings")
        x = constrain_batch_sharding(embedding(split_into_squares(pixels, config.patches_per_side, config.patch_size)))
        class_token = jnp.broadcast_to(
            self.param("cls_token", normal_init, (1, 1, config.hidden_size)), (len(x), 1, config.hidden_size)
        )
        positions = self.param(
            "position_embeddings", normal_init, (1, 1 + config.patches_per_side**2, config.hidden_size)
        )
        return (jnp.concatenate([class_token, x], axis=1) + positions).astype(self.dtype)


class InternVisionLayer(nn.Module):
    config: InternVisionConfig

    @nn.compact
    def __call__(self, x: jax.Array, _shared_inputs: None, _layer_inputs: None) -> tuple[jax.Array, None]:
        config, x = self.config, constrain_batch_sharding(x)

        def apply_branch(layer: nn.Module, norm_name: str, scale_name: str) -> jax.Array:
            y = constrain_batch_sharding(layer(constrain_batch_sharding(LayerNorm(config.norm_eps, name=norm_name)(x))))
            return (
                y * self.param(scale_name, nn.initializers.constant(config.layer_scale), (config.hidden_size,))
            ).astype(x.dtype)

        attention = TileAttention(
            config.num_heads,
            1 + config.patches_per_side**2,
            config.attention_bias,
            "projection_layer",
            name="attention",
        )
        x = checkpoint_name(x + apply_branch(attention, "layernorm_before", "lambda_1"), PROJECTION_CHECKPOINT)
        mlp = VisionMLP(config.intermediate_size, ("fc1", "fc2"), exact_gelu, name="mlp")
        return x + apply_branch(mlp, "layernorm_after", "lambda_2"), None


class InternVisionEncoder(nn.Module):
    config: InternVisionConfig
    stack_config: LayerStackConfig

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        layers = [InternVisionLayer(self.config, name=f"layer_{index}") for index in range(self.config.num_layers)]
        # The class token makes the length odd.
        padded = jnp.pad(x, ((0, 0), (0, -x.shape[1] % MATMUL_ALIGNMENT), (0, 0)))
        return run_layers(layers, self.stack_config, padded, None)[0][:, : x.shape[1]]


class InternVisionTransformer(nn.Module):
    config: InternVisionConfig
    dtype: Any
    stack_config: LayerStackConfig

    @nn.compact
    def __call__(self, pixels: jax.Array) -> jax.Array:
        x = InternVisionEmbeddings(self.config, self.dtype, name="embeddings")(pixels)
        return InternVisionEncoder(self.config, self.stack_config, name="encoder")(x)


class InternVLProjector(nn.Module):
    config: InternVisionConfig

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        config = self.config
        normalized = LayerNorm(_PROJECTOR_EPS, name="layer_norm")(
            shuffle_pixels(x, config.patches_per_side, config.merge_size)
        )
        return project_tokens(normalized, (config.output_size, config.output_size), ("linear_1", "linear_2"))


class InternVisionTower(VisionTower):
    config: InternVisionConfig

    @property
    def min_patches_per_side(self) -> int:
        return self.config.patches_per_side

    @nn.compact
    def __call__(self, pixels: jax.Array, grids: jax.Array) -> list[jax.Array]:
        config = self.config
        x = InternVisionTransformer(config, self.dtype, self.stack_config, name="vision_tower")(
            pixels[:, : config.patches_per_side**2]
        )
        return [InternVLProjector(config, name="multi_modal_projector")(x[:, 1:])]
