import itertools

import pytest

JOB_ENV = {
    "SLURM_JOB_ID": "77",
    "SLURM_JOB_NUM_NODES": "3",
    "SLURM_NTASKS_PER_NODE": "4",
    "SLURM_GPUS_ON_NODE": "4",
    "SLURM_CPUS_PER_TASK": "6",
}


def run_job(cluster, *arguments, **env):
    return cluster.run_script("slurm.sbatch", *arguments, **JOB_ENV | env)


def get_installed_requirements(cluster):
    return [call[-1] for call in cluster.get_calls("python") if "pip" in call]


def test_slurm_dry_run_prints_real_command_with_one_task_per_gpu(cluster):
    printed_command = cluster.split_command_line(
        run_job(cluster, "--dry-run", *cluster.special_arguments).stdout.splitlines()[-1]
    )
    assert not (cluster.directory / "calls").exists()
    assert not (cluster.checkout / "runs").exists()
    assert run_job(cluster, *cluster.special_arguments).returncode == 0
    assert cluster.get_calls("srun") == [printed_command[1:]]
    assert {"--ntasks=12", "--ntasks-per-node=4", "--cpus-per-task=6"} < set(printed_command)
    assert cluster.get_calls("python")[-1] == ["-u", "launch/train.py", "--distributed", *cluster.special_arguments]
    assert cluster.get_calls("scontrol") == []


def test_slurm_reinstalls_only_after_failure_or_dependency_change(cluster):
    cluster.set_outcomes(pip=["no route to the index"])
    assert run_job(cluster, "--config=onevl").returncode == 1
    assert cluster.get_calls("srun") == []
    assert cluster.run_script("slurm.sbatch", "--install").returncode == 0
    assert run_job(cluster, "--config=onevl").returncode == 0
    assert get_installed_requirements(cluster) == [".[cuda]"] * 2
    (cluster.checkout / "pyproject.toml").write_text("# More dependencies.")
    assert run_job(cluster, f"--python={cluster.checkout}/runs/venv-3.14/bin/python", "--config=onevl").returncode == 0
    assert len(get_installed_requirements(cluster)) == 2
    run_job(cluster, "--config=onevl")
    assert len(get_installed_requirements(cluster)) == 3


@pytest.mark.parametrize(
    ("status", "outcomes", "restart_count", "is_requeued"),
    [
        (143, {}, "19", True),
        (143, {}, "20", False),
        (143, {"srun": ["canceled"]}, "0", False),
        (143, {"squeue": ["COMPLETING"]}, "0", False),
        (1, {}, "0", False),
        (134, {}, "0", False),
    ],
)
def test_slurm_requeues_only_on_time_limit_signal(cluster, status, outcomes, restart_count, is_requeued):
    cluster.set_outcomes(train0=[status], **outcomes)
    assert run_job(cluster, "--config=onevl", SLURM_RESTART_COUNT=restart_count).returncode == status
    assert cluster.get_calls("scontrol") == [["requeue", "77"]] * is_requeued


def test_slurm_header_has_requeue_directives(cluster):
    lines = (cluster.checkout / "launch/slurm.sbatch").read_text().splitlines()
    header = itertools.takewhile(lambda line: line.startswith("#"), lines)  # sbatch reads no further.
    assert {"#SBATCH --signal=TERM@600", "#SBATCH --requeue", "#SBATCH --open-mode=append"} < set(header)


@pytest.mark.parametrize(
    ("arguments", "env", "message"),
    [
        ((), {}, "Pass --config"),
        (("--config=onevl",), {"SLURM_JOB_ID": ""}, "SLURM_JOB_ID is not set"),
        (("--config=onevl",), {"SLURM_NTASKS_PER_NODE": "8"}, "--ntasks-per-node=4"),
        (("--config=onevl", "--dry-run"), {}, "before the training flags"),
        (("--max-requeues=many", "--config=onevl"), {}, "--max-requeues must be a non-negative integer, not many"),
    ],
)
def test_slurm_rejects_invalid_arguments_before_any_call(cluster, arguments, env, message):
    result = run_job(cluster, *arguments, **env)
    assert message in result.stderr
    assert (result.returncode, (cluster.directory / "calls").exists()) == (2, False)
