"""OneDrive (arXiv 2604.17915). Choose a preset with --config=configs/onedrive.py:PRESET."""

from ml_collections import ConfigDict

from latentvla_jax.training.config import base_config, set_stages, stage
from latentvla_jax.training.presets import SANDBOX_PRESETS, full_size, small

PRESETS = (*SANDBOX_PRESETS, "nuscenes", "navsim")
PERCEPTION_COMPONENTS = ("position_codes", "query_attention", "detection", "detection_ffn", "lanes", "lanes_ffn")
PLANNING_COMPONENTS = ("plan", "plan_ffn")
MIXED_LAYERS = "layers_[0-5]/"
ADAPTERS = ".*/lora_[ab]"
# The projectors of InternVL and Qwen.
PROJECTOR = r"vision/(multi_modal_projector|merger|deepstack_merger_list_\d+)"


def get_config(preset: str = "demo") -> ConfigDict:
    config = base_config("onedrive", preset, PRESETS)
    full_size(config, "OpenGVLab/InternVL3-1B-hf", "internvl")
    config.settings.update(
        max_length=6144,
        views=6,
        frame_size=(896, 448),
        waypoint_shape=(6, 2),
        mixed_layers=6,
        depths=64,
        reach=51.2,
        detection_queries=600,
        lane_queries=600,
        lanes_first=False,
        remembered=300,
        memory_frames=2,
        anchors=6,
        text_loss=True,
        question="",
        pretrained_attention=True,
        pretrained_ffn=False,
        query_residual=False,
        coded_inputs=False,
        bearing_strength=0.0,
        fitted_points=False,
        offset_scale=1.0,
    )
    config.optimizer.update(b2=0.999, weight_decay=1e-4, clip_norm=35.0)
    # Attention is fully trained in the mixed layers, and through adapters in the later layers. The FFNs are frozen.
    config.lora.update(rank=16, alpha=16.0, parts=("decoder",), targets=rf"decoder/(?!{MIXED_LAYERS}).*/[qkvo]_proj$")
    config.lora.also_train = f"decoder/({MIXED_LAYERS}self_attn|lm_head|norm|.*_layernorm)"
    perception_losses, planning_losses = (
        {"detection": 1.0, "lanes": 1.0},
        {"plan": 1.0, "collision": 0.0, "comfort": 0.0},
    )
    text_loss, schedule = {"text": 1.0}, {"learning_rate": 1e-4, "epochs": 20}
    perception_patterns = (*PERCEPTION_COMPONENTS, PROJECTOR, f"decoder/({MIXED_LAYERS}self_attn|lm_head|{ADAPTERS})")
    # A single pattern, because there may be no adapters to match.
    planning_patterns = ("|".join((*PLANNING_COMPONENTS, f"decoder/{ADAPTERS}")),)
    stages = {
        "perception": stage(
            perception_patterns, perception_losses | text_loss, settings={"planning": False}, **schedule
        ),
        "planning": stage(planning_patterns, planning_losses | text_loss, **schedule),
        "joint": stage(
            (*PERCEPTION_COMPONENTS, *PLANNING_COMPONENTS, "vision", "decoder"),
            perception_losses | planning_losses | text_loss,
            **schedule,
        ),
    }
    for stage_config in stages.values():
        stage_config.warmup_steps = 500
    set_stages(config, stages)
    del config.stages["grpo"]  # OneDrive generates no plan as text, so GRPO has nothing to sample.
    if preset == "navsim":
        _configure_navsim(config)
    elif preset in SANDBOX_PRESETS:
        _configure_sandbox(config)
    return config


def _configure_navsim(config: ConfigDict) -> None:
    """Uses only planning queries, on the front view's eight tiles and thumbnail."""
    config.update(init_from="OpenGVLab/InternVL3-2B-hf", batch_size=128, stage_order=("planning", "joint"))
    config.settings.update(views=1, frame_size=(1792, 896), waypoint_shape=(8, 3), max_length=4096)
    config.settings.update(detection_queries=0, lane_queries=0, depths=0, memory_frames=0)


def _configure_sandbox(config: ConfigDict) -> None:
    """Trains all tasks jointly, because random weights need no freezing, and then the last layer on text."""
    config.stages.text = stage(("decoder/(layers_3|lm_head|norm)",), {"text": 1.0}, 3e-3)
    small(config, perception=(100, 2e-3), planning=(100, 2e-3), joint=(1500, 2e-3), text=(300, 5e-3))
    config.model.text.update(num_hidden_layers=4, tie_word_embeddings=False)
    config.model.vision.update(patch_size=4, image_size=32)
    del config.settings["views"]  # Inferred from data.sandbox_views.
    config.settings.update(frame_size=(64, 64), waypoint_shape=(8, 3), mixed_layers=3, anchors=2)
    config.settings.update(detection_queries=24, lane_queries=8, remembered=4, depths=8, reach=40.0)
    config.settings.question = "What should the vehicle do, and why?"
    config.optimizer.update(b2=0.95, clip_norm=1.0)
    if config.preset == "smoke":
        config.model.text.num_hidden_layers, config.settings.mixed_layers = 2, 1
        config.model.vision.update(patch_size=16, image_size=64)
        config.lora.update(rank=2, targets=r"layers_1/.*/[qkvo]_proj$")
        del config.stages["text"]
        return
    config.update(stage_order=("joint", "text"))
    config.model.text.update(hidden_size=64, intermediate_size=128, num_attention_heads=2, num_key_value_heads=2)
    config.model.vision.update(hidden_size=32, intermediate_size=64, num_heads=1)
    config.lora.rank, config.stages.joint.losses.text = 0, 0.0
    config.settings.update(memory_frames=0)  # A sandbox scene is one frame.
    config.settings.update(
        query_residual=True, coded_inputs=True, bearing_strength=8.0, fitted_points=True, offset_scale=0.2
    )
