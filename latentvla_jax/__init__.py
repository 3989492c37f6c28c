"""Driving models that reason in latent space, in JAX and Flax."""

import importlib as _importlib
import typing as _typing

if _typing.TYPE_CHECKING:
    from latentvla_jax.driving.camera import Camera
    from latentvla_jax.driving.scene import EgoState
    from latentvla_jax.inference.outputs import Plan
    from latentvla_jax.inference.planner import Planner
    from latentvla_jax.training.config import load_config
    from latentvla_jax.training.run import run_training as train
    from latentvla_jax.utils.errors import InputError

__version__ = "0.3.0"
__all__ = ["Camera", "EgoState", "InputError", "Plan", "Planner", "__version__", "load_config", "train"]

_LAZY_ATTRIBUTES = {
    "Camera": "latentvla_jax.driving.camera.Camera",
    "EgoState": "latentvla_jax.driving.scene.EgoState",
    "InputError": "latentvla_jax.utils.errors.InputError",
    "Plan": "latentvla_jax.inference.outputs.Plan",
    "Planner": "latentvla_jax.inference.planner.Planner",
    "load_config": "latentvla_jax.training.config.load_config",
    "train": "latentvla_jax.training.run.run_training",
}

if not _typing.TYPE_CHECKING:  # A type checker that saw `__getattr__` would accept any misspelled name.

    def __getattr__(name: str) -> object:
        """Imports a public name on first use, so that `--help` does not import JAX."""
        if name not in _LAZY_ATTRIBUTES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        module_name, _, attribute = _LAZY_ATTRIBUTES[name].rpartition(".")
        return getattr(_importlib.import_module(module_name), attribute)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
