"""The method plugin contract, and the built-in methods. A plugin imports all that it needs from this package.

A method has three parts: its `MethodSettings`, a `Processor` that runs on the host, and a `Method` that runs on the
device. Optional outputs are capabilities, which `register` validates. See docs/adding-a-method.md.
"""

from latentvla_jax.data.batch import Arrays
from latentvla_jax.data.sample import Sample
from latentvla_jax.layers.linear import Params
from latentvla_jax.layers.sharding import gather_positions
from latentvla_jax.methods import baselines, last_vla, lecdrive, onedrive, onevl  # noqa: F401  They register themselves.
from latentvla_jax.methods.base import Losses, Method
from latentvla_jax.methods.capabilities import (
    Box,
    Centerline,
    SupportsDetections,
    SupportsEarlyExit,
    SupportsExplanations,
    SupportsFutureFrames,
    SupportsLatentStates,
    SupportsMemory,
    SupportsPerception,
    SupportsPerceptionReport,
    SupportsSequences,
    SupportsTrajectoryHead,
    TrajectoryProposals,
)
from latentvla_jax.methods.model_inputs import ImageInputs, ModelInputs, PrefillState
from latentvla_jax.methods.processor import Processor
from latentvla_jax.methods.registry import METHODS, find_method, register
from latentvla_jax.methods.settings import MethodSettings
from latentvla_jax.models.decoder import DecoderOutput
from latentvla_jax.models.vision import ImageFeatures
from latentvla_jax.tokenization.trajectory import parse_waypoints
from latentvla_jax.utils.errors import InputError
from latentvla_jax.weights.components import Component

__all__ = [
    "METHODS",
    "Arrays",
    "Box",
    "Centerline",
    "Component",
    "DecoderOutput",
    "ImageFeatures",
    "ImageInputs",
    "InputError",
    "Losses",
    "Method",
    "MethodSettings",
    "ModelInputs",
    "Params",
    "PrefillState",
    "Processor",
    "Sample",
    "SupportsDetections",
    "SupportsEarlyExit",
    "SupportsExplanations",
    "SupportsFutureFrames",
    "SupportsLatentStates",
    "SupportsMemory",
    "SupportsPerception",
    "SupportsPerceptionReport",
    "SupportsSequences",
    "SupportsTrajectoryHead",
    "TrajectoryProposals",
    "find_method",
    "gather_positions",
    "parse_waypoints",
    "register",
]
