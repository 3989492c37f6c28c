"""Tests of the result files that other tools write, and of the protection of output files."""

import json

import pytest

from latentvla_jax.data.sources import open_samples
from latentvla_jax.evaluation.options import PROTOCOLS
from latentvla_jax.tokenization.trajectory import parse_waypoints
from tests.fixtures.result_rows import make_result_row, make_scene_row, make_trajectory


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_llama_factory_rows_are_scored_against_their_labels(evaluate, write_json, data):
    results = data / "cases/results/llamafactory.jsonl"
    scenes = [make_scene_row(1), make_scene_row(3)]
    for flags in ({}, {"test_set_path": write_json("test.json", scenes)}):
        summary = evaluate("impromptu", results, **flags)
        assert (summary["samples"], summary["failed"], summary["ade"]) == (2, 0, 0.5)
    with pytest.raises(SystemExit, match=r"line 1 matches .*row 1, but their ground-truth answers differ"):
        evaluate("impromptu", results, test_set_path=write_json("test.json", scenes[::-1]))


def test_repeated_test_rows_are_scored_and_counted(evaluate, write_json, data):
    results, test_set = data / "cases/results/repeated.jsonl", data / "cases/results/repeated_test.jsonl"
    rows = read_lines(results)
    for path in (results, write_json("once.json", rows[:2])):
        summary = evaluate("impromptu", path, test_set_path=test_set)
        assert [summary[key] for key in ("samples", "repeated", "failed", "ade")] == [3, 1, 0, 0.5]
    with pytest.raises(SystemExit, match=r"row 1 and .*row 4 are results for the same scene"):
        evaluate("impromptu", write_json("extra.json", [*rows, rows[0]]), test_set_path=test_set)


def test_repeats_with_different_plans_require_test_set(evaluate, write_json):
    def write_results(*offsets):
        rows = [make_result_row(0, left, GT=str(make_trajectory(0).tolist())) for left in offsets]
        return write_json("r.json", rows)

    assert evaluate("impromptu", write_results(1, 1))["repeated"] == 1
    with pytest.raises(SystemExit, match=r"row 1 and .*row 2 are results for the same scene.*--test_set_path"):
        evaluate("impromptu", write_results(1, 3))
    test_set = write_json("test.json", [make_scene_row(0, idx=index) for index in (1, 2)])
    assert evaluate("impromptu", write_results(1, 3), test_set_path=test_set)["ade"] == 2


@pytest.mark.parametrize(("result_frames", "test_frames"), [(2, 1), (1, 2)])
def test_matching_uses_current_frame_if_image_counts_differ(evaluate, write_json, result_frames, test_frames):
    def list_images(scene, count):
        return [f"log/{scene}.png", f"log/{scene + 1}.png"][-count:]

    rows = [make_result_row(scene, messages=[], images=list_images(scene, result_frames)) for scene in range(3)]
    scenes = [make_scene_row(scene, images=list_images(scene, test_frames)) for scene in range(3)]
    summary = evaluate("impromptu", write_json("r.json", rows), test_set_path=write_json("test.json", scenes))
    assert (summary["failed"], summary["ade"]) == (0, 0)


@pytest.mark.parametrize("template", ["[{}]", '{{"predictions": {}}}', '{{"waypoints": [], "GT": {}}}\n'])
@pytest.mark.parametrize("depth", [2_000, 200_000])
def test_deeply_nested_json_error_names_file(evaluate, tmp_path, template, depth):
    (tmp_path / "r.json").write_text(template.format("[" * depth + "]" * depth))
    with pytest.raises(SystemExit, match=r"r\.json"):
        evaluate("impromptu", tmp_path / "r.json")


def test_path_flags_expand_home_directory(evaluate, write_json, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    write_json("r.json", [make_result_row(0, 1)])
    write_json("test.json", [make_scene_row(0)])
    flags = {"test_set_path": "~/test.json", "image_base_path": "~", "per_sample": "~/s.csv"}
    assert evaluate("impromptu", "~/r.json", **flags)["ade"] == 1 and (tmp_path / "s.csv").exists()
    with pytest.raises(SystemExit, match=str(tmp_path)):
        evaluate("impromptu", "~/r.json", frame_tokenizer="~/absent", **flags)


@pytest.mark.parametrize(("flag", "name"), [("per_sample", ""), ("report", "index.html"), ("submission", "")])
def test_edited_output_is_not_overwritten(evaluate, data, tmp_path, flag, name):
    directory, path = data / "cases/results", tmp_path / "output" / name
    flags = {"test_set_path": directory / "converted_test.jsonl", flag: tmp_path / "output", "report_cases": 0}
    for _ in range(2):
        evaluate("navsim", directory / "converted.json", **flags)
    edited = path.read_bytes().replace(b"\n", b",my note\n")
    path.write_bytes(edited)
    with pytest.raises(SystemExit, match=f"--{flag} would overwrite {path}, which was edited"):
        evaluate("navsim", directory / "converted.json", **flags)
    assert path.read_bytes() == edited


@pytest.mark.parametrize("name", ["sharegpt", "image_objects", "planning_tags"])
def test_results_match_test_rows_of_other_tools(evaluate, write_json, data, name):
    test_set = data / "cases/rows" / f"{name}.jsonl"
    answers = [sample.answer for sample in open_samples(str(test_set))]
    benchmark = next(key for key, protocol in PROTOCOLS.items() if protocol.shape == parse_waypoints(answers[0]).shape)
    rows = [
        row | {"response": answer, "labels": answer} for row, answer in zip(read_lines(test_set), answers, strict=True)
    ]
    summary = evaluate(benchmark, write_json("r.json", rows[::-1]), test_set_path=test_set)
    assert (summary["samples"], summary["failed"], summary["ade"]) == (2, 0, 0)


def test_planning_tags_are_parsed_in_outputs_and_labels(evaluate, write_json, data):
    answer = read_lines(data / "cases/rows/planning_tags.jsonl")[0]["messages"][-1]["content"]
    summary = evaluate("nuscenes", write_json("r.json", [{"predict": answer, "label": answer}]))
    assert "<PLANNING>" in answer and (summary["failed"], summary["ade"]) == (0, 0)


def test_implausible_label_in_result_row_is_rejected(evaluate, write_json):
    with pytest.raises(SystemExit, match=r"r\.json, row 1: The answer"):
        evaluate("impromptu", write_json("r.json", [make_result_row(0, GT=make_trajectory(0, left=-4e5).tolist())]))
