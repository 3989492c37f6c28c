"""Decoding of predicted frame codes to images, in `Planner` and in `infer`."""

import json
import shutil
import types

import jax
import numpy as np
import pytest
from PIL import Image

from latentvla_jax import InputError, Planner
from latentvla_jax.cli.main import main
from latentvla_jax.inference import frame_decoder
from latentvla_jax.inference.frame_decoder import load_frame_decoder
from latentvla_jax.methods.export import ASSETS
from latentvla_jax.sandbox.codebook import FrameCodebook
from latentvla_jax.tokenization.frames import format_frames, parse_frames
from latentvla_jax.weights.frame_tokenizer import RELEASED_FRAME_TOKENIZER, load_frame_tokenizer

FRAME = np.random.default_rng(0).integers(0, 256, (64, 128, 3), np.uint8)


@pytest.fixture(scope="module")
def golden_directory(data):
    return data / "golden" / "ibq"


@pytest.fixture(scope="module")
def tokenizer_directory(golden_directory):
    return golden_directory / "Emu3.5-VisionTokenizer"


def test_planner_without_codebook_decodes_frames_with_tokenizer(
    tiny_export, tokenizer_directory, tmp_path, monkeypatch
):
    shutil.copytree(tiny_export, tmp_path / "model", ignore=shutil.ignore_patterns(ASSETS))
    planner = Planner.from_pretrained(tmp_path / "model", frame_tokenizer=tokenizer_directory)
    with pytest.raises(InputError, match=r"256 frame codes, but frame_tokenizer .* has 512"):
        planner.plan(FRAME, prompt="Go.", answer=False, future=True)
    tokenizer = load_frame_tokenizer(tokenizer_directory, [planner.device])
    monkeypatch.setattr(tokenizer, "codebook_size", 256)  # The model generates only the first half of its codes.
    monkeypatch.setattr(frame_decoder, "load_frame_tokenizer", lambda *_: tokenizer)
    plan = planner.plan(FRAME, prompt="Go.", answer=False, future=True)
    expected = load_frame_tokenizer(tokenizer_directory, [planner.device]).decode(plan.future_codes)
    assert expected.shape == (2, 64, 128, 3)
    np.testing.assert_array_equal(plan.future_frames, expected)
    assert plan.future_problems == []
    truncated_plan = planner.plan(FRAME, prompt="Go.", answer=False, future=True, max_visual_tokens=20)
    assert truncated_plan.future_frames is None
    assert "not drawn" in truncated_plan.future_problems[0]


def test_load_frame_decoder_requires_tokenizer_of_training_frames(tokenizer_directory):
    def load_decoder(trained_id):
        assets = {"frame_tokenizer": np.frombuffer(trained_id.encode(), np.uint8)}
        processor = types.SimpleNamespace(assets=assets, frame_vocabulary=types.SimpleNamespace(codebook_size=512))
        return frame_decoder.load_frame_decoder(tokenizer_directory, processor, jax.devices()[:1])

    fingerprint = load_frame_tokenizer(tokenizer_directory, jax.devices()[:1]).fingerprint
    assert load_decoder(f"ibq:{fingerprint}").fingerprint == fingerprint
    with pytest.raises(InputError, match="trained on the codes of other weights"):
        load_decoder("ibq:0")


def test_future_frames_keep_their_numbers_when_earlier_frame_is_invalid(tiny_export, monkeypatch):
    planner = Planner.from_pretrained(tiny_export)
    assert planner.plan(FRAME, prompt="Go.", answer=False, future=True).future_frame_numbers == [1, 2]
    text = "<|image end|><|image start|>1*1<|image token|><|visual token 000001|><|image end|>"
    monkeypatch.setattr(type(planner.method.processor.frame_vocabulary), "decode", lambda *_: text)
    plan = planner.plan(FRAME, prompt="Go.", answer=False, future=True)
    assert (len(plan.future_frames), plan.future_frame_numbers) == (1, [2])


def make_fake_processor(codebook_size, **assets):
    return types.SimpleNamespace(frame_vocabulary=types.SimpleNamespace(codebook_size=codebook_size), assets=assets)


def test_load_frame_decoder_raises_only_for_explicit_tokenizer(tokenizer_directory, caplog, monkeypatch):
    processor = make_fake_processor(131_072)
    assert load_frame_decoder("auto", processor, []) is None
    assert "HF_HUB_OFFLINE" in caplog.text
    with pytest.raises(InputError, match="HF_HUB_OFFLINE"):
        load_frame_decoder(RELEASED_FRAME_TOKENIZER, processor, [])
    codebook_processor = make_fake_processor(2, frame_codebook=np.zeros((2, 8, 8, 3), np.uint8))
    with pytest.raises(InputError, match=r"frame codebook.*Emu3.5-VisionTokenizer"):
        load_frame_decoder(tokenizer_directory, codebook_processor, [])
    monkeypatch.setattr(frame_decoder, "RELEASED_FRAME_TOKENIZER", tokenizer_directory)
    assert load_frame_decoder("auto", processor, []) is None
    assert "131,072 frame codes, but frame_tokenizer" in caplog.text
    processor.frame_vocabulary.codebook_size = 512
    monkeypatch.setattr(frame_decoder, "IBQConfig", lambda: processor.frame_vocabulary)
    assert load_frame_decoder("auto", processor, []).codebook_size == 512
    assert load_frame_decoder("auto", make_fake_processor(64), []) is None
    assert load_frame_decoder(None, processor, []) is None


def test_infer_writes_frames_and_rerun_restores_deleted_ones(tiny_export, tmp_path):
    Image.fromarray(FRAME).save(tmp_path / "frame.png")
    rows = [{"messages": [{"role": "user", "content": "Go."}], "images": [name]} for name in ("no.png", "frame.png")]
    (tmp_path / "test.json").write_text(json.dumps(rows))

    def run_infer():
        paths = [
            f"--model_path={tiny_export}",
            f"--test_set_path={tmp_path}/test.json",
            f"--output_path={tmp_path}/r.json",
        ]
        main(["infer", *paths, "--visual_decoder_explain", "--max_new_tokens=2", "--device=cpu:0"])
        return json.loads((tmp_path / "r.json").read_text())

    failed_row, row = run_infer()
    assert "future_frames" not in failed_row
    (tmp_path / row["future_frames"][0]).unlink()
    assert run_infer()[1] == row
    codebook = FrameCodebook(np.load(tiny_export / ASSETS)["frame_codebook"])
    for name, grid in zip(row["future_frames"], parse_frames(row["visual_decoder_explain"]), strict=True):
        np.testing.assert_array_equal(Image.open(tmp_path / name), codebook.decode(grid))


@pytest.fixture
def decode_results(golden_directory, tokenizer_directory, tmp_path):
    """Runs `infer --from_results` on three rows in the official format: valid, without frames, and malformed."""
    codes = np.load(golden_directory / "expected.npz")["codes"]
    valid = format_frames([codes])
    malformed = valid.replace(f"<|visual token {codes[-1, -1]:06d}|><|image end", "image<|image end")
    rows = [{"visual_decoder_explain": valid}, {"latency": 1}, {"visual_decoder_explain": f"{valid}\n{malformed}"}]
    (tmp_path / "in.json").write_text(json.dumps(rows))

    def run_command(*flags):
        paths = [f"--from_results={tmp_path}/in.json", f"--output_path={tmp_path}/new/out.json"]
        main(["infer", *paths, f"--frame_tokenizer={tokenizer_directory}", *flags])
        return json.loads((tmp_path / "new" / "out.json").read_text())

    return run_command


def test_from_results_decodes_frames_and_reports_malformed_row(decode_results, golden_directory, tmp_path, capsys):
    valid_row, frameless_row, malformed_row = rows = decode_results()
    image = np.asarray(Image.open(tmp_path / "new" / valid_row["future_frames"][0]), int)
    assert np.abs(image - np.asarray(Image.open(golden_directory / "decoded.png"))).max() <= 1
    assert "future_problems" not in valid_row
    assert frameless_row == {"latency": 1}
    assert len(malformed_row["future_frames"]) == 2
    assert malformed_row["future_problems"][0].startswith("Frame 2, row 5 is malformed")
    assert "Result 2 (from 0): Frame 2, row 5 is malformed" in capsys.readouterr().err
    assert decode_results() == rows


def test_from_results_rejects_invalid_flags_and_overwrites_nothing(decode_results, data, tmp_path):
    (tmp_path / "other.json").write_text('[{"mine": 1}]')
    messages_by_flag = {
        f"--output_path={tmp_path}/in.json": "--output_path would overwrite --from_results",
        f"--output_path={tmp_path}/other.json": "--output_path .*other.json contains something other",
        f"--from_results={tmp_path}/other.json": "No row of .*other.json has `visual_decoder_explain`",
        f"--from_results={data}/navsim/released_results.json": "No frame .* 512 codes",
        f"--output_path={tmp_path}/in.json/out.json": "in.json is not a ",
        "--frame_tokenizer=/no/such": "/no/such is not a ",
        "--model_path=model": "2",  # The exit status of a usage error.
    }
    for flag, message in messages_by_flag.items():
        with pytest.raises(SystemExit, match=message):
            decode_results(flag)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.json", "other.json"]
    assert (tmp_path / "other.json").read_text() == '[{"mine": 1}]'
