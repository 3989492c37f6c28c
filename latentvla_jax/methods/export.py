"""The export format: a Hugging Face model directory, plus a manifest with the method's name and settings."""

import dataclasses
import io
import os
import zipfile
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from etils import epath

from latentvla_jax.data.batch import Arrays
from latentvla_jax.data.sandbox import FRAME_SIZE
from latentvla_jax.layers.linear import Params
from latentvla_jax.methods.base import Method
from latentvla_jax.methods.registry import find_method
from latentvla_jax.methods.settings import ImageSize, MethodSettings
from latentvla_jax.utils.errors import InputError, add_error_context, make_unknown_name_error
from latentvla_jax.utils.type_checks import validate_value
from latentvla_jax.weights.backbone import Backbone, read_backbone
from latentvla_jax.weights.components import check_unexpected_tensors
from latentvla_jax.weights.hf_export import save_model_directory, to_json
from latentvla_jax.weights.model_directory import ModelDirectory

FORMAT_VERSION = 1
MANIFEST = "latentvla.json"
ASSETS = "latentvla_assets.npz"
DTYPES = ("bfloat16", "float32")

_MANIFEST_KEYS = frozenset({"format_version", "method", "dtype", "settings"})
_LATENT_MARKER = "<|latent|>"
_NAVSIM_FRAME_SIZE = (1920, 1080)


class ReleasedModel(NamedTuple):
    method: str
    prompt_format: str
    image_size: ImageSize | None = None  # Only set if the size of all training frames is known.


RELEASED_MODELS = {
    "onevl_navsim": ReleasedModel("onevl", "navsim", _NAVSIM_FRAME_SIZE),
    "onevl_mlp_navsim": ReleasedModel("onevl", "navsim", _NAVSIM_FRAME_SIZE),
    "onevl_roadwork": ReleasedModel("onevl", "roadwork"),
    "onevl_impromptu": ReleasedModel("onevl", "impromptu"),
    "onevl_alpamayor1": ReleasedModel("onevl", "apr1"),
    "baseline_cot_navsim": ReleasedModel("explicit_cot", "navsim", _NAVSIM_FRAME_SIZE),
}
"""The official checkpoints, which have no manifest, by their lower-case names. No other name is interpreted."""


def serialize_assets(assets: Arrays) -> bytes:
    np.savez(archive := io.BytesIO(), allow_pickle=False, **assets)
    return archive.getvalue()


def read_assets(path: epath.Path) -> Arrays:
    try:
        return dict(np.load(io.BytesIO(path.read_bytes()), allow_pickle=False))
    except (ValueError, EOFError, zipfile.BadZipFile) as error:
        raise InputError(f"{path} is corrupt: {error}") from error


def read_export_assets(directory: ModelDirectory) -> Arrays:
    return read_assets(epath.Path(directory.get_file_path(ASSETS))) if directory.find_file(ASSETS) else {}


def write_export(
    output_directory: epath.Path,
    method: Method,
    params: Params,
    assets: Arrays,
    dtype: Any = None,
) -> None:
    """Writes the components in `params`, with LoRA adapters merged. `dtype` optionally converts them."""
    manifest = {
        "format_version": FORMAT_VERSION,
        "method": method.name,
        "dtype": method.dtype.name,
        "settings": dataclasses.asdict(method.settings),
    }
    files = {ASSETS: serialize_assets(assets)} if assets else {}
    files[MANIFEST] = to_json(manifest)  # Written last, so that it marks a complete export.
    components = {name: method.get_component(name) for name in method.component_names}
    settings = method.settings
    backbone = method.backbone.with_image_limits(settings.min_pixels, settings.max_pixels, settings.max_tiles)
    save_model_directory(output_directory, backbone, components, params, files, dtype)


def open_method(
    directory: ModelDirectory, dtype: str | None, settings: Mapping[str, Any], method_name: str | None = None
) -> Method:
    """Returns the method of a model directory without reading weights. `dtype` and `settings` override the manifest."""
    backbone = read_backbone(directory)
    requested_class = method_name and find_method(method_name)
    if directory.find_file(MANIFEST):
        manifest = directory.read_json(MANIFEST)
    else:
        manifest = _infer_manifest(directory, backbone, method_name, settings)
    with add_error_context(f"{directory.name}/{MANIFEST}"):
        if manifest.get("format_version") != FORMAT_VERSION:
            raise InputError(f"Format version {manifest.get('format_version')} needs a newer latentvla_jax.")
        if missing_keys := _MANIFEST_KEYS - manifest.keys():
            raise InputError(f"The keys {sorted(missing_keys)} are missing.")
        stored_settings = validate_value("settings", manifest["settings"], dict)
        method_class = find_method(str(manifest["method"]))
        if requested_class and requested_class is not method_class:
            raise InputError(f"This model was trained as {manifest['method']}, not {method_name}.")
    dtype = dtype or manifest["dtype"]
    if dtype not in DTYPES:
        raise make_unknown_name_error("dtype", str(dtype), DTYPES)
    assets = read_export_assets(directory)
    defaults = {"image_sizes": [[FRAME_SIZE]]} if _is_sandbox_export(stored_settings, assets) else {}
    method_settings = method_class.make_settings({**defaults, **stored_settings, **settings})
    method = method_class(backbone, method_settings, dtype, assets=assets)
    check_unexpected_tensors(directory, (*method.backbone.tensor_prefixes, *method.tensor_prefixes.values()))
    return method


def _is_sandbox_export(settings: Mapping[str, Any], assets: Arrays) -> bool:
    """Identifies the one kind of export whose image size is known even if its release did not record `image_sizes`."""
    return str(settings.get("prompt_format")).partition(":")[0] == "sandbox" and "frame_codebook" in assets


def _infer_manifest(
    directory: ModelDirectory, backbone: Backbone, method_name: str | None, settings: Mapping[str, Any]
) -> dict[str, Any]:
    """Returns a manifest for a directory without one. OneVL is assumed only on evidence that it was trained so."""
    released = RELEASED_MODELS.get(os.path.basename(directory.name.rstrip("/")).lower())
    method_name = method_name or (released and released.method)
    has_extra_tensors = not all(tensor.startswith(backbone.tensor_prefixes) for tensor in directory.shards)
    if not (method_name or has_extra_tensors or settings.keys() & {"num_latent", "num_latent_vis"}):
        raise InputError(
            f"{directory.name} is a plain model directory, which does not record how it was trained. Set method to "
            "explicit_cot or answer_only or, for OneVL's recipe, set num_latent and num_latent_vis to 2 and 4."
        )
    method_name = method_name or "onevl"
    added_tokens = {token.content for token in backbone.tokenizer.get_added_tokens_decoder().values()}
    if method_name == "onevl" and _LATENT_MARKER in added_tokens:
        raise InputError(
            f"The tokenizer of {directory.name} has {_LATENT_MARKER} as an added token, as after training without "
            "LATENT_COT_USE_ORIGINAL_VOCAB=true. Only models whose latent markers are plain text are supported."
        )
    # A released model keeps the defaults, which are the official inference script's pixel limits.
    inferred: dict[str, Any] = {"prompt_format": released.prompt_format} if released else dict(backbone.image_limits)
    if released and released.image_size:
        inferred["image_sizes"] = [[released.image_size]]
    if method_name == "onevl" and "max_pixels" in inferred:  # That script caps the images of every OneVL model.
        inferred["max_pixels"] = min(inferred["max_pixels"], MethodSettings.max_pixels)
    return {"format_version": FORMAT_VERSION, "method": method_name, "dtype": "bfloat16", "settings": inferred}
