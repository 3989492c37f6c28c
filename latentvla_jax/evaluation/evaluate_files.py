"""The `evaluate` command: reads result files, and writes a summary, a table, a report and a submission."""

import contextlib
import logging
from collections.abc import Callable
from typing import Any

from latentvla_jax.evaluation.evaluators import EVALUATORS
from latentvla_jax.evaluation.options import EvaluationOptions
from latentvla_jax.evaluation.text_metrics import Judge
from latentvla_jax.utils.errors import make_unknown_name_error

log = logging.getLogger(__name__)


def evaluate_files(options: EvaluationOptions, on_summary: Callable[[dict[str, Any]], None]) -> None:
    """Calls `on_summary` before writing the table and the report, so that an error in those cannot lose the scores."""
    if options.benchmark not in EVALUATORS:
        raise make_unknown_name_error("benchmark", options.benchmark, EVALUATORS)
    evaluator_class = EVALUATORS[options.benchmark]
    options.check_flags(evaluator_class.supported_flags)
    evaluator = evaluator_class(options)
    options.check_outputs()
    judge = None
    if options.judge_url:
        judge = Judge(options.judge_url, options.judge_model, options.judge_key_env, evaluator.judge_instruction)
    with judge or contextlib.nullcontext():
        result = evaluator.evaluate(judge)
        on_summary(result.summary)
        if options.per_sample:
            with options.guard_output("per_sample") as table_path:
                result.write_table(table_path)
        if options.report:
            with options.guard_output("report") as page_path:
                result.write_page(page_path)
            log.info("Wrote the report to %s", page_path)
