import json

import pytest

from latentvla_jax.data.readers.dataset import read_rows
from latentvla_jax.tokenization.prompts import PROMPT_FORMATS
from latentvla_jax.utils.errors import InputError
from tests.fixtures.driving_logs import read_all_samples


def test_roadwork_derives_future_frames_from_file_number(data):
    dataset = read_rows(str(data / "roadwork/test.json"), "/frames", "roadwork")
    samples = read_all_samples(dataset)
    assert len(samples) == 400 and dataset.needs_tokenizer
    assert {sample.prompt for sample in samples} == {PROMPT_FORMATS["roadwork"].format_prompt(None)}
    stem = samples[0].images[0].removesuffix("0090.jpg")
    assert samples[0].future_images == [f"{stem}0093.jpg", f"{stem}0095.jpg"]


def test_apr1_rows_have_four_frames_speed_and_reasoning(data):
    dataset = read_rows(str(data / "apr1/test.jsonl"), "/frames", "apr1")
    first, *rest = read_all_samples(dataset)
    assert (len(first.images), first.ego.velocity, len(rest)) == (4, (10.0, 0.0), 199)
    assert first.reasoning == "Adapt speed for the left curve ahead." and not dataset.needs_tokenizer


def test_impromptu_rows_require_ten_points(tmp_path):
    def make_row(points):
        answer = f"<answer>{[[2.0 * i, 0.0] for i in range(points)]}.\n</answer>"
        turns = [{"role": "user", "content": "<image>Drive."}, {"role": "assistant", "content": answer}]
        return json.dumps({"messages": turns, "images": ["a.CAM_FRONT.png"], "future_images": ["b.png", "c.png"]})

    (path := tmp_path / "rows.jsonl").write_text(make_row(10))
    assert read_all_samples(read_rows(str(path), "/x", "impromptu"))[0].future_images == ["/x/b.png", "/x/c.png"]
    path.write_text(f"{make_row(10)}\n{make_row(8)}")
    with pytest.raises(InputError, match=r"line 2: .* 10 points"):
        read_rows(str(path), "/x", "impromptu")
