import dataclasses

import numpy as np
import pytest

from latentvla_jax.driving.scene import Track
from latentvla_jax.sandbox.render import render, render_labels
from latentvla_jax.sandbox.shapes import CLASSES, SKY_COLOR
from latentvla_jax.sandbox.world import make_scene

JUNCTION = make_scene(1)


def make_scene_with_car(speed):
    poses = np.array([[14.0, 0.0, 0.0], [14.0 + 4 * speed, 0.0, 0.0]])
    car = Track(0, "car", (4.0, 2.0, 1.6), np.array([0.0, 4.0]), poses)
    return dataclasses.replace(JUNCTION, tracks=(car,), lights=())


def count_red_pixels(frame):
    return ((frame[..., 0] > 200) & (frame[..., 1] < 60)).sum()


def test_render_labels_matches_projected_points():
    scene, size = make_scene_with_car(0.0), (512, 256)
    depth, classes = render_labels(scene, size=size)
    points = {"car": (12.0, 0.3, 0.8), "road": (8.0, 0, 0), "marking": (8.0, 2, 0), "verge": (7.0, -5, 0)}
    for name, point in points.items():
        (column, row), expected = scene.cameras["front"].with_size(*size).project(np.array(point))
        assert CLASSES[classes[int(row), int(column)]] == name
        assert depth[int(row), int(column)] == pytest.approx(expected, rel=0.01)
    assert np.isinf(depth[classes == CLASSES.index("sky")]).all()


@pytest.mark.parametrize("camera", ["front", "left", "right", "back"])
@pytest.mark.parametrize("time", [0.0, 1.3, 4.0])
def test_render_matches_ray_cast_labels(camera, time):
    for seed in range(6):
        arguments = make_scene(seed), camera, time, (192, 96)
        frame, (depth, classes) = render(*arguments), render_labels(*arguments)
        assert (frame.shape, frame.dtype) == ((96, 192, 3), np.uint8)
        windows = np.lib.stride_tricks.sliding_window_view(classes, (3, 3))
        frame, depth, classes = frame[1:-1, 1:-1], depth[1:-1, 1:-1], classes[1:-1, 1:-1]
        away_from_edges = (windows == classes[..., None, None]).all(axis=(2, 3))
        # Distant markings and roads are thinner than a pixel, so the rays miss them.
        is_compared = away_from_edges & ((depth < 12) | np.isinf(depth))
        for name, rendered_mask in {"sky": (frame == SKY_COLOR).all(axis=-1), "road": frame.max(axis=-1) < 55}.items():
            assert (rendered_mask != (classes == CLASSES.index(name)))[is_compared].mean() < 0.002


def test_future_frame_uses_future_ego_pose():
    scene = dataclasses.replace(make_scene_with_car(2.0), future=np.outer(np.arange(1, 9), [1.0, 0.0, 0.0]))
    current, future = (render_labels(scene, time=time) for time in (0.0, 3.0))
    # The ego and the car have the same speed, so only the road moves in the image.
    np.testing.assert_allclose(future.depth, current.depth, rtol=1e-5)
    assert (future.classes != current.classes).mean() > 0.02


def test_render_shows_traffic_light_state():
    red = dataclasses.replace(JUNCTION, lights=(dataclasses.replace(JUNCTION.lights[0], state="red"),))
    assert count_red_pixels(render(red)) > count_red_pixels(render(JUNCTION)) + 100


def test_render_shows_brake_lights_only_for_stopped_car():
    assert count_red_pixels(render(make_scene_with_car(0.0))) > 20
    assert count_red_pixels(render(make_scene_with_car(3.0))) == 0


@pytest.mark.parametrize(
    ("argument", "message"),
    [({"camera": "top"}, "front, left"), ({"time": 4.5}, "outside"), ({"size": (0, 64)}, "0x64")],
)
def test_render_rejects_invalid_arguments(argument, message):
    with pytest.raises(ValueError, match=message):
        render(JUNCTION, **argument)
