import json
import random

import numpy as np
import pytest

from latentvla_jax.inference.speculative.frame_grammar import make_frame_proposer
from latentvla_jax.inference.speculative.tree import UNCONSTRAINED_TOKEN
from latentvla_jax.tokenization.frames import FrameVocabulary, format_frames, parse_frames
from latentvla_jax.utils.errors import InputError

GRIDS = np.arange(12).reshape(2, 2, 3)
TEXT = format_frames(GRIDS)


@pytest.fixture
def released_vocabulary(qwen_tokenizer):
    return FrameVocabulary(qwen_tokenizer, 151674, 131072)


@pytest.fixture
def small_vocabulary(small_tokenizer):
    return FrameVocabulary(small_tokenizer, small_tokenizer.get_vocab_size(), 12)


def test_real_frames_round_trip_through_text_and_ids(load_rows, navsim_rows, released_vocabulary):
    for row in load_rows("navsim/train.jsonl") + navsim_rows[-3:]:
        text = row["future_image_tokens"]
        assert format_frames(parse_frames(text)) == text
        assert released_vocabulary.decode(released_vocabulary.encode(text)) == text


def test_encode_matches_released_ids(released_vocabulary):
    ids = released_vocabulary.encode(format_frames(np.full((2, 24, 43), 7)))
    assert len(ids) == 2524
    assert ids[:18] == [27, 91, 1805, 1191, 91, 29, 17, 19, 9, 19, 18, 27, 91, 1805, 3950, 91, 29, 151681]
    assert ids[60:69] == [27, 91, 15460, 62, 17, 15, 15, 91, 397]


def test_decode_matches_official_output(data, released_vocabulary):
    cases = sorted((data / "golden" / "inference").glob("*/results.json"))
    assert cases
    for case in cases:
        for row_index, row in enumerate(json.loads(case.read_text())):
            ids = np.load(case.with_name(f"sample{row_index}.npz"))["visual_ids"]
            assert released_vocabulary.decode(ids) == row["visual_decoder_explain"]


def test_vocabulary_handles_ids_at_code_range_boundaries(released_vocabulary, small_vocabulary):
    ids = [151645, 151669, 151673, 151674, 282745, 282746]
    assert released_vocabulary.decode(ids) == "<|start-latent|></answer><|visual token 000000|><|visual token 131071|>"
    assert small_vocabulary.decode([small_vocabulary.first_code_id - 1]) == "</think>"
    with pytest.raises(InputError, match="12 is out of range"):
        small_vocabulary.encode(format_frames([[[12]]]))


def test_parse_frames_reports_malformed_row_of_released_model(load_rows):
    with pytest.raises(InputError, match=r"Frame \d, row \d+ "):
        parse_frames(load_rows("navsim/released_results.json")[2]["visual_decoder_explain"])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("<|visual token 000010|>", "", "Frame 2, row 2 has 2 codes"),
        ("<|visual token 000001|>", "image", "Frame 1, row 1 has text"),
        ("2*3", "3*3", "Frame 1 ends after row 2"),
        ("2*3", "2x3", "Frame 1 does not start"),
        ("000011|><|image end|>", "000011|>", "Frame 2 is truncated in row 2"),
    ],
)
def test_parse_frames_reports_error_location(old, new, message):
    with pytest.raises(InputError, match=message):
        parse_frames(TEXT.replace(old, new))


def test_parse_frames_rejects_or_round_trips_mutated_text():
    rng = random.Random(0)
    for _ in range(3000):
        index = rng.randrange(len(TEXT))
        text = TEXT[:index] + rng.choice(["", *"<|>*19\n"]) + TEXT[index + rng.choice([0, 1, 23, 100]) :]
        try:
            grids = parse_frames(text)
        except InputError:
            continue
        assert "".join(format_frames(grids).split()) == "".join(text.split())


@pytest.mark.parametrize("max_nodes", [1, 2, 7, 64])
@pytest.mark.parametrize("vocabulary", ["released_vocabulary", "small_vocabulary"])
def test_frame_proposer_forces_all_tokens_except_codes(request, vocabulary, max_nodes):
    vocabulary = request.getfixturevalue(vocabulary)
    proposer, token_count = make_frame_proposer(vocabulary, GRIDS.shape, eos_id=0)
    codes = iter(GRIDS.ravel() + vocabulary.first_code_id)
    generated, passes = list(proposer([], 1).forced), 0
    while len(generated) < token_count:
        tree = proposer(generated, max_nodes)
        assert len(tree.forced) == len(tree.tokens) <= max_nodes
        assert list(tree.parents) == [0, *range(len(tree.tokens) - 1)]
        assert list(tree.tokens) == [generated[-1], *tree.forced[:-1]]
        generated += [next(codes) if token == UNCONSTRAINED_TOKEN else token for token in tree.forced]
        passes += 1
    assert generated == [*vocabulary.encode(TEXT), 0]
    if max_nodes == 64:
        assert passes == GRIDS.size + 1


def test_fast_path_matches_piecewise_parser(monkeypatch, small_vocabulary):
    def get_result_or_error(parse, text):
        try:
            return [np.asarray(item).tolist() for item in parse(text)]
        except InputError as error:
            return str(error)

    rng, texts = np.random.default_rng(0), []
    for shape in rng.integers(1, 4, (300, 3)):
        text = format_frames(rng.integers(0, rng.choice([small_vocabulary.codebook_size, 10**6]), shape))
        index = rng.integers(len(text))
        texts += [text, text[:index] + rng.choice(list("0 9/:|\né")) + text[index + 1 :]]
    fast_results = [
        get_result_or_error(parse, text) for text in texts for parse in (parse_frames, small_vocabulary.encode)
    ]
    monkeypatch.setattr("latentvla_jax.tokenization.frames._parse_canonical_frames", lambda text: None)
    assert fast_results == [
        get_result_or_error(parse, text) for text in texts for parse in (parse_frames, small_vocabulary.encode)
    ]


@pytest.mark.parametrize("dtype", [np.uint8, np.int32, np.uint64])
def test_format_frames_matches_string_formatting(dtype):
    grid = np.random.default_rng(0).integers(0, min(10**6, np.iinfo(dtype).max), (5, 40)).astype(dtype)
    body = "<|extra_200|>\n".join("".join(f"<|visual token {code:06d}|>" for code in row) for row in grid.tolist())
    assert format_frames([grid]) == f"<|image start|>5*40<|image token|>{body}<|image end|>"
    with pytest.raises(InputError, match="six digits"):
        format_frames([[[10**6]]])
