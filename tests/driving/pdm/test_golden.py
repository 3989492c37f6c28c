"""Tests against plans that the official NAVSIM code scored."""

import functools
import json

import numpy as np
import pytest

from latentvla_jax.benchmarks.scorer import benchmark_scorer
from latentvla_jax.data.metric_cache import MetricCaches
from latentvla_jax.driving import pdm
from latentvla_jax.driving.geometry import to_frame
from latentvla_jax.driving.pdm.scene import EC, EP
from latentvla_jax.driving.pdm.scorer import simulate_plans
from latentvla_jax.evaluation.navsim import score_plans


@functools.cache
def load_golden(directory):
    caches = MetricCaches(directory / "cache", keep_parsed=False)
    cases = json.loads((directory / "cases.json").read_text())
    scenes = {token: caches.load(token) for token in dict.fromkeys(case["token"] for case in cases)}
    return scenes, cases, np.reshape([case["plan"] for case in cases], (len(scenes), -1, 8, 3))


def assert_scores_equal(scores, cases):
    for name, values in scores.items():
        tolerance = 1e-7 if name in (EP, "score", "progress_m", "reference_progress_m") else 0
        expected = np.array([case[name] for case in cases], float)
        np.testing.assert_allclose(np.ravel(values), expected, rtol=0, atol=tolerance, err_msg=name)


@pytest.mark.parametrize("version", ["v1.1", "v1.0"])
def test_pdms_matches_official_scores(data, version):
    scenes, cases, plans = load_golden(data / "pdm/v1")
    expected = [case | case["v1_0"] for case in cases] if version == "v1.0" else cases
    assert_scores_equal(pdm.score(list(scenes.values()), plans, version), expected)


@pytest.mark.parametrize("human_filter", [True, False])
def test_epdms_matches_official_scores(data, human_filter):
    scenes, cases, plans = load_golden(data / "pdm/v2")
    scores = pdm.score(list(scenes.values()), plans, "v2.2", human_filter=human_filter)
    paired = [case for case in cases if case["previous_token"]]
    scores[EC].ravel()[[bool(case["previous_token"]) for case in cases]] = pdm.extended_comfort(
        [scenes[case["token"]].start for case in paired],
        [case["plan"] for case in paired],
        [scenes[case["previous_token"]].start for case in paired],
        [case["previous_plan"] for case in paired],
    )
    scores["score"] = pdm.total(scores, "v2.2")
    assert_scores_equal(scores, cases if human_filter else [case | case["without_human_filter"] for case in cases])


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_simulated_states_match_official_rollouts(data, version):
    scenes, cases, plans = load_golden(data / "pdm" / version)
    rollouts = simulate_plans([scenes[case["token"]].start for case in cases], plans.reshape(-1, 8, 3))
    official = np.load(data / "pdm" / version / "rollouts.npz")["plan"]
    poses = np.stack([to_frame(states[:, :3], states[0, :3]) for states in official])
    np.testing.assert_allclose(rollouts.frames[:, :2], poses[..., :2].swapaxes(1, 2), rtol=0, atol=1e-6)
    np.testing.assert_allclose(rollouts.heading, np.unwrap(poses[..., 2]), rtol=0, atol=1e-6)
    signals = np.stack([rollouts.ax, rollouts.ay, rollouts.yaw_rate, rollouts.yaw_acceleration], axis=-1)
    np.testing.assert_allclose(signals, official[..., [5, 6, 9, 10]], rtol=0, atol=1e-6)


def test_score_plans_pairs_frames_like_official_code(data):
    scenes, cases, _ = load_golden(data / "pdm/v2")
    caches = MetricCaches(data / "pdm/v2/cache")
    first_cases = {case["token"]: case for case in reversed(cases)}
    scores = score_plans(caches, {token: np.array(case["plan"]) for token, case in first_cases.items()}, "v2")
    assert {token: np.isnan(scores[token][EC]) for token in scenes} == {
        token: case["previous_token"] is None for token, case in first_cases.items()
    }
    for case in [case for case in cases if case["previous_token"]][::7]:
        plans = {case["token"]: case["plan"], case["previous_token"]: case["previous_plan"]}
        assert_scores_equal(score_plans(caches, plans, "v2")[case["token"]], [case])


def test_scorer_benchmark_uses_recorded_plans(data):
    _, cases, _ = load_golden(data / "pdm/v1")
    tokens = MetricCaches(data / "pdm/v1/cache").tokens[:2]
    result = benchmark_scorer(str(data / "pdm/v1/cache"), max_scenes=2, repeats=1, peer=True)
    assert result["mean_score"] == pytest.approx(np.mean([case["score"] for case in cases if case["token"] in tokens]))
    assert "recorded" in result["peer"] and "v1.1" in result["scorer"]
    varied = benchmark_scorer(str(data / "pdm/v2/cache"), plans_per_scene=20, max_scenes=1, repeats=1)
    assert "varied" in varied["plans"] and "v2.2" in varied["scorer"] and "peer" not in varied
