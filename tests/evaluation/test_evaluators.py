import numpy as np

from latentvla_jax.data.sample import QUESTION_BENCHMARKS
from latentvla_jax.evaluation.evaluators import EVALUATORS, PLAN_EVALUATORS, VQA_EVALUATORS, PlanEvaluator, VQAEvaluator
from latentvla_jax.evaluation.options import BENCHMARK_FLAGS, PROTOCOLS
from tests.fixtures.result_rows import make_result_row, make_scene_row


def test_registry_covers_every_benchmark_and_flag():
    assert PLAN_EVALUATORS.keys() == PROTOCOLS.keys()
    assert VQA_EVALUATORS.keys() == set(QUESTION_BENCHMARKS)
    assert {flag for evaluator in EVALUATORS.values() for flag in evaluator.supported_flags} == set(BENCHMARK_FLAGS)
    for evaluator in EVALUATORS.values():
        has_writer = evaluator.write_submission not in (PlanEvaluator.write_submission, VQAEvaluator.write_submission)
        assert has_writer == ("submission" in evaluator.supported_flags)


def test_added_metric_appears_in_summary_and_table(evaluate, write_json, monkeypatch, tmp_path):
    def score_final_offset(results):
        return [{"final_offset": np.array([plan[-1, 1] for plan in model.plans])} for model in results.models]

    class OffsetEvaluator(PlanEvaluator):
        def build_metrics(self, results, judge):
            return [*super().build_metrics(results, judge), score_final_offset]

    monkeypatch.setitem(EVALUATORS, "impromptu", OffsetEvaluator)
    results = write_json("r.json", [make_result_row(0, left=1), make_result_row(1, left=3)])
    scenes = write_json("test.json", [make_scene_row(0), make_scene_row(1)])
    summary = evaluate("impromptu", results, test_set_path=scenes, per_sample=tmp_path / "scores.csv")
    assert (summary["final_offset"], summary["intervals"]["final_offset"]) == (2, [1, 3])
    assert "final_offset" in (tmp_path / "scores.csv").read_text().splitlines()[0]
