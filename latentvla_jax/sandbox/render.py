"""Renders a scene's camera frames, depth maps and class labels."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from latentvla_jax.driving.camera import Camera
from latentvla_jax.driving.geometry import are_points_in_polygon, compute_box_corners, make_yaw_matrix
from latentvla_jax.driving.scene import Scene
from latentvla_jax.sandbox.shapes import (
    CLASSES,
    SKY_COLOR,
    Color,
    GroundPolygon,
    SolidBox,
    make_ground_polygons,
    make_solid_boxes,
)

_NEAR_PLANE = 0.2  # Meters.
# Small images are drawn at least this wide and then downsampled, which anti-aliases edges.
_MIN_CANVAS_WIDTH = 384

# For each axis of a box: the brightness, and the corner indices of the negative and the positive face.
_BOX_FACES = (
    (0.8, (0, 1, 3, 2), (4, 5, 7, 6)),
    (0.65, (0, 1, 5, 4), (2, 3, 7, 6)),
    (1.0, (0, 2, 6, 4), (1, 3, 7, 5)),
)

ProjectedPolygon = list[list[float]]  # Vertices in the homogeneous coordinates of `Camera.project_homogeneous`.


def rasterize_scene(camera: Camera, ground_polygons: list[GroundPolygon], solids: list[SolidBox]) -> np.ndarray:
    """Returns the uint8 image [height, width, 3] of `camera`: the ground first, then the boxes from far to near."""
    scale = math.ceil(_MIN_CANVAS_WIDTH / camera.width)
    camera = camera.with_size(camera.width * scale, camera.height * scale)
    canvas = Image.new("RGB", (camera.width, camera.height), SKY_COLOR)
    draw = ImageDraw.Draw(canvas)
    for outline, color in itertools.chain(_project_ground(camera, ground_polygons), _project_faces(camera, solids)):
        if pixels := _clip_to_near_plane(outline):
            draw.polygon(pixels, fill=color)
    return np.array(canvas.reduce(scale))


def _project_ground(camera: Camera, ground_polygons: list[GroundPolygon]) -> Iterator[tuple[ProjectedPolygon, Color]]:
    ground_points = np.concatenate([ground_polygon.polygon for ground_polygon in ground_polygons])
    vertices = iter(camera.project_homogeneous(np.column_stack([ground_points, np.zeros(len(ground_points))])).tolist())
    for ground_polygon in ground_polygons:
        yield list(itertools.islice(vertices, len(ground_polygon.polygon))), ground_polygon.color


def _project_faces(camera: Camera, solids: list[SolidBox]) -> Iterator[tuple[ProjectedPolygon, Color]]:
    if not solids:
        return
    boxes = np.array([solid.box for solid in solids])
    corners = camera.project_homogeneous(compute_box_corners(boxes)).tolist()
    to_camera = camera.position - boxes[:, :3]
    for index in (-np.square(to_camera).sum(axis=1)).argsort().tolist():
        for face, color in _iterate_visible_faces(solids[index], *to_camera[index].tolist()):
            yield [corners[index][corner] for corner in face], color


def _iterate_visible_faces(solid: SolidBox, x: float, y: float, z: float) -> Iterator[tuple[tuple[int, ...], Color]]:
    """Yields the corner indices and color of each face that is visible from (x, y, z), relative to the box center."""
    *size, heading = solid.box[3:].tolist()
    cos, sin = math.cos(heading), math.sin(heading)
    camera_position = cos * x + sin * y, cos * y - sin * x, z
    red, green, blue = solid.color
    for axis, (brightness, negative, positive) in enumerate(_BOX_FACES):
        shaded = int(red * brightness), int(green * brightness), int(blue * brightness)
        if camera_position[axis] > size[axis] / 2:
            yield positive, shaded
        elif camera_position[axis] < -size[axis] / 2:
            yield negative, solid.rear_lamp_color if axis == 0 and solid.rear_lamp_color else shaded


def _clip_to_near_plane(outline: ProjectedPolygon) -> list[float]:
    """Returns the flattened pixel coordinates of the part of `outline` that is beyond the near plane."""
    pixels: list[float] = []
    last_u, last_v, last_depth = outline[-1]
    for u, v, depth in outline:
        if (depth > _NEAR_PLANE) != (last_depth > _NEAR_PLANE):
            fraction = (_NEAR_PLANE - last_depth) / (depth - last_depth)
            pixels += (last_u + fraction * (u - last_u)) / _NEAR_PLANE, (last_v + fraction * (v - last_v)) / _NEAR_PLANE
        if depth > _NEAR_PLANE:
            pixels += u / depth, v / depth
        last_u, last_v, last_depth = u, v, depth
    return pixels


class PixelLabels(NamedTuple):
    """Exact labels, from one ray through the center of each pixel.

    Attributes:
        depth: float32 [..., height, width], meters along the optical axis; infinite for the sky.
        classes: uint8 [..., height, width], indices into `CLASSES`.
    """

    depth: np.ndarray
    classes: np.ndarray


def cast_label_rays(
    cameras: Sequence[Camera], ground_polygons: list[GroundPolygon], solids: Sequence[list[SolidBox]]
) -> PixelLabels:
    """Returns the stacked labels of `cameras`, which have one image size. `solids` has one list for each camera.

    For small images, a batch costs little more than a single image.
    """
    rays = np.stack([camera.compute_rays() for camera in cameras])
    depth = np.full(rays.shape[:3], np.inf)
    classes = np.full(rays.shape[:3], CLASSES.index("sky"), np.uint8)

    is_downward = rays[..., 2] < 0
    origins = np.array([camera.position for camera in cameras])[is_downward.nonzero()[0]]
    depth[is_downward] = -origins[:, 2] / rays[is_downward, 2]
    ground_points = origins[:, :2] + rays[is_downward, :2] * depth[is_downward, None]
    ground_classes = np.full(len(ground_points), CLASSES.index("verge"), np.uint8)
    for ground_polygon in ground_polygons:
        ground_classes[are_points_in_polygon(ground_points, ground_polygon.polygon)] = CLASSES.index(
            ground_polygon.category
        )
    classes[is_downward] = ground_classes

    for index, camera in enumerate(cameras):
        for solid in solids[index]:
            hit_depth = _intersect_box(camera.position, rays[index], solid.box)
            classes[index, hit_depth < depth[index]] = CLASSES.index(solid.category)
            depth[index] = np.minimum(depth[index], hit_depth)
    return PixelLabels(depth.astype(np.float32), classes)


def _intersect_box(origin: np.ndarray, rays: np.ndarray, box: np.ndarray) -> np.ndarray:
    """Returns the depth where `rays` [height, width, 3] from `origin` [3] enter `box` [7], or infinity for a miss."""
    rotation = make_yaw_matrix(box[6])
    local_origin = (origin - box[:3]) @ rotation
    directions = rotation.T @ rays.reshape(-1, 3).T
    # A ray parallel to a pair of faces intersects them at infinity, which the comparisons handle.
    with np.errstate(divide="ignore", invalid="ignore"):
        low = (-box[3:6] / 2 - local_origin)[:, None] / directions
        high = (box[3:6] / 2 - local_origin)[:, None] / directions
    entry_depth, exit_depth = np.minimum(low, high).max(axis=0), np.maximum(low, high).min(axis=0)
    return np.where((entry_depth > 0) & (entry_depth <= exit_depth), entry_depth, np.inf).reshape(rays.shape[:2])


def render(scene: Scene, camera: str = "front", time: float = 0.0, size: tuple[int, int] = (128, 64)) -> np.ndarray:
    """Returns the uint8 frame [height, width, 3] of `size` (width, height), from the ego's pose at `time`."""
    return rasterize_scene(
        scene.get_camera(camera, time, size), make_ground_polygons(scene), make_solid_boxes(scene, time)
    )


def render_labels(
    scene: Scene, camera: str = "front", time: float = 0.0, size: tuple[int, int] = (128, 64)
) -> PixelLabels:
    """Returns the exact depth and classes of the frame that `render` returns for the same arguments."""
    depth, classes = cast_label_rays(
        [scene.get_camera(camera, time, size)], make_ground_polygons(scene), [make_solid_boxes(scene, time)]
    )
    return PixelLabels(depth[0], classes[0])
