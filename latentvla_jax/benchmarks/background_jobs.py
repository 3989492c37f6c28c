"""Suspends the GPU check's background compilation jobs, so that they use no GPU or CPU during a measurement."""

import contextlib
import os
import signal
from collections.abc import Iterator, Sequence

PROCESS_GROUPS_VARIABLE = "LATENTVLA_BACKGROUND_PROCESS_GROUPS"
"""The environment variable in which `launch/gpu_check.py` passes its jobs' process group IDs to a benchmark."""


def signal_process_groups(group_ids: Sequence[int], signal_number: int) -> None:
    """Sends `signal_number` to each process group that still has a running process."""
    for group_id in group_ids:
        with contextlib.suppress(ProcessLookupError, PermissionError):  # macOS raises the latter for zombies.
            os.killpg(group_id, signal_number)


@contextlib.contextmanager
def suspend_background_jobs(group_ids: Sequence[int] | None = None) -> Iterator[None]:
    """Stops the process groups `group_ids` inside the context. The default is those in `PROCESS_GROUPS_VARIABLE`."""
    if group_ids is None:
        group_ids = [int(group_id) for group_id in os.environ.get(PROCESS_GROUPS_VARIABLE, "").split()]
    signal_process_groups(group_ids, signal.SIGSTOP)
    try:
        yield
    finally:
        signal_process_groups(group_ids, signal.SIGCONT)
