"""transformers' inputs and greedy output for SmolVLM, and our logits to compare with them."""

import jax
import torch
from PIL import Image

from latentvla_jax.methods.model_inputs import ModelInputs


def build_reference_inputs(processor, image_path, prompt, assistant_prefix="", **processor_options):
    """Returns the processor's tensors for a `prompt` that starts with its image tag."""
    content = [{"type": "image"}, {"type": "text", "text": prompt.removeprefix("<image>")}]
    text = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    with Image.open(image_path) as image:
        return processor(images=[image], text=text + assistant_prefix, return_tensors="pt", **processor_options)


@torch.no_grad()
def generate_reference(model, inputs, max_new_tokens):
    """Returns the greedy token ids, and the logits [length, vocabulary] of every position that was processed."""
    hidden_states = []
    hook = model.model.text_model.norm.register_forward_hook(lambda _, __, output: hidden_states.append(output[0]))
    sequence = model.generate(**inputs, do_sample=False, max_new_tokens=max_new_tokens)[0]
    hook.remove()
    return sequence[inputs["input_ids"].shape[1] :].tolist(), model.lm_head(torch.cat(hidden_states)).numpy()


@jax.jit(static_argnums=0)
def compute_logits(method, params, example):
    """Returns our teacher-forced logits [length, vocabulary] for one result of `ChatProcessor.build_inputs`."""
    inputs = ModelInputs.from_batch({key: array[None] for key, array in example.items()})
    hidden = method.run_decoder(params, inputs, method.encode_images(params, inputs.images)).hidden
    return method.decoder.bind({"params": params["decoder"]}).compute_logits(hidden)[0]
