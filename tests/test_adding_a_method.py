"""Runs docs/adding-a-method.md as it is written, and tests the validation in `register`."""

import json
import pathlib
import re
import shlex
import sys

import flax.linen as nn
import jax
import numpy as np
import pytest

from latentvla_jax import EgoState, InputError, Planner, methods
from latentvla_jax.cli.main import main
from latentvla_jax.utils.parallel import map_in_processes

TUTORIAL = (pathlib.Path(__file__).parents[1] / "docs" / "adding-a-method.md").read_text()
TUTORIAL_FILES = dict(re.findall(r"^`(\w+\.py)`:\n\n```python\n(.*?)```", TUTORIAL, re.S | re.M))


@pytest.fixture
def plugin_directory(tmp_path, monkeypatch):
    for name, code in TUTORIAL_FILES.items():
        (tmp_path / name).write_text(code)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield tmp_path
    methods.METHODS.pop("flow", None)
    sys.modules.pop("flow", None)


def test_tutorial_trains_and_plans_with_its_head_in_under_100_lines(plugin_directory, capsys, monkeypatch):
    devices = jax.local_devices()[:1]  # Every further device would compile the same functions again.
    for name in ("devices", "local_devices"):
        monkeypatch.setattr(jax, name, lambda *_, **__: devices)
    for name in ("device_count", "local_device_count"):
        monkeypatch.setattr(jax, name, lambda *_, **__: 1)
    assert len(TUTORIAL_FILES) == 2 and sum(code.count("\n") for code in TUTORIAL_FILES.values()) < 100
    assert re.findall(r"^from latentvla_jax.*|^import latentvla_jax.*", TUTORIAL_FILES["flow.py"], re.M) == [
        "from latentvla_jax import methods"
    ]
    for command in re.search(r"```bash\n(.*?)```", TUTORIAL, re.S)[1].replace("\\\n", "").splitlines():
        capsys.readouterr()
        main(shlex.split(command)[1:])
    assert json.loads(capsys.readouterr().out)["failed"] == 0
    steps = [json.loads(line) for line in (plugin_directory / "runs/flow/metrics.jsonl").read_text().splitlines()]
    assert steps[-1]["loss"] < steps[0]["loss"]
    for row in json.loads((plugin_directory / "runs/flow/results.json").read_text()):
        assert row["output_text"] == ""
        assert row["waypoints"] == row["proposals"][np.argmax(row["proposal_scores"])]

    exec(re.findall(r"```python\n(.*?)```", TUTORIAL, re.S)[-1], variables := {})
    planner, plan = variables["planner"], variables["plan"]
    assert plan.text is None and plan.proposals.shape == (8, 8, 3) and np.isfinite(plan.proposals).all()
    np.testing.assert_array_equal(plan.waypoints, plan.proposals[plan.proposal_scores.argmax()])
    scene = "runs/flow/test/0000.png", EgoState(velocity=(4.2, 0.0))
    with_text = planner.plan(*scene, seed=1, answer=True, max_new_tokens=1)
    assert with_text.text is not None
    np.testing.assert_array_equal(with_text.waypoints, plan.waypoints)
    assert np.abs(planner.plan(*scene, seed=2).proposals - plan.proposals).max() > 1
    method = planner.method
    assert list(map_in_processes(method.processor.get_response_prefix, [method.settings], 1)) == ["<|latent|>" * 2]

    del methods.METHODS["flow"]
    with pytest.raises(InputError, match=r"Unknown method 'flow'.*--plugin"):
        Planner.from_pretrained("runs/flow/export")


ANSWER_OUTPUTS = methods.Method.outputs


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"name": "onevl"}, "name='onevl' is already used by OneVL"),
        ({"processor_class": dict}, "processor_class must be a subclass of Processor"),
        ({"settings_class": None}, "settings_class must be a subclass of MethodSettings"),
        ({"outputs": ANSWER_OUTPUTS | {"haed": ()}}, "'haed'. Did you mean 'head'"),
        ({"outputs": {"head": ()}}, r"outputs\['answer'\]"),
        ({"plan_output": "head"}, "plan_output='head'"),
        ({"outputs": ANSWER_OUTPUTS | {"head": ("mlp",)}}, "'mlp', which has no entry in Mine.tensor_prefixes"),
        ({"loss_components": {"extra": "decoder"}}, "loss_components 'extra'"),
        ({"outputs": ANSWER_OUTPUTS | {"head": ()}}, "Mine must define predict_waypoints.*the output 'head'"),
        (
            {"outputs": ANSWER_OUTPUTS | {"perception": ()}, "predict_perception": print},
            "Processor must define score_perception and draw_perception",
        ),
        ({"init_memory": print}, "must define compute_losses_and_memory and get_next_memory.*SupportsMemory"),
    ],
)
def test_register_rejects_invalid_declarations(attributes, message):
    with pytest.raises(InputError, match=message):
        methods.register(type("Mine", (methods.Method,), {"name": "mine"} | attributes))
    assert "mine" not in methods.METHODS


def test_register_rejects_inherited_protocol_without_implementation():
    with pytest.raises(InputError, match="must define predict_waypoints"):
        methods.register(type("Mine", (methods.Method, methods.SupportsTrajectoryHead), {"name": "mine"}))


def test_component_rejects_module_with_batch_statistics():
    component = methods.Component(nn.BatchNorm(use_running_average=True), (np.zeros((1, 2)),))
    with pytest.raises(InputError, match=r"BatchNorm.*batch_stats"):
        component.init(jax.random.key(0))


@pytest.mark.parametrize(("name", "message"), [("absent.py", "should be a Python module"), ("json.py", "Rename")])
def test_plugin_flag_rejects_missing_or_shadowed_module(plugin_directory, name, message):
    (plugin_directory / "json.py").touch()
    with pytest.raises(SystemExit, match=message):
        main(["export", f"--plugin={name}"])
