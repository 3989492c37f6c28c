"""Random access to a file of JSON rows without loading it: JSON Lines or one JSON array, whatever the extension."""

import array
import codecs
import io
import itertools
import json
import os
import re
import zlib
from collections.abc import Iterator
from typing import IO, Any

from etils import epath

from latentvla_jax.utils.cache import compute_digest
from latentvla_jax.utils.errors import InputError, add_error_context

MAX_ROW_BYTES = 16 << 20
_READ_SIZE = 1 << 20
_WHITESPACE_PATTERN = re.compile(r"[ \t\r\n]*")
_JSON_DECODER = json.JSONDecoder()
_MAX_DEPTH = 64  # Far below the depth at which serializing or printing a row exceeds the recursion limit.
_NESTING_MESSAGE = f"not valid JSON for a row (values are nested more than {_MAX_DEPTH} levels deep)."

_RawRow = tuple[int, int, bytes]  # The 1-based row number, the byte offset and the content.


class RowFile:
    """An index of a row file, with 24 bytes per row: its location, and a checksum that detects file changes."""

    def __init__(self, path: str | os.PathLike) -> None:
        self.path = epath.Path(os.path.expanduser(path))
        self._path_text = str(self.path)
        self._row_numbers, self._offsets = array.array("q"), array.array("q")
        self._sizes, self._checksums = array.array("I"), array.array("I")
        try:
            if not self.path.exists() or self.path.is_dir():
                raise InputError(f"{self.path} is not a file.")
            with self.path.open("rb") as file:
                # Buffered, because a remote file's `readline` has no size limit.
                self._build_index(io.BufferedReader(file))  # type: ignore[type-var]
        except OSError as error:
            raise InputError(f"Cannot read {self.path}: {error}") from error
        if not len(self):
            raise InputError(f"{self.path} has no rows.")

    def _build_index(self, file: IO[bytes]) -> None:
        head = file.read(_READ_SIZE)
        if b"\0" in head[:4096]:
            raise InputError(f"{self.path} is not UTF-8 text. Save it as UTF-8, uncompressed.")
        content = head.removeprefix(codecs.BOM_UTF8).lstrip()
        is_array = content.startswith(b"[")
        self._location_unit = "row" if is_array else "line"
        file.seek(len(head) - len(content) + 1 if is_array else 0)
        iterate_rows = _iterate_array_elements if is_array else _iterate_lines
        for row_number, offset, row in iterate_rows(file, self._path_text):
            self._row_numbers.append(row_number)
            self._offsets.append(offset)
            self._sizes.append(len(row))
            self._checksums.append(zlib.crc32(row))

    def __len__(self) -> int:
        return len(self._offsets)

    @property
    def fingerprint(self) -> str:
        """The digest of the index, which changes when the rows do. Computing it does not read the file."""
        return compute_digest(self._row_numbers, self._sizes, self._checksums)

    def get_source_location(self, index: int) -> str:
        """Returns the location of the row at `index` for error messages, such as "train.jsonl, line 7"."""
        return f"{self._path_text}, {self._location_unit} {self._row_numbers[index]}"

    def __getitem__(self, index: int) -> dict[str, Any]:
        with add_error_context(self.get_source_location(index)):
            try:
                with self.path.open("rb") as file:
                    file.seek(self._offsets[index])
                    content = file.read(self._sizes[index])
            except OSError as error:
                raise InputError(f"The file can no longer be read: {error}") from error
            if zlib.crc32(content) != self._checksums[index]:
                raise InputError("The file has changed since it was opened.")
            return _parse_row(content)


def _parse_row(content: bytes) -> dict[str, Any]:
    try:
        row = json.loads(content.decode("utf-8-sig"))
    except UnicodeDecodeError as error:
        raise InputError(f"not UTF-8 text ({error}). Save the file as UTF-8.") from error
    except RecursionError as error:
        raise InputError(_NESTING_MESSAGE) from error
    except ValueError as error:
        raise InputError(f"not valid JSON ({error}).") from error
    if not isinstance(row, dict):
        raise InputError(f"A row should be a JSON object, not {type(row).__name__}.")
    if content.count(b"[") + content.count(b"{") > _MAX_DEPTH:
        _check_depth(row)
    return row


def _check_depth(row: dict[str, Any]) -> None:
    containers: list[Any] = [row]
    for _ in range(_MAX_DEPTH):
        children = (container.values() if isinstance(container, dict) else container for container in containers)
        containers = [child for child in itertools.chain.from_iterable(children) if type(child) in (dict, list)]
        if not containers:
            return
    raise InputError(_NESTING_MESSAGE)


def _make_row_size_error(source_location: str) -> InputError:
    return InputError(f"{source_location} is longer than {MAX_ROW_BYTES >> 20} MiB.")


def _iterate_lines(file: IO[bytes], path: str) -> Iterator[_RawRow]:
    offset = 0
    for line_number, line in enumerate(iter(lambda: file.readline(MAX_ROW_BYTES), b""), start=1):
        content = line.removeprefix(codecs.BOM_UTF8).strip()
        if content == b"{" or (b"\r" in content and b"\r{" in content):
            raise InputError(
                f"{path}, line {line_number}: Write each row on one line, terminated by LF, "
                "or use a JSON array with nothing before it."
            )
        if len(line) == MAX_ROW_BYTES:
            raise _make_row_size_error(f"{path}, line {line_number}")
        if content:
            yield line_number, offset, line
        offset += len(line)


class _JsonScanner:
    """A sliding buffer over a file. Latin-1 decoding maps each byte to one character and preserves JSON's structure."""

    def __init__(self, file: IO[bytes]) -> None:
        self.file, self.buffer_offset, self.buffer, self.position = file, file.tell(), "", 0

    def refill_buffer(self) -> bool:
        """Discards the text before `position` and at least doubles the rest. Returns False at the end of the file."""
        content = self.file.read(max(_READ_SIZE, len(self.buffer) - self.position))
        self.buffer_offset += self.position
        self.buffer, self.position = self.buffer[self.position :] + content.decode("latin-1"), 0
        return bool(content)

    def peek_character(self) -> str:
        """Skips whitespace and returns the next character, or an empty string at the end of the file."""
        while True:
            self.position = _WHITESPACE_PATTERN.match(self.buffer, self.position).end()  # type: ignore[union-attr]
            if self.position < len(self.buffer) or not self.refill_buffer():
                return self.buffer[self.position : self.position + 1]

    def read_value(self, source_location: str) -> tuple[int, bytes]:
        """Returns the file offset and the bytes of the JSON value at `position`, and advances past it."""
        while True:
            try:
                start, self.position = self.position, _JSON_DECODER.raw_decode(self.buffer, self.position)[1]
                break
            except RecursionError as error:
                raise InputError(f"{source_location}: {_NESTING_MESSAGE}") from error
            except ValueError as error:
                reason = getattr(error, "msg", str(error)).removesuffix(" at")
                message = f"{source_location}: not valid JSON ({reason})"
                if len(self.buffer) - self.position >= MAX_ROW_BYTES:
                    raise InputError(f"{message}, or longer than {MAX_ROW_BYTES >> 20} MiB.") from error
                if not self.refill_buffer():
                    raise InputError(f"{message}.") from error
        if self.position - start >= MAX_ROW_BYTES:
            raise _make_row_size_error(source_location)
        return self.buffer_offset + start, self.buffer[start : self.position].encode("latin-1")


def _iterate_array_elements(file: IO[bytes], path: str) -> Iterator[_RawRow]:
    """Yields the elements of a JSON array. `file` must be positioned after the opening bracket."""
    scanner, row_number = _JsonScanner(file), 0
    while (character := scanner.peek_character()) != "]":
        if not character:
            raise InputError(f"{path}: not valid JSON (the array is truncated after row {row_number}).")
        if row_number:
            if character != ",":
                raise InputError(f"{path}: not valid JSON (missing comma after row {row_number}).")
            scanner.position += 1
            scanner.peek_character()
        row_number += 1
        yield row_number, *scanner.read_value(f"{path}, row {row_number}")
    scanner.position += 1
    if scanner.peek_character():
        raise InputError(f"{path}: not valid JSON (extra data after the array, which ends with row {row_number}).")
