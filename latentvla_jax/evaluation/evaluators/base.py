"""The interface between the `evaluate` command and a benchmark."""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Protocol

from etils import epath

from latentvla_jax.evaluation.options import EvaluationOptions
from latentvla_jax.evaluation.text_metrics import Judge


class EvaluationResult(NamedTuple):
    """The summary that `evaluate` prints, and the functions that write `--per_sample` and `--report` to a path."""

    summary: dict[str, Any]
    write_table: Callable[[epath.Path], None]
    write_page: Callable[[epath.Path], None]


class Evaluator(Protocol):
    """The evaluation of one benchmark, constructed once per command.

    Attributes:
        supported_flags: the `BENCHMARK_FLAGS` that apply to this benchmark. The others are rejected.
        judge_instruction: the system prompt for `--judge_url`.
    """

    supported_flags: ClassVar[frozenset[str]]
    judge_instruction: ClassVar[str]

    def __init__(self, options: EvaluationOptions) -> None: ...

    def evaluate(self, judge: Judge | None) -> EvaluationResult:
        """Scores the files `options.results`, and writes `options.submission` if it is set."""
        ...
