"""The metrics and the submission file of DriveLM's challenge."""

import json
import math
import re
from collections.abc import Mapping, Sequence

import numpy as np
from etils import epath

from latentvla_jax.evaluation.text_metrics import Judge, TextPair
from latentvla_jax.evaluation.vqa.base import Question, Reply, VQAMetrics, compute_language_scores, compute_named_mean
from latentvla_jax.utils.errors import InputError
from latentvla_jax.utils.files import write_atomically

DRIVELM_INSTRUCTION = (
    "You grade a driving model's reply to a question about a road scene. You are given a JSON object with the "
    "reference reply and a candidate. Judge how well the candidate agrees with the reference."
)

_ACCURACY_TAG, _JUDGE_TAG, _LANGUAGE_TAG, _MATCH_TAG = range(4)  # The dataset's tags, which select the metrics.
_DRIVELM_WEIGHTS = {"judge": 0.4, "language": 0.2, "match": 0.2, "accuracy": 0.2}
_MATCH_DISTANCE = 16  # The L1 distance in pixels below which two points match.
_DECIMAL_PATTERN = re.compile(r"(?<![0-9])[0-9]++\.[0-9]++")

_PixelPoint = tuple[float, float]


def score_drivelm(questions: Sequence[Question], replies: Sequence[Reply], judge: Judge | None = None) -> VQAMetrics:
    """Returns metrics from 0 to 1, except CIDEr. `judge`, `match` and `score` are omitted without a judge."""
    question_tags, is_scored = list(map(_get_tags, questions)), _mask_scored_questions(questions, replies)

    def find_tagged(*selected_tags: int) -> list[int]:
        return [
            index
            for index, tags in enumerate(question_tags)
            if is_scored[index] and any(tag in tags for tag in selected_tags)
        ]

    def score_language(indices: Sequence[int]) -> dict[str, float]:
        candidates = [replies[index].text for index in indices]
        return compute_language_scores(candidates, [questions[index].ground_truth for index in indices])

    columns = {name: np.full(len(questions), np.nan) for name in ("accuracy", "point_f1", "judge")}
    for index in find_tagged(_ACCURACY_TAG):
        columns["accuracy"][index] = replies[index].text == questions[index].ground_truth
    for index in find_tagged(_MATCH_TAG):
        predicted, targets = _parse_points(replies[index].text), _parse_points(questions[index].ground_truth)
        columns["point_f1"][index] = 2 * len(_match_points(predicted, targets)) / max(len(predicted) + len(targets), 1)
    metrics = compute_named_mean("accuracy", columns["accuracy"]) | compute_named_mean("point_f1", columns["point_f1"])
    if language_indices := find_tagged(_LANGUAGE_TAG):
        language = score_language(language_indices)
        bleu = sum(language[f"bleu_{order}"] for order in range(1, 5)) / 4
        metrics |= {"language": (bleu + language["rouge_l"] + language["cider"] / 10) / 3} | language
    untagged = [index for index, tags in enumerate(question_tags) if not tags]
    untagged_metrics = {"untagged": {"questions": len(untagged)} | score_language(untagged)} if untagged else {}

    if judge and (judged := find_tagged(_JUDGE_TAG, _MATCH_TAG)):  # Last, because its requests cost money.
        judge_scores = columns["judge"]
        judge_scores[judged] = _judge_replies(judge, [(questions[index], replies[index]) for index in judged])
        metrics |= compute_named_mean("judge", judge_scores[find_tagged(_JUDGE_TAG)])
        metrics |= compute_named_mean("match_judge", judge_scores[find_tagged(_MATCH_TAG)])
        metrics["ungraded"] = int(np.isnan(judge_scores[judged]).sum())
    if "match_judge" in metrics:
        metrics["match"] = (metrics["point_f1"] + metrics["match_judge"]) / 2
    if metrics.keys() >= _DRIVELM_WEIGHTS.keys():
        metrics = {"score": sum(weight * metrics[name] for name, weight in _DRIVELM_WEIGHTS.items())} | metrics
    return VQAMetrics({**metrics, "skipped": is_scored.count(False), **untagged_metrics}, columns)


def format_drivelm_id(question: Question) -> str:
    """Returns SCENE_FRAME_INDEX, the question's id in the challenge's files."""
    return "{}_{}".format(*_get_frame_and_index(question))


def write_drivelm_submission(
    path: epath.Path, questions: Sequence[Question], replies: Sequence[Reply], team: Mapping[str, str]
) -> None:
    """`team` has "method_name", "team_name", "authors" (comma-separated), "email", "institution" and "country"."""
    content = {
        "method": team["method_name"],
        "team": team["team_name"],
        "authors": [name.strip() for name in team["authors"].split(",")],
        **{name: team[name] for name in ("email", "institution", "country")},
        "results": [
            {"id": format_drivelm_id(question), "question": question.prompt, "answer": reply.text}
            for question, reply in zip(questions, replies, strict=True)
        ],
    }
    write_atomically(path, json.dumps(content, indent=1))


def _get_frame_and_index(question: Question) -> tuple[str, int]:
    frame, index = question.reference.get("frame"), question.reference.get("index")
    if not (isinstance(frame, str) and isinstance(index, int)):
        raise InputError(
            f"{question.location}: `reference` needs DriveLM's `frame` (a string) and `index` (an integer)."
        )
    return frame, index


def _get_tags(question: Question) -> Sequence[int]:
    tags = question.reference.get("tags") or ()
    if not isinstance(tags, list | tuple) or any(tag not in range(4) for tag in tags):
        raise InputError(f"{question.location}: `reference.tags` should be a list of integers from 0 to 3.")
    return tags


def _mask_scored_questions(questions: Sequence[Question], replies: Sequence[Reply]) -> list[bool]:
    """A question is scored if the reply to its frame's first question matched every object in its prompt."""
    keys = list(map(_get_frame_and_index, questions))
    matched_points = {
        frame: _match_points(_parse_points(reply.text), _parse_points(question.ground_truth))
        for (frame, index), question, reply in zip(keys, questions, replies, strict=True)
        if index == 0 and _get_tags(question)
    }
    return [
        index == 0
        or frame not in matched_points
        or all(point in matched_points[frame] for point in _parse_points(question.prompt))
        for (frame, index), question in zip(keys, questions, strict=True)
    ]


def _parse_points(text: str) -> list[_PixelPoint]:
    """Returns consecutive pairs of decimal numbers, as in `<c1,CAM_BACK,1088.3,497.5>`."""
    numbers = list(map(float, _DECIMAL_PATTERN.findall(text)))
    return list(zip(numbers[::2], numbers[1::2], strict=False))


def _match_points(predicted: Sequence[_PixelPoint], targets: Sequence[_PixelPoint]) -> list[_PixelPoint]:
    """Returns the matched `targets`. Each predicted point, in order, greedily matches the nearest remaining one."""
    remaining, matched = list(targets), []
    for x, y in predicted:
        distances = [abs(x - target_x) + abs(y - target_y) for target_x, target_y in remaining]
        if (min_distance := min(distances, default=math.inf)) < _MATCH_DISTANCE:
            matched.append(remaining.pop(distances.index(min_distance)))
    return matched


def _judge_replies(judge: Judge, items: Sequence[tuple[Question, Reply]]) -> np.ndarray:
    """A failed reply scores 0 without a request. As in the challenge, the judge receives only the two texts."""
    scores = np.zeros(len(items))
    pairs = {
        index: TextPair(question.location, question.ground_truth, reply.text)
        for index, (question, reply) in enumerate(items)
        if reply.text
    }
    if pairs:
        judge.check_connection(next(iter(pairs.values())))
        scores[list(pairs)] = pair_scores = judge.score_pairs(list(pairs.values()))
        if np.isnan(pair_scores).all():  # The failed replies alone would yield a mean of 0.
            scores[:] = np.nan
    return scores
