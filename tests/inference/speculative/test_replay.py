import pytest

from latentvla_jax.evaluation.predictions import parse_recorded_answer
from latentvla_jax.inference.speculative.tree import (
    DraftTree,
    count_decode_steps,
    make_replay_proposer,
    propose_root_only,
)
from latentvla_jax.tokenization.prompts import PROMPT_FORMATS
from latentvla_jax.tokenization.trajectory import parse_waypoints
from latentvla_jax.utils.errors import InputError


def run_forced_decode(proposer, length, max_nodes):
    """Returns the tokens and forward pass count of a reference decode loop in which every token is forced."""
    generated, passes = [proposer([], 1).forced[0]], 0
    while len(generated) < length:
        tree = proposer(generated, max_nodes)
        children = {edge: node for node, edge in enumerate(zip(tree.parents, tree.tokens, strict=True)) if node}
        node, passes = 0, passes + 1
        while node is not None and len(generated) < length:
            generated.append(tree.forced[node])
            node = children.get((node, generated[-1]))
    return generated, passes


@pytest.mark.parametrize("max_nodes", [1, 5, 64])
def test_replay_emits_recorded_tokens_in_counted_passes(load_rows, qwen_tokenizer, proposer_factory, max_nodes):
    for row in load_rows("navsim/released_results.json"):
        prompt, assistant_prefix, output = parse_recorded_answer(row, PROMPT_FORMATS["navsim"])
        proposer = proposer_factory.make_answer_proposer(prompt, assistant_prefix, None)
        recorded_ids = qwen_tokenizer.encode(output).ids
        expected = recorded_ids, count_decode_steps(proposer, recorded_ids, max_nodes)
        assert run_forced_decode(make_replay_proposer(proposer, recorded_ids), len(recorded_ids), max_nodes) == expected


def test_count_decode_steps_matches_manual_count():
    def propose_increment(generated, max_nodes):
        return DraftTree([generated[-1], 99, generated[-1] + 1], [0, 0, 0])

    assert count_decode_steps(propose_root_only, [1, 2, 3, 4, 5], 64) == 4
    assert count_decode_steps(propose_increment, [1, 2, 3, 4, 5], 3) == 2
    assert count_decode_steps(propose_increment, [1], 3) == 0


@pytest.mark.parametrize(
    ("name", "first_prefix"),
    [
        ("navsim", "<answer>["),
        ("apr1", "<answer>[["),
        ("roadwork", "<answer>[[582, 963], [573, 942], [563, 922], [551, 904], [537, 887],"),
    ],
)
def test_inferred_prefix_completes_official_output(load_rows, name, first_prefix):
    prompt_format = PROMPT_FORMATS[name]
    answers = [parse_recorded_answer(row, prompt_format) for row in load_rows(f"{name}/released_results.json")]
    assert answers[0][1] == first_prefix
    for _, assistant_prefix, output in answers:
        turn = assistant_prefix + output
        assert turn == f"<answer>{prompt_format.trajectory.format_waypoints(parse_waypoints(turn))}</answer><|im_end|>"


@pytest.mark.parametrize(
    ("prefix", "output", "assistant_prefix"),
    [
        ("[", "1, 2]", "<answer>["),
        ("", "[1, 2]", "<answer>"),
        ("", ">[1, 2]", "<answer"),
        ("", "<think>Go.</think><answer>[1, 2]", ""),
    ],
)
def test_parse_recorded_answer_uses_answer_prefix(prefix, output, assistant_prefix):
    row = {"messages": [{"content": "Where to?"}], "output_text": output, "answer_prefix": prefix}
    assert parse_recorded_answer(row, PROMPT_FORMATS["navsim"]) == ("Where to?", assistant_prefix, output)


@pytest.mark.parametrize("row", [{}, [], {"messages": [{"content": ""}], "output_text": None}])
def test_parse_recorded_answer_rejects_invalid_row(row):
    with pytest.raises(InputError, match="output_text"):
        parse_recorded_answer(row, PROMPT_FORMATS["navsim"])
