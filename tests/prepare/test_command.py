import json
import os
import shutil
import signal
import socket
import subprocess
import sys

import numpy as np
import pytest

from latentvla_jax.cli.main import main
from latentvla_jax.data.sandbox import FIRST_TEST_SEED
from latentvla_jax.data.sources import open_samples
from latentvla_jax.prepare import sandbox_logs
from latentvla_jax.sandbox.world import make_scene


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    root = tmp_path_factory.mktemp("download") / "open scène"
    main(["prepare", "sandbox", f"--output={root}", "--scenes=8", "--test_scenes=2"])
    return root


@pytest.fixture
def run_cli(capsys):
    def command(*argv):
        capsys.readouterr()
        main(argv)
        return json.loads(capsys.readouterr().out or "{}")

    return command


def make_prepare_args(logs, output):
    splits = f"--split={logs}/train.yaml", f"--test_split={logs}/test.yaml"
    return "prepare", "navsim", f"--root={logs}", *splits, f"--output={output}", "--frame_tokenizer=codebook"


def test_pipeline_runs_from_raw_logs_to_scores(logs, tmp_path, run_cli):
    prepared = run_cli(*make_prepare_args(logs, tmp_path / "records"))
    assert (prepared["records"], prepared["without_future"], prepared["test_rows"]) == (8, 0, 2)
    test_set = f"--test_set_path={prepared['test_set_path']}"

    config = "--config=onevl:smoke", f"--config.data.train={prepared['output']}"
    summary = run_cli("prepare", "check", *config)
    assert summary["commands"]["MOVE FORWARD"] == sum(make_scene(i).ego.command == "MOVE FORWARD" for i in range(8))

    short_run_flags = "--config.stage_order=stage1,head", "--config.steps_per_stage=2", "--config.batch_size=4"
    run_cli(
        "train",
        *config,
        *short_run_flags,
        f"--config.data.test={prepared['test_set_path']}",
        f"--workdir={tmp_path}/run",
    )
    steps = [json.loads(line) for line in (tmp_path / "run/metrics.jsonl").read_text().splitlines()]
    assert all(steps[0][loss] > 0 for loss in ("language", "visual"))

    results = tmp_path / "results.json"
    run_cli(
        "infer",
        f"--model_path={tmp_path}/run/export",
        test_set,
        f"--output_path={results}",
        "--head_only",
        "--device=cpu:0",
    )
    scores = run_cli("evaluate", "--benchmark=navsim", f"--results={results}", test_set)
    plans = np.array([row["float_pred"] for row in json.loads(results.read_text())])
    ground_truth = np.array([make_scene(FIRST_TEST_SEED + index).future for index in range(2)])
    assert (scores["samples"], scores["failed"]) == (2, 0)
    assert scores["ade"] == pytest.approx(np.linalg.norm((plans - ground_truth)[..., :2], axis=-1).mean(), abs=0.01)


def test_prepared_test_file_passes_strict_validation(logs, tmp_path, run_cli):
    run_cli(*make_prepare_args(logs, tmp_path))
    sources = f"--config.data.train={tmp_path}", f"--config.data.test={tmp_path}/test.jsonl"
    assert run_cli("prepare", "check", "--strict", "--config=onevl:smoke", *sources)["test"]["warnings"] == []


def test_prepare_detects_moved_root_and_regenerates_test_file(logs, tmp_path, run_cli):
    output, moved = tmp_path / "records", shutil.copytree(logs, tmp_path / "moved")
    run_cli(*make_prepare_args(logs, output))
    with pytest.raises(SystemExit, match=r"different --maps\."):
        run_cli(*make_prepare_args(logs, output), f"--maps={moved}/maps")
    with pytest.raises(SystemExit, match="different --root"):
        run_cli(*make_prepare_args(moved, output))
    with pytest.raises(SystemExit, match=r"test\.jsonl was made with a different --root"):
        run_cli(*make_prepare_args(moved, output), "--split=")
    (output / "test.jsonl").unlink()
    run_cli(*make_prepare_args(moved, output), "--split=")
    assert all(sample.images[0].startswith(str(moved)) for sample in open_samples(str(output / "test.jsonl")))
    assert len(open_samples(str(output))) == 8


def test_constant_command_changes_only_test_file(logs, tmp_path, run_cli):
    args = *make_prepare_args(logs, tmp_path), f"--test_split={logs}/train.yaml", "--allow_shared_frames"
    run_cli(*args, "--constant_command")
    commands = [make_scene(seed).ego.command for seed in range(8)]
    assert [record.ego.command for record in open_samples(str(tmp_path))] == commands != ["MOVE FORWARD"] * 8
    assert (tmp_path / "test.jsonl").read_text().count("Command: MOVE FORWARD.") == 8
    with pytest.raises(SystemExit, match="different --constant_command"):
        run_cli(*args)


def test_prepare_expands_home_directory_in_flags(logs, tmp_path, run_cli, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "logs").symlink_to(logs)
    (tmp_path / "labels.json").write_text(json.dumps([{"token": f"{3:016x}", "think_steps": "Custom."}]))
    summary = run_cli(*make_prepare_args("~/logs", "~/one"), "--maps=~/logs/maps", "--reasoning=~/labels.json")
    assert (summary["output"], summary["own_labels"]) == (str(tmp_path / "one"), 1)
    flags = "--split=~/one/test.jsonl", "--root=~", "--output=~/two", "--frame_tokenizer=~/one"
    assert run_cli("prepare", "rows", *flags)["records"] == 2
    assert not (tmp_path / "~").exists()


def test_prepare_check_decodes_every_frame(logs, tmp_path, run_cli):
    run_cli(*make_prepare_args(logs, tmp_path))
    rows = [json.loads(line) for line in (tmp_path / "test.jsonl").read_text().splitlines()]
    with open(rows[1]["images"][0], "rb") as image_file:
        (tmp_path / "cut.jpg").write_bytes(image_file.read()[:-200])
    (tmp_path / "rows.json").write_text(json.dumps([rows[0], rows[1] | {"images": [str(tmp_path / "cut.jpg")]}]))
    with pytest.raises(SystemExit, match=r"rows\.json, row 2: .*cut\.jpg"):
        run_cli("prepare", "check", "--config=onevl:smoke", f"--config.data.train={tmp_path}/rows.json")


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--root=.", "--root should be"),
        ("--split=navtrain", "neither a file"),
        ("--root=nowhere", "--root should be a directory"),
        ("--reasoning=nowhere", "--reasoning: file nowhere does not exist"),
        ("--output=/dev/null/records", "--output: /dev/null is not a directory"),
        ("--test_split={logs}/train.yaml", "such as log sandbox-0, frame 4 .* are in --split too"),
        ("--maps=nowhere", "--maps"),
        ("--num_hosts=2", "together"),
        ("--frame_tokenizer=./nowhere", "need no weights"),
    ],
)
def test_prepare_rejects_invalid_flag_before_writing(logs, tmp_path, run_cli, flag, message):
    with pytest.raises(SystemExit, match=message):
        run_cli(*make_prepare_args(logs, tmp_path / "records"), flag.format(logs=logs))
    assert not (tmp_path / "records").exists()


def test_prepare_sandbox_restarts_after_interrupt(tmp_path, run_cli, monkeypatch):
    command = "prepare", "sandbox", f"--output={tmp_path}", "--scenes=1", "--test_scenes=1"
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(sandbox_logs, "write_nuplan_map", lambda *_: signal.default_int_handler(signal.SIGINT, None))
        run_cli(*command)
    run_cli(*command)
    assert run_cli(*make_prepare_args(tmp_path, tmp_path / "records"))["records"] == 1
    with pytest.raises(SystemExit, match="not empty"):
        run_cli(*command)


@pytest.mark.slow
def test_distributed_prepare_matches_single_process(logs, tmp_path, run_cli):
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        peers = {"JAX_COORDINATOR_ADDRESS": f"127.0.0.1:{listener.getsockname()[1]}", "JAX_NUM_PROCESSES": "2"}
    command = [sys.executable, "-c", "from latentvla_jax.cli.main import main; main()"]
    command += [*make_prepare_args(logs, tmp_path / "two"), "--distributed"]
    hosts = [subprocess.Popen(command, env=os.environ | peers | {"JAX_PROCESS_ID": host}) for host in "01"]
    try:
        assert [host.wait(timeout=180) for host in hosts] == [0, 0]
    finally:
        for host in hosts:
            host.kill()
    run_cli(*make_prepare_args(logs, tmp_path / "one"))
    assert open_samples(str(tmp_path / "two")).digest == open_samples(str(tmp_path / "one")).digest
    assert (tmp_path / "two/test.jsonl").read_bytes() == (tmp_path / "one/test.jsonl").read_bytes()
