import time

import pytest

SLICE_FLAGS = ("--name=pod", "--zone", "us-east5-a", "--poll=0")
TYPE_FLAG = "--type=v5p-16"
TRAIN_FLAGS = ("--", "--config=onevl", "--workdir", "gs://bucket/run")


def run_pod(cluster, *options, train_flags=TRAIN_FLAGS):
    return cluster.run_script("tpu_pod.sh", *SLICE_FLAGS, *options, *train_flags)


def get_slice_operations(cluster):
    return [call[3] for call in cluster.get_calls("gcloud") if call[3] in ("create", "delete", "start")]


def count_training_starts(cluster):
    """Returns the number of times that the two workers started training."""
    return len(cluster.get_calls("python")) / 2


def start_hanging_run(cluster):
    cluster.set_outcomes(train0=["hangs"], train1=["hangs"])
    process = cluster.start_script("tpu_pod.sh", *SLICE_FLAGS, TYPE_FLAG, *TRAIN_FLAGS)
    while not all((cluster.directory / f"training{worker}").exists() for worker in "01"):
        assert process.poll() is None
        time.sleep(0.05)
    return process


def test_tpu_pod_forwards_arguments_and_starts_once_despite_dropped_connections(cluster):
    cluster.set_outcomes(
        connection=["drops"] * 9, ssh=["", "", "unreachable"], list=["", "", "", "", "network is down"]
    )
    (cluster.checkout / "mount.sh").write_text("touch ~/mounted")
    train_flags = (*TRAIN_FLAGS, *cluster.special_arguments)
    result = run_pod(cluster, TYPE_FLAG, "--setup=mount.sh", "--env", "NOTE=a $b", train_flags=train_flags)
    assert result.returncode == 0, result.stderr
    assert cluster.get_calls("python") == [["launch/train.py", "--distributed", *train_flags[1:]]] * 2
    assert [call[-1] for call in cluster.get_calls("uv") if call[0] == "pip"] == [".[tpu]"] * 2
    assert get_slice_operations(cluster) == ["create"]
    assert (cluster.directory / "workers/1/mounted").exists()
    assert not (cluster.directory / "workers/1/latentvla/code/.env").exists()
    assert "worker 1 trains with a $b" in result.stderr
    assert "--name=pod --zone=us-east5-a --delete" in result.stderr
    assert run_pod(cluster, "--delete", train_flags=()).returncode == 0
    assert get_slice_operations(cluster) == ["create", "delete"]


def test_tpu_pod_dry_run_prints_real_calls_without_running_them(cluster):
    options = (TYPE_FLAG, "--spot", "--project=lab", "--create-flag=--network=mine", "--internal-ip", "--delete-after")
    train_flags = (*TRAIN_FLAGS, *cluster.special_arguments)
    output = run_pod(cluster, *options, "--dry-run", train_flags=train_flags).stdout
    listing, create, _, _, _, command, delete = (
        cluster.split_command_line(line)[1:] for line in output.splitlines() if not line.startswith("#")
    )
    assert not (cluster.directory / "calls").exists()
    assert {"--accelerator-type=v5p-16", "--version=v2-alpha-tpuv5", "--spot", "--network=mine"} < set(create)
    result = run_pod(cluster, *options, train_flags=train_flags)
    calls = cluster.get_calls("gcloud")
    assert [listing, create, delete] == [calls[0], calls[1], calls[-1]]
    assert all("--project=lab" in call for call in calls)
    assert command == cluster.get_calls("python")[0]
    assert (result.returncode, "billed" in result.stderr) == (0, False)


def test_tpu_pod_recreates_preempted_slice_when_capacity_returns(cluster):
    cluster.set_outcomes(train0=["preempted"], train1=[134], create=["", "There is no more capacity in the zone"])
    assert run_pod(cluster, TYPE_FLAG, "--spot").returncode == 0
    assert get_slice_operations(cluster) == ["create", "delete", "create", "create"]
    assert count_training_starts(cluster) == 2


@pytest.mark.parametrize(
    ("worker0_outcomes", "worker1_outcomes", "attempt_count", "message"),
    [
        ([143], [143], 2, "has finished"),
        (["reboots"], [1], 2, "has finished"),
        ([134], [1], 1, "Training failed"),
        ([2], ["hangs"], 1, "Training failed"),
        ([139] * 9, [134] * 9, 3, "failed 3 times"),
        ([143] * 9, [143] * 9, 3, "--max-restarts=2 is exhausted"),
    ],
)
def test_tpu_pod_restarts_after_interruption_and_exits_on_error(
    cluster, worker0_outcomes, worker1_outcomes, attempt_count, message
):
    (cluster.directory / "state").write_text("READY")
    cluster.set_outcomes(train0=worker0_outcomes, train1=worker1_outcomes)
    result = run_pod(cluster, "--max-restarts=2")
    assert message in result.stderr
    assert result.returncode == (message != "has finished")
    assert (count_training_starts(cluster), get_slice_operations(cluster)) == (attempt_count, [])


def test_tpu_pod_reattaches_to_same_command_and_rejects_another(cluster):
    with start_hanging_run(cluster) as first_supervisor:
        first_supervisor.kill()
    assert (
        "running another command" in run_pod(cluster, "--delete-after", train_flags=(*TRAIN_FLAGS, "--profile")).stderr
    )
    with cluster.start_script("tpu_pod.sh", *SLICE_FLAGS, *TRAIN_FLAGS) as second_supervisor:
        assert any("Monitoring it" in line for line in second_supervisor.stderr)
        (cluster.directory / "release").touch()
        assert "has finished" in second_supervisor.stderr.read()
    assert (count_training_starts(cluster), get_slice_operations(cluster)) == (1, ["create"])


def test_tpu_pod_does_not_restart_stopped_run_automatically(cluster):
    with start_hanging_run(cluster) as supervisor:
        assert run_pod(cluster, "--stop", train_flags=()).returncode == 0
        assert "was stopped" in supervisor.stderr.read()
    assert [path.read_text() for path in cluster.directory.glob("workers/*/latentvla/steps/*-train/status")] == [
        "143\n"
    ] * 2
    assert run_pod(cluster).returncode == 0
    assert count_training_starts(cluster) == 2


def test_tpu_pod_does_not_train_after_failed_setup(cluster):
    (cluster.checkout / "mount.sh").write_text("ls /no/such/disk\ntrue")
    result = run_pod(cluster, TYPE_FLAG, "--setup=mount.sh", "--max-restarts=0")
    assert (result.returncode, count_training_starts(cluster)) == (1, 0)
    assert "/no/such/disk" in result.stderr


@pytest.mark.parametrize(
    ("state", "options", "outcomes", "message", "expected_operations"),
    [
        (None, (), {}, "Pass --type", []),
        ("PREEMPTED", (), {}, "Pass --type", []),
        ("PREEMPTED", ("--type=v6e-32",), {}, "not a v6e-32", []),
        ("READY", (TYPE_FLAG,), {"list": ["not logged in"]}, "cannot list", []),
        (None, (TYPE_FLAG,), {"create": ["quota exceeded"]}, "cannot create", ["create"]),
        ("REPAIRING", (TYPE_FLAG, "--patience=0"), {}, "unreachable for --patience=0", []),
        ("STOPPED", ("--patience=0",), {"scp": ["timed out"]}, "unreachable for --patience=0", ["start"]),
    ],
)
def test_tpu_pod_exits_when_slice_is_unavailable(cluster, state, options, outcomes, message, expected_operations):
    if state:
        (cluster.directory / "state").write_text(state)
    cluster.set_outcomes(**outcomes)
    result = run_pod(cluster, *options)
    assert message in result.stderr
    assert (result.returncode, get_slice_operations(cluster)) == (1, expected_operations)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("--", "--config=onevl"), "--workdir should be"),
        (("--", "--config=onevl", "--workdir=runs/a"), "--workdir should be"),
        (("--", "--workdir=gs://a/b"), "Pass --config"),
        (("--config=onevl",), "go after --"),
        (("--delete", *TRAIN_FLAGS), "--delete-after"),
        (("--poll=soon", *TRAIN_FLAGS), "non-negative integers, not soon"),
        (("--name=a;b", *TRAIN_FLAGS), "--name"),
        (("--type",), "needs a value"),
    ],
)
def test_tpu_pod_rejects_invalid_arguments_before_any_call(cluster, arguments, message):
    result = run_pod(cluster, train_flags=arguments)
    assert message in result.stderr
    assert (result.returncode, cluster.get_calls("gcloud")) == (2, [])
