import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from latentvla_jax.layers.attention import (
    DecodeMask,
    LayerKVCache,
    compute_attention,
    compute_cached_attention,
    select_attention_kernel,
)
from latentvla_jax.layers.attention_kernels import SegmentMask
from latentvla_jax.layers.sharding import make_mesh
from tests.fixtures.tiny_models import compute_relative_error


def make_fake_gpu(capability):
    return types.SimpleNamespace(platform="gpu", compute_capability=capability)


def compute_reference_attention(q, k, v, attention_mask):
    """Returns softmax attention under `attention_mask` [batch, queries, keys]."""
    k, v = (jnp.repeat(x, q.shape[2] // k.shape[2], axis=2) for x in (k, v))
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k, precision="highest") / np.sqrt(q.shape[-1])
    weights = jax.nn.softmax(jnp.where(attention_mask[:, None], scores, -jnp.inf))
    return jnp.einsum("bhqk,bkhd->bqhd", weights, v, precision="highest")


def make_random_qkv(length, num_heads=4, num_kv_heads=2, head_dim=16, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.standard_normal((2, length, h, head_dim), np.float32) for h in (num_heads, num_kv_heads, num_kv_heads)]


def make_random_segments(length):
    """Returns contiguous segments for example 0 and random ones for example 1.

    Segment 4 does not attend to segment 0, which fills entire tiles of example 0.
    """
    rng = np.random.default_rng(0)
    table = (rng.random((5, 5)) < 0.5) | np.eye(5, dtype=bool)
    table[4, 0] = False
    contiguous_ids = np.digitize(np.arange(length) / length, (0.6, 0.7, 0.75, 0.9))
    return SegmentMask(np.stack([contiguous_ids, rng.integers(5, size=length)]), table)


def assert_kernel_matches_reference(kernel, length, causal, tolerance, dtype=jnp.float32, segmented=False, **shape):
    qkv = [jnp.asarray(x, dtype) for x in make_random_qkv(length, **shape)]
    lengths = np.array([length, length // 3], np.int32)
    is_valid = np.arange(length) < lengths[:, None]
    attention_mask = np.tri(length, dtype=bool)[None] if causal else is_valid[:, None]
    segments = make_random_segments(length) if segmented else None
    if segments:
        attention_mask = attention_mask & segments.table[segments.ids[:, :, None], segments.ids[:, None]]
    cotangent = make_random_qkv(length, **shape, seed=1)[0] * is_valid[..., None, None]

    @functools.partial(jax.jit, static_argnums=0)
    def compute_output_and_gradients(function, *qkv):
        output, backward = jax.vjp(function, *qkv)
        return output * is_valid[..., None, None], *backward(cotangent.astype(output.dtype))

    apply_kernel = functools.partial(
        compute_attention, causal=causal, lengths=None if causal else lengths, segments=segments, kernel=kernel
    )
    references = compute_output_and_gradients(
        lambda *x: compute_reference_attention(*x, attention_mask), *(x.astype(jnp.float32) for x in qkv)
    )
    for actual, expected in zip(compute_output_and_gradients(apply_kernel, *qkv), references, strict=True):
        assert compute_relative_error(actual, expected) < tolerance


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize(
    ("kernel", "length"), [("blockwise", 40), ("blockwise", 600), ("xla", 200), ("splash_interpreted", 200)]
)
def test_attention_matches_reference_output_and_gradients(kernel, length, causal):
    assert_kernel_matches_reference(kernel, length, causal, 1e-5)


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize(
    ("kernel", "length"), [("blockwise", 40), ("blockwise", 600), ("xla", 200), ("splash_interpreted", 300)]
)
def test_attention_with_segments_matches_reference_output_and_gradients(kernel, length, causal):
    assert_kernel_matches_reference(kernel, length, causal, 1e-5, segmented=True)


@pytest.mark.parametrize(
    ("kernel", "dtype"),
    [
        *((kernel, jnp.float32) for kernel in ("blockwise", "xla", "splash_interpreted")),
        pytest.param("cudnn", jnp.bfloat16, marks=pytest.mark.gpu),
    ],
)
def test_attention_gradient_is_zero_for_masked_segment(kernel, dtype):
    segments = make_random_segments(300)
    is_last_segment = (segments.ids == 4)[..., None, None]

    def sum_last_segment(*qkv):
        return (compute_attention(*qkv, causal=True, segments=segments, kernel=kernel) * is_last_segment).sum()

    for gradient in jax.jit(jax.grad(sum_last_segment, (1, 2)))(*(jnp.asarray(x, dtype) for x in make_random_qkv(300))):
        assert not np.asarray(gradient)[segments.ids == 0].any()
        assert np.asarray(gradient)[segments.ids == 4].any()


def test_segment_mask_assigns_one_bit_per_segment():
    table = np.random.default_rng(0).random((32, 32)) < 0.5
    np.testing.assert_array_equal(SegmentMask(np.arange(32)[None], table).to_bits().to_attention_mask()[0], table)
    with pytest.raises(ValueError, match="at most 32 segments, got 33"):
        SegmentMask(np.arange(33)[None], np.eye(33, dtype=bool)).to_bits()


@pytest.mark.gpu
def test_cudnn_with_segments_matches_reference_output_and_gradients():
    assert_kernel_matches_reference(
        "cudnn", 2368, True, 2e-2, jnp.bfloat16, segmented=True, num_heads=28, num_kv_heads=4, head_dim=128
    )


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("length", "causal", "shape"),
    [
        (2368, True, {"num_heads": 32, "num_kv_heads": 8, "head_dim": 128}),
        (1000, False, {"num_kv_heads": 4, "head_dim": 64}),
        (1033, True, {"head_dim": 128}),
        (1025, False, {"head_dim": 64}),
    ],
)
def test_cudnn_matches_reference_output_and_gradients(length, causal, shape):
    assert_kernel_matches_reference("cudnn", length, causal, 2e-2, jnp.bfloat16, **shape)


@pytest.mark.parametrize(
    ("kernel", "causal", "segmented"),
    [
        ("splash_interpreted", False, False),
        ("xla", False, False),
        ("xla", True, False),
        *((kernel, True, True) for kernel in ("splash_interpreted", "xla", "blockwise")),
    ],
)
def test_attention_matches_reference_on_mesh(kernel, causal, segmented):
    with jax.set_mesh(make_mesh((1, -1, 2) if jax.device_count() > 1 else (1, 1, 1), 2, jax.devices()[:4])):
        assert_kernel_matches_reference(kernel, 128, causal, 1e-5, segmented=segmented)


def test_attention_accepts_batch_size_not_divisible_by_mesh():
    with jax.set_mesh(make_mesh((1, -1, 1), 4, jax.devices()[:4])):
        assert_kernel_matches_reference("xla", 128, False, 1e-5)


RELEASED_SHAPES = {
    "decoder": (191, True, None, {"num_heads": 32, "num_kv_heads": 8, "head_dim": 128}),
    "masked decoder": (191, True, make_random_segments(191), {"num_heads": 28, "num_kv_heads": 4, "head_dim": 128}),
    "Qwen2.5-VL's tower": (300, False, None, {"num_heads": 16, "num_kv_heads": 16, "head_dim": 80}),
    "InternViT": (1025, False, None, {"num_heads": 16, "num_kv_heads": 16, "head_dim": 64}),
}


def lower_gradient(device, platform, case):
    length, causal, segments, shape = RELEASED_SHAPES[case]
    kernel = select_attention_kernel(device, jnp.bfloat16, shape["head_dim"])
    apply_kernel = functools.partial(compute_attention, causal=causal, segments=segments, kernel=kernel)
    apply_kernel = apply_kernel if causal else functools.partial(apply_kernel, lengths=np.array([length, 9], np.int32))
    gradient = jax.jit(jax.grad(lambda *x: apply_kernel(*x).astype(jnp.float32).sum(), (0, 1, 2)))
    qkv = (jax.ShapeDtypeStruct(x.shape, jnp.bfloat16) for x in make_random_qkv(length, **shape))
    return gradient.trace(*qkv).lower(lowering_platforms=(platform,)).as_text()


@pytest.mark.parametrize("case", RELEASED_SHAPES)
def test_splash_kernel_lowers_for_tpu(case):
    assert "tpu_custom_call" in lower_gradient(types.SimpleNamespace(platform="tpu"), "tpu", case)


@pytest.mark.parametrize("case", RELEASED_SHAPES)
def test_cudnn_kernel_passes_jax_validation_and_lowers_for_gpu(monkeypatch, case):
    monkeypatch.setattr("jax._src.cudnn.fused_attention_stablehlo.check_cudnn_version", lambda: 91200)
    hlo_text = lower_gradient(make_fake_gpu("8.0"), "cuda", case)
    assert f"__cudnn$fmha{'ScaleBias' * (case == 'masked decoder')}SoftmaxBackward" in hlo_text
    assert ("CAUSAL" if RELEASED_SHAPES[case][1] else "PADDING") in hlo_text


def test_cudnn_receives_one_dense_segment_mask_for_all_heads(monkeypatch):
    masks = []
    monkeypatch.setattr(jax.nn, "dot_product_attention", lambda q, *_, mask, **kw: masks.append(mask) or q)
    compute_attention(*make_random_qkv(191), causal=True, segments=make_random_segments(191), kernel="cudnn")
    [mask] = masks
    # cuDNN rejects odd lengths and a broadcast query axis.
    assert (mask.dtype, mask.shape) == (bool, (2, 1, 256, 256))
    assert mask[:, 0].diagonal(axis1=1, axis2=2).all()  # A query with no key would corrupt the gradients.


@pytest.mark.parametrize(("dtype", "head_dim"), [(jnp.float32, 128), (jnp.bfloat16, 20), (jnp.bfloat16, 256)])
def test_kernel_selection_uses_blockwise_for_unsupported_dtype_or_head_dim(dtype, head_dim):
    assert select_attention_kernel(make_fake_gpu("9.0"), dtype, head_dim) == "blockwise"


def test_kernel_selection_uses_cudnn_from_compute_capability_8():
    kernels = [
        select_attention_kernel(make_fake_gpu(capability), jnp.bfloat16, 64)
        for capability in ("7.5", "8.0", "10.0", "gfx942")
    ]
    assert kernels == ["blockwise", "cudnn", "cudnn", "blockwise"]


def test_blockwise_attention_does_not_materialize_score_matrix():
    x = jax.ShapeDtypeStruct((1, 8192, 2, 16), jnp.float32)
    gradient = jax.grad(lambda *x: compute_attention(*x, causal=False, kernel="blockwise").sum(), (0, 1, 2))
    score_matrix_bytes = 8192 * 8192 * 4
    assert jax.jit(gradient).lower(x, x, x).compile().memory_analysis().temp_size_in_bytes < score_matrix_bytes / 2


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(jnp.float32, 1e-5), pytest.param(jnp.bfloat16, 2e-2, marks=pytest.mark.gpu)]
)
@pytest.mark.parametrize("new_token_count", [1, 16])
def test_cached_attention_attends_to_filled_cache_and_ancestors(new_token_count, dtype, tolerance):
    rng = np.random.default_rng(0)
    q, k, v = (jnp.asarray(x, dtype) for x in make_random_qkv(384 + new_token_count, head_dim=128))
    lengths = np.array([300, 1], np.int32)
    ancestors = np.tril(rng.random((2, new_token_count, new_token_count)) < 0.4) | np.eye(new_token_count, dtype=bool)
    cache, new_kv_cache = (LayerKVCache(k[:, s].swapaxes(1, 2), v[:, s].swapaxes(1, 2)) for s in np.s_[:384, 384:])
    actual = jax.jit(compute_cached_attention)(q[:, 384:], new_kv_cache, cache, DecodeMask(lengths, ancestors))
    is_filled = np.broadcast_to(np.arange(384) < lengths[:, None, None], (2, new_token_count, 384))
    qkv_float32 = (x.astype(jnp.float32) for x in (q[:, 384:], k, v))
    assert (
        compute_relative_error(
            actual, compute_reference_attention(*qkv_float32, np.concatenate([is_filled, ancestors], -1))
        )
        < tolerance
    )
