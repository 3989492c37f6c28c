"""Measures the latency of one plan and the throughput of batch inference."""

import dataclasses
import itertools
import json
import logging
import pathlib
import tempfile
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, override

import numpy as np
from PIL import Image

from latentvla_jax.benchmarks.background_jobs import suspend_background_jobs
from latentvla_jax.benchmarks.roofline import DevicePeakRates, estimate_roofline_seconds
from latentvla_jax.benchmarks.timing import CompilationCounter, compute_percentiles
from latentvla_jax.benchmarks.workload import BenchmarkScene, ReplayPlanner, attach_replay, make_random_params
from latentvla_jax.data.rows import JsonDataSource
from latentvla_jax.data.sample import Sample
from latentvla_jax.inference.batch_inference import plan_rows
from latentvla_jax.inference.outputs import OutputOptions, Plan
from latentvla_jax.inference.planner import Planner
from latentvla_jax.inference.request import Request
from latentvla_jax.inference.result_rows import AnswerPrefix
from latentvla_jax.inference.result_writer import ResultWriter
from latentvla_jax.methods.processor import apply_encoding
from latentvla_jax.study.configs import StudyEntry
from latentvla_jax.training.aot_compile import make_synthetic_experiment

log = logging.getLogger(__name__)

_PROFILED_PLAN_COUNT = 12


class LatencyMode(NamedTuple):
    """The requested output, and the method that computes it. A `method_name` of None is the model's own method."""

    output_options: OutputOptions
    method_name: str | None = None


LATENCY_MODES = {
    "onevl": LatencyMode(OutputOptions()),
    "head": LatencyMode(OutputOptions(answer=False, head=True)),
    "explicit": LatencyMode(OutputOptions(), "explicit_cot"),
    **{name: LatencyMode(OutputOptions(), name) for name in ("answer_only", "coconut", "codi", "sim_cot")},
    "reasoning": LatencyMode(OutputOptions(answer=False, reasoning=True)),
    "future": LatencyMode(OutputOptions(answer=False, future=True)),
}


class LatencyResult(NamedTuple):
    """The reported metrics, and the duration in seconds of each timed plan."""

    metrics: dict[str, Any]
    durations: Sequence[float]


def measure_latency(
    planner: Planner,
    label: str,
    output_options: OutputOptions,
    request_factories: Sequence[Callable[[], Request]],
    plan_count: int,
    peak_rates: DevicePeakRates,
) -> LatencyResult:
    """Times `plan_count` plans, cycling through `request_factories`, which has one entry per scene.

    Each duration covers `Planner.prepare` and `Planner.run_requests` at batch size 1, from decoded pixels on the host
    to waypoints on the host. A plan that triggers a compilation is timed again, so no duration includes compilation.
    """

    def time_plan(index: int, profile: bool) -> tuple[Plan, float]:
        start_time = time.perf_counter()
        request = request_factories[index % len(request_factories)]()
        [plan] = planner.run_requests([request], dataclasses.replace(output_options, profile=profile))
        return plan, time.perf_counter() - start_time

    def time_compiled_plan(index: int, profile: bool) -> tuple[Plan, float]:
        previous_count = compilations.count
        result = time_plan(index, profile)
        return result if compilations.count == previous_count else time_plan(index, profile)

    start_time = time.perf_counter()
    planner.load_components(output_options)
    load_seconds = time.perf_counter() - start_time
    log.info("%s: compiling and warming up", label)
    _, first_plan_seconds = time_plan(0, profile=False)
    log.info("%s: timing %d plans", label, plan_count)
    # Synchronizing after each step is free on a CPU, so there the timed plans also provide the per-step split.
    is_cpu = planner.device.platform == "cpu"
    with CompilationCounter() as compilations, suspend_background_jobs():
        plans, durations = zip(*(time_compiled_plan(index, is_cpu) for index in range(plan_count)), strict=True)
        profiled_indices = np.linspace(0, plan_count - 1, min(plan_count, _PROFILED_PLAN_COUNT), dtype=int)
        profiled_plans = plans if is_cpu else [time_compiled_plan(index, True)[0] for index in profiled_indices]

    def get_median_ms(step: str) -> float:
        return round(float(np.median([plan.seconds.get(step, 0) for plan in profiled_plans])) * 1e3, 2)

    [output_name] = output_options.outputs
    mean_decode_steps = float(np.mean([plan.passes.get(output_name, 0) for plan in plans]))
    example = request_factories[0]().arrays
    device_durations = [total - plan.seconds["preprocessing"] for plan, total in zip(plans, durations, strict=True)]
    metrics: dict[str, Any] = compute_percentiles(durations) | {
        "mean_ms": round(float(np.mean(durations)) * 1e3, 2),
        "p50_without_preprocessing_ms": compute_percentiles(device_durations)["p50_ms"],
        "prompt_tokens": int(example["length"]),
        "tokens": float(np.mean([len(plan.tokens.get(output_name, ())) for plan in plans])),
        "passes": mean_decode_steps,
        "split_ms": {step: get_median_ms(step) for step in ("preprocessing", "vision", "prefill", "head")}
        | {step: get_median_ms(f"{output_name}_{step}") for step in ("drafting", "verification")},
        "load_s": round(load_seconds, 2),
        "first_plan_s": round(first_plan_seconds, 2),
        "compile_s": round(max(first_plan_seconds - durations[0], 0), 2),
        "compilations_after_warm_up": compilations.count,
    }
    # The roofline assumes that every layer runs, which is not true of methods that exit early.
    if output_name in ("answer", "head") and planner.method.plan_output == "answer":
        num_decode_steps = mean_decode_steps + planner.method.latent_pass_count
        roofline_ms = estimate_roofline_seconds(planner.method, example, num_decode_steps, peak_rates) * 1e3
        metrics |= {"floor_ms": round(roofline_ms, 2), "times_floor": round(metrics["p50_ms"] / roofline_ms, 2)}
    log.info("%s: %s", label, metrics)
    return LatencyResult(metrics, durations)


def measure_config_latency(
    entry: StudyEntry,
    image_size: tuple[int, int],
    num_layers: int,
    plan_count: int,
    peak_rates: DevicePeakRates,
    **planner_options: Any,
) -> dict[str, Any]:
    """Returns the latency metrics of the model of `entry.config`, with random weights, on the synthetic sample.

    The model's device memory is freed on return.
    """
    experiment = make_synthetic_experiment(entry.config, image_size, num_layers)
    method, sample, device = experiment.method, experiment.train[0], planner_options["device"]
    planner = ReplayPlanner(
        method,
        lambda name: make_random_params(method.get_component(name), device),
        **planner_options,
    )
    generates_text = method.plan_output == "answer"
    replay_tokens = {}
    if generates_text:
        response_ids = method.processor.chat.encode_text(
            method.processor.format_response(method.settings, apply_encoding(method.processor.encoding, sample))
        )
        replay_tokens["answer"] = [
            *response_ids[len(method.processor.get_assistant_prefix().tokens) :],
            method.processor.chat.end_of_turn_id,
        ]

    def prepare_request() -> Request:
        return attach_replay(planner.prepare_sample(sample), replay_tokens)

    output_options = OutputOptions(answer=generates_text, head=not generates_text)
    return measure_latency(planner, entry.label, output_options, [prepare_request], plan_count, peak_rates).metrics


class _RecordedPrefix(AnswerPrefix):
    """The recorded answer prefix, which each row stores in its ground-truth field."""

    @override
    def format_for_sample(self, sample: Sample) -> str:
        return sample.answer


def write_scene_images(scenes: Sequence[BenchmarkScene], directory: pathlib.Path) -> list[list[str]]:
    """Writes each distinct image as a JPEG file, and returns each scene's file paths."""
    paths: dict[int, str] = {}
    for image in (image for scene in scenes for image in scene.images):
        if id(image) not in paths:
            paths[id(image)] = str(directory / f"{len(paths)}.jpg")
            Image.fromarray(image).save(paths[id(image)], quality=90)
    return [[paths[id(image)] for image in scene.images] for scene in scenes]


def measure_throughput(
    planners: Sequence[Planner], scenes: Sequence[BenchmarkScene], row_count: int, batch_size: int
) -> dict[str, Any]:
    """Times the code path of `infer` on a test file of `row_count` rows that cycle through `scenes`.

    The duration includes JPEG decoding, batching and writing the result file.
    A short file runs first, to compile. If the timed file still triggers a compilation, it is timed again.
    """

    def attach_recording(index: int, request: Request) -> Request:
        recording = scenes[index % len(scenes)].recording
        return attach_replay(request, recording.encode_replay_tokens(planners[0], request))

    with tempfile.TemporaryDirectory() as directory_name:
        directory = pathlib.Path(directory_name)
        rows = [
            {"messages": [{"role": "user", "content": recording.prompt}], "images": paths, "GT": recording.prefix}
            for (recording, _), paths in zip(scenes, write_scene_images(scenes, directory), strict=True)
        ]

        def time_file(name: str, count: int) -> float:
            test_path = directory / f"{name}.jsonl"
            test_path.write_text(
                "".join(json.dumps(row) + "\n" for row in itertools.islice(itertools.cycle(rows), count))
            )
            start_time = time.perf_counter()
            samples, result_writer = JsonDataSource(str(test_path)), ResultWriter(str(directory / f"{name}.json"))
            plan_rows(
                planners, samples, result_writer, OutputOptions(), _RecordedPrefix(), batch_size, attach_recording
            )
            return time.perf_counter() - start_time

        warmup_seconds = time_file("warmup", min(row_count, 2 * batch_size * len(planners)))
        with CompilationCounter() as compilations:
            seconds = time_file("timed", row_count)
        if compilations.count:
            seconds = time_file("retimed", row_count)
    return {
        "plans_per_second": round(row_count / seconds, 3),
        "rows": row_count,
        "batch_size": batch_size,
        "warm_up_s": round(warmup_seconds, 2),
    }
