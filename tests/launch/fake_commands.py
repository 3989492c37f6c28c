"""Fakes of gcloud, Slurm's commands, the installers and the trainer, selected by the name of the executable.

All state is in $CLUSTER_DIRECTORY. Each fake accepts only flags that the real command has. A test starts this file
dozens of times, so it avoids argparse and json, and imports other slow modules only where it needs them.
"""

import os
import pathlib
import sys
import time

ROOT = pathlib.Path(os.environ["CLUSTER_DIRECTORY"])
WORKERS = ("0", "1")
SIGKILL, SIGTERM = 9, 15
GCLOUD_FLAGS = {
    "list": "--format=",
    "create": "--accelerator-type= --version= --network= --spot",
    "scp": "--worker= --internal-ip",
    "ssh": "--worker= --command= --ssh-flag= --internal-ip",
}


def pop_outcome(event, default=None):
    """Removes and returns the next outcome that the test has set for `event`."""
    path = ROOT / f"{event}.outcomes"
    outcome, *remaining = (path.read_text().splitlines() if path.exists() else []) or [default]
    path.write_text("\n".join(remaining))
    return outcome


def parse_arguments(arguments, valid_flags):
    """Returns the flags' values by name, and the positional arguments. A valid flag with a value ends with "="."""
    flags, positionals = {}, []
    for argument in arguments:
        if argument.startswith("-"):
            name, separator, value = argument.partition("=")
            assert name + separator in valid_flags.split(), argument
            flags[name] = value
        else:
            positionals.append(argument)
    return flags, positionals


def link_fake_command(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    if not path.exists():
        path.symlink_to(ROOT / "bin" / "python3")


def run_gcloud(arguments):
    assert arguments[:3] == ["compute", "tpus", "tpu-vm"]
    subcommand, state_path = arguments[3], ROOT / "state"
    flags, names = parse_arguments(arguments[4:], f"--zone= --project= --quiet {GCLOUD_FLAGS.get(subcommand, '')}")
    assert flags["--zone"]
    if error := pop_outcome(subcommand):
        sys.exit(error)
    home_directories = [ROOT / "workers" / worker for worker in WORKERS]
    if subcommand == "list":
        print("pod-2\tREADY\tv4-8")
        if state_path.exists():
            print(f"pod\t{state_path.read_text()}\tv5p-16")
    elif subcommand in ("create", "start"):
        assert state_path.exists() == (subcommand == "start")
        state_path.write_text("READY")
    elif subcommand == "delete":
        import shutil

        state_path.unlink()
        shutil.rmtree(ROOT / "workers", ignore_errors=True)
    elif not state_path.exists() or state_path.read_text() != "READY":
        sys.exit("This TPU is unusable.")
    elif subcommand == "scp":
        assert (flags["--worker"], names[-1]) == ("all", "pod:")
        for home_directory in home_directories:
            home_directory.mkdir(parents=True, exist_ok=True)
            for source in map(pathlib.Path, names[:-1]):
                (home_directory / source.name).write_bytes(source.read_bytes())
    else:
        assert (subcommand, flags["--worker"]) == ("ssh", "all")
        run_ssh(flags["--command"], home_directories)


def run_ssh(command, home_directories):
    """Runs `command` on each worker. A closed connection kills its processes, and gcloud retries a dropped one."""
    import contextlib
    import subprocess

    for _ in range(2 if pop_outcome("connection") == "drops" else 1):
        sessions = [
            subprocess.Popen(
                ["bash", "-c", command],
                cwd=home_directory,
                env=os.environ | {"HOME": str(home_directory), "WORKER": home_directory.name},
                stdout=subprocess.PIPE,
                start_new_session=True,
            )
            for home_directory in home_directories
        ]
        outputs = [session.communicate()[0] for session in sessions]
        for session in sessions:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(session.pid, SIGKILL)
    sys.stdout.buffer.write(b"".join(outputs))
    sys.exit(next((session.returncode for session in sessions if session.returncode), 0))


def run_python3(arguments):
    """The system's interpreter, which installs uv or creates a virtual environment."""
    if "--target" in arguments:
        link_fake_command(pathlib.Path(arguments[arguments.index("--target") + 1]) / "bin" / "uv")
    elif arguments[:2] == ["-m", "venv"]:
        link_fake_command(pathlib.Path(arguments[2]) / "bin" / "python")


def run_uv(arguments):
    if arguments[0] == "venv":
        link_fake_command(pathlib.Path(arguments[-1]) / "bin" / "python")
    else:
        assert all(map(os.path.exists, ("pyproject.toml", "README.md", "latentvla_jax/__init__.py", "configs")))


def run_python(arguments):
    """The virtual environment's interpreter, which runs pip or the trainer."""
    import signal

    if arguments[:2] == ["-m", "pip"]:
        sys.exit(pop_outcome("pip"))
    assert os.path.exists("launch/train.py")
    worker = os.environ.get("WORKER", "0")
    signal.signal(SIGTERM, lambda *_: sys.exit(143))
    outcome = pop_outcome(f"train{worker}", "0")
    print(f"worker {worker} trains with {os.environ.get('NOTE')}", flush=True)
    (ROOT / f"training{worker}").touch()
    if outcome == "hangs":
        for _ in range(1200):
            if (ROOT / "release").exists():
                return
            time.sleep(0.05)
        sys.exit("Timed out waiting for the file `release`.")
    if outcome == "reboots":
        os.kill(os.getppid(), SIGKILL)
    elif outcome == "preempted":
        while not all((ROOT / f"training{other}").exists() for other in WORKERS):
            time.sleep(0.05)
        (ROOT / "state.new").write_text("PREEMPTED")
        (ROOT / "state.new").replace(ROOT / "state")
        sys.exit(134)
    else:
        sys.exit(int(outcome))


def run_srun(arguments):
    command_index = next(index for index, argument in enumerate(arguments) if not argument.startswith("-"))
    valid_flags = "--ntasks= --ntasks-per-node= --cpus-per-task= --kill-on-bad-exit= --wait= --label"
    parse_arguments(arguments[:command_index], valid_flags)
    if pop_outcome("srun") == "canceled":
        os.kill(os.getppid(), SIGTERM)
    os.execv(arguments[command_index], arguments[command_index:])


def run_squeue(arguments):
    _, positionals = parse_arguments(arguments, "--jobs= --format= --noheader")
    assert not positionals
    print(pop_outcome("squeue", "RUNNING"))


if __name__ == "__main__":
    program = os.path.basename(sys.argv[0])
    with open(ROOT / "calls", "a") as calls:
        calls.write(ascii([program, *sys.argv[1:]]) + "\n")
    if program not in ("sudo", "scontrol"):
        globals()[f"run_{program.partition('.')[0]}"](sys.argv[1:])
