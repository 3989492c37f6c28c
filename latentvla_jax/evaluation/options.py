"""The scoring conventions of each planning benchmark, and the validated flags of `evaluate`."""

import contextlib
import dataclasses
import itertools
import os
import pathlib
from collections.abc import Collection, Sequence

import numpy as np
from etils import epath

from latentvla_jax.evaluation.output_files import check_output_path, guard_output
from latentvla_jax.evaluation.report.writers import REPORT_FILENAME
from latentvla_jax.tokenization.prompts import PROMPT_FORMATS
from latentvla_jax.utils.errors import InputError
from latentvla_jax.utils.files import is_remote_path


@dataclasses.dataclass(frozen=True)
class PlanProtocol:
    """The scoring conventions of one planning benchmark.

    Attributes:
        prompt_format: the name of the prompt format, which determines the shape of a plan.
        simulated_metric: the name of the simulated score, or empty if the benchmark has none.
        scorer_versions: the scorer versions that compute `simulated_metric`, the default first.
        prefix_length: the number of leading waypoints that are prefilled and not scored.
        in_image_coordinates: whether waypoints are image coordinates, in thousandths of the width and the height.
        l2_seconds: the times at which the L2 error is reported.
        scores_partial_plans: whether the official OneVL script scores a plan of another length, or omits it.
        horizon: if nonzero, only x and y of this many leading waypoints are scored, for any prompt format.
        l2_averaged: whether the mean error up to each of `l2_seconds` is also reported.
        accepts_any_prompt: whether a row is scored even if its prompt requests a trajectory of another shape.
    """

    name: str
    prompt_format: str
    simulated_metric: str = ""
    scorer_versions: tuple[str, ...] = ()
    prefix_length: int = 0
    in_image_coordinates: bool = False
    l2_seconds: tuple[int, ...] = ()
    scores_partial_plans: bool = False
    horizon: int = 0
    l2_averaged: bool = False
    accepts_any_prompt: bool = False

    @property
    def shape(self) -> tuple[int, int]:
        if self.horizon:
            return self.horizon, 2
        trajectory = PROMPT_FORMATS[self.prompt_format].trajectory
        return trajectory.points, trajectory.dims

    def crop_to_horizon(self, waypoints: np.ndarray | None) -> np.ndarray | None:
        """Returns x and y of the first `horizon` of `waypoints` [points, dims], or all of them if `horizon` is 0."""
        return waypoints[: self.horizon, :2] if self.horizon and waypoints is not None else waypoints


_L2_SECONDS = (1, 2, 3, 4)
_V1_VERSIONS = ("v1.1", "v1.0")

PROTOCOLS = {
    protocol.name: protocol
    for protocol in (
        PlanProtocol("navsim", "navsim", "pdms", _V1_VERSIONS, l2_seconds=_L2_SECONDS),
        PlanProtocol("navsim_v2", "navsim", "epdms", ("v2.2",), l2_seconds=_L2_SECONDS),
        PlanProtocol("roadwork", "roadwork", prefix_length=5, in_image_coordinates=True, scores_partial_plans=True),
        PlanProtocol("impromptu", "impromptu", l2_seconds=_L2_SECONDS, accepts_any_prompt=True),
        PlanProtocol("apr1", "apr1", scores_partial_plans=True),
        PlanProtocol("sandbox", "sandbox", "pdms", _V1_VERSIONS, l2_seconds=_L2_SECONDS),
        PlanProtocol("nuscenes", "nuscenes", l2_seconds=(1, 2, 3), horizon=6, l2_averaged=True),
    )
}


MAX_REPORT_CASES = 1000
MAX_RESULT_FILES = 32
TEAM_FLAGS = ("team_name", "authors", "email", "institution", "country")
# The flags that apply only to the benchmarks whose evaluator lists them in `supported_flags`.
BENCHMARK_FLAGS = (
    *("image_size", "metric_cache", "submission", "stand_still", "method_name", "judge_url", *TEAM_FLAGS),
    *("plans", "similarity_model", "frame_tokenizer", "scorer_version", "traffic", "two_stage"),
)
_OUTPUT_FLAGS = ("per_sample", "report", "submission")
# Maps a flag to the flag that it requires.
_FLAG_DEPENDENCIES = {
    "judge_url": "judge_model",
    **dict.fromkeys(("judge_model", "judge_key_env"), "judge_url"),
    **dict.fromkeys((*TEAM_FLAGS, "method_name", "stand_still"), "submission"),
}


@dataclasses.dataclass(frozen=True)
class EvaluationOptions:
    """The command's flags. An empty string means that the flag was not passed."""

    benchmark: str
    results: Sequence[str]
    test_set_path: str = ""
    image_base_path: str = ""
    plans: str | None = None
    image_size: tuple[int, int] | None = None
    metric_cache: str = ""
    scorer_version: str = ""
    traffic: str = ""
    two_stage: bool = False
    similarity_model: str = ""
    judge_url: str = ""
    judge_model: str = ""
    judge_key_env: str | None = None
    frame_tokenizer: str = ""
    per_sample: str = ""
    report: str = ""
    report_cases: int | None = None
    submission: str = ""
    stand_still: bool = False
    team_name: str = ""
    authors: str = ""
    email: str = ""
    institution: str = ""
    country: str = ""
    method_name: str = ""

    @property
    def protocol(self) -> PlanProtocol:
        return PROTOCOLS[self.benchmark]

    @property
    def team(self) -> dict[str, str]:
        return {name: getattr(self, name) for name in TEAM_FLAGS}

    @property
    def report_case_count(self) -> int:
        return 24 if self.report_cases is None else self.report_cases

    def get_path(self, flag: str) -> epath.Path:
        return epath.Path(os.path.expanduser(getattr(self, flag)))

    def check_flags(self, supported_flags: Collection[str]) -> None:
        """Raises for an invalid value, a missing required flag, or a benchmark flag outside `supported_flags`."""
        for flag in BENCHMARK_FLAGS:
            if getattr(self, flag) and flag not in supported_flags:
                raise InputError(f"--{flag} does not apply to --benchmark={self.benchmark}.")
        if not 0 <= self.report_case_count <= MAX_REPORT_CASES:
            raise InputError(f"--report_cases should be between 0 and {MAX_REPORT_CASES}, not {self.report_cases}.")
        for flag, required_flag in _FLAG_DEPENDENCIES.items():
            if getattr(self, flag) and not getattr(self, required_flag):
                raise InputError(f"--{flag} needs --{required_flag}.")
        max_files = 1 if self.submission else MAX_RESULT_FILES
        if not 0 < len(self.results) <= max_files:
            raise InputError(f"--results accepts at most {max_files} with these flags, not {len(self.results)} files.")
        is_local = self.image_base_path and not is_remote_path(self.image_base_path)
        if is_local and not self.get_path("image_base_path").is_dir():
            raise InputError(f"--image_base_path: {self.image_base_path} is not a directory.")

    def get_output_path(self, flag: str) -> epath.Path:
        """Returns the file that `flag`, one of `_OUTPUT_FLAGS`, writes."""
        return self.get_path(flag) / REPORT_FILENAME if flag == "report" else self.get_path(flag)

    def guard_output(self, flag: str) -> contextlib.AbstractContextManager[epath.Path]:
        """Returns the context in which to write the file of `flag`. It may have been edited since `check_outputs`."""
        return guard_output(self.get_output_path(flag), flag)

    def check_outputs(self) -> None:
        """Raises if an output is not writable, or would overwrite anything except an unmodified earlier output."""
        paths = {flag: self.get_output_path(flag) for flag in _OUTPUT_FLAGS if getattr(self, flag)}
        real_paths = {flag: pathlib.Path(os.path.realpath(path)) for flag, path in paths.items()}
        for flag, other_flag in itertools.permutations(real_paths, 2):
            if real_paths[other_flag].is_relative_to(real_paths[flag]):
                raise InputError(f"--{flag} and --{other_flag} both need the path {paths[flag]}.")
        result_paths = [os.path.realpath(os.path.expanduser(name)) for name in self.results]
        for flag, path in paths.items():
            if str(real_paths[flag]) in result_paths:
                raise InputError(f"--{flag} would overwrite {path}, which is one of --results.")
            check_output_path(path, flag)
