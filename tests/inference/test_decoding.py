"""For any draft tokens, speculative decoding returns the tokens and confidences of uncached greedy decoding."""

import math

import numpy as np
import pytest

from latentvla_jax.inference import decoding
from latentvla_jax.inference.decoding import SamplingParams, generate_tokens
from latentvla_jax.inference.speculative.tree import count_decode_steps, make_replay_proposer, propose_root_only
from tests.fixtures.decoding import NODE_COUNT, ReferenceModel, make_adversarial_proposer, make_oracle_proposer

MAX_TOKENS = 160


@pytest.mark.parametrize("seed", range(4))
def test_generate_tokens_matches_greedy_decoding_for_any_proposer(seed, monkeypatch):
    monkeypatch.setattr(decoding, "_get_first_layer_count", lambda _: seed % 2)  # 1 selects the accelerator's path.
    models = [ReferenceModel(seed, prompt_length) for prompt_length in (5, 64, 31)]
    expected = [model.decode_greedily(MAX_TOKENS) for model in models]
    stop_token = expected[1][0][40]
    lengths = [tokens.index(stop_token) + 1 if stop_token in tokens else MAX_TOKENS for tokens, *_ in expected]
    states = [model.run_prefill() for model in models]
    for node_count, proposers in [
        (1, [propose_root_only] * 3),
        (NODE_COUNT, [make_adversarial_proposer(tokens, seed) for tokens, *_ in expected]),
        (
            NODE_COUNT,
            [make_oracle_proposer(expected[0][0]), propose_root_only, make_adversarial_proposer(expected[2][0], seed)],
        ),
    ]:
        sampling = SamplingParams({stop_token}, MAX_TOKENS, (node_count,), expected_tokens=8)  # The KV cache must grow.
        outputs = generate_tokens(models[0].decoder, models[0].params, states, proposers, sampling)
        for output, (tokens, log_probs, entropies), length in zip(outputs, expected, lengths, strict=True):
            assert output.tokens == tokens[:length]
            np.testing.assert_allclose(output.log_probs, log_probs[:length], atol=1e-4)
            np.testing.assert_allclose(output.entropies, entropies[:length], atol=1e-4)
    assert outputs[0].pass_count == math.ceil((lengths[0] - 1) / NODE_COUNT)
    assert outputs[1].pass_count == lengths[1] - 1


def test_replay_takes_predicted_number_of_forward_passes():
    model, recorded_tokens = ReferenceModel(0, 9), list(range(100, 150))
    proposer = make_oracle_proposer([token if token % 7 else 0 for token in recorded_tokens])
    sampling = SamplingParams({149}, 99, (NODE_COUNT,))
    [output] = generate_tokens(
        model.decoder, model.params, [model.run_prefill()], [make_replay_proposer(proposer, recorded_tokens)], sampling
    )
    assert output.tokens == recorded_tokens
    # One pass for each of the seven wrong draft tokens, and one for the remainder.
    assert output.pass_count == count_decode_steps(proposer, recorded_tokens, NODE_COUNT) == 8
