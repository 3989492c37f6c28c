"""Initialization of one method from the export of another."""

import json
import logging
import shutil

import numpy as np
import pytest

from latentvla_jax import InputError
from latentvla_jax.methods.export import MANIFEST
from latentvla_jax.training import initialization
from latentvla_jax.training.config import load_config
from latentvla_jax.training.initialization import create_initial_params
from latentvla_jax.training.run import validate_run_config
from latentvla_jax.weights.model_directory import SAFETENSORS_INDEX_FILE, ModelDirectory


def validate_smoke_config(name, directory, **overrides):
    overrides = {key.replace("__", "."): str(value) for key, value in overrides.items()}
    return validate_run_config(load_config(f"{name}:smoke", {"init_from": str(directory), **overrides}))


@pytest.fixture
def info_log(caplog):
    caplog.set_level(logging.INFO, "latentvla_jax")
    return caplog


def test_init_from_loads_backbone_and_logs_unused_components(tiny_export, info_log):
    run_spec = validate_smoke_config("codi", tiny_export)
    assert "Not loading language_decoder, language_projection, visual_decoder, visual_projection, way" in info_log.text
    params = create_initial_params(run_spec.experiment.method, run_spec.config, run_spec.mesh, ())
    assert {path.partition("/")[0] for path in params} == {"vision", "decoder", "latent_projection"}
    stored = ModelDirectory(tiny_export).read_tensor("model.language_model.layers.1.mlp.up_proj.weight")
    np.testing.assert_array_equal(params["decoder/layers_1/mlp/up_proj/weight"], stored)


def test_init_from_skips_components_with_other_shapes_or_vocabulary(tiny_export, info_log):
    method = validate_smoke_config(
        "onevl", tiny_export, settings__trajectory_encoding="motion", settings__motion_primitives=4
    ).experiment.method
    assert set(method.component_names) - set(initialization.find_loadable_components(method)) == {
        "language_decoder",
        "visual_decoder",
    }
    assert "Not loading language_decoder, visual_decoder from" in info_log.text
    assert "waypoint_head" not in initialization.find_loadable_components(
        method.with_settings({"waypoint_shape": (20, 2)})
    )


def test_grpo_requires_export_with_same_answer_format(tiny_export):
    validate_smoke_config("onevl", tiny_export, stage_order="grpo", settings__visual_decoder=False)
    with pytest.raises(InputError, match=f"values in its {MANIFEST}"):
        validate_smoke_config("onevl", tiny_export, stage_order="grpo", settings__num_latent=1)
    with pytest.raises(InputError, match="Use the onevl config"):
        validate_smoke_config("answer_only", tiny_export, stage_order="grpo")


def test_init_from_without_manifest_rejects_unknown_tensors(tiny_export, tmp_path):
    directory = shutil.copytree(tiny_export, tmp_path / "released")
    (directory / MANIFEST).unlink()
    index = json.loads((directory / SAFETENSORS_INDEX_FILE).read_text())
    index["weight_map"]["adapter.weight"] = "model-00001.safetensors"
    (directory / SAFETENSORS_INDEX_FILE).write_text(json.dumps(index))
    with pytest.raises(InputError, match=r"unexpected tensors: adapter\.weight\.$"):
        validate_smoke_config("answer_only", directory)
