"""The names under which checkpoints store a `TrainState`."""

import jax
import numpy as np
import optax
import pytest
from etils import epath

from latentvla_jax.layers.sharding import get_memory_sharding, make_mesh, make_sharded_specs
from latentvla_jax.training.checkpointing import CheckpointManager, read_checkpoint, restore_train_state
from latentvla_jax.training.optimizer import make_optimizer
from latentvla_jax.training.stages import Stage
from latentvla_jax.training.train_step import TrainState
from tests.fixtures.tiny_models import load_smoke_config


@pytest.mark.parametrize(("memory", "prefix"), [({}, ""), ({"states": np.arange(32.0).reshape(4, 8)}, "0.")])
def test_train_state_round_trips_with_format_1_names(memory, prefix, tmp_path):
    mesh = make_mesh((1, 4, 1), devices=jax.devices()[:4])
    params = {"head/weight": jax.numpy.ones((4, 4))}
    stage = Stage("head", range(2), 4, frozenset(params), {}, optax.linear_schedule(1.0, 0.0, 2))
    state = TrainState(make_optimizer(stage, load_smoke_config().optimizer).init(params), jax.device_put(memory))
    with CheckpointManager(epath.Path(tmp_path)) as checkpoints:
        checkpoints.save(1, {}, params, state)
    checkpoint = read_checkpoint(epath.Path(tmp_path), 1, mesh)
    counter_names = {f"{prefix}inner_states.train.inner_state.1.{index}.count" for index in (0, 2)}
    memory_names = {f"memory.{name}" for name in memory}
    assert set(checkpoint.optimizer) == {"mu.head.weight", "nu.head.weight", *counter_names, *memory_names}

    memory_specs = {
        name: jax.ShapeDtypeStruct((4, 8), "float32", sharding=get_memory_sharding(mesh)) for name in memory
    }
    restored = restore_train_state(checkpoint, TrainState(make_sharded_specs(mesh, state.opt_state), memory_specs))
    jax.tree.map(np.testing.assert_array_equal, restored, state)
    assert [array.sharding.shard_shape(array.shape) for array in restored.memory.values()] == [(1, 8)] * len(memory)
