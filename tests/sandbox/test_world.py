import itertools
import subprocess
import sys

import numpy as np
import pytest
from matplotlib.path import Path as Outline

from latentvla_jax.driving.reasoning import describe
from latentvla_jax.driving.scene import (
    COMMANDS,
    EGO_FRONT,
    EGO_REAR,
    EGO_WIDTH,
    compute_waypoint_distances,
    plan_constant_velocity,
)
from latentvla_jax.sandbox.world import make_scene

TIMES = np.arange(-1.5, 4.01, 0.25)


@pytest.fixture(scope="module")
def scenes():
    return [make_scene(seed) for seed in range(400)]


def compute_footprint(x, y, heading, front, rear, width):
    local = np.array([front, front, -rear, -rear]) + 0.5j * width * np.array([1, -1, -1, 1])
    corners = x + 1j * y + local * np.exp(1j * heading)
    return np.column_stack([corners.real, corners.imag])


def compute_ego_footprint(scene, time):
    return compute_footprint(*scene.interpolate_ego_pose(time), EGO_FRONT, EGO_REAR, EGO_WIDTH)


def compute_track_footprint(track, time):
    x, y, _, length, width, _, heading = track.box_at(time)
    return compute_footprint(x, y, heading, length / 2, length / 2, width)


def test_make_scene_is_deterministic():
    scene = make_scene(1)
    assert (scene.ego.command, scene.ego.velocity) == ("TURN RIGHT", (3.4, 0.0))
    np.testing.assert_allclose(scene.future[-1], [16.437, -2.906, -0.881], atol=1e-3)
    np.testing.assert_array_equal(make_scene(2**63).future, make_scene(np.uint64(2**63)).future)


def test_make_scene_rejects_negative_seed():
    with pytest.raises(ValueError, match="negative"):
        make_scene(-1)


def test_sandbox_does_not_import_jax():
    modules = ", ".join(f"latentvla_jax.sandbox.{name}" for name in ("world", "render", "codebook"))
    subprocess.run([sys.executable, "-c", f"import sys, {modules}; assert 'jax' not in sys.modules"], check=True)


def test_expert_stays_on_road(scenes):
    for seed, scene in enumerate(scenes):
        corners = np.concatenate([compute_ego_footprint(scene, time) for time in TIMES])
        on_road = np.any([Outline(polygon).contains_points(corners) for polygon in scene.drivable], axis=0)
        assert on_road.all(), seed


def test_scenes_have_no_collisions(scenes):
    for (seed, scene), time in itertools.product(enumerate(scenes), TIMES[::2]):
        footprints = [
            compute_ego_footprint(scene, time),
            *(compute_track_footprint(track, time) for track in scene.tracks),
        ]
        outlines = [Outline(corners[[0, 1, 2, 3, 0]]) for corners in footprints]
        assert not any(a.intersects_path(b) for a, b in itertools.combinations(outlines, 2)), (seed, time)


def test_expert_stops_only_at_red_lights(scenes):
    junctions = [scene for scene in scenes if scene.lights]
    for scene in junctions:
        (light,) = scene.lights
        crossed = compute_ego_footprint(scene, 4.0)[:, 0].max() > light.stop_line[0, 0]
        assert not (crossed and light.state == "red")
        if light.state == "green":
            assert np.linalg.norm(scene.future[-1, :2] - scene.future[-2, :2]) > 1.5
    assert len({(scene.ego.command, scene.lights[0].state) for scene in junctions}) == 2 * len(COMMANDS)


def test_expert_follows_command(scenes):
    for scene in scenes:
        if scene.lights and scene.future[-1, 0] > scene.lights[0].stop_line[0, 0]:
            side = {"TURN LEFT": 1, "MOVE FORWARD": 0, "TURN RIGHT": -1}[scene.ego.command]
            assert np.sign(scene.future[-1, 2]) == side


def test_expert_plan_is_smooth_continuation_of_history(scenes):
    poses = np.array([[*scene.ego.history, (0, 0, 0), *scene.future] for scene in scenes])
    speeds = np.linalg.norm(np.diff(poses[..., :2], axis=1), axis=-1) / 0.5
    np.testing.assert_allclose(speeds[:, 2], [scene.ego.velocity[0] for scene in scenes], atol=0.05)
    assert np.abs(np.diff(speeds) / 0.5).max() < 4.0
    assert np.abs(speeds * np.diff(poses[..., 2]) / 0.5).max() < 4.0
    assert poses[..., 0].max() < 60


def test_most_plans_differ_from_constant_velocity(scenes):
    errors = [compute_waypoint_distances(plan_constant_velocity(scene.ego), scene.future).mean() for scene in scenes]
    assert np.quantile(errors, 0.1) > 1.0


def test_reasoning_is_short_and_names_cause_of_stop(scenes):
    for scene in scenes:
        text = describe(scene)
        assert len(text.split()) <= 30
        assert "should stop" not in text or "red light" in text or "stopped car" in text
