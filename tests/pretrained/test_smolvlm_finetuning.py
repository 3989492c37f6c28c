"""OneVL's stages on the released SmolVLM-256M weights and three real rows, through the commands.

This is an overfitting check: it says nothing about unseen scenes. It is slow and needs 20 GB of memory, so it
runs only if LATENTVLA_FINETUNING_DIRECTORY names a directory for its runs. Finished runs there are reused.
"""

import json
import os
import pathlib
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers

from latentvla_jax.tokenization.trajectory import parse_waypoints
from tests.pretrained.reference import build_reference_inputs, generate_reference

pytestmark = [pytest.mark.slow, pytest.mark.long]

LAUNCH_DIRECTORY = pathlib.Path(__file__).parents[2] / "launch"
SHARED_OVERRIDES = {"dtype": "float32", "batch_size": 1, "log_every": 1, "validate_every": 0, "data.threads": 1}
STAGE0_OVERRIDES = {
    "remat": "false",
    "stage_order": "stage0",
    "stages.stage0.train": "decoder",
    "stages.stage0.steps": 42,
    "stages.stage0.learning_rate": 3e-4,
    "stages.stage0.warmup_steps": 3,
}
# Each of these runs starts from the Stage 0 export, with both auxiliary decoders.
SINGLE_ROW_OVERRIDES = {
    "stage1,stage2": {"stages.stage2.learning_rate": 1e-5},
    "pretrain": {"stages.pretrain.batch_multiple": 1, "stages.pretrain.learning_rate": 3e-4},
    "head": {"stages.head.learning_rate": 3e-4},
}


def run_command(name, *arguments):
    """Runs launch/NAME.py with one device, compiler optimizations and the user's Hugging Face cache."""
    test_variables = (
        "JAX_NUM_CPU_DEVICES",
        "JAX_DISABLE_MOST_OPTIMIZATIONS",
        "JAX_OPTIMIZATION_LEVEL",
        "XDG_CACHE_HOME",
        "HF_HUB_OFFLINE",
    )
    environment = {key: value for key, value in os.environ.items() if key not in test_variables}
    command = [sys.executable, LAUNCH_DIRECTORY / f"{name}.py", *arguments]
    subprocess.run(command, env=environment | {"HF_HUB_ETAG_TIMEOUT": "600"}, check=True)


def run_training(workdir, navsim_directory, overrides):
    overrides = {"data.train": navsim_directory / "train.jsonl", "data.image_root": navsim_directory} | overrides
    flags = [f"--config.{key}={value}" for key, value in (SHARED_OVERRIDES | overrides).items()]
    run_command("train", "--config=onevl:navsim_smolvlm", f"--workdir={workdir}", *flags)
    return workdir


def read_losses(workdir, stage):
    records = map(json.loads, (workdir / "metrics.jsonl").read_text().splitlines())
    return [record["loss"] for record in records if record["stage"] == stage and "loss" in record]


@pytest.fixture(scope="module")
def stage0_workdir(data):
    if not (directory := os.environ.get("LATENTVLA_FINETUNING_DIRECTORY")):
        pytest.skip("LATENTVLA_FINETUNING_DIRECTORY is not set")
    return run_training(pathlib.Path(directory) / "stage0", data / "navsim", STAGE0_OVERRIDES)


@pytest.fixture(scope="module")
def training_rows(data):
    return [json.loads(line) for line in (data / "navsim" / "train.jsonl").read_text().splitlines()]


@pytest.fixture(scope="module")
def output_texts(stage0_workdir, data):
    """The text that `infer` generates for each training row."""
    output_path = stage0_workdir.with_name("stage0_results.json")
    run_command(
        "infer",
        f"--model_path={stage0_workdir / 'export'}",
        f"--test_set_path={data / 'navsim' / 'train.jsonl'}",
        f"--image_base_path={data / 'navsim'}",
        f"--output_path={output_path}",
    )
    return [result["output_text"] for result in json.loads(output_path.read_text())]


def test_stage0_loss_falls(stage0_workdir):
    losses = read_losses(stage0_workdir, "stage0")
    assert max(losses[-3:]) < 0.1 * losses[0]


def test_infer_reproduces_training_trajectories_after_stage0(training_rows, output_texts):
    for row, text in zip(training_rows, output_texts, strict=True):
        expected, actual = parse_waypoints(row["messages"][1]["content"]), parse_waypoints("<answer>" + text)
        ade = np.linalg.norm((actual - expected)[:, :2], axis=1).mean()
        print(f"{row['images'][0]}: ADE {ade:.3f} m")
        assert ade < 0.5


def test_transformers_generates_same_answers_from_export(stage0_workdir, training_rows, output_texts, data):
    """transformers starts from the chat template's generation prompt, so it also generates the latent block."""
    directory = stage0_workdir / "export"
    processor = transformers.AutoProcessor.from_pretrained(directory)
    model, report = transformers.AutoModelForImageTextToText.from_pretrained(
        directory, dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values())
    for row, text in zip(training_rows, output_texts, strict=True):
        prompt, response = (message["content"] for message in row["messages"])
        inputs = build_reference_inputs(processor, data / "navsim" / row["images"][0], prompt)
        token_ids, _ = generate_reference(model, inputs, 300)
        assert processor.decode(token_ids) == "".join(response.partition("<answer>")[:2]) + text


@pytest.mark.parametrize("stage_order", SINGLE_ROW_OVERRIDES)
def test_other_stage_losses_fall(stage0_workdir, training_rows, data, stage_order):
    """Trains on the first row alone, so that the losses of different steps are comparable."""
    train_path, stages = stage0_workdir.with_name("first_row.jsonl"), stage_order.split(",")
    train_path.write_text(json.dumps(training_rows[0]) + "\n")
    overrides = SINGLE_ROW_OVERRIDES[stage_order] | {
        "init_from": stage0_workdir / "export",
        "data.train": train_path,
        "remat_policy": "attention",
        "stage_order": stage_order,
        "steps_per_stage": 3,
    }
    workdir = run_training(stage0_workdir.with_name("_".join([*stages, "first_row"])), data / "navsim", overrides)
    for stage in stages:
        losses = read_losses(workdir, stage)
        print(f"{stage}: losses {losses}")
        assert len(losses) == 3, stage
        assert losses[-1] < losses[0], stage
