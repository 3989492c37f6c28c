import contextlib
import json
import random
import re

import numpy as np
import pytest

from latentvla_jax.tokenization.prompts import PROMPT_FORMATS
from latentvla_jax.tokenization.trajectory import TrajectoryFormat, parse_waypoints, parse_waypoints_leniently
from latentvla_jax.utils.errors import InputError


def test_real_answers_round_trip_exactly(load_rows, navsim_rows):
    sources = {"navsim": navsim_rows, "roadwork": load_rows("roadwork/test.json"), "apr1": load_rows("apr1/test.jsonl")}
    for name, source in sources.items():
        for row in source:
            answer = row["messages"][1]["content"]
            expected = answer.split("<answer>")[-1].removesuffix("</answer>")
            assert PROMPT_FORMATS[name].trajectory.format_waypoints(parse_waypoints(answer)) == expected


def test_format_rounds_numbers_without_padding():
    waypoints = np.array([[1.5, -0.001, 12.3049]], np.float32)
    assert TrajectoryFormat(1, 3, 2).format_waypoints(waypoints) == "[1.5, -0.0, 12.3]"
    assert TrajectoryFormat(1, 3, 1, negative_zero=False).format_waypoints(waypoints) == "[1.5, 0.0, 12.3]"
    assert TrajectoryFormat(1, 3, 0, outer_brackets=True).format_waypoints(waypoints) == "[[2, 0, 12]]"


@pytest.mark.parametrize("waypoints", [[[1, 2, 3]], [[1, np.nan]], [[1, 2], [3]], "text", None])
def test_format_rejects_invalid_waypoints(waypoints):
    with pytest.raises(InputError, match="1 x 2 finite numbers"):
        TrajectoryFormat(1, 2, 1).format_waypoints(waypoints)


@pytest.mark.parametrize(
    "text",
    [
        "[1, 2], [3.5, -4]",
        "[[1,2],[3.5,-4]]",
        "<answer>[1, 2], [3.5, -4]]</answer><|im_end|>",
        "<answer>[[1, 2], [3.5, -4]].\n</answer>",
        "<think>Not <answer>[9, 9]</answer>.</think><answer>[1, 2], [3.5, -4]</answer><|im_end|>\n",
        "<|end-latent|><answer>[1, 2], [3.5, -4]<|im_end|>",
    ],
)
def test_parse_waypoints_accepts_equivalent_serializations(text):
    assert parse_waypoints(text).tolist() == [[1, 2], [3.5, -4]]


@pytest.mark.parametrize(
    "text",
    [
        *["", "[]", "[1]", "babble", "[1, 2] babble", "[1, 2], [3, 4, 5]", "[1, 2], [3,", "1, 2], [3, 4]"],
        *["[nan, 1]", "[1e999, 1]", f"[{'9' * 5000}, 1]", "[1.2.3, 4]", "[\u0661, 2]", "<think>[1, 2]"],
        *[
            "<think>Or <answer>[1, 2]</answer>",
            "<answer>[1, 2], [3,<answer>[5, 6]</answer>",
            "No.<|im_end|><answer>[1, 2]]",
        ],
    ],
    ids=lambda text: text[:20],
)
def test_parse_waypoints_returns_none_for_malformed_answer(text):
    assert parse_waypoints(text) is None


@pytest.mark.parametrize("body", ["[1, 2], [3, 4]", "[[1, 2], [3, 4]"])
def test_parse_waypoints_returns_none_for_truncated_answer(body):
    text = f"<answer>{body}"
    assert all(parse_waypoints(text[:end]) is None for end in range(len(text) + 1))


@pytest.mark.parametrize("piece", ["[", " ", "1", "[1, 2], ", "1, ", "<answer>"])
def test_parse_waypoints_returns_none_for_long_degenerate_output(piece):
    assert parse_waypoints("[" + piece * 100_000 + "x") is None


@pytest.mark.parametrize("name", PROMPT_FORMATS)
def test_formatted_answer_round_trips_within_rounding_error(name):
    trajectory_format, rng = PROMPT_FORMATS[name].trajectory, np.random.default_rng(0)
    for _ in range(200):
        waypoints = rng.normal(size=(trajectory_format.points, trajectory_format.dims)) * 10.0 ** rng.integers(-6, 18)
        body = trajectory_format.format_waypoints(waypoints)
        text = rng.choice(["{}", "<answer>{}</answer>", "<think>[9, 9]</think><answer>{}</answer><|im_end|>"])
        parsed = parse_waypoints(text.format(body))
        np.testing.assert_allclose(parsed, waypoints, atol=0.5001 * 10.0**-trajectory_format.decimals, rtol=1e-15)
        assert trajectory_format.format_waypoints(parsed) == body


def parse_reference(text):
    """Returns the waypoints of an untagged answer, parsed token by token, or None."""
    tokens = re.findall(r"[-+]?[0-9]+(?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?|[^ \t\n\r\f\v]", text)
    tokens = tokens[:-1] if tokens[-1:] == ["."] else tokens
    if tokens[:2] == ["[", "["]:
        tokens = tokens[1:-1] if tokens[-2:] == ["]", "]"] else []
    elif tokens[-2:] == ["]", "]"]:
        tokens = tokens[:-1]
    token_types = "".join("n" if token[-1] in "0123456789" else token if token in "[]," else "?" for token in tokens)
    for dims in range(2, len(tokens)):
        if token_types == ",".join([f"[{','.join('n' * dims)}]"] * token_types.count("[")):
            numbers = np.array(
                [float(t) for t, token_type in zip(tokens, token_types, strict=True) if token_type == "n"]
            )
            return numbers.reshape(-1, dims) if np.isfinite(numbers).all() else None
    return None


def generate_mutations(original, pieces, count, seed):
    rng = random.Random(seed)
    for _ in range(count):
        characters = list(original)
        for _ in range(rng.randint(1, 3)):
            index = rng.randrange(len(characters))
            characters[index : index + rng.randint(0, 3)] = [rng.choice(pieces)]
        yield "".join(characters)


_PIECES = ["", *"[],.-+ 017e\n\0é\u0661\u2212\u00a0_x\ud800", "nan", "inf", "e999", "], ["]
_ITERATION_COUNTS = [5000, pytest.param(300_000, marks=pytest.mark.slow)]


@pytest.mark.parametrize("count", _ITERATION_COUNTS)
@pytest.mark.parametrize("original", ["[1.5, -2.25], [3.0, 4], [-5, 6.125]", "[[1.5, -2.25, 0.1], [3.0, 4, -0.0]]"])
def test_parse_waypoints_matches_reference_and_json_on_mutated_answers(original, count):
    parsed = 0
    for text in generate_mutations(original, _PIECES, count, seed=count):
        waypoints = parse_waypoints(text)
        np.testing.assert_array_equal(waypoints, parse_reference(text), err_msg=ascii(text))
        if waypoints is not None:
            parsed += 1
            with contextlib.suppress(json.JSONDecodeError):  # JSON has no "+1" or "01".
                assert np.array_equal(np.squeeze(np.array(json.loads(f"[{text}]"), float)), np.squeeze(waypoints))
    assert count / 100 < parsed < count / 2


@pytest.mark.parametrize("count", _ITERATION_COUNTS)
def test_parse_waypoints_never_returns_reasoning_points_or_partial_answer(count):
    turn = [
        "<think>",
        "So ",
        "[9, 9]",
        ".",
        "</think>",
        "<answer>",
        "[1, 2]",
        ", ",
        "[3, 4]",
        "</answer>",
        "<|im_end|>",
    ]
    rng, parsed = random.Random(count), 0
    for _ in range(count):
        pieces = list(turn)
        for _ in range(rng.randint(1, 3)):
            pieces.insert(rng.randrange(len(pieces) + 1), rng.choice(["<think>", "<answer>", "x", "[", "<", "\0"]))
        waypoints = parse_waypoints("".join(pieces[: rng.randint(1, len(pieces))]))
        assert waypoints is None or waypoints.tolist() == [[1, 2], [3, 4]]
        parsed += waypoints is not None
    assert parsed > count / 50


def test_parse_waypoints_leniently_returns_complete_pairs():
    assert parse_waypoints_leniently("[9, 9]</think>[[1, 2], oh [3.5, -4], [5, 6, 7], [8,</answer>[9, 9]").tolist() == [
        [1, 2],
        [3.5, -4],
    ]
    assert parse_waypoints_leniently("[1" * 100_000).shape == (0, 2)


def test_parse_waypoints_reads_one_complete_planning_element():
    element = "<PLANNING>For 1 s, as [x, y]: [1, 0.5], [2, -0.5]</PLANNING>"
    for text in (element, f"<think>[9, 9]</think>{element}<|im_end|>", f"<answer>{element}</answer>"):
        assert parse_waypoints(text).tolist() == parse_waypoints_leniently(text).tolist() == [[1, 0.5], [2, -0.5]]
    for text in (element.removesuffix("</PLANNING>"), element * 2, f"<think>{element}", "<PLANNING>Stop.</PLANNING>"):
        assert parse_waypoints(text) is None
