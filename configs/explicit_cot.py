"""Written reasoning, then the answer. Choose a preset with --config=configs/explicit_cot.py:PRESET."""

from ml_collections import ConfigDict

from latentvla_jax.training.config import base_config, set_stages, stage
from latentvla_jax.training.presets import BENCHMARKS, MAIN, ONE_CARD, SMALL, SMOLVLM_PRESET, full_size, small

PRESETS = (*SMALL, *BENCHMARKS, *ONE_CARD, SMOLVLM_PRESET)


def get_config(preset: str = "demo") -> ConfigDict:
    config = base_config("explicit_cot", preset, PRESETS)
    full_size(config)
    set_stages(config, {"reasoning": stage(MAIN, {"main": 1.0}, 4e-5, epochs=2)})
    if preset in SMALL:
        small(config, reasoning=(450, 3e-3))
    return config
