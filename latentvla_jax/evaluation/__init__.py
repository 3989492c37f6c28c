"""Metrics and reports. To add a benchmark or a metric, start at `evaluators/__init__.py`."""
