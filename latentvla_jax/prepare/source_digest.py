"""The digest of the samples and files from which an output file is written, which detects a stale file."""

import dataclasses
import json
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from latentvla_jax.data.images import read_pixels
from latentvla_jax.data.sample import ImageInput, Sample
from latentvla_jax.prepare.teachers import MAX_ARRAY_BYTES
from latentvla_jax.utils.cache import compute_digest, create_hasher
from latentvla_jax.utils.errors import InputError
from latentvla_jax.utils.files import read_file

_DECIMALS = 4  # Numbers are rounded, so that hosts whose arithmetic differs in the last bit compute the same digest.
_EXCLUDED_FIELDS = ("source_location", "images", "future", "future_images", "views", "clip", "teachers")


class SourceHasher:
    """Hashes samples with the content of their files. A file's size and modification time may survive an edit.

    `list_sources(sample)` returns the files, encoded images and arrays that the output depends on.
    """

    def __init__(self, list_sources: Callable[[Sample], Sequence[ImageInput]]) -> None:
        self._list_sources, self._hasher = list_sources, create_hasher()
        self._file_digests: dict[str, str] = {}  # Consecutive samples share frames.

    def add_sample(self, sample: Sample) -> None:
        fields = {name: value for name, value in vars(sample).items() if name not in _EXCLUDED_FIELDS}
        texts = [*sample.views, *map(self._compute_source_digest, self._list_sources(sample))]
        for name, array in sample.teachers.items():
            texts += [name, _compute_array_digest(np.asarray(array))]
        arrays = [np.zeros(0)]
        _flatten_value(fields, texts, arrays)
        numbers = np.concatenate(arrays, dtype=np.float64).round(_DECIMALS) + 0.0  # Adding 0.0 turns -0.0 into 0.0.
        self._hasher.update(json.dumps(texts).encode() + numbers.tobytes())

    def compute_digest(self) -> str:
        return self._hasher.hexdigest()

    def _compute_source_digest(self, source: ImageInput) -> str:
        if isinstance(source, bytes):
            return compute_digest(source)
        if not isinstance(source, str | os.PathLike):
            return _compute_array_digest(read_pixels(source))
        if (path := os.fspath(source)) not in self._file_digests:
            try:
                self._file_digests[path] = compute_digest(read_file(path, MAX_ARRAY_BYTES))
            except (InputError, OSError, ValueError):  # The writer reports a file that it needs and cannot read.
                self._file_digests[path] = "unreadable"
        return self._file_digests[path]


def _compute_array_digest(array: np.ndarray) -> str:
    return compute_digest(f"{array.dtype} {array.shape}", array.tobytes())


def _flatten_value(value: Any, texts: list[str], arrays: list[Any]) -> None:
    """Appends the floating-point numbers in `value` to `arrays`, and its other values and structure to `texts`."""
    if isinstance(value, float | np.floating):
        arrays.append((value,))
    elif isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        texts.append(str(value.shape))
        arrays.append(value.ravel())
    elif isinstance(value, list | tuple):
        texts.append(str(len(value)))
        for item in value:
            _flatten_value(item, texts, arrays)
    elif isinstance(value, Mapping):
        _flatten_value([*value, *value.values()], texts, arrays)
    elif dataclasses.is_dataclass(value):
        _flatten_value(list(vars(value).values()), texts, arrays)
    else:
        texts.append(str(value))
