import base64
import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from latentvla_jax import InputError
from latentvla_jax.cli.main import main
from latentvla_jax.data import row_file
from latentvla_jax.inference import batch_inference, loading
from latentvla_jax.inference.outputs import OutputOptions
from latentvla_jax.inference.result_rows import AnswerPrefix
from latentvla_jax.inference.result_writer import ResultWriter


@pytest.fixture
def run_infer(tiny_export, tmp_path):
    """Runs `infer` on four rows, of which the second has a missing image and the third is truncated."""
    rows = [
        {"messages": [{"role": "user", "content": f"<image>Scene {index}."}], "images": [f"{index}.png"]}
        for index in range(4)
    ]
    rows[3]["token"] = "abc"
    lines = [json.dumps(row)[: 30 if index == 2 else None] for index, row in enumerate(rows)]
    (tmp_path / "test.jsonl").write_text("\n".join(lines))
    for index in (0, 3):
        Image.new("RGB", (128, 64), (80 * index, 9, 9)).save(tmp_path / f"{index}.png")

    def run_command(*flags):
        paths = [
            f"--model_path={tiny_export}",
            f"--test_set_path={tmp_path}/test.jsonl",
            f"--output_path={tmp_path}/out/r.json",
        ]
        main(["infer", *paths, "--max_new_tokens=8", "--device=cpu:0", *flags])
        return json.loads((tmp_path / "out" / "r.json").read_text())

    return run_command


@pytest.fixture
def forbid_weight_loading(monkeypatch):
    """Returns a function after which any read of weights fails the test."""
    return lambda: monkeypatch.setattr(loading, "load_component", lambda *_: pytest.fail("Weights were read."))


def test_infer_writes_result_for_every_row(run_infer, tmp_path, capsys):
    rows = run_infer("--float_head_type=mlp")
    assert [row["id"] for row in rows] == [0, 1, 2, "abc"]
    assert "1.png" in rows[1]["error"]
    assert "line 3: not valid JSON" in rows[2]["error"]
    assert [np.shape(row.get("float_pred")) for row in rows] == [(8, 3), (), (), (8, 3)]
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["r.json"]
    assert [row.get("cut_off") for row in rows] == [["answer"], None, None, ["answer"]]
    assert "In 2 rows the answer is truncated" in capsys.readouterr().err


def test_infer_parses_each_row_once(run_infer, tmp_path, monkeypatch):
    parsed_rows, parse_row = [], row_file._parse_row
    monkeypatch.setattr(row_file, "_parse_row", lambda content: parsed_rows.append(content) or parse_row(content))
    run_infer(f"--image_base_path={tmp_path}")
    assert len(parsed_rows) == 4


def test_infer_loads_no_weights_when_all_rows_are_reused(run_infer, forbid_weight_loading):
    first_rows = run_infer()
    forbid_weight_loading()
    assert run_infer() == first_rows


def test_infer_backs_up_results_of_other_flags(run_infer, tmp_path, capsys):
    first_rows, output_directory = run_infer(), tmp_path / "out"
    partial_content = json.dumps(first_rows[0] | {"fingerprint": "another model's"}) + "\n"
    (output_directory / "r.json.partial.jsonl").write_text(partial_content)
    second_rows = run_infer("--max_new_tokens=3")
    assert "It will be kept as r.json.1" in capsys.readouterr().err
    assert run_infer("--max_new_tokens=3") == second_rows
    run_infer("--max_new_tokens=2")
    assert [json.loads((output_directory / f"r.json.{number}").read_text()) for number in (1, 2)] == [
        first_rows,
        second_rows,
    ]
    assert (output_directory / "r.json.1.partial.jsonl").read_text().startswith(partial_content)
    assert len(list(output_directory.iterdir())) == 4


def test_float_head_output_dim_preserves_matching_waypoint_shape(run_infer, tiny_export, tmp_path):
    model_directory = shutil.copytree(tiny_export, tmp_path / "model")
    manifest = json.loads((model_directory / "latentvla.json").read_text())
    manifest["settings"]["waypoint_shape"] = [12, 2]
    (model_directory / "latentvla.json").write_text(json.dumps(manifest))
    rows = run_infer(f"--model_path={model_directory}", "--head_only", "--float_head_output_dim=24")
    assert np.shape(rows[0]["waypoints"]) == (12, 2)


def test_infer_requires_flag_for_other_prompt_format_and_warns_on_settings(run_infer, tmp_path, capsys):
    text = (tmp_path / "test.jsonl").read_text()
    prompt = "Based on the current image, predict the future drivable pathway for the ego vehicle."
    (tmp_path / "test.jsonl").write_text(text.replace("Scene 0.", prompt))
    with pytest.raises(SystemExit, match=r"line 1: .*trained on sandbox prompts, but this is a roadwork prompt"):
        run_infer()
    assert "error" not in run_infer("--no-aux_visual_condition", "--num_latent=2", "--allow_other_prompts")[0]
    stderr = capsys.readouterr().err
    assert "trained with language_condition=True, but will plan with False" in stderr
    assert "num_latent" not in stderr


def test_infer_resizes_to_training_size_and_reports_other_aspect_ratio(run_infer, tmp_path):
    expected = run_infer()[0]
    Image.new("RGB", (160, 80), (0, 9, 9)).save(tmp_path / "0.png")
    Image.new("RGB", (96, 64)).save(tmp_path / "3.png")
    rows = run_infer()
    assert (rows[0]["output_text"], rows[0]["avg_entropy"]) == (expected["output_text"], expected["avg_entropy"])
    assert "96x64, but the model was trained on 128x64" in rows[3]["error"]
    assert "error" not in run_infer("--keep_image_size")[3]


def test_infer_plans_inline_image_like_its_file(run_infer, tmp_path):
    expected, path = run_infer()[0], tmp_path / "test.jsonl"
    image = {"bytes": base64.b64encode((tmp_path / "0.png").read_bytes()).decode(), "path": None}
    path.write_text(path.read_text().replace('"0.png"', json.dumps(image)))
    assert run_infer()[0]["avg_entropy"] == expected["avg_entropy"]


def test_infer_feeds_system_turn_to_model(run_infer, tmp_path):
    first_row, path = run_infer()[0], tmp_path / "test.jsonl"
    path.write_text(path.read_text().replace('[{"role"', '[{"role": "system", "content": "Drive."}, {"role"', 1))
    assert run_infer()[0]["avg_entropy"] != first_row["avg_entropy"]


def test_infer_accepts_training_repository_flags_and_home_directory(run_infer, tiny_export, tmp_path, monkeypatch):
    expected = run_infer()
    switches = "add_assistant_prefix", "use_original_vocab", "use_all_subtokens", "use_separate_visual_latent_tokens"
    monkeypatch.setenv("HOME", str(tmp_path))
    paths = "--test_set_path=~/test.jsonl", "--output_path=~/out/r.json", "--image_base_path=~"
    assert run_infer(*paths, "--num_latent-vis", "4", *(f"--{name}" for name in switches)) == expected


@pytest.mark.parametrize("flag", ["--use_original_vocab=false", "--no-use_original_vocab"])
def test_infer_rejects_disabled_training_repository_switch(run_infer, capsys, flag):
    with pytest.raises(SystemExit):
        run_infer(flag)
    assert "--use_original_vocab=false is not supported" in capsys.readouterr().err


def test_result_writer_rejects_deeply_nested_json(tmp_path):
    nested = "[" * 1_000_000
    (tmp_path / "r.json.partial.jsonl").write_text(nested)
    assert ResultWriter(str(tmp_path / "r.json")).rows == {}
    (tmp_path / "r.json").write_text(nested)
    with pytest.raises(InputError, match=r"--output_path .*r\.json contains something other than our results"):
        ResultWriter(str(tmp_path / "r.json"))


def test_infer_reuses_only_unchanged_rows(run_infer, tmp_path):
    first_rows = run_infer()
    Image.new("RGB", (128, 64), "white").save(tmp_path / "1.png")
    Image.new("RGB", (128, 64), "white").save(tmp_path / "3.png")
    second_rows = run_infer()
    assert second_rows[0] == first_rows[0]
    assert "error" not in second_rows[1]
    assert second_rows[3]["avg_entropy"] != first_rows[3]["avg_entropy"]
    assert run_infer("--max_new_tokens=3")[0]["avg_entropy"] != first_rows[0]["avg_entropy"]


def test_infer_preserves_existing_files_on_error(run_infer, tmp_path, monkeypatch):
    expected = run_infer()
    with pytest.raises(SystemExit, match="nothing was written"):
        run_infer("--image_base_path=/nowhere")
    assert json.loads((tmp_path / "out" / "r.json").read_text()) == expected
    (tmp_path / "notes.txt").write_text("Mine.")
    with pytest.raises(SystemExit, match=r"--output_path .*notes.txt contains something other than our results"):
        run_infer(f"--output_path={tmp_path}/notes.txt")
    monkeypatch.chdir(tmp_path / "out")
    Image.new("RGB", (64, 64)).save("0.png")
    with pytest.raises(SystemExit, match="could be under the working directory"):
        run_infer()


def test_infer_resumes_from_partial_file(run_infer, tmp_path, monkeypatch):
    add_row, partial_path = ResultWriter.add_row, tmp_path / "out" / "r.json.partial.jsonl"

    def add_row_and_interrupt(self, row):
        add_row(self, row)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="130"):
        patch.setattr(ResultWriter, "add_row", add_row_and_interrupt)
        run_infer()
    saved_row = json.loads(partial_path.read_text())
    partial_path.write_text(partial_path.read_text() + '{"id": 1, "output_te')
    rows = run_infer()
    assert (len(rows), rows[0]) == (4, saved_row)


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--model_path=/no/such/model", "/no/such/model is not a "),
        ("--test_set_path=/no/such.json", "/no/such.json is not a file"),
        ("--image_base_path=/nowhere", "Every row failed"),
        ("--device=cuda:9", "--device=cuda:9"),
        ("--draft_nodes=0", "draft_nodes"),
        ("--batch_size=0", "batch_size"),
        ("--prefix_k=5", "prefix_k needs 5 ground-truth waypoints"),
        ("--prefix_k=-1", "--prefix_k should be at least 0, not -1"),
        ("--max_new_tokens=0", "max_new_tokens should be between 1"),
        ("--dtype=bf16", "dtype 'bf16'"),
        ("--question=Why?", "does not accept a question"),
        ("--question=Why? --head_only", "--question .* excludes .*--head_only"),
        ("--num_latent=0 --decoder_explain", "cannot compute reasoning"),
        ("--float_head_output_dim=0", "--float_head_output_dim=0 is not a number of"),
        ("--output_path=.", r"--output_path \.: .*is a directory"),
        ("--output_path={tmp}/new/", "--output_path .*new/: .*is a directory"),
        ("--output_path={tmp}/0.png/r.json", "0.png/r.json: .*0.png is not a "),
        ("--output_path={tmp}/pipe", "--output_path .*pipe: .*a regular file"),
        ("--output_path=gs://bucket/r.json", "--output_path gs://bucket/r.json: .*on this machine"),
    ],
)
def test_infer_rejects_invalid_flags_before_loading_weights(run_infer, forbid_weight_loading, tmp_path, flag, message):
    os.mkfifo(tmp_path / "pipe")
    forbid_weight_loading()
    with pytest.raises(SystemExit, match=message):
        run_infer(*flag.format(tmp=tmp_path).split())
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("command", ["train", "infer", "export", "benchmark"])
def test_launcher_help_does_not_import_jax(command):
    result = subprocess.run(
        [sys.executable, "-X", "importtime", f"launch/{command}.py", "--help"], capture_output=True, text=True
    )
    assert f"usage: latentvla {command}" in result.stdout
    assert " jax\n" not in result.stderr


def test_result_writers_with_same_output_path_preserve_both_results(tmp_path):
    writers = {name: ResultWriter(str(tmp_path / "r.json")) for name in "ab"}
    for name, writer in writers.items():
        writer.add_row({"fingerprint": name})
    for name, writer in writers.items():
        writer.write_results([name])
    assert [json.loads((tmp_path / name).read_text()) for name in ("r.json", "r.json.2")] == [
        [{"fingerprint": name}] for name in "ba"
    ]


def test_job_digest_matches_release_0_3_0_unless_seed_is_set(monkeypatch):
    monkeypatch.setattr(batch_inference, "_describe_planner", lambda _: ["model"])
    default_digest, seeded_digest = (
        batch_inference._compute_job_digest(None, 4, OutputOptions(head=True, seed=seed), AnswerPrefix("[", 5), "")
        for seed in (0, 1)
    )
    assert default_digest == "5ce4cbcb45574ca35d6e196c"  # Computed with release 0.3.0.
    assert seeded_digest != default_digest
