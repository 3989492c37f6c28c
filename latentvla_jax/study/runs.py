"""The runs of a study. Each is an ordinary training run with its own workdir, and resumes independently."""

import contextlib
import copy
import csv
import io
import itertools
import json
import logging
import os
import platform
import time
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from etils import epath
from ml_collections import ConfigDict

from latentvla_jax.inference.outputs import OutputOptions
from latentvla_jax.inference.planner import Planner
from latentvla_jax.study.configs import StudyEntry
from latentvla_jax.training.experiment import build_experiment, sample_evenly, validate_experiment_data
from latentvla_jax.training.run import run_training, validate_run_config
from latentvla_jax.training.workdir import validate_workdir
from latentvla_jax.utils.errors import InputError, add_error_context
from latentvla_jax.utils.files import read_json, write_atomically

log = logging.getLogger(__name__)

_SCORE_NAMES = ("pdms", "ade", "fde", "meta_action")
_TIMED_SCENE_COUNT = 24


class RunResult(NamedTuple):
    """The results of one run.

    Attributes:
        columns: the per-scene values of each available score and of "latency_ms"; NaN where a score does not apply.
        scores, metrics: the content of `eval.json`, and the rows of `metrics.jsonl`.
    """

    columns: dict[str, np.ndarray]
    scores: dict
    metrics: list[dict]


def run_entries(
    entries: Sequence[StudyEntry], seeds: Sequence[int], steps: int, directory: epath.Path
) -> dict[str, list[RunResult]]:
    """Trains every entry with every seed, then measures latencies. Returns the results by label.

    Seeds are the outer loop, so that an interrupted study already has comparable runs.
    """
    for entry in entries:  # Validates all configs before the first one trains.
        with add_error_context(entry.label):
            resolve_study_config(entry.config, steps)
    runs = [(_with_seed(entry, seed), directory / entry.label / f"seed{seed}") for seed in seeds for entry in entries]
    for entry, workdir in runs:
        validate_workdir(workdir, entry.config)
    for number, (entry, workdir) in enumerate(runs, start=1):
        name = f"{entry.label}, seed {entry.config.seed}"
        log.info("Run %d of %d: %s", number, len(runs), name)
        with add_error_context(name):
            run_training(entry.config, workdir)
        jax.clear_caches()  # The caches would retain the compiled programs of every run.
    results: dict[str, list[RunResult]] = {entry.label: [] for entry in entries}
    for entry, workdir in runs:
        columns = _read_score_columns(workdir / "report" / "samples.csv") | {
            "latency_ms": _get_latencies(workdir, entry.config)
        }
        metrics = list(map(json.loads, (workdir / "metrics.jsonl").read_text().splitlines()))
        results[entry.label].append(RunResult(columns, json.loads((workdir / "eval.json").read_text()), metrics))
    return results


def resolve_study_config(config: ConfigDict, steps: int) -> None:
    """Validates `config` and its data. If `steps` is nonzero, rescales its stages in place to that total."""
    if config.data.train and not config.data.test:
        raise InputError(
            "data.test is not set, so the run would be scored on its training rows. Set --config.data.test."
        )
    if config.data.allow_shared_frames:
        raise InputError("A study scores held-out rows, so it does not accept data.allow_shared_frames=true.")
    run_spec = validate_run_config(config)
    validate_experiment_data(config, run_spec.experiment)
    if config.data.test and all(
        sample.task for sample in sample_evenly(run_spec.experiment.test, config.data.test_samples)
    ):
        raise InputError(f"A study compares plans, but {config.data.test} has only questions.")
    if not steps:
        return
    stages = run_spec.stages
    boundaries = [0, *(round(stage.steps.stop * steps / stages[-1].steps.stop) for stage in stages)]
    for stage, (start, end) in zip(stages, itertools.pairwise(boundaries), strict=True):
        if start == end:
            raise InputError(f"--steps={steps} leaves no step for the stage {stage.name}.")
        config.stages[stage.name].steps = end - start
    config.steps_per_stage = 0


def _with_seed(entry: StudyEntry, seed: int) -> StudyEntry:
    config = copy.deepcopy(entry.config)
    config.seed = seed
    return StudyEntry(entry.label, config)


def _read_score_columns(path: epath.Path) -> dict[str, np.ndarray]:
    rows = list(csv.DictReader(io.StringIO(path.read_text())))
    return {name: np.array([float(row[name] or "nan") for row in rows]) for name in _SCORE_NAMES if name in rows[0]}


def _get_latencies(workdir: epath.Path, config: ConfigDict) -> np.ndarray:
    """Returns the latency of each timed scene in milliseconds.

    The values are cached in `latency.json`, and are measured again if the hardware or the test data changes.
    """
    path, hardware = workdir / "latency.json", [jax.local_devices()[0].device_kind, platform.machine(), os.cpu_count()]
    conditions = {"format_version": 1, "hardware": hardware, "test": config.data.test}
    record = {}
    with contextlib.suppress(InputError):  # A missing or corrupt file is a cache miss.
        record = read_json(path)
    if any(record.get(key) != value for key, value in conditions.items()):
        log.info("Timing %s", workdir)
        record = conditions | {"milliseconds": measure_plan_latencies(workdir / "export", config)}
        write_atomically(path, json.dumps(record))
    return np.array(record["milliseconds"])


def measure_plan_latencies(export_directory: epath.Path, config: ConfigDict) -> list[float]:
    """Returns the milliseconds from a sample to its waypoints at batch size 1, after a warm-up that compiles."""
    planner = Planner.from_pretrained(export_directory)
    samples = sample_evenly(
        build_experiment(config, validate_data=False, assets=planner.method.assets).test, _TIMED_SCENE_COUNT
    )
    plans_in_text, latencies = planner.method.plan_output == "answer", []
    output_options = OutputOptions(
        answer=plans_in_text,
        head=not plans_in_text,
        max_new_tokens=planner.method.processor.compute_max_new_tokens(samples),
    )
    for sample in samples * 2:
        start_time = time.perf_counter()
        planner.run_requests([planner.prepare_sample(sample)], output_options)
        latencies.append((time.perf_counter() - start_time) * 1e3)
    return latencies[len(samples) :]
