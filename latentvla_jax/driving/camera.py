"""A calibrated pinhole camera."""

import dataclasses
import math
from typing import Any

import numpy as np

from latentvla_jax.driving.geometry import make_yaw_matrix
from latentvla_jax.utils.arguments import to_numeric_array
from latentvla_jax.utils.errors import InputError

_FIELD_SHAPES = {"intrinsics": (3, 3), "rotation": (3, 3), "position": (3,), "width": (), "height": ()}


@dataclasses.dataclass(frozen=True, eq=False)
class Camera:
    """A pinhole camera with x right, y down and z forward. Pixel (column, row) is the unit square from that corner.

    Attributes:
        intrinsics: [3, 3].
        rotation: [3, 3], from camera axes to ego axes.
        position: [3], in the ego frame.
    """

    intrinsics: np.ndarray
    rotation: np.ndarray
    position: np.ndarray
    width: int
    height: int

    def __post_init__(self) -> None:
        for name in ("intrinsics", "rotation", "position"):
            description = f"an array of {'x'.join(map(str, _FIELD_SHAPES[name]))} numbers"
            object.__setattr__(self, name, to_numeric_array(name, getattr(self, name), description))
        for name in ("width", "height"):
            to_numeric_array(name, getattr(self, name), "a number of pixels", ())

    @classmethod
    def from_mounting(
        cls,
        position: tuple[float, float, float],
        yaw: float,
        pitch: float,
        field_of_view: float,
        size: tuple[int, int],
    ) -> "Camera":
        """Returns a camera rotated left by `yaw` and down by `pitch`, with a horizontal `field_of_view` (radians)."""
        to_numeric_array("position", position, "3 numbers (x, y, z)", (3,))
        for name, angle in {"yaw": yaw, "pitch": pitch, "field_of_view": field_of_view}.items():
            if not abs(to_numeric_array(name, angle, "an angle in radians", ())) <= math.tau:
                raise InputError(f"`{name}` should be in radians, got {angle}. It is probably in degrees.")
        if not 0 < field_of_view < math.pi:
            raise InputError(f"`field_of_view` should be between 0 and pi radians, got {field_of_view}.")
        width, height = to_numeric_array("size", size, "(width, height) in pixels", (2,)).tolist()
        focal = width / 2 / math.tan(field_of_view / 2)
        intrinsics = np.array([[focal, 0.0, width / 2], [0.0, focal, height / 2], [0.0, 0.0, 1.0]])
        cos, sin = math.cos(pitch), math.sin(pitch)
        pitched = np.array([[0.0, -sin, cos], [-1.0, 0.0, 0.0], [0.0, -cos, -sin]])
        return cls(intrinsics, make_yaw_matrix(yaw) @ pitched, np.array(position, float), width, height)

    def to_json(self) -> dict[str, Any]:
        return {name: np.asarray(value).tolist() for name, value in vars(self).items()}

    @classmethod
    def from_json(cls, fields: Any) -> "Camera":
        """Returns the inverse of `to_json`. Raises `InputError` if `fields` is not a valid camera."""
        if not isinstance(fields, dict):
            raise InputError(f"`camera` must be an object with {', '.join(_FIELD_SHAPES)}.")
        intrinsics, rotation, position, width, height = (
            _parse_camera_field(fields, *field) for field in _FIELD_SHAPES.items()
        )
        if min(width, height) < 1 or width % 1 or height % 1:
            raise InputError(f"Camera `width` and `height` must be positive integers, got {width:g} and {height:g}.")
        if min(intrinsics[0, 0], intrinsics[1, 1]) <= 0:
            raise InputError("Camera `intrinsics` must have positive focal lengths.")
        if np.abs(rotation).max() > 2 or not np.allclose(rotation @ rotation.T, np.eye(3), atol=1e-2):
            raise InputError("Camera `rotation` is not a rotation matrix.")
        return cls(intrinsics, rotation, position, int(width), int(height))

    def check_calibration(self) -> None:
        """Raises InputError if `from_json` would reject this camera. The constructor checks only types."""
        self.from_json(self.to_json())

    def with_size(self, width: int, height: int) -> "Camera":
        """Returns the camera for the same image scaled to `width` x `height`."""
        if width < 1 or height < 1:
            raise ValueError(f"Image size must be positive, got {width}x{height}.")
        scale = np.array([[width / self.width], [height / self.height], [1.0]])
        return Camera(self.intrinsics * scale, self.rotation, self.position, width, height)

    def with_ego_pose(self, pose: np.ndarray) -> "Camera":
        """Returns this camera after the vehicle has moved to `pose` [3], in the original ego frame."""
        yaw_rotation = make_yaw_matrix(pose[2])
        position = yaw_rotation @ self.position + (pose[0], pose[1], 0.0)
        return Camera(self.intrinsics, yaw_rotation @ self.rotation, position, self.width, self.height)

    def project_homogeneous(self, points: np.ndarray) -> np.ndarray:
        """Returns (column * depth, row * depth, depth) [..., 3] for ego-frame `points` [..., 3]."""
        return (points - self.position) @ (self.rotation @ self.intrinsics.T)

    def project(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the pixels (column, row) [..., 2] and depths along the optical axis [...] of `points` [..., 3].

        Points that are not in front of the camera have a depth <= 0, and their pixels are undefined.
        """
        homogeneous = self.project_homogeneous(points)
        depth = homogeneous[..., 2:]
        return homogeneous[..., :2] / np.where(depth == 0, 1.0, depth), depth[..., 0]

    def compute_rays(self) -> np.ndarray:
        """Returns the ego-frame ray directions [height, width, 3] through the pixel centers, scaled to unit depth."""
        columns, rows = np.meshgrid(np.arange(self.width) + 0.5, np.arange(self.height) + 0.5)
        pixels = np.stack([columns, rows, np.ones_like(rows)], axis=-1)
        return pixels @ (self.rotation @ np.linalg.inv(self.intrinsics)).T


def _parse_camera_field(fields: dict[str, Any], name: str, shape: tuple[int, ...]) -> np.ndarray:
    field_error = InputError(f"Camera `{name}` must be {'x'.join(map(str, shape)) or 1} finite number(s).")
    try:
        values = np.array(fields.get(name), float)
    except (TypeError, ValueError, OverflowError) as error:
        raise field_error from error
    if values.shape != shape or not np.isfinite(values).all():
        raise field_error
    return values
