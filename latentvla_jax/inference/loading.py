"""Loads a method and its parameters for inference, and converts the parameters to faster forms."""

import json
import logging
import os
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from latentvla_jax.layers.linear import Params, to_int8
from latentvla_jax.layers.remat import is_repeated_layer
from latentvla_jax.methods.base import Method
from latentvla_jax.methods.export import MANIFEST, open_method
from latentvla_jax.models.decoder import GATE_UP_NAMES, QKV_NAMES
from latentvla_jax.utils.errors import InputError
from latentvla_jax.utils.files import resolve_path
from latentvla_jax.weights.components import has_component, load_component
from latentvla_jax.weights.model_directory import ModelDirectory

log = logging.getLogger(__name__)


def find_model_directory(location: str | os.PathLike) -> ModelDirectory:
    """Returns the model directory at `location`, or the export of the finished run there."""
    directory = ModelDirectory(location)
    if directory.find_file("config.json"):
        return directory
    path = resolve_path(directory.name)
    if (path / "export" / MANIFEST).exists():
        return ModelDirectory(os.path.join(directory.name, "export"))
    for workdir in (parent for parent in (path, *path.parents[:2]) if (parent / "run.json").exists()):
        advice = f"Pass {workdir / 'export'}, or export" if (workdir / "export" / MANIFEST).exists() else "Export"
        raise InputError(
            f"{directory.name} contains no exported model. {advice} a checkpoint with "
            f"`latentvla export --workdir={workdir} --output_path=DIRECTORY`."
        )
    return directory


def load_method(
    directory: ModelDirectory,
    dtype: str | None,
    benchmark: str | None,
    method_name: str | None,
    settings: Mapping[str, Any],
) -> Method:
    """Applies the arguments of `Planner.from_pretrained`, and warns of settings that differ from the export's."""
    settings = {**settings, **({"prompt_format": benchmark} if benchmark else {})}
    method = open_method(directory, dtype, settings, method_name)
    trained = directory.read_json(MANIFEST)["settings"] if directory.find_file(MANIFEST) else {}
    if trained.get("prompt_format") not in (None, method.settings.prompt_format) and "prompt_template" not in settings:
        method = method.with_settings({"prompt_template": ""})  # The stored template is that of the other format.
    for name, value in json.loads(json.dumps(settings, default=str)).items():  # As stored: tuples become lists.
        if trained.get(name) not in (None, value):
            log.warning("%s was trained with %s=%s, but will plan with %s", directory.name, name, trained[name], value)
    return method


def make_component_loader(directory: ModelDirectory, method: Method, device: Any) -> Callable[[str], Params]:
    """Returns a function that reads the named component's parameters onto `device`, in its compute dtype."""

    def load_named_component(name: str) -> Params:
        component = method.get_component(name)
        if not has_component(directory, component):
            pattern = f"{component.tensor_prefix}{component.scope}*"
            raise InputError(f"{directory.name} has no {name}: no tensor is named {pattern}.")
        log.info("Loading the %s from %s", name, directory.name)
        return load_component(
            directory, component, lambda _, tensor: jax.device_put(tensor, device), component.compute_dtype
        )

    return load_named_component


def fuse_linear_layers(params: Params) -> None:
    """Concatenates the linear layers that have the same input, in place, so that each group is one matmul."""
    for names in (QKV_NAMES, GATE_UP_NAMES):
        if all(name in params for name in names):
            layers = [params.pop(name) for name in names]
            fused = jax.tree.map(lambda *leaves: jnp.concatenate(leaves), *layers)
            params["+".join(names)] = jax.block_until_ready(fused)
    for child in params.values():
        if isinstance(child, dict):
            fuse_linear_layers(child)


def quantize_linear_layers(params: Params, is_in_layer: bool = False) -> None:
    """Quantizes the linear layers of transformer layers to int8, but not embeddings, mergers or heads."""
    if is_in_layer and "weight" in params and params["weight"].ndim == 2 and "weight_scale" not in params:
        params["weight"], params["weight_scale"] = jax.block_until_ready(to_int8(params["weight"]))
    for name, child in params.items():
        if isinstance(child, dict):
            quantize_linear_layers(child, is_in_layer or is_repeated_layer(name))
