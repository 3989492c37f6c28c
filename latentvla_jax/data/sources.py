"""Opens the data sources that a config names: row files, records, mixtures and subsets."""

import bisect
import functools
import itertools
import os
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from etils import epath

from latentvla_jax.data.data_source import DataSource, to_data_source
from latentvla_jax.data.records import ArrayRecordDataSource
from latentvla_jax.data.rows import JsonDataSource
from latentvla_jax.data.sample import Sample
from latentvla_jax.utils.cache import compute_json_digest
from latentvla_jax.utils.errors import InputError, add_error_context
from latentvla_jax.utils.files import get_file_stat, read_file, resolve_path

MAX_REPEAT_FACTOR = 100  # The maximum ratio of a mixture's length to the total length of its sources.

_MAX_TOKEN_FILE_BYTES = 1 << 28
_MIXTURE_PREFIX = "mix:"
_WEIGHT_PATTERN = re.compile(r"=\s*(\d{1,9}(?:\.\d{0,9})?|\.\d{1,9})\s*(?:,\s*|$)", re.ASCII)


def open_samples(spec: str, image_root: str = "") -> DataSource:
    """Opens `spec`: PATH, or `mix:PATH=WEIGHT,PATH=WEIGHT`. An existing file's name is never parsed as a mixture."""
    if not spec.startswith(_MIXTURE_PREFIX) or get_file_stat(spec):
        return _open_path(spec, image_root)
    *fields, trailing_text = _WEIGHT_PATTERN.split(spec.removeprefix(_MIXTURE_PREFIX))
    paths, weights = fields[::2], [float(weight) for weight in fields[1::2]]
    if trailing_text or not paths or not all(paths):
        raise InputError(f"Mixture {spec!r} needs a weight for each path, as in mix:records/navsim=3,extra.jsonl=1")
    return MixtureDataSource([_open_path(path, image_root) for path in paths], weights)


def _open_path(path: str, image_root: str) -> DataSource:
    if epath.Path(os.path.expanduser(path)).is_dir():
        return ArrayRecordDataSource(path)
    return JsonDataSource(path, image_root)


class MixtureDataSource(DataSource):
    """The shortest sequence that contains every sample of `sources`, in proportion to `weights`.

    A source that is too small for its weight is repeated evenly. The sources are concatenated, since training shuffles.
    """

    def __init__(self, sources: Sequence[DataSource], weights: Sequence[float]) -> None:
        if min(weights) <= 0:
            raise InputError(f"Mixture weights should be above 0, not {min(weights)}. Remove an unused source instead.")
        self.sources = tuple(sources)
        scale = max(len(source) / weight for source, weight in zip(sources, weights, strict=True))
        self.counts = tuple(round(scale * weight) for weight in weights)
        self._offsets = [0, *itertools.accumulate(self.counts)]
        row_count = sum(map(len, sources))
        if len(self) > MAX_REPEAT_FACTOR * row_count:
            raise InputError(
                f"Mixture weights {list(weights)} would repeat {row_count:,} rows into {len(self):,}, "
                f"over {MAX_REPEAT_FACTOR} times as many. Increase the weight of the largest source."
            )
        frame_tokenizers = {source.frame_tokenizer for source in sources} - {""}
        if len(frame_tokenizers) > 1:
            raise InputError(
                f"The future frames of a mixture need one vocabulary, not {' and '.join(sorted(frame_tokenizers))}. "
                "Prepare its sources with the same --frame_tokenizer."
            )
        self.frame_tokenizer = next(iter(frame_tokenizers), "")
        self.assets = {name: array for source in sources for name, array in source.assets.items()}

    @functools.cached_property
    def digest(self) -> str:
        return compute_json_digest([[source.digest for source in self.sources], self.counts])

    @property
    def fingerprint(self) -> str:
        return compute_json_digest([[source.fingerprint for source in self.sources], self.counts])

    @property
    def file_checks(self) -> dict[str, Callable[[], None]]:
        return {path: check for source in self.sources for path, check in source.file_checks.items()}

    @functools.cached_property
    def drives(self) -> list[np.ndarray]:
        """The sources' sequences. Each repeat is a separate sequence, and the last repeat may omit some samples."""
        sequences = []
        for source, offset, count in zip(self.sources, self._offsets, self.counts, strict=False):
            first_copy_indices = offset - (-np.arange(len(source) + 1) * count // len(source))
            for sequence in source.drives:
                copy_counts = first_copy_indices[sequence + 1] - first_copy_indices[sequence]
                for copy_index in range(copy_counts.max()):
                    sequences.append(first_copy_indices[sequence[copy_counts > copy_index]] + copy_index)
        return sequences

    @property
    def tokens(self) -> list[str]:
        tokens_and_counts = zip((source.tokens for source in self.sources), self.counts, strict=True)
        return [tokens[index * len(tokens) // count] for tokens, count in tokens_and_counts for index in range(count)]

    def __len__(self) -> int:
        return self._offsets[-1]

    def __getitem__(self, index: Any) -> Any:
        index = range(len(self))[index]
        source_index = bisect.bisect_right(self._offsets, index) - 1
        source = self.sources[source_index]
        return source[(index - self._offsets[source_index]) * len(source) // self.counts[source_index]]

    def __str__(self) -> str:
        return f"a mixture of {len(self.sources)} sources"


class SubsetDataSource(DataSource):
    """The samples at `indices`."""

    def __init__(self, samples: Sequence[Sample], indices: np.ndarray) -> None:
        self.samples, self.indices = samples, indices

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: Any) -> Any:
        return self.samples[int(self.indices[index])]

    @property
    def file_checks(self) -> dict[str, Callable[[], None]]:
        return to_data_source(self.samples).file_checks


def read_scene_tokens(path: str) -> set[str]:
    """Returns the scene tokens in the text file at `path`, which has one token per line."""
    with add_error_context(path):
        try:
            text = read_file(resolve_path(path), _MAX_TOKEN_FILE_BYTES).decode("utf-8-sig")
        except UnicodeDecodeError as error:
            raise InputError("The file is not UTF-8 text. Save it as UTF-8.") from error
    tokens = {line.strip() for line in text.splitlines()} - {""}
    if not tokens:
        raise InputError(f"{path} lists no scene.")
    return tokens


def select_listed_scenes(samples: Sequence[Sample], path: str) -> SubsetDataSource:
    """Returns the samples whose tokens the file at `path` lists. Raises if it lists a token that no sample has."""
    tokens = read_scene_tokens(path)
    matches = {index: token for index, token in enumerate(to_data_source(samples).tokens) if token in tokens}
    if unknown_tokens := sorted(tokens - set(matches.values())):
        raise InputError(
            f"{path} lists {len(unknown_tokens)} scene(s) that are not in the training data, "
            f"such as {unknown_tokens[0][:80]!r}."
        )
    return SubsetDataSource(samples, np.array(list(matches)))
