"""The interface of a backbone family, and the parsers of the config keys that all families share."""

import abc
import math
from collections.abc import Callable
from typing import Any

from PIL import Image
from tokenizers import Tokenizer

from latentvla_jax.data.images import ImageTiling
from latentvla_jax.data.processor import QWEN_CHAT_TEMPLATE, ChatTemplate
from latentvla_jax.models.decoder import DecoderConfig
from latentvla_jax.models.vision import VisionTower, VisionTowerConfig
from latentvla_jax.utils.errors import InputError
from latentvla_jax.weights.components import DECODER_SCOPE, VISION_SCOPE

HFConfigDict = dict[str, Any]

QWEN3_VISION_KEYS = ("num_position_embeddings", "deepstack_visual_indexes")
QWEN2_DECODER_FIELDS = {"attention_bias": True, "qk_norm": False}
_QWEN3_TO_VIT_KEYS = {"depth": "num_hidden_layers", "num_heads": "num_attention_heads"}
_MIN_DYNAMIC_ROPE_CONTEXT = 32_768
_REQUIRED_PREPROCESSING = {"do_rescale": True, "rescale_factor": 1 / 255, "do_normalize": True}


class BackboneFamily(abc.ABC):
    """Parses a Hugging Face model's JSON files into configs, and creates those files for a new model."""

    name: str
    tower_class: type[VisionTower]
    chat_template: ChatTemplate = QWEN_CHAT_TEMPLATE
    image_placeholder: str = "".join(
        (*QWEN_CHAT_TEMPLATE.image_start, QWEN_CHAT_TEMPLATE.image_token, QWEN_CHAT_TEMPLATE.image_end)
    )
    """The image placeholder that the Jinja chat template emits and transformers' processor expands."""

    vision_scope: str = VISION_SCOPE
    vision_branches: tuple[str, ...] = ("",)
    extra_tokens: tuple[str, ...] = ()
    """The special tokens that the family requires in addition to Qwen's."""

    unties_stored_lm_head: bool = False
    """Whether a stored LM head is untied even if it equals the embedding, because the released configs are wrong."""

    stored_decoder_prefix: str = DECODER_SCOPE
    preprocessor_overrides: tuple[tuple[str, Any], ...] = ()
    """The keys and values that an export sets so that transformers' image processor reproduces the training pixels."""

    def get_stored_name(self, tensor_name: str) -> str:
        """Returns the name under which transformers stores the tensor with the canonical name `tensor_name`."""
        if tensor_name.startswith(DECODER_SCOPE):
            return self.stored_decoder_prefix + tensor_name.removeprefix(DECODER_SCOPE)
        return tensor_name

    def normalize_config(self, config: HFConfigDict) -> HFConfigDict:
        """Returns `config` in the canonical form, which the other methods parse and exports contain."""
        return config

    @abc.abstractmethod
    def parse_decoder_config(self, config: HFConfigDict) -> DecoderConfig: ...

    @abc.abstractmethod
    def parse_vision_config(self, config: HFConfigDict, preprocessor: HFConfigDict) -> VisionTowerConfig: ...

    def parse_image_limits(self, preprocessor: HFConfigDict) -> dict[str, Any]:
        """Returns the values of `min_pixels`, `max_pixels` or `max_tiles` with which transformers resizes images."""
        return {}

    def set_image_limits(self, preprocessor: HFConfigDict, limits: dict[str, int]) -> HFConfigDict:
        """Returns `preprocessor` with those of `limits` that `parse_image_limits` reads."""
        return preprocessor

    def make_tiling(self, vision: Any, preprocessor: HFConfigDict, max_tiles: int) -> ImageTiling | None:
        return None

    @abc.abstractmethod
    def create_configs(
        self, tokenizer: Tokenizer, text: HFConfigDict, vision: HFConfigDict
    ) -> tuple[HFConfigDict, HFConfigDict]:
        """Returns a new model's config and preprocessor config.

        `text` and `vision` override the default sizes, and may use Qwen3-VL's keys.
        """

    @abc.abstractmethod
    def make_processor_files(self, config: HFConfigDict, preprocessor: HFConfigDict) -> dict[str, HFConfigDict]:
        """Returns the additional files that transformers' processor requires for a new model."""


def check_supported_value(key: str, value: Any, supported: Any) -> None:
    if value != supported:
        raise InputError(f"{key} is {value!r}; only {supported!r} is implemented")


def check_divisible(key: str, value: int, divisor: int) -> None:
    if divisor < 1 or value % divisor:
        raise InputError(f"{key} is {value}, but with the other sizes it must be a multiple of {divisor}")


def omit_keys(content: HFConfigDict, *keys: str) -> HFConfigDict:
    return {key: value for key, value in content.items() if key not in keys}


def translate_vision_keys(vision: HFConfigDict) -> HFConfigDict:
    """Returns `vision` with Qwen3-VL's keys renamed to those of a standard ViT config, or dropped if it has none."""
    return {_QWEN3_TO_VIT_KEYS.get(key, key): value for key, value in omit_keys(vision, *QWEN3_VISION_KEYS).items()}


def get_square_side(key: str, size: Any) -> int:
    """Returns the side of `size`, which is one number or an equal height and width."""
    height, width = size if isinstance(size, list | tuple) and len(size) == 2 else (size, size)
    if height != width or not isinstance(height, int) or height < 1:
        raise InputError(f"{key} is {size!r}; only squares are implemented")
    return height


def pad_vocab_size(size: int) -> int:
    """Rounds `size` up to a multiple of 128, which shards evenly."""
    return -(-size // 128) * 128


def parse_text_config(
    config: HFConfigDict, get_rope_axes: Callable[[int, HFConfigDict], tuple[int, ...]], **config_fields: Any
) -> DecoderConfig:
    """Parses `text_config`. The callback maps the frequency count and the RoPE settings to each frequency's axis."""
    text = config["text_config"]
    # transformers 5 stores `rope_theta` in `rope_parameters`; version 4 stores it next to `rope_scaling`, which takes
    # precedence.
    rope = text | (text.get("rope_scaling") or text.get("rope_parameters") or {})
    scaling = rope.get("rope_type", rope.get("type", "default"))
    # Dynamic scaling, which InternVL3 specifies, has no effect until a sequence exceeds the context length.
    if scaling != "mrope" and (
        scaling != "dynamic"
        or text.get("max_position_embeddings", _MIN_DYNAMIC_ROPE_CONTEXT) < _MIN_DYNAMIC_ROPE_CONTEXT
    ):
        check_supported_value("rope_type", scaling, "default")
    check_supported_value("hidden_act", text.get("hidden_act", "silu"), "silu")
    check_supported_value("use_sliding_window", bool(text.get("use_sliding_window")), False)
    check_divisible("num_attention_heads", text["num_attention_heads"], text["num_key_value_heads"])
    if not (head_dim := text.get("head_dim")):
        check_divisible("hidden_size", text["hidden_size"], 2 * text["num_attention_heads"])
        head_dim = text["hidden_size"] // text["num_attention_heads"]
    check_divisible("head_dim", head_dim, 2)
    return DecoderConfig(
        vocab_size=text["vocab_size"],
        hidden_size=text["hidden_size"],
        intermediate_size=text["intermediate_size"],
        num_layers=text["num_hidden_layers"],
        num_heads=text["num_attention_heads"],
        num_kv_heads=text["num_key_value_heads"],
        head_dim=head_dim,
        rope_axes=get_rope_axes(head_dim // 2, rope),
        rope_theta=float(rope["rope_theta"]),
        norm_eps=text["rms_norm_eps"],
        tie_word_embeddings=bool(config.get("tie_word_embeddings", text.get("tie_word_embeddings"))),
        **config_fields,
    )


def check_resampling_filter(preprocessor: HFConfigDict, supported: Image.Resampling) -> None:
    if preprocessor.get("resample") is not None:
        check_supported_value("the preprocessor's resample", preprocessor["resample"], supported.value)


def parse_normalization(preprocessor: HFConfigDict) -> HFConfigDict:
    """Returns the `mean` and `std` that towers apply after scaling by 1 / 255.

    The file has one number or three for each.
    """
    for key, value in _REQUIRED_PREPROCESSING.items():
        check_supported_value(
            f"the preprocessor's {key}", value if preprocessor.get(key) is None else preprocessor[key], value
        )
    raw_values = [preprocessor[key] for key in ("image_mean", "image_std")]
    mean, std = (tuple(x) if isinstance(x, list) else (x,) * 3 for x in raw_values)
    is_finite = all(isinstance(value, int | float) and math.isfinite(value) for value in mean + std)
    if len(mean) != 3 or len(std) != 3 or not is_finite or min(std) <= 0:
        raise InputError(f"The preprocessor's image_mean and image_std cannot be {raw_values[0]} and {raw_values[1]}")
    return {"mean": mean, "std": std}


def create_text_config(tokenizer: Tokenizer, model_type: str, sizes: HFConfigDict) -> HFConfigDict:
    return {
        "model_type": model_type,
        "vocab_size": pad_vocab_size(tokenizer.get_vocab_size()),
        "rms_norm_eps": 1e-6,
        "rope_theta": 1_000_000,
        "tie_word_embeddings": True,
        "bos_token_id": None,
        "eos_token_id": tokenizer.token_to_id("<|im_end|>"),
    } | sizes
