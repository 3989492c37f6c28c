import ast
import os
import pathlib
import shutil
import subprocess
import sys

import pytest

ROOT = pathlib.Path(__file__).parents[2]
FAKE_COMMANDS = ("gcloud", "srun", "squeue", "scontrol", "sudo", "python3", "python3.14")


class FakeCluster:
    """A checkout whose PATH has a fake of every command that could reach a cloud, a cluster or a package index."""

    special_arguments = ("--config=onevl:navsim", '--config.note=it\'s "$HOME" `id` \\ *\n;é', "", "two  words", "--")

    def __init__(self, directory):
        self.directory, self.checkout = directory, directory / "my checkout"
        shutil.copytree(ROOT / "launch", self.checkout / "launch")
        for name in ("pyproject.toml", "README.md", "latentvla_jax/__init__.py", "configs/onevl.py", ".env"):
            (self.checkout / name).parent.mkdir(exist_ok=True)
            (self.checkout / name).touch()
        (directory / "bin").mkdir()
        source = (pathlib.Path(__file__).parent / "fake_commands.py").read_text()
        for command in FAKE_COMMANDS:
            (directory / "bin" / command).write_text(f"#!{sys.executable} -IS\n{source}")
            (directory / "bin" / command).chmod(0o755)
        path = f"{directory}/bin:{os.environ['PATH']}"
        self.env = {"PATH": path, "CLUSTER_DIRECTORY": str(directory), "HOME": str(directory)}

    def set_outcomes(self, **outcomes_by_event):
        """Sets the outcomes of the successive occurrences of each event."""
        for event, outcomes in outcomes_by_event.items():
            (self.directory / f"{event}.outcomes").write_text("\n".join(map(str, outcomes)))

    def start_script(self, script, *arguments, **env):
        command, pipe = ["bash", f"launch/{script}", *arguments], subprocess.PIPE
        return subprocess.Popen(command, cwd=self.checkout, env=self.env | env, stdout=pipe, stderr=pipe, text=True)

    def run_script(self, script, *arguments, **env):
        with self.start_script(script, *arguments, **env) as process:
            try:
                output = process.communicate(timeout=120)
            finally:
                process.kill()
        return subprocess.CompletedProcess(process.args, process.returncode, *output)

    def get_calls(self, command):
        """Returns the arguments of each call to `command`."""
        path = self.directory / "calls"
        calls = map(ast.literal_eval, path.read_text().splitlines() if path.exists() else ())
        return [arguments for name, *arguments in calls if name == command]

    @staticmethod
    def split_command_line(line):
        """Splits a line of a dry run into words, as Bash would."""
        return subprocess.check_output(["bash", "-c", f"printf '%s\\0' {line}"], text=True).split("\0")[:-1]


@pytest.fixture
def cluster(tmp_path):
    if sys.platform != "linux":
        pytest.skip("tpu_worker.sh requires Linux")
    yield FakeCluster(tmp_path)
    (tmp_path / "release").touch()
