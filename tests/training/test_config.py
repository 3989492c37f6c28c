import re

import pytest

from latentvla_jax.training.config import load_config
from latentvla_jax.training.experiment import build_experiment
from latentvla_jax.training.stages import build_stages
from latentvla_jax.utils.errors import InputError
from tests.fixtures.tiny_models import load_smoke_config

AUXILIARY_PATHS = {
    f"{modality}_{component}/w" for modality in ("language", "visual") for component in ("decoder", "projection")
}
PATHS = {"vision/w", "decoder/w", "waypoint_head/w", *AUXILIARY_PATHS}
LOSSES = ("main", "language", "visual", "head", "pretraining")


@pytest.mark.parametrize("preset", ["navsim", "roadwork", "impromptu", "apr1"])
def test_onevl_presets_match_paper_recipe(preset):
    config = load_config(f"configs/onevl.py:{preset}", {"data.train": "rows.jsonl"})
    pretrain, stage0, stage1, stage2, head = build_stages(config, 103_288, PATHS, LOSSES)
    assert [len(s.steps) for s in (pretrain, stage0, stage1, stage2)] == [13_040, 3228, 1614, 8070]
    assert [s.batch_size for s in (pretrain, stage0, stage1, stage2)] == [256, 64, 64, 64]
    assert [float(s.schedule(100)) for s in (pretrain, stage0, stage1, stage2)] == pytest.approx(
        [1e-4, 4e-5, 1e-4, 1e-4]
    )
    assert (float(stage0.schedule(50)), float(stage0.schedule(3228))) == pytest.approx((2e-5, 0), abs=1e-10)
    assert pretrain.trainable == {"visual_decoder/w"}
    assert stage0.trainable == {"vision/w", "decoder/w"}
    assert stage1.trainable == AUXILIARY_PATHS
    assert stage2.trainable == PATHS - head.trainable == stage0.trainable | AUXILIARY_PATHS
    assert stage2.losses == {"main": 1.0, "language": 1.0, "visual": 0.1}


def test_stage_rejects_pattern_without_match():
    with pytest.raises(InputError, match="Did you mean 'decoder'"):
        build_stages(load_smoke_config(stages__stage0__train="vision,decodr"), 8, PATHS, LOSSES)


def test_string_overrides_are_parsed_as_type_of_key():
    config = load_smoke_config(
        mesh="2,-1,1", remat="True", stage_order="('stage0', head)", stages__head__learning_rate=1
    )
    assert (config.mesh, config.remat, config.stage_order) == ((2, -1, 1), True, ("stage0", "head"))
    assert config.stages.head.learning_rate == 1.0


@pytest.mark.parametrize(
    ("spec", "overrides", "message"),
    [
        ("onevl:navsin", {}, "Did you mean 'navsim'?"),
        ("onelv", {}, "Did you mean 'onevl'?"),
        ("onevl:navsim", {}, "--config.data.train"),
        ("onevl", {"batchsize": "4"}, "Did you mean 'batch_size'?"),
        ("onevl", {"batch_size": "many"}, "--config.batch_size=many"),
        ("onevl", {"batch_size": "0"}, "--config.batch_size=0 is invalid"),
        ("onevl", {"stages.head.learning_rate": "nan"}, "learning_rate=nan"),
        ("onevl", {"stage_order": "stage3"}, "Unknown stage 'stage3'"),
    ],
)
def test_config_error_names_key_and_value(spec, overrides, message):
    with pytest.raises(InputError, match=re.escape(message)):
        build_experiment(load_config(spec, overrides))
