"""Runs, exports, records and studies that released versions wrote. See releases/README.md."""

import json
import pathlib
import shutil
import tarfile

import numpy as np
import pytest
from etils import epath

import latentvla_jax
from latentvla_jax.cli.main import main
from latentvla_jax.data.sources import open_samples
from latentvla_jax.training.export import export_checkpoint
from latentvla_jax.training.workdir import FORMAT_VERSION, validate_workdir
from tests.fixtures.jobs import read_losses, read_weights

ARCHIVE_DIRECTORY = pathlib.Path(__file__).with_name("releases")
# The archive of each run record version, and that of the records which the run trains on.
RUN_ARCHIVES = {1: ["run_1"], 2: ["run_2", "records_1"], 3: ["run_3", "records_2"]}


@pytest.fixture
def extract_archives(tmp_path, monkeypatch):
    """Returns a function that extracts archives into the working directory, to which the runs' paths are relative."""
    monkeypatch.chdir(tmp_path)

    def extract(*names):
        for name in names:
            with tarfile.open(ARCHIVE_DIRECTORY / f"{name}.tar.xz") as archive:
                archive.extractall(tmp_path, filter="data")

    return extract


@pytest.mark.parametrize("version", RUN_ARCHIVES)
def test_released_run_exports_and_resumes(version, extract_archives, tmp_path, monkeypatch):
    extract_archives(*RUN_ARCHIVES[version])
    record_path = tmp_path / "run" / "run.json"
    assert json.loads(record_path.read_text())["format_version"] == version
    export_checkpoint("run", "before_resume", None, None)
    assert read_weights(tmp_path / "before_resume") == read_weights(tmp_path / "export")

    overrides = json.loads((tmp_path / "overrides.json").read_text())
    monkeypatch.setattr("latentvla_jax.training.run._evaluate_export", lambda *_: {})
    latentvla_jax.train(latentvla_jax.load_config("onevl:smoke", overrides), "run")
    expected_rows = map(json.loads, (tmp_path / "expected_metrics.jsonl").read_text().splitlines())
    np.testing.assert_allclose(
        read_losses(tmp_path / "run"), [(row["step"], row["loss"]) for row in expected_rows], 1e-5
    )
    assert json.loads(record_path.read_text())["format_version"] == FORMAT_VERSION

    shutil.rmtree("records", ignore_errors=True)
    monkeypatch.setattr("latentvla_jax.training.export.build_experiment", pytest.fail)
    export_checkpoint("run", "after_resume", 2, None)
    assert read_weights(tmp_path / "after_resume") == read_weights(tmp_path / "export")


def test_run_of_each_released_preset_is_accepted_for_resuming(extract_archives, tmp_path):
    extract_archives("presets_3")
    workdirs = sorted(tmp_path.glob("presets/*/*"))
    assert len(workdirs) == 66
    for workdir in workdirs:
        (workdir / "export").mkdir()  # Only a run with saved state is compared with the config.
        validate_workdir(epath.Path(workdir), latentvla_jax.load_config(f"{workdir.parent.name}:{workdir.name}"))


@pytest.mark.parametrize("version", RUN_ARCHIVES)
def test_released_export_opens(version, extract_archives):
    extract_archives(f"run_{version}")
    planner = latentvla_jax.Planner.from_pretrained("export")
    assert (planner.method.name, planner.method.backbone.config["text_config"]["hidden_size"]) == ("onevl", 8)


@pytest.mark.parametrize("version", [1, 2])
def test_released_records_open(version, extract_archives):
    extract_archives(f"records_{version}")
    samples = open_samples("records")
    assert len({sample.token for sample in samples}) == len(samples) == 4
    assert all(sample.images and sample.answer and sample.future() for sample in samples)


def test_released_study_resumes_without_retraining(extract_archives, tmp_path, monkeypatch):
    extract_archives("study_1")
    study_path = tmp_path / "study" / "study.json"
    expected = json.loads(study_path.read_text())["configs"]["answer_only"]
    study_path.write_text("{}")
    monkeypatch.setattr("latentvla_jax.training.run.Trainer", pytest.fail)
    main(["study", *json.loads((tmp_path / "flags.json").read_text()), "--workdir=study"])
    actual = json.loads(study_path.read_text())["configs"]["answer_only"]
    del actual["latency_ms"], expected["latency_ms"]  # Latency is measured again on other hardware.
    assert actual == expected
