"""The at-fault collision (NC) and time-to-collision (TTC) metrics.

Both process an object's contacts in order, and ignore the object permanently after a contact that is not the ego's
fault. Therefore only the first contact with each object affects the score.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from latentvla_jax.driving.pdm.chunking import (
    LazyGather,
    compute_bounds,
    concatenate_columns,
    find_overlapping_bounds,
    map_in_chunks,
    reduce_segments,
)
from latentvla_jax.driving.pdm.metrics import MapOccupancyFlags, OrientedBox, SceneGroups, compute_swept_bounds
from latentvla_jax.driving.pdm.scene import AXLE_TO_CENTER, DT, OBJECT_STEPS, STEPS, STOPPED_SPEED
from latentvla_jax.driving.pdm.simulator import Rollouts
from latentvla_jax.driving.scene import EGO_FRONT

_MIN_TTC_SPEED = 0.005
_LOOKAHEAD_STEPS = (0, 3, 6, 9)  # Future steps at which TTC is tested.
_OBJECT_CHUNK_SIZE = 256


def compute_collision_scores(
    groups: SceneGroups, rollouts: Rollouts, occupancy: MapOccupancyFlags, extended: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Returns NC [N] and TTC [N]."""
    bounds = compute_swept_bounds(rollouts.frames, rollouts.speed * _LOOKAHEAD_STEPS[-1] * DT)
    steps = STEPS if extended else OBJECT_STEPS
    scene_columns, count = [], 0
    for scene, span in groups:
        poses, sizes = scene.object_poses[:, :steps], scene.object_sizes
        rollout, object_index = find_overlapping_bounds(bounds[span], compute_bounds(poses, np.hypot(*sizes.T) / 2))
        object_arrays = poses, sizes, scene.object_is_stopped, scene.object_is_agent
        scene_columns.append((rollout + span.start, object_index + count, *object_arrays))
        count += len(poses)
    rollout, object_index, poses, sizes, is_stopped, is_agent = concatenate_columns(scene_columns)

    is_out_of_lane = occupancy.off_road | occupancy.in_multiple_lanes
    ego_arrays = rollouts.frames, rollouts.speed, is_out_of_lane, is_out_of_lane | occupancy.axle_in_intersection
    collides, violates_ttc = map_in_chunks(
        _detect_collisions_v2 if extended else _detect_collisions_v1,
        _OBJECT_CHUNK_SIZE,
        *(LazyGather(table, rollout) for table in ego_arrays),
        *(LazyGather(table, object_index) for table in (poses, sizes, is_stopped)),
    )
    penalties = collides * np.where(is_agent[object_index], 1.0, 0.5), violates_ttc.astype(float)
    no_collision, time_to_collision = (
        1 - reduce_segments(np.maximum, penalty, rollout, len(bounds)) for penalty in penalties
    )
    return no_collision, time_to_collision


def _is_within_30_degrees(forward: jax.Array, left: jax.Array) -> jax.Array:
    return forward > np.sqrt(3) * abs(left)


def _is_first_contact_at_fault(contacts: list[jax.Array], faults: list[jax.Array]) -> jax.Array:
    """Returns whether [R] the first of `contacts`, each [R, T], is at fault.

    They are ordered by step, then by index.
    """
    no_contact_rank = 2 * STEPS * len(contacts) + 1
    ranks = [
        # The lowest bit preserves the fault flag through the minimum.
        jnp.where(contact, 2 * (jnp.arange(contact.shape[1]) * len(contacts) + index) + ~fault, no_contact_rank)
        for index, (contact, fault) in enumerate(zip(contacts, faults, strict=True))
    ]
    return functools.reduce(jnp.minimum, ranks).min(axis=1) % 2 == 0


def _detect_collisions(
    frames: jax.Array,
    speed: jax.Array,
    is_out_of_lane: jax.Array,
    side_contact_is_fault: jax.Array,
    poses: jax.Array,
    sizes: jax.Array,
    is_stopped: jax.Array,
    *,
    extended: bool,
) -> tuple[jax.Array, jax.Array]:
    """Returns whether [R] each pair of a rollout and an object violates NC, and whether it violates TTC."""
    x, y, heading = poses.transpose(2, 0, 1)
    # The barrier prevents XLA from recomputing the sines and cosines at each use.
    track = (x, y, *jax.lax.optimization_barrier((jnp.cos(heading), jnp.sin(heading))))

    def get_relative_box(step_offset: int, steps: int) -> OrientedBox:
        box: Any = (values[:, step_offset : step_offset + steps] for values in track)
        return OrientedBox(*box, *sizes.T[..., None] / 2).to_ego_frame(frames.swapaxes(0, 1)[..., :steps])

    current_box = get_relative_box(0, STEPS)
    is_behind = _is_within_30_degrees(-current_box.x, current_box.y)
    touches_bumper = current_box.intersects_ego(EGO_FRONT, half_length=0.0)
    fault = (speed > STOPPED_SPEED) & (is_stopped[:, None] | (~is_behind & (touches_bumper | is_out_of_lane)))
    collides = _is_first_contact_at_fault([current_box.intersects_ego()], [fault])

    steps = poses.shape[1] - _LOOKAHEAD_STEPS[-1]
    speed, side_contact_is_fault, contacts, faults = speed[:, :steps], side_contact_is_fault[:, :steps], [], []
    for step_offset in _LOOKAHEAD_STEPS:
        box = get_relative_box(step_offset, steps)
        contacts.append((speed >= _MIN_TTC_SPEED) & box.intersects_ego(AXLE_TO_CENTER + speed * step_offset * DT))
        faults.append(
            _is_within_30_degrees(box.x, box.y) | (side_contact_is_fault & ~_is_within_30_degrees(-box.x, box.y))
        )
    # v2's log replay removes objects that overlap the ego at step 0.
    is_scored = ~current_box.intersects_ego()[:, 0] if extended else True
    return is_scored & collides, is_scored & _is_first_contact_at_fault(contacts, faults)


_detect_collisions_v1 = jax.jit(functools.partial(_detect_collisions, extended=False))
_detect_collisions_v2 = jax.jit(functools.partial(_detect_collisions, extended=True))
