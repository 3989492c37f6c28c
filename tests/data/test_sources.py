import collections
import json
import pickle
import random

import numpy as np
import pytest

from latentvla_jax.data.data_source import InMemoryDataSource, to_data_source
from latentvla_jax.data.sample import Sample
from latentvla_jax.data.sources import MixtureDataSource, open_samples
from latentvla_jax.prepare.run import prepare
from latentvla_jax.utils.errors import InputError
from tests.fixtures.driving_logs import make_log_dataset, make_straight_frames


def write_rows(path, row_count):
    rows = [
        {"token": f"r{index}", "messages": [{"role": "user", "content": "Go."}], "images": ["a.png"]}
        for index in range(row_count)
    ]
    path.write_text("\n".join(map(json.dumps, rows)))
    return path


def test_mixture_contains_every_row_in_proportion_to_weights():
    rng = random.Random(0)
    for _ in range(200):
        sources = [[(source, row) for row in range(rng.randint(1, 60))] for source in range(rng.randint(1, 4))]
        weights = [rng.uniform(0.2, 5) for _ in sources]
        occurrences = collections.Counter(mixture := MixtureDataSource(list(map(InMemoryDataSource, sources)), weights))
        repeats = [[occurrences[row] for row in source] for source in sources]
        assert all(1 <= min(repeat_counts) >= max(repeat_counts) - 1 for repeat_counts in repeats)
        assert any(max(repeat_counts) == 1 for repeat_counts in repeats)
        for repeat_counts, weight in zip(repeats, weights, strict=True):
            assert abs(sum(repeat_counts) - len(mixture) * weight / sum(weights)) <= len(sources) / 2


def test_mixture_combines_records_and_rows(tmp_path):
    prepare(tmp_path / "records", make_log_dataset(a=make_straight_frames(13)), frame_tokenizer="codebook")
    rows = write_rows(tmp_path / "odd, näme=2.jsonl", 2)
    spec = f"mix:{tmp_path}/records=1.5, {rows}=.75"
    mixture = pickle.loads(pickle.dumps(open_samples(spec)))
    assert [sample.token for sample in mixture] == ["a3", "a3", "a4", "a4", "r0", "r1"]
    assert mixture.assets["frame_codebook"].shape == (256, 8, 8, 3)
    assert mixture.digest == open_samples(spec).digest != open_samples(spec.replace("1.5", "3")).digest
    previous_digests = mixture.digest, mixture.fingerprint
    rows.write_text(rows.read_text().replace("Go", "No"))
    assert open_samples(spec).digest != previous_digests[0] and open_samples(spec).fingerprint != previous_digests[1]


def test_mixture_rejects_different_frame_tokenizers(tmp_path):
    for name, tokenizer in (("a", "codebook"), ("b", "codebook"), ("c", str(tmp_path / "a"))):
        prepare(tmp_path / name, make_log_dataset(log=make_straight_frames(12, name=name)), frame_tokenizer=tokenizer)
    assert len(open_samples(f"mix:{tmp_path}/a=1,{tmp_path}/c=1")) == 2
    with pytest.raises(InputError, match="one vocabulary"):
        open_samples(f"mix:{tmp_path}/a=1,{tmp_path}/b=1")


def test_open_samples_prefers_existing_file_to_mixture_syntax(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_rows(tmp_path / "mix:a=1,b=2", 3)
    assert len(open_samples("mix:a=1,b=2")) == 3


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("mix:", "a weight"),
        ("mix:a,a", "a weight"),
        ("mix:a=1,a=-1", "a weight"),
        ("mix:a=1,a=0", "above 0"),
        ("mix:a=1,a=1000", "100 times"),
        ("mix:a=1,missing=1", "missing"),
        (".", "has no records.json"),
    ],
)
def test_open_samples_rejects_invalid_spec(tmp_path, monkeypatch, spec, message):
    monkeypatch.chdir(tmp_path)
    write_rows(tmp_path / "a", 2)
    with pytest.raises(InputError, match=message):
        open_samples(spec)


def test_to_data_source_adds_default_metadata_to_plain_sequence():
    samples = [Sample("", [], "", token=token) for token in "abc"]
    source = to_data_source(samples)
    assert list(source) == samples and to_data_source(source) is source
    assert (source.digest, source.fingerprint, source.frame_tokenizer, source.assets) == ("", "", "", {})
    assert source.tokens == ["a", "b", "c"] and [sequence.tolist() for sequence in source.drives] == [[0], [1], [2]]
    grouped = InMemoryDataSource(samples, [np.array([2, 0]), np.array([1])])
    assert [sequence.tolist() for sequence in grouped.drives] == [[2, 0], [1]]
