"""`submission.pkl` for NAVSIM's v1 leaderboard, written with neither navsim nor nuplan installed."""

import logging
import os
import pickle
import pickletools
from collections.abc import Mapping

import numpy as np

from latentvla_jax.driving.scene import PLAN_STEPS, STEP_SECONDS, get_plan_error
from latentvla_jax.evaluation.navsim import to_plan_arrays
from latentvla_jax.evaluation.options import EvaluationOptions
from latentvla_jax.evaluation.predictions import is_count
from latentvla_jax.evaluation.scores import MatchedResults
from latentvla_jax.utils.errors import InputError, make_unknown_name_error
from latentvla_jax.utils.files import resolve_path, write_atomically

log = logging.getLogger(__name__)

_NAVTEST_SCENE_COUNT = 12_146
# Maps each flag to the leaderboard's key.
_TEAM_KEYS = {name: name for name in ("team_name", "authors", "email", "institution")} | {"country": "country / region"}


class _Trajectory:
    def __init__(self, poses: np.ndarray, sampling: "_TrajectorySampling") -> None:
        self.poses, self.trajectory_sampling = poses, sampling


class _TrajectorySampling:
    def __init__(self) -> None:
        self.num_poses, self.time_horizon, self.interval_length = PLAN_STEPS, PLAN_STEPS * STEP_SECONDS, STEP_SECONDS


_OFFICIAL_CLASS_NAMES = {
    f"{__name__} _Trajectory": "navsim.common.dataclasses Trajectory",
    f"{__name__} _TrajectorySampling": "nuplan.planning.simulation.trajectory.trajectory_sampling TrajectorySampling",
    # The leaderboard's NumPy 1 has only this module path, which NumPy 2 also accepts.
    "numpy._core.multiarray _reconstruct": "numpy.core.multiarray _reconstruct",
}


def submit_navsim_plans(results: MatchedResults, options: EvaluationOptions, cache_size: int | None) -> None:
    """Writes the first model's plans to `--submission`. `cache_size` is the metric cache's number of scenes."""
    pairs = zip(results.examples, results.models[0].plans, strict=True)
    plans = {example.identity.token: plan for example, plan in pairs}
    if failed := [token for token, plan in plans.items() if plan is None]:
        problem = f"{len(failed)} of {len(plans)} scenes have no plan, such as {failed[0]}"
        if not options.stand_still:
            raise InputError(f"--submission: {problem}. Run infer again, or pass --stand_still to submit zeros.")
        log.warning("%s. They are submitted as stationary plans, which the leaderboard may score above 0", problem)
        plans |= dict.fromkeys(failed, np.zeros(options.protocol.shape))
    write_submission(options.get_path("submission"), plans, options.team)
    if len(plans) != (expected := cache_size or _NAVTEST_SCENE_COUNT):
        log.warning(
            "The submission has %d scenes, but %s has %d. The result file or the test set may be truncated.",
            *(len(plans), options.metric_cache or "navtest", expected),
        )
    if missing_flags := [name for name, value in options.team.items() if not value]:
        log.warning("The leaderboard rejects a submission without --%s", ", --".join(missing_flags))


def write_submission(path: str | os.PathLike, plans: Mapping[str, np.ndarray | None], team: Mapping[str, str]) -> None:
    """Writes each token's plan [8, 3], replacing any file at `path`.

    Args:
        team: any of "team_name", "authors", "email", "institution" and "country".
    """
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"path should be a string or a path, not {type(path).__name__}.")
    if not (isinstance(team, Mapping) and all(isinstance(item, str) for item in (*team, *team.values()))):
        raise InputError(f"team should map field names to strings, not be {team!r:.200}.")
    plans = to_plan_arrays(plans)
    if count := next(filter(is_count, plans), None):
        raise InputError(f"Key {count!r} of plans is a number, not a scene token.")
    if unknown_fields := team.keys() - _TEAM_KEYS.keys():
        raise make_unknown_name_error("team field", min(unknown_fields), _TEAM_KEYS)
    invalid_tokens = [token for token, plan in plans.items() if get_plan_error(plan, (PLAN_STEPS, 3))]
    if invalid_tokens or not plans:
        examples = (
            f" {len(invalid_tokens)} of {len(plans)} have none: {', '.join(invalid_tokens[:5])}."
            if invalid_tokens
            else ""
        )
        raise InputError(f"A submission needs a plan of {PLAN_STEPS} poses (x, y, heading) for each scene.{examples}")
    sampling = _TrajectorySampling()
    trajectories = {str(token): _Trajectory(np.array(plan, float), sampling) for token, plan in plans.items()}
    fields = {key: str(team.get(name, "")) for name, key in _TEAM_KEYS.items()}
    content = _replace_class_names(pickle.dumps({**fields, "predictions": [trajectories]}, protocol=3))
    try:
        write_atomically(resolve_path(path), content)
    except OSError as error:
        raise InputError(f"{path} cannot be written ({error}).") from error


def _replace_class_names(content: bytes) -> bytes:
    """Replaces a pickle's class names. Up to protocol 3, a name is two lines of text with no length prefix."""
    chunks, copied_length = [], 0
    for opcode, name, position in pickletools.genops(content):
        if opcode.name == "GLOBAL" and name in _OFFICIAL_CLASS_NAMES and position is not None:
            chunks += [content[copied_length : position + 1], _OFFICIAL_CLASS_NAMES[name].replace(" ", "\n").encode()]
            copied_length = position + 1 + len(name)
    return b"".join([*chunks, content[copied_length:]])
