"""The evaluators of the visual question answering (VQA) benchmarks."""

import dataclasses
import logging
from collections.abc import Sequence
from typing import ClassVar, override

from latentvla_jax.data.sources import open_samples
from latentvla_jax.evaluation.evaluators.base import EvaluationResult
from latentvla_jax.evaluation.options import TEAM_FLAGS, EvaluationOptions
from latentvla_jax.evaluation.predictions import open_results, warn_about_failed_rows
from latentvla_jax.evaluation.report.vqa_page import write_vqa_page, write_vqa_table
from latentvla_jax.evaluation.text_metrics import Judge
from latentvla_jax.evaluation.vqa.base import (
    MatchedReplies,
    Question,
    Reply,
    VQAMetrics,
    drop_repeated_questions,
    extract_questions,
    match_replies,
)
from latentvla_jax.evaluation.vqa.drivelm import (
    DRIVELM_INSTRUCTION,
    format_drivelm_id,
    score_drivelm,
    write_drivelm_submission,
)
from latentvla_jax.evaluation.vqa.nuinstruct import score_nuinstruct
from latentvla_jax.evaluation.vqa.omnidrive import score_omnidrive
from latentvla_jax.evaluation.vqa.scores import VQAResult, score_exact_match
from latentvla_jax.evaluation.vqa.surds import score_motion_states, score_surds
from latentvla_jax.utils.errors import InputError

log = logging.getLogger(__name__)


class VQAEvaluator:
    """The `Evaluator` for exact matches. A subclass adds its benchmark's metrics in `compute_metrics`."""

    supported_flags: ClassVar[frozenset[str]] = frozenset()
    judge_instruction: ClassVar[str] = ""

    def __init__(self, options: EvaluationOptions) -> None:
        if not options.test_set_path:
            raise InputError(f"--benchmark={options.benchmark} needs --test_set_path, which has each question's task.")
        self.options = options

    def evaluate(self, judge: Judge | None) -> EvaluationResult:
        options = self.options
        samples = open_samples(options.test_set_path, options.image_base_path)
        questions = [question for question in extract_questions(samples) if question.benchmark == options.benchmark]
        row_count, questions = len(questions), drop_repeated_questions(questions)
        self._check_questions(questions)
        index_by_id = self._index_questions(questions)
        files = [self._load_replies(path, questions, index_by_id) for path in options.results]
        if options.submission:
            with options.guard_output("submission"):
                self.write_submission(questions, files[0].replies)

        models = []
        for path, file in zip(options.results, files, strict=True):
            model = self.score_replies(path, questions, file.replies, judge)
            models.append(dataclasses.replace(model, metrics=model.metrics | {"unmatched": len(file.unmatched_rows)}))
        first, *others = [{"results": model.name} | model.metrics for model in models]
        return EvaluationResult(
            {"benchmark": options.benchmark, **first, "repeated": row_count - len(questions)}
            | ({"compared": others} if others else {}),
            write_table=lambda path: write_vqa_table(path, questions, models),
            write_page=lambda path: write_vqa_page(path, samples, questions, models, options.report_case_count),
        )

    @classmethod
    def score_replies(
        cls, name: str, questions: Sequence[Question], replies: Sequence[Reply], judge: Judge | None = None
    ) -> VQAResult:
        """Returns the exact matches and the benchmark's metrics, or only counts if a ground truth is missing."""
        result = score_exact_match(name, questions, replies)
        if not result.columns:
            return result
        metrics, columns = cls.compute_metrics(questions, replies, judge)
        return dataclasses.replace(result, metrics=result.metrics | metrics, columns=result.columns | columns)

    @staticmethod
    def compute_metrics(questions: Sequence[Question], replies: Sequence[Reply], judge: Judge | None) -> VQAMetrics:
        """Returns the benchmark's metrics. Every question has a ground truth."""
        return VQAMetrics({}, {})

    def get_question_ids(self, question: Question) -> list[str]:
        """Returns each `token` or `id` by which a result row may refer to `question`."""
        return [question.token]

    def write_submission(self, questions: Sequence[Question], replies: Sequence[Reply]) -> None:
        """Writes `--submission`. Required if `supported_flags` contains "submission"."""
        raise NotImplementedError

    def _check_questions(self, questions: Sequence[Question]) -> None:
        if not questions:
            raise InputError(f"No row of {self.options.test_set_path} has a `task` of {self.options.benchmark}.")
        if unlabeled := next((question for question in questions if not question.ground_truth), None):
            if not self.options.submission:
                raise InputError(f"{unlabeled.location} has no ground-truth reply.")
            log.info("%s has no ground-truth reply, so no scores are reported", unlabeled.location)

    def _index_questions(self, questions: Sequence[Question]) -> dict[str, int]:
        index_by_id: dict[str, int] = {}
        for index, question in enumerate(questions):
            if not question.token:
                raise InputError(f"{question.location} has no `token`, which is required to match its reply.")
            for question_id in self.get_question_ids(question):
                if (first_index := index_by_id.setdefault(question_id, index)) != index:
                    locations = f"{questions[first_index].location} and {question.location}"
                    raise InputError(f"{locations} are both question {question_id!r}.")
        return index_by_id

    def _load_replies(self, path: str, questions: Sequence[Question], index_by_id: dict[str, int]) -> MatchedReplies:
        file = open_results(path)
        matched = match_replies(file, questions, index_by_id)
        if len(matched.unmatched_rows) == len(file):
            raise InputError(f"No row of {path} has the token or id of a question of {self.options.test_set_path}.")
        failures = [(question.token, reply.failure) for question, reply in zip(questions, matched.replies, strict=True)]
        warn_about_failed_rows(path, "question", failures, matched.unmatched_rows)
        return matched


class SurdsEvaluator(VQAEvaluator):
    @staticmethod
    @override
    def compute_metrics(questions: Sequence[Question], replies: Sequence[Reply], judge: Judge | None) -> VQAMetrics:
        return score_surds(questions, replies)


class MotionStateEvaluator(VQAEvaluator):
    @staticmethod
    @override
    def compute_metrics(questions: Sequence[Question], replies: Sequence[Reply], judge: Judge | None) -> VQAMetrics:
        return score_motion_states(questions, replies)


class NuInstructEvaluator(VQAEvaluator):
    @staticmethod
    @override
    def compute_metrics(questions: Sequence[Question], replies: Sequence[Reply], judge: Judge | None) -> VQAMetrics:
        return score_nuinstruct(questions, replies)


class OmniDriveEvaluator(VQAEvaluator):
    @staticmethod
    @override
    def compute_metrics(questions: Sequence[Question], replies: Sequence[Reply], judge: Judge | None) -> VQAMetrics:
        return score_omnidrive(questions, replies)


class DriveLMEvaluator(VQAEvaluator):
    """DriveLM's challenge, which has a judge, official question ids and a submission file."""

    supported_flags = frozenset({"judge_url", "submission", "method_name", *TEAM_FLAGS})
    judge_instruction = DRIVELM_INSTRUCTION

    @override
    def evaluate(self, judge: Judge | None) -> EvaluationResult:
        result = super().evaluate(judge)
        if not judge and "exact_match" in result.summary:  # Without ground truth, a judge would add no score.
            log.warning("DriveLM's `judge`, `match` and total `score` need --judge_url")
        return result

    @staticmethod
    @override
    def compute_metrics(questions: Sequence[Question], replies: Sequence[Reply], judge: Judge | None) -> VQAMetrics:
        return score_drivelm(questions, replies, judge)

    @override
    def get_question_ids(self, question: Question) -> list[str]:
        return [question.token, format_drivelm_id(question)]

    @override
    def write_submission(self, questions: Sequence[Question], replies: Sequence[Reply]) -> None:
        team = self.options.team | {"method_name": self.options.method_name}
        write_drivelm_submission(self.options.get_path("submission"), questions, replies, team)
