import functools
import json
import logging
import os
import pathlib
import resource
import shutil
import signal
import threading
import time

import jax
import numpy as np
import pytest
from etils import epath

from latentvla_jax import InputError
from latentvla_jax.layers.sharding import make_mesh
from latentvla_jax.training import train_loop, workdir_lock
from latentvla_jax.training.checkpointing import (
    CheckpointManager,
    list_checkpoint_steps,
    read_checkpoint,
    read_latest_checkpoint,
)
from latentvla_jax.training.config import load_config
from latentvla_jax.training.experiment import build_experiment
from latentvla_jax.training.storage_errors import suppress_orbax_logs
from latentvla_jax.training.train_loop import PreemptionHandler, wrap_oom_errors
from latentvla_jax.training.train_step import TrainStep
from latentvla_jax.training.trainer import Trainer
from latentvla_jax.training.workdir import FORMAT_VERSION, read_run_record, write_run_record
from tests.fixtures.jobs import LINEAR_CONFIG, read_losses, read_metrics
from tests.fixtures.tiny_models import load_smoke_config, mark_slow_cases

SHORT_RUN = {"stage_order": "head", "steps_per_stage": 5, "checkpoint_every": 2, "batch_size": 4, "validate_every": 2}


def make_test_mesh(count):
    return make_mesh((-1, -1, -1), 4, jax.devices()[:count])


def make_config(method="linear", **overrides):
    spec = {"linear": LINEAR_CONFIG, "onevl": "onevl:smoke"}[method]
    return load_config(spec, {key: str(value) for key, value in (SHORT_RUN | overrides).items()})


@functools.cache
def get_experiment(method):
    """No test overrides a key that the experiment depends on."""
    return build_experiment(make_config(method))


def run_train_loop(workdir, devices=1, inject_nan=lambda step: False, profile_steps=0, method="linear", **overrides):
    """Returns the parameters and the steps that ran. The targets are NaN where `inject_nan(step)` is true."""
    config = make_config(method, **overrides)
    trainer, steps, run_step = Trainer(config, get_experiment(method), make_test_mesh(devices)), [], TrainStep.__call__

    def record_step(self, trainable, state, frozen, batch, step):
        steps.append(step)
        batch = batch | {"waypoints": batch["waypoints"] * np.nan} if inject_nan(step) else batch
        return run_step(self, trainable, state, frozen, batch, step)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(TrainStep, "__call__", record_step)
        return jax.device_get(train_loop.run_training_loop(trainer, epath.Path(workdir), profile_steps)), steps


@pytest.fixture(scope="module")
def finished_run(tmp_path_factory):
    """Returns the workdir and parameters of a run with checkpoints 4, in the middle of the stage, and 5."""
    workdir = tmp_path_factory.mktemp("run")
    return workdir, run_train_loop(workdir, profile_steps=2)[0]


@pytest.fixture
def workdir_copy(finished_run, tmp_path):
    return shutil.copytree(finished_run[0], tmp_path / "run")


def find_largest_file(directory):
    return max((path for path in directory.rglob("*") if path.is_file()), key=lambda path: path.stat().st_size)


def flip_bit(directory):
    content = bytearray(find_largest_file(directory / "params").read_bytes())
    content[len(content) // 2] ^= 4
    find_largest_file(directory / "params").write_bytes(content)


CORRUPTIONS = {
    "flipped_bit": flip_bit,
    "truncated_file": lambda directory: os.truncate(find_largest_file(directory / "params"), 100),
    "missing_file": lambda directory: find_largest_file(directory / "params").unlink(),
    "missing_item": lambda directory: shutil.rmtree(directory / "params"),
    "empty_metadata": lambda directory: (directory / "about" / "metadata").write_text(""),
}


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_restore_falls_back_and_retains_corrupt_checkpoint(workdir_copy, corruption, caplog):
    CORRUPTIONS[corruption](workdir_copy / "checkpoints" / "5")
    assert read_latest_checkpoint(epath.Path(workdir_copy / "checkpoints"), make_test_mesh(1)).step == 4
    assert "Falling back to step 4" in caplog.text
    assert [path.name[:2] for path in (workdir_copy / "damaged").iterdir()] == ["5-"]


def test_restore_moves_nothing_when_no_checkpoint_is_valid(workdir_copy):
    shutil.rmtree(workdir_copy / "checkpoints" / "4" / "optimizer")
    flip_bit(workdir_copy / "checkpoints" / "5")
    with pytest.raises(InputError, match="No checkpoint is valid"):
        run_train_loop(workdir_copy)
    assert list_checkpoint_steps(epath.Path(workdir_copy / "checkpoints")) == [4, 5]


def test_restore_raises_oserror_when_storage_is_unavailable(workdir_copy, monkeypatch):
    def raise_unavailable(*_):
        raise Exception("while reading") from ValueError("UNAVAILABLE: Error reading: HTTP 503")

    monkeypatch.setattr("latentvla_jax.training.checkpointing._read_item", raise_unavailable)
    with pytest.raises(OSError, match=r"Cannot read checkpoint .*5: UNAVAILABLE"):
        read_latest_checkpoint(epath.Path(workdir_copy / "checkpoints"), make_test_mesh(1))


def test_check_for_errors_reports_failed_background_save(tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    noise = {"noise": jax.device_put(np.random.default_rng(0).random(5_000_000, np.float32))}
    checkpoints = CheckpointManager(epath.Path(tmp_path))
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000_000, limits[1]))
    try:
        checkpoints.save(1, {}, noise)
        with pytest.raises(OSError, match="File too large"):
            for _ in range(6000):
                checkpoints.check_for_errors()
                time.sleep(0.01)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not list_checkpoint_steps(tmp_path)


@pytest.mark.parametrize("method", mark_slow_cases(["linear", "onevl"], "onevl"))
def test_bf16_state_tracks_float32_and_resumes_exactly(method, tmp_path):
    overrides = {"method": method, "stage_order": "stage0", "micro_batch_size": 2, "validate_every": 0}
    run_train_loop(tmp_path / "float32", **overrides)
    params, _ = run_train_loop(tmp_path / "bfloat16", **overrides, state_dtype="bfloat16")
    float32_losses, bfloat16_losses = (np.array(read_losses(tmp_path / name))[:, 1] for name in ("float32", "bfloat16"))
    assert bfloat16_losses[0] - bfloat16_losses[-1] == pytest.approx(float32_losses[0] - float32_losses[-1], rel=0.05)
    moments = read_checkpoint(epath.Path(tmp_path / "bfloat16" / "checkpoints"), 4, make_test_mesh(1)).optimizer
    assert {leaf.dtype.name for leaf in moments.values() if leaf.ndim > 1} == {"bfloat16"}
    shutil.rmtree(tmp_path / "bfloat16" / "checkpoints" / "5")
    resumed_params, _ = run_train_loop(tmp_path / "bfloat16", **overrides, state_dtype="bfloat16")
    assert all(resumed_params[path].tobytes() == leaf.tobytes() for path, leaf in params.items())


def test_restore_rejects_newer_format_version(workdir_copy):
    (workdir_copy / "checkpoints" / "5" / "about" / "metadata").write_text('{"format_version": 99}')
    with pytest.raises(InputError, match="needs a newer"):
        run_train_loop(workdir_copy)


def test_resume_on_other_device_count_uses_same_samples(finished_run, workdir_copy):
    flip_bit(workdir_copy / "checkpoints" / "5")
    params, steps = run_train_loop(workdir_copy, devices=4)
    assert steps == [5]
    np.testing.assert_allclose(read_losses(workdir_copy), read_losses(finished_run[0]), rtol=1e-5)
    np.testing.assert_allclose(params["regressor/output/weight"], finished_run[1]["regressor/output/weight"], atol=1e-5)


def test_checkpoint_metadata_records_stage_step_and_config(finished_run):
    metadata = read_checkpoint(epath.Path(finished_run[0] / "checkpoints"), 4, make_test_mesh(1)).metadata
    assert (metadata["stage"], metadata["step"], metadata["data"]["samples"], metadata["config"]["batch_size"]) == (
        "head",
        4,
        16,
        4,
    )


def test_train_writes_validation_losses_and_profile(finished_run):
    assert [row["step"] for row in read_metrics(finished_run[0]) if "validation_loss" in row] == [2, 4, 5]
    assert read_metrics(finished_run[0])[4]["validation_head"] < read_metrics(finished_run[0])[1]["validation_head"]
    assert any((finished_run[0] / "profile" / "head").rglob("*.xplane.pb"))


def test_non_finite_step_leaves_params_unchanged(tmp_path):
    params, _ = run_train_loop(tmp_path, inject_nan=lambda step: step in (2, 5), max_skipped_steps=2)
    rows = read_metrics(tmp_path)
    assert [(row["skipped"], row["loss"] is None) for row in rows] == [(0, 0), (1, 1), (1, 0), (1, 0), (2, 1)]
    before = read_checkpoint(epath.Path(tmp_path / "checkpoints"), 4, make_test_mesh(1))
    assert before.metadata["skipped"] == {"total": 1, "in_a_row": 0}
    assert all(np.array_equal(leaf, before.params[path]) for path, leaf in params.items())
    assert all(np.isfinite(leaf).all() for leaf in before.optimizer.values())


def test_train_raises_after_max_skipped_steps(tmp_path):
    with pytest.raises(InputError, match="the 3 steps up to step 4 were not finite"):
        run_train_loop(tmp_path, inject_nan=lambda step: step > 1, max_skipped_steps=3, log_every=100, validate_every=0)


def test_sigint_saves_current_step(tmp_path):
    def send_sigint(step):
        return step == 3 and signal.raise_signal(signal.SIGINT)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    try:
        with pytest.raises(KeyboardInterrupt):
            run_train_loop(tmp_path, inject_nan=send_sigint, validate_every=0)
        assert list_checkpoint_steps(tmp_path / "checkpoints") == [2, 3]
        for has_unsaved_steps in (False, True):  # Raises immediately before the first step, or on the second signal.
            with PreemptionHandler() as preemption:
                preemption.has_unsaved_steps = has_unsaved_steps
                if has_unsaved_steps:
                    send_sigint(3)
                with pytest.raises(KeyboardInterrupt):
                    send_sigint(3)
    finally:
        signal.signal(signal.SIGINT, previous)


def test_oom_error_names_remat_policy():
    with pytest.raises(InputError, match="remat_policy=full"), wrap_oom_errors():
        jax.numpy.ones((1 << 24, 1 << 24)).block_until_ready()


def test_orbax_log_filter_drops_only_orbax_errors(caplog):
    suppress_orbax_logs()
    for error in (ValueError('Error writing "bias/0" in OCDBT database'), ValueError("something else")):
        logging.getLogger("asyncio").error("_GatheringFuture exception was never retrieved", exc_info=error)
    assert [str(record.exc_info[1]) for record in caplog.records] == ["something else"]


def test_lock_rejects_second_local_job(tmp_path):
    directory = epath.Path(tmp_path)
    with (
        workdir_lock.lock_workdir(directory),
        pytest.raises(InputError, match=f"process {os.getpid()}"),
        workdir_lock.lock_workdir(directory),
    ):
        pass
    with workdir_lock.lock_workdir(directory):
        assert (directory / ".lease").exists()


def test_lock_blocks_only_while_remote_job_renews_lease(tmp_path, monkeypatch):
    monkeypatch.setattr(workdir_lock, "HEARTBEAT_SECONDS", 0.2)
    directory, killed = epath.Path(tmp_path), threading.Event()

    def renew_remote_lease():
        while not killed.wait(0.01):
            (tmp_path / "next").write_text(f"node7 process 1\n{time.time()}")
            (tmp_path / "next").replace(tmp_path / ".lease")

    (directory / ".lease").write_text("node7 process 1\n")
    (remote_job := threading.Thread(target=renew_remote_lease, daemon=True)).start()
    with pytest.raises(InputError, match="node7 process 1"), workdir_lock.lock_workdir(directory):
        pass
    killed.set()
    remote_job.join()
    with workdir_lock.lock_workdir(directory):
        assert "node7" not in (directory / ".lease").read_text()


def test_version_1_record_resumes_as_float32(workdir_copy):
    """A version 1 record has none of the newer keys, and its checkpoints have no checksums or counters."""
    directory, config = epath.Path(workdir_copy), make_config()
    newer_keys = ("state_dtype", "remat_policy", "scan_layers", "validate_every", "max_skipped_steps")
    old_config = {key: value for key, value in config.to_dict().items() if key not in newer_keys} | {"mesh": [1, -1, 1]}
    (directory / "run.json").write_text(json.dumps({"format_version": 1, "config": old_config, "digests": {}}))
    shutil.rmtree(workdir_copy / "checkpoints" / "5")
    header = workdir_copy / "checkpoints" / "4" / "about" / "metadata"
    metadata = json.loads(header.read_text())
    header.write_text(json.dumps({key: metadata[key] for key in ("format_version", "stage", "arrays")}))
    with pytest.raises(InputError, match="state_dtype: float32 -> bfloat16"):
        write_run_record(directory, make_config(state_dtype="bfloat16"), {})
    write_run_record(directory, config, {})
    assert read_run_record(directory)["format_version"] == FORMAT_VERSION
    assert run_train_loop(workdir_copy)[1] == [5]


def test_version_2_record_resumes_only_with_same_config(tmp_path):
    shutil.copy(pathlib.Path(__file__).with_name("released_run.json"), tmp_path / "run.json")
    (tmp_path / "export").mkdir()
    directory, digests = epath.Path(tmp_path), {"training_rows": "", "test_rows": ""}
    for key, value in (
        ("settings.visual_decoder", False),
        ("settings.trajectory_encoding", "motion"),
        ("model.family", "internvl"),
    ):
        with pytest.raises(InputError, match=key):
            write_run_record(directory, load_smoke_config(**{key: value}), digests)
    write_run_record(directory, load_smoke_config(), digests)
