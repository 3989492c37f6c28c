"""A model directory as transformers resolves it: canonical tensor names, tied weights and PEFT adapters."""

import functools
import logging
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from latentvla_jax.utils.errors import InputError, add_error_context
from latentvla_jax.weights.file_store import FileStore, Shape
from latentvla_jax.weights.peft_adapter import ADAPTER_CONFIG_FILE, ADAPTER_WEIGHT_FILES, PeftAdapter

log = logging.getLogger(__name__)

SAFETENSORS_INDEX_FILE = "model.safetensors.index.json"
SAFETENSORS_FILE = "model.safetensors"
SMOLVLM_DECODER_PREFIX = "model.text_model."
EMBEDDING_TENSOR = "model.language_model.embed_tokens.weight"
_FINAL_NORM_TENSOR = "model.language_model.norm.weight"
LM_HEAD_TENSOR = "lm_head.weight"

TOKENIZER_FILES = (
    "tokenizer.json",
    "vocab.json",
    "merges.txt",
    "tokenizer_config.json",
    "added_tokens.json",
    "special_tokens_map.json",
)
# Maps files that must all come from one directory to those that show that an adapter directory has a complete set.
_FILE_GROUPS = {
    TOKENIZER_FILES: ("tokenizer.json", "vocab.json"),
    ("preprocessor_config.json", "processor_config.json"): ("preprocessor_config.json",),
}

# The hub's Qwen2.5-VL and InternVL3 have the tensor names of older transformers versions, which transformers renames in
# the same way. SmolVLM's decoder is also renamed on reading, and `BackboneFamily.get_stored_name` restores its prefix
# on writing.
_LEGACY_PREFIXES = {
    "visual.": "model.visual.",
    "model.embed_tokens.": "model.language_model.embed_tokens.",
    "model.layers.": "model.language_model.layers.",
    "model.norm.": "model.language_model.norm.",
    "vision_tower.": "model.vision_tower.",
    "multi_modal_projector.": "model.multi_modal_projector.",
    "language_model.model.": "model.language_model.",
    "language_model.lm_head.": "lm_head.",
    SMOLVLM_DECODER_PREFIX: "model.language_model.",
}


def _get_canonical_name(stored_name: str) -> str:
    legacy_prefix = next((prefix for prefix in _LEGACY_PREFIXES if stored_name.startswith(prefix)), None)
    return _LEGACY_PREFIXES[legacy_prefix] + stored_name.removeprefix(legacy_prefix) if legacy_prefix else stored_name


class ModelDirectory:
    """A model's files and tensors. No code from the directory runs.

    Tensors have canonical names, and the directory's adapter is merged into them. If the directory contains only an
    adapter, its base model provides the weights and the missing files.
    """

    def __init__(self, location: str | os.PathLike) -> None:
        self._files = FileStore(location)
        self.name = self._files.name
        self._stored_names: dict[str, str] = {}
        self._equality_cache: dict[tuple[str, str], bool] = {}

    def find_file(self, name: str) -> str | None:
        """Returns a local path for the file `name`, or None if the model has no such file."""
        return self._select_store(name).find_file(name)

    def get_file_path(self, name: str) -> str:
        return self._select_store(name).get_file_path(name)

    def has_file(self, name: str) -> bool:
        """Returns whether the file `name` exists in the directory itself, and outside the hub."""
        return self._files.has_file(name)

    def read_json(self, name: str) -> dict[str, Any]:
        return self._select_store(name).read_json(name)

    @property
    def has_weights(self) -> bool:
        return _has_weights(self._base)

    @functools.cached_property
    def shards(self) -> dict[str, str]:
        """The shard file of each tensor, including those in `tied_tensors`."""
        aliases = {name: self._stored_shards[source] for name, source in self.tied_tensors.items()}
        return self._stored_shards | aliases

    @functools.cached_property
    def tied_tensors(self) -> dict[str, str]:
        """Maps each embedding or LM head that is not stored, but may be read, to the stored tensor that it is tied to.

        An LM head is included only if the main decoder's can differ from its embedding, which unties every decoder.
        """
        stored = self._stored_shards
        has_adapted_pair = self._adapter and self._adapter.tensor_names & {EMBEDDING_TENSOR, LM_HEAD_TENSOR}
        source_names = {EMBEDDING_TENSOR: LM_HEAD_TENSOR}
        if has_adapted_pair or {EMBEDDING_TENSOR, LM_HEAD_TENSOR} <= stored.keys():
            source_names[LM_HEAD_TENSOR] = EMBEDDING_TENSOR
        decoder_prefixes = [
            name.removesuffix(_FINAL_NORM_TENSOR) for name in stored if name.endswith(_FINAL_NORM_TENSOR)
        ]
        return {
            prefix + name: prefix + source
            for prefix in decoder_prefixes
            for name, source in source_names.items()
            if prefix + source in stored and prefix + name not in stored
        }

    def read_shapes(self, shard: str) -> dict[str, Shape]:
        """Returns the shape of each tensor in `shard`, from its header."""
        shapes = self._canonicalize_names(self._base.read_shapes(shard))
        shapes |= {name: shapes[source] for name, source in self.tied_tensors.items() if source in shapes}
        if adapter := self._adapter:
            return {name: adapter.get_shape(name, shape, self._get_tied_name(name)) for name, shape in shapes.items()}
        return shapes

    def check_shards(self, prefixes: tuple[str, ...]) -> None:
        """Validates the headers of the shards with these `prefixes`, if the weights are local."""
        if self._base.has_local_safetensors():
            for shard in sorted({shard for name, shard in self.shards.items() if name.startswith(prefixes)}):
                self.read_shapes(shard)

    def read_tensor(self, name: str) -> np.ndarray:
        source = self.tied_tensors.get(name, name)
        tensor = self._base.read_tensor(self.shards[name], self._stored_names[source])
        return self._adapter.merge_tensor(name, tensor, self._get_tied_name(name)) if self._adapter else tensor

    def are_tensors_equal(self, name: str, other_name: str) -> bool:
        """Returns whether two tensors have the same values, in any dtypes."""
        if not self._adapter and self._get_tied_name(name) == other_name:
            return True
        if (name, other_name) not in self._equality_cache:
            tensor, other = self.read_tensor(name), self.read_tensor(other_name)
            if tensor.dtype == other.dtype:  # NumPy compares bytes much faster than bfloat16 values.
                tensor, other = tensor.view(np.uint8), other.view(np.uint8)
            self._equality_cache[name, other_name] = np.array_equal(tensor, other)
        return self._equality_cache[name, other_name]

    def get_resized_vocab_size(self) -> int | None:
        """Returns the row count of the embedding that the adapter stores, or None if it stores none."""
        return self._adapter.get_replacement_row_count(EMBEDDING_TENSOR) if self._adapter else None

    def delete_local_copies(self) -> None:
        """Deletes the local copies of a bucket's shards. They are downloaded again if needed."""
        self._base.delete_local_copies(set(self.shards.values()))

    def compute_fingerprint(self) -> Any:
        """Returns a value that identifies the model: each file's name, size and mtime, or the hub revision."""
        fingerprint = self._base.compute_fingerprint(set(self.shards.values()))
        return fingerprint if self._base is self._files else [fingerprint, self._files.compute_fingerprint(set())]

    @functools.cached_property
    def _base(self) -> FileStore:
        """The location of the full weights: this directory, or the base model that its adapter names."""
        files = self._files
        if not files.find_file(ADAPTER_CONFIG_FILE) or (files.find_file("config.json") and _has_weights(files)):
            return files
        config = files.read_json(ADAPTER_CONFIG_FILE)
        location, revision = config.get("base_model_name_or_path"), config.get("revision")
        with add_error_context(f"{self.name}/{ADAPTER_CONFIG_FILE}: base_model_name_or_path"):
            if not location or not isinstance(location, str):
                raise InputError(f"Expected the path or hub name of the base model, not {location!r}.")
            base = FileStore(location, str(revision) if revision else None)
            if base.find_file(ADAPTER_CONFIG_FILE):
                raise InputError(f"{base.name} also contains an adapter. Name a model with full weights only.")
            base.get_file_path("config.json")
        return base

    @functools.cached_property
    def _adapter(self) -> PeftAdapter | None:
        if not self._files.find_file(ADAPTER_CONFIG_FILE):
            for name in filter(self._files.has_file, ADAPTER_WEIGHT_FILES):
                raise InputError(f"{self.name} has {name} but no {ADAPTER_CONFIG_FILE}. Restore it or remove {name}.")
            return None
        adapter = PeftAdapter(self._files, _get_canonical_name)
        valid_names = self._stored_shards.keys() | {EMBEDDING_TENSOR, LM_HEAD_TENSOR}
        if unknown_names := adapter.tensor_names - valid_names:
            raise InputError(f"{adapter.name} changes {min(unknown_names)}, which {self._base.name} does not have.")
        log.info("Applying %s to the weights of %s", adapter.name, self._base.name)
        return adapter

    @functools.cached_property
    def _stored_shards(self) -> dict[str, str]:
        base = self._base
        # Like transformers, ignores the index if the single file exists.
        if base.find_file(SAFETENSORS_INDEX_FILE) and not base.has_file(SAFETENSORS_FILE):
            shards = base.read_json(SAFETENSORS_INDEX_FILE).get("weight_map")
            if not isinstance(shards, dict) or not all(map(_is_file_name, shards.values())):
                raise InputError(
                    f"{base.name}/{SAFETENSORS_INDEX_FILE} needs a weight_map "
                    "from tensor names to files in the directory."
                )
            return self._canonicalize_names(shards)
        if not base.find_file(SAFETENSORS_FILE):
            raise InputError(
                f"{base.name} has neither {SAFETENSORS_FILE} nor {SAFETENSORS_INDEX_FILE}. Pickles are not loaded."
            )
        return self._canonicalize_names(dict.fromkeys(base.read_shapes(SAFETENSORS_FILE), SAFETENSORS_FILE))

    def _select_store(self, name: str) -> FileStore:
        markers = next((markers for group, markers in _FILE_GROUPS.items() if name in group), ())
        return self._files if any(map(self._files.find_file, (name, *markers))) else self._base

    def _get_tied_name(self, name: str) -> str | None:
        """Returns the other name of the stored tensor that `name` is read from, if it has two."""
        return next((b if name == a else a for a, b in self.tied_tensors.items() if name in (a, b)), None)

    def _canonicalize_names(self, by_stored_name: Mapping[str, Any]) -> dict[str, Any]:
        for stored_name in by_stored_name:
            other_name = self._stored_names.setdefault(_get_canonical_name(stored_name), stored_name)
            if other_name != stored_name:
                raise InputError(f"{self._base.name} has one tensor under two names: {other_name} and {stored_name}.")
        return {_get_canonical_name(stored_name): value for stored_name, value in by_stored_name.items()}


def _has_weights(files: FileStore) -> bool:
    return bool(files.find_file(SAFETENSORS_INDEX_FILE) or files.find_file(SAFETENSORS_FILE))


def _is_file_name(value: Any) -> bool:
    return isinstance(value, str) and value != "" and os.path.basename(value) == value
