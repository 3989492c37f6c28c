"""`export` reads only the workdir."""

import json
import shutil

import numpy as np
import pytest
import safetensors.numpy

import latentvla_jax
from latentvla_jax.methods.onevl.method import OneVL
from latentvla_jax.training import export
from latentvla_jax.training.export import export_checkpoint
from latentvla_jax.weights.model_directory import ModelDirectory
from tests.fixtures.jobs import LINEAR_CONFIG, read_weights


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def test_export_needs_neither_training_data_nor_init_from(data, tiny_export, tmp_path, monkeypatch):
    inputs = tmp_path / "inputs"
    shutil.copytree(data / "golden" / "training", inputs / "data")
    init_from = shutil.copytree(tiny_export, inputs / "model")
    (init_from / "generation_config.json").write_text('{"top_k": 7}')
    # An auxiliary decoder's vision tower is in no checkpoint. This one differs from the main tower.
    shard_path = init_from / "model-00001.safetensors"
    tensors = safetensors.numpy.load(shard_path.read_bytes())
    tower_prefix = OneVL.tensor_prefixes["language_decoder"] + "model.visual."
    tower_tensor = next(name for name in tensors if name.startswith(tower_prefix))
    tensors[tower_tensor] = tensors[tower_tensor] + 1
    shard_path.write_bytes(safetensors.numpy.save(tensors))
    overrides = {"init_from": init_from, "stage_order": ["head"], "steps_per_stage": 1, "mesh": (-1, 1, 1)}
    overrides["data"] = {"train": inputs / "data" / "rows.jsonl", "image_root": inputs / "data"}
    monkeypatch.setattr("latentvla_jax.training.run._evaluate_export", lambda *_: {})
    workdir = tmp_path / "run"
    latentvla_jax.train(latentvla_jax.load_config("onevl:smoke", overrides), workdir)
    expected_files = read_files(workdir / "export")
    shutil.rmtree(inputs)
    shutil.rmtree(workdir / "export")

    export_checkpoint(str(workdir), str(tmp_path / "export"), None, None)
    assert read_files(tmp_path / "export") == expected_files
    assert json.loads(expected_files["generation_config.json"]) == {"top_k": 7}
    np.testing.assert_array_equal(ModelDirectory(tmp_path / "export").read_tensor(tower_tensor), tensors[tower_tensor])
    model = json.loads((workdir / "run.json").read_text())["model"]
    assert "language_decoder" in model["loaded_components"]
    assert [stage["trained_components"] for stage in model["stages"]] == [["waypoint_head"]]


def test_export_rejects_directory_without_run_record(tmp_path):
    with pytest.raises(latentvla_jax.InputError, match=r"run\.json is missing"):
        export_checkpoint(str(tmp_path), str(tmp_path / "export"), None, None)


def test_concurrent_exports_to_one_path_have_one_winner(tmp_path, monkeypatch):
    monkeypatch.setattr("latentvla_jax.training.run._evaluate_export", lambda *_: {})
    monkeypatch.setenv("HOME", str(tmp_path))
    latentvla_jax.train(latentvla_jax.load_config(LINEAR_CONFIG), "~/run")
    write_export, check_writable = export.write_export, export.check_writable

    def write_during_second_export(*arguments, **options):
        with pytest.raises(latentvla_jax.InputError, match="Another export is writing --output_path"):
            export_checkpoint("~/run", "~/first", 3, None)
        write_export(*arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(export, "write_export", write_during_second_export)
        export_checkpoint("~/run", "~/first", 6, None)

    def finish_other_export(directory):  # Runs between the first check of the output path and the lock.
        monkeypatch.setattr(export, "check_writable", check_writable)
        export_checkpoint("~/run", "~/second", 6, None)

    monkeypatch.setattr(export, "check_writable", finish_other_export)
    with pytest.raises(latentvla_jax.InputError, match="already exists"):
        export_checkpoint("~/run", "~/second", 3, None)
    assert (
        read_weights(tmp_path / "first")
        == read_weights(tmp_path / "second")
        == read_weights(tmp_path / "run" / "export")
    )
    assert sorted(path.name for path in tmp_path.iterdir()) == ["first", "run", "second"]
