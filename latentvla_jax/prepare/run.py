"""`prepare`: distributes a dataset's shards over hosts and threads, then writes the manifest."""

import contextlib
import functools
import logging
import os
import shutil
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
import safetensors.numpy
from tqdm import tqdm

from latentvla_jax.data.readers.dataset import Dataset, Part
from latentvla_jax.data.records import MANIFEST_FILE, RECORD_ASSETS_FILE, RECORD_FORMAT_VERSION
from latentvla_jax.prepare.frames import load_future_frame_encoder
from latentvla_jax.prepare.reasoning_labels import ReasoningLabels
from latentvla_jax.prepare.resume import OutputVerifier
from latentvla_jax.prepare.shard_writer import (
    SAMPLE_REQUIREMENT,
    SHARD_COUNT_KEYS,
    SHARD_NAME,
    TEST_FILE,
    OutputDirectory,
    ShardWriter,
    check_shared_logs,
    count_shared_frames,
    write_json_atomically,
)
from latentvla_jax.prepare.teachers import TeacherArraySource, TeacherOptions
from latentvla_jax.utils.arguments import check_instance, check_items
from latentvla_jax.utils.cache import compute_json_digest
from latentvla_jax.utils.errors import InputError
from latentvla_jax.utils.files import is_remote_path, write_atomically
from latentvla_jax.utils.parallel import get_cpu_count
from latentvla_jax.utils.type_checks import validate_value

log = logging.getLogger(__name__)

MAX_SHARDS = 256  # Few enough to keep open while training, and enough that an interruption loses little.

_POLL_SECONDS = 1.0
_BUFFERED_PARTS = 4  # Maximum number of test parts buffered in memory per worker.


def prepare(
    output: str | os.PathLike,
    train: Dataset | None = None,
    test: Dataset | None = None,
    *,
    frame_tokenizer: str | None = None,
    reasoning: str | os.PathLike | None = None,
    all_cameras: bool = False,
    views: Sequence[str] = (),
    teachers: TeacherOptions | None = None,
    bare_history: bool = False,
    allow_missing_future: bool = False,
    allow_shared_frames: bool = False,
    workers: int | None = None,
    host_index: int = 0,
    num_hosts: int = 1,
    wait: bool = False,
) -> dict[str, Any]:
    """Writes `train` as records and `test` as test.jsonl, and returns the counts.

    Of an earlier call's files, only those that are missing, corrupt or stale are written.

    The options are the command's flags, which docs/datasets.md explains. The records do not depend on `workers`, on the
    hosts or on interruptions. With `wait`, each host returns only after all hosts have finished.
    """
    check_instance("output", output, str | os.PathLike, "a path")
    for name, path in {"frame_tokenizer": frame_tokenizer, "reasoning": reasoning}.items():
        check_instance(name, path, str | os.PathLike | None, "a string or a path")
    for name, dataset in {"train": train, "test": test}.items():
        check_instance(name, dataset, Dataset | None, "a Dataset")
    check_instance("teachers", teachers, TeacherOptions | None, "a TeacherOptions")
    check_items("views", views, str, "a camera name")
    switches = {
        "all_cameras": all_cameras,
        "bare_history": bare_history,
        "allow_missing_future": allow_missing_future,
        "allow_shared_frames": allow_shared_frames,
    }
    for name, switch in (switches | {"wait": wait}).items():
        check_instance(name, switch, bool, "True or False")
    workers = validate_value("workers", workers, int | None)
    host_index, num_hosts = validate_value("host_index", host_index, int), validate_value("num_hosts", num_hosts, int)
    frame_tokenizer = frame_tokenizer and os.fspath(frame_tokenizer)
    if not 0 <= host_index < num_hosts:
        raise InputError(f"--host_index should be from 0 to below --num_hosts, {num_hosts}, not {host_index}.")
    if workers is not None and not 0 < workers <= MAX_SHARDS:
        raise InputError(f"--workers should be from 1 to {MAX_SHARDS}, not {workers}.")
    if not (train or test) or not all(dataset.parts for dataset in (train, test) if dataset):
        raise InputError("Nothing to prepare: pass a non-empty --split or --test_split.")
    if teachers and not train:
        raise InputError("Teacher arrays are stored in records, so they require --split.")
    (output_directory := OutputDirectory(output)).check_usable()
    if train and test and not allow_shared_frames:
        check_shared_logs(train, test)
    labels = ReasoningLabels(reasoning) if reasoning else None
    teacher_source = TeacherArraySource(teachers) if teachers else None
    frame_encoder = load_future_frame_encoder(frame_tokenizer, train) if train else None
    shared_inputs = {"--reasoning": labels and labels.digest, "--views": list(views) or None}
    flags = {
        "--frame_tokenizer": frame_encoder and frame_encoder.name,
        "--all_cameras": all_cameras,
        "--bare_history": bare_history,
    }
    record_inputs = (
        {
            "--split": _compute_dataset_digest(train),
            **train.inputs,
            **shared_inputs,
            **flags,
            **(teacher_source.inputs if teacher_source else {}),
        }
        if train
        else {}
    )
    test_inputs = {"--test_split": _compute_dataset_digest(test), **test.inputs, **shared_inputs} if test else {}
    writer = ShardWriter(
        output_directory,
        frame_encoder,
        labels,
        record_inputs=record_inputs,
        test_inputs=test_inputs,
        record_revision=train.revision if train else 0,
        test_revision=test.revision if test else 0,
        views=views,
        teachers=teacher_source,
        workers=workers or min(get_cpu_count(), 16),
        all_cameras=all_cameras,
        bare_history=bare_history,
        allow_missing_future=allow_missing_future,
        allow_shared_frames=allow_shared_frames,
    )
    writer.output.write_marker()
    shards, test_files = _assign_shards(train.parts) if train else {}, {TEST_FILE: test.parts} if test else {}
    verifier = OutputVerifier(writer, shards | test_files, fits_codebook=frame_tokenizer == "codebook")
    for name in [*(map(_format_shard_name, range(MAX_SHARDS)) if train else ()), *test_files]:
        verifier.read_marker(name)  # Raises before any work if an existing file was made from other inputs.

    summary: dict[str, Any] = {"output": str(writer.output.path), "finished": True}
    if train and teacher_source:
        _log_teacher_size(writer.estimate_teacher_bytes(train), writer.output.path)

    def count_pending_files() -> int:
        """Returns a lower bound of the files to write, or 0. Writes the manifest as soon as all shards are current."""
        # Comparing other hosts' shards with their sources is slow, so it is postponed until all of them exist.
        pending = sum(not verifier.read_marker(name) for name in shards) or sum(
            not is_current
            for is_current in writer.run_tasks([functools.partial(verifier.is_current, name) for name in shards])
        )
        if train and not pending and "records" not in summary:
            summary.update(_write_manifest(writer, verifier, train, list(shards)))
        return pending or sum(not verifier.is_current(name) for name in test_files)

    _write_shards(writer, verifier, {name: shards[name] for name in list(shards)[host_index::num_hosts]})
    if count_pending_files() and test and host_index == num_hosts - 1 and not verifier.is_current(TEST_FILE):
        _write_test_file(writer, test)
        verifier.mark_written(TEST_FILE)
    while pending_count := count_pending_files():
        if not wait:
            log.info(
                "This host is done. The last host to finish writes the manifest; %d or more files remain", pending_count
            )
            return summary | {"finished": False}
        time.sleep(_POLL_SECONDS)
    if test:
        with (test_file := writer.output.path / TEST_FILE).open("rb") as rows:
            summary |= {"test_set_path": str(test_file), "test_rows": _check_listed_count(sum(1 for _ in rows), test)}
    if all(
        path.exists()
        for path in (
            output_directory.path / MANIFEST_FILE,
            output_directory.path / TEST_FILE,
            output_directory.get_completion_marker_path(TEST_FILE),
        )
    ):
        # Counted again, because shards may be newer than the test file.
        summary["shared_frames"] = count_shared_frames(output_directory, allow_shared_frames)
        if summary["shared_frames"] is None:
            log.warning("These records do not list their frames, so the test rows could not be checked against them")
    if labels:
        if unused := labels.list_unused():
            log.warning("%d labels of --reasoning match no sample, such as %s", len(unused), ", ".join(unused[:3]))
        summary["unused_labels"] = len(unused)
    return summary


def _log_teacher_size(size: int, directory: os.PathLike) -> None:
    free = (
        ""
        if is_remote_path(directory)
        else f", where {tqdm.format_sizeof(shutil.disk_usage(directory).free, 'B')} are free"
    )
    log.info(
        "Teacher arrays will take about %s before compression in %s%s. --grid_size and --map_size reduce it",
        *(tqdm.format_sizeof(size, "B"), directory, free),
    )


def _compute_dataset_digest(dataset: Dataset) -> str:
    return compute_json_digest([part.name for part in dataset.parts])


def _assign_shards(parts: Sequence[Part]) -> dict[str, Sequence[Part]]:
    groups = np.array_split(np.arange(len(parts)), min(len(parts), MAX_SHARDS))
    return {_format_shard_name(index): parts[group[0] : group[-1] + 1] for index, group in enumerate(groups)}


def _format_shard_name(index: int) -> str:
    return SHARD_NAME.format(f"{index:03}")


def _write_shards(writer: ShardWriter, verifier: OutputVerifier, shards: dict[str, Sequence[Part]]) -> None:
    """Writes each of `shards` that is not up to date."""

    def update_shard(name: str) -> None:
        if verifier.is_current(name):
            bar.update(len(shards[name]))
        else:
            writer.write_shard(name, shards[name], bar.update)
            verifier.mark_written(name)

    if shards:
        with tqdm(desc="Records", total=sum(map(len, shards.values())), unit="part") as bar:
            list(writer.run_tasks([functools.partial(update_shard, name) for name in shards]))


def _write_test_file(writer: ShardWriter, test: Dataset) -> None:
    label_matches: dict[str, str] = {}
    tasks = [
        functools.partial(writer.format_test_rows, part, label_matches, test.test_rows_include_scenes)
        for part in test.parts
    ]
    step = _BUFFERED_PARTS * writer.workers
    parts = (part for start in range(0, len(tasks), step) for part in writer.run_tasks(tasks[start : start + step]))
    with contextlib.closing(parts):
        writer.write_test_file(tqdm(parts, "Test rows", len(tasks), unit="part"), label_matches)


def _write_manifest(
    writer: ShardWriter, verifier: OutputVerifier, train: Dataset, names: Sequence[str]
) -> dict[str, Any]:
    entries = [marker["entry"] for marker in map(verifier.read_marker, names) if marker]
    if len(entries) < len(names):
        raise InputError(f"Shards were deleted from {writer.output.path} during the run. Run the command again.")
    counts = {key: sum(entry[key] for entry in entries) for key in SHARD_COUNT_KEYS}
    if not _check_listed_count(counts["records"], train):
        raise InputError(f"The split has no samples: {SAMPLE_REQUIREMENT}.")
    tokenizer_disabled = train.needs_tokenizer and not writer.frame_encoder  # By --frame_tokenizer=none.
    for field in ("reasoning",) if tokenizer_disabled else ("future", "reasoning"):
        if missing_count := counts[f"without_{field}"]:
            log.warning(
                "%d of %d records have no %s, and add nothing to its loss", missing_count, counts["records"], field
            )
    if writer.frame_encoder and writer.frame_encoder.assets:
        write_atomically(writer.output.path / RECORD_ASSETS_FILE, safetensors.numpy.save(writer.frame_encoder.assets))
    tokenizer = writer.frame_encoder.name if writer.frame_encoder else ""
    write_json_atomically(
        writer.output.path / MANIFEST_FILE,
        {"version": RECORD_FORMAT_VERSION, "frame_tokenizer": tokenizer, "shards": entries},
    )
    return counts | {"shards": len(entries), "bytes": sum(entry["size"] for entry in entries)}


def _check_listed_count(sample_count: int, dataset: Dataset) -> int:
    if dataset.listed_token_count not in (None, sample_count):
        log.warning(
            "The split lists %d tokens, but %d of them are scenes in these logs",
            dataset.listed_token_count,
            sample_count,
        )
    return sample_count
