"""Evaluates a model directly on samples, without a result file: the final scores and report of a training run."""

import collections
import dataclasses
import logging
from collections.abc import Collection, Iterator, Sequence
from typing import Any, cast

import numpy as np
from etils import epath

from latentvla_jax.data.batch import Arrays
from latentvla_jax.data.metric_cache import MetricCaches
from latentvla_jax.data.sample import Sample
from latentvla_jax.driving.scene import get_plan_error
from latentvla_jax.evaluation.evaluators import VQA_EVALUATORS
from latentvla_jax.evaluation.evaluators.vqa import VQAEvaluator
from latentvla_jax.evaluation.matching import EvalExample, make_examples_from_samples
from latentvla_jax.evaluation.navsim import PlanSimulator, build_cache_simulator, build_scene_simulator
from latentvla_jax.evaluation.options import PROTOCOLS
from latentvla_jax.evaluation.output_files import back_up_edited_output, guard_output
from latentvla_jax.evaluation.planner_runner import (
    compute_baseline_ades,
    crop_to_shape,
    make_full_plan_protocol,
    plan_samples,
    run_planner,
)
from latentvla_jax.evaluation.predictions import Prediction
from latentvla_jax.evaluation.report.perception_grid import draw_perception_grid
from latentvla_jax.evaluation.report.plan_grid import draw_plan_grid
from latentvla_jax.evaluation.report.plan_page import write_plan_page
from latentvla_jax.evaluation.report.tables import write_plan_table
from latentvla_jax.evaluation.report.vqa_page import write_vqa_page
from latentvla_jax.evaluation.report.writers import REPORT_FILENAME
from latentvla_jax.evaluation.scores import MatchedResults, ModelPredictions, ScoredResults, score_trajectories
from latentvla_jax.evaluation.text_metrics import compute_meta_action_accuracy
from latentvla_jax.evaluation.vqa.base import extract_questions, parse_reply
from latentvla_jax.evaluation.vqa.scores import score_exact_match
from latentvla_jax.inference.frame_decoder import CodebookFrameDecoder
from latentvla_jax.inference.outputs import Plan
from latentvla_jax.inference.planner import Planner
from latentvla_jax.methods.capabilities import SupportsPerceptionReport
from latentvla_jax.utils.errors import InputError

log = logging.getLogger(__name__)

# The numbers of scenes in each output. Future frames and perception images are produced only for these scenes.
_PLAN_GRID_SCENES, _PAGE_SCENES, _PERCEPTION_GRID_SCENES = 6, 10, 3
_PAGE_QUESTIONS = 24

_ImagesBySample = dict[int, dict[str, np.ndarray]]
"""Maps a sample index to images keyed by caption."""


def evaluate_model(
    planner: Planner, samples: Sequence[Sample], output_directory: epath.Path, metric_cache: str = ""
) -> dict[str, Any]:
    """Writes `report/` in `output_directory`, and returns the contents of `eval.json`.

    PDMS is computed from `metric_cache` if it is set, and otherwise from the samples' annotations.
    """
    report_directory = output_directory / "report"
    question_samples = [sample for sample in samples if sample.task]
    plan_indices = [index for index, sample in enumerate(samples) if sample.answer and not sample.task]
    if plan_indices:
        scores = _evaluate_plans(planner, samples, plan_indices, report_directory, metric_cache)
    elif question_samples:
        scores = {"samples": len(question_samples)} | _evaluate_perception(planner, samples, (), report_directory)[0]
    else:
        raise InputError(f"No test sample has a ground-truth answer. The first sample is {samples[0].source_location}.")
    if question_samples:
        page_path = report_directory / ("questions.html" if plan_indices else REPORT_FILENAME)
        scores |= _evaluate_questions(planner, question_samples, page_path)
    return scores


def _evaluate_plans(
    planner: Planner,
    all_samples: Sequence[Sample],
    plan_indices: Sequence[int],
    report_directory: epath.Path,
    metric_cache: str,
) -> dict[str, Any]:
    """`plan_indices` select the samples with a ground-truth plan. The others are used only for perception metrics."""
    samples = [all_samples[index] for index in plan_indices]
    caches = MetricCaches(metric_cache) if metric_cache else None
    if caches is not None:
        caches.check_tokens(sample.token for sample in samples)
    plans = plan_samples(
        planner, samples, "planning", head=planner.has_output("head"), reasoning=planner.has_output("reasoning")
    )
    scored = _score_generated_plans(planner, samples, plans, caches)
    summary = scored.summarize() | compute_baseline_ades(planner, scored, samples, plans)
    back_up_edited_output(report_directory / "samples.csv", "per_sample")
    with guard_output(report_directory / "samples.csv", "per_sample") as table_path:
        write_plan_table(table_path, scored)

    worst_indices = scored.sort_worst_first()[:_PAGE_SCENES]
    perception_scores, perception_images = _evaluate_perception(
        planner, all_samples, [plan_indices[index] for index in worst_indices], report_directory
    )
    frame_decoder = (
        CodebookFrameDecoder(planner.method.assets["frame_codebook"])
        if "frame_codebook" in planner.method.assets
        else None
    )
    if frame_decoder and planner.has_output("future"):
        indices = sorted({*range(min(len(samples), _PLAN_GRID_SCENES)), *worst_indices})
        futures = run_planner(
            planner, [samples[index] for index in indices], "future frames", answer=False, future=True
        )
        predictions = list(scored.models[0].predictions)
        for index, future in zip(indices, futures, strict=True):
            plans[index].future_frames = future.future_frames
            predictions[index] = dataclasses.replace(predictions[index], future_images=future.future_frames or ())
        scored = dataclasses.replace(scored, models=[dataclasses.replace(scored.models[0], predictions=predictions)])
    write_plan_page(
        report_directory / REPORT_FILENAME,
        scored,
        summary | {"others": perception_scores},
        worst_indices,
        frame_decoder,
        lambda index, _: perception_images.get(plan_indices[index], {}),
    )
    draw_plan_grid(report_directory / "plans.png", scored.examples[:_PLAN_GRID_SCENES], plans[:_PLAN_GRID_SCENES])

    scores = {"samples": len(samples), "failed": summary["failed"], "parsed": 1 - summary["failed"] / len(samples)}
    names = ("ade", "fde", "ade_head", "ade_constant_velocity", "ade_shuffled_frames", "pdms", "command_protocol")
    scores |= {name: summary[name] for name in names if name in summary}
    if "meta_action" in summary:
        scores["meta_action_accuracy"] = summary["meta_action"]
    return scores | perception_scores | (scored.simulator.description if scored.simulator else {})


def _score_generated_plans(
    planner: Planner, samples: Sequence[Sample], plans: Sequence[Plan], caches: MetricCaches | None
) -> ScoredResults:
    examples = make_examples_from_samples(samples, None)
    uses_head = planner.method.plan_output == "head"
    if uses_head:  # A head may predict fewer waypoints than the rows have, and no headings.
        examples = [
            dataclasses.replace(example, ground_truth=crop_to_shape(example.ground_truth, plan.waypoints))
            for example, plan in zip(examples, plans, strict=True)
        ]
    predictions = [_make_prediction(example, plan) for example, plan in zip(examples, plans, strict=True)]
    model = ModelPredictions(planner.method.name, "head" if uses_head else "text", predictions)
    results = MatchedResults(make_full_plan_protocol(planner), examples, [model])
    version = PROTOCOLS["sandbox"].scorer_versions[0]
    simulator: PlanSimulator | None
    if caches is not None:
        simulator = build_cache_simulator(examples, caches, version)
    else:
        simulator = build_scene_simulator(examples, version)
    try:
        scored = score_trajectories(results, simulator)
    except InputError as error:  # A finished run should still report its other scores.
        log.warning("PDMS is omitted: %s", error)
        scored = score_trajectories(results)
    if planner.has_output("reasoning") or planner.method.settings.think:
        scored = scored.with_columns([{"meta_action": compute_meta_action_accuracy(examples, predictions)}])
    return scored


def _make_prediction(example: EvalExample, plan: Plan) -> Prediction:
    failure = get_plan_error(plan.waypoints, () if example.ground_truth is None else example.ground_truth.shape)
    waypoints = None if failure else plan.waypoints
    text, reasoning = plan.text or "", plan.reasoning or ""
    return Prediction(example.identity, waypoints, failure, waypoints, text=text, reasoning=reasoning)


def _evaluate_perception(
    planner: Planner, samples: Sequence[Sample], page_indices: Collection[int], report_directory: epath.Path
) -> tuple[dict[str, float], _ImagesBySample]:
    """Returns the method's perception metrics and images. One output may be 50 MB, so each is freed after use."""
    if not planner.has_output("perception"):
        return {}, {}
    images: _ImagesBySample = {}
    processor = cast(SupportsPerceptionReport, planner.method.processor)

    def iterate_perceptions() -> Iterator[Arrays]:
        for index, plan in enumerate(run_planner(planner, samples, "perception", 1, answer=False, perception=True)):
            perception = plan.perception or {}
            if index < _PERCEPTION_GRID_SCENES or index in page_indices:
                images[index] = processor.draw_perception(perception, samples[index])
            yield perception

    perceptions = iterate_perceptions()
    scores = processor.score_perception(perceptions, samples)
    collections.deque(perceptions, maxlen=0)  # Without ground truth, the method may not have consumed the iterator.
    grid_images = [sample_images for index, sample_images in images.items() if index < _PERCEPTION_GRID_SCENES]
    draw_perception_grid(report_directory / "perception.png", grid_images)
    return {name: float(score) for name, score in scores.items()}, images


def _evaluate_questions(planner: Planner, samples: Sequence[Sample], page_path: epath.Path) -> dict[str, Any]:
    """Returns the exact matches over all questions under `questions`, and each benchmark's metrics under its name."""
    questions, name = extract_questions(samples), planner.method.name
    replies = [parse_reply(plan.text or "") for plan in run_planner(planner, samples, "answering")]
    overall = score_exact_match(name, questions, replies)
    scores: dict[str, Any] = {"questions": overall.metrics}
    for benchmark in dict.fromkeys(question.benchmark for question in questions):
        benchmark_questions = [question for question in questions if question.benchmark == benchmark]
        benchmark_replies = [replies[question.sample_index] for question in benchmark_questions]
        evaluator_class = VQA_EVALUATORS.get(benchmark, VQAEvaluator)
        try:
            scores[benchmark] = evaluator_class.score_replies(name, benchmark_questions, benchmark_replies).metrics
        except InputError as error:  # A finished run should still report its other scores.
            log.warning("Only exact matches are scored for %s: %s", benchmark, error)
            scores[benchmark] = score_exact_match(name, benchmark_questions, benchmark_replies).metrics
    write_vqa_page(page_path, samples, questions, [dataclasses.replace(overall, metrics=scores)], _PAGE_QUESTIONS)
    return scores
