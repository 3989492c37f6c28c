"""LECDrive's experts: their tokens, dense prediction heads and losses."""

import math
from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from latentvla_jax.data.teachers import TEACHER_CLASSES
from latentvla_jax.layers.linear import Conv, Linear

# Dense prediction heads that upsample a grid of hidden states by pixel shuffles. Arrays are channels-last.


def apply_pixel_shuffle(x: jax.Array, factor: int) -> jax.Array:
    """Maps [n, rows, columns, channels * factor^2] to [n, rows * factor, columns * factor, channels], like PyTorch."""
    count, rows, columns, _ = x.shape
    cells = x.reshape(count, rows, columns, -1, factor, factor).transpose(0, 1, 4, 2, 5, 3)
    return cells.reshape(count, rows * factor, columns * factor, -1)


def resize_bilinear(x: jax.Array, size: tuple[int, ...]) -> jax.Array:
    """Resizes `x` [n, rows, columns, channels] to `size`, matching PyTorch's bilinear `interpolate`."""
    return jax.image.resize(x, (len(x), *size, x.shape[-1]), "bilinear", antialias=False)


class DenseHead(nn.Module):
    """Maps hidden states [n, rows, columns, hidden_size] to float32 [n, *shape].

    Attributes:
        shuffle_factors: the factor of each pixel shuffle. A linear layer before each shuffle after the first expands
            the features so that `channels` remain after it.
        shape: the output's height, width and channels.
        refine: whether to resize and then apply a 3x3 convolution and a ReLU. If false, the head is linear.
    """

    hidden_size: int
    channels: int
    shuffle_factors: tuple[int, ...]
    shape: tuple[int, ...]
    refine: bool
    dtype: Any = jnp.float32

    @nn.compact
    def __call__(self, states: jax.Array) -> jax.Array:
        x = apply_pixel_shuffle(states.astype(self.dtype), self.shuffle_factors[0])
        for index, factor in enumerate(self.shuffle_factors[1:]):
            x = apply_pixel_shuffle(Linear(self.channels * factor**2, True, name=f"widen_{index}")(x), factor)
        if self.refine:
            x = jax.nn.relu(Conv(x.shape[-1], name="conv")(resize_bilinear(x, self.shape[:2])))
        # Uses float32, because the resolution of bfloat16 is 0.25 m at 32 m.
        return resize_bilinear(Linear(self.shape[2], True, name="out")(x.astype(jnp.float32)), self.shape[:2])


# LECDrive's three experts: their tokens, the sizes of their heads, and their losses. Each has its teacher's name.

EXPERT_TOKENS = {"features": "<DINO_TOKEN>", "classes": "<SAM_TOKEN>", "depth": "<DEPTH_TOKEN>"}
EXPERT_GRID = (2, 4)
"""The rows and columns of a view that an expert's tokens represent."""

CLASS_PROMPT = ", ".join(TEACHER_CLASSES[1:]) + ":"
PAPER_LAYER_COUNT = 28
BACKGROUND_WEIGHT = 0.2
MAX_DEPTH = 60.0  # Meters.

_SHUFFLE_FACTORS = {"features": (8, 2), "classes": (8, 4, 4), "depth": (8, 4, 4)}
_MIN_CHANNELS = 48  # After the first pixel shuffle. The paper's narrowest head, on one layer, has 56.


def scale_layer_indices(layer_indices: Sequence[int], layer_count: int) -> list[int]:
    """Maps layers of the paper's decoder to the same relative depth in one of `layer_count` layers, rounding up."""
    return [-(-index * layer_count // PAPER_LAYER_COUNT) for index in layer_indices]


def make_expert_head(
    expert: str,
    hidden_size: int,
    layer_count: int,
    grid: Sequence[int],
    target_shape: Sequence[int],
    dtype: Any = jnp.float32,
) -> DenseHead:
    """Returns the paper's head, with smaller shuffle factors if the states are narrow or `target_shape` is small."""
    input_size, factors = hidden_size * layer_count, list(_SHUFFLE_FACTORS[expert])
    while factors[0] > 1 and (input_size % factors[0] ** 2 or input_size < _MIN_CHANNELS * factors[0] ** 2):
        factors[0] //= 2
    while math.prod(factors) > max(target_shape[0] / grid[0], target_shape[1] / grid[1], 1):
        largest_later_factor = max(factors[1:])
        factors[factors.index(largest_later_factor, 1) if largest_later_factor > 1 else 0] //= 2
    shape = (
        tuple(target_shape)
        if expert == "features"
        else (*target_shape, len(TEACHER_CLASSES) if expert == "classes" else 1)
    )
    return DenseHead(input_size, max(hidden_size // 16, 16), tuple(factors), shape, expert != "features", dtype)


def compute_pixel_weights(expert: str, target: jax.Array) -> jax.Array:
    """Returns the loss weight of each pixel of a teacher's array, float32 [..., height, width]."""
    if expert == "features":
        return jnp.ones(target.shape[:-1])
    if expert == "classes":
        return jnp.where(target == 0, BACKGROUND_WEIGHT, 1.0)
    return ((target > 0) & (target <= MAX_DEPTH)).astype(jnp.float32)


def compute_pixel_losses(expert: str, predicted: jax.Array, target: jax.Array) -> jax.Array:
    """Returns the MSE, cross-entropy or smooth L1 loss [..., height, width] of [..., height, width, channels]."""
    if expert == "features":
        return jnp.square(predicted - target).mean(-1)
    if expert == "classes":
        return optax.softmax_cross_entropy(predicted, jax.nn.one_hot(target, len(TEACHER_CLASSES)))
    return optax.huber_loss(predicted[..., 0], target)


def to_teacher_format(expert: str, predicted: jax.Array) -> jax.Array:
    """Converts a head's output to the shape and dtype of its teacher's array."""
    if expert == "features":
        return predicted
    return predicted.argmax(-1).astype(jnp.uint8) if expert == "classes" else predicted[..., 0]
