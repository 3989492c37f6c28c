"""COCONUT (arXiv 2412.06769). Choose a preset with --config=configs/coconut.py:PRESET."""

from ml_collections import ConfigDict

from latentvla_jax.training.config import base_config, set_stages, stage
from latentvla_jax.training.presets import MAIN, SANDBOX_PRESETS, STANDARD_PRESETS, full_size, small

PRESETS = STANDARD_PRESETS
CURRICULUM_STEPS = 3


def get_config(preset: str = "demo") -> ConfigDict:
    config = base_config("coconut", preset, PRESETS)
    full_size(config)
    # The six epochs and the learning rate are from the OneVL paper; the latents and the curriculum, from COCONUT.
    latents_per_step = 1 if preset in SANDBOX_PRESETS else 2
    config.settings.num_latent = CURRICULUM_STEPS * latents_per_step
    stages = {}
    for step_count in range(CURRICULUM_STEPS + 1):
        settings = {"think": True, "replaced_steps": step_count, "num_latent": step_count * latents_per_step}
        stages[f"stage{step_count}"] = stage(MAIN, {"main": 1.0}, 4e-5, epochs=1, settings=settings)
    set_stages(config, stages | {"latent": stage(MAIN, {"main": 1.0}, 4e-5, epochs=2)})
    if preset in SANDBOX_PRESETS:
        small(config, **dict.fromkeys(stages, (60, 3e-3)), latent=(210, 3e-3))
    return config
