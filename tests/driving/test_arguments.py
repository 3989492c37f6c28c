import numpy as np
import pytest

from latentvla_jax.driving.camera import Camera
from latentvla_jax.driving.scene import EgoState
from latentvla_jax.utils.errors import InputError

CAMERA_FIELDS = {"intrinsics": np.eye(3), "rotation": np.eye(3), "position": np.zeros(3), "width": 4, "height": 2}
MOUNTING = {"position": (0, 0, 1), "yaw": 0, "pitch": 0.1, "field_of_view": 1.5, "size": (4, 2)}


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("velocity", 3.0),
        ("velocity", "12"),
        ("velocity", (1, None)),
        ("acceleration", (0, 0, 0)),
        ("history", None),
        ("history", 1),
        ("history", (0, 0, 0)),
        ("history", [(0, 0, 0), (0, 0)]),
        ("history_velocities", [(0, 0, 0)]),
        ("command", 1),
    ],
)
def test_ego_state_names_argument_of_wrong_type(name, value):
    with pytest.raises(InputError, match=f"^`{name}` should be"):
        EgoState(**{"velocity": (1, 0)} | {name: value})


@pytest.mark.parametrize(("name", "value"), [("intrinsics", "K"), ("position", None), ("width", "4"), ("height", (2,))])
def test_camera_names_argument_of_wrong_type(name, value):
    with pytest.raises(InputError, match=f"^`{name}` should be"):
        Camera(**CAMERA_FIELDS | {name: value})


@pytest.mark.parametrize(("name", "value"), [("position", 1.5), ("yaw", "left"), ("field_of_view", 90), ("size", 4)])
def test_from_mounting_names_invalid_argument(name, value):
    with pytest.raises(InputError, match=f"^`{name}` should be"):
        Camera.from_mounting(**MOUNTING | {name: value})


def test_camera_accepts_lists():
    camera = Camera(**{name: np.asarray(value).tolist() for name, value in CAMERA_FIELDS.items()})
    np.testing.assert_allclose(camera.project(np.array([2.0, 4, 2]))[0], (1, 2))
