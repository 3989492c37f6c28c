import csv
import json
import math
import random
import sys

import numpy as np
import pytest

from latentvla_jax.evaluation.vqa.base import Question, Reply, compute_language_scores, parse_reply, tokenize_caption
from latentvla_jax.evaluation.vqa.drivelm import score_drivelm
from latentvla_jax.evaluation.vqa.nuinstruct import score_nuinstruct
from latentvla_jax.evaluation.vqa.surds import score_surds
from tests.fixtures.report_parser import ParsedPage

PIXEL = {"box": [100, 200, 300, 300], "image_size": [1600, 900]}
OBJECTS = "There are <c1,CAM_BACK,100.0,50.0> and <c2,CAM_FRONT,700.5,80.5>."


def make_question_row(token, task, ground_truth, reference=None, prompt="What is there?"):
    messages = [{"role": "user", "content": f"<image> is the front view. {prompt}"}]
    return {
        "token": token,
        "task": task,
        "GT": ground_truth,
        "reference": reference,
        "messages": messages,
        "images": ["a.png"],
    }


@pytest.fixture
def evaluate_questions(evaluate, write_json):
    """Evaluates (task, ground truth, reply, reference, prompt) for each question. A reply of None has no row."""

    def run_benchmark(benchmark, questions, **flags):
        rows = [
            make_question_row(f"q{index}", task, ground_truth, *extra)
            for index, (task, ground_truth, _, *extra) in enumerate(questions)
        ]
        predicted = [
            {"token": f"q{index}", "output_text": f">{reply}</answer><|im_end|>"}
            for index, (_, _, reply, *_) in enumerate(questions)
            if reply is not None
        ]
        return evaluate(
            benchmark, write_json("r.json", predicted[::-1]), test_set_path=write_json("test.json", rows), **flags
        )

    return run_benchmark


def make_drivelm_questions(first_reply=OBJECTS):
    questions = [
        (OBJECTS, first_reply, [2], "What matters?"),
        ("A", "A", [0], "Does <c1,CAM_BACK,100.0,50.0> move?"),
        ("A", "B", [0], "Does <c2,CAM_FRONT,700.5,80.5> move?"),
        ("Stop.", "Brake.", [1], "What now?"),
        ("Go.", None, [1], "And then?"),
        (OBJECTS, "See <c1,CAM_BACK,108.0,57.5>, <c1,CAM_BACK,100.0,50.0>, 708.5,88.5 and 1.5", [3], "In order?"),
    ]
    return [
        ("drivelm/perception", ground_truth, reply, {"tags": tags, "frame": "s_f", "index": index}, prompt)
        for index, (ground_truth, reply, tags, prompt) in enumerate(questions)
    ]


@pytest.mark.parametrize(
    ("output", "text"),
    [
        ("><car>[c0,1,2,3,4]</answer><|im_end|>", "<car>[c0,1,2,3,4]"),
        ("<think>It is <answer>no</answer></think>\n<answer> Left </answer>", "Left"),
        ("Left<|im_end|>more", "Left"),
        ("Left<end_of_utterance>more", "Left"),
        (">Cut off in mid", "Cut off in mid"),
        ("<think>On and on <answer>Left</answer>", ""),
        ("></answer>", ""),
        pytest.param("x" * 10_001, "", id="too long"),
    ],
)
def test_parse_reply_returns_text_between_tags(output, text):
    reply = parse_reply(output)
    assert (reply.text, bool(reply.failure)) == (text, not text)


def test_surds_scores_pairs_and_points(evaluate_questions):
    summary = evaluate_questions(
        "surds",
        [
            ("surds/yaw", "North", "the north.", {"pair": 1}),
            ("surds/yaw", "East", "East", {"pair": 2}),
            ("surds/yaw", "South", "SOUTH", {"pair": 1}),
            ("surds/yaw", "West", None, {"pair": 2}),
            ("surds/left_right", "The car", "car", {"pair": 1}),
            ("surds/depth", "Between 5 and 9 meters", "Between 5 and 8 meters"),
            ("surds/pixel", "[200, 250]", "[150, 220]", PIXEL),
            ("surds/pixel", "[200, 250]", "[100, 200, 301, 301]", PIXEL),
            ("surds/pixel", "[200, 250]", "[0.125, 0.25]", PIXEL),
            ("surds/pixel", "[200, 250]", "[99, 250]", PIXEL),
            ("surds/pixel", "[200, 250]", "", PIXEL),
            ("motion_state", "Moving", None),
        ],
    )
    pixel = (math.sqrt(50 / 150 * 20 / 80) + 1 + math.sqrt(25 / 75)) / 5
    assert summary["tasks"] == pytest.approx({"yaw": 0.5, "depth": 0, "pixel": pixel})
    assert summary["score"] == pytest.approx((0.5 + pixel) / 3)
    assert [summary[key] for key in ("samples", "failed", "missing", "unpaired")] == [11, 2, 1, 1]


def test_motion_state_ignores_case_and_counts_missing_reply(evaluate_questions):
    summary = evaluate_questions(
        "motion_state", [("motion_state", "Moving", predicted) for predicted in ("moving.", "Moving", "No", None)]
    )
    assert (summary["accuracy"], summary["exact_match"]) == (0.5, 0.25)


def test_nuinstruct_matches_official_rules(evaluate_questions):
    pytest.importorskip("pycocoevalcap")
    cars = "<car>[c0,0,0,100,100];<car>[c0,200,0,300,100];"
    questions = [
        ("perception-speed", "5.5", "4"),
        ("perception-speed", "2.5", "nan"),
        ("perception-distance", "(3.0,-4.0)", "(4.5, -2.0)"),  # 1.75, rounded down.
        ("perception-distance", "(3.0,-4.0)", None),
        ("perception-closest", "<car>[c0,1,2,3,4]", "<car>[c1,5,6,7,8]"),
        ("perception-status", "moving", "Moving"),
        ("perception-status", "moving", "moving"),
        ("risk-crossing", cars, "<car>[c0,500,0,600,100];<car>[c3,0,0,100,72];"),
        ("risk-crossing", "No.", "No."),
        ("risk-braking", cars, cars),
        ("reasoning-reasoning", "The car ahead stops, so brake.", "the car ahead stops so brake"),
    ]
    summary = evaluate_questions("nuinstruct", [(f"nuinstruct/{task}", *texts) for task, *texts in questions])
    # The second box is correct at 5 of 10 thresholds. Then the precision is 0.5 at 6 of the 11 recalls.
    precision = 100 * 0.5 * 0.5 * 6 / 11
    expected = {"mae": (2 + 4) / 2, "accuracy": 75, "map": precision, "bleu": 100, "score": (172 + precision) / 4}
    assert {name: summary[name] for name in expected} == pytest.approx(expected)
    assert summary["tasks"]["map"]["risk-braking"] == 100


def test_omnidrive_reports_language_metrics(evaluate_questions):
    pytest.importorskip("pycocoevalcap")
    summary = evaluate_questions(
        "omnidrive", [("omnidrive/desc", "A red bus stops.", "a red bus stops"), ("omnidrive/vqa", "No", None)]
    )
    assert [metrics["rouge_l"] for metrics in (summary, *summary["tasks"].values())] == pytest.approx([0.5, 1, 0])
    assert summary.keys() >= {"bleu_4", "cider"} and list(summary["tasks"]) == ["desc", "vqa"]


def test_average_precision_matches_reference_implementation():
    def compute_iou(a, b):
        one, other = ({(x, y) for x in range(c[0], c[2]) for y in range(c[1], c[3])} for c in (a, b))
        return len(one & other) / len(one | other)

    rng, totals = np.random.default_rng(0), set()
    for _ in range(40):
        predicted, targets = (
            (rng.integers(4, size=(rng.integers(1, 5), 4)) + np.array([0, 0, 9, 9])).tolist() for _ in "ab"
        )
        total = 0
        for threshold in range(50, 100, 5):
            matched, curve = set(), []
            for count, box in enumerate(predicted, start=1):
                best = max(range(len(targets)), key=lambda index, box=box: compute_iou(box, targets[index]))
                matched |= {best} if compute_iou(box, targets[best]) >= threshold / 100 else set()
                curve.append((len(matched) / len(targets), len(matched) / count))
            total += sum(max((p for r, p in curve if r >= index / 10), default=0) for index in range(11)) / 110
        reply, ground_truth = (
            ";".join("<bus>[c0,{},{},{},{}]".format(*box) for box in boxes) for boxes in (predicted, targets)
        )
        result = score_nuinstruct(
            [Question(0, "", "", "nuinstruct/risk-crossing", "", ground_truth, {})], [Reply(reply, "")]
        )
        assert result.metrics["map"] == pytest.approx(100 * total)
        totals.add(total)
    assert len(totals) > 20


def test_language_scores_match_stanford_tokenizer_and_documented_values():
    pytest.importorskip("pycocoevalcap")
    text = "It's <c1,CAM_BACK,88.3,97.5>; don't \"go\", e.g. left-hand at 5m/s... -2.0"
    assert tokenize_caption(text) == "it 's < c1 cam_back ,88.3,97.5 > do n't go e.g. left-hand at 5m/s -2.0"
    scores = compute_language_scores(["i am a boy", "she is a girl"], ["am i a boy ?", "is she a girl ?"])
    assert [scores[name] for name in ("bleu_2", "rouge_l", "cider")] == pytest.approx([0.57735027, 0.75, 10 / 3])
    assert set(compute_language_scores([""], ["?"]).values()) == {0}


def test_drivelm_reports_total_only_with_judge(evaluate_questions, start_server):
    pytest.importorskip("pycocoevalcap")
    without_judge = evaluate_questions("drivelm", make_drivelm_questions())
    assert not without_judge.keys() & {"score", "judge", "match"}
    assert (
        without_judge["accuracy"],
        without_judge["point_f1"],
        without_judge["skipped"],
        without_judge["missing"],
    ) == (0.5, 0.4, 0, 1)
    assert without_judge["language"] == pytest.approx(2 / 3)  # In a corpus of one text, CIDEr gives no word any weight.

    url, requests = start_server(lambda _, body: (200, "80" if "Brake." in json.dumps(body) else "60"))
    judged = evaluate_questions("drivelm", make_drivelm_questions(), judge_url=url, judge_model="m")
    assert judged["score"] == pytest.approx(0.4 * 0.4 + 0.2 * (2 / 3 + (0.4 + 0.6) / 2 + 0.5))
    assert len(requests) == 2 and "image_url" not in json.dumps(requests)

    missed_object = evaluate_questions("drivelm", make_drivelm_questions("Only <c1,CAM_BACK,101.0,51.0>."))
    assert (missed_object["accuracy"], missed_object["skipped"]) == (1, 1)


def test_drivelm_reads_and_writes_official_files(evaluate, write_json, data, tmp_path):
    pytest.importorskip("pycocoevalcap")
    rows = []
    for scene, content in json.loads((data / "drivelm" / "test_eval.json").read_text()).items():
        for frame, frame_content in content["key_frames"].items():
            items_with_category = [
                (category, item) for category, items in frame_content["QA"].items() for item in items
            ]
            for index, (category, item) in enumerate(items_with_category):
                reference = {"tags": item["tag"], "frame": f"{scene}_{frame}", "index": index}
                rows.append(make_question_row(f"q{len(rows)}", f"drivelm/{category}", item["A"], reference, item["Q"]))
    flags = {"test_set_path": write_json("test.json", rows)}
    output, submission = data / "drivelm" / "output.json", tmp_path / "submission.json"
    summary = evaluate("drivelm", output, submission=submission, authors="A, B", team_name="T", **flags)
    assert (summary["missing"], summary["unmatched"]) == (0, 0) and 0 < summary["language"] < 0.2

    written = json.loads(submission.read_text())
    assert (written["authors"], written["team"]) == (["A", "B"], "T")
    official_answers = {row["id"]: row["answer"].strip() for row in json.loads(output.read_text())}
    assert {row["id"]: row["answer"] for row in written["results"]} == official_answers
    assert evaluate("drivelm", submission, **flags) | {"results": ""} == summary | {"results": ""}
    with pytest.raises(SystemExit, match="one of --results"):
        evaluate("drivelm", submission, submission=submission, **flags)

    perfect = evaluate("drivelm", write_json("r.json", [row | {"output_text": row["GT"]} for row in rows]), **flags)
    assert [perfect[name] for name in ("accuracy", "point_f1", "language", "skipped")] == pytest.approx([1, 1, 1, 0])


def test_unlabeled_questions_require_submission(evaluate_questions, tmp_path):
    unlabeled = [(task, "", *rest) for task, _, *rest in make_drivelm_questions()]
    assert "exact_match" not in evaluate_questions("drivelm", unlabeled, submission=tmp_path / "s.json")
    assert json.loads((tmp_path / "s.json").read_text())["results"][4] == {
        "id": "s_f_4",
        "question": "And then?",
        "answer": "",
    }
    with pytest.raises(SystemExit, match="row 1 has no ground-truth reply"):
        evaluate_questions("drivelm", unlabeled)


def test_vqa_page_and_table_escape_text(evaluate_questions, tmp_path):
    markup = "=<script>{{ 7 * 7 }}</script>é"
    questions = [("surds/depth", markup, markup, None, markup)] * 3 + [("surds/pixel", "[1, 2]", None, PIXEL)]
    evaluate_questions("surds", questions, report=tmp_path, report_cases=2, per_sample=tmp_path / "t.csv")
    page = ParsedPage(tmp_path / "index.html")
    assert (page.count_tags("script"), page.text.count(markup)) == (0, 3) and "2. surds/pixel" in page.text
    with (tmp_path / "t.csv").open(encoding="utf-8") as file:
        assert [(row["reply"], row["mark"]) for row in csv.DictReader(file)][2:] == [(f"'{markup}", "1.0"), ("", "0.0")]


@pytest.mark.parametrize(
    ("benchmark", "questions", "flags", "message"),
    [
        ("surds", [("motion_state", "A", "A")], {}, "has a `task` of surds"),
        ("navsim", [("motion_state", "A", "A")], {}, "only questions"),
        ("surds", [("surds/yaws", "A", "A")], {}, "row 1: Unknown SURDS task"),
        ("surds", [("surds/yaw", "A", "A")], {}, "row 1: .* needs a `pair`"),
        ("surds", [("surds/yaw", "A", "A", {"pair": 0})] * 3, {}, "row 3 is the third"),
        ("surds", [("surds/pixel", "A", "A")], {}, "row 1: `reference.box`"),
        ("surds", [("surds/depth", "A", "A")], {"submission": "s.json"}, "--submission does not apply"),
        (
            "nuinstruct",
            [("nuinstruct/perception-speed", "fast", "1")],
            {},
            "row 1: Ground-truth reply should be a number",
        ),
        ("drivelm", [("drivelm/planning", "A", "A")], {}, "row 1: `reference` needs"),
        ("drivelm", make_drivelm_questions()[:1] * 2, {}, "are both question 's_f_0'"),
    ],
)
def test_evaluate_rejects_invalid_questions(evaluate_questions, benchmark, questions, flags, message):
    with pytest.raises(SystemExit, match=message):
        evaluate_questions(benchmark, questions, **flags)


def test_match_replies_rejects_unmatched_and_duplicate_rows(evaluate, write_json):
    flags, row = (
        {"test_set_path": write_json("t.json", [make_question_row("a", "motion_state", "A")])},
        {"output_text": "A"},
    )
    for rows, message in (
        ([row | {"token": "b"}], "No row of"),
        ([row | {"id": "a"}] * 2, "replies to the same question"),
        ([{}], "Not a result row"),
        ([row | {"token": "a", "GT": "B"}], "ground-truth answers differ"),
        ({"predictions": [{"token": "a", "pre_traj": []}]}, "Not a result row"),
    ):
        with pytest.raises(SystemExit, match=message):
            evaluate("motion_state", write_json("r.json", rows), **flags)


def test_repeated_question_is_scored_once_and_counted(evaluate, write_json):
    test_set = write_json("t.json", [make_question_row(token, "motion_state", "Yes") for token in "aba"])
    rows = [{"token": token, "output_text": "Yes" if token == "a" else "No"} for token in "aba"]
    summary = evaluate("motion_state", write_json("r.json", rows), test_set_path=test_set)
    assert (summary["samples"], summary["repeated"], summary["accuracy"]) == (2, 1, 0.5)


def test_language_scores_error_names_missing_extra(evaluate_questions, monkeypatch):
    monkeypatch.setitem(sys.modules, "pycocoevalcap.bleu.bleu", None)
    with pytest.raises(SystemExit, match=r"latentvla-jax\[questions\]"):
        evaluate_questions("drivelm", make_drivelm_questions())


def test_vqa_metrics_are_finite_for_degenerate_output():
    rng = random.Random(0)
    pieces = [*"[](),;.-<> ", "<car>", "[c0,", "1", "2.5", "1,2,", "9" * 400, "nan", "1e9", "٣", "\ud800", "</answer>"]
    replies = [parse_reply("".join(rng.choices(pieces, k=rng.randrange(12)))) for _ in range(1500)]
    for score_replies, task, ground_truth, reference in (
        (score_surds, "surds/pixel", "", PIXEL),
        (score_nuinstruct, "nuinstruct/perception-speed", "1", {}),
        (score_nuinstruct, "nuinstruct/perception-distance", "(1,2)", {}),
        (score_nuinstruct, "nuinstruct/risk-crossing", "<car>[c0,1,1,2.5,2.5]", {}),
        (score_drivelm, "drivelm/prediction", OBJECTS, {"tags": [0, 3], "frame": "f", "index": 0}),
    ):
        result = score_replies([Question(0, "", "", task, "", ground_truth, reference)] * len(replies), replies)
        json.dumps(result.metrics, allow_nan=False)
        assert any(np.isfinite(values).all() for values in result.columns.values())
