"""Writes the future frames of result rows as PNG files, in a directory next to the result file."""

import io
import json
import logging
import os
import pathlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import tqdm
from PIL import Image

from latentvla_jax.data.row_file import RowFile
from latentvla_jax.inference.frame_decoder import AUTO_TOKENIZER, FrameDecoder, decode_frames, parse_future_text
from latentvla_jax.inference.result_writer import ResultRow, check_not_same_file, validate_output_path
from latentvla_jax.utils.cache import compute_digest
from latentvla_jax.utils.errors import InputError
from latentvla_jax.utils.files import write_atomically
from latentvla_jax.utils.runtime import enable_compilation_cache, find_devices
from latentvla_jax.weights.frame_tokenizer import RELEASED_FRAME_TOKENIZER, load_frame_tokenizer

log = logging.getLogger(__name__)

_TEXT_KEY, _FRAMES_KEY, _PROBLEMS_KEY = "visual_decoder_explain", "future_frames", "future_problems"
_CHUNK_SIZE = 16
_MAX_WARNINGS = 5


def write_future_frames(
    rows: Sequence[ResultRow], decoder: FrameDecoder | None, output_path: pathlib.Path
) -> list[ResultRow]:
    """Returns `rows` with the paths of their images, relative to the directory of `output_path`, and their errors.

    A file name contains a digest of its codes and decoder, so a rerun decodes only new frames and overwrites nothing.
    """
    updated_rows: list[ResultRow] = []
    directory_name = f"{output_path.stem}_frames"
    with ThreadPoolExecutor() as pool, tqdm.tqdm(total=len(rows), unit="row", disable=not decoder) as progress:
        for start in range(0, len(rows), _CHUNK_SIZE):
            pending: dict[pathlib.Path, np.ndarray] = {}
            for index, row in enumerate(rows[start : start + _CHUNK_SIZE], start):
                grids, problems = parse_future_text(row.get(_TEXT_KEY) or "", decoder)
                files = {
                    f"{directory_name}/{index:06d}-{number}-{_compute_grid_digest(decoder, grid)}.png": grid
                    for number, grid in grids.items()
                    if decoder
                }
                added = {_FRAMES_KEY: list(files), _PROBLEMS_KEY: problems}
                updated_rows.append(_remove_frame_keys(row) | {key: value for key, value in added.items() if value})
                paths = {output_path.parent / name: grid for name, grid in files.items()}
                pending |= {path: grid for path, grid in paths.items() if not path.exists()}
            if decoder:
                list(pool.map(_save_png, pending, decode_frames(decoder, list(pending.values()))))
            progress.update(len(updated_rows) - start)
    _log_summary(updated_rows, output_path.parent / directory_name)
    return updated_rows


def decode_result_file(input_path: str, output_path: str, tokenizer: str, device: str | None) -> None:
    """Copies a result file, ours or the official code's, to `output_path` and decodes its future frames."""
    output = validate_output_path(output_path)
    check_not_same_file(output_path, input_path, "--from_results")
    rows = _read_rows(input_path)
    if not any(row.get(_TEXT_KEY) for row in rows):
        raise InputError(f"No row of {input_path} has `{_TEXT_KEY}`, so there is nothing to decode.")
    if output.exists() and not _has_same_rows(output, rows):
        raise InputError(f"--output_path {output} contains something other than these results. Pass another file.")
    enable_compilation_cache()
    decoder = load_frame_tokenizer(
        RELEASED_FRAME_TOKENIZER if tokenizer == AUTO_TOKENIZER else tokenizer, find_devices(device)
    )
    rows = write_future_frames(rows, decoder, output)
    if not any(_FRAMES_KEY in row for row in rows):
        raise InputError(
            f"No frame of {input_path} can be decoded with a tokenizer of {decoder.codebook_size:,} codes."
        )
    write_atomically(output, json.dumps(rows, indent=1))


def _read_rows(path: str | os.PathLike) -> list[ResultRow]:
    file = RowFile(path)
    rows = [file[index] for index in range(len(file))]
    for index, row in enumerate(rows):
        if not isinstance(row.get(_TEXT_KEY), str | None):
            raise InputError(f"{file.get_source_location(index)}: `{_TEXT_KEY}` should be a string.")
    return rows


def _has_same_rows(path: pathlib.Path, rows: Sequence[ResultRow]) -> bool:
    try:
        existing_rows = _read_rows(path)
    except InputError:
        return False
    # The rows are compared as text, in which NaN equals NaN.
    return json.dumps(list(map(_remove_frame_keys, existing_rows))) == json.dumps(list(map(_remove_frame_keys, rows)))


def _remove_frame_keys(row: ResultRow) -> ResultRow:
    return {key: value for key, value in row.items() if key not in (_FRAMES_KEY, _PROBLEMS_KEY)}


def _compute_grid_digest(decoder: FrameDecoder, grid: np.ndarray) -> str:
    return compute_digest(f"{decoder.fingerprint}{grid.shape}", grid.tobytes())[:10]


def _save_png(path: pathlib.Path, image: np.ndarray) -> None:
    Image.fromarray(image).save(encoded := io.BytesIO(), "PNG")
    write_atomically(path, encoded.getvalue())


def _log_summary(rows: Sequence[ResultRow], directory: pathlib.Path) -> None:
    malformed = [(index, row[_PROBLEMS_KEY]) for index, row in enumerate(rows) if _PROBLEMS_KEY in row]
    for index, problems in malformed[:_MAX_WARNINGS]:
        log.warning("Result %d (from 0): %s", index, " ".join(problems))
    if malformed:
        log.warning("%d of %d results have malformed future frames: see `%s`", len(malformed), len(rows), _PROBLEMS_KEY)
    if frame_count := sum(len(row.get(_FRAMES_KEY, ())) for row in rows):
        log.info("%d future frames are in %s", frame_count, directory)
