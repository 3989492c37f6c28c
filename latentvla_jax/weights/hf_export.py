"""Saves parameter trees as a model directory that transformers and the official OneVL code can load."""

import contextlib
import errno
import functools
import glob
import json
import os
import pathlib
import uuid
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import fsspec
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from etils import epath
from jax.experimental import multihost_utils

from latentvla_jax.layers.linear import Params, get_merged_param
from latentvla_jax.utils import distributed
from latentvla_jax.utils.errors import InputError
from latentvla_jax.utils.files import glob_paths, is_remote_path, move_path, resolve_path, wrap_write_errors
from latentvla_jax.weights.backbone import Backbone
from latentvla_jax.weights.components import VISION_SCOPE, Component, Path
from latentvla_jax.weights.hf_configs.base import BackboneFamily, HFConfigDict
from latentvla_jax.weights.model_directory import SAFETENSORS_INDEX_FILE
from latentvla_jax.weights.text_tokenizer import serialize_added_tokens

_MAX_SHARD_BYTES = 2 << 30
_STAGING_SUFFIX = ".latentvla-partial"
_MODEL_CONFIG = "config.json"
_PROCESSOR_CONFIG = "processor_config.json"
_TOKENIZER_CONFIG = "tokenizer_config.json"
_GENERIC_TOKENIZER_CLASS = "PreTrainedTokenizerFast"

# Files that only transformers reads. They are copied from the source model directory.
_COPIED_FILES = (
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "generation_config.json",
    "merges.txt",
    _PROCESSOR_CONFIG,
    "special_tokens_map.json",
    "video_preprocessor_config.json",
    "vocab.json",
)


def to_json(content: Any) -> bytes:
    return json.dumps(content, indent=2).encode()


def save_model_directory(
    target: epath.Path,
    backbone: Backbone,
    components: Mapping[str, Component],
    params: Params,
    extra_files: Mapping[str, bytes],
    dtype: Any = None,
) -> None:
    """Writes the components in `params`, cast to `dtype` if it is set.

    Files are staged and moved to `target` at the end, `extra_files` last. With several hosts, all of them must call
    this function to gather the tensors, and the coordinator writes.

    Raises:
        InputError: `target` contains a model, possibly from a concurrent call. That model is not changed.
    """
    target = resolve_path(target)
    staging_directory = target.with_name(f".{target.name}{_STAGING_SUFFIX}-{uuid.uuid4().hex}")
    written_names: list[str] = []

    def write_file(name: str, content: Callable[[], bytes]) -> None:
        with distributed.synchronize_errors():
            if distributed.is_coordinator():
                staging_directory.mkdir(parents=True, exist_ok=True)
                serialized = content()
                with wrap_write_errors(target / name):
                    (staging_directory / name).write_bytes(serialized)
                written_names.append(name)

    try:
        weight_map: dict[str, str] = {}
        total_size, stored_dtype = 0, None
        shards = _iterate_shards(_make_tensor_loaders(backbone, components, params), dtype)
        for number, shard in enumerate(shards, start=1):
            file = f"model-{number:05}.safetensors"
            write_file(file, functools.partial(safetensors.numpy.save, shard, metadata={"format": "pt"}))
            weight_map |= dict.fromkeys(shard, file)
            total_size += sum(tensor.nbytes for tensor in shard.values())
            stored_dtype = stored_dtype or str(next(iter(shard.values())).dtype)
        files = _make_metadata_files(backbone, stored_dtype)
        files[SAFETENSORS_INDEX_FILE] = to_json({"metadata": {"total_size": total_size}, "weight_map": weight_map})
        for name, content in (*files.items(), *extra_files.items()):
            write_file(name, functools.partial(bytes, content))
        with distributed.synchronize_errors():
            if distributed.is_coordinator():
                _publish_files(staging_directory, written_names, target)
    finally:
        if distributed.is_coordinator():
            with contextlib.suppress(OSError):  # An error here would hide the original one.
                staging_directory.rmtree(missing_ok=True)


def discard_interrupted_save(target: epath.Path) -> None:
    """Lets `save_model_directory` overwrite what a killed call left at `target`, and deletes that call's staged files.

    The caller must know that `target` is incomplete and that no other process writes it.
    """
    for staging_directory in glob_paths(target.parent, f".{glob.escape(target.name)}{_STAGING_SUFFIX}*"):
        staging_directory.rmtree(missing_ok=True)
    (target / _MODEL_CONFIG).unlink(missing_ok=True)


def _publish_files(staging_directory: epath.Path, names: list[str], target: epath.Path) -> None:
    """Moves the staged files to `target`. Of several concurrent calls, exactly one succeeds."""
    try:
        if is_remote_path(target):
            fsspec.url_to_fs(os.fspath(target))[0].pipe_file(os.fspath(target / _MODEL_CONFIG), b"", mode="create")
        elif target.exists():
            pathlib.Path(target, _MODEL_CONFIG).touch(exist_ok=False)
        else:
            os.rename(staging_directory, target)  # Fails if `target` has become a directory with files.
            return
    except OSError as error:
        if not isinstance(error, FileExistsError) and error.errno != errno.ENOTEMPTY:
            raise
        raise InputError(
            f"{target} already contains a model, possibly from a concurrent export, and was not changed. "
            "Export to a new or empty directory."
        ) from error
    # A bucket cannot rename a directory atomically, and an existing directory may be a shell's working directory.
    # In both cases, the exclusive creation of config.json has reserved `target` for this call.
    for name in names:
        move_path(staging_directory / name, target / name)


def _gather_tensor(params: Params, path: Path) -> np.ndarray:
    # Gathers a copy, because an array caches its host value for its lifetime.
    return np.asarray(multihost_utils.process_allgather(jnp.copy(get_merged_param(params, path)), tiled=True))


def _make_tensor_loaders(
    backbone: Backbone, components: Mapping[str, Component], params: Params
) -> dict[str, Callable[[], np.ndarray]]:
    tensors: dict[str, Callable[[], np.ndarray]] = {
        tensor: functools.partial(_gather_tensor, params[name], path)
        for name, component in components.items()
        if name in params
        for tensor, path in component.tensor_paths.items()
    }
    # OneVL's checkpoints have a vision tower in each auxiliary decoder. Uses the source's copy, or else the main tower.
    tower_names = [name for name in tensors if name.startswith(VISION_SCOPE) and backbone.family == "qwen3_vl"]
    source = backbone.directory
    for component in (components[name] for name in params if components[name].unused_tower_prefix):
        for name in tower_names:
            if source and component.tensor_prefix + name in source.shards:
                tensors[component.tensor_prefix + name] = functools.partial(
                    source.read_tensor, component.tensor_prefix + name
                )
            else:
                tensors[component.tensor_prefix + name] = tensors[name]
    return {backbone.family_spec.get_stored_name(name): load_tensor for name, load_tensor in tensors.items()}


def _iterate_shards(tensors: Mapping[str, Callable[[], np.ndarray]], dtype: Any) -> Iterator[dict[str, np.ndarray]]:
    shard: dict[str, np.ndarray] = {}
    for name, load_tensor in tensors.items():
        shard[name] = np.ascontiguousarray(load_tensor(), dtype)
        if sum(tensor.nbytes for tensor in shard.values()) >= _MAX_SHARD_BYTES:
            yield shard
            shard = {}
    if shard:
        yield shard


def _set_config_dtype(config: HFConfigDict, dtype: str) -> HFConfigDict:
    nested = {
        key: _set_config_dtype(value, dtype) for key, value in config.items() if key in ("text_config", "vision_config")
    }
    return {key: value for key, value in config.items() if key != "torch_dtype"} | nested | {"dtype": dtype}


def _format_chat_template(family: BackboneFamily) -> str:
    """Returns the Jinja form of `family.chat_template`."""
    template = family.chat_template
    turn_start, turn_end = "".join(template.turn_start), template.end_of_turn + "\n"
    system_turn = template.system and turn_start + template.format_turn("system", template.system) + turn_end

    def format_output(text: str, condition: str = "true") -> str:
        return f"{{{{ {json.dumps(text)} if {condition} }}}}" if text else ""

    statements = [
        format_output("".join(template.conversation_start)),
        format_output(system_turn, "messages[0].role != 'system'"),
        "{% for turn in messages %}",
        "{% set items = [{'type': 'text', 'text': turn.content}] if turn.content is string else turn.content %}",
        format_output(turn_start),
        "{{ turn.role | capitalize }}" if template.capitalize_roles else "{{ turn.role }}",
        format_output(template.role_suffix),
        format_output(template.text_prefix, "items[0].type == 'text'"),
        "{% for item in items %}",
        f"{{{{ item.text if item.type == 'text' else {json.dumps(family.image_placeholder)} }}}}",
        "{% endfor %}",
        format_output(turn_end),
        "{% endfor %}",
        format_output(turn_start + template.format_turn("assistant"), "add_generation_prompt"),
    ]
    return "".join(statements)


def _make_metadata_files(backbone: Backbone, dtype: str | None) -> dict[str, bytes]:
    preprocessor = backbone.preprocessor | dict(backbone.family_spec.preprocessor_overrides)
    files = {
        _MODEL_CONFIG: to_json(_set_config_dtype(backbone.config, dtype) if dtype else backbone.config),
        "preprocessor_config.json": to_json(preprocessor),
        "tokenizer.json": backbone.tokenizer.to_str().encode(),
    }
    if source := backbone.directory:
        files |= {
            name: epath.Path(source.get_file_path(name)).read_bytes()
            for name in _COPIED_FILES
            if source.find_file(name)
        }
        if "image_processor" in (processor := json.loads(files.get(_PROCESSOR_CONFIG, "{}"))):
            # transformers prefers this nested copy to preprocessor_config.json.
            files[_PROCESSOR_CONFIG] = to_json(processor | {"image_processor": preprocessor})
        if source.find_file(_TOKENIZER_CONFIG):
            # transformers ignores the added tokens that this list omits, so it must include the method's tokens.
            added_tokens = {"added_tokens_decoder": serialize_added_tokens(backbone.tokenizer)}
            tokenizer_config = source.read_json(_TOKENIZER_CONFIG) | added_tokens
            # This class would discard the pre-tokenizer in tokenizer.json, such as SmolVLM's rule for digits.
            if str(tokenizer_config.get("tokenizer_class")).startswith("GPT2Tokenizer"):
                tokenizer_config["tokenizer_class"] = _GENERIC_TOKENIZER_CLASS
            files[_TOKENIZER_CONFIG] = to_json(tokenizer_config)
        return files
    tokenizer_config = {
        "tokenizer_class": _GENERIC_TOKENIZER_CLASS,
        "eos_token": backbone.family_spec.chat_template.end_of_turn,
        "pad_token": backbone.family_spec.chat_template.end_of_text,
    }
    processor_configs = backbone.family_spec.make_processor_files(backbone.config, backbone.preprocessor)
    processor_configs[_TOKENIZER_CONFIG] = tokenizer_config | processor_configs.get(_TOKENIZER_CONFIG, {})
    files["chat_template.jinja"] = _format_chat_template(backbone.family_spec).encode()
    return files | {name: to_json(content) for name, content in processor_configs.items()}
