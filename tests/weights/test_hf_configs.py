"""InternVL3 and Qwen2.5-VL model directories: exports in transformers, and the hub's older format in both libraries."""

import json
import re
import shutil
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
import torch
import transformers
from etils import epath
from PIL import Image

from latentvla_jax.benchmarks.roofline import count_vision_flops
from latentvla_jax.data.tokenizer import train_tokenizer
from latentvla_jax.methods.base import Method
from latentvla_jax.methods.export import write_export
from latentvla_jax.methods.settings import MethodSettings
from latentvla_jax.training.aot_compile import MODEL_SIZES, override_layer_counts
from latentvla_jax.utils.errors import InputError
from latentvla_jax.weights.backbone import create_backbone, read_backbone
from latentvla_jax.weights.components import check_unexpected_tensors, load_component
from latentvla_jax.weights.hf_configs import BACKBONE_FAMILIES
from latentvla_jax.weights.model_directory import SAFETENSORS_INDEX_FILE, ModelDirectory
from tests.fixtures.tiny_models import make_random_params

TOKENIZER = train_tokenizer(["user\nassistant\n"])
SETTINGS = MethodSettings(min_pixels=28**2)
HUB_PREFIXES = {
    "qwen2_5_vl": {"model.visual.": "visual.", "model.language_model.": "model."},
    "internvl": {"model.language_model.": "language_model.model.", "lm_head.": "language_model.lm_head.", "model.": ""},
}


@pytest.fixture(scope="module", params=["internvl-toy", "qwen2.5-toy"])
def exported_model(request, tmp_path_factory):
    text, vision = MODEL_SIZES[request.param]
    method = Method(create_backbone(TOKENIZER, text | {"tie_word_embeddings": False}, vision), SETTINGS)
    directory, params = tmp_path_factory.mktemp("model") / "export", make_random_params(method)
    write_export(epath.Path(directory), method, params, {})
    return directory, method, params


@pytest.fixture
def hub_directory(exported_model, tmp_path):
    """Returns a copy of the export with the hub's older tensor names and config layout."""
    directory, family = shutil.copytree(exported_model[0], tmp_path / "hub"), exported_model[1].backbone.family

    def get_hub_name(name):
        canonical_prefix = next((prefix for prefix in HUB_PREFIXES[family] if name.startswith(prefix)), "")
        return HUB_PREFIXES[family].get(canonical_prefix, "") + name.removeprefix(canonical_prefix)

    shard = directory / "model-00001.safetensors"
    tensors = {get_hub_name(name): tensor for name, tensor in safetensors.numpy.load_file(shard).items()}
    safetensors.numpy.save_file(tensors, shard, {"format": "pt"})
    (directory / SAFETENSORS_INDEX_FILE).write_text(
        json.dumps({"metadata": {}, "weight_map": dict.fromkeys(tensors, shard.name)})
    )
    config = json.loads((directory / "config.json").read_text())
    if family == "internvl":
        del config["tie_word_embeddings"], config["text_config"]["tie_word_embeddings"]
    else:
        config = config.pop("text_config") | config
        config["rope_scaling"] = {"type": "mrope", "mrope_section": config["rope_scaling"]["mrope_section"]}
        del config["vision_config"]["model_type"], config["vision_config"]["patch_size"]
    (directory / "config.json").write_text(json.dumps(config))
    return directory


def assert_transformers_loads_params(directory, method, params):
    model, loading_info = transformers.AutoModelForImageTextToText.from_pretrained(directory, output_loading_info=True)
    assert not any(loading_info.values())
    state_dict = model.state_dict()
    for name, tree in params.items():
        for path, leaf in jax.tree.leaves_with_path(tree):
            tensor_name = method.get_component(name).get_tensor_name(tuple(entry.key for entry in path))
            np.testing.assert_array_equal(state_dict.pop(tensor_name), leaf)
    assert not state_dict


def test_hub_format_loads_as_in_transformers_and_exports_again(exported_model, hub_directory, tmp_path):
    _, original_method, params = exported_model
    assert_transformers_loads_params(hub_directory, original_method, params)
    directory = ModelDirectory(hub_directory)
    method = Method(read_backbone(directory), SETTINGS)
    assert (method.backbone.decoder_config, method.backbone.vision_config) == (
        original_method.backbone.decoder_config,
        original_method.backbone.vision_config,
    )
    check_unexpected_tensors(directory, method.backbone.tensor_prefixes)
    loaded_params = {
        name: load_component(directory, method.get_component(name), lambda _, x: jnp.asarray(x)) for name in params
    }
    write_export(epath.Path(tmp_path / "again"), method, loaded_params, {})
    assert_transformers_loads_params(tmp_path / "again", method, params)
    assert read_backbone(ModelDirectory(tmp_path / "again")).decoder_config == original_method.backbone.decoder_config


@pytest.mark.parametrize("system", [None, "Drive."])
def test_exported_processor_matches_chat_token_ids(exported_model, monkeypatch, system):
    if not transformers.utils.is_torchvision_available():  # Only the video processor needs it.
        loaders = {
            "tokenizer": transformers.AutoTokenizer,
            "image_processor": transformers.AutoImageProcessor,
            "video_processor": types.SimpleNamespace(from_pretrained=lambda *_, **__: None),
        }
        monkeypatch.setattr(transformers.processing_utils, "MODALITY_TO_AUTOPROCESSOR_MAPPING", loaders)
        monkeypatch.setattr(transformers.ProcessorMixin, "check_argument_for_proper_class", lambda *_: None)
    directory, method, _ = exported_model
    frames = [np.zeros((*size, 3), np.uint8) for size in ((70, 150), (60, 60))]
    texts = [{"type": "text", "text": text} for text in ("Left: ", "\nand right: ", "Go.")]
    content = [texts[0], {"type": "image"}, texts[1], {"type": "image"}, texts[2]]
    processor = transformers.AutoProcessor.from_pretrained(directory)
    messages = [{"role": "system", "content": system}] * bool(system) + [{"role": "user", "content": content}]
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    expected = processor(images=list(map(Image.fromarray, frames)), text=text, return_tensors="pt")
    actual = method.processor.chat.build_inputs(frames, "Left: <image>\nand right: <image>Go.", [], 4096, system=system)
    assert actual["tokens"][: actual["length"]].tolist() == expected["input_ids"][0].tolist()
    assert ("You are a helpful assistant." in text) == (method.backbone.family == "qwen2_5_vl" and not system)
    if method.backbone.family == "internvl":
        assert method.backbone.image_limits == {"max_tiles": processor.image_processor.max_patches}


def test_export_adds_tokens_despite_source_tokenizer_files(tiny, tmp_path):
    backbone = read_backbone(ModelDirectory(tiny)).with_tokens(["<MT0>"], ["<DEPTH_TOKEN>"])
    method = Method(backbone, SETTINGS)
    write_export(epath.Path(tmp_path / "out"), method, {"vision": make_random_params(method)["vision"]}, {})
    text = "a<MT0>b<DEPTH_TOKEN>"
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    assert tokenizer(text)["input_ids"] == backbone.tokenizer.encode(text).ids


def test_model_directory_rejects_tensor_with_two_names(exported_model, hub_directory):
    index = json.loads((hub_directory / SAFETENSORS_INDEX_FILE).read_text())
    index["weight_map"] |= ModelDirectory(exported_model[0]).shards
    (hub_directory / SAFETENSORS_INDEX_FILE).write_text(json.dumps(index))
    with pytest.raises(InputError, match="one tensor under two names"):
        _ = ModelDirectory(hub_directory).shards


def test_read_backbone_rejects_unsupported_config(exported_model, tmp_path):
    directory = shutil.copytree(exported_model[0], tmp_path / "copy")
    valid_config = json.loads((directory / "config.json").read_text())
    family_cases = {
        "internvl": [
            ("vision_config", {"use_qk_norm": True}, "use_qk_norm is True"),
            ("vision_config", {"image_size": [64, 32]}, "only squares"),
            ("vision_config", {"image_size": 32}, "the preprocessor's size"),
            ("text_config", {"model_type": "llama"}, "model_type is 'llama'"),
        ],
        "qwen2_5_vl": [
            ("vision_config", {"window_size": 14}, "window_size is 14, which is smaller than one token"),
            ("vision_config", {"out_hidden_size": 8}, "out_hidden_size is 8"),
            ("vision_config", {"rope_parameters": {"rope_theta": 100.0}}, "vision rope_theta is 100.0"),
            (
                "text_config",
                {"rope_scaling": {"mrope_section": [1, 1, 1]}},
                "mrope_section [1, 1, 1] must sum to head_dim / 2",
            ),
        ],
    }
    for section, changes, message in [
        *family_cases[valid_config["model_type"]],
        ("text_config", {"rms_norm_eps": float("nan")}, "norm_eps cannot be nan"),
        ("text_config", {"num_hidden_layers": None}, "layers cannot be None"),
        ("text_config", {"use_sliding_window": True}, "use_sliding_window"),
        ("text_config", {"rope_scaling": {"type": "yarn"}}, "rope_type is 'yarn'"),
        ("text_config", {"rope_scaling": {"type": "yarn"}, "rope_parameters": {"rope_theta": 1e6}}, "is 'yarn'"),
        ("text_config", {"vocab_size": 64}, "vocab_size is 64, but the tokenizer has"),
        ("text_config", {"rope_scaling": {"type": "dynamic"}, "max_position_embeddings": 2048}, "is 'dynamic'"),
    ]:
        (directory / "config.json").write_text(json.dumps(valid_config | {section: valid_config[section] | changes}))
        with pytest.raises(InputError, match=f"config.json: .*{re.escape(message)}"):
            read_backbone(ModelDirectory(directory))


def test_create_backbone_rejects_unknown_family():
    with pytest.raises(InputError, match="Did you mean 'internvl'"):
        create_backbone(TOKENIZER, {}, {}, "internvl3")


@pytest.mark.parametrize("family", BACKBONE_FAMILIES)
@pytest.mark.parametrize("text", [{"num_attention_heads": 0}, {"num_key_value_heads": 5}, {"num_hidden_layers": 0}])
def test_create_backbone_rejects_invalid_sizes(family, text):
    with pytest.raises(InputError, match=r"^config.model"):
        create_backbone(TOKENIZER, text, {}, family)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("size", "expected_count"),
    [
        ("internvl-1b", 938_193_024),
        ("internvl-2b", 2_088_957_440),
        ("internvl-8b", 7_944_373_760),
        ("qwen2.5-3b", 3_754_622_976),
        ("qwen2.5-7b", 8_292_166_656),
    ],
)
def test_named_sizes_match_released_parameter_counts(size, expected_count):
    method = Method(create_backbone(TOKENIZER, *MODEL_SIZES[size]), SETTINGS)
    shapes = [method.get_component(name).shapes for name in method.component_names]
    assert sum(leaf.size for leaf in jax.tree.leaves(shapes)) == expected_count


@pytest.mark.parametrize("size", ["internvl-1b", "qwen2.5-3b"])
def test_vision_flops_match_pytorch_counter(size):
    from torch.utils.flop_counter import FlopCounterMode

    from latentvla_jax.benchmarks.pytorch_baseline import make_transformers_config, make_transformers_image_processor

    text, vision = override_layer_counts(MODEL_SIZES[size], 1, 2)
    small_sizes = {"hidden_size": 128, "intermediate_size": 256, "num_heads": 2, "patch_size": 2, "image_size": 32}
    text |= {"vocab_size": 384, "hidden_size": 64, "num_attention_heads": 2, "intermediate_size": 8}
    method = Method(create_backbone(TOKENIZER, text, vision | small_sizes), SETTINGS)
    frames = [np.zeros((28, 44, 3), np.uint8)]
    model = transformers.AutoModel.from_config(make_transformers_config(method), attn_implementation="eager")
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        model.get_image_features(**make_transformers_image_processor(method)(frames, return_tensors="pt"))
    actual = count_vision_flops(method, method.processor.chat.build_inputs(frames, "", [], 4096))
    assert actual == pytest.approx(counter.get_total_flops(), rel=0.01)
