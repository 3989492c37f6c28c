"""Tests of the motion vocabulary against brute-force references, on synthetic and real trajectories."""

import copy
import dataclasses
import math
import random
import re

import numpy as np
import pytest

from latentvla_jax import InputError
from latentvla_jax.benchmarks.data import benchmark_clustering, make_synthetic_trajectories
from latentvla_jax.driving.scene import EgoState
from latentvla_jax.inference.speculative.factory import ProposerFactory
from latentvla_jax.inference.speculative.tree import count_decode_steps
from latentvla_jax.tokenization import motion_primitives
from latentvla_jax.tokenization.encodings import EncodingSettings, MotionEncoding
from latentvla_jax.tokenization.motion_primitives import compute_relative_steps, compute_step_corners
from latentvla_jax.tokenization.prompts import PROMPT_FORMATS, find_prompt_format, get_prompt_format_name
from latentvla_jax.tokenization.trajectory import extract_tag_content, parse_waypoints

ROUNDING_TOLERANCE = 0.005 + 1e-9  # Half of the last decimal.
NAVSIM = PROMPT_FORMATS["navsim"]
EGO = EgoState((4.0, 0.0), (0.1, 0.0), [(-6.1, 0.4, -0.12), (-4.0, 0.15, -0.07), (-2.0, 0.03, -0.03)])
ANSWERS = [NAVSIM.trajectory.format_waypoints(plan) for plan in make_synthetic_trajectories(400)]


def fit_encoding(answers, **options):
    settings = EncodingSettings("motion", **{f"motion_{name}": value for name, value in options.items()})
    return MotionEncoding(settings, MotionEncoding.compute_assets(settings, answers))


def replace_settings(motion, **options):
    settings = dataclasses.replace(motion.settings, **{f"motion_{name}": value for name, value in options.items()})
    shape = np.array([motion.points, motion.dims])
    return MotionEncoding(settings, {"motion_primitives": motion.vocabulary.primitives, "motion_shape": shape})


@pytest.fixture(scope="module")
def motion():
    return fit_encoding(ANSWERS)


@pytest.fixture(scope="module")
def real_examples(navsim_rows, load_rows):
    """Returns the (prompt, answer) of the rows with human trajectories."""
    turns = [[turn["content"] for turn in row["messages"]] for row in navsim_rows + load_rows("navsim/train.jsonl")]
    return [(prompt, extract_tag_content(response, "answer")) for prompt, response in turns]


def compute_reference_corners(pose):
    x, y, heading = pose
    cosine, sine = math.cos(heading), math.sin(heading)
    return [(x + a * cosine - b * sine, y + a * sine + b * cosine) for a in (2.4, -2.4) for b in (1, -1)]


def compute_reference_distances(poses, other_poses):
    a = np.array([compute_reference_corners(pose) for pose in poses])
    b = np.array([compute_reference_corners(pose) for pose in other_poses])
    return np.linalg.norm(a[:, None] - b[None], axis=-1).mean(-1)


def apply_step(pose, step):
    cosine, sine = math.cos(pose[2]), math.sin(pose[2])
    return pose + np.array([step[0] * cosine - step[1] * sine, step[0] * sine + step[1] * cosine, step[2]])


def cluster_brute_force(steps, limit, radius, min_density):
    is_neighbor = compute_reference_distances(steps, steps) <= radius + 1e-9
    density = is_neighbor.sum(1) - 1
    covered = compute_reference_distances([(0, 0, 0)], steps)[0] <= radius + 1e-9
    primitives = [np.zeros(3)]
    while len(primitives) < limit and not covered.all():
        peak = np.where(covered, -1, density).argmax()
        if density[peak] < min_density:
            break
        primitives.append(steps[is_neighbor[peak]].mean(0))
        covered |= is_neighbor[peak]
    return np.array(primitives), is_neighbor.sum(1)


@pytest.mark.parametrize(
    ("seed", "decimals", "limit", "radius", "min_density"),
    [(0, 2, 2048, 0.05, 0), (1, 9, 40, 0.3, 0), (2, 1, 2048, 0.1, 4)],
)
def test_cluster_steps_matches_brute_force(seed, decimals, limit, radius, min_density, monkeypatch):
    monkeypatch.setattr(motion_primitives, "_DISTANCE_BLOCK_SIZE", 256)  # Forces deep recursion on a small set.
    steps = compute_relative_steps(make_synthetic_trajectories(120, seed).round(decimals)).reshape(-1, 3)
    expected, counts = cluster_brute_force(steps, limit, radius, min_density)
    boxes = compute_step_corners(steps)
    assert (motion_primitives.count_neighbors(boxes, boxes, np.ones(len(steps), int), radius + 1e-9) == counts).all()
    primitives = motion_primitives.cluster_steps(steps, limit, radius, min_density)
    assert primitives.shape == expected.shape and len(primitives) > 10
    np.testing.assert_allclose(primitives, expected, rtol=0, atol=1e-12)


def test_relative_steps_reconstruct_poses():
    for plan in make_synthetic_trajectories(20):
        pose = np.zeros(3)
        np.testing.assert_allclose(
            [pose := apply_step(pose, step) for step in compute_relative_steps(plan)], plan, atol=1e-9
        )


@pytest.mark.parametrize("seed", [None, 3, 1 << 70])
def test_encode_answer_selects_among_top_k_primitives(motion, seed):
    primitives, ranks = motion.vocabulary.primitives, []
    for row, answer in enumerate(ANSWERS[:3]):
        text, pose = motion.encode_answer(answer, seed and seed + row), np.zeros(3)
        steps = re.findall(r"<MT(\d+)>\+\[(-?\d\.\d\d), (-?\d\.\d\d)\]", text)
        for target, (index, *offset) in zip(parse_waypoints(answer), steps, strict=True):
            distances = compute_reference_distances([target], [apply_step(pose, step) for step in primitives])[0]
            ranks.append((distances < distances[int(index)] - 1e-9).sum())
            pose = apply_step(pose, primitives[int(index)])
            np.testing.assert_allclose(np.array(offset, float), (target - pose)[:2], atol=ROUNDING_TOLERANCE)
        assert text == motion.encode_answer(answer, seed and seed + row)
    assert set(ranks) == {0} if seed is None else 6 < max(ranks) < 10 and len(set(ranks)) > 6


@pytest.mark.parametrize("fit_on_real_data", [True, False], ids=["real", "synthetic"])
def test_real_trajectories_round_trip_within_rounding_error(real_examples, motion, fit_on_real_data):
    plain = fit_encoding([answer for _, answer in real_examples]) if fit_on_real_data else motion
    residual = replace_settings(plain, headings="residual")
    for seed, (_, answer) in enumerate(real_examples):
        ground_truth = parse_waypoints(answer)
        for augmentation_seed in (None, seed):
            np.testing.assert_allclose(
                residual.parse_answer(residual.encode_answer(answer, augmentation_seed)),
                ground_truth,
                atol=ROUNDING_TOLERANCE,
            )
            np.testing.assert_allclose(
                plain.parse_answer(plain.encode_answer(answer, augmentation_seed))[:, :2],
                ground_truth[:, :2],
                atol=ROUNDING_TOLERANCE,
            )


def test_headings_follow_path_except_for_short_or_reverse_steps():
    poses = [[2, 0, 0.1], [4, 1, 0.5], [4.01, 0.98, 0.5], [3, 0.4, 0.5], [2, -0.1, 0.5]]
    motion = fit_encoding([str(poses)])
    text = motion.encode_answer(str(poses), None)
    np.testing.assert_allclose(motion.parse_answer(text)[:, 2], [math.atan2(1, 2), 0.5, 0.5, 0.5, 0.5], atol=0.011)
    np.testing.assert_allclose(replace_settings(motion, headings="primitives").parse_answer(text), poses, atol=0.011)


def test_encoding_without_offsets_has_small_error(motion):
    without_offsets = replace_settings(motion, offsets=False)
    assert re.fullmatch(r"\[(<MT\d+>, ){7}<MT\d+>\]", without_offsets.encode_answer(ANSWERS[0], None))
    errors = [
        np.abs(without_offsets.parse_answer(without_offsets.encode_answer(a, None)) - parse_waypoints(a))[:, :2].max()
        for a in ANSWERS[:20]
    ]
    assert 0 < max(errors) < 0.15


def test_token_count_is_independent_of_seed(motion, qwen_tokenizer):
    tokenizer = copy.copy(qwen_tokenizer)
    tokenizer.add_tokens(list(motion.tokens))
    long_step_answer = "[30.0, 0.0, 0.0], " * 7 + "[30.0, 0.0, 0.0]"
    sparse = fit_encoding([long_step_answer, *ANSWERS[:1]])  # Some of the ten nearest primitives are 30 m away.
    for encoding, answer in [*((motion, answer) for answer in ANSWERS[:5]), (sparse, long_step_answer)]:
        assert len({len(tokenizer.encode(encoding.encode_answer(answer, seed))) for seed in (None, *range(8))}) == 1


def test_encode_prompt_serializes_history_as_motion_tokens(motion):
    prompt = motion.encode_prompt(NAVSIM.format_prompt(EGO))
    assert "heading" not in prompt and prompt.startswith("<image> is the front view. Command: MOVE FORWARD.")
    primitive_ids, offsets = motion.format.parse_steps(re.search(r"trajectory: (.*\])\. ", prompt)[1])
    pose = np.array(EGO.history[0])
    poses = np.array([pose := apply_step(pose, motion.vocabulary.primitives[index]) for index in primitive_ids])
    np.testing.assert_allclose(
        poses[:, :2] + offsets, [*np.array(EGO.history)[1:, :2], (0, 0)], atol=ROUNDING_TOLERANCE
    )
    assert motion.encode_prompt(NAVSIM.format_prompt(EGO).replace("[[", "[").replace("]]", "]")) == prompt
    assert "-6.1" in replace_settings(motion, history=False).encode_prompt(NAVSIM.format_prompt(EGO))
    assert motion.encode_prompt("Historical trajectory: [1, 2] or so?") == "Historical trajectory: [1, 2] or so?"


def test_answers_without_headings_round_trip(load_rows):
    answers = [
        extract_tag_content(row["messages"][1]["content"], "answer") for row in load_rows("apr1/test.jsonl")[:30]
    ]
    motion = fit_encoding(answers)
    for answer in answers:
        np.testing.assert_allclose(
            motion.parse_answer(motion.encode_answer(answer, 1)), parse_waypoints(answer), atol=ROUNDING_TOLERANCE
        )


def test_compute_assets_handles_small_or_empty_data():
    assert len(fit_encoding(ANSWERS[1:2]).vocabulary.primitives) > 1
    assert len(fit_encoding([]).vocabulary.primitives) == 1
    parked = fit_encoding([str([[0, 0, 0]] * 8), "not a plan"])
    assert not parked.parse_answer(parked.encode_answer(str([[0, 0, 0]] * 8), 5)).any()


def test_encoding_rejects_invalid_answers_and_settings(motion):
    with pytest.raises(InputError, match="points in an image"):
        fit_encoding(["[[520, 950], [521, 930]]"])
    with pytest.raises(InputError, match="2 x 3, but motion_shape is 8 x 3"):
        motion.encode_answer("[1, 0, 0], [2, 0, 0]", None)
    with pytest.raises(InputError, match="no motion vocabulary"):
        MotionEncoding(motion.settings, {})
    for invalid in ({"top_k": 0}, {"radius": math.nan}, {"headings": "up"}, {"headings": "residual", "offsets": False}):
        with pytest.raises(InputError, match=next(iter(invalid))):
            fit_encoding(ANSWERS, **invalid)


def test_parser_accepts_only_canonical_text(motion):
    valid_text, rng = motion.encode_answer(ANSWERS[3], 0), random.Random(0)
    assert motion.parse_answer(f"<think>[<MT1>]</think><answer>{valid_text}</answer><|im_end|>").shape == (8, 3)
    for invalid in (
        "",
        "[]",
        valid_text[:-1],
        f"<think><answer>{valid_text}",
        f"<answer>{valid_text}<answer>{valid_text}",
        ANSWERS[3],
    ):
        assert motion.parse_answer(invalid) is None
    assert motion.parse_answer("[<MT999999>+[0.00, 0.00]]") is None and motion.parse_answer("[<MT1" * 100_000) is None
    pieces, accepted = [*"[]<>+-., 0123456789e\u0663", "<MT", "<MT7>", "nan", ""], 0
    for _ in range(3000):
        index = rng.randrange(len(valid_text))
        text = valid_text[:index] + rng.choice(pieces) + valid_text[index + rng.randrange(3) :]
        if (parsed := motion.format.parse_steps(text)) is not None:
            accepted += 1
            reformatted = motion.format.format_steps(*parsed)
            assert re.sub(r"-?[\d.]+", "", reformatted) == re.sub(r"-?[\d.]+", "", text.strip())
            assert [*map(float, re.findall(r"-?[\d.]+", reformatted))] == [*map(float, re.findall(r"-?[\d.]+", text))]
            assert np.isfinite(motion.parse_answer(text)).all()
    assert 50 < accepted < 1000


@pytest.mark.parametrize("options", [{}, {"headings": "residual"}, {"offsets": False}], ids=str)
def test_motion_proposer_saves_passes_and_handles_degenerate_output(real_examples, motion, qwen_tokenizer, options):
    motion, tokenizer, rng = replace_settings(motion, **options), copy.copy(qwen_tokenizer), random.Random(0)
    tokenizer.add_tokens(list(motion.tokens))
    proposer_factory, tokens, passes = ProposerFactory(tokenizer), 0, 0
    for seed, (prompt, answer) in enumerate(real_examples[::7]):
        ids = tokenizer.encode(f">{motion.encode_answer(answer, seed)}</answer><|im_end|>").ids
        tokens += len(ids)
        passes += count_decode_steps(proposer_factory.make_answer_proposer(prompt, "<answer", None, motion), ids, 64)
        proposer = proposer_factory.make_answer_proposer("a prompt of one's own", "<answer", None, motion)
        random_ids = [ids[0], *rng.choices(ids, k=60)]
        for token_count in range(1, len(random_ids), 6):
            tree = proposer(random_ids[:token_count], 16)
            assert len(set(zip(tree.parents[1:], tree.tokens[1:], strict=True))) == len(tree.tokens) - 1 < 16
    assert passes < tokens / 3


def test_motion_proposer_drafts_text_reply_with_ngrams(motion, small_tokenizer):
    proposer_factory = ProposerFactory(small_tokenizer, ["The light is red, so I stop."])
    ids = small_tokenizer.encode("The light is red, so I stop.").ids
    assert count_decode_steps(proposer_factory.make_answer_proposer("Why?", "<answer>", None, motion), ids, 16) <= 2


@pytest.mark.parametrize("name", ["navsim", "apr1", "sandbox", "sandbox:3", "navsim:front_left,front", "navsim:back"])
def test_format_name_round_trips_through_prompt(name):
    ego = dataclasses.replace(EGO, history=np.zeros((7, 3))) if name == "apr1" else EGO
    prompt = find_prompt_format(name).format_prompt(ego)
    assert get_prompt_format_name(prompt) == name and prompt.count("<image>") == find_prompt_format(name).image_count


def test_clustering_benchmark_reports_step_and_primitive_counts():
    report = benchmark_clustering(50)
    assert report["steps"] == 400 and 50 < report["primitives"] <= 400
