import dataclasses

import jax
import numpy as np
import pytest
import torch
from flax.traverse_util import flatten_dict, unflatten_dict

from latentvla_jax.benchmarks.pytorch_baseline import TorchOneVL
from latentvla_jax.benchmarks.roofline import count_training_flops
from latentvla_jax.benchmarks.training import TrainingWorkload
from latentvla_jax.data.batch import collate_examples
from latentvla_jax.methods.model_inputs import ModelInputs
from latentvla_jax.weights.backbone import read_tokenizer
from latentvla_jax.weights.model_directory import ModelDirectory
from tests.fixtures.tiny_models import compute_relative_error, make_random_params


def test_torch_onevl_matches_jax_losses_and_gradients():
    experiment = (
        TrainingWorkload("toy", 2, 1, 2048, (96, 64), 1, {"dtype": "float32"}).make_trainer("stage2").experiment
    )
    method, sample, params = experiment.method, experiment.train[0], make_random_params(experiment.method)
    baseline, loss_names = TorchOneVL(method, method.component_names), ("main", "language", "visual", "head")
    weights = {}
    for path, leaf in flatten_dict(params).items():
        component = method.get_component(path[0])
        name = component.get_tensor_name(path[1:]).removeprefix(component.tensor_prefix + component.scope)
        weights[path] = baseline.components[path[0]].get_parameter(name)
        weights[path].data = torch.tensor(np.asarray(leaf))
    torch_losses = baseline.train()(baseline.make_inputs(sample, loss_names), loss_names)
    sum(torch_losses.values()).backward()

    def compute_loss(params):
        inputs = ModelInputs.from_batch(collate_examples([method.processor.encode_example(sample, loss_names)]))
        sums = method.compute_losses(params, inputs, loss_names)
        means = {name: total / weight for name, (total, weight) in sums.items()}
        return sum(means.values()), means

    grads, jax_losses = jax.jit(jax.grad(compute_loss, has_aux=True))(params)
    expected_losses = {name: value.item() for name, value in torch_losses.items()}
    assert {name: float(value) for name, value in jax_losses.items()} == pytest.approx(expected_losses, 1e-4)
    expected = unflatten_dict({path: weight.grad.numpy() for path, weight in weights.items()})
    assert max(jax.tree.leaves(jax.tree.map(compute_relative_error, grads, expected))) < 1e-3


def test_training_workload_matches_real_sample_lengths(tiny):
    trainer = TrainingWorkload("4b", 36, 0, 0, (1920, 1080), 1, {}).make_trainer("stage2")
    method, sample, [stage] = trainer.experiment.method, trainer.experiment.train[0], trainer.stages
    example = method.processor.encode_example(sample, stage.losses)
    assert count_training_flops(method, stage, example) == pytest.approx(275e12, rel=0.03)
    qwen_backbone = dataclasses.replace(method.backbone, tokenizer=read_tokenizer(ModelDirectory(tiny)))
    real_example = method.processor_class(qwen_backbone, method.settings).encode_example(sample, stage.losses)
    for key in ("length", "visual_length"):
        assert example[key] == pytest.approx(real_example[key], rel=0.02)
