"""PDMS and EPDMS, from NAVSIM's metric caches or from scene annotations."""

import contextlib
import itertools
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import tqdm
from numpy.typing import ArrayLike

from latentvla_jax.data.metric_cache import MetricCaches
from latentvla_jax.driving import pdm
from latentvla_jax.driving.pdm.scene import EC, MAX_FRAME_GAP_US, STEPS
from latentvla_jax.driving.scene import PLAN_STEPS
from latentvla_jax.evaluation.matching import EvalExample
from latentvla_jax.evaluation.metrics import MetricColumns
from latentvla_jax.evaluation.options import PlanProtocol
from latentvla_jax.evaluation.predictions import split_path
from latentvla_jax.evaluation.report.writers import BEVBackground
from latentvla_jax.utils.errors import InputError, add_error_context, make_unknown_name_error

_LOG_REPLAY = "log_replay"
_TRAFFIC_NAMES = (_LOG_REPLAY, "non_reactive")  # NAVSIM calls log replay "non_reactive".
_UNIMPLEMENTED_TRAFFIC = ("reactive", "idm", "constant_velocity")
_TWO_STAGE_ERROR = "two-stage scoring (navhard) is not implemented: only one-stage scores are."
_SCENES_PER_CHUNK = 128
_NAVSIM_PLAN_SHAPE = (PLAN_STEPS, 3)


def describe_scorer(version: str = "v1.1") -> dict[str, str]:
    """Returns the `scorer` and `traffic` entries that label every result of the scorer `version`."""
    scorer_version = pdm.find_version(version)
    variant = ", one stage, human filter as of 2025-09-29" if scorer_version.extended else ""
    return {"scorer": f"NAVSIM {scorer_version.name} {scorer_version.metric}{variant}", "traffic": _LOG_REPLAY}


def check_scoring_mode(
    version: str = "v1.1", traffic: str | None = None, two_stage: bool = False, caches: MetricCaches | None = None
) -> None:
    """Raises for a mode that is not implemented. Reads one scene of `caches`; scoring checks the others."""
    scorer_version = pdm.find_version(version)
    policy = (traffic or _LOG_REPLAY).lower().replace("-", "_")
    if policy in _UNIMPLEMENTED_TRAFFIC:
        raise InputError(f"--traffic={traffic}: {traffic} traffic is not implemented. Only {_LOG_REPLAY} is.")
    if policy not in _TRAFFIC_NAMES:
        raise make_unknown_name_error("traffic policy", str(traffic), _TRAFFIC_NAMES)
    if two_stage:
        raise InputError(f"--two_stage: {_TWO_STAGE_ERROR}")
    if caches is not None:
        _check_cached_scene(caches.load(caches.tokens[0]), caches.get_path(caches.tokens[0]), scorer_version)


def score_plans(
    caches: MetricCaches, plans: Mapping[str, np.ndarray | None], version: str = "v1.1", workers: int | None = None
) -> dict[str, dict[str, float]]:
    """Returns the sub-scores and "score" of each token's plan [8, 3]. All are 0 for a plan that is None.

    In v2, EC compares a plan with the previous frame's plan, and is NaN where `plans` has no such frame. It is 0 where
    that frame's plan is None, because omitting it would let a missing plan raise its neighbor's score.
    """
    if not isinstance(caches, MetricCaches):
        raise InputError(f"caches should be a MetricCaches, not {type(caches).__name__}.")
    if not isinstance(version, str):
        raise InputError(f"version should be a string such as 'v1.1', not {version!r}.")
    if not isinstance(workers, numbers.Integral | None):
        raise InputError(f"workers should be an integer or None, not {workers!r}.")
    if not (plans := to_plan_arrays(plans)):
        return {}
    for token, plan in plans.items():
        if plan is not None and plan.shape != _NAVSIM_PLAN_SHAPE:
            raise InputError(f"Plan for scene {token}: shape is {plan.shape}, but NAVSIM scores {_NAVSIM_PLAN_SHAPE}.")
    columns = score_split(caches, list(plans), stack_plans([list(plans.values())]), version, workers)
    return {
        token: {name: float(column[index, 0]) for name, column in columns.items()} for index, token in enumerate(plans)
    }


def to_plan_arrays(plans: Mapping[str, ArrayLike | None]) -> dict[str, np.ndarray | None]:
    """Returns each token's plan as a float array, or None. Raises if a caller passed any other type."""
    if not isinstance(plans, Mapping):
        raise InputError(f"plans should map each scene's token to its plan, not be a {type(plans).__name__}.")
    arrays = {}
    for token, plan in plans.items():
        if not isinstance(token, str):
            raise InputError(f"Each key of plans should be a scene token (a string), not {token!r:.80}.")
        try:
            arrays[token] = None if plan is None else np.array(plan, float)
        except (TypeError, ValueError, OverflowError) as error:
            raise InputError(f"Plan for scene {token} should be an array of numbers or None ({error}).") from error
    return arrays


def stack_plans(models: Sequence[Sequence[np.ndarray | None]]) -> np.ndarray:
    """Returns each model's plan for each scene [scenes, models, 8, 3], with NaN for a missing one."""
    missing = np.full(_NAVSIM_PLAN_SHAPE, np.nan)
    return np.array([[missing if plan is None else plan for plan in plans] for plans in models], float).swapaxes(0, 1)


def score_split(
    caches: MetricCaches, tokens: Sequence[str], plans: np.ndarray, version: str, workers: int | None = None
) -> dict[str, np.ndarray]:
    """Like `score_plans` for `plans` [tokens, models, 8, 3], with columns [tokens, models]. Reads each scene once."""
    scorer_version = pdm.find_version(version)
    columns = {name: np.empty(plans.shape[:2]) for name in (*scorer_version.sub_scores, "score")}
    frames: list[tuple[str, pdm.InitialEgoState]] = []
    with (
        contextlib.closing(caches.iterate_scenes(tokens, workers)) as stream,
        tqdm.tqdm(desc=scorer_version.metric, total=len(tokens), unit="scene", mininterval=1, delay=1) as progress,
    ):
        while scenes := list(itertools.islice(stream, _SCENES_PER_CHUNK)):
            indices = slice(len(frames), len(frames) + len(scenes))
            for token, scene in zip(tokens[indices], scenes, strict=True):
                _check_cached_scene(scene, caches.get_path(token), scorer_version)
                frames.append((scene.log, scene.start))
            scores = pdm.score(scenes, plans[indices], version)
            for name, column in columns.items():
                column[indices] = scores[name]
            progress.update(len(scenes))
    if scorer_version.extended and (pairs := _find_consecutive_frames(frames)):
        previous, current = (list(indices) for indices in zip(*pairs, strict=True))
        starts, previous_starts = ([frames[index][1] for index in indices] for indices in (current, previous))
        for model, model_plans in enumerate(plans.swapaxes(0, 1)):
            columns[EC][current, model] = pdm.extended_comfort(
                starts, model_plans[current], previous_starts, model_plans[previous]
            )
        columns["score"] = pdm.total(columns, version)
    return columns


def _check_cached_scene(scene: pdm.ScoringScene, path: str, scorer_version: pdm.Version) -> None:
    with add_error_context(path):
        scorer_version.check_source(scene.source)
        if scene.synthetic:
            raise InputError(f"Scene is a synthetic follow-up scene, and {_TWO_STAGE_ERROR}")


def _find_consecutive_frames(frames: Sequence[tuple[str, pdm.InitialEgoState]]) -> list[tuple[int, int]]:
    """Returns (previous index, index) for each frame that has a predecessor in its log."""
    indices_by_frame: dict[tuple[str, int], list[int]] = {}  # A test set may repeat a frame.
    for index, (log, start) in enumerate(frames):
        indices_by_frame.setdefault((log, start.time_us), []).append(index)
    return [
        (indices_by_frame[log, time_us][0], next_index)
        for (log, time_us), (next_log, next_time_us) in itertools.pairwise(sorted(indices_by_frame))
        if log == next_log and next_time_us - time_us <= MAX_FRAME_GAP_US
        for next_index in indices_by_frame[next_log, next_time_us]
    ]


class PlanSimulator(NamedTuple):
    """The PDM scorer, bound to the scenes of a list of examples.

    Attributes:
        description: the entries that label the scores in a summary.
        score: maps plans [examples, models, 8, 3] to the sub-scores and "score", each [examples, models].
        load_scene: returns the scene of the example at an index.
        logs: each example's log name, or empty if they are unknown.
    """

    description: dict[str, str]
    score: Callable[[np.ndarray], MetricColumns]
    load_scene: Callable[[int], pdm.ScoringScene]
    logs: Sequence[str] = ()

    def build_background(self, example_index: int) -> BEVBackground:
        scene = self.load_scene(example_index)
        boxes = [box for box in scene.compute_object_corners(0) if np.isfinite(box).all()]
        agent_paths = [path[np.isfinite(path).all(axis=1)] for path in scene.object_poses[:, :STEPS:5, :2]]
        return BEVBackground(scene.get_polygons(pdm.Area.DRIVABLE), [scene.centreline], boxes, agent_paths)


def resolve_scorer_version(protocol: PlanProtocol, name: str) -> str:
    """Returns the canonical name of the scorer version `name`, or the protocol's default if `name` is empty."""
    versions = protocol.scorer_versions
    version = pdm.find_version(name).name if name else versions[0]
    if version not in versions:
        raise InputError(f"--benchmark={protocol.name} accepts --scorer_version={' or '.join(versions)}.")
    return version


def build_cache_simulator(examples: Sequence[EvalExample], caches: MetricCaches, version: str) -> PlanSimulator:
    """Returns a simulator that reads each example's scene from `caches` by its token."""
    tokens = [example.identity.token for example in examples]
    caches.check_tokens(tokens)

    def simulate_plans(plans: np.ndarray) -> MetricColumns:
        return score_split(caches, tokens, plans, version)

    logs = [split_path(caches.get_path(token))[-4] for token in tokens]  # LOG/TYPE/TOKEN/FILE
    return PlanSimulator(describe_scorer(version), simulate_plans, lambda index: caches.load(tokens[index]), logs)


def build_scene_simulator(examples: Sequence[EvalExample], version: str) -> PlanSimulator | None:
    """Returns None unless every example has a scene with a map, and a ground truth of NAVSIM's shape [8, 3]."""
    scenes = []
    for example in examples:
        scene = example.load_sample().scene
        has_navsim_shape = example.ground_truth is not None and example.ground_truth.shape == (PLAN_STEPS, 3)
        if not (has_navsim_shape and scene and scene.route and scene.drivable):
            return None
        scenes.append(pdm.from_scene(scene))

    def simulate_plans(plans: np.ndarray) -> MetricColumns:
        scores = pdm.score(scenes, plans, version)
        return {name: scores[name] for name in (*pdm.find_version(version).sub_scores, "score")}

    approximation = {"reference": "the recorded driver, not NAVSIM's planner"}
    return PlanSimulator(describe_scorer(version) | approximation, simulate_plans, scenes.__getitem__)
