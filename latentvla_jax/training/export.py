"""Exports a run's parameters as a Hugging Face model directory, at the end of the run or from any checkpoint."""

import contextlib
import dataclasses
import logging
import os
from collections.abc import Iterator, Sequence
from typing import Any

import safetensors.numpy
from etils import epath
from flax.traverse_util import unflatten_dict
from ml_collections import ConfigDict

from latentvla_jax.data.data_source import to_data_source
from latentvla_jax.layers.sharding import FlatParams, make_mesh
from latentvla_jax.methods import find_method
from latentvla_jax.methods.base import Method
from latentvla_jax.methods.export import write_export
from latentvla_jax.training.checkpointing import list_checkpoint_steps, read_checkpoint
from latentvla_jax.training.experiment import build_experiment
from latentvla_jax.training.initialization import find_loadable_components, get_parameter_shapes
from latentvla_jax.training.labels import find_unlabeled_training_losses
from latentvla_jax.training.stages import Stage, drop_reference_params
from latentvla_jax.training.trainer import build_experiment_stages
from latentvla_jax.training.workdir import (
    EXPORT_INPUTS_DIRECTORY,
    ModelRecord,
    StageRecord,
    read_run_record,
    read_stored_assets,
)
from latentvla_jax.training.workdir_lock import WorkdirBusyError, lock_workdir
from latentvla_jax.utils import distributed
from latentvla_jax.utils.errors import InputError, add_error_context
from latentvla_jax.utils.files import check_writable, is_remote_path, resolve_path, wrap_write_errors
from latentvla_jax.weights.backbone import Backbone, read_tokenizer
from latentvla_jax.weights.hf_export import discard_interrupted_save, save_model_directory
from latentvla_jax.weights.model_directory import SAFETENSORS_FILE, ModelDirectory

log = logging.getLogger(__name__)


def make_model_record(method: Method, stages: Sequence[Stage]) -> ModelRecord:
    """Returns the facts that an export needs and that were derived from the training data or from `init_from`."""
    stage_records = [
        StageRecord(
            name=stage.name,
            start_step=stage.steps.start,
            settings=dict(stage.settings),
            trained_components=_find_trained_components(method.with_settings(stage.settings), stage),
        )
        for stage in stages
    ]
    return ModelRecord(
        settings=dataclasses.asdict(method.settings),
        loaded_components=find_loadable_components(method),
        stages=stage_records,
    )


def _find_trained_components(method: Method, stage: Stage) -> list[str]:
    """Returns the trainable components of `stage`, except those that none of its losses can give a gradient."""
    gated_names = set(method.loss_components.values())
    unreached_names = gated_names - {method.loss_components.get(loss) for loss in stage.losses}
    for names in method.available_outputs.values():
        if names and names[0] in unreached_names:  # An auxiliary decoder's projection gets its gradient through it.
            unreached_names |= set(names) - gated_names - set(method.available_outputs["answer"])
    return sorted({path.partition("/")[0] for path in stage.trainable} - unreached_names)


def write_export_inputs(workdir: epath.Path, method: Method) -> None:
    """Stores the backbone's configs and tokenizer in `workdir`, unless they are there. All hosts must call it.

    Also stores the tensors that an export copies from `init_from` and that no checkpoint contains: the unused vision
    towers of OneVL's auxiliary decoders.
    """
    (is_missing,) = distributed.all_reduce_max([distributed.is_coordinator() and not _has_export_inputs(workdir)])
    if not is_missing:
        return
    tensors = {}
    with distributed.synchronize_errors():
        if distributed.is_coordinator():
            discard_interrupted_save(workdir / EXPORT_INPUTS_DIRECTORY)
        if distributed.is_coordinator() and (init_directory := method.backbone.directory):
            prefixes = tuple(
                filter(None, (method.get_component(name).unused_tower_prefix for name in method.component_names))
            )
            tensors = {
                name: init_directory.read_tensor(name) for name in init_directory.shards if name.startswith(prefixes)
            }
    extra_files = {SAFETENSORS_FILE: safetensors.numpy.save(tensors)}
    save_model_directory(workdir / EXPORT_INPUTS_DIRECTORY, method.backbone, {}, {}, extra_files)


def export_params(
    output_directory: epath.Path,
    method: Method,
    model: ModelRecord,
    params: FlatParams,
    step: int,
    dtype: str | None,
) -> None:
    """Exports `params`, the parameters after `step`.

    Omits the components that were neither loaded nor trained by then, so that no plan comes from random weights.
    Those that the prefill needs are exported, and listed in the setting `untrained_components`.
    """
    stages = [stage for stage in model["stages"] if stage["start_step"] < step]
    method = method.with_settings(stages[-1]["settings"])
    trained_names = {name for stage in stages for name in stage["trained_components"]}
    exported_names = {*trained_names, *model["loaded_components"], *method.available_outputs["answer"]}
    components = {
        name: tree for name, tree in unflatten_dict(params, sep="/").items() if name in method.component_names
    }
    for name in sorted(components.keys() - exported_names):
        log.info("Component %s has not been trained, so it is not exported", name)
        del components[name]
    untrained_names = (components.keys() & method.tensor_prefixes.keys()) - {
        *trained_names,
        *model["loaded_components"],
    }
    method = method.with_settings({"untrained_components": sorted(untrained_names)})
    log.info("Exporting to %s", output_directory)
    with wrap_write_errors(output_directory):
        write_export(output_directory, method, components, method.assets, dtype or None)


def export_checkpoint(workdir: str, output_path: str, step: int | None, dtype: str | None) -> None:
    """Exports the checkpoint of `step`, by default the latest. Reads nothing outside `workdir`, except for old runs."""
    run_directory, output_directory = resolve_path(workdir), resolve_path(output_path)
    record, steps = read_run_record(run_directory), list_checkpoint_steps(run_directory / "checkpoints")
    if not steps:
        raise InputError(f"{run_directory} has no checkpoint.")
    if step is not None and step not in steps:
        raise InputError(f"--step={step}: {run_directory} has the checkpoints of step {' and '.join(map(str, steps))}.")
    step = step or steps[-1]
    _check_unused(output_directory)
    if output_directory == run_directory / "export":
        raise InputError(f"--output_path={output_directory} is reserved for the final export. Pass another directory.")
    with add_error_context("--output_path"):
        check_writable(output_directory.parent)

    with _lock_output_directory(output_directory):
        if record["model"] and _has_export_inputs(run_directory):
            method, model = _load_stored_method(run_directory, record), record["model"]
        else:
            method, model = _rebuild_method_from_data(run_directory, record)
        checkpoint = read_checkpoint(run_directory / "checkpoints", step, make_mesh((-1, -1, 1)), optimizer=False)
        export_params(output_directory, method, model, drop_reference_params(checkpoint.params), step, dtype)


def _check_unused(output_directory: epath.Path) -> None:
    if output_directory.exists() and not (output_directory.is_dir() and not any(output_directory.iterdir())):
        raise InputError(f"--output_path={output_directory} already exists. Pass a new or empty directory.")


@contextlib.contextmanager
def _lock_output_directory(output_directory: epath.Path) -> Iterator[None]:
    """Raises InputError if another export is writing `output_directory`, or has written it. The lock is next to it."""
    target = output_directory if is_remote_path(output_directory) else epath.Path(os.path.realpath(output_directory))
    lock_directory = target.with_name(f".{target.name}.latentvla-lock")
    try:
        with lock_workdir(lock_directory):
            try:
                _check_unused(output_directory)
                discard_interrupted_save(output_directory)
                yield
            finally:  # Removed before the release, because afterward it may be another export's lock.
                with contextlib.suppress(OSError):
                    lock_directory.rmtree()
    except WorkdirBusyError as error:
        raise InputError(f"Another export is writing --output_path={output_directory}. Pass another path.") from error


def _has_export_inputs(workdir: epath.Path) -> bool:
    return (workdir / EXPORT_INPUTS_DIRECTORY / SAFETENSORS_FILE).exists()  # This file is written last.


def _load_stored_method(workdir: epath.Path, record: dict[str, Any]) -> Method:
    config, directory = record["config"], ModelDirectory(workdir / EXPORT_INPUTS_DIRECTORY)
    # The configs are already normalized. `read_backbone` would normalize them again, by tensors that are absent here.
    backbone = Backbone(
        directory.read_json("config.json"),
        directory.read_json("preprocessor_config.json"),
        read_tokenizer(directory),
        directory if config["init_from"] else None,
    )
    method_class = find_method(config["method"])
    settings = method_class.make_settings(record["model"]["settings"])
    return method_class(backbone, settings, config["dtype"], assets=read_stored_assets(workdir))


def _rebuild_method_from_data(workdir: epath.Path, record: dict[str, Any]) -> tuple[Method, ModelRecord]:
    """Derives the settings, stage lengths and tokenizer again, for a run whose record predates format version 4."""
    config = ConfigDict(record["config"])
    context = (
        f"{workdir} was written by an older release, so its export needs data.train and init_from at their original "
        "paths, relative to the original working directory"
    )
    with add_error_context(context):
        experiment = build_experiment(config, validate_data=False, assets=read_stored_assets(workdir))
    expected_digest = record["digests"].get("training_rows")
    if expected_digest and expected_digest != to_data_source(experiment.train).digest:
        raise InputError(f"{config.data.train} has changed since {workdir} was trained on it. Restore it to export.")
    stages = build_experiment_stages(config, experiment, get_parameter_shapes(experiment.method, config))
    for index, stage in enumerate(stages):  # Those releases accepted a loss without labels, which trained nothing.
        unlabeled = find_unlabeled_training_losses(experiment, stage)
        losses = {loss: weight for loss, weight in stage.losses.items() if loss not in unlabeled}
        stages[index] = dataclasses.replace(stage, losses=losses)
    method = experiment.method.with_settings({"system_prompts": ()})  # Those releases ignored system turns.
    return method, make_model_record(method, stages)
