import json
import random

import msgpack
import numpy as np
import pytest

from latentvla_jax.data.records import ArrayRecordDataSource, deserialize_sample, serialize_sample
from latentvla_jax.data.row_validation import SampleReport, validate_dataset
from latentvla_jax.data.rows import to_sample
from latentvla_jax.data.sample import Sample
from latentvla_jax.data.sources import open_samples, select_listed_scenes
from latentvla_jax.prepare.run import prepare
from latentvla_jax.sandbox.world import CAMERAS
from latentvla_jax.tokenization.prompts import format_view_captions
from tests.fixtures.driving_logs import make_log_dataset, make_straight_frames

ROW = {"messages": [{"role": "user", "content": "<image>Go."}], "images": ["/a.jpg"], "GT": "[1, 2]"}


def write_rows(path, rows):
    path.write_text("\n".join(json.dumps(ROW | row) for row in rows))
    return str(path)


def test_record_source_lists_sequences_without_reading_records(tmp_path, monkeypatch):
    prepare(
        tmp_path,
        make_log_dataset(a=make_straight_frames(), b=make_straight_frames(5), c=make_straight_frames(13)),
        frame_tokenizer="none",
    )
    with monkeypatch.context() as patch:
        patch.delattr(ArrayRecordDataSource, "__getitem__")
        assert [sequence.tolist() for sequence in ArrayRecordDataSource(tmp_path).drives] == [[0, 1, 2], [3, 4]]
    manifest = json.loads((tmp_path / "records.json").read_text())
    for shard in manifest["shards"]:
        del shard["logs"]
    (tmp_path / "records.json").write_text(json.dumps(manifest | {"version": 1}))
    assert [sequence.tolist() for sequence in ArrayRecordDataSource(tmp_path).drives] == [[0, 1, 2], [3, 4]]


def test_deserialize_sample_reads_format_version_1():
    record = msgpack.unpackb(serialize_sample(Sample("", [b"A"], "Go.", "[1, 2]", camera=CAMERAS["front"]), [])[0])
    for key in ("task", "reference", "cameras", "pose", "can_bus", "lanes", "questions"):
        del record[key]
    sample = deserialize_sample(
        lambda samples_back, map_index: [msgpack.packb(record | {"teachers": {"a": 1}})][map_index], "location"
    )
    assert sample.teachers == {"a": 1}
    assert (sample.answer, sample.task, sample.lanes, sample.cameras) == ("[1, 2]", "", None, (sample.camera,))


@pytest.mark.parametrize("seed", range(10))
def test_sequences_contain_each_sample_once_in_time_order(tmp_path, seed):
    rng = random.Random(seed)
    paths = [
        write_rows(
            tmp_path / name,
            [{"log": rng.choice(["", name, name * 2]), "time": time} for time in rng.sample(range(99), row_count)],
        )
        for name, row_count in (("a", rng.randint(1, 9)), ("b", rng.randint(10, 30)))
    ]
    rows, mixture = open_samples(paths[1]), open_samples(f"mix:{paths[0]}={rng.randint(1, 5)},{paths[1]}=2")
    assert len(rows.drives) == len({row.log or row.source_location for row in rows})
    for samples in (rows, mixture):
        assert sorted(np.concatenate(samples.drives)) == list(range(len(samples)))
        for sequence in samples.drives:
            logs, times = zip(*((samples[index].log, samples[index].time) for index in sequence), strict=True)
            assert len(set(logs)) == 1 and (np.diff(times) > 0).all() and (logs[0] or len(sequence) == 1)
    assert max(map(len, mixture.drives)) >= max(map(len, rows.drives))


@pytest.mark.parametrize(
    "key", ["pose", "can_bus", "lanes", "questions", "cameras", "scene", "time", "task", "reference"]
)
def test_to_sample_ignores_invalid_optional_field(key):
    for value in ([[1, "x"]], [CAMERAS["front"].to_json()] * 2, [[1e308] * 4] * 4):
        sample = to_sample(ROW | {key: value}, "location", "")
        assert list(sample.invalid_fields) == [key] and getattr(sample, key) in (None, (), "", 0, {})


def test_validation_counts_questions_separately_from_plans(tmp_path):
    question_fields = {"task": "motion_state", "reference": {"id": 1}}
    turns = [
        [*ROW["messages"], {"role": "assistant", "content": text}] for text in ("<answer>Moving</answer>", "Moving")
    ]
    rows = open_samples(
        write_rows(tmp_path / "rows", [{}, *(question_fields | {"messages": messages} for messages in turns)])
    )
    assert [(row.answer, row.reference) for row in rows][1:] == [("Moving", {"id": 1})] * 2
    summary = validate_dataset(rows, lambda sample: SampleReport({}), None).summary
    assert (summary["questions"], summary["without_reasoning"]) == ({"motion_state": 2}, 1)


def test_subset_is_selected_without_reading_records(tmp_path, monkeypatch):
    prepare(
        record_directory := tmp_path / "records", make_log_dataset(a=make_straight_frames()), frame_tokenizer="none"
    )
    rows = write_rows(tmp_path / "rows", [{"token": "x"}, {"id": 7}])
    (tmp_path / "hard.txt").write_text("a4\n7")
    mixture = open_samples(f"mix:{record_directory}=7,{rows}=2")
    expected = [index for index, sample in enumerate(mixture) if sample.token in ("a4", "7")]
    with monkeypatch.context() as patch:
        patch.delattr(ArrayRecordDataSource, "__getitem__")
        assert select_listed_scenes(mixture, str(tmp_path / "hard.txt")).indices.tolist() == expected == [3, 4, 8]
    manifest = json.loads((record_directory / "records.json").read_text())
    del manifest["shards"][0]["tokens"]
    (record_directory / "records.json").write_text(json.dumps(manifest))
    assert ArrayRecordDataSource(record_directory).tokens == ["a3", "a4", "a5"]


@pytest.mark.parametrize(
    ("task", "prompt", "answer", "is_question"),
    [
        ("planning", "Go.", "[1, 2], [3, 4]", False),
        ("planning", "Command: TURN LEFT. Speed: 3.", "", False),
        ("surds/depth", "Command: TURN LEFT. Speed: 3.", "Far", False),
        ("drivelm/planning", "Where to?", "[1, 2], [3, 4]", True),
        ("pointing", "Where is it?", "[1, 2]", True),
        ("weather", "Rain?", "No.", True),
    ],
)
def test_to_sample_keeps_task_only_for_questions(task, prompt, answer, is_question):
    sample = to_sample(ROW | {"task": task, "GT": answer, "messages": [{"role": "user", "content": prompt}]}, "", "")
    assert (sample.task, sample.invalid_fields) == (task * is_question, {})


def test_front_index_uses_views_then_caption_then_last_image():
    images, prompt = ["a", "b", "c"], format_view_captions(["left", "front", "right"])
    assert Sample("", images, prompt, views={"back": "c", "front": "a", "left": "b"}).front_index == 0
    assert Sample("", images, prompt).front_image == "b"
    assert [
        Sample("", images, text).front_index
        for text in ("Go.", format_view_captions(["front"]), format_view_captions("xyz"))
    ] == [2] * 3
