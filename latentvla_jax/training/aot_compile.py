"""Builds synthetic workloads, and reports whether each stage fits in device memory by compiling it ahead of time."""

import contextlib
import json
import logging
import math
import re
import time
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from ml_collections import ConfigDict
from tokenizers import Tokenizer

from latentvla_jax.data.input_pipeline import ShapeTable
from latentvla_jax.data.sample import Sample
from latentvla_jax.data.tokenizer import train_tokenizer
from latentvla_jax.driving.reasoning import describe
from latentvla_jax.layers.sharding import count_bytes_per_device, make_mesh
from latentvla_jax.methods import find_method
from latentvla_jax.methods.base import Method
from latentvla_jax.sandbox.render import render
from latentvla_jax.sandbox.world import make_scene
from latentvla_jax.tokenization.frames import format_frames
from latentvla_jax.tokenization.prompts import IMAGE_TAG, PROMPT_FORMATS
from latentvla_jax.training.experiment import Experiment, build_experiment, build_stage_methods
from latentvla_jax.training.initialization import get_trainable_dtype
from latentvla_jax.training.memory_estimate import HEADROOM_FRACTION, ArraySpecs
from latentvla_jax.training.stages import Stage
from latentvla_jax.training.trainer import StageRuntime, Trainer
from latentvla_jax.utils.errors import InputError, make_unknown_name_error
from latentvla_jax.weights.backbone import Backbone, create_backbone, read_backbone, select_backbone_family
from latentvla_jax.weights.model_directory import ModelDirectory

log = logging.getLogger(__name__)

# The synthetic workload: a full-size model and a NAVSIM-sized sample, built without downloads or data.

FRAME_SIZE, FUTURE_GRID = (1920, 1080), (2, 24, 43)
NAVTRAIN_SAMPLE_COUNT = 103_288  # The number of samples in NAVSIM's navtrain split.

_QWEN_VOCAB = {"vocab_size": 151_936}
_TINY_WIDTHS = {"hidden_size": 32, "intermediate_size": 64}
_TINY_ATTENTION = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32}
_TINY_TEXT = _TINY_WIDTHS | _TINY_ATTENTION | {"num_hidden_layers": 1}
_TINY_VISION = _TINY_WIDTHS | {"depth": 1, "num_heads": 2}
_QWEN3, _QWEN2_5, _INTERNVL = ({"model_type": family} for family in ("qwen3_vl", "qwen2_5_vl", "internvl"))
_INTERNVL_EMBEDDINGS = {"vocab_size": 151_674, "tie_word_embeddings": False}


def _make_text_config(
    hidden_size: int, intermediate_size: int, num_layers: int, num_heads: int, num_kv_heads: int
) -> dict[str, Any]:
    return {
        "hidden_size": hidden_size,
        "intermediate_size": intermediate_size,
        "num_hidden_layers": num_layers,
        "num_attention_heads": num_heads,
        "num_key_value_heads": num_kv_heads,
    }


_QWEN2_7B = _make_text_config(3584, 18944, 28, 28, 4)

MODEL_SIZES: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    "4b": (_QWEN_VOCAB, _QWEN3),
    "2b": (_QWEN_VOCAB | _make_text_config(2048, 6144, 28, 16, 8), _QWEN3),
    "toy": (_TINY_TEXT, _TINY_VISION | _QWEN3 | {"deepstack_visual_indexes": [0]}),
    "internvl-1b": (_INTERNVL_EMBEDDINGS, _INTERNVL),
    "internvl-2b": (_INTERNVL_EMBEDDINGS | _make_text_config(1536, 8960, 28, 12, 2), _INTERNVL),
    "internvl-8b": (_INTERNVL_EMBEDDINGS | _QWEN2_7B, _INTERNVL),
    "internvl-toy": (_TINY_TEXT, _TINY_VISION | _INTERNVL | {"patch_size": 16, "image_size": 64}),
    "qwen2.5-3b": (_QWEN_VOCAB, _QWEN2_5),
    "qwen2.5-7b": (_QWEN2_7B | {"vocab_size": 152_064, "tie_word_embeddings": False}, _QWEN2_5),
    "qwen2.5-toy": (_TINY_TEXT, _TINY_VISION | _QWEN2_5 | {"depth": 2}),
    "smolvlm-256m": ({"vocab_size": 49_280}, {"model_type": "idefics3"}),
}
"""The `text` and `vision` arguments of `create_backbone` by model. "model_type" in `vision` selects the family."""

HUB_MODEL_SIZE_NAMES = {
    "Qwen/Qwen3-VL-4B-Instruct": "4b",
    "Qwen/Qwen3-VL-2B-Instruct": "2b",
    "OpenGVLab/InternVL3-1B-hf": "internvl-1b",
    "OpenGVLab/InternVL3-2B-hf": "internvl-2b",
    "OpenGVLab/InternVL3-8B-hf": "internvl-8b",
    "Qwen/Qwen2.5-VL-3B-Instruct": "qwen2.5-3b",
    "Qwen/Qwen2.5-VL-7B-Instruct": "qwen2.5-7b",
    "HuggingFaceTB/SmolVLM-256M-Instruct": "smolvlm-256m",
}

_EMBEDDING_PADDING_ROWS = 267  # The rows of Qwen's embedding that have no token.
# A pre-tokenizer pattern that splits driving text into about as many tokens as Qwen's tokenizer does.
_QWEN_SPLIT_PATTERN = r"\d|\],|><|>\n| ?\p{L}+| [\[<-]|-\p{L}+|\s|."


def override_layer_counts(sizes: tuple[dict, dict], num_layers: int, num_vision_layers: int) -> tuple[dict, dict]:
    """Returns `sizes` with `num_layers` decoder layers and `num_vision_layers` vision layers. 0 keeps the count."""
    text, vision = sizes
    text_depth = {"num_hidden_layers": num_layers}
    vision_depth = {"depth": num_vision_layers, "deepstack_visual_indexes": list(range(num_vision_layers))[:3]}
    return text | (text_depth if num_layers else {}), vision | (vision_depth if num_vision_layers else {})


def make_synthetic_sample(
    size: tuple[int, int] = FRAME_SIZE, future_grid: tuple[int, ...] = FUTURE_GRID, image_count: int = 1
) -> Sample:
    """Returns a synthetic sample with the token counts of a real one. `size` is (width, height)."""
    scene, prompt_format = make_scene(0), PROMPT_FORMATS["navsim"]
    frame = np.resize(render(scene), (size[1], size[0], 3))
    return Sample(
        source_location="the synthetic sample",
        images=[frame] * image_count,
        prompt=IMAGE_TAG * (image_count - 1) + prompt_format.format_prompt(scene.ego),
        answer=prompt_format.trajectory.format_waypoints(scene.future),
        reasoning=" ".join((describe(scene).split() * 80)[:72]),
        future=lambda: format_frames(np.random.default_rng(0).integers(0, 64, future_grid)),
    )


def make_synthetic_backbone(
    method_class: type[Method], config: ConfigDict, sample: Sample, text: Mapping, vision: Mapping
) -> Backbone:
    """Returns a backbone of the given sizes. Its tokenizer is trained on `sample` and padded to the real one's size."""
    family = select_backbone_family(vision, config.model.family)
    settings = method_class.make_settings(config.settings.to_dict())
    texts = [*method_class.processor_class.get_tokenizer_texts(settings, sample), *family.chat_template.texts]
    tokenizer_json = json.loads(train_tokenizer(texts, 1024, _QWEN_SPLIT_PATTERN).to_str())
    vocab = tokenizer_json["model"]["vocab"]
    special_tokens = [token["content"] for token in tokenizer_json.pop("added_tokens")]
    padded_size = text.get("vocab_size", 0) - _EMBEDDING_PADDING_ROWS - len(special_tokens)
    vocab |= {f"unused{token_id}": token_id for token_id in range(len(vocab), padded_size)}
    tokenizer = Tokenizer.from_str(json.dumps(tokenizer_json))
    tokenizer.add_special_tokens(special_tokens)
    return create_backbone(tokenizer, dict(text), dict(vision), family.name)


def make_repeated_sample_experiment(config: ConfigDict, backbone: Backbone, sample: Sample) -> Experiment:
    """Returns an experiment whose training set repeats `sample` as many times as NAVSIM has training samples."""
    method_class = find_method(config.method)
    settings = method_class.make_settings(
        method_class.processor_class.infer_settings([sample], {}) | config.settings.to_dict()
    )
    method = method_class(
        backbone, settings, config.dtype, assets=method_class.processor_class.compute_assets(settings, [sample])
    )

    def make_shape_table(method: Method) -> ShapeTable:
        example = method.processor.encode_example(sample, method.available_losses)
        return {
            key: np.broadcast_to(array.shape, (NAVTRAIN_SAMPLE_COUNT, array.ndim)) for key, array in example.items()
        }

    stage_methods = build_stage_methods(config, method)
    stage_shapes = {name: make_shape_table(stage_method) for name, stage_method in stage_methods.items()}
    return Experiment(
        method, [sample] * NAVTRAIN_SAMPLE_COUNT, (), method.assets, {}, make_shape_table(method), stage_shapes
    )


def make_synthetic_experiment(
    config: ConfigDict, size: tuple[int, int] = FRAME_SIZE, num_layers: int = 0
) -> Experiment:
    """Returns the config's model with a synthetic sample. Downloads nothing if the sizes of `init_from` are known.

    Args:
        size: the width and height of each frame.
        num_layers: the number of decoder layers and of vision layers; 0 keeps the model's.
    """
    method_class = find_method(config.method)
    image_count = PROMPT_FORMATS[config.preset].image_count if config.preset in PROMPT_FORMATS else 1
    settings = method_class.make_settings(config.settings.to_dict())
    sample = method_class.processor_class.complete_synthetic_sample(
        settings, make_synthetic_sample(size, image_count=image_count)
    )
    if config.init_from and config.init_from not in HUB_MODEL_SIZE_NAMES:
        if num_layers:
            raise InputError(f"The layer count of init_from={config.init_from} cannot be changed to {num_layers}.")
        return make_repeated_sample_experiment(config, read_backbone(ModelDirectory(config.init_from)), sample)
    config_sizes = config.model.text.to_dict(), config.model.vision.to_dict()
    sizes = override_layer_counts(
        MODEL_SIZES[HUB_MODEL_SIZE_NAMES[config.init_from]] if config.init_from else config_sizes,
        num_layers,
        num_layers,
    )
    return make_repeated_sample_experiment(
        config, make_synthetic_backbone(method_class, config, sample, *sizes), sample
    )


# The memory report, which needs neither the devices nor the weights.

MAX_DEVICES = 1024
# The program never runs, so its machine code is not optimized. Its schedule minimizes memory, as on an accelerator.
_AOT_COMPILER_OPTIONS = {
    "xla_backend_optimization_level": 0,
    "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
}


def build_memory_report(
    config: ConfigDict, device_count: int, capacity: int, stage_names: list[str], compile_steps: bool
) -> dict[str, Any]:
    """Returns the result of the `memory` command. Must be called before anything else initializes JAX.

    Args:
        capacity: the bytes of each device.
        stage_names: the stages to report; empty for all.
        compile_steps: whether to compile each step, in addition to the estimate from shapes.
    """
    for name in set(stage_names) - set(config.stage_order):
        raise make_unknown_name_error("stage in --stages", name, config.stage_order)
    mesh = make_mesh(config.mesh, config.batch_size, _create_virtual_devices(device_count))
    experiment, workload = _build_workload(config)
    trainer = Trainer(config, experiment, mesh)
    for name in set(stage_names) - {stage.name for stage in trainer.stages}:
        raise InputError(f"--stages: {name} does not run under these settings.")
    params = get_initial_param_specs(trainer)
    reports = {
        stage.name: _build_stage_report(trainer, stage, params, capacity, compile_steps)
        for stage in trainer.stages
        if not stage_names or stage.name in stage_names
    }
    return {
        "devices": device_count,
        "device_bytes": capacity,
        "mesh": dict(mesh.shape),
        "workload": workload,
        "parameters": sum(leaf.size for leaf in params.values()),
        "max_state_bytes": max(report["parameter_bytes"] + report["optimizer_bytes"] for report in reports.values()),
        "fits": all(report["fits"] for report in reports.values()),
        "stages": reports,
        "note": (
            "Parameter and optimizer bytes are exact. `fits` is computed from them and `counted_bytes`, and reserves "
            f"{HEADROOM_FRACTION:.0%} of the device for the compiler. `temporary_bytes` comes from compiling for a "
            "CPU, which upcasts bf16 and has no fused attention: see docs/scaling.md."
        ),
    }


def _create_virtual_devices(count: int) -> list[Any]:
    if not 0 < count <= MAX_DEVICES:
        raise InputError(f"--devices must be between 1 and {MAX_DEVICES}, not {count}.")
    with contextlib.suppress(RuntimeError):  # JAX is already initialized, and may have enough devices.
        jax.config.update("jax_num_cpu_devices", count)
        jax.config.update("jax_platforms", "cpu")
    if len(devices := jax.devices("cpu")) < count:
        raise InputError(f"JAX is already initialized with {len(devices)} CPU devices. Use a new process for {count}.")
    return devices[:count]


def _build_workload(config: ConfigDict) -> tuple[Experiment, str]:
    """Returns the experiment to measure and its description."""
    if config.data.train or config.data.sandbox_scenes:
        return build_experiment(config), f"the largest shapes in {config.data.train or 'the sandbox'}"
    experiment = make_synthetic_experiment(config)
    return experiment, f"synthetic: {len(experiment.train[0].images)} 1920x1080 frame(s) a sample"


def get_initial_param_specs(trainer: Trainer) -> ArraySpecs:
    """Returns the specs of the result of `create_initial_params`, assuming that `init_from` is stored in bf16."""
    config, method = trainer.config, trainer.experiment.method

    def get_dtype(path: str, leaf: Any) -> Any:
        if path in trainer.trained_paths:
            return get_trainable_dtype(method, config, path, leaf)
        is_pretrained = (
            config.init_from and method.get_component(path.partition("/")[0]).compute_dtype and "/lora_" not in path
        )
        return jnp.bfloat16 if is_pretrained else leaf.dtype

    return {path: jax.ShapeDtypeStruct(leaf.shape, get_dtype(path, leaf)) for path, leaf in trainer.shapes.items()}


def _build_stage_report(
    trainer: Trainer, stage: Stage, params: ArraySpecs, capacity: int, compile_step: bool
) -> dict[str, Any]:
    runtime = trainer.build_stage_runtime(stage, params, capacity)
    estimate = runtime.memory_estimate
    report: dict[str, Any] = {
        "parameter_bytes": estimate.parameters,
        "optimizer_bytes": count_bytes_per_device(runtime.train_step.state),
        "counted_bytes": {name: getattr(estimate, name) for name in ("gradients", "stacked", "activations")},
        "total_bytes": sum(estimate),
        "fits": estimate.fits_in(capacity),
        "remat_policy": runtime.train_step.method.stack_config.remat_policy,
        "micro_batches": runtime.batch_sharder.micro_batch_shape[0],
    }
    if compile_step:
        log.info("Compiling %s for %d device(s)", stage.name, trainer.mesh.size)
        start_time = time.perf_counter()
        compiled = runtime.train_step.trace(runtime.largest_batch).lower().compile(_AOT_COMPILER_OPTIONS)
        report |= {
            "temporary_bytes": compiled.memory_analysis().temp_size_in_bytes,
            "gathered_shapes": [str(list(shape)) for shape in sorted(set(parse_all_gather_shapes(compiled.as_text())))],
            "compile_seconds": round(time.perf_counter() - start_time, 1),
        }
    gigabytes = (size / 1e9 for size in (estimate.parameters, estimate.optimizer, sum(estimate), capacity))
    status = "fits" if report["fits"] else "DOES NOT FIT"
    log.info("%s: %.1f GB of parameters, %.1f of moments, %.1f in total, of %.0f: %s", stage.name, *gigabytes, status)
    if not report["fits"]:
        report["advice"] = _suggest_config_changes(trainer.config, runtime, capacity)
        log.info("Try: %s", "; ".join(report["advice"]))
    return report


def parse_all_gather_shapes(hlo_text: str) -> list[tuple[int, ...]]:
    """Returns the output shapes of the all-gather operations in `hlo_text`."""
    results = re.findall(r"= (.*?) all-gather(?:-start)?\(", hlo_text)
    return [tuple(map(int, dims.split(","))) for result in results for dims in re.findall(r"\[([\d,]+)\]", result)]


def _suggest_config_changes(config: ConfigDict, runtime: StageRuntime, capacity: int) -> list[str]:
    """Returns the applicable ways to save memory. Those that do not affect the trained weights come first."""
    estimate, mesh = runtime.memory_estimate, runtime.batch_sharder.mesh
    available_bytes = (1 - HEADROOM_FRACTION) * capacity - estimate.activations
    total_state_bytes = (sum(estimate) - estimate.activations) * mesh.size / mesh.shape["data"]
    required_devices = 2 ** math.ceil(math.log2(max(total_state_bytes / max(available_bytes, 1), 1)))
    suggestions = {
        "--config.micro_batch_size=1": runtime.batch_sharder.examples_per_device > 1,
        "--config.remat=true --config.remat_policy=auto": runtime.train_step.method.stack_config.remat_policy != "full",
        "--config.mesh=1,-1,-1, since the data axis replicates the state": mesh.shape["data"] > 1,
        f"--config.scan_layers=false, which saves over {estimate.stacked / 1e9:.1f} GB": estimate.stacked > 0,
        f"--devices={required_devices}": available_bytes > 0 and mesh.shape["data"] == 1,
        "--config.state_dtype=bfloat16, which halves the state": config.state_dtype == "float32",
        "--config.lora.rank=64, which trains only adapters": not config.lora.rank,
        "a lower --config.settings.max_pixels, which shortens every sequence": True,
    }
    return [suggestion for suggestion, is_applicable in suggestions.items() if is_applicable]
