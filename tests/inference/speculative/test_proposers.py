import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from latentvla_jax.driving.scene import EgoState
from latentvla_jax.evaluation.predictions import parse_recorded_answer
from latentvla_jax.inference.speculative.factory import ProposerFactory
from latentvla_jax.inference.speculative.number_trie import NumberTokenTrie
from latentvla_jax.inference.speculative.trajectory import DigitProposer
from latentvla_jax.inference.speculative.tree import count_decode_steps, propose_root_only
from latentvla_jax.tokenization.prompts import PROMPT_FORMATS
from latentvla_jax.tokenization.trajectory import parse_waypoints

SANDBOX_PROMPT = "<image>Command: TURN LEFT. Speed: 8.0."
ANGLES = 0.06 * np.arange(1, 9)
CURVE_WAYPOINTS = np.stack([np.sin(ANGLES) * 66, (np.cos(ANGLES) - 1) * 66, -ANGLES], axis=1)
ANSWER = f"<answer>{PROMPT_FORMATS['sandbox'].trajectory.format_waypoints(CURVE_WAYPOINTS)}</answer><|im_end|>"


@pytest.fixture(params=["qwen_tokenizer", "small_tokenizer"])
def tokenizer(request):
    return request.getfixturevalue(request.param)


def count_answer_passes(proposer_factory, tokenizer, prompt, assistant_prefix, output, max_nodes=64):
    return count_decode_steps(
        proposer_factory.make_answer_proposer(prompt, assistant_prefix, None), tokenizer.encode(output).ids, max_nodes
    )


def assert_valid_tree(tree, generated, max_nodes):
    assert 1 <= len(tree.tokens) == len(tree.parents) <= max_nodes
    assert tree.parents[0] == 0 and not tree.forced
    assert not generated or tree.tokens[0] == generated[-1]
    assert all(0 <= parent <= previous_node for previous_node, parent in enumerate(tree.parents[1:]))
    assert len(set(zip(tree.parents[1:], tree.tokens[1:], strict=True))) == len(tree.tokens) - 1
    assert min(tree.tokens) >= 0


@pytest.mark.parametrize(("name", "max_passes"), [("navsim", 13), ("roadwork", 12), ("apr1", 10)])
def test_proposer_meets_pass_targets_on_held_out_outputs(load_rows, qwen_tokenizer, proposer_factory, name, max_passes):
    answers = [
        parse_recorded_answer(row, PROMPT_FORMATS[name]) for row in load_rows(f"{name}/released_results.json")[1::2]
    ]
    assert np.mean([count_answer_passes(proposer_factory, qwen_tokenizer, *answer) for answer in answers]) <= max_passes


def test_proposer_meets_pass_target_on_held_out_human_trajectories(navsim_rows, qwen_tokenizer, proposer_factory):
    turns = [[message["content"] for message in row["messages"]] for row in navsim_rows[1::2]]
    counts = [
        count_answer_passes(
            proposer_factory, qwen_tokenizer, prompt, "<answer", answer.split("<answer")[1] + "<|im_end|>"
        )
        for prompt, answer in turns
    ]
    assert np.mean(counts) <= 15.5


def test_proposer_needs_similar_passes_for_each_assistant_prefix(tokenizer):
    proposer_factory = ProposerFactory(tokenizer)
    baseline_passes = count_answer_passes(proposer_factory, tokenizer, SANDBOX_PROMPT, "", ANSWER)
    assert baseline_passes <= len(tokenizer.encode(ANSWER).ids) / 10
    for prefix in ("<answer>", "<answer>[", ANSWER[: ANSWER.index("],") + 2]):
        remainder = ANSWER.removeprefix(prefix)
        assert (
            count_answer_passes(proposer_factory, tokenizer, SANDBOX_PROMPT, "<|end-latent|>" + prefix, remainder)
            <= baseline_passes + 1
        )


def make_exact_forecast(values):
    return values[0] if values else 0.0, 1e-3, lambda _: make_exact_forecast(values[1:])


@pytest.mark.parametrize("name", PROMPT_FORMATS)
def test_digit_proposer_completes_answer_from_any_token_with_exact_forecast(tokenizer, name):
    trajectory_format, rng = PROMPT_FORMATS[name].trajectory, np.random.default_rng(0)
    shape = (trajectory_format.points, trajectory_format.dims)
    for _ in range(3):
        units = rng.choice([0.2, 1, 9, 10, 11, 99, 100, 105, 250, 999], shape) * rng.choice([-1, 1], shape)
        ids = tokenizer.encode(
            f"<answer>{trajectory_format.format_waypoints(units / 10**trajectory_format.decimals)}</answer><|im_end|>"
        ).ids
        forecast = make_exact_forecast(units.ravel().tolist())
        proposer = DigitProposer(NumberTokenTrie(tokenizer), trajectory_format, forecast, "", propose_root_only)
        for token_count in range(2, len(ids)):
            assert list(proposer(ids[:token_count], len(ids) - token_count + 1).tokens) == ids[token_count - 1 :]


def test_proposer_drafts_answer_suffix(tokenizer):
    ids = tokenizer.encode(ANSWER).ids
    suffix_ids = tokenizer.encode("]</answer><|im_end|>").ids
    tree = ProposerFactory(tokenizer).make_answer_proposer(SANDBOX_PROMPT, "", None)(ids[: -len(suffix_ids)], 64)
    assert list(tree.tokens[1:]) == suffix_ids


def test_proposer_drafts_configured_end_of_turn(small_tokenizer):
    text = ANSWER.replace("<|im_end|>", "<end_of_utterance>")
    ids = small_tokenizer.encode(text).ids
    suffix_ids = small_tokenizer.encode("]</answer><end_of_utterance>").ids
    proposer = ProposerFactory(small_tokenizer, end_of_turn="<end_of_utterance>").make_answer_proposer(
        SANDBOX_PROMPT, "", None
    )
    assert list(proposer(ids[: -len(suffix_ids)], 64).tokens[1:]) == suffix_ids
    np.testing.assert_allclose(parse_waypoints(text.replace("</answer>", "") + "ignored"), CURVE_WAYPOINTS, atol=0.05)


def test_ngram_proposer_needs_few_passes_for_reasoning(load_rows, navsim_rows, qwen_tokenizer, proposer_factory):
    texts = [row["think_steps"] for row in navsim_rows]
    texts += [row["decoder_explain"] for row in load_rows("navsim/released_results.json")]
    recorded = [qwen_tokenizer.encode(text + "<|im_end|>").ids for text in texts]
    assert sum(count_decode_steps(proposer_factory.make_text_proposer(""), ids, 64) for ids in recorded) <= 0.08 * sum(
        map(len, recorded)
    )


def test_proposer_needs_few_extra_passes_for_explicit_reasoning(load_rows, qwen_tokenizer, proposer_factory):
    extra_passes = []
    for row in load_rows("navsim/rows_without_frames_cot.jsonl"):
        prompt, output = (message["content"] for message in row["messages"])
        answer = output.split("<answer")[1]
        extra_passes.append(
            count_answer_passes(proposer_factory, qwen_tokenizer, prompt, "", output)
            - count_answer_passes(proposer_factory, qwen_tokenizer, prompt, "<answer", answer)
        )
    assert np.mean(extra_passes) <= 5


def test_ngram_proposer_uses_phrases_prompt_and_generated_text(qwen_tokenizer, proposer_factory):
    text = "Cones narrow the road beside a parked digger, so we merge early."
    ids = qwen_tokenizer.encode(text).ids
    assert count_decode_steps(proposer_factory.make_text_proposer(""), ids, 64) >= 10
    assert count_decode_steps(ProposerFactory(qwen_tokenizer, phrases=[text]).make_text_proposer(""), ids, 64) == 1
    assert count_decode_steps(proposer_factory.make_text_proposer(text), ids, 64) <= 2
    assert count_decode_steps(proposer_factory.make_text_proposer(""), ids * 2, 64) <= len(ids) + 3


@pytest.mark.parametrize("name", [*PROMPT_FORMATS, None])
def test_proposer_returns_valid_deterministic_trees_for_degenerate_output(tokenizer, name):
    rng = random.Random(0)
    proposer_factory = ProposerFactory(tokenizer)
    pieces = [
        *"0123456789.-[], ",
        ", ",
        ", -",
        "], [",
        "9" * 400,
        "1.5, ",
        "0.0, " * 30,
        "-999.99, ",
        "<answer>",
    ]
    pieces += ["</answer>", "<|im_end|>", " the ego", "\u0661", "é"]
    prompts = ["", SANDBOX_PROMPT, "0.0, " * 20, "999.9, -999.9, " * 10]
    for value in (0.0, 999_999.0):
        for prompt_format, history_length in ((PROMPT_FORMATS["navsim"], 3), (PROMPT_FORMATS["apr1"], 7)):
            prompts.append(
                prompt_format.format_prompt(EgoState((value, 0), (-value, 0), np.full((history_length, 3), value)))
            )
    for _ in range(12):
        arguments = rng.choice(prompts), rng.choice(["", "<answer", "<answer>[[5, 9],"]), PROMPT_FORMATS.get(name)
        proposer, generated = proposer_factory.make_answer_proposer(*arguments), []
        for _ in range(20):
            max_nodes = rng.choice([1, 2, 9, 64])
            tree = proposer(generated, max_nodes)
            assert_valid_tree(tree, generated, max_nodes)
            assert tree == proposer_factory.make_answer_proposer(*arguments)(generated, max_nodes)
            if rng.random() < 0.1:
                del generated[rng.randint(0, len(generated)) :]
            generated += tokenizer.encode(rng.choice(pieces)).ids if rng.random() < 0.9 else [rng.randrange(160_000)]


def test_proposer_factory_is_thread_safe(load_rows, qwen_tokenizer, proposer_factory):
    answers = [
        parse_recorded_answer(row, PROMPT_FORMATS["apr1"]) for row in load_rows("apr1/released_results.json")[:16]
    ]
    shared_factory = ProposerFactory(qwen_tokenizer)
    with ThreadPoolExecutor(4) as pool:
        counts = list(pool.map(lambda answer: count_answer_passes(shared_factory, qwen_tokenizer, *answer), answers))
    assert counts == [count_answer_passes(proposer_factory, qwen_tokenizer, *answer) for answer in answers]
