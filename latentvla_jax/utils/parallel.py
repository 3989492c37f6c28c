"""Order-preserving `map` in threads or processes. Few tasks are pending at a time, so an interrupt is immediate."""

import collections
import pickle
import signal
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from typing import Any

import cloudpickle
import loky

_IDLE_TIMEOUT_SECONDS = 60  # An idle worker exits after this time, so that a killed parent leaves no orphans.
_WORKER_ENVIRONMENT = {"JAX_PLATFORMS": "cpu", "TOKENIZERS_PARALLELISM": "false", "OPENBLAS_NUM_THREADS": "1"}

_worker_function: Callable[[Any], Any]  # Set only in worker processes.


def get_cpu_count() -> int:
    """Returns the number of CPUs that this process may use. `os.cpu_count` ignores container and Slurm limits."""
    return loky.cpu_count()


def map_in_threads[T, R](function: Callable[[T], R], items: Iterable[T], thread_count: int) -> Iterator[R]:
    with ThreadPoolExecutor(thread_count) as pool:
        yield from _map_in_order(pool, function, items, thread_count)


def map_in_processes[T, R](function: Callable[[T], R], items: Iterable[T], process_count: int) -> Iterator[R]:
    """Maps a `function` that holds the GIL. Each worker receives it once, and does not rerun the user's script."""
    # Sent as bytes: unpickling imports modules, and the start of the next worker would block until that finishes.
    pickled_function = cloudpickle.dumps(function)
    pool = loky.ProcessPoolExecutor(
        process_count,
        timeout=_IDLE_TIMEOUT_SECONDS,
        initializer=_initialize_worker,
        initargs=(pickled_function,),
        env=_WORKER_ENVIRONMENT,
    )
    try:
        yield from _map_in_order(pool, _call_worker_function, items, 4 * process_count)
    finally:
        pool.shutdown(kill_workers=True)


def _initialize_worker(pickled_function: bytes) -> None:
    global _worker_function
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C signals every process, and each would print a traceback.
    _worker_function = pickle.loads(pickled_function)


def _call_worker_function(item: Any) -> Any:
    return _worker_function(item)


def _map_in_order[T, R](
    pool: Executor, function: Callable[[T], R], items: Iterable[T], max_pending: int
) -> Iterator[R]:
    pending: collections.deque[Future[R]] = collections.deque()
    for item in items:
        pending.append(pool.submit(function, item))
        if len(pending) > max_pending:
            yield pending.popleft().result()
    yield from (future.result() for future in pending)
