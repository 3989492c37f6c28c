"""OneDrive's temporal memory: the top queries of the last few frames, and the ego vehicle's past status.

Everything is stored in the newest frame's ego coordinates, newest first, and no gradient flows through it. Each queue
stores one frame more than is read, so that repeating the newest frame gives the same result as its first pass.
"""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from latentvla_jax.data.batch import Arrays
from latentvla_jax.layers.linear import einsum
from latentvla_jax.layers.sharding import gather_positions
from latentvla_jax.methods.model_inputs import Batch, ModelInputs
from latentvla_jax.methods.onedrive.settings import PAST_FRAME_COUNT, STATUS_SIZE, OneDriveSettings, PerceptionTask

MAX_GAP_SECONDS = 2.0  # A longer gap between frames resets the memory.
_STORED_PREFIX = "memory_"
_FRAME_METADATA = ("drive", "orientation", "place")

MemoryQueues = dict[str, jax.Array]


class MemoryQueries(NamedTuple):
    """A task's queries from earlier frames, each [batch, slots, ...]. `motion` is its frame's age and pose."""

    states: jax.Array
    points: jax.Array
    motion: jax.Array
    is_filled: jax.Array


def make_initial_memory(settings: OneDriveSettings, hidden_size: int) -> Arrays:
    if not settings.memory_frames:
        return {}
    frame_count, query_count = settings.memory_frames + 1, settings.remembered
    shapes: dict[str, tuple] = {"orientation": (3, 3), "place": (2, 4), "statuses": (PAST_FRAME_COUNT + 1, STATUS_SIZE)}
    shapes |= {"ages": (frame_count,), "poses": (frame_count, 4, 4)}  # An empty frame's pose is all zeros.
    for task in settings.tasks:
        shapes[f"{task.name}_states"] = (frame_count, query_count, hidden_size)
        shapes[f"{task.name}_points"] = (frame_count, query_count, task.point_count, 3)
    arrays = {name: np.zeros(shape, np.float32) for name, shape in shapes.items()} | {"drive": np.zeros((), np.int32)}
    return {_STORED_PREFIX + name: array for name, array in arrays.items()}


def read_memory(inputs: ModelInputs) -> MemoryQueues:
    """Returns the earlier frames in the current frame's coordinates. It is zero where an example starts a sequence."""
    current = inputs.extras
    stored = {name.removeprefix(_STORED_PREFIX): array for name, array in inputs.memory.items()}
    displacement = (stored["place"] - current["place"]).sum(1)
    gap = -displacement[:, 3]
    is_continued = (
        (current["drive"] != 0) & (current["drive"] == stored["drive"]) & (gap >= 0) & (gap <= MAX_GAP_SECONDS)
    )
    # From the previous frame's coordinates to the current frame's.
    previous_pose = jnp.concatenate([stored["orientation"], displacement[:, :3, None]], -1)
    affine = einsum("bji,bjk->bik", current["orientation"], previous_pose)
    transform = jnp.concatenate([affine, jnp.broadcast_to(jnp.eye(4)[3], (len(affine), 1, 4))], axis=1)
    stored |= {"ages": stored["ages"] + gap[:, None], "poses": einsum("bij,bfjk->bfik", transform, stored["poses"])}
    for name in [name for name in stored if name.endswith("_points")]:
        stored[name] = einsum("bij,bfkpj->bfkpi", affine[..., :3], stored[name]) + affine[:, None, None, None, :, 3]
    queues = {
        name: _select_by_example(gap == 0, queue[:, 1:], queue[:, :-1])
        for name, queue in stored.items()
        if name not in _FRAME_METADATA
    }
    return {name: _select_by_example(is_continued, queue, 0) for name, queue in queues.items()}


def _select_by_example(condition: jax.Array, if_true: jax.Array, if_false: jax.Array | int) -> jax.Array:
    return jnp.where(condition.reshape(-1, *[1] * (if_true.ndim - 1)), if_true, if_false)


def get_memory_queries(queues: MemoryQueues, task: PerceptionTask) -> MemoryQueries:
    states, points = queues[f"{task.name}_states"], queues[f"{task.name}_points"]
    is_filled = queues["poses"][..., 3, 3] > 0
    poses = jnp.where(is_filled[..., None, None], queues["poses"], jnp.eye(4))
    ages = (queues["ages"] * is_filled)[..., None]
    motion = jnp.concatenate([ages, poses[..., :3, :].reshape(*is_filled.shape, -1)], -1)
    points = jnp.where(is_filled[..., None, None, None], points, 0)
    states, points = (x.reshape(len(x), -1, *x.shape[3:]) for x in (states, points))
    motion, is_filled = (jnp.repeat(x, states.shape[1] // x.shape[1], axis=1) for x in (motion, is_filled))
    return MemoryQueries(states, points, motion, is_filled)


def update_memory(
    queues: MemoryQueues, current: Batch, predictions: Mapping[str, tuple[jax.Array, jax.Array, jax.Array]]
) -> Batch:
    """Returns the memory after the `current` frame. `predictions` has each task's (scores, states, points)."""
    batch_size = len(current["drive"])
    newest = {"ages": jnp.zeros(batch_size), "poses": jnp.broadcast_to(jnp.eye(4), (batch_size, 4, 4))}
    newest["statuses"] = current.get("status", jnp.zeros((batch_size, STATUS_SIZE)))
    for task_name, (scores, states, points) in predictions.items():
        _, indices = jax.lax.top_k(scores, queues[f"{task_name}_states"].shape[2])
        newest |= {
            f"{task_name}_states": gather_positions(states, indices),
            f"{task_name}_points": gather_positions(points, indices),
        }
    updated = {name: jnp.concatenate([x[:, None].astype(jnp.float32), queues[name]], 1) for name, x in newest.items()}
    updated |= {name: current[name] for name in _FRAME_METADATA}
    return jax.lax.stop_gradient({_STORED_PREFIX + name: array for name, array in updated.items()})
