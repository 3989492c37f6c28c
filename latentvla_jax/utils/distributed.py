"""Initialization and collective operations for a multi-host job. In a single process they do not communicate."""

import contextlib
import functools
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from latentvla_jax.utils.errors import InputError

_PROCESS_COUNT_VARIABLES = ("JAX_NUM_PROCESSES", "SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE")
_SHUTDOWN_TIMEOUT_SECONDS = 60  # How long a host that has failed waits for the others before it aborts the job.


def initialize_distributed(distributed: bool) -> None:
    """Initializes `jax.distributed` if `distributed` is true or a launcher started multiple processes.

    JAX detects the cluster under Slurm, Open MPI and on a TPU pod. Elsewhere, set JAX_COORDINATOR_ADDRESS,
    JAX_NUM_PROCESSES and JAX_PROCESS_ID.
    """
    is_multi_process = any(os.environ.get(name, "1") not in ("", "1") for name in _PROCESS_COUNT_VARIABLES)
    if (distributed or is_multi_process) and not jax.distributed.is_initialized():
        jax.config.update("jax_enable_preemption_service", False)  # That service would intercept SIGTERM.
        try:
            jax.distributed.initialize(
                shutdown_timeout_seconds=_SHUTDOWN_TIMEOUT_SECONDS, **_read_cluster_environment()
            )
        except jax.errors.JaxRuntimeError:  # The other hosts did not respond, which may be transient.
            raise
        except (ValueError, IndexError, RuntimeError) as error:  # Includes a missing port or a missing mpi4py.
            raise InputError(
                f"Cannot find the other hosts ({error}). Set JAX_COORDINATOR_ADDRESS=HOST:PORT, JAX_NUM_PROCESSES "
                "and JAX_PROCESS_ID, or start the job with srun or on a TPU pod."
            ) from error
    if jax.process_count() > 1 and not jax.distributed.is_initialized():
        raise InputError(f"This machine is one of {jax.process_count()} hosts. Pass --distributed on all of them.")
    if not is_coordinator():
        logging.getLogger("latentvla_jax").setLevel(logging.WARNING)


def _read_cluster_environment() -> dict[str, Any]:
    if "JAX_NUM_PROCESSES" not in os.environ:
        return {}
    return {
        "num_processes": int(os.environ["JAX_NUM_PROCESSES"]),
        "process_id": int(os.environ.get("JAX_PROCESS_ID", "-1")),
        "cluster_detection_method": "deactivate",
    }


def is_coordinator() -> bool:
    """Returns whether this is the coordinator (process 0), which writes the logs and results."""
    return jax.process_index() == 0


def all_reduce_max(values: Sequence[int]) -> list[int]:
    """Returns the elementwise maximum of the int32 `values` over all hosts."""
    if jax.process_count() == 1:
        return list(values)
    return np.max(multihost_utils.process_allgather(np.array(values, np.int32)), axis=0).tolist()


def all_reduce_any(get_flag: Callable[[], bool]) -> Callable[[], bool]:
    """Starts an asynchronous logical OR of `get_flag()` over all hosts. Returns a function that waits for the result.

    Work that is dispatched before the result is read keeps the devices busy.
    """
    if jax.process_count() == 1:
        return get_flag
    sharding, reduce_any = _build_any_reducer()
    result = reduce_any(jax.make_array_from_process_local_data(sharding, np.full(jax.local_device_count(), get_flag())))
    return lambda: bool(result)


@functools.cache
def _build_any_reducer() -> tuple[NamedSharding, Callable[[jax.Array], jax.Array]]:
    """Returns the sharding of one flag per device, and the function that reduces such flags."""
    mesh = Mesh(np.array(jax.devices()), ("devices",))
    replicated = NamedSharding(mesh, PartitionSpec())
    return NamedSharding(mesh, PartitionSpec("devices")), jax.jit(lambda flags: flags.any(), out_shardings=replicated)


@contextlib.contextmanager
def synchronize_errors(recoverable_type: type[InputError] = InputError) -> Iterator[None]:
    """Waits for all hosts on exit. If any host raised InputError or OSError in the block, all raise the same type.

    A caller may catch `recoverable_type` and continue, so any other type, on any host, takes precedence.
    """
    error_types: list[type[Exception]] = [recoverable_type, InputError, OSError]
    local_error = None
    local_ids = [0] * len(error_types)  # For each type, process_index + 1 if this host raised it.
    try:
        yield
    except (InputError, OSError) as error:
        local_error = error
        type_index = next(index for index, error_type in enumerate(error_types) if isinstance(error, error_type))
        local_ids[type_index] = jax.process_index() + 1
    for error_type, local_id, max_id in reversed(
        list(zip(error_types, local_ids, all_reduce_max(local_ids), strict=True))
    ):
        if local_error and local_id:
            raise local_error
        if max_id:
            raise error_type(f"Aborted because host {max_id - 1} met an error. See that host's log.")
