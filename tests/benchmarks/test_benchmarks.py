"""The inference benchmarks run and count correctly. No test asserts a duration."""

import dataclasses
import json

import jax
import numpy as np
import pytest

from latentvla_jax.benchmarks.latency import measure_throughput
from latentvla_jax.benchmarks.roofline import count_prefill_flops
from latentvla_jax.benchmarks.workload import (
    BenchmarkModel,
    BenchmarkScene,
    attach_replay,
    make_synthetic_recordings,
    select_evenly_spaced,
)
from latentvla_jax.cli.main import main
from latentvla_jax.inference.outputs import OutputOptions
from latentvla_jax.training.aot_compile import MODEL_SIZES


def run_benchmark(capsys, *flags):
    main(["benchmark", *flags])
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize(
    ("name", "token_count", "max_passes"), [("navsim", 148, 13), ("roadwork", 154, 12), ("apr1", 90, 10)]
)
def test_passes_counts_released_model_outputs(capsys, data, tiny, name, token_count, max_passes):
    flags = [f"--benchmark={name}", f"--results={data / name / 'released_results.json'}", f"--tokenizer={tiny}"]
    speculative, greedy = (run_benchmark(capsys, "passes", *flags, f"--draft_nodes={nodes}") for nodes in (64, 1))
    assert speculative["tokens"] == pytest.approx(token_count, abs=2)
    assert greedy["passes"] == pytest.approx(speculative["tokens"] - 1)
    assert speculative["passes"] <= max_passes


def test_passes_defaults_to_200_navtest_scenes(capsys, data, monkeypatch):
    monkeypatch.setenv("LATENTVLA_TEST_DATA", str(data))
    report = run_benchmark(capsys, "passes")
    assert report["samples"] == 200
    assert report["passes"] <= 13


def test_passes_rejects_results_of_another_benchmark(data):
    with pytest.raises(SystemExit, match="--benchmark=roadwork"):
        main(["benchmark", "passes", f"--results={data / 'roadwork' / 'released_results.json'}"])


def test_latency_replays_each_selected_scene(capsys, data, monkeypatch, tmp_path):
    monkeypatch.setenv("LATENTVLA_TEST_DATA", str(data))
    flags = ["--size=toy", "--image_size=64x64", "--modes=onevl", f"--report_path={tmp_path / 'report.json'}"]
    main(["benchmark", "latency", "--scenes=4", *flags])
    output = capsys.readouterr()
    report = json.loads(output.out)
    expected = run_benchmark(capsys, "passes", "--scenes=4", f"--draft_nodes={report['draft_nodes']}")
    assert (report["tokens"], report["passes"]) == (expected["tokens"], expected["passes"])
    assert (report["scenes"], report["available_scenes"], report["repeats"]) == (4, 200, 4)
    assert report["answers"] == f"replayed from {data / 'navsim' / 'navtest' / 'released_results_200.json'}"
    assert report["modes"]["onevl"]["compilations_after_warm_up"] == 0
    assert json.loads((tmp_path / "report.json").read_text()) == report
    assert f"Platform: {report['platform']}. Devices: " in output.err


@pytest.fixture(scope="module")
def smolvlm_planner():
    text_config, vision_config = MODEL_SIZES["toy"][0], {"hidden_size": 32, "intermediate_size": 64, "num_heads": 2}
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setitem(MODEL_SIZES, "tiny", (text_config, vision_config | {"model_type": "idefics3"}))
        model = BenchmarkModel(None, "tiny", None, "float32", make_synthetic_recordings(), num_layers=1)
    return model.make_planner("answer_only", None, jax.devices()[0])


@pytest.fixture(scope="module")
def scene():
    return BenchmarkScene(make_synthetic_recordings()[0], [np.zeros((64, 64, 3), np.uint8)])


def test_replay_ends_with_end_of_turn_id_of_model(smolvlm_planner, scene):
    [plan] = smolvlm_planner.run_requests([scene.prepare_request(smolvlm_planner)], OutputOptions())
    assert plan.tokens["answer"][-1] == smolvlm_planner.method.backbone.tokenizer.token_to_id("<end_of_utterance>")
    assert plan.text.endswith(scene.recording.output.replace("<|im_end|>", "<end_of_utterance>"))


def test_replay_raises_if_tokens_differ_from_recording(smolvlm_planner, scene):
    request = smolvlm_planner.prepare(scene.images, prompt=scene.recording.prompt)
    request = attach_replay(request, {"answer": [smolvlm_planner.method.processor.chat.end_of_turn_id, 1]})
    with pytest.raises(RuntimeError, match=r"answer \(1 tokens\) differs from the recording \(2 tokens\)"):
        smolvlm_planner.run_requests([request], OutputOptions())


def test_throughput_prefills_recorded_prefix(smolvlm_planner, scene, monkeypatch):
    prefixes, prepare_sample = set(), smolvlm_planner.prepare_sample

    def record_prefix(sample, answer_prefix, question):
        prefixes.add(answer_prefix)
        return prepare_sample(sample, answer_prefix, question)

    monkeypatch.setattr(smolvlm_planner, "prepare_sample", record_prefix)
    recording = dataclasses.replace(scene.recording, prefix="[", output=scene.recording.output[1:])
    measure_throughput([smolvlm_planner], [scene._replace(recording=recording)], row_count=1, batch_size=1)
    assert prefixes == {"["}


@pytest.mark.parametrize(("size", "uses_test_tokenizer"), [("4b", True), ("smolvlm-256m", False)])
def test_default_tokenizer_fits_size(capsys, data, monkeypatch, tmp_path, size, uses_test_tokenizer):
    models = []
    monkeypatch.setenv("LATENTVLA_TEST_DATA", str(data))
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(BenchmarkModel, "save_random_weights", lambda model, directory: models.append(model))
    report = run_benchmark(capsys, "weights", f"--size={size}", "--output_path=~/model")
    assert (models[0].method.backbone.tokenizer.get_vocab_size() > 151_000) == uses_test_tokenizer
    assert report["folder"] == str(tmp_path / "model")


@pytest.mark.parametrize(("count", "expected"), [(1, [5]), (2, [2, 7]), (10, [*range(10)]), (99, [*range(10)])])
def test_select_evenly_spaced_returns_interval_midpoints(count, expected):
    assert select_evenly_spaced(range(10), count) == expected


def test_count_prefill_flops_returns_30_teraflop_for_standard_workload():
    method = BenchmarkModel(None, "4b", None, "bfloat16", make_synthetic_recordings()).method
    example = {"grids": np.array([[68, 120]]), "length": np.array(2350)}
    assert count_prefill_flops(method, example) == pytest.approx(30e12, rel=0.03)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["latency", "--modes=hed"], "Did you mean 'head'"),
        (["latency", "--image_size=big"], "--image_size=big"),
        (["latency", "--frame_directory=no_such_directory"], "--frame_directory=no_such_directory"),
        (["passes", "--benchmark=navsin"], "Did you mean 'navsim'"),
        (["weights", "--output_path=."], r"--output_path=\. already exists"),
    ],
)
def test_benchmark_rejects_invalid_flags(flags, message):
    with pytest.raises(SystemExit, match=message):
        main(["benchmark", *flags])
