"""The throughput of the PDM scorer on the scenes of a metric cache."""

import json
import statistics
import time
from typing import Any

import numpy as np
from etils import epath

from latentvla_jax.data.metric_cache import MetricCaches
from latentvla_jax.driving import pdm
from latentvla_jax.driving.scene import PLAN_STEPS, STEP_SECONDS
from latentvla_jax.evaluation.navsim import describe_scorer

# The official scorer's CPU time per plan on the test data's scenes, excluding cache loading.
_OFFICIAL_MS = {"v1": 19.0, "v2": 55.0}
_OFFICIAL_LABEL = "recorded, not run here: the official code on one AMD EPYC core, on the test data's scenes"


def benchmark_scorer(
    metric_cache: str,
    plans_per_scene: int = 16,
    version: str | None = None,
    max_scenes: int = 256,
    repeats: int = 9,
    peer: bool = False,
) -> dict[str, Any]:
    """Times `plans_per_scene` plans on each of the first `max_scenes` scenes.

    The rates exclude reference and human trajectories.

    Args:
        version: the scorer version. The default is the version that the cache was built for.
        peer: adds the official scorer's recorded speed, which is comparable only on the test data's scenes.
    """
    caches = MetricCaches(metric_cache, keep_parsed=False)
    tokens = caches.tokens[:max_scenes]
    start_time = time.perf_counter()
    scoring_scenes = [caches.load(token) for token in tokens]
    load_seconds = time.perf_counter() - start_time
    scorer_version = pdm.find_version(version or scoring_scenes[0].source)
    recorded_plans = _read_recorded_plans(caches.folder.parent / "cases.json", tokens, plans_per_scene)
    batch = _make_perturbed_plans(scoring_scenes, plans_per_scene) if recorded_plans is None else recorded_plans

    wall_durations, cpu_durations = [], []
    for _ in range(1 + repeats):
        start_time, start_cpu_time = time.perf_counter(), time.process_time()
        scores = pdm.score(scoring_scenes, batch, scorer_version.name)["score"]
        wall_durations.append(time.perf_counter() - start_time)
        cpu_durations.append(time.process_time() - start_cpu_time)
    wall_seconds, cpu_seconds = statistics.median(wall_durations[1:]), statistics.median(cpu_durations[1:])
    result: dict[str, Any] = {
        **describe_scorer(scorer_version.name),
        "scenes": len(scoring_scenes),
        "plans_per_scene": plans_per_scene,
        "plans": "varied around each reference" if recorded_plans is None else "those of cases.json",
        "mean_score": float(scores.mean()),
        "plans_per_second": round(scores.size / wall_seconds, 1),
        "plans_per_cpu_second": round(scores.size / cpu_seconds, 1),
        "compile_seconds": round(max(wall_durations[0] - wall_seconds, 0.0), 2),
        "load_ms_per_scene": round(1e3 * load_seconds / len(scoring_scenes), 2),
    }
    if peer:
        official_rate = 1e3 / _OFFICIAL_MS[scorer_version.cache]
        result |= {
            "peer": _OFFICIAL_LABEL,
            "peer_plans_per_second": round(official_rate, 1),
            "speedup": round(scores.size / wall_seconds / official_rate, 1),
            "speedup_per_core": round(scores.size / cpu_seconds / official_rate, 1),
        }
    return result


def _read_recorded_plans(path: epath.Path, tokens: tuple[str, ...], count: int) -> np.ndarray | None:
    """Returns the plans on which the official scorer was timed, or None if `path` does not contain them."""
    try:
        cases = json.loads(path.read_bytes())
        plans = np.array(
            [[case["plan"] for case in cases if case["token"] == token][:count] for token in tokens], float
        )
    except (OSError, ValueError, LookupError, TypeError):
        return None
    return plans if plans.shape == (len(tokens), count, PLAN_STEPS, 3) else None


def _make_perturbed_plans(scenes: list[pdm.ScoringScene], count: int) -> np.ndarray:
    """Returns [scenes, count, 8, 3]: each reference trajectory with a random speed scale and lateral drift."""
    rng = np.random.default_rng(0)
    stride = round(STEP_SECONDS / pdm.scene.DT)
    plans = np.repeat(np.stack([scene.reference[stride::stride] for scene in scenes])[:, None], count, axis=1)
    plans[..., :2] *= rng.uniform(0.3, 1.7, (len(scenes), count, 1, 1))
    plans[..., 1] += rng.normal(0.0, 2.0, (len(scenes), count, 1)) * np.linspace(0.0, 1.0, PLAN_STEPS) ** 2
    return plans
