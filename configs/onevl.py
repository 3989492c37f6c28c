"""OneVL (arXiv 2604.18486). Choose a preset with --config=configs/onevl.py:PRESET."""

from ml_collections import ConfigDict

from latentvla_jax.training.config import base_config, set_stages, stage
from latentvla_jax.training.presets import MAIN, SANDBOX_PRESETS, STANDARD_PRESETS, full_size, small

PRESETS = STANDARD_PRESETS
AUXILIARY_COMPONENTS = ("language_decoder", "language_projection", "visual_decoder", "visual_projection")


def get_config(preset: str = "demo") -> ConfigDict:
    config = base_config("onevl", preset, PRESETS)
    full_size(config)
    config.settings.update(
        num_latent=2,
        num_latent_vis=4,
        language_decoder=True,
        visual_decoder=True,
        language_condition=True,
        visual_condition=True,
        post_norm_states=False,
    )
    auxiliary_losses = {"language": 1.0, "visual": 0.1}
    stages = {
        "pretrain": stage(("visual_decoder",), {"pretraining": 1.0}, 1e-4, steps=13_040, batch_multiple=4),
        "stage0": stage(MAIN, {"main": 1.0}, 4e-5, epochs=2),
        "stage1": stage(AUXILIARY_COMPONENTS, auxiliary_losses, 1e-4, epochs=1),
        "stage2": stage(MAIN + AUXILIARY_COMPONENTS, {"main": 1.0} | auxiliary_losses, 1e-4, epochs=5),
        # The paper does not specify the head's training. We chose the L1 loss, learning rate and epochs.
        "head": stage(("waypoint_head",), {"head": 1.0}, 1e-4, epochs=1),
    }
    set_stages(config, stages)
    config.lora.parts = (*MAIN, "language_decoder", "visual_decoder")
    config.lora.also_train = "visual_decoder/(embed_tokens|lm_head)"  # The frame codes are new embedding rows.
    if preset in SANDBOX_PRESETS:
        small(
            config, pretrain=(150, 3e-3), stage0=(1300, 3e-3), stage1=(200, 3e-3), stage2=(150, 5e-4), head=(600, 5e-3)
        )
        # The vision tower is not pretrained here, so it is trained together with the visual decoder.
        config.stages.pretrain.update(train=("vision", "visual_decoder"), batch_multiple=1)
    return config
