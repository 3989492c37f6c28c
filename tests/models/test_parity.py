"""Parity with transformers, on model directories that it saves with random weights."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import transformers
from flax.traverse_util import flatten_dict
from PIL import Image

from latentvla_jax.data.batch import collate_examples
from latentvla_jax.data.tokenizer import train_tokenizer
from latentvla_jax.inference.loading import fuse_linear_layers, quantize_linear_layers
from latentvla_jax.layers.attention import DecodeMask
from latentvla_jax.layers.remat import LayerStackConfig
from latentvla_jax.layers.sharding import get_tree_shardings, make_mesh
from latentvla_jax.methods.base import Method
from latentvla_jax.methods.model_inputs import ModelInputs
from latentvla_jax.methods.settings import MethodSettings
from latentvla_jax.weights.backbone import create_backbone, read_backbone
from latentvla_jax.weights.components import load_component
from latentvla_jax.weights.model_directory import ModelDirectory
from tests.fixtures.tiny_models import compute_relative_error, mark_slow_cases

RESPONSE = list(range(40, 52))
IMAGE_SIZES_AND_PROMPTS = [
    ([(96, 160)], "<image>Not square."),
    ([(64, 32), (288, 256)], "Two sizes: <image> and, longer than one block of queries, <image> as well."),
]
TEXT_CONFIG = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "rope_theta": 1000.0,
}
VISION_CONFIG = {"hidden_size": 16, "intermediate_size": 24, "depth": 3, "num_heads": 2}
QWEN3_VISION_CONFIG = {"num_position_embeddings": 64, "deepstack_visual_indexes": [0, 2]}
UNTIED = {"tie_word_embeddings": False}
DYNAMIC_ROPE = {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}, "max_position_embeddings": 32768}
MODELS = {
    "qwen3_vl-tied": ({"num_hidden_layers": 3}, QWEN3_VISION_CONFIG),
    "qwen3_vl-untied": ({"num_hidden_layers": 3, "attention_bias": True} | UNTIED, QWEN3_VISION_CONFIG),
    # The frames are 3 x 6, 2 x 1 and 10 x 9 tokens, and a window is 4 x 4.
    "qwen2_5_vl": ({"hidden_size": 64}, {}),
    # The frames are 2 x 3, 2 x 1 and 2 x 2 tiles, each with a thumbnail.
    "internvl": (UNTIED | DYNAMIC_ROPE, {"patch_size": 8, "image_size": 48}),
    # Each frame is one tile of 8 x 8 patches, which is 2 x 2 tokens.
    "idefics3": ({}, {"patch_size": 4, "image_size": 32}),
    "smolvlm-tied": ({"tie_word_embeddings": True, "attention_bias": True}, {"patch_size": 4, "image_size": 32}),
}
MAX_TILES = 6


@pytest.fixture(scope="module", params=mark_slow_cases(MODELS, "smolvlm-tied"))
def models(request, tmp_path_factory):
    """Returns the method, its parameters, and transformers' model and image processor."""
    directory, family = tmp_path_factory.mktemp("reference"), request.param.split("-")[0]
    text, vision = MODELS[request.param]
    backbone = create_backbone(
        train_tokenizer([prompt for _, prompt in IMAGE_SIZES_AND_PROMPTS]),
        TEXT_CONFIG | text,
        VISION_CONFIG | vision,
        family,
    )
    (directory / "config.json").write_text(json.dumps(backbone.config))
    torch.manual_seed(0)
    reference_model = transformers.AutoModelForImageTextToText.from_config(
        transformers.AutoConfig.from_pretrained(directory)
    )
    with torch.no_grad():
        for name, weight in reference_model.named_parameters():
            if weight.ndim == 1:
                weight.normal_(not name.endswith("bias"), 0.2)
            else:
                weight.normal_(0, weight[0].numel() ** -0.5)
    reference_model.save_pretrained(directory)
    backbone.tokenizer.save(str(directory / "tokenizer.json"))
    if family == "internvl":
        tiling_options = {"crop_to_patches": True, "max_patches": MAX_TILES}
        processor = transformers.GotOcr2ImageProcessorPil.from_dict(backbone.preprocessor | tiling_options)
    elif family in ("idefics3", "smolvlm"):
        processor = getattr(transformers, backbone.preprocessor["image_processor_type"] + "Pil")
        processor = processor.from_dict(backbone.preprocessor)
    else:
        processor = transformers.Qwen2VLImageProcessorPil.from_dict(backbone.preprocessor)
    processor.save_pretrained(directory)
    method = Method(read_backbone(ModelDirectory(directory)), MethodSettings(min_pixels=1024, max_tiles=MAX_TILES))
    params = {
        name: load_component(ModelDirectory(directory), method.get_component(name), lambda _, x: jnp.asarray(x))
        for name in ("vision", "decoder")
    }
    return method, params, reference_model, processor


@pytest.fixture(scope="module")
def reference(models):
    """Returns a padded batch, and transformers' logits and summed loss, computed one example at a time."""
    method, _, reference_model, processor = models
    rng = np.random.default_rng(0)
    examples, logits, loss = [], [], 0
    for sizes, prompt in IMAGE_SIZES_AND_PROMPTS:
        images = [rng.integers(0, 256, (*size, 3), np.uint8) for size in sizes]
        example = method.processor.chat.build_inputs(images, prompt, RESPONSE, 4096)
        examples.append(example | {"response": np.array(RESPONSE), "response_length": np.array(len(RESPONSE))})
        token_ids = torch.tensor(example["tokens"][None, : example["length"]]).long()
        pixels = processor([Image.fromarray(image) for image in images], return_tensors="pt")
        pixels.pop("num_patches", None)
        if "image_grid_thw" in pixels:
            pixels["mm_token_type_ids"] = (token_ids == reference_model.config.image_token_id).int()
        example_logits = reference_model(input_ids=token_ids, use_cache=False, **pixels).logits[0]
        loss += torch.nn.functional.cross_entropy(example_logits[-13:-1], token_ids[0, -12:], reduction="sum")
        logits.append(example_logits.detach().numpy())
    loss.backward()
    return collate_examples(examples), logits, loss.item()


def compute_image_features(method, params, batch):
    return jax.jit(method.encode_images)(params, ModelInputs.from_batch(batch).images)


@pytest.fixture(scope="module")
def image_features(models, reference):
    """Returns the batch's image features, so that the forward-only tests compile the vision tower once."""
    return compute_image_features(*models[:2], reference[0])


@jax.jit(static_argnums=0)
def compute_logits(method, params, inputs, features):
    return method.bind_component("decoder", params).compute_logits(method.run_decoder(params, inputs, features).hidden)


def compute_logit_error(method, params, reference, features=None):
    batch, expected, _ = reference
    if features is None:
        features = compute_image_features(method, params, batch)
    logits = compute_logits(method, params, ModelInputs.from_batch(batch), features)
    return max(
        compute_relative_error(actual[: len(example_logits)], example_logits)
        for actual, example_logits in zip(logits, expected, strict=True)
    )


def assert_gradients_match(method, params, reference_model, reference):
    batch, _, expected = reference

    def compute_loss(params, inputs):
        return method.compute_losses(params, inputs, ["main"])["main"][0]

    loss, grads = jax.jit(jax.value_and_grad(compute_loss))(params, ModelInputs.from_batch(batch))
    assert loss == pytest.approx(expected, rel=1e-5)
    actual_grads = {
        method.get_component(name).get_tensor_name(path): grad
        for name in grads
        for path, grad in flatten_dict(grads[name]).items()
    }
    actual_grads = {method.backbone.family_spec.get_stored_name(name): grad for name, grad in actual_grads.items()}
    expected_grads = {name: weight.grad for name, weight in reference_model.named_parameters()}
    assert actual_grads.keys() == expected_grads.keys()
    for name, grad in actual_grads.items():
        # Without RoPE, softmax cancels this bias, so both gradients are only rounding error.
        if name.startswith("model.vision_") and name.endswith(".k_proj.bias"):
            assert np.abs(grad).max() < 1e-5 * np.abs(actual_grads[name.replace("k_proj", "q_proj")]).max(), name
        else:
            assert compute_relative_error(grad, expected_grads[name]) < 1e-3, name


def test_logits_match_transformers(models, reference, image_features):
    assert compute_logit_error(*models[:2], reference, image_features) < 1e-4


def test_loss_and_gradients_match_transformers(models, reference):
    assert_gradients_match(*models[:3], reference)


@pytest.mark.slow
def test_gradients_match_transformers_with_sharding_scan_and_remat(models, reference):
    method, params, reference_model, _ = models
    mesh = make_mesh((1, 2, 2), devices=jax.devices("cpu")[:4])
    with jax.set_mesh(mesh):
        sharded_params = jax.device_put(params, get_tree_shardings(mesh, params))
        assert_gradients_match(
            method.with_stack_config(LayerStackConfig("attention", scan_layers=True)),
            sharded_params,
            reference_model,
            reference,
        )


@pytest.mark.slow
def test_fused_and_quantized_logits_match_transformers(models, reference):
    method, params = models[0], jax.tree.map(lambda leaf: leaf, models[1])
    fuse_linear_layers(params)
    assert compute_logit_error(method, params, reference) < 1e-4
    quantize_linear_layers(params["vision"])
    assert sum(leaf.dtype == jnp.int8 for leaf in jax.tree.leaves(params["vision"])) == 4 * VISION_CONFIG["depth"]
    assert 1e-4 < compute_logit_error(method, params, reference) < 0.1


def test_cached_decoding_matches_uncached_logits(models, reference, image_features):
    method, params, *_ = models
    batch, expected, _ = reference
    prompt = ModelInputs.from_batch(batch | {"length": batch["response_start"]})
    state, _ = jax.jit(method.prefill)(params, prompt, image_features)
    decoder = method.bind_component("decoder", params)
    tokens = np.array([RESPONSE] * 2)
    decode_mask = DecodeMask(state.lengths, np.broadcast_to(np.tri(12, dtype=bool), (2, 12, 12)))

    @jax.jit
    def compute_cached_logits(state):
        positions = state.positions[:, None] + np.arange(12)
        hidden, _ = decoder(decoder.embed(tokens), positions, cache=state.cache, decode_mask=decode_mask)
        return decoder.compute_logits(jnp.concatenate([state.hidden[:, None], hidden], 1))

    for actual, example_logits in zip(compute_cached_logits(state), expected, strict=True):
        assert compute_relative_error(actual, example_logits[-13:]) < 1e-4
