"""The GPU tests and benchmarks, offline and within a time limit: make gpu-check [PART="NAME ..."].

The tests and the compilation jobs start at once, in the background. The parts then run one at a time, and the
background jobs are suspended during each measurement. $RESULTS receives NAME.json and NAME.log for each part, and
summary.json, all written as the results arrive.

Environment variables: RESULTS (default runs/gpu-check), TIME_LIMIT (seconds, default 540), FLAGS (appended to each
timed benchmark command), LATENTVLA_TEST_DATA, and SIZE (default 4b; "toy" runs on a CPU).
"""

import contextlib
import dataclasses
import json
import os
import pathlib
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

ROOT = pathlib.Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

from latentvla_jax.benchmarks.background_jobs import (  # noqa: E402
    PROCESS_GROUPS_VARIABLE,
    signal_process_groups,
    suspend_background_jobs,
)

DEFAULT_PART_NAMES = ("tests", "latency", "lora", "train", "throughput")
LORA_STEP_COUNT = 5
POLL_SECONDS = 0.2
GPU_RELEASE_SECONDS = 3  # The time allowed for the driver to free the memory of a killed process.
SHUTDOWN_SECONDS = 10  # Reserved for killing the jobs and deleting the temporary directory.
# Without preallocation, a process leaves the GPU's memory to the background jobs and to the PyTorch baseline.
SHARED_GPU_ENVIRONMENT = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}

Command = Sequence[str]


@dataclasses.dataclass(frozen=True)
class CheckPart:
    """One result of the GPU check.

    Attributes:
        commands: the measured commands, which run in sequence after `background_commands` have ended.
        background_commands: the tests, or commands that fill the compilation cache. They run in sequence.
        environment: environment variables for `commands`.
        preallocates_gpu_memory: the commands need almost all of the GPU's memory. A suspended process keeps its
            memory, so every part's compilation job ends before they start.
        suspends_jobs_itself: the commands compile while the background jobs run, and suspend them only while timing.
        reserved_seconds: the time that earlier parts must leave for this one.
        collect_result: for a command that does not exit by itself, saves its result and returns whether it is complete.
    """

    commands: Sequence[Command] = ()
    background_commands: Sequence[Command] = ()
    environment: Mapping[str, str] = dataclasses.field(default_factory=dict)
    preallocates_gpu_memory: bool = False
    suspends_jobs_itself: bool = False
    reserved_seconds: float = 60
    collect_result: Callable[[], bool] | None = None


def make_launch_command(script_name: str, *arguments: str) -> Command:
    return [sys.executable, f"launch/{script_name}.py", *arguments]


def make_test_command() -> Command:
    """Returns the pytest command for the files that have a GPU test. Collecting every file would be much slower."""
    paths = [str(path) for path in sorted(ROOT.glob("tests/**/test_*.py")) if "pytest.mark.gpu" in path.read_text()]
    return [sys.executable, "-m", "pytest", "-v", "-m", "gpu", "--continue-on-collection-errors", *paths]


def make_lora_part(size: str, result_directory: pathlib.Path, temporary_directory: pathlib.Path) -> CheckPart:
    """Returns the part that trains Stage 2 of `navsim_lora` from random weights, at full depth, on the real frames.

    The run is killed after `LORA_STEP_COUNT` steps: its checkpoint and export would need about 60 GB of disk.
    """
    model_directory, workdir = temporary_directory / "lora_model", temporary_directory / "lora_run"
    data_directory = pathlib.Path(os.environ.get("LATENTVLA_TEST_DATA", ROOT.parent / "shared" / "data")) / "navsim"
    overrides: dict[str, Any] = {
        "init_from": model_directory,
        "stage_order": "stage2",
        "steps_per_stage": 15,  # Too few for a second length bucket, which would be another compilation.
        "stages.stage2.warmup_steps": 1,
        "batch_size": 2,  # Two micro-batches exercise gradient accumulation, as the preset's 64 do.
        "log_every": 1,
    }
    if size == "toy":
        overrides |= {"data.sandbox_scenes": 1, "data.test_samples": 1, "validate_every": 0}
    else:
        overrides |= {"data.train": data_directory / "train.jsonl", "data.image_root": data_directory}
    flags = ["--config=configs/onevl.py:navsim_lora", *(f"--config.{key}={value}" for key, value in overrides.items())]

    def collect_result() -> bool:
        metrics_path = workdir / "metrics.jsonl"
        lines = metrics_path.read_text().split("\n")[:-1] if metrics_path.exists() else []  # Complete lines only.
        steps = [json.loads(line) for line in lines]
        if steps:
            result = {"weights": f"random, {size}", "flags": flags, "steps": steps}
            (result_directory / "lora.json").write_text(json.dumps(result, indent=2) + "\n")
        return bool(steps) and len(steps) - steps[-1]["skipped"] >= LORA_STEP_COUNT  # "skipped" is cumulative.

    return CheckPart(
        commands=[make_launch_command("train", *flags, f"--workdir={workdir}")],
        background_commands=[
            make_launch_command("benchmark", "weights", f"--size={size}", f"--output_path={model_directory}"),
            make_launch_command("benchmark", "compile", *flags),
        ],
        preallocates_gpu_memory=True,
        reserved_seconds=110,
        collect_result=collect_result,
    )


def make_parts(size: str, result_directory: pathlib.Path, temporary_directory: pathlib.Path) -> dict[str, CheckPart]:
    """Returns every part by name."""
    is_toy = size == "toy"

    def make_benchmark(result_name: str | None, benchmark: str, *flags: str, image_size: str = "1920x1080") -> Command:
        """A `result_name` of None discards the result, for a command that only fills the compilation cache."""
        common_flags = [f"--size={size}", f"--image_size={'64x64' if is_toy else image_size}"]
        if result_name:
            common_flags.append(f"--report_path={result_directory / result_name}.json")
        return make_launch_command("benchmark", benchmark, *common_flags, *flags, *shlex.split(os.getenv("FLAGS", "")))

    def make_latency(result_name: str, *flags: str, image_size: str = "1920x1080") -> Command:
        """The optional parts replay 24 scenes, so that several modes fit in the time limit."""
        return make_benchmark(result_name, "latency", f"--repeats={1 if is_toy else 24}", *flags, image_size=image_size)

    if is_toy:
        configs = ["lecdrive:smoke", "onedrive:smoke"]
    else:
        configs = ["plain=lecdrive:navsim settings.experts=", "lecdrive:navsim", "last_vla:navsim"]
        configs += ["onedrive:navsim", "nuscenes=onedrive:nuscenes"]
    model_directory = temporary_directory / "start_model"
    return {
        "tests": CheckPart(background_commands=[make_test_command()], reserved_seconds=0),
        "latency": CheckPart(
            [make_benchmark("latency", "latency", "--modes=onevl", "--peer")], suspends_jobs_itself=True
        ),
        "lora": make_lora_part(size, result_directory, temporary_directory),
        "train": CheckPart(
            [make_benchmark("train", "train", "--stages=stage2", "--steps=3", "--peer")],
            [make_benchmark(None, "train", "--stages=stage2", "--compile_only")],
            preallocates_gpu_memory=True,
            reserved_seconds=90,
        ),
        "throughput": CheckPart(
            [make_benchmark("throughput", "throughput", "--peer")],
            [make_benchmark(None, "throughput", f"--rows={2 if is_toy else 8}")],
            reserved_seconds=50,
        ),
        "headline": CheckPart([make_benchmark("headline", "latency", "--modes=onevl,head")], suspends_jobs_itself=True),
        "peer": CheckPart([make_latency("peer", "--modes=onevl", "--peer")], suspends_jobs_itself=True),
        "modes": CheckPart([make_latency("modes", "--modes=onevl,answer_only,explicit,coconut,codi,sim_cot")]),
        "explanations": CheckPart([make_latency("explanations", "--modes=reasoning,future")]),
        "methods": CheckPart([make_latency("methods", "--configs", *configs)]),
        "stages": CheckPart(
            [make_benchmark("stages", "train", "--stages=pretrain,stage0,stage1,head", "--peer")],
            preallocates_gpu_memory=True,
        ),
        "sizes": CheckPart(
            [
                make_latency("small_frame", "--modes=onevl", image_size="640x360"),
                make_latency("large_frame", "--modes=onevl", image_size="2304x1312"),
            ]
        ),
        "apr1": CheckPart([make_latency("apr1", "--modes=onevl", "--benchmark=apr1")]),
        "start": CheckPart(
            [
                make_launch_command("benchmark", "weights", f"--size={size}", f"--output_path={model_directory}"),
                make_latency("first_start", "--modes=onevl", f"--model_path={model_directory}"),
                make_latency("second_start", "--modes=onevl", f"--model_path={model_directory}"),
            ],
            # An empty compilation cache makes the first start cold.
            environment={"JAX_COMPILATION_CACHE_DIR": str(temporary_directory / "start_cache")},
            preallocates_gpu_memory=True,
        ),
    }


class Job:
    """A sequence of commands in its own process group, with output appended to `log_path`."""

    def __init__(self, commands: Sequence[Command], environment: Mapping[str, str], log_path: pathlib.Path) -> None:
        script = " && ".join(map(shlex.join, commands))
        python_path = os.pathsep.join(filter(None, (str(ROOT), os.getenv("PYTHONPATH"))))
        variables = {"PYTHONPATH": python_path, "PYTHONUNBUFFERED": "1", "HF_HUB_OFFLINE": "1", **environment}
        with log_path.open("a") as log_file:
            print(f"$ {script}", file=log_file, flush=True)
            self._process = subprocess.Popen(
                ["sh", "-c", script],
                cwd=ROOT,
                env=os.environ | variables,
                stdin=subprocess.DEVNULL,
                stdout=log_file,
                stderr=subprocess.STDOUT,
                process_group=0,
            )
        self.group_id = self._process.pid

    def get_status(self) -> str | None:
        """Returns "passed" or "failed", or None while running. Does not reap, so `group_id` cannot be reused."""
        result = os.waitid(os.P_PID, self.group_id, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        return result and ("failed" if result.si_status else "passed")

    def kill(self) -> None:
        signal_process_groups([self.group_id], signal.SIGKILL)


class GpuCheck:
    """Runs parts in order. A part that fails or reaches its deadline does not stop the later ones."""

    def __init__(self, parts: Mapping[str, CheckPart], result_directory: pathlib.Path, time_limit: float) -> None:
        self._parts, self._result_directory = parts, result_directory
        self._start_time = time.monotonic()
        self._end_time = self._start_time + time_limit
        self._background_jobs: dict[str, Job] = {}
        self._summary: dict[str, dict[str, Any]] = {name: {"status": "not run"} for name in parts}

    def run_parts(self) -> dict[str, dict[str, Any]]:
        """Returns each part's status ("passed", "failed", "timed out" or "not run") and timestamps in seconds."""
        try:
            for name, part in self._parts.items():
                self._get_log_path(name).write_text("")
                (self._result_directory / f"{name}.json").unlink(missing_ok=True)
                if part.background_commands:
                    job = Job(part.background_commands, SHARED_GPU_ENVIRONMENT, self._get_log_path(name))
                    self._background_jobs[name] = job
            reserved_seconds = sum(part.reserved_seconds for part in self._parts.values())
            for name, part in self._parts.items():
                reserved_seconds -= part.reserved_seconds
                if part.commands:
                    # If the reservations exceed the remaining time, the earlier part takes precedence.
                    deadline = max(self._end_time - reserved_seconds, time.monotonic() + part.reserved_seconds)
                    self._run_part(name, part, min(deadline, self._end_time))
            for name, job in self._background_jobs.items():
                if not self._parts[name].commands and self._wait_for_job(job, self._end_time) == "timed out":
                    self._update_summary(name, status="timed out")
        finally:
            for job in self._background_jobs.values():
                job.kill()
        return self._summary

    def _run_part(self, name: str, part: CheckPart, deadline: float) -> None:
        # A failed compilation job only leaves the cache empty, so its status is ignored.
        if compilation_job := self._background_jobs.get(name):
            self._wait_for_job(compilation_job, deadline)
            compilation_job.kill()
        if part.preallocates_gpu_memory:
            self._end_compilation_jobs(deadline - part.reserved_seconds)
        if time.monotonic() >= deadline:
            self._update_summary(name, status="timed out")
            return
        group_ids = [job.group_id for job in self._background_jobs.values()]
        environment = {**({} if part.preallocates_gpu_memory else SHARED_GPU_ENVIRONMENT), **part.environment}
        if part.suspends_jobs_itself:
            environment[PROCESS_GROUPS_VARIABLE] = " ".join(map(str, group_ids))
        self._update_summary(name, status="running", start_s=self._get_elapsed_seconds())
        with contextlib.nullcontext() if part.suspends_jobs_itself else suspend_background_jobs(group_ids):
            job = Job(part.commands, environment, self._get_log_path(name))
            try:
                status = self._wait_for_job(job, deadline, part.collect_result)
            finally:
                job.kill()
            if status == "timed out" or part.collect_result:
                time.sleep(GPU_RELEASE_SECONDS)
        signal_process_groups(group_ids, signal.SIGCONT)  # In case the job was killed while it had suspended them.
        self._update_summary(name, status=status, end_s=self._get_elapsed_seconds())

    def _end_compilation_jobs(self, deadline: float) -> None:
        """Waits for the compilation jobs until `deadline`, and kills those that are still running."""
        for name, job in self._background_jobs.items():
            if self._parts[name].commands and self._wait_for_job(job, deadline) == "timed out":
                job.kill()
                self._update_summary(name, background_status="killed", background_end_s=self._get_elapsed_seconds())
                time.sleep(GPU_RELEASE_SECONDS)

    def _wait_for_job(self, job: Job, deadline: float, collect_result: Callable[[], bool] | None = None) -> str:
        """Returns the job's status, and meanwhile records each background job that ends."""
        while True:
            status = job.get_status()
            self._record_background_jobs()
            if collect_result and collect_result():
                return "passed"
            if status or time.monotonic() >= deadline:
                return status or "timed out"
            time.sleep(POLL_SECONDS)

    def _record_background_jobs(self) -> None:
        for name, job in self._background_jobs.items():
            if "background_end_s" not in self._summary[name] and (status := job.get_status()):
                key = "background_status" if self._parts[name].commands else "status"
                self._update_summary(name, **{key: status}, background_end_s=self._get_elapsed_seconds())

    def _update_summary(self, name: str, **values: Any) -> None:
        self._summary[name] |= values
        (self._result_directory / "summary.json").write_text(json.dumps(self._summary, indent=2) + "\n")
        print(f"{self._get_elapsed_seconds():6.1f} s  {name}: {values}", file=sys.stderr, flush=True)
        if {"failed", "timed out"} & {*values.values()}:
            print(self._get_log_path(name).read_text(errors="replace")[-1500:], file=sys.stderr, flush=True)

    def _get_log_path(self, name: str) -> pathlib.Path:
        return self._result_directory / f"{name}.log"

    def _get_elapsed_seconds(self) -> float:
        return round(time.monotonic() - self._start_time, 1)


def require_gpu() -> None:
    """Exits unless JAX finds a GPU. The check runs in a subprocess, so that this process holds no GPU memory."""
    command = [sys.executable, "-c", "import jax; jax.devices('gpu')"]
    result = subprocess.run(command, env=os.environ | SHARED_GPU_ENVIRONMENT, capture_output=True, text=True)
    if result.returncode:
        cause = result.stderr.strip().rpartition("\n")[2]
        sys.exit(f'error: JAX finds no GPU in {sys.executable} ({cause}). Install ".[cuda]", or set PYTHON.')


def main() -> None:
    start_time = time.monotonic()
    signal.signal(signal.SIGTERM, lambda *unused: sys.exit(128 + signal.SIGTERM))  # So that the jobs are killed too.
    size, result_directory = os.getenv("SIZE", "4b"), ROOT / os.getenv("RESULTS", "runs/gpu-check")
    part_names = " ".join(sys.argv[1:]).replace(",", " ").split() or DEFAULT_PART_NAMES
    with tempfile.TemporaryDirectory() as temporary_directory:
        parts = make_parts(size, result_directory, pathlib.Path(temporary_directory))
        for name in set(part_names) - parts.keys():
            sys.exit(f"error: Unknown PART {name!r}. Choose from: {', '.join(parts)}.")
        if size != "toy":
            require_gpu()
        result_directory.mkdir(parents=True, exist_ok=True)
        time_limit = float(os.getenv("TIME_LIMIT", "540")) - SHUTDOWN_SECONDS - (time.monotonic() - start_time)
        summary = GpuCheck({name: parts[name] for name in part_names}, result_directory, time_limit).run_parts()
    print(json.dumps(summary, indent=2))
    sys.exit(any(part["status"] != "passed" for part in summary.values()))


if __name__ == "__main__":
    main()
