"""Small networks on latent states. Layers are numbered as in PyTorch's `Sequential`."""

import math

import flax.linen as nn
import jax
import jax.numpy as jnp

from latentvla_jax.layers.linear import LayerNorm, Linear, exact_gelu


class LatentProjection(nn.Module):
    """Maps latent states [..., hidden_size] to the input embeddings of another decoder."""

    hidden_size: int

    @nn.compact
    def __call__(self, states: jax.Array) -> jax.Array:
        hidden = exact_gelu(Linear(self.hidden_size, True, name="0")(states))
        return LayerNorm(1e-5, name="3")(Linear(self.hidden_size, True, name="2")(hidden))


class WaypointHead(nn.Module):
    """Regresses waypoints [..., points, dims] from a state [..., hidden_size].

    It runs in float32, because the resolution of bfloat16 is 0.25 m at 32 m.
    """

    hidden_size: int
    shape: tuple[int, ...]

    @nn.compact
    def __call__(self, state: jax.Array) -> jax.Array:
        hidden = exact_gelu(Linear(self.hidden_size, True, name="net_0")(state.astype(jnp.float32)))
        hidden = exact_gelu(Linear(self.hidden_size // 2, True, name="net_2")(hidden))
        return Linear(math.prod(self.shape), True, name="net_4")(hidden).reshape(*state.shape[:-1], *self.shape)
