"""Determines which files of an output directory are up to date, so that a rerun of `prepare` writes only the others."""

import functools
import logging
from collections.abc import Mapping, Sequence
from typing import Any

from latentvla_jax.data.readers.dataset import Part
from latentvla_jax.data.records import compute_shard_digest
from latentvla_jax.prepare.shard_writer import TEST_FILE, ShardWriter
from latentvla_jax.utils.cache import compute_json_digest
from latentvla_jax.utils.errors import InputError
from latentvla_jax.utils.files import get_file_stat, read_json, wrap_parse_errors

log = logging.getLogger(__name__)


class OutputVerifier:
    """Compares the output files with their completion markers, and the markers with the current inputs.

    A file that was made with other flags or another split is an error. A file that is corrupt, or whose samples or
    source files have changed, is stale.

    Args:
        parts: the parts of each output file, by its name.
        fits_codebook: whether the frame codebook is fitted to the dataset, so that it changes with the frames.
    """

    def __init__(self, writer: ShardWriter, parts: Mapping[str, Sequence[Part]], fits_codebook: bool) -> None:
        self._writer, self._parts, self._fits_codebook = writer, parts, fits_codebook
        self._initial_marker_stats = {name: self._get_marker_stat(name) for name in parts}
        self._is_current: dict[str, bool] = {}
        self._scans: dict[str, tuple[str, set[str]]] = {}

    def read_marker(self, name: str) -> dict[str, Any] | None:
        """Returns the completion marker of file `name`, or None if the file is incomplete or its inputs are outdated.

        Raises InputError if any host or run made the file with other flags or another split.
        """
        if not (marker := self._load_marker(name)):
            return None
        inputs = self._writer.get_inputs(name)
        with wrap_parse_errors(self._writer.output.get_completion_marker_path(name)):
            if "--allow_missing_future" in marker["plan"]:
                inputs = inputs | {"--allow_missing_future": self._writer.allow_missing_future}
            changed = [key for key in marker["plan"] | inputs if inputs.get(key) != marker["plan"].get(key)]
        if not changed:
            return marker
        if name in self._parts and (self._is_revised(name, marker, changed) or self._is_refitted(marker, changed)):
            return None
        remedy = (
            "Delete the file to regenerate it" if name == TEST_FILE else "Use the same inputs and flags to continue"
        )
        raise InputError(
            f"{self._writer.output.path / name} was made with a different {' and '.join(changed)}. "
            f"{remedy}, or choose a new --output."
        )

    def is_current(self, name: str) -> bool:
        """Returns whether file `name` is up to date. A file from an earlier run is compared with its sources, once."""
        was_rewritten = self._get_marker_stat(name) != self._initial_marker_stats[name]
        if not (marker := self.read_marker(name)):
            return False
        if not was_rewritten:
            if name not in self._is_current:
                self._is_current[name] = self._verify_file(name, marker)
            if not self._is_current[name]:
                return False
        if self._writer.labels:
            with wrap_parse_errors(self._writer.output.get_completion_marker_path(name)):
                matches = dict(marker["labels"])
            self._writer.labels.record_matches(matches)
        return True

    def mark_written(self, name: str) -> None:
        """Records that this process wrote `name`, which a coarse modification time might not show."""
        self._is_current[name] = True

    def _get_marker_stat(self, name: str) -> tuple[int, float] | None:
        return get_file_stat(self._writer.output.get_completion_marker_path(name))

    def _load_marker(self, name: str) -> dict[str, Any] | None:
        path, marker_path = self._writer.output.path / name, self._writer.output.get_completion_marker_path(name)
        if not get_file_stat(path):
            return None
        if not marker_path.exists():
            if name == TEST_FILE:
                raise InputError(f"{path} was not written by `prepare`. Move it, or choose a new --output.")
            return None
        with wrap_parse_errors(marker_path):
            return dict(read_json(marker_path))

    def _verify_file(self, name: str, marker: dict[str, Any]) -> bool:
        if "source_digest" not in marker:
            reason = "was written by an earlier release, which did not record its sources"
        elif name != TEST_FILE and not self._is_shard_intact(name, marker):
            reason = "is corrupt, or was replaced"
        elif marker["source_digest"] != self._scan_sources(name)[0]:
            reason = "has samples or source files that have changed"
        else:
            return True
        log.info("%s %s, so it must be rewritten", name, reason)
        return False

    def _is_shard_intact(self, name: str, marker: dict[str, Any]) -> bool:
        with wrap_parse_errors(self._writer.output.get_completion_marker_path(name)):
            size, digest = marker["entry"]["size"], marker["entry"]["sha256"]
        path = self._writer.output.path / name
        try:
            return (get_file_stat(path) or (None,))[0] == size and compute_shard_digest(path) == digest
        except InputError:
            return False

    def _scan_sources(self, name: str) -> tuple[str, set[str]]:
        """Returns the source digest and the frame ids that file `name` would have if it were written now."""
        if name not in self._scans:
            tasks = [functools.partial(self._writer.scan_part, name, part) for part in self._parts[name]]
            # Each shard is scanned by one worker, and the test file by all of them.
            scans = list(self._writer.run_tasks(tasks)) if name == TEST_FILE else [task() for task in tasks]
            frames = {frame for _, part_frames in scans for frame in part_frames}
            self._scans[name] = compute_json_digest([digest for digest, _ in scans]), frames - {""}
        return self._scans[name]

    def _is_revised(self, name: str, marker: dict[str, Any], changed: list[str]) -> bool:
        """Returns whether the split's digest differs only because an earlier revision of the reader read its frames."""
        return (
            changed in (["--split"], ["--test_split"])
            and marker.get("revision", 0) != self._writer.get_revision(name)
            and marker.get("frames") == sorted(self._scan_sources(name)[1])
        )

    def _is_refitted(self, marker: dict[str, Any], changed: list[str]) -> bool:
        """Returns whether the codebook differs only because the frames that it is fitted to have changed."""
        had_codebook = str(marker["plan"].get("--frame_tokenizer")).startswith("codebook:")
        return self._fits_codebook and had_codebook and changed == ["--frame_tokenizer"] and self._has_changed_sources

    @functools.cached_property
    def _has_changed_sources(self) -> bool:
        """Whether any shard's sources have changed, or a shard was already rewritten with the current codebook."""
        markers = {name: marker for name in self._parts if name != TEST_FILE and (marker := self._load_marker(name))}
        codebook = self._writer.record_inputs["--frame_tokenizer"]
        return any(marker["plan"].get("--frame_tokenizer") == codebook for marker in markers.values()) or any(
            marker.get("source_digest") != self._scan_sources(name)[0] for name, marker in markers.items()
        )
