import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.traverse_util import flatten_dict, unflatten_dict

from latentvla_jax.inference.loading import fuse_linear_layers, quantize_linear_layers
from latentvla_jax.layers import linear
from latentvla_jax.layers.linear import get_merged_param, init_lora_params
from latentvla_jax.layers.remat import LayerStackConfig
from latentvla_jax.models.decoder import compute_next_token_loss
from latentvla_jax.models.vision import concatenate_padded
from tests.fixtures.tiny_models import compute_relative_error, get_tiny_experiment, make_random_params


@pytest.fixture
def decoder():
    method = get_tiny_experiment().method
    return method.decoder, make_random_params(method)["decoder"]


def compute_logits(module, params):
    def run_forward(params):
        bound, tokens = module.bind({"params": params}), np.arange(10)[None]
        return bound.compute_logits(bound(bound.embed(tokens), tokens)[0])

    return jax.jit(run_forward)(params)


@pytest.mark.parametrize("has_native_bf16", [True, False])
@pytest.mark.parametrize("row_count", [1, 20, 100])
def test_matmul_accumulates_bf16_in_float32(monkeypatch, row_count, has_native_bf16):
    monkeypatch.setattr(linear, "is_bf16_emulated", lambda: not has_native_bf16)
    rng = np.random.default_rng(0)
    x, weight = (jnp.asarray(rng.normal(size=shape), jnp.bfloat16) for shape in ((1, row_count, 512), (24, 512)))
    expected = np.asarray(x, np.float64) @ np.asarray(weight, np.float64).T
    assert compute_relative_error(linear.matmul(x, weight, jnp.float32), expected) < 1e-5


def test_fused_linear_layers_preserve_logits(decoder):
    module, params = decoder
    expected = compute_logits(module, params)
    fuse_linear_layers(params)
    assert set(params["layers_0"]["mlp"]) == {"gate_proj+up_proj", "down_proj"}
    assert compute_relative_error(compute_logits(module, params), expected) < 1e-5


def test_int8_quantization_approximates_logits_and_skips_embeddings(decoder):
    module, params = decoder
    expected = compute_logits(module, params)
    quantize_linear_layers(params)
    assert params["layers_1"]["mlp"]["down_proj"]["weight"].dtype == jnp.int8
    assert params["embed_tokens"]["weight"].dtype == jnp.float32
    assert 1e-4 < compute_relative_error(compute_logits(module, params), expected) < 0.05


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_int8_matmul_tolerates_outlier_channel(dtype):
    """One channel is 100 times the others and has zero weights. Without the rotation, the error exceeds 20%."""
    rng = np.random.default_rng(0)
    x, weight = rng.normal(size=(16, 192)), rng.normal(size=(24, 192))
    x[:, 5], weight[:, 5] = 100, 0
    (x_int8, x_scale), (weight_int8, weight_scale) = (linear.to_int8(jnp.asarray(a, dtype)) for a in (x, weight))
    actual = linear.matmul(x_int8, weight_int8, jnp.int32) * x_scale[:, None] * weight_scale
    assert np.linalg.norm(actual - x @ weight.T) < 0.1 * np.linalg.norm(x @ weight.T)


def test_lora_preserves_logits_at_initialization_and_after_merging(decoder):
    module, params = decoder
    flat_params = flatten_dict(params, sep="/")
    adapters = init_lora_params(flat_params, jax.random.key(0), rank=2, alpha=6, targets="_proj$")
    assert len(adapters) == 2 * 7 * 3
    base_logits = compute_logits(module, params)
    assert (
        compute_relative_error(compute_logits(module, unflatten_dict(flat_params | adapters, sep="/")), base_logits)
        < 1e-6
    )
    rng = np.random.default_rng(0)
    adapters |= {p: rng.normal(0, 0.1, a.shape).astype(np.float32) for p, a in adapters.items() if "lora_b" in p}
    adapted_params = unflatten_dict(flat_params | adapters, sep="/")
    merged_params = unflatten_dict({path: get_merged_param(adapted_params, path) for path in flatten_dict(params)})
    layer = "layers_1/mlp/up_proj"
    expected = flat_params[f"{layer}/weight"] + 3 * adapters[f"{layer}/lora_b"] @ np.asarray(
        adapters[f"{layer}/lora_a"]
    )
    assert compute_relative_error(flatten_dict(merged_params, sep="/")[f"{layer}/weight"], expected) < 1e-5
    assert compute_relative_error(compute_logits(module, adapted_params), base_logits) > 0.1
    assert compute_relative_error(compute_logits(module, merged_params), compute_logits(module, adapted_params)) < 1e-5


@pytest.mark.parametrize("seed", range(5))
def test_concatenate_padded_moves_padding_to_end(seed):
    rng = np.random.default_rng(seed)
    sequences = [rng.normal(size=(3, capacity, 2)).astype(np.float32) for capacity in (4, 1, 5, 3)]
    counts = [rng.integers(0, sequence.shape[1] + 1, 3) for sequence in sequences]
    for batch_index, actual in enumerate(concatenate_padded(sequences, counts)):
        expected = np.concatenate(
            [sequence[batch_index, : count[batch_index]] for sequence, count in zip(sequences, counts, strict=True)]
        )
        np.testing.assert_array_equal(actual[: len(expected)], expected)


def test_matmul_with_float32_output_has_bf16_backward_pass_on_gpu(monkeypatch):
    rng = np.random.default_rng(0)
    x, weight, cotangent = (rng.normal(size=shape).astype(jnp.bfloat16) for shape in ((2, 9, 16), (24, 16), (2, 9, 24)))
    monkeypatch.setattr(linear, "get_current_device", lambda: types.SimpleNamespace(platform="gpu"))
    gradient = jax.jit(jax.grad(lambda *operands: (linear.matmul(*operands, jnp.float32) * cotangent).sum(), (0, 1)))
    arrays_float64 = [array.astype(np.float64) for array in (x, weight, cotangent)]
    expected = arrays_float64[2] @ arrays_float64[1], np.einsum("bro,bri->oi", arrays_float64[2], arrays_float64[0])
    assert max(map(compute_relative_error, gradient(x, weight), expected)) < 2**-8
    matmul_lines = [line for line in gradient.lower(x, weight).as_text().splitlines() if "dot_general" in line]
    assert len(matmul_lines) == 2 and not any("f32" in line for line in matmul_lines)


@pytest.mark.parametrize(
    ("chunk_logit_count", "remat_policy"), [(601 * 300, None), (601 * 110, None), (601 * 110, "logits")]
)
def test_chunked_loss_matches_reference_cross_entropy(decoder, chunk_logit_count, remat_policy, monkeypatch):
    monkeypatch.setattr("latentvla_jax.models.decoder._CHUNK_LOGITS", chunk_logit_count)
    module, params = decoder
    rng = np.random.default_rng(0)
    hidden = rng.normal(size=(2, 700, 32)).astype(np.float32)
    starts, counts, targets = np.array([5, 300]), np.array([601, 17]), rng.integers(0, 300, (2, 601))

    def compute_reference_loss(params):
        all_logits = module.bind({"params": params}).compute_logits(hidden)
        examples = [(all_logits[i, starts[i] - 1 :][: counts[i]], targets[i, : counts[i]]) for i in range(2)]
        return sum(optax.softmax_cross_entropy_with_integer_labels(*example).sum() for example in examples)

    def compute_chunked_loss(params):
        remat_module = module.clone(stack_config=LayerStackConfig(remat_policy))
        return compute_next_token_loss(remat_module, params, hidden, starts, targets, counts).sum()

    (loss, grads), (expected, expected_grads) = (
        jax.jit(jax.value_and_grad(f))(params) for f in (compute_chunked_loss, compute_reference_loss)
    )
    assert float(loss) == pytest.approx(float(expected), rel=1e-5)
    assert compute_relative_error(grads["embed_tokens"]["weight"], expected_grads["embed_tokens"]["weight"]) < 1e-4
