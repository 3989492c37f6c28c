"""Reads the JSON and safetensors files of one directory on disk, in a bucket or on the Hugging Face hub."""

import contextlib
import difflib
import functools
import json
import os
import pathlib
import re
import tempfile
from collections.abc import Iterator
from typing import Any

import ml_dtypes  # noqa: F401  Registers bfloat16 with NumPy, and therefore with safetensors.
import numpy as np
import safetensors
from etils import epath

from latentvla_jax.utils.errors import InputError
from latentvla_jax.utils.files import get_file_stat, is_remote_path, wrap_write_errors

Shape = tuple[int, ...]

_METADATA_SUFFIXES = (".json", ".jinja", ".txt", ".yaml", ".npz")
_LFS_POINTER = b"version https://git-lfs"
_HUB_NAME_HINT = "A hub name has the form Qwen/Qwen3-VL-4B-Instruct, and its owner must not be a local directory."
_FLOAT_DTYPES = ("F64", "F32", "F16", "BF16")
_MAX_JSON_DEPTH = 64


class FileStore:
    """The files at a path or hub name. Remote files are downloaded on first use.

    `revision` applies to a hub name only, and defaults to the latest.
    """

    def __init__(self, location: str | os.PathLike, revision: str | None = None) -> None:
        self.name = os.path.expanduser(location)
        self._path, self._revision = epath.Path(self.name), revision
        self._is_hub_model = not self._path.is_dir()
        self._local_paths: dict[str, str | None] = {}
        # A name whose first segment is a local directory is a mistyped path, and is not sent to the hub.
        if self._is_hub_model and (not re.fullmatch(r"\w[\w.-]*/[\w.-]+", self.name) or self._path.parent.exists()):
            raise InputError(f"{self.name} is not a directory. {_suggest_path(self.name) or _HUB_NAME_HINT}")

    def find_file(self, name: str) -> str | None:
        """Returns a local path for the file `name`, or None if the directory has no such file."""
        if name not in self._local_paths:
            self._local_paths[name] = (
                self._download_from_hub(name) if self._is_hub_model else self._fetch_local_copy(name)
            )
        return self._local_paths[name]

    def get_file_path(self, name: str) -> str:
        if not (path := self.find_file(name)):
            raise InputError(f"{self.name} has no {name}.")
        with open(path, "rb") as file:
            if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
                raise InputError(f"{self.name}/{name} is only a Git LFS pointer. Run `git lfs pull` in that directory.")
        return path

    def has_file(self, name: str) -> bool:
        """Returns whether the file `name` exists outside the hub."""
        return not self._is_hub_model and (self._path / name).exists()

    def has_local_safetensors(self) -> bool:
        is_local = not self._is_hub_model and not is_remote_path(self.name)
        return is_local and any(pathlib.Path(self.name).glob("*.safetensors"))

    def read_json(self, name: str) -> dict[str, Any]:
        serialized = pathlib.Path(self.get_file_path(name)).read_bytes()
        try:
            content = json.loads(serialized)
            _check_depth(content)
        except RecursionError as error:
            raise InputError(f"{self.name}/{name} is nested more than {_MAX_JSON_DEPTH} levels deep.") from error
        except ValueError as error:
            raise InputError(f"{self.name}/{name} is not valid JSON: {error}") from error
        if not isinstance(content, dict):
            raise InputError(f"{self.name}/{name} must contain a JSON object.")
        return content

    def read_shapes(self, shard: str) -> dict[str, Shape]:
        """Returns the shape of each tensor in the safetensors file `shard`, from its header."""
        with self._open_shard(shard) as file:
            slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
            for name, tensor in slices.items():
                if (dtype := tensor.get_dtype()) not in _FLOAT_DTYPES:
                    raise InputError(
                        f"{self.name}/{shard} stores {name} as {dtype}. Quantized models are not implemented."
                    )
            return {name: tuple(tensor.get_shape()) for name, tensor in slices.items()}

    def read_tensor(self, shard: str, name: str) -> np.ndarray:
        # Reopens the shard for each tensor, because its mapped pages would count as this process's memory.
        with self._open_shard(shard) as file:
            return file.get_tensor(name)

    def delete_local_copies(self, names: set[str]) -> None:
        """Deletes the local copies of these files of a bucket. They are downloaded again if needed."""
        for name in names & self._local_paths.keys() if is_remote_path(self.name) else ():
            if local_copy := self._local_paths.pop(name):
                os.remove(local_copy)

    def compute_fingerprint(self, extra_names: set[str]) -> Any:
        """Returns the hub revision, or the name, size and mtime of `extra_names` and of every file found so far."""
        if self._is_hub_model:
            return self._hub_snapshot.name
        names = {*extra_names, *(name for name, path in self._local_paths.items() if path)}
        return [(name, get_file_stat(self._path / name)) for name in sorted(names)]

    @contextlib.contextmanager
    def _open_shard(self, shard: str) -> Iterator[Any]:
        try:
            with safetensors.safe_open(self.get_file_path(shard), framework="numpy") as file:
                yield file
        except safetensors.SafetensorError as error:
            raise InputError(f"{self.name}/{shard} is corrupt or incomplete: {error}") from error

    @functools.cached_property
    def _download_directory(self) -> tempfile.TemporaryDirectory:
        return tempfile.TemporaryDirectory()

    def _fetch_local_copy(self, name: str) -> str | None:
        path = self._path / name
        if not path.exists():
            if os.path.islink(path):
                raise InputError(f"{path} is a broken link. Copy a directory out of the hub's cache with `cp -rL`.")
            return None
        if not is_remote_path(self.name):
            return os.fspath(path)
        with wrap_write_errors(local_path := f"{self._download_directory.name}/{name}"):
            return os.fspath(path.copy(local_path))

    @functools.cached_property
    def _hub_snapshot(self) -> pathlib.Path:
        try:
            return _download_hub_metadata(self.name, self._revision)
        except (InputError, OSError) as error:
            raise type(error)(f"{error} {_suggest_path(self.name)}".strip()) from error

    def _download_from_hub(self, name: str) -> str | None:
        if not name.endswith(_METADATA_SUFFIXES):
            return _download_hub_file(self.name, self._hub_snapshot.name, name)
        return os.fspath(path) if (path := self._hub_snapshot / name).exists() else None


def _check_depth(value: Any, depth: int = 0) -> None:
    """Raises `RecursionError` for JSON content that is too deep to copy or serialize again."""
    if depth > _MAX_JSON_DEPTH:
        raise RecursionError
    if isinstance(value, dict | list):
        for child in value.values() if isinstance(value, dict) else value:
            _check_depth(child, depth + 1)


def _suggest_path(missing_path: str) -> str:
    """Returns a hint for `missing_path`, which is not a directory, or "" if there is none."""
    if is_remote_path(missing_path):
        return "The bucket has no objects under that prefix."
    if os.path.isfile(missing_path):
        return "Specify the directory that contains this file."
    suggestion = pathlib.Path()
    for segment in pathlib.Path(missing_path).parts:
        if not (suggestion / segment).is_dir():
            close_matches = difflib.get_close_matches(segment, [path.name for path in suggestion.glob("*/")], n=1)
            if not close_matches:
                return ""
            segment = close_matches[0]
        suggestion /= segment
    return f"Did you mean {suggestion}?"


def _download_hub_metadata(name: str, revision: str | None) -> pathlib.Path:
    """Downloads the revision's metadata files, and returns their cache directory.

    Offline, it returns the cached revision.
    """
    import huggingface_hub  # Slow to import.

    patterns = [f"*{suffix}" for suffix in _METADATA_SUFFIXES]
    with _wrap_hub_errors(f"{name} is not a directory, and the hub download failed"):
        snapshot = huggingface_hub.snapshot_download(
            name, revision=revision, allow_patterns=patterns, ignore_patterns="*/*"
        )
    return pathlib.Path(snapshot)


def _download_hub_file(name: str, revision: str, file: str) -> str | None:
    """Returns a local path for `file`, or None if `revision` has no such file."""
    import huggingface_hub
    from huggingface_hub.errors import RemoteEntryNotFoundError

    with (
        _wrap_hub_errors(f"Cannot download {file} of {name} from the hub"),
        contextlib.suppress(RemoteEntryNotFoundError),
    ):
        return huggingface_hub.hf_hub_download(name, file, revision=revision)
    return None


@contextlib.contextmanager
def _wrap_hub_errors(context: str) -> Iterator[None]:
    """Rewrites the hub client's errors, whose first line is often only a status code."""
    from huggingface_hub import errors

    try:
        yield
    except errors.GatedRepoError as error:
        raise InputError(
            f"{context}: the model is gated. Accept its terms on the hub, then run `hf auth login`."
        ) from error
    except errors.RepositoryNotFoundError as error:
        raise InputError(f"{context}: no such model. For a private model, run `hf auth login`.") from error
    # The client also propagates its HTTP library's errors, and that library differs between versions.
    except Exception as error:
        is_offline = isinstance(error.__cause__, errors.OfflineModeIsEnabled)
        reason = "HF_HUB_OFFLINE is set, and the cache is incomplete." if is_offline else " ".join(str(error).split())
        # A timeout or a full disk may be transient, and launchers retry only after an OSError.
        is_user_error = is_offline or isinstance(error, errors.HFValidationError)
        raise (InputError if is_user_error else OSError)(f"{context}: {reason}") from error
