import dataclasses
import json
import random

import numpy as np
import pytest
from PIL import Image

from latentvla_jax.cli.main import main
from latentvla_jax.data.readers.questions import read_drivelm, read_nuinstruct, read_surds
from latentvla_jax.data.rows import JsonDataSource
from latentvla_jax.data.sample import SURROUND_VIEWS
from latentvla_jax.data.sources import open_samples
from latentvla_jax.prepare.run import prepare
from latentvla_jax.prepare.teachers import TeacherOptions
from latentvla_jax.utils.errors import InputError
from tests.fixtures.driving_logs import make_noise_image, read_all_samples


def test_prepare_converts_real_drivelm_files(data, tmp_path, capsys):
    root = data / "drivelm"
    splits = f"--split={root}/train_sample.json", f"--test_split={root}/test_eval.json", "--allow_shared_frames"
    main(["prepare", "drivelm", f"--root={root}", *splits, f"--output={tmp_path}"])
    records, rows = open_samples(str(tmp_path)), list(JsonDataSource(str(tmp_path / "test.jsonl")))
    assert len(records) == 790
    assert json.loads(capsys.readouterr().out)["shared_frames"] == len({row.reference["frame"] for row in rows})
    last = records[78]  # The 79th question on its frame.
    assert (last.task, last.reference["index"], list(last.views)) == ("drivelm/behavior", 78, list(SURROUND_VIEWS))
    assert last.prompt.endswith("<image> is the back right view. Predict the behavior of the ego vehicle.")
    assert last.views["back"] == next(root.glob("samples/CAM_BACK/*1537291010637558.jpg")).read_bytes()
    image_bytes = sum(path.stat().st_size for path in root.glob("samples/*/*.jpg"))
    assert sum(path.stat().st_size for path in tmp_path.glob("shard*")) < 1.2 * image_bytes

    submitted = json.loads((root / "output.json").read_text())
    assert [(row.token, row.answer) for row in rows] == [(entry["id"], entry["gt_answer"]) for entry in submitted]
    assert rows[0].reference == {"tags": [2], "frame": rows[0].token.removesuffix("_0"), "index": 0}


def test_drivelm_challenge_file_converts_to_records(data, tmp_path):
    prepare(tmp_path, read_drivelm(str(data / "drivelm/test_eval.json"), str(data / "drivelm")))
    choices = {record.answer for record in open_samples(str(tmp_path)) if "following options" in record.prompt}
    assert choices and choices <= set("ABCD")


def make_image_paths(frame):
    return {f"CAM_{name.upper()}": f"data\\samples/CAM_{name.upper()}/{frame}.png" for name in SURROUND_VIEWS}


def make_nuinstruct_rows():
    qa_fields = {"task": "risk-braking", "qa_id": 7, "Question": "Who brakes?", "Answer": "<car>[c1,1,2,3,4]"}
    return [qa_fields | {"img_paths": [make_image_paths("old"), make_image_paths(frame)]} for frame in "aba"]


def make_drivelm_scenes():
    qa_fields = {"planning": [{"Q": "Next?", "A": "Stop.", "tag": [1]}], "perception": [{"Q": "What?", "A": ""}]}
    return {"s": {"key_frames": {"f": {"QA": qa_fields, "image_paths": make_image_paths("a")}}}}


def make_surds_rows():
    row = {"image_path": "eval_vqas/image/a.png", "image_pixel": "1600x900", "obj_bbox": [1, 2, 3, 4], "prompt": "Q?"}
    return [row | {"answer": answer} for answer in ("North", "South", "East", "West")]


def write_json(path, content):
    path.write_text(json.dumps(content, indent=4))
    return str(path)


def test_nuinstruct_uses_last_frame_and_shares_teacher_arrays(tmp_path):
    (tmp_path / "own/depth").mkdir(parents=True)
    for seed, frame in enumerate("ab"):
        np.save(tmp_path / "own/depth" / frame, np.full((2, 2, 2), seed + 1.0))
        for name in SURROUND_VIEWS:
            (directory := tmp_path / "samples" / f"CAM_{name.upper()}").mkdir(parents=True, exist_ok=True)
            Image.fromarray(make_noise_image([seed, len(name)])).save(directory / f"{frame}.png")
    dataset = read_nuinstruct(write_json(tmp_path / "train.json", make_nuinstruct_rows()), str(tmp_path))
    expected_views = ["front_left", "front", "front_right", "back_left", "back", "back_right"]
    assert list(read_all_samples(dataset)[0].views) == expected_views
    prepare(tmp_path / "out", dataset, views=["back", "front"], teachers=TeacherOptions(arrays=tmp_path / "own"))
    records = list(open_samples(str(tmp_path / "out")))
    assert [record.token[-1] for record in records] == ["0", "2", "1"]
    for record, frame, depth in zip(records, "aab", (1, 1, 2), strict=True):
        assert record.prompt == "<image> is the back view. <image> is the front view. Who brakes?"
        assert (record.task, record.answer) == ("nuinstruct/risk-braking", "<car>[c1,1,2,3,4]")
        assert record.images[0] == (tmp_path / f"samples/CAM_BACK/{frame}.png").read_bytes()
        assert (record.teachers["depth"] == depth).all()


def test_prepare_rewrites_nuinstruct_output_with_previous_camera_order(tmp_path, monkeypatch):
    for frame in "ab":
        for name in SURROUND_VIEWS:
            (directory := tmp_path / "samples" / f"CAM_{name.upper()}").mkdir(parents=True, exist_ok=True)
            Image.fromarray(make_noise_image(0)).save(directory / f"{frame}.png")
    path, output = write_json(tmp_path / "train.json", make_nuinstruct_rows()), tmp_path / "out"
    with monkeypatch.context() as patch:
        previous_order = ("front", "front_left", "front_right", "back", "back_left", "back_right")
        patch.setattr("latentvla_jax.data.readers.questions.SURROUND_VIEWS", previous_order)
        previous = dataclasses.replace(read_nuinstruct(path, str(tmp_path)), revision=0)
    prepare(output, previous, previous, allow_shared_frames=True)
    assert open_samples(str(output))[0].image_views == previous_order

    other_frames = read_nuinstruct(write_json(tmp_path / "other.json", make_nuinstruct_rows()[:1]), str(tmp_path))
    with pytest.raises(InputError, match="different --split"):
        prepare(output, other_frames)
    dataset = read_nuinstruct(path, str(tmp_path))
    prepare(output, dataset, dataset, allow_shared_frames=True)
    for source in (output, output / "test.jsonl"):
        assert {sample.image_views for sample in open_samples(str(source))} == {SURROUND_VIEWS}


def test_read_surds_returns_pairs_and_boxes(tmp_path):
    for number, word in enumerate(("yaw", "xy2d", "depth", "dis", "lr", "fb")):
        write_json(tmp_path / f"0{number}_{word}_vqas.json", make_surds_rows())
    samples = read_all_samples(read_surds(str(tmp_path)))
    tasks = [sample.task.removeprefix("surds/") for sample in samples[::4]]
    assert tasks == ["yaw", "pixel", "depth", "distance", "left_right", "front_behind"]
    assert len({sample.token for sample in samples}) == 24
    pairs = [sample.reference["pair"] for sample in samples if "pair" in sample.reference]
    assert pairs[::2] == pairs[1::2] and len(set(pairs)) == 8
    assert samples[4].reference == {"box": [1, 2, 3, 4], "image_size": [1600, 900]}
    assert (samples[1].images, samples[1].prompt) == ([f"{tmp_path}/image/a.png"], "<image>Q?")

    write_json(tmp_path / "00_yaw_vqas.json", make_surds_rows()[:3])
    with pytest.raises(InputError, match=r"row 3: .*unpaired"):
        read_surds(str(tmp_path))
    with pytest.raises(InputError, match="no questions"):
        read_surds(str(tmp_path / "elsewhere"))


def test_drivelm_questions_without_replies_are_rejected_for_training(tmp_path):
    dataset = read_drivelm(write_json(tmp_path / "val.json", make_drivelm_scenes()), str(tmp_path))
    assert [(sample.token, sample.answer) for sample in read_all_samples(dataset)] == [
        ("s_f_0", ""),
        ("s_f_1", "Stop."),
    ]
    with pytest.raises(InputError, match="question 1: A training sample needs an image and an answer"):
        prepare(tmp_path / "out", dataset)


@pytest.mark.parametrize(
    ("make_content", "read_dataset"),
    [
        (make_drivelm_scenes, read_drivelm),
        (make_nuinstruct_rows, read_nuinstruct),
        (make_surds_rows, lambda path, root: read_surds(root)),
    ],
)
def test_fuzzed_question_file_loads_or_raises_input_error(tmp_path, make_content, read_dataset):
    rng, error_count = random.Random(0), 0
    for _ in range(100):
        content = container = make_content()
        while True:
            key = rng.choice(list(container) if isinstance(container, dict) else range(len(container)))
            if not isinstance(container[key], dict | list) or rng.random() < 0.2:
                break
            container = container[key]
        container[key] = rng.choice([None, "x", [], [0], {}, 1e308])
        try:
            read_dataset(write_json(tmp_path / "01_xy2d_vqas.json", content), str(tmp_path))
        except InputError as error:
            assert str(tmp_path) in str(error)
            error_count += 1
    assert error_count > 30
