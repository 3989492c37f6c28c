"""Tests of `evaluate` on NAVSIM's metric caches."""

import csv
import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from latentvla_jax.cli.main import main
from latentvla_jax.data.metric_cache import MetricCaches
from latentvla_jax.data.metric_cache.parser import ObjectStub
from latentvla_jax.evaluation.navsim import score_plans
from latentvla_jax.evaluation.submission import write_submission
from latentvla_jax.utils.errors import InputError
from latentvla_jax.utils.safe_pickle import load_restricted_pickle
from tests.fixtures.driving_logs import make_navsim_frames, write_navsim_logs


@pytest.fixture(autouse=True)
def temporary_cache_home(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))


def load_golden_cases(data, version):
    """Returns one golden case per scene, preferably one on which v1.0 and v1.1 disagree."""
    cases = json.loads((data / "pdm" / version / "cases.json").read_text())
    cases.sort(key=lambda case: (case.get("v1_0", case)["score"] != case["score"], case["score"]))
    return list({case["token"]: case for case in cases}.values())


def make_plan_row(case, **names):
    return {"output_text": json.dumps(case["plan"])[2:-1] + "</answer><|im_end|>"} | names


@pytest.fixture
def v1_data(data):
    return load_golden_cases(data, "v1"), data / "pdm" / "v1" / "cache"


@pytest.mark.parametrize("key", ["token", "id", "images"])
def test_pdms_matches_official_for_each_identifier(evaluate, write_json, v1_data, key):
    cases, cache = v1_data
    template = "log/CAM_F0/{}.jpg" if key == "images" else "{}"
    results = write_json("r.json", [make_plan_row(case, **{key: template.format(case["token"])}) for case in cases])
    summary = evaluate("navsim", results, metric_cache=cache)
    assert (summary["samples"], summary["failed"], summary["traffic"]) == (24, 0, "log_replay")
    for name, official in {"pdms": "score", "comfort": "comfort"}.items():
        assert summary[name] == pytest.approx(np.mean([case[official] for case in cases]), abs=1e-4)


def test_scorer_version_flag_selects_v1_0(evaluate, write_json, v1_data):
    cases, cache = v1_data
    results = write_json("r.json", [make_plan_row(case, token=case["token"]) for case in cases])
    summary = evaluate("navsim", results, metric_cache=cache, scorer_version="v1.0")
    old, new = (np.mean([view(case)["score"] for case in cases]) for view in (lambda case: case["v1_0"], dict))
    assert summary["pdms"] == pytest.approx(old, abs=1e-4) != new
    assert "v1.0" in summary["scorer"]


def test_pdms_is_zero_for_failed_plan(evaluate, write_json, v1_data, tmp_path):
    cases, cache = v1_data
    rows = [make_plan_row(case, token=case["token"]) for case in cases[1:]]
    rows[0]["output_text"] = rows[0]["output_text"][:40]
    summary = evaluate("navsim", write_json("r.json", rows), metric_cache=cache, report=tmp_path)
    total = sum(case["score"] for case in cases[2:])
    assert (summary["samples"], summary["failed"], summary["missing"]) == (24, 2, 1)
    assert (summary["pdms"], summary["upstream"]["pdms"]) == pytest.approx((total / 24, total / 22), abs=1e-4)
    assert '<polygon class="box"' in (tmp_path / "index.html").read_text()


def test_tokens_are_read_from_test_set(evaluate, write_json, v1_data):
    cases, cache = v1_data
    messages = [{"role": "user", "content": "<image>Drive."}]
    scenes = [
        {"token": case["token"], "images": [f"{index}.jpg"], "messages": messages}
        for index, case in enumerate(cases[:3])
    ]
    results = write_json(
        "r.json", [make_plan_row(case, images=[f"/far/{index}.jpg"]) for index, case in enumerate(cases[:3])]
    )
    summary = evaluate("navsim", results, metric_cache=cache, test_set_path=write_json("test.json", scenes))
    assert summary["pdms"] == pytest.approx(np.mean([case["score"] for case in cases[:3]]), abs=1e-4)
    with pytest.raises(SystemExit, match="--test_set_path"):
        evaluate("navsim", results, metric_cache=cache)
    scenes[1]["token"] = "nowhere"
    with pytest.raises(SystemExit, match=r"--metric_cache: .* for 1 scene\(s\): 'nowhere'"):
        evaluate("navsim", results, metric_cache=cache, test_set_path=write_json("test.json", scenes))


def test_epdms_matches_official_without_previous_frame(evaluate, write_json, data, tmp_path):
    cases = {case["token"]: case for case in load_golden_cases(data, "v2")}
    results = write_json("r.json", [make_plan_row(case, token=token) for token, case in cases.items()])
    summary = evaluate("navsim_v2", results, metric_cache=data / "pdm/v2/cache", per_sample=tmp_path / "s.csv")
    lines = list(csv.DictReader((tmp_path / "s.csv").read_text().splitlines()))
    first = [line for line in lines if cases[line["token"]]["previous_token"] is None]
    assert [float(line["epdms"]) for line in first] == pytest.approx(
        [cases[x["token"]]["score"] for x in first], abs=1e-3
    )
    assert first
    assert summary["epdms"] == pytest.approx(np.mean([float(line["epdms"]) for line in lines]))


@pytest.mark.parametrize(
    ("benchmark", "flags", "message"),
    [
        ("navsim", {"traffic": "reactive"}, "reactive traffic is not implemented"),
        ("navsim_v2", {"two_stage": True}, "two-stage"),
        ("navsim_v2", {}, r"NAVSIM v1 metric cache, but scorer v2\.2"),
        ("navsim", {"scorer_version": "v2.2"}, "v1.1 or v1.0"),
    ],
)
def test_evaluate_rejects_unsupported_modes(evaluate, write_json, v1_data, benchmark, flags, message):
    cases, cache = v1_data
    with pytest.raises(SystemExit, match=message):
        evaluate(
            benchmark,
            write_json("r.json", [make_plan_row(cases[0], token=cases[0]["token"])]),
            metric_cache=cache,
            **flags,
        )


def test_submission_needs_every_plan_but_no_cache(evaluate, write_json, tmp_path):
    text, head = np.arange(24.0).reshape(8, 3), np.ones((8, 3))
    rows = [make_plan_row({"plan": text.tolist()}, token=token, float_pred=head.tolist()) for token in "ab"]
    results, target = write_json("r.json", [*rows, {"token": "c", "error": "no image"}]), tmp_path / "submission.pkl"
    with pytest.raises(SystemExit, match="1 of 3 scenes have no plan, such as c"):
        evaluate("navsim", results, submission=target)
    assert not target.exists()
    for plans, plan in {"text": text, "head": head}.items():
        evaluate("navsim", results, submission=target, plans=plans, stand_still=True, team_name="Us")
        expected = {"a": plan.copy(), "b": plan.copy(), "c": 0 * plan}
        write_submission(tmp_path / "expected.pkl", expected, {"team_name": "Us"})
        assert target.read_bytes() == (tmp_path / "expected.pkl").read_bytes()


def test_submission_rejects_missing_tokens_and_prefilled_waypoints(evaluate, write_json, v1_data, data, tmp_path):
    (cases, cache), target = v1_data, tmp_path / "submission.pkl"
    with pytest.raises(SystemExit, match=r"row 1 has no `token`.*prepare navsim --test_split.*test\.jsonl"):
        evaluate("navsim", data / "navsim/released_results.json", submission=target)
    prefilled_row = {
        "token": "a",
        "answer_prefix": f"{cases[0]['plan'][0]},",
        "output_text": str(cases[0]["plan"][1:])[1:-1],
    }
    with pytest.raises(SystemExit, match="--prefix_k"):
        evaluate("navsim", write_json("r.json", [prefilled_row]), submission=target)
    assert not target.exists()
    with pytest.raises(SystemExit, match=r"--metric_cache: .*--prefix_k"):
        evaluate("navsim", write_json("r.json", [prefilled_row | {"token": cases[0]["token"]}]), metric_cache=cache)

    rows = [make_plan_row(case, id=index, images=[f"{case['token']}.jpg"]) for index, case in enumerate(cases)]
    evaluate("navsim", write_json("r.json", rows), submission=target, metric_cache=cache)
    assert all(case["token"].encode() in target.read_bytes() for case in cases) and "truncated" not in evaluate.log
    evaluate("navsim", write_json("r.json", [make_plan_row(cases[0], token="a")]), submission=target)
    assert "has 1 scenes, but navtest has 12146" in evaluate.log and "without --team_name, " in evaluate.log


@pytest.mark.parametrize(
    "directory", ["frames", "navsim/dataset/sensor_blobs/test/{log}/CAM_F0", "file:///mnt/{log}/CAM_F0"]
)
def test_tokens_are_read_from_prepared_test_set(evaluate, write_json, v1_data, data, tmp_path, capsys, directory):
    cases, cache = v1_data
    rows, logs = json.loads((data / "navsim/released_results.json").read_text())[:2], {}
    for index, (row, case) in enumerate(zip(rows, cases, strict=False)):
        log, content = f"log{index}", row["messages"][0]["content"][0]
        name = os.path.basename(content["image"])
        logs[log] = frames = make_navsim_frames([(step, 0, 0) for step in range(14)], name=log)
        frames[3]["token"], frames[3]["cams"]["CAM_F0"]["data_path"] = case["token"], f"{log}/CAM_F0/{name}"
        (blobs := tmp_path / "sensor_blobs/test" / log / "CAM_F0").mkdir(parents=True)
        Image.new("RGB", (32, 18)).save(blobs / name)
        content["image"] = f"{directory.format(log=log)}/{name}"
        row |= make_plan_row(case, GT="")
    write_navsim_logs(tmp_path, "test", **logs)
    main(["prepare", "navsim", f"--root={tmp_path}", "--test_split=test", f"--output={tmp_path}/records"])
    capsys.readouterr()
    with pytest.raises(SystemExit, match=r"prepare navsim --test_split.*test\.jsonl"):
        evaluate("navsim", write_json("r.json", rows), metric_cache=cache)
    summary = evaluate(
        "navsim", write_json("r.json", rows), metric_cache=cache, test_set_path=tmp_path / "records/test.jsonl"
    )
    assert (summary["samples"], summary["failed"]) == (2, 0)
    assert summary["pdms"] == pytest.approx(np.mean([case["score"] for case in cases[:2]]), abs=1e-4)


def read_submitted_plans(path):
    classes = (
        "navsim.common.dataclasses.Trajectory",
        "nuplan.planning.simulation.trajectory.trajectory_sampling.TrajectorySampling",
    )
    (trajectories,) = load_restricted_pickle(path.read_bytes(), dict.fromkeys(classes, ObjectStub))["predictions"]
    return {token: trajectory.poses.tolist() for token, trajectory in trajectories.items()}


def test_evaluate_scores_official_converted_file(evaluate, write_json, data, tmp_path):
    directory, target = data / "navsim/navtest", tmp_path / "submission.pkl"
    converted, test_set = directory / "converted_results_20.json", directory / "test_20.json"
    rows = json.loads(converted.read_text())["predictions"]
    errors = np.array([np.subtract(row["pre_traj"], json.loads(row["gt_traj"]))[:, :2] for row in rows])
    for flags in ({}, {"test_set_path": test_set}):
        summary = evaluate("navsim", converted, **flags)
        assert (summary["samples"], summary["failed"], summary["resampled"]) == (20, 0, "logs")
        assert summary["ade"] == pytest.approx(np.linalg.norm(errors, axis=-1).mean())
        assert summary["command_protocol"] == "unknown" and "latency" not in summary  # The template's are not used.
        with pytest.raises(SystemExit, match="row 1 has no `token`"):
            evaluate("navsim", converted, submission=target, **flags)
    assert not target.exists()

    with (directory / "official_scores_20.csv").open() as file:
        token_by_id = {line["cur_id"]: line["token"] for line in csv.DictReader(file)}
    scenes = [
        scene | {"token": token_by_id[f"navsim_4s_test_{scene['idx'] - 1:08}"]}
        for scene in json.loads(test_set.read_text())
    ]
    evaluate("navsim", converted, test_set_path=write_json("test.json", scenes[::-1]), submission=target)
    assert read_submitted_plans(target) == {token_by_id[row["id"]]: row["pre_traj"] for row in rows}


def test_submission_is_never_keyed_by_counts(evaluate, write_json, data, tmp_path):
    directory, target = data / "cases/results", tmp_path / "submission.pkl"
    with pytest.raises(SystemExit, match="row 1: `token` 131 is a number"):
        evaluate("navsim", write_json("r.json", [{"token": 131, "waypoints": [[0] * 3] * 8}]), submission=target)
    summary = evaluate(
        "navsim", directory / "converted.json", test_set_path=directory / "converted_test.jsonl", submission=target
    )
    assert (summary["samples"], summary["ade"]) == (3, 0.5)
    assert list(read_submitted_plans(target)) == [f"a1b2c3d4e5f6000{number}" for number in (1, 2, 3)]


@pytest.mark.parametrize("indent", [None, 2])
def test_wrapped_results_are_read_in_any_key_order(evaluate, data, tmp_path, indent):
    wrapper, path = json.loads((data / "cases/results/wrapped_key_order.json").read_text()), tmp_path / "r.json"
    path.write_text(json.dumps({"notes": "x" * 10_000, "results": {"pdms": 1}} | wrapper, indent=indent))
    evaluate("navsim", path, submission=tmp_path / "s.pkl")
    assert read_submitted_plans(tmp_path / "s.pkl") == {row["token"]: row["pre_traj"] for row in wrapper["predictions"]}
    for text, message in {path.read_text()[:-9]: "not valid JSON", '{"predictions": [{}]}': "row 1: Not a"}.items():
        path.write_text(text)
        with pytest.raises(SystemExit, match=message):
            evaluate("navsim", path)


def test_partial_cache_error_names_missing_scenes(evaluate, write_json, v1_data, data, tmp_path):
    results, target = data / "cases/results/all_24_scenes.json", tmp_path / "submission.pkl"
    cache = shutil.copytree(v1_data[1], tmp_path / "cache")
    removed_log = next(cache.glob("*/unknown")).parent
    missing = {path.name for path in removed_log.glob("*/*")}
    shutil.rmtree(removed_log)
    rows = json.loads(results.read_text())

    def check_error(path, **flags):
        with pytest.raises(SystemExit, match=f"no metric cache for {len(missing)} scene") as error:
            evaluate("navsim", path, metric_cache=cache, submission=target, **flags)
        assert {row["token"] for row in rows if row["token"] in str(error.value)} == missing and not target.exists()

    check_error(write_json("subset.json", [row for row in rows if row["token"] not in missing]))
    shutil.rmtree(cache / "metadata")
    check_error(results)
    check_error(write_json("ids.json", [{"id": row["token"], "waypoints": row["waypoints"]} for row in rows]))
    messages = [{"role": "user", "content": "<image>Drive."}]
    scenes = [{"token": row["token"], "images": ["a.jpg"], "messages": messages} for row in rows]
    check_error(results, test_set_path=write_json("test.json", scenes))
    with pytest.raises(InputError, match=f"no metric cache for {len(missing)} scene"):
        score_plans(MetricCaches(cache), {row["token"]: row["waypoints"] for row in rows})


def test_summary_records_command_protocol(evaluate, write_json, data):
    paper_results = data / "navsim/navtest/released_results_200.json"
    rows = json.loads(paper_results.read_text().replace("MOVE FORWARD", "TURN LEFT", 3))
    summary = evaluate("navsim", paper_results, write_json("r.json", rows))
    assert [(model["command_protocol"], model["commands"]) for model in (summary, *summary["compared"])] == [
        ("constant", {"MOVE FORWARD": 200}),
        ("per_scene", {"MOVE FORWARD": 197, "TURN LEFT": 3}),
    ]


def test_repeated_scene_has_same_epdms(evaluate, write_json, data):
    cases = load_golden_cases(data, "v2")
    messages = [{"role": "user", "content": "<image>Drive."}]
    scenes = [{"token": case["token"], "images": ["a.jpg"], "messages": messages} for case in cases]
    results = write_json("r.json", [make_plan_row(case, token=case["token"]) for case in cases])
    once, twice = (
        evaluate("navsim_v2", results, metric_cache=data / "pdm/v2/cache", test_set_path=write_json("t.json", rows))
        for rows in (scenes, 2 * scenes)
    )
    assert (twice["repeated"], twice["epdms"]) == (len(cases), pytest.approx(once["epdms"]))
    assert twice["partial"] == {name: 2 * count for name, count in once["partial"].items()} != {}


def test_scoring_functions_reject_wrong_types(v1_data, tmp_path):
    caches, plan, path = MetricCaches(v1_data[1]), np.zeros((8, 3)), tmp_path / "s.pkl"
    plans = {caches.tokens[0]: plan}
    for message, function, *arguments in [
        ("folder should", MetricCaches, None),
        ("token should", caches.load, ["a"]),
        ("caches should", score_plans, str(v1_data[1]), plans),
        ("plans should map", score_plans, caches, [plan]),
        ("scene a should be an array", score_plans, caches, {"a": [[1, 2], [3]]}),
        ("version should", score_plans, caches, plans, 1.1),
        ("workers should", score_plans, caches, plans, "v1.1", "2"),
        ("path should", write_submission, None, plans, {}),
        ("team should", write_submission, path, plans, "Us"),
        ("Each key of plans", write_submission, path, {131: plan}, {}),
        ("'131' of plans is a number", write_submission, path, {"131": plan}, {}),
        ("scene a should be an array", write_submission, path, {"a": "plan"}, {}),
    ]:
        with pytest.raises(InputError, match=message):
            function(*arguments)


@pytest.mark.parametrize(("benchmark", "version", "total"), [("navsim", "v1", "pdms"), ("navsim_v2", "v2", "epdms")])
def test_comparison_reads_caches_once(evaluate, write_json, data, monkeypatch, benchmark, version, total):
    cases, cache = load_golden_cases(data, version), data / "pdm" / version / "cache"
    good = write_json("a.json", [make_plan_row(case, token=case["token"]) for case in cases])
    slow = write_json(
        "b.json", [{"token": c["token"], "waypoints": (0.5 * np.array(c["plan"])).tolist()} for c in cases[1:]]
    )
    separate_scores = [evaluate(benchmark, file, metric_cache=cache)[total] for file in (good, slow)]
    streams, stream = [], MetricCaches.iterate_scenes
    monkeypatch.setattr(MetricCaches, "iterate_scenes", lambda *arguments: streams.append(1) or stream(*arguments))
    summary = evaluate(benchmark, good, slow, metric_cache=cache)
    assert [summary[total], summary["compared"][0][total]] == pytest.approx(separate_scores)
    assert len(streams) == 1 and separate_scores[0] != separate_scores[1]


@pytest.mark.slow
def test_scorer_enables_cpu_when_jax_platforms_omits_it(write_json, v1_data):
    cases, cache = v1_data
    results = write_json("r.json", [make_plan_row(case, token=case["token"]) for case in cases])
    command = [sys.executable, "-c", "from latentvla_jax.cli.main import main; main()", "evaluate"]
    command += ["--benchmark=navsim", f"--results={results}", f"--metric_cache={cache}"]
    stdout = subprocess.check_output(command, env=os.environ | {"JAX_PLATFORMS": "cuda"})
    assert json.loads(stdout)["pdms"] == pytest.approx(np.mean([case["score"] for case in cases]), abs=1e-4)
