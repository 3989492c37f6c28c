"""CODI (arXiv 2502.21074). Choose a preset with --config=configs/codi.py:PRESET."""

from ml_collections import ConfigDict

from latentvla_jax.training.config import base_config, set_stages, stage
from latentvla_jax.training.presets import MAIN, SANDBOX_PRESETS, STANDARD_PRESETS, full_size, small

PRESETS = STANDARD_PRESETS


def get_config(preset: str = "demo") -> ConfigDict:
    config = base_config("codi", preset, PRESETS)
    full_size(config)
    # The six epochs and the learning rate are from the OneVL paper. The latent count and the distillation weight are
    # those of CODI's larger model.
    config.settings.num_latent = 6
    losses = {"main": 1.0, "teacher": 1.0, "distillation": 20.0}
    set_stages(config, {"distil": stage((*MAIN, "latent_projection"), losses, 4e-5, epochs=6)})
    if preset in SANDBOX_PRESETS:
        small(config, distil=(450, 3e-3))
        config.settings.num_latent = 3  # The sandbox's reasoning labels have three sentences.
        config.stages.distil.losses.distillation = 1.0  # The weight of CODI's small model.
    return config
