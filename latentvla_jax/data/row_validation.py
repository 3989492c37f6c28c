"""Validates every sample before compilation, reports errors and statistics, and caches the result."""

import collections
import contextlib
import dataclasses
import functools
import io
import json
import logging
import math
import operator
import os
import pathlib
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import PIL
import tokenizers
import tqdm

from latentvla_jax.data.batch import Example, TokenArrayNames
from latentvla_jax.data.data_source import DataSource, InMemoryDataSource, to_data_source
from latentvla_jax.data.images import read_pixels
from latentvla_jax.data.input_summary import InputSummary
from latentvla_jax.data.plausibility import check_sample
from latentvla_jax.data.sample import Sample
from latentvla_jax.tokenization.prompts import has_command
from latentvla_jax.tokenization.trajectory import parse_waypoints
from latentvla_jax.utils.cache import DiskCache, compute_digest, compute_json_digest, get_cache_directory
from latentvla_jax.utils.errors import InputError, add_error_context
from latentvla_jax.utils.files import get_file_stat
from latentvla_jax.utils.parallel import get_cpu_count, map_in_processes, map_in_threads

log = logging.getLogger(__name__)

# Reports.

_MAX_LISTED_ERRORS = 10
_MAX_LISTED_WARNINGS = 3
_QUANTILES = {"min": 0, "p5": 0.05, "p25": 0.25, "median": 0.5, "p75": 0.75, "p95": 0.95, "max": 1}


@dataclasses.dataclass(frozen=True)
class SampleReport:
    """The result of validating one sample.

    Attributes:
        arrays: the encoded example. Only the shapes and the token counts are read.
        token_array_names: its `counts` select the arrays whose distributions are reported.
        warnings: maps each warning to this sample's details. Samples with the same warning are listed together.
        consistency_keys: maps a group to this sample's value, which must equal the group's most common value.
        image_sizes: the (width, height) of each image.
    """

    arrays: Example
    token_array_names: TokenArrayNames = dataclasses.field(default_factory=TokenArrayNames)
    warnings: Mapping[str, str] = dataclasses.field(default_factory=dict)
    consistency_keys: Mapping[str, str] = dataclasses.field(default_factory=dict)
    image_sizes: tuple[tuple[int, int], ...] = ()


@dataclasses.dataclass
class _Occurrences:
    """The total count of an event, and the messages of its first `max_messages` occurrences."""

    max_messages: int
    count: int = 0
    messages: list[str] = dataclasses.field(default_factory=list)

    def add_messages(self, messages: list[str], count: int = 1) -> None:
        self.count += count
        self.messages += messages[: self.max_messages - len(self.messages)]

    def format_messages(self, description: str) -> str:
        lines = [f"{self.count:,} {description}:", *self.messages]
        if self.count > len(self.messages):
            lines.append(f"and {self.count - len(self.messages):,} more")
        return "\n  ".join(lines)


class ValidationReport:
    """The accumulated results of consecutive samples. Reports are merged in order, so threads do not affect them."""

    def __init__(self) -> None:
        self.errors = _Occurrences(_MAX_LISTED_ERRORS)
        self.warnings: dict[str, _Occurrences] = collections.defaultdict(
            functools.partial(_Occurrences, _MAX_LISTED_WARNINGS)
        )
        self.value_counts: dict[tuple[str, str], _Occurrences] = collections.defaultdict(
            functools.partial(_Occurrences, _MAX_LISTED_ERRORS)
        )
        self.command_counts: collections.Counter[str] = collections.Counter()
        self.task_counts: collections.Counter[str] = collections.Counter()
        self.inputs = InputSummary()
        self.missing_counts = collections.Counter(reasoning=0, future=0)
        self.statistics: dict[str, list[Any]] = collections.defaultdict(list)
        self.shapes: dict[str, list[Any]] = collections.defaultdict(list)
        self.file_snapshots: list[str] = []

    def add_sample(self, sample: Sample, report: SampleReport, held_out: bool) -> None:
        for group_and_value in report.consistency_keys.items():
            self.value_counts[group_and_value].add_messages([sample.source_location])
        for warning, details in {**_get_row_warnings(sample, held_out), **report.warnings}.items():
            self.warnings[warning].add_messages([f"{sample.source_location}: {details}"])
        if sample.task:
            self.task_counts[sample.task] += 1
        else:
            command = (
                sample.ego.command if sample.ego and has_command(sample.prompt, sample.ego.command) else "unstated"
            )
            self.command_counts[command] += 1
            self.missing_counts.update(reasoning=not sample.reasoning, future=not sample.future())
        self.inputs.add_sample(sample, report.image_sizes)
        if sample.ego:
            self.statistics["speed"].append(math.hypot(*sample.ego.velocity))
        for name, array in report.arrays.items():
            self.shapes[name].append(array.shape)
            if name in report.token_array_names.counts:
                self.statistics[name].append(int(array))

    def stack_values(self) -> Self:
        """Converts the lists that `add_sample` filled to one array each, as `merge_report` requires."""
        self.statistics.update({name: [np.array(values, np.float64)] for name, values in self.statistics.items()})
        self.shapes.update({name: [np.array(values, np.int32)] for name, values in self.shapes.items()})
        return self

    def merge_report(self, other: "ValidationReport") -> None:
        """Appends `other`, the report of the samples that follow this report's."""
        self.errors.add_messages(other.errors.messages, other.errors.count)
        for warning, occurrences in other.warnings.items():
            self.warnings[warning].add_messages(occurrences.messages, occurrences.count)
        for group_and_value, occurrences in other.value_counts.items():
            self.value_counts[group_and_value].add_messages(occurrences.messages, occurrences.count)
        self.command_counts.update(other.command_counts)
        self.task_counts.update(other.task_counts)
        self.inputs.merge_summary(other.inputs)
        self.missing_counts.update(other.missing_counts)
        for name, chunks in other.statistics.items():
            self.statistics[name] += chunks
        for name, chunks in other.shapes.items():
            self.shapes[name] += chunks
        self.file_snapshots += other.file_snapshots

    def add_outlier_errors(self) -> None:
        """Adds an error for each sample that differs from its group's most common value. Call it after all merges."""
        most_common: dict[str, str] = {}
        for (group, value), occurrences in sorted(self.value_counts.items(), key=lambda item: -item[1].count):
            if most_common.setdefault(group, value) != value:
                message = f"The row has {value}, unlike the {most_common[group]} of most rows with {group}."
                errors = [f"{source_location}: {message}" for source_location in occurrences.messages]
                self.errors.add_messages(errors, occurrences.count)

    def build_summary(self, sample_count: int) -> dict[str, Any]:
        distributions = {name: _summarize_values(np.concatenate(chunks)) for name, chunks in self.statistics.items()}
        return {
            "samples": sample_count,
            "commands": dict(self.command_counts.most_common()),
            **({"questions": dict(sorted(self.task_counts.items()))} if self.task_counts else {}),
            "speeds": distributions.pop("speed", {}),
            "lengths": distributions,
            **self.inputs.build_settings(),
            **{f"without_{name}": int(count) for name, count in self.missing_counts.items()},
            "warnings": [
                occurrences.format_messages(f"of {sample_count:,} samples: {warning}")
                for warning, occurrences in self.warnings.items()
            ],
        }


def _get_row_warnings(sample: Sample, held_out: bool) -> dict[str, str]:
    """Returns the warnings that apply to every method, each with this sample's details."""
    warnings = {f"`{key}` is ignored": reason for key, reason in sample.invalid_fields.items()}
    if sample.future_images and not held_out and not sample.future():
        warning = "`future_images` contribute to no loss until `prepare` has tokenized them"
        warnings[warning] = "The row has no `future_image_tokens`"
    return warnings


def _summarize_values(values: np.ndarray) -> dict[str, float]:
    """Returns the quantiles and the mean of `values`, rounded to two decimals."""
    quantiles = np.quantile(values, list(_QUANTILES.values()), method="nearest")
    statistics = dict(zip(_QUANTILES, quantiles, strict=True), mean=values.mean())
    return {name: round(float(value), 2) for name, value in statistics.items()}


# The cache of successful data validations, with which a restart reads no row or image again.

_CACHE_FORMAT_VERSION = 1
_MAX_CACHE_ENTRIES = 32


class CachedValidation(NamedTuple):
    """A cache entry. It is valid only while `is_snapshot_current` is true for all of its `file_snapshots`."""

    shapes: dict[str, np.ndarray]
    metadata: dict[str, Any]
    file_snapshots: list[str]


def compute_entry_key(*identifiers: str) -> str:
    """Returns the key of the entry for `identifiers`. Each version of the library has different keys."""
    return compute_json_digest([_CACHE_FORMAT_VERSION, _compute_library_digest(), *identifiers])


@functools.cache
def _compute_library_digest() -> str:
    source_files = sorted(pathlib.Path(__file__).parents[1].rglob("*.py"))
    return compute_digest(f"{PIL.__version__} {tokenizers.__version__}", *(file.read_bytes() for file in source_files))


def snapshot_files(paths: Iterable[str]) -> str:
    """Returns one line of JSON that maps each of `paths` to its size and modification time."""
    return json.dumps({path: get_file_stat(path) for path in paths})


def is_snapshot_current(snapshot: str) -> bool:
    return snapshot_files(json.loads(snapshot)) == snapshot


def _open_validation_cache() -> DiskCache:
    return DiskCache(get_cache_directory("checks"), ".npz", max_entries=_MAX_CACHE_ENTRIES)


def load_cached_result(entry_key: str) -> CachedValidation | None:
    """Returns the entry that `save_cached_result` stored, or None if it is missing or corrupt."""
    if (content := _open_validation_cache().read(entry_key)) is None:
        return None
    try:
        with np.load(io.BytesIO(content), allow_pickle=False) as archive:
            arrays = dict(archive)
        metadata = json.loads(arrays.pop(".facts").tobytes())
        file_snapshots = arrays.pop(".files").tobytes().decode().splitlines()
    except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):
        return None
    return CachedValidation(arrays, metadata, file_snapshots)


def save_cached_result(entry_key: str, entry: CachedValidation) -> None:
    """Stores `entry` atomically, as hosts may share a home directory. A failed write only slows the next validation."""
    texts = {".facts": json.dumps(entry.metadata), ".files": "\n".join(entry.file_snapshots)}
    arrays: dict[str, Any] = {name: np.frombuffer(text.encode(), np.uint8) for name, text in texts.items()}
    buffer = io.BytesIO()
    np.savez(buffer, **entry.shapes, **arrays)
    cache = _open_validation_cache()
    cache.write(entry_key, buffer.getvalue())
    cache.prune()


# Validation, which encodes every sample as training will.

NO_PLAN_WARNING = "The row supervises no plan"
"""The warning with which a method accepts a sample that has a scene but no answer."""

_CHUNK_SIZE = 64
_MIN_SAMPLES_FOR_CACHE = 1000  # Validating fewer samples takes a second or two.
_MIN_SAMPLES_FOR_PROCESSES = 20_000  # Fewer samples do not amortize the startup of processes.


class ProcessGroup(NamedTuple):
    """The hosts that share a validation.

    `all_gather` calls a function on every host, and returns all hosts' results to each, ordered by process index.
    """

    process_index: int = 0
    process_count: int = 1
    all_gather: Callable[[Callable[[], Any]], list[Any]] = lambda function: [function()]


SINGLE_PROCESS = ProcessGroup()


@dataclasses.dataclass(frozen=True)
class ValidationResult:
    """The result of a successful validation.

    Attributes:
        digest: the data source's `digest`, which may be empty.
        shapes: maps each array's name to its shape in every sample, int32 [samples, dimensions].
        summary: JSON-serializable counts, distributions and `warnings`.
    """

    digest: str
    shapes: dict[str, np.ndarray]
    summary: dict[str, Any]


def validate_dataset(
    samples: Sequence[Sample],
    validate_sample: Callable[[Sample], SampleReport],
    cache_key: str | None,
    threads: int = 8,
    full_validation: bool = False,
    strict: bool = False,
    held_out: bool = False,
    process_group: ProcessGroup = SINGLE_PROCESS,
) -> ValidationResult:
    """Calls `validate_sample` on every sample. Raises one `InputError` with the first errors and their total count.

    A successful result is cached under `cache_key` and the data source's `fingerprint`. It is reused while the image
    files and record shards keep their sizes and modification times.

    Args:
        cache_key: must change whenever the results of `validate_sample` could. None disables caching.
        threads: the number of threads, or for many samples, of processes. Processes receive `samples` and
            `validate_sample` pickled.
        full_validation: whether to decode every image and ignore any cached result.
        strict: whether warnings raise an error instead of being logged.
        held_out: whether the samples are for evaluation, which reads future frames from their files.
        process_group: each host reads one contiguous shard of the samples, and all get the same result or error.
    """
    source = to_data_source(samples)
    sample_count, threads = len(source), max(1, min(threads, get_cpu_count()))
    process_index, process_count, all_gather = process_group
    entry_key: str | None = None
    cached: CachedValidation | None = None
    file_snapshots: list[str] = []

    def query_cache() -> tuple[int, str | None]:
        """Returns this host's sample count, and the digest of its cached result or None on a cache miss."""
        nonlocal entry_key, cached
        if cache_key is not None:
            entry_key = _get_entry_key(source, json.dumps([cache_key, held_out, process_index, process_count]))
        cached = load_cached_result(entry_key) if entry_key and not full_validation else None
        if not cached or not all(map_in_threads(is_snapshot_current, cached.file_snapshots, threads)):
            return sample_count, None
        shape_bytes = (shapes.tobytes() for shapes in cached.shapes.values())
        return sample_count, compute_digest(json.dumps(cached.metadata), *shape_bytes)

    def validate_local_shard() -> tuple[ValidationReport, str]:
        """Returns this host's report, and on process 0, if the report has no errors, the data source's digest."""
        nonlocal file_snapshots
        start, end = (sample_count * index // process_count for index in (process_index, process_index + 1))
        file_checks = dict(list(source.file_checks.items())[process_index::process_count])
        checked_snapshot = snapshot_files(file_checks)
        list(map_in_threads(operator.call, file_checks.values(), threads))
        report = _validate_shard(source, range(start, end), validate_sample, threads, full_validation, held_out)
        # Other hosts do not need the snapshots.
        file_snapshots, report.file_snapshots = [checked_snapshot, *report.file_snapshots], []
        return report, "" if process_index or report.errors.count else source.digest

    sample_counts, cached_digests = map(set, zip(*all_gather(query_cache), strict=True))
    if len(sample_counts) > 1:
        raise InputError(f"The hosts read different data: {min(sample_counts):,} to {max(sample_counts):,} samples.")
    if cached and len(cached_digests) == 1 and all(cached_digests):
        log.info("Using the cached validation of %d samples and their images", sample_count)
        result = ValidationResult(shapes=cached.shapes, **cached.metadata)
    else:
        (report, digest), *other_hosts = all_gather(validate_local_shard)
        for other_report, _ in other_hosts:
            report.merge_report(other_report)
        report.add_outlier_errors()
        if report.errors.count:
            purpose = "used for validation" if held_out else "trained on"
            raise InputError(report.errors.format_messages(f"of {sample_count:,} samples cannot be {purpose}"))
        shapes = {name: np.concatenate(chunks) for name, chunks in report.shapes.items()}
        result = ValidationResult(digest, shapes, report.build_summary(sample_count))
        if entry_key:
            metadata = {"digest": result.digest, "summary": result.summary}
            save_cached_result(entry_key, CachedValidation(shapes, metadata, file_snapshots))
    if strict and result.summary["warnings"]:
        raise InputError("\n".join(result.summary["warnings"]))
    for warning in result.summary["warnings"]:
        log.warning("%s", warning)
    return result


def map_valid_items[T, R](function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """Yields `function(item)`, skipping items that raise `InputError`. Use it on samples that are not yet validated."""
    for item in items:
        with contextlib.suppress(InputError):
            yield function(item)


def _get_entry_key(source: DataSource, cache_key: str) -> str | None:
    """Returns the key of the cached result, or None if `source` is too small to cache or has no fingerprint."""
    if len(source) < _MIN_SAMPLES_FOR_CACHE or not (fingerprint := source.fingerprint):
        return None
    # Cached warnings contain the source's path.
    first_location = map_valid_items(lambda index: source[index].source_location, [0])
    return compute_entry_key(cache_key, fingerprint, *first_location)


def _validate_shard(
    source: DataSource,
    indices: range,
    validate_sample: Callable[[Sample], SampleReport],
    threads: int,
    full_validation: bool,
    held_out: bool,
) -> ValidationReport:
    def validate_chunk(chunk: range) -> ValidationReport:
        samples: list[Sample | InputError] = []
        for index in chunk:
            try:
                samples.append(source[index])
            except InputError as error:
                samples.append(error)
        # The snapshot precedes the reads, so a file that changes in between is validated again next time.
        images = (image for sample in samples if isinstance(sample, Sample) for image in sample.images)
        paths = (os.fspath(image) for image in images if isinstance(image, str | os.PathLike))
        report = ValidationReport()
        report.file_snapshots = [snapshot_files(paths)]
        for sample in samples:
            try:
                if isinstance(sample, InputError):
                    raise sample
                with add_error_context(sample.source_location):
                    if isinstance(source, InMemoryDataSource):  # The file readers have checked their samples.
                        check_sample(sample)
                    if held_out:
                        _check_scorable_answer(sample)
                    report.add_sample(sample, _build_sample_report(sample, validate_sample, full_validation), held_out)
            except InputError as error:
                report.errors.add_messages([str(error)])
        return report.stack_values()

    shard_report = ValidationReport()
    parallel_map = map_in_processes if threads > 1 and len(indices) >= _MIN_SAMPLES_FOR_PROCESSES else map_in_threads
    chunks = [indices[start : start + _CHUNK_SIZE] for start in range(0, len(indices), _CHUNK_SIZE)]
    with tqdm.tqdm(desc="Validating", total=len(indices), unit="sample", delay=1) as progress_bar:
        for chunk, chunk_report in zip(chunks, parallel_map(validate_chunk, chunks, threads), strict=True):
            shard_report.merge_report(chunk_report)
            progress_bar.update(len(chunk))
    return shard_report


def _check_scorable_answer(sample: Sample) -> None:
    """Raises for a planning label on which the evaluation after training would fail."""
    if sample.answer and not sample.task and parse_waypoints(sample.answer) is None:
        raise InputError(
            f"The answer is not a list of waypoints: {sample.answer[:80]!r}. If the row is a question, set its `task`."
        )


def _build_sample_report(
    sample: Sample, validate_sample: Callable[[Sample], SampleReport], decode_images: bool
) -> SampleReport:
    report = validate_sample(sample) if sample.answer else _validate_unanswered_sample(sample, validate_sample)
    if decode_images:
        future_images = () if sample.future() else sample.future_images  # Nothing reads the files of tokenized frames.
        for image in (*sample.images, *future_images):
            read_pixels(image)
    return report


def _validate_unanswered_sample(sample: Sample, validate_sample: Callable[[Sample], SampleReport]) -> SampleReport:
    """Raises unless `sample` has a scene and the method accepts it with `NO_PLAN_WARNING`."""
    if not sample.scene or sample.task:
        raise InputError("The row has no answer: neither an assistant turn nor `GT`.")
    message = "The row has no answer. For a method that plans in text, prepare the data without --every_frame."
    try:
        report = validate_sample(sample)
    except InputError as error:
        raise InputError(f"{message} The method's error: {error}") from error
    if NO_PLAN_WARNING not in report.warnings:
        raise InputError(message)
    return report
