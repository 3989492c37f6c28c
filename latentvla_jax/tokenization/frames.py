"""Future frames as text and tokens, and the repair of malformed frame text."""

import dataclasses
import functools
import itertools
import math
import re
import statistics
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from tokenizers import Tokenizer

from latentvla_jax.utils.errors import InputError

# A frame is serialized as a grid of image codes between structure markers.

FRAME_END = "<|image end|>"
ROW_BREAK = "<|extra_200|>\n"
FRAME_HEADER_PATTERN = re.compile(r"<\|image start\|>(\d{1,6})\*(\d{1,6})<\|image token\|>", re.ASCII)
CODE_PATTERN = re.compile(r"<\|visual token (\d{6})\|>", re.ASCII)
_DIGIT_WEIGHTS = 10 ** np.arange(5, -1, -1, dtype=np.float32)  # Exact in float32, because codes are below 2**24.
_THREE_DIGIT_BYTES = np.array([list(b"%03d" % number) for number in range(1000)], np.uint8)
# Unused entries of the official OneVL visual vocabulary, between the text tokens and the codes.
_UNUSED_TOKENS = ("<|start-latent|>", "<|end-latent|>", "<|latent|>", "<answer>", "</answer>")


def format_frames(grids: Iterable[ArrayLike]) -> str:
    """Serializes grids of codes, each [rows, columns], in the format of the official `future_image_tokens`."""
    return "\n".join(_format_frame(np.asarray(grid)) for grid in grids)


def _format_frame(grid: np.ndarray) -> str:
    if grid.ndim != 2 or not grid.size or grid.dtype.kind not in "iu" or grid.min() < 0:
        raise InputError(f"A frame must be a 2-D grid of non-negative integer codes, got {grid.dtype} {grid.shape}.")
    if grid.max() >= 10**6:
        raise InputError(f"Frame codes must have at most six digits, got {grid.max()}.")
    # All codes have the same byte length, so their digits are written in one vectorized assignment.
    cells = np.tile(np.frombuffer(_format_code(0).encode(), np.uint8), (*grid.shape, 1))
    codes = grid.astype(np.int32)
    cells[..., -8:-5] = _THREE_DIGIT_BYTES.take(codes // 1000, axis=0)
    cells[..., -5:-2] = _THREE_DIGIT_BYTES.take(codes % 1000, axis=0)
    body = ROW_BREAK.join([row.tobytes().decode() for row in cells])
    return f"<|image start|>{grid.shape[0]}*{grid.shape[1]}<|image token|>{body}{FRAME_END}"


def _format_code(code: int) -> str:
    return f"<|visual token {code:06d}|>"


class _FrameTemplate(NamedTuple):
    """The bytes of frames whose codes are all 0, the maximum increment of each byte, and the indices of code digits."""

    zero_bytes: np.ndarray
    max_increments: np.ndarray
    digit_indices: np.ndarray


@functools.lru_cache(8)
def _get_frame_template(shape: tuple[int, int, int]) -> _FrameTemplate:
    zero_bytes, max_bytes = (
        np.frombuffer(format_frames(np.full(shape, code)).encode(), np.uint8) for code in (0, 999_999)
    )
    return _FrameTemplate(zero_bytes, max_bytes - zero_bytes, np.flatnonzero(max_bytes != zero_bytes))


def _parse_canonical_frames(text: str) -> np.ndarray | None:
    """Returns codes [frames, rows, columns] if `text` is exactly an output of `format_frames`.

    This is the fast path.
    """
    header = FRAME_HEADER_PATTERN.match(text)
    if not header or not text.isascii():
        return None
    shape = (len(text) + 1) // (text.find(FRAME_END) + len(FRAME_END) + 1), int(header[1]), int(header[2])
    if not 0 < math.prod(shape) * len(_format_code(0)) < len(text):
        return None
    template = _get_frame_template(shape)
    if len(text) != len(template.zero_bytes):
        return None
    # A smaller byte wraps around in uint8, and fails the next check.
    increments = np.frombuffer(text.encode(), np.uint8) - template.zero_bytes
    if (increments > template.max_increments).any():
        return None
    return (increments.take(template.digit_indices).reshape(*shape, -1) @ _DIGIT_WEIGHTS).astype(np.int32)


def parse_grid_shape(text: str) -> tuple[int, int, int] | None:
    """Returns (frames, rows, columns) from the first header of a `text` that `parse_frames` accepts.

    Parses no codes.
    """
    header = FRAME_HEADER_PATTERN.search(text)
    return (text.count(FRAME_END), int(header[1]), int(header[2])) if header else None


def extract_frame_markers(text: str) -> list[str]:
    """Returns the non-empty text segments between the codes."""
    return [piece for piece in CODE_PATTERN.split(text)[::2] if piece]


def parse_frames(text: str) -> list[np.ndarray]:
    """Returns the grids in `text`, without repairs. An InputError names the invalid frame and row, counted from 1."""
    if (codes := _parse_canonical_frames(text)) is not None:
        return list(codes)
    *frames, remainder = text.split(FRAME_END)
    grids = [_parse_frame(frame.lstrip(), f"Frame {number}") for number, frame in enumerate(frames, 1)]
    if remainder.strip():
        row = remainder.count(ROW_BREAK) + 1
        raise InputError(f"Frame {len(frames) + 1} is truncated in row {row}, without the end marker {FRAME_END}.")
    return grids


def _parse_frame(text: str, frame_name: str) -> np.ndarray:
    header = FRAME_HEADER_PATTERN.match(text)
    if not header:
        raise InputError(f"{frame_name} does not start with <|image start|>ROWS*COLS<|image token|>: {text[:40]!r}.")
    rows, columns = int(header[1]), int(header[2])
    grid = []
    for row_number, row in enumerate(text[header.end() :].split(ROW_BREAK), 1):
        pieces = CODE_PATTERN.split(row)
        codes, unexpected_text = pieces[1::2], "".join(pieces[::2])
        if unexpected_text:
            raise InputError(f"{frame_name}, row {row_number} has text among its codes: {unexpected_text[:40]!r}.")
        if len(codes) != columns or not codes:
            raise InputError(
                f"{frame_name}, row {row_number} has {len(codes)} codes, but the header specifies {rows}*{columns}."
            )
        grid.append(list(map(int, codes)))
    if len(grid) != rows:
        raise InputError(f"{frame_name} ends after row {len(grid)}, but the header specifies {rows}*{columns}.")
    return np.array(grid, dtype=np.int32)


@dataclasses.dataclass(frozen=True)
class FrameVocabulary:
    """A text tokenizer extended with image codes: id = `first_code_id` + code. The markers are plain text."""

    tokenizer: Tokenizer
    first_code_id: int
    codebook_size: int

    def encode(self, text: str) -> list[int]:
        """Returns the ids of an output of `format_frames`, without an end-of-turn token."""
        return self.encode_array(text).tolist()

    def encode_array(self, text: str) -> np.ndarray:
        """Returns the result of `encode` as an int32 array [tokens]."""
        codes = _parse_canonical_frames(text)
        if codes is None or codes.max() >= self.codebook_size:
            return self._encode_pieces(text)
        ids = self.get_template_ids(codes.shape).copy()
        ids[ids == self.first_code_id] += codes.ravel()
        return ids

    @functools.cached_property
    def get_template_ids(self) -> Callable[[tuple[int, ...]], np.ndarray]:
        """A cached function from (frames, rows, columns) to the ids of frames whose codes are all 0."""
        return functools.lru_cache(8)(lambda shape: self._encode_pieces(format_frames(np.zeros(shape, np.int32))))

    def _encode_pieces(self, text: str) -> np.ndarray:
        @functools.cache  # The same markers occur in every row.
        def encode_markers(marker_text: str) -> list[int]:
            return self.tokenizer.encode(marker_text, add_special_tokens=False).ids

        pieces = CODE_PATTERN.split(text)
        ids = list(encode_markers(pieces[0]))
        for code, marker_text in zip(map(int, pieces[1::2]), pieces[2::2], strict=True):
            if code >= self.codebook_size:
                raise InputError(f"Visual token {code} is out of range: the codebook has {self.codebook_size} codes.")
            ids.append(self.first_code_id + code)
            ids += encode_markers(marker_text)
        return np.array(ids, np.int32)

    def decode(self, ids: Iterable[int]) -> str:
        """Returns the text of `ids`, skipping special tokens and the padding ids after the last code."""
        valid_ids = (token for token in map(int, ids) if token < self.first_code_id + self.codebook_size)
        # A character may span several text tokens, so consecutive text tokens are decoded together.
        return "".join(
            "".join(map(self._get_added_token_text, token_run)) if is_added else self.tokenizer.decode(list(token_run))
            for is_added, token_run in itertools.groupby(
                valid_ids, lambda token: bool(self._get_added_token_text(token))
            )
        )

    def _get_added_token_text(self, token: int) -> str:
        """Returns the text of a token that is missing from the text tokenizer, or "" for any other token."""
        code = token - self.first_code_id
        if code >= 0:
            return _format_code(code)
        is_unused_token = code >= -len(_UNUSED_TOKENS) and self.tokenizer.id_to_token(token) is None
        return _UNUSED_TOKENS[code] if is_unused_token else ""


# Repairs frame text from unconstrained decoding and reports every error. For visualization, never for targets.

MAX_FRAMES = 16
_MISSING_CODE = -1
_MAX_MISSING_FRACTION = 0.25  # Above this fraction, the image would show the repairs rather than the prediction.
_MAX_LISTED_ROWS = 8


def repair_frames(text: str, codebook_size: int, max_cells: int) -> tuple[dict[int, np.ndarray], list[str]]:
    """Returns the decodable int32 grids [rows, columns] by frame number (from 1), and a message for each error.

    A code that is missing or not below `codebook_size` is copied from the nearest valid code in its column, from an
    earlier row if possible.
    """
    *frames, remainder = text.split(FRAME_END, MAX_FRAMES)
    grids, messages = {}, []
    for number, frame in enumerate(frames, 1):
        grid, errors = _repair_frame(frame.lstrip(), codebook_size, max_cells)
        messages += [f"Frame {number}{error}." for error in errors]
        if grid is not None:
            grids[number] = grid
    if FRAME_END in remainder:
        messages.append(f"Frames after the first {MAX_FRAMES} are not drawn.")
    elif remainder.strip():
        messages.append(f"Frame {len(frames) + 1} is truncated before its end marker, and is not drawn.")
    return grids, messages


def _repair_frame(text: str, codebook_size: int, max_cells: int) -> tuple[np.ndarray | None, list[str]]:
    header = FRAME_HEADER_PATTERN.match(text)
    rows = _split_rows(text[header.end() if header else max(text.find("<|visual"), 0) :])
    if not rows:
        return None, [" has no codes, and is not drawn"]
    # The width is the most common row length, because the header is generated too and may be wrong.
    width = max(statistics.multimode(sum(isinstance(cell, int) for cell in row) for row in rows))
    if not 0 < len(rows) * width <= max_cells:
        return None, [f" is {len(rows)}*{width}, and is not drawn: a frame has 1 to {max_cells:,} codes"]
    errors = []
    if not header or (int(header[1]), int(header[2])) != (len(rows), width):
        errors.append(
            f" is {len(rows)}*{width}, but "
            + (f"its header specifies {header[1]}*{header[2]}" if header else "has no header")
        )
    grid = np.array([_resize_row(row, width) for row in rows], np.int32)
    is_missing = (grid == _MISSING_CODE) | (grid >= codebook_size)
    if is_missing.mean() > _MAX_MISSING_FRACTION or is_missing.all(axis=0).any():
        return None, [
            *errors,
            f" is missing {is_missing.sum()} of {is_missing.size} codes below {codebook_size:,}, and is not drawn",
        ]
    row_errors = [
        (number, error)
        for number, row in enumerate(rows, 1)
        if (error := _describe_row_errors(row, width, codebook_size))
    ]
    errors += [
        f", row {number} is malformed and was repaired: {error}" for number, error in row_errors[:_MAX_LISTED_ROWS]
    ]
    if len(row_errors) > _MAX_LISTED_ROWS:
        errors.append(f" has {len(row_errors) - _MAX_LISTED_ROWS} more malformed rows")
    source_rows = np.maximum.accumulate(np.where(is_missing, -1, np.arange(len(grid))[:, None]))
    return np.take_along_axis(grid, np.where(source_rows < 0, is_missing.argmin(axis=0), source_rows), axis=0), errors


def _split_rows(text: str) -> list[list[int | str]]:
    """Returns each row's codes and unexpected text, in order. A malformed row break also ends a row."""
    rows: list[list[int | str]] = [[]]
    for index, piece in enumerate(CODE_PATTERN.split(text)):
        if index % 2:
            rows[-1].append(int(piece))
        elif "\n" in piece or "extra" in piece:
            rows[-1] += filter(None, [piece.replace(ROW_BREAK, "", 1)])
            rows.append([])
        elif piece:
            rows[-1].append(piece)
    return rows if CODE_PATTERN.search(text) else []


def _resize_row(row: list[int | str], width: int) -> list[int]:
    """Returns `width` codes.

    In a short row, unexpected text counts as a missing code, so later codes keep their columns.
    """
    cells = [cell for cell in row if isinstance(cell, int)]
    if len(cells) < width:
        cells = [cell if isinstance(cell, int) else _MISSING_CODE for cell in row]
    return (cells + [_MISSING_CODE] * width)[:width]


def _describe_row_errors(row: list[int | str], width: int, codebook_size: int) -> str:
    codes, text_cells = [cell for cell in row if isinstance(cell, int)], [cell for cell in row if isinstance(cell, str)]
    errors = []
    if len(codes) != width:
        errors.append(f"{len(codes)} codes instead of {width}")
    if text_cells:
        errors.append(f"unexpected text {''.join(text_cells)[:40]!r}")
    if max(codes, default=0) >= codebook_size:
        errors.append(f"code {max(codes)} is outside the codebook of size {codebook_size:,}")
    return " and ".join(errors)
