"""One evaluator per benchmark of the `evaluate` command. Importing this package does not import JAX.

To add a planning benchmark, add its `PlanProtocol` to `PROTOCOLS`, and list it in `PLAN_EVALUATORS` with
`PlanEvaluator` or a subclass. To add a question benchmark, list a subclass of `VQAEvaluator` in `VQA_EVALUATORS`, and
add its name to `QUESTION_BENCHMARKS`, which the data readers use.

To add a planning metric, write a `PlanMetric` function and return it from `PlanEvaluator.build_metrics`, or from a
subclass's override for one benchmark. A question metric belongs in its benchmark's `VQAEvaluator.compute_metrics`.
"""

from latentvla_jax.evaluation.evaluators.base import Evaluator
from latentvla_jax.evaluation.evaluators.navsim import NavsimEvaluator, NavsimV2Evaluator, SandboxEvaluator
from latentvla_jax.evaluation.evaluators.nuscenes import NuScenesEvaluator
from latentvla_jax.evaluation.evaluators.planning import PlanEvaluator, RoadworkEvaluator
from latentvla_jax.evaluation.evaluators.vqa import (
    DriveLMEvaluator,
    MotionStateEvaluator,
    NuInstructEvaluator,
    OmniDriveEvaluator,
    SurdsEvaluator,
    VQAEvaluator,
)

PLAN_EVALUATORS: dict[str, type[PlanEvaluator]] = {
    "navsim": NavsimEvaluator,
    "navsim_v2": NavsimV2Evaluator,
    "roadwork": RoadworkEvaluator,
    "impromptu": PlanEvaluator,
    "apr1": PlanEvaluator,
    "sandbox": SandboxEvaluator,
    "nuscenes": NuScenesEvaluator,
}
VQA_EVALUATORS: dict[str, type[VQAEvaluator]] = {
    "surds": SurdsEvaluator,
    "motion_state": MotionStateEvaluator,
    "nuinstruct": NuInstructEvaluator,
    "drivelm": DriveLMEvaluator,
    "omnidrive": OmniDriveEvaluator,
}
EVALUATORS: dict[str, type[Evaluator]] = {**PLAN_EVALUATORS, **VQA_EVALUATORS}
