"""OneVL's training against the values that the official code computed from the tiny checkpoint."""

import json
from typing import Any, NamedTuple

import jax
import numpy as np
import pytest

from latentvla_jax.data.batch import collate_examples
from latentvla_jax.layers.sharding import make_mesh
from latentvla_jax.training.config import load_config
from latentvla_jax.training.experiment import build_experiment
from latentvla_jax.training.initialization import create_initial_params
from latentvla_jax.training.train_step import compute_gradients
from latentvla_jax.training.trainer import Trainer
from tests.fixtures.tiny_models import compute_relative_error

_jitted_gradients = jax.jit(compute_gradients, static_argnums=(0, 1))


class Recipe(NamedTuple):
    """The NAVSIM recipe on the tiny checkpoint. `examples` are encoded for the losses of stage 2."""

    method: Any
    samples: list
    examples: list
    stages: dict
    params: dict


@pytest.fixture(scope="module")
def golden_metrics(data):
    return json.loads((data / "golden" / "training" / "expected.json").read_text())


@pytest.fixture(scope="module")
def golden_arrays(data):
    return dict(np.load(data / "golden" / "training" / "expected.npz"))


@pytest.fixture(scope="module")
def recipe(data, tiny):
    rows_path = str(data / "golden" / "training" / "rows.jsonl")
    config = load_config("onevl:navsim", {"init_from": str(tiny), "data.train": rows_path, "dtype": "float32"})
    experiment, mesh = build_experiment(config), make_mesh((1, 1, 1), devices=jax.devices()[:1])
    method, samples = experiment.method, list(experiment.train)
    stages = {stage.name: stage for stage in Trainer(config, experiment, mesh).stages}
    examples = [method.processor.encode_example(sample, stages["stage2"].losses) for sample in samples]
    params = jax.device_get(create_initial_params(method, config, mesh, stages["stage2"].trainable))
    return Recipe(method, samples, examples, stages, params)


def compute_stage_gradients(recipe, stage_name, micro_batch_indices):
    """Returns the gradients by tensor name, and the losses. `micro_batch_indices` is [micro-batches, examples]."""
    method, stage = recipe.method, recipe.stages[stage_name]
    batch = collate_examples([method.processor.encode_example(sample, stage.losses) for sample in recipe.samples])
    micro_batches = {key: array[np.array(micro_batch_indices)] for key, array in batch.items()}
    (grads, losses), _ = _jitted_gradients(method, stage, *stage.split_params(recipe.params), micro_batches)

    def get_tensor_name(path):
        component_name, *keys = path.split("/")
        return method.get_component(component_name).get_tensor_name(tuple(keys))

    return jax.device_get(({get_tensor_name(path): grad for path, grad in grads.items()}, losses))


def assert_gradient_norms(grads, expected_norms):
    squared_norms = {name: np.square(grad, dtype=np.float64).sum() for name, grad in grads.items()}
    for prefix, expected in expected_norms.items():
        norm = np.sqrt(sum(value for name, value in squared_norms.items() if name.startswith(prefix)))
        assert norm == pytest.approx(expected, rel=1e-3), prefix


@pytest.mark.parametrize("index", [0, 1])
def test_encode_example_matches_official_sequences_and_targets(recipe, golden_arrays, index):
    arrays = recipe.examples[index]
    expected = {key.removeprefix(f"row{index}_"): value for key, value in golden_arrays.items()}
    length, start = arrays["length"], arrays["response_start"]
    np.testing.assert_array_equal(arrays["tokens"][:length], expected["input_ids"])
    np.testing.assert_array_equal(arrays["positions"][:length].T, expected["position_ids"])
    np.testing.assert_array_equal(arrays["grids"], expected["image_grid_thw"][:, 1:])
    labels = [-100] * int(start) + list(arrays["response"][: arrays["response_length"]])
    np.testing.assert_array_equal(labels, expected["labels"])
    for modality in ("language", "visual"):
        target = arrays[f"{modality}_target"][: arrays[f"{modality}_length"]]
        np.testing.assert_array_equal(target, expected[f"{modality}_target_ids"])


@pytest.mark.parametrize(
    ("case", "micro_batch_indices"),
    [
        ("stage2_accumulated_1x2", [[0], [1]]),
        # One padded batch has the same expected values, because the result does not depend on the batching.
        pytest.param("stage2_accumulated_1x2", [[0, 1]], marks=pytest.mark.slow),
        # The example is repeated so that these cases reuse the first case's compiled function.
        ("stage2_row0", [[0], [0]]),
        ("stage2_row1", [[1], [1]]),
    ],
)
def test_stage2_matches_official_losses_and_gradients(recipe, golden_metrics, golden_arrays, case, micro_batch_indices):
    expected = golden_metrics[case]
    grads, losses = compute_stage_gradients(recipe, "stage2", micro_batch_indices)
    for name in ("main", "language", "visual"):
        assert losses[name] == pytest.approx(expected[name], abs=1e-4)
    assert losses["loss"] == pytest.approx(expected["total"], abs=1e-4)
    assert_gradient_norms(grads, expected["grad_norm_by_module"] | expected.get("grad_norm_by_tensor", {}))
    if "grad_norm_by_tensor" in expected:
        keys = [key for key in golden_arrays if key.startswith("grad/")]
        assert max(compute_relative_error(grads[key.removeprefix("grad/")], golden_arrays[key]) for key in keys) < 1e-3


def test_stage1_matches_official_loss_and_gradients(recipe, golden_metrics):
    expected = golden_metrics["frozen_main_accumulated_1x2"]
    grads, losses = compute_stage_gradients(recipe, "stage1", [[0, 1]])
    assert losses["loss"] == pytest.approx(expected["language"] + 0.1 * expected["visual"], abs=1e-4)
    assert_gradient_norms(grads, expected["grad_norm_by_module"])
