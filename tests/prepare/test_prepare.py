import dataclasses
import json
import pathlib
import re

import numpy as np
import pytest
from PIL import Image

from latentvla_jax.data.images import read_pixels
from latentvla_jax.data.readers.dataset import Dataset, Part, read_rows
from latentvla_jax.data.rows import JsonDataSource
from latentvla_jax.data.sources import open_samples
from latentvla_jax.prepare.run import prepare
from latentvla_jax.prepare.shard_writer import ShardWriter
from latentvla_jax.sandbox.codebook import FrameCodebook
from latentvla_jax.tokenization.frames import parse_frames
from latentvla_jax.utils.errors import InputError
from latentvla_jax.weights.frame_tokenizer import load_frame_tokenizer
from tests.fixtures.driving_logs import make_log_dataset, make_noise_image, make_straight_frames, read_all_samples

LOGS = {name: make_straight_frames(13 + len(name), name=name) for name in ("a", "bb", "ccc", "d", "e")}


def read_files(directory):
    return {str(path.relative_to(directory)): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def write_frame_images(directory, frames):
    for frame in frames:
        Image.fromarray(frame.images["front"]).save(directory / f"{frame.token}.jpg")
    return [dataclasses.replace(f, images={"front": str(directory / f"{f.token}.jpg")}) for f in frames]


@pytest.fixture(scope="module")
def reference_output(tmp_path_factory):
    directory = tmp_path_factory.mktemp("reference")
    prepare(directory, make_log_dataset(**LOGS), frame_tokenizer="codebook", workers=1)
    return directory


def test_records_match_samples_and_encode_future_frames(reference_output):
    records, samples = open_samples(str(reference_output)), read_all_samples(make_log_dataset(**LOGS))
    codebook = FrameCodebook(records.assets["frame_codebook"])
    assert len(records) == 18
    for record, sample in zip(records, samples, strict=True):
        for name in ("token", "prompt", "answer", "reasoning", "log", "time", "ego"):
            assert getattr(record, name) == getattr(sample, name)
        np.testing.assert_array_equal(read_pixels(record.images[0]), sample.images[0])
        future_frames = LOGS[sample.log][round(2 * sample.time) + 1 :][:2]
        np.testing.assert_array_equal(
            parse_frames(record.future()), [codebook.encode(f.images["front"]) for f in future_frames]
        )


def test_output_is_independent_of_hosts_and_threads(reference_output, tmp_path):
    for host in (2, 0, 1):
        assert not (tmp_path / "records.json").exists()
        result = prepare(
            tmp_path, make_log_dataset(**LOGS), frame_tokenizer="codebook", host_index=host, num_hosts=3, workers=4
        )
        assert result["finished"] == (host == 1)
    assert read_files(tmp_path) == read_files(reference_output)


@pytest.mark.parametrize("error_type", [KeyboardInterrupt, InputError])
def test_resumed_run_writes_only_missing_shards_identically(reference_output, tmp_path, monkeypatch, error_type):
    written, pending_errors, write_shard = [], [error_type], ShardWriter.write_shard

    def track_writes(writer, name, parts, on_part_done):
        written.append(parts[0].name)
        write_shard(writer, name, parts, on_part_done)

    def fail_once(part):
        def open_part():
            if part.name == "ccc" and pending_errors:
                raise pending_errors.pop()
            return part.open()

        return Part(part.name, open_part)

    monkeypatch.setattr(ShardWriter, "write_shard", track_writes)
    dataset = Dataset([fail_once(part) for part in make_log_dataset(**LOGS).parts])
    with pytest.raises(error_type):
        prepare(tmp_path, dataset, frame_tokenizer=str(reference_output), workers=1)
    assert sorted(path.name[:9] for path in tmp_path.glob("*shard*")) == ["shard-000", "shard-001"]
    (tmp_path / ".shard-002.array_record.killed").write_text("half")
    (tmp_path / "shard-000.array_record").write_text("truncated")
    for _ in range(2):
        prepare(tmp_path, dataset, frame_tokenizer=str(reference_output), workers=1)
    assert written == ["a", "bb", "ccc", "a", "ccc", "d", "e"]
    assert read_files(tmp_path) == read_files(reference_output)


def test_prepare_never_overwrites_existing_output(reference_output, tmp_path):
    before = read_files(reference_output)
    with pytest.raises(InputError, match="different --frame_tokenizer"):
        prepare(reference_output, make_log_dataset(**LOGS), frame_tokenizer="none")
    with pytest.raises(InputError, match="different --split"):
        prepare(reference_output, make_log_dataset(a=LOGS["a"]), frame_tokenizer=str(reference_output))
    assert read_files(reference_output) == before
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(InputError, match=r"other files, such as notes\.txt"):
        prepare(tmp_path, make_log_dataset(**LOGS), frame_tokenizer="none")


def test_failed_run_without_output_allows_new_inputs(tmp_path):
    with pytest.raises(InputError, match="apart"):
        prepare(tmp_path, make_log_dataset(slow=LOGS["a"][::2]), frame_tokenizer="none")
    assert prepare(tmp_path, make_log_dataset(a=LOGS["a"]), frame_tokenizer="none")["records"] == 3


def test_prepare_reports_truncated_or_missing_frame(reference_output, tmp_path):
    dataset = make_log_dataset(a=write_frame_images(tmp_path, LOGS["a"]))
    jpeg = (tmp_path / "a4.jpg").read_bytes()
    (tmp_path / "a4.jpg").write_bytes(jpeg[:-200])
    with pytest.raises(InputError, match=r"log a, frame 5 \(a4\): .*a4\.jpg"):
        prepare(tmp_path / "out", dataset, frame_tokenizer=str(reference_output), allow_missing_future=True)
    (tmp_path / "a4.jpg").write_bytes(jpeg)
    (tmp_path / "a7.jpg").unlink()
    with pytest.raises(InputError, match=r"\(a5\): Future frame .*a7\.jpg.*--allow_missing_future"):
        prepare(tmp_path / "out", dataset, frame_tokenizer=str(reference_output))
    assert (
        prepare(tmp_path / "out", dataset, frame_tokenizer=str(reference_output), allow_missing_future=True)[
            "without_future"
        ]
        == 1
    )
    records = open_samples(str(tmp_path / "out"))
    assert [bool(record.future()) for record in records] == [True, True, False] and records[1].images == (jpeg,)
    with pytest.raises(InputError, match="different --allow_missing_future"):
        prepare(tmp_path / "out", dataset, frame_tokenizer=str(reference_output))


def test_allow_missing_future_has_no_effect_on_complete_data(reference_output):
    before = read_files(reference_output)
    prepare(
        reference_output, make_log_dataset(**LOGS), frame_tokenizer=str(reference_output), allow_missing_future=True
    )
    assert read_files(reference_output) == before


def test_test_split_error_leaves_usable_records(tmp_path):
    train = make_log_dataset(a=LOGS["a"])
    with pytest.raises(InputError, match="apart"):
        prepare(tmp_path, train, make_log_dataset(slow=LOGS["a"][::2]), frame_tokenizer="none")
    assert len(open_samples(str(tmp_path))) == 3
    shard_inode = (tmp_path / "shard-000.array_record").stat().st_ino
    assert prepare(tmp_path, train, make_log_dataset(b=LOGS["bb"]), frame_tokenizer="none")["test_rows"] == 4
    assert (tmp_path / "shard-000.array_record").stat().st_ino == shard_inode
    other = make_log_dataset(d=LOGS["d"])
    with pytest.raises(InputError, match=r"test\.jsonl was made with a different --test_split"):
        prepare(tmp_path, test=other)
    (tmp_path / "test.jsonl").unlink()
    assert prepare(tmp_path, test=other)["test_rows"] == 3


def make_two_log_dataset(directory, **extra):
    """Returns a dataset of two logs whose image files have the same name."""
    for name in "AB":
        (directory / f"drive{name}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(make_noise_image(0)).save(directory / f"drive{name}/0001.jpg")
    row = {"messages": [{"role": "user", "content": "Go."}], "GT": "[1, 2]", "think_steps": "Old."} | extra
    rows = [row | {"id": number, "images": f"drive{name}/0001.jpg"} for number, name in enumerate("AB")]
    (directory / "rows.json").write_text(json.dumps(rows))
    return read_rows(str(directory / "rows.json"), str(directory))


@pytest.mark.parametrize(
    "name", [{"images": "driveA/0001.jpg"}, {"images": ["./driveA\\0001.jpg"]}, {"id": 0.0}, {"token": 0}, {"id": "0"}]
)
def test_label_matches_one_sample_and_unused_labels_are_logged(tmp_path, caplog, name):
    rows = [name | {"think_steps": "New."}, {"images": "driveC/0001.jpg", "think_steps": "Lost."}]
    (labels := tmp_path / "labels.json").write_text(json.dumps(rows))
    for _ in range(2):  # The second run reads the matches from the completion markers.
        result = prepare(tmp_path / "out", make_two_log_dataset(tmp_path), reasoning=labels)
        assert (result["own_labels"], result["unused_labels"]) == (1, 1)
    assert [sample.reasoning for sample in open_samples(str(tmp_path / "out"))] == ["New.", "Old."]
    assert "labels.json, row 2 (image driveC/0001.jpg)" in caplog.text


@pytest.mark.parametrize("num_hosts", [1, 2])
def test_prepare_rejects_label_matching_two_samples(tmp_path, num_hosts):
    (labels := tmp_path / "labels.json").write_text(json.dumps({"images": "0001.jpg", "think_steps": "Whose?"}))
    dataset = Dataset(
        [Part(s.token, lambda s=s: [s]) for s in read_all_samples(make_two_log_dataset(tmp_path))],
        needs_tokenizer=False,
    )
    with pytest.raises(InputError, match=r"line 1: .* matches both .*driveA.* and .*driveB"):
        for host in range(num_hosts):
            prepare(tmp_path / "out", dataset, reasoning=labels, workers=1, host_index=host, num_hosts=num_hosts)
    assert not (tmp_path / "out/records.json").exists()


def test_read_rows_tracks_image_root_and_validates_future_images(tmp_path):
    prepare(tmp_path / "out", make_two_log_dataset(tmp_path / "one"))
    with pytest.raises(InputError, match="different --root"):
        prepare(tmp_path / "out", make_two_log_dataset(tmp_path / "two"))
    with pytest.raises(InputError, match="row 1: `future_images` should name files"):
        make_two_log_dataset(tmp_path, future_images=["https://a.test/b.png"])


def test_user_labels_replace_generated_reasoning(tmp_path):
    dataset = make_log_dataset(a=write_frame_images(tmp_path, LOGS["a"]))
    rows = [
        {"token": "a3", "think_steps": "By token."},
        {"images": [f"{tmp_path.name}/a5.jpg"], "think_steps": "By image."},
    ]
    (labels := tmp_path / "labels.jsonl").write_text("\n".join(map(json.dumps, rows)))
    options = {"frame_tokenizer": "none", "reasoning": labels, "allow_shared_frames": True}
    assert prepare(tmp_path / "out", dataset, dataset, **options)["own_labels"] == 2
    expected = ["By token.", read_all_samples(dataset)[1].reasoning, "By image."]
    for source in ("out", "out/test.jsonl"):
        assert [sample.reasoning for sample in open_samples(str(tmp_path / source))] == expected
    labels.write_text("\n".join(map(json.dumps, [*rows, rows[0] | {"think_steps": "Other."}])))
    with pytest.raises(InputError, match="line 3: An earlier row has a different label for the token a3"):
        prepare(tmp_path / "other", dataset, frame_tokenizer="none", reasoning=labels)


@pytest.mark.parametrize("all_cameras", [False, True])
def test_records_store_views_and_teachers(tmp_path, all_cameras):
    sample = read_all_samples(make_log_dataset(a=LOGS["a"]))[0]
    sample = dataclasses.replace(
        sample, views=sample.views | {"back": make_noise_image(0)}, teachers={"depth": np.eye(3)}
    )
    prepare(tmp_path, Dataset([Part("one", lambda: [sample])]), frame_tokenizer="none", all_cameras=all_cameras)
    (record,) = open_samples(str(tmp_path))
    assert list(record.views) == ["front", "back"][: 1 + all_cameras]
    for name, view in record.views.items():
        np.testing.assert_array_equal(read_pixels(view), sample.views[name])
    np.testing.assert_array_equal(record.teachers["depth"], np.eye(3))


def test_test_file_saves_in_memory_images(tmp_path):
    dataset = make_log_dataset(a=LOGS["a"])
    assert prepare(tmp_path, test=dataset)["test_rows"] == 3
    for row, sample in zip(JsonDataSource(str(tmp_path / "test.jsonl")), read_all_samples(dataset), strict=True):
        assert (row.token, row.prompt, row.answer) == (sample.token, sample.prompt, sample.answer)
        np.testing.assert_array_equal(read_pixels(row.future_images[1]), sample.future_images[1])


def test_real_rows_keep_existing_future_tokens(data, tmp_path):
    path = str(data / "navsim/train.jsonl")
    prepare(tmp_path, read_rows(path))  # No tokenizer is loaded, as none is needed.
    for record, row in zip(open_samples(str(tmp_path)), JsonDataSource(path), strict=True):
        assert (record.future(), record.reasoning, record.latent_block) == (
            row.future(),
            row.reasoning,
            row.latent_block,
        )
        assert record.images == (pathlib.Path(row.images[0]).read_bytes(),)


@pytest.mark.slow
def test_real_frames_encode_to_expected_grid_shape(data, tmp_path):
    location, frames = data / "golden/ibq/Emu3.5-VisionTokenizer", sorted((data / "navsim/frames").iterdir())
    row = json.loads((data / "navsim/test.json").read_text())[0] | {"future_images": list(map(str, frames[:2]))}
    (tmp_path / "rows.json").write_text(json.dumps([row]))
    prepare(
        tmp_path / "out", read_rows(str(tmp_path / "rows.json"), str(data / "navsim")), frame_tokenizer=str(location)
    )
    grids, tokenizer = parse_frames(open_samples(str(tmp_path / "out"))[0].future()), load_frame_tokenizer(location)
    assert np.shape(grids) == (2, 24, 43) and (grids[0] != grids[1]).any()
    np.testing.assert_array_equal(grids[1], tokenizer.encode([tokenizer.resize(frames[1])])[0])


def test_own_logs_documentation_example_runs(tmp_path, monkeypatch):
    page = (pathlib.Path(__file__).parents[2] / "docs/own-logs.md").read_text()
    monkeypatch.chdir(tmp_path)
    (drive := tmp_path / "drives/monday").mkdir(parents=True)
    frames = write_frame_images(drive, LOGS["a"])
    lines = [f"{f.time},{f.pose[0]},0,0,{f.token}.jpg" for f in frames]
    (drive / "poses.csv").write_text("\n".join(["time,x,y,heading,image", *lines]))
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], {})
    assert [record.ego.velocity for record in open_samples("records/mine")] == [(4.0, 0.0)] * 3


def run_own_logs_example(data, case, directory, monkeypatch):
    page = (pathlib.Path(__file__).parents[2] / "docs/own-logs.md").read_text()
    monkeypatch.chdir(directory)
    (directory / "drives").symlink_to(data / "cases/logs" / case / "drives")
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], {})


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("heading_in_degrees", "log a: `heading` .* probably in degrees: convert it with radians"),
        ("compass_heading", "log a: `heading` .* probably a compass heading"),
        ("latitude_longitude", "log a: `x` and `y` should be in meters.* longitude and latitude"),
        ("position_outlier", r"log a, frame 7 \(a-6\): `x` changes by 400,000.0 meters.* outlier"),
        ("dropped_frames", "log b: `time` has 9 gap.* dropped"),
    ],
)
def test_own_logs_example_rejects_implausible_log(data, tmp_path, monkeypatch, case, message):
    with pytest.raises(InputError, match=message):
        run_own_logs_example(data, case, tmp_path, monkeypatch)
    assert not (tmp_path / "records/mine/records.json").exists()


@pytest.mark.parametrize(
    "arguments",
    [
        {"output": None},
        {"train": [Part("a", list)]},
        {"test": "test.jsonl"},
        {"frame_tokenizer": 1},
        {"reasoning": {"a3": "Label."}},
        {"views": "front"},
        {"teachers": {"features": "model"}},
        {"all_cameras": "false"},
        {"workers": "4"},
        {"num_hosts": 2.0},
    ],
)
def test_prepare_names_argument_of_wrong_type(tmp_path, arguments):
    with pytest.raises(InputError, match=rf"^`?{next(iter(arguments))}\b"):
        prepare(**{"output": tmp_path, "train": make_log_dataset(a=LOGS["a"]), "frame_tokenizer": "none"} | arguments)


@pytest.mark.parametrize("samples", [None, iter([]), LOGS["a"]])
def test_prepare_rejects_part_that_returns_no_list_of_samples(tmp_path, samples):
    with pytest.raises(InputError, match="Part a: `open` should return a list of Sample"):
        prepare(tmp_path, Dataset([Part("a", lambda: samples)]), frame_tokenizer="none")


def test_prepare_rejects_shared_frames_unless_allowed(tmp_path):
    train, overlapping = make_log_dataset(a=LOGS["a"], d=LOGS["d"]), make_log_dataset(d=LOGS["d"], e=LOGS["e"])
    assert prepare(tmp_path, train, make_log_dataset(e=LOGS["e"]), frame_tokenizer="none")["shared_frames"] == 0
    (tmp_path / "test.jsonl").unlink()
    for split in (train, None):
        with pytest.raises(InputError, match="3 of the 6 frames of --test_split are in --split too"):
            prepare(tmp_path, split, overlapping, frame_tokenizer="none")
        assert not (tmp_path / "test.jsonl").exists()
    assert prepare(tmp_path, test=overlapping, allow_shared_frames=True)["shared_frames"] == 3
    for marker_path in tmp_path.glob("receipts/shard*"):  # As version 1 wrote them.
        marker_path.write_text(
            json.dumps({k: v for k, v in json.loads(marker_path.read_text()).items() if k != "frames"})
        )
    assert prepare(tmp_path, test=overlapping)["shared_frames"] is None


def test_prepare_rejects_shared_frames_when_test_split_is_written_first(tmp_path):
    prepare(tmp_path, test=make_log_dataset(a=LOGS["a"]))
    with pytest.raises(InputError, match="3 of the 3 frames"):
        prepare(tmp_path, make_log_dataset(a=LOGS["a"]), frame_tokenizer="none")


def test_read_rows_warns_about_ignored_keys(tmp_path, caplog):
    make_two_log_dataset(tmp_path, can_bus=[1, 2], future_image="a.jpg", solution="Another tool's.")
    first, second = (record.getMessage() for record in caplog.records)
    assert first.startswith("`can_bus` is ignored in 2 of 2 rows, such as") and "row 1" in first
    assert second.startswith("`future_image` is ignored") and "did you mean `future_images`?" in second


def test_test_file_is_streamed_and_written_atomically(tmp_path):
    # Long rows, so that a few parts exceed the file's write buffer.
    samples = [
        dataclasses.replace(sample, reasoning="x" * 20_000)
        for sample in read_all_samples(make_log_dataset(a=LOGS["a"]))
    ]
    part = Part("long rows", samples.copy)

    def raise_with_progress():
        raise InputError(f"{sum(path.stat().st_size for path in tmp_path.glob('.test.jsonl.*')) > 0} so far")

    with pytest.raises(InputError, match="True so far"):
        prepare(tmp_path, test=Dataset([*[part] * 8, Part("last", raise_with_progress)]), workers=1)
    assert not list(tmp_path.glob("**/*test.jsonl*"))
