"""SmolVLM's model directories and preprocessing against transformers, on tiny random models."""

import json
import shutil

import jax.numpy as jnp
import numpy as np
import pytest
import transformers
from etils import epath
from PIL import Image

from latentvla_jax.data.processor import resize_and_tile
from latentvla_jax.data.tokenizer import train_tokenizer
from latentvla_jax.methods.base import Method
from latentvla_jax.methods.export import write_export
from latentvla_jax.methods.settings import MethodSettings
from latentvla_jax.utils.errors import InputError
from latentvla_jax.weights.backbone import create_backbone, read_backbone
from latentvla_jax.weights.components import load_component
from latentvla_jax.weights.model_directory import ModelDirectory
from tests.fixtures.tiny_models import make_random_params

TEXT_SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
VISION_SIZES = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2, "patch_size": 4}
TILE_SIZE = 32


@pytest.fixture(scope="module")
def exported_model(tmp_path_factory):
    text, vision = TEXT_SIZES | {"num_key_value_heads": 1}, VISION_SIZES | {"image_size": TILE_SIZE}
    backbone = create_backbone(train_tokenizer(["User: Left: Assistant:"]), text, vision, "idefics3")
    method, directory = Method(backbone, MethodSettings()), tmp_path_factory.mktemp("smolvlm") / "export"
    params = make_random_params(method)
    write_export(epath.Path(directory), method, params, {})
    return directory, method, params


def update_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def make_frame(height, width):
    return np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)


def compute_reference_pixels(directory, frame):
    processor = transformers.Idefics3ImageProcessorPil.from_pretrained(directory, do_rescale=False, do_normalize=False)
    ((pixels,),) = processor([Image.fromarray(frame)])["pixel_values"]
    return np.ravel(pixels.transpose(1, 2, 0))


@pytest.mark.parametrize("has_nested_config", [False, True])
def test_export_restores_tensor_names_and_disables_image_splitting(exported_model, tmp_path, has_nested_config):
    source = shutil.copytree(exported_model[0], tmp_path / "source")
    update_json(source / "preprocessor_config.json", do_image_splitting=True)
    if has_nested_config:
        preprocessor = json.loads((source / "preprocessor_config.json").read_text())
        update_json(source / "processor_config.json", image_processor=preprocessor)
    method = Method(read_backbone(ModelDirectory(source)), MethodSettings())
    params = {
        name: load_component(ModelDirectory(source), method.get_component(name), lambda _, x: jnp.asarray(x))
        for name in method.component_names
    }
    write_export(epath.Path(tmp_path / "export"), method, params, {})

    model, loading_info = transformers.AutoModelForImageTextToText.from_pretrained(
        tmp_path / "export", output_loading_info=True
    )
    assert not any(loading_info.values())
    expected = exported_model[2]["decoder"]["embed_tokens"]["weight"]
    np.testing.assert_array_equal(model.state_dict()["model.text_model.embed_tokens.weight"], expected)
    assert not transformers.AutoProcessor.from_pretrained(tmp_path / "export").image_processor.do_image_splitting


@pytest.mark.parametrize(("first_text", "system"), [("", None), ("Left: ", "Drive."), ("", "")])
def test_layout_matches_processor_token_ids(exported_model, first_text, system):
    directory, method, _ = exported_model
    frames = [make_frame(70, 150), make_frame(60, 60)]
    first, second, third = ({"type": "text", "text": text} for text in (first_text, "\nand right: ", "Go."))
    content = [*[first] * bool(first_text), {"type": "image"}, second, {"type": "image"}, third]
    processor = transformers.AutoProcessor.from_pretrained(directory)
    system_turns = [] if system is None else [{"role": "system", "content": [{"type": "text", "text": system}]}]
    messages = [*system_turns, {"role": "user", "content": content}]
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    expected = processor(images=list(map(Image.fromarray, frames)), text=text)["input_ids"][0]
    example = method.processor.chat.build_inputs(
        frames, f"{first_text}<image>\nand right: <image>Go.", [], 4096, system=system
    )
    assert example["tokens"][: example["length"]].tolist() == expected
    assert processor.tokenizer.eos_token_id in method.processor.chat.stop_token_ids


@pytest.mark.parametrize("do_resize", [True, False])
@pytest.mark.parametrize("size", [(108, 192), (301, 97), (33, 32), (1, 500)])
def test_layout_matches_processor_pixels(exported_model, tmp_path, size, do_resize):
    directory, frame = shutil.copytree(exported_model[0], tmp_path / "copy"), make_frame(*size)
    update_json(directory / "preprocessor_config.json", do_resize=do_resize)
    chat = Method(read_backbone(ModelDirectory(directory)), MethodSettings(frame_size=(64, 32))).processor.chat
    expected = compute_reference_pixels(directory, frame)
    np.testing.assert_array_equal(chat.build_inputs([frame], "", [], 4096)["pixels"].ravel(), expected)


@pytest.mark.parametrize("size", [(108, 192), (301, 97)])
def test_device_resize_matches_processor_pixels(exported_model, size):
    directory, method, _ = exported_model
    frame, tile_grids = make_frame(*size), tuple(method.processor.chat.tiling.select_tile_grids(*size))
    pixels = resize_and_tile([frame], (tile_grids,), (1, TILE_SIZE**2, 3))
    np.testing.assert_array_equal(np.ravel(pixels), compute_reference_pixels(directory, frame))


@pytest.mark.parametrize(
    ("section", "changes", "message"),
    [
        ("text_config", {"model_type": "mistral"}, "model_type is 'mistral'"),
        ("text_config", {"mlp_bias": True}, "mlp_bias is True"),
        ("vision_config", {"hidden_act": "gelu"}, "hidden_act is 'gelu'"),
        ("vision_config", {"image_size": 36}, "image_size is 36"),
        (None, {"max_image_size": {"longest_edge": 64}}, "max_image_size"),
        (None, {"resample": 2}, "resample is 2"),
        (None, {"size": {"longest_edge": 10**6}}, "size.longest_edge .* 1000000"),
    ],
)
def test_read_backbone_rejects_unsupported_config(exported_model, tmp_path, section, changes, message):
    directory = shutil.copytree(exported_model[0], tmp_path / "copy")
    if section:
        update_json(directory / "config.json", **{section: exported_model[1].backbone.config[section] | changes})
    else:
        update_json(directory / "preprocessor_config.json", **changes)
    with pytest.raises(InputError, match=message):
        read_backbone(ModelDirectory(directory))
