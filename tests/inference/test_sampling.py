"""Sampling follows the model's distribution, and its tokens do not depend on the proposer."""

import numpy as np
from scipy import stats

from latentvla_jax.inference.decoding import SamplingParams, generate_tokens
from latentvla_jax.inference.speculative.tree import propose_root_only
from tests.fixtures.decoding import NODE_COUNT, ReferenceModel, make_adversarial_proposer, make_oracle_proposer


def sample_outputs(models, proposers, node_count, seeds):
    sampling = SamplingParams((), 40, (node_count,), temperature=0.7)
    states = [model.run_prefill() for model in models]
    return generate_tokens(models[0].decoder, models[0].params, states, proposers, sampling, seeds)


def test_speculative_sampling_matches_plain_sampling():
    models, seeds = [ReferenceModel(0, prompt_length) for prompt_length in (5, 31)], [7, 8, 9, 2**32 - 1]
    expected = sample_outputs(models, [propose_root_only] * 4, 1, seeds)
    assert len({tuple(output.tokens) for output in expected}) == 4
    proposers = [
        make_oracle_proposer(expected[0].tokens),
        *(make_adversarial_proposer(output.tokens, 0) for output in expected[1:]),
    ]
    actual = sample_outputs(models, proposers, NODE_COUNT, seeds)
    assert [output.tokens for output in actual] == [output.tokens for output in expected]
    assert actual[0].pass_count == 4
    [unbatched] = sample_outputs(models[1:], [propose_root_only], 1, seeds[2:3])
    assert unbatched.tokens == expected[2].tokens

    model, output = models[1], actual[3]
    logits = np.stack([model.compute_log_probs(output.tokens[:index]) for index in range(40)]) / 0.7
    expected_log_probs = logits[np.arange(40), output.tokens] - np.log(np.exp(logits).sum(-1))
    np.testing.assert_allclose(output.log_probs, expected_log_probs, atol=1e-4)


def test_sampled_tokens_follow_temperature_scaled_distribution():
    model, sample_count = ReferenceModel(1, 5), 600
    sampling = SamplingParams((), 1, expected_tokens=1, temperature=0.25)
    outputs = generate_tokens(
        model.decoder,
        model.params,
        [model.run_prefill()],
        [propose_root_only] * sample_count,
        sampling,
        range(sample_count),
    )
    weights = np.exp(model.compute_log_probs([]).astype(float) / 0.25)
    expected_counts = sample_count * weights / weights.sum()
    observed_counts = np.bincount([output.tokens[0] for output in outputs], minlength=len(weights))
    is_frequent = expected_counts >= 5
    assert is_frequent.sum() >= 3
    pooled_counts = [
        np.append(counts[is_frequent], counts[~is_frequent].sum()) for counts in (observed_counts, expected_counts)
    ]
    assert stats.chisquare(*pooled_counts).pvalue > 0.01
