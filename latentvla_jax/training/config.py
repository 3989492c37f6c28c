"""The keys that all configs share, and the loading, overriding and validation of a config."""

import ast
import dataclasses
import difflib
import os
import pathlib
import re
import runpy
from collections.abc import Iterator, Mapping
from typing import Annotated, Any

import pydantic
from flax.traverse_util import flatten_dict
from ml_collections import ConfigDict

from latentvla_jax.layers.remat import REMAT_POLICIES
from latentvla_jax.methods.export import DTYPES
from latentvla_jax.tokenization.encodings import EncodingSettings
from latentvla_jax.training.grpo import GRPOConfig
from latentvla_jax.utils.errors import InputError, add_error_context, make_unknown_name_error
from latentvla_jax.utils.type_checks import validate_value

_PACKAGE_ROOT = pathlib.Path(__file__).parents[1]
# A wheel contains the configs inside the package. In a checkout they are next to it.
_CONFIG_DIRECTORY = (_PACKAGE_ROOT if (_PACKAGE_ROOT / "configs").is_dir() else _PACKAGE_ROOT.parent) / "configs"

_PositiveNumber = Annotated[float, pydantic.Field(gt=0, lt=2**31)]
_NonNegativeNumber = Annotated[float, pydantic.Field(ge=0, lt=2**31)]
_POSITIVE_KEYS = (
    "batch_size",
    "batch_multiple",
    "log_every",
    "checkpoint_every",
    "threads",
    "test_samples",
    "validation_samples",
    "max_skipped_steps",
    "clip_norm",
    "eps",
    "max_tiles",
    "temperature",
)


def base_config(method: str, preset: str, presets: tuple[str, ...]) -> ConfigDict:
    """Returns the default value of every shared key. docs/training.md documents the keys."""
    if preset not in presets:
        raise make_unknown_name_error("preset", preset, presets)
    return ConfigDict(
        {
            "method": method,
            "preset": preset,
            "presets": presets,
            "settings": {"min_pixels": 64**2, "max_pixels": 4096**2, "max_tiles": 12, "max_length": 4096}
            | dataclasses.asdict(EncodingSettings()),
            "init_from": "",
            "model": {"family": "qwen3_vl", "text": {}, "vision": {}},
            "data": {
                "train": "",
                "test": "",
                "allow_shared_frames": False,
                "image_root": "",
                "metric_cache": "",
                "test_metric_cache": "",
                "hard_scenes": "",
                "sandbox_scenes": 0,
                "sandbox_views": ("front",),
                "test_samples": 200,
                "validation_samples": 64,
                "threads": 8,
            },
            "stage_order": (),
            "stages": {},
            "steps_per_stage": 0,
            "batch_size": 64,
            "micro_batch_size": 0,
            "optimizer": {"b1": 0.9, "b2": 0.95, "eps": 1e-8, "weight_decay": 0.05, "clip_norm": 1.0},
            "lora": {
                "rank": 0,
                "alpha": 16.0,
                "parts": ("vision", "decoder"),
                "targets": r"(_proj|attn/qkv|attn/proj|projection_layer)$",
                "also_train": "",
            },
            "dtype": "bfloat16",
            "export_dtype": "",
            "state_dtype": "float32",
            "remat": True,
            "remat_policy": "auto",
            "scan_layers": True,
            "mesh": (-1, -1, -1),
            "seed": 42,
            "log_every": 10,
            "checkpoint_every": 500,
            "validate_every": 500,
            "max_skipped_steps": 10,
        }
    )


def stage(
    train: tuple[str, ...],
    losses: Mapping[str, float],
    learning_rate: float,
    *,
    steps: int = 0,
    epochs: float = 0.0,
    batch_multiple: int = 1,
    settings: Mapping[str, Any] | None = None,
    hard_only: bool = False,
) -> ConfigDict:
    """Returns the config of a stage that trains the parameters whose paths start with a pattern in `train`.

    `settings` override the method's settings during the stage. `hard_only` restricts the data to `data.hard_scenes`.
    """
    return ConfigDict(
        {
            "train": train,
            "losses": dict(losses),
            "learning_rate": learning_rate,
            "warmup_steps": 100,
            "steps": steps,
            "epochs": float(epochs),
            "batch_multiple": batch_multiple,
            "settings": dict(settings or {}),
            "hard_only": hard_only,
        }
    )


def grpo_stage(
    train: tuple[str, ...] = ("vision", "decoder"), learning_rate: float = 2e-6, **options: Any
) -> ConfigDict:
    """Returns the config of a GRPO stage, which learns from the rewards of sampled plans. `options` go to `stage`."""
    options.setdefault("epochs", 2)
    stage_config = stage(train, {"policy": 1.0, "kl": 0.04}, learning_rate, **options)
    stage_config.grpo = dataclasses.asdict(GRPOConfig())
    return stage_config


def set_stages(config: ConfigDict, stages: Mapping[str, ConfigDict]) -> None:
    """Sets `config.stages` and `stage_order`. Also defines a default "grpo" stage that users can add to the order."""
    config.stages, config.stage_order = ConfigDict({"grpo": grpo_stage(), **stages}), tuple(stages)


def add_missing_defaults(stored_config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the config of a run record, with default values for the keys that later releases added."""

    def merge_dicts(defaults: Mapping[str, Any], values: Mapping[str, Any]) -> dict[str, Any]:
        nested = {key: merge_dicts(defaults[key], values[key]) for key in defaults if isinstance(values.get(key), dict)}
        return {**defaults, **values, **nested}

    defaults = base_config("", "", ("",)).to_dict()
    defaults["stages"] = dict.fromkeys(stored_config["stages"], stage((), {}, 0.0).to_dict())
    return merge_dicts(defaults, stored_config)


def load_config(spec: str | os.PathLike[str], overrides: Mapping[str, Any] | None = None) -> ConfigDict:
    """Returns a validated training config.

    Args:
        spec: NAME[:PRESET] for a built-in config, such as "onevl:smoke", or FILE.py[:PRESET].
        overrides: values by dotted key, such as {"batch_size": 32, "data.train": path}, or in nested dicts.
            A string for a key of another type is parsed as on the command line.

    Raises:
        InputError: if the config, the preset or a key is unknown, or a value has the wrong type or range.
    """
    if not isinstance(spec, str | os.PathLike):
        raise InputError(f'spec={spec!r:.80} is invalid: expected a config name or a path, such as "onevl:smoke".')
    if not isinstance(overrides, Mapping | ConfigDict | None):
        raise InputError(f'overrides={overrides!r:.80} is invalid: expected a dict, such as {{"batch_size": 32}}.')
    name, _, preset = os.fsdecode(spec).partition(":")
    path = pathlib.Path(os.path.expanduser(name)) if name.endswith(".py") else _CONFIG_DIRECTORY / f"{name}.py"
    if not path.is_file() and name.endswith(".py"):
        raise InputError(f"--config: File {path} does not exist.")
    if not path.is_file():
        raise make_unknown_name_error("config", name, [file.stem for file in _CONFIG_DIRECTORY.glob("*.py")])
    get_config = runpy.run_path(str(path)).get("get_config")
    if not get_config:
        raise InputError(f"{path} does not define get_config(preset).")
    config = get_config(preset) if preset else get_config()
    if not isinstance(config, ConfigDict):
        raise InputError(f"get_config in {path} returned {type(config).__name__}, not the ConfigDict of base_config.")
    defaults = flatten_dict(config.to_dict(), sep=".")
    for key, value in _flatten_overrides(overrides or {}):
        if key not in defaults:
            raise make_unknown_name_error("config key", key, defaults)
        config.update_from_flattened_dict({key: _convert_override(key, value, defaults[key])})
    validate_config(config)
    return config


def _flatten_overrides(overrides: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields (dotted key, value) for each leaf of the nested mapping `overrides`."""
    for key, value in overrides.items():
        if isinstance(value, Mapping | ConfigDict):
            yield from _flatten_overrides(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _convert_override(key: str, value: Any, default: Any) -> Any:
    """Returns `value` with the type of `default`."""
    if isinstance(value, str | os.PathLike):
        return _parse_override(key, os.fspath(value), default)
    if isinstance(default, tuple) and default:
        return validate_value(f"--config.{key}", value, tuple[type(default[0]), ...])  # type: ignore[misc]
    return validate_value(f"--config.{key}", value, type(default))


def _parse_override(key: str, text: str, default: Any) -> Any:
    try:
        if isinstance(default, bool):
            return {"true": True, "1": True, "false": False, "0": False}[text.lower()]
        if isinstance(default, tuple):
            items = [item.strip() for item in text.strip("()[] ").split(",") if item.strip()]
            if default and isinstance(default[0], int):
                return tuple(map(int, items))
            return tuple(ast.literal_eval(item) if item[0] in "'\"" else item for item in items)
        return type(default)(text)
    except (ValueError, KeyError, SyntaxError) as error:
        raise InputError(f"--config.{key}={text} is invalid: expected a value such as {default!r}.") from error


def _check_shared_keys(config: ConfigDict) -> None:
    """Catches the assignments that a ConfigDict accepts: None, and a misspelled key, which would have no effect."""
    values, defaults = (flatten_dict(item.to_dict(), sep=".") for item in (config, base_config("", "", ("",))))
    for key, default in defaults.items():
        if values.get(key) is None and not key.startswith("settings."):
            raise InputError(f"config.{key} is missing or None: expected a value such as {default!r}.")
    for key in values.keys() - defaults:
        is_method_key = key.startswith(("settings.", "stages.", "model."))
        if not is_method_key and difflib.get_close_matches(key, defaults, cutoff=0.85):
            raise make_unknown_name_error("config key", key, defaults)


def validate_config(config: ConfigDict) -> None:
    """Raises InputError for a wrong type, a number out of range, an invalid pattern, or an unknown name."""
    if not isinstance(config, ConfigDict):
        raise InputError(f"config={config!r:.80} is invalid: expected the result of load_config.")
    _check_shared_keys(config)
    for key, value in flatten_dict(config.to_dict(), sep=".").items():
        if type(value) in (int, float):
            is_positive = key.split(".")[-1] in _POSITIVE_KEYS or key.startswith("model.") or key.endswith("_pixels")
            validate_value(f"--config.{key}", value, _PositiveNumber if is_positive else _NonNegativeNumber)
    patterns = [("lora.targets", config.lora.targets), ("lora.also_train", config.lora.also_train)]
    patterns += [(f"stages.{name}.train", pattern) for name in config.stages for pattern in config.stages[name].train]
    for key, pattern in patterns:
        try:
            re.compile(pattern)
        except re.error as error:
            raise InputError(f"--config.{key}: {pattern!r} is not a valid pattern: {error}.") from error
    for name in config.stage_order:
        if name not in config.stages:
            raise make_unknown_name_error("stage", name, config.stages.keys())
        if "grpo" in config.stages[name]:
            with add_error_context(f"--config.stages.{name}.grpo"):
                GRPOConfig(**config.stages[name].grpo)
    choices_by_key = {
        "dtype": DTYPES,
        "state_dtype": DTYPES,
        "export_dtype": (*DTYPES, ""),
        "remat_policy": ("auto", *REMAT_POLICIES),
    }
    for key, choices in choices_by_key.items():
        if config[key] not in choices:
            raise make_unknown_name_error(key, config[key], filter(None, choices))
