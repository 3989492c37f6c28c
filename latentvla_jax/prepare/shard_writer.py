"""The output directory of `prepare`: writes shards, the test file and their markers, and detects split overlap."""

import collections
import dataclasses
import itertools
import json
import os
import re
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from typing import Any, NamedTuple

from array_record.python.array_record_module import ArrayRecordWriter
from etils import epath

from latentvla_jax.data.images import read_pixels
from latentvla_jax.data.plausibility import check_sample
from latentvla_jax.data.readers.dataset import Dataset, Part
from latentvla_jax.data.records import WRITER_OPTIONS, compute_probe_digest, serialize_sample
from latentvla_jax.data.rows import scene_to_json, to_row
from latentvla_jax.data.sample import ImageInput, Sample, select_views
from latentvla_jax.prepare.frames import (
    FutureFrameEncoder,
    embed_images,
    encode_future_frames,
    encode_image,
    is_image_available,
    rescale_cameras,
)
from latentvla_jax.prepare.reasoning_labels import ReasoningLabels
from latentvla_jax.prepare.source_digest import SourceHasher
from latentvla_jax.prepare.teachers import TeacherArraySource
from latentvla_jax.tokenization.prompts import remove_history_brackets
from latentvla_jax.utils.cache import compute_digest, compute_json_digest, create_hasher
from latentvla_jax.utils.errors import InputError, add_error_context
from latentvla_jax.utils.files import (
    check_writable,
    glob_paths,
    open_atomic_path,
    read_json,
    resolve_path,
    wrap_parse_errors,
    write_atomically,
)

OUTPUT_MARKER = "prepare.json"
TEST_FILE = "test.jsonl"
SHARD_NAME = "shard-{}.array_record"
SHARD_COUNT_KEYS = ("records", "without_future", "without_reasoning", "own_labels")
SAMPLE_REQUIREMENT = "a sample needs 1.5 s of history and 4 s of future in its log"

_MARKER_CONTENT = b'{"version": 1}'  # The version of the completion markers' format.
_TOKENIZER_BATCH_SIZE = 32  # Number of samples whose future frames are tokenized together.
_ESTIMATE_PART_COUNT = 16
_SAVED_FRAME_NAME = re.compile(rb"frames/[0-9a-f]{24}\.png")  # An in-memory image of a test row.


def list_output_entries(directory: str | os.PathLike) -> list[str]:
    """Returns the names of the non-hidden entries of `directory`. Raises InputError if it is not writable."""
    with add_error_context("--output"):
        check_writable(directory)
    return [path.name for path in glob_paths(directory, "*")]


class OutputDirectory:
    """The output directory, which several hosts may share. All its files are written atomically."""

    def __init__(self, directory: str | os.PathLike) -> None:
        self.path = resolve_path(directory)

    def check_usable(self) -> None:
        """Raises InputError unless the directory is writable, and empty or created by `prepare`. Creates no files."""
        marker = self.path / OUTPUT_MARKER
        if (names := list_output_entries(self.path)) and not (
            marker.exists() and marker.read_bytes() == _MARKER_CONTENT
        ):
            raise InputError(f"{self.path} contains other files, such as {min(names)}. Choose a new --output.")

    def write_marker(self) -> None:
        """Marks the directory as an output of `prepare`."""
        self.check_usable()
        if not (self.path / OUTPUT_MARKER).exists():
            write_atomically(self.path / OUTPUT_MARKER, _MARKER_CONTENT)

    def delete_temporary_files(self, name: str) -> None:
        """Deletes the temporary files of `name` that a killed process left."""
        for path in glob_paths(self.path, f".{name}.*"):
            path.unlink(missing_ok=True)

    def list_saved_frames(self) -> set[str]:
        """Returns the names of the images that were saved for the rows of the test file."""
        if not (self.path / TEST_FILE).exists():
            return set()
        with (self.path / TEST_FILE).open("rb") as file:
            return {name.decode() for line in file for name in _SAVED_FRAME_NAME.findall(line)}

    def get_completion_marker_path(self, name: str) -> epath.Path:
        """Returns the path of the completion marker of `name`, which lists that file's inputs."""
        return self.path / "receipts" / f"{name}.json"


def write_json_atomically(path: epath.Path, value: Any) -> None:
    write_atomically(path, json.dumps(value, indent=1))


def compute_frame_id(sample: Sample) -> str:
    """Returns an id that is equal for samples of one frame.

    It prefers the image path, as question tokens are only indices.
    """
    name = (
        os.fspath(resolve_path(sample.front_image))
        if isinstance(sample.front_image, str | os.PathLike)
        else sample.token
    )
    return name and compute_digest(ascii(name))[:16]


def check_shared_logs(train: Dataset, test: Dataset) -> None:
    """Raises InputError if a log in both `train` and `test` has a frame in both. Parts without `log` are skipped."""
    train_parts = {part.log: part for part in train.parts if part.log}
    for part in (part for part in test.parts if part.log in train_parts):
        test_frames = set(map(compute_frame_id, part.read_samples())) - {""}
        for sample in (
            sample for sample in train_parts[part.log].read_samples() if compute_frame_id(sample) in test_frames
        ):
            raise _make_leakage_error(f"Frames of --test_split, such as {sample.source_location}, are")


def count_shared_frames(output: OutputDirectory, allowed: bool, test_frames: set[str] | None = None) -> int | None:
    """Returns how many of `test_frames` (default: the test file's) are in the completed shards.

    Raises InputError if any is, unless `allowed`. Returns None for version 1 records, whose markers list no frames.
    """
    test_frames = _read_frame_ids(output.get_completion_marker_path(TEST_FILE)) if test_frames is None else test_frames
    pattern = output.get_completion_marker_path(SHARD_NAME.format("*"))
    shard_frames = [_read_frame_ids(marker_path) for marker_path in glob_paths(pattern.parent, pattern.name)]
    if test_frames is None:
        return None
    shared = len(set().union(*(test_frames & frames for frames in shard_frames if frames)))
    if shared and not allowed:
        raise _make_leakage_error(f"{shared:,} of the {len(test_frames):,} frames of --test_split are")
    return None if None in shard_frames else shared


def _read_frame_ids(marker_path: os.PathLike) -> set[str] | None:
    with wrap_parse_errors(marker_path):
        frames = read_json(marker_path).get("frames")
        return None if frames is None else set(frames)


def _make_leakage_error(subject: str) -> InputError:
    return InputError(
        f"{subject} in --split too, so scores would not be of unseen scenes. "
        "Choose other splits, or pass --allow_shared_frames."
    )


class FormattedPart(NamedTuple):
    """The lines of the test file for one part, and the frame id of each."""

    lines: list[str]
    frame_ids: list[str]
    source_digest: str


@dataclasses.dataclass(frozen=True)
class ShardWriter:
    """The state that worker threads share. Workers cancel at their next batch once `stop_event` is set.

    Each output file has a completion marker in receipts/, whose "plan" key stores the inputs and flags that determined
    the file's content, and whose "source_digest" covers its samples and their files.
    """

    output: OutputDirectory
    frame_encoder: FutureFrameEncoder | None
    labels: ReasoningLabels | None
    all_cameras: bool
    bare_history: bool
    allow_missing_future: bool
    allow_shared_frames: bool
    record_inputs: dict[str, Any]
    test_inputs: dict[str, Any]
    record_revision: int
    test_revision: int
    views: Sequence[str]
    teachers: TeacherArraySource | None
    workers: int
    stop_event: threading.Event = dataclasses.field(default_factory=threading.Event)

    def get_inputs(self, name: str) -> dict[str, Any]:
        return self.test_inputs if name == TEST_FILE else self.record_inputs

    def get_revision(self, name: str) -> int:
        return self.test_revision if name == TEST_FILE else self.record_revision

    def run_tasks[T](self, tasks: Sequence[Callable[[], T]]) -> Iterator[T]:
        """Yields the results of `tasks` in order. The first error or interrupt cancels the remaining tasks."""

        def run_task(task: Callable[[], T]) -> Any:
            try:
                return None if self.stop_event.is_set() else task()
            except CancelledError:
                return None  # The failed task raises the original error.
            except BaseException:
                self.stop_event.set()
                raise

        with ThreadPoolExecutor(self.workers) as pool:
            try:
                for result in pool.map(run_task, tasks):
                    if not self.stop_event.is_set():
                        yield result
            except BaseException:
                self.stop_event.set()
                raise

    def scan_part(self, name: str, part: Part) -> tuple[str, set[str]]:
        """Returns the source digest and the frame ids of `part` in the file `name`, without decoding its files."""
        hasher = self._create_source_hasher(name)
        frames = {compute_frame_id(sample) for batch in self._read_batches(part, hasher) for sample in batch}
        return hasher.compute_digest(), frames

    def write_shard(self, name: str, parts: Sequence[Part], on_part_done: Callable[[], Any]) -> None:
        """Writes `parts` to the shard `name`, then writes its completion marker."""
        counts = collections.Counter(dict.fromkeys(SHARD_COUNT_KEYS, 0))
        digest = create_hasher()
        label_matches: dict[str, str] = {}
        log_times: list[tuple[str, float]] = []
        tokens, frames, part_digests = [], set(), []
        self.output.delete_temporary_files(name)
        with open_atomic_path(self.output.path / name) as path:
            try:
                writer = ArrayRecordWriter(os.fspath(path), WRITER_OPTIONS)
                try:
                    for part in parts:
                        hasher = self._create_source_hasher(name)
                        for sample, record in self._pack_records(part, hasher, counts, label_matches):
                            for content in record:
                                writer.write(content)
                                digest.update(content)
                            tokens.append(sample.token)
                            frames.add(compute_frame_id(sample))
                            log_times.append((sample.log, float(sample.time)))
                        part_digests.append(hasher.compute_digest())
                        on_part_done()
                finally:
                    writer.close()
            except RuntimeError as error:
                if type(error) is not RuntimeError:  # A subclass comes from the accelerator, not from the writer.
                    raise
                raise OSError(f"Cannot write {self.output.path / name}: {error}") from error
            size, probe_digest = path.stat().st_size, compute_probe_digest(path)
        # The flag does not affect a shard in which no future frame is missing.
        inputs = self.record_inputs | ({"--allow_missing_future": True} if counts.pop("missing_future", 0) else {})
        logs = [
            (log, [time for _, time in group])
            for log, group in itertools.groupby(log_times, lambda log_time: log_time[0])
        ]
        entry = {"name": name, "size": size, "sha256": digest.hexdigest(), **counts, "logs": logs, "tokens": tokens}
        entry["probe_sha256"] = probe_digest
        self._write_marker(name, part_digests, frames, {"plan": inputs, "labels": label_matches, "entry": entry})

    def write_test_file(self, parts: Iterable[FormattedPart], label_matches: dict[str, str]) -> None:
        """Streams `parts` to the test file, because nuScenes rows with tracks take gigabytes."""
        frames, part_digests = set(), []
        self.output.delete_temporary_files(TEST_FILE)
        previous_images = self.output.list_saved_frames()
        with open_atomic_path(self.output.path / TEST_FILE) as path, path.open("wb") as file:
            for part in parts:
                part_digests.append(part.source_digest)
                frames.update(part.frame_ids)
                file.writelines(line.encode() for line in part.lines)
            if not frames:
                raise InputError(f"The test split has no samples: {SAMPLE_REQUIREMENT}.")
            count_shared_frames(self.output, self.allow_shared_frames, frames)
            file.flush()
            # Deleted first, so that a kill cannot leave a stale file with the new marker.
            (self.output.path / TEST_FILE).unlink(missing_ok=True)
            fields = {"plan": self.test_inputs, "labels": dict(sorted(label_matches.items()))}
            self._write_marker(TEST_FILE, part_digests, frames, fields)
        for name in previous_images and previous_images - self.output.list_saved_frames():
            (self.output.path / name).unlink(missing_ok=True)

    def format_test_rows(self, part: Part, label_matches: dict[str, str], include_scenes: bool) -> FormattedPart:
        """Returns the lines of the test file for the samples of `part`."""
        frame_ids, lines, shapes, hasher = [], [], [], self._create_source_hasher(TEST_FILE)
        image_key: tuple | None = None
        for sample in (
            self._apply_label(sample, label_matches) for batch in self._read_batches(part, hasher) for sample in batch
        ):
            with add_error_context(sample.source_location):
                previous_key, image_key = image_key, _get_image_key(sample)
                if not image_key or image_key != previous_key:
                    shapes = [read_pixels(image).shape for image in sample.images]
                future = sample.future_images if all(map(is_image_available, sample.future_images)) else ()
                paths = [[self._resolve_image_path(image) for image in group] for group in (sample.images, future)]
                scene = {"scene": scene_to_json(sample.scene)} if include_scenes and sample.scene else {}
                row = to_row(rescale_cameras(sample, shapes), *paths) | scene
                frame_ids.append(compute_frame_id(sample))
                lines.append(json.dumps(row) + "\n")
        return FormattedPart(lines, frame_ids, hasher.compute_digest())

    def estimate_teacher_bytes(self, dataset: Dataset) -> int:
        """Estimates the size of all teacher arrays: the first sample's size times an extrapolated sample count."""
        parts = dataset.parts[:: -(-len(dataset.parts) // _ESTIMATE_PART_COUNT)]
        opened = [samples for part in parts if len(samples := part.read_samples())]
        if not opened or not self.teachers:
            return 0
        with add_error_context((first := self._select_views(opened[0][0])).source_location):
            bytes_per_sample = sum(array.nbytes for array in self.teachers(first).values())
        stored = sum(
            len(set(map(_get_image_key, samples))) if _get_image_key(first) else len(samples) for samples in opened
        )
        return bytes_per_sample * (dataset.listed_token_count or round(stored * len(dataset.parts) / len(parts)))

    def _write_marker(self, name: str, part_digests: list[str], frames: set[str], fields: dict[str, Any]) -> None:
        marker = fields | {
            "frames": sorted(frames - {""}),
            "source_digest": compute_json_digest(part_digests),
            "revision": self.get_revision(name),
        }
        write_json_atomically(self.output.get_completion_marker_path(name), marker)

    def _create_source_hasher(self, name: str) -> SourceHasher:
        return SourceHasher(_list_test_row_sources if name == TEST_FILE else self._list_record_sources)

    def _list_record_sources(self, sample: Sample) -> list[ImageInput]:
        return [
            *sample.images,
            *(sample.views.values() if self.all_cameras else ()),
            *(sample.future_images if self.frame_encoder else ()),
            *(self.teachers.list_source_files(sample) if self.teachers else ()),
            sample.future().encode(errors="backslashreplace"),
        ]

    def _pack_records(
        self, part: Part, hasher: SourceHasher, counts: collections.Counter, label_matches: dict[str, str]
    ) -> Iterator[tuple[Sample, tuple]]:
        """Yields (original sample, packed record) for each sample of `part`."""
        image_key: tuple | None = None
        owner: Sample | None = None  # The most recent sample that stores its images.
        owner_offset = 0
        for batch in self._read_batches(part, hasher):
            stored = []
            for sample in batch:  # Read the images first: their errors identify a wrong --root best.
                with add_error_context(sample.source_location):
                    previous_key, image_key = (
                        image_key,
                        _get_image_key(sample) and (_get_image_key(sample), self._find_teacher_files(sample)),
                    )
                    owner_offset = owner_offset + 1 if image_key and image_key == previous_key else 0
                    stored.append(
                        (self._to_stored_sample(sample, label_matches, owner if owner_offset else None), owner_offset)
                    )
                    owner = owner if owner_offset else stored[-1][0]
            futures = encode_future_frames(batch, self.frame_encoder, self.allow_missing_future)
            counts["own_labels"] += sum(
                bool(self.labels and self.labels.find_label(sample, label_matches)) for sample in batch
            )
            if self.frame_encoder:
                counts["missing_future"] += sum(
                    bool(s.future_images) and not f for s, f in zip(batch, futures, strict=True)
                )
            for source, (sample, record_offset), future in zip(batch, stored, futures, strict=True):
                counts.update(records=1)
                if not sample.task:
                    counts.update(without_future=not future, without_reasoning=not sample.reasoning)
                if self.stop_event.is_set():  # Teacher models make a batch slow, so check per sample.
                    raise CancelledError
                with add_error_context(sample.source_location):
                    if self.teachers and not record_offset:
                        sample = dataclasses.replace(sample, teachers={**sample.teachers, **self.teachers(source)})
                    yield source, serialize_sample(sample, future, record_offset)

    def _find_teacher_files(self, sample: Sample) -> dict[str, Any]:
        return self.teachers.find_files(sample) if self.teachers else {}

    def _read_batches(self, part: Part, hasher: SourceHasher) -> Iterator[list[Sample]]:
        """Yields the validated samples of `part`, after adding them to `hasher`."""
        samples = part.read_samples()
        for start in range(0, len(samples), _TOKENIZER_BATCH_SIZE):
            if self.stop_event.is_set():
                raise CancelledError
            indices = range(start, min(start + _TOKENIZER_BATCH_SIZE, len(samples)))
            batch = [self._select_views(samples[index]) for index in indices]
            for sample in batch:
                with add_error_context(sample.source_location):
                    check_sample(sample)
                    hasher.add_sample(sample)
            yield batch

    def _select_views(self, sample: Sample) -> Sample:
        with add_error_context(sample.source_location):
            return select_views(sample, self.views) if self.views else sample

    def _to_stored_sample(self, sample: Sample, label_matches: dict[str, str], owner: Sample | None) -> Sample:
        """Returns `sample` as a record stores it. If `owner` is set, the sample reuses its images and cameras."""
        if not sample.images or not (sample.answer or sample.scene):  # A scene without an answer supervises detection.
            raise InputError("A training sample needs an image and an answer.")
        prompt = remove_history_brackets(sample.prompt) if self.bare_history else sample.prompt
        sample = dataclasses.replace(self._apply_label(sample, label_matches), prompt=prompt, future_images=())
        if owner:
            return dataclasses.replace(sample, camera=owner.camera, cameras=owner.cameras)
        return embed_images(sample, self.all_cameras)

    def _apply_label(self, sample: Sample, label_matches: dict[str, str]) -> Sample:
        label = self.labels and self.labels.find_label(sample, label_matches)
        return dataclasses.replace(sample, reasoning=label) if label else sample

    def _resolve_image_path(self, image: ImageInput) -> str:
        """Returns the path of `image` for a test row. An in-memory image is first saved to the output directory."""
        if isinstance(image, str | os.PathLike):
            return os.fspath(resolve_path(image))
        content = encode_image(read_pixels(image))[0]
        name = f"frames/{compute_digest(content)[:24]}.png"
        write_atomically(self.output.path / name, content)
        return os.fspath(self.output.path / name)


def _list_test_row_sources(sample: Sample) -> list[ImageInput]:
    """Returns the images of `sample`, and the paths that its row stores as bytes."""
    images = [*sample.images, *sample.future_images]
    return images + [os.fsencode(resolve_path(image)) for image in images if isinstance(image, str | os.PathLike)]


def _get_image_key(sample: Sample) -> tuple | None:
    """Returns a key that is equal for questions with the same files and cameras, or None if images are not shared."""
    files = (*sample.images, *sample.views.values())
    if not sample.task or sample.teachers or sample.future_images or sample.clip:
        return None
    calibration = json.dumps([camera and camera.to_json() for camera in (sample.camera, *sample.cameras)])
    return (*files, *sample.views, calibration) if all(isinstance(file, str | os.PathLike) for file in files) else None
