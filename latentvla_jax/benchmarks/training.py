"""The speed and memory of OneVL's training stages, with random weights and synthetic data, and of a GRPO step."""

import argparse
import dataclasses
import functools
import importlib.metadata
import logging
import os
import time
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from ml_collections import ConfigDict

from latentvla_jax.benchmarks.precompile import precompile_training
from latentvla_jax.benchmarks.roofline import count_training_flops, get_stage_component_names, measure_peak_rates
from latentvla_jax.benchmarks.timing import get_peak_host_bytes, measure_step_seconds, run_in_subprocess
from latentvla_jax.benchmarks.workload import parse_image_size
from latentvla_jax.data.batch import collate_examples
from latentvla_jax.driving.pdm.chunking import enable_cpu_backend
from latentvla_jax.layers.linear import is_bf16_emulated
from latentvla_jax.layers.sharding import make_mesh
from latentvla_jax.methods.onevl.method import OneVL
from latentvla_jax.training import aot_compile
from latentvla_jax.training.accelerators import find_accelerator
from latentvla_jax.training.config import load_config
from latentvla_jax.training.experiment import build_experiment
from latentvla_jax.training.initialization import create_initial_params
from latentvla_jax.training.memory_estimate import get_device_capacity
from latentvla_jax.training.trainer import Trainer
from latentvla_jax.utils.errors import InputError, make_unknown_name_error
from latentvla_jax.utils.runtime import (
    describe_devices,
    enable_compilation_cache,
    initialize_backend,
    set_gpu_memory_fraction,
)

log = logging.getLogger(__name__)

# The standard joint step has 74 GB of float32 weights, gradients and moments.
_MIN_BYTES_FOR_FLOAT32_STATE = 120e9
_GRPO_WARMUP_STEP_COUNT = 2


@dataclasses.dataclass(frozen=True)
class TrainingWorkload:
    """The model and data for JAX and PyTorch. `vocabulary=0` and `vision_layers=0` keep the full sizes."""

    size: str
    layers: int
    vision_layers: int
    vocabulary: int
    image_size: tuple[int, int]
    steps: int
    config: Mapping[str, str]

    def make_trainer(self, stage_name: str) -> Trainer:
        """Returns a trainer for `stage_name` alone, so the components that it freezes keep their initial dtype."""
        config = load_config("onevl:navsim", {"stages.pretrain.batch_multiple": "1", **self.config})
        if stage_name not in config.stages:
            raise make_unknown_name_error("stage", stage_name, config.stages.keys())
        config.stage_order = (stage_name,)
        text_config, vision_config = aot_compile.override_layer_counts(
            aot_compile.MODEL_SIZES[self.size], self.layers, self.vision_layers
        )
        sample = aot_compile.make_synthetic_sample(
            self.image_size, (2, 2, 3) if self.size == "toy" else aot_compile.FUTURE_GRID
        )
        if self.vocabulary:  # Half text tokens and half frame codes, so that all three decoders have this size.
            config.settings.frame_codes = self.vocabulary // 2
            text_config = text_config | {"vocab_size": self.vocabulary // 2}
        backbone = aot_compile.make_synthetic_backbone(OneVL, config, sample, text_config, vision_config)
        if self.vocabulary:
            backbone.config["text_config"]["vocab_size"] = self.vocabulary
        devices = jax.local_devices()
        mesh = make_mesh(config.mesh, config.batch_size, devices[:1] if devices[0].platform == "cpu" else devices)
        return Trainer(config, aot_compile.make_repeated_sample_experiment(config, backbone, sample), mesh)


def _get_stage_parameter_paths(trainer: Trainer) -> list[str]:
    """Returns the paths of the parameters that the trainer's only stage evaluates."""
    method: Any = trainer.experiment.method
    component_names = get_stage_component_names(method, trainer.stages[0])
    return [path for path in trainer.shapes if path.partition("/")[0] in component_names]


def _describe_machine() -> dict[str, Any]:
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    initialize_backend()
    device = jax.local_devices()[0]
    accelerator = find_accelerator(device.device_kind)
    dtype = "float32" if is_bf16_emulated() else "bfloat16"  # PyTorch is seven times slower in emulated bf16.
    if accelerator:
        peak_tflops = accelerator.tflops
    else:
        peak_tflops = round(measure_peak_rates(device, dtype).flops_per_second / 1e12, 3)
    return {
        "description": describe_devices(),
        "platform": device.platform,
        "device": device.device_kind,
        "devices": 1 if device.platform == "cpu" else jax.local_device_count(),
        "cpu_cores": os.cpu_count(),
        "dtype": dtype,
        "capacity": get_device_capacity(),
        "peak_tflops": peak_tflops,
        "peak_source": "datasheet" if accelerator else "one large matmul, measured",
    }


def _benchmark_jax_stage(workload: TrainingWorkload, stage_name: str) -> dict[str, Any]:
    enable_compilation_cache()
    trainer = workload.make_trainer(stage_name)
    method: Any = trainer.experiment.method
    [stage], device = trainer.stages, trainer.mesh.devices.flat[0]
    params = create_initial_params(method, trainer.config, trainer.mesh, stage.trainable)
    params = {path: params[path] for path in _get_stage_parameter_paths(trainer)}
    stage_runtime = trainer.build_stage_runtime(stage, params, get_device_capacity())
    example = stage_runtime.data_loader.load_example(0)
    host_batch, (trainable, frozen) = collate_examples([example] * stage.batch_size), stage.split_params(params)
    state = stage_runtime.train_step.create_initial_state(params)
    start_time = time.perf_counter()
    compiled_step = stage_runtime.train_step.trace(stage_runtime.largest_batch).lower().compile()
    compile_seconds = time.perf_counter() - start_time

    def run_step() -> None:
        nonlocal trainable, state
        batch = stage_runtime.batch_sharder.shard_batch(host_batch)
        trainable, state, metrics = compiled_step(trainable, state, frozen, batch, jax.numpy.uint32(0))
        if metrics["skipped"]:
            raise FloatingPointError(f"Stage {stage_name} had a non-finite step, so its timing is invalid.")

    step_seconds = measure_step_seconds(run_step, workload.steps, warmup_count=0 if device.platform == "cpu" else 2)
    return {
        "samples_per_second": stage.batch_size / step_seconds,
        "tflop_per_sample": count_training_flops(method, stage, example) / 1e12,
        "peak_gb": ((device.memory_stats() or {}).get("peak_bytes_in_use") or get_peak_host_bytes()) / 1e9,
        "compile_seconds": compile_seconds,
        "remat_policy": stage_runtime.train_step.method.stack_config.remat_policy,
    }


def _benchmark_baseline_stage(workload: TrainingWorkload, stage_name: str, use_gpu: bool) -> dict[str, Any]:
    jax.config.update("jax_platforms", "cpu")  # Leaves the GPU's memory to PyTorch.
    from latentvla_jax.benchmarks.pytorch_baseline import benchmark_pytorch_stage

    return benchmark_pytorch_stage(workload.make_trainer(stage_name), workload.steps, use_gpu)


def _round_metrics(metrics: Mapping[str, Any]) -> dict[str, Any]:
    return {key: float(f"{value:.4g}") if isinstance(value, float) else value for key, value in metrics.items()}


def benchmark_training(flags: argparse.Namespace, overrides: Mapping[str, str]) -> Iterator[dict[str, Any]]:
    """Yields the report so far after each measurement. Only subprocesses use the devices."""
    set_gpu_memory_fraction()
    machine = run_in_subprocess(_describe_machine)
    log.info(machine.pop("description"))
    capacity, dtype, device_count = machine.pop("capacity"), machine.pop("dtype"), machine["devices"]
    is_cpu = machine["platform"] == "cpu"
    if flags.peer and machine["platform"] == "tpu":
        raise InputError("--peer runs PyTorch, which requires a GPU or a CPU.")
    fits_float32_state = is_cpu or capacity * device_count >= _MIN_BYTES_FOR_FLOAT32_STATE
    config = {
        "dtype": dtype,
        "state_dtype": "float32" if fits_float32_state else "bfloat16",
        "batch_size": str(1 if is_cpu else 8 * device_count),
        "scan_layers": str(device_count > 1),  # As in the single-GPU presets.
        **overrides,
    }
    workload = TrainingWorkload(
        flags.size,
        flags.layers or (2 if is_cpu else 9),
        flags.vision_layers or (2 if is_cpu else 0),
        flags.vocabulary or (2048 if flags.size == "toy" else 16_000 if is_cpu else 0),
        parse_image_size(flags.image_size),
        flags.steps or (1 if is_cpu else 5),
        config,
    )
    packages = ("jax", *(("torch", "transformers") if flags.peer else ()))
    report = machine | {
        "versions": {package: importlib.metadata.version(package) for package in packages},
        "weights": "random",
        "data": "synthetic",
        "workload": dataclasses.asdict(workload),
    }
    stages = {}
    for name in flags.stages.split(","):
        if flags.compile_only:
            stages[name] = precompile_training(
                functools.partial(workload.make_trainer, name), _get_stage_parameter_paths
            )
        else:
            metrics = run_in_subprocess(_benchmark_jax_stage, workload, name)
            ideal_seconds_per_sample = metrics["tflop_per_sample"] / machine["peak_tflops"]
            rate_per_device = metrics["samples_per_second"] / device_count
            metrics["mfu"] = rate_per_device * ideal_seconds_per_sample
            if flags.peer:
                yield report | {"stages": stages | {name: _round_metrics(metrics)}}
                baseline_metrics = run_in_subprocess(_benchmark_baseline_stage, workload, name, not is_cpu)
                metrics |= {f"peer_{key}": value for key, value in baseline_metrics.items()}
                metrics["peer_mfu"] = metrics["peer_samples_per_second"] * ideal_seconds_per_sample
                metrics["speedup"] = rate_per_device / metrics["peer_samples_per_second"]
            stages[name] = _round_metrics(metrics)
        log.info("%s: %s", name, stages[name])
        yield report | {"stages": dict(stages)}


def benchmark_grpo(config: ConfigDict, step_count: int) -> dict[str, Any]:
    """Returns the median sampling, reward and update durations of the "grpo" stage from `init_from`. Writes no file."""
    if not config.init_from or "grpo" not in config.stages:
        raise InputError("benchmark grpo requires a config with a grpo stage, and --config.init_from=EXPORT.")
    set_gpu_memory_fraction()
    enable_cpu_backend()
    initialize_backend()
    enable_compilation_cache()
    config.update(stage_order=("grpo",), steps_per_stage=_GRPO_WARMUP_STEP_COUNT + step_count)
    trainer = Trainer(config, build_experiment(config), make_mesh(config.mesh, config.batch_size))
    [stage] = trainer.stages
    params = stage.add_reference_params(
        create_initial_params(trainer.experiment.method, config, trainer.mesh, trainer.trained_paths), jnp.copy
    )
    stage_runtime = trainer.build_stage_runtime(stage, params, get_device_capacity())
    assert stage_runtime.rollout
    state, (trainable, frozen) = stage_runtime.train_step.create_initial_state(params), stage.split_params(params)
    durations, step_metrics = [], []
    for step, host_batch in enumerate(
        stage_runtime.data_loader.iterate_batches(0, config.data.threads, stage_runtime.batch_sharder.local_indices)
    ):
        batch = stage_runtime.prepare_batch(trainable | frozen, host_batch, step)
        start_time = time.perf_counter()
        trainable, state, metrics = jax.block_until_ready(
            stage_runtime.train_step(trainable, state, frozen, batch, step)
        )
        durations.append(stage_runtime.rollout.seconds | {"update": time.perf_counter() - start_time})
        step_metrics.append({name: value for name, value in metrics.items() if name.startswith("reward")})
        step_metrics[-1]["tokens"] = host_batch["completion_lengths"].mean()
    split_ms = {
        name: round(float(np.median([phases[name] for phases in durations[_GRPO_WARMUP_STEP_COUNT:]])) * 1e3, 1)
        for name in durations[0]
    }
    return {
        "device": jax.devices()[0].device_kind,
        "devices": trainer.mesh.size,
        "weights": config.init_from,
        "data": config.data.train or "the sandbox",
        "scenes": stage.batch_size,
        "plans": stage.batch_size * stage_runtime.rollout.config.group,
        "step_ms": round(sum(split_ms.values()), 1),
        "split_ms": split_ms,
        "means": {
            name: round(float(np.mean([values[name] for values in step_metrics])), 3) for name in step_metrics[0]
        },
    }
