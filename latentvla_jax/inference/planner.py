"""`Planner`: the Python API for inference. It owns a model's parameters, device and memory."""

import dataclasses
import functools
import os
import threading
from collections.abc import Callable, Sequence
from typing import Annotated, Any

import jax
import numpy as np
from numpy.typing import ArrayLike
from pydantic import Field

from latentvla_jax.data.sample import ImageInput, Sample
from latentvla_jax.driving.camera import Camera
from latentvla_jax.driving.scene import EgoState
from latentvla_jax.inference.frame_decoder import (
    AUTO_TOKENIZER,
    TokenizerLocation,
    decode_frames,
    load_frame_decoder,
    parse_future_text,
)
from latentvla_jax.inference.generation import Generator, PrefilledRequest, ProposerWrapper
from latentvla_jax.inference.loading import (
    find_model_directory,
    fuse_linear_layers,
    load_method,
    make_component_loader,
    quantize_linear_layers,
)
from latentvla_jax.inference.outputs import (
    MAX_GENERATED_TOKENS,
    MAX_SEED,
    OUTPUT_DESCRIPTIONS,
    OutputOptions,
    Plan,
    record_duration,
)
from latentvla_jax.inference.request import Request, get_prompt_format, make_request, make_sample
from latentvla_jax.layers.linear import Params
from latentvla_jax.methods.base import Method
from latentvla_jax.methods.capabilities import SupportsMemory, init_batch_memory
from latentvla_jax.methods.trained_inputs import check_prompt_format
from latentvla_jax.utils.errors import InputError, make_unknown_name_error
from latentvla_jax.utils.runtime import enable_compilation_cache, find_devices
from latentvla_jax.utils.type_checks import validate_value
from latentvla_jax.weights.components import has_component

_Temperature = Annotated[float, Field(ge=0, allow_inf_nan=False)]
_TokenLimit = Annotated[int, Field(ge=1, le=MAX_GENERATED_TOKENS)]


class Planner:
    """A model on one device. Components are loaded when an output first needs them, and compiled once per bucket.

    Attributes:
        memory: the state from earlier frames, which is empty for most methods. Each plan replaces it, so a planner with
            memory serves one driving sequence and one thread at a time.
    """

    def __init__(
        self,
        method: Method,
        load_component: Callable[[str], Params],
        *,
        draft_nodes: int | None = None,
        int8: bool = False,
        device: Any = None,
        frame_tokenizer: TokenizerLocation = None,
        wrap_proposer: ProposerWrapper | None = None,
        allow_other_prompts: bool = False,
    ) -> None:
        """`load_component` returns the parameters of a named component. Most callers use `from_pretrained`."""
        enable_compilation_cache()
        self.method, self.int8, self._load_component = method, int8, load_component
        self.allow_other_prompts = validate_value("allow_other_prompts", allow_other_prompts, bool)
        self.device = device or jax.local_devices()[0]
        self.generator = Generator(method, draft_nodes, self.device.platform, wrap_proposer)
        self.prompt_format = get_prompt_format(method.processor)
        self.params: Params = {}
        self._loading_lock = threading.Lock()
        self.reasons_in_answer = (
            "reasoning" not in method.available_outputs and method.processor.answer_contains_reasoning
        )
        # No attribute may refer back to the planner, or deleting it would not free the weights immediately.
        self._get_frame_decoder = functools.cache(
            functools.partial(load_frame_decoder, frame_tokenizer, method.processor, [self.device])
        )
        self.reset()

    @classmethod
    def from_pretrained(
        cls,
        location: str | os.PathLike,
        *,
        dtype: str | None = None,
        benchmark: str | None = None,
        draft_nodes: int | None = None,
        int8: bool = False,
        device: Any = None,
        frame_tokenizer: TokenizerLocation = AUTO_TOKENIZER,
        method: str | None = None,
        preload: bool = True,
        allow_other_prompts: bool = False,
        **settings: Any,
    ) -> "Planner":
        """Opens an export, a finished run or a released checkpoint, by path or hub name.

        Args:
            dtype: "bfloat16" or "float32". The default is the one that the model was trained in.
            benchmark: the prompt format, for a model that does not record it.
            draft_nodes: the number of draft tokens verified per forward pass. 1 is plain decoding. The default depends
                on the device.
            int8: quantize the transformer layers to 8 bits, which changes the plans slightly.
            device: a JAX device, or a name such as "cpu" or "cuda:1". The default is the first local device.
            frame_tokenizer: decodes future frames if the model has no codebook. A directory or hub name, "auto" for
                Emu3.5's if it is available, or None for no images.
            method: how a plain model directory was trained, such as "explicit_cot". An export records its method.
            preload: load the weights of the default outputs now, instead of during the first plan.
            allow_other_prompts: accept a `prompt` in a benchmark's format that the model was not trained on.
            settings: overrides of the method's settings, such as `num_latent`.
        """
        _check_path("location", location)
        if frame_tokenizer is not None:
            _check_path("frame_tokenizer", frame_tokenizer)
        for name, value in {"dtype": dtype, "benchmark": benchmark, "method": method}.items():
            validate_value(name, value, str | None)
        draft_nodes = validate_value("draft_nodes", draft_nodes, int | None)
        int8, preload = validate_value("int8", int8, bool), validate_value("preload", preload, bool)
        device = device if isinstance(device, jax.Device) else find_devices(None if device is None else str(device))[0]
        directory = find_model_directory(location)
        loaded_method = load_method(directory, dtype, benchmark, method, settings)
        planner = cls(
            loaded_method,
            make_component_loader(directory, loaded_method, device),
            draft_nodes=draft_nodes,
            int8=int8,
            device=device,
            frame_tokenizer=frame_tokenizer,
            allow_other_prompts=allow_other_prompts,
        )
        if preload:
            planner.load_components(planner.make_options())
        return planner

    def plan(
        self,
        images: ImageInput | Sequence[ImageInput],
        ego: EgoState | None = None,
        *,
        prompt: str | None = None,
        system: str = "",
        explain: bool = False,
        answer_prefix: str = "",
        question: str = "",
        cameras: Camera | Sequence[Camera] = (),
        pose: np.ndarray | None = None,
        time: float | None = None,
        can_bus: np.ndarray | None = None,
        **options: Any,
    ) -> Plan:
        """Plans from `images`, oldest first, and either `ego` or a complete `prompt`.

        Images are resized to the size of the training images, and `ego` is written in the training rows' wording.

        Args:
            system: the system turn. The default is the one that the model was trained with, if any.
            explain: also compute every explanation that the model has.
            answer_prefix: text to prefill after `<answer>`.
            question: a question to answer in addition to the plan, for a model that supports it.
            cameras: each image's calibration, for a model that needs it.
            pose, time: the [4, 4] transform from the ego frame to the world, and the time in seconds. With both, a
                model with memory continues from its previous plan.
            can_bus: as `Sample.can_bus`, for a model that was trained with it.
            options: fields of `OutputOptions`, such as `head=True, answer=False` for the regression head alone.
        """
        if validate_value("explain", explain, bool):
            explanations = {name: self.has_output(name) for name in ("reasoning", "future", "perception")}
            options = explanations | ({"reasoning": True} if self.reasons_in_answer else {}) | options
        if question:
            options = {"answer": True} | options
        frame_metadata = {"cameras": cameras, "pose": pose, "time": time, "can_bus": can_bus}
        request = self.prepare(
            images, ego, prompt=prompt, system=system, answer_prefix=answer_prefix, question=question, **frame_metadata
        )
        return self.run_requests([request], self.make_options(**options))[0]

    def prepare(
        self,
        images: ImageInput | Sequence[ImageInput],
        ego: EgoState | None = None,
        *,
        prompt: str | None = None,
        system: str = "",
        answer_prefix: str = "",
        question: str = "",
        **frame_metadata: Any,
    ) -> Request:
        """Preprocesses the arguments of `plan`. It may run in other threads while the device is busy."""
        sample = make_sample(self.method.settings, images, ego, prompt, system, **frame_metadata)
        if prompt is not None and not self.allow_other_prompts:
            check_prompt_format(self.method.settings, sample)
        return self.prepare_sample(sample, answer_prefix, question)

    def prepare_sample(self, sample: Sample, answer_prefix: str = "", question: str = "") -> Request:
        with jax.default_device(self.device):
            return make_request(self.method.processor, self.prompt_format, sample, answer_prefix, question)

    def sample(
        self,
        requests: Sequence[Request],
        seeds: ArrayLike,
        temperature: float = 1.0,
        max_new_tokens: int | None = None,
    ) -> list[list[Plan]]:
        """Returns a group of sampled answers for each request, from one prefill each. `seeds` is [requests, group].

        With `max_new_tokens`, the KV cache is allocated for that many at once. Otherwise it grows as needed, up to the
        default limit of `OutputOptions`.
        """
        if self.method.plan_output != "answer":
            raise InputError(
                f"This {self.method.name} model does not generate its plan as text, so it cannot sample one."
            )
        if not (isinstance(requests, Sequence) and all(isinstance(request, Request) for request in requests)):
            raise InputError(f"requests should be a list of results of Planner.prepare, not {requests!r:.80}.")
        temperature = validate_value("temperature", temperature, _Temperature)
        max_new_tokens = validate_value("max_new_tokens", max_new_tokens, _TokenLimit | None)
        seeds = _validate_seeds(seeds, len(requests))
        self.load_components(OutputOptions())
        with jax.default_device(self.device):
            return self.generator.sample_answers(self.params, requests, seeds, temperature, max_new_tokens, self.memory)

    def reset(self) -> None:
        """Clears the memory of earlier frames."""
        self.memory = jax.device_put(init_batch_memory(self.method, 1), self.device)

    def make_options(self, **options: Any) -> OutputOptions:
        """Returns `OutputOptions` in which the method's default outputs are enabled unless `options` disables them."""
        field_names = [field.name for field in dataclasses.fields(OutputOptions)]
        for name in options.keys() - field_names:
            raise make_unknown_name_error(
                "argument", name, [*field_names, "explain", "prompt", "system", "question", "answer_prefix", "cameras"]
            )
        return OutputOptions(**{"answer": False} | dict.fromkeys(self.method.default_outputs, True) | options)

    def has_output(self, output: str) -> bool:
        """Whether the method has `output`, and the model directory has the components for it."""
        method, directory = self.method, self.method.backbone.directory
        return output in method.available_outputs and (
            not directory
            or all(has_component(directory, method.get_component(name)) for name in method.available_outputs[output])
        )

    def check_options(self, options: OutputOptions) -> None:
        """Raises if the method does not have a requested output."""
        available = [*self.method.available_outputs, *["reasoning"] * self.reasons_in_answer]
        for output in (output for output in options.outputs if output not in available):
            alternatives = " and ".join(OUTPUT_DESCRIPTIONS[name] for name in available)
            raise InputError(
                f"This {self.method.name} model cannot compute {OUTPUT_DESCRIPTIONS[output]}, only {alternatives}."
            )

    def load_components(self, options: OutputOptions) -> None:
        """Loads the weights that `options` needs now, instead of during the first plan."""
        self.check_options(options)
        options = self._resolve_options(options)
        # Components that a directory may be missing come first, so that the error precedes the long read.
        outputs = (output for output in options.outputs if output != "answer")
        optional_names = [name for output in outputs for name in self.method.available_outputs[output]]
        with self._loading_lock, jax.default_device(self.device):
            for name in (*optional_names, *self.generator.get_prefill_components(options.answer)):
                if name not in self.params:
                    params = self._load_component(name)
                    if self.method.get_component(name).is_transformer:
                        fuse_linear_layers(params)
                        if self.int8:
                            quantize_linear_layers(params)
                    self.params[name] = params
            if options.future:
                self._get_frame_decoder()

    def run_requests(self, requests: Sequence[Request], options: OutputOptions, batch_size: int = 1) -> list[Plan]:
        """Runs prepared requests on the device. Decoding is padded to `batch_size` sequences, so it compiles once."""
        options = self._resolve_options(options)
        self.load_components(options)
        if any("answer" in request.unavailable_outputs for request in requests):
            self.load_components(dataclasses.replace(options, answer=False))
        with jax.default_device(self.device):
            prefills = [self._run_prefill(request, options) for request in requests]
            for output in options.outputs:
                if selected := [prefill for prefill in prefills if output not in prefill.request.unavailable_outputs]:
                    self.generator.compute_output(output, self.params, selected, options, batch_size)
            for prefill in prefills:
                self._add_future_frames(prefill.plan)
        return [prefill.plan for prefill in prefills]

    def _run_prefill(self, request: Request, options: OutputOptions) -> PrefilledRequest:
        with_answer = options.answer and "answer" not in request.unavailable_outputs
        prefill = self.generator.run_prefill(self.params, request, self.memory, with_answer, options.profile)
        if self.memory and "memory" not in request.unavailable_outputs and isinstance(self.method, SupportsMemory):
            self.memory = self.method.get_next_memory(prefill.latents)
        return prefill

    def _add_future_frames(self, plan: Plan) -> None:
        if plan.future_text is None:
            return
        frame_decoder = self._get_frame_decoder()
        grids, plan.future_problems = parse_future_text(plan.future_text, frame_decoder)
        if grids and frame_decoder:
            with record_duration([plan], "pictures"):
                plan.future_frames = decode_frames(frame_decoder, list(grids.values()))
            plan.future_frame_numbers = list(grids)

    def _resolve_options(self, options: OutputOptions) -> OutputOptions:
        """Requests the answer in place of the reasoning, if the main decoder generates the reasoning."""
        if options.reasoning and self.reasons_in_answer:
            return dataclasses.replace(options, answer=True, reasoning=False)
        return options


def _check_path(name: str, value: Any) -> None:
    if not (isinstance(value, str | os.PathLike) and os.fspath(value)):
        raise InputError(f"{name} should be a path or a hub name, not {value!r:.80}.")


def _validate_seeds(seeds: ArrayLike, request_count: int) -> np.ndarray:
    try:
        array = np.asarray(seeds)
    except ValueError:  # The rows have different lengths.
        array = np.empty(0)
    is_integer_matrix = array.ndim == 2 and len(array) == request_count and array.size and array.dtype.kind in "iu"
    if not (is_integer_matrix and array.min() >= 0 and array.max() <= MAX_SEED):
        raise InputError(
            f"seeds should be [{request_count}, group] integers from 0 to 2**32 - 1: a row for each request."
        )
    return array
