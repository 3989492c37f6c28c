import json
import os
import re
import shutil

import huggingface_hub
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
import torch
import transformers
from etils import epath
from PIL import Image

from latentvla_jax import EgoState, InputError, Planner
from latentvla_jax.inference.outputs import OutputOptions
from latentvla_jax.methods.export import open_method, write_export
from latentvla_jax.weights.backbone import read_backbone
from latentvla_jax.weights.components import load_component
from latentvla_jax.weights.model_directory import SAFETENSORS_INDEX_FILE, ModelDirectory

EMBEDDING = "model.language_model.embed_tokens.weight"
UP_PROJECTION = "model.language_model.layers.1.mlp.up_proj.weight"
SHARD = "model-00001.safetensors"
LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"


def read_tensors(directory):
    return {
        name: tensor
        for file in directory.glob("*.safetensors")
        for name, tensor in safetensors.numpy.load_file(file).items()
    }


def test_export_round_trip_is_bit_identical(tiny, tmp_path):
    method = open_method(ModelDirectory(tiny), None, {})
    params = {
        name: load_component(ModelDirectory(tiny), method.get_component(name), lambda _, x: jnp.asarray(x))
        for name in method.component_names
    }
    write_export(epath.Path(tmp_path / "out"), method, params, method.assets)
    expected, actual = read_tensors(tiny), read_tensors(tmp_path / "out")
    assert len(expected) == 417
    assert {name: (tensor.dtype, tensor.shape, tensor.tobytes()) for name, tensor in actual.items()} == {
        name: (tensor.dtype, tensor.shape, tensor.tobytes()) for name, tensor in expected.items()
    }
    assert (
        open_method(ModelDirectory(tmp_path / "out"), None, {}).processor.latent_spans == method.processor.latent_spans
    )


def test_transformers_loads_export_and_generates_same_tokens(tiny_export):
    model, loading_info = transformers.Qwen3VLForConditionalGeneration.from_pretrained(
        tiny_export, output_loading_info=True
    )
    assert not loading_info["missing_keys"]
    assert all(name.startswith("_latent_cot_") for name in loading_info["unexpected_keys"])
    planner = Planner.from_pretrained(tiny_export, image_sizes=())
    frame = np.random.default_rng(0).integers(0, 256, (70, 150, 3), np.uint8)
    request = planner.prepare(frame, EgoState((3.0, 0.0)))

    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_export)
    processor = transformers.Qwen2VLImageProcessorPil.from_pretrained(tiny_export)
    pixels = processor([Image.fromarray(frame)], return_tensors="pt")
    content = [{"type": "image"}, {"type": "text", "text": request.prompt.removeprefix("<image>")}]
    text = tokenizer.apply_chat_template(
        [{"role": "user", "content": content}], add_generation_prompt=True, tokenize=False
    )
    text = (
        text.replace("<|image_pad|>", "<|image_pad|>" * (len(pixels["pixel_values"]) // 4))
        + request.assistant_prefix.text
    )
    token_ids = torch.tensor([tokenizer(text)["input_ids"]])
    is_image = (token_ids == model.config.image_token_id).int()
    expected = model.generate(token_ids, mm_token_type_ids=is_image, **pixels, do_sample=False, max_new_tokens=12)
    [plan] = planner.run_requests([request], OutputOptions(max_new_tokens=12))
    assert plan.tokens["answer"] == expected[0, token_ids.shape[1] :].tolist()


@pytest.fixture
def export_copy(tiny_export, tmp_path):
    return shutil.copytree(tiny_export, tmp_path / "copy")


def remove_auxiliary_tensors(tensors):
    for name in [name for name in tensors if name.startswith("_")]:
        del tensors[name]


def rewrite_tensors(directory, modify):
    tensors = read_tensors(directory)
    modify(tensors)
    for file in [*directory.glob("*.safetensors"), directory / SAFETENSORS_INDEX_FILE]:
        file.unlink()
    safetensors.numpy.save_file(tensors, directory / "model.safetensors")


@pytest.mark.parametrize(
    ("modify", "message"),
    [
        (lambda tensors: tensors.pop(UP_PROJECTION), f"is missing tensors: {UP_PROJECTION}"),
        (
            lambda tensors: tensors.update({UP_PROJECTION: tensors[UP_PROJECTION][:5]}),
            f"{UP_PROJECTION} is [5, 32] instead of [32, 32]",
        ),
        (
            lambda tensors: tensors.update({UP_PROJECTION.replace(".1.", ".9."): tensors[UP_PROJECTION]}),
            "unexpected tensors: model.language_model.layers.9",
        ),
        (
            lambda tensors: tensors.update({"adapter.weight": tensors[UP_PROJECTION]}),
            "unexpected tensors: adapter.weight",
        ),
        (
            lambda tensors: tensors.update({"_latent_cot_aux_decoder.lm_head.weight": -tensors[EMBEDDING]}),
            "ties _latent_cot_aux_decoder.lm_head.weight",
        ),
        (
            lambda tensors: tensors.pop("_latent_cot_latent_proj.3.bias"),
            "is missing tensors: _latent_cot_latent_proj.3.bias",
        ),
        (lambda tensors: [tensors.pop(name) for name in list(tensors) if "float_head" in name], "has no waypoint_head"),
    ],
)
def test_planner_reports_invalid_tensor(export_copy, modify, message):
    rewrite_tensors(export_copy, modify)
    with pytest.raises(InputError, match=re.escape(message)):
        Planner.from_pretrained(export_copy).load_components(OutputOptions(head=True, reasoning=True))


def test_planner_accepts_stored_tied_lm_head_and_missing_unused_components(export_copy):
    def modify(tensors):
        tensors["lm_head.weight"] = tensors[EMBEDDING]
        remove_auxiliary_tensors(tensors)

    rewrite_tensors(export_copy, modify)
    assert "lm_head" not in Planner.from_pretrained(export_copy).params["decoder"]


def test_planner_requires_latent_counts_for_directory_without_manifest(export_copy):
    rewrite_tensors(export_copy, remove_auxiliary_tensors)
    (export_copy / "latentvla.json").unlink()
    with pytest.raises(InputError, match="plain model directory"):
        Planner.from_pretrained(export_copy)
    assert (
        Planner.from_pretrained(export_copy, num_latent=0, num_latent_vis=0).method.processor.latent_spans.length == 0
    )


def update_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (
            lambda directory: (directory / "model-00001.safetensors").write_bytes(b"half"),
            "model-00001.safetensors is corrupt",
        ),
        (lambda directory: (directory / SHARD).rename(directory / "other.safetensors"), f"has no {SHARD}"),
        (lambda directory: (directory / "config.json").write_text("{"), "config.json is not valid JSON"),
        (lambda directory: (directory / "tokenizer.json").write_text("{}"), "tokenizer.json is not a tokenizer"),
        (lambda directory: (directory / SAFETENSORS_INDEX_FILE).unlink(), "Pickles are not loaded"),
        (
            lambda directory: update_json(
                directory / SAFETENSORS_INDEX_FILE, weight_map={UP_PROJECTION: "../other.safetensors"}
            ),
            "weight_map from tensor names to files in the directory",
        ),
        (lambda directory: update_json(directory / "config.json", model_type="llava"), "model_type is 'llava'"),
        (lambda directory: update_json(directory / "config.json", vision_config={}), "is missing 'hidden_size'"),
        (lambda directory: update_json(directory / "latentvla.json", format_version=2), "Format version 2"),
        (
            lambda directory: np.savez(directory / "latentvla_assets.npz", code=np.array([print])),
            "latentvla_assets.npz is corrupt",
        ),
        (lambda directory: update_json(directory / "preprocessor_config.json", resample=2), "resample is 2; only 3"),
        (lambda directory: update_json(directory / "preprocessor_config.json", image_std="1"), "image_std cannot be"),
        (shutil.rmtree, "is not a directory"),
        (lambda directory: (directory / "config.json").write_text("[" * 10**6), "config.json is nested more than 64"),
        (
            lambda directory: update_json(directory / "tokenizer_config.json", key=json.loads("[" * 99 + "]" * 99)),
            "tokenizer_config.json is nested more than 64",
        ),
        (lambda directory: (directory / "tokenizer.json").unlink(), "has no tokenizer.json, and no vocab.json"),
        (lambda directory: (directory / "config.json").write_text(""), "config.json is not valid JSON"),
        (
            lambda directory: os.truncate(directory / SHARD, (directory / SHARD).stat().st_size - 1),
            f"{SHARD} is corrupt or incomplete",
        ),
        (lambda directory: (directory / SHARD).write_text(LFS_POINTER), f"{SHARD} is only a Git LFS pointer"),
        (
            lambda directory: (directory / "tokenizer.json").write_text(LFS_POINTER),
            "tokenizer.json is only a Git LFS pointer",
        ),
        (lambda directory: (directory / SHARD).unlink() or (directory / SHARD).symlink_to("../blobs/1"), "broken link"),
        (
            lambda directory: update_json(directory / "config.json", quantization_config={"quant_method": "fp8"}),
            "is quantized",
        ),
        (
            lambda directory: rewrite_tensors(
                directory, lambda tensors: tensors.update({UP_PROJECTION: tensors[UP_PROJECTION].astype(np.int8)})
            ),
            f"stores {UP_PROJECTION} as I8",
        ),
        (
            lambda directory: update_json(directory / "preprocessor_config.json", do_normalize=False),
            "do_normalize is False",
        ),
        (
            lambda directory: update_json(directory / "preprocessor_config.json", image_std=[0, 0, 0]),
            "image_std cannot be",
        ),
        (
            lambda directory: update_json(directory / "latentvla.json", settings={"num_latent": "2"}),
            "num_latent='2' is invalid: it should be a valid integer",
        ),
    ],
)
def test_open_method_rejects_corrupt_directory_before_reading_tensors(export_copy, corrupt, message):
    corrupt(export_copy)
    with pytest.raises(InputError, match=re.escape(message)):
        open_method(ModelDirectory(export_copy), None, {})


def test_model_directory_prefers_single_file_to_stale_index(export_copy):
    safetensors.numpy.save_file(
        read_tensors(export_copy) | {UP_PROJECTION: np.zeros((32, 32), np.float32)}, export_copy / "model.safetensors"
    )
    assert not ModelDirectory(export_copy).read_tensor(UP_PROJECTION).any()


def test_read_backbone_prefers_processor_config_to_preprocessor_config(export_copy):
    preprocessor_config = json.loads((export_copy / "preprocessor_config.json").read_text()) | {"image_mean": 0.25}
    (export_copy / "processor_config.json").write_text(json.dumps({"image_processor": preprocessor_config}))
    assert transformers.Qwen2VLImageProcessorPil.from_pretrained(export_copy).image_mean == 0.25
    assert read_backbone(ModelDirectory(export_copy)).vision_config.mean == (0.25,) * 3


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("runs/demo/exprot", "is not a directory. Did you mean runs/demo/export?"),
        ("runs/deno", "is not a directory. Did you mean runs/demo?"),
        ("runs/x", "its owner must not be a local directory"),
        ("run/demo", "HF_HUB_OFFLINE is set, and the cache is incomplete. Did you mean runs/demo?"),
        ("some/model--2", "the hub download failed: Cannot have --"),
        ("runs/demo", "has no config.json. Did you mean runs/demo/export?"),
        ("runs/demo/export/config.json", "Specify the directory that contains this file"),
        ("runs/demo/export", "model_type is 'gpt2'"),
    ],
)
def test_read_backbone_explains_invalid_location(tmp_path, monkeypatch, name, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs/demo/export").mkdir(parents=True)
    (tmp_path / "runs/demo/export/config.json").write_text('{"model_type": "gpt2"}')
    with pytest.raises(InputError, match=re.escape(message)):
        read_backbone(ModelDirectory(name))


@pytest.mark.parametrize(
    ("error_name", "message"), [("GatedRepoError", "is gated"), ("RepositoryNotFoundError", "no such")]
)
def test_read_backbone_explains_hub_access_errors(monkeypatch, error_name, message):
    def raise_hub_error(*_, **__):
        error = getattr(huggingface_hub.errors, error_name)
        raise error.__new__(error)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", raise_hub_error)
    with pytest.raises(InputError, match=message):
        read_backbone(ModelDirectory("some/model"))


def test_model_directory_raises_oserror_on_hub_timeout(monkeypatch):
    def raise_timeout(*arguments, **options):
        raise TimeoutError("timed out")

    monkeypatch.setattr(huggingface_hub, "snapshot_download", raise_timeout)
    with pytest.raises(OSError, match="the hub download failed: timed out"):
        ModelDirectory("some/model").find_file("config.json")


def test_planner_opens_hub_name_offline_with_required_shards_and_prompt_format(tiny, tmp_path, monkeypatch):
    """The cache has the layout of `hf download`: symlinks, and no record of which files the model does not have."""
    model, revision = tmp_path / "models--xiaomi-research--OneVL_NAVSIM", "a" * 40
    (snapshot := model / "snapshots" / revision).mkdir(parents=True)
    (model / "refs").mkdir()
    (model / "refs/main").write_text(revision)
    for file in (*tiny.glob("*.json"), tiny / "model-00001-of-00003.safetensors"):
        (snapshot / file.name).symlink_to(file)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    planner = Planner.from_pretrained("xiaomi-research/OneVL_NAVSIM")
    assert (planner.prompt_format.name, planner.method.backbone.directory.compute_fingerprint()) == ("navsim", revision)
    with pytest.raises(InputError, match=r"Cannot download model-0000.-of-00003.safetensors .*HF_HUB_OFFLINE"):
        planner.load_components(OutputOptions(reasoning=True))
