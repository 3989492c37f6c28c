"""SIM-CoT (arXiv 2509.20317), based on CODI. Choose a preset with --config=configs/sim_cot.py:PRESET."""

from ml_collections import ConfigDict

from latentvla_jax.training.config import base_config, set_stages, stage
from latentvla_jax.training.presets import MAIN, SANDBOX_PRESETS, STANDARD_PRESETS, full_size, small

PRESETS = STANDARD_PRESETS


def get_config(preset: str = "demo") -> ConfigDict:
    config = base_config("sim_cot", preset, PRESETS)
    full_size(config)
    # The values of configs/codi.py, plus the step decoder and its loss.
    config.settings.num_latent = 6
    losses = {"main": 1.0, "teacher": 1.0, "distillation": 20.0, "steps": 1.0}
    set_stages(config, {"distil": stage((*MAIN, "latent_projection", "step_decoder"), losses, 4e-5, epochs=6)})
    config.lora.parts = (*MAIN, "step_decoder")
    if preset in SANDBOX_PRESETS:
        small(config, distil=(450, 3e-3))
        config.settings.num_latent = 3
        config.stages.distil.losses.distillation = 1.0
    return config
