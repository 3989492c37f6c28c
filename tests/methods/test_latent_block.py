"""The token layout of OneVL's latent block."""

import numpy as np
import pytest

from latentvla_jax.data.sample import Sample
from latentvla_jax.methods.export import open_method
from latentvla_jax.methods.onevl.processor import find_latent_spans, format_latent_block
from latentvla_jax.weights.model_directory import ModelDirectory
from tests.fixtures.tiny_models import get_tiny_experiment


@pytest.fixture(scope="module")
def processor(tiny):
    return open_method(ModelDirectory(tiny), None, {}).processor


@pytest.mark.parametrize(("visual_count", "language_count"), [(4, 2), (1, 1), (7, 3), (0, 2), (3, 0), (0, 0)])
def test_latent_spans_match_qwen_tokenization(processor, visual_count, language_count):
    spans = find_latent_spans(processor.chat.tokenize, visual_count, language_count)
    assert len(spans.visual) == (15 + 5 * visual_count if visual_count else 0)
    assert len(spans.language) == (12 + 4 * language_count if language_count else 0)
    tokens = processor.chat.tokenize(format_latent_block(visual_count, language_count) + "<answer>[1").tokens
    assert not spans.length or tokens[spans.length] == "answer"


def test_latent_spans_depend_on_tokenizer():
    assert get_tiny_experiment().method.processor.latent_spans == (range(6), range(6, 10), 10)


@pytest.mark.parametrize("answer", ["[4.1, 0.0]", "[-0.0, 1.0]", "[[1.0, 2.0]]", "[[-1.0, 2.0]]"])
def test_encode_prompt_without_answer_prefix_ends_at_training_token_boundary(processor, answer):
    prompt = processor.encode_prompt(Sample("", [np.zeros((32, 32, 3), np.uint8)], "Go."))
    arrays = prompt.arrays
    prefilled_tokens = list(arrays["tokens"][arrays["response_start"] : arrays["length"]])
    training_tokens = processor.chat.tokenize(f"{format_latent_block(4, 2)}<answer>{answer}</answer>").ids
    assert (len(prefilled_tokens), prompt.assistant_prefix.healed_suffix) == (56, ">")
    assert training_tokens[:56] == prefilled_tokens


def test_future_grid_follows_recipe_for_navsim_frame(processor):
    assert processor.get_future_grid(1080, 1920) == processor.get_future_grid(900, 1600) == (2, 24, 43)
