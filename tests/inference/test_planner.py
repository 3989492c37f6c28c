import dataclasses
import gc
import logging
import re
import shutil
import types
import weakref

import jax
import numpy as np
import pytest
from PIL import Image

from latentvla_jax import EgoState, InputError, Planner
from latentvla_jax.data.sample import Sample
from latentvla_jax.inference import decoding, generation
from latentvla_jax.inference.decoding import CompletionOutput, SamplingParams
from latentvla_jax.inference.generation import keep_complete_trajectory
from latentvla_jax.inference.outputs import OutputOptions
from latentvla_jax.inference.pipeline import iterate_plans
from tests.fixtures.tiny_models import compute_relative_error, make_random_params
from tests.fixtures.tiny_onedrive import get_driving_sequences, make_onedrive_config, make_onedrive_experiment

EGO = EgoState(velocity=(5.0, 0.0))
FRAME = np.random.default_rng(0).integers(0, 256, (64, 128, 3), np.uint8)
TOKEN_LIMITS = {"max_new_tokens": 30, "max_explain_tokens": 10}


@pytest.fixture(scope="module")
def planner(tiny_export):
    return Planner.from_pretrained(tiny_export)


@pytest.fixture(scope="module")
def any_size_planner(tiny_export, planner):
    """A planner that does not resize images to the training size. It shares the compiled functions of `planner`."""
    any_size_planner = Planner.from_pretrained(tiny_export, image_sizes=())
    any_size_planner.generator = planner.generator
    return any_size_planner


def test_planner_loads_components_on_first_use(tiny_export, planner):
    shared_generator, planner = planner.generator, Planner.from_pretrained(tiny_export)
    planner.generator = shared_generator  # Avoids tracing the same functions again.
    assert planner.params.keys() == {"vision", "decoder"}
    plan = planner.plan(FRAME, EGO, head=True, answer=False)
    assert planner.params.keys() == {"vision", "decoder", "waypoint_head"}
    assert plan.waypoints.shape == (8, 3)
    assert plan.text is None


def test_deleted_planner_frees_weights_without_garbage_collection(tiny_export):
    gc.disable()
    try:
        planner = Planner.from_pretrained(tiny_export)
        planner.plan(FRAME, EGO, head=True, latents=True, **TOKEN_LIMITS)
        references = [weakref.ref(planner), *map(weakref.ref, jax.tree.leaves(planner.params))]
        del planner
        assert not any(reference() is not None for reference in references)
    finally:
        gc.enable()


@pytest.mark.parametrize("name", ["sandbox:2", "sandbox:left,front"])
def test_planner_with_fixed_views_rejects_other_image_count(tiny_export, planner, name):
    two_view_planner = Planner.from_pretrained(tiny_export, benchmark=name, preload=False)
    sample = Sample("row", [FRAME], "Command: TURN LEFT. Speed: 5.0.")
    with pytest.raises(InputError, match="takes 2 image"):
        two_view_planner.prepare_sample(sample)
    assert len(two_view_planner.prepare_sample(dataclasses.replace(sample, task="surds/yaw")).arrays["grids"]) == 1
    for candidate in (two_view_planner, planner):
        assert len(candidate.prepare_sample(dataclasses.replace(sample, images=[FRAME] * 2)).arrays["grids"]) == 2


@pytest.fixture
def recorded_limits(monkeypatch):
    """Records (max_tokens, expected_tokens) of each call to `generate_tokens`, which stops at its first token."""
    limits = []

    def generate_one_token(decoder, params, states, proposers, sampling, *seeds):
        limits.append((sampling.max_tokens, sampling.expected_tokens))
        sampling = dataclasses.replace(sampling, max_tokens=1)
        return decoding.generate_tokens(decoder, params, states, proposers, sampling, *seeds)

    monkeypatch.setattr(generation, "generate_tokens", generate_one_token)
    return limits


@pytest.mark.parametrize(("limit", "expected"), [(700, (700, 700)), (None, (1024, 192))])
def test_sample_preallocates_cache_for_explicit_limit(planner, recorded_limits, limit, expected):
    (group,) = planner.sample([planner.prepare(FRAME, EGO)], [[0, 1]], max_new_tokens=limit)
    assert (recorded_limits, len(group)) == ([expected], 2)


@pytest.mark.parametrize(
    ("seeds", "temperature"),
    [([0, 1], 1), ([[0], [1, 2]], 1), ([[0], [1]], 1), ([[-1]], 1), ([[0.5]], 1), ([[0]], -1), ([[0]], np.nan)],
)
def test_sample_rejects_invalid_seeds_and_temperature(planner, seeds, temperature):
    with pytest.raises(InputError, match="seeds" if temperature == 1 else "temperature"):
        planner.sample([planner.prepare(FRAME, EGO)], seeds, temperature)


def test_default_token_limit_is_max_length_except_for_trajectory_only_answer(tiny_export, planner, recorded_limits):
    planner.plan(FRAME, EGO, reasoning=True)
    planner.plan(FRAME, prompt="Describe the scene.")
    reasoning_planner = Planner.from_pretrained(tiny_export, think=True, max_length=6000, preload=False)
    request = reasoning_planner.prepare(FRAME, EGO)
    sampling, _ = reasoning_planner.generator._configure_decoding("answer", [request], OutputOptions())
    assert [*(limit for limit, _ in recorded_limits), sampling.max_tokens] == [1024, 4096, 4096, 6000]


@pytest.mark.parametrize(("tokens", "is_truncated"), [([1, 2, 3], True), ([1, 2, 9], False), ([9, 2, 3], False)])
def test_completion_with_stop_token_at_limit_is_not_truncated(tokens, is_truncated):
    output = CompletionOutput()
    output.append_tokens(np.array([[token, 0, 0] for token in tokens]), SamplingParams({9}, 3))
    assert (output.is_finished, output.is_truncated) == (True, is_truncated)


def test_from_pretrained_resolves_workdir_to_its_export(tiny_export, tmp_path):
    (tmp_path / "checkpoints" / "3").mkdir(parents=True)
    (tmp_path / "run.json").write_text("{}")
    with pytest.raises(InputError, match=re.escape(f"latentvla export --workdir={tmp_path} ")):
        Planner.from_pretrained(tmp_path)
    shutil.copytree(tiny_export, tmp_path / "export")
    planner = Planner.from_pretrained(tmp_path, device="cpu:1", preload=False)
    assert (planner.method.name, planner.device.id, planner.params) == ("onevl", 1, {})
    for subdirectory in ("checkpoints", "checkpoints/3"):
        with pytest.raises(InputError, match=re.escape(f"Pass {tmp_path}/export")):
            Planner.from_pretrained(tmp_path / subdirectory)


@pytest.mark.slow
def test_early_exit_model_reasoning_is_reply_to_default_question():
    method, sample = make_onedrive_experiment(make_onedrive_config()).method, get_driving_sequences()[0]
    params = make_random_params(method, seed=1)  # With this seed, the reply is not empty.
    planner = Planner(method, lambda name: jax.tree.map(lambda leaf: leaf, params[name]))
    scene = {"images": sample.images, "ego": sample.ego, "cameras": sample.cameras, "max_new_tokens": 4}
    question_plan = planner.plan(**scene, question=method.settings.question)
    assert question_plan.answer and question_plan.reasoning is None
    assert (
        planner.plan(**scene, explain=True).reasoning
        == planner.plan(**scene, reasoning=True).reasoning
        == question_plan.answer
    )
    with pytest.raises(InputError, match=r"onedrive model.*cannot sample"):
        planner.sample([planner.prepare_sample(sample)], [[0]])


def test_speculative_decoding_preserves_outputs_and_completes_frames(tiny_export, planner):
    plan = planner.plan(FRAME, EGO, explain=True, **TOKEN_LIMITS)
    plain_plan = Planner.from_pretrained(tiny_export, draft_nodes=1).plan(FRAME, EGO, explain=True, **TOKEN_LIMITS)
    assert plan.tokens == plain_plan.tokens
    np.testing.assert_allclose(plan.confidence, plain_plan.confidence, atol=1e-5)
    assert [frame.shape for frame in plan.future_frames] == [(32, 64, 3)] * 2
    assert plan.passes["future"] == 2 * 4 * 8 + 1  # One pass for each code, and one for the closing tokens.


def test_free_visual_decoding_does_not_repair_malformed_frames(planner):
    plan = planner.plan(FRAME, EGO, answer=False, future=True, free_visual_decoding=True, max_visual_tokens=20)
    assert len(plan.tokens["future"]) == 20
    assert plan.future_codes is plan.future_frames is None


def test_prepare_accepts_paths_arrays_and_pillow_images(planner, tmp_path):
    Image.fromarray(FRAME).save(tmp_path / "frame.png")
    image_inputs = [FRAME[None], [tmp_path / "frame.png"], str(tmp_path / "frame.png"), Image.fromarray(FRAME)]
    for images in image_inputs:
        np.testing.assert_array_equal(
            planner.prepare(images, EGO).arrays["pixels"].ravel()[: FRAME.size], FRAME.ravel()
        )


def test_plan_does_not_recompile_within_bucket(planner, any_size_planner, caplog):
    planner.plan(FRAME, EGO, explain=True, head=True, **TOKEN_LIMITS)
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        any_size_planner.plan(FRAME[:, :96], prompt="Another size and length.", explain=True, head=True, **TOKEN_LIMITS)
        assert "Compiling" not in caplog.text
        jax.jit(lambda x: x + 1)(0)
        assert "Compiling" in caplog.text


def test_iterate_plans_preserves_order_across_batches_devices_and_errors(tiny_export, planner):
    planners = [planner, Planner.from_pretrained(tiny_export, device=jax.local_devices()[1])]
    prompts = [f"Scene {index}. " * (1 + 40 * (index == 2)) if index != 4 else "<image><image>" for index in range(8)]

    def prepare_request(prompt):
        return planner.prepare(FRAME if "<image>" not in prompt else [], prompt=prompt)

    outcomes = list(iterate_plans(planners, prompts, prepare_request, OutputOptions(**TOKEN_LIMITS), batch_size=3))
    assert isinstance(outcomes.pop(4), InputError)
    expected_plans = [
        planner.plan(FRAME, prompt=prompt, **TOKEN_LIMITS) for prompt in prompts if "<image>" not in prompt
    ]
    assert [plan.tokens for plan in outcomes] == [plan.tokens for plan in expected_plans]
    assert len({plan.confidence for plan in expected_plans}) == 7


@pytest.mark.parametrize("platform", ["default", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_bfloat16_plan_is_close_to_float32(tiny_export, any_size_planner, platform):
    frame = np.tile(FRAME, (6, 4, 1))
    bfloat16_plan = Planner.from_pretrained(tiny_export, dtype="bfloat16", image_sizes=()).plan(
        frame, EGO, head=True, max_new_tokens=4
    )
    float32_plan = any_size_planner.plan(frame, EGO, head=True, max_new_tokens=4)
    assert 0 < compute_relative_error(bfloat16_plan.head_waypoints, float32_plan.head_waypoints) < 0.05
    assert bfloat16_plan.confidence.entropy == pytest.approx(float32_plan.confidence.entropy, rel=0.02)


@pytest.mark.gpu
def test_planner_runs_on_cpu_when_gpu_is_default(tiny_export, planner):
    cpu_planner = Planner.from_pretrained(tiny_export, dtype="bfloat16", device=jax.devices("cpu")[0])
    actual = cpu_planner.plan(FRAME, EGO, head=True, answer=False).waypoints
    expected = planner.plan(FRAME, EGO, head=True, answer=False).waypoints
    assert compute_relative_error(actual, expected) < 0.05


def test_int8_plan_is_close_to_float32_but_not_equal(tiny_export, planner):
    int8_planner = Planner.from_pretrained(tiny_export, int8=True)
    actual = int8_planner.plan(FRAME, EGO, head=True, max_new_tokens=4).head_waypoints
    expected = planner.plan(FRAME, EGO, head=True, **TOKEN_LIMITS).head_waypoints
    assert 1e-4 < compute_relative_error(actual, expected) < 0.1


def test_plan_returns_latents_only_on_request(planner):
    assert planner.plan(FRAME, EGO, **TOKEN_LIMITS).latents is None
    plan = planner.plan(FRAME, EGO, answer=False, latents=True)
    assert (plan.latents.ndim, plan.latents.dtype) == (2, np.float32)
    assert plan.latents.shape[1] == planner.method.decoder.config.hidden_size
    assert plan.text is plan.waypoints is None


def test_keep_complete_trajectory_rejects_missing_waypoints(planner):
    assert keep_complete_trajectory(np.zeros((8, 3)), planner.prompt_format).shape == (8, 3)
    assert keep_complete_trajectory(np.zeros((7, 3)), planner.prompt_format) is None


@pytest.mark.parametrize(
    ("images", "options", "message"),
    [
        (FRAME / 255, {"ego": EGO}, "uint8"),
        (FRAME.transpose(2, 0, 1), {"ego": EGO}, "[height, width, 3]"),
        ([FRAME, FRAME], {"ego": EGO}, "takes 1 image"),
        ("missing.png", {"ego": EGO}, "missing.png"),
        (FRAME, {}, "EgoState"),
        (FRAME, {"ego": EGO, "prompt": "Go."}, "not both"),
        (FRAME, {"prompt": "<image><image>"}, "2 <image> tags for 1"),
        (FRAME, {"prompt": "x" * 300_000}, "limit"),
        (FRAME, {"ego": EGO, "max_new_tokens": 0}, "max_new_tokens"),
        (FRAME, {"ego": EGO, "max_new_tokens": "3"}, "max_new_tokens"),
        (FRAME, {"ego": EGO, "seed": -1}, "seed"),
        (FRAME, {"ego": EGO, "explian": True}, "Did you mean 'explain'?"),
        (FRAME, {"ego": EGO, "perception": True}, "onevl model cannot compute perception"),
        (FRAME, {"prompt": EGO}, "prompt should be a string"),
        (FRAME, {"ego": EgoState((np.nan, 0.0))}, "finite"),
        (FRAME, {"ego": EgoState((130.0, 0.0))}, "Convert it to m/s"),
        (FRAME, {"prompt": "Command: TURN LEFT. Speed: 130.0."}, "Convert it to m/s"),
        (None, {"ego": EGO}, "images should be paths"),
        (FRAME, {"ego": {"velocity": (5, 0)}}, "ego should be a latentvla_jax.EgoState"),
        (FRAME, {"ego": EGO, "pose": np.eye(4), "time": "0.5"}, "time should be"),
        (FRAME, {"ego": EGO, "max_new_tokens": 2.5}, "max_new_tokens=2.5"),
        (FRAME, {"ego": EGO, "head": "false"}, "head='false'"),
        (FRAME, {"ego": EGO, "explain": "no"}, "explain='no'"),
        (FRAME, {"ego": EGO, "system": 1}, "system should be a string"),
    ],
)
def test_plan_rejects_invalid_arguments(planner, images, options, message):
    with pytest.raises(InputError, match=re.escape(message)):
        planner.plan(images, **options)


@pytest.mark.parametrize(
    "arguments",
    [
        *({"location": value} for value in (None, "", 3)),
        *({name: 3} for name in ("dtype", "benchmark", "method", "frame_tokenizer")),
        *({name: "1"} for name in ("draft_nodes", "int8", "preload", "num_latent")),
    ],
)
def test_from_pretrained_names_argument_of_wrong_type(tiny_export, arguments):
    with pytest.raises(InputError, match=f"^{next(iter(arguments))}"):
        Planner.from_pretrained(**{"location": tiny_export} | arguments)


@pytest.mark.parametrize("arguments", [{"requests": FRAME}, {"temperature": "1"}, {"max_new_tokens": "8"}])
def test_sample_names_argument_of_wrong_type(planner, arguments):
    with pytest.raises(InputError, match=f"^{next(iter(arguments))}"):
        planner.sample(**{"requests": [planner.prepare(FRAME, EGO)], "seeds": [[0]]} | arguments)


def test_planner_expands_home_directory(tiny_export, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "model").symlink_to(tiny_export)
    Image.fromarray(FRAME).save(tmp_path / "frame.png")
    request = Planner.from_pretrained("~/model", preload=False).prepare("~/frame.png", EGO)
    assert request.image_shape == FRAME.shape


def test_navsim_planner_explains_missing_history(tiny_export):
    navsim_planner = Planner.from_pretrained(tiny_export, benchmark="navsim", preload=False)
    with pytest.raises(InputError, match=r"needs ego\.history.*EgoState\(velocity=\(4, 0\), history="):
        navsim_planner.prepare(FRAME, EGO)
    request = navsim_planner.prepare(FRAME, EgoState(velocity=(4, 0), history=[(-6, 0, 0), (-4, 0, 0), (-2, 0, 0)]))
    assert "Historical trajectory: [[-6.0, 0.0, 0.0], [-4.0, 0.0, 0.0], [-2.0, 0.0, 0.0]]." in request.prompt


def test_gpu_resize_and_split_verification_preserve_plan(any_size_planner, monkeypatch):
    planner = any_size_planner
    frame = np.random.default_rng(0).integers(0, 256, (70, 150, 3), np.uint8)
    expected = planner.plan(frame, EGO, **TOKEN_LIMITS)
    monkeypatch.setattr(
        "latentvla_jax.data.processor.get_current_device", lambda: types.SimpleNamespace(platform="gpu")
    )
    monkeypatch.setattr(decoding, "_get_first_layer_count", lambda _: 1)
    assert isinstance(planner.prepare(frame, EGO).arrays["pixels"], jax.Array)
    np.testing.assert_allclose(planner.plan(frame, EGO, **TOKEN_LIMITS).log_probs, expected.log_probs, atol=1e-5)
