"""One model's scored replies, and the exact-match metric that applies to any questions."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from latentvla_jax.evaluation.metrics import MetricColumns
from latentvla_jax.evaluation.predictions import NO_RESULT
from latentvla_jax.evaluation.vqa.base import Question, Reply


@dataclasses.dataclass(frozen=True)
class VQAResult:
    """One model's replies in the order of the questions, with aggregate `metrics` and per-question `columns`."""

    name: str
    replies: Sequence[Reply]
    metrics: dict[str, Any]
    columns: MetricColumns


def score_exact_match(name: str, questions: Sequence[Question], replies: Sequence[Reply]) -> VQAResult:
    """Returns the reply counts, and `exact_match` if every question has a ground truth."""
    counts = {
        "samples": len(replies),
        "failed": sum(bool(reply.failure) for reply in replies),
        "missing": sum(reply.failure == NO_RESULT for reply in replies),
    }
    if not all(question.ground_truth for question in questions):
        return VQAResult(name, replies, counts, {})
    pairs = zip(questions, replies, strict=True)
    matches = np.array([not reply.failure and reply.text == question.ground_truth for question, reply in pairs], float)
    return VQAResult(name, replies, counts | {"exact_match": matches.mean().item()}, {"exact_match": matches})
