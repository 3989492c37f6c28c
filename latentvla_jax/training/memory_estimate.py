"""Estimates a training step's memory per device from shapes, and selects the fastest remat policy that fits."""

import functools
import os
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from ml_collections import ConfigDict

from latentvla_jax.layers.remat import REMAT_POLICIES, LayerStackConfig, is_repeated_layer
from latentvla_jax.layers.sharding import count_bytes_per_device, make_sharded_specs
from latentvla_jax.methods.base import Method
from latentvla_jax.training.stages import Stage
from latentvla_jax.training.train_step import BatchSharder, compute_stage_losses
from latentvla_jax.utils import distributed

# The fraction of device memory reserved for what the estimate omits: one layer's temporaries, gathered weights,
# logits and fragmentation.
HEADROOM_FRACTION = 0.2

ArraySpecs = Mapping[str, jax.ShapeDtypeStruct]


class MemoryEstimate(NamedTuple):
    """The bytes that a training step needs on one device.

    Attributes:
        gradients: the accumulated gradients and, with scanned layers, those of one micro-batch.
        stacked: the stacked copy of the layers' weights that a scan iterates over.
        activations: the residuals that the forward pass saves for the backward pass.
    """

    parameters: int
    optimizer: int
    gradients: int
    stacked: int
    activations: int

    def fits_in(self, capacity: int) -> bool:
        return sum(self) <= (1 - HEADROOM_FRACTION) * capacity


def get_device_capacity() -> int:
    """Returns the memory limit in bytes of the job's smallest device, rounded down to a MiB."""
    limits = [(device.memory_stats() or {}).get("bytes_limit") for device in jax.local_devices()]
    host_bytes_per_device = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // len(limits)
    local_mebibytes = min(limit or host_bytes_per_device for limit in limits) >> 20  # Bytes would overflow int32.
    return -distributed.all_reduce_max([-local_mebibytes])[0] << 20


def count_residual_bytes_per_example(method: Method, stage: Stage, params: ArraySpecs, batch: ArraySpecs) -> int:
    """Returns the bytes of residuals per example: the difference between batches of two examples and of one."""
    trainable, frozen = stage.split_params({path: jax.ShapeDtypeStruct(p.shape, p.dtype) for path, p in params.items()})

    def compute_residuals(trainable: Any, frozen: Any, micro_batch: Any) -> Any:
        def compute_loss(trainable: Any) -> Any:
            losses = compute_stage_losses(method, stage, trainable | frozen, micro_batch)[0]
            return sum(total for total, _ in losses.values())

        return jax.tree.leaves(jax.vjp(compute_loss, trainable)[1])

    def count_residual_bytes(size: int) -> int:
        micro_batch = {key: jax.ShapeDtypeStruct((size, *spec.shape[2:]), spec.dtype) for key, spec in batch.items()}
        residuals = jax.eval_shape(compute_residuals, trainable, frozen, micro_batch)
        return sum(leaf.size * leaf.dtype.itemsize for leaf in residuals)

    return count_residual_bytes(2) - count_residual_bytes(1)


def count_stacked_bytes(mesh: Mesh, params: ArraySpecs, dtype: Any) -> int:
    """Returns the bytes per device of a copy in `dtype` of the parameters of all repeated transformer layers."""
    layer_params = {
        path: jax.ShapeDtypeStruct(leaf.shape, jnp.dtype(dtype))
        for path, leaf in params.items()
        if any(map(is_repeated_layer, path.split("/")))
    }
    return count_bytes_per_device(make_sharded_specs(mesh, layer_params))


def select_stack_config(
    method: Method,
    stage: Stage,
    config: ConfigDict,
    sharder: BatchSharder,
    params: ArraySpecs,
    batch: ArraySpecs,
    capacity: int,
) -> tuple[LayerStackConfig, MemoryEstimate]:
    """Returns the layer stack config for `config.remat_policy`, and its memory estimate.

    "auto" selects the fastest policy that fits in `capacity` bytes or, if none fits, the one with the least memory.
    """
    mesh = sharder.mesh

    @functools.cache
    def count_residual_bytes(policy: str | None) -> int:
        return count_residual_bytes_per_example(
            method.with_stack_config(LayerStackConfig(policy, config.scan_layers)), stage, params, batch
        )

    def count_activation_bytes(policy: str | None) -> int:
        residual_bytes = count_residual_bytes(policy)
        if mesh.shape["tensor"] == 1:
            return residual_bytes
        # The tensor axis does not shard the residual stream.
        replicated_bytes = min(residual_bytes, 2 * count_residual_bytes("full"))
        return replicated_bytes + (residual_bytes - replicated_bytes) // mesh.shape["tensor"]

    trainable = stage.split_params(params)[0]
    trainable_bytes = count_bytes_per_device(make_sharded_specs(mesh, trainable))
    stacked_gradient_bytes, stacked_bytes = (
        count_stacked_bytes(mesh, group, method.dtype) if config.scan_layers else 0 for group in (trainable, params)
    )
    estimate = MemoryEstimate(
        parameters=count_bytes_per_device(make_sharded_specs(mesh, params)),
        optimizer=2 * trainable_bytes,
        gradients=trainable_bytes + stacked_gradient_bytes,
        stacked=stacked_bytes,
        activations=0,
    )
    policies = list(REMAT_POLICIES) if config.remat_policy == "auto" else [config.remat_policy]
    for policy in policies if config.remat else [None]:
        estimate = estimate._replace(activations=count_activation_bytes(policy) * sharder.examples_per_device)
        if estimate.fits_in(capacity):
            break
    return LayerStackConfig(policy, config.scan_layers), estimate
