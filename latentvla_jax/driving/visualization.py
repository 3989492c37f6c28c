"""Draws boxes, lanes and plans on a camera image or in a bird's-eye view (BEV).

Boxes are [n, 7], lanes [n, points, 2 or 3] and plans [steps, 2 or 3], all in the ego frame. Ground truth is blue.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image, ImageDraw

from latentvla_jax.driving.camera import Camera
from latentvla_jax.driving.geometry import compute_box_corners
from latentvla_jax.driving.scene import EGO_FRONT, EGO_REAR, EGO_WIDTH, prepend_origin

OVERLAY_COLORS = {"truth": "#00b4d8", "boxes": "#f4a300", "lanes": "#2a9d3f", "plan": "#e63946"}
NEAR_PLANE_DISTANCE = 0.5  # Meters from the camera. Closer ground points are far below the image.
SCORE_THRESHOLD = 0.35  # With the focal loss, a detection with this score is correct about one time in three.
BEV_CAPTION = "bird's-eye view"

_ATTENTION_COLOR = np.array([255, 235, 60])
_MIN_IMAGE_WIDTH, _BEV_SIZE = 512, 640
_GRID_SPACING = 10
_EGO_BOX = ((EGO_FRONT - EGO_REAR) / 2, 0, 0, EGO_FRONT + EGO_REAR, EGO_WIDTH, 0, 0)
# Corners whose indices differ in one bit share an edge. The last two segments are the diagonals of the front face.
_BOX_EDGES = [*((a, a | bit) for a in range(8) for bit in (1, 2, 4) if not a & bit), (4, 7), (5, 6)]


class CameraView(NamedTuple):
    """A view: uint8 `pixels` [height, width, 3], and the plan's `attention` weights [rows, columns] in them."""

    name: str
    pixels: np.ndarray
    camera: Camera | None = None
    attention: np.ndarray | None = None


def draw_perception(
    views: Sequence[CameraView],
    *,
    boxes: Iterable[tuple[ArrayLike, float]] = (),
    lanes: Iterable[tuple[ArrayLike, float]] = (),
    plan: ArrayLike | None = None,
    true_boxes: ArrayLike = (),
    true_lanes: Iterable[ArrayLike] = (),
    true_plan: ArrayLike | None = None,
    max_range: float = 32.0,
) -> dict[str, np.ndarray]:
    """Returns images by caption: each view with a camera, the BEV, and the attention of each view on a common scale.

    `boxes` and `lanes` are (geometry, score) pairs. Those with a score of at least `SCORE_THRESHOLD` are drawn.
    """
    selected_boxes, selected_lanes = (
        [shape for shape, score in scored if score >= SCORE_THRESHOLD] for scored in (boxes, lanes)
    )
    shapes = np.array(selected_boxes), selected_lanes, plan, true_boxes
    images = {view.name: draw_on_camera(view.pixels, view.camera, *shapes) for view in views if view.camera}
    images[BEV_CAPTION] = draw_bev(*shapes, true_lanes, true_plan, max_range)
    attention_maps = [(view, view.attention) for view in views if view.attention is not None]
    max_weight = max((float(weights.max()) for _, weights in attention_maps), default=0) or 1
    return images | {
        f"plan attention, {view.name}": _overlay_attention(view.pixels, weights / max_weight)
        for view, weights in attention_maps
    }


def _overlay_attention(pixels: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Returns `pixels` dimmed, and highlighted in proportion to `weights` [rows, columns], which are in [0, 1]."""
    cells = Image.fromarray(weights.astype(np.float32))
    intensity = np.asarray(cells.resize((pixels.shape[1], pixels.shape[0]), Image.Resampling.NEAREST))[..., None]
    return (pixels * (0.45 + 0.05 * intensity) + _ATTENTION_COLOR * 0.5 * intensity).astype(np.uint8)


def draw_on_camera(
    pixels: np.ndarray | Image.Image,
    camera: Camera,
    boxes: ArrayLike = (),
    lanes: Iterable[ArrayLike] = (),
    plan: ArrayLike | None = None,
    true_boxes: ArrayLike = (),
) -> np.ndarray:
    """Draws on a copy of `pixels`, upscaled by an integer factor to a width of at least 512. Returns uint8 RGB."""
    image = (Image.fromarray(pixels) if isinstance(pixels, np.ndarray) else pixels).convert("RGB")
    factor = math.ceil(_MIN_IMAGE_WIDTH / image.width)
    image = image.resize((factor * image.width, factor * image.height), Image.Resampling.NEAREST)
    canvas = _Canvas(image, camera.with_size(*image.size).project_homogeneous)
    canvas.draw_segments(_split_polylines(lanes), OVERLAY_COLORS["lanes"])
    canvas.draw_segments(_compute_corners(true_boxes)[:, _BOX_EDGES], OVERLAY_COLORS["truth"])
    canvas.draw_segments(_compute_corners(boxes)[:, _BOX_EDGES], OVERLAY_COLORS["boxes"])
    canvas.draw_plan(plan, OVERLAY_COLORS["plan"], 2)
    return np.array(image)


def draw_bev(
    boxes: ArrayLike = (),
    lanes: Iterable[ArrayLike] = (),
    plan: ArrayLike | None = None,
    true_boxes: ArrayLike = (),
    true_lanes: Iterable[ArrayLike] = (),
    true_plan: ArrayLike | None = None,
    max_range: float = 32.0,
) -> np.ndarray:
    """Returns a uint8 BEV [640, 640, 3] with a 10 m grid, extending `max_range` meters from the ego. Forward is up."""

    def project_homogeneous(points: np.ndarray) -> np.ndarray:
        pixels = (1 - points[..., 1::-1] / max_range) * _BEV_SIZE / 2
        return np.concatenate([pixels, np.ones_like(pixels[..., :1])], axis=-1)

    image = Image.new("RGB", (_BEV_SIZE, _BEV_SIZE), "#f7f8f5")
    canvas = _Canvas(image, project_homogeneous)
    ticks = _GRID_SPACING * np.arange(-(max_range // _GRID_SPACING), max_range // _GRID_SPACING + 1)
    grid = np.array([[(tick, -max_range), (tick, max_range)] for tick in ticks])
    canvas.draw_segments(_split_polylines([*grid, *grid[..., ::-1]]), "#dfe2dc")
    canvas.draw_segments(_split_polylines(true_lanes), "#b5e4ee", 4)
    canvas.draw_segments(_split_polylines(lanes), OVERLAY_COLORS["lanes"], 2)
    canvas.draw_segments(_compute_footprints(true_boxes), OVERLAY_COLORS["truth"], 3)
    canvas.draw_segments(_compute_footprints(boxes), OVERLAY_COLORS["boxes"], 2)
    canvas.draw_segments(_compute_footprints(_EGO_BOX), "black", 2)
    canvas.draw_plan(true_plan, OVERLAY_COLORS["truth"], 4)
    canvas.draw_plan(plan, OVERLAY_COLORS["plan"], 2)
    return np.array(image)


class _Canvas:
    """Draws ego-frame points [..., 3], which `project_homogeneous` maps to (column * depth, row * depth, depth)."""

    def __init__(self, image: Image.Image, project_homogeneous: Callable[[np.ndarray], np.ndarray]) -> None:
        self.draw, self.project, self.size = ImageDraw.Draw(image), project_homogeneous, image.size
        self.line_width = max(1, round(image.width / _MIN_IMAGE_WIDTH))

    def draw_segments(self, segments: np.ndarray, color: str, width_factor: int = 1) -> None:
        for endpoints in self._clip_segments(segments):
            self.draw.line(endpoints.ravel().tolist(), color, width_factor * self.line_width)

    def draw_plan(self, waypoints: ArrayLike | None, color: str, width_factor: int) -> None:
        if waypoints is None:
            return
        steps = _split_polylines([prepend_origin(np.asarray(waypoints, float))])
        self.draw_segments(steps, color, width_factor)
        for dot, _ in self._clip_segments(steps[:, [1, 1]]):
            self.draw.circle(dot.tolist(), (width_factor + 1) * self.line_width, color)

    def _clip_segments(self, segments: np.ndarray) -> np.ndarray:
        """Returns the pixel endpoints [n, 2, 2] of `segments` [..., 2, 3], clipped to the view frustum."""
        segments = segments.reshape(-1, 2, 3)
        endpoints = self.project(segments[np.isfinite(segments).all(axis=(1, 2))])
        width, height = self.size
        bounds = [
            ((0, 0, 1), NEAR_PLANE_DISTANCE),
            ((1, 0, 0), 0),
            ((0, 1, 0), 0),
            ((-1, 0, width), 0),
            ((0, -1, height), 0),
        ]
        for normal, threshold in bounds:
            margins = endpoints @ normal - threshold
            endpoints, margins = (values[margins.max(axis=1) >= 0] for values in (endpoints, margins))
            fraction = np.divide(margins, margins - margins[:, ::-1], out=np.zeros_like(margins), where=margins < 0)
            endpoints = endpoints + fraction[..., None] * (endpoints[:, ::-1] - endpoints)
        # Pillow's integer coordinates are pixel centers. Clipping again removes the rounding error of distant
        # endpoints.
        return np.clip(endpoints[..., :2] / np.maximum(endpoints[..., 2:], NEAR_PLANE_DISTANCE), 0, self.size) - 0.5


def _compute_corners(boxes: ArrayLike) -> np.ndarray:
    return compute_box_corners(np.asarray(boxes, float).reshape(-1, 7))


def _compute_footprints(boxes: ArrayLike) -> np.ndarray:
    """Returns segments [n, 5, 2, 3]: the outline of each box, and a line from its center to its front."""
    base = _compute_corners(boxes)[:, ::2]
    heading_segment = np.stack([base.mean(axis=1), base[:, 2:].mean(axis=1)], axis=1)
    return np.concatenate([base[:, [(0, 1), (1, 3), (3, 2), (2, 0)]], heading_segment[:, None]], axis=1)


def _split_polylines(lines: Iterable[ArrayLike]) -> np.ndarray:
    """Returns the segments [n, 2, 3] of polylines. Points without a z coordinate are at z = 0."""
    segments = [np.zeros((0, 2, 3))]
    for line in lines:
        points = np.pad(np.asarray(line, float), ((0, 0), (0, 1)))[:, :3]
        segments.append(np.stack([points[:-1], points[1:]], axis=1))
    return np.concatenate(segments)
