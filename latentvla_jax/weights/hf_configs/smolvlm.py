"""SmolVLM (model_type idefics3) and SmolVLM2 (model_type smolvlm). A new model has the sizes of SmolVLM-256M."""

import math

from PIL import Image
from tokenizers import Tokenizer

from latentvla_jax.data.images import ImageTiling
from latentvla_jax.data.processor import ChatTemplate
from latentvla_jax.models.decoder import DecoderConfig
from latentvla_jax.models.smolvlm import SiglipConfig, SiglipTower
from latentvla_jax.utils.errors import InputError
from latentvla_jax.weights.hf_configs.base import (
    BackboneFamily,
    HFConfigDict,
    check_divisible,
    check_resampling_filter,
    check_supported_value,
    create_text_config,
    get_square_side,
    parse_normalization,
    parse_text_config,
    translate_vision_keys,
)
from latentvla_jax.weights.model_directory import SMOLVLM_DECODER_PREFIX

_TEXT_256M: HFConfigDict = {
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "rms_norm_eps": 1e-5,
    "rope_theta": 100_000,
    "tie_word_embeddings": False,
}
_VISION_256M: HFConfigDict = {"hidden_size": 768, "num_attention_heads": 12, "patch_size": 16}
_SCALE_FACTOR_256M = 4
# transformers' defaults, which it omits from the files that it saves.
_VISION_DEFAULTS: HFConfigDict = {
    "hidden_size": 1152,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 16,
    "image_size": 224,
    "patch_size": 32,
    "hidden_act": "gelu_pytorch_tanh",
    "layer_norm_eps": 1e-6,
}
_MAX_LONGEST_EDGE = 4096  # Above this, transformers' processor rounds the intermediate size differently.


class SmolVLM(BackboneFamily):
    name = "idefics3"
    transformers_class_prefix = "Idefics3"
    tower_class = SiglipTower
    chat_template = ChatTemplate(
        image_start=("<fake_token_around_image>", "<global-img>"),
        image_token="<image>",
        image_end="<fake_token_around_image>",
        conversation_start=("<|im_start|>",),
        turn_start=(),
        end_of_turn="<end_of_utterance>",
        capitalize_roles=True,
        role_suffix=":",
        text_prefix=" ",
    )
    image_placeholder = chat_template.image_token
    vision_scope, vision_branches = "model.", ("vision_model.", "connector.")
    stored_decoder_prefix = SMOLVLM_DECODER_PREFIX
    extra_tokens = (*chat_template.image_start, chat_template.image_token, chat_template.end_of_turn)
    preprocessor_overrides = (("do_image_splitting", False),)

    def normalize_config(self, config: HFConfigDict) -> HFConfigDict:
        """Returns `config` with transformers' default for `tie_word_embeddings`, which `text_config` does not set."""
        return {"tie_word_embeddings": False} | config

    def parse_decoder_config(self, config: HFConfigDict) -> DecoderConfig:
        text = config["text_config"]
        check_supported_value("the text model_type", text.get("model_type", "llama"), "llama")
        check_supported_value("mlp_bias", text.get("mlp_bias", False), False)
        use_bias = text.get("attention_bias", False)
        return parse_text_config(
            config, lambda count, _: (0,) * count, attention_bias=use_bias, output_bias=use_bias, qk_norm=False
        )

    def parse_vision_config(self, config: HFConfigDict, preprocessor: HFConfigDict) -> SiglipConfig:
        vision, scale_factor = _VISION_DEFAULTS | config["vision_config"], config.get("scale_factor", 2)
        image_size, patch_size = (get_square_side(key, vision[key]) for key in ("image_size", "patch_size"))
        check_supported_value("vision hidden_act", vision["hidden_act"], "gelu_pytorch_tanh")
        check_divisible("image_size", image_size, scale_factor * patch_size)
        check_divisible("the vision hidden_size", vision["hidden_size"], vision["num_attention_heads"])
        check_supported_value(
            "the preprocessor's max_image_size", preprocessor["max_image_size"], {"longest_edge": image_size}
        )
        check_resampling_filter(preprocessor, Image.Resampling.LANCZOS)
        _read_longest_edge(preprocessor)
        return SiglipConfig(
            hidden_size=vision["hidden_size"],
            intermediate_size=vision["intermediate_size"],
            num_layers=vision["num_hidden_layers"],
            num_heads=vision["num_attention_heads"],
            output_size=config["text_config"]["hidden_size"],
            patch_size=patch_size,
            merge_size=scale_factor,
            patches_per_side=image_size // patch_size,
            norm_eps=vision["layer_norm_eps"],
            **parse_normalization(preprocessor),
        )

    def make_tiling(self, vision: SiglipConfig, preprocessor: HFConfigDict, max_tiles: int) -> ImageTiling:
        """Returns the rule of transformers' processor with `do_image_splitting=False`. `max_tiles` is ignored."""
        return ImageTiling(
            vision.patches_per_side * vision.patch_size, 1, Image.Resampling.LANCZOS, _read_longest_edge(preprocessor)
        )

    def create_configs(
        self, tokenizer: Tokenizer, text: HFConfigDict, vision: HFConfigDict
    ) -> tuple[HFConfigDict, HFConfigDict]:
        end_of_turn_id = tokenizer.token_to_id(self.chat_template.end_of_turn)
        text = create_text_config(tokenizer, "llama", _TEXT_256M | {"eos_token_id": end_of_turn_id} | text)
        sizes = _VISION_DEFAULTS | _VISION_256M | translate_vision_keys(vision)
        token_size = _SCALE_FACTOR_256M * get_square_side("patch_size", sizes["patch_size"])
        tokens_per_side = max(math.isqrt(vision.get("num_position_embeddings", 32**2)) // _SCALE_FACTOR_256M, 1)
        image_size = get_square_side("image_size", vision.get("image_size", tokens_per_side * token_size))
        config = {
            "architectures": [f"{self.transformers_class_prefix}ForConditionalGeneration"],
            "model_type": self.name,
            "image_token_id": tokenizer.token_to_id(self.chat_template.image_token),
            "pad_token_id": tokenizer.token_to_id(self.chat_template.end_of_text),
            "scale_factor": _SCALE_FACTOR_256M,
            "tie_word_embeddings": text["tie_word_embeddings"],
            "text_config": text,
            "vision_config": sizes | {"image_size": image_size},
        }
        preprocessor = {
            "size": {"longest_edge": min(4 * image_size, _MAX_LONGEST_EDGE)},
            "max_image_size": {"longest_edge": image_size},
            "image_mean": [0.5] * 3,
            "image_std": [0.5] * 3,
            "processor_class": f"{self.transformers_class_prefix}Processor",
            "image_processor_type": f"{self.transformers_class_prefix}ImageProcessor",
        }
        return config, preprocessor | dict(self.preprocessor_overrides)

    def make_processor_files(self, config: HFConfigDict, preprocessor: HFConfigDict) -> dict[str, HFConfigDict]:
        vision = self.parse_vision_config(config, preprocessor)
        return {"processor_config.json": {"image_seq_len": (vision.patches_per_side // vision.merge_size) ** 2}}


class SmolVLM2(SmolVLM):
    name = "smolvlm"
    transformers_class_prefix = "SmolVLM"


def _read_longest_edge(preprocessor: HFConfigDict) -> int:
    """Returns the longest edge of an image after the processor's first resize, or 0 if `do_resize` is false."""
    if not preprocessor.get("do_resize", True):
        return 0
    longest_edge = preprocessor["size"]["longest_edge"]
    if not isinstance(longest_edge, int) or not 1 <= longest_edge <= _MAX_LONGEST_EDGE:
        raise InputError(f"size.longest_edge must be an integer from 1 to {_MAX_LONGEST_EDGE}, not {longest_edge!r}")
    return longest_edge
