import functools

import pytest

from latentvla_jax.benchmarks import inference, roofline

measure_peak_rates_once = functools.cache(lambda device: roofline.measure_peak_rates(device, "float32"))


@pytest.fixture(autouse=True)
def cache_peak_rates(monkeypatch):
    """Shares one measurement of the peak rates, which takes seconds, among the benchmarks of this process."""
    monkeypatch.setattr(inference, "measure_peak_rates", lambda device, dtype: measure_peak_rates_once(device))
