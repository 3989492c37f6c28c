"""Matmuls, linear layers, convolutions, normalization and LoRA adapters.

Activations have the compute dtype, weights are cast to it on use, and matmuls accumulate in 32 bits. A LoRA adapter is
stored as additional parameters of its linear layer.
"""

import functools
import math
import operator
import pathlib
import re
from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

Params = dict[str, Any]

normal_init = nn.initializers.normal(0.02)


_HADAMARD_BLOCK_SIZE = 64

MATMUL_ALIGNMENT = 8
"""On a GPU, XLA copies the operands of a bfloat16 matmul whose dimensions are not multiples of this value."""


def get_current_device() -> Any:
    """Returns the device that is being traced for. Unlike `jax.default_backend`, it respects `jax.default_device`."""
    default_device = jax.default_device.value
    return default_device if hasattr(default_device, "platform") else jax.local_devices(backend=default_device)[0]


def is_bf16_emulated() -> bool:
    """Returns whether the device is a CPU without bfloat16 instructions.

    On such a CPU, large matmuls are twice as fast if the operands are upcast first.
    """
    return get_current_device().platform == "cpu" and "bf16" not in _read_cpu_features()


@functools.cache
def _read_cpu_features() -> str:
    cpuinfo_path = pathlib.Path("/proc/cpuinfo")
    return cpuinfo_path.read_text() if cpuinfo_path.exists() else ""


def get_matmul_precision(x: jax.Array) -> str | None:
    """Returns "highest" for float32 `x`, because accelerators round float32 operands by default."""
    return "highest" if x.dtype == jnp.float32 else None


def einsum(spec: str, a: jax.Array, b: jax.Array) -> jax.Array:
    """Computes an einsum that is accumulated and returned in float32, or in int32 for int8 operands."""
    accumulator_dtype = jnp.int32 if a.dtype == jnp.int8 else jnp.float32
    return jnp.einsum(spec, a, b, precision=get_matmul_precision(a), preferred_element_type=accumulator_dtype)


def _compute_matmul(x: jax.Array, weight: jax.Array, dtype: Any) -> jax.Array:
    return jnp.einsum("...i,oi->...o", x, weight, preferred_element_type=dtype)


def _compute_matmul_backward(dtype: Any, operands: tuple[jax.Array, jax.Array], gradient: jax.Array) -> Any:
    """Downcasts `gradient` to the operands' dtype. JAX would upcast the operands, at less than half the speed."""
    operand_dtype = operands[0].dtype
    return jax.vjp(functools.partial(_compute_matmul, dtype=operand_dtype), *operands)[1](
        gradient.astype(operand_dtype)
    )


_matmul_to_float32 = jax.custom_vjp(_compute_matmul, nondiff_argnums=(2,))
_matmul_to_float32.defvjp(
    lambda x, weight, dtype: (_compute_matmul(x, weight, dtype), (x, weight)), _compute_matmul_backward
)


def matmul(x: jax.Array, weight: jax.Array, dtype: Any = None) -> jax.Array:
    """Multiplies `x` [..., in] by `weight` [out, in] in 32 bits, and returns `dtype` (by default that of `x`)."""
    dtype, weight = dtype or x.dtype, weight.astype(x.dtype)
    if x.dtype == jnp.float32:
        return einsum("...i,oi->...o", x, weight).astype(dtype)
    if get_current_device().platform != "cpu":
        return (_matmul_to_float32 if dtype == jnp.float32 else _compute_matmul)(x, weight, dtype)
    x_2d = x.reshape(-1, x.shape[-1])
    row_count = len(x_2d)
    if row_count <= 64:
        # With few rows XLA's CPU kernels are fastest with the weight first, and very slow under 8 rows.
        output = einsum("oi,ri->or", weight, jnp.pad(x_2d, ((0, max(8 - row_count, 0)), (0, 0)))).T[:row_count]
    elif x.dtype == jnp.bfloat16 and is_bf16_emulated():
        # The barriers stop XLA from removing the upcast, and from hoisting it for all layers.
        x_2d, weight = jax.lax.optimization_barrier((x_2d, weight))
        float32_operands = jax.lax.optimization_barrier((x_2d.astype(jnp.float32), weight.astype(jnp.float32)))
        output = einsum("ri,oi->ro", *float32_operands)
    else:
        output = einsum("ri,oi->ro", x_2d, weight)
    return output.reshape(*x.shape[:-1], -1).astype(dtype)


def _make_hadamard_matrix(size: int) -> np.ndarray:
    """Returns Sylvester's [size, size] matrix of 1 and -1. `size` is a power of two."""
    indices = np.arange(size)
    return np.where(np.bitwise_count(indices[:, None] & indices) % 2, -1, 1)


@jax.jit
def to_int8(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns x [..., in], rotated and rounded to int8, and the float32 scale [...] of each row.

    The rotation is an orthogonal Hadamard transform of each block of channels, so the dot product of two results
    approximates that of their inputs. It spreads an outlier channel over its block, which reduces the row's scale.
    """
    block_size = math.gcd(x.shape[-1], _HADAMARD_BLOCK_SIZE)
    hadamard = jnp.asarray(_make_hadamard_matrix(block_size), x.dtype)
    rotated = matmul(x.reshape(-1, block_size), hadamard, jnp.float32).reshape(x.shape)
    scale = jnp.maximum(jnp.abs(rotated).max(-1), 1e-20) / 127
    return jnp.round(rotated / scale[..., None]).astype(jnp.int8), scale / math.sqrt(block_size)


def make_torch_initializer(fan_in: int) -> nn.initializers.Initializer:
    """Returns PyTorch's default initializer for a linear layer's weight and bias."""
    bound = 1 / math.sqrt(fan_in)
    return lambda key, shape, dtype=jnp.float32: jax.random.uniform(key, shape, dtype, -bound, bound)


class Linear(nn.Module):
    """Computes x W^T + b, plus the low-rank update if `init_lora_params` has added an adapter."""

    features: int
    use_bias: bool = False

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        initializer = make_torch_initializer(x.shape[-1])
        weight = self.param("weight", initializer, (self.features, x.shape[-1]))
        if weight.dtype == jnp.int8:
            x_int8, row_scale = to_int8(x)
            accumulator = matmul(x_int8, weight, jnp.int32)
            y = (accumulator * row_scale[..., None] * self.variables["params"]["weight_scale"]).astype(x.dtype)
        else:
            y = matmul(x, weight)
        if self.has_variable("params", "lora_a"):
            lora_a, lora_b, scale = (self.variables["params"][f"lora_{name}"] for name in ("a", "b", "scale"))
            y += matmul(matmul(x, lora_a), lora_b * scale)
        if self.use_bias:
            y += self.param("bias", initializer, (self.features,)).astype(y.dtype)
        return y


def apply_parallel_linears(
    module: nn.Module, x: jax.Array, output_sizes: Mapping[str, int], use_bias: bool = False
) -> list[jax.Array]:
    """Applies the named linear layers to `x`, as one matmul if `fuse_linear_layers` has fused them."""
    fused_name = "+".join(output_sizes)
    if not module.has_variable("params", fused_name):
        return [Linear(size, use_bias, name=name)(x) for name, size in output_sizes.items()]
    split_indices = np.cumsum(list(output_sizes.values()))
    return jnp.split(Linear(int(split_indices[-1]), use_bias, name=fused_name)(x), split_indices[:-1], axis=-1)


class Conv(nn.Module):
    """A 2-D convolution on [batch, height, width, channels]. Stride 2 pads an even dimension only at its end."""

    features: int
    kernel_size: int = 3
    stride: int = 1

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        initializer = make_torch_initializer(x.shape[-1] * self.kernel_size**2)
        weight = self.param(
            "weight", initializer, (self.features, x.shape[-1], self.kernel_size, self.kernel_size)
        ).astype(x.dtype)
        axes, precision = ("NHWC", "OIHW", "NHWC"), get_matmul_precision(x)
        y = jax.lax.conv_general_dilated(
            x, weight, (self.stride,) * 2, "SAME", dimension_numbers=axes, precision=precision
        )
        return y + self.param("bias", initializer, (self.features,)).astype(y.dtype)


class RMSNorm(nn.Module):
    eps: float

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        weight = self.param("weight", nn.initializers.ones, x.shape[-1:])
        x_float32 = x.astype(jnp.float32)
        scale = jax.lax.rsqrt(jnp.mean(x_float32 * x_float32, axis=-1, keepdims=True) + self.eps)
        return (x_float32 * scale * weight.astype(jnp.float32)).astype(x.dtype)


class LayerNorm(nn.Module):
    eps: float

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        weight = self.param("weight", nn.initializers.ones, x.shape[-1:]).astype(jnp.float32)
        bias = self.param("bias", nn.initializers.zeros, x.shape[-1:]).astype(jnp.float32)
        centered = x - jnp.mean(x, axis=-1, keepdims=True, dtype=jnp.float32)
        normalized = centered * jax.lax.rsqrt(jnp.mean(centered * centered, axis=-1, keepdims=True) + self.eps)
        return (normalized * weight + bias).astype(x.dtype)


class Embedding(nn.Module):
    """A [num_embeddings, features] matrix that callers index or multiply by."""

    num_embeddings: int
    features: int

    @nn.compact
    def __call__(self) -> jax.Array:
        return self.param("weight", normal_init, (self.num_embeddings, self.features))


def exact_gelu(x: jax.Array) -> jax.Array:
    return jax.nn.gelu(x.astype(jnp.float32), approximate=False).astype(x.dtype)


def init_lora_params(params: Params, key: jax.Array, rank: int, alpha: float, targets: str) -> Params:
    """Returns adapter parameters for each linear layer in the flat `params` whose path matches the regex `targets`.

    The initial update is zero.
    """
    adapters = {}
    for index, (path, weight) in enumerate(params.items()):
        layer = path.removesuffix("/weight")
        if layer != path and weight.ndim == 2 and re.search(targets, layer):
            output_size, input_size = weight.shape
            adapters[f"{layer}/lora_a"] = make_torch_initializer(input_size)(
                jax.random.fold_in(key, index), (rank, input_size)
            )
            adapters[f"{layer}/lora_b"] = jnp.zeros((output_size, rank))
            adapters[f"{layer}/lora_scale"] = jnp.float32(alpha / rank)
    return adapters


def _merge_lora_weight(layer: Params) -> jax.Array:
    """Returns the layer's weight plus its LoRA update, in float32 because bfloat16 would lose small updates."""
    return layer["weight"] + einsum("or,ri->oi", layer["lora_b"] * layer["lora_scale"], layer["lora_a"])


def get_merged_param(params: Params, path: tuple[str, ...]) -> jax.Array:
    """Returns the parameter at `path` with its adapter merged. Merging one at a time limits peak memory."""
    layer = functools.reduce(operator.getitem, path[:-1], params)
    return _merge_lora_weight(layer) if path[-1] == "weight" and "lora_a" in layer else layer[path[-1]]
