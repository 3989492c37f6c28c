import json
import types

import numpy as np
import pytest
from etils import epath
from PIL import Image

from latentvla_jax.cli.main import main
from latentvla_jax.data.sample import Sample
from latentvla_jax.data.sandbox import FIRST_TEST_SEED, SandboxSamples, write_test_set
from latentvla_jax.driving.pdm import chunking
from latentvla_jax.evaluation.evaluate_model import evaluate_model
from latentvla_jax.evaluation.report.writers import NOMINAL_CAMERA, project_path, select_front_view
from latentvla_jax.inference.planner import Planner
from latentvla_jax.methods.export import ASSETS
from latentvla_jax.sandbox.codebook import FrameCodebook
from tests.fixtures.report_parser import ParsedPage
from tests.fixtures.result_rows import make_result_row, make_scene_row


@pytest.fixture(scope="module")
def samples(tiny_export):
    codebook = FrameCodebook(np.load(tiny_export / ASSETS)["frame_codebook"])
    return list(SandboxSamples(range(FIRST_TEST_SEED, FIRST_TEST_SEED + 2), codebook))


@pytest.fixture(scope="module")
def planner(tiny_export):
    """Shared, so that its programs are traced once."""
    return Planner.from_pretrained(tiny_export)


def test_report_is_sorted_self_contained_and_escaped(evaluate, write_json, tmp_path):
    markup = '</p><script src="x.js">{{ 7 * 7 }}</script><b onclick="x">é\ud800'
    Image.new("RGB", (320, 180)).save(tmp_path / "a.png")
    scenes = write_json(
        "test.json",
        [
            make_scene_row(index, token=f"scene{index}{markup}", images=["a.png"], think_steps=markup)
            for index in range(4)
        ],
    )
    rows = [
        make_result_row(index, left, token=f"scene{index}{markup}", decoder_explain=markup)
        for index, left in enumerate((1, 3, 2, 0))
    ]
    rows[3] |= {"output_text": markup, "error": markup, "visual_decoder_explain": markup}
    evaluate("impromptu", write_json("<b>.json", rows), test_set_path=scenes, report=tmp_path / "out", report_cases=3)

    page = ParsedPage(tmp_path / "out" / "index.html")
    assert [piece[0] for piece in page.text.split(". scene")[1:]] == ["3", "1", "2"]
    assert page.text.count(markup[:-1]) >= 3 * 3 + 2
    assert (page.count_tags("script"), page.count_tags("b"), page.count_tags("image")) == (0, 0, 3)
    links = [value for _, attributes in page.tags for name, value in attributes.items() if name in ("src", "href")]
    assert all(link.startswith("data:image/") for link in links)
    assert "nominal front camera" in page.text


def test_report_overwrites_only_reports(evaluate, write_json, tmp_path):
    results, scenes = write_json("r.json", [make_result_row(0)]), write_json("test.json", [make_scene_row(0)])
    for _ in range(2):
        evaluate("impromptu", results, test_set_path=scenes, report=tmp_path)
    assert "No frame: " in ParsedPage(tmp_path / "index.html").text
    (tmp_path / "index.html").write_text("My home page")
    with pytest.raises(SystemExit, match="--report would overwrite"):
        evaluate("impromptu", results, test_set_path=scenes, report=tmp_path)


def test_project_path_omits_points_behind_camera():
    line, dots = project_path(np.array([[-3.0, 0], [21.66, 1.99]]), NOMINAL_CAMERA)
    # 20 m ahead of the lens, 2 m to its left and 1.49 m below; it looks down by 0.023 rad.
    np.testing.assert_allclose(dots, [[960 - 1545 * 2 / 20, 560 + 1545 * (1.49 / 20 - 0.023)]], atol=0.5)
    assert (np.diff(line[:, 1]) < 0).all()


def test_select_front_view_returns_forward_camera():
    cameras = [NOMINAL_CAMERA.with_ego_pose(np.array([0, 0, yaw])) for yaw in (1, 0, 3)]
    assert select_front_view(Sample("", ["left", "front", "back"], "", cameras=cameras)) == (["front"], cameras[1])
    assert select_front_view(Sample("", ["before", "now"], "")) == (["now"], None)


def test_sandbox_expert_outscores_off_road_plan(evaluate, write_json, samples, tiny_export, tmp_path):
    labels = [
        {"token": sample.token, "decoder_explain": sample.reasoning, "visual_decoder_explain": sample.future()}
        for sample in samples
    ]
    expert = [row | {"output_text": sample.answer} for row, sample in zip(labels, samples, strict=True)]
    off_road = [row | {"waypoints": [[5 * index, 5 * index, 0.8] for index in range(1, 9)]} for row in labels]
    summary = evaluate(
        "sandbox",
        write_json("a.json", expert),
        write_json("b.json", off_road),
        frame_tokenizer=tiny_export,
        report=tmp_path,
    )
    assert (summary["ade"], summary["meta_action"], summary["token_accuracy"]) == (0, 1, 1)
    assert summary["pdms"] > 0.8 > 0.4 > summary["compared"][0]["pdms"]
    assert 15 < summary["psnr"] < 60
    assert (
        ParsedPage(tmp_path / "index.html").count_tags("img") == 2 * 3 * 2
    )  # Scenes, ground truth and models, frames.


def test_evaluate_model_matches_infer_and_evaluate(evaluate, planner, samples, tiny_export, tmp_path):
    final = evaluate_model(planner, samples, epath.Path(tmp_path))
    assert final.keys() >= {"parsed", "ade_head", "ade_shuffled_frames", "ade_constant_velocity"}
    assert (tmp_path / "report" / "plans.png").read_bytes().startswith(b"\x89PNG")
    page = ParsedPage(tmp_path / "report" / "index.html")
    assert (page.count_tags("image"), page.count_tags("img")) == (2, 2 * 2 * 2)
    assert "nominal" not in page.text

    write_test_set(samples, epath.Path(tmp_path))
    scenes, results = tmp_path / "test.jsonl", tmp_path / "r.json"
    files = [f"--model_path={tiny_export}", f"--test_set_path={scenes}", f"--output_path={results}"]
    main(["infer", *files, "--max_new_tokens=8", "--float_head_type=mlp", "--batch_size=2"])
    summary = evaluate("sandbox", results, test_set_path=scenes)
    assert all(summary[name] == final[name] for name in ("samples", "failed", "ade", "fde", "pdms", "scorer"))
    assert evaluate("sandbox", results, plans="head")["ade"] == pytest.approx(final["ade_head"])
    json.dumps(final, allow_nan=False)


def test_evaluate_model_omits_pdms_without_cpu_backend(planner, samples, tmp_path, monkeypatch):
    def raise_unknown_backend(backend):
        raise RuntimeError("Unknown backend cpu")

    warnings = []
    monkeypatch.setattr(
        "latentvla_jax.evaluation.evaluate_model.draw_plan_grid", lambda *_: None
    )  # Slow, and tested above.
    monkeypatch.setattr(
        chunking, "jax", types.SimpleNamespace(**vars(chunking.jax) | {"local_devices": raise_unknown_backend})
    )
    monkeypatch.setattr(
        "latentvla_jax.evaluation.evaluate_model.log.warning",
        lambda text, *arguments: warnings.append(text % arguments),
    )
    final = evaluate_model(planner, samples, epath.Path(tmp_path))
    assert final["ade"] > 0 and "pdms" not in final and (tmp_path / "report" / "index.html").exists()
    assert "JAX_PLATFORMS" in warnings[0]
