"""The released SmolVLM-256M weights on real frames, in float32, against transformers."""

import numpy as np
import pytest
import torch
import transformers

from latentvla_jax.inference.planner import Planner
from tests.fixtures.tiny_models import compute_relative_error
from tests.pretrained.reference import build_reference_inputs, compute_logits, generate_reference

pytestmark = pytest.mark.optimized

TOKEN_COUNT = 64
SEQUENCE_LENGTH = 512


@pytest.fixture(scope="module")
def planner(smolvlm_directory):
    return Planner.from_pretrained(smolvlm_directory, method="answer_only", dtype="float32", draft_nodes=8)


@pytest.fixture(scope="module")
def reference_model(smolvlm_directory):
    return transformers.AutoModelForImageTextToText.from_pretrained(smolvlm_directory, dtype=torch.float32)


def test_smolvlm_matches_transformers_logits_and_greedy_tokens(
    smolvlm_directory, planner, reference_model, navsim_rows
):
    processor = transformers.AutoProcessor.from_pretrained(smolvlm_directory)
    for image_path, prompt, answer in navsim_rows[::3]:
        # The model is not fine-tuned, so two prefilled waypoints show it the format that it is to continue.
        answer_prefix = "], ".join(answer.split("], ")[:2]) + "],"
        inputs = build_reference_inputs(
            processor, image_path, prompt, "<answer>" + answer_prefix, do_image_splitting=False
        )
        expected_tokens, expected_logits = generate_reference(reference_model, inputs, TOKEN_COUNT)
        assert len(expected_tokens) == TOKEN_COUNT

        plan = planner.plan(image_path, prompt=prompt, answer_prefix=answer_prefix, max_new_tokens=TOKEN_COUNT)
        assert list(plan.tokens["answer"]) == expected_tokens
        assert plan.passes["answer"] < TOKEN_COUNT - 1  # Some draft tokens were accepted.

        chat = planner.method.processor.chat
        response = chat.encode_text("<answer>" + answer_prefix) + expected_tokens[:-1]
        example = chat.build_inputs([image_path], prompt, response, SEQUENCE_LENGTH, min_step=SEQUENCE_LENGTH)
        assert example["tokens"][: example["length"]].tolist() == inputs["input_ids"][0].tolist() + expected_tokens[:-1]
        expected_pixels = np.round((inputs["pixel_values"][0, 0].numpy().transpose(1, 2, 0) + 1) * 127.5)
        np.testing.assert_array_equal(example["pixels"].reshape(512, 512, 3), expected_pixels)
        logits = compute_logits(planner.method, planner.params, example)
        error = compute_relative_error(logits[: example["length"]], expected_logits)
        print(f"{image_path.name}: {len(expected_logits)} positions, relative error {error:.1e}, {plan.passes} passes")
        assert error < 1e-3
