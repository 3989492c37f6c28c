import dataclasses
import json
import math
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from etils import epath
from flax.traverse_util import unflatten_dict

from latentvla_jax import InputError
from latentvla_jax.cli.main import main
from latentvla_jax.data.batch import collate_examples
from latentvla_jax.data.sources import select_listed_scenes
from latentvla_jax.layers.sharding import make_mesh
from latentvla_jax.methods.model_inputs import ModelInputs
from latentvla_jax.tokenization.encodings import DigitEncoding
from latentvla_jax.tokenization.prompts import PROMPT_FORMATS
from latentvla_jax.training import grpo, train_loop
from latentvla_jax.training.checkpointing import read_checkpoint
from latentvla_jax.training.config import load_config
from latentvla_jax.training.experiment import build_experiment
from latentvla_jax.training.grpo import GRPOConfig, RewardFunction
from latentvla_jax.training.trainer import Trainer
from tests.fixtures.tiny_models import get_tiny_experiment, make_random_params


def test_grpo_objective_matches_hand_computed_clipping():
    # Two answers, of three tokens and of two, with advantages +1 and -2.
    ratios = np.array([[[1.5, 1.1, 0.5], [0.6, 1.4, 1e30]]])
    sampled = np.full(ratios.shape, -2.0)
    batch = {"completion_lengths": np.array([[3, 2]]), "advantages": np.array([[1.0, -2.0]]), "old_log_probs": sampled}
    log_probs = jnp.asarray(sampled + np.log(ratios))
    reference = log_probs + np.log([[[2.0, 1.0, 1.0], [1.0, 0.5, 1e38]]]) * [1, 1, 9]

    def compute_mean(log_probs, name):
        total, weight = grpo.compute_grpo_objective(log_probs, reference, batch, 0.2)[name]
        return total / weight

    # 1.5 is clipped to 1.2, and 0.6 to 0.8. The ratios that oppose their advantage, 0.5 and 1.4, are not clipped.
    assert compute_mean(log_probs, "policy") == pytest.approx((-(1.2 + 1.1 + 0.5) / 3 + 2 * (0.8 + 1.4) / 2) / 2)
    assert compute_mean(log_probs, "kl") == pytest.approx(
        ((1 - math.log(2)) / 3 + (math.log(2) - 0.5) / 2) / 2, rel=1e-5
    )
    assert compute_mean(log_probs, "clipped") == pytest.approx((1 / 3 + 1 / 2) / 2)
    np.testing.assert_allclose(
        jax.grad(compute_mean)(log_probs, "policy"), [[[0, -1.1 / 6, -0.5 / 6], [0, 0.7, 0]]], atol=1e-6
    )
    np.testing.assert_allclose(jax.grad(compute_mean)(log_probs, "kl"), [[[-1 / 6, 0, 0], [0, 0.125, 0]]], atol=1e-6)


def test_advantages_are_normalized_per_group():
    actual = grpo.compute_advantages(np.array([[1.0, 2.0, 3.0], [2.5, 2.5, 2.5]]))
    np.testing.assert_allclose(actual, [[-1 / 1.0001, 0, 1 / 1.0001], [0, 0, 0]])


def test_group_log_probs_match_full_sequence_log_probs():
    method, sample = get_tiny_experiment().method, get_tiny_experiment().train[0]
    params, answers = make_random_params(method), np.random.default_rng(0).integers(0, 300, (1, 2, 8), np.int32)
    batch = collate_examples([method.processor.encode_prompt(sample, low_latency=False).arrays]) | {
        "completion_ids": answers
    }
    inputs = ModelInputs.from_batch(batch)
    actual = jax.jit(lambda params: grpo.compute_completion_log_probs(method, params, inputs, 0.5))(params)
    prefix_ids = method.processor.get_assistant_prefix().tokens
    full_batch = collate_examples(
        [
            method.processor.build_inputs(sample.images, sample.prompt, [*prefix_ids, *answer], 4096)
            for answer in answers[0]
        ]
    )
    decoder, full_inputs = method.bind_component("decoder", params), ModelInputs.from_batch(full_batch)
    logits = jax.jit(
        lambda: decoder.compute_logits(
            method.run_decoder(params, full_inputs, method.encode_images(params, full_inputs.images)).hidden
        )
    )()
    log_probs = np.asarray(jax.nn.log_softmax(logits / 0.5))[
        :, full_batch["length"][0] - 9 : full_batch["length"][0] - 1
    ]
    np.testing.assert_allclose(actual[0], np.take_along_axis(log_probs, answers[0, ..., None], -1)[..., 0], atol=1e-4)


def test_endpoint_and_format_rewards_follow_tiers():
    sample = dataclasses.replace(get_tiny_experiment().train[0], answer="[1, 0], [10, 0]")
    ends = [(10.9, -1), (11, 1), (5.5, 1), (10, 9.9), (24, 0.9), (25, 0)]
    plans = [np.array([(0, 0), end]) for end in ends] + [None, np.zeros((3, 2))]
    rewards = RewardFunction("", GRPOConfig(pdms=0)).compute_rewards([sample], [plans])
    np.testing.assert_allclose(rewards["endpoint"], [[1, 0.8, 0.6, 0.4, 0.2, 0, 0, 0]])
    assert rewards["format"].tolist() == [[1] * 6 + [0] * 2]


def test_pdms_reward_looks_up_metric_cache_by_token(data):
    cases = json.loads((data / "pdm/v1/cases.json").read_text())
    groups = [[case for case in cases if case["token"] == end["token"]] for end in (cases[-1], cases[0])]
    row = dataclasses.replace(get_tiny_experiment().train[0], scene=None)
    samples = [dataclasses.replace(row, token=group[0]["token"]) for group in groups]
    reward_function = RewardFunction(str(data / "pdm/v1/cache"), GRPOConfig())
    rewards = reward_function.compute_rewards(
        samples, [[np.reshape(case["plan"], (8, 3)) for case in g] + [None] for g in groups]
    )
    np.testing.assert_allclose(rewards["pdms"], [[case["score"] for case in g] + [0] for g in groups], atol=1e-7)
    with pytest.raises(InputError, match="no metric cache for scene 'sandbox-0'"):
        reward_function.validate_sample(row)
    with pytest.raises(InputError, match=r"data\.metric_cache"):
        RewardFunction("", GRPOConfig()).validate_sample(row)


def test_build_experiment_rejects_samples_without_rewards(data, tmp_path):
    overrides = {"stage_order": "answer,grpo", "data.train": str(data / "navsim/train.jsonl")}
    cases = {
        r"line 1: PDMS needs NAVSIM's metric caches": {},
        r"line 1: .*(no `token`|no metric cache)": {"data.metric_cache": str(data / "pdm/v1/cache")},
        "v2": {"data.metric_cache": str(data / "pdm/v2/cache")},
        "draft_nodes must be at most": {"stages.grpo.grpo.draft_nodes": "512"},
    }
    for message, extra_overrides in cases.items():
        with pytest.raises(InputError, match=message):
            build_experiment(load_config("answer_only:smoke", overrides | extra_overrides))
    (tmp_path / "hard.txt").write_text("sandbox-1")
    with pytest.raises(InputError, match="No stage uses"):
        build_experiment(load_config("answer_only:smoke", {"data.hard_scenes": str(tmp_path / "hard.txt")}))
    roadwork = dataclasses.replace(
        get_tiny_experiment().train[0], prompt=PROMPT_FORMATS["roadwork"].format_prompt(None)
    )
    with pytest.raises(InputError, match="image points"):
        RewardFunction("", GRPOConfig(pdms=0)).validate_sample(roadwork)


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        ("answer_only", {}),
        pytest.param("onevl", {}, marks=pytest.mark.slow),
        pytest.param("codi", {"lora.rank": "2", "scan_layers": "true", "remat": "true"}, marks=pytest.mark.slow),
    ],
)
def test_rollout_pairs_each_answer_with_its_reward_and_log_probs(name, overrides, monkeypatch):
    monkeypatch.setattr(DigitEncoding, "parse_answer", lambda self, text: np.full((8, 3), float(len(text))))
    monkeypatch.setattr(
        RewardFunction, "compute_rewards", lambda self, samples, groups: {"format": np.array(groups)[:, :, 0, 0]}
    )
    options = {"group": "2", "max_new_tokens": "6", "draft_nodes": "1", "pdms": "0", "endpoint": "0"}
    overrides = overrides | {"stage_order": "grpo", "batch_size": "2", "micro_batch_size": "1"}
    config = load_config(
        f"{name}:smoke", overrides | {f"stages.grpo.grpo.{key}": value for key, value in options.items()}
    )
    trainer = Trainer(config, build_experiment(config), make_mesh((1, 1, 1), 2, jax.devices()[:1]))
    rng = np.random.default_rng(0)
    params = {path: jnp.asarray(rng.normal(0, 0.3, x.shape), jnp.float32) for path, x in trainer.shapes.items()}
    runtime = trainer.build_stage_runtime(trainer.stages[0], params, 1 << 40)
    rows, method = next(iter(runtime.data_loader.iterate_batches(0, 1))), runtime.train_step.method
    runtime.prepare_batch(params, rows, 0)
    for row, member_index in np.ndindex(2, 2):
        text = method.processor.chat.tokenizer.decode(
            rows["completion_ids"][row, member_index, : rows["completion_lengths"][row, member_index]], False
        )
        assert rows["reward"][row, member_index] == len(method.processor.get_assistant_prefix().text + text)
    assert len(set(rows["reward"].flat)) > 2
    inputs = ModelInputs.from_batch(rows)
    trained = jax.jit(lambda p: grpo.compute_completion_log_probs(method, unflatten_dict(p, sep="/"), inputs, 1.0))(
        params
    )
    token_mask = np.arange(6) < rows["completion_lengths"][..., None]
    np.testing.assert_allclose(rows["old_log_probs"][token_mask], trained[token_mask], atol=1e-4)


@pytest.mark.slow
def test_grpo_benchmark_reports_time_per_phase(tiny_export, capsys):
    flags = [
        "--config=onevl:smoke",
        f"--config.init_from={tiny_export}",
        "--config.stages.grpo.grpo.group=2",
        "--steps=1",
    ]
    main(["benchmark", "grpo", *flags, "--config.stages.grpo.grpo.max_new_tokens=4", "--config.mesh=-1,1,1"])
    report = json.loads(capsys.readouterr().out)
    assert list(report["split_ms"]) == ["sampling", "reward", "update"]
    assert (report["plans"], report["means"]["tokens"], report["means"]["reward_format"]) == (16, 4, 0)


def test_hard_subset_file_accepts_bom_and_crlf(tmp_path):
    samples, path = get_tiny_experiment().train, tmp_path / "hard.txt"
    path.write_bytes(b"\xef\xbb\xbfsandbox-7 \r\n\r\nsandbox-2")
    assert [sample.token for sample in select_listed_scenes(samples, str(path))] == ["sandbox-2", "sandbox-7"]
    for content, message in ((b"\n", "no scene"), (b"sandbox-2\nother", "'other'"), ("a".encode("utf-16"), "UTF-8")):
        path.write_bytes(content)
        with pytest.raises(InputError, match=message):
            select_listed_scenes(samples, str(path))


def compute_fake_rewards(self, samples, groups):
    """Returns nonzero rewards. The real rewards of an untrained model are 0, which gives no gradient."""
    values = np.array([np.sin(len(sample.answer) + np.arange(len(groups[0]))) for sample in samples])
    return dict.fromkeys(("pdms", "format", "endpoint"), values)


def run_grpo_stage(workdir, devices, hard_scenes_path):
    overrides = {
        "stage_order": "grpo",
        "batch_size": "2",
        "checkpoint_every": "1",
        "data.hard_scenes": str(hard_scenes_path),
    }
    options = {"grpo.group": "2", "grpo.max_new_tokens": "6", "grpo.draft_nodes": "1", "hard_only": "true"}
    config = load_config(
        "answer_only:smoke", overrides | {f"stages.grpo.{key}": value for key, value in options.items()}
    )
    trainer = Trainer(config, build_experiment(config), make_mesh((1, -1, 1), 2, jax.devices()[:devices]))
    workdir.mkdir(exist_ok=True)
    params = jax.device_get(train_loop.run_training_loop(trainer, epath.Path(workdir)))
    return params, [json.loads(line) for line in (workdir / "metrics.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("devices", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_grpo_stage_retains_reference_and_resumes_on_any_mesh(tmp_path, monkeypatch, devices):
    rewarded_tokens = set()
    monkeypatch.setattr(
        RewardFunction,
        "compute_rewards",
        lambda *a: rewarded_tokens.update(s.token for s in a[1]) or compute_fake_rewards(*a),
    )
    (hard_scenes_path := tmp_path / "hard.txt").write_text("sandbox-3\nsandbox-5\nsandbox-8\n")
    params, rows = run_grpo_stage(tmp_path / "uninterrupted", 1, hard_scenes_path)
    assert rewarded_tokens == set(hard_scenes_path.read_text().split())
    assert rows[0]["kl"] < 1e-9 < rows[2]["kl"]
    assert all(row["clipped"] == 0 and row["grad_norm"] > 0 for row in rows)  # The sampler agrees with the trainer.
    mesh = make_mesh((1, 1, 1), 2, jax.devices()[:1])
    mid_stage_params, final_params = (
        read_checkpoint(epath.Path(tmp_path / "uninterrupted/checkpoints"), n, mesh).params for n in (2, 3)
    )
    assert set(mid_stage_params) == {*final_params, *(f"reference/{path}" for path in final_params)} and set(
        final_params
    ) == set(params)

    shutil.copytree(tmp_path / "uninterrupted", tmp_path / "resumed")
    shutil.rmtree(tmp_path / "resumed/checkpoints/3")
    resumed, resumed_rows = run_grpo_stage(tmp_path / "resumed", devices, hard_scenes_path)
    assert resumed_rows[2]["kl"] == pytest.approx(rows[2]["kl"], rel=0 if devices == 1 else 1e-2)
    assert resumed_rows[2]["grad_norm"] == pytest.approx(rows[2]["grad_norm"], rel=0 if devices == 1 else 1e-4)
    for path, leaf in params.items():
        np.testing.assert_allclose(resumed[path], leaf, rtol=0, atol=0 if devices == 1 else 1e-6, err_msg=path)
