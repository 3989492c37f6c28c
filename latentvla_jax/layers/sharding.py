"""The device mesh, and the sharding rules for activations and parameters.

The constraints on activations refer to the current mesh, and have no effect if no mesh is set.
"""

import math
import re
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import mesh_utils
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from latentvla_jax.utils.errors import InputError

MESH_AXES = ("data", "fsdp", "tensor")
BATCH_AXES = ("data", "fsdp")


# Weights are [out, in]. Row-parallel layers shard their input axis over `tensor`, and all others their output axis.
_ROW_PARALLEL_WEIGHT = re.compile(
    r"(o_proj|out_proj|down_proj|attn/proj|projection_layer|fc2|merger/mlp_2|projector/linear_2)/weight$"
)
_TENSOR_AXIS_SIZES = (1, 2, 4, 8)

FlatParams = dict[str, jax.Array]
"""Parameters by path, such as "decoder/layers_0/mlp/up_proj/weight"."""


def get_batch_axes(batch_size: int) -> tuple[str, ...] | None:
    """Returns the mesh axes that shard a batch, or None if no mesh is set or `batch_size` is not divisible by them."""
    mesh = jax.sharding.get_abstract_mesh()
    return (
        BATCH_AXES if mesh.size > 1 and batch_size % math.prod(mesh.shape[axis] for axis in BATCH_AXES) == 0 else None
    )


def constrain_batch_sharding(x: jax.Array, tensor_axis: int | None = None) -> jax.Array:
    """Shards axis 0 of `x` over the data and fsdp mesh axes, and `tensor_axis` over the tensor axis if divisible.

    Returns `x` unchanged if no mesh is set or the batch size is not divisible by data * fsdp. Without this constraint,
    XLA may move activations to the weights' shards instead of gathering each layer's weights.
    """
    if not get_batch_axes(len(x)):
        return x
    spec: list = [BATCH_AXES, *[None] * (x.ndim - 1)]
    if tensor_axis is not None and x.shape[tensor_axis] % jax.sharding.get_abstract_mesh().shape["tensor"] == 0:
        spec[tensor_axis] = "tensor"
    return jax.lax.with_sharding_constraint(x, PartitionSpec(*spec))


def gather_positions(x: jax.Array, index: jax.Array) -> jax.Array:
    """Gathers from `x` [batch, length, ...] at `index` [batch, ...], which is clamped to the length."""
    return jax.vmap(lambda sequence, indices: jnp.take(sequence, indices, axis=0, mode="clip"))(x, index)


def lookup_embeddings(table: jax.Array, ids: jax.Array) -> jax.Array:
    """Returns `table[ids]` for `ids` [batch, ...].

    Each device reads its shard of the columns, so only the selected rows are communicated, not the table.
    """
    embeddings, mesh = table[ids], jax.sharding.get_abstract_mesh()
    if mesh.size > 1 and len(ids) % mesh.shape["data"] == 0 and table.shape[1] % mesh.shape["fsdp"] == 0:
        embeddings = jax.lax.with_sharding_constraint(
            embeddings, PartitionSpec("data", *[None] * (ids.ndim - 1), "fsdp")
        )
    return constrain_batch_sharding(embeddings)


def resolve_mesh_shape(
    shape: Sequence[int], device_count: int, batch_size: int = 0, slice_count: int = 1
) -> tuple[int, ...]:
    """Returns `shape` with each -1 resolved. A single -1 takes the remaining devices.

    If several sizes are -1, `data` spans the TPU slices, whose interconnect is slow; `tensor` is the smallest size
    for which `batch_size` is divisible by data * fsdp; and `fsdp` takes the remaining devices.
    """
    sizes = list(shape)
    if sizes[:2] == [-1, -1]:
        sizes[0] = slice_count
    if len(sizes) == len(MESH_AXES) and sizes.count(-1) > 1:
        divisors = (size for size in _TENSOR_AXIS_SIZES if device_count % size == 0)
        sizes[2] = next((size for size in divisors if batch_size % (device_count // size) == 0), 1)
    sizes = [device_count // max(-math.prod(sizes), 1) if size == -1 else size for size in sizes]
    if len(sizes) != len(MESH_AXES) or min(sizes) < 1 or math.prod(sizes) != device_count or sizes[0] % slice_count:
        slice_hint = f", with a data axis that spans the {slice_count} slices" if slice_count > 1 else ""
        raise InputError(
            f"--config.mesh={tuple(shape)} must be {MESH_AXES} sizes "
            f"that multiply to {device_count} devices{slice_hint}."
        )
    return tuple(sizes)


def make_mesh(shape: Sequence[int], batch_size: int = 0, devices: Sequence[Any] | None = None) -> Mesh:
    """Returns a mesh over `devices`, by default all. `shape` may contain -1: see `resolve_mesh_shape`."""
    # `jax.make_mesh` rejects multiple slices, and counts every GPU node as a slice.
    devices = devices or jax.devices()
    slice_count = len({getattr(device, "slice_index", 0) for device in devices if device.platform == "tpu"}) or 1
    sizes = resolve_mesh_shape(shape, len(devices), batch_size, slice_count)
    if slice_count > 1:
        slice_shape = (sizes[0] // slice_count, *sizes[1:])
        device_grid = mesh_utils.create_hybrid_device_mesh(
            slice_shape, (slice_count, 1, 1), devices, allow_split_physical_axes=True
        )
    else:
        device_grid = mesh_utils.create_device_mesh(sizes, devices, allow_split_physical_axes=True)
    return Mesh(device_grid, MESH_AXES, axis_types=(AxisType.Auto,) * len(MESH_AXES))


def count_batch_shards(mesh: Mesh) -> int:
    """Returns data * fsdp, the number of shards of the batch axis."""
    return math.prod(mesh.shape[axis] for axis in BATCH_AXES)


def get_batch_sharding(mesh: Mesh) -> NamedSharding:
    """Returns the sharding of arrays [micro-batches, examples, ...]."""
    return NamedSharding(mesh, PartitionSpec(None, BATCH_AXES))


def get_memory_sharding(mesh: Mesh) -> NamedSharding:
    """Returns the sharding of a method's recurrent memory [batch, ...]."""
    return NamedSharding(mesh, PartitionSpec(BATCH_AXES))


def get_param_sharding(mesh: Mesh, path: str, shape: Sequence[int]) -> NamedSharding:
    """Shards both axes of a matrix, each if its size is divisible. Vectors are small, and are replicated."""
    if len(shape) < 2:
        return NamedSharding(mesh, PartitionSpec())
    axes = ("fsdp", "tensor") if _ROW_PARALLEL_WEIGHT.search(path) else ("tensor", "fsdp")
    spec = (axis if size % mesh.shape[axis] == 0 else None for axis, size in zip(axes, shape, strict=False))
    return NamedSharding(mesh, PartitionSpec(*spec))


def get_tree_shardings(mesh: Mesh, tree: Any) -> Any:
    """Returns the shardings of parameters, or of optimizer state, whose paths end with those of their parameters."""

    def get_leaf_sharding(path: Any, leaf: Any) -> NamedSharding:
        return get_param_sharding(mesh, jax.tree_util.keystr(path, simple=True, separator="/"), leaf.shape)

    return jax.tree.map_with_path(get_leaf_sharding, tree)


def make_sharded_specs(mesh: Mesh, tree: Any) -> Any:
    """Returns `tree` as `jax.ShapeDtypeStruct`s with the parameter shardings on `mesh`."""
    return jax.tree.map(
        lambda leaf, sharding: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding),
        tree,
        get_tree_shardings(mesh, tree),
    )


def count_bytes_per_device(tree: Any) -> int:
    """Returns the total size of one shard of each leaf. The leaves must have shardings."""
    leaves = jax.tree.leaves(tree)
    return sum(math.prod(leaf.sharding.shard_shape(leaf.shape)) * leaf.dtype.itemsize for leaf in leaves)
