"""The configs and tokenizer of a vision-language model, without its weights."""

import contextlib
import copy
import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tokenizers import Tokenizer

from latentvla_jax.data.processor import ChatProcessor
from latentvla_jax.layers.remat import LayerStackConfig
from latentvla_jax.models.decoder import Decoder, DecoderConfig
from latentvla_jax.models.vision import VisionTowerConfig
from latentvla_jax.utils.errors import InputError, add_error_context, make_unknown_name_error
from latentvla_jax.weights.components import DECODER_SCOPE, Component
from latentvla_jax.weights.hf_configs import BACKBONE_FAMILIES
from latentvla_jax.weights.hf_configs.base import (
    BackboneFamily,
    HFConfigDict,
    check_supported_value,
    omit_keys,
    pad_vocab_size,
)
from latentvla_jax.weights.model_directory import EMBEDDING_TENSOR, LM_HEAD_TENSOR, ModelDirectory
from latentvla_jax.weights.text_tokenizer import read_tokenizer

DEFAULT_FAMILY = "qwen3_vl"


@dataclasses.dataclass(frozen=True)
class Backbone:
    """A model of one of the `BACKBONE_FAMILIES`.

    Attributes:
        config, preprocessor: the contents of `config.json` and `preprocessor_config.json`.
        directory: the location of the weights, or None for a randomly initialized model.
    """

    config: HFConfigDict
    preprocessor: HFConfigDict
    tokenizer: Tokenizer
    directory: ModelDirectory | None = None

    @property
    def family(self) -> str:
        return self.config["model_type"]

    @property
    def family_spec(self) -> BackboneFamily:
        return BACKBONE_FAMILIES[self.family]

    @property
    def tensor_prefixes(self) -> tuple[str, ...]:
        """The prefixes of the backbone's tensor names."""
        return (
            *(self.family_spec.vision_scope + branch for branch in self.family_spec.vision_branches),
            DECODER_SCOPE,
            LM_HEAD_TENSOR,
        )

    @property
    def image_limits(self) -> dict[str, int]:
        """The preprocessor config's limits, keyed by the parameter names of `make_chat_processor`.

        Qwen has `min_pixels` and `max_pixels`, InternVL has `max_tiles`, and SmolVLM has none.
        """
        source_location = f"{self.directory.name}/preprocessor_config.json" if self.directory else "config.model"
        with _wrap_config_errors(source_location), add_error_context(source_location):
            limits = self.family_spec.parse_image_limits(self.preprocessor)
            for key, value in limits.items():
                if type(value) not in (int, float) or not 1 <= value < math.inf or value % 1:
                    raise InputError(f"{key} must be a positive integer, not {value!r}")
        return {key: int(value) for key, value in limits.items()}

    def with_image_limits(self, min_pixels: int, max_pixels: int, max_tiles: int) -> "Backbone":
        """Returns a backbone whose preprocessor config makes transformers resize images to these limits."""
        limits = {"min_pixels": min_pixels, "max_pixels": max_pixels, "max_tiles": max_tiles}
        return dataclasses.replace(self, preprocessor=self.family_spec.set_image_limits(self.preprocessor, limits))

    def make_vision_component(self, dtype: Any, stack_config: LayerStackConfig) -> Component:
        family_spec = self.family_spec
        return Component(
            family_spec.tower_class(self.vision_config, dtype, stack_config),
            init_method="init_params",
            scope=family_spec.vision_scope,
            branches=family_spec.vision_branches,
            is_transformer=True,
        )

    def make_decoder_component(self, decoder: Decoder, tensor_prefix: str = "") -> Component:
        """Returns the main decoder or, given a tensor prefix, an auxiliary decoder that is initialized from it."""
        return Component(
            decoder,
            init_method="init_params",
            tensor_prefix=tensor_prefix,
            scope=DECODER_SCOPE,
            initialized_from="decoder" if tensor_prefix else None,
            is_transformer=True,
        )

    def make_chat_processor(
        self, min_pixels: int, max_pixels: int, max_tiles: int, frame_size: Sequence[int] = ()
    ) -> ChatProcessor:
        """Returns the chat processor. `frame_size` is (width, height).

        Qwen uses the pixel limits, InternVL uses `max_tiles`, and SmolVLM uses neither.
        """
        vision, pixel_range, family_spec = self.vision_config, (min_pixels, max_pixels), self.family_spec
        tiling = family_spec.make_tiling(vision, self.preprocessor, max_tiles)
        return ChatProcessor(
            self.tokenizer,
            vision.patch_size,
            vision.merge_size,
            pixel_range,
            tiling,
            tuple(frame_size),
            family_spec.chat_template,
            self.config["text_config"]["vocab_size"],
        )

    def with_tokens(self, plain: Sequence[str], special: Sequence[str] = ()) -> "Backbone":
        """Returns a backbone whose vocabulary includes these tokens. Input text never encodes to a `special` token."""
        if all(self.tokenizer.token_to_id(token) is not None for token in (*plain, *special)):
            return self
        tokenizer, config = copy.copy(self.tokenizer), copy.deepcopy(self.config)
        tokenizer.add_tokens(list(plain))
        tokenizer.add_special_tokens(list(special))
        if (required_size := tokenizer.get_vocab_size()) > config["text_config"]["vocab_size"]:
            config["text_config"]["vocab_size"] = pad_vocab_size(required_size)
        return dataclasses.replace(self, config=config, tokenizer=tokenizer)

    @property
    def decoder_config(self) -> DecoderConfig:
        return self.family_spec.parse_decoder_config(self.config)

    @property
    def vision_config(self) -> VisionTowerConfig:
        return self.family_spec.parse_vision_config(self.config, self.preprocessor)


def read_backbone(directory: ModelDirectory) -> Backbone:
    """Reads the configs and tokenizer.

    It rejects unsupported configs and corrupt local shards before reading any tensor. The only tensors that it reads
    are the embedding and the LM head, if the config ties them and the directory has both.
    """
    config = _read_model_config(directory)
    # transformers 5 saves the preprocessor inside the processor, and prefers that to preprocessor_config.json.
    processor = directory.read_json("processor_config.json") if directory.find_file("processor_config.json") else {}
    preprocessor = processor.get("image_processor") or directory.read_json("preprocessor_config.json")
    tokenizer, source_location = read_tokenizer(directory), f"{directory.name}/config.json"
    with _wrap_config_errors(source_location):
        backbone = Backbone(
            BACKBONE_FAMILIES[config["model_type"]].normalize_config(config),
            preprocessor,
            tokenizer,
            directory,
        )
        with add_error_context(source_location):
            _validate_backbone(backbone)
    directory.check_shards(backbone.tensor_prefixes)
    return _match_stored_embeddings(backbone, directory) if directory.has_weights else backbone


def _match_stored_embeddings(backbone: Backbone, directory: ModelDirectory) -> Backbone:
    """Returns `backbone` with the vocabulary size of an adapter's embedding, and untied if the LM head differs."""
    config, text_config = dict(backbone.config), dict(backbone.config["text_config"])
    text_config["vocab_size"] = directory.get_resized_vocab_size() or text_config["vocab_size"]
    if not backbone.decoder_config.tie_word_embeddings:
        for name in directory.tied_tensors:
            raise InputError(f"{directory.name} is missing tensors: {name}, and tie_word_embeddings is false.")
    elif (pair := {EMBEDDING_TENSOR, LM_HEAD_TENSOR}) <= directory.shards.keys():
        is_always_untied = backbone.family_spec.unties_stored_lm_head and pair.isdisjoint(directory.tied_tensors)
        if is_always_untied or not directory.are_tensors_equal(LM_HEAD_TENSOR, EMBEDDING_TENSOR):
            config["tie_word_embeddings"] = False
            if text_config.get("tie_word_embeddings"):
                text_config["tie_word_embeddings"] = False
    return dataclasses.replace(backbone, config=config | {"text_config": text_config})


def _read_model_config(directory: ModelDirectory) -> HFConfigDict:
    if not directory.find_file("config.json"):
        hints = {
            "export/config.json": f"Did you mean {directory.name.rstrip('/')}/export?",
            "run.json": "This training run has no export yet: finish the run, or use `export`.",
        }
        for hint in (hint for name, hint in hints.items() if directory.has_file(name)):
            raise InputError(f"{directory.name} has no config.json. {hint}")
    config = directory.read_json("config.json")
    if (model_type := str(config.get("model_type"))) not in BACKBONE_FAMILIES:
        hint = " Use the model whose name ends in -hf." if model_type == "internvl_chat" else ""
        supported = f"only {', '.join(BACKBONE_FAMILIES)} are implemented"
        raise InputError(f"{directory.name}/config.json: model_type is {model_type!r}; {supported}.{hint}")
    if config.get("quantization_config"):
        raise InputError(f"{directory.name} is quantized, which is not implemented. Use the unquantized model.")
    return config


@contextlib.contextmanager
def _wrap_config_errors(source_location: str) -> Iterator[None]:
    """Converts the errors that a malformed config causes in a `BackboneFamily` to `InputError`."""
    try:
        yield
    except KeyError as error:
        raise InputError(f"{source_location}, or the preprocessor's config, is missing {error}.") from error
    except (AttributeError, TypeError, ZeroDivisionError) as error:
        raise InputError(f"{source_location} has an invalid value: {error}.") from error


def _validate_backbone(backbone: Backbone) -> None:
    decoder, vision = backbone.decoder_config, backbone.vision_config
    _validate_numeric_fields(decoder, "decoder")
    _validate_numeric_fields(vision, "vision tower")
    check_supported_value("the vision out_hidden_size", vision.output_size, decoder.hidden_size)
    # Added tokens are excluded, because some are never used. `ChatProcessor` rejects them when they occur in a text.
    if (token_count := backbone.tokenizer.get_vocab_size(with_added_tokens=False)) > decoder.vocab_size:
        raise InputError(f"vocab_size is {decoder.vocab_size:,}, but the tokenizer has {token_count:,} entries")


def _validate_numeric_fields(config: Any, model_name: str) -> None:
    for field in dataclasses.fields(config):
        value, minimum = getattr(config, field.name), int(field.type is int)
        if field.type in (int, float) and not (isinstance(value, int | field.type) and minimum <= value < math.inf):
            raise InputError(f"{field.name} cannot be {value!r} in the {model_name}")


def select_backbone_family(vision: Mapping[str, Any], family: str = DEFAULT_FAMILY) -> BackboneFamily:
    """Returns the family that `vision["model_type"]` names if it is set, and otherwise `family`."""
    name = vision.get("model_type", family).removesuffix("_vision")
    if name not in BACKBONE_FAMILIES:
        raise make_unknown_name_error("backbone family", name, BACKBONE_FAMILIES)
    return BACKBONE_FAMILIES[name]


def create_backbone(
    tokenizer: Tokenizer, text: HFConfigDict, vision: HFConfigDict, family: str = DEFAULT_FAMILY
) -> Backbone:
    """Returns a backbone without weights, with the family's default sizes overridden by `text` and `vision`.

    Both contain `config.json` keys. Qwen3-VL's keys are translated for the other families.
    """
    family_spec = select_backbone_family(vision, family)
    if family_spec.extra_tokens:
        tokenizer = copy.copy(tokenizer)
        tokenizer.add_special_tokens(list(family_spec.extra_tokens))
    with _wrap_config_errors("config.model"), add_error_context("config.model"):
        backbone = Backbone(*family_spec.create_configs(tokenizer, text, omit_keys(vision, "model_type")), tokenizer)
        _validate_backbone(backbone)
    return backbone
