"""OneDrive's forward pass over images, queries and text: the mixed layers and heads, then the remaining layers."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from latentvla_jax.data.batch import Arrays
from latentvla_jax.layers.linear import Params, einsum
from latentvla_jax.layers.sharding import gather_positions
from latentvla_jax.methods.model_inputs import Batch, ModelInputs
from latentvla_jax.methods.onedrive.heads import (
    DetectionOutput,
    PlanHeadOutput,
    build_ego_inputs,
    select_command_tokens,
    select_detections,
)
from latentvla_jax.methods.onedrive.layers import (
    QUERY_ATTENTION,
    MixedLayerOutput,
    PositionedStates,
    QueryLayout,
    bind_mixed_layers,
    compute_token_rays,
)
from latentvla_jax.methods.onedrive.memory import MemoryQueues, get_memory_queries, read_memory, update_memory
from latentvla_jax.methods.onedrive.settings import OneDriveSettings, PerceptionTask
from latentvla_jax.models import vision
from latentvla_jax.models.decoder import (
    Decoder,
    DecoderOutput,
    SharedLayerInputs,
    compute_decoder_rope,
    run_decoder_layers,
)
from latentvla_jax.models.vision import ImageFeatures

POSITION_EMBEDDER = "position_codes"
"""The name of the `PositionEmbedder` component."""


@dataclasses.dataclass(frozen=True, eq=False)
class ImageLayout:
    """The positions of the images in the sequence, which are the same for every sample.

    Attributes:
        length: the number of tokens up to and including the last image's end marker.
        positions: [views, tokens], the position of each image token.
        token_centers, token_grid: the `ChatProcessor`'s results for one view.
    """

    length: int
    positions: np.ndarray
    token_centers: np.ndarray
    token_grid: np.ndarray


class Queries(NamedTuple):
    """The tokens that are inserted between the images and the text.

    Attributes:
        groups: each task's tokens, then the plan's.
        reference_points: each task's [batch, queries, points, 3].
        memory_tokens: each task's tokens from earlier frames, which only the attention between queries uses.
        ego_inputs: [batch, EGO_INPUT_SIZE], or None without planning.
    """

    groups: dict[str, PositionedStates]
    reference_points: dict[str, jax.Array]
    memory_tokens: dict[str, PositionedStates]
    ego_inputs: Any


class DecoderInputs(NamedTuple):
    """The arguments of `Decoder.compute_hidden_states`."""

    x: jax.Array
    positions: jax.Array
    deepstack_features: Sequence[jax.Array]
    position_embedding: jax.Array | None


class MixedLayersOutput(NamedTuple):
    """The result of the mixed layers.

    Attributes:
        decoder_inputs: the inputs of the remaining layers.
        detections, plan: the heads' outputs [layers, batch, ...], from every mixed layer or only from the last.
        memory: the memory for the next frame.
    """

    decoder_inputs: DecoderInputs
    query_layout: QueryLayout
    layer_outputs: list[MixedLayerOutput]
    detections: dict[str, DetectionOutput]
    plan: PlanHeadOutput | None
    ego_inputs: Any
    memory: Batch


class OneDriveLatents(NamedTuple):
    """Everything that the mixed layers predict for one frame, as arrays [batch, ...].

    Attributes:
        query_states: [batch, queries, hidden size], after the last mixed layer.
    """

    perception: Batch
    memory: Batch
    query_states: jax.Array


def get_ffn_name(group: str) -> str:
    """Returns the name of the component with the feed-forward layers of a group of queries."""
    return f"{group}_ffn"


@dataclasses.dataclass(frozen=True, eq=False)
class OneDriveNetwork:
    """The forward pass. `modules` has the position embedder and the heads, by component name."""

    settings: OneDriveSettings
    decoder: Decoder
    modules: dict[str, Any]
    image_layout: ImageLayout
    assets: Arrays

    def run_mixed_layers(
        self, params: Params, inputs: ModelInputs, features: ImageFeatures, with_text: bool, all_layers: bool = False
    ) -> MixedLayersOutput:
        """Of `params["decoder"]`, only the embedding and the mixed layers are used.

        Args:
            with_text: also run the text after the queries.
            all_layers: apply the heads after every mixed layer, as training does.
        """
        settings, config, layer_count = self.settings, self.decoder.config, self.settings.mixed_layers
        modules = {name: module.bind({"params": params[name]}) for name, module in self.modules.items()}
        queues = read_memory(inputs) if settings.memory_frames else {}
        queries = make_queries(settings, modules, self.assets, inputs, queues)
        layout, embedder = make_query_layout(settings, self.image_layout, queries), modules.get(POSITION_EMBEDDER)

        length = None if with_text else self.image_layout.length
        tokens, is_image, positions = (x[:, :length] for x in (inputs.tokens, inputs.is_image, inputs.positions))
        x, deepstack = vision.embed_multimodal_inputs(self.decoder, params["decoder"], tokens, is_image, features)
        image_embedding = embed_image_positions(embedder, self.image_layout, inputs.extras) if embedder else None
        sequence = DecoderInputs(x, positions, deepstack, image_embedding)
        x, positions, deepstack_features, position_embedding = insert_queries(sequence, layout.start, queries)
        if embedder and settings.coded_inputs:
            x += embedder.project_to_inputs(position_embedding)

        memory_tokens = None
        if task_tokens := list(queries.memory_tokens.values()):
            memory_tokens = jax.tree.map(lambda *arrays: jnp.concatenate(arrays, axis=1).astype(x.dtype), *task_tokens)
        names = [*layout.spans, *([QUERY_ATTENTION] if layout.bidirectional_count else [])]
        layers = bind_mixed_layers(
            config, layout, layer_count, params["decoder"], {name: params[name] for name in names}
        )
        shared = (
            SharedLayerInputs(compute_decoder_rope(config, positions), position_embedding=position_embedding),
            memory_tokens,
        )
        x, layer_outputs = run_decoder_layers(
            layers, self.decoder.stack_config, x, shared, deepstack_features[:layer_count]
        )

        head_layers = layer_outputs if all_layers else layer_outputs[-1:]
        states = {
            name: jnp.stack([layer.states[get_ffn_name(name)] for layer in head_layers]) for name in queries.groups
        }
        detections = {name: modules[name](states[name], points) for name, points in queries.reference_points.items()}
        plan = None
        if settings.planning:
            plan = modules["plan"](queries.groups["plan"].states, states["plan"], _get_commands(inputs))
        memory: Batch = {}
        if queues:
            predictions = {
                task.name: (output.logits[-1].max(-1), states[task.name][-1], output.get_points(task)[-1])
                for task, output in zip(settings.tasks, detections.values(), strict=True)
            }
            memory = update_memory(queues, inputs.extras, predictions)
        decoder_inputs = DecoderInputs(x, positions, deepstack_features[layer_count:], position_embedding)
        return MixedLayersOutput(decoder_inputs, layout, layer_outputs, detections, plan, queries.ego_inputs, memory)

    def run_remaining_layers(self, params: Params, mixed: MixedLayersOutput) -> DecoderOutput:
        """Runs the other layers, in which queries are ordinary tokens. The cache includes the mixed layers."""
        x, positions, deepstack_features, position_embedding = mixed.decoder_inputs
        layers = slice(self.settings.mixed_layers, None)
        decoder = self.decoder.bind({"params": params["decoder"]})
        output = decoder.compute_hidden_states(
            x, positions, deepstack_features=deepstack_features, position_embedding=position_embedding, layers=layers
        )
        return output._replace(cache=(*(layer.new_kv_cache for layer in mixed.layer_outputs), *output.cache))

    def decode_predictions(self, mixed: MixedLayersOutput, inputs: ModelInputs) -> OneDriveLatents:
        get_last_layer = functools.partial(jax.tree.map, lambda x: x[-1])
        perception: dict[str, jax.Array] = {}
        for task in self.settings.tasks:
            perception |= select_detections(task, get_last_layer(mixed.detections[task.name]))
        if mixed.plan:
            modes, logits, _ = get_last_layer(mixed.plan)
            best_index = logits.argmax(-1)
            perception |= {
                "waypoints": gather_positions(modes, best_index),
                "modes": modes,
                "mode_scores": jax.nn.sigmoid(logits),
                "attention": self._compute_plan_attention(mixed.layer_outputs, _get_commands(inputs), best_index),
            }
        query_states = mixed.decoder_inputs.x[:, mixed.query_layout.start : mixed.query_layout.stop]
        return OneDriveLatents(perception, mixed.memory, query_states)

    def _compute_plan_attention(
        self, layers: list[MixedLayerOutput], commands: jax.Array, mode_index: jax.Array
    ) -> jax.Array:
        """Returns [batch, views, rows, columns]: the attention of the selected mode's tokens over the image tokens.

        It is the mean over steps, heads and layers. The weight of a thumbnail tile is omitted.
        """
        layout, step_count = self.image_layout, self.settings.waypoint_shape[0]
        is_image = np.isin(np.arange(layout.length), layout.positions)
        weights = []
        for layer in layers:
            q = gather_positions(
                select_command_tokens(layer.attention_queries[get_ffn_name("plan")], commands, step_count), mode_index
            )
            scores = einsum("bqhd,bhkd->bhqk", q, layer.new_kv_cache.keys[:, :, : layout.length]) * q.shape[-1] ** -0.5
            weights.append(jax.nn.softmax(scores, where=is_image).mean((1, 2)))
        return jnp.stack(weights).mean(0)[:, layout.positions[:, layout.token_grid]]


def _get_commands(inputs: ModelInputs) -> jax.Array:
    return inputs.extras["status"][:, 0].astype(jnp.int32)


def make_queries(
    settings: OneDriveSettings, modules: Mapping[str, Any], assets: Arrays, inputs: ModelInputs, queues: MemoryQueues
) -> Queries:
    """`modules` are bound to their parameters. `queues` is the result of `read_memory`, or empty."""
    queries = Queries({}, {}, {}, None)
    for task in settings.tasks:
        tokens, points = _make_task_tokens(task, modules, assets[f"{task.name}_points"], inputs, queues)
        queries.reference_points[task.name] = points
        queries.groups[task.name] = PositionedStates(*(x[:, : task.query_count] for x in tokens))
        if queues:
            queries.memory_tokens[task.name] = PositionedStates(*(x[:, task.query_count :] for x in tokens))
    if not settings.planning:
        return queries
    ego_inputs, anchors = build_ego_inputs(inputs.extras, queues.get("statuses")), assets["plan_anchors"]
    states, embeddings = modules["plan"].make_tokens(ego_inputs, jnp.asarray(anchors))
    if settings.depths and settings.bearing_strength:  # The ego token, at index 0, has no bearing.
        points = np.pad(anchors.reshape(1, -1, 1, 2), ((0, 0), (0, 0), (0, 0), (0, 1)))
        embeddings = embeddings.at[:, 1:].add(_embed_bearings(modules[POSITION_EMBEDDER], jnp.asarray(points), inputs))
    queries.groups["plan"] = PositionedStates(states, embeddings)
    return queries._replace(ego_inputs=ego_inputs)


def _make_task_tokens(
    task: PerceptionTask,
    modules: Mapping[str, Any],
    initial_points: np.ndarray,
    inputs: ModelInputs,
    queues: MemoryQueues,
) -> tuple[PositionedStates, Any]:
    """Returns the fresh queries followed by all memory tokens, and the reference points of those that are queries."""
    embedder, batch_size = modules[POSITION_EMBEDDER], inputs.batch_size
    points = modules[task.name].compute_reference_points(jnp.asarray(initial_points[: task.fresh_count]))
    points, embeddings = (jnp.broadcast_to(x, (batch_size, *x.shape)) for x in (points, embedder.embed_points(points)))
    states = jnp.zeros((batch_size, task.fresh_count, embedder.config.hidden_size))
    if queues:
        past = get_memory_queries(queues, task)
        padding = ((0, past.points.shape[1] - task.propagated_count), (0, 0), (0, 0))
        default_points = np.pad(initial_points[task.fresh_count :], padding)
        past_points = jnp.where(past.is_filled[..., None, None], past.points, default_points)
        pairs = (
            (states, past.states),
            (points, past_points),
            (embeddings, embedder.embed_points(past_points, past.motion)),
        )
        states, points, embeddings = (jnp.concatenate(pair, axis=1) for pair in pairs)
    return PositionedStates(states, embeddings + _embed_bearings(embedder, points, inputs)), points[
        :, : task.query_count
    ]


def _embed_bearings(embedder: Any, points: jax.Array, inputs: ModelInputs) -> jax.Array | float:
    """Embeds the bearings of `points` [batch, tokens, n, 3] from the mean camera position."""
    return embedder.embed_bearings(points.mean(-2) - inputs.extras["camera_positions"].mean(1, keepdims=True))


def make_query_layout(settings: OneDriveSettings, image_layout: ImageLayout, queries: Queries) -> QueryLayout:
    groups = tuple((get_ffn_name(name), tokens.states.shape[1]) for name, tokens in queries.groups.items())
    perception_query_count = sum(task.query_count for task in settings.tasks)
    return QueryLayout(image_layout.length, groups, perception_query_count, settings.query_residual)


def embed_image_positions(embedder: Any, image_layout: ImageLayout, cameras: Batch) -> jax.Array:
    """Returns [batch, image_layout.length, size], with zeros for the template tokens around the images."""
    rays = compute_token_rays(cameras["camera_rays"], image_layout.token_centers)
    embeddings = embedder.embed_rays(rays, cameras["camera_positions"])
    source_indices = np.zeros(image_layout.length, int)
    source_indices[image_layout.positions.ravel()] = 1 + np.arange(image_layout.positions.size)
    return jnp.pad(embeddings, ((0, 0), (1, 0), (0, 0)))[:, source_indices]


def insert_queries(sequence: DecoderInputs, start: int, queries: Queries) -> DecoderInputs:
    """Inserts `queries` at index `start`. The position embedding of `sequence` covers only the tokens before it."""

    def insert_arrays(x: jax.Array, middle: Sequence[jax.Array], suffix: jax.Array | None = None) -> jax.Array:
        segments = [x[:, :start], *middle, x[:, start:] if suffix is None else suffix]
        return jnp.concatenate([segment.astype(x.dtype) for segment in segments], axis=1)

    # Memory tokens are not in the causal attention, but they reserve rotary positions after their task's queries.
    offsets, reserved_count = [], 0
    for name, tokens in queries.groups.items():
        offsets.append(1 + reserved_count + np.arange(tokens.states.shape[1])[:, None])
        reserved_count += sum(group.states.shape[1] for group in (tokens, queries.memory_tokens.get(name)) if group)
    last_position = sequence.positions[:, start - 1 : start]
    query_positions = [last_position + offset for offset in offsets]
    positions = insert_arrays(sequence.positions, query_positions, sequence.positions[:, start:] + reserved_count)
    states, embeddings = ([tokens[field] for tokens in queries.groups.values()] for field in (0, 1))
    zeros = [jnp.zeros_like(group_states) for group_states in states]
    deepstack_features = [insert_arrays(features, zeros) for features in sequence.deepstack_features]
    embedding, (batch_size, length, _) = sequence.position_embedding, sequence.x.shape
    if embedding is None and embeddings:
        embedding = jnp.zeros((batch_size, start, embeddings[0].shape[-1]))
    if embedding is not None:
        text_embedding = jnp.zeros((batch_size, length - start, embedding.shape[-1]))
        embedding = insert_arrays(embedding.astype(sequence.x.dtype), embeddings, text_embedding)
    return DecoderInputs(insert_arrays(sequence.x, states), positions, deepstack_features, embedding)
