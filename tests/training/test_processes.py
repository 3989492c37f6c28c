"""Signals, full disks and multi-host jobs, tested with real processes."""

import functools
import os
import random
import signal
import time

import numpy as np
import portpicker
import pytest
import safetensors.numpy

from latentvla_jax.training.checkpointing import list_checkpoint_steps
from tests.fixtures.jobs import read_log, read_losses, read_metrics, read_weights, run_job, start_job
from tests.fixtures.tiny_models import mark_slow_cases

METHODS = mark_slow_cases(["linear", "onevl"], "onevl")


@pytest.fixture(scope="module")
def run_uninterrupted(tmp_path_factory):
    """Returns a function from a method's name to the workdir of its uninterrupted run."""
    return functools.cache(lambda method: run_job(tmp_path_factory.mktemp(method) / "run", method=method))


def wait_until(job, condition):
    while job.poll() is None and not condition():
        time.sleep(0.004)


def make_step_condition(workdir, step):
    return lambda: len(read_metrics(workdir)) >= step


def make_saving_condition(workdir, after):
    return lambda: make_step_condition(workdir, after)() and any(workdir.glob("checkpoints/*tmp*"))


def assert_same_run(workdir, expected_workdir):
    assert read_weights(workdir / "export") == read_weights(expected_workdir / "export")
    assert read_losses(workdir) == read_losses(expected_workdir)
    assert [step for step, _ in read_losses(workdir)] == list(range(1, 25))


@pytest.mark.parametrize("method", METHODS)
def test_train_result_is_unchanged_by_sigterm_full_disk_and_sigkill(run_uninterrupted, method, tmp_path):
    expected_workdir = run_uninterrupted(method)
    workdir = tmp_path / "run"
    job = start_job(workdir, "--config.checkpoint_every=100", method=method)
    wait_until(job, make_step_condition(workdir, 1))
    job.terminate()
    assert job.wait() == 143
    stop_step = list_checkpoint_steps(workdir / "checkpoints")[-1]
    assert f"with step {stop_step} saved" in read_log(workdir)
    assert stop_step == len(read_metrics(workdir))

    assert start_job(workdir, method=method, prefix=["prlimit", "--fsize=40000"]).wait() == os.EX_IOERR
    assert f"resumes from step {stop_step}, which is intact" in read_log(workdir)
    assert "Traceback" not in read_log(workdir)
    assert list_checkpoint_steps(workdir / "checkpoints")[-1] == stop_step

    between_stages = (workdir / "checkpoints" / "12").exists
    for condition in (make_saving_condition(workdir, 6), between_stages):
        job = start_job(workdir, method=method)
        wait_until(job, condition)
        job.kill()
        assert job.wait() == -signal.SIGKILL
    assert_same_run(run_job(workdir, method=method), expected_workdir)


@pytest.mark.slow
@pytest.mark.long
def test_train_result_is_unchanged_by_sigkill_at_random_times(run_uninterrupted, tmp_path):
    expected_workdir = run_uninterrupted("onevl")
    workdir, rng, kill_count = tmp_path / "run", random.Random(0), 0
    while not (workdir / "eval.json").exists():
        target, job = len(read_metrics(workdir)) + rng.randint(1, 3), start_job(workdir, method="onevl")
        is_exporting = target == 25 and not (workdir / "export").exists()
        wait_until(
            job, (lambda: any(workdir.glob(".export.*"))) if is_exporting else make_step_condition(workdir, target)
        )
        time.sleep(0 if is_exporting else rng.expovariate(15))
        job.kill()
        kill_count += job.wait() == -signal.SIGKILL
        assert job.returncode in (0, -signal.SIGKILL), read_log(workdir)
    assert kill_count >= 6
    assert_same_run(workdir, expected_workdir)


def start_two_hosts(workdir, method):
    address = f"127.0.0.1:{portpicker.pick_unused_port()}"
    cluster_environment = {
        "JAX_COORDINATOR_ADDRESS": address,
        "JAX_COORDINATOR_BIND_ADDRESS": address,
        "JAX_NUM_PROCESSES": "2",
    }
    return [
        start_job(workdir, "--config.micro_batch_size=1", method=method, JAX_PROCESS_ID=host, **cluster_environment)
        for host in "01"
    ]


@pytest.mark.parametrize("method", METHODS)
def test_two_hosts_stop_together_and_match_single_host(run_uninterrupted, method, tmp_path):
    expected_workdir = run_uninterrupted(method)
    workdir = tmp_path / "run"
    jobs = start_two_hosts(workdir, method)
    wait_until(jobs[1], make_step_condition(workdir, 3))
    jobs[1].terminate()
    assert [job.wait(600) for job in jobs] == [143, 143], read_log(workdir, 0) + read_log(workdir, 1)
    assert [job.wait(600) for job in start_two_hosts(workdir, method)] == [0, 0], read_log(workdir, 0) + read_log(
        workdir, 1
    )

    np.testing.assert_allclose(read_losses(workdir), read_losses(expected_workdir), rtol=1e-5)
    actual, expected = (safetensors.numpy.load(read_weights(run / "export")) for run in (workdir, expected_workdir))
    errors, sizes = zip(*((np.sum((actual[k] - x) ** 2), np.sum(x**2)) for k, x in expected.items()), strict=True)
    assert np.sqrt(sum(errors) / sum(sizes)) < 1e-4
    assert "stage0" in read_log(workdir, 0)
    assert "stage0" not in read_log(workdir, 1)
