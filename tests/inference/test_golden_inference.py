"""Compares with the official OneVL code's outputs for the tiny checkpoint. `pil_*` is its run with Pillow's resize."""

import hashlib
import json

import jax
import numpy as np
import pytest
import torch

from latentvla_jax import Planner
from latentvla_jax.cli.main import main
from latentvla_jax.data.rows import JsonDataSource
from latentvla_jax.inference.outputs import OutputOptions
from latentvla_jax.inference.result_rows import AnswerPrefix
from latentvla_jax.methods import ModelInputs

ANSWER_PREFIXES = {
    "navsim_small": AnswerPrefix("["),
    "navsim_full": AnswerPrefix("["),
    "navsim_oversize": AnswerPrefix("["),
    "multi_image": AnswerPrefix("[["),
    "roadwork": AnswerPrefix("[", 5),
}
MARKS = {"navsim_full": pytest.mark.optimized, "navsim_oversize": (pytest.mark.optimized, pytest.mark.slow)}
ALL_OUTPUTS = OutputOptions(
    head=True, reasoning=True, future=True, max_new_tokens=24, max_explain_tokens=24, max_visual_tokens=24
)
GOLDEN_OUTPUT_NAMES = {"answer": "answer", "reasoning": "language", "future": "visual"}


@pytest.fixture(scope="module")
def planner(tiny):
    return Planner.from_pretrained(tiny, dtype="float32")


@pytest.fixture
def golden_directory(data, monkeypatch):
    monkeypatch.chdir(data / "golden" / "inference")
    return data / "golden" / "inference"


def iterate_golden_samples(case_directory):
    """Yields each sample with the official code's arrays and result row."""
    samples = JsonDataSource(str(next(case_directory.glob("test.json*"))))
    results = json.loads((case_directory / "results.json").read_text())
    for index, (sample, result) in enumerate(zip(samples, results, strict=True)):
        yield sample, np.load(case_directory / f"sample{index}.npz"), result


def to_official_patches(pixels, grid):
    """Returns [patches, 3, 16, 16], in the official code's patch order."""
    rows, columns = grid
    image = pixels[: rows * columns].reshape(rows // 2, 2, 16, columns // 2, 2, 16, 3)
    return image.transpose(0, 3, 1, 4, 6, 2, 5).reshape(-1, 3, 16, 16)


def reconstruct_images(patches, grids):
    """Returns the resized images from which the official code extracted `patches`."""
    patches_by_image = np.split(patches, np.cumsum(grids.prod(-1))[:-1])
    return [
        image_patches.reshape(rows // 2, columns // 2, 2, 2, 3, 16, 16)
        .transpose(0, 2, 5, 1, 3, 6, 4)
        .reshape(rows * 16, columns * 16, 3)
        for image_patches, (_, rows, columns) in zip(patches_by_image, grids, strict=True)
    ]


@pytest.mark.parametrize("case", [pytest.param(case, marks=MARKS.get(case, ())) for case in ANSWER_PREFIXES])
def test_planner_matches_official_outputs_from_image_files(planner, golden_directory, case):
    digests = json.loads((golden_directory / case / "case.json").read_text())["samples"]
    for (sample, arrays, result), digest in zip(iterate_golden_samples(golden_directory / case), digests, strict=True):
        prefix = ANSWER_PREFIXES[case].format_for_sample(sample)
        request = planner.prepare(sample.images, prompt=sample.prompt, answer_prefix=prefix)
        inputs = request.arrays
        np.testing.assert_array_equal(inputs["tokens"][: inputs["length"]], arrays["input_ids"])
        np.testing.assert_array_equal(inputs["positions"][: inputs["length"]].T, arrays["position_ids"])
        patches = np.concatenate(list(map(to_official_patches, inputs["pixels"], inputs["grids"])))
        assert hashlib.sha256(patches.tobytes()).hexdigest() == digest["pil_patches_sha256"]

        [plan] = planner.run_requests([request], ALL_OUTPUTS)
        for output, name in GOLDEN_OUTPUT_NAMES.items():
            assert plan.tokens[output] == list(arrays.get(f"pil_{name}_ids", arrays[f"{name}_ids"]))
        np.testing.assert_allclose(plan.head_waypoints, arrays.get("pil_float_pred", result["float_pred"]), atol=1e-4)


def compute_answer_logits(planner, images, prompt, answer_prefix, tokens):
    """Returns [tokens, vocabulary size], from one forward pass without a KV cache."""
    method, processor = planner.method, planner.method.processor
    prefix = f"{processor.get_response_prefix(method.settings)}<answer>{answer_prefix}"
    arrays = processor.chat.build_inputs(images, prompt, processor.chat.encode_text(prefix) + tokens, 4096, 128)
    inputs = ModelInputs.from_batch({name: array[None] for name, array in arrays.items()})
    positions = np.arange(arrays["length"] - len(tokens) - 1, arrays["length"] - 1)
    params = {name: planner.params[name] for name in ("vision", "decoder")}
    return torch.tensor(np.asarray(compute_logits(method, params, inputs, positions)))


@jax.jit(static_argnums=0)
def compute_logits(method, params, inputs, positions):
    hidden = method.run_decoder(params, inputs, method.encode_images(params, inputs.images)).hidden
    return method.bind_component("decoder", params).compute_logits(hidden[0, positions])


@pytest.mark.parametrize("case", ["navsim_small", "multi_image", "roadwork"])
def test_confidence_matches_official_values_from_same_pixels(planner, golden_directory, case):
    for sample, arrays, result in iterate_golden_samples(golden_directory / case):
        images = reconstruct_images(arrays["patches_uint8"], arrays["image_grid_thw"])
        prefix = ANSWER_PREFIXES[case].format_for_sample(sample)
        plan = planner.plan(images, prompt=sample.prompt, answer_prefix=prefix, head=True, max_new_tokens=24)
        assert plan.confidence.entropy == pytest.approx(result["avg_entropy"], abs=1e-4)
        # The official log-probability is 2e-4 too high: transformers normalizes it with a running float32 sum over the
        # vocabulary. Our logits reproduce that value when summed in the same order, and our value is the exact one.
        logits = compute_answer_logits(planner, images, sample.prompt, prefix, plan.tokens["answer"])
        running_sum_log_prob = logits.T.contiguous().log_softmax(0).amax(0).mean().item()
        exact_log_prob = logits.double().log_softmax(1).amax(1).mean().item()
        assert running_sum_log_prob == pytest.approx(result["avg_log_prob"], abs=1e-4)
        assert plan.confidence.log_prob == pytest.approx(exact_log_prob, abs=1e-5)
        np.testing.assert_allclose(plan.head_waypoints, result["float_pred"], atol=1e-4)


@pytest.mark.parametrize(("post_norm", "key"), [(False, "latent_hidden"), (True, "latent_hidden_post_norm")])
def test_latent_states_match_official_values(planner, tiny, golden_directory, post_norm, key):
    if post_norm != planner.method.settings.post_norm_states:
        planner = Planner.from_pretrained(tiny, dtype="float32", post_norm_states=post_norm)
    sample, arrays, _ = next(iterate_golden_samples(golden_directory / "navsim_small"))
    request = planner.prepare(sample.images, prompt=sample.prompt, answer_prefix="[")
    [plan] = planner.run_requests([request], OutputOptions(answer=False, latents=True))
    np.testing.assert_allclose(plan.latents, arrays[key], atol=1e-4)
    with jax.default_device(planner.device):
        image_tokens = np.asarray(planner.generator.run_prefill(planner.params, request).latents.image_tokens)
    np.testing.assert_allclose(image_tokens[0, arrays["merger_rows"]], arrays["merger"], atol=1e-4)


def test_infer_reproduces_official_result_file_from_official_flags(tiny, golden_directory, tmp_path):
    flags = json.loads((golden_directory / "roadwork" / "case.json").read_text())["flags"]
    output_path = tmp_path / "results.json"
    main(["infer", f"--model_path={tiny}", f"--output_path={output_path}", "--dtype=float32", "--device=cpu:0", *flags])
    rows = json.loads(output_path.read_text())
    expected_rows = json.loads((golden_directory / "roadwork" / "results.json").read_text())
    assert [row["id"] for row in rows] == [1, 2]
    for row, expected in zip(rows, expected_rows, strict=True):
        assert expected.keys() <= row.keys()
        for key in ("messages", "GT", "output_text", "decoder_explain", "visual_decoder_explain"):
            assert row.get(key) == expected.get(key)
    for key in ("avg_entropy", "seq_confidence", "float_pred"):  # The image of row 1 needs no resizing.
        np.testing.assert_allclose(rows[1][key], expected_rows[1][key], atol=1e-4)
