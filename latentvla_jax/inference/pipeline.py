"""Runs many scenes through one or more planners. Inputs are preprocessed ahead, and results keep their order."""

import collections
import itertools
import queue
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from latentvla_jax.inference.outputs import OutputOptions, Plan
from latentvla_jax.inference.planner import Planner
from latentvla_jax.inference.request import Request
from latentvla_jax.utils.errors import InputError
from latentvla_jax.utils.parallel import get_cpu_count

MAX_BATCH_SIZE = 256


def check_batch_size(batch_size: int) -> None:
    if not 0 < batch_size <= MAX_BATCH_SIZE:
        raise InputError(f"batch_size should be between 1 and {MAX_BATCH_SIZE}, not {batch_size}.")


def get_default_batch_size(planner: Planner) -> int:
    """A batch shares each read of the weights, which bounds a forward pass on an accelerator but not on a CPU."""
    return 1 if planner.device.platform == "cpu" else 4


def iterate_plans[Item](
    planners: Sequence[Planner],
    items: Iterable[Item],
    prepare: Callable[[Item], Request],
    options: OutputOptions,
    batch_size: int,
) -> Generator[Plan | InputError, None, None]:
    """Yields a plan for each item, or the error that `prepare` raised for it.

    A model with memory is reset, and processes the items in order on the first planner.
    """
    check_batch_size(batch_size)
    # With two batches in flight, an accelerator runs one while the host drafts for the other. Batch size 1 is for
    # measuring latency, so it has the device to itself.
    batches_per_device = 2 if batch_size > 1 and planners[0].device.platform != "cpu" else 1
    workers = list(planners) * batches_per_device
    if planners[0].memory:
        planners[0].reset()
        workers = workers[:1]
    idle_workers: queue.SimpleQueue[Planner] = queue.SimpleQueue()
    for planner in workers:
        idle_workers.put(planner)

    def prepare_or_return_error(item: Item) -> Request | InputError:
        try:
            return prepare(item)
        except InputError as error:
            return error

    def run_batch(batch: Sequence[Future]) -> list[Plan | InputError]:
        prepared = [future.result() for future in batch]
        requests = [request for request in prepared if isinstance(request, Request)]
        planner = idle_workers.get()
        try:
            plans = iter(planner.run_requests(requests, options, batch_size) if requests else ())
        finally:
            idle_workers.put(planner)
        return [next(plans) if isinstance(request, Request) else request for request in prepared]

    host_pool = ThreadPoolExecutor(min(get_cpu_count(), 4 * len(planners)))
    device_pool = ThreadPoolExecutor(len(workers))
    pending: collections.deque[Future] = collections.deque()
    try:
        for batch in itertools.batched(items, batch_size):
            futures = [host_pool.submit(prepare_or_return_error, item) for item in batch]
            pending.append(device_pool.submit(run_batch, futures))
            if len(pending) > 2 * len(workers):
                yield from pending.popleft().result()
        while pending:
            yield from pending.popleft().result()
    finally:
        device_pool.shutdown(cancel_futures=True)
        host_pool.shutdown(cancel_futures=True)
