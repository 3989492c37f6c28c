"""Training OneDrive: the memory in the trainer, a real frame, and the demo."""

import dataclasses
import itertools
import json

import jax
import numpy as np
import pytest
from etils import epath
from flax.traverse_util import flatten_dict, unflatten_dict
from PIL import Image

from latentvla_jax.data.input_pipeline import DataLoader
from latentvla_jax.driving.visualization import SCORE_THRESHOLD
from latentvla_jax.layers.sharding import get_tree_shardings, make_mesh
from latentvla_jax.methods.onedrive.targets import find_visible_objects
from latentvla_jax.training import train_loop
from latentvla_jax.training.train_step import TrainStep
from latentvla_jax.training.trainer import Trainer
from latentvla_jax.utils import distributed
from latentvla_jax.utils.errors import Terminated
from tests.fixtures.jobs import read_losses, train_in_subprocess
from tests.fixtures.method_runner import encode_inputs
from tests.fixtures.nuscenes_frame import load_nuscenes_sample
from tests.fixtures.tiny_models import make_random_params
from tests.fixtures.tiny_onedrive import get_driving_sequences, make_onedrive_config, make_onedrive_experiment

STREAMING_OVERRIDES = {
    "stage_order": "joint",
    "batch_size": 2,
    "steps_per_stage": 6,
    "lora__rank": 0,
    "settings__text_loss": False,
    "settings__lane_queries": 0,
}


def make_trainer(device_count=1, **overrides):
    config = make_onedrive_config(**STREAMING_OVERRIDES | overrides)
    return Trainer(
        config, make_onedrive_experiment(config), make_mesh((1, device_count, 1), devices=jax.devices()[:device_count])
    )


def make_sharded_params(trainer):
    params = flatten_dict(jax.device_get(make_random_params(trainer.experiment.method)), sep="/")
    return jax.device_put(params, get_tree_shardings(trainer.mesh, params))


def run_steps(trainer):
    """Yields, after each step, the parameters, the memory, the metrics and the batch's samples."""
    (stage,), params = trainer.stages, make_sharded_params(trainer)
    runtime = trainer.build_stage_runtime(stage, params, 1 << 40)
    state, (trainable, frozen) = runtime.train_step.create_initial_state(params), stage.split_params(params)
    for step, batch in enumerate(runtime.data_loader.iterate_batches(0, 1)):
        trainable, state, metrics = runtime.train_step(
            trainable, state, frozen, runtime.batch_sharder.shard_batch(batch), step + 1
        )
        samples = [
            trainer.experiment.train[runtime.data_loader.get_sample_and_shapes(step, index)[0]]
            for index in range(stage.batch_size)
        ]
        yield *jax.tree.map(np.array, (trainable | frozen, state.memory, metrics)), samples


def test_each_batch_index_iterates_sequences_in_order():
    samples = get_driving_sequences()
    batches = DataLoader(samples, lambda sample: {"tokens": np.zeros(1)}, 2, 0, 12, None, samples.drives)
    for epoch in range(3):
        streams = [
            [batches.get_sample_and_shapes(4 * epoch + step, batch_index)[0] for step in range(4)]
            for batch_index in range(2)
        ]
        assert sorted(streams[0] + streams[1]) == list(range(8))
        for indices in streams:
            assert all(after == before + 1 or not samples[after].time for before, after in itertools.pairwise(indices))


@pytest.mark.slow
def test_trainer_carries_memory_through_each_sequence():
    """Uses a learning rate of 0, and compares with a loop that resets the memory between sequences."""
    trainer = make_trainer(stages__joint__learning_rate=0)
    method, loss_names = trainer.experiment.method, trainer.stages[0].losses
    params = make_random_params(method)
    compute_memory = jax.jit(lambda params, inputs: method.compute_losses_and_memory(params, inputs, loss_names)[1])
    expected, previous_samples, continuations = [None, None], [None, None], []
    for _, memory, _, samples in run_steps(trainer):
        for index, sample in enumerate(samples):
            previous, inputs = previous_samples[index], encode_inputs(method, [sample], loss_names)
            is_continued = bool(previous and previous.log == sample.log and previous.time <= sample.time)
            if is_continued:
                inputs = dataclasses.replace(inputs, memory=expected[index])
            expected[index] = compute_memory(params, inputs)
            for name, array in memory.items():
                np.testing.assert_allclose(array[index], np.asarray(expected[index][name])[0], atol=1e-3)
            if previous is not sample:  # A repeated frame has the same memory as on its first pass.
                assert memory["memory_detection_states"][index, 1].any() == is_continued
            previous_samples[index] = sample
            continuations.append(is_continued)
    assert any(continuations)
    assert not all(continuations[2:])


ACCUMULATION_OVERRIDES = {"steps_per_stage": 4, "batch_size": 4, "optimizer__eps": 1e-3}


@pytest.fixture(scope="module")
def unsplit_steps():
    return list(run_steps(make_trainer(**ACCUMULATION_OVERRIDES)))


@pytest.mark.slow
@pytest.mark.parametrize("device_count", [1, 2])
def test_accumulation_and_sharding_keep_params_memory_and_metrics(unsplit_steps, device_count):
    split_steps = run_steps(make_trainer(device_count, micro_batch_size=1, **ACCUMULATION_OVERRIDES))
    for unsplit, split in zip(unsplit_steps, split_steps, strict=True):
        for first, second in zip(jax.tree.leaves(unsplit[:3]), jax.tree.leaves(split[:3]), strict=True):
            np.testing.assert_allclose(first, second, rtol=1e-3, atol=1e-3)


@pytest.mark.slow
def test_initial_params_apply_pretrained_settings():
    trainer = make_trainer(2, settings__pretrained_ffn=True, settings__pretrained_attention=False)
    params = train_loop.create_initial_params(
        trainer.experiment.method, trainer.config, trainer.mesh, trainer.trained_paths
    )
    np.testing.assert_array_equal(
        params["plan_ffn/layers_0/up_proj/weight"], params["decoder/layers_0/mlp/up_proj/weight"]
    )


def test_memory_is_sharded_by_example():
    trainer = make_trainer(4, batch_size=8)
    step = TrainStep(trainer.experiment.method, trainer.stages[0], trainer.config, trainer.mesh, trainer.shapes)
    assert step.state.memory
    assert all(leaf.sharding.shard_shape(leaf.shape) == (2, *leaf.shape[1:]) for leaf in step.state.memory.values())


@pytest.mark.slow
def test_resume_within_sequence_is_bit_identical(tmp_path, monkeypatch):
    trainer = make_trainer()
    monkeypatch.setattr(train_loop, "create_initial_params", lambda *_: make_sharded_params(trainer))
    uninterrupted, resumed = (epath.Path(tmp_path / name) for name in ("uninterrupted", "resumed"))
    for workdir in (uninterrupted, resumed):
        workdir.mkdir()
    expected = train_loop.run_training_loop(trainer, uninterrupted)
    for _ in range(2):  # Stops after the first step, and again after the second.
        with monkeypatch.context() as patch, pytest.raises(Terminated):
            patch.setattr(distributed, "all_reduce_any", lambda _: lambda: True)
            train_loop.run_training_loop(trainer, resumed)
    assert jax.tree.all(jax.tree.map(np.array_equal, train_loop.run_training_loop(trainer, resumed), expected))
    assert read_losses(resumed) == read_losses(uninterrupted)


@pytest.mark.slow
@pytest.mark.long
def test_small_model_overfits_real_frame(data, tmp_path):
    """Uses the demo's model, but its queries start at random points instead of at the ground-truth boxes."""
    sample = load_nuscenes_sample(data)
    sample = dataclasses.replace(sample, images=[Image.open(path).reduce(20) for path in sample.images])
    config = make_onedrive_config(
        "demo", stage_order="joint", batch_size=1, stages__joint__steps=4000, checkpoint_every=9999, log_every=100
    )
    config.settings.update(mixed_layers=2, frame_size=(64, 32), waypoint_shape=(6, 2), anchors=1, reach=51.2)
    config.settings.update(detection_queries=100, fitted_points=False)
    config.model.vision.patch_size = 8
    trainer = Trainer(
        config, make_onedrive_experiment(config, [sample]), make_mesh((1, 1, 1), devices=jax.devices()[:1])
    )
    method, params = (
        trainer.experiment.method,
        unflatten_dict(train_loop.run_training_loop(trainer, epath.Path(tmp_path)), sep="/"),
    )
    inputs = encode_inputs(method, [sample], ())

    @jax.jit
    def predict_perception(params):
        return method.prefill(params, inputs, method.encode_images(params, inputs.images))[1].perception

    perception = {name: np.asarray(array)[0] for name, array in predict_perception(params).items()}
    objects, is_confident = find_visible_objects(sample, method.settings.reach), perception["scores"] >= SCORE_THRESHOLD
    distances = np.linalg.norm(objects.boxes[:, None, :3] - perception["boxes"][is_confident, :3], axis=-1)
    has_same_label = objects.labels[:, None] == perception["labels"][is_confident]
    is_detected = np.where(has_same_label, distances, np.inf).min(1, initial=np.inf) < 0.5
    print(f"{is_detected.sum()} of {len(is_detected)} boxes within 0.5 m, from {is_confident.sum()} confident ones")
    assert len(is_detected) > 40
    assert is_detected.mean() >= 0.9
    assert is_confident.sum() <= 1.1 * len(is_detected)
    assert np.abs(perception["waypoints"] - sample.scene.future[:6, :2]).max() < 0.1


@pytest.mark.slow
@pytest.mark.long
def test_demo_beats_constant_velocity_and_detects_vehicles(tmp_path):
    train_in_subprocess("--config=onedrive", f"--workdir={tmp_path}")
    scores = json.loads((tmp_path / "eval.json").read_text())
    assert scores["ade"] < scores["ade_constant_velocity"]
    assert scores["vehicle_recall"] >= 0.6
    assert scores["vehicle_precision"] >= 0.5
