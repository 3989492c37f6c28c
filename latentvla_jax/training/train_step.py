"""One training step: the sharding of its batch into micro-batches, gradient accumulation and the optimizer update."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.traverse_util import unflatten_dict
from jax.sharding import Mesh
from ml_collections import ConfigDict

from latentvla_jax.data.batch import HostBatch, Shapes
from latentvla_jax.layers.sharding import (
    FlatParams,
    count_batch_shards,
    get_batch_sharding,
    get_memory_sharding,
    make_sharded_specs,
)
from latentvla_jax.methods.base import Losses, Method
from latentvla_jax.methods.capabilities import SupportsMemory, init_batch_memory
from latentvla_jax.methods.model_inputs import Batch, ModelInputs
from latentvla_jax.training.grpo import compute_grpo_losses
from latentvla_jax.training.optimizer import (
    commit_if_finite,
    downcast_stochastically,
    hash_uint32,
    make_optimizer,
    upcast_to_float32,
)
from latentvla_jax.training.stages import REFERENCE_PREFIX, Stage, drop_reference_params
from latentvla_jax.utils import distributed
from latentvla_jax.utils.errors import InputError
from latentvla_jax.utils.runtime import CUBLAS_COMPILER_OPTIONS

Metrics = dict[str, jax.Array]


@dataclasses.dataclass(frozen=True)
class BatchSharder:
    """The layout of a global batch on `mesh`, as arrays [micro-batches, examples, ...].

    Attributes:
        max_examples_per_device: the most examples of one micro-batch on a device; 0 for no limit.
    """

    mesh: Mesh
    batch_size: int
    max_examples_per_device: int

    def __post_init__(self) -> None:
        if self.batch_size % (shard_count := count_batch_shards(self.mesh)):
            raise InputError(f"--config.batch_size={self.batch_size} does not divide over {shard_count} devices.")

    @functools.cached_property
    def examples_per_device(self) -> int:
        """The number of examples of one micro-batch on each device."""
        shard_size = self.batch_size // count_batch_shards(self.mesh)
        limit = min(self.max_examples_per_device or shard_size, shard_size)
        return max(count for count in range(1, limit + 1) if shard_size % count == 0)

    @property
    def micro_batch_shape(self) -> tuple[int, int]:
        """The number of micro-batches, and the number of examples in each over all devices."""
        micro_batch_size = self.examples_per_device * count_batch_shards(self.mesh)
        return self.batch_size // micro_batch_size, micro_batch_size

    @property
    def local_indices(self) -> list[int]:
        """The indices in the global batch of the examples on this host's devices."""
        shard_indices = get_batch_sharding(self.mesh).addressable_devices_indices_map(self.micro_batch_shape).values()
        columns = sorted(
            {column for index in shard_indices if index for column in range(self.micro_batch_shape[1])[index[1]]}
        )
        return np.arange(self.batch_size).reshape(self.micro_batch_shape)[:, columns].ravel().tolist()

    def shard_batch(self, local_batch: HostBatch) -> Batch:
        """Returns the global batch. `local_batch` contains this host's examples, in the order of `local_indices`."""
        sharding, micro_batch_count = get_batch_sharding(self.mesh), self.micro_batch_shape[0]

        def shard_array(array: np.ndarray) -> jax.Array:
            micro_batches = array.reshape(micro_batch_count, len(array) // micro_batch_count, *array.shape[1:])
            return jax.make_array_from_process_local_data(
                sharding, micro_batches, (*self.micro_batch_shape, *array.shape[1:])
            )

        return {key: shard_array(array) for key, array in local_batch.items()}

    def make_abstract_batch(self, shapes: Shapes, dtypes: Mapping[str, Any]) -> dict[str, jax.ShapeDtypeStruct]:
        """Returns the specs of a global batch of examples that have the given `shapes` and `dtypes`."""
        sharding = get_batch_sharding(self.mesh)
        return {
            key: jax.ShapeDtypeStruct((*self.micro_batch_shape, *shapes[key]), dtypes[key], sharding=sharding)
            for key in dtypes
        }


def pad_to_global_shape(local_batch: HostBatch) -> HostBatch:
    """Pads each array to its largest shape on any host, for data whose shapes are not known in advance."""
    max_sizes = iter(distributed.all_reduce_max([size for array in local_batch.values() for size in array.shape[1:]]))
    padded_batch = {}
    for key, array in local_batch.items():
        pad_widths = [(0, 0), *((0, next(max_sizes) - size) for size in array.shape[1:])]
        padded_batch[key] = np.pad(array, pad_widths) if np.any(pad_widths) else array
    return padded_batch


class TrainState(flax.struct.PyTreeNode):
    """The state that a stage carries between steps, besides the parameters, which outlive the stage.

    Attributes:
        opt_state: the optax state.
        memory: the method's recurrent memory, as arrays [batch, ...]; empty for a method without one.
    """

    opt_state: optax.OptState
    memory: dict[str, Any]


def compute_stage_losses(method: Method, stage: Stage, params: FlatParams, micro_batch: Batch) -> tuple[Losses, Batch]:
    """Returns the losses of `micro_batch` and its updated memory. A batch without memory gets the initial memory."""
    policy = drop_reference_params(params)
    nested_policy = unflatten_dict(policy, sep="/")
    inputs = ModelInputs.from_batch(micro_batch, init_batch_memory(method, len(micro_batch["tokens"])))
    if stage.grpo:
        reference = {path: params.get(REFERENCE_PREFIX + path, leaf) for path, leaf in policy.items()}
        nested_reference = unflatten_dict(reference, sep="/")
        return compute_grpo_losses(method, nested_policy, nested_reference, inputs, stage.grpo), inputs.memory
    if inputs.memory and isinstance(method, SupportsMemory):
        return method.compute_losses_and_memory(nested_policy, inputs, stage.losses)
    return method.compute_losses(nested_policy, inputs, stage.losses), {}


def _compute_losses(method: Method, stage: Stage, params: FlatParams, micro_batch: Batch) -> Losses:
    return compute_stage_losses(method, stage, params, micro_batch)[0]


def _add_total_loss(stage: Stage, losses: Metrics) -> Metrics:
    return {"loss": jnp.asarray(sum(weight * losses[name] for name, weight in stage.losses.items()))} | losses


def compute_mean_losses(method: Method, stage: Stage, params: FlatParams, batch: Batch) -> Metrics:
    """Returns each loss's mean over `batch` [micro-batches, examples, ...], and their weighted sum as "loss".

    The mean of a loss whose total weight is 0 is NaN.
    """
    losses = jax.lax.map(functools.partial(_compute_losses, method, stage, params), batch)
    means = {
        name: jnp.where(weight.sum() > 0, total.sum() / jnp.maximum(weight.sum(), 1), jnp.nan)
        for name, (total, weight) in losses.items()
    }
    return _add_total_loss(stage, means)


def compute_gradients(
    method: Method,
    stage: Stage,
    trainable: FlatParams,
    frozen: FlatParams,
    batch: Batch,
    seed: jax.Array | int = 0,
    shard_gradients: Callable[[FlatParams], FlatParams] = lambda grads: grads,
) -> tuple[tuple[FlatParams, Metrics], Batch]:
    """Accumulates the gradient of `compute_mean_losses` over the micro-batches of `batch`.

    Args:
        seed: seeds the stochastic rounding of bf16 gradients.
        shard_gradients: constrains gradients to the shardings of their parameters.

    Returns:
        ((gradients, mean losses), the updated memory of every example).
    """

    def compute_loss_weights(micro_batch: Batch) -> Metrics:
        losses = _compute_losses(method, stage, trainable | frozen, micro_batch)
        return {name: weight for name, (_, weight) in losses.items()}

    # Loss weights depend only on the data, so XLA eliminates the model from this computation. Dividing by their
    # totals makes the sum over micro-batches exactly equal to one large batch.
    weights = jax.lax.map(compute_loss_weights, batch)
    total_weights = {name: jnp.maximum(weight.sum(), 1) for name, weight in weights.items()}

    def compute_partial_loss(trainable: FlatParams, micro_batch: Batch) -> tuple[jax.Array, tuple[Metrics, Batch]]:
        losses, memory = compute_stage_losses(method, stage, trainable | frozen, micro_batch)
        metrics = _add_total_loss(stage, {name: total / total_weights[name] for name, (total, _) in losses.items()})
        return metrics["loss"], (metrics, memory)

    def compute_partial_gradients(micro_batch: Batch) -> tuple[tuple[FlatParams, Metrics], Batch]:
        grads, (metrics, memory) = jax.grad(compute_partial_loss, has_aux=True)(trainable, micro_batch)
        return (shard_gradients(grads), metrics), memory

    def accumulate_gradients(sums: Any, inputs: tuple[Batch, jax.Array]) -> tuple[Any, Batch]:
        micro_batch, rounding_seed = inputs
        terms, memory = compute_partial_gradients(micro_batch)
        return downcast_stochastically(
            optax.tree.add(upcast_to_float32(sums), upcast_to_float32(terms)), sums, rounding_seed
        ), memory

    micro_batch_count = len(batch["tokens"])
    if micro_batch_count == 1:
        return compute_partial_gradients(jax.tree.map(lambda x: x[0], batch))
    zero_grads = shard_gradients(jax.tree.map(jnp.zeros_like, trainable))
    zero_metrics = dict.fromkeys(["loss", *total_weights], jnp.float32(0))
    rounding_seeds = hash_uint32(seed + jnp.arange(1, micro_batch_count + 1, dtype=jnp.uint32))
    return jax.lax.scan(accumulate_gradients, (zero_grads, zero_metrics), (batch, rounding_seeds))


class TrainStep:
    """The jitted training step of one stage on a mesh. It is built from the parameters' shapes and needs no weights.

    Attributes:
        trainable, frozen, state: the step's inputs as sharded `jax.ShapeDtypeStruct`s.
    """

    def __init__(self, method: Method, stage: Stage, config: ConfigDict, mesh: Mesh, params: Any) -> None:
        self.method, self.stage, self.mesh, self._seed = method, stage, mesh, config.seed
        self._optimizer = make_optimizer(stage, config.optimizer)
        self.trainable, self.frozen = stage.split_params(make_sharded_specs(mesh, params))
        state_shapes = jax.eval_shape(self._create_state, params)
        self.state = TrainState(
            opt_state=make_sharded_specs(mesh, state_shapes.opt_state),
            memory={
                name: jax.ShapeDtypeStruct(spec.shape, spec.dtype, sharding=get_memory_sharding(mesh))
                for name, spec in state_shapes.memory.items()
            },
        )
        self._param_shardings, self._state_shardings = jax.tree.map(
            lambda spec: spec.sharding, (self.trainable, self.state)
        )
        self.jitted = jax.jit(
            self._run_step,
            donate_argnums=(0, 1),
            out_shardings=(self._param_shardings, self._state_shardings, None),
            compiler_options=CUBLAS_COMPILER_OPTIONS,
        )
        self._compute_mean_losses = jax.jit(functools.partial(compute_mean_losses, method, stage))

    def create_initial_state(self, params: FlatParams) -> TrainState:
        """Returns the sharded state at the start of the stage."""
        return jax.jit(self._create_state, out_shardings=self._state_shardings)(params)

    def __call__(
        self, trainable: FlatParams, state: TrainState, frozen: FlatParams, batch: Batch, step: int
    ) -> tuple[FlatParams, TrainState, Metrics]:
        """Donates `trainable` and `state`. If the metric "skipped" is true, only the step counters have changed."""
        with jax.set_mesh(self.mesh):
            return self.jitted(trainable, state, frozen, batch, np.uint32(step))

    def trace(self, batch: Any) -> jax.stages.Traced:
        """Traces the step for the specs in `batch`, for ahead-of-time compilation."""
        with jax.set_mesh(self.mesh):
            return self.jitted.trace(self.trainable, self.state, self.frozen, batch, np.uint32(0))

    def compute_validation_losses(self, params: FlatParams, batch: Batch) -> Metrics:
        with jax.set_mesh(self.mesh):
            return self._compute_mean_losses(params, batch)

    def _create_state(self, params: FlatParams) -> TrainState:
        return TrainState(self._optimizer.init(params), init_batch_memory(self.method, self.stage.batch_size))

    def _run_step(
        self, trainable: FlatParams, state: TrainState, frozen: FlatParams, batch: Batch, step: jax.Array
    ) -> tuple[FlatParams, TrainState, Metrics]:
        seed = hash_uint32(hash_uint32(step) + np.uint32(self._seed))
        shard_gradients = functools.partial(jax.lax.with_sharding_constraint, shardings=self._param_shardings)
        batch_shape = batch["tokens"].shape[:2]
        batch = {**batch, **{name: x.reshape(*batch_shape, *x.shape[1:]) for name, x in state.memory.items()}}
        (grads, metrics), new_memory = compute_gradients(
            self.method, self.stage, trainable, frozen, batch, seed, shard_gradients
        )
        grad_norm = optax.tree.norm(upcast_to_float32(grads))
        finite = jnp.isfinite(metrics["loss"]) & jnp.isfinite(grad_norm)
        # Frozen parameters are not differentiated. Their zero gradients complete the tree, and XLA eliminates them.
        params_float32, all_grads = (
            upcast_to_float32(trainable),
            upcast_to_float32(grads) | optax.tree.zeros_like(frozen),
        )
        updates: Any
        updates, opt_state = self._optimizer.update(
            all_grads, state.opt_state, params_float32 | frozen, seed=seed, finite=finite
        )
        new_params = {path: leaf + updates[path] for path, leaf in params_float32.items()}
        trainable = commit_if_finite(new_params, trainable, seed, finite)
        memory = {
            name: jnp.where(finite, new_memory[name].reshape(old.shape), old).astype(old.dtype)
            for name, old in state.memory.items()
        }
        return trainable, TrainState(opt_state, memory), metrics | {"grad_norm": grad_norm, "skipped": ~finite}
