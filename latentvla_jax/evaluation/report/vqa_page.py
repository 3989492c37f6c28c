"""Writes questions and their replies as a CSV table and as an HTML page."""

import collections
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from etils import epath

from latentvla_jax.data.images import read_pixels
from latentvla_jax.data.sample import Sample
from latentvla_jax.evaluation.report.writers import encode_data_url, write_csv, write_html
from latentvla_jax.evaluation.vqa.base import Question
from latentvla_jax.evaluation.vqa.scores import VQAResult
from latentvla_jax.utils.errors import InputError

_MAX_QUESTION_IMAGES, _QUESTION_IMAGE_WIDTH = 6, 480


def write_vqa_table(path: epath.Path, questions: Sequence[Question], models: Sequence[VQAResult]) -> None:
    """Writes one row per model and question."""
    metrics = list(models[0].columns)
    rows = [
        [
            *(question.token, question.token, "", model.name, int(bool(reply.failure)), question.task),
            *(float(model.columns[name][index]) for name in metrics),
            *(reply.failure, question.prompt, question.ground_truth, reply.text),
        ]
        for model in models
        for index, (question, reply) in enumerate(zip(questions, model.replies, strict=True))
    ]
    write_csv(path, ["task", *metrics, "failure", "question", "truth", "reply"], rows)


def write_vqa_page(
    path: epath.Path,
    samples: Sequence[Sample],
    questions: Sequence[Question],
    models: Sequence[VQAResult],
    max_questions: int,
) -> None:
    """Writes the metrics and up to `max_questions` questions, taken from the tasks in round-robin order."""
    task_counts: collections.Counter[str] = collections.Counter()
    indices_in_task = []
    for question in questions:
        indices_in_task.append(task_counts[question.task])
        task_counts[question.task] += 1
    model_metrics = [dict(_flatten_metrics(model.metrics)) for model in models]
    names = dict.fromkeys(name for metrics in model_metrics for name in metrics)
    write_html(
        path,
        "questions.html",
        benchmark=", ".join(dict.fromkeys(question.benchmark for question in questions)),
        question_count=len(questions),
        models=models,
        metrics={name: [metrics.get(name) for metrics in model_metrics] for name in names},
        examples=[
            {"question": questions[index], "outputs": [_build_reply_context(model, index) for model in models]}
            | _build_images_context(samples[questions[index].sample_index])
            for index in np.argsort(indices_in_task, kind="stable")[:max_questions]
        ],
    )


def _flatten_metrics(metrics: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, float]]:
    """Yields the leaves with keys joined by ": ". `flax.traverse_util.flatten_dict` would import JAX."""
    for name, value in metrics.items():
        if isinstance(value, dict):
            yield from _flatten_metrics(value, f"{prefix}{name}: ")
        else:
            yield prefix + name, value


def _build_reply_context(model: VQAResult, index: int) -> dict[str, Any]:
    scores = {name: values[index] for name, values in model.columns.items() if not np.isnan(values[index])}
    return {"name": model.name, "reply": model.replies[index], "scores": scores}


def _build_images_context(sample: Sample) -> dict[str, Any]:
    try:
        images = sample.images[-_MAX_QUESTION_IMAGES:]
        return {"images": [encode_data_url(read_pixels(image), _QUESTION_IMAGE_WIDTH) for image in images]}
    except InputError as error:
        return {"note": f"No frame: {error}"}
