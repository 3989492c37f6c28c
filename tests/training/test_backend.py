"""A run must not fall back to the CPU if an installed accelerator fails to initialize."""

import pytest

import latentvla_jax
from latentvla_jax.study.configs import parse_study_entries
from latentvla_jax.study.study import run_study
from latentvla_jax.utils import runtime


@pytest.mark.parametrize(
    "start_run",
    [
        lambda workdir: latentvla_jax.train(latentvla_jax.load_config("onevl:smoke"), workdir),
        lambda workdir: run_study(parse_study_entries(["onevl:smoke"], {}), [42], workdir),
    ],
    ids=["train", "study"],
)
def test_run_raises_if_expected_accelerator_is_missing(monkeypatch, tmp_path, start_run):
    monkeypatch.setattr(runtime, "_get_expected_accelerators", lambda: ["cuda"])
    with pytest.raises(runtime.BackendInitializationError, match="cuda backend failed to initialize"):
        start_run(tmp_path / "run")
    assert not (tmp_path / "run").exists()
