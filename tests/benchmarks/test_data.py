import json

import pytest

from latentvla_jax.benchmarks import data as benchmark
from latentvla_jax.data import row_validation
from latentvla_jax.methods.processor import SampleValidator

SMALL_OPTIONS = {"batches": 1, "threads": 2, "checked_rows": 8, "startup_rows": ()}


@pytest.fixture(autouse=True)
def use_small_batches(monkeypatch):
    monkeypatch.setattr(benchmark, "_BATCH_SIZE", 2)
    monkeypatch.setattr(benchmark, "_BASELINE_SAMPLE_COUNT", 1)


def test_input_pipeline_defaults_to_full_size_synthetic_rows():
    result = json.loads(json.dumps(benchmark.benchmark_input_pipeline(**SMALL_OPTIONS)))
    assert (result["rows"], result["tokenizer"], result["image_size"]) == ("synthetic", "synthetic", "1920x1080")
    assert result["samples_per_second_per_core"] > 0 and "speedup" not in result
    assert result["records"]["samples_per_second_per_core"] > 0


def test_startup_validates_rows_once_and_stats_frames_every_time(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", "")  # Restores the variable after _time_startup sets it.
    monkeypatch.setattr(row_validation, "_MIN_SAMPLES_FOR_CACHE", 1)
    monkeypatch.setattr(benchmark, "_SYMLINKS_PER_DIRECTORY", 4)
    validated_samples, stat_paths = [], set()
    validate_sample, get_stat = SampleValidator.__call__, row_validation.get_file_stat
    monkeypatch.setattr(
        SampleValidator,
        "__call__",
        lambda self, sample: validated_samples.append(sample) or validate_sample(self, sample),
    )
    monkeypatch.setattr(row_validation, "get_file_stat", lambda path: stat_paths.add(path) or get_stat(path))
    path = benchmark._write_short_rows(tmp_path / "start", benchmark._write_synthetic_rows(tmp_path)[0], 10)
    for _ in ("cold", "warm"):
        stat_paths.clear()
        benchmark._time_startup(path, 1)
        assert len(validated_samples) == len(stat_paths) == 10


@pytest.mark.slow
def test_startup_reports_peak_memory_per_process():
    startup = benchmark.benchmark_input_pipeline(**SMALL_OPTIONS | {"startup_rows": (8, 80)})["startup"]
    for metrics in (startup["cold"], startup["warm"]):
        assert min(metrics["megabytes"]) > 2 * 1920 * 1080 * 3 / 1e6  # The size of one decoded batch.
        assert metrics["time_ratio"] == round(metrics["seconds"][1] / metrics["seconds"][0], 2)


@pytest.mark.slow
def test_input_pipeline_reports_speedup_over_baseline(data, tiny):
    result = benchmark.benchmark_input_pipeline(
        str(data / "navsim" / "train.jsonl"), tokenizer=str(tiny), peer=True, **SMALL_OPTIONS
    )
    ratio = result["samples_per_second_per_core"] / result["peer_samples_per_second_per_core"]
    assert result["speedup"] == round(ratio, 1)
