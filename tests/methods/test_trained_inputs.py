"""An export records the inputs that it was trained on, and inference reproduces them or raises."""

import dataclasses
import json
import shutil
import types

import numpy as np
import pytest
from PIL import Image
from tokenizers import Tokenizer

from latentvla_jax import EgoState, InputError, Planner, load_config
from latentvla_jax.data.input_summary import MAX_IMAGE_SIZE_COUNT, InputSummary
from latentvla_jax.data.sample import Sample
from latentvla_jax.methods import Processor
from latentvla_jax.methods.export import MANIFEST, open_method
from latentvla_jax.methods.settings import MethodSettings
from latentvla_jax.methods.trained_inputs import select_image_sizes
from latentvla_jax.tokenization.prompts import PROMPT_FORMATS, find_prompt_format, remove_history_brackets
from latentvla_jax.training.experiment import build_experiment
from latentvla_jax.weights.model_directory import ModelDirectory
from tests.fixtures.tiny_models import get_tiny_experiment
from tests.fixtures.tiny_onedrive import get_driving_sequences, make_onedrive_config, make_onedrive_experiment

FRAME = np.random.default_rng(0).integers(0, 256, (64, 128, 3), np.uint8)
EGO = EgoState(velocity=(5.0, 0.0))
PROMPT = "<image>Command: MOVE FORWARD. Speed: 5.0."


def make_ego(speed, pose_count=3, command="MOVE FORWARD"):
    history = [(-speed * (pose_count - index) / 2, 0.25, 0.0) for index in range(pose_count)]
    return EgoState((speed, 0.0), (speed / 8, 0.0), history, command)


def make_planner(samples, **settings):
    """Returns a planner without weights, with the settings that training on `samples` infers."""
    method = get_tiny_experiment().method.with_settings(Processor.infer_settings(samples, {}) | settings)
    return Planner(method, pytest.fail)


def decode_prompt(processor, arrays):
    return processor.backbone.tokenizer.decode(arrays["tokens"][: arrays["response_start"]].tolist(), False)


def copy_export(export, directory, removed_settings=(), **settings):
    shutil.copytree(export, directory)
    manifest = json.loads((directory / MANIFEST).read_text())
    kept = {name: value for name, value in manifest["settings"].items() if name not in removed_settings}
    (directory / MANIFEST).write_text(json.dumps(manifest | {"settings": kept | settings}))
    return directory


@pytest.mark.parametrize("removed_settings", [(), ("image_sizes", "prompt_template", "prompt_formats")])
def test_sandbox_export_of_any_release_resizes_to_training_size(tiny_export, tmp_path, removed_settings):
    planner = Planner.from_pretrained(copy_export(tiny_export, tmp_path / "export", removed_settings), preload=False)
    large = Image.fromarray(FRAME).resize((160, 80))
    actual, expected = planner.prepare(large, EGO), planner.prepare(large.resize((128, 64)), EGO)
    np.testing.assert_equal(actual.arrays, expected.arrays)
    assert actual.image_shape == (64, 128, 3)
    with pytest.raises(InputError, match="is 160x90, but the model was trained on 128x64"):
        planner.prepare(large.resize((160, 90)), EGO)


def test_older_export_of_other_data_keeps_image_size(tiny_export, tmp_path):
    directory = copy_export(tiny_export, tmp_path / "export", ["image_sizes"], prompt_format="navsim")
    assert open_method(ModelDirectory(directory), None, {}).settings.image_sizes == ()


@pytest.mark.parametrize(
    ("settings", "sizes", "expected"),
    [
        ({"image_sizes": [[(640, 480)], [(1920, 1080)], [(960, 540)]]}, [(1600, 900)], [(1920, 1080)]),
        ({"image_sizes": [[(640, 480)], [(1920, 1080)], [(960, 540)]]}, [(854, 480)], [(960, 540)]),
        ({"image_sizes": [[(640, 480)], [(1920, 1080)]]}, [(1600, 1200)], [(640, 480)]),
        ({"image_sizes": [[(1920, 1080), (960, 540)]]}, [(1280, 720)] * 2, [(1920, 1080), (960, 540)]),
        ({"image_sizes": [[(1920, 1080), (640, 480)]]}, [(800, 600)], [(640, 480)]),
        ({"image_sizes": [[(1600, 900)]], "frame_size": (896, 448)}, [(896, 448)], [(896, 448)]),
        ({}, [(77, 33)], [(77, 33)]),
    ],
)
def test_select_image_sizes_returns_closest_training_size_of_each_view(settings, sizes, expected):
    assert select_image_sizes(MethodSettings(**settings), sizes) == expected


@pytest.mark.parametrize("frame_size", [(), (896, 448)])
def test_select_image_sizes_rejects_aspect_ratio_of_other_view(frame_size):
    settings = MethodSettings(image_sizes=[[(1920, 1080), (640, 480)]], frame_size=frame_size)
    with pytest.raises(InputError, match="Image 2 of 2 is 1920x1080, but the model was trained on 640x480"):
        select_image_sizes(settings, [(1920, 1080)] * 2)


def summarize_image_sizes(rows):
    summary = InputSummary()
    for sizes in rows:
        summary.add_sample(Sample("row", [], PROMPT), sizes)
    return MethodSettings(image_sizes=summary.build_settings()["image_sizes"])


def test_model_trained_on_many_sizes_resizes_and_checks_aspect_ratio():
    settings = summarize_image_sizes([((128 + index, 64 + index // 2),) for index in range(MAX_IMAGE_SIZE_COUNT + 1)])
    assert len(settings.image_sizes) <= MAX_IMAGE_SIZE_COUNT
    [(width, height)] = select_image_sizes(settings, [(640, 320)])
    assert 128 <= width <= 160 and width / height == pytest.approx(2, rel=0.02)
    with pytest.raises(InputError, match="is 64x512, but the model was trained on 128x64"):
        select_image_sizes(settings, [(64, 512)])


def test_representative_sizes_accept_every_training_row():
    rng = np.random.default_rng(0)
    rows = [tuple(map(tuple, rng.integers(200, 600, (1 + index % 3, 2)).tolist())) for index in range(1500)]
    settings = summarize_image_sizes(rows)
    assert len(settings.image_sizes) <= 3 * 113  # The aspect ratios from 1:3 to 3:1 span 113 buckets.
    for sizes in rows:
        select_image_sizes(settings, sizes)


@pytest.mark.parametrize("common_format", ["sandbox", "sandbox:left,front,right"])
def test_validation_records_inputs_of_rows_outside_fit_samples(tmp_path, monkeypatch, common_format):
    def make_row(format_name, system_turns=()):
        prompt = find_prompt_format(format_name).format_prompt(EGO)
        turns = [*system_turns, ("user", prompt), ("assistant", "<answer>[2.5, 0.0, 0.0], [5.0, 0.0, 0.0]</answer>")]
        messages = [{"role": role, "content": content} for role, content in turns]
        return json.dumps({"messages": messages, "images": ["a.png"] * prompt.count("<image>")})

    monkeypatch.setattr("latentvla_jax.training.experiment._FIT_SAMPLE_COUNT", 1)
    monkeypatch.setattr("latentvla_jax.data.row_validation._MIN_SAMPLES_FOR_CACHE", 1)
    Image.fromarray(FRAME).save(tmp_path / "a.png")
    rows = [make_row(common_format), make_row("sandbox:left,front", [("system", "Drive safely.")])]
    (tmp_path / "train.jsonl").write_text("\n".join(rows))
    config = load_config("answer_only:smoke", {"data.train": str(tmp_path / "train.jsonl")})
    for _ in range(2):  # The second iteration reads the validation cache.
        experiment = build_experiment(config)
        assert set(experiment.method.settings.prompt_formats) == {common_format, "sandbox:left,front"}
        assert list(experiment.method.settings.system_prompts) == ["", "Drive safely."]
    Planner(experiment.method, pytest.fail).prepare([FRAME] * 2, prompt=experiment.train[1].prompt)


def test_planner_requires_override_for_other_prompt_format(tiny_export):
    prompt = PROMPT_FORMATS["navsim"].format_prompt(make_ego(5.0))
    planner = Planner.from_pretrained(tiny_export, preload=False)
    with pytest.raises(InputError, match=r"trained on sandbox prompts, but this is a navsim prompt"):
        planner.plan(FRAME, prompt=prompt)
    planner.prepare(FRAME, prompt="<image> is the front view. Is the road wet?")
    Planner.from_pretrained(tiny_export, preload=False, allow_other_prompts=True).prepare(FRAME, prompt=prompt)


def test_validation_rejects_held_out_image_that_export_could_not_plan():
    experiment = get_tiny_experiment()
    sample = dataclasses.replace(experiment.train[0], images=[FRAME[:, :96]])
    report = experiment.method.make_validator(["main"])(sample)
    assert (report.image_sizes, report.arrays["grids"].tolist()) == (((96, 64),), [[4, 6]])
    with pytest.raises(InputError, match="is 96x64, but the model was trained on 128x64"):
        experiment.method.make_validator()(sample)


@pytest.mark.parametrize(
    ("format_name", "pose_count", "reword"),
    [
        ("sandbox", 3, str),
        ("sandbox", 3, lambda prompt: prompt.replace("<image>", "Dashcam {0}: <image>\n") + " Plan 4 s."),
        ("navsim", 3, remove_history_brackets),
        ("navsim", 3, lambda prompt: prompt.replace(" is the front view.", " shows the road.").split(" Output")[0]),
        ("impromptu", 3, str),
        ("apr1", 7, str),
        ("apr1", 7, lambda prompt: prompt.replace("\n", " ")),
        ("roadwork", 3, lambda prompt: f"{prompt} Avoid cones."),
    ],
)
def test_plan_writes_prompt_in_wording_of_training_rows(format_name, pose_count, reword):
    prompt_format = PROMPT_FORMATS[format_name]
    images = [FRAME] * prompt_format.image_count
    prompts = [reword(prompt_format.format_prompt(make_ego(speed, pose_count))) for speed in (2.0, 6.5)]
    planner, ego = (
        make_planner([Sample("row", images, prompt) for prompt in prompts]),
        make_ego(9, pose_count, "TURN LEFT"),
    )
    assert planner.prepare(images, ego).prompt == reword(prompt_format.format_prompt(ego))


@pytest.mark.parametrize(
    "prompts",
    [
        [f"{PROMPT} Weather: rain.", f"{PROMPT} Weather: sun."],
        ["<image>Command: TURN LEFT. Speed: 5.25.", "<image>Command: TURN LEFT. Speed: 3.14."],
        ["<image>Command: U TURN. Speed: 5.0."],
        ["<image>Drive at 5 m/s."],
    ],
)
@pytest.mark.parametrize("settings", [{}, {"prompt_format": "sandbox"}])
def test_plan_requires_prompt_if_training_prompts_do_not_follow_from_ego(prompts, settings):
    planner = make_planner([Sample("row", [FRAME], prompt) for prompt in prompts], **settings)
    with pytest.raises(InputError, match="Pass prompt=, worded like the training rows"):
        planner.prepare(FRAME, EGO)
    assert planner.prepare(FRAME, prompt=prompts[0]).prompt == prompts[0]


def test_training_and_inference_feed_same_system_turn():
    sample = dataclasses.replace(get_tiny_experiment().train[0], system="Drive safely.")
    planner = make_planner([sample])
    processor = planner.method.processor
    expected = decode_prompt(processor, processor.encode_example(sample, ["main"]))
    assert expected.startswith("<|im_start|>system\nDrive safely.<|im_end|>\n<|im_start|>user\n")
    assert decode_prompt(processor, planner.prepare(sample.images, sample.ego).arrays) == expected
    request = planner.prepare(sample.images, sample.ego, system="Hurry.")
    assert decode_prompt(processor, request.arrays) == expected.replace("Drive safely.", "Hurry.")


def test_default_system_turn_is_empty_or_error_if_training_rows_differ():
    planner = make_planner([Sample("row", [FRAME], PROMPT, system=system) for system in ("A.", "")])
    assert decode_prompt(planner.method.processor, planner.prepare(FRAME, EGO).arrays).startswith("<|im_start|>user")
    planner = make_planner([Sample("row", [FRAME], PROMPT, system=system) for system in ("A.", "B.")])
    with pytest.raises(InputError, match=r"several system turns, such as 'A\.' and 'B\.'"):
        planner.prepare(FRAME, EGO)


def test_onedrive_image_layout_includes_its_only_system_turn():
    method, sample = make_onedrive_experiment(make_onedrive_config()).method, get_driving_sequences()[0]
    processor = method.with_settings({"system_prompts": ["Drive safely."]}).processor
    arrays = processor.encode_prompt(sample).arrays
    assert decode_prompt(processor, arrays).startswith("<|im_start|>system\nDrive safely.")
    np.testing.assert_array_equal(np.flatnonzero(arrays["is_image"]), processor.image_layout.positions.ravel())
    with pytest.raises(InputError, match=r"takes the system turn 'Drive safely\.' in every row, not 'Hurry\.'"):
        processor.encode_prompt(dataclasses.replace(sample, system="Hurry."))


def test_onedrive_returns_no_predictions_of_untrained_components():
    method = make_onedrive_experiment(make_onedrive_config()).method
    keys = "boxes", "velocities", "labels", "scores", "lanes", "lane_scores", "waypoints", "attention"
    latents = types.SimpleNamespace(perception=dict.fromkeys(keys))
    planning_only = method.with_settings({"untrained_components": ["detection", "lanes"]})
    assert planning_only.predict_perception({}, latents).keys() == {"waypoints", "attention"}
    perception_only = Planner(method.with_settings({"untrained_components": ["plan"]}), pytest.fail)
    assert perception_only.make_options().outputs == ["perception"]
    with pytest.raises(InputError, match="cannot compute a regression head's plan"):
        perception_only.check_options(perception_only.make_options(head=True))


def test_plain_model_with_added_latent_tokens_is_rejected(tiny_export, tmp_path):
    directory = shutil.copytree(tiny_export, tmp_path / "model", ignore=shutil.ignore_patterns("latentvla*"))
    tokenizer = Tokenizer.from_file(str(directory / "tokenizer.json"))
    tokenizer.add_special_tokens(["<|latent|>"])
    tokenizer.save(str(directory / "tokenizer.json"))
    with pytest.raises(InputError, match="LATENT_COT_USE_ORIGINAL_VOCAB"):
        open_method(ModelDirectory(directory), None, {})


@pytest.mark.parametrize(
    ("name", "method", "limit", "expected"),
    [
        ("model", "answer_only", 16384, 16384),
        ("model", "answer_only", 4096**2, 4096**2),
        ("model", "onevl", 16384, 16384),
        ("model", "onevl", 4096**2, 1792**2),
        ("OneVL_NAVSIM", "onevl", 4096**2, 1792**2),
    ],
)
def test_plain_model_uses_pixel_limit_of_its_preprocessor(
    tiny_export, tmp_path, monkeypatch, name, method, limit, expected
):
    directory = shutil.copytree(tiny_export, tmp_path / name, ignore=shutil.ignore_patterns("latentvla*"))
    path = directory / "preprocessor_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"size": {"shortest_edge": 1024, "longest_edge": limit}}))
    monkeypatch.setattr("latentvla_jax.methods.export.check_unexpected_tensors", lambda *_: None)
    assert open_method(ModelDirectory(directory), None, {}, method).settings.max_pixels == expected
    assert open_method(ModelDirectory(directory), None, {"max_pixels": 70_000}, method).settings.max_pixels == 70_000
