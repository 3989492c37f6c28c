"""The names that the top-level package exports."""

import importlib.resources
import json
import pathlib
import subprocess
import sys

import numpy as np
import pytest

import latentvla_jax
from tests.fixtures.jobs import LINEAR_CONFIG, read_losses


def test_package_lists_public_names_without_importing_jax():
    script = "import sys, latentvla_jax as p; assert set(p.__all__) <= set(dir(p)); assert 'jax' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_package_resolves_every_public_name():
    assert all(callable(getattr(latentvla_jax, name)) for name in set(latentvla_jax.__all__) - {"__version__"})
    assert all(number.isdecimal() for number in latentvla_jax.__version__.split("."))
    assert importlib.resources.files("latentvla_jax").joinpath("py.typed").is_file()
    assert not hasattr(latentvla_jax, "Planer")


def test_load_config_accepts_python_values():
    overrides = {"batch_size": np.int64(4), "remat": True, "mesh": [2, -1, 1], "stages.head.learning_rate": 1}
    config = latentvla_jax.load_config("onevl:smoke", overrides | {"data": {"train": pathlib.Path("rows.jsonl")}})
    assert (config.batch_size, config.remat, config.mesh, config.data.train) == (4, True, (2, -1, 1), "rows.jsonl")
    assert type(config.batch_size) is int
    assert config.stages.head.learning_rate == 1.0


@pytest.mark.parametrize(
    ("key", "value"), [("batch_size", 2.5), ("batch_size", True), ("remat", 1), ("mesh", [1.5]), ("init_from", None)]
)
def test_load_config_rejects_value_of_wrong_type(key, value):
    with pytest.raises(latentvla_jax.InputError, match=f"config.{key}=.* is invalid"):
        latentvla_jax.load_config("onevl:smoke", {key: value})


def test_train_runs_from_python_without_installing_hooks(tmp_path, monkeypatch):
    monkeypatch.setattr("latentvla_jax.training.run._evaluate_export", lambda *_: {"samples": 0})
    hook = sys.unraisablehook
    scores = latentvla_jax.train(latentvla_jax.load_config(LINEAR_CONFIG, {"steps_per_stage": 2}), tmp_path)
    assert scores == json.loads((tmp_path / "eval.json").read_text())
    assert [step for step, _ in read_losses(tmp_path)] == [1, 2, 3, 4]
    assert sys.unraisablehook is hook


def test_train_validates_config_modified_after_loading(tmp_path):
    config = latentvla_jax.load_config("onevl:smoke")
    config.log_every = 0
    with pytest.raises(latentvla_jax.InputError, match="log_every=0"):
        latentvla_jax.train(config, tmp_path)
