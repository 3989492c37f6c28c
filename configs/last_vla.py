"""LaST-VLA (arXiv 2603.01928). Choose a preset with --config=configs/last_vla.py:PRESET."""

from ml_collections import ConfigDict

from latentvla_jax.training.config import base_config, grpo_stage, set_stages, stage
from latentvla_jax.training.presets import MAIN, SANDBOX_PRESETS, SINGLE_GPU_PRESETS, SMOLVLM_PRESET, full_size, small

PRESETS = (*SANDBOX_PRESETS, "navsim", "navsim_2b", "questions", *SINGLE_GPU_PRESETS, SMOLVLM_PRESET)
ALL_COMPONENTS = (*MAIN, "dynamics_adapter", "geometry_adapter")


def get_config(preset: str = "demo") -> ConfigDict:
    config = base_config("last_vla", preset, PRESETS)
    full_size(config, f"OpenGVLab/InternVL3-{2 if preset == 'navsim_2b' else 8}B-hf", "internvl")
    config.settings.update(
        dynamics_latents=12,
        geometry_latents=12,
        dynamics_adapter=True,
        geometry_adapter=True,
        adapter_width=512,
        adapter_blocks=2,
        image_mask_rate=0.5,
    )
    # The loss weights, epochs and subsets are from the paper; the learning rates, from its authors' AdaThinkDrive.
    alignment_losses = {"main": 0.01, "dynamics": 1.0, "geometry": 1.0}
    planning_losses = {"main": 1.0, "dynamics": 0.01, "geometry": 0.01}
    stages = {
        "align": stage(
            ALL_COMPONENTS, alignment_losses, 4e-5, epochs=2, settings={"structured_mask": True}, hard_only=True
        ),
        "plan": stage(ALL_COMPONENTS, planning_losses, 4e-5, epochs=2),
        "grpo": grpo_stage(MAIN, 2e-6, hard_only=True),
    }
    set_stages(config, stages)
    config.lora.also_train = "decoder/(embed_tokens|lm_head)"  # The latent tokens are new embedding rows.
    if preset == "questions":
        config.stage_order = ("plan",)
        config.settings.dynamics_adapter = False  # Question sets have no future frames for its teacher.
    if preset in SANDBOX_PRESETS:
        small(config, align=(100, 3e-3), plan=(650, 3e-3), grpo=(80, 3e-4))
        config.settings.update(dynamics_latents=2, geometry_latents=4, adapter_width=32, adapter_blocks=1)
        config.stages.grpo.grpo.max_new_tokens = 112  # The longest sandbox answer; padding costs compute.
    if preset == "demo":
        config.update(batch_size=8, validate_every=0, log_every=10)
        config.stages.grpo.warmup_steps = 10
        config.data.test_samples = 500  # Enough samples to measure the effect of GRPO.
    return config
