"""The effect of bfloat16 and int8 on the released SmolVLM-256M weights. Run with `-s` to print the metrics."""

import json

import jax
import numpy as np
import pytest
from scipy.special import log_softmax

from latentvla_jax.inference.planner import Planner
from tests.pretrained.reference import compute_logits

pytestmark = [pytest.mark.slow, pytest.mark.optimized]


def compute_log_probs(planner, rows):
    """Returns teacher-forced log probabilities [positions, vocabulary] of the text after each image.

    "prompt" has the positions that predict prompt tokens, and "answer" has the remaining positions.
    """
    chat, log_probs = planner.method.processor.chat, {"prompt": [], "answer": []}
    for image_path, prompt, answer in rows:
        example = chat.build_inputs(
            [image_path], prompt, chat.encode_text(f"<answer>{answer}</answer>"), 512, min_step=512
        )
        logits = np.asarray(compute_logits(planner.method, planner.params, example))
        answer_start = example["response_start"] - 1
        log_probs["prompt"].append(log_softmax(logits[example["image_spans"][0, 2] : answer_start], axis=-1))
        log_probs["answer"].append(log_softmax(logits[answer_start : example["length"]], axis=-1))
    return {span: np.concatenate(arrays) for span, arrays in log_probs.items()}


def compare_log_probs(actual, expected, spans):
    """Returns the top-1 agreement and the mean KL divergence over the positions of `spans`."""
    actual, expected = (np.concatenate([log_probs[span] for span in spans]) for log_probs in (actual, expected))
    return {
        "positions": len(actual),
        "top1_agreement": float(np.mean(actual.argmax(-1) == expected.argmax(-1))),
        "mean_kl": float(np.mean((np.exp(expected) * (expected - actual)).sum(-1))),
    }


@pytest.fixture(scope="module")
def float32_log_probs(smolvlm_directory, navsim_rows):
    planner = Planner.from_pretrained(smolvlm_directory, method="answer_only", dtype="float32")
    return compute_log_probs(planner, navsim_rows[:2])


@pytest.mark.parametrize(("int8", "min_agreement", "max_kl"), [(False, 0.95, 0.005), (True, 0.92, 0.01)])
def test_reduced_precision_stays_close_to_float32(
    smolvlm_directory, navsim_rows, float32_log_probs, int8, min_agreement, max_kl
):
    planner = Planner.from_pretrained(smolvlm_directory, method="answer_only", dtype="bfloat16", int8=int8)
    assert any(leaf.dtype == np.int8 for leaf in jax.tree.leaves(planner.params["decoder"])) == int8
    log_probs = compute_log_probs(planner, navsim_rows[:2])
    metrics = {span: compare_log_probs(log_probs, float32_log_probs, [span]) for span in log_probs}
    metrics["all"] = compare_log_probs(log_probs, float32_log_probs, ["prompt", "answer"])
    print(json.dumps({"int8": int8} | metrics))
    assert metrics["all"]["top1_agreement"] >= min_agreement
    assert 0 < metrics["all"]["mean_kl"] <= max_kl
