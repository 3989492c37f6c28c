"""The metrics of SURDS's six spatial tasks, and of the motion-state questions that are derived from it."""

import collections
import math
import re
import string
from collections.abc import Sequence

import numpy as np

from latentvla_jax.data.sample import SURDS_PAIRED_TASKS
from latentvla_jax.evaluation.vqa.base import Question, Reply, VQAMetrics, compute_category_means, compute_named_mean
from latentvla_jax.tokenization.trajectory import to_finite_array
from latentvla_jax.utils.errors import InputError, add_error_context, make_unknown_name_error

_SURDS_TASKS = (*SURDS_PAIRED_TASKS, "pixel", "depth")
_PUNCTUATION = str.maketrans("", "", string.punctuation)
_NUMBER_LIST_PATTERN = re.compile(r"\[([-0-9.,\s]++)\]")


def score_surds(questions: Sequence[Question], replies: Sequence[Reply]) -> VQAMetrics:
    """Returns the mean over tasks. A pair scores only if both replies are correct; an incomplete pair is omitted."""
    scores = np.array([_score_surds_reply(question, reply) for question, reply in zip(questions, replies, strict=True)])
    paired_scores, unpaired_count = scores.copy(), 0
    for indices in _group_question_pairs(questions):
        paired_scores[indices] = scores[indices].min() if len(indices) == 2 else np.nan
        unpaired_count += len(indices) == 1
    tasks = compute_category_means(questions, paired_scores)
    return VQAMetrics(
        compute_named_mean("score", tasks.values()) | {"tasks": tasks, "unpaired": unpaired_count}, {"mark": scores}
    )


def score_motion_states(questions: Sequence[Question], replies: Sequence[Reply]) -> VQAMetrics:
    """Returns the accuracy, ignoring case, punctuation and articles."""
    pairs = zip(questions, replies, strict=True)
    scores = np.array([_is_correct(reply, question.ground_truth) for question, reply in pairs], float)
    return VQAMetrics({"accuracy": float(scores.mean())}, {"mark": scores})


def _score_surds_reply(question: Question, reply: Reply) -> float:
    with add_error_context(question.location):
        if question.category not in _SURDS_TASKS:
            raise make_unknown_name_error("SURDS task", question.category, _SURDS_TASKS)
        if question.category != "pixel":
            return float(_is_correct(reply, question.ground_truth))
        box = to_finite_array(question.reference.get("box", ()), (4,), "`reference.box`")
        size = to_finite_array(question.reference.get("image_size", ()), (2,), "`reference.image_size`")
    point = _parse_pixel(reply.text, size)
    return 0.0 if point is None else _compute_centerness(point, box)


def _is_correct(reply: Reply, ground_truth: str) -> bool:
    return not reply.failure and _normalize_words(reply.text) == _normalize_words(ground_truth)


def _normalize_words(text: str) -> list[str]:
    return [word for word in text.lower().translate(_PUNCTUATION).split() if word not in ("a", "an", "the")]


def _parse_pixel(text: str, size: np.ndarray) -> np.ndarray | None:
    """Returns the pixel [2] of a point or of a box's center. A coordinate below 1 is a fraction of `size`."""
    match = _NUMBER_LIST_PATTERN.search(text)
    try:
        numbers = [float(number) for number in match[1].split(",")] if match else []
    except ValueError:
        return None
    if len(numbers) not in (2, 4) or not all(abs(number) < 1e9 for number in numbers):
        return None
    point = np.array(numbers) if len(numbers) == 2 else np.add(numbers[:2], numbers[2:]) // 2
    point = np.where(point < 1, point * size, point)
    return point if (point >= 0).all() and (point < size).all() else None


def _compute_centerness(point: np.ndarray, box: np.ndarray) -> float:
    """Returns 1 at the center of `box`, decreasing to 0 at its sides."""
    margins = np.sort([point - box[:2], box[2:] - point], axis=0)
    if margins.min() < 0:
        return 0.0
    return math.sqrt(math.prod(near / far if far else 1.0 for near, far in margins.T))


def _group_question_pairs(questions: Sequence[Question]) -> list[list[int]]:
    pairs: dict[tuple[str, str], list[int]] = collections.defaultdict(list)
    for index, question in enumerate(questions):
        if question.category in SURDS_PAIRED_TASKS:
            if (name := question.reference.get("pair")) is None:
                raise InputError(f"{question.location}: Task {question.task} needs a `pair` in its `reference`.")
            indices = pairs[question.category, str(name)]
            indices.append(index)
            if len(indices) > 2:
                raise InputError(f"{question.location} is the third question of the pair {name!r}.")
    return list(pairs.values())
