"""A complete run in its working directory: validation, training, export and evaluation."""

import contextlib
import json
import logging
import os
import tempfile
from typing import Any, NamedTuple

import jax
import pydantic
from etils import epath
from jax.sharding import Mesh
from ml_collections import ConfigDict

from latentvla_jax.data.batch import Arrays
from latentvla_jax.data.sandbox import SandboxSamples, write_test_set
from latentvla_jax.driving.pdm.chunking import enable_cpu_backend
from latentvla_jax.evaluation.evaluate_model import evaluate_model
from latentvla_jax.inference.planner import Planner
from latentvla_jax.layers.sharding import make_mesh
from latentvla_jax.methods.capabilities import has_memory
from latentvla_jax.training.config import validate_config
from latentvla_jax.training.experiment import Experiment, build_experiment, sample_evenly, validate_experiment_data
from latentvla_jax.training.export import export_params, make_model_record, write_export_inputs
from latentvla_jax.training.initialization import validate_init_checkpoint
from latentvla_jax.training.labels import check_stage_labels, report_unvalidated_losses
from latentvla_jax.training.stages import Stage
from latentvla_jax.training.train_loop import run_training_loop
from latentvla_jax.training.trainer import Trainer, build_validated_stages
from latentvla_jax.training.workdir import (
    has_saved_state,
    is_exported,
    is_run_directory,
    read_stored_assets,
    validate_workdir,
    wait_for_run_record,
    write_run_record,
)
from latentvla_jax.training.workdir_lock import lock_workdir
from latentvla_jax.utils import distributed
from latentvla_jax.utils.errors import InputError, add_error_context
from latentvla_jax.utils.files import (
    check_writable,
    is_remote_path,
    read_json,
    resolve_path,
    wrap_parse_errors,
    write_atomically,
)
from latentvla_jax.utils.runtime import enable_compilation_cache, initialize_backend
from latentvla_jax.utils.type_checks import validate_value
from latentvla_jax.weights.hf_export import discard_interrupted_save

log = logging.getLogger(__name__)

_TRAIN_EVAL_SAMPLE_COUNT = 8
_EVAL_BLOCK_SIZE = 20


class RunSpec(NamedTuple):
    """A validated config and what it resolves to. The samples of `experiment` are not yet validated."""

    config: ConfigDict
    experiment: Experiment
    mesh: Mesh
    stages: list[Stage]


def run_training(config: ConfigDict, workdir: str | os.PathLike[str], profile_steps: int = 0) -> dict[str, Any]:
    """Trains all stages, exports the model to `workdir`/export and evaluates the export.

    Resumes from the latest checkpoint in `workdir`, and repeats nothing if that run is finished. In a multi-host job,
    all hosts must call it.

    Args:
        config: as returned by `load_config`.
        workdir: a local directory or a bucket path.
        profile_steps: the number of steps to profile in each stage.

    Returns:
        The scores, which are also written to `workdir`/eval.json.

    Raises:
        InputError: if the config or the data is invalid, or `workdir` belongs to another run.
        OSError: if storage fails, or an installed accelerator does not initialize. JAX_PLATFORMS=cpu selects the CPU.
    """
    validate_config(config)
    if not isinstance(workdir, str | os.PathLike) or not os.fspath(workdir):
        raise InputError(f"workdir={workdir!r:.80} is invalid: expected the path of a directory.")
    profile_steps = validate_value("profile_steps", profile_steps, pydantic.NonNegativeInt)
    enable_cpu_backend()
    initialize_backend()
    enable_compilation_cache()
    directory = resolve_path(workdir)
    with distributed.synchronize_errors():
        # An unreachable bucket is not a user error. It raises OSError later, when the lease is written.
        if not is_remote_path(directory):
            with add_error_context("--workdir"):
                check_writable(directory)
        validate_workdir(directory, config)
        spec = validate_run_config(config, read_stored_assets(directory), has_saved_state(directory))
    with contextlib.ExitStack() as exit_stack:
        with distributed.synchronize_errors():
            if distributed.is_coordinator():
                exit_stack.enter_context(lock_workdir(directory))
        experiment = validate_experiment_data(config, spec.experiment)
        with distributed.synchronize_errors():
            unvalidated_losses = report_unvalidated_losses(config, experiment, spec.stages)
            model_record = make_model_record(experiment.method, spec.stages)
            if distributed.is_coordinator():
                write_run_record(directory, config, experiment.digests, experiment.assets, model_record)
        with distributed.synchronize_errors():
            wait_for_run_record(directory)
        write_export_inputs(directory, experiment.method)

        scores_path = directory / "eval.json"
        has_export, has_scores = distributed.all_reduce_max([is_exported(directory), scores_path.exists()])
        if has_export and has_scores:
            log.info("The run in %s is finished. For a new run, pass another --workdir.", directory)
            with wrap_parse_errors(scores_path):
                return read_json(scores_path)
        if not has_export:
            with distributed.synchronize_errors():
                if distributed.is_coordinator():
                    discard_interrupted_save(directory / "export")
            log.info("Mesh: %s, on %d host(s)", dict(spec.mesh.shape), jax.process_count())
            params = run_training_loop(Trainer(config, experiment, spec.mesh, spec.stages), directory, profile_steps)
            last_step = spec.stages[-1].steps.stop
            export_params(directory / "export", experiment.method, model_record, params, last_step, config.export_dtype)
            del params
        with distributed.synchronize_errors():
            scores = _evaluate_export(directory, experiment, config.data.test_samples, config.data.test_metric_cache)
            if unvalidated_losses:
                scores["unvalidated_losses"] = unvalidated_losses
            if config.data.test and config.data.allow_shared_frames:
                scores["allow_shared_frames"] = True
            if distributed.is_coordinator():
                write_atomically(scores_path, json.dumps(scores, indent=2) + "\n")
        return scores


def validate_run_config(config: ConfigDict, assets: Arrays | None = None, is_resuming: bool = False) -> RunSpec:
    """Raises InputError for every config error that can be found without data validation. Writes no files."""
    validate_config(config)
    if config.init_from and is_run_directory(path := resolve_path(config.init_from)):
        raise InputError(f"--config.init_from: {path} is a run's directory. Its model is in {path / 'export'}.")
    mesh = make_mesh(config.mesh, config.batch_size)
    experiment = build_experiment(config, validate_data=False, assets=assets)
    stages = build_validated_stages(config, experiment, mesh)
    check_stage_labels(config, experiment, stages)
    if not is_resuming:
        validate_init_checkpoint(experiment.method, stages)
    return RunSpec(config, experiment, mesh, stages)


def _evaluate_export(
    workdir: epath.Path, experiment: Experiment, sample_count: int, metric_cache: str
) -> dict[str, Any]:
    """Loads the export as a user would, and returns its scores."""
    split = "test" if len(experiment.test) else "train"
    if split == "train":
        log.info("data.test is not set, so a few training rows are scored. This does not measure generalization")
    # A recurrent memory needs the preceding frames, and some questions are scored together with adjacent ones.
    has_questions = any(sample.task for sample in sample_evenly(experiment.test, _EVAL_BLOCK_SIZE))
    block_size = _EVAL_BLOCK_SIZE if has_memory(experiment.method) or has_questions else 1
    samples = sample_evenly(experiment.test, sample_count, block_size) or sample_evenly(
        experiment.train, _TRAIN_EVAL_SAMPLE_COUNT
    )
    planner = Planner.from_pretrained(workdir / "export", device=jax.local_devices()[0])
    # Every host evaluates, because GPU hosts shard XLA's autotuning and would otherwise wait for each other.
    with tempfile.TemporaryDirectory() as temporary_directory:
        output_directory = workdir if distributed.is_coordinator() else epath.Path(temporary_directory)
        if isinstance(experiment.test, SandboxSamples):
            write_test_set(samples, output_directory / "test")
        scores = evaluate_model(planner, samples, output_directory, metric_cache)
    log.info("Plans, reasoning and predicted frames are shown in %s", workdir / "report" / "index.html")
    return {"split": split} | scores
