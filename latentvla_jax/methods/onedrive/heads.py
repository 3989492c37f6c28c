"""OneDrive's detection, lane and planning heads, with their matching and losses."""

import math
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

from latentvla_jax.driving.scene import COMMANDS, EGO_WIDTH, STEP_SECONDS
from latentvla_jax.layers.linear import Linear
from latentvla_jax.layers.sharding import gather_positions
from latentvla_jax.methods.base import Loss, Losses
from latentvla_jax.methods.model_inputs import Batch
from latentvla_jax.methods.onedrive.layers import MLP, PositionedStates, compute_sinusoidal_embedding, shift_points
from latentvla_jax.methods.onedrive.settings import (
    EGO_INPUT_SIZE,
    PAST_FRAME_COUNT,
    STATUS_SIZE,
    OneDriveSettings,
    PerceptionTask,
)
from latentvla_jax.models.decoder import DecoderConfig

# Hungarian matching of targets to predictions under `jit`, and the focal loss.

_MAX_MATCH_COST = 1e4
_FOCAL_ALPHA, _FOCAL_GAMMA = 0.25, 2.0


def solve_assignment(costs: jax.Array, count: jax.Array) -> jax.Array:
    """Assigns the first `count` rows of `costs` [targets, predictions] to distinct columns at minimum total cost.

    Returns:
        [targets], the index of each target's prediction, or `costs.shape[1]` for padding and unmatched targets.
    """
    target_count, prediction_count = costs.shape
    is_valid = (jnp.arange(target_count) < count)[:, None]
    # The Hungarian algorithm does not terminate on NaN costs.
    costs = jnp.clip(jnp.nan_to_num(jax.lax.stop_gradient(costs)), -_MAX_MATCH_COST, _MAX_MATCH_COST)
    costs = jnp.where(is_valid, costs - costs.min(where=is_valid, initial=_MAX_MATCH_COST), 0)
    # Each target has one dummy column. A padding row takes it immediately, whereas rows of equal costs would search
    # each other's columns. A valid target takes it only if no prediction remains.
    penalty = costs.max() + 1
    dummy_costs = jnp.where(jnp.eye(target_count, dtype=bool), jnp.where(is_valid, penalty, 0), 2 * penalty)
    rows, columns = optax.assignment.hungarian_algorithm(
        jnp.hstack([jnp.where(is_valid, costs, 2 * penalty), dummy_costs])
    )
    return jnp.zeros(target_count, jnp.int32).at[rows].set(jnp.minimum(columns, prediction_count))


def compute_focal_loss(logits: jax.Array, is_true: jax.Array | bool) -> jax.Array:
    """Returns the elementwise sigmoid focal loss."""
    labels = jnp.broadcast_to(is_true, logits.shape).astype(logits.dtype)
    return optax.sigmoid_focal_loss(logits, labels, alpha=_FOCAL_ALPHA, gamma=_FOCAL_GAMMA)


# OneDrive's queries, heads and losses, for detection, lanes and planning.

MAX_DETECTIONS = 300
PRIOR_LOGIT = math.log(0.01 / 0.99)  # An untrained query has a score of 0.01 for every class.
MIN_CLEARANCE = EGO_WIDTH / 2 + 0.5  # Meters from a waypoint to any box.
_MODE_FOCAL_WEIGHT = 0.5
_WAYPOINT_SCALES = np.array([10.0, 10.0, 1.0], np.float32)  # Of the head's x, y and heading.
_MAX_PLAN_LENGTH = 200.0  # Meters.


# Detection and lanes.


class DetectionOutput(NamedTuple):
    """`logits` [..., queries, classes] and regressed `values` [..., queries, n], which start with points in meters."""

    logits: jax.Array
    values: jax.Array

    def get_points(self, task: PerceptionTask) -> jax.Array:
        return self.values[..., : 3 * task.point_count].reshape(*self.values.shape[:-1], task.point_count, 3)


class DetectionHead(nn.Module):
    """The learned reference points of a task's queries, and the head that classifies and refines them."""

    task: PerceptionTask
    hidden_size: int
    settings: OneDriveSettings

    def setup(self) -> None:
        task, hidden_sizes = self.task, (self.hidden_size, self.hidden_size)
        self.classify = MLP((*hidden_sizes, task.class_count))
        self.regress = MLP((*hidden_sizes, len(task.loss_weights)))
        if task.point_count == 1:
            self.offsets = self.param("offsets", nn.initializers.zeros, (task.fresh_count, 3))
        else:
            self.instances = self.param("instances", nn.initializers.normal(1), (task.fresh_count, self.hidden_size))
            self.along = self.param("along", nn.initializers.normal(1), (task.point_count, self.hidden_size))
            self.to_point = Linear(3, True)

    def compute_reference_points(self, initial_points: jax.Array) -> jax.Array:
        """Returns the fresh queries' points [fresh queries, points, 3]: `initial_points` plus learned offsets."""
        is_polyline = self.task.point_count > 1
        offsets = self.to_point(self.instances[:, None] + self.along) if is_polyline else self.offsets[:, None]
        return shift_points(initial_points, self.settings.offset_scale * offsets, self.settings.reach)

    def __call__(self, states: jax.Array, reference_points: jax.Array) -> DetectionOutput:
        """Takes `states` [layers, batch, queries, hidden size] and `reference_points` [batch, queries, points, 3]."""
        offsets, attributes = jnp.split(self.regress(states), [3 * self.task.point_count], axis=-1)
        point_offsets = self.settings.offset_scale * offsets.reshape(*offsets.shape[:-1], -1, 3)
        points = shift_points(reference_points, point_offsets, self.settings.reach).reshape(offsets.shape)
        return DetectionOutput(self.classify(states) + PRIOR_LOGIT, jnp.concatenate([points, attributes], axis=-1))

    def init_params(self) -> None:
        """Uses every parameter."""
        points = self.compute_reference_points(jnp.zeros((self.task.fresh_count, self.task.point_count, 3)))
        self(jnp.zeros((self.task.fresh_count, self.hidden_size)), points)


def compute_set_loss(task: PerceptionTask, output: DetectionOutput, targets: Batch) -> Loss:
    """Returns the loss summed over the layers of `output` [layers, batch, ...], and the number of targets.

    Each layer's queries are matched to the targets separately.
    """

    def compute_example_loss(
        output: DetectionOutput, values: jax.Array, is_valid: jax.Array, labels: jax.Array, count: jax.Array
    ) -> jax.Array:
        # The cost of assigning a target's class to a query, relative to assigning it the background.
        class_costs = (
            task.focal_weight
            * (compute_focal_loss(output.logits, True) - compute_focal_loss(output.logits, False)).T[labels]
        )
        pair_errors = jnp.abs(values[:, None] - output.values) * is_valid[:, None]
        query_indices = solve_assignment(class_costs + (pair_errors * jnp.array(task.cost_weights)).sum(-1), count)
        is_positive = jnp.zeros(output.logits.shape, bool).at[query_indices, labels].set(True, mode="drop")
        errors = jnp.abs(values - output.values.at[query_indices].get(mode="clip")) * is_valid
        regression_loss = (errors * jnp.array(task.loss_weights) * (query_indices < task.query_count)[:, None]).sum()
        return task.focal_weight * compute_focal_loss(output.logits, is_positive).sum() + regression_loss

    arrays = [targets[f"{task.name}_{name}"] for name in ("values", "is_valid", "labels", "count")]
    sums = jax.vmap(lambda layer_output: jax.vmap(compute_example_loss)(layer_output, *arrays))(output)
    return jnp.where(targets[f"{task.name}_is_annotated"], sums, 0).sum(), targets[f"{task.name}_count"].sum()


def select_detections(task: PerceptionTask, output: DetectionOutput) -> dict[str, jax.Array]:
    """Returns the highest-scoring (query, class) pairs of `output` [batch, ...], without non-maximum suppression."""
    scores = jax.nn.sigmoid(output.logits).reshape(len(output.logits), -1)
    scores, indices = jax.lax.top_k(scores, min(MAX_DETECTIONS, task.query_count))
    if task.point_count > 1:
        return {"lanes": gather_positions(output.get_points(task), indices), "lane_scores": scores}
    values = gather_positions(output.values, indices // task.class_count)
    centers, log_sizes, sines, cosines, velocities = jnp.split(values, [3, 6, 7, 8], -1)
    boxes = jnp.concatenate([centers, jnp.exp(jnp.clip(log_sizes, -5, 5)), jnp.arctan2(sines, cosines)], axis=-1)
    return {"boxes": boxes, "velocities": velocities, "labels": indices % task.class_count, "scores": scores}


# Planning.


class PlanHeadOutput(NamedTuple):
    """The command's `modes` [..., modes, steps, dims], their `logits` [..., modes], and reconstructed ego inputs."""

    modes: jax.Array
    logits: jax.Array
    ego_inputs: jax.Array


def build_ego_inputs(arrays: Batch, past_statuses: jax.Array | None) -> jax.Array:
    """Returns [batch, EGO_INPUT_SIZE]."""
    batch_size = len(arrays["status"])
    if past_statuses is None:
        past_statuses = jnp.zeros((batch_size, PAST_FRAME_COUNT, STATUS_SIZE))
    inputs = arrays["status"], past_statuses, arrays["past_poses"]
    return jnp.concatenate([x.reshape(batch_size, -1) for x in inputs], axis=-1)


class PlanHead(nn.Module):
    """The ego token, one planning token for each command, anchor and step, and the head on their states."""

    config: DecoderConfig
    anchor_count: int
    waypoint_shape: tuple[int, ...]

    def setup(self) -> None:
        hidden_size, (step_count, dims) = self.config.hidden_size, self.waypoint_shape
        self.ego_mlp, self.anchor_mlp = MLP((hidden_size, hidden_size)), MLP((hidden_size, hidden_size))
        self.steps = self.param("steps", nn.initializers.normal(1), (step_count, hidden_size))
        self.index_mlp = MLP((hidden_size, self.config.num_heads * self.config.head_dim))
        self.head, self.rebuild = MLP((hidden_size, hidden_size, dims + 1)), MLP((hidden_size, EGO_INPUT_SIZE))

    def make_tokens(self, ego_inputs: jax.Array, anchors: jax.Array) -> PositionedStates:
        """Takes `ego_inputs` [batch, EGO_INPUT_SIZE] and `anchors` [commands, anchors, steps, 2]."""
        batch_size = len(ego_inputs)
        queries = self.anchor_mlp(compute_sinusoidal_embedding(anchors[:, :, -1:], _MAX_PLAN_LENGTH)) + self.steps
        queries = jnp.broadcast_to(queries, (batch_size, *queries.shape)).reshape(
            batch_size, -1, self.config.hidden_size
        )
        states = jnp.concatenate([self.ego_mlp(ego_inputs)[:, None], queries], axis=1)
        token_count = states.shape[1]
        embeddings = self.index_mlp(compute_sinusoidal_embedding(jnp.arange(token_count)[:, None], 2 * token_count))
        return PositionedStates(states, jnp.broadcast_to(embeddings, (batch_size, *embeddings.shape)))

    def __call__(self, input_states: jax.Array, layer_states: jax.Array, commands: jax.Array) -> PlanHeadOutput:
        """Takes the tokens' inputs [batch, tokens, hidden size] and each layer's outputs [layers, batch, ...]."""
        states, (step_count, dims) = input_states + layer_states, self.waypoint_shape
        command_states = jax.vmap(lambda layer: select_command_tokens(layer, commands, step_count))(states)
        outputs = self.head(command_states + states[:, :, :1, None])
        modes, logits = outputs[..., :dims] * _WAYPOINT_SCALES[:dims], outputs[..., dims].mean(-1)
        return PlanHeadOutput(modes, logits, self.rebuild(layer_states[:, :, 0]))

    def init_params(self) -> None:
        """Uses every parameter."""
        anchors = jnp.zeros((len(COMMANDS), self.anchor_count, self.waypoint_shape[0], 2))
        states = self.make_tokens(jnp.zeros((1, EGO_INPUT_SIZE)), anchors).states
        self(states, states[None], jnp.zeros(1, int))


def select_command_tokens(tokens: jax.Array, commands: jax.Array, step_count: int) -> jax.Array:
    """[batch, tokens, ...] -> [batch, anchors, steps, ...], the planning tokens of each example's command."""
    return gather_positions(
        tokens[:, 1:].reshape(len(tokens), len(COMMANDS), -1, step_count, *tokens.shape[2:]), commands
    )


def compute_plan_losses(output: PlanHeadOutput, ego_inputs: jax.Array, targets: Batch) -> Losses:
    """Returns losses summed over the layers of `output` [layers, batch, ...]. Only the nearest mode is regressed."""
    errors = output.modes - targets["waypoints"][:, None]
    nearest_index = jnp.linalg.norm(jax.lax.stop_gradient(errors[..., :2]), axis=-1).mean(-1).argmin(-1)
    is_nearest = nearest_index[..., None] == jnp.arange(errors.shape[2])
    path = (output.modes[..., :2] * is_nearest[..., None, None]).sum(2)
    mode_losses = (
        _MODE_FOCAL_WEIGHT * compute_focal_loss(output.logits, is_nearest) + jnp.abs(errors).mean((-2, -1)) * is_nearest
    )
    terms = {
        "plan": mode_losses.sum(-1) + jnp.abs(output.ego_inputs - ego_inputs).mean(-1),
        "comfort": compute_comfort_loss(path),
    }
    if "obstacles" in targets:
        terms["collision"] = compute_collision_loss(path, targets["obstacles"])
    return {name: ((term * targets["has_plan"]).sum(), targets["has_plan"].sum()) for name, term in terms.items()}


def compute_comfort_loss(path: jax.Array) -> jax.Array:
    """Returns the mean absolute acceleration plus the mean absolute jerk of paths [..., steps, 2] from the origin."""
    from_origin = jnp.concatenate([jnp.zeros_like(path[..., :1, :]), path], axis=-2)
    derivatives = [jnp.abs(jnp.diff(from_origin, order, axis=-2)) / STEP_SECONDS**order for order in (2, 3)]
    return jnp.stack([values.sum((-2, -1)) / max(values.shape[-2], 1) for values in derivatives]).sum(0)


def compute_collision_loss(path: jax.Array, obstacles: jax.Array) -> jax.Array:
    """Returns the mean violation of `MIN_CLEARANCE` by paths [..., batch, steps, 2] near [batch, agents, steps, 7]."""
    x, y = jnp.moveaxis(path[..., None, :, :] - obstacles[..., :2], -1, 0)
    cos, sin = jnp.cos(obstacles[..., 6]), jnp.sin(obstacles[..., 6])
    margins = jnp.abs(jnp.stack([cos * x + sin * y, cos * y - sin * x], axis=-1)) - obstacles[..., 3:5] / 2
    signed_distances = jnp.sqrt(jnp.square(jax.nn.relu(margins)).sum(-1) + 1e-12) + jnp.minimum(margins.max(-1), 0)
    return (jax.nn.relu(MIN_CLEARANCE - signed_distances) * (obstacles[..., 3] > 0)).sum(-2).mean(-1)
