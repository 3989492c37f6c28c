"""FLOP counts, device peak rates and the roofline estimate of a plan's latency.

FLOP counts include only matmuls, count causal attention at half, and exclude padding and recomputation.
"""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict

from latentvla_jax.data.batch import Example
from latentvla_jax.layers.linear import Params, matmul
from latentvla_jax.methods.base import Method
from latentvla_jax.methods.onevl.method import OneVL
from latentvla_jax.models.decoder import DecoderConfig
from latentvla_jax.training.stages import Stage

_BLOCK_PREFIXES = ("blocks", "vision_tower/encoder", "vision_model/encoder")
_PROJECTOR_PREFIXES = ("merger", "deepstack", "multi_modal_projector")


def count_parameters(shapes: Params, prefixes: str | tuple[str, ...] = "") -> int:
    """Returns the number of parameters under the top-level keys of `shapes` that start with `prefixes`."""
    return sum(
        leaf.size for name, tree in shapes.items() if name.startswith(prefixes) for leaf in jax.tree.leaves(tree)
    )


def count_vision_flops(method: Method, example: Example) -> float:
    """Returns the FLOPs of one forward pass of the vision tower over the images of `example`."""
    config, grids = method.backbone.vision_config, example["grids"].tolist()
    sizes = {path: leaf.size for path, leaf in flatten_dict(method.get_component("vision").shapes, sep="/").items()}
    block_parameters = sum(size for path, size in sizes.items() if path.startswith(_BLOCK_PREFIXES))
    projector_parameters = sum(size for path, size in sizes.items() if path.startswith(_PROJECTOR_PREFIXES))
    patch_count = sum(height * width for height, width in grids)
    attention_flops = 4 * sum(config.count_attention_pairs(*grid) for grid in grids) * config.hidden_size
    return 2 * patch_count * (block_parameters + projector_parameters / config.merge_size**2) + attention_flops


def count_decoder_flops(method: Method, component_name: str, token_count: Any, target_count: Any = 0) -> float:
    """Returns the FLOPs of one forward pass over `token_count` tokens, with logits for `target_count` of them."""
    component: Any = method.get_component(component_name)
    config: DecoderConfig = component.module.config
    token_count = float(token_count)
    attention_flops = 2 * token_count**2 * config.num_heads * config.head_dim * config.num_layers
    logit_flops = 2 * float(target_count) * config.vocab_size * config.hidden_size
    return 2 * token_count * count_parameters(component.shapes, "layers") + attention_flops + logit_flops


def count_prefill_flops(method: Method, example: Example) -> float:
    """Returns the FLOPs of the vision tower and the decoder over the prompt of `example`."""
    return count_vision_flops(method, example) + count_decoder_flops(method, "decoder", example["length"])


def count_training_flops(method: OneVL, stage: Stage, example: Example) -> float:
    """Returns the FLOPs of one example.

    A trained component costs three forward passes. A frozen one costs one, because it precedes all trained ones.
    """
    image_token_count = example["grids"].prod(-1).sum() // method.backbone.vision_config.merge_size**2
    forward_flops = [("vision", count_vision_flops(method, example))]
    if set(stage.losses) != {"pretraining"}:
        target_count = example["response_length"] if "main" in stage.losses else 0
        forward_flops.append(("decoder", count_decoder_flops(method, "decoder", example["length"], target_count)))
    for loss_name, modality, latent_count in (
        ("pretraining", "visual", 0),
        ("visual", "visual", len(method.processor.latent_spans.visual)),
        ("language", "language", len(method.processor.latent_spans.language)),
    ):
        if loss_name in stage.losses:
            name, target_count = f"{modality}_decoder", example[f"{modality}_length"]
            token_count = image_token_count + latent_count + target_count
            forward_flops.append((name, count_decoder_flops(method, name, token_count, target_count)))
    trained_names = {path.partition("/")[0] for path in stage.trainable}
    return sum(flops * (3 if name in trained_names else 1) for name, flops in forward_flops)


def get_stage_component_names(method: OneVL, stage: Stage) -> set[str]:
    """Returns the names of the components that the losses of `stage` evaluate."""
    loss_components = {
        "pretraining": ("visual_decoder",),
        "language": method.available_outputs["reasoning"],
        "visual": method.available_outputs["future"],
        "head": method.available_outputs["head"],
        "main": (),
    }
    backbone_components = ("vision",) if set(stage.losses) == {"pretraining"} else method.available_outputs["answer"]
    return {*backbone_components, *(name for loss_name in stage.losses for name in loss_components[loss_name])}


class DevicePeakRates(NamedTuple):
    """A device's measured compute throughput and memory bandwidth."""

    flops_per_second: float
    bytes_per_second: float


def measure_peak_rates(device: Any, dtype: Any) -> DevicePeakRates:
    """Times a large matmul, and a reduction over an array that is much larger than any cache."""
    matrix_size, block_count = (1536, 64) if device.platform == "cpu" else (8192, 1024)
    with jax.default_device(device):
        matrix = jax.random.normal(jax.random.key(0), (matrix_size, matrix_size), dtype)
        blocks = jnp.ones((block_count, 1024, 1024))
        multiply, reduce = jax.jit(matmul), jax.jit(lambda x: x.sum(-1))
        return DevicePeakRates(
            2 * matrix_size**3 / _measure_min_seconds(lambda: multiply(matrix, matrix)),
            blocks.nbytes / _measure_min_seconds(lambda: reduce(blocks)),
        )


def _measure_min_seconds(function: Callable[[], jax.Array], call_count: int = 5) -> float:
    """Returns the mean duration of a call in the fastest of three trials."""
    durations = []
    for _ in range(3):
        start_time = time.perf_counter()
        jax.block_until_ready([function() for _ in range(call_count)])
        durations.append((time.perf_counter() - start_time) / call_count)
    return min(durations)


def estimate_roofline_seconds(
    method: Method, example: Example, num_decode_steps: float, peak_rates: DevicePeakRates
) -> float:
    """Returns the duration of a compute-bound prefill and decode steps that each read the layers and LM head once."""
    config = method.backbone.decoder_config
    weight_count = (
        count_parameters(method.get_component("decoder").shapes, "layers") + config.vocab_size * config.hidden_size
    )
    decode_seconds = num_decode_steps * weight_count * method.dtype.itemsize / peak_rates.bytes_per_second
    return count_prefill_flops(method, example) / peak_rates.flops_per_second + decode_seconds
