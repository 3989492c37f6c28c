"""The outputs that a caller can request from a planner, and the `Plan` that contains them."""

import contextlib
import dataclasses
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from latentvla_jax.data.batch import Arrays
from latentvla_jax.methods.capabilities import Box, Centerline
from latentvla_jax.utils.errors import check_ranges
from latentvla_jax.utils.type_checks import validate_fields

MAX_GENERATED_TOKENS = 32_768
MAX_SEED = 2**32 - 1
OUTPUT_DESCRIPTIONS = {
    "head": "a regression head's plan",
    "latents": "latent states",
    "perception": "perception",
    "answer": "a text answer",
    "reasoning": "reasoning",
    "future": "future frames",
}
"""Every output in the order of computation, with its description in error messages."""

TOKEN_LIMIT_OPTIONS = {"answer": "max_new_tokens", "reasoning": "max_explain_tokens", "future": "max_visual_tokens"}
"""The outputs that are generated token by token, each with the field of `OutputOptions` that limits its length."""


@dataclasses.dataclass(frozen=True)
class OutputOptions:
    """Selects the outputs to compute from one prefill, and limits their lengths.

    Attributes:
        answer: the generated text. It is the plan, or for a model that plans with its head, the reply to a question.
        head: the regression head's plan.
        reasoning, future: the two explanations.
        perception: the model's predictions about the scene.
        latents: the states of the latent tokens.
        max_new_tokens, max_explain_tokens: by default the model's `max_length`, so that only degenerate output is
            truncated. The default is 1,024 for a benchmark's trajectory without reasoning.
        max_visual_tokens: by default the length of the complete frames, or 2,560 for unconstrained decoding.
        free_visual_decoding: choose among all tokens, as the official code does, instead of following the grid's
            grammar. This also applies if `max_visual_tokens` is too small for complete frames.
        seed: seeds the PRNG key of a head that samples.
        profile: wait for the device after each step, so that `Plan.seconds` attributes the time exactly.
    """

    answer: bool = True
    head: bool = False
    reasoning: bool = False
    future: bool = False
    perception: bool = False
    latents: bool = False
    max_new_tokens: int | None = None
    max_explain_tokens: int | None = None
    max_visual_tokens: int | None = None
    free_visual_decoding: bool = False
    seed: int = 0
    profile: bool = False

    def __post_init__(self) -> None:
        validate_fields(self)
        limits = (name for name in TOKEN_LIMIT_OPTIONS.values() if getattr(self, name) is not None)
        check_ranges(self, dict.fromkeys(limits, (1, MAX_GENERATED_TOKENS)) | {"seed": (0, MAX_SEED)})

    @property
    def outputs(self) -> list[str]:
        return [name for name in OUTPUT_DESCRIPTIONS if getattr(self, name)]


class Confidence(NamedTuple):
    """Means over the answer's tokens, in nats."""

    entropy: float
    log_prob: float


@dataclasses.dataclass
class Plan:
    """The outputs for one scene. An output that was not requested is None.

    Attributes:
        waypoints: [points, dims], parsed from the answer including its prefix, or None if that is not a complete
            trajectory. They are the head's if the model plans with its head or no answer was requested.
        text: what the model generated after the answer prefix.
        answer: the text between the answer tags.
        head_waypoints: [points, dims], from the regression head.
        proposals: [proposals, points, dims], from a head that predicts several trajectories.
        proposal_scores: [proposals], if the head scores them. `head_waypoints` has the highest score.
        latents: float32 [latent tokens, hidden size].
        reasoning: from an auxiliary decoder, or what the model generated before its answer.
        perception: named arrays, which the method's documentation describes.
        boxes, lanes: the detected agents and lane centerlines, by descending score.
        future_text: the future frames as tokens.
        future_codes: the future frames as grids of codes, or None if the text is malformed.
        future_frames: uint8 [height, width, 3] images, from the model's codebook or the frame tokenizer. A frame with
            a malformed row is repaired, a truncated one is omitted, and `future_problems` reports both.
        future_frame_numbers: the number of each of those frames, from 1.
        tokens: the generated token ids of each output.
        passes: the number of decoder forward passes of each output.
        cut_off: the outputs that were truncated at their token limit.
        log_probs: the log-probability of each token of the answer.
        seconds: the duration of each step.
    """

    waypoints: np.ndarray | None = None
    text: str | None = None
    confidence: Confidence | None = None
    head_waypoints: np.ndarray | None = None
    reasoning: str | None = None
    future_text: str | None = None
    future_codes: list[np.ndarray] | None = None
    future_frames: list[np.ndarray] | None = None
    tokens: dict[str, list[int]] = dataclasses.field(default_factory=dict)
    passes: dict[str, int] = dataclasses.field(default_factory=dict)
    seconds: dict[str, float] = dataclasses.field(default_factory=dict)
    future_problems: list[str] = dataclasses.field(default_factory=list)
    future_frame_numbers: list[int] | None = None
    answer: str | None = None
    perception: Arrays | None = None
    log_probs: list[float] = dataclasses.field(default_factory=list)
    boxes: list[Box] | None = None
    lanes: list[Centerline] | None = None
    cut_off: list[str] = dataclasses.field(default_factory=list)
    latents: np.ndarray | None = None
    proposals: np.ndarray | None = None
    proposal_scores: np.ndarray | None = None


@contextlib.contextmanager
def record_duration(plans: Sequence[Plan], step: str) -> Iterator[None]:
    """Stores the duration of the block in `plan.seconds[step]` of every plan."""
    start_time = time.perf_counter()
    yield
    for plan in plans:
        plan.seconds[step] = time.perf_counter() - start_time
