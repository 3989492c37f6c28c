"""Writes CSV and HTML files, and prepares the images that a report embeds."""

import base64
import csv
import dataclasses
import io
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jinja2
import numpy as np
from etils import epath
from PIL import Image

from latentvla_jax.data.sample import ImageInput, Sample
from latentvla_jax.driving.camera import Camera
from latentvla_jax.driving.scene import prepend_origin
from latentvla_jax.driving.visualization import NEAR_PLANE_DISTANCE
from latentvla_jax.utils.files import write_atomically

REPORT_FILENAME = "index.html"
REPORT_GENERATOR = "latentvla evaluate"
COMMON_CSV_COLUMNS = ("id", "token", "image", "results", "failed")
MODEL_COLORS = ("#e63946", "#f4a300", "#8e44ad", "#2a9d3f", "#e056b8", "#8c564b")

_MAX_PAGE_TEXT_LENGTH = 3000


def write_csv(path: epath.Path, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Writes `rows`, each of which has the `COMMON_CSV_COLUMNS` and then the columns in `header`."""
    buffer = io.StringIO()
    csv.writer(buffer).writerows(map(_format_cell, row) for row in ([*COMMON_CSV_COLUMNS, *header], *rows))
    write_atomically(path, buffer.getvalue().encode(errors="replace"))  # JSON text may contain lone surrogates.


def write_html(path: epath.Path, template: str, **context: Any) -> None:
    """Renders the Jinja template named `template` in this package to `path`."""
    loader = jinja2.PackageLoader("latentvla_jax.evaluation.report", "")
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {
        "points": lambda points: " ".join(f"{x:.2f},{y:.2f}" for x, y in points),
        "truncate_text": lambda text: (
            text if len(text) <= _MAX_PAGE_TEXT_LENGTH else text[:_MAX_PAGE_TEXT_LENGTH] + " …"
        ),
    }
    page = environment.get_template(template).render(generator=REPORT_GENERATOR, colors=MODEL_COLORS, **context)
    write_atomically(path, page.strip().encode("ascii", "xmlcharrefreplace"))


def _format_cell(value: Any) -> Any:
    """Returns NaN as an empty cell, and prefixes an apostrophe to text that a spreadsheet would run as a formula."""
    if isinstance(value, str):
        is_formula = value.lstrip().startswith(("=", "+", "-", "@", "\0")) or value.startswith(("\t", "\r"))
        return f"'{value}" if is_formula else value
    return "" if np.isnan(value) else value


# nuPlan's front camera. The calibration varies slightly between vehicles, and lens distortion is ignored.
NOMINAL_CAMERA = dataclasses.replace(
    Camera.from_mounting((1.66, -0.01, 1.49), yaw=0.0, pitch=0.023, field_of_view=1.0, size=(1920, 1080)),
    intrinsics=np.array([[1545.0, 0.0, 960.0], [0.0, 1545.0, 560.0], [0.0, 0.0, 1.0]]),
)

_POINTS_PER_SEGMENT = 16


class BEVBackground(NamedTuple):
    """The shapes behind the plans in a bird's-eye view, as points [n, 2] in the ego frame.

    Attributes:
        roads: for each polygon, its exterior ring and then its holes.
        boxes: the agents' corners at time 0.
        agent_paths: the future positions of the agents' centers.
    """

    roads: Sequence[Sequence[np.ndarray]] = ()
    routes: Sequence[np.ndarray] = ()
    boxes: Sequence[np.ndarray] = ()
    agent_paths: Sequence[np.ndarray] = ()


def select_front_view(sample: Sample) -> tuple[Sequence[ImageInput], Camera | None]:
    """Returns the most forward-facing image (the last if tied) in a list, empty if there is none, and its camera."""
    if views := list(zip(sample.images, sample.cameras, strict=False)):
        image, camera = max(reversed(views), key=lambda view: view[1].rotation[0, 2])
        return [image], camera
    front_index = sample.front_index
    is_last_image = front_index == len(sample.images) - 1  # `sample.camera` is the last image's calibration.
    return sample.images[front_index : front_index + 1], sample.camera if is_last_image else None


def encode_data_url(pixels: np.ndarray, max_width: int) -> str:
    """Returns `pixels` as a JPEG data URL, or as lossless PNG for a small image, which the page enlarges."""
    image, file = Image.fromarray(pixels), io.BytesIO()
    image_format = "png" if image.width <= 256 else "jpeg"
    image.thumbnail((max_width, max_width))
    image.save(file, image_format, quality=80)
    return f"data:image/{image_format};base64,{base64.b64encode(file.getvalue()).decode()}"


def project_path(waypoints: np.ndarray, camera: Camera) -> tuple[np.ndarray, np.ndarray]:
    """Returns the pixels [n, 2] of the interpolated path and of the waypoints, where they are in front of `camera`."""
    path = prepend_origin(waypoints)
    steps = np.arange(_POINTS_PER_SEGMENT * len(waypoints) + 1) / _POINTS_PER_SEGMENT
    ground_points = np.stack([*(np.interp(steps, np.arange(len(path)), axis) for axis in path.T), 0 * steps], axis=1)
    pixels, depth = camera.project(ground_points)
    is_in_front = depth > NEAR_PLANE_DISTANCE
    return pixels[is_in_front], pixels[is_in_front & (steps % 1 == 0)]
