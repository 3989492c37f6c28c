"""Runs a planner over samples, and computes the ADE of baselines."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tqdm

from latentvla_jax.data.sample import Sample
from latentvla_jax.driving.scene import get_plan_error, plan_constant_velocity
from latentvla_jax.evaluation.matching import parse_ground_truth
from latentvla_jax.evaluation.metrics import compute_displacement
from latentvla_jax.evaluation.options import PROTOCOLS, PlanProtocol
from latentvla_jax.evaluation.scores import ScoredResults
from latentvla_jax.inference.outputs import MAX_GENERATED_TOKENS, OutputOptions, Plan
from latentvla_jax.inference.pipeline import iterate_plans
from latentvla_jax.inference.planner import Planner
from latentvla_jax.inference.request import Request
from latentvla_jax.utils.errors import InputError, add_error_context

_PLANNER_BATCH_SIZE = 8


def plan_samples(planner: Planner, samples: Sequence[Sample], description: str, **output_options: Any) -> list[Plan]:
    """Like `run_planner`, but by default requests the output that is the method's plan."""
    defaults = {"answer": False, "head": True} if planner.method.plan_output == "head" else {}
    return list(run_planner(planner, samples, description, **defaults | output_options))


def run_planner(
    planner: Planner,
    samples: Sequence[Sample],
    description: str,
    batch_size: int = _PLANNER_BATCH_SIZE,
    **output_options: Any,
) -> Iterator[Plan]:
    """Yields each sample's plan. `description` labels the progress bar; `output_options` are `OutputOptions` fields."""

    def prepare_request(sample: Sample) -> Request:
        with add_error_context(sample.source_location):
            return planner.prepare_sample(sample)

    max_new_tokens = min(planner.method.processor.compute_max_new_tokens(samples), MAX_GENERATED_TOKENS)
    options = OutputOptions(
        max_new_tokens=max_new_tokens, max_explain_tokens=max(max_new_tokens, 128), **output_options
    )
    results = iterate_plans([planner], samples, prepare_request, options, min(len(samples), batch_size))
    for result in tqdm.tqdm(results, desc=description, total=len(samples), unit="sample", mininterval=1):
        if isinstance(result, InputError):
            raise result
        yield result


def compute_mean_ade(plans: Sequence[np.ndarray | None], samples: Sequence[Sample], protocol: PlanProtocol) -> float:
    """Returns the mean ADE in the answers' unit. A missing or wrongly shaped plan is scored as a stationary one."""
    return _compute_ade(
        plans, [parse_ground_truth(sample.answer, sample.source_location) for sample in samples], protocol
    )


def make_full_plan_protocol(planner: Planner) -> PlanProtocol:
    """Returns the protocol that prefills nothing and scores every waypoint, however many the rows have."""
    name = planner.prompt_format.name if planner.prompt_format else "own rows"
    return PlanProtocol(
        name, name, "pdms", in_image_coordinates=name in PROTOCOLS and PROTOCOLS[name].in_image_coordinates
    )


def compute_baseline_ades(
    planner: Planner, scored: ScoredResults, samples: Sequence[Sample], plans: Sequence[Plan]
) -> dict[str, float]:
    """Returns the ADE of the head, and of two baselines that measure how much the images contribute."""
    targets = [example.ground_truth for example in scored.examples]
    baseline_plans: dict[str, Sequence[np.ndarray | None]] = {}
    if planner.has_output("head") and planner.method.plan_output != "head":
        baseline_plans["ade_head"] = [plan.head_waypoints for plan in plans]
    extrapolated = [plan_constant_velocity(sample.ego) for sample in samples if sample.ego]
    if len(extrapolated) == len(samples) and extrapolated[0].shape == parse_ground_truth(samples[0].answer, "").shape:
        baseline_plans["ade_constant_velocity"] = [
            crop_to_shape(plan, target) for plan, target in zip(extrapolated, targets, strict=True)
        ]
    if len(samples) > 1 and len({len(sample.images) for sample in samples}) == 1:
        shift = len(samples) // 2 if any(sample.log for sample in samples) else 1  # Adjacent frames of a log are alike.
        pairs = zip(samples, [*samples[shift:], *samples[:shift]], strict=True)
        shuffled = [dataclasses.replace(sample, images=other.images, views=other.views) for sample, other in pairs]
        shuffled_plans = plan_samples(planner, shuffled, "shuffled frames")
        baseline_plans["ade_shuffled_frames"] = [plan.waypoints for plan in shuffled_plans]
    return {name: _compute_ade(waypoints, targets, scored.protocol) for name, waypoints in baseline_plans.items()}


def crop_to_shape(waypoints: Any, reference: Any) -> np.ndarray:
    """Returns the leading points and dimensions of `waypoints` that `reference` [points, dims] has."""
    return waypoints[: reference.shape[0], : reference.shape[1]]


def _compute_ade(plans: Sequence[np.ndarray | None], targets: Sequence[Any], protocol: PlanProtocol) -> float:
    valid_plans = [
        None if get_plan_error(plan, target.shape) else plan for plan, target in zip(plans, targets, strict=True)
    ]
    return float(compute_displacement(valid_plans, targets, protocol)["ade"].mean())
