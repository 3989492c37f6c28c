import json

import numpy as np
import pytest
from PIL import Image

from latentvla_jax import Planner
from latentvla_jax.cli.main import main
from latentvla_jax.inference.outputs import Plan
from latentvla_jax.tokenization.prompts import PROMPT_FORMATS
from tests.fixtures.tiny_models import get_tiny_experiment


@pytest.fixture
def command(tmp_path, tiny_export, data):
    """Returns the command line for five real scenes, and each scene's officially scored plans."""
    cases = json.loads((data / "pdm/v1/cases.json").read_text())
    scenes = {
        token: [c for c in cases if c["token"] == token] for token in list(dict.fromkeys(c["token"] for c in cases))[:5]
    }
    answer = PROMPT_FORMATS["sandbox"].trajectory.format_waypoints(np.zeros((8, 3)))
    Image.new("RGB", (128, 64)).save(frame := tmp_path / "frame.png")
    turns = [
        {"role": "user", "content": get_tiny_experiment().train[0].prompt},
        {"role": "assistant", "content": f"<answer>{answer}</answer>"},
    ]
    rows = [{"token": token, "images": [str(frame)], "messages": turns} for token in scenes]
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    flags = {
        "model_path": tiny_export,
        "data": tmp_path / "rows.json",
        "metric_cache": data / "pdm/v1/cache",
        "output": tmp_path / "hard.txt",
    }
    return ["prepare", "hard", "--share=0.4", *(f"--{name}={value}" for name, value in flags.items())], scenes


def test_hard_lists_lowest_scoring_scenes_and_resumes_after_interrupt(command, tmp_path, monkeypatch):
    arguments, scenes = command
    groups, batch_starts = list(scenes.values()), []

    def replay_plans(self, requests, seeds, *limits):
        batch_starts.append(seeds[0, 0] // 12)
        if len(batch_starts) == 2:
            raise KeyboardInterrupt
        return [
            [Plan(np.reshape(case["plan"], (8, 3))) for case in groups[row[0] // len(row)][: len(row)]] for row in seeds
        ]

    monkeypatch.setattr(Planner, "sample", replay_plans)
    with pytest.raises(SystemExit, match="130"):
        main([*arguments, "--plans=12"])
    with pytest.raises(SystemExit, match="scores of another model, data or --plans"):
        main([*arguments, "--plans=11"])
    main([*arguments, "--plans=12"])
    assert batch_starts == [0, 4, 4] and [path.name for path in tmp_path.glob("*hard*")] == ["hard.txt"]
    means = {token: np.mean([case["score"] for case in cases[:12]]) for token, cases in scenes.items()}
    assert (tmp_path / "hard.txt").read_text().split() == sorted(means, key=means.get)[:2]
    with pytest.raises(SystemExit, match="already exists"):
        main(arguments)


@pytest.mark.slow
def test_hard_rejects_model_whose_plans_all_score_zero(command, tmp_path):
    with pytest.raises(SystemExit, match="cannot rank"):
        main([*command[0], "--plans=2"])
    assert not (tmp_path / "hard.txt").exists()
