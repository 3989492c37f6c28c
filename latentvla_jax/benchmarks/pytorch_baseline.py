"""The PyTorch baseline: the same inference and training work in transformers."""

import copy
import logging
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from PIL import Image
from torch import nn

from latentvla_jax.benchmarks.background_jobs import suspend_background_jobs
from latentvla_jax.benchmarks.roofline import get_stage_component_names
from latentvla_jax.benchmarks.timing import compute_percentiles, get_peak_host_bytes, measure_step_seconds
from latentvla_jax.data.images import MAX_PIXELS, read_pixels
from latentvla_jax.data.sample import ImageInput, Sample
from latentvla_jax.methods.base import Method
from latentvla_jax.methods.onevl.method import OneVL
from latentvla_jax.training.trainer import Trainer
from latentvla_jax.weights.hf_configs.base import omit_keys

log = logging.getLogger(__name__)


class BaselineRequest(NamedTuple):
    """The images, the prompt's token IDs including image placeholders, and the number of tokens to generate."""

    images: Sequence[ImageInput]
    prompt_ids: np.ndarray
    new_token_count: int


class _TimestampStreamer:
    """A streamer that records the time of each call. The first call has the prompt, and the second the first token."""

    def __init__(self) -> None:
        self.timestamps: list[float] = []

    def put(self, token_ids: Any) -> None:
        self.timestamps.append(time.perf_counter())

    def end(self) -> None:
        pass


def make_transformers_config(method: Method) -> Any:
    """Returns the transformers config of the method's backbone."""
    return transformers.CONFIG_MAPPING[method.backbone.family].from_dict(copy.deepcopy(method.backbone.config))


def make_transformers_image_processor(method: Method) -> Callable[..., Any]:
    """Returns transformers' image processor with the method's size limits. It accepts arrays or Pillow images."""
    chat = method.processor.chat
    size_options: dict[str, Any]
    if chat.tiling:
        name, size_options = "GotOcr2ImageProcessor", {"crop_to_patches": True, "max_patches": chat.tiling.max_tiles}
    else:
        min_pixels, max_pixels = (1, MAX_PIXELS) if chat.frame_size else chat.pixel_range
        name, size_options = (
            "Qwen2VLImageProcessor",
            {"size": {"shortest_edge": min_pixels, "longest_edge": max_pixels}},
        )
    processor_class = getattr(transformers, name if transformers.utils.is_torchvision_available() else f"{name}Pil")
    # Qwen2.5-VL's config on the hub has its limits under older keys, which would override `size`.
    preprocessor_config = omit_keys(method.backbone.preprocessor, "min_pixels", "max_pixels")
    processor = processor_class.from_dict(preprocessor_config | size_options)

    def process_images(images: Sequence[Any], **options: Any) -> Any:
        if size := chat.frame_size:
            images = [Image.fromarray(np.asarray(image)).resize((size[0], size[1])) for image in images]
        inputs = processor(images, **options)
        inputs.pop("num_patches", None)
        return inputs

    return process_images


def make_token_type_inputs(input_ids: Any, config: Any) -> dict[str, Any]:
    """Returns the `mm_token_type_ids` input, from which Qwen models compute their rotary positions."""
    if config.model_type == "internvl":
        return {}
    return {"mm_token_type_ids": (input_ids == config.image_token_id).int()}


class PyTorchBaseline:
    """The inference baseline: transformers' processor, model and `generate`, with the same token counts as JAX."""

    def __init__(self, method: Method, use_gpu: bool) -> None:
        self.device, dtype = "cuda" if use_gpu else "cpu", getattr(torch, method.dtype.name)
        model_class = transformers.AutoModelForImageTextToText
        if model_directory := method.backbone.directory:
            self.model = model_class.from_pretrained(model_directory.name, dtype=dtype).to(self.device)
        else:
            with torch.device(self.device):
                self.model = model_class.from_config(make_transformers_config(method), dtype=dtype).eval()
        self.processor = make_transformers_image_processor(method)

    def time_batch(self, requests: Sequence[BaselineRequest], max_length: int, **options: Any) -> tuple[float, float]:
        """Returns the seconds until the first token and until the last. All prompts must have the same length.

        `max_length` sizes a static cache. A constant value lets different requests share one compiled program.
        """
        start_time, streamer = time.perf_counter(), _TimestampStreamer()
        images = [read_pixels(image).copy() for request in requests for image in request.images]
        image_inputs = self.processor(images, return_tensors="pt", device=self.device).to(self.device)
        prompt_ids = np.stack([request.prompt_ids for request in requests])
        input_ids = torch.tensor(prompt_ids, dtype=torch.long, device=self.device)
        new_token_count = max(request.new_token_count for request in requests)
        final_length = input_ids.shape[1] + new_token_count

        def is_finished(token_ids: Any, scores: Any, **unused: Any) -> Any:
            return torch.full((len(requests),), token_ids.shape[1] >= final_length, device=self.device)

        output_ids = self.model.generate(
            input_ids=input_ids,
            attention_mask=torch.ones_like(input_ids),
            **make_token_type_inputs(input_ids, self.model.config),
            **image_inputs,
            do_sample=False,
            min_new_tokens=new_token_count,
            max_length=max_length,
            stopping_criteria=[is_finished],
            streamer=streamer,
            **options,
        ).cpu()
        end_time = time.perf_counter()
        if output_ids.shape[1] != final_length:
            raise RuntimeError(f"generate returned {output_ids.shape[1]} tokens, expected {final_length}.")
        return streamer.timestamps[1] - start_time, end_time - start_time

    def iterate_latency_results(self, requests: Sequence[BaselineRequest]) -> Iterator[dict[str, Any]]:
        """Times each request once per variant. After each variant, yields the results so far; the fastest counts."""
        variants: dict[str, dict[str, Any]] = {"eager": {}}
        if self.device == "cuda":  # With a static cache, `generate` applies torch.compile to its decode step.
            variants["static_cache_compiled"] = {"cache_implementation": "static"}
        max_length = max(len(request.prompt_ids) + request.new_token_count for request in requests)
        results: dict[str, dict[str, float]] = {}
        for name, options in variants.items():
            log.info("Baseline, %s: warming up", name)
            for request in requests if self.device == "cuda" else ():  # A CPU compiles nothing.
                self.time_batch([request], max_length, **options)
            with suspend_background_jobs():
                timings = [self.time_batch([request], max_length, **options) for request in requests]
            prefill_seconds, total_seconds = zip(*timings, strict=True)
            prefill_ms = compute_percentiles(prefill_seconds)["p50_ms"]
            results[name] = compute_percentiles(total_seconds) | {"prefill_p50_ms": prefill_ms}
            log.info("Baseline, %s: %s", name, results[name])
            mean_token_count = float(np.mean([request.new_token_count for request in requests]))
            yield {
                "peer_p50_ms": min(result["p50_ms"] for result in results.values()),
                "peer_prefill_p50_ms": min(result["prefill_p50_ms"] for result in results.values()),
                "peer": {"tokens": mean_token_count, "repeats": len(requests), "variants": dict(results)},
            }

    def measure_throughput(self, request: BaselineRequest, batch_size: int) -> dict[str, Any]:
        """Times one eager batch of `batch_size` copies of `request`."""
        batch, max_length = [request] * batch_size, len(request.prompt_ids) + request.new_token_count
        if self.device == "cuda":
            self.time_batch(batch, max_length)
        return {
            "peer_plans_per_second": round(batch_size / self.time_batch(batch, max_length)[1], 3),
            "peer_workload": f"one eager batch of {batch_size} copies of the middle scene",
        }


class TorchOneVL(nn.Module):
    """The training baseline: OneVL on transformers' models, with SDPA and gradient checkpointing.

    It does less work than the official OneVL trainer: no padding, no unused vision towers, and logits only at targets.
    `components` has the same component names and parameter paths as the JAX model.
    """

    def __init__(self, method: OneVL, component_names: Collection[str]) -> None:
        super().__init__()
        self.method = method
        config = make_transformers_config(method)
        self.model = transformers.AutoModel.from_config(config, attn_implementation="sdpa")
        if method.processor.chat.tiling:
            self.tower: Any = nn.ModuleDict(
                {name: getattr(self.model, name) for name in method.get_component("vision").shapes}
            )
            projector, nested_models = self.model.multi_modal_projector, [self.model.vision_tower]
        else:
            self.tower, projector, nested_models = self.model.visual, self.model.visual.merger, []
        if "decoder" not in component_names:
            self.model.language_model = None
        modules = {name: self._make_component(name, config.text_config) for name in sorted(component_names)}
        self.components = nn.ModuleDict(modules)
        for module in (*modules.values(), *nested_models):
            if isinstance(module, transformers.PreTrainedModel):
                module.gradient_checkpointing_enable({"use_reentrant": False})
                module.disable_input_require_grads()  # Otherwise a frozen model would be differentiated too.
        self.activations: dict[str, Any] = {}
        projector.register_forward_hook(
            lambda module, inputs, output: self.activations.update(image_tokens=output.detach().flatten(0, -2))
        )
        if "decoder" in component_names:
            self.model.language_model.norm.register_forward_pre_hook(
                lambda module, inputs: self.activations.update(pre_norm_states=inputs[0][0])
            )

    def _make_component(self, name: str, text_config: Any) -> nn.Module:
        hidden_size, flax_module = text_config.hidden_size, self.method.get_component(name).module
        if name in ("vision", "decoder"):
            return self.tower if name == "vision" else self.model.language_model
        if name.endswith("_decoder"):
            config = type(text_config).from_dict(text_config.to_dict() | {"vocab_size": flax_module.config.vocab_size})
            return transformers.AutoModel.from_config(config, attn_implementation="sdpa")
        first_layers = nn.Linear(hidden_size, hidden_size), nn.GELU()
        if name.endswith("_projection"):
            return nn.Sequential(*first_layers, nn.Linear(hidden_size, hidden_size), nn.LayerNorm(hidden_size))
        output_layer = nn.Linear(hidden_size // 2, int(np.prod(flax_module.shape)))
        mlp = nn.Sequential(*first_layers, nn.Linear(hidden_size, hidden_size // 2), nn.GELU(), output_layer)
        return nn.ModuleDict({"net": mlp})

    def make_inputs(self, sample: Sample, loss_names: Collection[str]) -> dict[str, Any]:
        """Returns the unpadded tensors of one example, on the model's device."""
        example = self.method.processor.encode_example(sample, loss_names)
        inputs: dict[str, Any] = {
            "response_start": int(example["response_start"]),
            "waypoints": example.get("waypoints"),
            "tokens": example["tokens"][: example["length"]].astype(np.int64),
        }
        for modality in ("language", "visual"):
            if f"{modality}_target" in example:
                inputs[modality] = example[f"{modality}_target"][: example[f"{modality}_length"]].astype(np.int64)
        images = [read_pixels(image).copy() for image in sample.images]
        inputs |= make_transformers_image_processor(self.method)(images, return_tensors="np")
        device = next(self.parameters()).device
        return {key: torch.tensor(x, device=device) if isinstance(x, np.ndarray) else x for key, x in inputs.items()}

    def forward(self, inputs: dict[str, Any], loss_names: Collection[str]) -> dict[str, Any]:
        """Returns the mean of each loss in `loss_names`."""
        losses, start, tokens = {}, inputs["response_start"], inputs["tokens"]
        image_inputs = {key: inputs[key] for key in ("pixel_values", "image_grid_thw") if key in inputs}
        if set(loss_names) == {"pretraining"}:
            self.model.get_image_features(**image_inputs)
            return {"pretraining": self._compute_explanation_loss("visual", [self.activations["image_tokens"]], inputs)}
        token_types = make_token_type_inputs(tokens[None], self.model.config)
        outputs = self.model(input_ids=tokens[None], **token_types, **image_inputs, use_cache=False)
        latent_states = self.activations.pop("pre_norm_states")[
            start : start + self.method.processor.latent_spans.length
        ]
        if "main" in loss_names:
            hidden_states = outputs.last_hidden_state[0][start - 1 : -1]
            losses["main"] = _compute_torch_cross_entropy(self.components["decoder"], hidden_states, tokens[start:])
        for modality in sorted({"language", "visual"} & set(loss_names)):
            span = getattr(self.method.processor.latent_spans, modality)
            latents = self.components[f"{modality}_projection"](latent_states[span.start : span.stop])
            context = [self.activations["image_tokens"], latents]
            losses[modality] = self._compute_explanation_loss(modality, context, inputs)
        if "head" in loss_names:
            waypoints = self.components["waypoint_head"].net(latent_states[-1]).reshape_as(inputs["waypoints"])
            losses["head"] = (waypoints - inputs["waypoints"]).abs().mean()
        return losses

    def _compute_explanation_loss(self, modality: str, context: list[Any], inputs: dict[str, Any]) -> Any:
        decoder, targets = self.components[f"{modality}_decoder"], inputs[modality]
        embeddings = torch.cat([*context, decoder.embed_tokens(targets)])
        hidden_states = decoder(inputs_embeds=embeddings[None], use_cache=False).last_hidden_state[0]
        return _compute_torch_cross_entropy(decoder, hidden_states[-len(targets) - 1 : -1], targets)


def _compute_torch_cross_entropy(decoder: Any, hidden_states: Any, targets: Any) -> Any:
    logits = nn.functional.linear(hidden_states, decoder.embed_tokens.weight)
    return nn.functional.cross_entropy(logits.float(), targets)


def benchmark_pytorch_stage(trainer: Trainer, step_count: int, use_gpu: bool) -> dict[str, Any]:
    """Times the trainer's only stage on one device, with the config's `state_dtype` and a micro-batch size of 1."""
    config, [stage], device = trainer.config, trainer.stages, "cuda" if use_gpu else "cpu"
    method: Any = trainer.experiment.method
    with torch.device(device):
        model = TorchOneVL(method, get_stage_component_names(method, stage)).to(getattr(torch, config.state_dtype))
    for name, component in model.components.items():
        component.requires_grad_(any(path.startswith(f"{name}/") for path in stage.trainable))
    trainable_weights = [weight for weight in model.parameters() if weight.requires_grad]
    adam_config = config.optimizer
    optimizer = torch.optim.AdamW(
        trainable_weights, 1e-5, (adam_config.b1, adam_config.b2), adam_config.eps, fused=True
    )
    inputs = model.train().make_inputs(trainer.experiment.train[0], stage.losses)

    def run_step() -> None:
        for _ in range(stage.batch_size):
            with torch.autocast(device, torch.bfloat16, enabled=config.dtype == "bfloat16"):
                loss: Any = sum(stage.losses[name] * value for name, value in model(inputs, stage.losses).items())
            (loss / stage.batch_size).backward()
        grad_norm = nn.utils.clip_grad_norm_(trainable_weights, adam_config.clip_norm)
        optimizer.step()
        optimizer.zero_grad()
        grad_norm.item()  # Synchronizes with the GPU.

    # AdamW allocates its moments in its first step. Without this one, a single timed step's peak would omit them.
    for weight in trainable_weights:
        weight.grad = torch.zeros_like(weight)
    optimizer.step()
    optimizer.zero_grad()
    step_seconds = measure_step_seconds(run_step, step_count, warmup_count=2 if use_gpu else 0)
    peak_bytes = torch.cuda.max_memory_allocated() if use_gpu else get_peak_host_bytes()
    return {"samples_per_second": stage.batch_size / step_seconds, "peak_gb": peak_bytes / 1e9}
