"""The preset `navsim_smolvlm` of every method, with the released config and tokenizer. No weights are read."""

import dataclasses
import functools

import jax
import pytest

from latentvla_jax.data.batch import collate_examples
from latentvla_jax.methods import find_method
from latentvla_jax.methods.onevl.processor import find_latent_spans, format_latent_block
from latentvla_jax.training.aot_compile import make_repeated_sample_experiment, make_synthetic_sample
from latentvla_jax.training.config import load_config
from latentvla_jax.training.initialization import get_parameter_shapes
from latentvla_jax.training.presets import SMOLVLM_MODEL
from latentvla_jax.training.train_step import compute_stage_losses
from latentvla_jax.training.trainer import build_experiment_stages
from latentvla_jax.weights.backbone import read_backbone
from latentvla_jax.weights.model_directory import ModelDirectory
from tests.fixtures.tiny_models import mark_slow_cases

CONFIG_NAMES = ("onevl", "answer_only", "explicit_cot", "coconut", "codi", "sim_cot", "last_vla", "lecdrive")


@pytest.fixture(scope="module")
def backbone(smolvlm_directory):
    """The released model with two layers in the decoder and in the vision tower."""
    backbone = read_backbone(ModelDirectory(smolvlm_directory))
    sections = {key: backbone.config[key] | {"num_hidden_layers": 2} for key in ("text_config", "vision_config")}
    return dataclasses.replace(backbone, config=backbone.config | sections, directory=None)


def build_preset(name, backbone, overrides):
    config = load_config(f"{name}:navsim_smolvlm", overrides)
    method_class = find_method(config.method)
    sample = method_class.processor_class.complete_synthetic_sample(
        method_class.make_settings(config.settings.to_dict()), make_synthetic_sample((256, 144))
    )
    return config, make_repeated_sample_experiment(config, backbone, sample)


def compute_total_loss(method, stage, trainable, frozen, batch):
    losses = compute_stage_losses(method, stage, trainable | frozen, batch)[0]
    assert losses.keys() == stage.losses.keys()
    return sum(total for total, _ in losses.values())


@pytest.mark.parametrize("name", mark_slow_cases(CONFIG_NAMES, "explicit_cot", "coconut", "codi"))
def test_preset_traces_gradients_of_every_supervised_stage(name, backbone):
    config, experiment = build_preset(name, backbone, {})
    assert config.init_from == SMOLVLM_MODEL
    shapes = get_parameter_shapes(experiment.method, config)
    stages = [stage for stage in build_experiment_stages(config, experiment, shapes) if not stage.grpo]
    assert stages
    for stage in stages:
        method, (trainable, frozen) = experiment.method.with_settings(stage.settings), stage.split_params(shapes)
        batch = collate_examples([method.processor.encode_example(experiment.train[0], stage.losses)])
        assert batch["pixels"].shape[2:] == (32**2, 16**2 * 3)
        compute_gradients = jax.grad(functools.partial(compute_total_loss, method, stage))
        assert jax.eval_shape(compute_gradients, trainable, frozen, batch).keys() == stage.trainable


def test_default_lora_targets_match_attention_and_decoder_mlp(backbone):
    config, experiment = build_preset("answer_only", backbone, {"lora.rank": "4"})
    paths = [path.split("/") for path in get_parameter_shapes(experiment.method, config) if path.endswith("/lora_a")]
    assert {path[-2] for path in paths if path[0] == "vision"} == {"q_proj", "k_proj", "v_proj", "out_proj"}
    assert sum(path[0] == "decoder" for path in paths) == 2 * 7


def test_latent_spans_cover_their_markers(backbone):
    chat = backbone.make_chat_processor(1, 1, 1)
    spans, token_ids = (
        find_latent_spans(chat.tokenize, 4, 2),
        chat.encode_text(format_latent_block(4, 2) + "<answer>[1"),
    )
    visual, language = (chat.tokenizer.decode(token_ids[s.start : s.stop]) for s in (spans.visual, spans.language))
    assert (visual, language) == (format_latent_block(4, 0) + "<", format_latent_block(0, 2)[1:] + "<")
