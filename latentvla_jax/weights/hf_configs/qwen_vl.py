"""The Hugging Face configs of Qwen2.5-VL and Qwen3-VL."""

import dataclasses
import math

from PIL import Image
from tokenizers import Tokenizer

from latentvla_jax.data.images import MAX_PIXELS
from latentvla_jax.data.processor import QWEN_CHAT_TEMPLATE
from latentvla_jax.layers.attention import get_interleaved_rope_axes, get_sectioned_rope_axes
from latentvla_jax.models.decoder import DecoderConfig
from latentvla_jax.models.qwen_vl import (
    VISION_ROPE_THETA,
    Qwen3VisionConfig,
    Qwen3VisionTower,
    Qwen25VisionConfig,
    Qwen25VisionTower,
)
from latentvla_jax.models.vision import VisionTowerConfig
from latentvla_jax.utils.errors import InputError
from latentvla_jax.weights.hf_configs.base import (
    QWEN2_DECODER_FIELDS,
    QWEN3_VISION_KEYS,
    BackboneFamily,
    HFConfigDict,
    check_divisible,
    check_resampling_filter,
    check_supported_value,
    create_text_config,
    omit_keys,
    parse_normalization,
    parse_text_config,
)

_DEFAULT_IMAGE_SIZE = {"shortest_edge": 56**2, "longest_edge": 1280 * 28**2}  # transformers' default, in pixels.


class QwenFamily(BackboneFamily):
    architecture: str
    processor: str
    video_processor: str
    normalization: HFConfigDict

    def parse_image_limits(self, preprocessor: HFConfigDict) -> HFConfigDict:
        """As in transformers, the older keys `min_pixels` and `max_pixels` take precedence over `size`."""
        if preprocessor.get("do_resize") is False:
            return {"min_pixels": 1, "max_pixels": MAX_PIXELS}
        size = preprocessor.get("size") or _DEFAULT_IMAGE_SIZE
        return {
            key: size[size_key] if preprocessor.get(key) is None else preprocessor[key]
            for key, size_key in (("min_pixels", "shortest_edge"), ("max_pixels", "longest_edge"))
        }

    def set_image_limits(self, preprocessor: HFConfigDict, limits: dict[str, int]) -> HFConfigDict:
        size = {"shortest_edge": limits["min_pixels"], "longest_edge": limits["max_pixels"]}
        return omit_keys(preprocessor, "min_pixels", "max_pixels", "do_resize") | {"size": size}

    def make_processor_files(self, config: HFConfigDict, preprocessor: HFConfigDict) -> dict[str, HFConfigDict]:
        video = omit_keys(preprocessor, "image_processor_type") | {"video_processor_type": self.video_processor}
        return {"video_preprocessor_config.json": video}

    def _assemble_configs(
        self, tokenizer: Tokenizer, text: HFConfigDict, vision: HFConfigDict
    ) -> tuple[HFConfigDict, HFConfigDict]:
        """Returns the config and the preprocessor config for complete `text` and `vision` configs."""
        config = {
            "architectures": [self.architecture],
            "model_type": self.name,
            "image_token_id": tokenizer.token_to_id("<|image_pad|>"),
            "video_token_id": tokenizer.token_to_id("<|video_pad|>"),
            "vision_start_token_id": tokenizer.token_to_id("<|vision_start|>"),
            "vision_end_token_id": tokenizer.token_to_id("<|vision_end|>"),
            "tie_word_embeddings": text["tie_word_embeddings"],
            "text_config": text,
            "vision_config": {"model_type": self.name, "out_hidden_size": text["hidden_size"]} | vision,
        }
        token_area = (vision["patch_size"] * vision["spatial_merge_size"]) ** 2
        preprocessor = {
            "size": {"shortest_edge": token_area, "longest_edge": 4096**2},
            "patch_size": vision["patch_size"],
            "temporal_patch_size": vision["temporal_patch_size"],
            "merge_size": vision["spatial_merge_size"],
            **self.normalization,
            "processor_class": self.processor,
            "image_processor_type": "Qwen2VLImageProcessorFast",
        }
        return config, preprocessor


def parse_qwen_vision_fields(vision: HFConfigDict, preprocessor: HFConfigDict) -> HFConfigDict:
    """Returns the config fields that both Qwen vision towers have."""
    check_divisible("the vision hidden_size", vision["hidden_size"], 4 * vision["num_heads"])
    check_supported_value(
        "the vision rope_theta",
        (vision.get("rope_parameters") or {}).get("rope_theta", VISION_ROPE_THETA),
        VISION_ROPE_THETA,
    )
    check_resampling_filter(preprocessor, Image.Resampling.BICUBIC)
    config = VisionTowerConfig(
        hidden_size=vision["hidden_size"],
        intermediate_size=vision["intermediate_size"],
        num_layers=vision["depth"],
        num_heads=vision["num_heads"],
        output_size=vision["out_hidden_size"],
        patch_size=vision["patch_size"],
        merge_size=vision["spatial_merge_size"],
        **parse_normalization(preprocessor),
    )
    return dataclasses.asdict(config) | {"temporal_patch_size": vision["temporal_patch_size"]}


# Qwen2.5-VL. A new model has the sizes of the 3B model.

_QWEN25_TEXT_3B: HFConfigDict = {
    "hidden_size": 2048,
    "intermediate_size": 11008,
    "num_hidden_layers": 36,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
}
# transformers' defaults, which some of its versions omit from the file.
_QWEN25_VISION_DEFAULTS: HFConfigDict = {
    "depth": 32,
    "hidden_act": "silu",
    "intermediate_size": 3420,
    "num_heads": 16,
    "patch_size": 14,
    "spatial_merge_size": 2,
    "temporal_patch_size": 2,
    "window_size": 112,
    "fullatt_block_indexes": [7, 15, 23, 31],
}
_QWEN25_NORMALIZATION = {
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
}
_TOP_LEVEL_KEY_PREFIXES = ("architectures", "model_type", "transformers_version", "image_", "video_", "vision_")
_WINDOW_TOKENS, _FULL_ATTENTION_INTERVAL = 4, 8


class Qwen25VL(QwenFamily):
    name = "qwen2_5_vl"
    tower_class = Qwen25VisionTower
    chat_template = dataclasses.replace(QWEN_CHAT_TEMPLATE, system="You are a helpful assistant.")
    architecture = "Qwen2_5_VLForConditionalGeneration"
    processor, video_processor, normalization = "Qwen2_5_VLProcessor", "Qwen2VLVideoProcessor", _QWEN25_NORMALIZATION

    def normalize_config(self, config: HFConfigDict) -> HFConfigDict:
        """Moves the decoder's keys to `text_config`. The hub's configs have them at the top level."""
        if not config.get("text_config"):
            top_level = {key: value for key, value in config.items() if key.startswith(_TOP_LEVEL_KEY_PREFIXES)}
            config = top_level | {
                "text_config": omit_keys(config, "text_config", *top_level) | {"model_type": "qwen2_5_vl_text"}
            }
        is_tied = any(level.get("tie_word_embeddings") for level in (config, config["text_config"]))
        vision = (
            _QWEN25_VISION_DEFAULTS
            | {"out_hidden_size": config["text_config"]["hidden_size"]}
            | config["vision_config"]
        )
        return config | {"tie_word_embeddings": is_tied, "vision_config": vision}

    def parse_decoder_config(self, config: HFConfigDict) -> DecoderConfig:
        def get_rope_axes(frequency_count: int, rope: HFConfigDict) -> tuple[int, ...]:
            if sum(sections := rope["mrope_section"]) != frequency_count or min(sections) < 0:
                raise InputError(f"mrope_section {sections} must sum to head_dim / 2 = {frequency_count}")
            return get_sectioned_rope_axes(sections)

        return parse_text_config(config, get_rope_axes, **QWEN2_DECODER_FIELDS)

    def parse_vision_config(self, config: HFConfigDict, preprocessor: HFConfigDict) -> Qwen25VisionConfig:
        vision = config["vision_config"]
        check_supported_value("vision hidden_act", vision["hidden_act"], "silu")
        token_size = vision["patch_size"] * vision["spatial_merge_size"]
        if not 0 < token_size <= vision["window_size"]:
            raise InputError(
                f"window_size is {vision['window_size']}, which is smaller than one token of {token_size} pixels"
            )
        return Qwen25VisionConfig(
            **parse_qwen_vision_fields(vision, preprocessor),
            window_size=vision["window_size"] // token_size * vision["spatial_merge_size"],
            full_attention_layers=frozenset(
                block for block in vision["fullatt_block_indexes"] if 0 <= block < vision["depth"]
            ),
        )

    def create_configs(
        self, tokenizer: Tokenizer, text: HFConfigDict, vision: HFConfigDict
    ) -> tuple[HFConfigDict, HFConfigDict]:
        text = create_text_config(tokenizer, "qwen2_5_vl_text", _QWEN25_TEXT_3B | omit_keys(text, "head_dim"))
        frequency_count = text["hidden_size"] // text["num_attention_heads"] // 2
        spatial_count = frequency_count * 3 // 8
        text["rope_scaling"] = {
            "rope_type": "default",
            "mrope_section": [frequency_count - 2 * spatial_count, spatial_count, spatial_count],
        }
        sizes = _QWEN25_VISION_DEFAULTS | {"hidden_size": 1280} | omit_keys(vision, *QWEN3_VISION_KEYS)
        last_layer = sizes["depth"] - 1
        derived = {
            "window_size": _WINDOW_TOKENS * sizes["patch_size"] * sizes["spatial_merge_size"],
            "fullatt_block_indexes": [
                *range(_FULL_ATTENTION_INTERVAL - 1, last_layer, _FULL_ATTENTION_INTERVAL),
                last_layer,
            ],
        }
        return self._assemble_configs(tokenizer, text, sizes | omit_keys(derived, *vision))


# Qwen3-VL. A new model has the sizes of the 4B model.

_QWEN3_TEXT_4B: HFConfigDict = {
    "hidden_size": 2560,
    "intermediate_size": 9728,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "rope_theta": 5_000_000,
}
_QWEN3_VISION_4B: HFConfigDict = {
    "depth": 24,
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_heads": 16,
    "num_position_embeddings": 2304,
    "patch_size": 16,
    "spatial_merge_size": 2,
    "temporal_patch_size": 2,
    "deepstack_visual_indexes": [5, 11, 17],
}
_QWEN3_NORMALIZATION = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}


class Qwen3VL(QwenFamily):
    name = "qwen3_vl"
    tower_class = Qwen3VisionTower
    architecture = "Qwen3VLForConditionalGeneration"
    processor, video_processor, normalization = "Qwen3VLProcessor", "Qwen3VLVideoProcessor", _QWEN3_NORMALIZATION

    def parse_decoder_config(self, config: HFConfigDict) -> DecoderConfig:
        def get_rope_axes(frequency_count: int, rope: HFConfigDict) -> tuple[int, ...]:
            if len(sections := rope["mrope_section"]) != 3:
                raise InputError(f"mrope_section {sections} should be three numbers")
            return get_interleaved_rope_axes(frequency_count, sections)

        use_bias = config["text_config"].get("attention_bias", False)
        return parse_text_config(config, get_rope_axes, attention_bias=use_bias, output_bias=use_bias)

    def parse_vision_config(self, config: HFConfigDict, preprocessor: HFConfigDict) -> Qwen3VisionConfig:
        vision = config["vision_config"]
        check_supported_value("vision hidden_act", vision.get("hidden_act", "gelu_pytorch_tanh"), "gelu_pytorch_tanh")
        tower_fields, layer_indices = parse_qwen_vision_fields(vision, preprocessor), vision["deepstack_visual_indexes"]
        if not all(0 <= index < vision["depth"] for index in layer_indices) or len(set(layer_indices)) < len(
            layer_indices
        ):
            raise InputError(
                f"deepstack_visual_indexes {layer_indices} must be distinct indices below depth={vision['depth']}"
            )
        side = math.isqrt(vision["num_position_embeddings"])
        return Qwen3VisionConfig(**tower_fields, position_grid_size=side, deepstack_layers=tuple(layer_indices))

    def create_configs(
        self, tokenizer: Tokenizer, text: HFConfigDict, vision: HFConfigDict
    ) -> tuple[HFConfigDict, HFConfigDict]:
        text = create_text_config(tokenizer, "qwen3_vl_text", _QWEN3_TEXT_4B | text)
        spatial_count = text["head_dim"] * 5 // 32
        sections = [text["head_dim"] // 2 - 2 * spatial_count, spatial_count, spatial_count]
        text["rope_scaling"] = {"rope_type": "default", "mrope_interleaved": True, "mrope_section": sections}
        return self._assemble_configs(tokenizer, text, _QWEN3_VISION_4B | vision)
