"""Regresses a grid of teacher features from latent states, in float32."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from latentvla_jax.layers.linear import Embedding, LayerNorm, Linear, einsum, exact_gelu
from latentvla_jax.layers.sharding import constrain_batch_sharding

ADAPTER_HEAD_DIM = 32
_NORM_EPS = 1e-5


class CrossAttentionBlock(nn.Module):
    """Cross-attention from cells [..., cells, hidden_size] to latents [..., latents, hidden_size], and an MLP.

    Cells do not attend to each other.
    """

    @nn.compact
    def __call__(self, x: jax.Array, latents: jax.Array) -> jax.Array:
        hidden_size = x.shape[-1]
        inputs = {"query": LayerNorm(_NORM_EPS, name="attention_norm")(x), "key": latents, "value": latents}
        q, k, v = (
            Linear(hidden_size, name=name)(y).reshape(*y.shape[:-1], -1, ADAPTER_HEAD_DIM) for name, y in inputs.items()
        )
        weights = jax.nn.softmax(einsum("...qhd,...khd->...hqk", q, k) * ADAPTER_HEAD_DIM**-0.5)
        x += constrain_batch_sharding(
            Linear(hidden_size, name="mix")(einsum("...hqk,...khd->...qhd", weights, v).reshape(x.shape))
        )
        hidden = exact_gelu(Linear(2 * hidden_size, True, name="fc1")(LayerNorm(_NORM_EPS, name="mlp_norm")(x)))
        return x + constrain_batch_sharding(Linear(hidden_size, True, name="fc2")(hidden))


class FeatureAdapter(nn.Module):
    input_size: int
    hidden_size: int
    num_layers: int
    cell_count: int
    channels: int

    @nn.compact
    def __call__(self, image: jax.Array, latents: jax.Array) -> jax.Array:
        """Processes each group of latents independently, with the same weights.

        Args:
            image: [batch, cell_count, input_size], the image embedding of each cell, or zeros where it is masked.
            latents: [batch, groups, latents, input_size].

        Returns:
            [batch, groups, cell_count, channels].
        """

        def project_input(name: str, inputs: jax.Array) -> jax.Array:
            normalized = LayerNorm(_NORM_EPS, name=f"{name}_norm")(inputs.astype(jnp.float32))
            return constrain_batch_sharding(Linear(self.hidden_size, True, name=f"{name}_input")(normalized))

        x = project_input("image", image) + Embedding(self.cell_count, self.hidden_size, name="positions")()
        x, latents = jnp.repeat(x[:, None], latents.shape[1], axis=1), project_input("latent", latents)
        for index in range(self.num_layers):
            x = CrossAttentionBlock(name=f"cross_{index}")(x, latents)
        return constrain_batch_sharding(
            Linear(self.channels, True, name="output")(LayerNorm(_NORM_EPS, name="output_norm")(x))
        )
