"""The inference benchmarks: latency, throughput, accuracy and decode steps.

A benchmark with a baseline is a generator of reports. Each report extends the previous one, and the last is complete.
"""

import argparse
import dataclasses
import functools
import importlib.metadata
import os
import pathlib
import platform
import statistics
import tempfile
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from etils import epath
from tokenizers import Tokenizer

from latentvla_jax.benchmarks.background_jobs import suspend_background_jobs
from latentvla_jax.benchmarks.latency import (
    LATENCY_MODES,
    measure_config_latency,
    measure_latency,
    measure_throughput,
    write_scene_images,
)
from latentvla_jax.benchmarks.roofline import measure_peak_rates
from latentvla_jax.benchmarks.timing import get_peak_host_bytes
from latentvla_jax.benchmarks.workload import (
    BenchmarkModel,
    BenchmarkScene,
    Recording,
    load_frames,
    make_synthetic_recordings,
    parse_image_size,
    read_recordings,
    select_evenly_spaced,
)
from latentvla_jax.data.rows import JsonDataSource
from latentvla_jax.evaluation.planner_runner import compute_mean_ade, make_full_plan_protocol, plan_samples
from latentvla_jax.inference.pipeline import get_default_batch_size
from latentvla_jax.inference.planner import Planner
from latentvla_jax.inference.speculative.factory import ProposerFactory
from latentvla_jax.inference.speculative.tree import count_decode_steps
from latentvla_jax.study.configs import parse_study_entries
from latentvla_jax.tokenization.prompts import PromptFormat, find_prompt_format
from latentvla_jax.tokenization.trajectory import ANSWER_START
from latentvla_jax.training.aot_compile import make_synthetic_sample
from latentvla_jax.utils.errors import InputError, make_unknown_name_error
from latentvla_jax.utils.runtime import find_devices

_CPU_SCENE_COUNT, _ACCELERATOR_SCENE_COUNT = 2, 200
_BASELINE_SCENE_COUNT = 3
_BASELINE_FAMILIES = ("qwen3_vl", "qwen2_5_vl", "internvl")


class _InferenceWorkload(NamedTuple):
    """`description` has the report keys that describe the scenes."""

    model: BenchmarkModel
    scenes: list[BenchmarkScene]
    devices: list[Any]
    description: dict[str, Any]


def _load_workload(flags: argparse.Namespace, plan_count: int | None) -> _InferenceWorkload:
    """Selects --scenes evenly spaced scenes, but no more than the `plan_count` plans that will be timed."""
    prompt_format, image_size = find_prompt_format(flags.benchmark), parse_image_size(flags.image_size)
    if not flags.results and prompt_format.name != "navsim":
        raise InputError(f"--benchmark={prompt_format.name} requires --results, a result file to replay.")
    all_recordings = read_recordings(flags.results, prompt_format) if flags.results else make_synthetic_recordings()
    devices = find_devices(flags.device)
    default_count = _CPU_SCENE_COUNT if devices[0].platform == "cpu" else _ACCELERATOR_SCENE_COUNT
    scene_count = flags.scenes or plan_count or default_count
    recordings = select_evenly_spaced(all_recordings, min(scene_count, plan_count or scene_count))
    frames, frame_source = load_frames(recordings, image_size, flags.frame_directory)
    scenes = [
        BenchmarkScene(recording, [frame] * prompt_format.image_count)
        for recording, frame in zip(recordings, frames, strict=True)
    ]
    description = {
        "answers": f"replayed from {flags.results or 'synthetic sandbox plans'}",
        "scenes": len(scenes),
        "available_scenes": len(all_recordings),
        "frames": frame_source,
    }
    model = BenchmarkModel(flags.model_path, flags.size, flags.tokenizer, flags.dtype, recordings, flags.layers)
    if flags.peer and model.method.backbone.family not in _BASELINE_FAMILIES:
        raise InputError(f"--peer supports {', '.join(_BASELINE_FAMILIES)}, not {model.method.backbone.family}.")
    return _InferenceWorkload(model, scenes, devices, description)


def _describe_conditions(
    flags: argparse.Namespace, workload: _InferenceWorkload, planners: Sequence[Planner]
) -> dict[str, Any]:
    packages = ("jax", "flax", *(("torch", "transformers") if flags.peer else ()))
    package_versions = {package: importlib.metadata.version(package) for package in packages}
    device = planners[0].device
    return {
        "platform": device.platform,
        "device": device.device_kind,
        "devices": len(planners),
        "cpu_cores": os.cpu_count(),
        "versions": {"python": platform.python_version()} | package_versions,
        "weights": workload.model.description,
        "tokenizer": flags.model_path or flags.tokenizer or "trained on the replayed text",
        **workload.description,
        "dtype": flags.dtype,
        "int8": flags.int8,
        "image_size": flags.image_size,
        "draft_nodes": planners[0].generator.draft_nodes,
        "peak_host_gb": round(get_peak_host_bytes() / 1e9, 2),
        "peak_device_gb": round((device.memory_stats() or {}).get("peak_bytes_in_use", 0) / 1e9, 2),
    }


def _get_baseline_tokens(planner: Planner, scene: BenchmarkScene, output_name: str) -> tuple[np.ndarray, int]:
    """Returns the prompt's token IDs, and the number of tokens that `planner` replays for `output_name`."""
    request = scene.prepare_request(planner)
    replay_tokens = scene.recording.encode_replay_tokens(planner, request)
    return request.arrays["tokens"][: request.arrays["length"]], len(replay_tokens.get(output_name, ()))


def benchmark_latency(flags: argparse.Namespace, start_time: float) -> Iterator[dict[str, Any]]:
    """Yields reports whose top-level metrics are those of the first mode. `start_time` is the command's start."""
    mode_names = flags.modes.split(",")
    for name in set(mode_names) - LATENCY_MODES.keys():
        raise make_unknown_name_error("mode", name, LATENCY_MODES)
    workload = _load_workload(flags, flags.repeats)
    model, scenes, device = workload.model, workload.scenes, workload.devices[0]
    setup_seconds = time.perf_counter() - start_time
    with suspend_background_jobs():
        peak_rates = measure_peak_rates(device, flags.dtype)
    plan_count = flags.repeats or len(scenes)
    has_reasoning = all(scene.recording.reasoning for scene in scenes)
    if not has_reasoning:
        synthetic_reasoning = make_synthetic_sample((32, 32)).reasoning
        scenes = [
            BenchmarkScene(dataclasses.replace(recording, reasoning=recording.reasoning or synthetic_reasoning), images)
            for recording, images in scenes
        ]

    planners, results = [], {}
    for name in mode_names:
        mode = LATENCY_MODES[name]
        planners.append(model.make_planner(mode.method_name, flags.draft_nodes, device, flags.int8))
        factories = [functools.partial(scene.prepare_request, planners[-1]) for scene in scenes]
        mode_plan_count = min(plan_count, 2) if name == "future" else plan_count
        results[name] = measure_latency(planners[-1], name, mode.output_options, factories, mode_plan_count, peak_rates)
        metrics = results[mode_names[0]].metrics
        report = _describe_conditions(flags, workload, planners[:1]) | {
            **{key: metrics[key] for key in ("p50_ms", "p90_ms", "p99_ms", "tokens", "passes")},
            "reasoning": "replayed" if has_reasoning else "synthetic: the results have none",
            "repeats": plan_count,
            "start_to_first_plan_s": round(setup_seconds + metrics["load_s"] + metrics["first_plan_s"], 2),
            "measured_tflops": round(peak_rates.flops_per_second / 1e12, 3),
            "measured_gb_per_second": round(peak_rates.bytes_per_second / 1e9, 1),
            "modes": {name: result.metrics for name, result in results.items()},
        }
        yield report

    if flags.peer:
        from latentvla_jax.benchmarks.pytorch_baseline import BaselineRequest, PyTorchBaseline

        durations, [output_name] = results[mode_names[0]].durations, LATENCY_MODES[mode_names[0]].output_options.outputs
        indices = select_evenly_spaced(range(min(len(scenes), len(durations))), _BASELINE_SCENE_COUNT)
        requests = []
        for index in indices:
            prompt_ids, token_count = _get_baseline_tokens(planners[0], scenes[index], output_name)
            requests.append(
                BaselineRequest(scenes[index].images, prompt_ids, token_count or round(metrics["tokens"]) or 1)
            )
        # The speedup compares both sides on the baseline's scenes.
        subset_p50_ms = round(statistics.median(durations[index] for index in indices) * 1e3, 2)
        report |= {"peer_scene_indices": indices, "p50_ms_on_peer_scenes": subset_p50_ms}
        model.release_weights(planners)
        for result in PyTorchBaseline(model.method, device.platform != "cpu").iterate_latency_results(requests):
            yield report | result | {"speedup": round(result["peer_p50_ms"] / subset_p50_ms, 2)}


def benchmark_config_latency(flags: argparse.Namespace) -> Iterator[dict[str, Any]]:
    """Yields a report after each of --configs. `times_first` is a config's median divided by the first config's."""
    if flags.peer or flags.model_path:
        raise InputError("--configs times random weights, and cannot be combined with --peer or --model_path.")
    entries, device = parse_study_entries(flags.configs, {"dtype": flags.dtype}), find_devices(flags.device)[0]
    image_size = parse_image_size(flags.image_size)
    plan_count = flags.repeats or (1 if device.platform == "cpu" else 100)
    options = {"draft_nodes": flags.draft_nodes, "int8": flags.int8, "device": device}
    peak_rates = measure_peak_rates(device, flags.dtype)
    results = {}
    for entry in entries:
        results[entry.label] = measure_config_latency(
            entry, image_size, flags.layers or 0, plan_count, peak_rates, **options
        )
        first_p50_ms = results[entries[0].label]["p50_ms"]
        results[entry.label]["times_first"] = round(results[entry.label]["p50_ms"] / first_p50_ms, 3)
        yield {
            "platform": device.platform,
            "device": device.device_kind,
            "weights": "random" + (f", cut to {flags.layers} layers" if flags.layers else ""),
            "answers": "replayed from a synthetic sandbox plan",
            "dtype": flags.dtype,
            "repeats": plan_count,
            "p50_ms": first_p50_ms,
            "configs": dict(results),
        }


def benchmark_throughput(flags: argparse.Namespace) -> Iterator[dict[str, Any]]:
    """Yields a report after the JAX measurement, and another after the baseline's."""
    workload = _load_workload(flags, flags.rows)
    model, scenes, devices, _ = workload
    is_cpu = devices[0].platform == "cpu"
    planners = [model.make_planner(None, flags.draft_nodes, device, flags.int8) for device in devices]
    batch_size = flags.batch_size or get_default_batch_size(planners[0])
    row_count = flags.rows or len(scenes) * (1 if is_cpu else len(devices))
    metrics = measure_throughput(planners, scenes, row_count, batch_size)
    report = _describe_conditions(flags, workload, planners) | metrics
    yield report
    if flags.peer:
        from latentvla_jax.benchmarks.pytorch_baseline import BaselineRequest, PyTorchBaseline

        [scene] = select_evenly_spaced(scenes, 1)
        prompt_ids, token_count = _get_baseline_tokens(planners[0], scene, "answer")
        model.release_weights(planners)
        with tempfile.TemporaryDirectory() as directory:
            [image_paths] = write_scene_images([scene], pathlib.Path(directory))
            request = BaselineRequest(image_paths, prompt_ids, token_count)
            yield report | PyTorchBaseline(model.method, not is_cpu).measure_throughput(request, batch_size)


def write_random_model(flags: argparse.Namespace) -> dict[str, Any]:
    """Writes a model directory with random weights to --output_path."""
    output_directory = epath.Path(flags.output_path)
    if output_directory.exists():
        raise InputError(f"--output_path={output_directory} already exists. Specify a new directory.")
    model = BenchmarkModel(None, flags.size, flags.tokenizer, flags.dtype, make_synthetic_recordings())
    model.save_random_weights(output_directory)
    return {"weights": model.description, "folder": str(output_directory)}


# The `Planner.from_pretrained` options that `benchmark_accuracy` compares.
_ACCURACY_VARIANTS: dict[str, dict[str, Any]] = {
    "bfloat16_plain": {"dtype": "bfloat16", "draft_nodes": 1},
    "bfloat16_tree": {"dtype": "bfloat16", "draft_nodes": 64},
    "int8_tree": {"dtype": "bfloat16", "draft_nodes": 64, "int8": True},
    "float32_tree": {"dtype": "float32", "draft_nodes": 64},
}


def benchmark_accuracy(model_path: str, data_source: JsonDataSource) -> dict[str, Any]:
    """Returns each variant's ADE, and the fraction of its answers that equal those of greedy bf16 decoding."""
    samples = list(data_source)
    plans_by_variant = {}
    for name, options in _ACCURACY_VARIANTS.items():
        planner = Planner.from_pretrained(model_path, **options)
        plans_by_variant[name], protocol = plan_samples(planner, samples, name), make_full_plan_protocol(planner)
        del planner  # Frees the weights before the next variant loads.
    reference_texts = [plan.text for plan in plans_by_variant["bfloat16_plain"]]
    return {"samples": len(samples)} | {
        name: {
            "ade": compute_mean_ade([plan.waypoints for plan in plans], samples, protocol),
            "same_text": float(np.mean([plan.text == text for plan, text in zip(plans, reference_texts, strict=True)])),
        }
        for name, plans in plans_by_variant.items()
    }


def benchmark_passes(
    recordings: Sequence[Recording], prompt_format: PromptFormat, tokenizer: Tokenizer, draft_nodes: int
) -> dict[str, Any]:
    """Returns the mean token and pass counts per answer, and the proposer's time per pass, without a model."""
    proposer_factory = ProposerFactory(tokenizer)
    answers = [tokenizer.encode(recording.output, add_special_tokens=False).ids for recording in recordings]
    start_time = time.perf_counter()
    pass_counts = []
    for recording, token_ids in zip(recordings, answers, strict=True):
        proposer = proposer_factory.make_answer_proposer(
            recording.prompt, ANSWER_START + recording.prefix, prompt_format
        )
        pass_counts.append(count_decode_steps(proposer, token_ids, draft_nodes))
    return {
        "benchmark": prompt_format.name,
        "samples": len(recordings),
        "draft_nodes": draft_nodes,
        "tokens": float(np.mean([len(token_ids) for token_ids in answers])),
        "passes": float(np.mean(pass_counts)),
        "draft_ms_per_pass": round((time.perf_counter() - start_time) * 1e3 / max(sum(pass_counts), 1), 3),
    }
