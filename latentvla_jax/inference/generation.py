"""`Generator`: computes a method's outputs from parameters that the caller passes. `Planner` and GRPO share it."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from latentvla_jax.inference.decoding import CompletionOutput, SamplingParams, generate_tokens
from latentvla_jax.inference.outputs import MAX_GENERATED_TOKENS, Confidence, OutputOptions, Plan, record_duration
from latentvla_jax.inference.request import Request
from latentvla_jax.inference.speculative.factory import ProposerFactory
from latentvla_jax.inference.speculative.frame_grammar import make_frame_proposer
from latentvla_jax.inference.speculative.tree import Proposer, propose_root_only
from latentvla_jax.layers.linear import Params
from latentvla_jax.methods.base import Method
from latentvla_jax.methods.capabilities import SupportsDetections, SupportsEarlyExit, TrajectoryProposals
from latentvla_jax.methods.model_inputs import Batch, ModelInputs, PrefillState
from latentvla_jax.tokenization.frames import parse_frames
from latentvla_jax.tokenization.prompts import PromptFormat, detect_prompt_format
from latentvla_jax.tokenization.trajectory import extract_tag_content
from latentvla_jax.utils.errors import InputError, check_ranges
from latentvla_jax.utils.runtime import CUBLAS_COMPILER_OPTIONS

MAX_DRAFT_NODES = 256
# Draft tokens are nearly free on an accelerator, where a forward pass is bound by reading the weights.
_CPU_DRAFT_NODES, _ACCELERATOR_DRAFT_NODES = 8, 64
_GRAMMAR_NODES = 32  # Fits the longest run of forced tokens, which is between two frames.
_UNCONSTRAINED_VISUAL_TOKENS = 2560
_TRAJECTORY_TOKENS = 1024  # The official code's limit, and six times the longest benchmark trajectory.
_EXPECTED_TOKENS_WITH_REASONING = 384

ProposerWrapper = Callable[[str, Request, Proposer], Proposer]
"""(output, request, default proposer) -> the proposer to use. Benchmarks use it to replay recorded tokens."""


class PrefilledRequest(NamedTuple):
    """A request after its prefill, and the `plan` that receives its outputs. `state` is None after an early exit."""

    request: Request
    plan: Plan
    state: Any
    latents: Any


class Generator:
    """The compiled functions and the proposers of one method.

    It stores no parameters, memory or device, so threads may share it. Its functions run on JAX's default device.

    Args:
        draft_nodes: the size of the draft tree in each forward pass. None selects the default for `platform`.
    """

    def __init__(
        self, method: Method, draft_nodes: int | None, platform: str, wrap_proposer: ProposerWrapper | None = None
    ) -> None:
        self.method, self.wrap_proposer = method, wrap_proposer
        default_nodes = _CPU_DRAFT_NODES if platform == "cpu" else _ACCELERATOR_DRAFT_NODES
        self.draft_nodes = default_nodes if draft_nodes is None else draft_nodes
        check_ranges(self, {"draft_nodes": (1, MAX_DRAFT_NODES)})
        self._processor: Any = method.processor  # `register` has checked the capabilities that its outputs need.
        self._proposers = ProposerFactory(
            method.backbone.tokenizer, method.settings.phrases, method.processor.chat.chat_template.end_of_turn
        )
        self._early_exit_components = method.early_exit_components if isinstance(method, SupportsEarlyExit) else ()
        jit = functools.partial(jax.jit, compiler_options=CUBLAS_COMPILER_OPTIONS)
        self._compile = functools.cache(lambda name, static=(): jit(getattr(method, name), static_argnums=static))
        self._run_head = jit(functools.partial(_run_head, method))

    def get_prefill_components(self, with_answer: bool) -> tuple[str, ...]:
        return (not with_answer and self._early_exit_components) or self.method.available_outputs["answer"]

    def run_prefill(
        self,
        params: Params,
        request: Request,
        memory: Batch | None = None,
        with_answer: bool = True,
        profile: bool = False,
    ) -> PrefilledRequest:
        """Encodes the images and runs the prefill, or the method's early exit if no answer follows."""
        wait = jax.block_until_ready if profile else lambda arrays: arrays
        plan = Plan(seconds={"preprocessing": request.seconds})
        inputs = ModelInputs.from_batch({name: array[None] for name, array in request.arrays.items()}, memory)
        with record_duration([plan], "vision"):
            features = wait(self._compile("encode_images")({"vision": params["vision"]}, inputs.images))
        with record_duration([plan], "prefill"):
            params = {name: params[name] for name in self.get_prefill_components(with_answer) if name != "vision"}
            arguments = params, dataclasses.replace(inputs, images=None), features
            if self._early_exit_components and not with_answer:
                state, latents = None, self._compile("run_early_exit")(*arguments)
            else:
                state, latents = self._compile("prefill")(*arguments)
            return PrefilledRequest(request, plan, *wait((state, latents)))

    def compute_output(
        self, output: str, params: Params, prefills: Sequence[PrefilledRequest], options: OutputOptions, batch_size: int
    ) -> None:
        """Writes `output` to each prefill's plan. Text is decoded as one batch, padded to `batch_size` requests."""
        # Only this output's components are passed, so that loading another one causes no recompilation.
        params = {name: params[name] for name in self.method.available_outputs[output]}
        array_outputs: Mapping[str, Callable[[Params, PrefilledRequest, OutputOptions], None]] = {
            "head": self._add_head_output,
            "latents": self._add_latent_states,
            "perception": self._add_perception,
        }
        if output not in array_outputs:
            return self._add_text(output, params, prefills, options, batch_size)
        for prefill in prefills:
            with record_duration([prefill.plan], output):
                array_outputs[output](params, prefill, options)

    def sample_answers(
        self,
        params: Params,
        requests: Sequence[Request],
        seeds: np.ndarray,
        temperature: float,
        max_tokens: int | None,
        memory: Batch | None = None,
    ) -> list[list[Plan]]:
        """Returns a group of sampled answers for each request, from one prefill each. `seeds` is [requests, group].

        With `max_tokens`, the KV cache is allocated for that many at once, so a long answer causes no recompilation.
        """
        group_size = seeds.shape[1]
        repeated_requests = [request for request in requests for _ in range(group_size)]
        plans = [Plan() for _ in repeated_requests]
        with record_duration(plans, "answer"):
            states = [self.run_prefill(params, request, memory).state for request in requests]
            sampling, proposers = self._configure_decoding(
                "answer", repeated_requests, OutputOptions(max_new_tokens=max_tokens)
            )
            expected_tokens = max_tokens or sampling.expected_tokens
            sampling = dataclasses.replace(sampling, temperature=temperature, expected_tokens=expected_tokens)
            completions = generate_tokens(
                self.method.decoder, params["decoder"], states, proposers, sampling, seeds.ravel().tolist()
            )
        for plan, request, completion in zip(plans, repeated_requests, completions, strict=True):
            self._record_text("answer", plan, request, [completion])
        return [plans[start : start + group_size] for start in range(0, len(plans), group_size)]

    # Outputs that are arrays.

    def _add_head_output(self, params: Params, prefill: PrefilledRequest, options: OutputOptions) -> None:
        plan, output = prefill.plan, jax.device_get(self._run_head(params, prefill.latents, np.uint32(options.seed)))
        if isinstance(output, TrajectoryProposals):
            plan.proposals, plan.proposal_scores = jax.tree.map(lambda x: x[0], output)
            plan.head_waypoints = output.waypoints[0, 0 if output.scores is None else output.scores[0].argmax()]
        else:
            plan.head_waypoints = output[0]
        plan.waypoints = plan.head_waypoints

    def _add_latent_states(self, params: Params, prefill: PrefilledRequest, options: OutputOptions) -> None:
        prefill.plan.latents = np.asarray(self._compile("get_latent_states")(prefill.latents)).astype(np.float32)[0]

    def _add_perception(self, params: Params, prefill: PrefilledRequest, options: OutputOptions) -> None:
        plan, arrays = prefill.plan, jax.device_get(self._compile("predict_perception")(params, prefill.latents))
        plan.perception = {name: x[0] for name, x in arrays.items() if name not in prefill.request.unavailable_outputs}
        if isinstance(self._processor, SupportsDetections):
            plan.boxes, plan.lanes = self._processor.decode_detections(plan.perception)

    # Outputs that are generated token by token.

    def _add_text(
        self, output: str, params: Params, prefills: Sequence[PrefilledRequest], options: OutputOptions, batch_size: int
    ) -> None:
        with record_duration([prefill.plan for prefill in prefills], output):
            states: list[PrefillState] = [
                prefill.state
                if output == "answer"
                else self._compile("prefill_explanation", 0)(output, params, prefill.latents)
                for prefill in prefills
            ]
            passage_count, padding = len(states[0].hidden), max(batch_size - len(prefills), 0)
            requests = [
                prefill.request for prefill in (*prefills, *[prefills[-1]] * padding) for _ in range(passage_count)
            ]
            sampling, proposers = self._configure_decoding(output, requests, options)
            decoder_name = self.method.available_outputs[output][0]
            decoder: Any = self.method.get_component(decoder_name).module
            completions = generate_tokens(
                decoder, params[decoder_name], states + states[-1:] * padding, proposers, sampling
            )
        for index, prefill in enumerate(prefills):
            passages = completions[index * passage_count : (index + 1) * passage_count]
            self._record_text(output, prefill.plan, prefill.request, passages)

    def _configure_decoding(
        self, output: str, requests: Sequence[Request], options: OutputOptions
    ) -> tuple[SamplingParams, list[Proposer]]:
        """Returns the stop tokens and limits of `output`, and a proposer for each request."""
        processor, settings, tree_sizes = self._processor, self.method.settings, (self.draft_nodes,)
        default_limit = min(max(settings.max_length, _TRAJECTORY_TOKENS), MAX_GENERATED_TOKENS)
        if output == "answer":
            is_trajectory_only = processor.answer_is_trajectory and not settings.think
            if is_trajectory_only and all(detect_prompt_format(request.prompt) for request in requests):
                default_limit = _TRAJECTORY_TOKENS
            expected_tokens = _EXPECTED_TOKENS_WITH_REASONING if settings.think else SamplingParams.expected_tokens
            stop_token_ids = set(processor.chat.stop_token_ids)
            sampling = SamplingParams(
                stop_token_ids, options.max_new_tokens or default_limit, tree_sizes, expected_tokens
            )
            proposers = [self._make_answer_proposer(request) for request in requests]
        elif output == "reasoning":
            sampling = SamplingParams(
                {processor.chat.end_of_turn_id}, options.max_explain_tokens or default_limit, tree_sizes
            )
            proposers = [self._proposers.make_text_proposer(request.prompt) for request in requests]
        else:
            sampling, proposers = self._configure_frame_decoding(requests, options)
        if self.wrap_proposer:
            proposers = [self.wrap_proposer(output, *pair) for pair in zip(requests, proposers, strict=True)]
        return sampling, proposers

    def _make_answer_proposer(self, request: Request) -> Proposer:
        if not self._processor.answer_is_trajectory:
            return self._proposers.make_text_proposer(request.prompt)
        prefix = request.assistant_prefix.text
        return self._proposers.make_answer_proposer(
            request.prompt, prefix, request.prompt_format, self._processor.encoding
        )

    def _configure_frame_decoding(
        self, requests: Sequence[Request], options: OutputOptions
    ) -> tuple[SamplingParams, list[Proposer]]:
        vocabulary, end_of_turn = self._processor.frame_vocabulary, self._processor.chat.end_of_turn_id
        grids = [self._processor.get_future_grid(*request.image_shape[:2]) for request in requests]
        proposers, lengths = zip(*(make_frame_proposer(vocabulary, grid, end_of_turn) for grid in grids), strict=True)
        length = max(lengths)
        if options.free_visual_decoding or length > (options.max_visual_tokens or length):
            limit = options.max_visual_tokens or _UNCONSTRAINED_VISUAL_TOKENS
            return SamplingParams({end_of_turn}, limit, expected_tokens=limit), [propose_root_only] * len(requests)
        code_tokens = range(vocabulary.first_code_id, vocabulary.first_code_id + vocabulary.codebook_size)
        tree_sizes = (1, _GRAMMAR_NODES) if self.draft_nodes > 1 else (1,)
        return SamplingParams({end_of_turn}, length, tree_sizes, length, code_tokens), list(proposers)

    def _record_text(self, output: str, plan: Plan, request: Request, passages: Sequence[CompletionOutput]) -> None:
        slowest = max(passages, key=lambda passage: passage.pass_count)
        plan.tokens[output] = [token for passage in passages for token in passage.tokens]
        plan.passes[output] = slowest.pass_count
        plan.seconds[f"{output}_drafting"] = slowest.draft_seconds
        plan.seconds[f"{output}_verification"] = plan.seconds[output] - slowest.draft_seconds
        if any(passage.is_truncated for passage in passages):
            plan.cut_off.append(output)
        if output == "answer":
            self._record_answer(plan, request, slowest)
        elif output == "reasoning":
            texts = (self.method.backbone.tokenizer.decode(passage.tokens) for passage in passages)
            plan.reasoning = " ".join(filter(None, texts))
        else:
            plan.future_text = self._processor.frame_vocabulary.decode(slowest.tokens)
            with contextlib.suppress(InputError):
                plan.future_codes = parse_frames(plan.future_text) or None

    def _record_answer(self, plan: Plan, request: Request, completion: CompletionOutput) -> None:
        tokenizer = self.method.backbone.tokenizer
        generated_text = tokenizer.decode(completion.tokens, skip_special_tokens=False)
        plan.text = generated_text.removeprefix(request.assistant_prefix.healed_suffix)
        plan.log_probs = completion.log_probs
        plan.confidence = Confidence(float(np.mean(completion.entropies)), float(np.mean(completion.log_probs)))
        if not self._processor.answer_is_trajectory:
            plan.answer = tokenizer.decode(completion.tokens)
            plan.reasoning = plan.answer if request.answer_is_reasoning else None
            return
        turn = request.assistant_prefix.text + generated_text
        plan.answer, plan.reasoning = extract_tag_content(turn, "answer"), extract_tag_content(turn, "think")
        if self.method.plan_output == "answer" or plan.head_waypoints is None:
            plan.waypoints = keep_complete_trajectory(
                self._processor.encoding.parse_answer(turn), request.prompt_format
            )


def _run_head(method: Any, params: Params, latents: Any, seed: jax.Array) -> Any:
    return jax.tree.map(jnp.float32, method.predict_waypoints(params, latents, jax.random.key(seed)))


def keep_complete_trajectory(waypoints: np.ndarray | None, prompt_format: PromptFormat | None) -> np.ndarray | None:
    """Returns `waypoints`, or None if their shape is not the one that `prompt_format` specifies."""
    if prompt_format is None or waypoints is None:
        return waypoints
    return waypoints if waypoints.shape == (prompt_format.trajectory.points, prompt_format.trajectory.dims) else None
