"""Reads the state dict in a `torch.save` file one tensor at a time, without PyTorch and without running code.

The file is a zip archive of `data.pkl`, which describes each tensor as a strided view, and the flat storages of those
views.
"""

import collections
import contextlib
import math
import os
import zipfile
from collections.abc import Iterator
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from latentvla_jax.utils import safe_pickle
from latentvla_jax.utils.cache import compute_digest
from latentvla_jax.utils.errors import InputError, add_error_context

MAX_PICKLE_BYTES = 16 << 20  # A tensor's description takes about 150 bytes.
_MAX_OPCODES = 1 << 20  # About 30 for each tensor.
_MAX_BROADCAST_ELEMENTS = 1 << 20
_STORAGE_DTYPES = {
    "DoubleStorage": np.float64,
    "FloatStorage": np.float32,
    "HalfStorage": np.float16,
    "BFloat16Storage": ml_dtypes.bfloat16,
    "LongStorage": np.int64,
    "IntStorage": np.int32,
    "ShortStorage": np.int16,
    "CharStorage": np.int8,
    "ByteStorage": np.uint8,
    "BoolStorage": np.bool_,
}


class _Storage(NamedTuple):
    storage_type: str
    key: str


class _TensorView(NamedTuple):
    """A strided view of a storage. `offset` and `strides` are in elements."""

    storage: _Storage
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


_ALLOWED_GLOBALS = {
    "collections.OrderedDict": lambda: collections.OrderedDict(),
    "torch._utils._rebuild_tensor_v2": lambda *arguments: _TensorView(*arguments[:4]),
    "torch._utils._rebuild_parameter": lambda tensor, *gradient_settings: tensor,
    **{f"torch.{storage_type}": storage_type for storage_type in _STORAGE_DTYPES},
}


def _load_storage_reference(reference: tuple) -> _Storage:
    _, storage_type, key, _device, _length = reference
    return _Storage(storage_type, key)


class TorchCheckpoint:
    """A checkpoint whose state dict is the top-level object or the value of its "state_dict" key.

    Attributes:
        shapes: the shape of each tensor, by name.
        fingerprint: a digest of the archive's checksums, which changes whenever a tensor does.
    """

    def __init__(self, path: str | os.PathLike, name: str | None = None) -> None:
        """Opens `path`. Error messages refer to the file as `name`."""
        self._path, self.name = path, name or os.fspath(path)
        self._cached_storage: tuple[str | None, bytes] = None, b""  # Some trainers keep every tensor in one storage.
        with self._open_archive() as archive:
            # All records are in one directory, named after the file's original name.
            self._records = {record.filename.partition("/")[2]: record for record in archive.infolist()}
            if self._get_record("data.pkl").file_size > MAX_PICKLE_BYTES:
                raise InputError(f"data.pkl is larger than {MAX_PICKLE_BYTES >> 20} MiB.")
            if "byteorder" in self._records and archive.read(self._get_record("byteorder")) != b"little":
                raise InputError("The file was saved on a big-endian machine.")
            self._views = _extract_state_dict(
                safe_pickle.load_restricted_pickle(
                    archive.read(self._get_record("data.pkl")), _ALLOWED_GLOBALS, _load_storage_reference, _MAX_OPCODES
                )
            )
            for tensor, view in self._views.items():
                self._validate_view(tensor, view)
        self.shapes = {tensor: view.shape for tensor, view in self._views.items()}
        checksums = sorted((key, record.CRC) for key, record in self._records.items() if key.startswith("data"))
        self.fingerprint = compute_digest(repr(checksums))[:24]

    def read_tensor(self, tensor: str) -> np.ndarray:
        """Returns a read-only array in the stored dtype, after verifying its storage's checksum."""
        storage, offset, shape, strides = self._views[tensor]
        dtype = np.dtype(_STORAGE_DTYPES[storage.storage_type])
        key, content = self._cached_storage
        if key != storage.key:
            with self._open_archive() as archive:
                content = archive.read(self._get_record(f"data/{storage.key}"))
            self._cached_storage = storage.key, content
        return np.ndarray(
            shape, dtype, content, offset * dtype.itemsize, [stride * dtype.itemsize for stride in strides]
        )

    @contextlib.contextmanager
    def _open_archive(self) -> Iterator[zipfile.ZipFile]:
        with add_error_context(self.name), open(self._path, "rb") as file:
            try:
                with zipfile.ZipFile(file) as archive:
                    yield archive
            except (zipfile.BadZipFile, EOFError, OSError, RuntimeError, UnicodeDecodeError) as error:
                raise InputError(
                    f"The file is corrupt, incomplete, or not saved by PyTorch 1.6 or later ({error})."
                ) from error

    def _get_record(self, name: str) -> zipfile.ZipInfo:
        if name not in self._records:
            raise InputError(f"The archive has no {name}.")
        # Rejecting compression guarantees that no record is larger than the file.
        if self._records[name].compress_type != zipfile.ZIP_STORED:
            raise InputError(f"Record {name} is compressed, which PyTorch never does. Use the original file.")
        return self._records[name]

    def _validate_view(self, tensor: str, view: _TensorView) -> None:
        storage, offset, shape, strides = view
        is_well_formed = (
            isinstance(storage, _Storage)
            and all(isinstance(text, str) for text in storage)
            and storage.storage_type in _STORAGE_DTYPES
            and type(shape) is type(strides) is tuple
            and len(shape) == len(strides) <= 32
            and all(type(number) is int and 0 <= number < 2**48 for number in (offset, *shape, *strides))
        )
        if not is_well_formed:
            raise InputError(f"The metadata of tensor {tensor} is corrupt.")
        length = (
            self._get_record(f"data/{storage.key}").file_size
            // np.dtype(_STORAGE_DTYPES[storage.storage_type]).itemsize
        )
        last_index = offset + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        if offset > length or (math.prod(shape) and last_index >= length):
            raise InputError(f"Tensor {tensor} exceeds the bounds of its storage.")
        if math.prod(shape) > max(length, _MAX_BROADCAST_ELEMENTS):  # A stride of 0 repeats elements.
            raise InputError(f"Tensor {tensor} has {math.prod(shape):,} elements, but its storage has {length:,}.")


def _extract_state_dict(content: Any) -> dict[str, _TensorView]:
    # A pickle can set attributes that shadow an OrderedDict's methods, so only the methods of `dict` are called.
    if isinstance(content, dict):
        content = dict.get(content, "state_dict", content)
    entries = dict(dict.items(content)) if isinstance(content, dict) else {}
    if not entries or not all(
        isinstance(name, str) and isinstance(view, _TensorView) for name, view in entries.items()
    ):
        raise InputError("The file must contain a state dict that maps names to tensors only.")
    return entries
