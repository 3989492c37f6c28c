"""The presets that the methods' configs share: full-size benchmark recipes, and small models for the sandbox."""

from ml_collections import ConfigDict

SANDBOX_PRESETS = ("demo", "smoke")
BENCHMARK_PRESETS = ("navsim", "roadwork", "impromptu", "apr1")
SINGLE_GPU_PRESETS = ("navsim_lora", "navsim_h200")
SMOLVLM_PRESET = "navsim_smolvlm"
# The presets of OneVL and its baselines.
STANDARD_PRESETS = (*SANDBOX_PRESETS, *BENCHMARK_PRESETS, *SINGLE_GPU_PRESETS, SMOLVLM_PRESET)
SMOLVLM_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
MAIN = ("vision", "decoder")


def full_size(config: ConfigDict, init_from: str = "Qwen/Qwen3-VL-4B-Instruct", family: str = "qwen3_vl") -> None:
    """Sets the backbone, the batch size and the method-independent keys of `config.preset`."""
    if config.preset == SMOLVLM_PRESET:
        init_from, family = SMOLVLM_MODEL, "idefics3"
    config.update(init_from=init_from, batch_size=64, micro_batch_size=1)
    config.model.family = family
    if config.preset == "apr1":
        config.settings.max_length = 8704  # Fits four 1920x1080 frames.
    if config.preset in SINGLE_GPU_PRESETS:
        config.scan_layers = False  # A stacked copy of the weights would not fit on one GPU.
    if config.preset == "navsim_lora":
        config.lora.update(rank=64, alpha=128.0)
    if config.preset == "navsim_h200":
        config.state_dtype = "bfloat16"


def small(config: ConfigDict, **stages: tuple[int, float]) -> None:
    """Configures a small random model and the sandbox data. `stages` maps names to (steps, peak learning rate)."""
    config.init_from = ""
    config.model.text.update(
        hidden_size=96,
        intermediate_size=192,
        num_hidden_layers=3,
        num_attention_heads=3,
        num_key_value_heads=3,
        head_dim=32,
        rope_theta=1000,
    )
    config.model.vision.update(
        hidden_size=64,
        intermediate_size=128,
        depth=1,
        num_heads=2,
        patch_size=16,
        num_position_embeddings=64,
        deepstack_visual_indexes=(0,),
    )
    config.data.update(sandbox_scenes=100_000, threads=1)
    config.update(dtype="float32", remat=False, scan_layers=False, batch_size=16, micro_batch_size=0, log_every=25)
    for name, (steps, learning_rate) in ({"grpo": (150, 2e-4)} | stages).items():
        if name in config.stages:
            config.stages[name].update(steps=steps, learning_rate=learning_rate, warmup_steps=30)
    if config.preset == "smoke":
        _configure_smoke(config)


def _configure_smoke(config: ConfigDict) -> None:
    """Shrinks the model and runs every stage for three steps, for tests."""
    config.model.text.update(
        hidden_size=32,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=1,
    )
    config.model.vision.update(hidden_size=16, intermediate_size=16)
    config.data.update(sandbox_scenes=32, test_samples=2)
    config.update(batch_size=8, steps_per_stage=3, log_every=1, validate_every=0)
