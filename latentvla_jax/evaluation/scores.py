"""The data passed between the steps of a plan evaluation: `MatchedResults`, then `ScoredResults`, then a summary."""

import collections
import dataclasses
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from latentvla_jax.evaluation.matching import EvalExample, group_repeats
from latentvla_jax.evaluation.metrics import (
    MeanEstimate,
    MetricColumns,
    assign_log_ids,
    bootstrap_means,
    compute_displacement,
    compute_lenient_displacement,
    compute_paired_differences,
)
from latentvla_jax.evaluation.navsim import PlanSimulator, stack_plans
from latentvla_jax.evaluation.options import PlanProtocol
from latentvla_jax.evaluation.predictions import NO_RESULT, Prediction, split_path
from latentvla_jax.tokenization.prompts import parse_ego_state

_CONSTANT_COMMAND = "MOVE FORWARD"  # In every prompt of the OneVL paper's NAVSIM test file.


@dataclasses.dataclass(frozen=True)
class ModelPredictions:
    """One model's predictions, in the order of the examples.

    Attributes:
        plan_source: "text" or "head".
        unmatched_count: the number of result rows that match no example and are not scored.
    """

    name: str
    plan_source: str
    predictions: Sequence[Prediction]
    unmatched_count: int = 0

    @property
    def plans(self) -> list[np.ndarray | None]:
        return [prediction.plan for prediction in self.predictions]

    @property
    def prefilled_count(self) -> int:
        """The largest number of ground-truth waypoints that were prefilled in any prediction."""
        return max(prediction.prefilled_count for prediction in self.predictions)

    def describe_commands(self) -> dict[str, Any]:
        """Returns `command_protocol` and the count of each command, from the prompts that the model received."""
        prompts = (prediction.identity.prompt for prediction in self.predictions if prediction.failure != NO_RESULT)
        egos = (parse_ego_state(prompt) for prompt in prompts if "Command: " in prompt)
        counts = collections.Counter(ego.command for ego in egos if ego)
        protocol = "unknown" if not counts else "constant" if counts.keys() == {_CONSTANT_COMMAND} else "per_scene"
        return {"command_protocol": protocol, "commands": dict(counts.most_common())}

    @property
    def has_reasoning(self) -> bool:
        return any(prediction.reasoning for prediction in self.predictions)

    @property
    def has_future_frames(self) -> bool:
        return any(prediction.read_future_text for prediction in self.predictions)


@dataclasses.dataclass(frozen=True)
class MatchedResults:
    """The predictions of several models for the same examples. The others are compared with the first model."""

    protocol: PlanProtocol
    examples: Sequence[EvalExample]
    models: Sequence[ModelPredictions]

    @property
    def model_with_prefilled_waypoints(self) -> str:
        """The name of a model that received more ground-truth waypoints than the protocol allows, or empty."""
        return next((model.name for model in self.models if model.prefilled_count > self.protocol.prefix_length), "")

    def select(self, indices: Sequence[int]) -> "MatchedResults":
        """Returns the results of the examples at `indices`."""
        models = [
            dataclasses.replace(model, predictions=[model.predictions[index] for index in indices])
            for model in self.models
        ]
        return MatchedResults(self.protocol, [self.examples[index] for index in indices], models)


PlanMetric = Callable[[MatchedResults], Sequence[MetricColumns]]
"""Returns each model's named columns [examples]. The summary, the table and the report show every column."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelScores(ModelPredictions):
    """One model's predictions and their scores.

    Attributes:
        upstream_columns: the metrics under the official OneVL code's convention, which omits failed plans.
        sub_score_names: the columns from which the simulated score is computed.
    """

    columns: MetricColumns
    upstream_columns: MetricColumns
    sub_score_names: tuple[str, ...]


@dataclasses.dataclass(frozen=True)
class ScoredResults:
    """The per-example scores of several models. `unit` is the unit of the displacement errors."""

    protocol: PlanProtocol
    examples: Sequence[EvalExample]
    models: Sequence[ModelScores]
    simulator: PlanSimulator | None
    unit: str

    def with_columns(self, model_columns: Sequence[MetricColumns]) -> "ScoredResults":
        """Returns a copy in which each model also has its entry of `model_columns`."""
        models = [
            dataclasses.replace(model, columns=model.columns | columns)
            for model, columns in zip(self.models, model_columns, strict=True)
        ]
        return dataclasses.replace(self, models=models)

    def sort_worst_first(self) -> list[int]:
        """Returns the example indices: failed plans first, then by lowest simulated score, collisions and ADE."""

        def stack_column(name: str) -> np.ndarray:
            return np.array([model.columns.get(name, np.zeros(len(self.examples))) for model in self.models])

        failed = np.any([[plan is None for plan in model.plans] for model in self.models], axis=0)
        simulated_score = stack_column(self.protocol.simulated_metric).min(axis=0)
        ade, collision_rate = stack_column("ade").max(axis=0), stack_column("collision").max(axis=0)
        return np.lexsort((-ade, -collision_rate, simulated_score, ~failed)).tolist()

    def summarize(self, notes: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """Returns the first model's metrics and `notes`, with the other models' metrics under `compared`."""
        logs = (self.simulator and self.simulator.logs) or list(map(_get_log_name, self.examples))
        log_ids, groups = assign_log_ids(logs), group_repeats(self.examples)
        scene_ids = np.empty(len(self.examples), int)  # The repeats of a row are resampled together.
        for scene_id, group in enumerate(groups):
            scene_ids[group] = scene_id
        cluster_ids = scene_ids if log_ids is None else log_ids

        def summarize_model(model: ModelScores) -> dict[str, Any]:
            commands = model.describe_commands() if self.protocol.prompt_format == "navsim" else {}
            return _summarize_model(model, cluster_ids) | commands

        baseline, *others = self.models
        summary: dict[str, Any] = {
            "benchmark": self.protocol.name,
            "unit": self.unit,
            **summarize_model(baseline),
            "repeated": len(self.examples) - len(groups),
            "resampled": "scenes" if log_ids is None else "logs",
            **(notes or {}),
            **(self.simulator.description if self.simulator else {}),
        }
        if others:
            summary["compared"] = [
                summarize_model(model) | {"difference": _summarize_difference(model, baseline, cluster_ids)}
                for model in others
            ]
        return summary


def score_trajectories(
    results: MatchedResults, simulator: PlanSimulator | None = None, pixel_scales: np.ndarray | None = None
) -> ScoredResults:
    """Computes the simulated scores and the displacement errors, in pixels if `pixel_scales` [examples, 2] is set.

    Displacement errors are omitted unless every example has a ground truth, because a mean over a subset is biased.
    """
    protocol = results.protocol
    targets = [example.ground_truth for example in results.examples if example.ground_truth is not None]
    simulated = simulator.score(stack_plans([model.plans for model in results.models])) if simulator else {}
    models = []
    for model_index, model in enumerate(results.models):
        sub_scores = {name: values[:, model_index] for name, values in simulated.items() if name != "score"}
        columns, upstream_columns = {}, {}
        if simulated:
            score, failed = simulated["score"][:, model_index], [plan is None for plan in model.plans]
            columns = {protocol.simulated_metric: score} | sub_scores
            upstream_columns = {protocol.simulated_metric: np.where(failed, np.nan, score)}
        if len(targets) == len(results.examples):
            lenient_plans = [prediction.lenient_waypoints for prediction in model.predictions]
            prefilled_counts = [prediction.prefilled_count for prediction in model.predictions]
            columns |= compute_displacement(model.plans, targets, protocol, pixel_scales, prefilled_counts)
            upstream_columns |= compute_lenient_displacement(lenient_plans, targets, protocol, pixel_scales)
        models.append(
            ModelScores(
                **vars(model), columns=columns, upstream_columns=upstream_columns, sub_score_names=tuple(sub_scores)
            )
        )
    plan_unit = "thousandths of the image" if protocol.in_image_coordinates else "m"
    return ScoredResults(protocol, results.examples, models, simulator, plan_unit if pixel_scales is None else "px")


def _get_log_name(example: EvalExample) -> str:
    """Returns the example's log, or else the one in a NAVSIM image path (LOG/CAM_F0/NAME.jpg), or an empty string."""
    components = split_path(example.identity.images[-1]) if example.identity.images else ()
    is_navsim_path = len(components) > 2 and re.fullmatch(r"CAM_[FLRB]\d", components[-2])
    return example.log or (components[-3] if is_navsim_path else "")


def _summarize_model(model: ModelScores, cluster_ids: np.ndarray) -> dict[str, Any]:
    example_count = len(model.predictions)
    estimates = bootstrap_means(model.columns, cluster_ids)
    upstream_values = {name: values[~np.isnan(values)] for name, values in model.upstream_columns.items()}
    return {
        "results": model.name,
        "plans": model.plan_source,
        "samples": example_count,
        "failed": sum(plan is None for plan in model.plans),
        "missing": sum(prediction.failure == NO_RESULT for prediction in model.predictions),
        "unmatched": model.unmatched_count,
        "prefilled": model.prefilled_count,
        **_format_estimates(estimates),
        "partial": {name: mean.sample_count for name, mean in estimates.items() if mean.sample_count < example_count},
        "upstream": {
            "samples": next((values.size for values in upstream_values.values()), 0),
            **{name: float(values.mean()) for name, values in upstream_values.items() if values.size},
        },
    }


def _summarize_difference(model: ModelScores, baseline: ModelScores, cluster_ids: np.ndarray) -> dict[str, Any]:
    if model.prefilled_count != baseline.prefilled_count:  # Their errors cover different waypoints.
        return _format_estimates({})
    return _format_estimates(bootstrap_means(compute_paired_differences(model.columns, baseline.columns), cluster_ids))


def _format_estimates(estimates: Mapping[str, MeanEstimate]) -> dict[str, Any]:
    intervals = {name: [estimate.low, estimate.high] for name, estimate in estimates.items()}
    return {name: estimate.mean for name, estimate in estimates.items()} | {"intervals": intervals}
