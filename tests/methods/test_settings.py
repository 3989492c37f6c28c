"""Validation and serialization of every method's settings."""

import dataclasses
import json

import pytest

from latentvla_jax.methods import METHODS
from latentvla_jax.utils.errors import InputError


@pytest.mark.parametrize("method_class", METHODS.values())
def test_make_settings_rejects_wrong_type_in_every_field(method_class):
    for field in dataclasses.fields(method_class.settings_class):
        with pytest.raises(InputError, match=f"^{field.name}=.* is invalid"):
            method_class.make_settings({field.name: 1 if field.type in (str, str | None) else "false"})


@pytest.mark.parametrize("method_class", METHODS.values())
def test_settings_keep_value_and_hash_after_json_round_trip(method_class):
    settings = method_class.make_settings({"phrases": ("Slow down.",), "frame_size": (64, 32)})
    assert {method_class.make_settings(json.loads(json.dumps(dataclasses.asdict(settings))))} == {settings}


@pytest.mark.parametrize(
    ("method_name", "name", "value"),
    [
        ("answer_only", "max_pixels", 0),
        ("onevl", "max_length", -1),
        ("onevl", "num_latent", 2.5),
        ("onevl", "num_latent_vis", 257),
        ("onevl", "waypoint_shape", (8,)),
        ("onevl", "future_grid", (2, 0, 4)),
        ("coconut", "replaced_steps", -1),
        ("coconut", "num_latent", 65),
        ("sim_cot", "think", True),
        ("last_vla", "geometry_shape", (4, 4)),
        ("last_vla", "image_mask_rate", float("nan")),
        ("lecdrive", "depth_shape", (0, 4)),
        ("lecdrive", "tap_layers", (4.5,)),
        ("onedrive", "min_pixels", 0),
    ],
)
def test_make_settings_names_out_of_range_setting(method_name, name, value):
    with pytest.raises(InputError, match=name):
        METHODS[method_name].make_settings({name: value})
