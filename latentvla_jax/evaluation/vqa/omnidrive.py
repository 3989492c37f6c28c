"""The metrics of OmniDrive's questions, whose replies are free text."""

from collections.abc import Sequence

from latentvla_jax.evaluation.vqa.base import Question, Reply, VQAMetrics, compute_language_scores


def score_omnidrive(questions: Sequence[Question], replies: Sequence[Reply]) -> VQAMetrics:
    """Returns the language metrics over all questions, and under `tasks` over each category."""

    def score_categories(*categories: str) -> dict[str, float]:
        pairs = [
            (reply.text, question.ground_truth)
            for question, reply in zip(questions, replies, strict=True)
            if question.category in categories
        ]
        return compute_language_scores(*zip(*pairs, strict=True))

    categories = sorted({question.category for question in questions})
    tasks = {category: score_categories(category) for category in categories}
    return VQAMetrics({**score_categories(*categories), "tasks": tasks}, {})
