"""InternVL3 in transformers' format (hub names that end in `-hf`). A new model has the sizes of the 1B model."""

import math

from PIL import Image
from tokenizers import Tokenizer

from latentvla_jax.data.images import ImageTiling
from latentvla_jax.data.processor import ChatTemplate
from latentvla_jax.models.decoder import DecoderConfig
from latentvla_jax.models.internvl import InternVisionConfig, InternVisionTower
from latentvla_jax.weights.hf_configs.base import (
    QWEN2_DECODER_FIELDS,
    BackboneFamily,
    HFConfigDict,
    check_divisible,
    check_resampling_filter,
    check_supported_value,
    create_text_config,
    get_square_side,
    omit_keys,
    parse_normalization,
    parse_text_config,
    translate_vision_keys,
)

_TEXT_1B: HFConfigDict = {
    "hidden_size": 896,
    "intermediate_size": 4864,
    "num_hidden_layers": 24,
    "num_attention_heads": 14,
    "num_key_value_heads": 2,
}
# transformers' defaults. For the keys of `_FIXED_VISION` and `_FIXED_CONFIG`, no other value is implemented.
_VISION_DEFAULTS: HFConfigDict = {
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_hidden_layers": 24,
    "num_attention_heads": 16,
    "image_size": 448,
    "patch_size": 14,
    "attention_bias": False,
    "layer_norm_eps": 1e-6,
    "layer_scale_init_value": 0.1,
}
_FIXED_VISION: HFConfigDict = {
    "hidden_act": "gelu",
    "norm_type": "layer_norm",
    "use_qk_norm": False,
    "use_mask_token": False,
    "use_mean_pooling": True,
    "use_absolute_position_embeddings": True,
}
_FIXED_CONFIG: HFConfigDict = {
    "downsample_ratio": 0.5,
    "projector_hidden_act": "gelu",
    "vision_feature_layer": -1,
    "vision_feature_select_strategy": "default",
}
_MERGE_SIZE = 2
_DEFAULT_MAX_TILES = 12
_SPECIAL_TOKENS = {
    "start_image_token": "<img>",
    "end_image_token": "</img>",
    "context_image_token": "<IMG_CONTEXT>",
    "video_token": "<video>",
}


class InternVL(BackboneFamily):
    name = "internvl"
    tower_class = InternVisionTower
    chat_template = ChatTemplate(("<img>",), "<IMG_CONTEXT>", "</img>", separator="\n")
    image_placeholder = chat_template.image_token + chat_template.separator
    vision_scope, vision_branches = "model.", ("vision_tower.", "multi_modal_projector.")
    extra_tokens = tuple(_SPECIAL_TOKENS.values())
    unties_stored_lm_head = True

    def normalize_config(self, config: HFConfigDict) -> HFConfigDict:
        """Returns `config` with transformers' default for `tie_word_embeddings`."""
        return config | {"tie_word_embeddings": config.get("tie_word_embeddings", True)}

    def parse_decoder_config(self, config: HFConfigDict) -> DecoderConfig:
        check_supported_value("the text model_type", config["text_config"].get("model_type", "qwen2"), "qwen2")
        return parse_text_config(config, lambda count, _: (0,) * count, **QWEN2_DECODER_FIELDS)

    def parse_vision_config(self, config: HFConfigDict, preprocessor: HFConfigDict) -> InternVisionConfig:
        vision = _VISION_DEFAULTS | config["vision_config"]
        for actual, fixed in ((config, _FIXED_CONFIG), (vision, _FIXED_VISION)):
            for key, value in fixed.items():
                check_supported_value(key, actual.get(key, value), value)
        tile_size, patch_size = (
            get_square_side("image_size", vision["image_size"]),
            get_square_side("patch_size", vision["patch_size"]),
        )
        check_divisible("image_size", tile_size, _MERGE_SIZE * patch_size)
        check_divisible("the vision hidden_size", vision["hidden_size"], vision["num_attention_heads"])
        check_supported_value(
            "the preprocessor's size", preprocessor["size"], {"height": tile_size, "width": tile_size}
        )
        check_resampling_filter(preprocessor, Image.Resampling.BICUBIC)
        return InternVisionConfig(
            hidden_size=vision["hidden_size"],
            intermediate_size=vision["intermediate_size"],
            num_layers=vision["num_hidden_layers"],
            num_heads=vision["num_attention_heads"],
            output_size=config["text_config"]["hidden_size"],
            patch_size=patch_size,
            merge_size=_MERGE_SIZE,
            patches_per_side=tile_size // patch_size,
            attention_bias=vision["attention_bias"],
            norm_eps=vision["layer_norm_eps"],
            layer_scale=vision["layer_scale_init_value"],
            **parse_normalization(preprocessor),
        )

    def parse_image_limits(self, preprocessor: HFConfigDict) -> HFConfigDict:
        """Ignores `crop_to_patches`, which transformers' InternVL processor always overrides with true."""
        check_supported_value("min_patches", preprocessor.get("min_patches", 1), 1)
        return {"max_tiles": preprocessor.get("max_patches", _DEFAULT_MAX_TILES)}

    def set_image_limits(self, preprocessor: HFConfigDict, limits: dict[str, int]) -> HFConfigDict:
        return preprocessor | {"min_patches": 1, "max_patches": limits["max_tiles"]}

    def make_tiling(self, vision: InternVisionConfig, preprocessor: HFConfigDict, max_tiles: int) -> ImageTiling:
        return ImageTiling(vision.patches_per_side * vision.patch_size, max_tiles)

    def create_configs(
        self, tokenizer: Tokenizer, text: HFConfigDict, vision: HFConfigDict
    ) -> tuple[HFConfigDict, HFConfigDict]:
        text = create_text_config(tokenizer, "qwen2", _TEXT_1B | omit_keys(text, "head_dim"))
        sizes = (
            _VISION_DEFAULTS | {"model_type": "internvl_vision", "attention_bias": True} | translate_vision_keys(vision)
        )
        token_size = _MERGE_SIZE * get_square_side("patch_size", sizes["patch_size"])
        # Qwen3-VL's position table covers a full frame, and a tile is half as wide.
        tokens_per_side = max(math.isqrt(vision.get("num_position_embeddings", 64**2)) // (2 * _MERGE_SIZE), 1)
        tile_size = get_square_side("image_size", vision.get("image_size", tokens_per_side * token_size))
        config = _FIXED_CONFIG | {
            "architectures": ["InternVLForConditionalGeneration"],
            "model_type": self.name,
            "image_token_id": tokenizer.token_to_id(self.chat_template.image_token),
            "image_seq_length": (tile_size // token_size) ** 2,
            "tie_word_embeddings": text["tie_word_embeddings"],
            "text_config": text,
            "vision_config": sizes | {"image_size": [tile_size] * 2, "patch_size": [token_size // _MERGE_SIZE] * 2},
        }
        preprocessor = {
            "size": {"height": tile_size, "width": tile_size},
            "image_mean": [0.485, 0.456, 0.406],
            "image_std": [0.229, 0.224, 0.225],
            "processor_class": "InternVLProcessor",
            "image_processor_type": "GotOcr2ImageProcessorFast",
        }
        return config, preprocessor

    def make_processor_files(self, config: HFConfigDict, preprocessor: HFConfigDict) -> dict[str, HFConfigDict]:
        video = omit_keys(preprocessor, "image_processor_type") | {"video_processor_type": "InternVLVideoProcessor"}
        return {
            "processor_config.json": {"image_seq_length": config["image_seq_length"]},
            "tokenizer_config.json": {"extra_special_tokens": _SPECIAL_TOKENS},
            "video_preprocessor_config.json": video,
        }
