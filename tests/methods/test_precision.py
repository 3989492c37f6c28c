"""bfloat16 losses and gradients against float32."""

import dataclasses
import functools

import jax
import numpy as np
import optax
import pytest

from latentvla_jax.layers.remat import LayerStackConfig
from latentvla_jax.methods.onevl.method import OneVL
from tests.fixtures.last_vla import get_sandbox_samples, get_toy_last_vla
from tests.fixtures.method_runner import encode_inputs
from tests.fixtures.tiny_models import get_tiny_experiment, make_random_params
from tests.fixtures.tiny_onedrive import get_driving_sequences, get_smoke_onedrive

LOSSES = ("main", "language", "visual", "head")


@pytest.mark.parametrize(
    "device", [pytest.param("any device", marks=pytest.mark.slow), pytest.param("gpu", marks=pytest.mark.gpu)]
)
def test_bfloat16_gradients_with_remat_match_float32(device):
    experiment = get_tiny_experiment()
    float32_method = experiment.method
    bfloat16_method = OneVL(
        float32_method.backbone, float32_method.settings, "bfloat16", LayerStackConfig("full", scan_layers=True)
    )
    first, second = experiment.train[0], experiment.train[1]
    two_frames = dataclasses.replace(second, images=[np.tile(second.images[0], (3, 2, 1)), *first.images], prompt="Go.")
    params, inputs = make_random_params(float32_method), encode_inputs(float32_method, [first, two_frames], LOSSES)

    def compute_gradients(method):
        def compute_loss(params):
            return sum(total / weight for total, weight in method.compute_losses(params, inputs, LOSSES).values())

        return jax.jit(jax.grad(compute_loss))(params)

    expected, actual = compute_gradients(float32_method), compute_gradients(bfloat16_method)
    for name in expected:
        error = optax.tree.norm(optax.tree.sub(actual[name], expected[name])) / optax.tree.norm(expected[name])
        assert 0 < error < 0.1, name


@pytest.mark.slow
@pytest.mark.parametrize("method_name", ["onedrive", "last_vla"])
def test_bfloat16_losses_match_float32(method_name):
    method, samples = (
        (get_smoke_onedrive(), get_driving_sequences())
        if method_name == "onedrive"
        else (get_toy_last_vla("internvl"), get_sandbox_samples())
    )
    bfloat16_method = type(method)(method.backbone, method.settings, "bfloat16", assets=method.assets)
    losses, params, inputs = method.available_losses, make_random_params(method), encode_inputs(method, samples[:2])
    expected, actual = (
        jax.jit(functools.partial(variant.compute_losses, losses=losses))(params, inputs)
        for variant in (method, bfloat16_method)
    )
    assert any(actual[loss][0] != expected[loss][0] for loss in losses)
    for loss in losses:
        assert np.isfinite(actual[loss]).all()
        np.testing.assert_allclose(actual[loss], expected[loss], rtol=0.02, err_msg=loss)
