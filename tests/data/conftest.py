"""Fixtures that these tests share with another directory."""

from tests.fixtures.metric_caches import store  # noqa: F401
