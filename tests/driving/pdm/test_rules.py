"""Tests of the scorer against the official test vectors, a reference implementation and its invariants."""

import collections
import dataclasses

import jax
import numpy as np
import pytest
import shapely

from latentvla_jax.data.metric_cache.parser import parse_metric_cache
from latentvla_jax.driving import pdm
from latentvla_jax.driving.pdm.metrics import make_savitzky_golay_matrix
from latentvla_jax.driving.pdm.scene import COMFORT, DAC, DDC, EC, EP, HC, LK, NC, TLC, TTC
from latentvla_jax.driving.pdm.scorer import simulate_plans
from latentvla_jax.sandbox.world import make_scene
from latentvla_jax.utils.errors import InputError
from tests.fixtures import pdm_scenes
from tests.fixtures.pdm_reference import Oracle
from tests.fixtures.pdm_scenes import (
    CONE,
    LANE,
    PLAN_TIMES,
    ROADBLOCK,
    STEP_TIMES,
    VEHICLE,
    SceneObject,
    make_arc,
    make_parked_object,
    make_straight_path,
    make_two_lane_world,
)

CRUISE_PLAN, CAR_SIZE = make_straight_path(10 * PLAN_TIMES), (4.0, 2.0)


def parse_world(world, version="v1", **cache_options):
    return parse_metric_cache(
        pdm_scenes.compress_cache(pdm_scenes.make_metric_cache(world, version[:2], **cache_options))
    )


def score_plan(world, plan, version="v1.1"):
    scores = pdm.score([parse_world(world, version)], [[plan]], version, human_filter=False)
    return {name: value.item() for name, value in scores.items()}


@pytest.mark.parametrize(
    ("plan", "objects", "final", "v1", "pdms", "v2", "epdms"),
    [
        (CRUISE_PLAN, [], (40, 0, 0, 10), {}, 1, {}, 1),
        (
            make_straight_path(10 * PLAN_TIMES - PLAN_TIMES**2 / 2),
            [],
            (32.7086, 0, 0, 6.4852),
            {EP: 0.8177},
            0.9240,
            {},
            0.9349,
        ),
        (
            make_straight_path(10 * PLAN_TIMES - PLAN_TIMES**2),
            [],
            (25.4171, 0, 0, 2.9705),
            {EP: 0.6354},
            0.8481,
            {},
            0.8698,
        ),
        (
            make_straight_path(0 * PLAN_TIMES),
            [],
            (10.9494, 0, 0, 0.1044),
            {EP: 0.2737, COMFORT: 0},
            0.5307,
            {HC: 0},
            0.5978,
        ),
        (
            make_arc(10 * PLAN_TIMES, 1 / 200),
            [],
            (39.7065, 4.0213, 0.1995, 9.9995),
            {EP: 0.9919},
            0.9966,
            {LK: 0},
            0.8543,
        ),
        (
            make_arc(10 * PLAN_TIMES, 1 / 50),
            [],
            (35.4967, 15.1252, 0.7917, 9.9921),
            {DAC: 0, DDC: 0, EP: 0},
            0,
            {EP: 0.8766, LK: 0},
            0,
        ),
        (
            CRUISE_PLAN,
            [make_parked_object(VEHICLE, 30, CAR_SIZE)],
            (40, 0, 0, 10),
            {NC: 0, TTC: 0, EP: 0},
            0,
            {EP: 1},
            0,
        ),
        (
            CRUISE_PLAN,
            [make_parked_object(CONE, 30, (0.5, 0.5))],
            (40, 0, 0, 10),
            {NC: 0.5, TTC: 0},
            0.2917,
            {},
            0.3214,
        ),
        (CRUISE_PLAN, [make_parked_object(VEHICLE, 50, CAR_SIZE)], (40, 0, 0, 10), {TTC: 0}, 0.5833, {TTC: 1}, 1),
    ],
)
def test_scorer_matches_official_test_vectors(plan, objects, final, v1, pdms, v2, epdms):
    world = make_two_lane_world(*objects)
    states = simulate_plans([parse_world(world).start], plan[None])
    assert (*states.frames[0, :2, -1], states.heading[0, -1], states.speed[0, -1]) == pytest.approx(final, abs=6e-5)
    for version, expected in (("v1.1", v1 | {"score": pdms}), ("v2.2", v1 | v2 | {"score": epdms})):
        scores = score_plan(world, plan, version)
        for name in {*pdm.VERSIONS[version].sub_scores, "score"} - {EC}:
            assert scores[name] == pytest.approx(expected.get(name, 1), abs=6e-5), (version, name)


def compare_with_oracle(seeds, version):
    """Asserts that the scorer matches `Oracle`.

    Returns the observed values, so that callers can check their coverage.
    """
    observed = collections.defaultdict(set)
    samples = [pdm_scenes.sample_world(np.random.default_rng(seed)) for seed in seeds]
    origins = np.random.default_rng(0).uniform((3e5, 4e6, -np.pi), (6e5, 5e6, np.pi), (len(samples), 3))
    scenes = [parse_world(world, version, origin=origin) for (world, _), origin in zip(samples, origins, strict=True)]
    scores = pdm.score(scenes, [plans for _, plans in samples], version)
    for scene_index, (world, plans) in enumerate(samples):
        oracle = Oracle(world, version)
        observed["human_filtered"] |= {name for name in (NC, DAC, DDC, TLC, TTC, LK) if oracle.human.get(name) == 0}
        observed["reference"].add(oracle.reference[NC] * oracle.reference[DAC])
        for plan_index, plan in enumerate(plans):
            expected = oracle.score(plan)
            for name in {*pdm.VERSIONS[version].sub_scores, "score", "progress_m"} - {EC}:
                assert scores[name][scene_index, plan_index] == pytest.approx(expected[name], abs=1e-4), (
                    seeds[scene_index],
                    plan_index,
                    name,
                )
                observed[name].add(expected[name])
    return observed


@pytest.mark.parametrize(("version", "first_seed"), [("v1.1", 0), ("v1.0", 100), ("v2.2", 200)])
def test_scorer_matches_oracle_on_random_scenes(version, first_seed):
    observed = compare_with_oracle(range(first_seed, first_seed + 10), version)
    assert all({0, 1} <= observed[name] for name in (NC, DAC, TTC, "reference"))


@pytest.mark.slow
@pytest.mark.parametrize(("version", "first_seed"), [("v1.1", 1000), ("v1.0", 2000), ("v2.2", 3000)])
def test_scorer_matches_oracle_on_many_random_scenes(version, first_seed):
    observed = compare_with_oracle(range(first_seed, first_seed + 120), version)
    assert all({0, 1} <= observed[name] for name in set(pdm.VERSIONS[version].sub_scores) - {EC})
    assert 0.5 in observed[NC] & observed[DDC]
    assert len(observed["human_filtered"]) == (6 if version == "v2.2" else 0)


@pytest.mark.parametrize(("window", "order", "derivative"), [(8, 2, 0), (41, 2, 0), (41, 2, 1), (15, 2, 1), (5, 3, 2)])
def test_savitzky_golay_matrix_matches_polynomial_fit(window, order, derivative):
    """Near an end the window is fixed. Elsewhere it is evaluated at its center, half a sample ahead if it is even."""
    expected = np.zeros((55, 55))
    fits = np.polynomial.polynomial.polyfit(0.1 * np.arange(window), np.eye(window), order)
    for sample in range(55):
        window_start = np.clip(sample - (window - 1) // 2, 0, 55 - window)
        position = (window - 1) / 2 if window // 2 <= sample < 55 - window // 2 else sample - window_start
        slopes = np.polynomial.polynomial.polyder(fits, derivative)
        expected[sample, window_start : window_start + window] = np.polynomial.polynomial.polyval(
            0.1 * position, slopes
        )
    np.testing.assert_allclose(make_savitzky_golay_matrix(55, window, order, derivative), expected, atol=1e-9)


def test_initial_overlap_is_collision_only_in_v1():
    world = make_two_lane_world(make_parked_object(VEHICLE, 4, CAR_SIZE))
    assert score_plan(world, CRUISE_PLAN)[NC] == 0
    assert score_plan(world, CRUISE_PLAN, "v2")["score"] == pytest.approx(1)


def test_object_is_ignored_after_rear_contact():
    def make_overtaking_car(start):
        return SceneObject(VEHICLE, CAR_SIZE, make_straight_path(start + 14 * STEP_TIMES), speed=14.0)

    assert score_plan(make_two_lane_world(make_overtaking_car(-5)), CRUISE_PLAN)[NC] == 1
    appears_at_the_bumper = make_overtaking_car(-5)
    appears_at_the_bumper.poses[:22] = np.nan
    assert score_plan(make_two_lane_world(appears_at_the_bumper), CRUISE_PLAN)[NC] == 0


def test_touching_is_collision_and_road_excludes_boundary():
    half_width, world = 2.297 / 2, make_two_lane_world()

    def compute_scores(gap):
        road = pdm.Polygons.from_shapes([shapely.box(-50, -half_width - gap, 200, 6)])
        cone = {"object_poses": np.tile([20.0, half_width + 0.25 + gap, 0.0], (1, 50, 1))}
        scene = parse_world(make_two_lane_world(make_parked_object(CONE, 20, (0.5, 0.5))))
        scene = dataclasses.replace(scene, areas=road, area_kinds=np.array([pdm.Area.DRIVABLE]), **cone)
        return [pdm.score([scene], [[world.human]])[name].item() for name in (NC, DAC)]

    assert compute_scores(0.0) == [0.5, 0]
    assert compute_scores(1e-9) == [1, 1]


def test_red_light_is_detected_when_area_contains_or_is_inside_ego():
    for area in (shapely.box(-50, -50, 200, 50), shapely.box(20, -0.1, 20.2, 0.1)):
        scenes = [parse_world(make_two_lane_world(lights=[(area, np.arange(41) == step)]), "v2") for step in (19, 40)]
        scores = pdm.score(scenes, [[CRUISE_PLAN]] * 2, "v2", human_filter=False)
        assert scores[TLC][:, 0].tolist() == [0, area.area < 1]


def test_scorer_uses_all_objects_and_edges_of_large_scene():
    zigzag = [(x, -2 - index % 2) for index, x in enumerate(np.linspace(-50, 200, 20_000))]
    road = shapely.Polygon([*zigzag, (200, 6), (-50, 6)], [shapely.box(39.9, 1.0, 41.5, 1.3).exterior])
    areas = [(LANE, shapely.box(-50, -2, 200, 6), True)] * 300 + [(ROADBLOCK, road, False)]
    parked_cars = [make_parked_object(VEHICLE, x, (0.5, 0.5), y=-1.5) for x in np.linspace(0, 40, 600)]
    scene = parse_world(make_two_lane_world(*parked_cars, make_parked_object(CONE, 43, (0.5, 0.5)), areas=areas))
    scores = pdm.score([scene], [[CRUISE_PLAN, make_straight_path(10 * PLAN_TIMES - PLAN_TIMES**2)]])
    assert scores[NC].tolist() == [[0.5, 1]] and scores[DAC].tolist() == [[0, 1]]


def test_score_is_independent_of_batch():
    rng = np.random.default_rng(1)
    scenes = [pdm.from_scene(make_scene(seed)) for seed in range(3)]
    plans = np.array([[pdm_scenes.sample_path(rng, PLAN_TIMES, 6.0, 0.0) for _ in range(300)] for _ in scenes])
    for version in ("v1.1", "v2.2"):
        batch_scores = pdm.score(scenes, plans, version)
        assert len(np.unique(batch_scores["score"])) > 50
        for scene_index, plan_index in [
            (0, 0),
            (1, 208),
            (1, 209),
            (1, 210),
            (1, 211),
            (2, 299),
        ]:  # Blocks end within scene 1.
            for name, single_score in pdm.score(
                [scenes[scene_index]], [[plans[scene_index, plan_index]]], version
            ).items():
                np.testing.assert_allclose(batch_scores[name][scene_index, plan_index], single_score, atol=1e-9)


@pytest.mark.parametrize("version", pdm.VERSIONS)
def test_extreme_plans_score_in_range_and_invalid_plans_score_zero(version):
    rng, scene = np.random.default_rng(0), pdm.from_scene(make_scene(3))
    plans = rng.normal(size=(1, 40, 8, 3)) * np.logspace(-12, 8, 40)[:, None, None]
    plans[0, :3, 4, 1] = np.nan, np.inf, 1e300
    scores = pdm.score([scene], plans, version)
    for name in {*pdm.VERSIONS[version].sub_scores, "score"} - {EC}:
        assert ((scores[name] >= 0) & (scores[name] <= 1)).all() and not scores[name][0, :3].any()
    assert scores["score"][0, -1] == 0


def test_score_does_not_enable_float64_globally():
    pdm.score([parse_world(make_two_lane_world())], [[CRUISE_PLAN]])
    assert jax.numpy.zeros(1).dtype == np.float32


def test_scorer_rejects_invalid_arguments():
    scene = parse_world(make_two_lane_world())
    with pytest.raises(InputError, match=r"shape \(1, 8, 3\)"):
        pdm.score([scene], [CRUISE_PLAN])
    with pytest.raises(InputError, match="Unknown scorer version 'v3'"):
        pdm.score([scene], [[CRUISE_PLAN]], "v3")
    with pytest.raises(InputError, match="v1 metric cache"):
        pdm.score([scene], [[CRUISE_PLAN]], "v2")
    with pytest.raises(InputError, match="earlier"):
        pdm.extended_comfort([scene.start], [CRUISE_PLAN], [scene.start], [CRUISE_PLAN])
    with pytest.raises(InputError, match="route"):
        pdm.from_scene(dataclasses.replace(make_scene(0), route=None))


def test_scorer_names_argument_of_wrong_type():
    scene = parse_world(make_two_lane_world())
    for call, name in [
        (lambda: pdm.score([scene], "x"), "plans"),
        (lambda: pdm.score([scene], [[CRUISE_PLAN, CRUISE_PLAN[:4]]]), "plans"),
        (lambda: pdm.score(scene, [[CRUISE_PLAN]]), "scenes"),
        (lambda: pdm.score([scene], [[CRUISE_PLAN]], 1), "version"),
        (lambda: pdm.total({}), "sub_scores"),
        (lambda: pdm.extended_comfort([scene], [CRUISE_PLAN], [scene.start], [CRUISE_PLAN]), "starts"),
        (lambda: pdm.extended_comfort([scene.start], [CRUISE_PLAN], [scene.start], None), "previous_plans"),
        (lambda: pdm.from_scene(0), "scene"),
    ]:
        with pytest.raises(InputError, match=rf"^`{name}\b"):
            call()


def test_sandbox_expert_outscores_constant_speed():
    sandbox_scenes = [make_scene(seed) for seed in range(100)]
    scenes = [pdm.from_scene(scene) for scene in sandbox_scenes]
    plans = [[scene.future, make_straight_path(scene.ego.velocity[0] * PLAN_TIMES)] for scene in sandbox_scenes]
    v1, v2 = pdm.score(scenes, plans), pdm.score(scenes, plans, "v2", human_filter=False)
    # The tracker overshoots a stop by about the expert's 1 m gap, so the expert's score is below 1.
    assert v1["score"][:, 0].mean() > 0.9 > 0.5 > v1["score"][:, 1].mean()
    np.testing.assert_allclose(v1["progress_m"][:, 0], v1["reference_progress_m"][:, 0], atol=1e-4)
    red = np.array([any(light.state == "red" for light in scene.lights) for scene in sandbox_scenes])
    assert v2[TLC][~red].all() and v2[TLC][red, 0].mean() > 0.5 > v2[TLC][red, 1].mean()


def test_scoring_scene_returns_boxes_and_polygons():
    ring = shapely.box(-50, -2, 200, 6).difference(shapely.box(60, 0, 61, 1))
    world = make_two_lane_world(
        SceneObject(VEHICLE, CAR_SIZE, make_arc(5 * STEP_TIMES, 0.1)), areas=[(ROADBLOCK, ring, False)]
    )
    scene = parse_world(world, origin=(5e5, 4e6, 2.0))
    np.testing.assert_allclose(
        scene.compute_object_corners(30)[0], world.objects[0].get_polygon(30).exterior.coords[:4], atol=1e-7
    )
    ((outline, hole),) = scene.get_polygons(pdm.Area.DRIVABLE)
    assert shapely.Polygon(outline, [hole]).equals_exact(ring, 1e-7)
