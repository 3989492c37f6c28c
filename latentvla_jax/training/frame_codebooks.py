"""Identifies the codebook that gives future-frame codes their meaning, in data and in models."""

from collections.abc import Mapping, Sequence

import numpy as np

from latentvla_jax.data.batch import Arrays
from latentvla_jax.data.data_source import DataSource
from latentvla_jax.methods.base import Method
from latentvla_jax.training.stages import Stage
from latentvla_jax.utils.cache import compute_digest

_FITTED_PREFIX = "codebook:"


def get_data_assets(source: DataSource) -> Arrays:
    """Returns the assets of `source`, with a pretrained tokenizer's identifier as the bytes "frame_tokenizer"."""
    assets = dict(source.assets)
    if source.frame_tokenizer and "frame_codebook" not in assets:
        assets["frame_tokenizer"] = np.frombuffer(source.frame_tokenizer.encode(), np.uint8)
    return assets


def get_codebook_id(assets: Mapping[str, np.ndarray]) -> str:
    """Returns an identifier like `DataSource.frame_tokenizer`. It is empty for row files and released models."""
    if "frame_codebook" in assets:
        return _FITTED_PREFIX + compute_digest(assets["frame_codebook"].tobytes())[:16]
    return assets["frame_tokenizer"].tobytes().decode(errors="replace") if "frame_tokenizer" in assets else ""


def is_same_codebook(first_id: str, second_id: str) -> bool:
    """An empty identifier stands for Emu3.5's tokenizer, so it matches any pretrained one, but no fitted codebook."""
    if first_id and second_id:
        return first_id == second_id
    return not (first_id or second_id).startswith(_FITTED_PREFIX)


def describe_codebook(codebook_id: str) -> str:
    return codebook_id or "Emu3.5's tokenizer"


def get_frame_components(method: Method) -> Sequence[str]:
    """Returns the components that generate frame codes, starting with their decoder. Empty if there are none."""
    return method.available_outputs.get("future", ())


def has_frame_loss(method: Method, stage: Stage) -> bool:
    return any(method.loss_components.get(loss) in get_frame_components(method) for loss in stage.losses)
