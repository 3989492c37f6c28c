import base64
import codecs
import json
import pickle
import random
import re
import tracemalloc

import numpy as np
import pytest

from latentvla_jax.data import row_file
from latentvla_jax.data.row_file import RowFile
from latentvla_jax.data.rows import JsonDataSource, get_image_names, to_sample
from latentvla_jax.inference.result_rows import serialize_input
from latentvla_jax.sandbox.world import make_scene
from latentvla_jax.tokenization.prompts import PROMPT_FORMATS, parse_ego_state
from latentvla_jax.tokenization.trajectory import parse_waypoints
from latentvla_jax.utils.errors import InputError

ROW = {
    "messages": [
        {"role": "user", "content": "<image>Go \u2028 on, café."},
        {"role": "assistant", "content": "<think>Clear.</think><answer>[1.0, 2.0]</answer>"},
    ],
    "images": ["a.png"],
}
LINE = json.dumps(ROW, ensure_ascii=False).encode()


def read_rows(tmp_path, content):
    (tmp_path / "rows.jsonl").write_bytes(content)
    samples = JsonDataSource(str(tmp_path / "rows.jsonl"), "frames")
    return [(sample.images, sample.prompt, sample.answer, sample.reasoning) for sample in samples]


@pytest.mark.parametrize(
    "content",
    [
        LINE + b"\n" + LINE,
        codecs.BOM_UTF8 + LINE + b"\r\n\r\n  \r\n" + LINE + b"\r\n",
        codecs.BOM_UTF8 + b"\n" + json.dumps([ROW, ROW], indent=2).encode(),
    ],
)
def test_row_file_accepts_bom_crlf_and_json_array(tmp_path, content):
    assert (
        read_rows(tmp_path, content) == [(["frames/a.png"], "<image>Go \u2028 on, café.", "[1.0, 2.0]", "Clear.")] * 2
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"\n", "has no rows"),
        (LINE + b"\n\n" + LINE[:-5], "line 3: not valid JSON"),
        (LINE.decode().encode("utf-16"), "Save it as UTF-8"),
        (LINE.replace("é".encode(), b"\xe9"), "line 1: not UTF-8"),
        (json.dumps(ROW, indent=2).encode(), "each row on one line"),
        (b"[3]", "row 1: A row should be a JSON object, not int"),
        (json.dumps([ROW, ROW | {"images": 3}]).encode(), "row 2: `images`"),
        (json.dumps(ROW | {"messages": ROW["messages"][::-1]}).encode(), "a user turn"),
        (LINE + b"\r" + LINE, "terminated by LF"),
        (b"[" + LINE + b",\n" + LINE, "truncated after row 2"),
        (b"[" + LINE + b",\n" + LINE[:-4], "row 2: not valid JSON"),
        (b"[" + LINE + b",]", "row 2: not valid JSON"),
        (b"[" + LINE + LINE + b"]", "missing comma after row 1"),
        (b"[" + LINE + b"]\n[" + LINE + b"]", "extra data after the array"),
        (b"[" * 100_000, "row 1: not valid JSON"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_row_file_error_names_the_row(tmp_path, content, message):
    with pytest.raises(InputError, match=re.escape(message)):
        read_rows(tmp_path, content)


def test_fuzzed_row_file_raises_only_input_error(tmp_path):
    rng, outcomes = random.Random(0), set()
    insertions = [b"", b'"', b"[", b"{", b"}", b"null", b"3", b"\n", b"\xff", b"[]", b"\\"]
    for _ in range(500):
        start = rng.randrange(len(LINE))
        try:
            outcomes.add(
                len(read_rows(tmp_path, LINE[:start] + rng.choice(insertions) + LINE[start + rng.randrange(20) :]))
            )
        except InputError:
            outcomes.add("rejected")
    assert outcomes == {1, "rejected"}


def test_official_row_formats_yield_bare_answer(data):
    files = [
        *(data / "navsim").glob("*.json*"),
        data / "roadwork" / "test.json",
        data / "apr1" / "test.jsonl",
    ]
    for file in (file for file in files if "results" not in file.name):
        assert all(re.fullmatch(r"\[[-\d., \[\]]+\]", sample.answer) for sample in JsonDataSource(str(file)))


def test_fuzzed_array_parses_like_json_module(monkeypatch, tmp_path):
    monkeypatch.setattr(row_file, "_READ_SIZE", 7)  # Every token crosses a buffer boundary in some iteration.
    rng, outcomes = random.Random(0), set()
    valid_text = json.dumps([{"a": 'é"]\\', "b": [1.5e3, None]}, {}, {"c": {"d": "},{"}}], ensure_ascii=False, indent=1)
    for _ in range(1000):
        start = rng.randrange(1, len(valid_text))
        text = valid_text[:start] + rng.choice(["", *'",[]{}\\ 1é']) + valid_text[start + rng.randrange(3) :]
        (tmp_path / "rows.json").write_bytes(text.encode())
        try:
            expected = json.loads(text)
        except ValueError:
            expected = None
        try:
            rows = list(RowFile(tmp_path / "rows.json"))
        except InputError:
            rows = None
        assert rows == (expected if expected and all(isinstance(row, dict) for row in expected) else None), text
        outcomes.add(rows is None)
    assert outcomes == {True, False}


@pytest.mark.parametrize("delimiters", [(b"", b"\n", b""), (b"[", b",", b"]")])
def test_row_file_does_not_load_rows_into_memory(tmp_path, delimiters):
    prefix, separator, suffix = delimiters
    row = json.dumps(ROW | {"think_steps": "x" * 20_000}).encode()
    (tmp_path / "ROWS.JSON").write_bytes(prefix + separator.join([row] * 2000) + suffix)
    tracemalloc.start()
    samples = JsonDataSource(str(tmp_path / "ROWS.JSON"))
    retained_bytes, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (len(samples), len(samples[1999].reasoning)) == (2000, 20_000)
    assert retained_bytes < 500_000 and peak_bytes < 8_000_000  # The file has 40 MB.


@pytest.mark.parametrize("content", [LINE + b" " * 999, b'[{"a": "' + b"x" * 999 + b'"}]', b'[{"a": "' + b"x" * 9999])
def test_row_file_rejects_row_over_size_limit(monkeypatch, tmp_path, content):
    monkeypatch.setattr(row_file, "MAX_ROW_BYTES", 1000)
    with pytest.raises(InputError, match=r"(line|row) 1.* longer than"):
        read_rows(tmp_path, content)


def test_row_file_detects_rewrite_after_opening(tmp_path):
    (path := tmp_path / "rows.jsonl").write_bytes(LINE)
    samples = JsonDataSource(str(path))
    path.write_bytes(LINE.replace(b"1.0", b"7.0"))
    with pytest.raises(InputError, match="line 1: The file has changed"):
        samples[0]


USER_TURN, TEXT_PART = {"role": "user", "content": "<image>Go."}, {"type": "text", "text": "Go."}
VALID_ROW = {"messages": [USER_TURN], "images": ["a b.png"], "GT": "[1.0, 2.0], [3.5, -0.0]"}


def make_user_messages(*parts):
    return {"messages": [{"role": "user", "content": list(parts)}]}


@pytest.mark.parametrize(
    "overrides",
    [
        {"images": "a b.png"},
        {"images": [{"bytes": None, "path": "a b.png"}]},
        {"images": None, "image": {"path": "a b.png"}},
        {
            "images": None,
            "image": "a b.png",
            "messages": None,
            "conversations": [{"from": "human", "value": "<image>Go."}],
        },
        {"messages": None, "conversations": [USER_TURN, {"from": "GPT", "value": VALID_ROW["GT"]}], "GT": None},
        {"GT": f"<SCENE>A [1, 2] road.</SCENE><PLANNING>In 3 s, as [x, y]: {VALID_ROW['GT']}\n</PLANNING>"},
        {"images": ["file://a b.png"]},
        {"images": ["file://a%20b.png"]},
        {"GT": [[1.0, 2.0], [3.5, -0.0]]},
        {"GT": f"<think>Put it in <answer>.</think><answer>{VALID_ROW['GT']}</answer>"},
        {"messages": [{"role": "system", "content": "Drive."}, USER_TURN]},
        {"messages": [USER_TURN, {"role": "assistant", "content": "\n"}]},
        {
            "messages": [USER_TURN, {"role": "assistant", "content": [{"type": "text", "text": VALID_ROW["GT"]}]}],
            "GT": None,
        },
        make_user_messages({"type": "text", "text": "<image>"}, "Go."),
        make_user_messages({"type": "image"}, TEXT_PART),
        make_user_messages({"type": "image", "image": "file://a b.png", "text": None}, TEXT_PART | {"image": None}),
        make_user_messages({"type": "image", "image": "a b.png"}, TEXT_PART) | {"images": None},
        make_user_messages({"type": "image_url", "image_url": {"url": "a b.png"}}, TEXT_PART) | {"images": []},
    ],
)
def test_to_sample_accepts_equivalent_row_formats(overrides):
    sample = to_sample(VALID_ROW | overrides, "row", "root")
    assert (sample.images, sample.prompt, sample.answer) == (["root/a b.png"], "<image>Go.", VALID_ROW["GT"])


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (make_user_messages({"type": "image", "image": "other.png"}, TEXT_PART), "name different files"),
        (make_user_messages({"type": "video", "video": "a.mp4"}), "Each part of `content`"),
        ({"messages": [USER_TURN, USER_TURN]}, "a user turn"),
        ({"images": ["data:image/png;base64,AAAA"]}, "not URLs or inline data"),
        ({"GT": 3}, "`GT` should be"),
        ({"images": [{"bytes": "not Base64", "path": "a.png"}]}, "`bytes` in `images` should be"),
        ({"images": [{"bytes": None, "path": None}]}, "objects with `path` or `bytes`"),
        ({"messages": None, "conversations": [{"from": "human", "value": "Go."}] * 2}, "`conversations` should be"),
        ({"system": "A.", "messages": [{"role": "system", "content": "B."}, USER_TURN]}, "`system` differs"),
    ],
)
def test_to_sample_rejects_ambiguous_row(overrides, message):
    with pytest.raises(InputError, match=f"^row 7: .*{message}"):
        to_sample(VALID_ROW | overrides, "row 7", "")


@pytest.mark.parametrize(
    "name", ["前 方/é.png", "前 方\\é.png", "file://%E5%89%8D%20%E6%96%B9/%C3%A9.png", "file://1%20.png"]
)
def test_image_paths_resolve_relative_to_row_file(tmp_path, name):
    (tmp_path / "前 方").mkdir()
    (image_file := tmp_path / ("1%20.png" if "1%" in name else "前 方/é.png")).touch()
    (tmp_path / "rows.json").write_text(json.dumps(VALID_ROW | {"images": [name, image_file.as_uri()]}))
    assert JsonDataSource(str(tmp_path / "rows.json"))[0].images == [str(image_file)] * 2


@pytest.mark.parametrize(
    "extra_fields",
    [{"camera": "CAM_F0"}, {"camera": {"width": 3}}, {"future_images": ["https://a.test/b.png"]}, {"future_images": 2}],
)
def test_to_sample_records_invalid_optional_fields(extra_fields):
    sample = to_sample(VALID_ROW | extra_fields, "row", "root")
    assert (sample.answer, sample.camera, sample.future_images) == (VALID_ROW["GT"], None, [])
    assert sample.invalid_fields.keys() == extra_fields.keys()


@pytest.mark.parametrize("name", PROMPT_FORMATS)
def test_waypoint_list_is_serialized_in_benchmark_format(name):
    trajectory_format = PROMPT_FORMATS[name].trajectory
    text = trajectory_format.format_waypoints(
        np.arange(trajectory_format.points * trajectory_format.dims).reshape(-1, trajectory_format.dims) % 7 / 2
    )
    points = parse_waypoints(text).tolist()
    for value in (text, points, json.loads(json.dumps(points).replace(".0", ""))):
        row = VALID_ROW | {"GT": value}
        sample = to_sample(row, "", "")
        assert sample.answer == serialize_input(row, 0, sample)["GT"] == text
    points[0][0] = 0.1234
    answer = to_sample(VALID_ROW | {"GT": points}, "", "").answer
    assert "[0.1234, " in answer and answer.startswith("[[") == trajectory_format.outer_brackets


@pytest.mark.parametrize("target", ["[[1,2.50], [3, 4]]", " [1, 2], [3, 4].\n", "left", "", 3, {"x": 1}])
def test_result_preserves_plain_ground_truth(target):
    row = ROW | {"GT": target}
    assert serialize_input(row, 0, to_sample(row, "", ""))["GT"] == target


def test_to_sample_parses_optional_fields_and_ego_state():
    scene = make_scene(3)
    turns = [
        {"role": "user", "content": PROMPT_FORMATS["navsim"].format_prompt(scene.ego)},
        {"role": "assistant", "content": "<|start-latent|><|end-latent|><answer>[1, 2]</answer>"},
    ]
    camera = scene.cameras["front"].to_json()
    sample = to_sample(VALID_ROW | {"messages": turns, "id": 0, "camera": camera, "future_images": "f.png"}, "", "root")
    assert (sample.token, sample.future_images, sample.camera.to_json()) == ("0", ["root/f.png"], camera)
    assert (sample.latent_block, sample.ego.command) == ("<|start-latent|><|end-latent|>", scene.ego.command)
    for name in ("velocity", "acceleration", "history"):
        np.testing.assert_allclose(getattr(sample.ego, name), getattr(scene.ego, name), atol=0.0051)
    assert parse_ego_state("Command: TURN LEFT. Speed: 4.5.").velocity == (4.5, 0)
    assert parse_ego_state(PROMPT_FORMATS["roadwork"].format_prompt(None)) is None


def test_official_prompts_yield_ego_state(data):
    for name in ("navsim/test.json", "navsim/rows_without_frames_latent.jsonl"):
        assert {np.shape(sample.ego.history) for sample in JsonDataSource(str(data / name))} == {(3, 3)}
    assert all(sample.ego for sample in JsonDataSource(str(data / "apr1" / "test.jsonl")))


@pytest.mark.parametrize(
    ("name", "shape"), [("sharegpt", (8, 3)), ("image_objects", (8, 3)), ("planning_tags", (6, 2))]
)
def test_row_source_reads_formats_of_other_trainers(data, name, shape):
    samples = list(JsonDataSource(str(data / f"cases/rows/{name}.jsonl")))
    assert [sample.images for sample in samples] == [[str(data / "cases/rows/a.png")]] * 2
    for speed, sample in enumerate(samples, start=1):
        expected = np.zeros(shape)
        expected[:, 0] = speed * np.arange(1, shape[0] + 1)
        assert json.loads(f"[{sample.answer}]") == expected.tolist()


def test_to_sample_reads_system_key_and_sharegpt_system_turn():
    turns = [{"from": "system", "value": "Drive."}, USER_TURN]
    for overrides in ({"system": "Drive."}, {"messages": None, "conversations": turns}):
        assert to_sample(VALID_ROW | overrides, "", "").system == "Drive."


@pytest.mark.parametrize("content", [base64.b64encode(b"PNG").decode(), list(b"PNG")])
def test_to_sample_prefers_inline_bytes_to_path(content):
    row = VALID_ROW | {"images": [{"bytes": content, "path": "other.png"}]}
    (image,) = pickle.loads(pickle.dumps(to_sample(row, "", "root").images))
    assert image == b"PNG" and get_image_names(row) == [str(image)] and len(str(image)) < 30


def test_image_path_expands_home_directory(monkeypatch):
    monkeypatch.setenv("HOME", "/home/driver")
    assert to_sample(VALID_ROW | {"images": ["~/a.png"]}, "", "root").images == ["/home/driver/a.png"]


@pytest.mark.parametrize("depth", [65, 1_000_000])
@pytest.mark.parametrize("template", ['{"a": %s}', '[{"a": %s}]'])
def test_row_file_rejects_deep_nesting(tmp_path, template, depth):
    (tmp_path / "rows.json").write_text(template % ("[" * depth + "]" * depth))
    with pytest.raises(InputError, match=r"rows\.json, (line|row) 1: .*nested more than 64 levels"):
        RowFile(tmp_path / "rows.json")[0]
