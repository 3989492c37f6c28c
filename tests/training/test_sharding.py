import functools
import itertools
import json
import os
import subprocess
import sys
import types

import jax
import numpy as np
import pytest
from flax.traverse_util import flatten_dict

from latentvla_jax import InputError
from latentvla_jax.cli.main import main
from latentvla_jax.data.batch import collate_examples
from latentvla_jax.layers import attention, linear, sharding
from latentvla_jax.layers.remat import REMAT_POLICIES, UNROLLED_STACK, LayerStackConfig
from latentvla_jax.training.aot_compile import make_synthetic_experiment, parse_all_gather_shapes
from latentvla_jax.training.config import load_config
from latentvla_jax.training.experiment import build_experiment
from latentvla_jax.training.initialization import create_initial_params, get_parameter_shapes
from latentvla_jax.training.memory_estimate import count_residual_bytes_per_example, count_stacked_bytes
from latentvla_jax.training.train_step import BatchSharder, compute_gradients
from latentvla_jax.training.trainer import Trainer
from tests.fixtures.tiny_models import load_smoke_config, make_random_params

MESHES = [shape for shape in itertools.product((1, 2, 4, 8), repeat=3) if np.prod(shape) == 8]
DEEP_MODEL = {
    "model__text__num_hidden_layers": 3,
    "model__text__num_attention_heads": 4,
    "model__text__num_key_value_heads": 2,
    "model__text__intermediate_size": 48,
    "batch_size": 16,
    "remat": True,
    "scan_layers": True,
}


@functools.cache
def build_deep_trainer(shape=(1, 1, 1), **overrides):
    config = load_smoke_config(**DEEP_MODEL | overrides)
    return Trainer(config, build_experiment(config), sharding.make_mesh(shape, 16, jax.devices()[: np.prod(shape)]))


def get_stage(trainer, name):
    return next(stage for stage in trainer.stages if stage.name == name)


@functools.cache
def compute_joint_gradients(shape, layering, micro_batch_size):
    trainer = build_deep_trainer(shape)
    method, mesh, stage = (
        trainer.experiment.method.with_stack_config(layering),
        trainer.mesh,
        get_stage(trainer, "stage2"),
    )
    params = flatten_dict(make_random_params(method), sep="/")
    params = jax.device_put(params, sharding.get_tree_shardings(mesh, params))
    host_batch = collate_examples(
        [method.processor.encode_example(trainer.experiment.train[i], stage.losses) for i in range(16)]
    )
    assert len(set(host_batch["response_length"])) > 1
    batch = BatchSharder(mesh, 16, micro_batch_size).shard_batch(host_batch)
    with jax.set_mesh(mesh):
        compiled = (
            jax.jit(lambda *arrays: compute_gradients(method, stage, *arrays)[0])
            .lower(*stage.split_params(params), batch)
            .compile()
        )
        return jax.device_get(compiled(*stage.split_params(params), batch)), compiled.as_text()


def assert_matches_single_device(actual):
    (grads, losses), (expected_grads, expected_losses) = (
        actual,
        compute_joint_gradients((1, 1, 1), UNROLLED_STACK, 0)[0],
    )
    np.testing.assert_allclose(list(losses.values()), list(expected_losses.values()), rtol=1e-5)
    for path, expected in expected_grads.items():
        assert np.linalg.norm(grads[path] - expected) <= 1e-5 * np.linalg.norm(expected), path


@pytest.mark.parametrize("shape", [pytest.param(m, marks=() if m == (2, 2, 2) else pytest.mark.slow) for m in MESHES])
def test_scanned_accumulated_gradient_matches_single_device_on_every_mesh(shape):
    result, program = compute_joint_gradients(shape, LayerStackConfig("attention", scan_layers=True), 1)
    assert_matches_single_device(result)
    stacks = {(depth, *pair) for depth in (2, 3) for pair in itertools.permutations((32, 48, 128, 64), 2)}
    assert not stacks & set(parse_all_gather_shapes(program))
    assert parse_all_gather_shapes(program) or shape[1] == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    "layering", [LayerStackConfig(policy, scan) for policy in REMAT_POLICIES for scan in (False, True)]
)
def test_gradient_is_independent_of_remat_policy(layering):
    assert_matches_single_device(compute_joint_gradients((1, 1, 1), layering, 0)[0])


def test_params_and_moments_are_initialized_sharded():
    trainer = build_deep_trainer((1, 4, 2))
    stage = get_stage(trainer, "stage0")
    params = create_initial_params(trainer.experiment.method, trainer.config, trainer.mesh, stage.trainable)
    assert params["visual_decoder/layers_0/mlp/up_proj/weight"].addressable_shards[0].data.shape == (24, 8)
    moments = [
        leaf
        for leaf in jax.tree.leaves(trainer.build_stage_runtime(stage, params, 1 << 40).train_step.state)
        if leaf.ndim
    ]
    assert sum(leaf.size for leaf in moments) == 2 * sum(params[path].size for path in stage.trainable)
    assert all(np.prod(m.sharding.shard_shape(m.shape)) == m.size / 8 for m in moments if m.ndim == 2)


@pytest.mark.parametrize(
    ("shape", "devices", "slices", "expected"),
    [
        ((-1, -1, -1), 8, 1, (1, 8, 1)),
        ((-1, -1, -1), 256, 1, (1, 64, 4)),
        ((-1, -1, -1), 128, 2, (2, 32, 2)),
        ((1, -1, 1), 256, 1, (1, 256, 1)),
        ((-1, 8, -1), 64, 1, (8, 8, 1)),
        ((2, 2, -1), 8, 1, (2, 2, 2)),
    ],
)
def test_mesh_shape_resolves_unspecified_axes(shape, devices, slices, expected):
    assert sharding.resolve_mesh_shape(shape, devices, 64, slices) == expected


@pytest.mark.parametrize("shape", [(3, -1, 1), (8,), (0, -1, 1), (2, 2, 1)])
def test_mesh_shape_must_match_device_count(shape):
    with pytest.raises(InputError, match="multiply to 8 devices"):
        sharding.resolve_mesh_shape(shape, 8, 64)


def count_residual_bytes(trainer, name, policy):
    stage, method = (
        get_stage(trainer, name),
        trainer.experiment.method.with_stack_config(LayerStackConfig(policy, scan_layers=True)),
    )
    example = method.processor.encode_example(trainer.experiment.train[0], stage.losses)
    batch = {key: array[None, None] for key, array in example.items()}
    return count_residual_bytes_per_example(method, stage, trainer.shapes, batch)


def test_frozen_backbone_saves_no_activations():
    deeper = build_deep_trainer(model__text__num_hidden_layers=6, model__vision__depth=2)
    assert count_residual_bytes(build_deep_trainer(), "head", None) == count_residual_bytes(deeper, "head", None)
    assert count_residual_bytes(build_deep_trainer(), "stage0", None) < count_residual_bytes(deeper, "stage0", None)


def test_auto_remat_policy_recomputes_more_with_less_capacity(monkeypatch):
    monkeypatch.setattr("latentvla_jax.models.decoder._CHUNK_LOGITS", 1 << 14)
    trainer = build_deep_trainer()
    stage, capacity, selected_policies = get_stage(trainer, "stage0"), 1 << 40, []
    for _ in REMAT_POLICIES:
        runtime = trainer.build_stage_runtime(stage, trainer.shapes, capacity)
        selected_policies.append(runtime.train_step.method.stack_config.remat_policy)
        capacity = int(sum(runtime.memory_estimate) / 0.8) - 8
    assert selected_policies == list(REMAT_POLICIES)
    assert (
        trainer.build_stage_runtime(stage, trainer.shapes, capacity).train_step.method.stack_config.remat_policy
        == "full"
    )  # No policy fits.


def test_stacked_bytes_include_internvl_vision_layers():
    config = load_config("answer_only:navsim", {"init_from": "OpenGVLab/InternVL3-1B-hf"})
    params = get_parameter_shapes(make_synthetic_experiment(config, size=(64, 64)).method, config)
    vision_params = {path: spec for path, spec in params.items() if path.startswith("vision/")}
    mesh = sharding.make_mesh((1, 1, 1), devices=jax.devices()[:1])
    # InternViT-300M has 24 layers of width 1024: 12 square matrices, 9 biases, 2 layer norms and 2 layer scales.
    parameter_count = 24 * (12 * 1024**2 + (9 + 4 + 2) * 1024)
    assert count_stacked_bytes(mesh, vision_params, "bfloat16") == 2 * parameter_count


def test_tpu_step_lowers_with_splash_attention(monkeypatch, retraced):
    trainer = build_deep_trainer((1, 4, 2), dtype="bfloat16", model__text__head_dim=128, model__vision__hidden_size=128)
    for module in (attention, linear):
        monkeypatch.setattr(module, "get_current_device", lambda: types.SimpleNamespace(platform="tpu"))
    runtime = trainer.build_stage_runtime(get_stage(trainer, "stage2"), trainer.shapes, 1 << 40)
    step = runtime.train_step
    with jax.set_mesh(trainer.mesh):
        export = jax.export.export(step.jitted, platforms=["tpu"])
        module = export(step.trainable, step.state, step.frozen, runtime.largest_batch, np.uint32(0)).mlir_module()
    assert "tpu_custom_call" in module
    assert "splash_mha_dkv" in module


def run_memory_command(*flags):
    command = [sys.executable, "launch/memory.py", *flags]
    environment = {key: value for key, value in os.environ.items() if key != "JAX_NUM_CPU_DEVICES"}
    return json.loads(subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout)


def test_memory_command_suggests_changes_when_stage_does_not_fit(capsys):
    jax.devices()  # Starts the backend. The command would otherwise limit this process to 2 devices.
    flags = ["--devices=2", "--device_kind=NVIDIA H100", "--stages=stage2", "--no_compile"]
    main(["memory", "--config=onevl:navsim", "--config.remat_policy=full", *flags])
    report = json.loads(capsys.readouterr().out)
    assert report["parameters"] == pytest.approx(12.85e9, rel=0.005)
    assert report["max_state_bytes"] == pytest.approx(12 * report["parameters"] / 2, rel=0.01)
    assert not report["fits"]
    assert "--devices=8" in report["stages"]["stage2"]["advice"]


def test_memory_command_compiles_train_step():
    [head] = run_memory_command("--config=onevl:smoke", "--devices=2", "--stages=head")["stages"].values()
    assert head["fits"]
    assert head["temporary_bytes"] > 0


@pytest.mark.slow
@pytest.mark.parametrize(("preset", "device_kind"), [("navsim_lora", "h100"), ("navsim_h200", "h200")])
def test_single_gpu_presets_fit(preset, device_kind):
    assert run_memory_command(f"--config=onevl:{preset}", f"--device_kind={device_kind}", "--no_compile")["fits"]


@pytest.mark.slow
@pytest.mark.parametrize("devices", [8, 64])
def test_full_size_joint_step_compiles_and_is_sharded_evenly(devices):
    report = run_memory_command("--config=onevl:navsim", f"--devices={devices}", "--stages=stage2")
    assert report["max_state_bytes"] <= 1.1 * 12 * report["parameters"] / devices
    shapes = [json.loads(shape) for shape in report["stages"]["stage2"]["gathered_shapes"]]
    assert any(shape[-2:] == [9728, 2560] for shape in shapes)
    assert not [
        shape for shape in shapes if len(shape) > 2 and shape[0] in (6, 33, 36)
    ]  # The lengths of the layer stacks.
