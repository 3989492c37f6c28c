"""Model directories as other trainers save them: PEFT adapters, tied weights and tokenizer files."""

import errno
import functools
import json
import re
import shutil

import numpy as np
import pytest
import safetensors.numpy
import torch
import transformers
from etils import epath
from flax.traverse_util import flatten_dict
from tokenizers import Tokenizer

from latentvla_jax.data.tokenizer import train_tokenizer
from latentvla_jax.layers.remat import UNROLLED_STACK
from latentvla_jax.models.decoder import Decoder
from latentvla_jax.utils.errors import InputError
from latentvla_jax.weights import hf_export, text_tokenizer
from latentvla_jax.weights.backbone import read_backbone
from latentvla_jax.weights.components import load_component
from latentvla_jax.weights.model_directory import EMBEDDING_TENSOR, LM_HEAD_TENSOR, ModelDirectory
from latentvla_jax.weights.text_tokenizer import read_tokenizer

VOCAB_SIZE = 384
QUERY = "model.language_model.layers.1.self_attn.q_proj"
TEXT = "Plan  12.5 m, café <new><|im_end|>\n<think>"


@pytest.fixture(scope="module")
def base_tensors(tiny):
    """The float32 tensors of the main model, whose config ties the LM head."""
    shards = map(safetensors.numpy.load_file, tiny.glob("*.safetensors"))
    tensors = {name: x.astype(np.float32) for shard in shards for name, x in shard.items() if name.startswith("model.")}
    return tensors | {EMBEDDING_TENSOR: tensors[EMBEDDING_TENSOR][:VOCAB_SIZE]}


@pytest.fixture(scope="module")
def base_path(tiny, base_tensors, tmp_path_factory):
    """The main model with a small Qwen tokenizer, in both of its file formats, which makes loading fast."""
    path = tmp_path_factory.mktemp("base")
    for name in "config.json", "preprocessor_config.json":
        shutil.copyfile(tiny / name, path / name)
    save_tensors(path / "model.safetensors", base_tensors)
    train_tokenizer(["Plan a café"] * 2).model.save(str(path))
    tokenizer = transformers.Qwen2Tokenizer.from_pretrained(path, eos_token="<|im_end|>")
    tokenizer.save_pretrained(path)
    added_tokens = text_tokenizer.serialize_added_tokens(tokenizer.backend_tokenizer)
    update_json(path / "tokenizer_config.json", added_tokens_decoder=added_tokens)
    text_config = json.loads((path / "config.json").read_text())["text_config"]
    update_json(path / "config.json", image_token_id=1, text_config=text_config | {"vocab_size": VOCAB_SIZE})
    return path


@pytest.fixture
def model_path(base_path, tmp_path):
    return shutil.copytree(base_path, tmp_path / "model")


def save_tensors(path, tensors):
    safetensors.numpy.save_file(tensors, path, {"format": "pt"})


def update_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def load_model(path):
    """Returns the backbone, its components, and their parameters as NumPy arrays."""
    directory = ModelDirectory(path)
    backbone = read_backbone(directory)
    vision = backbone.make_vision_component(np.float32, UNROLLED_STACK)
    decoder = backbone.make_decoder_component(Decoder(backbone.decoder_config))
    components = {"vision": intern_component(vision), "decoder": intern_component(decoder)}
    return backbone, components, {name: load_component(directory, c, lambda _, x: x) for name, c in components.items()}


@functools.cache
def intern_component(component):
    """Returns the first equal component, whose shapes are already traced."""
    return component


def load_tensors(path):
    """Returns the loaded tensors under the names of transformers' state dict, which has an LM head even if tied."""
    _, components, params = load_model(path)
    tensors = {
        components[name].get_tensor_name(key): leaf
        for name, tree in params.items()
        for key, leaf in flatten_dict(tree).items()
    }
    return {LM_HEAD_TENSOR: tensors[EMBEDDING_TENSOR]} | tensors


def export_model(path, output_directory):
    hf_export.save_model_directory(epath.Path(output_directory), *load_model(path), {})
    return output_directory


def load_reference_model(path):
    return transformers.AutoModelForImageTextToText.from_pretrained(path, dtype=torch.float32)


def assert_tensors_equal(actual, expected):
    assert actual.keys() == expected.keys()
    for name, tensor in expected.items():
        np.testing.assert_array_equal(actual[name], tensor, err_msg=name)


@pytest.mark.parametrize("has_embedding", [True, False])
def test_tied_config_with_lm_head_loads_and_exports_as_in_transformers(
    model_path, base_tensors, tmp_path, has_embedding
):
    tensors = base_tensors | {LM_HEAD_TENSOR: base_tensors[EMBEDDING_TENSOR] + 1}
    if not has_embedding:
        del tensors[EMBEDDING_TENSOR]
    save_tensors(model_path / "model.safetensors", tensors)
    expected, export = load_reference_model(model_path).state_dict(), export_model(model_path, tmp_path / "export")
    for actual in load_tensors(model_path), load_tensors(export), load_reference_model(export).state_dict():
        assert_tensors_equal(actual, expected)
    assert read_backbone(ModelDirectory(export)).decoder_config.tie_word_embeddings != has_embedding


def test_untied_config_requires_embedding(model_path, base_tensors):
    tensors = {LM_HEAD_TENSOR if name == EMBEDDING_TENSOR else name: x for name, x in base_tensors.items()}
    save_tensors(model_path / "model.safetensors", tensors)
    update_json(model_path / "config.json", tie_word_embeddings=False)
    with pytest.raises(InputError, match=f"is missing tensors: {EMBEDDING_TENSOR}"):
        read_backbone(ModelDirectory(model_path))


def test_auxiliary_decoder_stays_tied_if_main_decoder_is_untied(tiny_export, tmp_path):
    path = shutil.copytree(tiny_export, tmp_path / "copy")
    tensors = safetensors.numpy.load_file(path / "model-00001.safetensors")
    save_tensors(path / "model.safetensors", tensors | {LM_HEAD_TENSOR: -tensors[EMBEDDING_TENSOR]})
    actual = ModelDirectory(path).read_tensor(f"_latent_cot_aux_decoder.{LM_HEAD_TENSOR}")
    np.testing.assert_array_equal(actual, tensors[f"_latent_cot_aux_decoder.{EMBEDDING_TENSOR}"])


def write_adapter(path, tensors=None, **options):
    """Writes a rank-4 adapter of `QUERY` with additional `tensors`, and returns the product B A."""
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=(4, 24)).astype(np.float32), rng.normal(size=(192, 4)).astype(np.float32)
    tensors = {f"{QUERY}.lora_A.weight": a, f"{QUERY}.lora_B.weight": b} | (tensors or {})
    path.mkdir(exist_ok=True)
    save_tensors(path / "adapter_model.safetensors", {f"base_model.model.{name}": x for name, x in tensors.items()})
    config = {"peft_type": "LORA", "r": 4, "lora_alpha": 8, "target_modules": ["q_proj"]} | options
    (path / "adapter_config.json").write_text(json.dumps(config))
    return b @ a


@pytest.mark.parametrize(
    ("name", "options", "scale"),
    [
        ("model", {}, 2),
        ("adapter", {}, 2),
        ("adapter", {"use_rslora": True}, 4),
        ("adapter", {"r": 16, "rank_pattern": {"q_proj": 4}, "alpha_pattern": {r"layers\.1\..*": 2}}, 0.5),
    ],
)
def test_adapter_is_merged_once_into_base_weights(model_path, base_tensors, tmp_path, name, options, scale):
    product = write_adapter(tmp_path / name, base_model_name_or_path=str(model_path), **options)
    actual = load_tensors(tmp_path / name)
    if not options:
        assert_tensors_equal(load_tensors(export_model(tmp_path / name, tmp_path / "export")), actual)
    expected = base_tensors | {LM_HEAD_TENSOR: base_tensors[EMBEDDING_TENSOR]}
    weight = expected.pop(f"{QUERY}.weight")
    np.testing.assert_allclose(actual.pop(f"{QUERY}.weight"), weight + scale * product, atol=1e-5)
    assert_tensors_equal(actual, expected)


def test_adapter_fingerprint_depends_on_adapter_weights(model_path, tmp_path):
    fingerprints = []
    for tensors in {}, {LM_HEAD_TENSOR: np.zeros((1, 24), np.float32)}:
        write_adapter(tmp_path / "adapter", tensors, base_model_name_or_path=str(model_path))
        fingerprints.append(ModelDirectory(tmp_path / "adapter").compute_fingerprint())
    assert fingerprints[0] != fingerprints[1]


@pytest.mark.parametrize(
    ("tensors", "options", "message"),
    [
        ({}, {"peft_type": "IA3"}, "peft_type is 'IA3'"),
        ({}, {"init_lora_weights": "pissa"}, "init_lora_weights='pissa' is not implemented"),
        ({}, {"layer_replication": [[0, 2]]}, "layer_replication=[[0, 2]] is not implemented"),
        ({}, {"r": 8}, f"r is 8 for {QUERY}"),
        ({}, {"lora_alpha": "8"}, "lora_alpha must be a number"),
        ({}, {"use_dora": True}, "needs the LoRA tensors ['A', 'B', 'magnitude_vector']"),
        ({}, {"target_modules": ["v_proj"]}, "which target_modules does not select"),
        ({}, {"layers_to_transform": 0}, "which target_modules does not select"),
        ({}, {"target_modules": "("}, "A module name or pattern is invalid"),
        ({"value_head.weight": np.zeros(1)}, {}, "changes value_head.weight, which"),
        ({f"{QUERY}.lora_B.weight": np.zeros((8, 4))}, {}, "trained on another model"),
        ({}, {"base_model_name_or_path": None}, "base_model_name_or_path: Expected the path or hub name"),
        ({}, {"base_model_name_or_path": "/missing/model"}, "base_model_name_or_path: /missing/model is not a"),
    ],
)
def test_read_backbone_rejects_unsupported_adapter(model_path, tmp_path, tensors, options, message):
    write_adapter(tmp_path / "adapter", tensors, **{"base_model_name_or_path": str(model_path)} | options)
    with pytest.raises(InputError, match=re.escape(message)):
        read_backbone(ModelDirectory(tmp_path / "adapter"))


def test_read_backbone_rejects_adapter_weights_without_config(model_path):
    write_adapter(model_path)
    (model_path / "adapter_config.json").unlink()
    with pytest.raises(InputError, match=r"has adapter_model\.safetensors but no adapter_config\.json"):
        read_backbone(ModelDirectory(model_path))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("options", "added_token_count", "use_safetensors"),
    [
        ({"target_modules": "all-linear", "bias": "all"}, 0, True),
        ({"target_modules": ["q_proj", "proj"], "use_dora": True, "use_rslora": True}, 0, True),
        ({"target_modules": ["q_proj", "qkv"], "rank_pattern": {"qkv": 2}, "alpha_pattern": {"q_proj": 3}}, 0, False),
        ({"target_modules": ["embed_tokens"]}, 0, True),
        ({"target_modules": ["lm_head"]}, 0, True),
        ({"target_modules": ["v_proj"], "layers_to_transform": [1], "modules_to_save": ["lm_head", "merger"]}, 0, True),
        ({"target_modules": ["v_proj"], "modules_to_save": ["embed_tokens"]}, 0, True),
        ({"target_modules": ["v_proj"], "modules_to_save": ["embed_tokens", "lm_head"]}, 8, True),
        ({"target_modules": ["v_proj"]}, 8, True),
    ],
)
def test_export_of_peft_adapter_matches_peft_logits(model_path, tmp_path, options, added_token_count, use_safetensors):
    import peft  # Slow to import.

    torch.manual_seed(0)
    model = load_reference_model(model_path)
    model.resize_token_embeddings(model.config.text_config.vocab_size + added_token_count, mean_resizing=False)
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, **options)).eval()
    token_ids = torch.tensor([[5, *[model.config.image_token_id] * 4, 6, 7]])
    inputs = {
        "input_ids": token_ids,
        "mm_token_type_ids": (token_ids == model.config.image_token_id).int(),
        "pixel_values": torch.randn(16, 1536),
        "image_grid_thw": torch.tensor([[1, 4, 4]]),
    }
    with torch.no_grad():
        base_logits = model(**inputs).logits
        for parameter in model.parameters():
            parameter += 0.05 * torch.randn_like(parameter) * parameter.requires_grad
        save_embeddings = bool(added_token_count) or "auto"
        model.save_pretrained(tmp_path / "adapter", use_safetensors, save_embedding_layers=save_embeddings)
        expected = model(**inputs).logits
        actual = load_reference_model(export_model(tmp_path / "adapter", tmp_path / "export"))(**inputs).logits
    assert (expected - base_logits).abs().max() > 1e-2
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def append_added_token(path):
    added_tokens = json.loads((path / "tokenizer_config.json").read_text())["added_tokens_decoder"]
    added_tokens[str(max(map(int, added_tokens)) + 1)] = {"content": "<new>", "special": False, "normalized": False}
    update_json(path / "tokenizer_config.json", added_tokens_decoder=added_tokens)


def append_legacy_added_token(path):
    config = json.loads((path / "tokenizer_config.json").read_text())
    (path / "added_tokens.json").write_text(
        json.dumps({"<new>": max(map(int, config.pop("added_tokens_decoder"))) + 1})
    )
    (path / "tokenizer_config.json").write_text(json.dumps(config))


@pytest.mark.parametrize(
    "modify",
    [
        lambda path: (path / "tokenizer.json").unlink(),
        append_added_token,
        append_legacy_added_token,
        lambda path: update_json(path / "tokenizer_config.json", additional_special_tokens=["<new>"]),
        lambda path: update_json(path / "tokenizer_config.json", add_prefix_space=True),
        lambda path: update_json(path / "tokenizer.json", normalizer={"type": "Lowercase"}),
    ],
)
def test_tokenizer_and_its_export_match_transformers(model_path, tmp_path, modify):
    modify(model_path)
    expected = transformers.AutoTokenizer.from_pretrained(model_path)(TEXT)["input_ids"]
    if (path := model_path / "tokenizer.json").exists():
        assert Tokenizer.from_file(str(path)).encode(TEXT).ids != expected
    backbone = read_backbone(ModelDirectory(model_path))
    hf_export.save_model_directory(epath.Path(tmp_path / "export"), backbone, {}, {}, {})
    assert backbone.tokenizer.encode(TEXT).ids == expected
    assert read_tokenizer(ModelDirectory(tmp_path / "export")).encode(TEXT).ids == expected
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "export")(TEXT)["input_ids"] == expected


def test_export_makes_transformers_keep_pre_tokenizer_of_gpt2_class(model_path, tmp_path):
    update_json(model_path / "tokenizer_config.json", tokenizer_class="GPT2Tokenizer")
    expected = read_tokenizer(ModelDirectory(model_path)).pre_tokenizer.pre_tokenize_str(TEXT)
    save_metadata(model_path, tmp_path / "export", b"")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "export").backend_tokenizer
    assert tokenizer.pre_tokenizer.pre_tokenize_str(TEXT) == expected


def test_read_tokenizer_skips_transformers_for_consistent_files(base_path, tiny_export, monkeypatch):
    monkeypatch.delattr(text_tokenizer, "_load_with_transformers")
    for path in base_path, tiny_export:
        expected = transformers.AutoTokenizer.from_pretrained(path)(TEXT)["input_ids"]
        assert read_tokenizer(ModelDirectory(path)).encode(TEXT).ids == expected


def test_read_tokenizer_runs_no_code_from_directory(model_path, tmp_path):
    expected = read_tokenizer(ModelDirectory(model_path)).encode(TEXT).ids
    (model_path / "tokenizer.json").unlink()
    (model_path / "custom.py").write_text(f"open({str(tmp_path / 'executed')!r}, 'w').close()")
    update_json(model_path / "tokenizer_config.json", auto_map={"AutoTokenizer": ["custom.Tokenizer", None]})
    assert read_tokenizer(ModelDirectory(model_path)).encode(TEXT).ids == expected
    assert not (tmp_path / "executed").exists()


def test_chat_processor_rejects_token_without_embedding(model_path):
    config = json.loads((model_path / "config.json").read_text())
    vocab_size = read_tokenizer(ModelDirectory(model_path)).get_vocab_size()
    update_json(model_path / "config.json", text_config=config["text_config"] | {"vocab_size": vocab_size})
    append_added_token(model_path)
    with pytest.raises(InputError, match=f"'<new>' has id {vocab_size:,}, but the model's vocab_size"):
        read_backbone(ModelDirectory(model_path)).make_chat_processor(1, 1, 1).encode_text("a<new>")


@pytest.mark.parametrize("changes", [{}, {"min_pixels": 1, "max_pixels": 2, "do_resize": False}])
def test_exported_preprocessor_has_given_image_limits(model_path, tmp_path, changes):
    update_json(model_path / "preprocessor_config.json", **changes)
    backbone = read_backbone(ModelDirectory(model_path)).with_image_limits(1024, 16384, 12)
    hf_export.save_model_directory(epath.Path(tmp_path / "export"), backbone, {}, {}, {})
    frame = np.zeros((300, 700, 3), np.uint8)
    grid = transformers.Qwen2VLImageProcessorPil.from_pretrained(tmp_path / "export")([frame])["image_grid_thw"][0]
    assert list(grid) == [1, 4, 12]
    assert backbone.image_limits == {"min_pixels": 1024, "max_pixels": 16384}


def save_metadata(model_path, target, content):
    hf_export.save_model_directory(
        epath.Path(target), read_backbone(ModelDirectory(model_path)), {}, {}, {"id": content}
    )


@pytest.mark.parametrize("is_existing_directory", [False, True])
def test_save_does_not_replace_concurrent_save(base_path, tmp_path, monkeypatch, is_existing_directory):
    target, publish_files = tmp_path / "export", hf_export._publish_files
    if is_existing_directory:
        target.mkdir()

    def publish_after_other_save(*arguments):
        monkeypatch.undo()
        save_metadata(base_path, target, b"first")
        publish_files(*arguments)

    monkeypatch.setattr(hf_export, "_publish_files", publish_after_other_save)
    with pytest.raises(InputError, match=f"{target} already contains a model"):
        save_metadata(base_path, target, b"second")
    assert (target / "id").read_bytes() == b"first"
    assert read_backbone(ModelDirectory(target)).family == "qwen3_vl"
    assert list(tmp_path.iterdir()) == [target]


def test_save_names_path_and_removes_staged_files_on_full_disk(base_path, tmp_path, monkeypatch):
    def raise_no_space(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(type(epath.Path(tmp_path)), "write_bytes", raise_no_space)
    with pytest.raises(OSError, match=f"No space left on device: '{tmp_path}/export/config.json'"):
        save_metadata(base_path, tmp_path / "export", b"")
    assert not list(tmp_path.iterdir())


def test_model_paths_expand_home_directory(model_path, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    write_adapter(tmp_path / "adapter", base_model_name_or_path="~/model")
    save_metadata("~/adapter", "~/export", b"saved")
    assert (tmp_path / "export/id").read_bytes() == b"saved"
