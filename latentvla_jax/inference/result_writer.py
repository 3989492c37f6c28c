"""A result file that survives interruption: rows are appended to a JSONL file, and written as an array at the end."""

import contextlib
import itertools
import json
import os
import pathlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from latentvla_jax.utils.errors import InputError, add_error_context
from latentvla_jax.utils.files import check_writable, is_remote_path, open_atomic_path, wrap_write_errors

PARTIAL_SUFFIX = ".partial.jsonl"

ResultRow = dict[str, Any]


def validate_output_path(output_path: str) -> pathlib.Path:
    """Returns the path, or raises now if it could not be written later. It creates no file."""
    path = pathlib.Path(os.path.expanduser(output_path))
    with add_error_context(f"--output_path {output_path}"):
        if os.path.isdir(path) or output_path.endswith("/"):
            raise InputError("The path is a directory. Pass a .json file.")
        if is_remote_path(output_path) or (os.path.exists(path) and not os.path.isfile(path)):
            raise InputError("The path must be a regular file on this machine.")
        check_writable(path.parent)
    return path


def check_not_same_file(output_path: str, input_path: str, input_flag: str) -> None:
    if os.path.realpath(os.path.expanduser(output_path)) == os.path.realpath(os.path.expanduser(input_path)):
        raise InputError(f"--output_path would overwrite {input_flag}.")


class ResultWriter:
    """Writes result rows, and finds those of an earlier run.

    Attributes:
        rows: the rows by `fingerprint`, so that those of another model, input or flag are never reused.
    """

    def __init__(self, output_path: str) -> None:
        self.output_path = validate_output_path(output_path)
        self.partial_path = self.output_path.with_name(self.output_path.name + PARTIAL_SUFFIX)
        self._read_existing_files()
        self.rows = self._existing_rows[self.output_path] | self._existing_rows[self.partial_path]

    def add_row(self, row: ResultRow) -> None:
        self.rows[row["fingerprint"]] = row
        self.partial_path.parent.mkdir(parents=True, exist_ok=True)
        with wrap_write_errors(self.partial_path), self.partial_path.open("a") as file:
            file.write(json.dumps(row) + "\n")

    def get_backup_paths(self, fingerprints: Sequence[str]) -> dict[pathlib.Path, pathlib.Path]:
        """Maps each existing file that has results other than `fingerprints` to the path that it will be moved to."""
        names = (f"{self.output_path}.{number}" for number in itertools.count(1))
        name = next(name for name in names if not (os.path.lexists(name) or os.path.lexists(name + PARTIAL_SUFFIX)))
        backup_names, current = {self.output_path: name, self.partial_path: name + PARTIAL_SUFFIX}, set(fingerprints)
        return {
            path: pathlib.Path(backup_names[path])
            for path, rows in self._existing_rows.items()
            if rows.keys() - current
        }

    def write_results(self, fingerprints: Sequence[str]) -> list[ResultRow]:
        """Writes and returns the rows of `fingerprints`, and deletes the partial file."""
        rows = [self.rows[fingerprint] for fingerprint in fingerprints]
        with open_atomic_path(self.output_path) as temporary_path, temporary_path.open("w") as file:
            json.dump(rows, file, indent=1)
            file.flush()
            os.fsync(file.fileno())  # The only other copy is about to be deleted.
            self._read_existing_files()  # Another command may have written to them in the meantime.
            for path, backup_path in self.get_backup_paths(fingerprints).items():
                path.rename(backup_path)
        self.partial_path.unlink(missing_ok=True)
        return rows

    def _read_existing_files(self) -> None:
        self._existing_rows = {
            self.output_path: _index_successful_rows(self._read_finished_rows()),
            self.partial_path: _index_successful_rows(self._read_partial_rows()),
        }

    def _read_finished_rows(self) -> list[Any]:
        content = self.output_path.read_bytes().strip() if self.output_path.exists() else b""
        with contextlib.suppress(ValueError, RecursionError):
            rows = json.loads(content or b"[]")
            if isinstance(rows, list) and all(map(_is_result_row, rows)):
                return rows
        raise InputError(
            f"--output_path {self.output_path} contains something other than our results. Pass another file."
        )

    def _read_partial_rows(self) -> Iterator[Any]:
        with contextlib.suppress(FileNotFoundError), self.partial_path.open("rb+") as file:
            line = b"\n"
            for line in file:
                with contextlib.suppress(
                    ValueError, RecursionError
                ):  # A killed process may have left a truncated line.
                    yield json.loads(line)
            if not line.endswith(b"\n"):
                file.write(b"\n")


def _is_result_row(row: Any) -> bool:
    return isinstance(row, dict) and isinstance(row.get("fingerprint"), str)


def _index_successful_rows(rows: Iterable[Any]) -> dict[str, ResultRow]:
    return {row["fingerprint"]: row for row in rows if _is_result_row(row) and "error" not in row}
