"""The five baselines that OneVL is compared with: answer only, explicit CoT, COCONUT, CODI and SIM-CoT.

The last three feed latents back: each latent's input is computed from the hidden state before it. Their sequence is

    prompt, start marker | latents | end marker, answer

The part before the latents fills the KV cache once. The latents and the tail that follows them attend to that cache.
"""

import dataclasses
import functools
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Annotated, Any, ClassVar, override

import jax
import jax.numpy as jnp
import numpy as np
import optax
from pydantic import Field

from latentvla_jax.data.batch import Arrays, collate_examples, pad_to_bucket
from latentvla_jax.data.sample import ImageInput, Sample
from latentvla_jax.layers.linear import Params
from latentvla_jax.layers.sharding import gather_positions
from latentvla_jax.methods.base import Loss, Losses, Method, OutputComponents
from latentvla_jax.methods.model_inputs import ModelInputs, PrefillState, make_prefill_state
from latentvla_jax.methods.processor import Processor, apply_encoding
from latentvla_jax.methods.registry import register
from latentvla_jax.methods.settings import MethodSettings
from latentvla_jax.models.decoder import DecoderOutput, compute_next_token_loss
from latentvla_jax.models.heads import LatentProjection
from latentvla_jax.models.vision import ImageFeatures
from latentvla_jax.utils.errors import InputError
from latentvla_jax.weights.components import Component

_START_MARKER, _END_MARKER = "<|start-latent|>", "<|end-latent|>"
_STEP_SEPARATOR = re.compile(r"(?<=[.!?])\s+|\s*\n\s*")


# Baselines without latents.


@register
class AnswerOnly(Method):
    """Generates the answer directly."""

    name = "answer_only"


@dataclasses.dataclass(frozen=True)
class ExplicitCoTSettings(MethodSettings):
    think: bool = True


@register
class ExplicitCoT(Method):
    """Generates the reasoning as text, then the answer."""

    name = "explicit_cot"
    settings_class = ExplicitCoTSettings


# The shared base of the baselines that feed latents back.


def split_reasoning_steps(reasoning: str) -> list[str]:
    """Returns each sentence or line of `reasoning` as one step."""
    return [step for step in _STEP_SEPARATOR.split(reasoning.strip()) if step]


@dataclasses.dataclass(frozen=True)
class FeedbackSettings(MethodSettings):
    num_latent: Annotated[int, Field(ge=0, le=64)] = 6


class FeedbackProcessor(Processor):
    """Ends `tokens` at the start marker, and adds the rest of the response as `tail_target` and `tail_length`."""

    token_array_names = Processor.token_array_names.extend(sequences=("tail_target",), counts=("tail_length",))

    @classmethod
    @override
    def get_response_prefix(cls, settings: FeedbackSettings) -> str:
        return _START_MARKER + _END_MARKER

    @functools.cached_property
    def marker_lengths(self) -> tuple[int, int]:
        """The token counts of the start and end markers. A token that spans both, such as `><`, is the first's."""
        token_starts = [start for start, _ in self.chat.tokenize(f"{_START_MARKER}{_END_MARKER}<").offsets]
        start_length = sum(start < len(_START_MARKER) for start in token_starts)
        total_length = sum(start < len(_START_MARKER + _END_MARKER) for start in token_starts)
        return start_length, total_length - start_length

    @override
    def build_inputs(
        self, images: Sequence[ImageInput], prompt: str, response: Sequence[int], max_length: int, **options: Any
    ) -> Arrays:
        start_marker, tail = response[: self.marker_lengths[0]], response[self.marker_lengths[0] :]
        arrays = super().build_inputs(images, prompt, start_marker, max_length, **options)
        _check_max_length(int(arrays["length"]) + self.settings.num_latent + len(tail), max_length)
        return arrays | {"tail_target": pad_to_bucket(tail), "tail_length": np.array(len(tail), np.int32)}

    @override
    def encode_example(self, sample: Sample, losses: Collection[str]) -> Arrays:
        return {key: array for key, array in super().encode_example(sample, losses).items() if key != "response"}


def _check_max_length(length: int, max_length: int) -> None:
    if length > max_length:
        raise InputError(f"Sequence length {length:,} exceeds max_length={max_length:,}. Increase settings.max_length.")


class FeedbackMethod(Method):
    """Feeds `num_latent` hidden states back as inputs. The loss "main" covers the tokens after the end marker."""

    settings_class: ClassVar[type[MethodSettings]] = FeedbackSettings
    processor_class: ClassVar[type[Processor]] = FeedbackProcessor
    outputs: ClassVar[OutputComponents] = {**Method.outputs, "latents": ()}
    processor: FeedbackProcessor

    @property
    @override
    def available_outputs(self) -> OutputComponents:
        return self.outputs if self.settings.num_latent else {"answer": self.outputs["answer"]}

    @property
    @override
    def latent_pass_count(self) -> int:
        return max(self.settings.num_latent, 1)

    def project_latent(self, params: Params, hidden: jax.Array) -> jax.Array:
        """Returns the next latent's input, from `hidden` [batch, hidden size] before the final norm."""
        return self.bind_component("decoder", params).apply_final_norm(hidden)

    def generate_latents(self, params: Params, state: PrefillState) -> jax.Array:
        """Returns the inputs of the latents, [batch, latents, hidden size].

        Every forward pass runs all latent slots, and causal attention hides those that are not computed yet. The cache
        is therefore read-only, and the backward pass keeps one copy of it. The extra slots cost little, because the
        forward pass is bound by reading the weights.
        """
        latent_count = self.settings.num_latent
        latents = jnp.repeat(self.project_latent(params, state.hidden)[:, None], latent_count, axis=1)

        def fill_next_latent(latents: jax.Array, index: jax.Array) -> tuple[jax.Array, None]:
            hidden = self.run_decoder_with_cache(params, state, latents).hidden
            return latents.at[:, index + 1].set(self.project_latent(params, hidden[:, index])), None

        if latent_count <= 1:
            return latents
        return jax.lax.scan(fill_next_latent, latents, jnp.arange(latent_count - 1))[0]

    def run_tail(
        self, params: Params, inputs: ModelInputs, state: PrefillState, latents: jax.Array, **options: Any
    ) -> DecoderOutput:
        """Runs the latents and the tail after `state`."""
        tail = self.bind_component("decoder", params).embed(inputs.extras["tail_target"])
        return self.run_decoder_with_cache(params, state, jnp.concatenate([latents, tail], axis=1), **options)

    def compute_tail_loss(self, params: Params, inputs: ModelInputs, hidden: jax.Array) -> Loss:
        end_marker_length = self.processor.marker_lengths[1]
        counts = inputs.extras["tail_length"] - end_marker_length
        starts = jnp.full_like(counts, self.settings.num_latent + end_marker_length)
        targets = inputs.extras["tail_target"][:, end_marker_length:]
        return compute_next_token_loss(
            self.decoder, params["decoder"], hidden, starts, targets, counts
        ).sum(), counts.sum()

    @override
    def compute_losses(self, params: Params, inputs: ModelInputs, losses: Collection[str]) -> Losses:
        state, _ = super().prefill(params, inputs, self.encode_images(params, inputs.images))
        tail = self.run_tail(params, inputs, state, self.generate_latents(params, state))
        return {"main": self.compute_tail_loss(params, inputs, tail.hidden)}

    @override
    def prefill(self, params: Params, inputs: ModelInputs, features: ImageFeatures) -> tuple[PrefillState, jax.Array]:
        state, _ = super().prefill(params, inputs, features)
        latents = self.generate_latents(params, state)
        tail = self.run_tail(params, inputs, state, latents)

        @jax.vmap
        def append_entries(cached: jax.Array, new: jax.Array, length: jax.Array) -> jax.Array:
            extended = jnp.pad(cached, ((0, 0), (0, new.shape[1]), (0, 0)))
            return jax.lax.dynamic_update_slice_in_dim(extended, new, length, axis=1)

        cache = jax.tree.map(lambda cached, new: append_entries(cached, new, state.lengths), state.cache, tail.cache)
        added_count = self.settings.num_latent + inputs.extras["tail_length"]
        hidden = gather_positions(tail.hidden, added_count - 1)
        return PrefillState(hidden, cache, state.lengths + added_count, state.positions + added_count), latents

    def get_latent_states(self, latents: jax.Array) -> jax.Array:
        return latents


# COCONUT (arXiv 2412.06769).


@dataclasses.dataclass(frozen=True)
class CoconutSettings(FeedbackSettings):
    """With `think`, the reasoning follows the latents as text, without its first `replaced_steps` steps."""

    replaced_steps: Annotated[int, Field(ge=0, le=1024)] = 0


class CoconutProcessor(FeedbackProcessor):
    @classmethod
    @override
    def format_response(cls, settings: CoconutSettings, sample: Sample) -> str:
        remaining_steps = split_reasoning_steps(sample.reasoning)[settings.replaced_steps :]
        return super().format_response(settings, dataclasses.replace(sample, reasoning=" ".join(remaining_steps)))


@register
class Coconut(FeedbackMethod):
    """A curriculum replaces the reasoning text with hidden states that are fed back unchanged."""

    name = "coconut"
    settings_class = CoconutSettings
    processor_class = CoconutProcessor


# CODI (arXiv 2502.21074).


@dataclasses.dataclass(frozen=True)
class CODISettings(FeedbackSettings):
    def __post_init__(self) -> None:
        super().__post_init__()
        if self.think:
            raise InputError("think=True does not apply: only the teacher's forward pass has the reasoning as text.")


class CODIProcessor(FeedbackProcessor):
    """Adds the response with explicit reasoning as `teacher_target` and `teacher_length`."""

    token_array_names = FeedbackProcessor.token_array_names.extend(
        sequences=("teacher_target",), counts=("teacher_length",)
    )

    @classmethod
    @override
    def get_tokenizer_texts(cls, settings: CODISettings, sample: Sample) -> list[str]:
        return [*super().get_tokenizer_texts(settings, sample), _format_teacher_response(sample)]

    @property
    @override
    def needs_reasoning(self) -> bool:
        return True

    @override
    def get_missing_labels(self, sample: Sample) -> dict[str, str]:
        return {} if sample.reasoning else dict.fromkeys(("teacher", "distillation", "steps"), "`think_steps`")

    @override
    def encode_example(self, sample: Sample, losses: Collection[str]) -> Arrays:
        arrays = super().encode_example(sample, losses)
        if "teacher" in losses or "distillation" in losses:
            response = _format_teacher_response(apply_encoding(self.encoding, sample))
            tokens = [*self.chat.encode_text(response), *self.chat.end_of_turn_ids]
            _check_max_length(int(arrays["length"]) + len(tokens) - self.marker_lengths[0], self.settings.max_length)
            length = len(tokens) if sample.reasoning else 0
            arrays |= {"teacher_target": pad_to_bucket(tokens), "teacher_length": np.array(length, np.int32)}
        return arrays


def _format_teacher_response(sample: Sample) -> str:
    return Processor.format_response(ExplicitCoTSettings(), sample)


@register
class CODI(FeedbackMethod):
    """Self-distillation from a forward pass with reasoning text (the teacher) to one with latents (the student).

    The losses are "main" (the student's answer), "teacher" (reasoning text and answer) and "distillation".
    """

    name = "codi"
    settings_class = CODISettings
    processor_class: ClassVar[type[Processor]] = CODIProcessor
    tensor_prefixes: ClassVar[Mapping[str, str]] = {"latent_projection": "_latent_projection."}
    outputs: ClassVar[OutputComponents] = {"answer": ("decoder", "vision", "latent_projection"), "latents": ()}
    loss_names: ClassVar[tuple[str, ...]] = ("main", "teacher", "distillation")

    @override
    def make_component(self, name: str) -> Component:
        if name == "latent_projection":
            hidden_size = self.decoder.config.hidden_size
            return Component(LatentProjection(hidden_size), (jax.ShapeDtypeStruct((1, hidden_size), jnp.float32),))
        return super().make_component(name)

    @override
    def project_latent(self, params: Params, hidden: jax.Array) -> jax.Array:
        return self.bind_component("latent_projection", params)(super().project_latent(params, hidden))

    @override
    def compute_losses(self, params: Params, inputs: ModelInputs, losses: Collection[str]) -> Losses:
        prompt_output = self.run_decoder(params, inputs, self.encode_images(params, inputs.images))
        state = make_prefill_state(prompt_output, inputs.positions, inputs.length)
        latents = self.generate_latents(params, state)
        # States are distilled at the token before the trajectory. It is at the same offset from both ends.
        trajectory_length = inputs.response_length - len(self.processor.get_assistant_prefix().tokens)
        student_position = self.settings.num_latent + inputs.extras["tail_length"] - trajectory_length - 1
        student = self.run_tail(params, inputs, state, latents, hidden_state_positions=student_position[:, None])
        result = {"main": self.compute_tail_loss(params, inputs, student.hidden)}
        if "teacher_target" in inputs.extras:
            teacher_length = inputs.extras["teacher_length"]
            teacher_position = teacher_length - trajectory_length - 1
            result["teacher"], teacher_states = self._run_teacher(params, inputs, prompt_output, teacher_position)
            has_teacher = teacher_length > 0
            distances = _compute_state_distance(student.hidden_states, teacher_states)
            result["distillation"] = (distances * has_teacher).sum(), has_teacher.sum()
        return result | self.compute_latent_losses(params, inputs, latents)

    def compute_latent_losses(self, params: Params, inputs: ModelInputs, latents: jax.Array) -> Losses:
        return {}

    def _run_teacher(
        self, params: Params, inputs: ModelInputs, prompt_output: DecoderOutput, position: jax.Array
    ) -> tuple[Loss, jax.Array]:
        """Returns the teacher's loss and its states at `position`. It reuses the cache up to the start marker."""
        state = make_prefill_state(prompt_output, inputs.positions, inputs.response_start)
        targets, counts = inputs.extras["teacher_target"], inputs.extras["teacher_length"]
        embeddings = self.bind_component("decoder", params).embed(targets)
        teacher = self.run_decoder_with_cache(params, state, embeddings, hidden_state_positions=position[:, None])
        hidden = jnp.concatenate([state.hidden[:, None], teacher.hidden], axis=1)
        sums = compute_next_token_loss(self.decoder, params["decoder"], hidden, jnp.ones_like(counts), targets, counts)
        return (sums.sum(), counts.sum()), teacher.hidden_states


def _compute_state_distance(student: jax.Array, teacher: jax.Array) -> jax.Array:
    """[layers, batch, 1, hidden size] -> [batch]. Each example is normalized by its teacher's standard deviation."""
    teacher = jax.lax.stop_gradient(teacher.astype(jnp.float32))
    errors = optax.huber_loss(student.astype(jnp.float32), teacher).mean((2, 3))
    return (errors / teacher.std((2, 3), ddof=1)).mean(0)


# SIM-CoT (arXiv 2509.20317).


def assign_steps_to_latents(reasoning: str, latent_count: int) -> list[str]:
    """Returns one text per latent. The first latents take any extra steps, and with too few the last are empty."""
    groups = np.array_split(np.array(split_reasoning_steps(reasoning), object), latent_count)
    return [" ".join(steps) for steps in groups]


class SimCoTProcessor(CODIProcessor):
    """Adds `steps_target` [tokens, latents] and `step_counts` [latents]."""

    token_array_names = CODIProcessor.token_array_names.extend(sequences=("steps_target",))

    @override
    def encode_example(self, sample: Sample, losses: Collection[str]) -> Arrays:
        arrays = super().encode_example(sample, losses)
        if "steps" in losses:
            texts = assign_steps_to_latents(sample.reasoning, self.settings.num_latent)
            steps = [[*self.chat.encode_text(text), self.chat.end_of_turn_id] for text in texts]
            arrays["steps_target"] = collate_examples([{"ids": pad_to_bucket(step)} for step in steps])["ids"].T
            # A sample without reasoning gets no loss. Otherwise it would train the decoder to generate nothing.
            arrays["step_counts"] = np.array([len(step) * any(texts) for step in steps], np.int32)
        return arrays


@register
class SimCoT(CODI):
    """CODI, plus a decoder that generates one reasoning step from each latent alone. Its loss is "steps"."""

    name = "sim_cot"
    processor_class = SimCoTProcessor
    tensor_prefixes: ClassVar[Mapping[str, str]] = {**CODI.tensor_prefixes, "step_decoder": "_step_decoder."}
    outputs: ClassVar[OutputComponents] = {**CODI.outputs, "reasoning": ("step_decoder",)}
    loss_names = (*CODI.loss_names, "steps")
    loss_components: ClassVar[Mapping[str, str]] = {"steps": "step_decoder"}

    @override
    def make_component(self, name: str) -> Component:
        if name == "step_decoder":
            return self.backbone.make_decoder_component(self.decoder, self.tensor_prefixes[name])
        return super().make_component(name)

    @override
    def compute_latent_losses(self, params: Params, inputs: ModelInputs, latents: jax.Array) -> Losses:
        if "steps_target" not in inputs.extras:
            return {}
        counts = inputs.extras["step_counts"].ravel()
        targets = inputs.extras["steps_target"].swapaxes(1, 2).reshape(len(counts), -1)
        decoder = self.bind_component("step_decoder", params)
        hidden, _ = decoder(jnp.concatenate([latents.reshape(len(counts), 1, -1), decoder.embed(targets)], axis=1))
        sums = compute_next_token_loss(
            self.decoder, params["step_decoder"], hidden, jnp.ones_like(counts), targets, counts
        )
        return {"steps": ((sums / jnp.maximum(counts, 1)).sum(), (counts > 0).sum())}

    def prefill_explanation(self, output: str, params: Params, latents: jax.Array) -> PrefillState:
        x = latents.reshape(-1, 1, latents.shape[-1])
        lengths = jnp.ones(len(x), jnp.int32)
        hidden, cache = self.bind_component("step_decoder", params)(x)
        return PrefillState(hidden[:, 0], cache, lengths, lengths)
