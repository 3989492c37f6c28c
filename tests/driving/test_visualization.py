import numpy as np
import pytest
from PIL import ImageColor

from latentvla_jax.driving.camera import Camera
from latentvla_jax.driving.visualization import (
    OVERLAY_COLORS,
    SCORE_THRESHOLD,
    CameraView,
    draw_bev,
    draw_on_camera,
    draw_perception,
)

CAMERA = Camera.from_mounting((0, 0, 1), yaw=0, pitch=0, field_of_view=np.pi / 2, size=(512, 256))
BLACK_IMAGE = np.zeros((128, 256, 3), np.uint8)


def find_color_bounds(image, name):
    """Returns the left, top, right and bottom of the pixels that have the color `name`."""
    rows, columns = np.nonzero((image == ImageColor.getrgb(OVERLAY_COLORS[name])).all(axis=-1))
    return columns.min(), rows.min(), columns.max(), rows.max()


def test_draw_on_camera_uses_pinhole_projection():
    image = draw_on_camera(BLACK_IMAGE, CAMERA, boxes=[[9, 0, 1, 2, 4, 2, 0]], true_boxes=[[-9, 0, 1, 2, 4, 2, 0]])
    assert image.shape == (256, 512, 3) and not BLACK_IMAGE.any()
    assert find_color_bounds(image, "boxes") == pytest.approx((256 - 64, 128 - 32, 256 + 64, 128 + 32), abs=1)
    assert len(np.unique(image.reshape(-1, 3), axis=0)) == 2  # The ground-truth box is behind the camera.


def test_draw_on_camera_clips_lines_and_skips_invalid_points():
    lanes = [[[-50, 1], [8, 1]], [[np.nan, 0], [5, 0]], [[-1e30, 1e30], [-5, 0]]]
    assert find_color_bounds(draw_on_camera(BLACK_IMAGE, CAMERA, lanes=lanes), "lanes") == pytest.approx(
        (128, 160, 224, 255), abs=1
    )


def test_draw_bev_has_forward_up_and_left_on_left():
    image = draw_bev(boxes=[[20, 10, 0, 6, 2, 1, np.pi / 2]], plan=[[5, 0], [10, 0]], true_plan=[[0, -1e6]])
    assert find_color_bounds(image, "boxes") == pytest.approx((190, 110, 250, 130), abs=2)
    assert find_color_bounds(image, "plan")[1] == pytest.approx(220, abs=4)
    assert find_color_bounds(image, "truth")[2] == 639


def test_draw_perception_applies_score_threshold_and_common_attention_scale():
    views = [
        CameraView("a", BLACK_IMAGE, CAMERA, np.array([[0, 0.4]])),
        CameraView("b", BLACK_IMAGE, None, np.array([[0.2], [0]])),
    ]
    box, low_score = [9, 0, 1, 2, 4, 2, 0], SCORE_THRESHOLD - 0.01
    images = draw_perception(
        views, boxes=[(box, SCORE_THRESHOLD), ([5, *box[1:]], low_score)], lanes=[([[0, 1], [9, 1]], low_score)]
    )
    assert list(images) == ["a", "bird's-eye view", "plan attention, a", "plan attention, b"]
    np.testing.assert_array_equal(images["a"], draw_on_camera(BLACK_IMAGE, CAMERA, [box]))
    corners = [image[::127, ::255, 0].tolist() for image in list(images.values())[2:]]
    assert corners == [[[0, 127], [0, 127]], [[63, 63], [0, 0]]]
