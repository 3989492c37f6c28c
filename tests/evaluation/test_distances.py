import csv
import json
import os
import random
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from latentvla_jax.inference.result_writer import ResultWriter
from tests.fixtures.result_rows import make_result_row, make_scene_row, make_trajectory


@pytest.fixture
def scenes(write_json):
    return write_json("test.json", [make_scene_row(scene) for scene in range(3)])


@pytest.mark.parametrize(
    ("benchmark", "test_set", "flags", "expected"),
    [
        ("roadwork", None, {"image_size": "1920x1080"}, (400, 10.633655, 23.715128)),
        ("roadwork", "test.json", {"image_size": "1920x1080"}, (400, 10.633655, 23.715128)),
        ("impromptu", "test.jsonl", {}, (200, 1.452609, 3.982727)),
        ("apr1", "test.jsonl", {}, (200, 4.008492, 11.766720)),
    ],
)
def test_evaluate_reproduces_official_metrics_in_any_row_order(
    evaluate, write_json, data, benchmark, test_set, flags, expected
):
    rows = json.loads((data / benchmark / "released_results.json").read_text())
    random.Random(0).shuffle(rows)
    flags = flags | ({"test_set_path": data / benchmark / test_set} if test_set else {})
    summary = evaluate(benchmark, write_json("results.json", rows), **flags)
    for metrics in (summary, summary["upstream"]):
        assert (metrics["samples"], metrics["ade"], metrics["fde"]) == pytest.approx(expected, abs=1e-6)
    assert summary["failed"] == 0


def test_plans_flag_selects_text_or_head_plans(evaluate, data):
    file = data / "navsim" / "released_results.json"
    rows = json.loads(file.read_text())
    ground_truths = np.array([json.loads(f"[{row['GT']}]") for row in rows])
    text_plans = [json.loads(f"[[{row['output_text'].partition('<')[0]}]") for row in rows]
    for plans, waypoints in {"text": text_plans, "head": [row["float_pred"] for row in rows]}.items():
        errors = np.linalg.norm((waypoints - ground_truths)[..., :2], axis=-1)
        assert evaluate("navsim", file, plans=plans)["ade"] == pytest.approx(errors.mean())
    assert "PDMS needs --metric_cache" in evaluate.log


def test_l2_is_error_at_each_second(evaluate, write_json):
    plan = make_trajectory(0) + np.outer(np.arange(10), (0.6, 0.8))
    row = {"response": f"<answer>{plan.tolist()}.\n</answer>", "labels": make_scene_row(0)["messages"][1]["content"]}
    summary = evaluate("impromptu", write_json("swift.json", [row | {"images": [{"path": "a.jpg"}]}]))
    metrics = [summary[name] for name in ("l2_1s", "l2_2s", "l2_3s", "l2_4s", "l2", "ade", "fde")]
    assert metrics == pytest.approx([1, 3, 5, 7, 4, 4.5, 9])


@pytest.mark.parametrize(
    "failed_rows",
    [
        [],
        [make_result_row(2, points=3)],
        [make_result_row(2, points=11)],
        [make_result_row(2, left=1e200)],
        [make_result_row(2, output_text="I would drive on.")],
        [make_result_row(2, output_text=None)],
        [make_result_row(2, error="out of memory")],
    ],
    ids=["missing", "short", "long", "huge", "unparsable", "null", "error"],
)
def test_failed_plan_is_stationary_and_omitted_from_upstream_metrics(evaluate, write_json, scenes, failed_rows):
    summary = evaluate(
        "impromptu",
        write_json("r.json", [*failed_rows, make_result_row(1, 1), make_result_row(0, 1)]),
        test_set_path=scenes,
    )
    assert (summary["samples"], summary["failed"], summary["missing"]) == (3, 1, not failed_rows)
    assert (summary["ade"], summary["fde"]) == pytest.approx(((1 + 1 + 1.5 * 5.5) / 3, (1 + 1 + 15) / 3))
    assert (summary["upstream"]["samples"], summary["upstream"]["ade"]) == (2, 1)


def test_roadwork_scores_last_15_points_in_pixels(evaluate, write_json, tmp_path):
    Image.new("RGB", (2000, 500)).save(tmp_path / "a.png")
    ground_truth = np.array([[500, 990 - 10 * step] for step in range(20)])
    plan = ground_truth + (3, 16)  # noqa: RUF005  6 and 8 pixels.

    def score_row(**row):
        summary = evaluate(
            "roadwork", write_json("r.json", [{"images": ["a.png"], "GT": str(ground_truth.tolist())} | row])
        )
        return summary["failed"], summary["prefilled"], summary["ade"], summary["upstream"].get("ade")

    prefix, continuation = str(ground_truth[:5].tolist())[:-1] + ",", " " + str(plan[5:].tolist())[1:]
    assert (
        score_row(output_text=continuation)
        == score_row(output_text=continuation, answer_prefix=prefix)
        == (0, 5, 10, 10)
    )
    assert score_row(output_text=str(plan.tolist())) == score_row(float_pred=plan.tolist()) == (0, 0, 10, 10)
    # A short output must not count as a longer prefix. A stationary plan is 5 to 19 steps of 5 pixels behind.
    assert score_row(output_text=" " + str(plan[5:9].tolist())[1:]) == (1, 5, 60, 10)
    (tmp_path / "a.png").unlink()
    with pytest.raises(SystemExit, match=r"row 1: .*--image_size"):
        score_row(output_text=continuation)


@pytest.mark.parametrize("key", ["id", "idx", "token"])
def test_matching_uses_id_or_token_without_images(evaluate, write_json, key):
    scenes = write_json("test.json", [make_scene_row(scene, **{key: 7 - scene}) for scene in range(3)])
    rows = [make_result_row(scene, messages=[], **{key: str(7 - scene)}) for scene in (2, 0, 1)]
    assert evaluate("impromptu", write_json("r.json", rows), test_set_path=scenes)["ade"] == 0


def test_matching_uses_row_index_for_shared_image(evaluate, write_json):
    scenes = write_json("test.json", [make_scene_row(scene, images=["log0/front/0.png"]) for scene in range(3)])
    rows = [make_result_row(scene, messages=make_result_row(0)["messages"], id=scene) for scene in (2, 0, 1)]
    assert evaluate("impromptu", write_json("r.json", rows), test_set_path=scenes)["ade"] == 0


@pytest.mark.parametrize("messages", [[], make_result_row(0)["messages"]], ids=["anonymous", "one image"])
def test_matching_needs_no_identifier_for_rows_with_ground_truth(evaluate, write_json, messages):
    results = write_json(
        "r.json",
        [
            make_result_row(index, index, GT=str(make_trajectory(index).tolist()), messages=messages)
            for index in range(3)
        ],
    )
    assert evaluate("impromptu", results)["ade"] == 1
    if not messages:
        with pytest.raises(SystemExit, match="row 1 has no token, image or id"):
            evaluate("impromptu", results, results)


def test_evaluate_scores_test_set_subset_of_results(evaluate, write_json):
    results = write_json("r.json", [make_result_row(scene) for scene in range(3)])
    summary = evaluate("impromptu", results, test_set_path=write_json("test.json", [make_scene_row(1)]))
    assert (summary["samples"], summary["unmatched"], summary["ade"]) == (1, 2, 0)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (
            [make_result_row(scene, messages=[], id=scene) for scene in range(3)],
            "No row of .* has the token, image or id",
        ),
        (
            [make_result_row(0), make_result_row(1), make_result_row(0)],
            "row 1 and .*row 3 are results for the same scene",
        ),
        ([make_result_row(0, messages=[], images=["front/0.png"])], "row 1 matches both .*row 1 and .*row 2"),
        ([make_result_row(0, GT=str(make_trajectory(1).tolist()))], "ground-truth answers differ"),
        ([make_scene_row(0)], "row 1: Not a result row"),
        ([make_result_row(0, output_text=5)], "row 1: `output_text` should be a string"),
        ([make_result_row(0, messages="hello")], "row 1: `messages`"),
    ],
)
def test_matching_rejects_invalid_rows(evaluate, write_json, scenes, rows, message):
    with pytest.raises(SystemExit, match=message):
        evaluate("impromptu", write_json("r.json", rows), test_set_path=scenes)


@pytest.mark.parametrize(
    ("benchmark", "flags", "message"),
    [
        ("impromptu", {"test_set_path": ""}, "row 1 has no `GT`. Pass --test_set_path"),
        ("apr1", {}, r"\(10 x 2\) is not a trajectory of apr1 \(8 x 2\)"),
        ("impromptu", {"plans": "head"}, "No row of .* has `float_pred`"),
        ("impromptu", {"metric_cache": "x"}, "--metric_cache does not apply"),
        ("impromptu", {"judge_model": "x"}, "--judge_model needs --judge_url"),
        ("impromptu", {"similarity_model": "x"}, "--similarity_model and --judge_url need .* reasoning"),
        ("impromptu", {"report_cases": -1}, "--report_cases should be"),
        ("impromptu", {"image_base_path": "nowhere"}, "--image_base_path: nowhere is not a directory"),
    ],
)
def test_evaluate_rejects_invalid_flags(evaluate, write_json, scenes, benchmark, flags, message):
    with pytest.raises(SystemExit, match=message):
        evaluate(benchmark, write_json("r.json", [make_result_row(0)]), **{"test_set_path": scenes} | flags)


def test_comparison_is_paired_by_scene(evaluate, write_json, scenes):
    first = write_json("a.json", [make_result_row(scene, 10 * scene) for scene in (0, 1, 2)])
    second = write_json("b.json", [make_result_row(scene, 10 * scene + 0.5) for scene in (2, 1, 0)])
    summary = evaluate("impromptu", first, second, test_set_path=scenes)
    (other,) = summary["compared"]
    assert (summary["ade"], other["ade"], other["difference"]["ade"]) == (10, 10.5, 0.5)
    assert other["difference"]["intervals"]["ade"] == [0.5, 0.5]
    assert np.ptp(other["intervals"]["ade"]) > 10


def test_comparison_counts_scene_missing_from_one_file(evaluate, write_json):
    rows = [make_result_row(scene, GT=str(make_trajectory(scene).tolist())) for scene in (0, 1)]
    rows[1]["messages"][0]["content"][0]["image"] = "other.png"
    summary = evaluate("impromptu", write_json("a.json", rows[:1]), write_json("b.json", rows))
    assert (summary["samples"], summary["missing"], summary["compared"][0]["missing"]) == (2, 1, 0)


def test_table_escapes_formulas_and_overwrites_only_tables(evaluate, write_json, scenes, tmp_path):
    rows = [make_result_row(0, 2, decoder_explain='=1+1,\n"é\ud800'), make_result_row(1, output_text=" -2+3")]
    results, table = write_json("r.json", rows), tmp_path / "new" / "scenes.csv"
    for _ in range(2):
        summary = evaluate("impromptu", results, test_set_path=scenes, per_sample=table)
    with table.open(newline="", encoding="utf-8") as file:
        lines = list(csv.DictReader(file))
    assert [line["failed"] for line in lines] == ["0", "1", "1"]
    assert np.mean([float(line["ade"]) for line in lines]) == pytest.approx(summary["ade"])
    assert (lines[0]["reasoning"], lines[1]["output_text"]) == ("'=1+1,\n\"é?", "' -2+3")
    with pytest.raises(SystemExit, match="--per_sample would overwrite"):
        evaluate("impromptu", results, test_set_path=scenes, per_sample=results)
    assert json.loads(results.read_text()) == rows


@pytest.mark.parametrize(
    ("test_prefix", "result_prefix"), [("", ""), ("", "/far/"), ("/near/a/", "a/"), ("/near/", "C:\\far\\")]
)
def test_matching_ignores_same_filename_in_other_log(evaluate, write_json, test_prefix, result_prefix):
    def count_missing_and_unmatched(scenes, results):
        rows = [
            make_result_row(index, messages=[], images=[f"{result_prefix}log{index}/front/0.png"]) for index in results
        ]
        test_set = write_json(
            "test.json", [make_scene_row(index, images=[f"{test_prefix}log{index}/front/0.png"]) for index in scenes]
        )
        summary = evaluate("impromptu", write_json("r.json", rows), test_set_path=test_set)
        return summary["missing"], summary["unmatched"]

    assert count_missing_and_unmatched([0, 1], [1, 0]) == (0, 0)
    assert count_missing_and_unmatched([0, 1], [1, 2]) == (1, 1)
    for scenes, results in [([0], [1, 2]), ([0, 1], [2])] + [([0], [1])] * ("/near/" not in test_prefix):
        with pytest.raises(SystemExit, match="No row of"):
            count_missing_and_unmatched(scenes, results)


def test_roadwork_prefix_is_detected_per_file(evaluate, write_json, tmp_path):
    ground_truth = [[500, 990 - 10 * step] for step in range(20)]

    def count_failed_and_prefilled(*outputs):
        rows = [
            {"id": index, "GT": str(ground_truth), "output_text": f"{text}</answer>"}
            for index, text in enumerate(outputs)
        ]
        summary = evaluate("roadwork", write_json("r.json", rows), image_size="1000x1000")
        return summary["failed"], summary["prefilled"]

    complete, continuation = str(ground_truth), " " + str(ground_truth[5:])[1:]
    assert count_failed_and_prefilled(complete, complete, str(ground_truth[:15])) == (1, 0)
    assert count_failed_and_prefilled(str(ground_truth[:15])) == (1, 0)
    assert count_failed_and_prefilled(continuation, continuation, " " + complete[1:]) == (1, 5)


def test_report_marks_prefilled_and_unmatched_results(evaluate, write_json, scenes, tmp_path):
    plain_results = write_json("a.json", [make_result_row(index, 1) for index in range(3)])
    first, continuation = (json.dumps(part.tolist()) for part in np.split(make_trajectory(0), [4]))
    prefilled_rows = [
        make_result_row(0, answer_prefix=first[:-1] + ",", output_text=" " + continuation[1:]),
        make_result_row(9),
    ]
    notes = "excluded from the displacement errors", "not comparable", "unmatched results"
    for files in ([plain_results], [plain_results, write_json("b.json", prefilled_rows)]):
        evaluate("impromptu", *files, test_set_path=scenes, report=tmp_path)
        assert [note in (tmp_path / "index.html").read_text() for note in notes] == [len(files) == 2] * 3


@pytest.mark.parametrize("flag", ["report", "per_sample"])
def test_evaluate_rejects_unwritable_output_before_reading(evaluate, scenes, tmp_path, flag):
    (tmp_path / "dangling").symlink_to(tmp_path / "unmounted")
    for directory in (scenes, tmp_path / "dangling"):
        with pytest.raises(SystemExit, match=f"--{flag}: .* is not a (folder|directory)"):
            evaluate("impromptu", tmp_path / "absent.json", **{flag: directory / "new" / "out"})


def test_summary_is_printed_when_report_fails(evaluate, write_json, scenes, tmp_path, monkeypatch, capsys):
    def raise_disk_full(*arguments):
        raise OSError("No space left on device")

    monkeypatch.setattr("latentvla_jax.evaluation.report.plan_page.write_plan_page", raise_disk_full)
    with pytest.raises(SystemExit, match="No space"):
        evaluate("impromptu", write_json("r.json", [make_result_row(0)]), test_set_path=scenes, report=tmp_path)
    assert json.loads(capsys.readouterr().out)["missing"] == 2


def test_waypoints_key_overrides_output_text(evaluate, write_json):
    scenes = write_json("test.json", [make_scene_row(index) for index in range(3)])
    rows = [
        make_result_row(0, output_text="<m12><m7></answer>", waypoints=make_trajectory(0, left=3).tolist()),
        make_result_row(1, left=9, waypoints=make_trajectory(1).tolist(), answer_prefix="[[1, 0], "),
        make_result_row(2, waypoints=None),
    ]
    summary = evaluate("impromptu", write_json("r.json", rows), test_set_path=scenes)
    assert (summary["failed"], summary["prefilled"], summary["upstream"]["ade"]) == (1, 1, 1.5)


def test_displacement_excludes_prefilled_waypoints(evaluate, write_json):
    prefix, continuation = (
        json.dumps(make_trajectory(0)[:4].tolist())[:-1] + ",",
        " " + json.dumps(make_trajectory(0, left=1)[4:].tolist())[1:],
    )
    summary = evaluate(
        "impromptu",
        write_json(
            "r.json", [{"GT": make_trajectory(0).tolist(), "answer_prefix": prefix, "output_text": continuation}]
        ),
    )
    assert (summary["prefilled"], summary["ade"], summary["l2_3s"], summary["upstream"]["ade"]) == (4, 1, 1, 0.6)
    assert not summary.keys() & {"l2_1s", "l2_2s", "l2"}


@pytest.mark.parametrize("key", ["waypoints", "output_text"])
def test_evaluate_rejects_plans_of_other_shape(evaluate, write_json, scenes, key):
    serialize = str if key == "output_text" else list
    rows = [make_result_row(index, **{key: serialize(make_trajectory(index, points=6).tolist())}) for index in range(3)]
    with pytest.raises(SystemExit, match=r"are 6 x 2 numbers, but impromptu scores 10 x 2.*--benchmark=nuscenes"):
        evaluate("impromptu", write_json("r.json", rows), test_set_path=scenes)
    assert (
        evaluate("impromptu", write_json("r.json", [*rows[:2], make_result_row(2)]), test_set_path=scenes)["failed"]
        == 2
    )
    assert "2 results of" in evaluate.log


def test_evaluate_rejects_unfinished_results(evaluate, write_json, scenes, tmp_path):
    writer = ResultWriter(str(tmp_path / "r.json"))
    writer.add_row(make_result_row(0, fingerprint="a"))
    for results in (writer.partial_path, writer.output_path):
        with pytest.raises(SystemExit, match=r"infer has not finished .*r\.json\. Run the same infer command again\.$"):
            evaluate("impromptu", results, test_set_path=scenes)
    with pytest.raises(SystemExit, match="to score the previous run"):
        evaluate("impromptu", write_json("r.json", [make_result_row(1)]), test_set_path=scenes)


def test_evaluate_rejects_pipe_and_overlapping_outputs(evaluate, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(SystemExit, match=r"--per_sample: .* regular file"):
        evaluate("impromptu", "absent.json", per_sample=tmp_path / "pipe")
    with pytest.raises(SystemExit, match="--per_sample and --report both need"):
        evaluate("impromptu", "absent.json", per_sample=tmp_path / "out", report=tmp_path / "out")


def test_bootstrap_resamples_entire_logs(evaluate, write_json):
    def evaluate_copies(copies, **names):
        scenes = [(index, f"{index}-{copy}") for index in range(12) for copy in range(copies)]
        test_set = [
            make_scene_row(index, token=token) | {key: f"log{index}" for key in names} for index, token in scenes
        ]
        rows = [make_result_row(index, left=index, token=token) for index, token in scenes]
        return evaluate("impromptu", write_json("r.json", rows), test_set_path=write_json("test.json", test_set))

    once, logged, unlogged = evaluate_copies(1), evaluate_copies(9, log=True), evaluate_copies(9)
    assert (logged["resampled"], unlogged["resampled"]) == ("logs", "scenes")
    widths = [np.ptp(summary["intervals"]["ade"]) for summary in (once, logged, unlogged)]
    assert widths == pytest.approx(widths[0] * np.array([1, 1, 1 / 3]), rel=0.1)


def test_displacement_evaluation_imports_no_heavy_library(write_json, scenes, tmp_path):
    results = write_json("r.json", [make_result_row(0, decoder_explain="Stop.", visual_decoder_explain="codes")])
    program = "import sys; from latentvla_jax.cli.main import main; main(); print(*sys.modules)"
    flags = [f"--results={results}", f"--test_set_path={scenes}", f"--per_sample={tmp_path}/s.csv"]
    stdout = subprocess.check_output([sys.executable, "-c", program, "evaluate", "--benchmark=impromptu", *flags])
    assert set(stdout.decode().split()) & {"numpy", "jax", "torch", "matplotlib", "scipy"} == {"numpy"}
