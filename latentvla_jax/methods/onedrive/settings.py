"""OneDrive's settings, and the perception tasks that they define."""

import dataclasses
from collections.abc import Sequence
from typing import Annotated

from pydantic import Field

from latentvla_jax.data.processor import MAX_IMAGES
from latentvla_jax.data.sample import CAN_BUS_SIZE, POINTS_PER_LANE
from latentvla_jax.methods.settings import MethodSettings
from latentvla_jax.utils.errors import InputError

DETECTION_CLASSES = (
    "car",
    "truck",
    "construction_vehicle",
    "bus",
    "trailer",
    "barrier",
    "motorcycle",
    "bicycle",
    "pedestrian",
    "traffic_cone",
)
VEHICLE_CLASSES = DETECTION_CLASSES[:5]
LABEL_SOURCES = ("detection", "lanes", "text", "can_bus")
PLAN_LOSSES = ("plan", "collision", "comfort")

PAST_FRAME_COUNT = 2
STATUS_SIZE = 1 + CAN_BUS_SIZE
"""The command index and the CAN bus values."""

EGO_INPUT_SIZE = STATUS_SIZE + PAST_FRAME_COUNT * (STATUS_SIZE + 16)
"""The current status, and a status and a [4, 4] pose for each past frame."""


@dataclasses.dataclass(frozen=True)
class PerceptionTask:
    """Detection or lane prediction.

    Attributes:
        name: the name of its loss and of its component.
        point_count: the number of 3-D points in one prediction.
        fresh_count: the number of queries that are initialized at every frame.
        propagated_count: the number of queries that are carried over from the previous frame.
        focal_weight: the weight of the classification, in the loss and in the matching cost.
        loss_weights, cost_weights: the weight of each regressed value's absolute error. The points come first.
    """

    name: str
    class_count: int
    point_count: int
    fresh_count: int
    propagated_count: int
    focal_weight: float
    loss_weights: tuple[float, ...]
    cost_weights: tuple[float, ...]

    @property
    def query_count(self) -> int:
        return self.fresh_count + self.propagated_count


@dataclasses.dataclass(frozen=True)
class OneDriveSettings(MethodSettings):
    """See docs/onedrive.md. `views`, `frame_size`, `waypoint_shape` and `sources` are inferred from the data."""

    views: Annotated[int, Field(ge=1, le=MAX_IMAGES)] = 6
    waypoint_shape: Sequence[int] = (6, 2)
    sources: Sequence[str] = LABEL_SOURCES
    mixed_layers: Annotated[int, Field(ge=1, le=256)] = 6
    depths: Annotated[int, Field(ge=0, le=256)] = 64
    reach: Annotated[float, Field(ge=1, le=1000)] = 51.2
    detection_queries: Annotated[int, Field(ge=0, le=4096)] = 600
    lane_queries: Annotated[int, Field(ge=0, le=4096)] = 600
    lanes_first: bool = False
    remembered: Annotated[int, Field(ge=1, le=4096)] = 300
    memory_frames: Annotated[int, Field(ge=0, le=16)] = 2
    planning: bool = True
    anchors: Annotated[int, Field(ge=1, le=64)] = 6
    text_loss: bool = True
    question: str = ""
    pretrained_attention: bool = True
    pretrained_ffn: bool = False
    query_residual: bool = False
    coded_inputs: bool = False
    bearing_strength: Annotated[float, Field(ge=0, le=100)] = 0.0
    fitted_points: bool = False
    offset_scale: Annotated[float, Field(ge=0.001, le=10)] = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        shape = self.waypoint_shape
        if len(shape) != 2 or not 1 <= shape[0] <= 64 or shape[1] not in (2, 3):
            raise InputError(f"waypoint_shape={shape} is invalid: it should be 1 to 64 points of 2 or 3 values.")
        if self.think or self.trajectory_encoding != "digits":
            raise InputError("onedrive generates no trajectory as text, so think and trajectory_encoding do not apply.")
        for task in self.tasks:
            if not self.depths:
                raise InputError(f"The task {task.name} needs the 3-D position embedding: set depths above 0.")
            if self.memory_frames and self.remembered > task.fresh_count:
                raise InputError(f"remembered={self.remembered} exceeds the {task.fresh_count} {task.name} queries.")

    def has_source(self, source: str) -> bool:
        """Whether the training data has these labels. Reasoning counts as "text" if there is a `question` for it."""
        return source in self.sources or (source == "text" and bool(self.question) and "reasoning" in self.sources)

    @property
    def tasks(self) -> tuple[PerceptionTask, ...]:
        """The tasks that have both queries and labels, in sequence order."""
        box_weights = (0.5, 0.5, *[0.25] * 8)  # Center, log sizes, sine, cosine and velocity.
        box_costs = (*box_weights[:-2], 0.0, 0.0)  # Matching ignores the velocity.
        lane_weights = (0.02,) * (3 * POINTS_PER_LANE)
        propagated_count = self.remembered if self.memory_frames else 0
        detection = PerceptionTask(
            "detection",
            len(DETECTION_CLASSES),
            1,
            self.detection_queries,
            propagated_count,
            2.0,
            box_weights,
            box_costs,
        )
        lanes = PerceptionTask("lanes", 1, POINTS_PER_LANE, self.lane_queries, 0, 1.5, lane_weights, lane_weights)
        tasks = (lanes, detection) if self.lanes_first else (detection, lanes)
        return tuple(task for task in tasks if task.fresh_count and self.has_source(task.name))
