"""Timing and process helpers that the JAX benchmarks share with their PyTorch baselines."""

import contextlib
import multiprocessing
import resource
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any

import jax
import numpy as np

from latentvla_jax.utils.errors import InputError


class CompilationCounter:
    """A context manager that counts the programs that JAX lowers."""

    def __enter__(self) -> "CompilationCounter":
        self.count = 0
        jax.monitoring.register_event_duration_secs_listener(self._record_event)
        return self

    def __exit__(self, *exception_info: object) -> None:
        jax.monitoring.unregister_event_duration_listener(self._record_event)

    def _record_event(self, event: str, duration_secs: float, **metadata: Any) -> None:
        self.count += event.endswith("jaxpr_to_mlir_module_duration")


def compute_percentiles(seconds: Sequence[float]) -> dict[str, float]:
    """Returns `p50_ms`, `p90_ms` and `p99_ms`."""
    return {f"p{rank}_ms": round(float(np.percentile(seconds, rank)) * 1e3, 2) for rank in (50, 90, 99)}


def measure_step_seconds(run_step: Callable[[], Any], step_count: int, warmup_count: int) -> float:
    """Returns the median duration of `step_count` calls of `run_step`, after `warmup_count` untimed calls."""
    durations = []
    for _ in range(warmup_count + step_count):
        start_time = time.perf_counter()
        run_step()
        durations.append(time.perf_counter() - start_time)
    return statistics.median(durations[warmup_count:])


def get_peak_host_bytes() -> int:
    """Returns the peak resident set size of this process."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def run_in_subprocess(function: Callable[..., Any], *arguments: Any) -> Any:
    """Returns `function(*arguments)` from a new process, which isolates its peak memory and frees its devices."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool, contextlib.suppress(BrokenProcessPool):
        return pool.submit(function, *arguments).result()
    raise InputError("The benchmark subprocess was killed, probably out of memory. Decrease --layers or --vocabulary.")
