"""Reads the official NAVSIM metric caches without the navsim or nuplan packages."""

from latentvla_jax.data.metric_cache.loader import MetricCaches

__all__ = ["MetricCaches"]
