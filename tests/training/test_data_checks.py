"""Data that would give a misleading run: shared frames, missing labels and another frame codebook."""

import dataclasses
import json
import shutil

import numpy as np
import pytest
from etils import epath
from PIL import Image

import latentvla_jax
from latentvla_jax import InputError
from latentvla_jax.cli.main import main
from latentvla_jax.data.data_source import InMemoryDataSource
from latentvla_jax.data.sandbox import write_test_set
from latentvla_jax.methods.export import ASSETS, serialize_assets
from latentvla_jax.training import frame_codebooks, labels
from latentvla_jax.training.experiment import build_experiment
from latentvla_jax.training.export import make_model_record
from latentvla_jax.training.initialization import find_loadable_components, get_parameter_shapes
from latentvla_jax.training.leakage import HeldOutIndex
from latentvla_jax.training.run import validate_run_config
from latentvla_jax.training.trainer import build_experiment_stages
from tests.fixtures.jobs import LINEAR_CONFIG, read_metrics
from tests.fixtures.linear_method import LinearProcessor
from tests.fixtures.tiny_models import get_tiny_experiment, load_smoke_config


def write_rows(directory, indices, edit_row=lambda row: row):
    """Writes sandbox samples as rows without tokens, and returns the file's path."""
    samples = [get_tiny_experiment().train[index] for index in indices]
    write_test_set([dataclasses.replace(sample, token="") for sample in samples], epath.Path(directory))
    path = directory / "test.jsonl"
    rows = [
        edit_row(json.loads(line) | {"future_image_tokens": sample.future()})
        for line, sample in zip(path.read_text().splitlines(), samples, strict=True)
    ]
    path.write_text("\n".join(map(json.dumps, rows)))
    return path


def build_smoke_stages(experiment, **overrides):
    config = load_smoke_config(**overrides)
    return config, build_experiment_stages(config, experiment, get_parameter_shapes(experiment.method, config))


@pytest.fixture(scope="module")
def train_path(tmp_path_factory):
    return write_rows(tmp_path_factory.mktemp("train"), range(4))


@pytest.mark.parametrize(
    "command",
    [
        ["train", "--config=answer_only:smoke", "--workdir={}"],
        ["study", "--configs=answer_only:smoke", "--workdir={}"],
        ["prepare", "check", "--config=answer_only:smoke"],
    ],
    ids=lambda command: command[0],
)
def test_command_rejects_test_rows_that_overlap_training_rows(train_path, tmp_path, command):
    rows = map(json.loads, write_rows(tmp_path, [9, 2]).read_text().splitlines())
    (tmp_path / "other.json").write_text(json.dumps(list(rows), indent=2))
    flags = f"--config.data.train={train_path}", f"--config.data.test={tmp_path}/other.json"
    with pytest.raises(SystemExit, match=r"(?s)1 of 4 samples.*line 3: data\.test has the same frame .*json, row 2"):
        main([*(argument.format(tmp_path / "run") for argument in command), *flags])
    assert not list(tmp_path.rglob("checkpoints"))


def test_shared_frames_are_accepted_only_if_allowed(train_path, tmp_path):
    def count_test_samples(**data):
        config = latentvla_jax.load_config("answer_only:smoke", {"data": {"train": train_path, **data}})
        return len(build_experiment(config).test)

    assert count_test_samples(test=train_path, allow_shared_frames=True) == 4
    assert count_test_samples(test=write_rows(tmp_path, [8, 9])) == 2


def test_held_out_index_compares_content(train_path, tmp_path):
    path = train_path.with_name("0000.png")
    sample, other = get_tiny_experiment().train[0], get_tiny_experiment().train[1]
    sample = dataclasses.replace(sample, images=[path], token="sandbox-0")
    Image.open(path).resize((160, 80)).save(tmp_path / "resized.jpg")
    index = HeldOutIndex([sample], 1)

    def is_rejected(**changes):
        try:
            index.check_sample(dataclasses.replace(sample, **{"token": "renamed"} | changes))
        except InputError:
            return True
        return False

    assert is_rejected(images=[path.read_bytes()], prompt="<image>Another prompt.")  # As in a record.
    assert is_rejected(images=[tmp_path / "resized.jpg"])
    assert is_rejected(task="surds/depth", prompt="<image>How far?", answer="Near.")
    assert not is_rejected(images=other.images)  # The same trajectory in another scene.
    assert not is_rejected(answer=other.answer)  # A placeholder image.
    assert not is_rejected(token="sandbox-1")


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("think_steps", r"stage1 trains the loss 'language'.*`think_steps`.*settings\.language_decoder=false"),
        ("future_image_tokens", r"pretrain trains the loss 'pretraining'.*`future_image_tokens`"),
    ],
)
def test_train_rejects_loss_without_labels(tmp_path, key, message):
    path = write_rows(tmp_path, range(2), lambda row: {"other" if name == key else name: row[name] for name in row})
    with pytest.raises(InputError, match=message):
        latentvla_jax.train(load_smoke_config(data__train=path), tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_label_check_accepts_one_labeled_sample_or_disabled_loss():
    experiment = get_tiny_experiment()
    unlabeled = [dataclasses.replace(experiment.train[0], reasoning="", future=lambda: "codes")] * 1000
    config, stages = build_smoke_stages(experiment)
    labels.check_stage_labels(config, dataclasses.replace(experiment, train=[*unlabeled, experiment.train[0]]), stages)
    experiment = dataclasses.replace(experiment, train=unlabeled)
    with pytest.raises(InputError, match="'language'"):
        labels.check_stage_labels(config, experiment, stages)
    config = load_smoke_config(stages__stage1__losses__language=0, stages__stage2__losses__language=0)
    labels.check_stage_labels(config, experiment)


def test_model_record_omits_components_whose_loss_has_weight_zero():
    experiment = get_tiny_experiment()
    _, stages = build_smoke_stages(experiment, stage_order="pretrain,stage1", stages__stage1__losses__visual=0)
    assert [stage["trained_components"] for stage in make_model_record(experiment.method, stages)["stages"]] == [
        ["vision", "visual_decoder"],
        ["language_decoder", "language_projection"],
    ]


def test_train_reports_loss_that_test_rows_cannot_validate(tmp_path, monkeypatch, caplog):
    def get_missing_labels(self, sample):
        return {"head": "`waypoints`"} if len(sample.token) > len("sandbox-99") else {}  # Only the test scenes.

    monkeypatch.setattr(LinearProcessor, "get_missing_labels", get_missing_labels)
    monkeypatch.setattr("latentvla_jax.training.run._evaluate_export", lambda *_: {})
    config = latentvla_jax.load_config(LINEAR_CONFIG, {"stage_order": "head", "validate_every": 3})
    assert latentvla_jax.train(config, tmp_path) == {"unvalidated_losses": {"head": {"head": "`waypoints`"}}}
    assert "cannot validate the loss 'head': none of the 2 validation rows of data.test has `waypoints`" in caplog.text
    assert [read_metrics(tmp_path)[-1][name] for name in ("validation_head", "validation_loss")] == [None, None]


def test_released_visual_decoder_rejects_fitted_codebook(tiny):
    with pytest.raises(InputError, match=r"visual_decoder .* trained with Emu3\.5's tokenizer, .* uses codebook:"):
        validate_run_config(load_smoke_config(init_from=tiny))


def test_visual_decoder_of_other_codebook_is_rejected_if_trained_and_otherwise_dropped(tiny_export, tmp_path):
    directory = shutil.copytree(tiny_export, tmp_path / "model")
    codebook = get_tiny_experiment().assets["frame_codebook"]
    (directory / ASSETS).write_bytes(serialize_assets({"frame_codebook": codebook[::-1]}))
    with pytest.raises(InputError, match="Stage pretrain would train the visual_decoder"):
        validate_run_config(load_smoke_config(init_from=directory))
    for init_from, expected in (directory, set()), (tiny_export, {"visual_decoder", "visual_projection"}):
        method = validate_run_config(load_smoke_config(init_from=init_from, stage_order="stage0")).experiment.method
        assert {name for name in find_loadable_components(method) if name.startswith("visual")} == expected


def test_label_check_rejects_test_records_of_other_tokenizer():
    experiment = get_tiny_experiment()
    test = InMemoryDataSource([experiment.test[0]])
    test.frame_tokenizer = "ibq:abc"
    with pytest.raises(InputError, match=r"data\.test use ibq:abc, but those of data\.train use codebook:"):
        labels.check_stage_labels(load_smoke_config(validate_every=5), dataclasses.replace(experiment, test=test))
    matches = [frame_codebooks.is_same_codebook("ibq:abc", other) for other in ("", "ibq:abc", "ibq:def")]
    np.testing.assert_array_equal(matches, [True, True, False])
