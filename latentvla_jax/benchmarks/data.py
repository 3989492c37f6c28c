"""The speed of the input pipeline, data validation, training startup and motion-primitive clustering."""

import itertools
import json
import logging
import multiprocessing
import os
import pathlib
import tempfile
import time
from collections.abc import Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import numpy as np
from PIL import Image

from latentvla_jax.benchmarks.timing import get_peak_host_bytes
from latentvla_jax.data.images import read_image_size, read_pixels
from latentvla_jax.data.input_pipeline import DataLoader
from latentvla_jax.data.readers.dataset import read_rows
from latentvla_jax.data.records import ArrayRecordDataSource
from latentvla_jax.data.row_validation import validate_dataset
from latentvla_jax.data.rows import JsonDataSource
from latentvla_jax.data.sample import Sample
from latentvla_jax.driving.scene import PLAN_STEPS, STEP_SECONDS
from latentvla_jax.methods.onevl.method import OneVL
from latentvla_jax.prepare.run import prepare
from latentvla_jax.tokenization.encodings import EncodingSettings, MotionEncoding
from latentvla_jax.tokenization.prompts import PROMPT_FORMATS
from latentvla_jax.training.aot_compile import make_synthetic_backbone, make_synthetic_sample
from latentvla_jax.training.config import load_config
from latentvla_jax.training.experiment import build_experiment
from latentvla_jax.weights.backbone import create_backbone, read_tokenizer
from latentvla_jax.weights.model_directory import ModelDirectory

log = logging.getLogger(__name__)

_PRESET = "onevl:apr1"  # The preset with the largest max_length, which is the only difference among them.
_BATCH_SIZE = 8
_DISTINCT_ROW_COUNT = 64
_BASELINE_SAMPLE_COUNT = 16
_RECORD_COUNT = 256
_SYMLINKS_PER_DIRECTORY = 1000
_PER_CORE_KEY = "samples_per_second_per_core"

Row = dict[str, Any]


def benchmark_input_pipeline(
    rows_path: str | None = None,
    image_root: str = "",
    tokenizer: str | None = None,
    batches: int = 32,
    threads: int = 8,
    checked_rows: int = 4000,
    startup_rows: Sequence[int] = (10_000, 100_000),
    peer: bool = False,
) -> dict[str, Any]:
    """Times the first rows of a training file, or a synthetic row of NAVSIM's size if `rows_path` is None.

    A rate "per core" is samples divided by the CPU seconds of all threads, so it is independent of the core count.
    """
    with tempfile.TemporaryDirectory() as name:
        directory = pathlib.Path(name)
        source = JsonDataSource(rows_path, image_root) if rows_path else _write_synthetic_rows(directory)
        original_samples = [source[index] for index in range(min(len(source), _DISTINCT_ROW_COUNT))]
        method = _make_method(original_samples, tokenizer)
        # Validates the original rows first, so that an error names the user's file and not a temporary copy.
        validate_dataset(original_samples, validator := method.make_validator(), validator.fingerprint)
        rows = [source.rows[index] for index in range(len(original_samples))]
        samples = JsonDataSource(
            _write_rows(directory / "rows.jsonl", rows, checked_rows), source.image_root or os.getcwd()
        )

        result: dict[str, Any] = {
            "rows": rows_path or "synthetic",
            "tokenizer": tokenizer or "synthetic",
            "image_size": "{1}x{0}".format(*read_image_size(original_samples[0].images[0])),
            "threads": threads,
            **_measure_rates(samples, method, batches, threads),
        }
        records_path = _write_rows(directory / "records.jsonl", rows, min(checked_rows, _RECORD_COUNT))
        prepare(directory / "records", read_rows(records_path, samples.image_root), frame_tokenizer="none")
        result["records"] = _measure_rates(ArrayRecordDataSource(directory / "records"), method, batches, threads)
        if peer:
            result |= _measure_baseline_rate(method, original_samples)
            for rates in (result, result["records"]):
                rates["speedup"] = round(rates[_PER_CORE_KEY] / result[f"peer_{_PER_CORE_KEY}"], 1)
        if startup_rows:
            result["startup"] = _measure_startup(directory, original_samples[0], startup_rows, threads)
        return result


def _measure_rates(samples: Sequence[Sample], method: OneVL, batches: int, threads: int) -> dict[str, Any]:
    log.info("Validating %d samples and reading %d batches of %d", len(samples), batches, _BATCH_SIZE)
    timer = _Timer()
    shape_table = validate_dataset(samples, method.make_validator(), None, threads).shapes
    validation_rates = timer.compute_rates(len(samples))
    # The warm-up has a separate loader, so that no timed batch is prefetched before the timer starts.
    _exhaust_iterable(_make_data_loader(samples, method, shape_table, 2).iterate_batches(0, threads))
    timer = _Timer()
    _exhaust_iterable(_make_data_loader(samples, method, shape_table, batches).iterate_batches(0, threads))
    return {"check": validation_rates} | timer.compute_rates(batches * _BATCH_SIZE)


def _make_data_loader(samples: Sequence[Sample], method: Any, shape_table: Any, steps: int) -> DataLoader:
    return DataLoader(
        samples,
        lambda sample: method.processor.encode_example(sample, method.loss_names),
        _BATCH_SIZE,
        0,
        steps,
        shape_table,
        token_array_names=method.processor.token_array_names,
    )


class _Timer:
    def __init__(self) -> None:
        self.start_time, self.start_cpu_time = time.perf_counter(), time.process_time()

    def compute_rates(self, sample_count: int) -> dict[str, Any]:
        return {
            "samples_per_second": round(sample_count / (time.perf_counter() - self.start_time), 1),
            _PER_CORE_KEY: round(sample_count / (time.process_time() - self.start_cpu_time), 1),
        }


def _exhaust_iterable(batches: Iterable) -> None:
    for _ in batches:
        pass


def _write_rows(path: pathlib.Path, rows: Sequence[Row], count: int) -> str:
    with path.open("w") as file:
        file.writelines(itertools.islice(itertools.cycle(json.dumps(row) + "\n" for row in rows), count))
    return str(path)


def _make_row(prompt: str, images: Sequence[Any], answer: str) -> Row:
    return {"messages": [{"role": "user", "content": prompt}], "images": list(images), "GT": answer}


def _write_synthetic_rows(directory: pathlib.Path) -> JsonDataSource:
    sample = make_synthetic_sample()
    Image.fromarray(read_pixels(sample.images[0])).save(directory / "frame.jpg")
    targets = {"think_steps": sample.reasoning, "future_image_tokens": sample.future()}
    row = _make_row(sample.prompt, ["frame.jpg"], sample.answer) | targets
    return JsonDataSource(_write_rows(directory / "synthetic.jsonl", [row], 1), str(directory))


def _make_method(samples: Sequence[Sample], tokenizer: str | None) -> OneVL:
    """Returns the preset's method for preprocessing, without weights."""
    config = load_config(_PRESET, {})
    if tokenizer:
        backbone = create_backbone(read_tokenizer(ModelDirectory(tokenizer)), {}, {})
    else:
        backbone = make_synthetic_backbone(OneVL, config, samples[0], {}, {})
    return OneVL(
        backbone, OneVL.make_settings(OneVL.processor_class.infer_settings(samples, {}) | config.settings.to_dict())
    )


def _measure_baseline_rate(method: OneVL, samples: Sequence[Sample]) -> dict[str, Any]:
    """Times transformers' image processor on the image files, without row parsing, tokenization or batching."""
    import torch

    from latentvla_jax.benchmarks.pytorch_baseline import make_transformers_image_processor

    processor = make_transformers_image_processor(method)

    def process_sample(sample: Sample) -> None:
        processor([read_pixels(image).copy() for image in sample.images], return_tensors="pt")

    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # Idle threads busy-wait, which would inflate the baseline's CPU time.
    try:
        process_sample(samples[0])
        timer = _Timer()
        _exhaust_iterable(map(process_sample, itertools.islice(itertools.cycle(samples), _BASELINE_SAMPLE_COUNT)))
        return {
            "peer": type(processor).__name__,
            f"peer_{_PER_CORE_KEY}": timer.compute_rates(_BASELINE_SAMPLE_COUNT)[_PER_CORE_KEY],
        }
    finally:
        torch.set_num_threads(threads)


def _measure_startup(directory: pathlib.Path, template: Sample, counts: Sequence[int], threads: int) -> dict[str, Any]:
    """Measures `train` until its first batch: "cold" at the first start, and "warm" with cached validation.

    Each start runs in a new process. The ratios compare the last row count with the previous one.
    """
    result: dict[str, Any] = {"rows": list(counts)}
    # A fork server's children do not inherit this process's peak memory.
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver"), max_tasks_per_child=1) as pool:
        for index, count in enumerate(counts):
            path = _write_short_rows(directory / f"start-{index}", template, count)
            for cache_state in ("cold", "warm"):
                log.info("Starting %s on %d rows", cache_state, count)
                for name, value in pool.submit(_time_startup, path, threads).result().items():
                    result.setdefault(cache_state, {}).setdefault(name, []).append(value)
    if len(counts) > 1:
        for metrics in (result["cold"], result["warm"]):
            for name, ratio in (("seconds", "time_ratio"), ("megabytes", "memory_ratio")):
                metrics[ratio] = round(metrics[name][-1] / metrics[name][-2], 2)
    return result


def _write_short_rows(directory: pathlib.Path, template: Sample, count: int) -> pathlib.Path:
    """Writes `count` short rows, each with a distinct image path that resolves through symlinks to one frame.

    A million full rows would occupy 50 GB.
    """
    (directory / "frames").mkdir(parents=True)
    for index in range(min(count, _SYMLINKS_PER_DIRECTORY)):
        (directory / "frames" / str(index)).symlink_to(os.path.abspath(str(template.images[-1])))
    for index in range(-(-count // _SYMLINKS_PER_DIRECTORY)):
        (directory / str(index)).symlink_to("frames")
    rows = (
        _make_row("Plan.", ["{}/{}".format(*divmod(index, _SYMLINKS_PER_DIRECTORY))], template.answer)
        for index in range(count)
    )
    with (directory / "rows.jsonl").open("w") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)
    return directory / "rows.jsonl"


def _time_startup(path: pathlib.Path, threads: int) -> dict[str, float]:
    """Times startup until the first epoch's last batch. Memory is this process's peak increase, without workers."""
    os.environ["XDG_CACHE_HOME"] = str(path.parent / "cache")
    config = load_config(_PRESET, {})
    config.init_from = ""  # Trains a tokenizer on the rows instead of downloading one.
    config.data.train, config.data.image_root, config.data.threads = str(path), str(path.parent), threads
    initial_peak_bytes, timer = get_peak_host_bytes(), _Timer()
    experiment = build_experiment(config)
    steps = max(len(experiment.train) // _BATCH_SIZE, 1)
    _exhaust_iterable(
        _make_data_loader(experiment.train, experiment.method, experiment.shapes, steps).iterate_batches(
            steps - 1, threads
        )
    )
    return {
        "seconds": round(time.perf_counter() - timer.start_time, 2),
        "megabytes": round((get_peak_host_bytes() - initial_peak_bytes) / 1e6, 1),
    }


def make_synthetic_trajectories(count: int, seed: int = 0) -> np.ndarray:
    """Returns synthetic trajectories [count, 8, 3]. 20% start at rest, 25% turn, and the rest are nearly straight."""
    rng = np.random.default_rng(seed)

    def sample_per_trajectory(std: Any) -> np.ndarray:
        return rng.normal(0, std, (count, 1))

    def sample_random_walk(std: float) -> np.ndarray:
        return rng.normal(0, std, (count, PLAN_STEPS)).cumsum(1)

    initial_speed = np.where(rng.random((count, 1)) < 0.2, -1.0, rng.gamma(3.5, 1.6, (count, 1)))
    acceleration = sample_per_trajectory(0.5) + sample_random_walk(0.12)
    speed = np.clip(initial_speed + STEP_SECONDS * acceleration.cumsum(1), 0, 20)
    curvature_std = np.where(rng.random((count, 1)) < 0.25, 0.05, 0.001)
    curvature = sample_per_trajectory(curvature_std) * (1 + sample_random_walk(0.15)) + sample_random_walk(2e-4)
    heading_delta = STEP_SECONDS * np.clip(speed * curvature, -0.6, 0.6)
    heading = heading_delta.cumsum(1)
    positions = (STEP_SECONDS * speed * np.exp(1j * (heading - heading_delta / 2))).cumsum(1)
    noise = rng.normal(0, (0.004, 0.004, 4e-4), (count, PLAN_STEPS, 3))
    return np.stack([positions.real, positions.imag, heading], -1) + noise


def benchmark_clustering(trajectory_count: int) -> dict[str, Any]:
    """Times the conversion of answer text to motion primitives. `peak_bytes` is the peak of the entire process."""
    answers = [
        PROMPT_FORMATS["navsim"].trajectory.format_waypoints(plan)
        for plan in make_synthetic_trajectories(trajectory_count)
    ]
    settings = EncodingSettings("motion", motion_trajectories=trajectory_count)
    start_time, start_cpu_time = time.perf_counter(), time.process_time()
    primitives = MotionEncoding.compute_assets(settings, answers)["motion_primitives"]
    return {
        "data": "synthetic",
        "trajectories": trajectory_count,
        "steps": trajectory_count * PLAN_STEPS,
        "primitives": len(primitives),
        "seconds": round(time.perf_counter() - start_time, 1),
        "cpu_seconds": round(time.process_time() - start_cpu_time, 1),
        "peak_bytes": get_peak_host_bytes(),
    }
