"""LECDrive (arXiv 2610.25734). Choose a preset with --config=configs/lecdrive.py:PRESET."""

from ml_collections import ConfigDict

from latentvla_jax.training.config import base_config, set_stages, stage
from latentvla_jax.training.presets import MAIN, SANDBOX_PRESETS, SINGLE_GPU_PRESETS, SMOLVLM_PRESET, full_size, small

PRESETS = (*SANDBOX_PRESETS, "navsim", "nuinstruct", "drivelm", *SINGLE_GPU_PRESETS, SMOLVLM_PRESET)
EXPERT_HEADS = ("features_head", "classes_head", "depth_head")


def get_config(preset: str = "demo") -> ConfigDict:
    config = base_config("lecdrive", preset, PRESETS)
    full_size(config, "Qwen/Qwen2.5-VL-7B-Instruct", "qwen2_5_vl")
    config.settings.update(
        experts=("features", "classes", "depth"),
        tap_layers=(4, 10, 18, 28),
        heads_on_images=False,
        stand_in_views=3,
        frame_size=(1120, 560),
        trajectory_encoding="motion",
    )
    losses = {"main": 1.0, "features": 0.5, "classes": 0.5, "depth": 1.5}
    set_stages(config, {"joint": stage(MAIN + EXPERT_HEADS, losses, 5e-5, epochs=5)})
    config.stages.joint.warmup_steps = 800  # A tenth of navtrain's five epochs.
    config.optimizer.update(b2=0.999, weight_decay=0.0, clip_norm=2.0)
    config.lora.also_train = "decoder/(embed_tokens|lm_head)"  # Expert and motion tokens are new embedding rows.
    if preset in ("nuinstruct", "drivelm"):  # Six views and text answers. The sizes are not from the paper.
        config.settings.update(frame_size=(896, 448), trajectory_encoding="digits", max_length=5120, stand_in_views=6)
    if preset in SANDBOX_PRESETS:
        small(config, joint=(850, 3e-3))
        config.optimizer.b2 = 0.95
        config.stages.joint.losses.depth = 0.1  # With random weights, errors in meters would dominate the gradient.
        # The sandbox's plans are rounded to 0.1 m, and a small model has few steps to learn each primitive.
        config.settings.update(
            frame_size=(128, 64),
            motion_primitives=128,
            motion_radius=0.25,
            motion_top_k=2,
            motion_decimals=1,
            motion_trajectories=1000,
        )
    if preset == "smoke":
        config.data.sandbox_views = ("left", "front")
    return config
