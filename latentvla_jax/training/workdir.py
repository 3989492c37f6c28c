"""A run's working directory, and the record `run.json` that identifies the run."""

import dataclasses
import json
import time
from typing import Any, TypedDict

from etils import epath
from flax.traverse_util import flatten_dict
from ml_collections import ConfigDict

from latentvla_jax.data.batch import Arrays
from latentvla_jax.methods import find_method
from latentvla_jax.methods.export import MANIFEST, read_assets, serialize_assets
from latentvla_jax.training.checkpointing import list_checkpoint_steps
from latentvla_jax.training.config import add_missing_defaults
from latentvla_jax.utils.errors import InputError
from latentvla_jax.utils.files import wrap_parse_errors, write_atomically

FORMAT_VERSION = 4
EXPORT_INPUTS_DIRECTORY = "export_inputs"
_RECORD_FILE, _ASSETS_FILE = "run.json", "assets.npz"
_MAX_REPORTED_CHANGES = 5
_VISIBILITY_TIMEOUT_SECONDS = 70  # NFS may cache the absence of a file for a minute.
_RUN_OUTPUT_NAMES = (
    *("export", "checkpoints", "eval.json", "metrics.jsonl", "report", "test"),
    *(_ASSETS_FILE, EXPORT_INPUTS_DIRECTORY),
)

# These keys do not affect the trained weights, so they may change when a run is resumed.
_EVALUATION_KEYS = {"data.test", "data.test_metric_cache", "data.test_samples", "data.allow_shared_frames", "test_rows"}
_MUTABLE_KEYS = _EVALUATION_KEYS | {
    *("log_every", "checkpoint_every", "mesh", "remat", "remat_policy", "scan_layers", "micro_batch_size"),
    *("presets", "validate_every", "max_skipped_steps", "data.validation_samples"),
    *("data.train", "data.image_root", "data.threads", "settings.max_length"),
    *("data.metric_cache", "data.hard_scenes"),
}


class StageRecord(TypedDict):
    """One stage of a `ModelRecord`. `start_step` counts the steps before it, and `settings` has its overrides."""

    name: str
    start_step: int
    settings: dict[str, Any]
    trained_components: list[str]


class ModelRecord(TypedDict):
    """The "model" entry of `run.json`: the resolved settings, and the components loaded from `init_from` or trained."""

    settings: dict[str, Any]
    loaded_components: list[str]
    stages: list[StageRecord]


def is_run_directory(directory: epath.Path) -> bool:
    return (directory / _RECORD_FILE).exists()


def is_exported(workdir: epath.Path) -> bool:
    return (workdir / "export" / MANIFEST).exists()


def has_saved_state(workdir: epath.Path) -> bool:
    """Returns whether `workdir` contains a checkpoint or results, which a different config must not overwrite."""
    has_results = any((workdir / name).exists() for name in ("export", "eval.json"))
    return has_results or bool(list_checkpoint_steps(workdir / "checkpoints"))


def read_run_record(workdir: epath.Path) -> dict[str, Any]:
    """Returns the content of `run.json`, migrated to the current format version."""
    try:
        record = dict(json.loads((workdir / _RECORD_FILE).read_text()))
    except (FileNotFoundError, NotADirectoryError, ValueError, TypeError, RecursionError) as error:
        raise InputError(f"{workdir} is not a run's directory: {_RECORD_FILE} is missing or unreadable.") from error
    with wrap_parse_errors(workdir / _RECORD_FILE):
        for version, migrate in enumerate((_migrate_version_1, _migrate_version_2, _migrate_version_3), start=1):
            if record.get("format_version") == version:
                record = migrate(record) | {"format_version": version + 1}
    if record.get("format_version") != FORMAT_VERSION:
        raise InputError(
            f"{workdir}/{_RECORD_FILE} has format_version={record.get('format_version')}, "
            f"but this latentvla_jax reads versions 1 to {FORMAT_VERSION}."
        )
    with wrap_parse_errors(workdir / _RECORD_FILE):
        return _normalize_json(record | {"config": add_missing_defaults(record["config"])})


def _migrate_version_1(record: dict[str, Any]) -> dict[str, Any]:
    """Version 1 had no `state_dtype`, and always used float32."""
    return record | {"config": record["config"] | {"state_dtype": "float32"}}


def _migrate_version_2(record: dict[str, Any]) -> dict[str, Any]:
    """Version 2 supported only Qwen3-VL, in which the old and the new default `lora.targets` match the same layers."""
    config = record["config"]
    if config["lora"]["targets"] == r"(_proj|attn/qkv|attn/proj)$":
        config = config | {"lora": config["lora"] | {"targets": r"(_proj|attn/qkv|attn/proj|projection_layer)$"}}
    return record | {"config": config}


def _migrate_version_3(record: dict[str, Any]) -> dict[str, Any]:
    """Version 3 had no `ModelRecord`. It is added when the run is resumed."""
    return record | {"model": None}


def read_stored_assets(workdir: epath.Path) -> Arrays | None:
    """Returns the assets that were fitted before the first step, or None if no saved state depends on any."""
    path = workdir / _ASSETS_FILE
    return read_assets(path) if path.exists() and has_saved_state(workdir) else None


def wait_for_run_record(workdir: epath.Path) -> None:
    """Waits until this host sees the coordinator's `run.json`. All hosts must share `workdir` to write checkpoints."""
    for _ in range(_VISIBILITY_TIMEOUT_SECONDS):
        if is_run_directory(workdir):
            return
        time.sleep(1)
    raise InputError(f"{workdir}/{_RECORD_FILE} is not visible on this host. Use a bucket or a shared file system.")


def validate_workdir(workdir: epath.Path, config: ConfigDict, digests: dict[str, str] | None = None) -> None:
    """Raises InputError if `workdir` contains the results of another run. Compares the data's `digests` if given."""
    if is_run_directory(workdir):
        read_run_record(workdir)  # Rejects a run.json that another program wrote.
    else:
        for name in _RUN_OUTPUT_NAMES:
            if (workdir / name).exists():
                raise InputError(f"{workdir} is not a run's directory, but contains {name}. Pass another --workdir.")
    changes = _find_changed_keys(workdir, config, digests)
    mutable_keys = _MUTABLE_KEYS if is_exported(workdir) else _MUTABLE_KEYS | {"export_dtype"}
    conflicts = [key for key in sorted(changes.keys() - mutable_keys) if not key.endswith(".grpo.draft_nodes")]
    # A different method or preset implies the other differences, so only it is reported.
    conflicts = [key for key in ("method", "preset") if key in conflicts] or conflicts
    if conflicts:
        descriptions = [f"{key}: {changes[key]}" for key in conflicts[:_MAX_REPORTED_CHANGES]]
        if len(conflicts) > _MAX_REPORTED_CHANGES:
            descriptions.append(f"and {len(conflicts) - _MAX_REPORTED_CHANGES} more")
        raise InputError(
            f"{workdir} was started with a different config or data ({'; '.join(descriptions)}). "
            "Pass another --workdir, or remove this one."
        )


def write_run_record(
    workdir: epath.Path,
    config: ConfigDict,
    digests: dict[str, str],
    assets: Arrays | None = None,
    model: ModelRecord | None = None,
) -> None:
    """Validates `workdir`, writes `run.json` and the assets, and deletes `eval.json` if it is out of date."""
    validate_workdir(workdir, config, digests)
    if _find_changed_keys(workdir, config, digests).keys() & _EVALUATION_KEYS or not is_exported(workdir):
        (workdir / "eval.json").unlink(missing_ok=True)
    record = {"format_version": FORMAT_VERSION, "config": config.to_dict(), "digests": digests, "model": model}
    write_atomically(workdir / _RECORD_FILE, json.dumps(record, indent=2))
    if not has_saved_state(workdir):  # Existing files belong to a run that saved no checkpoint.
        (workdir / _ASSETS_FILE).unlink(missing_ok=True)
        (workdir / EXPORT_INPUTS_DIRECTORY).rmtree(missing_ok=True)
    if assets and not (workdir / _ASSETS_FILE).exists():
        write_atomically(workdir / _ASSETS_FILE, serialize_assets(assets))


def _find_changed_keys(workdir: epath.Path, config: ConfigDict, digests: dict[str, str] | None) -> dict[str, str]:
    """Returns "old -> new" for each key that differs from `run.json`. Empty if the run has no saved state."""
    if not has_saved_state(workdir):
        return {}
    record = read_run_record(workdir)
    old = _flatten_record(record)
    new = _flatten_record(_normalize_json({"config": config.to_dict(), "digests": digests or record["digests"]}))
    # A setting that is newer than the run is compared with its default.
    fields = dataclasses.fields(find_method(config.method).settings_class)
    defaults = {f"settings.{field.name}": field.default for field in fields}
    old = _normalize_json({key: defaults[key] for key in defaults.keys() & (new.keys() - old.keys())}) | old
    return {key: f"{value} -> {new.get(key)}" for key, value in old.items() if value != new.get(key)}


def _normalize_json(content: dict[str, Any]) -> dict[str, Any]:
    """Returns `content` after a JSON round trip, which converts tuples to lists."""
    return json.loads(json.dumps(content))


def _flatten_record(record: dict[str, Any]) -> dict[str, Any]:
    """Returns the config by dotted key, without the stages that do not run, and the digests."""
    config = record["config"]
    active_stages = {name: config["stages"][name] for name in config["stage_order"]}
    return flatten_dict(config | {"stages": active_stages}, sep=".") | {"hard_rows": ""} | record["digests"]
