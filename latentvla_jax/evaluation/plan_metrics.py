"""The `PlanMetric` functions that every planning benchmark reports. Each returns one set of columns per model."""

from typing import TYPE_CHECKING

import numpy as np

from latentvla_jax.evaluation.metrics import MetricColumns, compute_future_columns
from latentvla_jax.evaluation.scores import MatchedResults
from latentvla_jax.evaluation.text_metrics import (
    CrossEncoder,
    Judge,
    TextPair,
    compute_meta_action_accuracy,
    compute_similarity_columns,
    find_explanation_pairs,
    score_explanations,
)

if TYPE_CHECKING:
    from latentvla_jax.evaluation.frame_codec import FrameCodec


def score_latency(results: MatchedResults) -> list[MetricColumns]:
    """Returns the `latency` in seconds that each result row records."""
    return [
        {"latency": np.array([prediction.latency for prediction in model.predictions], float)}
        for model in results.models
    ]


def score_meta_actions(results: MatchedResults) -> list[MetricColumns]:
    """Returns `meta_action` for each model that has reasoning."""
    return [
        {"meta_action": compute_meta_action_accuracy(results.examples, model.predictions)}
        if model.has_reasoning
        else {}
        for model in results.models
    ]


def score_similarity(results: MatchedResults, encoder: CrossEncoder) -> list[MetricColumns]:
    """Returns `similarity` and `similarity_minmax` for each model that has reasoning."""
    logits = [
        score_explanations(encoder.compute_logits, results.examples, model.predictions, missing_score=-np.inf)
        for model in results.models
        if model.has_reasoning
    ]
    columns = iter(compute_similarity_columns(logits))
    return [next(columns) if model.has_reasoning else {} for model in results.models]


def score_with_judge(results: MatchedResults, judge: Judge) -> list[MetricColumns]:
    """Returns `judge` for each model that has reasoning."""
    return [
        {"judge": score_explanations(judge.score_pairs, results.examples, model.predictions)}
        if model.has_reasoning
        else {}
        for model in results.models
    ]


def score_future_frames(results: MatchedResults, codec: "FrameCodec | None") -> list[MetricColumns]:
    """Returns `token_accuracy`, `psnr` and `psnr_decoded` for each model that predicts future frames."""
    return [
        compute_future_columns(results.examples, model.predictions, codec) if model.has_future_frames else {}
        for model in results.models
    ]


def list_explanation_pairs(results: MatchedResults) -> list[TextPair]:
    """Returns every model's explanations that have a label, each paired with that label."""
    return [
        pair
        for model in results.models
        for pair in find_explanation_pairs(results.examples, model.predictions).values()
    ]
