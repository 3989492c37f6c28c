"""Assets that are fitted before the first step are stored with the weights that were trained with them."""

import dataclasses

import numpy as np
from etils import epath

from latentvla_jax.methods.export import write_export
from latentvla_jax.training.config import load_config
from latentvla_jax.training.experiment import build_experiment
from latentvla_jax.training.workdir import read_stored_assets, write_run_record
from tests.fixtures.tiny_models import get_tiny_experiment, make_random_params


def test_motion_primitives_are_reused_on_resume_and_from_init_from(tmp_path):
    overrides = {"settings.trajectory_encoding": "motion", "settings.motion_primitives": "16"}
    config, workdir = load_config("answer_only:smoke", overrides), epath.Path(tmp_path)
    experiment = build_experiment(config)
    write_run_record(workdir, config, experiment.digests, experiment.assets)
    assert read_stored_assets(workdir) is None  # No checkpoint depends on the assets yet.
    write_export(workdir / "export", experiment.method, make_random_params(experiment.method), experiment.assets)
    primitives = experiment.assets["motion_primitives"]
    np.testing.assert_array_equal(read_stored_assets(workdir)["motion_primitives"], primitives)

    overrides["data.sandbox_scenes"] = "9"
    refitted, inherited = (
        build_experiment(load_config("answer_only:smoke", overrides | extra_overrides)).assets["motion_primitives"]
        for extra_overrides in ({}, {"init_from": str(workdir / "export")})
    )
    assert not np.array_equal(refitted, primitives)
    np.testing.assert_array_equal(inherited, primitives)


def test_run_record_deletes_assets_of_run_without_checkpoint(tmp_path):
    config, workdir = load_config("answer_only:smoke", {}), epath.Path(tmp_path)
    write_run_record(workdir, config, {}, {"frame_codebook": np.zeros(1)})
    write_run_record(workdir, config, {})
    (workdir / "export").mkdir()
    assert read_stored_assets(workdir) is None


def test_prompt_format_includes_view_count_only_if_all_samples_agree():
    method, one_view = get_tiny_experiment().method, get_tiny_experiment().train[0]
    two_views = dataclasses.replace(one_view, images=[*one_view.images] * 2, prompt=f"<image>{one_view.prompt}")
    question = dataclasses.replace(one_view, prompt="<image>Why?", task="motion_state")
    assert method.processor.infer_settings([question, two_views], {})["prompt_format"] == "sandbox:2"
    assert method.processor.infer_settings([two_views, one_view], {})["prompt_format"] == "sandbox"
