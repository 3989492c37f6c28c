"""The plan report: one HTML page with the summary and the worst examples. It has no script and loads no other file."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from etils import epath

from latentvla_jax.data.images import read_pixels
from latentvla_jax.data.sample import ImageInput, Sample
from latentvla_jax.driving.pdm.scene import EGO_CORNERS
from latentvla_jax.driving.scene import prepend_origin
from latentvla_jax.evaluation.metrics import IMAGE_COORDINATE_RANGE
from latentvla_jax.evaluation.predictions import Prediction
from latentvla_jax.evaluation.report.writers import (
    MODEL_COLORS,
    NOMINAL_CAMERA,
    BEVBackground,
    encode_data_url,
    project_path,
    select_front_view,
    write_html,
)
from latentvla_jax.evaluation.scores import ModelScores, ScoredResults
from latentvla_jax.inference.frame_decoder import FrameDecoder, decode_frames, parse_future_text
from latentvla_jax.utils.errors import InputError

# A metric that is not listed is labeled with its name.
_METRIC_LABELS = {
    "pdms": "PDMS",
    "epdms": "EPDMS",
    "ade": "ADE ({unit})",
    "fde": "FDE ({unit})",
    "l2": "L2, mean of those times (m)",
    "collision": "collision rate, mean of 1 to 3 s",
    "l2_averaged": "L2 averaged, mean of those times (m)",
    **{f"l2_averaged_{seconds}s": f"L2 averaged up to {seconds} s (m)" for seconds in range(1, 4)},
    **{f"collision_{seconds}s": f"collision rate up to {seconds} s" for seconds in range(1, 4)},
    **{f"l2_{seconds}s": f"L2 at {seconds} s (m)" for seconds in range(1, 5)},
    "psnr": "PSNR (dB)",
    "psnr_decoded": "PSNR to the decoded ground truth (dB)",
    "latency": "latency (s)",
    "ade_head": "ADE of the MLP head ({unit})",
    "ade_constant_velocity": "ADE at constant velocity ({unit})",
    "ade_shuffled_frames": "ADE with shuffled frames ({unit})",
}
_FRAME_WIDTH, _FUTURE_WIDTH, _VISUALIZATION_WIDTH = 1024, 480, 640
_MIN_BEV_RADIUS, _MAX_BEV_RADIUS = 16.0, 150.0  # Meters from the center of the bird's-eye view to its edge.

PredictionDrawer = Callable[[int, Prediction], Mapping[str, np.ndarray]]
"""Takes an example index and a model's prediction for it, and returns additional images keyed by caption."""


def write_plan_page(
    path: epath.Path,
    scored: ScoredResults,
    summary: dict[str, Any],
    example_indices: Sequence[int],
    frame_decoder: FrameDecoder | None,
    draw_prediction: PredictionDrawer,
) -> None:
    """Writes the summary and the examples at `example_indices`. `frame_decoder` decodes future frames from codes."""

    def get_label(name: str) -> str:
        return _METRIC_LABELS[name].format(unit=summary["unit"]) if name in _METRIC_LABELS else name.replace("_", " ")

    model_summaries = [summary, *summary.get("compared", ())]
    styles = [f"model{index % len(MODEL_COLORS)}" for index in range(len(model_summaries))]
    baselines = {name: value for name, value in summary.items() if name.startswith("ade_")}
    write_html(
        path,
        "page.html",
        get_label=get_label,
        styles=styles,
        summary=summary,
        prefix_length=scored.protocol.prefix_length,
        scorer=scored.simulator.description if scored.simulator else {},
        model_summaries=model_summaries,
        metrics=list(dict.fromkeys(name for model in model_summaries for name in model["intervals"])),
        baselines=baselines | summary.get("others", {}),
        examples=[
            _build_example_context(scored, index, styles, frame_decoder, draw_prediction) for index in example_indices
        ],
    )


def _build_example_context(
    scored: ScoredResults,
    index: int,
    styles: Sequence[str],
    frame_decoder: FrameDecoder | None,
    draw_prediction: PredictionDrawer,
) -> dict[str, Any]:
    example, models = scored.examples[index], scored.models
    sample = example.load_sample()
    model_plans = zip(styles, (model.predictions[index].plan for model in models), strict=True)
    paths = [
        (style, plan[:, :2])
        for style, plan in [("ground-truth", example.ground_truth), *model_plans]
        if plan is not None
    ]
    background = scored.simulator.build_background(index) if scored.simulator else BEVBackground()
    future_urls, note = _encode_future_frames(sample.future_images, sample.future(), frame_decoder)
    return {
        "name": example.name,
        "location": example.identity.location,
        "has_ground_truth": example.ground_truth is not None,
        "label": example.reasoning,
        "prompt": example.identity.prompt,
        "future": future_urls,
        "note": note,
        "models": [_build_prediction_context(model, index, frame_decoder, draw_prediction) for model in models],
        "bev": None if scored.protocol.in_image_coordinates else _build_bev_context(paths, background),
        **_build_frame_context(sample, paths, scored.protocol.in_image_coordinates),
    }


def _build_prediction_context(
    model: ModelScores, index: int, frame_decoder: FrameDecoder | None, draw_prediction: PredictionDrawer
) -> dict[str, Any]:
    """Sub-scores of 1 are omitted, because they do not lower the simulated score."""
    prediction = model.predictions[index]
    scores = {
        name: values[index]
        for name, values in model.columns.items()
        if not name.startswith(("l2", "latency", "collision_"))
        and not np.isnan(values[index])
        and (values[index] != 1 or name not in model.sub_score_names)
    }
    future_text = prediction.read_future_text() if prediction.read_future_text else ""
    future_urls, note = _encode_future_frames(prediction.future_images, future_text, frame_decoder)
    visualizations = [
        (caption, encode_data_url(pixels, _VISUALIZATION_WIDTH), pixels.shape[1])
        for caption, pixels in draw_prediction(index, prediction).items()
    ]
    return {
        "name": model.name,
        "prediction": prediction,
        "scores": scores,
        "future": future_urls,
        "note": note,
        "visualizations": visualizations,
    }


def _encode_future_frames(
    images: Iterable[ImageInput], text: str, frame_decoder: FrameDecoder | None
) -> tuple[list[str], str]:
    """Returns data URLs of `images` if they are readable, or else of the codes in `text`, and any error messages."""
    grids, errors = parse_future_text(text, frame_decoder)
    try:
        frames = list(map(read_pixels, images))
    except InputError as error:
        frames, errors = [], [*errors, str(error)]
    if grids and not frames:
        if frame_decoder:
            frames = decode_frames(frame_decoder, list(grids.values()))
        else:
            errors.append("The future frames are codes. Pass --frame_tokenizer to decode them.")
    return [encode_data_url(frame, _FUTURE_WIDTH) for frame in frames], " ".join(errors)


def _build_frame_context(sample: Sample, paths: Sequence[tuple[str, np.ndarray]], in_image: bool) -> dict[str, Any]:
    """Paths in image coordinates are drawn even if the image is unreadable."""
    url, note, (width, height) = "", "", (NOMINAL_CAMERA.width, NOMINAL_CAMERA.height)
    images, calibration = select_front_view(sample)
    try:
        for image in images:
            pixels = read_pixels(image)
            url, (height, width) = encode_data_url(pixels, _FRAME_WIDTH), pixels.shape[:2]
    except InputError as error:
        note = f"No frame: {error}"
    if in_image:
        scaled = [(style, path * (width, height) / IMAGE_COORDINATE_RANGE) for style, path in paths]
        lines = [(style, path, path) for style, path in scaled]
    elif url:
        camera = (calibration or NOMINAL_CAMERA).with_size(width, height)
        lines = [(style, *project_path(path, camera)) for style, path in paths]
        note = "" if calibration else "No camera calibration: projected with NAVSIM's nominal front camera."
    else:
        return {"no_frame": note}
    return {"frame": {"url": url, "width": width, "height": height, "note": note, "lines": lines}}


def _build_bev_context(paths: Sequence[tuple[str, np.ndarray]], background: BEVBackground) -> dict[str, Any]:
    """Returns a square window around the ego vehicle and `paths`, and the shapes that intersect it."""
    points = np.clip(np.concatenate([EGO_CORNERS, *(path for _, path in paths)]), -_MAX_BEV_RADIUS, _MAX_BEV_RADIUS)
    center = (points.min(axis=0) + points.max(axis=0)) / 2
    radius = max(_MIN_BEV_RADIUS, 0.5 * np.ptp(points, axis=0).max() + 6)
    low, high = center - radius, center + radius

    def is_visible(shape: np.ndarray) -> bool:
        return len(shape) > 0 and bool((shape.max(axis=0) > low).all() and (shape.min(axis=0) < high).all())

    xs, ys = (10 * np.arange(np.ceil(start / 10), end / 10) for start, end in zip(low, high, strict=True))
    return {
        "window": np.round([-high[1], -high[0], 2 * radius, 2 * radius], 2).tolist(),
        "grid": [[(x, low[1]), (x, high[1])] for x in xs] + [[(low[0], y), (high[0], y)] for y in ys],
        "roads": [rings for rings in background.roads if is_visible(rings[0])],
        "routes": list(filter(is_visible, background.routes)),
        "boxes": list(filter(is_visible, background.boxes)),
        "agent_paths": list(filter(is_visible, background.agent_paths)),
        "ego": EGO_CORNERS,
        "lines": [(style, prepend_origin(path), path) for style, path in paths],
    }
