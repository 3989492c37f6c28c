"""Trajectory encodings, which serialize waypoints as tokens. Every method that plans in text supports each of them."""

import collections
import dataclasses
import itertools
from collections.abc import Iterable, Mapping

import numpy as np

from latentvla_jax.tokenization.motion_primitives import (
    ORIGIN_POSE,
    MotionTokenFormat,
    MotionVocabulary,
    append_headings,
    cluster_steps,
    compute_path_headings,
    compute_relative_steps,
    wrap_angles,
)
from latentvla_jax.tokenization.prompts import NAVSIM_INSTRUCTION, rewrite_history
from latentvla_jax.tokenization.trajectory import parse_waypoints
from latentvla_jax.utils.errors import InputError, check_ranges, make_unknown_name_error

HEADING_MODES = ("path", "primitives", "residual")

_SETTING_MAXIMUMS = {"primitives": 65_536, "top_k": 256, "decimals": 4, "trajectories": 1_000_000}
_MAX_RADIUS = 10.0  # Meters.
_MAX_STEP_LENGTH = 100.0  # Meters.
_PAPER_STEP_COUNT = 120_000  # The number of steps for which LECDrive chose its density floor.
_MOTION_INSTRUCTION = "Write the next 8 steps, 0.5 s apart, as a list of motion tokens in <answer></answer>."


@dataclasses.dataclass(frozen=True)
class EncodingSettings:
    """`trajectory_encoding` is a key of `TRAJECTORY_ENCODINGS`. Only "motion" reads the rest: see docs/motion.md."""

    trajectory_encoding: str = "digits"
    motion_primitives: int = 2048
    motion_radius: float = 0.05
    motion_density_floor: int = 20
    motion_trajectories: int = _PAPER_STEP_COUNT // 8
    motion_top_k: int = 10
    motion_offsets: bool = True
    motion_decimals: int = 2
    motion_headings: str = "path"
    motion_history: bool = True


class DigitEncoding:
    """Waypoints as digits, exactly as in the data. `tokens` are the tokens that an encoding adds to the vocabulary."""

    tokens: tuple[str, ...] = ()

    def __init__(self, settings: EncodingSettings, assets: Mapping[str, np.ndarray]) -> None:
        pass

    @classmethod
    def compute_assets(cls, settings: EncodingSettings, answers: Iterable[str]) -> dict[str, np.ndarray]:
        """Returns the encoding's assets. `answers` yields all training answers, and reads them lazily."""
        return {}

    def encode_prompt(self, prompt: str) -> str:
        return prompt

    def encode_answer(self, answer: str, seed: int | None) -> str:
        """Returns the training target for a row's `answer`. `seed` enables random augmentation."""
        return answer

    def parse_answer(self, text: str) -> np.ndarray | None:
        """Returns the waypoints in a complete assistant turn, or None if it does not parse."""
        return parse_waypoints(text)


class MotionEncoding(DigitEncoding):
    """LECDrive's motion tokens: a learned primitive for each waypoint, and the residual offset after the primitives.

    The assets are "motion_primitives" [n, 3] and "motion_shape", the (points, dims) of the training answers.
    """

    def __init__(self, settings: EncodingSettings, assets: Mapping[str, np.ndarray]) -> None:
        _validate_motion_settings(settings)
        primitives, shape = (assets.get(name, np.zeros(0)) for name in ("motion_primitives", "motion_shape"))
        if primitives.shape[1:] != (3,) or not primitives.size or shape.shape != (2,):
            raise InputError("The model has no motion vocabulary: it was not trained with trajectory_encoding=motion.")
        self.settings, self.vocabulary = settings, MotionVocabulary(primitives)
        self.points, self.dims = shape.tolist()
        offset_dims = settings.motion_offsets * (3 if settings.motion_headings == "residual" else 2)
        self.format = MotionTokenFormat(len(primitives), offset_dims, settings.motion_decimals)
        self.tokens = self.format.tokens

    @classmethod
    def compute_assets(cls, settings: EncodingSettings, answers: Iterable[str]) -> dict[str, np.ndarray]:
        """Clusters the steps of `answers`. Answers that do not parse are skipped, and reported by data validation."""
        _validate_motion_settings(settings)
        poses_by_shape, first_error = collections.defaultdict(list), None
        for answer in itertools.islice(answers, settings.motion_trajectories):
            try:
                poses, dims = _parse_poses(answer)
                poses_by_shape[len(poses), dims].append(poses)
            except InputError as error:
                first_error = first_error or error
        if first_error and not poses_by_shape:
            raise InputError(f"No training answer is valid for trajectory_encoding=motion. First error: {first_error}")
        shape = max(poses_by_shape, key=lambda shape: len(poses_by_shape[shape]), default=(1, 3))
        steps = compute_relative_steps(np.reshape(poses_by_shape[shape], (-1, shape[0], 3))).reshape(-1, 3)
        # Density is proportional to the step count, so the floor is scaled down for smaller datasets.
        min_density = int((settings.motion_density_floor + 1) * min(len(steps) / _PAPER_STEP_COUNT, 1))
        primitives = cluster_steps(steps, settings.motion_primitives, settings.motion_radius, min_density)
        return {"motion_primitives": primitives, "motion_shape": np.array(shape, np.int32)}

    def encode_prompt(self, prompt: str) -> str:
        """Returns `prompt` with NAVSIM's instruction, which requests digits, replaced, and with its history encoded."""
        prompt = prompt.replace(NAVSIM_INSTRUCTION, _MOTION_INSTRUCTION)
        return rewrite_history(prompt, self._encode_history) if self.settings.motion_history else prompt

    def encode_answer(self, answer: str, seed: int | None) -> str:
        poses, dims = _parse_poses(answer)
        if (len(poses), dims) != (self.points, self.dims):
            raise InputError(
                f"The answer has shape {len(poses)} x {dims}, but motion_shape is {self.points} x {self.dims}."
            )
        if seed is not None:
            top_k = min(self.settings.motion_top_k, self.format.primitive_count)
            primitive_ids, offsets = self._encode_poses(
                poses, ORIGIN_POSE, np.random.default_rng(seed).integers(top_k, size=len(poses))
            )
            # An offset with two integer digits would exceed the token count that data validation measured.
            if (np.abs(offsets) < 9.9).all():
                return self.format.format_steps(primitive_ids, offsets)
        return self.format.format_steps(*self._encode_poses(poses, ORIGIN_POSE, np.zeros(len(poses), int)))

    def parse_answer(self, text: str) -> np.ndarray | None:
        if not (parsed := self.format.parse_steps(text)):
            return None
        poses = self.vocabulary.compute_poses(parsed[0])
        poses[:, : self.format.dims] += parsed[1]
        poses[:, 2] = (
            compute_path_headings(poses) if self.settings.motion_headings == "path" else wrap_angles(poses[:, 2])
        )
        return poses[:, : self.dims].round(self.format.decimals + 2)

    def _encode_history(self, history: np.ndarray) -> str:
        """Returns the motion tokens for the steps from the oldest pose of `history` to the current pose."""
        return self.format.format_steps(
            *self._encode_poses(np.vstack([history[1:], ORIGIN_POSE]), history[0], np.zeros(len(history), int))
        )

    def _encode_poses(self, poses: np.ndarray, start: np.ndarray, ranks: np.ndarray) -> tuple[list[int], np.ndarray]:
        primitive_ids = self.vocabulary.select_primitives(poses, ranks, start)
        offsets = poses - self.vocabulary.compute_poses(primitive_ids, start)
        offsets[:, 2] = wrap_angles(offsets[:, 2])
        return primitive_ids, offsets[:, : self.format.dims]


def _parse_poses(answer: str) -> tuple[np.ndarray, int]:
    """Returns the poses [n, 3] of `answer` and its numbers per waypoint.

    Missing headings are computed from the path.
    """
    waypoints = parse_waypoints(answer)
    if waypoints is None or waypoints.shape[1] > 3:
        raise InputError(f"The answer is not a list of [x, y] or [x, y, heading]: {answer[:80]!r}")
    if np.abs(np.diff(waypoints, axis=0, prepend=0.0)).max() > _MAX_STEP_LENGTH:
        raise InputError(
            f"The answer has a step longer than {_MAX_STEP_LENGTH:g}. Motion primitives need meters in the ego frame: "
            "for points in an image, keep trajectory_encoding=digits."
        )
    return waypoints if waypoints.shape[1] == 3 else append_headings(waypoints), waypoints.shape[1]


def _validate_motion_settings(settings: EncodingSettings) -> None:
    check_ranges(settings, {f"motion_{name}": (1, maximum) for name, maximum in _SETTING_MAXIMUMS.items()})
    if not 0 < settings.motion_radius <= _MAX_RADIUS:
        raise InputError(f"motion_radius must be in (0, {_MAX_RADIUS:g}] m, got {settings.motion_radius}.")
    if settings.motion_headings not in HEADING_MODES:
        raise make_unknown_name_error("motion_headings", settings.motion_headings, HEADING_MODES)
    if settings.motion_headings == "residual" and not settings.motion_offsets:
        raise InputError("motion_headings=residual stores the heading in the offset, so it requires motion_offsets.")


TRAJECTORY_ENCODINGS: dict[str, type[DigitEncoding]] = {"digits": DigitEncoding, "motion": MotionEncoding}


def find_encoding(settings: EncodingSettings) -> type[DigitEncoding]:
    if settings.trajectory_encoding not in TRAJECTORY_ENCODINGS:
        raise make_unknown_name_error("trajectory_encoding", settings.trajectory_encoding, TRAJECTORY_ENCODINGS)
    return TRAJECTORY_ENCODINGS[settings.trajectory_encoding]
