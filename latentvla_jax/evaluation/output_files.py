"""Prevents an output of `evaluate` from replacing a file that it did not write, or that was edited since.

The digest of each output `NAME` is stored next to it in `.NAME.sha256`, because a CSV file or a submission has no
field for it.
"""

import contextlib
import itertools
import logging
import os
from collections.abc import Iterator

from etils import epath

from latentvla_jax.utils.cache import compute_stream_digest
from latentvla_jax.utils.errors import InputError, add_error_context
from latentvla_jax.utils.files import check_writable, get_file_size, move_path, write_atomically

log = logging.getLogger(__name__)

_CHUNK_BYTES = 1 << 20


def check_output_path(path: epath.Path, flag: str) -> None:
    """Raises unless `path` is writable, and is new, empty or an unmodified output of `--flag`."""
    with add_error_context(f"--{flag}"):
        check_writable(path.parent)
        if path.is_dir() or (os.path.exists(path) and not os.path.isfile(path)):  # A device would be replaced.
            raise InputError(f"{path} is a directory, a device or a pipe. Pass the path of a regular file.")
    if not _is_replaceable(path, flag):
        raise InputError(
            f"--{flag} would overwrite {path}, which was edited or is not an output of --{flag}. "
            "Pass another path, or delete the file."
        )


@contextlib.contextmanager
def guard_output(path: epath.Path, flag: str) -> Iterator[epath.Path]:
    """Checks `path`, yields it to be written, and stores the digest of the new content."""
    check_output_path(path, flag)
    yield path
    write_atomically(_get_digest_path(path), _compute_digest_line(path, flag))


def back_up_edited_output(path: epath.Path, flag: str) -> None:
    """Renames `path` to `PATH.1` or the next free number if it was edited. For a caller that must not fail."""
    if not _is_replaceable(path, flag):
        candidates = (path.parent / f"{path.name}.{number}" for number in itertools.count(1))
        backup_path = next(candidate for candidate in candidates if not candidate.exists())
        move_path(path, backup_path)
        log.warning("%s may have been edited, so it is kept as %s", path, backup_path.name)


def _is_replaceable(path: epath.Path, flag: str) -> bool:
    if not get_file_size(path):
        return True
    digest_path = _get_digest_path(path)
    return digest_path.exists() and digest_path.read_bytes() == _compute_digest_line(path, flag)


def _get_digest_path(path: epath.Path) -> epath.Path:
    return path.parent / f".{path.name}.sha256"


def _compute_digest_line(path: epath.Path, flag: str) -> bytes:
    with path.open("rb") as file:
        return f"{compute_stream_digest(iter(lambda: file.read(_CHUNK_BYTES), b''))} {flag}\n".encode()
