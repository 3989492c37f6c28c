import json
import re

import numpy as np
import pytest

from latentvla_jax.tokenization.frames import MAX_FRAMES, format_frames, parse_frames, repair_frames
from latentvla_jax.utils.errors import InputError

GRID = np.arange(20).reshape(4, 5)
TEXT = format_frames([GRID])


def format_code(number):
    return f"<|visual token {number:06d}|>"


def repair_text(text):
    return repair_frames(text, 100, 64)


@pytest.mark.parametrize(
    ("old", "new", "replacements", "message"),
    [
        (format_code(7), "image", {7: 2}, "row 2 is malformed.*4 codes instead of 5 and unexpected text 'image'"),
        (format_code(1), "2", {1: 6}, "row 1 is malformed"),
        (format_code(19), "", {19: 14}, "row 4 is malformed.*4 codes instead of 5"),
        (format_code(9), format_code(9) + format_code(50), {}, "row 2 is malformed.*6 codes instead of 5"),
        (format_code(7), format_code(7) + "2", {}, "row 2 is malformed.*unexpected text '2'"),
        (
            format_code(12),
            format_code(100),
            {12: 7},
            "row 3 is malformed.*code 100 is outside the codebook of size 100",
        ),
        ("_200|>\n" + format_code(5), "_2|>" + format_code(5), {}, "row 1 is malformed.*unexpected text"),
        ("4*5", "999999*999999", {}, r"is 4\*5, but its header specifies 999999\*999999"),
        ("<|image start|>", "<|image", {}, "has no header"),
    ],
)
def test_repair_frames_fixes_and_reports_error(old, new, replacements, message):
    grids, (problem,) = repair_text(TEXT + "\n" + TEXT.replace(old, new))
    np.testing.assert_array_equal(grids[1], GRID)
    assert grids[2].ravel().tolist() == [replacements.get(cell, cell) for cell in range(20)]
    assert re.match(f"Frame 2.*{message}", problem)


@pytest.mark.parametrize(
    ("text", "frame_numbers", "message"),
    [
        (TEXT + TEXT[:-30], [1], "Frame 2 is truncated before its end marker"),
        ("hello<|image end|>" + TEXT, [2], "Frame 1 has no codes"),
        (format_frames([GRID + 90]), [], "is missing 10 of 20 codes below 100"),
        (format_frames([np.zeros((9, 9), int)]), [], "1 to 64 codes"),
        (TEXT * 100, list(range(1, MAX_FRAMES + 1)), "after the first 16"),
    ],
)
def test_repair_frames_omits_and_reports_unrecoverable_frame(text, frame_numbers, message):
    grids, (problem,) = repair_text(text)
    assert list(grids) == frame_numbers
    assert message in problem


def test_repair_frames_reports_errors_exactly_when_parse_frames_raises():
    rng = np.random.default_rng(0)
    tokens = re.findall(r"<\|.*?\|>|.|\n", format_frames([GRID, GRID]))
    for _ in range(2000):
        pieces = list(tokens)
        for position in rng.integers(len(pieces) - 6, size=rng.integers(4)):
            pieces[position : position + rng.integers(3)] = rng.choice([*tokens, "image"], rng.integers(3)).tolist()
        grids, problems = repair_text("".join(pieces))
        assert all(grid.min() >= 0 and grid.max() < 20 for grid in grids.values())
        try:
            strict_grids = parse_frames("".join(pieces))
        except InputError:
            assert problems
        else:
            assert not problems
            assert [grid.tolist() for grid in grids.values()] == [grid.tolist() for grid in strict_grids]


def test_repair_frames_finds_malformed_row_of_released_model(data):
    result_rows = json.loads((data / "navsim" / "released_results.json").read_text())
    results = [repair_frames(row["visual_decoder_explain"], 131_072, 8192) for row in result_rows]
    assert [[grid.shape for grid in grids.values()] for grids, _ in results] == [[(24, 43)] * 2] * 4
    assert [len(problems) for _, problems in results] == [0, 0, 1, 0]
    assert results[2][1][0].startswith("Frame 2, row 23 is malformed")
