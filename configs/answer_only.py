"""The baseline without reasoning. Choose a preset with --config=configs/answer_only.py:PRESET."""

from ml_collections import ConfigDict

from latentvla_jax.training.config import base_config, set_stages, stage
from latentvla_jax.training.presets import MAIN, SANDBOX_PRESETS, STANDARD_PRESETS, full_size, small

PRESETS = STANDARD_PRESETS


def get_config(preset: str = "demo") -> ConfigDict:
    config = base_config("answer_only", preset, PRESETS)
    full_size(config)
    set_stages(config, {"answer": stage(MAIN, {"main": 1.0}, 4e-5, epochs=2)})
    if preset in SANDBOX_PRESETS:
        small(config, answer=(450, 3e-3))
    return config
