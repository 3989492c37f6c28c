import dataclasses
import json

import numpy as np
import pytest
from array_record.python.array_record_module import ArrayRecordReader
from PIL import Image

from latentvla_jax.cli.main import main
from latentvla_jax.data.readers.nuscenes import NuScenesReader
from latentvla_jax.data.row_validation import NO_PLAN_WARNING, validate_dataset
from latentvla_jax.data.sample import SURROUND_VIEWS
from latentvla_jax.data.sources import open_samples
from latentvla_jax.utils.errors import InputError
from tests.fixtures.driving_logs import FRONT_AXES, make_noise_image, read_all_samples
from tests.fixtures.jobs import train_in_subprocess
from tests.fixtures.nuscenes_frame import load_nuscenes_sample, read_nuscenes_info
from tests.fixtures.nuscenes_tables import make_tables, make_transform, write_tables
from tests.fixtures.tiny_onedrive import make_onedrive_config, make_onedrive_experiment

EXTRAS = ("can_bus", "openlane", "omnidrive")


def write_json(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content))


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """A log at 6 m/s northward. The cameras trigger 50 ms before the lidar, 0.3 m behind it."""
    root, intrinsics, frames = tmp_path_factory.mktemp("nuscenes"), [[1200, 0, 800], [0, 1200, 450], [0, 0, 1]], []
    (root / "samples").mkdir()
    for index in range(13):
        ego, earlier = (make_transform((100, 200 + 3 * index - offset, 2), np.pi / 2) for offset in (0, 0.3))
        channels = {"LIDAR_TOP": (np.eye(4), ego, [])}
        for side, name in enumerate(SURROUND_VIEWS):
            channels[f"CAM_{name.upper()}"] = make_transform((1.5, side, 1.5), rotation=FRONT_AXES), earlier, intrinsics
            Image.fromarray(make_noise_image([index, side], (9, 16))).save(
                root / f"samples/CAM_{name.upper()}{index}.jpg"
            )
        frames.append((channels, [("bus", make_transform((100, 230 + index, 3.5), np.pi / 2), (11, 3, 3))]))
    tables = make_tables(frames)
    for row in tables["sample_data"]:
        row["timestamp"] = 500_000 * int(row["sample_token"][1:]) - 50_000 * ("CAM" in row["token"])
    write_tables(root, tables)

    pose = {"pos": [9, 9, 9], "orientation": [1, 0, 0, 0], "accel": [1, 2, 3], "rotation_rate": [4, 5, 6]}
    messages = [pose | {"utime": time, "vel": [time / 1e6, 0, 0]} for time in range(5_000, 6_000_000, 20_000)]
    write_json(root / "can_bus/scene-0001_pose.json", messages)
    lane = {"id": 1, "points": [[0.3, 2, 0], [1.3, 2, 0.1], [10.3, 2, 1]]}
    for time, lanes in ((1_450_000, [lane]), (1_950_000, [])):
        write_json(root / f"openlane/train/1/info/{time}.json", {"annotation": {"lane_centerline": lanes}})
    write_json(root / "omnidrive/keywords/train/s3.json", "Slow down.")
    write_json(root / "omnidrive/desc/train/s3.json", {"description": "A bus.", "action": "Follow it."})
    write_json(root / "omnidrive/conv/val/s3.json", [{"question": "Rain?", "answer": "No."}])
    return root


def run_prepare(root, output, action, *flags):
    source = f"--root={root}", "--version=v", "--test_split=all", "--allow_shared_frames"
    main(["prepare", action, *source, f"--output={output}", *flags])
    return open_samples(str(output / "test.jsonl"))


def test_records_and_test_rows_contain_onedrive_inputs(root, tmp_path):
    flags = "--split=all", "--frame_tokenizer=none", f"--views={','.join(SURROUND_VIEWS)}"
    rows = run_prepare(root, tmp_path, "nuscenes", *flags, *(f"--{name}={root / name}" for name in EXTRAS))
    for samples in (rows, open_samples(str(tmp_path))):
        first, second = samples
        assert not first.invalid_fields and (first.log, second.time) == ("scene-0001", 2.0)
        assert [drive.tolist() for drive in samples.drives] == [[0, 1]]
        assert first.prompt.count("<image>") == len(first.images) == 6
        assert first.prompt.startswith("<image> is the front left view. <image> is the front view. ")
        assert [(camera.width, camera.intrinsics[0, 0]) for camera in first.cameras] == [(16, 12)] * 6
        np.testing.assert_allclose([c.position for c in first.cameras], [(1.2, y, 1.5) for y in range(6)], atol=1e-9)
        np.testing.assert_allclose(first.pose, make_transform((100, 209, 2), np.pi / 2), atol=1e-9)
        np.testing.assert_allclose(first.can_bus, [1, 0, 0, 0, 1, 2, 3, 4, 5, 6, 1.485, 0, 0], rtol=1e-6)
        np.testing.assert_allclose(first.lanes, [[(x, 2, x / 10) for x in range(11)]], atol=1e-5)
        assert (first.pose.dtype, first.can_bus.dtype, first.lanes.dtype) == (np.float64, np.float32, np.float32)
        assert second.lanes.shape == (0, 11, 3)
        assert [reply for _, reply in first.questions] == ["Slow down.", "A bus.", "No."] and second.questions == ()
        (bus,) = first.scene.tracks
        assert bus.label == "vehicle.bus.rigid"
        np.testing.assert_allclose(bus.box_at(3), (30, 0, 1.5, 11, 3, 3, 0), atol=1e-4)


def test_every_frame_works_without_optional_downloads(root, tmp_path):
    rows = list(run_prepare(root, tmp_path, "nuscenes", "--every_frame", "--split=all", "--frame_tokenizer=codebook"))
    records = open_samples(str(tmp_path))
    assert [(record.token, record.answer) for record in records] == [(row.token, row.answer) for row in rows]
    assert [row.token for row in rows] == [f"s{index}" for index in range(13)]
    assert [len(row.scene.future) for row in rows] == [8] * 5 + list(range(7, -1, -1))
    assert [bool(row.answer) for row in rows] == [True] * 5 + [False] * 8
    assert len({row.prompt.replace("-0.0", "0.0") for row in rows}) == 1  # The motion is steady from the start.
    assert all(row.lanes is row.can_bus is None and not row.invalid_fields for row in rows)


def test_onedrive_accepts_unanswered_frames_and_omnidrive_questions(root, tmp_path):
    flags = (
        "--split=all",
        "--frame_tokenizer=none",
        f"--views={','.join(SURROUND_VIEWS)}",
        f"--omnidrive={root}/omnidrive",
    )
    run_prepare(root, tmp_path / "a", "nuscenes", "--every_frame", *flags, f"--can_bus={root}/can_bus")
    run_prepare(root, tmp_path / "b", "omnidrive", *flags)
    samples = open_samples(f"mix:{tmp_path}/a=13,{tmp_path}/b=3")
    summary = validate_dataset(
        samples, make_onedrive_experiment(make_onedrive_config(), samples).method.make_validator(), None
    ).summary
    assert f"8 of 16 samples: {NO_PLAN_WARNING}" in "".join(summary["warnings"]) and len(summary["questions"]) == 3


def test_onedrive_encodes_question_row_as_in_training(root, tmp_path):
    flags = "--split=all", f"--omnidrive={root}/omnidrive"
    views = "--frame_tokenizer=none", f"--views={','.join(SURROUND_VIEWS)}"
    run_prepare(root, tmp_path / "a", "nuscenes", *flags, *views, f"--can_bus={root}/can_bus")
    rows, frames = run_prepare(root, tmp_path / "b", "omnidrive", *flags), open_samples(str(tmp_path / "a"))
    processor = make_onedrive_experiment(make_onedrive_config(), frames).method.processor
    trained = dataclasses.replace(frames[0], questions=frames[0].questions[2:], reasoning="")
    for row in (rows[2], open_samples(str(tmp_path / "b"))[2]):
        row_prompt, training_prompt = processor.encode_prompt(row), processor.encode_prompt(trained, question="Rain?")
        assert not row_prompt.unavailable_outputs
        for actual, expected in (
            (row_prompt.arrays, training_prompt.arrays),
            [processor.encode_example(sample, ["text"]) for sample in (row, trained)],
        ):
            for name in expected.keys() - {"pixels"}:  # Records store re-encoded images.
                np.testing.assert_allclose(actual[name], expected[name], atol=1e-6, err_msg=name)


@pytest.mark.slow
def test_onedrive_trains_from_records_and_writes_submission(root, tmp_path):
    flags = "--split=all", "--every_frame", "--frame_tokenizer=none", f"--views={','.join(SURROUND_VIEWS)}"
    rows = run_prepare(root, tmp_path / "records", "nuscenes", *flags, *(f"--{name}={root / name}" for name in EXTRAS))
    workdir, results = tmp_path / "run", tmp_path / "results.json"
    options = f"data.train={tmp_path}/records", "batch_size=2", "steps_per_stage=2"
    train_in_subprocess(
        "--config=onedrive:smoke", f"--workdir={workdir}", *(f"--config.{option}" for option in options)
    )
    logged = [json.loads(line) for line in (workdir / "metrics.jsonl").read_text().splitlines()]
    assert list(dict.fromkeys(line["stage"] for line in logged)) == ["perception", "planning", "joint"]
    assert "can_bus" in json.loads((workdir / "export/latentvla.json").read_text())["settings"]["sources"]

    test_set = f"--test_set_path={tmp_path}/records/test.jsonl"
    main(["infer", f"--model_path={workdir}/export", test_set, f"--output_path={results}"])
    outputs = f"--report={tmp_path}/report", f"--submission={tmp_path}/boxes.json"
    main(["evaluate", "--benchmark=nuscenes", f"--results={results}", test_set, *outputs])
    submitted = json.loads((tmp_path / "boxes.json").read_text())["results"]
    assert list(submitted) == [row.token for row in rows]
    for row, result in zip(rows, json.loads(results.read_text()), strict=True):
        assert np.shape(result["waypoints"]) == (8, 3)
        in_world = row.pose @ (*result["boxes"][0]["box"][:3], 1)
        np.testing.assert_allclose(submitted[row.token][0]["translation"], in_world[:3], atol=1e-2)
    assert (tmp_path / "report/index.html").stat().st_size


def test_omnidrive_questions_become_samples(root, tmp_path):
    rows = run_prepare(root, tmp_path, "omnidrive", f"--omnidrive={root}/omnidrive", "--split=all")
    records = list(open_samples(str(tmp_path)))
    for sample in (*rows, *records):
        assert [(round(c.position[1]), c.width) for c in sample.cameras] == [(side, 16) for side in range(6)]
    stored = ArrayRecordReader(str(tmp_path / "shard-000.array_record")).read_all()
    assert sum(records[2].images[0] in content for content in stored) == 1
    two_view_rows = run_prepare(
        root, tmp_path / "two", "omnidrive", f"--omnidrive={root}/omnidrive", "--views=back,front"
    )
    assert [round(camera.position[1]) for camera in two_view_rows[0].cameras] == [4, 1]
    assert [(row.token, row.task) for row in rows] == [
        ("s3_0", "omnidrive/keywords"),
        ("s3_1", "omnidrive/desc"),
        ("s3_2", "omnidrive/conv"),
    ]
    assert rows[2].prompt.endswith("view. Rain?") and rows[2].images[4] == f"{root}/samples/CAM_BACK3.jpg"


@pytest.mark.parametrize(
    ("flag", "file", "content", "message"),
    [
        ("can_bus", "other.json", [], "--can_bus should be a directory with"),
        ("can_bus", "scene-0002_pose.json", [], "no data for the key frames"),
        ("can_bus", "scene-0001_pose.json", [{"utime": 0}], "scene-0001_pose.json: 'orientation' is missing"),
        ("openlane", "val/1/info/7.json", {}, "no data for the key frames"),
        ("openlane", "a/1/info/450000.json", {"annotation": {"lane_centerline": [{"points": []}]}}, "450000.json: A"),
        ("omnidrive", "s3.json", [], "should contain the directories"),
        ("omnidrive", "vqa/val/s3.json", [{"question": 1}], "s3.json: `question` should be text"),
    ],
)
def test_nuscenes_rejects_invalid_optional_download(root, tmp_path, flag, file, content, message):
    write_json(tmp_path / file, content)
    with pytest.raises(InputError, match=message):
        read_all_samples(NuScenesReader(root, "v", **{flag: str(tmp_path)}).read_dataset("all"))


def test_nuscenes_rejects_misspelled_names_before_reading_large_tables(root, tmp_path):
    write_json(tmp_path / "v1.0-mini/scene.json", json.loads((root / "v/scene.json").read_text()))
    write_json(tmp_path / "v1.0-mini/splits.json", {"val": ["scene-0001"]})
    with pytest.raises(InputError, match=r"Did you mean 'v1\.0-mini'"):
        NuScenesReader(tmp_path, "v1.0_mini")
    with pytest.raises(InputError, match="Did you mean 'val'"):
        NuScenesReader(tmp_path, "v1.0-mini", splits=["all", "vall"])


def test_real_frame_sample_projects_to_annotated_pixels(data):
    sample, (info,) = load_nuscenes_sample(data), read_nuscenes_info(data)["data_list"]
    centers = np.array([track.box_at(0)[:3] for track in sample.scene.tracks])
    assert len(centers) == 69
    for name, image, camera in zip(SURROUND_VIEWS, sample.images, sample.cameras, strict=True):
        assert f"__CAM_{name.upper()}__" in image and Image.open(image).size == (camera.width, camera.height)
        for annotation in info["cam_instances"][f"CAM_{name.upper()}"]:
            assert np.linalg.norm(camera.project(centers)[0] - annotation["center_2d"], axis=1).min() < 0.1
