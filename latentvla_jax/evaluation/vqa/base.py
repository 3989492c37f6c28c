"""Extracts questions, parses and matches their replies, and computes BLEU, ROUGE-L and CIDEr."""

import collections
import dataclasses
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from latentvla_jax.data.rows import get_text_field, parse_ground_truth
from latentvla_jax.data.sample import Sample
from latentvla_jax.evaluation.metrics import MetricColumns
from latentvla_jax.evaluation.predictions import (
    NO_RESULT,
    ResultFile,
    get_identifier,
    make_ground_truth_mismatch_error,
    strip_image_tags,
)
from latentvla_jax.tokenization.prompts import remove_view_captions
from latentvla_jax.tokenization.trajectory import ANSWER_END, ANSWER_START, END_OF_TURN_PATTERN, THINK_END, THINK_START
from latentvla_jax.utils.errors import InputError
from latentvla_jax.utils.files import wrap_parse_errors

_MAX_REPLY_LENGTH = 10_000  # Characters. The cost of ROUGE-L is the product of the two lengths.


@dataclasses.dataclass(frozen=True)
class Question:
    """A question sample without its images. `task` is "BENCHMARK/CATEGORY", and `location` its file and row."""

    sample_index: int
    location: str
    token: str
    task: str
    prompt: str
    ground_truth: str
    reference: Mapping[str, Any]
    row_count: int = 1  # More than 1 if the test set repeats the question.

    @property
    def benchmark(self) -> str:
        return self.task.partition("/")[0]

    @property
    def category(self) -> str:
        return self.task.partition("/")[2]


class Reply(NamedTuple):
    """A model's reply. A failed reply has empty `text`, and the reason in `failure`."""

    text: str = ""
    failure: str = NO_RESULT


class MatchedReplies(NamedTuple):
    """One result file's reply to each question, and the locations of its rows that match no question."""

    replies: list[Reply]
    unmatched_rows: list[str]


class VQAMetrics(NamedTuple):
    """A benchmark's aggregate `metrics` and per-question `columns`."""

    metrics: dict[str, Any]
    columns: MetricColumns


def extract_questions(samples: Iterable[Sample]) -> list[Question]:
    """Returns a question for each of `samples` that has a `task`."""
    questions = []
    for index, sample in enumerate(samples):
        if sample.task:
            if len(sample.answer) > _MAX_REPLY_LENGTH:
                raise InputError(
                    f"{sample.source_location}: Ground-truth reply exceeds {_MAX_REPLY_LENGTH:,} characters."
                )
            prompt, answer = strip_image_tags(remove_view_captions(sample.prompt)), sample.answer.strip()
            questions.append(
                Question(index, sample.source_location, sample.token, sample.task, prompt, answer, sample.reference)
            )
    return questions


def parse_reply(output: str) -> Reply:
    """Returns the text between the answer tags. Either tag may be missing, and a truncated reply is kept as it is."""
    turn = END_OF_TURN_PATTERN.split(output, maxsplit=1)[0].partition("<|endoftext|>")[0].rpartition(THINK_END)[2]
    _, start_tag, after_tag = turn.partition(ANSWER_START)
    answer = after_tag if start_tag else turn.removeprefix(">")  # `infer` prefills `<answer` without the bracket.
    text = answer.partition(ANSWER_END)[0].strip()
    if THINK_START in turn:
        return Reply(failure="the reasoning has no closing tag")
    if len(text) > _MAX_REPLY_LENGTH:
        return Reply(failure=f"the reply is longer than {_MAX_REPLY_LENGTH:,} characters")
    return Reply(text, "" if text else "the reply is empty")


def drop_repeated_questions(questions: Sequence[Question]) -> list[Question]:
    """Returns the first of the rows with the same token, task, prompt and ground truth, with their `row_count`."""
    groups: dict[tuple[str, ...], list[Question]] = collections.defaultdict(list)
    for question in questions:
        groups[question.token or question.location, question.task, question.prompt, question.ground_truth].append(
            question
        )
    return [dataclasses.replace(group[0], row_count=len(group)) for group in groups.values()]


def match_replies(file: ResultFile, questions: Sequence[Question], index_by_id: Mapping[str, int]) -> MatchedReplies:
    """Matches the rows of `file` to `questions`. `index_by_id` maps a row's `token` or `id` to a question index."""
    replies, unmatched_rows = [Reply()] * len(questions), []
    locations_by_question: dict[int, list[str]] = collections.defaultdict(list)
    for row_index in range(len(file)):
        row, location = file[row_index], file.get_source_location(row_index)
        with wrap_parse_errors(location):
            reply = _parse_reply_row(row)
            recorded_answer = parse_ground_truth(row).strip() if isinstance(row.get("GT"), str) else ""
            index = index_by_id.get(get_identifier(row, "token", "id"))
        if index is None:
            unmatched_rows.append(location)
            continue
        locations = locations_by_question[index]
        if len(locations) == questions[index].row_count:
            raise InputError(f"{locations[0]} and {location} are replies to the same question.")
        if recorded_answer and questions[index].ground_truth not in ("", recorded_answer):
            # Some tokens are only indices in a split, so they also match the rows of another split.
            raise make_ground_truth_mismatch_error(location, questions[index].location)
        if not locations:
            replies[index] = reply
        locations.append(location)
    return MatchedReplies(replies, unmatched_rows)


def compute_category_means(questions: Sequence[Question], values: np.ndarray) -> dict[str, float]:
    """Returns the mean of `values` [questions] for each category that has a value other than NaN."""
    categories = np.array([question.category for question in questions])
    has_value = ~np.isnan(values)
    return {
        str(category): float(values[has_value & (categories == category)].mean())
        for category in np.unique(categories[has_value])
    }


def compute_named_mean(name: str, values: Iterable[float]) -> dict[str, float]:
    """Returns `{name: mean}` over the `values` other than NaN, or an empty dict if there are none."""
    valid_values = [value for value in values if not np.isnan(value)]
    return {name: float(np.mean(valid_values))} if valid_values else {}


def _parse_reply_row(row: dict[str, Any]) -> Reply:
    if row.get("error"):
        return Reply(failure=str(row["error"]))
    if key := next((key for key in ("output_text", "answer") if key in row), None):
        return parse_reply(get_text_field(row, "answer_prefix") + get_text_field(row, key))
    raise InputError("Not a result row: expected `output_text` or `answer`.")


# BLEU, ROUGE-L and CIDEr, from the COCO caption scorers that the benchmarks use.

# The benchmarks use Stanford's Java tokenizer. This pattern implements the rules that driving questions need.
_CAPTION_TOKEN_PATTERN = re.compile(
    r"""
      <[a-z]\w*+>                          # a tag
    | [-+]?+\d*+(?:[.:,]\d++)++            # numbers that are joined, as in an object's id
    | [-+]\d++
    | (?:[a-z]\.){2,}+                     # an abbreviation
    | [a-z]{1,6}(?=n't\b) | n't\b | \bcan(?=not\b) | (?<=\w)'(?:s|re|ve|ll|d|m)\b
    | [a-z]\w*+(?:\.[a-z]\w*+)++           # sentences with no space between them stay joined
    | \w++(?:[-/]\w++)*+
    | [^\w\s.?!,:;'"`-]                    # any other symbol except punctuation
    """,
    re.VERBOSE,
)


def tokenize_caption(text: str) -> str:
    """Returns the lowercase tokens of `text`, joined by spaces."""
    return " ".join(_CAPTION_TOKEN_PATTERN.findall(text.lower()))


def compute_language_scores(replies: Sequence[str], ground_truths: Sequence[str]) -> dict[str, float]:
    """Returns corpus-level BLEU-1 to BLEU-4 and ROUGE-L from 0 to 1, and CIDEr from 0 to 10."""
    try:
        from pycocoevalcap.bleu.bleu import Bleu
        from pycocoevalcap.cider.cider import Cider
        from pycocoevalcap.rouge.rouge import Rouge
    except ImportError as error:
        raise InputError("BLEU, ROUGE-L and CIDEr need an extra: pip install 'latentvla-jax[questions]'") from error

    # A ground truth with no tokens would match an empty reply, and CIDEr is undefined for a corpus without tokens.
    references = {index: [tokenize_caption(text) or "<nothing>"] for index, text in enumerate(ground_truths)}
    candidates = {index: [tokenize_caption(text)] for index, text in enumerate(replies)}
    bleus = Bleu(4).compute_score(references, candidates, verbose=0)[0]
    scores = {f"bleu_{order}": bleu for order, bleu in enumerate(bleus, start=1)}
    scores["rouge_l"] = Rouge().compute_score(references, candidates)[0]
    scores["cider"] = Cider().compute_score(references, candidates)[0]
    return {name: float(score) for name, score in scores.items()}
