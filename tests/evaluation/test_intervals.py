import numpy as np
import pytest

from latentvla_jax.evaluation.metrics import bootstrap_means


def test_bootstrap_means_matches_scipy():
    stats = pytest.importorskip("scipy.stats")
    values = np.random.default_rng(0).exponential(size=300)
    expected = stats.bootstrap((values,), np.mean, method="percentile", rng=1).confidence_interval
    actual = bootstrap_means({"x": values})["x"]
    assert (actual.low, actual.high) == pytest.approx(expected, abs=0.05 * (expected.high - expected.low))
    assert actual == bootstrap_means({"x": values})["x"]


def test_bootstrap_means_ignores_nan():
    estimates = bootstrap_means({"sparse": np.array([np.nan, 4, np.nan]), "empty": np.full(3, np.nan)})
    assert estimates == {"sparse": (4, 4, 4, 1)}
