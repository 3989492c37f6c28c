"""Writes the test archives of the release that it belongs to. See README.md."""

import json
import os
import pathlib
import runpy
import shutil
import sys
import tarfile

import latentvla_jax
from latentvla_jax.cli.main import main
from latentvla_jax.training import checkpointing, workdir

MODEL_OVERRIDES = {
    "model.text.hidden_size": "8",
    "model.text.intermediate_size": "8",
    "model.text.head_dim": "16",
    "model.vision.hidden_size": "8",
    "model.vision.intermediate_size": "8",
    "batch_size": "2",
    "data.test_samples": "2",
}
RUN_OVERRIDES = {
    "stage_order": "stage0",
    "stages.stage0.train": "decoder,vision/merger",
    "steps_per_stage": "4",
    "checkpoint_every": "2",
}


def to_flags(overrides):
    return [f"--config.{key}={value}" for key, value in overrides.items()]


def train_until_first_checkpoint(command):
    save = checkpointing.CheckpointManager.save

    def save_and_interrupt(*arguments, **keywords):
        save(*arguments, **keywords)
        raise KeyboardInterrupt

    checkpointing.CheckpointManager.save = save_and_interrupt
    try:
        main(command)
    except (SystemExit, KeyboardInterrupt):
        pass
    finally:
        checkpointing.CheckpointManager.save = save


def write_archive(name, *paths):
    def anonymize(member):
        if "tensorboard" in member.name:  # The event files are named after the host.
            return None
        return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)

    for pattern in ("**/commit_success.txt", "records/receipts/*.json"):  # Only these contain absolute paths.
        for path in pathlib.Path().glob(pattern):
            path.write_text(path.read_text().replace(f"{os.getcwd()}/", ""))
    with tarfile.open(f"{name}.tar.xz", "w:xz") as archive:
        for path in paths:
            archive.add(path, filter=anonymize)


def write_records():
    from latentvla_jax.data.records import RECORD_FORMAT_VERSION

    main(["prepare", "sandbox", "--output=logs", "--scenes=4", "--test_scenes=2"])
    flags = ["--root=logs", "--maps=logs/maps", "--split=logs/train.yaml", "--frame_tokenizer=codebook"]
    main(["prepare", "navsim", *flags, "--output=records"])
    write_archive(f"records_{RECORD_FORMAT_VERSION}", "records")


def write_run(overrides):
    command = ["train", "--config=onevl:smoke", *to_flags(overrides)]
    train_until_first_checkpoint([*command, "--workdir=run"])
    main(["export", "--workdir=run", "--output_path=export"])
    shutil.copytree("run", "finished")
    main([*command, "--workdir=finished"])
    shutil.copy("finished/metrics.jsonl", "expected_metrics.jsonl")
    pathlib.Path("overrides.json").write_text(json.dumps(overrides))
    write_archive(f"run_{workdir.FORMAT_VERSION}", "run", "export", "expected_metrics.jsonl", "overrides.json")


def write_study():
    flags = ["--configs", "answer_only:smoke", "--seeds=0", "--steps=2", *to_flags(MODEL_OVERRIDES)]
    main(["study", *flags, "--workdir=study"])
    pathlib.Path("flags.json").write_text(json.dumps(flags))
    write_archive("study_1", "study", "flags.json")


def write_presets():
    """Writes the `run.json` of every preset, to `presets/CONFIG/PRESET`."""
    from latentvla_jax.training.config import load_config

    for path in (pathlib.Path(latentvla_jax.__file__).parents[1] / "configs").glob("*.py"):
        for preset in runpy.run_path(str(path))["PRESETS"]:
            config = load_config(f"{path.stem}:{preset}", {})
            directory = pathlib.Path("presets", path.stem, preset)
            directory.mkdir(parents=True)
            record = {"format_version": workdir.FORMAT_VERSION, "config": config.to_dict(), "digests": {}}
            (directory / "run.json").write_text(json.dumps(record))
    write_archive(f"presets_{workdir.FORMAT_VERSION}", "presets")


if __name__ == "__main__":
    if "presets" in sys.argv:
        write_presets()
    if "records" in sys.argv:
        write_records()
    if "run" in sys.argv:
        write_run(MODEL_OVERRIDES | RUN_OVERRIDES | ({"data.train": "records"} if os.path.exists("records") else {}))
    if "study" in sys.argv:
        write_study()
