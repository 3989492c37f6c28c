"""Ensures that one job at a time uses a workdir. A killed job leaves no lock that blocks the next job."""

import contextlib
import logging
import os
import socket
import threading
import time
import uuid
from collections.abc import Iterator

import filelock
from etils import epath

from latentvla_jax.utils.errors import InputError
from latentvla_jax.utils.files import is_remote_path

log = logging.getLogger(__name__)

HEARTBEAT_SECONDS = 10.0
_MAX_MISSED_HEARTBEATS = 3
_LOCK_FILE, _LEASE_FILE = ".lock", ".lease"


class WorkdirBusyError(InputError):
    """Another job holds the lock or the lease."""


@contextlib.contextmanager
def lock_workdir(workdir: epath.Path) -> Iterator[None]:
    """Acquires exclusive use of `workdir`, or raises WorkdirBusyError if another job has it.

    A kernel file lock, which is released when its process exits, excludes jobs on the same machine. Buckets have no
    such lock, and some shared file systems apply it to one machine only. The job therefore also renews a lease file.
    A job on another machine takes over only if the lease is unchanged for 30 seconds.
    """
    workdir.mkdir(parents=True, exist_ok=True)
    lease_path, job_id = workdir / _LEASE_FILE, f"{socket.gethostname()} process {os.getpid()}\n{uuid.uuid4()}"
    with contextlib.ExitStack() as exit_stack:
        has_file_lock = not is_remote_path(workdir) and _acquire_file_lock(workdir, exit_stack)
        lease = _read_lease(lease_path)
        if lease is not None and not (has_file_lock and lease.partition(" ")[0] in (socket.gethostname(), "")):
            _wait_for_lease_expiry(lease_path, lease)
        lease_path.write_text(job_id)
        if not has_file_lock:  # Two jobs may have found the lease free simultaneously. The last writer acquires it.
            time.sleep(HEARTBEAT_SECONDS / 4)
            if (lease := _read_lease(lease_path)) != job_id:
                raise _make_busy_error(workdir, lease)
        stop_event = threading.Event()
        heartbeat_thread = threading.Thread(target=_renew_lease, args=(lease_path, job_id, stop_event), daemon=True)
        heartbeat_thread.start()
        try:
            yield
        finally:
            stop_event.set()
            heartbeat_thread.join()
            if (_read_lease(lease_path) or "").startswith(job_id):
                lease_path.unlink(missing_ok=True)


def _acquire_file_lock(workdir: epath.Path, exit_stack: contextlib.ExitStack) -> bool:
    """Returns False if the file system does not support locks."""
    try:
        # A soft lock blocks for as long as its file exists, so it would outlive a killed job.
        exit_stack.enter_context(filelock.FileLock(os.fspath(workdir / _LOCK_FILE), timeout=0, fallback_to_soft=False))
    except filelock.Timeout:
        raise _make_busy_error(workdir, _read_lease(workdir / _LEASE_FILE)) from None
    except (OSError, NotImplementedError):
        return False
    return True


def _read_lease(lease_path: epath.Path) -> str | None:
    try:
        return lease_path.read_text()
    except FileNotFoundError:
        return None


def _wait_for_lease_expiry(lease_path: epath.Path, initial_lease: str) -> None:
    log.info("Waiting for the lease of the previous job in %s to expire", lease_path.parent)
    for _ in range(4 * _MAX_MISSED_HEARTBEATS):
        time.sleep(HEARTBEAT_SECONDS / 4)
        if (lease := _read_lease(lease_path)) is None:
            return
        if lease != initial_lease:
            raise _make_busy_error(lease_path.parent, lease)


def _renew_lease(lease_path: epath.Path, job_id: str, stop_event: threading.Event) -> None:
    while not stop_event.wait(HEARTBEAT_SECONDS):
        with contextlib.suppress(Exception):  # Checkpoint and metric writes report storage failures.
            if (lease := _read_lease(lease_path)) and not lease.startswith(job_id):
                log.error("This job stalled and lost its lease. %s", _make_busy_error(lease_path.parent, lease))
                os._exit(1)  # A graceful shutdown would write a checkpoint into the other job's run.
            lease_path.write_text(f"{job_id}\n{time.time()}")


def _make_busy_error(workdir: epath.Path, lease: str | None) -> WorkdirBusyError:
    owner = f" ({lease.splitlines()[0]})" if lease else ""
    return WorkdirBusyError(f"Another job{owner} is training in {workdir}. Stop it, or pass another --workdir.")
