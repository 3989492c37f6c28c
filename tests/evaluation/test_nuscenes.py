import json
import math
import pathlib

import numpy as np
import pytest
from PIL import Image

from latentvla_jax.data.readers.log import Frame, LogSamples, Objects
from latentvla_jax.data.rows import scene_to_json, to_row
from latentvla_jax.driving.scene import Track
from latentvla_jax.evaluation.nuscenes import detect_plan_collisions, mask_filled_cells, read_attention
from latentvla_jax.evaluation.report.writers import NOMINAL_CAMERA
from latentvla_jax.utils.errors import InputError
from tests.fixtures.report_parser import ParsedPage

STEPS = np.arange(1, 7)
STRAIGHT = np.stack([2.0 * STEPS, 0 * STEPS], axis=1)
CAR = {"box": [10, 2, 1, 4, 2, 1.5, 0.5], "velocity": [3, 0], "label": "car", "score": 0.9}


def fill_polygon(polygon):
    """Returns a convex polygon's cells: Bresenham's line along each edge, then each row between its extremes."""
    rows = {}
    for endpoints in zip(polygon, [*polygon[1:], polygon[0]], strict=True):
        point, end = map(list, sorted(endpoints))
        spans = [abs(b - a) for a, b in zip(point, end, strict=True)]
        major_axis = int(spans[1] > spans[0])
        error = spans[major_axis] - 2 * spans[1 - major_axis]
        for _ in range(spans[major_axis] + 1):
            rows.setdefault(point[1], []).append(point[0])
            for axis in (major_axis, 1 - major_axis) if error < 0 else (major_axis,):
                point[axis] += 1 if end[axis] > point[axis] else -1
            error += 2 * spans[major_axis] * (error < 0) - 2 * spans[1 - major_axis]
    return {(x, y) for y, xs in rows.items() for x in range(min(xs), max(xs) + 1)}


def make_box_polygon(x, y, heading, length, width):
    cos, sin = math.cos(heading), math.sin(heading)
    corners = [(a * length / 2, b * width / 2) for a, b in ((1, 1), (-1, 1), (-1, -1), (1, -1))]
    return [(round((x + a * cos - b * sin + 50) * 10), round((y + a * sin + b * cos + 50) * 10)) for a, b in corners]


def detect_reference_collisions(plan, tracks):
    overlaps, previous = [], (0, 0)
    for step, (x, y) in enumerate(plan.tolist(), start=1):
        occupied_cells = set().union(
            *(fill_polygon(make_box_polygon(*track.poses[step], *track.size[:2])) for track in tracks)
        )
        heading = math.atan2(y - previous[1], x - previous[0]) if math.dist((x, y), previous) >= 1 else 0
        ego_cells = set()
        for a in np.arange(-5.5, 36).tolist()[:-1]:  # -0.556 to 3.528 m, in cells from the rear axle
            for b in np.arange(-8.5, 9).tolist():
                cell = a * math.cos(heading) - b * math.sin(heading), a * math.sin(heading) + b * math.cos(heading)
                ego_cells.add(
                    tuple(min(max(int(round(c + 499.5) + m / 0.1), 0), 999) for c, m in zip(cell, (x, y), strict=True))
                )
        overlaps.append(bool(ego_cells & occupied_cells))
        previous = x, y
    return np.array(overlaps)


def test_mask_filled_cells_matches_reference_fill():
    rng, grid = np.random.default_rng(0), np.indices((60, 60)).reshape(2, -1).T + 470
    for _ in range(60):
        polygon = make_box_polygon(0, 0, rng.uniform(-4, 4), *rng.uniform(0, 4, 2))
        assert set(map(tuple, grid[mask_filled_cells(np.array(polygon), grid)].tolist())) == fill_polygon(polygon)


def test_detect_plan_collisions_matches_reference_grid():
    rng, counts = np.random.default_rng(0), np.zeros(2)
    for _ in range(25):
        plan = rng.normal((rng.uniform(0, 9), 0), 0.7, (6, 2)).cumsum(axis=0)
        ground_truth = plan + rng.normal(0, 1.5, (6, 2))
        poses = rng.normal(np.pad(plan, ((1, 0), (0, 1))), 3, (2, 7, 3))
        tracks = [Track(0, "car", (4.5, 1.9, 2), np.arange(7) / 2, path, label="vehicle.car") for path in poses]
        planned, driven = detect_reference_collisions(plan, tracks), detect_reference_collisions(ground_truth, tracks)
        assert detect_plan_collisions(plan, ground_truth, tracks).tolist() == (planned & ~driven).tolist()
        counts += (planned & ~driven).sum(), (planned & driven).sum()
    assert counts.min() > 10


@pytest.mark.parametrize(
    ("label", "times", "expected"),
    [
        ("vehicle.bicycle", (0, 3), [2, 3]),
        ("vehicle.car", (-1, 1), [2]),
        ("vehicle.car", (0.5, 3), []),
        ("human", (0, 3), []),
    ],
)
def test_detect_plan_collisions_uses_only_vehicles_annotated_at_both_times(label, times, expected):
    track = Track(0, "", (1, 1, 1), np.array(times), np.array([[6.5, 0, 0]] * 2), label=label)
    assert STEPS[detect_plan_collisions(STRAIGHT, STRAIGHT + np.array([0, 9]), [track])].tolist() == expected


@pytest.fixture
def scenes(write_json, tmp_path):
    """Nine frames northwards at 4 m/s, past a parked car 10 m on and 4 m to the left. Three have 3 s of future."""
    Image.new("RGB", (192, 108)).save(tmp_path / "a.png")
    frames = [
        Frame(
            *(
                f"t{index}",
                index / 2,
                (100, 200 + 2 * index, math.pi / 2),
                {"front": "a.png"},
                {"front": NOMINAL_CAMERA},
            ),
            objects=Objects(["a"], ["car"], [[10 - 2 * index, 4, 1, 4, 2, 2, 0]], ["vehicle.car"]),
        )
        for index in range(9)
    ]
    samples = LogSamples("log", frames, every_frame=True)
    return write_json(
        "test.json", [to_row(sample, ["a.png"]) | {"scene": scene_to_json(sample.scene)} for sample in samples]
    )


def test_nuscenes_reports_l2_conventions_and_collision_rate(evaluate, write_json, scenes):
    drifting = STRAIGHT + np.outer(STEPS, (0, 0.9))  # It reaches the car at its third step.
    longer = [[2 * index, 0, 0] for index in range(1, 9)]
    rows = [{"token": "t0", "waypoints": drifting.tolist()}, {"token": "t1", "output_text": json.dumps(longer)}]
    summary = evaluate("nuscenes", write_json("r.json", rows), test_set_path=scenes)
    assert [summary[key] for key in ("samples", "failed", "without_future")] == [3, 1, 6]
    per_step = (0.9 + 0 + 2) / 3  # The missing plan is scored as stationary.
    assert [summary[f"l2{time}"] for time in ("_1s", "_2s", "_3s", "")] == pytest.approx(
        per_step * np.array([2, 4, 6, 4])
    )
    averaged = [summary[f"l2_averaged{time}"] for time in ("_1s", "_2s", "_3s", "")]
    assert averaged == pytest.approx(per_step * np.array([1.5, 2.5, 3.5, 2.5]))
    rates = [summary[f"collision{time}"] for time in ("_1s", "_2s", "_3s", "")]
    assert rates == pytest.approx([1 / 3, 2 / 3, 2 / 3, 5 / 9])
    assert summary["conventions"].keys() == {"l2", "l2_averaged", "collision"}


def test_collision_rate_is_omitted_without_annotations(evaluate, write_json):
    summary = evaluate(
        "nuscenes", write_json("r.json", [{"GT": STRAIGHT.tolist(), "waypoints": (STRAIGHT + 1).tolist()}])
    )
    assert summary["l2"] == pytest.approx(2**0.5) and "collision" not in summary


def test_submission_uses_world_frame_and_report_shows_boxes(evaluate, write_json, scenes, tmp_path):
    cones = [CAR | {"label": "traffic_cone", "score": index / 1000} for index in range(600)]
    lanes = [{"points": [[0, 2, 0], [30, 2, 0]], "score": 0.5}]
    rows = [{"token": "t1", "waypoints": STRAIGHT.tolist(), "boxes": [*cones, CAR], "lanes": lanes}]
    rows[0]["attention"] = [[[0, 0.1], [0.9, 0]]]
    path = tmp_path / "boxes.json"
    for _ in range(2):
        evaluate("nuscenes", write_json("r.json", rows), test_set_path=scenes, submission=path, report=tmp_path)
    submission = json.loads(path.read_text())
    assert [len(boxes) for boxes in submission["results"].values()] == [0, 500, *[0] * 7] and submission["meta"][
        "use_camera"
    ]
    car, *_, last = submission["results"]["t1"]
    half = (0.5 + math.pi / 2) / 2
    numbers = [*car["translation"], *car["size"], *car["rotation"], *car["velocity"]]
    assert numbers == pytest.approx([98, 212, 1, 2, 4, 1.5, math.cos(half), 0, 0, math.sin(half), 0, 3])
    assert (car["attribute_name"], last["attribute_name"], last["detection_score"]) == ("vehicle.moving", "", 0.101)
    assert ParsedPage(tmp_path / "index.html").count_tags("img") == 3 * 2 + 1  # Camera, bird's-eye view, attention.


@pytest.mark.parametrize(
    ("boxes", "message"),
    [
        (None, "No row of .* has `boxes`"),
        ([[1, 2]], "row 1: `boxes` should be a list of objects"),
        ([CAR, CAR | {"box": [1, 2]}], "row 1: `box` of each item"),
        ([CAR | {"box": [1, 2, 3, 0, 1, 1, 0]}], "above 0"),
        ([CAR | {"score": None}], "`score` of each item"),
        ([CAR | {"velocity": "fast"}], "`velocity` of each item"),
        ([CAR | {"label": "cars"}], "Did you mean 'car'"),
    ],
)
def test_submission_rejects_invalid_boxes(evaluate, write_json, scenes, tmp_path, boxes, message):
    results = write_json("r.json", [{"token": "t0", "waypoints": None, "boxes": boxes}])
    with pytest.raises(SystemExit, match=message):
        evaluate("nuscenes", results, test_set_path=scenes, submission=tmp_path / "boxes.json")
    assert not list(tmp_path.glob("*boxes*"))


@pytest.mark.parametrize("selection", [slice(1, None), slice(8), slice(0, None, 2)])
def test_submission_requires_every_key_frame(evaluate, write_json, scenes, tmp_path, selection):
    subset = write_json("some.json", json.loads(pathlib.Path(scenes).read_text())[selection])
    results = write_json("r.json", [{"token": "t2", "waypoints": None, "boxes": [CAR]}])
    with pytest.raises(SystemExit, match=r"missing key frames of log.*--every_frame"):
        evaluate("nuscenes", results, test_set_path=subset, submission=tmp_path / "boxes.json")
    assert not list(tmp_path.glob("boxes*"))


@pytest.mark.parametrize("grids", [7, "a", [[1]], [[[]]], [[[1], [1, 2]]], [[[-1]]], [[[None]]], [[[1]]] * 2, [{}]])
def test_read_attention_rejects_invalid_grids(grids):
    with pytest.raises(InputError, match="`attention` should be 1 grid"):
        read_attention({"attention": grids}, 1)
