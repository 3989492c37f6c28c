import dataclasses
import json
import pickle
import random
import shutil
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest

from latentvla_jax.data import records
from latentvla_jax.data.records import ArrayRecordDataSource, deserialize_sample, serialize_sample
from latentvla_jax.data.row_validation import SampleReport, validate_dataset
from latentvla_jax.data.sandbox import SandboxSamples
from latentvla_jax.prepare.run import prepare
from latentvla_jax.tokenization.frames import format_frames
from latentvla_jax.utils.errors import InputError
from tests.fixtures.driving_logs import make_log_dataset, make_straight_frames

GRIDS = [np.arange(6).reshape(2, 3), np.full((2, 3), 131_071)]


def to_comparable(value):
    if dataclasses.is_dataclass(value):
        return to_comparable(
            {name: field for name, field in vars(value).items() if name not in ("source_location", "future")}
        )
    if isinstance(value, Mapping):
        return {key: to_comparable(item) for key, item in value.items()}
    if isinstance(value, np.ndarray):
        return value.dtype.name, value.tolist()
    return [to_comparable(item) for item in value] if isinstance(value, list | tuple) else value


def make_full_sample(seed):
    teachers = {"depth": np.arange(6, dtype=">f4").reshape(2, 3).T, "dino": np.ones((1, 2), ml_dtypes.bfloat16)}
    images = {"images": [b"FRONT"], "views": {"front": b"FRONT", "back": b"BACK"}, "future_images": [b"LATER"]}
    texts = {"system": "Drive 小心.", "latent_block": "<|latent|>", "log": "drive"}
    return dataclasses.replace(SandboxSamples(range(99), None)[seed], teachers=teachers, time=1.5, **images, **texts)


def deserialize_maps(*maps):
    return deserialize_sample(lambda samples_back, map_index: maps[map_index], "location")


@pytest.fixture(scope="module")
def record_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("records") / "a [0:1] 目录"
    logs = make_log_dataset(a=make_straight_frames(), b=make_straight_frames(5), c=make_straight_frames(13, name="c"))
    prepare(directory, logs, frame_tokenizer="none")
    return directory


def test_record_round_trip_preserves_every_field():
    for seed in range(20):
        record = serialize_sample(sample := make_full_sample(seed), GRIDS)
        assert to_comparable(deserialize_maps(*record)) == to_comparable(sample)
    assert deserialize_maps(*record).future() == format_frames(GRIDS)
    assert record[0].count(b"FRONT") == 1


def test_record_reads_teacher_arrays_lazily():
    sample = deserialize_maps(serialize_sample(original := make_full_sample(0), [])[0], b"corrupt")
    assert (sample.answer, list(sample.teachers), "dino" in sample.teachers) == (
        original.answer,
        ["depth", "dino"],
        True,
    )
    with pytest.raises(InputError, match="location is not a valid record"):
        sample.teachers["depth"]


def test_serialize_sample_rejects_unsupported_values():
    with pytest.raises(InputError, match="Unicode"):
        serialize_sample(dataclasses.replace(make_full_sample(0), reasoning="\ud83d"), [])
    with pytest.raises(InputError, match="not object"):
        serialize_sample(dataclasses.replace(make_full_sample(0), teachers={"x": np.array([{}])}), [])


def test_corrupt_record_raises_only_input_error():
    rng, (record, teachers), rejected_count = random.Random(0), serialize_sample(make_full_sample(3), GRIDS), 0
    for _ in range(1000):
        corrupt_record = bytearray(record)
        corrupt_record[rng.randrange(len(record))] = rng.randrange(256)
        try:
            deserialize_maps(bytes(corrupt_record), teachers)
        except InputError:
            rejected_count += 1
    assert rejected_count > 50


def test_record_source_supports_threads_and_pickling(record_directory):
    samples = pickle.loads(pickle.dumps(ArrayRecordDataSource(record_directory)))
    tokens = ["a3", "a4", "a5", "c3", "c4"]
    assert [sample.token for sample in samples] == tokens
    indices = np.random.default_rng(0).integers(-5, 5, 500)
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda index: samples[index].token, indices)) == [tokens[index] for index in indices]
    assert samples[3].source_location == f"{record_directory}, record 4 (c3)"


def flip_bit(path):
    content = bytearray(path.read_bytes())
    content[500] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    ("name", "corrupt_file", "message"),
    [
        ("records.json", lambda path: path.unlink(), "run it again until it finishes"),
        ("records.json", lambda path: path.write_text("{"), "records.json is corrupt"),
        ("records.json", lambda path: path.write_text(json.dumps({"version": 3})), "format version 3"),
        ("shard-002.array_record", lambda path: path.write_bytes(path.read_bytes()[:-1]), "missing or truncated"),
        ("shard-002.array_record", flip_bit, "shard-002.array_record is corrupt"),
    ],
)
def test_record_source_error_names_corrupt_file(record_directory, tmp_path, name, corrupt_file, message):
    corrupt_file(shutil.copytree(record_directory, tmp_path / "copy") / name)
    with pytest.raises(InputError, match=message):
        list(ArrayRecordDataSource(tmp_path / "copy"))


def copy_shard_over_another(record_directory, directory):
    shutil.copyfile(directory / "shard-000.array_record", directory / "shard-002.array_record")
    assert (directory / "shard-002.array_record").stat().st_size == (
        record_directory / "shard-002.array_record"
    ).stat().st_size


@pytest.mark.parametrize("identifier", ["sha256", "probe_sha256", "tokens"])
def test_record_source_rejects_shard_copied_over_another(record_directory, tmp_path, monkeypatch, identifier):
    directory = shutil.copytree(record_directory, tmp_path / "copy")
    manifest = json.loads((directory / "records.json").read_text())
    for entry in manifest["shards"]:
        entry["probe_sha256"] = records.compute_probe_digest(directory / entry["name"])
        for key in {"probe_sha256", "tokens"} - {identifier}:
            del entry[key]
    (directory / "records.json").write_text(json.dumps(manifest))
    if identifier != "sha256":
        monkeypatch.setattr(records, "_MAX_BYTES_VERIFIED_ON_OPEN", 0)
    assert len(ArrayRecordDataSource(directory)) == 5
    copy_shard_over_another(record_directory, directory)
    with pytest.raises(InputError, match=r"shard-002\.array_record does not contain the records that records\.json"):
        ArrayRecordDataSource(directory)


def test_validation_compares_shard_digests_despite_cached_result(record_directory, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr("latentvla_jax.data.row_validation._MIN_SAMPLES_FOR_CACHE", 1)
    source = ArrayRecordDataSource(shutil.copytree(record_directory, tmp_path / "copy"))
    assert validate_dataset(source, lambda sample: SampleReport({}), "key").summary["samples"] == 5
    copy_shard_over_another(record_directory, tmp_path / "copy")
    with pytest.raises(InputError, match=r"shard-002\.array_record does not contain"):
        validate_dataset(source, lambda sample: SampleReport({}), "key")


def test_record_source_rejects_implausible_answer(record_directory, monkeypatch):
    unpack_map = records._unpack_map
    monkeypatch.setattr(records, "_unpack_map", lambda content: unpack_map(content) | {"answer": "[1e9, 0, 0]"})
    with pytest.raises(InputError, match=r"record 1 .*: The answer moves from \[0, 0, 0\] to \[1e\+09, 0, 0\]"):
        ArrayRecordDataSource(record_directory)[0]
