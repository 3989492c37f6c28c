import dataclasses
import math
import re

import numpy as np
import pytest

from latentvla_jax.driving.scene import EgoState
from latentvla_jax.tokenization.prompts import PROMPT_FORMATS, detect_prompt_format, parse_ego_state
from latentvla_jax.tokenization.trajectory import parse_waypoints
from latentvla_jax.utils.errors import InputError

EGO = EgoState((8.0, 2.2), (0.1, 0.0), [(-3, 0, 0), (-2, 0, 0), (-1, 0, 0)], "TURN LEFT")


def get_prompts(rows):
    return [row["messages"][0]["content"] for row in rows]


def parse_decimals(text):
    return [float(number) for number in re.findall(r"-?\d+\.\d+", text)]


def test_navsim_format_reproduces_released_prompts(load_rows):
    for prompt in get_prompts(load_rows("navsim/test.json")):
        values = parse_decimals(prompt)
        ego = EgoState(values[:2], values[2:4], np.reshape(values[4:], (3, 3)))
        assert PROMPT_FORMATS["navsim"].format_prompt(ego) == prompt


def test_apr1_format_reproduces_released_prompts(load_rows):
    for prompt in get_prompts(load_rows("apr1/test.jsonl")):
        _, *history, speed, acceleration = parse_decimals(prompt)
        poses = [(x, y, 0.0) for x, y in np.reshape(history, (8, 2))[:-1]]
        assert PROMPT_FORMATS["apr1"].format_prompt(EgoState((speed, 0), (-acceleration, 0), poses)) == prompt


def normalize_impromptu_prompt(prompt):
    """Removes what differs between the source datasets: zero padding, wording and the integer speed."""
    prompt = re.sub(r"-?\d+\.\d+", lambda match: str(float(match[0])), prompt)
    return re.sub(r"(?<=speed is )\d+|'|(?<=status)es|(?<=\[x, y\]:)\n", "", prompt)


def test_impromptu_format_reproduces_released_prompts_and_answers(load_rows):
    impromptu, exact_prompt_count, exact_answer_count = PROMPT_FORMATS["impromptu"], 0, 0
    for row in load_rows("impromptu/test.jsonl"):
        prompt, response = (message["content"] for message in row["messages"])
        actual = impromptu.format_prompt(parse_ego_state(prompt))
        assert normalize_impromptu_prompt(actual) == normalize_impromptu_prompt(prompt)
        exact_prompt_count += actual == prompt
        answer = impromptu.trajectory.format_waypoints(parse_waypoints(response))
        exact_answer_count += f"<answer>{answer}</answer>" == response
    assert (exact_prompt_count, exact_answer_count) == (94, 124)


def test_impromptu_format_estimates_past_motion_from_history():
    angles = np.array([-0.15, -0.1, -0.05])  # A left turn at 10 m/s with a radius of 100 m.
    history = np.column_stack([100 * np.sin(angles), 100 * (1 - np.cos(angles)), angles])
    prompt = PROMPT_FORMATS["impromptu"].format_prompt(EgoState((10.0, 0.0), (0.0, 1.0), history, "TURN LEFT"))
    assert "speed is 10 m/s" in prompt and "command is turn left." in prompt and "front view <image>." in prompt
    assert "(t-0.0s) [0.0, 0.0], Acceleration: X 0.0, Y 1.0 m/s^2, Velocity: X 10.0, Y 0.0 m/s." in prompt
    ego = parse_ego_state(prompt)
    assert (ego.velocity, ego.acceleration, ego.command) == ((10.0, 0.0), (0.0, 1.0), "TURN LEFT")
    np.testing.assert_allclose(ego.history, history, atol=0.03)
    np.testing.assert_allclose(ego.history_velocities, [(10, 0)] * 3, atol=0.02)
    np.testing.assert_allclose(ego.history_accelerations, [(0, 1)] * 3, atol=0.05)


def test_roadwork_format_reproduces_released_prompt_without_ego(load_rows):
    assert set(get_prompts(load_rows("roadwork/test.json"))) == {PROMPT_FORMATS["roadwork"].format_prompt(None)}


def test_sandbox_format_writes_command_and_speed():
    assert PROMPT_FORMATS["sandbox"].format_prompt(EGO) == "<image>Command: TURN LEFT. Speed: 8.3."
    assert detect_prompt_format("Command: TURN LEFT. Speed: 8.3.") is PROMPT_FORMATS["sandbox"]


@pytest.mark.parametrize(
    ("name", "ego", "message"),
    [
        ("impromptu", EgoState((1, 0)), "history must have 1 to 6 poses"),
        ("impromptu", dataclasses.replace(EGO, history_velocities=[(1, 0)]), "past velocity must be 3 x 2"),
        ("navsim", None, "EgoState"),
        ("sandbox", {"velocity": (1, 0)}, "EgoState"),
        ("sandbox", EgoState((math.nan, 0)), "velocity"),
        ("sandbox", EgoState((1, 0), command="TURN LEF"), "TURN LEFT"),
        ("navsim", dataclasses.replace(EGO, acceleration=(math.inf, 0)), "acceleration"),
        ("navsim", dataclasses.replace(EGO, history=()), "history.*3 x 3"),
        ("apr1", EGO, "history.*7 x 3"),
    ],
)
def test_prompt_format_rejects_invalid_ego(name, ego, message):
    with pytest.raises(InputError, match=message):
        PROMPT_FORMATS[name].format_prompt(ego)


def test_detect_prompt_format_identifies_real_prompts(load_rows, navsim_rows):
    navsim = navsim_rows + load_rows("navsim/test.json")
    sources = {"navsim": navsim, "roadwork": load_rows("roadwork/test.json"), "apr1": load_rows("apr1/test.jsonl")}
    sources["impromptu"] = load_rows("impromptu/test.jsonl")
    for name, source in sources.items():
        for prompt in get_prompts(source):
            assert (
                detect_prompt_format(prompt)
                is detect_prompt_format(prompt.replace("<image>", ""))
                is PROMPT_FORMATS[name]
            )
            assert prompt.count("<image>") == PROMPT_FORMATS[name].image_count
    assert detect_prompt_format("<image>What is ahead?") is None
