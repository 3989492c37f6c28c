"""The interface of the datasets that training reads."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any

import numpy as np

from latentvla_jax.data.sample import Sample
from latentvla_jax.utils.errors import InputError


class DataSource(Sequence[Sample]):
    """A random-access sequence of samples, with metadata. A subclass must define `__len__` and `__getitem__`.

    Attributes:
        assets: arrays that were fitted when the data was prepared, such as `frame_codebook`.
        frame_tokenizer: the identifier of the future frames' vocabulary; empty if there is none.
    """

    assets: Mapping[str, np.ndarray] = MappingProxyType({})
    frame_tokenizer: str = ""

    @property
    def digest(self) -> str:
        """The digest of the content, which run records store. Empty for generated and in-memory samples."""
        return ""

    @property
    def fingerprint(self) -> str:
        """A cache key that changes whenever the samples could, and reads no sample. Empty disables caching."""
        return self.digest

    @property
    def file_checks(self) -> dict[str, Callable[[], None]]:
        """Maps each file with a stored digest to a function that reads all of it, and raises if the digest differs."""
        return {}

    @property
    def drives(self) -> list[np.ndarray]:
        """The sample indices of each driving sequence, in time order. By default each sample is one sequence."""
        return list(np.arange(len(self))[:, None])

    @property
    def tokens(self) -> list[str]:
        """The `token` of each sample. Empty for an invalid sample, which data validation reports."""
        tokens = [""] * len(self)
        for index in range(len(self)):
            with contextlib.suppress(InputError):
                tokens[index] = self[index].token
        return tokens


class InMemoryDataSource(DataSource):
    """A plain sequence of samples as a data source. `drives` optionally groups their indices into sequences."""

    def __init__(self, samples: Sequence[Sample], drives: Sequence[np.ndarray] = ()) -> None:
        self._samples, self._drives = samples, list(drives)

    def __len__(self) -> int:
        return len(self._samples)

    def __getitem__(self, index: Any) -> Any:
        return self._samples[index]

    @property
    def drives(self) -> list[np.ndarray]:
        return self._drives or super().drives


def to_data_source(samples: Sequence[Sample]) -> DataSource:
    """Returns `samples` if it is a `DataSource`, and otherwise wraps it in an `InMemoryDataSource`."""
    return samples if isinstance(samples, DataSource) else InMemoryDataSource(samples)
