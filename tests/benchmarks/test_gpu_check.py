"""The GPU check's scheduling, with small shell commands as parts, and its real parts at toy size on the CPU."""

import json
import os
import runpy
import shlex
import subprocess
import sys
import types

import pytest

from latentvla_jax.cli.main import main

RESULT_NAMES = {
    "latency": ["latency"],
    "train": ["train"],
    "throughput": ["throughput"],
    "peer": ["peer"],
    "modes": ["modes"],
    "explanations": ["explanations"],
    "sizes": ["large_frame", "small_frame"],
    "apr1": ["apr1"],
    "methods": ["methods"],
    "start": ["first_start", "second_start"],
}
SLOW_PARTS = {"train", "peer", "explanations", "throughput", "sizes", "apr1", "start"}


@pytest.fixture(scope="module")
def gpu_check(pytestconfig):
    return types.SimpleNamespace(**runpy.run_path(str(pytestconfig.rootpath / "launch" / "gpu_check.py")))


def get_statuses(summary):
    return {name: part["status"] for name, part in summary.items()}


def read_reports(result_directory):
    return {path.stem: json.loads(path.read_text()) for path in sorted(result_directory.glob("*.json"))}


def run_toy_part(name, data_directory, result_directory):
    variables = {"SIZE": "toy", "RESULTS": result_directory, "LATENTVLA_TEST_DATA": data_directory}
    environment = {key: value for key, value in os.environ.items() if "PYTEST" not in key}
    environment |= {key: str(value) for key, value in variables.items()} | {"JAX_NUM_CPU_DEVICES": "1"}
    subprocess.run(["make", "gpu-check", f"PART={name}", f"PYTHON={sys.executable}"], check=True, env=environment)
    reports = read_reports(result_directory)
    assert get_statuses(reports.pop("summary")) == {name: "passed"}
    return reports


def test_gpu_check_continues_after_failure_and_timeout(gpu_check, tmp_path, monkeypatch):
    monkeypatch.setitem(gpu_check.GpuCheck.run_parts.__globals__, "GPU_RELEASE_SECONDS", 0)
    parts = {
        "tests": gpu_check.CheckPart(background_commands=[["false"]], reserved_seconds=0),
        "hangs": gpu_check.CheckPart([["sleep", "600"]], reserved_seconds=0.3),
        "fails": gpu_check.CheckPart([["echo", "the cause"], ["false"]], reserved_seconds=50),
        "passes": gpu_check.CheckPart([["true"]], background_commands=[["false"]], reserved_seconds=50),
    }
    summary = gpu_check.GpuCheck(parts, tmp_path, time_limit=100).run_parts()
    assert get_statuses(summary) == {"tests": "failed", "hangs": "timed out", "fails": "failed", "passes": "passed"}
    assert json.loads((tmp_path / "summary.json").read_text()) == summary
    assert "\nthe cause\n" in (tmp_path / "fails.log").read_text()


@pytest.mark.parametrize("suspends_jobs_itself", [False, True])
def test_gpu_check_suspends_background_jobs_during_measurement(gpu_check, tmp_path, suspends_jobs_itself):
    counter_path, marker_path = tmp_path / "counter", tmp_path / "measured"
    counter, marker = shlex.quote(str(counter_path)), shlex.quote(str(marker_path))
    background_script = f"until [ -e {marker} ]; do echo >> {counter}; sleep 0.01; done"
    measurement_script = f"""
import pathlib, time
from latentvla_jax.benchmarks.background_jobs import suspend_background_jobs
counter = pathlib.Path({str(counter_path)!r})
with suspend_background_jobs():
    time.sleep(0.2)
    size = counter.stat().st_size
    time.sleep(0.3)
    assert counter.stat().st_size == size
pathlib.Path({str(marker_path)!r}).touch()
"""
    counter_path.touch()
    parts = {
        "background": gpu_check.CheckPart(background_commands=[["sh", "-c", background_script]], reserved_seconds=0),
        "timed": gpu_check.CheckPart(
            [[sys.executable, "-c", measurement_script]], suspends_jobs_itself=suspends_jobs_itself
        ),
    }
    summary = gpu_check.GpuCheck(parts, tmp_path, time_limit=60).run_parts()
    assert get_statuses(summary) == {"background": "passed", "timed": "passed"}


def test_gpu_check_ends_compilation_jobs_before_preallocating_part(gpu_check, tmp_path, monkeypatch):
    monkeypatch.setitem(gpu_check.GpuCheck.run_parts.__globals__, "GPU_RELEASE_SECONDS", 0)
    monkeypatch.delenv("XLA_PYTHON_CLIENT_PREALLOCATE", raising=False)
    parts = {
        "training": gpu_check.CheckPart(
            [["sh", "-c", 'test -z "$XLA_PYTHON_CLIENT_PREALLOCATE"']], preallocates_gpu_memory=True
        ),
        "inference": gpu_check.CheckPart(
            [["sh", "-c", 'test "$XLA_PYTHON_CLIENT_PREALLOCATE" = false']], background_commands=[["sleep", "600"]]
        ),
    }
    summary = gpu_check.GpuCheck(parts, tmp_path, time_limit=60).run_parts()
    assert get_statuses(summary) == {"training": "passed", "inference": "passed"}
    assert summary["inference"]["background_status"] == "killed"
    assert summary["inference"]["background_end_s"] <= summary["training"]["start_s"]


@pytest.mark.slow
def test_gpu_check_runs_through_make(tmp_path):
    assert list(run_toy_part("headline", tmp_path, tmp_path)["headline"]["modes"]) == ["onevl", "head"]


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name in SLOW_PARTS)) for name in RESULT_NAMES]
)
def test_gpu_check_part_runs_at_toy_size(gpu_check, name, request, tmp_path, monkeypatch):
    if name in SLOW_PARTS:
        reports = run_toy_part(name, request.getfixturevalue("data") if name == "apr1" else tmp_path, tmp_path)
    else:  # In this process, the commands share their imports and traces.
        monkeypatch.setenv("LATENTVLA_TEST_DATA", str(tmp_path))
        for _, _, *arguments in gpu_check.make_parts("toy", tmp_path, tmp_path)[name].commands:
            main(["benchmark", *arguments])
        reports = read_reports(tmp_path)
    assert list(reports) == RESULT_NAMES[name]
    for report in reports.values():
        for metrics in report.get("stages", {"": report}).values():
            assert metrics.keys() & {"p50_ms", "plans_per_second", "mfu"}
            has_baseline = any(key.startswith("peer_") for key in metrics)
            assert has_baseline == (name in ("latency", "peer", "throughput", "train"))


@pytest.mark.slow
def test_gpu_check_train_part_reuses_background_compilation(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", str(tmp_path / "cache"))
    assert run_toy_part("train", tmp_path, tmp_path)["train"]["stages"]["stage2"]["speedup"] > 0
    assert len(list((tmp_path / "cache").glob("jit_*step-*-cache"))) == 1


@pytest.mark.slow
def test_gpu_check_lora_part_trains_with_background_compilation(gpu_check, tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", str(tmp_path / "cache"))
    steps = run_toy_part("lora", tmp_path, tmp_path)["lora"]["steps"]
    assert len(steps) >= gpu_check.LORA_STEP_COUNT
    assert all(step["stage"] == "stage2" and step["grad_norm"] > 0 for step in steps)
    assert len(list((tmp_path / "cache").glob("jit_*step-*-cache"))) == 1
