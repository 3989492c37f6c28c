"""File operations on local paths and remote URLs (gs://), and error handling for third-party file formats."""

import contextlib
import difflib
import functools
import glob
import json
import os
import pathlib
import tempfile
import uuid
from collections.abc import Callable, Iterator
from typing import Any

import fsspec
from etils import epath

from latentvla_jax.utils.errors import InputError, add_error_context

# Other hosts and Orbax's storage layer write to the same bucket. A cached listing would omit their files.
for _protocol in ("gs", "gcs"):
    fsspec.config.conf.setdefault(_protocol, {}).setdefault("use_listings_cache", False)


def is_remote_path(path: str | os.PathLike) -> bool:
    return "://" in os.fspath(path)


def resolve_path(path: str | os.PathLike) -> epath.Path:
    """Returns a local `path` as an absolute path with `~` expanded, and a remote `path` unchanged."""
    return epath.Path(path if is_remote_path(path) else os.path.abspath(os.path.expanduser(path)))


def get_file_stat(path: str | os.PathLike) -> tuple[int, float] | None:
    """Returns the file's (size, modification time), or None if it is missing or inaccessible."""
    try:
        if is_remote_path(path):
            remote_stat = epath.Path(path).stat()
            return remote_stat.length, remote_stat.mtime
        # epath rounds to seconds, and a file can be written twice in one second.
        local_stat = os.stat(os.path.expanduser(path))
        return local_stat.st_size, local_stat.st_mtime
    except (OSError, ValueError):
        return None


def get_file_size(path: str | os.PathLike) -> int | None:
    """Returns the file's size in bytes, or None if it is missing or inaccessible.

    epath's `stat` fails if the file's owner has no local account, which is common in containers.
    """
    file_stat = get_file_stat(path)
    return file_stat[0] if file_stat else None


def read_file(path: str | os.PathLike, max_bytes: int) -> bytes:
    """Returns the content of an input file. Errors omit `path`, so call this inside `add_error_context`."""
    file = epath.Path(os.path.expanduser(path))
    if file.is_dir():
        raise InputError("Expected a file, but the path is a directory.")
    if (size := get_file_size(file)) is None:
        raise InputError("No such file.")
    if size > max_bytes:
        raise InputError(f"The file has {size:,} bytes, which is larger than the limit of {max_bytes >> 20:,} MiB.")
    try:
        return file.read_bytes()
    except OSError as error:
        raise InputError(f"The file cannot be read ({error.strerror or error}).") from error


def glob_paths(directory: str | os.PathLike, pattern: str) -> list[epath.Path]:
    """Returns the sorted paths under `directory` that match `pattern`. Hidden files need a leading "." in it.

    `directory` is escaped, because epath's `glob` would interpret it as a pattern too.
    """
    matches = epath.Path(glob.escape(os.fspath(resolve_path(directory)))).glob(pattern)
    include_hidden = pattern.startswith(".")
    return sorted((path for path in matches if include_hidden or not path.name.startswith(".")), key=os.fspath)


def move_path(source: epath.Path, target: epath.Path) -> None:
    """Moves `source` to `target`, replacing it."""
    if is_remote_path(source):  # epath requires the parent directory to exist, but a bucket has no empty directories.
        fsspec.url_to_fs(os.fspath(source))[0].mv(os.fspath(source), os.fspath(target), recursive=True)
    else:
        source.replace(target)


def check_writable(directory: str | os.PathLike) -> None:
    """Raises unless files can be created in `directory`, which need not exist yet. No file or directory remains."""
    path = resolve_path(directory)
    try:
        if is_remote_path(path):
            probe_path = path / f".{uuid.uuid4().hex}"
            probe_path.write_bytes(b"")
            probe_path.unlink()
            return
        existing_ancestor = next(ancestor for ancestor in (path, *path.parents) if os.path.lexists(ancestor))
        if not existing_ancestor.is_dir():
            raise InputError(f"{existing_ancestor} is not a directory.")
        tempfile.TemporaryFile(dir=existing_ancestor).close()
    except OSError as error:
        raise InputError(f"{path} cannot be written ({error.strerror or error}).") from error


@contextlib.contextmanager
def wrap_write_errors(path: str | os.PathLike) -> Iterator[None]:
    """Sets `path` as the file name of an `OSError` that has none, such as that of a write to a full disk."""
    try:
        yield
    except OSError as error:
        if error.errno is None or error.filename is not None:
            raise
        raise OSError(error.errno, error.strerror, os.fspath(path)) from error


@contextlib.contextmanager
def open_atomic_path(target: str | os.PathLike) -> Iterator[pathlib.Path]:
    """Yields a local temporary path, which atomically replaces `target` if the block ends without an exception.

    Several processes may write the same `target`. A killed process leaves a file `.NAME.*` in its directory.
    """
    if is_remote_path(target):
        with wrap_write_errors(target), tempfile.TemporaryDirectory() as temporary_directory:
            path = pathlib.Path(temporary_directory, os.path.basename(target))
            with wrap_write_errors(path):
                yield path
            # An open remote file would publish its partial content when it is closed, even after an exception.
            fsspec.url_to_fs(os.fspath(target))[0].put_file(os.fspath(path), os.fspath(target))
        return
    target = os.path.expanduser(target)
    path = pathlib.Path(os.path.dirname(target), f".{os.path.basename(target)}.{uuid.uuid4().hex}")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with wrap_write_errors(target):
            yield path
        path.replace(target)
    finally:
        path.unlink(missing_ok=True)


def write_atomically(path: str | os.PathLike, content: str | bytes) -> None:
    with open_atomic_path(path) as temporary_path:
        temporary_path.write_bytes(content.encode() if isinstance(content, str) else content)


# Parsing of third-party files: every format error becomes an `InputError` that names the file.

MAX_JSON_BYTES = 4 << 30


@contextlib.contextmanager
def wrap_parse_errors(source_location: object) -> Iterator[None]:
    """Converts exceptions that indicate malformed content to an `InputError` that starts with `source_location`."""
    with add_error_context(str(source_location)):
        try:
            yield
        except InputError:
            raise
        except KeyError as error:
            raise InputError(f"{error} is missing.") from error
        except (TypeError, ValueError, IndexError, AttributeError, OverflowError, RecursionError) as error:
            raise InputError(f"The content is not in the expected format ({error}).") from error


@functools.lru_cache(256)
def find_misspelled_keys(present_keys: tuple[str, ...], optional_keys: tuple[str, ...]) -> dict[str, str]:
    """Maps each of `present_keys` that closely matches a missing optional key to that key.

    Other unknown keys are ignored, because a file may contain keys for other tools.
    """
    missing_keys = [key for key in optional_keys if key not in present_keys]
    unknown_keys = (key for key in present_keys if key not in optional_keys and len(key) < 64)
    return {
        key: matches[0]
        for key in unknown_keys
        if (matches := difflib.get_close_matches(key.lower(), missing_keys, n=1, cutoff=0.85))
    }


def read_json(path: str | os.PathLike, object_hook: Callable[[dict[str, Any]], Any] | None = None) -> Any:
    """Returns the parsed JSON file. Errors omit `path`, so call this inside `wrap_parse_errors`."""
    try:
        return json.loads(read_file(path, MAX_JSON_BYTES), object_hook=object_hook)
    except json.JSONDecodeError as error:
        reason = f"not valid JSON ({error})" if error.doc.strip() else "empty"
        raise InputError(f"The file is {reason}.") from error
    except RecursionError as error:
        raise InputError("The file is not valid JSON (values are nested too deeply).") from error
    except UnicodeDecodeError as error:
        raise InputError(f"The file is not UTF-8 text ({error}). Save it as UTF-8.") from error
