"""Merges a LoRA or DoRA adapter, as the PEFT library saves it, into its base model's tensors."""

import dataclasses
import functools
import math
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from latentvla_jax.utils.errors import InputError, add_error_context
from latentvla_jax.weights.file_store import FileStore, Shape
from latentvla_jax.weights.torch_file import TorchCheckpoint

ADAPTER_CONFIG_FILE = "adapter_config.json"
ADAPTER_WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")

# Trained weights that some trainers save next to an adapter, in formats that only they load.
_TRAINER_SPECIFIC_FILES = ("non_lora_trainables.bin", "non_lora_state_dict.bin", "vit.safetensors")
_IMPLEMENTED_OPTIONS = frozenset(
    {
        *("peft_type", "base_model_name_or_path", "revision", "init_lora_weights"),
        *("r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "use_dora"),
        *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
        *("modules_to_save", "bias", "ensure_weight_tying"),
    }
)
# These have no effect on a trained adapter of these models. Any option in neither set must be null, false or empty.
_IGNORED_OPTIONS = frozenset(
    {
        *("task_type", "auto_mapping", "peft_version", "inference_mode", "runtime_config", "lora_dropout"),
        *("fan_in_fan_out", "megatron_core", "qalora_group_size", "eva_config", "loftq_config"),
        *("lora_dtype", "lorap_lr_ratio", "lorap_emb_lr"),  # Added by ms-swift.
    }
)
# The other initializations, such as PiSSA's, also change the base weights, and the adapter does not store that change.
_ADDITIVE_INITIALIZATIONS = (True, False, "gaussian", "eva", "orthogonal")
_DEFAULT_RANK = _DEFAULT_ALPHA = 8
_MERGE_ADVICE = "Merge the adapter with PEFT's `merge_and_unload`, and use the saved model."
_WRAPPER_MODULE = re.compile(r"\.(base_layer|modules_to_save)\.")
_LORA_TENSOR = re.compile(r"(.+)\.lora_(A|B|embedding_A|embedding_B|magnitude_vector)(?:\.weight)?")


@dataclasses.dataclass(frozen=True)
class _LoraUpdate:
    """The stored names of one module's adapter tensors, and the scale of their product. `magnitude` is DoRA's."""

    a: str
    b: str
    magnitude: str | None
    scale: float
    is_embedding: bool


class PeftAdapter:
    """An adapter's low-rank updates, and the complete tensors that it replaces, such as those of `modules_to_save`.

    Attributes:
        name: the location of the adapter's weights, for messages.
        tensor_names: the canonical names of the base model's tensors that it changes.
    """

    def __init__(self, files: FileStore, get_canonical_name: Callable[[str], str]) -> None:
        self._get_canonical_name, self._config = get_canonical_name, files.read_json(ADAPTER_CONFIG_FILE)
        config_location = f"{files.name}/{ADAPTER_CONFIG_FILE}"
        with add_error_context(config_location):
            _check_options(self._config)
        self.name, self._shapes, self._read_tensor = _open_adapter_weights(files)

        self._replacements: dict[str, str] = {}
        lora_tensors: dict[str, dict[str, str]] = {}
        for stored_name in self._shapes:
            name = stored_name.removeprefix("base_model.model.")
            if match := _LORA_TENSOR.fullmatch(name):
                lora_tensors.setdefault(match[1], {})[match[2]] = stored_name
            elif ".original_module." not in name:  # The unused original of a module in `modules_to_save`.
                self._replacements[get_canonical_name(_WRAPPER_MODULE.sub(".", name))] = stored_name
        with add_error_context(config_location):
            try:
                self._updates = {
                    get_canonical_name(f"{module}.weight"): self._parse_update(module, tensors)
                    for module, tensors in lora_tensors.items()
                }
                self._untied_names = {name for name, stored in self._replacements.items() if self._is_copied(stored)}
            except (AttributeError, TypeError, re.error) as error:
                raise InputError(f"A module name or pattern is invalid: {error}.") from error
        self.tensor_names = self._updates.keys() | self._replacements.keys()
        has_embedding = any(name.endswith(("embed_tokens.weight", "lm_head.weight")) for name in self.tensor_names)
        if has_embedding and self._config.get("ensure_weight_tying"):
            raise InputError(f"{config_location}: ensure_weight_tying is not implemented. {_MERGE_ADVICE}")

    def get_replacement_row_count(self, name: str) -> int | None:
        shape = self._shapes[self._replacements[name]] if name in self._replacements else ()
        return shape[0] if shape else None

    def get_shape(self, name: str, base_shape: Shape, tied_name: str | None) -> Shape:
        """Returns the shape of the merged tensor `name`, after checking that its update has the same shape."""
        replacement = self._find_replacement(name, tied_name)
        shape = self._shapes[replacement] if replacement else base_shape
        if update := self._updates.get(name):
            a_shape, b_shape = self._shapes[update.a], self._shapes[update.b]
            update_shape = (b_shape[0], *a_shape[1:])
            if shape != (update_shape[::-1] if update.is_embedding else update_shape):
                raise InputError(
                    f"{self.name}: {update.a} is {list(a_shape)} and {update.b} is {list(b_shape)}, but the base "
                    f"model's {name} is {list(shape)}. The adapter was trained on another model."
                )
        return shape

    def merge_tensor(self, name: str, tensor: np.ndarray, tied_name: str | None) -> np.ndarray:
        """Returns the base model's `tensor` with the adapter applied. `tied_name` is its other name, if it is tied.

        An updated tensor is float32, because bfloat16 would lose small updates.
        """
        if replacement := self._find_replacement(name, tied_name):
            tensor = np.ascontiguousarray(self._read_tensor(replacement))
        if not (update := self._updates.get(name)):
            return tensor
        self.get_shape(name, tensor.shape, tied_name)
        a, b = (self._read_matrix(stored_name) for stored_name in (update.a, update.b))
        merged = a.T @ (update.scale * b.T) if update.is_embedding else (update.scale * b) @ a
        merged += tensor.reshape(merged.shape).astype(np.float32)
        if update.magnitude:
            merged *= self._read_matrix(update.magnitude).reshape(-1, 1) / np.linalg.norm(merged, axis=1, keepdims=True)
        return merged.reshape(tensor.shape)

    def _read_matrix(self, stored_name: str) -> np.ndarray:
        tensor = self._read_tensor(stored_name)
        return tensor.reshape(len(tensor), -1).astype(np.float32)

    def _find_replacement(self, name: str, tied_name: str | None) -> str | None:
        """Replacing a tied tensor replaces it under both names, unless PEFT trained a copy of its module."""
        if name in self._replacements or not tied_name or tied_name in self._untied_names:
            return self._replacements.get(name)
        return self._replacements.get(tied_name)

    def _is_copied(self, stored_name: str) -> bool:
        return any(f"{module}." in stored_name for module in self._config.get("modules_to_save") or ())

    def _parse_update(self, module: str, tensors: dict[str, str]) -> _LoraUpdate:
        config, is_embedding = self._config, "embedding_A" in tensors
        # transformers has renamed modules between versions, so the config may use either name.
        names = module, self._get_canonical_name(f"{module}.").removesuffix(".")
        if not any(_is_target_module(config, name) for name in names):
            raise InputError(f"{self.name} has weights for {module}, which target_modules does not select.")
        if is_embedding and config.get("use_dora"):
            raise InputError(f"use_dora is not implemented for the embedding {module}. {_MERGE_ADVICE}")
        roles = ["embedding_A", "embedding_B"] if is_embedding else ["A", "B"]
        roles += ["magnitude_vector"] if config.get("use_dora") else []
        if sorted(tensors) != roles:
            raise InputError(f"{module} needs the LoRA tensors {roles}, but {self.name} has {sorted(tensors)}.")
        rank = _get_module_option(config.get("rank_pattern"), names, config.get("r", _DEFAULT_RANK))
        alpha = _get_module_option(config.get("alpha_pattern"), names, config.get("lora_alpha", _DEFAULT_ALPHA))
        if type(alpha) not in (int, float) or not abs(alpha) < 1e30:
            raise InputError(f"lora_alpha must be a number, not {alpha!r}.")
        a_shape, b_shape, *magnitude_shapes = (self._shapes[tensors[role]] for role in roles)
        has_rank = len(a_shape) == len(b_shape) > 1 and 0 < a_shape[0] == math.prod(b_shape[1:]) == rank
        if not has_rank or any(math.prod(shape) != b_shape[0] for shape in magnitude_shapes):
            shapes = [list(shape) for shape in (a_shape, b_shape, *magnitude_shapes)]
            raise InputError(f"r is {rank!r} for {module}, but its tensors in {self.name} have the shapes {shapes}.")
        scale = alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)
        return _LoraUpdate(tensors[roles[0]], tensors[roles[1]], tensors.get("magnitude_vector"), scale, is_embedding)


def _check_options(config: dict[str, Any]) -> None:
    if config.get("peft_type") != "LORA":
        raise InputError(f"peft_type is {config.get('peft_type')!r}; only 'LORA' is implemented.")
    if (initialization := config.get("init_lora_weights", True)) not in _ADDITIVE_INITIALIZATIONS:
        raise InputError(f"init_lora_weights={initialization!r} is not implemented. {_MERGE_ADVICE}")
    for key in sorted(config.keys() - _IMPLEMENTED_OPTIONS - _IGNORED_OPTIONS):
        if config[key]:
            raise InputError(f"{key}={config[key]!r:.80} is not implemented. {_MERGE_ADVICE}")


def _open_adapter_weights(files: FileStore) -> tuple[str, dict[str, Shape], Callable[[str], np.ndarray]]:
    """Returns the location of the adapter's weights, their shapes, and a function that reads one of them."""
    for name in filter(files.has_file, _TRAINER_SPECIFIC_FILES):
        raise InputError(f"{files.name}/{name} has weights outside the adapter. Merge both with their trainer.")
    safetensors_name, torch_name = ADAPTER_WEIGHT_FILES
    if not files.find_file(safetensors_name) and files.find_file(torch_name):
        checkpoint = TorchCheckpoint(files.get_file_path(torch_name), f"{files.name}/{torch_name}")
        return checkpoint.name, checkpoint.shapes, checkpoint.read_tensor
    location = f"{files.name}/{safetensors_name}"
    if not (shapes := files.read_shapes(safetensors_name)):
        raise InputError(f"{location} contains no tensors.")
    return location, shapes, functools.partial(files.read_tensor, safetensors_name)


def _matches_module(selector: str | list[str], module: str) -> bool:
    """A string is a regular expression for the entire name, and a list contains dotted suffixes."""
    if isinstance(selector, str):
        return selector == "all-linear" or bool(re.fullmatch(selector, module))
    return any(f".{module}".endswith(f".{suffix}") for suffix in selector)


def _is_target_module(config: dict[str, Any], module: str) -> bool:
    targets, layer_indices = config.get("target_modules") or ".*", config.get("layers_to_transform")
    if _matches_module(config.get("exclude_modules") or [], module) or not _matches_module(targets, module):
        return False
    if layer_indices in (None, []) or module in targets:
        return True
    match = re.search(r"\.(\d+)\.", module)
    return bool(match and int(match[1]) in (layer_indices if isinstance(layer_indices, list) else [layer_indices]))


def _get_module_option(patterns: dict[str, Any] | None, module_names: tuple[str, ...], default: Any) -> Any:
    """Returns the value of the first pattern that matches a dotted suffix of one of `module_names`."""
    for pattern, value in (patterns or {}).items():
        if any(re.fullmatch(rf"(.*\.)?({pattern})", name) for name in module_names):
            return value
    return default
