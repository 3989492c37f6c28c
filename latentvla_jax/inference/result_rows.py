"""Builds the rows of a result file, with the keys of the official OneVL code."""

import dataclasses
import json
import math
from typing import Any

import numpy as np

from latentvla_jax.data.rows import parse_ground_truth
from latentvla_jax.data.sample import Sample
from latentvla_jax.inference.outputs import Plan
from latentvla_jax.inference.result_writer import ResultRow
from latentvla_jax.tokenization.prompts import IMAGE_TAG
from latentvla_jax.tokenization.trajectory import parse_waypoints
from latentvla_jax.utils.errors import InputError


@dataclasses.dataclass(frozen=True)
class AnswerPrefix:
    """`text`, then the first `waypoint_count` ground-truth waypoints. With waypoints, `text` defaults to "["."""

    text: str | None = None
    waypoint_count: int = 0

    def __post_init__(self) -> None:
        if self.waypoint_count < 0:
            raise InputError(f"--prefix_k should be at least 0, not {self.waypoint_count}.")

    @property
    def example(self) -> str:
        """A prefix of the same form as every row's, for validation."""
        return "[0" if self.waypoint_count else self.text or ""

    def format_for_sample(self, sample: Sample) -> str:
        if not self.waypoint_count:
            return self.text or ""
        waypoints = parse_waypoints(sample.answer)
        if waypoints is None or len(waypoints) < self.waypoint_count:
            raise InputError(
                f"prefix_k needs {self.waypoint_count} ground-truth waypoints in `GT` or the assistant's turn."
            )
        points = [
            [int(x) if x.is_integer() else x for x in point] for point in waypoints[: self.waypoint_count].tolist()
        ]
        return ("[" if self.text is None else self.text) + " ".join(f"{json.dumps(point)}," for point in points)


def serialize_input(row: dict[str, Any], index: int, sample: Sample | None) -> ResultRow:
    """Returns the keys that depend only on the input row: its id (by default `index`), token, prompt and label."""
    row_id = next((row[key] for key in ("id", "token", "idx") if row.get(key) is not None), index)
    identifiers = {"id": row_id} | ({"token": row["token"]} if "token" in row else {})
    if sample is None:
        return identifiers | {"messages": [], "GT": ""}
    content = [{"type": "image", "image": str(image)} for image in sample.images]
    content.append({"type": "text", "text": sample.prompt.replace(IMAGE_TAG, "")})
    label = parse_ground_truth(row) if isinstance(row.get("GT"), str | list) else row.get("GT") or ""
    return identifiers | {"messages": [{"role": "user", "content": content}], "GT": label}


def serialize_plan(plan: Plan) -> ResultRow:
    seconds = plan.seconds
    forward_latency = seconds["vision"] + seconds["prefill"]
    result: ResultRow = {
        "output_text": plan.text or "",
        "waypoints": None if plan.waypoints is None else plan.waypoints.tolist(),
        "latency": forward_latency + seconds.get("answer", 0),
        "forward_latency": forward_latency,
    }
    if plan.confidence:
        entropy, log_prob = plan.confidence
        result |= {"avg_entropy": entropy, "avg_log_prob": log_prob, "seq_confidence": math.exp(log_prob)}
    if plan.head_waypoints is not None:
        result |= {"float_pred": plan.head_waypoints.tolist(), "float_head_latency": seconds["head"]}
    proposals = {"proposals": plan.proposals, "proposal_scores": plan.proposal_scores}
    result |= {key: array.tolist() for key, array in proposals.items() if array is not None}
    detections = {"boxes": plan.boxes, "lanes": plan.lanes}
    result |= {key: list(map(_serialize_detection, items)) for key, items in detections.items() if items is not None}
    if (attention := (plan.perception or {}).get("attention")) is not None:
        weights = attention.astype(float)
        result["attention"] = (weights / (weights.max() or 1)).round(2).tolist()
    optional = {"decoder_explain": plan.reasoning, "visual_decoder_explain": plan.future_text, "cut_off": plan.cut_off}
    return result | {key: value for key, value in optional.items() if value}


def _serialize_detection(detection: Any) -> dict[str, Any]:
    """Returns a box or a lane as JSON, rounded to 0.1 mm."""
    fields = detection._asdict().items()
    return {key: x.astype(float).round(4).tolist() if isinstance(x, np.ndarray) else x for key, x in fields}


def serialize_error(error: InputError) -> ResultRow:
    return {"output_text": "", "waypoints": None, "latency": None, "error": str(error)}
