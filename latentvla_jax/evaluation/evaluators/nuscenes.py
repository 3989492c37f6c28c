"""The evaluator of nuScenes open-loop planning."""

from collections.abc import Mapping
from typing import override

import numpy as np

from latentvla_jax.evaluation.evaluators.planning import PlanEvaluator
from latentvla_jax.evaluation.matching import EvalExample
from latentvla_jax.evaluation.nuscenes import (
    COLLISION_CONVENTION,
    draw_nuscenes_prediction,
    score_collisions,
    submit_detections,
)
from latentvla_jax.evaluation.predictions import Prediction
from latentvla_jax.evaluation.scores import MatchedResults, PlanMetric, ScoredResults
from latentvla_jax.evaluation.text_metrics import Judge

_L2_CONVENTIONS = {
    "l2": "UniAD's: the error at that time",
    "l2_averaged": "ST-P3's and VAD's, as OneDrive reports: the mean error over the steps up to that time",
}


class NuScenesEvaluator(PlanEvaluator):
    """nuScenes, which adds the collision rate, a detection submission and perception images."""

    supported_flags = PlanEvaluator.supported_flags | {"submission"}

    @override
    def select_examples(self, results: MatchedResults) -> MatchedResults:
        """Drops the last frames of each scene, which have no ground-truth trajectory."""
        labeled = [index for index, example in enumerate(results.examples) if example.ground_truth is not None]
        return results.select(labeled) if labeled else results

    @override
    def build_metrics(self, results: MatchedResults, judge: Judge | None) -> list[PlanMetric]:
        return [score_collisions, *super().build_metrics(results, judge)]

    @override
    def write_submission(self, results: MatchedResults) -> None:
        submit_detections(results, self.options.get_path("submission"))

    @override
    def get_summary_notes(self, all_results: MatchedResults, scored: ScoredResults) -> dict[str, object]:
        notes: dict[str, object] = {}
        if scored.examples[0].ground_truth is not None:
            notes["without_future"] = len(all_results.examples) - len(scored.examples)
        has_collisions = "collision" in scored.models[0].columns
        notes["conventions"] = _L2_CONVENTIONS | ({"collision": COLLISION_CONVENTION} if has_collisions else {})
        return notes

    @override
    def draw_prediction(self, example: EvalExample, prediction: Prediction) -> Mapping[str, np.ndarray]:
        return draw_nuscenes_prediction(example, prediction)
