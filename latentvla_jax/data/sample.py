"""`Sample`, which every reader returns and every method takes, with its camera views and sequence order."""

import collections
import dataclasses
import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image

from latentvla_jax.driving.camera import Camera
from latentvla_jax.driving.scene import EgoState, Scene
from latentvla_jax.tokenization.prompts import format_view_captions, parse_captioned_views
from latentvla_jax.utils.errors import InputError, make_unknown_name_error

type ImageInput = str | os.PathLike | bytes | np.ndarray | Image.Image
"""A file path, an encoded image, a uint8 [height, width, 3] RGB array or a Pillow image."""

POINTS_PER_LANE = 11
CAN_BUS_SIZE = 13
QUESTION_BENCHMARKS = ("surds", "motion_state", "nuinstruct", "drivelm", "omnidrive")
"""The values of `Sample.task`, up to its first slash, for which a metric exists."""
SURDS_PAIRED_TASKS = ("yaw", "distance", "left_right", "front_behind")
"""The SURDS tasks whose questions are scored in pairs."""


@dataclasses.dataclass(frozen=True)
class Sample:
    """One frame of driving, with its prompt and labels.

    Attributes:
        source_location: identifies the sample in error messages, such as "train.jsonl, line 7".
        prompt: the user turn, with an `<image>` tag for each image.
        answer: the trajectory text between the answer tags, or the reply to a question.
        future: returns the tokenized future frames. It may be expensive, so only the stages that need it call it.
        camera: the calibration of the last image.
        token: the dataset's identifier of this frame, by which results are matched to it.
        scene: the annotations, if the source has them.
        future_images: the frames that `future` encodes.
        teachers: arrays that other models computed for this sample, by name. Read them with `teacher_array`.
        system: the system turn, if any.
        latent_block: the latent markers at the start of the row's response, if any.
        views: this frame's image from each camera, by its name in `scene.cameras`.
        log, time: the driving sequence that contains this frame, and the seconds since that sequence's first frame.
        invalid_fields: maps each optional key of the row that could not be parsed to the reason.
        task: the question's category, such as "surds/yaw". Empty if the prompt requests a trajectory.
        augmentation_seed: seeds a method's random choices, and differs at every use in training. None disables them.
        reference: the JSON data that the metric of `task` needs besides the reply.
        cameras: the calibration of each of `images`, or empty.
        pose: float64 [4, 4], the transform from the ego frame to the world frame.
        can_bus: float32 [CAN_BUS_SIZE]: the orientation (w, x, y, z), acceleration, rotation rate and velocity.
        lanes: float32 [n, POINTS_PER_LANE, 3], centerlines in the ego frame. None if the source has no lane data.
        questions: (question, reply) pairs about a frame whose prompt requests a trajectory.
        clip: the front camera's frames over the planning horizon, for the dynamics teacher. Records omit it.
    """

    source_location: str
    images: Sequence[ImageInput]
    prompt: str
    answer: str = ""
    reasoning: str = ""
    future: Callable[[], str] = str
    ego: EgoState | None = None
    camera: Camera | None = None
    token: str = ""
    scene: Scene | None = None
    future_images: Sequence[ImageInput] = ()
    teachers: Mapping[str, np.ndarray] = dataclasses.field(default_factory=dict)
    system: str = ""
    latent_block: str = ""
    views: Mapping[str, ImageInput] = dataclasses.field(default_factory=dict)
    log: str = ""
    time: float = 0.0
    invalid_fields: Mapping[str, str] = dataclasses.field(default_factory=dict)
    task: str = ""
    augmentation_seed: int | None = None
    reference: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    cameras: Sequence[Camera] = ()
    pose: np.ndarray | None = None
    can_bus: np.ndarray | None = None
    lanes: np.ndarray | None = None
    questions: tuple[tuple[str, str], ...] = ()
    clip: Sequence[ImageInput] = ()

    @property
    def image_views(self) -> tuple[str, ...]:
        """The camera name of each image, from `views` or else the prompt's caption. Empty if neither names them all."""
        names_by_id = {id(image): name for name, image in self.views.items()}
        view_names = tuple(names_by_id[id(image)] for image in self.images if id(image) in names_by_id)
        candidates = view_names, parse_captioned_views(self.prompt)
        return next((names for names in candidates if len(names) == len(self.images)), ())

    @property
    def front_index(self) -> int:
        """The index in `images` of the front camera's current image. By default it is the last index."""
        front_indices = [index for index, name in enumerate(self.image_views) if name == "front"]
        return front_indices[-1] if front_indices else len(self.images) - 1

    @property
    def front_image(self) -> ImageInput:
        return self.images[self.front_index]


def ego_state_to_dict(ego: EgoState) -> dict[str, Any]:
    """Returns the fields that rows and records store. Empty optional fields are omitted, so digests stay stable."""
    return {name: value for name, value in vars(ego).items() if not name.startswith("history_") or len(value)}


SURROUND_VIEWS = ("front_left", "front", "front_right", "back_left", "back", "back_right")
"""The six cameras of nuScenes."""


def validate_views(views: Sequence[str], camera_names: Collection[str]) -> tuple[str, ...]:
    """Returns `views` as a tuple. Raises unless it is one or more distinct names from `camera_names`."""
    if isinstance(views, str) or not views or len(set(views)) < len(views):
        raise InputError(f"Views should be a list of distinct cameras among {', '.join(camera_names)}, not {views!r}.")
    for name in views:
        if name not in camera_names:
            raise make_unknown_name_error("view", name, camera_names)
    return tuple(views)


def select_views(sample: Sample, views: Sequence[str]) -> Sample:
    """Returns `sample` with the images of the cameras `views`. Its prompt must start with its views' caption."""
    current_views = [name for image in sample.images for name, view in sample.views.items() if view is image]
    if not current_views or not sample.prompt.startswith(format_view_captions(current_views)):
        raise InputError("--views needs samples whose cameras have names, such as those of NAVSIM or nuScenes.")
    views = validate_views(views, sample.views)
    cameras = sample.scene.cameras if sample.scene else dict(zip(current_views, sample.cameras, strict=False))
    return dataclasses.replace(
        sample,
        images=[sample.views[name] for name in views],
        prompt=format_view_captions(views) + sample.prompt.removeprefix(format_view_captions(current_views)),
        camera=cameras.get(views[-1]),
        cameras=tuple(cameras[name] for name in views) if cameras.keys() >= set(views) else (),
    )


def group_sequences(logs_and_times: Iterable[tuple[str, float]]) -> list[np.ndarray]:
    """Returns the sample indices of each log in time order, given every sample's (log, time).

    Logs are ordered by their first sample. A sample with an empty log is a sequence of length 1.
    """
    sequences: dict[str | int, list[tuple[float, int]]] = collections.defaultdict(list)
    for index, (log, time) in enumerate(logs_and_times):
        sequences[log or index].append((time, index))
    return [np.array([index for _, index in sorted(sequence)]) for sequence in sequences.values()]
