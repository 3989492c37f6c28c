"""NAVSIM's PDM scorer: a tracking controller follows each plan, and metrics are computed on the simulated states.

NumPy selects the candidate pairs of a rollout and an object, edge or route segment. Jitted kernels of fixed shape
process those lists in chunks, so a scene of any size needs no recompilation and is never truncated.
"""

import importlib
from typing import TYPE_CHECKING, Any

from latentvla_jax.driving.pdm.scene import (
    VERSIONS,
    Area,
    InitialEgoState,
    Polygons,
    ScoringScene,
    Version,
    find_version,
    from_scene,
)

if TYPE_CHECKING:
    from latentvla_jax.driving.pdm.scorer import extended_comfort, score, total

__all__ = [
    "VERSIONS",
    "Area",
    "InitialEgoState",
    "Polygons",
    "ScoringScene",
    "Version",
    "extended_comfort",
    "find_version",
    "from_scene",
    "score",
    "total",
]


def __getattr__(name: str) -> Any:
    """Imports the scorer on first use, so that processes that only parse scenes do not import JAX."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.scorer"), name)
