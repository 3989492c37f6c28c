"""Emu3.5's IBQ frame tokenizer: a convolutional autoencoder around a codebook.

Activations are float32 [batch, height, width, channels]. Submodules are named so that a parameter's path, joined by
dots, is its tensor's name in the released checkpoint.
"""

import dataclasses
import math

import flax.linen as nn
import jax
import jax.numpy as jnp

from latentvla_jax.layers.linear import Conv, Embedding, einsum

NORM_GROUPS = 32
_TARGET_FRAME_AREA = 512**2
_LOOKUP_CHUNK_SIZE = 4096


@dataclasses.dataclass(frozen=True)
class IBQConfig:
    """The sizes of an IBQ model, by default the released one. Each level after the first halves the resolution."""

    codebook_size: int = 131_072
    code_dim: int = 256
    latent_channels: int = 256
    level_channels: tuple[int, ...] = (256, 256, 512, 512, 1024)
    num_res_blocks: int = 4
    attention_levels: tuple[int, ...] = (4,)

    @property
    def patch_size(self) -> int:
        """The side, in pixels, of the square that one code represents."""
        return 2 ** (len(self.level_channels) - 1)


def compute_code_grid_shape(height: int, width: int, patch_size: int = IBQConfig().patch_size) -> tuple[int, int]:
    """Returns OneVL's (rows, columns) of codes for a frame: the same aspect ratio at an area of 512 x 512 pixels."""
    aspect_ratio = width / height
    new_height = int(math.sqrt(_TARGET_FRAME_AREA / aspect_ratio))
    new_width = int(new_height * aspect_ratio)
    return (new_height + patch_size // 2) // patch_size, (new_width + patch_size // 2) // patch_size


def find_best_codes(z: jax.Array, codebook: jax.Array, chunk_size: int = _LOOKUP_CHUNK_SIZE) -> jax.Array:
    """Returns, for `z` [..., dim], the first index of `codebook` [codes, dim] with the largest dot product, as int32.

    Only `chunk_size` scores per position are materialized at a time: all 131,072 would take 0.5 GB per frame.
    """
    chunk_size = min(chunk_size, len(codebook))

    def update_best(index: jax.Array, best: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        # The last chunk may overlap the previous one.
        start = jnp.minimum(index * chunk_size, len(codebook) - chunk_size)
        scores = einsum("...c,kc->...k", z, jax.lax.dynamic_slice_in_dim(codebook, start, chunk_size))
        score, code = scores.max(-1), start + scores.argmax(-1)
        return jnp.maximum(score, best[0]), jnp.where(score > best[0], code, best[1])

    initial_best = jnp.full(z.shape[:-1], -jnp.inf), jnp.zeros(z.shape[:-1], jnp.int32)
    return jax.lax.fori_loop(0, math.ceil(len(codebook) / chunk_size), update_best, initial_best)[1]


class GroupNorm(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        weight = self.param("weight", nn.initializers.ones, x.shape[-1:])
        bias = self.param("bias", nn.initializers.zeros, x.shape[-1:])

        def compute_group_mean(values: jax.Array) -> jax.Array:
            means = values.mean((1, 2)).reshape(len(x), NORM_GROUPS, -1).mean(-1)
            return jnp.repeat(means, x.shape[-1] // NORM_GROUPS, axis=-1)[:, None, None]

        centered = x - compute_group_mean(x)
        return centered * jax.lax.rsqrt(compute_group_mean(centered * centered) + 1e-6) * weight + bias


class ResidualBlock(nn.Module):
    features: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        y = Conv(self.features, name="conv1")(nn.silu(GroupNorm(name="norm1")(x)))
        y = Conv(self.features, name="conv2")(nn.silu(GroupNorm(name="norm2")(y)))
        return y + (x if x.shape == y.shape else Conv(self.features, 1, name="nin_shortcut")(x))


class AttentionBlock(nn.Module):
    """Single-head self-attention over all positions."""

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        batch_size, channels = len(x), x.shape[-1]
        normalized = GroupNorm(name="norm")(x)
        q, k, v = (Conv(channels, 1, name=name)(normalized).reshape(batch_size, -1, channels) for name in "qkv")
        weights = nn.softmax(einsum("bqc,bkc->bqk", q, k) * channels**-0.5)
        return x + Conv(channels, 1, name="proj_out")(einsum("bqk,bkc->bqc", weights, v).reshape(x.shape))


def _apply_level_blocks(x: jax.Array, config: IBQConfig, level: int, block_count: int, name: str) -> jax.Array:
    for block in range(block_count):
        x = ResidualBlock(config.level_channels[level], name=f"{name}.block.{block}")(x)
        if level in config.attention_levels:
            x = AttentionBlock(name=f"{name}.attn.{block}")(x)
    return x


def _apply_middle_blocks(x: jax.Array) -> jax.Array:
    x = ResidualBlock(x.shape[-1], name="mid.block_1")(x)
    x = AttentionBlock(name="mid.attn_1")(x)
    return ResidualBlock(x.shape[-1], name="mid.block_2")(x)


def _apply_output_layer(x: jax.Array, features: int) -> jax.Array:
    return Conv(features, name="conv_out")(nn.silu(GroupNorm(name="norm_out")(x)))


class IBQEncoder(nn.Module):
    config: IBQConfig

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        level_channels = self.config.level_channels
        x = Conv(level_channels[0], name="conv_in")(x)
        for level, channels in enumerate(level_channels):
            x = _apply_level_blocks(x, self.config, level, self.config.num_res_blocks, f"down.{level}")
            if level < len(level_channels) - 1:
                x = Conv(channels, stride=2, name=f"down.{level}.downsample.conv")(x)
        return _apply_output_layer(_apply_middle_blocks(x), self.config.latent_channels)


class IBQDecoder(nn.Module):
    config: IBQConfig

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        level_channels = self.config.level_channels
        x = _apply_middle_blocks(Conv(level_channels[-1], name="conv_in")(x))
        for level in reversed(range(len(level_channels))):
            x = _apply_level_blocks(x, self.config, level, self.config.num_res_blocks + 1, f"up.{level}")
            if level:
                x = Conv(level_channels[level], name=f"up.{level}.upsample.conv")(x.repeat(2, axis=1).repeat(2, axis=2))
        return _apply_output_layer(x, 3)


class IBQ(nn.Module):
    """Converts between images [batch, height, width, 3] in [-1, 1] and int32 codes [batch, rows, columns].

    Each code represents a square of `config.patch_size` pixels.
    """

    config: IBQConfig = IBQConfig()

    def setup(self) -> None:
        self.encoder = IBQEncoder(self.config)
        self.quant_conv = Conv(self.config.code_dim, 1)
        self.codebook = Embedding(self.config.codebook_size, self.config.code_dim, name="quantize.embedding")
        self.post_quant_conv = Conv(self.config.latent_channels, 1)
        self.decoder = IBQDecoder(self.config)

    def embed(self, images: jax.Array) -> jax.Array:
        """Returns the features before quantization, [batch, rows, columns, code_dim]."""
        return self.quant_conv(self.encoder(images))

    def encode(self, images: jax.Array) -> jax.Array:
        return find_best_codes(self.embed(images), self.codebook())

    def decode(self, codes: jax.Array) -> jax.Array:
        """Returns the reconstructed images, without clipping to [-1, 1]."""
        return self.decoder(self.post_quant_conv(self.codebook()[codes]))

    def init_params(self) -> jax.Array:
        """Uses every parameter, so that `init` creates all of them."""
        return self.decode(self.encode(jnp.zeros((1, self.config.patch_size, self.config.patch_size, 3))))
