"""Tests that `evaluate_model` requests only the outputs that a method supports, using a fake planner."""

import csv
import dataclasses
import json
import types
import weakref

import numpy as np
import pytest
from etils import epath

from latentvla_jax.data.readers.log import LogSamples
from latentvla_jax.data.sample import Sample
from latentvla_jax.evaluation.evaluate_model import evaluate_model
from latentvla_jax.inference.outputs import Plan
from latentvla_jax.inference.request import Request
from latentvla_jax.methods.processor import AssistantPrefix
from latentvla_jax.tokenization.trajectory import parse_waypoints
from latentvla_jax.utils.errors import InputError
from tests.fixtures.driving_logs import make_noise_image, make_straight_frames
from tests.fixtures.report_parser import ParsedPage

DECISION = "The ego should stop and keep lane."


class FakePlanner:
    """Plans 1 m left of the ground truth, is correct on every second sample, and outputs the time as perception."""

    assets, memory, prompt_format, device = {}, {}, None, types.SimpleNamespace(platform="cpu")

    def __init__(self, outputs, plan_output="answer", think=False):
        self.has_output = outputs.__contains__
        self.requested_outputs, self.perceptions, self.max_live_perceptions = [], [], 0
        self.name, self.plan_output, self.settings = "scripted", plan_output, types.SimpleNamespace(think=think)
        self.method = self.processor = self

    def compute_max_new_tokens(self, samples):
        return 20

    def prepare_sample(self, sample):
        return Request({"sample": sample}, AssistantPrefix(), sample.prompt, None)

    def run_requests(self, requests, options, batch_size):
        assert all(map(self.has_output, options.outputs))
        self.requested_outputs += options.outputs * len(requests)
        return [self.plan(request.arrays["sample"], options) for request in requests]

    def plan(self, sample, options):
        plan, is_correct = Plan(), sample.time % 1 == 0
        if options.perception:
            plan.perception = {"time": np.array([sample.time])}
            self.perceptions.append(weakref.ref(plan.perception["time"]))
            self.max_live_perceptions = max(
                self.max_live_perceptions, sum(reference() is not None for reference in self.perceptions)
            )
        elif sample.task:
            plan.text = f">{sample.answer if is_correct else 'No'}</answer>"
        else:
            plan.waypoints = parse_waypoints(sample.answer) + np.array([0, 1, 0])
            if options.head:
                plan.waypoints = plan.head_waypoints = plan.waypoints[:6, :2]
            if options.reasoning or self.settings.think:
                plan.reasoning = DECISION if is_correct else ""
        return plan

    def score_perception(self, perceptions, samples):
        return {
            "seen": sum(
                perception["time"][0] == sample.time for perception, sample in zip(perceptions, samples, strict=True)
            )
        }

    def draw_perception(self, perception, sample):
        return {f"seen at {perception['time'][0]} in {sample.token}.": make_noise_image(0)}


@pytest.fixture(scope="module")
def log_samples():
    """The last 8 of 20 samples have no answer."""
    return [
        dataclasses.replace(sample, reasoning=DECISION)
        for sample in LogSamples("a", make_straight_frames(20), frame_indices=range(20))
    ]


@pytest.fixture(autouse=True)
def skip_plan_grid(monkeypatch):
    monkeypatch.setattr(
        "latentvla_jax.evaluation.evaluate_model.draw_plan_grid", lambda *_: None
    )  # Slow, and covered by test_report.py.


def make_questions(task):
    return [
        Sample(f"row {index}", [make_noise_image(index)], "<image>Moving?", "Yes", task=task, time=index / 2)
        for index in range(4)
    ]


@pytest.mark.parametrize(("outputs", "think"), [(["answer", "reasoning"], False), (["answer"], True)])
def test_evaluate_model_scores_reasoning_on_every_sample(log_samples, tmp_path, outputs, think):
    scores = evaluate_model(FakePlanner(outputs, think=think), log_samples, epath.Path(tmp_path))
    assert (scores["samples"], scores["ade"], scores["meta_action_accuracy"]) == (12, 1, 0.5)
    with (tmp_path / "report" / "samples.csv").open() as file:
        rows = [(row["token"], float(row["fde"]), float(row["meta_action"])) for row in csv.DictReader(file)]
    assert rows == [(f"a{index}", 1, 1 - index % 2) for index in range(12)]


def test_evaluate_model_keeps_edited_table(log_samples, tmp_path):
    for edit in ("", "", "my note"):
        evaluate_model(FakePlanner(["answer"]), log_samples[:1], epath.Path(tmp_path))
        with (tmp_path / "report" / "samples.csv").open("a") as file:
            file.write(edit)
    evaluate_model(FakePlanner(["answer"]), log_samples[:1], epath.Path(tmp_path))
    tables = {path.name: "my note" in path.read_text() for path in tmp_path.glob("report/samples.*")}
    assert tables == {"samples.csv": False, "samples.csv.1": True}


def test_evaluate_model_uses_head_and_frees_perceptions(log_samples, tmp_path):
    planner = FakePlanner(["head", "perception"], plan_output="head")
    scores = evaluate_model(planner, log_samples[::-1], epath.Path(tmp_path))
    assert (scores["ade"], scores["ade_constant_velocity"], scores["seen"]) == (1, 0, 20)
    assert not scores.keys() & {"ade_head", "meta_action_accuracy"}
    assert planner.requested_outputs.count("perception") == 20 and planner.max_live_perceptions < 8
    text = ParsedPage(tmp_path / "report" / "index.html").text
    assert all(f"seen at {index / 2} in a{index}." in text for index in range(2, 12)) and text.count("seen at") == 10
    assert (tmp_path / "report" / "perception.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("plan_count", [0, 2])
def test_evaluate_model_reports_metrics_per_question_benchmark(log_samples, tmp_path, plan_count):
    samples = [
        *make_questions("motion_state"),
        *log_samples[:plan_count],
        *make_questions("own"),
        *make_questions("surds/yaw"),
    ]
    scores = evaluate_model(FakePlanner(["answer"]), samples, epath.Path(tmp_path))
    assert (scores["questions"]["samples"], scores["motion_state"]["accuracy"]) == (12, 0.5)
    assert scores["own"]["exact_match"] == scores["surds"]["exact_match"] == 0.5  # These have no `pair`.
    assert ("ade" in scores) == bool(plan_count) and json.dumps(scores, allow_nan=False)
    assert (
        ParsedPage(tmp_path / "report" / ("questions.html" if plan_count else "index.html")).text.count("Moving?") == 12
    )


def test_evaluate_model_pdms_matches_official_with_caches(log_samples, data, tmp_path):
    case = next(case for case in json.loads((data / "pdm/v1/cases.json").read_text()) if 0.5 < case["score"] < 1)
    ground_truth = np.reshape(case["plan"], (8, 3)) - [0, 1, 0]
    sample = dataclasses.replace(log_samples[0], token=case["token"], answer=str(ground_truth.tolist()), scene=None)
    scores = evaluate_model(FakePlanner(["answer"]), [sample], epath.Path(tmp_path), str(data / "pdm/v1/cache"))
    assert scores["pdms"] == pytest.approx(case["score"], abs=1e-6) and "reference" not in scores
    with pytest.raises(InputError, match=r"no metric cache for 1 scene\(s\): 'a0'"):
        evaluate_model(FakePlanner([]), [sample, log_samples[0]], epath.Path(tmp_path), str(data / "pdm/v1/cache"))
