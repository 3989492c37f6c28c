"""Loads the examples and predictions of a planning benchmark, and defines the evaluator that scores them."""

import dataclasses
import functools
import logging
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, ClassVar, override

import numpy as np
from etils import epath

from latentvla_jax.data.metric_cache import MetricCaches
from latentvla_jax.data.sources import open_samples
from latentvla_jax.evaluation.evaluators.base import EvaluationResult
from latentvla_jax.evaluation.matching import (
    EvalExample,
    assign_path_depths,
    group_repeats,
    make_duplicate_result_error,
    make_example_from_prediction,
    make_example_from_token,
    make_examples_from_samples,
    match_predictions,
    replace_identity,
)
from latentvla_jax.evaluation.metrics import compute_pixel_scales
from latentvla_jax.evaluation.navsim import PlanSimulator
from latentvla_jax.evaluation.options import EvaluationOptions
from latentvla_jax.evaluation.plan_metrics import (
    list_explanation_pairs,
    score_future_frames,
    score_latency,
    score_meta_actions,
    score_similarity,
    score_with_judge,
)
from latentvla_jax.evaluation.predictions import Prediction, is_count, read_predictions, warn_about_failed_rows
from latentvla_jax.evaluation.report.tables import write_plan_table
from latentvla_jax.evaluation.scores import (
    MatchedResults,
    ModelPredictions,
    PlanMetric,
    ScoredResults,
    score_trajectories,
)
from latentvla_jax.evaluation.text_metrics import EXPLANATION_INSTRUCTION, CrossEncoder, Judge
from latentvla_jax.utils.errors import InputError, add_error_context

if TYPE_CHECKING:
    from latentvla_jax.evaluation.frame_codec import FrameCodec


log = logging.getLogger(__name__)


NAVSIM_TOKEN_HINT = (
    "NAVSIM's image names are not its scene tokens. `prepare navsim --test_split=navtest.yaml` writes a test.jsonl "
    "that has both: pass it as --test_set_path."
)


def load_matched_results(
    options: EvaluationOptions,
    caches: MetricCaches | None = None,
    *,
    transform_example: Callable[[EvalExample], EvalExample] = lambda example: example,
    mismatch_hint: str = "Check that the results were generated from this test set.",
) -> MatchedResults:
    """Reads `options.results`, and matches each file's rows to the examples.

    Args:
        caches: the metric cache, which defines the examples if there is no test set.
        transform_example: applied to each example before rows are matched to it.
        mismatch_hint: appended to the error for a file in which no row matches.
    """
    cache_tokens = None if caches is None else dict.fromkeys(caches.tokens)
    files, plan_sources = [], []
    for path in options.results:
        predictions, plan_source = read_predictions(path, options.protocol, options.plans)
        files.append([_infer_token(prediction, cache_tokens) for prediction in assign_path_depths(predictions)])
        plan_sources.append(plan_source)
    examples = list(map(transform_example, _collect_examples(options, files, cache_tokens)))
    models = []
    for path, predictions, plan_source in zip(options.results, files, plan_sources, strict=True):
        matched, unmatched = match_predictions(predictions, examples)
        if len(unmatched) == len(predictions):
            source = options.test_set_path or options.metric_cache
            raise InputError(f"No row of {path} has the token, image or id of a scene of {source}. {mismatch_hint}")
        if not options.test_set_path:
            _check_repeats_agree(examples, matched)
            if caches is not None:  # Otherwise a partial cache would shrink the scored set and the submission.
                _check_cache_covers_results(caches, path, unmatched)
        failures = [(example.name, prediction.failure) for example, prediction in zip(examples, matched, strict=True)]
        warn_about_failed_rows(path, "scene", failures, [prediction.identity.location for prediction in unmatched])
        models.append(ModelPredictions(path, plan_source, matched, len(unmatched)))
    return MatchedResults(options.protocol, examples, models)


def assign_tokens(results: MatchedResults, caches: MetricCaches | None) -> MatchedResults:
    """Returns `results` with each example's token, from its test row or a result row. None is guessed."""
    examples: list[EvalExample] = []
    first_by_token: dict[str, EvalExample] = {}
    for index, example in enumerate(results.examples):
        location = example.identity.location
        identities = [example.identity, *(model.predictions[index].identity for model in results.models)]
        token = next((identity.token for identity in identities if identity.token), "")
        if not token:
            hint = "An id or image name counts as a token only with --metric_cache. " if caches is None else ""
            raise InputError(f"{location} has no `token`. {hint}{NAVSIM_TOKEN_HINT}")
        if caches is None and is_count(token):
            raise InputError(f"{location}: `token` {token} is a number, not a scene token. {NAVSIM_TOKEN_HINT}")
        if (first := first_by_token.setdefault(token, example)).repeat_key != example.repeat_key:
            raise InputError(f"{first.identity.location} and {location} differ, but are both scene {token!r}.")
        examples.append(replace_identity(example, token=token))
    if caches is not None:
        with add_error_context("--metric_cache"):
            caches.check_tokens(first_by_token)
    return dataclasses.replace(results, examples=examples)


def _check_cache_covers_results(caches: MetricCaches, path: str, unmatched: Sequence[Prediction]) -> None:
    """Raises if a result row of `path`, or a scene in the cache's own index, has no cache entry."""
    names = [prediction.identity.name for prediction in unmatched]
    try:
        caches.check_tokens([*names, *caches.indexed_tokens])
    except InputError as error:
        source = path if names else "the cache's index in metadata/"
        raise InputError(
            f"--metric_cache does not cover {source}. {error} To score a subset, list it in --test_set_path."
        ) from error


def _check_repeats_agree(examples: Sequence[EvalExample], predictions: Sequence[Prediction]) -> None:
    """Raises for two plans under one identifier. Without a test set, they may be from two concatenated runs."""
    for group in group_repeats(examples):
        first_by_id: dict[str, Prediction] = {}
        for prediction in (predictions[index] for index in group):
            first = first_by_id.setdefault(prediction.identity.id, prediction)
            if not np.array_equal(first.plan, prediction.plan):  # type: ignore[arg-type]
                raise make_duplicate_result_error(first, prediction)


def _collect_examples(
    options: EvaluationOptions, files: Sequence[Sequence[Prediction]], cache_tokens: Collection[str] | None
) -> list[EvalExample]:
    """Returns the test set's examples, or else the metric cache's, or else the union of those in the result files."""
    if options.test_set_path:
        samples = open_samples(options.test_set_path, options.image_base_path)
        test_examples = assign_path_depths(make_examples_from_samples(samples, options.protocol))
        if not test_examples:
            raise InputError(f"{options.test_set_path} has only questions. Pass their benchmark as --benchmark.")
        return [_infer_token(example, cache_tokens) for example in test_examples]

    examples: list[EvalExample] = []
    for path, predictions in zip(options.results, files, strict=True):
        image_roots = [options.image_base_path] if options.image_base_path else ["", os.path.dirname(path)]
        image_roots = list(map(os.path.expanduser, image_roots))
        anonymous = (prediction.identity for prediction in predictions if not prediction.identity.has_identifier)
        if len(files) > 1 and (identity := next(anonymous, None)):
            raise InputError(f"{identity.location} has no token, image or id. To compare files, pass --test_set_path.")
        _, unmatched = match_predictions(predictions, examples)
        examples += [make_example_from_prediction(new, options.protocol, image_roots) for new in unmatched]
    if cache_tokens is None:
        return examples
    example_by_token = {example.identity.token: example for example in examples}
    return [
        example_by_token.get(token) or make_example_from_token(token, options.metric_cache) for token in cache_tokens
    ]


def _infer_token[Row: (EvalExample, Prediction)](row: Row, cache_tokens: Collection[str] | None) -> Row:
    """Sets a missing token to the row's id or image name, if that is one of `cache_tokens`."""
    identity = row.identity
    if identity.token or cache_tokens is None:
        return row
    token = next((name for name in (identity.id, identity.image_name) if name in cache_tokens), "")
    return replace_identity(row, token=token)


class PlanEvaluator:
    """The `Evaluator` for displacement errors and explanations. A subclass overrides the steps that differ."""

    supported_flags: ClassVar[frozenset[str]] = frozenset({"plans", "similarity_model", "frame_tokenizer", "judge_url"})
    judge_instruction: ClassVar[str] = EXPLANATION_INSTRUCTION

    def __init__(self, options: EvaluationOptions) -> None:
        self.options = options

    def evaluate(self, judge: Judge | None) -> EvaluationResult:
        """Validates every input before it computes any score."""
        all_results = self.load_results()
        self._check_prefill(all_results)
        results = self.select_examples(all_results)
        simulator = self.build_simulator(results)
        self.check_ground_truth(results, simulator)
        pixel_scales = self.get_pixel_scales(results)
        metrics = self.build_metrics(results, judge)
        if self.options.submission:
            with self.options.guard_output("submission"):
                self.write_submission(all_results)
        if judge:
            judge.check_connection(list_explanation_pairs(results)[0])

        scored = score_trajectories(results, simulator, pixel_scales)
        for metric in metrics:
            scored = scored.with_columns(metric(results))
        summary = scored.summarize(self.get_summary_notes(all_results, scored))
        return EvaluationResult(
            summary,
            write_table=lambda path: write_plan_table(path, scored),
            write_page=lambda path: self._write_page(path, scored, summary),
        )

    def load_results(self) -> MatchedResults:
        """Reads the result files and matches their rows to the examples."""
        return load_matched_results(self.options)

    def select_examples(self, results: MatchedResults) -> MatchedResults:
        """Returns the subset of `results` that the benchmark scores."""
        return results

    def build_simulator(self, results: MatchedResults) -> PlanSimulator | None:
        """Returns the simulator for `protocol.simulated_metric`, or None to omit that metric."""
        return None

    def check_ground_truth(self, results: MatchedResults, simulator: PlanSimulator | None) -> None:
        """Raises if an example has no ground truth, unless a simulation or a submission is possible without it."""
        unlabeled = next((example for example in results.examples if example.ground_truth is None), None)
        if unlabeled is None:
            return
        if not (simulator or self.options.submission):
            hint = "has no ground-truth answer." if self.options.test_set_path else "has no `GT`. Pass --test_set_path."
            raise InputError(f"{unlabeled.identity.location} {hint}")
        log.info("Scene %s has no ground-truth trajectory, so displacement errors are omitted", unlabeled.name)

    def get_pixel_scales(self, results: MatchedResults) -> np.ndarray | None:
        """Returns the pixels per unit of x and y [examples, 2], or None to report errors in the plans' unit."""
        return None

    def build_metrics(self, results: MatchedResults, judge: Judge | None) -> list[PlanMetric]:
        """Returns the metrics besides displacement and simulation, in output order. Loads the models they need."""
        metrics: list[PlanMetric] = [score_meta_actions]
        future_metric = functools.partial(score_future_frames, codec=self._codec)
        if (self.options.similarity_model or judge) and not list_explanation_pairs(results):
            raise InputError(
                "--similarity_model and --judge_url need both predicted and ground-truth reasoning: results from "
                "infer --decoder_explain, and a --test_set_path whose rows have `think_steps`."
            )
        if self.options.similarity_model:
            metrics.append(functools.partial(score_similarity, encoder=CrossEncoder(self.options.similarity_model)))
        metrics.append(future_metric)
        if judge:  # Its requests cost money, so it runs after every metric that can fail.
            metrics.append(functools.partial(score_with_judge, judge=judge))
        return [*metrics, score_latency]

    def write_submission(self, results: MatchedResults) -> None:
        """Writes `--submission` for all examples. Required if `supported_flags` contains "submission"."""
        raise NotImplementedError

    def get_summary_notes(self, all_results: MatchedResults, scored: ScoredResults) -> dict[str, object]:
        """Returns additional entries of the summary. `all_results` is the input of `select_examples`."""
        return {}

    def draw_prediction(self, example: EvalExample, prediction: Prediction) -> Mapping[str, np.ndarray]:
        """Returns additional images for the report, keyed by caption."""
        return {}

    @functools.cached_property
    def _codec(self) -> "FrameCodec | None":
        if not self.options.frame_tokenizer:
            return None
        from latentvla_jax.evaluation.frame_codec import FrameCodec  # Imports JAX.

        return FrameCodec.load(self.options.frame_tokenizer)

    def _check_prefill(self, results: MatchedResults) -> None:
        if not (name := results.model_with_prefilled_waypoints):
            return
        for flag in ("submission", "metric_cache"):
            if getattr(self.options, flag):
                raise InputError(f"--{flag}: {name} was planned with --prefix_k and contains ground-truth waypoints.")
        log.warning("%s was planned with --prefix_k, so only the errors of its generated waypoints are reported", name)

    def _write_page(self, path: epath.Path, scored: ScoredResults, summary: dict[str, object]) -> None:
        from latentvla_jax.evaluation.report.plan_page import write_plan_page  # Imports JAX.

        write_plan_page(
            path,
            scored,
            summary,
            scored.sort_worst_first()[: self.options.report_case_count],
            self._codec.frame_decoder if self._codec else None,
            lambda index, prediction: self.draw_prediction(scored.examples[index], prediction),
        )


class RoadworkEvaluator(PlanEvaluator):
    """ROADWork, whose waypoints are image coordinates and whose errors are in pixels."""

    supported_flags = PlanEvaluator.supported_flags | {"image_size"}

    @override
    def get_pixel_scales(self, results: MatchedResults) -> np.ndarray:
        return compute_pixel_scales(results.examples, self.options.image_size)
