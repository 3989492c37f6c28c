"""The benchmarks' scenes and models. Replaying recorded answers makes random weights do a trained model's work."""

import dataclasses
import functools
import math
import pathlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from etils import epath
from PIL import Image

from latentvla_jax.data.images import read_pixels
from latentvla_jax.data.row_file import RowFile
from latentvla_jax.data.tokenizer import train_tokenizer
from latentvla_jax.driving.reasoning import describe
from latentvla_jax.evaluation.predictions import parse_recorded_answer
from latentvla_jax.inference.loading import make_component_loader
from latentvla_jax.inference.outputs import OutputOptions, Plan
from latentvla_jax.inference.planner import Planner
from latentvla_jax.inference.request import Request
from latentvla_jax.inference.speculative.tree import Proposer, make_replay_proposer
from latentvla_jax.layers.linear import Params
from latentvla_jax.methods import find_method
from latentvla_jax.methods.base import Method
from latentvla_jax.methods.export import open_method, write_export
from latentvla_jax.methods.onevl.method import OneVL
from latentvla_jax.methods.onevl.processor import OneVLSettings
from latentvla_jax.methods.settings import MethodSettings
from latentvla_jax.sandbox.render import render
from latentvla_jax.sandbox.world import make_scene
from latentvla_jax.tokenization.prompts import PROMPT_FORMATS, PromptFormat, detect_prompt_format
from latentvla_jax.tokenization.trajectory import ANSWER_END, ANSWER_START, END_OF_TURN, END_OF_TURN_PATTERN
from latentvla_jax.training.aot_compile import MODEL_SIZES, override_layer_counts
from latentvla_jax.utils.errors import InputError, add_error_context, make_unknown_name_error
from latentvla_jax.utils.files import get_file_stat
from latentvla_jax.utils.sizes import parse_size
from latentvla_jax.weights.backbone import create_backbone, read_tokenizer
from latentvla_jax.weights.components import Component, has_component
from latentvla_jax.weights.model_directory import ModelDirectory

_MIN_IMAGE_SIDE, _MAX_IMAGE_SIDE = 32, 8192
_SYNTHETIC_SCENE_COUNT = 4


@dataclasses.dataclass(frozen=True)
class Recording:
    """One row of a result file. `prefix` was prefilled after `<answer>`, and `output` is the generated text."""

    prompt: str
    prefix: str
    output: str
    reasoning: str
    image_path: str | None = None

    def encode_replay_tokens(self, planner: Planner, request: Request) -> dict[str, list[int]]:
        """Returns the token IDs that `planner` must generate for `request`, by output name.

        Each sequence ends with the end-of-turn ID of the planner's model, whichever model made the recording.
        """
        tokenizer, end_of_turn_id = planner.method.backbone.tokenizer, planner.method.processor.chat.end_of_turn_id
        if planner.method.settings.think:
            leading_text = f"<think>{self.reasoning}</think>{ANSWER_START}{self.prefix}"
        else:
            leading_text = request.assistant_prefix.healed_suffix
        texts = {"answer": leading_text + self.output, "reasoning": self.reasoning}
        return {
            name: [*tokenizer.encode(END_OF_TURN_PATTERN.split(text)[0], add_special_tokens=False).ids, end_of_turn_id]
            for name, text in texts.items()
        }


class BenchmarkScene(NamedTuple):
    """A recording and its decoded uint8 [height, width, 3] images."""

    recording: Recording
    images: Sequence[np.ndarray]

    def prepare_request(self, planner: Planner) -> Request:
        """Returns the preprocessed request, with the recording attached for replay."""
        prefix = "" if planner.method.settings.think else self.recording.prefix
        request = planner.prepare(self.images, prompt=self.recording.prompt, answer_prefix=prefix)
        return attach_replay(request, self.recording.encode_replay_tokens(planner, request))


@dataclasses.dataclass(frozen=True)
class ReplayRequest(Request):
    """A request with the token IDs that the decode loop must generate whatever the logits are, by output name."""

    replay_tokens: dict[str, list[int]] = dataclasses.field(default_factory=dict)


def attach_replay(request: Request, replay_tokens: dict[str, list[int]]) -> ReplayRequest:
    return ReplayRequest(**vars(request), replay_tokens=replay_tokens)


def _wrap_with_replay(output: str, request: Request, proposer: Proposer) -> Proposer:
    if isinstance(request, ReplayRequest) and output in request.replay_tokens:
        return make_replay_proposer(proposer, request.replay_tokens[output])
    return proposer


class ReplayPlanner(Planner):
    """A planner that generates the `replay_tokens` of each `ReplayRequest`, and raises if its output differs."""

    def __init__(self, method: Method, load_component: Callable[[str], Params], **options: Any) -> None:
        super().__init__(method, load_component, wrap_proposer=_wrap_with_replay, allow_other_prompts=True, **options)

    def run_requests(self, requests: Sequence[Request], options: OutputOptions, batch_size: int = 1) -> list[Plan]:
        plans = super().run_requests(requests, options, batch_size)
        for request, plan in zip(requests, plans, strict=True):
            if isinstance(request, ReplayRequest):
                _check_replay(request, plan)
        return plans


def _check_replay(request: ReplayRequest, plan: Plan) -> None:
    for name, expected_ids in request.replay_tokens.items():
        if name in plan.tokens and list(plan.tokens[name]) != expected_ids:
            # Not an InputError, which batch inference would record in the result row before continuing.
            raise RuntimeError(
                f"The replayed {name} ({len(plan.tokens[name])} tokens) differs from the recording "
                f"({len(expected_ids)} tokens), so its timing is invalid."
            )


def select_evenly_spaced[Item](items: Sequence[Item], count: int) -> list[Item]:
    """Returns at most `count` items: the middle item of each of `count` equal intervals."""
    count = min(count, len(items))
    return [items[(2 * index + 1) * len(items) // (2 * count)] for index in range(count)]


def read_recordings(path: str, prompt_format: PromptFormat) -> list[Recording]:
    """Returns the rows that have an output, from a result file of `infer` or of the official OneVL code."""
    rows, recordings = RowFile(path), []
    for index in range(len(rows)):
        row = rows[index]
        if "error" in row:
            continue
        with add_error_context(rows.get_source_location(index)):
            prompt, assistant_prefix, output = parse_recorded_answer(row, prompt_format)
            if (actual_format := detect_prompt_format(prompt) or prompt_format) != prompt_format:
                raise InputError(
                    f"The prompt has format {actual_format.name}, not {prompt_format.name}. "
                    f"Pass --benchmark={actual_format.name}."
                )
        image_names = [str(item.get("image")) for item in row["messages"][0]["content"] if isinstance(item, dict)]
        candidate_paths = (file for name in image_names for file in (name, str(rows.path.parent / name)))
        recording = Recording(
            prompt,
            prefix=assistant_prefix.partition(ANSWER_START)[2],
            output=output.rpartition(ANSWER_START)[2].removeprefix(">"),
            reasoning=str(row.get("decoder_explain") or ""),
            image_path=next(filter(get_file_stat, candidate_paths), None),
        )
        if recording.output:
            recordings.append(recording)
    if not recordings:
        raise InputError(f"{path} has no row with an `output_text`.")
    return recordings


def make_synthetic_recordings() -> list[Recording]:
    """Returns the sandbox expert's plans in NAVSIM's prompt format, for use without a result file."""
    prompt_format = PROMPT_FORMATS["navsim"]
    return [
        Recording(
            prompt_format.format_prompt(scene.ego),
            prefix="",
            output=prompt_format.trajectory.format_waypoints(scene.future) + ANSWER_END + END_OF_TURN,
            reasoning=describe(scene),
        )
        for scene in map(make_scene, range(_SYNTHETIC_SCENE_COUNT))
    ]


def parse_image_size(text: str) -> tuple[int, int]:
    """Returns (width, height) for the value of --image_size."""
    with add_error_context(f"--image_size={text}"):
        return parse_size(text, _MIN_IMAGE_SIDE, _MAX_IMAGE_SIDE)


def load_frames(
    recordings: Sequence[Recording], size: tuple[int, int], frame_directory: str | None
) -> tuple[list[np.ndarray], str]:
    """Returns a frame of `size` for each recording, and a description of the frames' source.

    Recordings without an image file cycle through the JPEG files of `frame_directory`, or through sandbox frames.
    """
    substitute_paths = sorted(map(str, pathlib.Path(frame_directory).glob("*.jpg"))) if frame_directory else []
    substitutes: Sequence[str | int] = substitute_paths or range(_SYNTHETIC_SCENE_COUNT)

    @functools.cache
    def load_frame(source: str | int) -> np.ndarray:
        pixels = read_pixels(source) if isinstance(source, str) else render(make_scene(source))
        return np.asarray(Image.fromarray(pixels).resize(size))

    frames = [
        load_frame(recording.image_path or substitutes[index % len(substitutes)])
        for index, recording in enumerate(recordings)
    ]
    if not (missing_count := sum(not recording.image_path for recording in recordings)):
        return frames, "each scene's own"
    source = frame_directory if substitute_paths else "the synthetic sandbox"
    return frames, f"{missing_count} of {len(recordings)} scenes reuse up to {len(substitutes)} frames from {source}"


class BenchmarkModel:
    """A factory of planners that share one copy of the weights: a model directory's, or random ones of `size`."""

    def __init__(
        self,
        model_path: str | None,
        size: str,
        tokenizer_path: str | None,
        dtype: str,
        recordings: Sequence[Recording],
        num_layers: int | None = None,
    ) -> None:
        """`num_layers` truncates the decoder and the vision tower of a random model."""
        if model_path:
            # Without the model's own `image_sizes`, frames keep the size that the benchmark requests.
            self.method = open_method(ModelDirectory(model_path), dtype, {"image_sizes": ()})
        elif size not in MODEL_SIZES:
            raise make_unknown_name_error("size", size, MODEL_SIZES)
        else:
            texts = [text for item in recordings for text in (item.prompt, item.output, item.reasoning)]
            tokenizer = read_tokenizer(ModelDirectory(tokenizer_path)) if tokenizer_path else train_tokenizer(texts)
            text_config, vision_config = override_layer_counts(MODEL_SIZES[size], num_layers or 0, num_layers or 0)
            settings = OneVLSettings(frame_codes=64, future_grid=(2, 2, 3)) if size == "toy" else OneVLSettings()
            self.method = OneVL(create_backbone(tokenizer, text_config, vision_config), settings, dtype)
        self.description = model_path or f"random, {size}" + (f", cut to {num_layers} layers" if num_layers else "")
        self._component_params: dict[tuple[str, Any], Params] = {}

    def make_planner(
        self, method_name: str | None, draft_nodes: int | None, device: Any, int8: bool = False
    ) -> Planner:
        """Returns a planner for the model's own method, or for `method_name` on the same backbone.

        Components that only the named method has get random weights.
        """
        method = self.method
        if method_name not in (None, method.name):
            method_class = find_method(str(method_name))
            shared_keys = {field.name for field in dataclasses.fields(MethodSettings)} - {"think"}
            settings = method_class.make_settings({key: getattr(method.settings, key) for key in shared_keys})
            method = method_class(method.backbone, settings, method.dtype, assets=method.assets)
        load_component = functools.partial(self._load_component, method, device)
        return ReplayPlanner(method, load_component, draft_nodes=draft_nodes, int8=int8, device=device)

    def release_weights(self, planners: Sequence[Planner]) -> None:
        """Frees the weights, so that the baseline's weights fit in memory."""
        self._component_params.clear()
        for planner in planners:
            planner.params.clear()

    def save_random_weights(self, output_directory: epath.Path) -> None:
        """Exports the components that the answer and the regression head need."""
        names = (*self.method.available_outputs["answer"], *self.method.available_outputs["head"])
        params = {name: make_random_params(self.method.get_component(name), jax.local_devices()[0]) for name in names}
        write_export(output_directory, self.method, params, {})

    def _load_component(self, method: Method, device: Any, name: str) -> Params:
        if (name, device) not in self._component_params:
            directory, component = method.backbone.directory, method.get_component(name)
            if directory and (method is self.method or has_component(directory, component)):
                self._component_params[name, device] = make_component_loader(directory, method, device)(name)
            else:
                self._component_params[name, device] = make_random_params(component, device)
        return self._component_params[name, device]


def make_random_params(component: Component, device: Any) -> Params:
    """Returns normally distributed parameters for `component` on `device`, with norm weights of 1."""
    # Tiling a million random values times the same as sampling four billion, and takes only seconds.
    random_values = np.random.default_rng(0).normal(0, 0.02, 1_000_003).astype(component.compute_dtype or np.float32)
    random_bits = random_values.view(f"u{random_values.itemsize}")

    def make_leaf(path: Any, leaf: jax.ShapeDtypeStruct) -> jax.Array:
        values = np.resize(random_bits, math.prod(leaf.shape)).view(random_values.dtype)
        is_norm = leaf.ndim == 1 and path[-1].key == "weight"
        return jax.device_put((np.ones_like(values) if is_norm else values).reshape(leaf.shape), device)

    return jax.tree.map_with_path(make_leaf, component.shapes)
