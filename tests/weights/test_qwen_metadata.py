"""The released Qwen configs and chat templates. The test data has no Qwen vocabulary, so prompts compare as text."""

import copy
import dataclasses
import json
import shutil

import jax
import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from transformers.utils.chat_template_utils import render_jinja_template

from latentvla_jax.data.tokenizer import train_tokenizer
from latentvla_jax.methods.base import Method
from latentvla_jax.methods.settings import MethodSettings
from latentvla_jax.weights.backbone import read_backbone
from latentvla_jax.weights.model_directory import ModelDirectory


@pytest.fixture(scope="module", params=["Qwen3-VL-4B-Instruct", "Qwen2.5-VL-3B-Instruct"])
def qwen_model(request, data, tmp_path_factory):
    """Returns a copy of the model's metadata directory, with a byte-level tokenizer added, and a method on it."""
    directory = tmp_path_factory.mktemp("qwen")
    for path in (data / "model_metadata" / request.param).iterdir():
        shutil.copyfile(path, directory / path.name)
    train_tokenizer([""]).save(str(directory / "tokenizer.json"))
    return directory, Method(read_backbone(ModelDirectory(directory)), MethodSettings())


def test_released_config_yields_transformers_tensor_shapes(qwen_model):
    directory, method = qwen_model
    with torch.device("meta"):
        model = transformers.AutoModelForImageTextToText.from_config(transformers.AutoConfig.from_pretrained(directory))
    shapes = {
        method.get_component(name).get_tensor_name(tuple(entry.key for entry in path)): leaf.shape
        for name in method.component_names
        for path, leaf in jax.tree.leaves_with_path(method.get_component(name).shapes)
    }
    assert shapes == {name: tuple(weight.shape) for name, weight in model.named_parameters()}
    assert method.decoder.config.rope_theta == model.config.text_config.rope_parameters["rope_theta"]


def test_released_special_tokens_match_chat_format(qwen_model):
    directory, method = qwen_model
    added_tokens = json.loads((directory / "tokenizer_config.json").read_text())["added_tokens_decoder"]
    stop_token_ids = json.loads((directory / "generation_config.json").read_text())["eos_token_id"]
    chat_template = method.processor.chat.chat_template
    assert added_tokens[str(method.backbone.config["image_token_id"])]["content"] == chat_template.image_token
    assert {added_tokens[str(index)]["content"] for index in stop_token_ids} == {
        chat_template.end_of_turn,
        chat_template.end_of_text,
    }


@pytest.mark.parametrize(
    "changes",
    [{}, {"size": None}, {"max_pixels": 50_000}, {"size": {"shortest_edge": 1024, "longest_edge": 16384}}],
)
def test_image_limits_match_transformers(qwen_model, changes):
    backbone = qwen_model[1].backbone
    preprocessor = backbone.preprocessor | changes
    size = transformers.Qwen2VLImageProcessorPil.from_dict(copy.deepcopy(preprocessor)).size
    limits = dataclasses.replace(backbone, preprocessor=preprocessor).image_limits
    assert limits == {"min_pixels": size["shortest_edge"], "max_pixels": size["longest_edge"]}


@pytest.mark.parametrize(("first_text", "system"), [("", None), ("Left: <image>\nFront: ", "\nDrive. "), ("", "")])
@pytest.mark.parametrize("has_response", [False, True])
def test_released_chat_template_matches_chat_processor(qwen_model, data, first_text, system, has_response):
    directory, method = qwen_model
    row = json.loads((data / "navsim" / "test.json").read_text())[0]
    prompt, response = first_text + row["messages"][0]["content"], f"<answer>{row['GT']}</answer>"
    content = []
    for text in prompt.split("<image>"):
        content += [{"type": "text", "text": text}, {"type": "image"}]
    messages = [{"role": "system", "content": system}] * (system is not None)
    messages += [{"role": "user", "content": content[:-1]}]
    messages += [{"role": "assistant", "content": response}] * has_response
    template = json.loads((directory / "chat_template.json").read_text())["chat_template"]
    (text,), _ = render_jinja_template([messages], chat_template=template, add_generation_prompt=not has_response)

    chat, frame = method.processor.chat, np.zeros((270, 480, 3), np.uint8)
    processor = transformers.Qwen2VLImageProcessorPil.from_pretrained(directory)
    image_token_count = int(np.prod(processor([Image.fromarray(frame)])["image_grid_thw"][0])) // chat.merge_size**2
    response_ids = [*chat.encode_text(response), *chat.end_of_turn_ids] if has_response else []
    example = chat.build_inputs([frame] * prompt.count("<image>"), prompt, response_ids, 4096, system=system)
    actual = chat.tokenizer.decode(example["tokens"][: example["length"]].tolist(), skip_special_tokens=False)
    assert actual == text.replace("<|image_pad|>", "<|image_pad|>" * image_token_count)
