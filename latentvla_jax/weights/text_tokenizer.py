"""Loads a model directory's text tokenizer with transformers, or from tokenizer.json if that is equivalent."""

import functools
import json
import os
import tempfile
from collections.abc import Iterator
from typing import Any

from tokenizers import Tokenizer

from latentvla_jax.utils.errors import InputError
from latentvla_jax.utils.files import write_atomically
from latentvla_jax.weights.model_directory import TOKENIZER_FILES, ModelDirectory

_ADDED_TOKEN_FIELDS = ("content", "lstrip", "normalized", "rstrip", "single_word", "special")
# transformers' Qwen2Tokenizer splits text with this pattern, whatever tokenizer.json contains.
_QWEN_SPLIT_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


@functools.lru_cache(1)
def read_tokenizer(directory: ModelDirectory) -> Tokenizer:
    """Returns the tokenizer, without padding or truncation. It is cached, so callers copy it before changing it."""
    if directory.find_file("tokenizer.json"):
        path = directory.get_file_path("tokenizer.json")
        try:
            tokenizer = Tokenizer.from_file(path)
        except Exception as error:  # The tokenizers library raises no more specific type.
            raise InputError(f"{directory.name}/tokenizer.json is not a tokenizer: {error}") from error
        if not _matches_config_files(tokenizer, directory):
            tokenizer = _load_with_transformers(directory)
    elif directory.find_file("vocab.json") and directory.find_file("merges.txt"):
        tokenizer = _load_with_transformers(directory)
    else:  # transformers would return an empty vocabulary.
        raise InputError(f"{directory.name} has no tokenizer.json, and no vocab.json with merges.txt.")
    tokenizer.no_padding()
    tokenizer.no_truncation()
    tokenizer.encode_special_tokens = False
    return tokenizer


def serialize_added_tokens(tokenizer: Tokenizer) -> dict[str, dict[str, Any]]:
    """Returns the value of `added_tokens_decoder` in tokenizer_config.json."""
    return {
        str(token_id): {field: getattr(token, field) for field in _ADDED_TOKEN_FIELDS}
        for token_id, token in tokenizer.get_added_tokens_decoder().items()
    }


def _read_optional_json(directory: ModelDirectory, name: str) -> dict[str, Any]:
    return directory.read_json(name) if directory.find_file(name) else {}


def _matches_config_files(tokenizer: Tokenizer, directory: ModelDirectory) -> bool:
    """Returns whether the other tokenizer files only repeat `tokenizer`. Importing transformers takes seconds."""
    config, added_tokens = _read_optional_json(directory, "tokenizer_config.json"), serialize_added_tokens(tokenizer)
    if "added_tokens_decoder" in config:
        if config["added_tokens_decoder"] != added_tokens:
            return False
    else:  # transformers reads the files of its older versions only in this case.
        config |= _read_optional_json(directory, "special_tokens_map.json")
        legacy_ids = _read_optional_json(directory, "added_tokens.json")
        if any(added_tokens.get(str(index), {}).get("content") != text for text, index in legacy_ids.items()):
            return False
    special_texts = [token["content"] for token in added_tokens.values() if token["special"]]
    if config.get("add_prefix_space") or not all(text in special_texts for text in _iterate_special_tokens(config)):
        return False
    if str(config.get("tokenizer_class")).startswith("Qwen2Tokenizer"):
        pre_tokenizer = tokenizer.pre_tokenizer.__getstate__().decode() if tokenizer.pre_tokenizer else ""
        return json.dumps(_QWEN_SPLIT_PATTERN) in pre_tokenizer and type(tokenizer.normalizer).__name__ == "NFC"
    # GPT2Tokenizer would discard SmolVLM's rule for digits. tokenizer.json has the rule that it was trained with.
    return True


def _iterate_special_tokens(config: dict[str, Any]) -> Iterator[Any]:
    """Yields the text of each token under keys such as `eos_token` and `additional_special_tokens`."""
    for key, value in config.items():
        if key.endswith("_token") and isinstance(value, str | dict):
            tokens = [value]
        elif key.endswith("_special_tokens") and isinstance(value, list | dict):
            tokens = list(value.values()) if isinstance(value, dict) else value
        else:
            continue
        yield from (token.get("content") if isinstance(token, dict) else token for token in tokens)


def _load_with_transformers(directory: ModelDirectory) -> Tokenizer:
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # Otherwise it warns that PyTorch is missing.
    import transformers

    # The temporary directory combines an adapter's files with its base model's, and contains no code.
    with tempfile.TemporaryDirectory() as temporary_directory:
        # The other keys do not select the tokenizer, and transformers would validate them.
        config = _read_optional_json(directory, "config.json")
        selectors = {key: config[key] for key in ("model_type", "tokenizer_class") if key in config}
        write_atomically(os.path.join(temporary_directory, "config.json"), json.dumps(selectors))
        for name in filter(directory.find_file, TOKENIZER_FILES):
            if name.endswith(".json"):
                directory.read_json(name)  # Its errors name the file.
            os.symlink(os.path.abspath(directory.get_file_path(name)), os.path.join(temporary_directory, name))
        try:
            tokenizer = transformers.AutoTokenizer.from_pretrained(
                temporary_directory, trust_remote_code=False, local_files_only=True
            ).backend_tokenizer
        except Exception as error:  # transformers raises many types for malformed files.
            reason = " ".join(str(error).replace(temporary_directory, directory.name).split())
            raise InputError(f"transformers cannot load the tokenizer files of {directory.name}: {reason}") from error
    if tokenizer.pre_tokenizer is None:
        raise InputError(
            f"{directory.name}/tokenizer_config.json needs a tokenizer_class that defines how text is split, such as "
            "Qwen2Tokenizer. Set it, or add the model's tokenizer.json."
        )
    return tokenizer
