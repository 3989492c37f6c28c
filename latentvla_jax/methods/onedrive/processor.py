"""OneDrive on the host: camera, ego and frame inputs, and the anchors that are computed before training."""

import contextlib
import dataclasses
import functools
import itertools
import logging
import warnings
import zlib
from collections.abc import Collection, Sequence
from typing import Any, override

import numpy as np
import scipy

from latentvla_jax.data.batch import Arrays, pad_to_bucket
from latentvla_jax.data.data_source import to_data_source
from latentvla_jax.data.images import make_placeholder_image, read_image_size
from latentvla_jax.data.row_validation import NO_PLAN_WARNING, SampleReport, map_valid_items
from latentvla_jax.data.sample import CAN_BUS_SIZE, POINTS_PER_LANE, Sample
from latentvla_jax.driving.camera import Camera
from latentvla_jax.driving.geometry import make_yaw_matrix
from latentvla_jax.driving.scene import COMMANDS, EgoState
from latentvla_jax.driving.visualization import SCORE_THRESHOLD
from latentvla_jax.methods.capabilities import Box, Centerline
from latentvla_jax.methods.onedrive import targets
from latentvla_jax.methods.onedrive.layers import get_query_bounds
from latentvla_jax.methods.onedrive.memory import MAX_GAP_SECONDS
from latentvla_jax.methods.onedrive.network import ImageLayout
from latentvla_jax.methods.onedrive.perception_report import draw_detections, score_detections
from latentvla_jax.methods.onedrive.settings import (
    DETECTION_CLASSES,
    PAST_FRAME_COUNT,
    PLAN_LOSSES,
    OneDriveSettings,
    PerceptionTask,
)
from latentvla_jax.methods.processor import (
    LOW_LATENCY_OPTIONS,
    MAX_PROMPT_TOKENS,
    AssistantPrefix,
    EncodedPrompt,
    Processor,
)
from latentvla_jax.methods.sample_statistics import infer_setting, iterate_evenly_spaced
from latentvla_jax.sandbox.world import make_scene
from latentvla_jax.tokenization.prompts import IMAGE_TAG, parse_ego_state, remove_view_captions
from latentvla_jax.tokenization.trajectory import parse_waypoints, to_finite_array
from latentvla_jax.utils.errors import InputError, make_unknown_name_error

log = logging.getLogger(__name__)

MAX_ANCHOR_SAMPLES = 2048
_KMEANS_ITERATIONS = 25
_MAX_CHECKED_FRAME_PAIRS = 1024
_PLAN_OUTPUTS = frozenset({"head", "waypoints", "modes", "mode_scores", "attention"})
_MISSING_SOURCE_EFFECTS = {
    "detection": "annotated boxes, so the detection loss and its queries are disabled",
    "lanes": "lanes (OpenLane-V2), so the lane loss and its queries are disabled",
    "text": "questions (OmniDrive), so the text loss is disabled",
    "can_bus": "CAN bus values, so the ego token uses the motion that the prompt states",
}


class OneDriveProcessor(Processor):
    """Lays out the images and a question. The queries are inserted between them on the device."""

    answer_is_trajectory = False
    score_perception = staticmethod(score_detections)

    # Before training.

    @classmethod
    @override
    def infer_settings(cls, samples: Sequence[Sample], assets: Arrays) -> dict[str, Any]:
        has_source = {
            "detection": any(targets.find_visible_objects(sample, np.inf) for sample in samples),
            "lanes": any(sample.lanes is not None for sample in samples),
            "text": any(sample.questions or sample.task for sample in samples),
            "can_bus": any(sample.can_bus is not None for sample in samples),
            "reasoning": any(sample.reasoning for sample in samples),
        }

        def get_waypoint_shape(sample: Sample) -> tuple[int, ...] | None:
            return None if sample.task else getattr(parse_waypoints(sample.answer), "shape", None)

        return (
            super().infer_settings(samples, assets)
            | infer_setting("views", lambda sample: len(sample.images), samples)
            | infer_setting("frame_size", lambda sample: read_image_size(sample.images[0])[::-1], samples)
            | infer_setting("waypoint_shape", get_waypoint_shape, samples)
            | {"sources": [name for name in has_source if has_source[name]]}
            | {"prompt_template": ""}  # Only the ego state in the prompt is read, not its wording.
        )

    @classmethod
    @override
    def compute_assets(cls, settings: OneDriveSettings, samples: Sequence[Sample]) -> Arrays:
        is_requested = {
            "detection": settings.detection_queries,
            "lanes": settings.lane_queries,
            "text": settings.text_loss,
            "can_bus": settings.planning,
        }
        for source, effect in _MISSING_SOURCE_EFFECTS.items():
            if is_requested[source] and not settings.has_source(source):
                log.warning("The training samples have no %s", effect)
        with contextlib.suppress(InputError):  # Data validation reports invalid rows, and rows without a `log`.
            sequences = to_data_source(samples).drives if settings.memory_frames else ()
            if any(len(sequence) > 1 for sequence in sequences):
                cls.check_sequences(samples, sequences)
        return compute_anchors(settings, samples)

    @classmethod
    @override
    def complete_synthetic_sample(cls, settings: OneDriveSettings, sample: Sample) -> Sample:
        scene = make_scene(0)
        return dataclasses.replace(
            sample,
            images=[sample.images[0]] * settings.views,
            cameras=[scene.cameras["front"]] * settings.views,
            scene=scene,
            lanes=np.zeros((50, POINTS_PER_LANE, 3), np.float32),
            can_bus=np.zeros(CAN_BUS_SIZE, np.float32),
            questions=((sample.prompt, sample.reasoning),),
        )

    @classmethod
    @override
    def get_tokenizer_texts(cls, settings: OneDriveSettings, sample: Sample) -> list[str]:
        return [text.replace(IMAGE_TAG, "") for pair in targets.get_question_pairs(sample, settings) for text in pair]

    # Sequences.

    @classmethod
    @override
    def format_response(cls, settings: OneDriveSettings, sample: Sample) -> str:
        """Returns the longest reply."""
        replies = (reply for _, reply in targets.get_question_pairs(sample, settings))
        return max(replies, key=len, default=sample.answer)

    @property
    def system_prompt(self) -> str | None:
        """The system turn of every sequence. It cannot vary, because the images and queries have fixed positions."""
        return next(filter(None, self.settings.system_prompts), None)

    @functools.cached_property
    def image_layout(self) -> ImageLayout:
        if not self.settings.frame_size:
            raise InputError("onedrive needs frame_size, the width and height that images are resized to.")
        size = self.settings.frame_size[::-1]
        spans = self.chat.build_inputs(
            [make_placeholder_image((*size, 3))] * self.settings.views,
            "",
            [],
            MAX_PROMPT_TOKENS,
            system=self.system_prompt,
        )["image_spans"]
        positions = spans[:, :1] + np.arange(spans[0, 1])
        return ImageLayout(
            int(spans[-1, 2]), positions, self.chat.compute_token_centers(*size), self.chat.compute_token_grid(*size)
        )

    @override
    def encode_example(self, sample: Sample, losses: Collection[str]) -> Arrays:
        settings, question, reply = self.settings, "", []
        if "text" in losses and (pairs := targets.get_question_pairs(sample, settings)):
            index = (
                0
                if sample.augmentation_seed is None
                else np.random.default_rng(sample.augmentation_seed).integers(len(pairs))
            )
            question, reply = pairs[index][0], [*self.chat.encode_text(pairs[index][1]), *self.chat.end_of_turn_ids]
        arrays = self._encode_inputs(sample, question, reply, settings.max_length)
        if "text" in losses:
            arrays |= {"response": pad_to_bucket(reply), "response_length": np.array(len(reply), np.int32)}
        for task in (task for task in settings.tasks if task.name in losses):
            arrays |= targets.encode_task_targets(sample, task, settings.reach)
        if settings.planning and not set(PLAN_LOSSES).isdisjoint(losses):
            arrays |= targets.encode_target_trajectory(sample, settings.waypoint_shape)
        if "collision" in losses:
            arrays |= targets.encode_obstacles(sample, settings.waypoint_shape[0])
        return arrays

    def _encode_inputs(
        self, sample: Sample, question: str, reply: Sequence[int], max_length: int, **options: Any
    ) -> Arrays:
        settings = self.settings
        if len(sample.images) != settings.views:
            raise InputError(f"This model takes {settings.views} image(s), not {len(sample.images)}.")
        if sample.system not in ("", self.system_prompt):
            expected = f"the system turn {self.system_prompt[:80]!r}" if self.system_prompt else "no system turn"
            raise InputError(f"This onedrive model takes {expected} in every row, not {sample.system[:80]!r}.")
        arrays = encode_cameras(sample) if settings.depths else {}
        arrays |= encode_ego_state(sample, settings.has_source("can_bus")) if settings.planning else {}
        arrays |= encode_frame_metadata(sample) if settings.memory_frames else {}
        return arrays | self.build_inputs(
            sample.images, question.replace(IMAGE_TAG, ""), reply, max_length, system=self.system_prompt, **options
        )

    # Inference.

    @property
    @override
    def answer_contains_reasoning(self) -> bool:
        return bool(self.settings.question)

    @override
    def check_request(self, answer_prefix: str, question: str) -> None:
        if answer_prefix:
            raise InputError("This model does not generate its plan as text, so it does not accept an answer_prefix.")

    @override
    def get_assistant_prefix(self, answer_prefix: str = "") -> AssistantPrefix:
        return AssistantPrefix()

    @override
    def encode_prompt(
        self, sample: Sample, answer_prefix: str = "", question: str = "", low_latency: bool = True
    ) -> EncodedPrompt:
        self.check_request(answer_prefix, question)
        self._check_can_bus(sample)
        uses_default_question = bool(self.settings.question) and not (question or sample.task)
        question = self.settings.question if uses_default_question else question or remove_view_captions(sample.prompt)
        options = LOW_LATENCY_OPTIONS if low_latency else {}
        arrays = self._encode_inputs(sample, question, [], MAX_PROMPT_TOKENS, **options)
        return EncodedPrompt(arrays, AssistantPrefix(), self._get_unavailable_outputs(sample), uses_default_question)

    def _get_unavailable_outputs(self, sample: Sample) -> frozenset[str]:
        # A question without an ego state is encoded as a standstill, which must not affect a plan or later frames.
        if self.settings.planning and get_ego_state(sample) is None:
            return _PLAN_OUTPUTS | {"memory"}
        return frozenset(() if _is_in_sequence(sample) else {"memory"})

    def decode_detections(self, perception: Arrays) -> tuple[list[Box] | None, list[Centerline] | None]:
        """Returns boxes of any score, as average precision requires, and the lanes above the score threshold."""
        boxes = lanes = None
        if "boxes" in perception:
            class_names = (DETECTION_CLASSES[label] for label in perception["labels"].tolist())
            scores = perception["scores"].tolist()
            boxes = list(map(Box, perception["boxes"], perception["velocities"], class_names, scores))
        if "lanes" in perception:
            is_confident = perception["lane_scores"] >= SCORE_THRESHOLD
            scores = perception["lane_scores"][is_confident].tolist()
            lanes = list(map(Centerline, perception["lanes"][is_confident], scores))
        return boxes, lanes

    def draw_perception(self, perception: Arrays, sample: Sample) -> dict[str, np.ndarray]:
        return draw_detections(perception, sample, self.settings.reach)

    # Data validation.

    @override
    def validate_sample(self, sample: Sample, losses: Collection[str], is_held_out: bool = False) -> SampleReport:
        """Encodes the longest question and the longest reply, so that every pair fits the reported shapes."""
        if is_held_out:  # It will be planned, so it needs every inference input.
            self._check_can_bus(sample)
        if len(pairs := targets.get_question_pairs(sample, self.settings)) > 1:
            question, reply = (
                max(texts, key=lambda text: len(self.chat.encode_text(text))) for texts in zip(*pairs, strict=True)
            )
            sample = dataclasses.replace(sample, questions=((question, reply),))
        return super().validate_sample(sample, losses, is_held_out)

    @override
    def get_missing_labels(self, sample: Sample) -> dict[str, str]:
        missing_labels = {
            task.name: "`lanes`" if task.name == "lanes" else "`scene` with tracks"
            for task in self.settings.tasks
            if targets.get_task_targets(sample, task.name, self.settings.reach) is None
        }
        if not (sample.scene and sample.scene.tracks):
            missing_labels["collision"] = "`scene` with tracks"
        if sample.task or not sample.answer.strip():
            missing_labels |= dict.fromkeys(PLAN_LOSSES, "a trajectory as its answer")
        return missing_labels | ({} if targets.get_question_pairs(sample, self.settings) else {"text": "`questions`"})

    @override
    def get_warnings(self, sample: Sample) -> dict[str, str]:
        details = super().get_warnings(sample)
        if self.settings.memory_frames and not _is_in_sequence(sample):
            details["the row is trained on without a memory"] = "`log` or `pose` is missing"
        if self._is_missing_can_bus(sample):
            details["the row is trained on with its stated motion as CAN bus values"] = "`can_bus` is missing"
        if not sample.answer.strip():
            details[NO_PLAN_WARNING] = "the answer is empty"
        return details

    @staticmethod
    def check_sequences(samples: Sequence[Sample], sequences: Sequence[Sequence[int]]) -> None:
        """Warns if, at the start of the multi-frame `sequences`, no frame would receive memory from the one before."""
        frames = (map_valid_items(samples.__getitem__, map(int, indices)) for indices in sequences if len(indices) > 1)
        pairs = itertools.islice(
            itertools.chain.from_iterable(map(itertools.pairwise, frames)), _MAX_CHECKED_FRAME_PAIRS
        )
        if not any(
            a.pose is not None and b.pose is not None and 0 < b.time - a.time <= MAX_GAP_SECONDS for a, b in pairs
        ):
            log.warning(
                "The rows get no memory of earlier frames. That requires a `log`, a `pose`, and a `time` in seconds "
                "that is at most %g after the previous row's",
                MAX_GAP_SECONDS,
            )

    def _is_missing_can_bus(self, sample: Sample) -> bool:
        """Whether the model plans from CAN bus values, and `sample` has an ego state without them."""
        uses_can_bus = self.settings.planning and self.settings.has_source("can_bus")
        return uses_can_bus and sample.can_bus is None and get_ego_state(sample) is not None

    def _check_can_bus(self, sample: Sample) -> None:
        if self._is_missing_can_bus(sample):
            advice = sample.invalid_fields.get(
                "can_bus", "Pass can_bus=, or prepare the rows with the CAN bus expansion."
            )
            raise InputError(f"This model was trained with CAN bus values, but `can_bus` is missing. {advice}")


def encode_cameras(sample: Sample) -> Arrays:
    """Returns each view's position [3], and the [3, 3] matrix from (x, y, 1), in fractions of the image, to a ray."""
    cameras = sample.cameras
    if len(cameras) != len(sample.images) or not all(isinstance(camera, Camera) for camera in cameras):
        reason = sample.invalid_fields.get("cameras") or sample.invalid_fields.get("camera") or ""
        raise InputError(f"This model needs `cameras`: a Camera for each image, in the same order. {reason}".strip())
    ray_matrices = [camera.rotation @ np.linalg.pinv(camera.with_size(1, 1).intrinsics) for camera in cameras]
    return {
        "camera_rays": np.array(ray_matrices, np.float32),
        "camera_positions": np.array([camera.position for camera in cameras], np.float32),
    }


def get_ego_state(sample: Sample) -> EgoState | None:
    """Prefers the state in the prompt, which is all that a test row has. A question's state is in its scene."""
    if sample.task:
        return sample.scene.ego if sample.scene else sample.ego
    return parse_ego_state(sample.prompt) or sample.ego


def encode_ego_state(sample: Sample, uses_can_bus: bool) -> Arrays:
    """Returns `status` (command index and CAN bus values) and `past_poses` [frames, 4, 4], newest first or zero."""
    ego = get_ego_state(sample)
    if ego is None and not sample.task:
        raise InputError("This model needs the ego vehicle's motion, which the prompt does not state.")
    ego = ego or EgoState((0.0, 0.0))
    if ego.command not in COMMANDS:
        raise make_unknown_name_error("command", ego.command, COMMANDS)
    if uses_can_bus and sample.can_bus is not None:
        can_bus = to_finite_array(sample.can_bus, (CAN_BUS_SIZE,), "can_bus")
    else:
        can_bus = np.array([1, 0, 0, 0, *ego.acceleration, 0, 0, 0, 0, *ego.velocity, 0])
    poses = np.zeros((PAST_FRAME_COUNT, 4, 4), np.float32)
    for matrix, (x, y, heading) in zip(poses, ego.history[::-1], strict=False):
        matrix[:3, :3], matrix[:, 3] = make_yaw_matrix(heading), (x, y, 0, 1)
    return {"status": np.array([COMMANDS.index(ego.command), *can_bus], np.float32), "past_poses": poses}


def encode_frame_metadata(sample: Sample) -> Arrays:
    """Returns the sequence id `drive` (0 for none), the `orientation` [3, 3], and `place` [2, (x, y, z, time)].

    The two rows of `place` sum to the value, because one float32 has a resolution of 0.25 m in map coordinates and of
    minutes in Unix time. The memory stores these arrays under the same names.
    """
    for key in sample.invalid_fields.keys() & {"log", "time", "pose"}:
        raise InputError(sample.invalid_fields[key])
    pose = np.eye(4) if sample.pose is None else to_finite_array(sample.pose, (4, 4), "The pose")
    coordinates = np.array([*pose[:3, 3], to_finite_array(sample.time, (), "The time")])
    rounded = coordinates.astype(np.float32)
    sequence_id = 1 + zlib.crc32(sample.log.encode(errors="replace")) // 4 if _is_in_sequence(sample) else 0
    return {
        "drive": np.array(sequence_id, np.int32),
        "orientation": pose[:3, :3].astype(np.float32),
        "place": np.array([rounded, coordinates - rounded], np.float32),
    }


def _is_in_sequence(sample: Sample) -> bool:
    return bool(sample.log) and sample.pose is not None


def compute_anchors(settings: OneDriveSettings, samples: Sequence[Sample]) -> Arrays:
    """Returns plan anchors [commands, anchors, steps, 2] and each task's points [queries, points, 3], in meters."""
    rng, shape = np.random.default_rng(0), tuple(settings.waypoint_shape)

    def read_labels(sample: Sample) -> tuple[int, np.ndarray | None, dict]:
        task_targets = {
            task.name: targets.get_task_targets(sample, task.name, settings.reach) for task in settings.tasks
        }
        command = int(encode_ego_state(sample, uses_can_bus=False)["status"][0])
        return command, targets.get_target_trajectory(sample, shape), task_targets

    labels = list(map_valid_items(read_labels, iterate_evenly_spaced(samples, MAX_ANCHOR_SAMPLES)))
    paths = [(command, waypoints[:, :2]) for command, waypoints, _ in labels if waypoints is not None]
    all_paths = [path for _, path in paths] or [np.zeros((shape[0], 2))]
    paths_by_command = [
        [path for command, path in paths if command == index] or all_paths for index in range(len(COMMANDS))
    ]
    assets = {"plan_anchors": np.stack([_run_kmeans(np.array(p), settings.anchors, rng) for p in paths_by_command])}
    for task in settings.tasks:
        values = [row for _, _, by_task in labels if by_task[task.name] for row in by_task[task.name][0]]
        assets[f"{task.name}_points"] = _compute_initial_points(settings, task, np.array(values), rng)
    return {name: array.astype(np.float32) for name, array in assets.items()}


def _compute_initial_points(
    settings: OneDriveSettings, task: PerceptionTask, values: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Returns [queries, points, 3]. A propagated query uses its point only while the memory is empty."""
    low, high = get_query_bounds(settings.reach)
    if task.point_count > 1:  # A lane's learned embeddings move its points apart.
        points = np.tile((low + high) / 2, (task.query_count, task.point_count, 1))
    else:
        points = rng.uniform(low, high, (task.query_count, 1, 3))
    if settings.fitted_points and len(values):
        true_points = values[:, : 3 * task.point_count].reshape(-1, task.point_count, 3)
        points[: task.fresh_count] = _run_kmeans(true_points, task.fresh_count, rng)
    return points


def _run_kmeans(items: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Returns `count` cluster centers of `items` [n, ...]. With fewer distinct items, they are repeated."""
    vectors = items.reshape(len(items), -1).astype(float)
    centers = np.unique(vectors, axis=0)
    if len(centers) > count:
        initial_centers = rng.choice(centers, count, replace=False)
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # An empty cluster keeps its center.
            centers, _ = scipy.cluster.vq.kmeans2(vectors, initial_centers, _KMEANS_ITERATIONS, minit="matrix")
    return np.resize(centers, (count, *items.shape[1:]))
