"""`infer` on model directories as other trainers save them, compared with transformers."""

import json
import subprocess
import sys

import pytest
import safetensors.torch
import torch
import transformers
from PIL import Image

from latentvla_jax.cli.main import main

IMAGE_TOKEN_COUNTS = {
    "pixel_limit": 10,
    "lora_adapter": 66,
    "slow_tokenizer": 66,
    "tied_config_with_lm_head": 66,
    "lm_head_only": 66,
}
TOKEN_LIMIT = 8


def load_reference_model(directory):
    """Merges a LoRA adapter as PEFT does, which is not a dependency."""
    config_path = directory / "adapter_config.json"
    if not config_path.exists():
        return transformers.AutoModelForImageTextToText.from_pretrained(directory, dtype=torch.float32)
    config = json.loads(config_path.read_text())
    model = load_reference_model(directory.with_name("pixel_limit"))  # It has the same base weights.
    adapter = safetensors.torch.load_file(directory / "adapter_model.safetensors")
    for name in (name for name in adapter if "lora_A" in name):
        weight = model.get_parameter(name.removeprefix("base_model.model.").replace(".lora_A", ""))
        weight.data += config["lora_alpha"] / config["r"] * adapter[name.replace("lora_A", "lora_B")] @ adapter[name]
    return model


def generate_reference_answer(directory, image_path, image_token_count):
    """Returns the generated text and the mean entropy of its tokens."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(directory)
    image_processor = transformers.Qwen2VLImageProcessorPil.from_pretrained(directory)
    image_inputs = image_processor(Image.open(image_path), return_tensors="pt")
    assert image_inputs["image_grid_thw"].prod() // 4 == image_token_count
    image_text = f"<|vision_start|>{'<|image_pad|>' * image_token_count}<|vision_end|>"
    # Token healing leaves out the final ">", which may merge with the start of the answer.
    text = f"<|im_start|>user\n{image_text}Plan.<|im_end|>\n<|im_start|>assistant\n<answer"
    token_ids, model = tokenizer(text, return_tensors="pt")["input_ids"], load_reference_model(directory)
    output = model.generate(
        token_ids,
        mm_token_type_ids=(token_ids == model.config.image_token_id).int(),
        **image_inputs,
        do_sample=False,
        max_new_tokens=TOKEN_LIMIT,
        output_logits=True,
        return_dict_in_generate=True,
    )
    entropy = torch.distributions.Categorical(logits=torch.cat(output.logits).double()).entropy().mean().item()
    return tokenizer.decode(output.sequences[0, token_ids.shape[1] :]), entropy


@pytest.mark.slow
def test_infer_matches_transformers_on_checkpoint_cases(data, tmp_path):
    cases = data / "cases" / "checkpoints"
    subprocess.run([sys.executable, cases / "write_checkpoints.py", tmp_path], check=True)
    for name, image_token_count in IMAGE_TOKEN_COUNTS.items():
        output_path = tmp_path / f"{name}.json"
        paths = f"--model_path={tmp_path / name}", f"--test_set_path={cases}/test.jsonl", f"--output_path={output_path}"
        flags = "--method=answer_only", "--dtype=float32", f"--max_new_tokens={TOKEN_LIMIT}", "--device=cpu:0"
        main(["infer", *paths, *flags])
        [row] = json.loads(output_path.read_text())
        expected_text, expected_entropy = generate_reference_answer(tmp_path / name, cases / "a.png", image_token_count)
        assert row["output_text"] == expected_text, name
        assert row["avg_entropy"] == pytest.approx(expected_entropy, abs=1e-4), name
