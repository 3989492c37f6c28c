"""The `Dataset` that a reader returns to `prepare`, and the reader of row files."""

import collections
import dataclasses
import functools
import logging
import os
import re
import reprlib
import threading
from collections.abc import Callable, Mapping, Sequence

from latentvla_jax.data.rows import JsonDataSource
from latentvla_jax.data.sample import Sample
from latentvla_jax.tokenization.prompts import PROMPT_FORMATS, PromptFormat
from latentvla_jax.tokenization.trajectory import parse_waypoints
from latentvla_jax.utils.arguments import check_instance, check_items
from latentvla_jax.utils.cache import create_hasher
from latentvla_jax.utils.errors import InputError, add_error_context
from latentvla_jax.utils.files import resolve_path

log = logging.getLogger(__name__)

_PART_ROWS = 256
_ROADWORK_FRAME_OFFSETS = (3, 5)  # Offsets in images_dense that the official OneVL code uses for +0.5 s and +1 s.
_NUMBERED_PATH = re.compile(r"(.*_)(\d{1,9})(\.\w+)", re.ASCII | re.DOTALL)


@dataclasses.dataclass(frozen=True)
class Part:
    """Samples that are read together, such as one log's.

    Attributes:
        name: identifies the part. It is identical on every host.
        log: the name of the samples' log, if known. Logs in both splits are checked for shared frames first.
    """

    name: str
    open: Callable[[], Sequence[Sample]]
    log: str = ""

    def __post_init__(self) -> None:
        check_instance("name", self.name, str | int, "a string")
        check_instance("open", self.open, Callable, "a function that returns the part's samples")

    def read_samples(self) -> Sequence[Sample]:
        """Returns the result of `open`. Raises InputError unless it is a sequence of samples."""
        samples = self.open()
        is_sequence = (
            hasattr(samples, "__getitem__") and hasattr(samples, "__len__") and not isinstance(samples, Mapping)
        )
        if not is_sequence or (len(samples) and not isinstance(samples[0], Sample)):
            raise InputError(f"Part {self.name}: `open` should return a list of Sample, got {reprlib.repr(samples)}.")
        return samples


@dataclasses.dataclass(frozen=True)
class Dataset:
    """Parts in a fixed order.

    Attributes:
        listed_token_count: the number of tokens that the split file lists, or None if it lists none.
        needs_tokenizer: False if no sample has future frames that are still to be tokenized.
        inputs: other values that determine the samples, such as the image root, keyed by flag.
        test_rows_include_scenes: whether test rows include tracks, because the benchmark's scorer has no other source.
        revision: increases when a change to the reader changes the parts' names for the same input files, so that
            `prepare` rewrites the output of an earlier revision rather than rejecting it as another split's.
    """

    parts: Sequence[Part]
    listed_token_count: int | None = None
    needs_tokenizer: bool = True
    inputs: Mapping[str, str] = dataclasses.field(default_factory=dict)
    test_rows_include_scenes: bool = False
    revision: int = 0

    def __post_init__(self) -> None:
        check_instance("parts", self.parts, Sequence, "a list of Part")
        check_items("parts", self.parts, Part, "a Part")


class LoadingCache[T]:
    """A thread-safe cache that calls `load(key)` once per key."""

    def __init__(self, load: Callable[[str], T]) -> None:
        self._load, self._lock = load, threading.Lock()
        self._values: dict[str, T] = {}

    def __call__(self, key: str) -> T:
        with self._lock:
            if key not in self._values:
                self._values[key] = self._load(key)
            return self._values[key]


def read_rows(path: str, image_root: str = "", benchmark: str | None = None) -> Dataset:
    """Returns the rows of `path` as a dataset, after parsing each once so that errors are raised early.

    `path` is a file of ROADWork, Impromptu or APR1, or any other in the official OneVL format. If `benchmark` is set,
    each answer must have that benchmark's trajectory shape.
    """
    rows, prompt_format = JsonDataSource(path, image_root), PROMPT_FORMATS[benchmark] if benchmark else None

    def open_part(start: int) -> list[Sample]:
        return [
            _complete_sample(rows[index], prompt_format) for index in range(start, min(start + _PART_ROWS, len(rows)))
        ]

    version, starts = f"{benchmark} {rows.rows.fingerprint}", range(0, len(rows), _PART_ROWS)
    parts = [Part(f"{start} {version}", functools.partial(open_part, start)) for start in starts]
    needs_tokenizer, path_hasher = False, create_hasher()
    invalid_counts: collections.Counter[str] = collections.Counter()
    first_errors: dict[str, str] = {}
    for sample in (sample for part in parts for sample in part.open()):
        needs_tokenizer |= bool(sample.future_images) and not sample.future()
        paths = (image for image in (*sample.images, *sample.future_images) if isinstance(image, str | os.PathLike))
        path_hasher.update(ascii([str(resolve_path(path)) for path in paths]).encode())
        invalid_counts.update(sample.invalid_fields.keys())
        first_errors = {
            key: f"{sample.source_location}: {reason}" for key, reason in sample.invalid_fields.items()
        } | first_errors
    for key, count in invalid_counts.items():  # Records omit these fields, so data validation cannot report them later.
        log.warning("`%s` is ignored in %d of %d rows, such as %s", key, count, len(rows), first_errors[key])
    return Dataset(parts, needs_tokenizer=needs_tokenizer, inputs={"--root": path_hasher.hexdigest()})


def _complete_sample(sample: Sample, prompt_format: PromptFormat | None) -> Sample:
    with add_error_context(sample.source_location):
        if not sample.answer:
            raise InputError("The row has no answer: expected an assistant turn or `GT`.")
        if "future_images" in sample.invalid_fields and not sample.future():
            raise InputError(sample.invalid_fields["future_images"])
        if prompt_format and not sample.task:
            waypoints = parse_waypoints(sample.answer)
            points, dims = prompt_format.trajectory.points, prompt_format.trajectory.dims
            if waypoints is None or waypoints.shape != (points, dims):
                raise InputError(
                    f"A {prompt_format.name} answer must have {points} points of {dims} numbers, got "
                    f"{sample.answer[:80]!r}"
                )
    if prompt_format is PROMPT_FORMATS["roadwork"] and not sample.future_images and not sample.task:
        return dataclasses.replace(sample, future_images=_get_future_paths(str(sample.images[-1])))
    return sample


def _get_future_paths(image: str) -> list[str]:
    match = _NUMBERED_PATH.fullmatch(image)
    if not match or os.path.basename(os.path.dirname(image)) != "images_dense":
        return []
    start, number, suffix = match.groups()
    return [f"{start}{int(number) + offset:0{len(number)}}{suffix}" for offset in _ROADWORK_FRAME_OFFSETS]
