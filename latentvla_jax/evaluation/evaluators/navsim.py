"""The evaluators that simulate plans with the PDM scorer: NAVSIM v1, NAVSIM v2 and the sandbox."""

import abc
import functools
import logging
from collections.abc import Sequence
from typing import ClassVar, override

from latentvla_jax.data.metric_cache import MetricCaches
from latentvla_jax.evaluation.evaluators.planning import (
    NAVSIM_TOKEN_HINT,
    PlanEvaluator,
    assign_tokens,
    load_matched_results,
)
from latentvla_jax.evaluation.matching import EvalExample, regenerate_sandbox_example
from latentvla_jax.evaluation.navsim import (
    PlanSimulator,
    build_cache_simulator,
    build_scene_simulator,
    check_scoring_mode,
    resolve_scorer_version,
)
from latentvla_jax.evaluation.options import TEAM_FLAGS
from latentvla_jax.evaluation.scores import MatchedResults
from latentvla_jax.evaluation.submission import submit_navsim_plans

log = logging.getLogger(__name__)


class SimulationEvaluator(PlanEvaluator, abc.ABC):
    """A benchmark with PDMS or EPDMS. `simulator_requirement` names the input without which that is omitted."""

    supported_flags = PlanEvaluator.supported_flags | {"scorer_version", "traffic", "two_stage"}
    simulator_requirement: ClassVar[str]

    @abc.abstractmethod
    def load_scenes(self, examples: Sequence[EvalExample], version: str) -> PlanSimulator | None:
        """Returns the simulator of the scorer `version` for `examples`, or None if their scenes are unavailable."""

    @override
    def build_simulator(self, results: MatchedResults) -> PlanSimulator | None:
        if results.model_with_prefilled_waypoints:
            return None
        version = resolve_scorer_version(results.protocol, self.options.scorer_version)
        check_scoring_mode(version, self.options.traffic, self.options.two_stage)
        simulator = self.load_scenes(results.examples, version)
        if simulator:
            from latentvla_jax.driving.pdm.chunking import get_cpu_device
            from latentvla_jax.utils.runtime import enable_compilation_cache

            get_cpu_device()  # Enables the CPU backend before the frame tokenizer initializes JAX without it.
            enable_compilation_cache()
        return simulator

    @override
    def check_ground_truth(self, results: MatchedResults, simulator: PlanSimulator | None) -> None:
        super().check_ground_truth(results, simulator)
        if not (simulator or self.options.submission or results.model_with_prefilled_waypoints):
            metric = results.protocol.simulated_metric.upper()
            log.warning("Only displacement errors are reported: %s needs %s", metric, self.simulator_requirement)


class SandboxEvaluator(SimulationEvaluator):
    """The sandbox, whose scenes are regenerated from the seeds in their tokens."""

    simulator_requirement = "rows with their tokens"

    @override
    def load_results(self) -> MatchedResults:
        return load_matched_results(self.options, transform_example=regenerate_sandbox_example)

    @override
    def load_scenes(self, examples: Sequence[EvalExample], version: str) -> PlanSimulator | None:
        return build_scene_simulator(examples, version)


class NavsimV2Evaluator(SimulationEvaluator):
    """NAVSIM's simulation from `--metric_cache`, without a submission file."""

    supported_flags = SimulationEvaluator.supported_flags | {"metric_cache"}
    simulator_requirement = "--metric_cache"

    @functools.cached_property
    def caches(self) -> MetricCaches | None:
        return MetricCaches(self.options.metric_cache) if self.options.metric_cache else None

    @override
    def load_results(self) -> MatchedResults:
        results = load_matched_results(self.options, self.caches, mismatch_hint=NAVSIM_TOKEN_HINT)
        return assign_tokens(results, self.caches) if self.caches is not None or self.options.submission else results

    @override
    def load_scenes(self, examples: Sequence[EvalExample], version: str) -> PlanSimulator | None:
        if self.caches is None:
            return None
        check_scoring_mode(version, caches=self.caches)
        return build_cache_simulator(examples, self.caches, version)


class NavsimEvaluator(NavsimV2Evaluator):
    """NAVSIM v1, which also writes the leaderboard's submission file."""

    supported_flags = NavsimV2Evaluator.supported_flags | {"submission", "stand_still", *TEAM_FLAGS}

    @override
    def write_submission(self, results: MatchedResults) -> None:
        submit_navsim_plans(results, self.options, None if self.caches is None else len(self.caches))
