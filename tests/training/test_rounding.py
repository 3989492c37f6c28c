import jax
import jax.numpy as jnp
import numpy as np
import pytest

from latentvla_jax.training.optimizer import downcast_stochastically, hash_uint32, round_to_bfloat16, upcast_to_float32


@pytest.mark.parametrize("value", [1.001, -3.14159, 2.5e-20, 1.0 + 2**-12, 255.9])
def test_stochastic_rounding_is_unbiased_between_neighbors(value):
    rounded = np.asarray(round_to_bfloat16(jnp.full((512, 512), value), jnp.uint32(1)), np.float64)
    low, high = np.unique(rounded)
    assert low < value < high
    assert high - low <= abs(value) * 2**-7
    assert rounded.mean() == pytest.approx(value, abs=(high - low) * 4 * 0.5 / 512)


def test_stochastic_rounding_preserves_exact_and_non_finite_values():
    all_ones = np.array([0x7FFFFFFF, 0xFFFFFFFF], np.uint32).view(np.float32)
    values = np.tile(np.array([0.0, -0.0, 1.5, np.inf, -np.inf, np.nan, *all_ones], np.float32), 100)
    np.testing.assert_array_equal(np.asarray(round_to_bfloat16(values, jnp.uint32(3)), np.float32), values)


def test_stochastic_rounding_accumulates_small_updates_with_independent_errors():
    def apply_update(tree, seed):
        return downcast_stochastically(
            jax.tree.map(lambda x: x + 1e-4, upcast_to_float32(tree)), tree, hash_uint32(seed)
        ), None

    ones = dict.fromkeys("ab", jnp.ones((64, 64), jnp.bfloat16))
    a, b = (
        np.asarray(x, np.float64)
        for x in jax.lax.scan(apply_update, ones, jnp.arange(4000, dtype=jnp.uint32))[0].values()
    )
    assert a.mean() == pytest.approx(1.4, abs=0.004)
    assert a.std() == pytest.approx(np.sqrt(4000 * 1e-4 * 2**-7), rel=0.1)
    assert abs(np.corrcoef(a.ravel(), b.ravel())[0, 1]) < 0.06
