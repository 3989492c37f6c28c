"""SHA-256 digests and the disk cache. This module does not import JAX."""

import contextlib
import dataclasses
import hashlib
import json
import os
import pathlib
import re
import shutil
from collections.abc import Buffer, Iterable
from typing import Any

from latentvla_jax.utils.files import write_atomically

# An entry, or the temporary file that a killed process left while it wrote one.
_ENTRY_NAME = re.compile(r"\.?[0-9a-f]{32,64}(\.\w+)*")


def create_hasher() -> "hashlib._Hash":
    """Returns an empty SHA-256 hasher, for content that is produced incrementally."""
    return hashlib.sha256()


def compute_digest(*chunks: str | Buffer) -> str:
    """Returns the hexadecimal SHA-256 digest of the concatenated `chunks`. Strings are encoded as UTF-8."""
    return compute_stream_digest(chunks)


def compute_stream_digest(chunks: Iterable[str | Buffer]) -> str:
    """Returns `compute_digest(*chunks)`, with only one chunk in memory at a time."""
    hasher = create_hasher()
    for chunk in chunks:
        hasher.update(chunk.encode() if isinstance(chunk, str) else chunk)
    return hasher.hexdigest()


def compute_json_digest(value: Any, **json_options: Any) -> str:
    """Returns the digest of `json.dumps(value, **json_options)`. Key order matters unless `sort_keys=True`."""
    return compute_digest(json.dumps(value, **json_options))


def get_cache_directory(name: str) -> pathlib.Path:
    """Returns the subdirectory `name` of the user's cache directory, which the user may delete at any time."""
    return pathlib.Path(os.path.expanduser(os.environ.get("XDG_CACHE_HOME") or "~/.cache"), "latentvla_jax", name)


@dataclasses.dataclass(frozen=True)
class DiskCache:
    """A local directory with one file per entry, which several processes may share.

    No method raises `OSError`: an unreadable entry is a cache miss, and a failed write is skipped.

    Attributes:
        directory: usually `get_cache_directory(name)`. The first write creates it.
        suffix: appended to an entry's key, which is a hexadecimal digest, to form its file name.
        max_entries, max_bytes: the limits that `prune` enforces. None is no limit.
        min_free_bytes: `write` stores nothing unless the disk has more free space than this.
    """

    directory: pathlib.Path
    suffix: str = ""
    max_entries: int | None = None
    max_bytes: int | None = None
    min_free_bytes: int = 0

    def read(self, key: str) -> bytes | None:
        """Returns the content of the entry `key`, or None if it is missing or unreadable."""
        try:
            return self._get_path(key).read_bytes()
        except OSError:
            return None

    def write(self, key: str, content: str | bytes) -> bool:
        """Replaces the entry `key` atomically. Returns whether it was stored."""
        if self.get_write_error():
            return False
        try:
            write_atomically(self._get_path(key), content)
        except OSError:
            return False
        return True

    def delete(self, key: str) -> None:
        with contextlib.suppress(OSError):
            self._get_path(key).unlink()

    def get_write_error(self) -> str:
        """Returns the reason why no entry can be written now, or an empty string."""
        try:
            self.directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            if self.min_free_bytes and shutil.disk_usage(self.directory).free <= self.min_free_bytes:
                return f"under {self.min_free_bytes >> 30} GiB are free"
        except OSError as error:
            return str(error.strerror)
        return "" if os.access(self.directory, os.W_OK) else "the directory is read-only"

    def prune(self) -> None:
        """Deletes the least recently used entries beyond `max_entries` or `max_bytes`, and no other file."""
        with contextlib.suppress(OSError), os.scandir(self.directory) as listing:
            entries = [(entry.stat(), entry.path) for entry in listing if _ENTRY_NAME.fullmatch(entry.name)]
            entries.sort(key=lambda entry: -max(entry[0].st_atime, entry[0].st_mtime))
            total_bytes = 0
            for entry_count, (stat, path) in enumerate(entries, start=1):
                total_bytes += stat.st_size
                too_many = self.max_entries is not None and entry_count > self.max_entries
                too_large = self.max_bytes is not None and total_bytes > self.max_bytes
                if too_many or too_large:
                    pathlib.Path(path).unlink(missing_ok=True)

    def _get_path(self, key: str) -> pathlib.Path:
        return self.directory / f"{key}{self.suffix}"
