"""Computes the sub-scores and total scores of plans."""

import functools
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from latentvla_jax.driving.pdm import metrics as metrics_module
from latentvla_jax.driving.pdm.chunking import map_in_chunks
from latentvla_jax.driving.pdm.collisions import compute_collision_scores
from latentvla_jax.driving.pdm.metrics import RouteMetrics, compute_direction_score, compute_swept_bounds
from latentvla_jax.driving.pdm.scene import (
    COMFORT,
    DAC,
    DDC,
    DT,
    EC,
    EP,
    HC,
    LK,
    MAX_FRAME_GAP_US,
    NC,
    TLC,
    TTC,
    InitialEgoState,
    ScoringScene,
    Version,
    find_version,
)
from latentvla_jax.driving.pdm.simulator import ROLLOUT_CHUNK_SIZE, Rollouts, interpolate_plans, simulate_tracking
from latentvla_jax.driving.scene import PLAN_STEPS, is_plan_in_range
from latentvla_jax.utils.arguments import check_instance, check_items, to_numeric_array
from latentvla_jax.utils.errors import InputError

Scores = dict[str, np.ndarray]

_ROLLOUT_BLOCK_SIZE = 4 * ROLLOUT_CHUNK_SIZE  # Rollouts whose candidate pairs are in memory at once.
_MIN_PROGRESS = 5.0
_HUMAN_FILTERED_SCORES = (NC, DAC, DDC, TLC, TTC, LK)


def score(
    scenes: Sequence[ScoringScene], plans: np.ndarray, version: str = "v1.1", *, human_filter: bool = True
) -> Scores:
    """Scores each plan independently against its scene's reference, with traffic replayed from the log.

    Args:
        plans: [scenes, plans, 8, 3]. A plan that contains NaN represents a missing plan, and all its scores are 0.
        version: "v1.1" or "v1.0" for PDMS, "v2.2" for EPDMS.
        human_filter: whether v2 sets a sub-score to 1 if the recorded driver scores 0 on it.

    Returns:
        Arrays [scenes, plans]: the sub-scores under their official names, "score", "progress_m" and
        "reference_progress_m". v2's EC requires a second frame, so it is NaN and excluded from the score. To
        include it, use `extended_comfort` and `total`.
    """
    scorer_version = find_version(version)
    check_items("scenes", scenes, ScoringScene, "a ScoringScene")
    check_instance("human_filter", human_filter, bool, "True or False")
    plans = to_numeric_array("plans", plans, "an array [scenes, plans, 8, 3]").astype(float, copy=False)
    if plans.ndim != 4 or plans.shape[0] != len(scenes) or plans.shape[2:] != (PLAN_STEPS, 3) or not plans.size:
        raise InputError(f"plans have shape {plans.shape}, expected ({len(scenes)} scenes, plans, 8, 3).")
    for scene in scenes:
        scorer_version.check_source(scene.source)
    is_valid, plans = _mask_invalid_plans(plans)
    plan_count = plans.shape[1]
    uses_human_filter = np.array(
        [scorer_version.extended and human_filter and scene.human is not None for scene in scenes]
    )
    if uses_human_filter.any():
        human_plans = [np.zeros((PLAN_STEPS, 3)) if scene.human is None else scene.human for scene in scenes]
        plans = np.concatenate([plans, np.stack(human_plans)[:, None]], axis=1)

    metrics = _compute_all_metrics(scenes, plans, scorer_version)
    plan_metrics = {name: values[:, 1 : plan_count + 1] for name, values in metrics.items()}
    reference = {name: np.broadcast_to(values[:, :1], plan_metrics[name].shape) for name, values in metrics.items()}
    if scorer_version.name == "v1.0":
        # v1.0 slides its window over proposals instead of time: first the reference, then the reference and the plan.
        plan_metrics[DDC] = compute_direction_score(
            (plan_metrics["wrong_way_m"] + reference["wrong_way_m"]).max(axis=-1)
        )
        reference[DDC] = compute_direction_score(reference["wrong_way_m"].max(axis=-1))
    plan_metrics[EP] = _compute_progress_scores(plan_metrics, reference, scorer_version)
    if uses_human_filter.any():
        for name in _HUMAN_FILTERED_SCORES:
            plan_metrics[name] = np.where(
                uses_human_filter[:, None] & (metrics[name][:, -1:] == 0), 1.0, plan_metrics[name]
            )

    scores = {
        name: np.where(is_valid, plan_metrics[name], 0.0)
        for name in (*scorer_version.sub_scores, "progress_m")
        if name != EC
    }
    if scorer_version.extended:
        scores[EC] = np.full(is_valid.shape, np.nan)
    return {**scores, "score": total(scores, version), "reference_progress_m": reference["progress_m"].copy()}


def total(sub_scores: Mapping[str, np.ndarray], version: str = "v1.1") -> np.ndarray:
    """Returns PDMS or EPDMS. A weighted sub-score that is NaN is excluded, together with its weight."""
    scorer_version = find_version(version)
    check_instance("sub_scores", sub_scores, Mapping, "a dict of arrays, as `score` returns it")
    for name in scorer_version.sub_scores:
        to_numeric_array(f"sub_scores[{name!r}]", sub_scores.get(name), "an array of scores")
    values = np.stack([sub_scores[name] for name, _ in scorer_version.weights], axis=-1)
    weights = ~np.isnan(values) * [weight for _, weight in scorer_version.weights]
    return _compute_multiplier(sub_scores, scorer_version) * np.nansum(values * weights, axis=-1) / weights.sum(axis=-1)


def extended_comfort(
    starts: Sequence[InitialEgoState],
    plans: np.ndarray,
    previous_starts: Sequence[InitialEgoState],
    previous_plans: np.ndarray,
) -> np.ndarray:
    """Returns v2's EC [N] of `plans` [N, 8, 3] against `previous_plans`. It is 0 if either plan is missing."""
    check_items("starts", starts, InitialEgoState, "a scene's `start`")
    check_items("previous_starts", previous_starts, InitialEgoState, "a scene's `start`")
    if len(previous_starts) != len(starts):
        raise InputError(f"`previous_starts` has {len(previous_starts)} items, but `starts` has {len(starts)}.")
    for name, values in {"plans": plans, "previous_plans": previous_plans}.items() if len(starts) else ():
        to_numeric_array(name, values, f"an array [{len(starts)}, 8, 3]", (len(starts), PLAN_STEPS, 3))
    gaps_us = np.array(
        [current.time_us - previous.time_us for current, previous in zip(starts, previous_starts, strict=True)]
    )
    if ((gaps_us <= 0) | (gaps_us > MAX_FRAME_GAP_US)).any():
        raise InputError(f"previous_starts must be earlier than starts by at most {MAX_FRAME_GAP_US / 1e6} s.")
    is_valid, plans = _mask_invalid_plans(plans)
    previous_is_valid, previous_plans = _mask_invalid_plans(previous_plans)
    shifts = np.round(gaps_us / (DT * 1e6)).astype(int)
    scores = np.empty(len(gaps_us))
    for block_start in range(0, len(gaps_us), _ROLLOUT_BLOCK_SIZE):
        block = slice(block_start, block_start + _ROLLOUT_BLOCK_SIZE)
        pair = (
            simulate_plans(starts[block], plans[block]),
            simulate_plans(previous_starts[block], previous_plans[block]),
        )
        scores[block] = metrics_module.compute_two_frame_comfort(*pair, shifts[block])
    return scores * (is_valid & previous_is_valid)


def simulate_plans(starts: Sequence[InitialEgoState], plans: np.ndarray) -> Rollouts:
    """Returns the simulated states of `plans` [N, 8, 3]."""
    times_us, motions = (np.array(column) for column in zip(*starts, strict=True))
    return simulate_tracking(interpolate_plans(plans, times_us), motions)


def _mask_invalid_plans(plans: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns which of `plans` [..., 8, 3] are in range, and the plans with the others replaced by zeros."""
    plans = np.asarray(plans, float)
    is_valid = is_plan_in_range(plans)
    return is_valid, np.where(is_valid[..., None, None], plans, 0.0)


def _compute_all_metrics(scenes: Sequence[ScoringScene], plans: np.ndarray, scorer_version: Version) -> Scores:
    """Returns arrays [scenes, 1 + plans, ...] of the metrics that depend on one rollout only.

    Index 0 is the reference.
    """
    rollouts_per_scene = 1 + plans.shape[1]
    times_us, motions = (np.array(column) for column in zip(*(scene.start for scene in scenes), strict=True))
    references = np.stack([scene.reference for scene in scenes])
    blocks = []
    rollout_count = len(scenes) * rollouts_per_scene
    for block_start in range(0, rollout_count, _ROLLOUT_BLOCK_SIZE):
        rollout_indices = np.arange(block_start, min(block_start + _ROLLOUT_BLOCK_SIZE, rollout_count))
        scene, slot = np.divmod(rollout_indices, rollouts_per_scene)
        poses, is_plan = references[scene], slot > 0
        poses[is_plan] = interpolate_plans(plans[scene[is_plan], slot[is_plan] - 1], times_us[scene[is_plan]])
        groups = []
        for index in range(scene[0], scene[-1] + 1):
            offset = index * rollouts_per_scene - block_start
            groups.append((scenes[index], slice(max(offset, 0), min(offset + rollouts_per_scene, len(scene)))))
        blocks.append(_compute_block_metrics(groups, simulate_tracking(poses, motions[scene]), scorer_version))
    return jax.tree.map(
        lambda *chunks: np.concatenate(chunks).reshape(len(scenes), rollouts_per_scene, *chunks[0].shape[1:]), *blocks
    )


def _compute_block_metrics(groups: metrics_module.SceneGroups, rollouts: Rollouts, scorer_version: Version) -> Scores:
    frames = rollouts.frames
    bounds, routes = compute_swept_bounds(frames), RouteMetrics(groups, frames)
    occupancy = metrics_module.compute_map_occupancy(groups, frames, bounds)
    metrics = {DAC: np.where(occupancy.off_road.any(axis=1), 0.0, 1.0), "progress_m": routes.compute_progress()}
    metrics[NC], metrics[TTC] = compute_collision_scores(groups, rollouts, occupancy, scorer_version.extended)
    if not scorer_version.extended:
        metrics["wrong_way_m"], metrics[DDC] = routes.compute_wrong_way(occupancy.off_route)
        return {**metrics, COMFORT: metrics_module.compute_comfort(rollouts)}
    pasts = [scene.past for scene, span in groups for _ in range(span.start, span.stop)]
    return {
        **metrics,
        DDC: routes.compute_wrong_way(occupancy.off_route & ~occupancy.center_in_intersection)[1],
        TLC: np.where(metrics_module.detect_red_light_violations(groups, frames, bounds).any(axis=1), 0.0, 1.0),
        LK: routes.compute_lane_keeping(occupancy.center_in_intersection),
        HC: metrics_module.compute_history_comfort(rollouts, pasts),
    }


def _compute_multiplier(sub_scores: Mapping[str, np.ndarray], scorer_version: Version) -> np.ndarray:
    return np.prod([sub_scores[name] for name in scorer_version.multipliers], axis=0)


def _compute_progress_scores(plan_metrics: Scores, reference: Scores, scorer_version: Version) -> np.ndarray:
    columns = [
        column.ravel()
        for metrics in (plan_metrics, reference)
        for column in (metrics["progress_m"], _compute_multiplier(metrics, scorer_version))
    ]
    kernel = functools.partial(_normalize_progress, extended=scorer_version.extended)
    return map_in_chunks(kernel, _ROLLOUT_BLOCK_SIZE, *columns).reshape(plan_metrics["progress_m"].shape)


@functools.partial(jax.jit, static_argnames="extended")
def _normalize_progress(
    meters: jax.Array,
    multiplier: jax.Array,
    reference_meters: jax.Array,
    reference_multiplier: jax.Array,
    extended: bool,
) -> jax.Array:
    max_progress = jnp.maximum(meters * multiplier, reference_meters * reference_multiplier)
    if extended:
        return jnp.where(max_progress > _MIN_PROGRESS, jnp.minimum(meters / max_progress, 1.0), 1.0)
    return jnp.where(max_progress > _MIN_PROGRESS, meters * multiplier / max_progress, multiplier > 0)
