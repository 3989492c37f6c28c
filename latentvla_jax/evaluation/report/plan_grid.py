"""Draws a grid of scenes: the camera frame, a bird's-eye view, the predicted future frames and the reasoning."""

import textwrap
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
from etils import epath
from matplotlib.figure import Figure

from latentvla_jax.data.images import read_pixels
from latentvla_jax.driving.visualization import OVERLAY_COLORS
from latentvla_jax.evaluation.matching import EvalExample
from latentvla_jax.evaluation.report.writers import project_path, select_front_view
from latentvla_jax.inference.outputs import Plan
from latentvla_jax.utils.files import open_atomic_path

_PLAN_STYLES: dict[str, dict[str, Any]] = {
    "ground truth": {"color": OVERLAY_COLORS["truth"], "linewidth": 4, "alpha": 0.7},
    "plan": {"color": OVERLAY_COLORS["plan"], "linewidth": 1.5},
    "MLP head": {"color": "#f4a300", "linestyle": "--", "linewidth": 1.5},
}


def draw_plan_grid(path: epath.Path, examples: Sequence[EvalExample], plans: Sequence[Plan]) -> None:
    figure = Figure(figsize=(15, 2.2 * len(examples) + 0.4), layout="constrained")
    has_future = any(plan.future_frames for plan in plans)
    grid = figure.subplots(len(examples), 4, squeeze=False, width_ratios=(2, 1.3, 1 if has_future else 0.01, 2.2))
    for axes, example, plan in zip(grid, examples, plans, strict=True):
        _draw_plan_row(axes, example, plan)
    titles = ("Frame", "Bird's-eye view", "Predicted future" if has_future else "", "Prompt and reasoning")
    for axis, title in zip(grid[0], titles, strict=True):
        axis.set_title(title)
    grid[0, 1].legend(fontsize=7)
    with open_atomic_path(path) as temporary_path, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # An untrained model emits characters that the font lacks.
        figure.savefig(temporary_path, format="png", dpi=90)


def _draw_plan_row(axes: Sequence[Any], example: EvalExample, plan: Plan) -> None:
    frame_axis, bev_axis, future_axis, text_axis = axes
    (image,), camera = select_front_view(example.load_sample())
    pixels = read_pixels(image)
    frame_axis.imshow(pixels, interpolation="nearest")
    frame_axis.autoscale(False)
    head = None if plan.head_waypoints is plan.waypoints else plan.head_waypoints
    for label, path in zip(_PLAN_STYLES, (example.ground_truth, plan.waypoints, head), strict=True):
        if path is None:
            continue
        bev_axis.plot(path[:, 1], path[:, 0], label=label, marker=".", **_PLAN_STYLES[label])
        if camera:
            frame_axis.plot(
                *(project_path(path, camera.with_size(*pixels.shape[1::-1]))[0] - 0.5).T, **_PLAN_STYLES[label]
            )
    bev_axis.plot(0, 0, "k^")
    bev_axis.set_aspect("equal", adjustable="datalim")
    bev_axis.invert_xaxis()  # y points left.
    bev_axis.tick_params(labelsize=7)
    if plan.future_frames:
        padded_frames = [np.pad(frame, ((1, 1), (0, 0), (0, 0)), constant_values=255) for frame in plan.future_frames]
        future_axis.imshow(np.concatenate(padded_frames), interpolation="nearest")
    reasoning_by_source = {"Model": plan.reasoning, "Label": example.reasoning}
    paragraphs = [
        example.identity.prompt,
        *(f"{source}: {text}" for source, text in reasoning_by_source.items() if text),
    ]
    if plan.waypoints is None:
        paragraphs.append("The text plan could not be parsed.")
    text = "\n\n".join(textwrap.fill(paragraph, 70, max_lines=3) for paragraph in paragraphs)
    text_axis.text(0, 0.5, text, va="center", fontsize=9, parse_math=False)
    for axis in (frame_axis, future_axis, text_axis):
        axis.set_axis_off()
