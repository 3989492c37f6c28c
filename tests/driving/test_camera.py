import json
import math

import numpy as np
import pytest

from latentvla_jax.driving.camera import Camera
from latentvla_jax.utils.errors import InputError


def make_camera(yaw=0.0, pitch=0.0):
    return Camera.from_mounting((0.0, 0.0, 2.0), yaw, pitch, math.pi / 2, (100, 50))


def test_project_preserves_left_and_down_directions():
    pixels, depth = make_camera().project(np.array([[10.0, 5.0, 0.0], [-10.0, 0.0, 2.0]]))
    np.testing.assert_allclose(pixels[0], [25, 35])
    np.testing.assert_allclose(depth, [10, -10])


def test_yaw_rotates_left_and_pitch_rotates_down():
    pixel, depth = make_camera(math.pi / 2, math.pi / 4).project(np.array([0.0, 2.0, 0.0]))
    np.testing.assert_allclose([*pixel, depth], [50, 25, math.sqrt(8)])


def test_resize_scales_each_axis():
    pixel, _ = make_camera().with_size(200, 25).project(np.array([10.0, 5.0, 0.0]))
    np.testing.assert_allclose(pixel, [50, 17.5])


def test_moved_camera_follows_vehicle_pose():
    pixel, depth = make_camera().with_ego_pose(np.array([3.0, 4.0, math.pi / 2])).project(np.array([-2.0, 14.0, 0.0]))
    np.testing.assert_allclose([*pixel, depth], [25, 35, 10])


def test_rays_project_to_pixel_centers():
    camera = make_camera(0.3, 0.2)
    pixel, depth = camera.project(camera.position + 7 * camera.compute_rays()[12, 34])
    np.testing.assert_allclose([*pixel, depth], [34.5, 12.5, 7])


def test_camera_round_trips_through_json():
    camera = Camera.from_mounting((1.0, 0.2, 1.5), 0.3, 0.1, 1.2, (640, 360))
    restored = Camera.from_json(json.loads(json.dumps(camera.to_json())))
    np.testing.assert_array_equal(restored.compute_rays(), camera.compute_rays())
    assert restored.position.tolist() == [1.0, 0.2, 1.5]


@pytest.mark.parametrize(
    "overrides",
    [{"width": 0}, {"height": 1.5}, {"position": None}, {"rotation": [[1] * 3] * 3}, {"intrinsics": [[0] * 3] * 3}],
)
def test_from_json_reports_invalid_field(overrides):
    with pytest.raises(InputError, match=next(iter(overrides))):
        Camera.from_json(Camera.from_mounting((0, 0, 1), 0, 0, 1, (64, 32)).to_json() | overrides)
