"""Fills the persistent compilation cache for a training run, without training."""

import os
import time
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import filelock
import jax
from ml_collections import ConfigDict

from latentvla_jax.benchmarks.timing import run_in_subprocess
from latentvla_jax.layers.sharding import make_mesh
from latentvla_jax.training.aot_compile import get_initial_param_specs
from latentvla_jax.training.experiment import build_experiment
from latentvla_jax.training.initialization import create_initial_params
from latentvla_jax.training.memory_estimate import get_device_capacity
from latentvla_jax.training.trainer import Trainer
from latentvla_jax.utils.cache import get_cache_directory
from latentvla_jax.utils.runtime import enable_compilation_cache, initialize_backend, set_gpu_memory_fraction


def make_trainer_from_config(config: ConfigDict) -> Trainer:
    """Returns the trainer that `train` builds for `config`."""
    return Trainer(config, build_experiment(config), make_mesh(config.mesh, config.batch_size))


def precompile_training(
    make_trainer: Callable[[], Trainer], select_paths: Callable[[Trainer], Collection[str]] | None = None
) -> dict[str, Any]:
    """Compiles the parameter initialization and the train steps in two concurrent processes.

    Args:
        make_trainer: a picklable factory, which each process calls.
        select_paths: returns the paths of the parameters that the steps receive. The default is all parameters.
    """
    with ThreadPoolExecutor() as pool:
        initialization = pool.submit(run_in_subprocess, _compile_initialization, make_trainer)
        steps = pool.submit(run_in_subprocess, _compile_steps, make_trainer, select_paths)
    return {"initialization_seconds": initialization.result(), "step_seconds": steps.result()}


def _compile_initialization(make_trainer: Callable[[], Trainer]) -> float:
    """Runs `create_initial_params`, and returns the duration in seconds."""
    os.environ["XLA_PYTHON_CLIENT_ALLOCATOR"] = "platform"  # Returns freed memory to the other processes at once.
    initialize_backend()
    enable_compilation_cache()
    trainer = make_trainer()
    # The parameters occupy much of a GPU, so concurrent jobs initialize them one at a time.
    with filelock.FileLock(get_cache_directory("locks") / "precompile.lock"):
        start_time = time.perf_counter()
        jax.block_until_ready(
            create_initial_params(trainer.experiment.method, trainer.config, trainer.mesh, trainer.trained_paths)
        )
        return round(time.perf_counter() - start_time, 1)


def _compile_steps(
    make_trainer: Callable[[], Trainer], select_paths: Callable[[Trainer], Collection[str]] | None
) -> float:
    """Compiles each stage's step for each bucket from shapes alone, and returns the duration in seconds."""
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    set_gpu_memory_fraction()  # The memory limit selects the remat policy, so it must equal the training run's.
    initialize_backend()
    enable_compilation_cache()
    trainer = make_trainer()
    shapes = get_initial_param_specs(trainer)
    if select_paths:
        shapes = {path: shapes[path] for path in select_paths(trainer)}
    start_time = time.perf_counter()
    with ThreadPoolExecutor() as pool:
        compilations = []
        for stage in trainer.stages:
            stage_runtime = trainer.build_stage_runtime(stage, shapes, get_device_capacity())
            for bucket in stage_runtime.data_loader.buckets.shapes:
                batch = stage_runtime.batch_sharder.make_abstract_batch(bucket, stage_runtime.data_loader.dtypes)
                compilations.append(pool.submit(stage_runtime.train_step.trace(batch).lower().compile))
        for compilation in compilations:
            compilation.result()
    return round(time.perf_counter() - start_time, 1)
