import json
import shutil

import jax
import numpy as np
import pytest
from etils import epath

from latentvla_jax import InputError, Planner
from latentvla_jax.cli.main import main
from latentvla_jax.inference.outputs import OutputOptions
from latentvla_jax.layers.sharding import make_mesh
from latentvla_jax.methods.export import write_export
from latentvla_jax.methods.onevl.processor import OneVLProcessor
from latentvla_jax.training import train_loop
from latentvla_jax.training.checkpointing import CheckpointManager
from latentvla_jax.training.experiment import build_experiment
from latentvla_jax.training.initialization import create_initial_params
from latentvla_jax.training.run import run_training
from latentvla_jax.training.trainer import Trainer
from tests.fixtures.jobs import read_metrics, read_weights, train_in_subprocess
from tests.fixtures.tiny_models import get_tiny_experiment, load_smoke_config, make_random_params

SMOKE_COMMAND = ["train", "--config=onevl:smoke", "--config.checkpoint_every=1", "--config.mesh=-1,1,1"]


@pytest.fixture(scope="module")
def finished_run(tmp_path_factory):
    """Returns the workdir of a complete smoke run, and the stage and parameters of each step."""
    workdir, history, save = tmp_path_factory.mktemp("run"), [], CheckpointManager.save

    def record_save(self, step, metadata, params, state=None):
        history.append((metadata["stage"], {path: np.array(leaf) for path, leaf in params.items()}))
        save(self, step, metadata, params, state)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(CheckpointManager, "save", record_save)
        main([*SMOKE_COMMAND, f"--workdir={workdir}"])
    return workdir, history


def test_run_writes_metrics_scores_report_and_export(finished_run):
    workdir, _ = finished_run
    stages = [name for name in ("pretrain", "stage0", "stage1", "stage2", "head") for _ in range(3)]
    assert [(row["step"], row["stage"]) for row in read_metrics(workdir)] == list(enumerate(stages, start=1))
    scores = json.loads((workdir / "eval.json").read_text())
    assert {"ade", "ade_constant_velocity", "ade_shuffled_frames"} <= scores.keys()
    assert (workdir / "report" / "plans.png").read_bytes().startswith(b"\x89PNG")
    assert b"stage2/language" in next((workdir / "tensorboard").iterdir()).read_bytes()
    assert Planner.from_pretrained(workdir / "export").prompt_format.name == "sandbox"


def test_frozen_params_are_bit_identical_under_weight_decay(finished_run):
    _, history = finished_run
    auxiliary_components = {"language_decoder", "language_projection", "visual_decoder", "visual_projection"}
    main_model = {"vision", "decoder"}
    expected = {
        "stage0": main_model,
        "stage1": auxiliary_components,
        "stage2": main_model | auxiliary_components,
        "head": {"waypoint_head"},
    }
    assert load_smoke_config().optimizer.weight_decay > 0
    for (_, before), (stage, after) in zip(history[2:-1:3], history[5::3], strict=True):
        assert {p.split("/")[0] for p in after if after[p].tobytes() != before[p].tobytes()} == expected[stage]


def test_finished_run_is_reported_and_changed_config_is_rejected(finished_run, capsys):
    command = [*SMOKE_COMMAND, f"--workdir={finished_run[0]}"]
    main([*command, "--config.log_every=5"])
    assert "is finished" in capsys.readouterr().err
    with pytest.raises(SystemExit, match="seed: 42 -> 1"):
        main([*command, "--config.seed", "1"])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--config=codi:smoke", "--workdir={run}"], r"\(method: onevl -> codi\)"),
        (["--workdir={run}/eval.json/below"], "--workdir: .*eval.json is not a (folder|directory)"),
        (["--config.init_from={run}"], "Its model is in .*export"),
        (["--config.stages.head.train=waypoint_hed"], "Did you mean 'waypoint_head'"),
    ],
)
def test_config_errors_are_raised_before_data_validation(finished_run, tmp_path, monkeypatch, flags, message):
    monkeypatch.setattr("latentvla_jax.training.run.validate_experiment_data", pytest.fail)
    with pytest.raises(SystemExit, match=message):
        main([*SMOKE_COMMAND, f"--workdir={tmp_path}/new", *(flag.format(run=finished_run[0]) for flag in flags)])
    assert not list(tmp_path.iterdir())


def test_export_of_version_3_run_rejects_changed_training_data(finished_run, tmp_path):
    workdir = shutil.copytree(finished_run[0], tmp_path / "run")
    record = json.loads((workdir / "run.json").read_text())
    record["config"]["data"]["train"], record["digests"]["training_rows"] = f"{workdir}/test/test.jsonl", "earlier"
    del record["model"]
    (workdir / "run.json").write_text(json.dumps(record | {"format_version": 3}))
    with pytest.raises(SystemExit, match="has changed since"):
        main(["export", f"--workdir={workdir}", f"--output_path={tmp_path}/new"])


def test_export_of_version_3_run_omits_decoder_that_had_no_labels(finished_run, tmp_path, monkeypatch):
    workdir = shutil.copytree(finished_run[0], tmp_path / "run")
    record = json.loads((workdir / "run.json").read_text())
    del record["model"]
    (workdir / "run.json").write_text(json.dumps(record | {"format_version": 3}))
    monkeypatch.setattr(OneVLProcessor, "get_missing_labels", lambda *_: {"language": "`think_steps`"})
    main(["export", f"--workdir={workdir}", f"--output_path={tmp_path}/new"])
    planner = Planner.from_pretrained(tmp_path / "new", preload=False)
    assert [planner.has_output(name) for name in ("reasoning", "future", "head")] == [False, True, True]


def test_accuracy_benchmark_reproduces_run_score(finished_run, capsys):
    workdir, _ = finished_run
    main(["benchmark", "accuracy", f"--model_path={workdir}/export", f"--test_set_path={workdir}/test/test.jsonl"])
    report = json.loads(capsys.readouterr().out)
    assert report["float32_tree"]["ade"] == json.loads((workdir / "eval.json").read_text())["ade"]


def test_run_scores_new_test_data_without_retraining(finished_run, tmp_path):
    workdir = shutil.copytree(finished_run[0], tmp_path / "run")
    shutil.rmtree(workdir / "checkpoints")
    (workdir / "export" / "CARD.md").write_text("Mine.")
    rows = workdir / "test" / "test.jsonl"
    config = load_smoke_config(data__test=rows)
    assert run_training(config, workdir)["samples"] == 2
    rows.write_text(rows.read_text().splitlines()[0])
    assert run_training(config, workdir)["samples"] == 1
    assert (workdir / "export" / "CARD.md").exists()
    assert not (workdir / "checkpoints").exists()


@pytest.mark.parametrize(
    "size", [{"text__head_dim": 15}, {"vision__num_heads": 3}, {"vision__deepstack_visual_indexes": 5}]
)
def test_build_experiment_rejects_invalid_model_sizes(size):
    with pytest.raises(InputError, match=r"multiple of|distinct indices"):
        build_experiment(load_smoke_config(**{f"model__{key}": value for key, value in size.items()}))


def test_export_command_exports_selected_step(finished_run, tmp_path):
    command = ["export", f"--workdir={finished_run[0]}"]
    main([*command, f"--output_path={tmp_path / 'newest'}"])
    (tmp_path / "older").mkdir()
    main([*command, f"--output_path={tmp_path / 'older'}", "--step=14"])
    assert (
        read_weights(tmp_path / "newest")
        == read_weights(finished_run[0] / "export")
        != read_weights(tmp_path / "older")
    )
    with pytest.raises(SystemExit, match="already exists"):
        main([*command, f"--output_path={tmp_path}"])


def test_export_omits_untrained_components(tmp_path):
    scores = run_training(load_smoke_config(stage_order="stage0", mesh="-1,1,1"), tmp_path)
    assert "ade_head" not in scores
    with pytest.raises(InputError, match="has no waypoint_head"):
        Planner.from_pretrained(tmp_path / "export").load_components(OutputOptions(head=True))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("]</answer>", "], [42.5, 0.25, 0.01]</answer>", "The answer has the shape"),
        ("<|extra_200|>", "<|extra_20|>", "Frame 1, row 1"),
        ("token 120587", "token 999999", "A future frame has a code outside the codebook"),
    ],
)
def test_build_experiment_rejects_invalid_target(data, tmp_path, old, new, message):
    directory = data / "golden" / "training"
    row = (directory / "rows.jsonl").read_text().splitlines()[0]
    (tmp_path / "rows.jsonl").write_text(f"{row}\n{row.replace(old, new)}\n")
    with pytest.raises(InputError, match=f"line 2: {message}"):
        build_experiment(load_smoke_config(data__train=tmp_path / "rows.jsonl", data__image_root=directory))


def test_run_rejects_workdir_with_unrelated_outputs(tiny_export, tmp_path):
    shutil.copytree(tiny_export, tmp_path / "export")
    with pytest.raises(InputError, match="not a run's directory"):
        run_training(load_smoke_config(), tmp_path)


def test_run_rejects_workdir_with_unrelated_run_json(tmp_path):
    (tmp_path / "run.json").write_text('{"mine": 1}')
    with pytest.raises(InputError, match=r"run\.json"):
        run_training(load_smoke_config(), tmp_path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ['{"mine": 1}']


def test_lora_updates_only_adapters(tmp_path):
    method = get_tiny_experiment().method
    write_export(epath.Path(tmp_path / "bf16"), method, make_random_params(method), {}, "bfloat16")
    config = load_smoke_config(init_from=tmp_path / "bf16", lora__rank=2, stage_order="stage0", mesh="-1,1,1")
    experiment, mesh = build_experiment(config), make_mesh(config.mesh, config.batch_size)
    trainer = Trainer(config, experiment, mesh)
    before = jax.device_get(create_initial_params(experiment.method, config, mesh, ()))
    after = jax.device_get(train_loop.run_training_loop(trainer, epath.Path(tmp_path)))
    changed = {path for path in after if after[path].tobytes() != before[path].tobytes()}
    assert changed == trainer.stages[0].trainable
    assert {path.rpartition("/")[2] for path in changed} == {"lora_a", "lora_b"}


@pytest.mark.slow
@pytest.mark.long
def test_every_stage_reduces_loss_on_real_frames(data, tiny, tmp_path):
    """Uses the recipe's learning rates. Each batch is the entire file, so the losses are comparable."""
    overrides = {
        "init_from": str(tiny),
        "data.train": str(data / "navsim" / "train.jsonl"),
        "dtype": "float32",
    }
    short_run_overrides = {
        "batch_size": "3",
        "stages.pretrain.batch_multiple": "1",
        "steps_per_stage": "2",
        "log_every": "1",
    }
    flags = [f"--config.{key}={value}" for key, value in (overrides | short_run_overrides).items()]
    train_in_subprocess("--config=onevl:navsim", f"--workdir={tmp_path}", *flags)
    losses = np.reshape([row["loss"] for row in read_metrics(tmp_path)], (5, 2))
    assert (np.diff(losses) < 0).all(), losses


@pytest.mark.slow
@pytest.mark.long
def test_demo_beats_constant_velocity_using_images(tmp_path):
    train_in_subprocess("--config=onevl", f"--workdir={tmp_path}")
    scores = json.loads((tmp_path / "eval.json").read_text())
    assert scores["parsed"] >= 0.98
    assert scores["ade"] <= 0.75 * scores["ade_constant_velocity"]
    assert scores["ade_shuffled_frames"] >= 1.2 * scores["ade"]
