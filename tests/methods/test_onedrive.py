"""OneDrive's forward pass, and planning with it."""

import dataclasses
import functools
import json

import jax
import numpy as np
import pytest
from etils import epath
from flax.traverse_util import flatten_dict

from latentvla_jax import InputError, Planner
from latentvla_jax.cli.main import main
from latentvla_jax.data.batch import collate_examples
from latentvla_jax.data.data_source import InMemoryDataSource
from latentvla_jax.data.sandbox import write_test_set
from latentvla_jax.evaluation.nuscenes import read_boxes, read_lanes
from latentvla_jax.inference.result_writer import ResultWriter
from latentvla_jax.layers.remat import LayerStackConfig
from latentvla_jax.methods import Method, ModelInputs
from latentvla_jax.methods.export import write_export
from latentvla_jax.training.initialization import get_parameter_shapes
from latentvla_jax.training.stages import build_stages
from tests.fixtures.method_runner import encode_inputs, make_planner
from tests.fixtures.tiny_models import compute_relative_error, make_random_params
from tests.fixtures.tiny_onedrive import (
    get_driving_sequences,
    get_smoke_onedrive,
    make_onedrive_config,
    make_onedrive_experiment,
)

NO_QUERIES = {"detection_queries": 0, "lane_queries": 0, "planning": False, "memory_frames": 0}
TWO_MIXED_LAYERS = {"model__text__num_hidden_layers": 3, "settings__mixed_layers": 2}
CAMERA = get_driving_sequences()[0].cameras[0]
START_TIME = 1.7e9  # A Unix time, at which float32 cannot resolve the frames.


@functools.cache
def get_method(family="internvl", **overrides):
    if family == "internvl" and not overrides:
        return get_smoke_onedrive()
    config = make_onedrive_config(model__family=family, **overrides)
    if family != "internvl":
        del config.model.vision["image_size"]
    return make_onedrive_experiment(config).method


@pytest.fixture(scope="module")
def export_directory(tmp_path_factory):
    method, directory = get_method(), tmp_path_factory.mktemp("onedrive") / "export"
    params, chat = jax.tree.map(np.array, make_random_params(method)), method.processor.chat
    params["lanes"]["classify"]["net_2"]["bias"] += 4  # Raises some lanes above the score threshold.
    params["decoder"]["lm_head"]["weight"][[chat.end_of_turn_id, chat.get_special_token_id("endoftext")]] = (
        0  # Replies do not stop.
    )
    write_export(epath.Path(directory), method, params, method.assets)
    return directory


@pytest.fixture(scope="module")
def planner(export_directory):
    return Planner.from_pretrained(export_directory, draft_nodes=1)


@pytest.fixture
def run_infer(export_directory, planner, tmp_path, monkeypatch):
    """A function that runs `infer` on `tmp_path`'s test set with the already compiled `planner`, and returns rows."""
    monkeypatch.setattr(Planner, "from_pretrained", lambda *_, **__: planner)

    def run_command(output_name, *flags):
        paths = f"--model_path={export_directory}", f"--test_set_path={tmp_path}/test.jsonl"
        main(["infer", *paths, f"--output_path={tmp_path / output_name}", *flags])
        return json.loads((tmp_path / output_name).read_text())

    return run_command


def plan_sample(planner, sample, **options):
    return planner.plan(sample.images, sample.ego, cameras=sample.cameras, **options)


def plan_with_memory(planner, sample):
    return plan_sample(planner, sample, pose=sample.pose, time=START_TIME + sample.time).waypoints


@pytest.mark.parametrize("family", ["internvl", pytest.param("qwen3_vl", marks=pytest.mark.slow)])
def test_network_equals_backbone_without_queries_and_position_embedding(family):
    method = get_method(family).with_settings(NO_QUERIES)
    params, inputs = make_random_params(method), encode_inputs(method, get_driving_sequences()[:2], ["text"])

    @jax.jit
    def compute_hidden_states(params):
        features = method.encode_images(params, inputs.images)
        mixed = method.network.run_mixed_layers(params, inputs, features, with_text=True)
        backbone_output = Method.run_decoder(method, params, inputs, features)
        return method.network.run_remaining_layers(params, mixed).hidden, backbone_output.hidden

    assert compute_relative_error(*compute_hidden_states(params)) > 0.01
    params["position_codes"] = jax.device_put(jax.tree.map(np.zeros_like, params["position_codes"]))
    assert compute_relative_error(*compute_hidden_states(params)) < 1e-6


def test_plan_loads_only_mixed_layers(export_directory, planner):
    # The shared planner loads the remaining layers at its first question, so only its compiled functions are reused.
    new_planner = Planner.from_pretrained(export_directory)
    new_planner.generator = planner.generator
    plan_sample(new_planner, get_driving_sequences()[0])
    paths = flatten_dict(new_planner.params, sep="/")
    assert any("decoder/layers_0/" in path for path in paths)
    assert not any("decoder/layers_1/" in path or "lm_head" in path for path in paths)


def test_early_exit_matches_full_pass_for_any_question(planner):
    sample = get_driving_sequences()[0]
    early = plan_sample(planner, sample)
    questions = "Why?", "Turn left. " * 5
    first, second = (plan_sample(planner, sample, question=question, max_new_tokens=4) for question in questions)
    assert (early.text, early.waypoints.shape) == (None, (8, 3))
    assert first.log_probs != second.log_probs
    for name, array in early.perception.items():
        np.testing.assert_array_equal(first.perception[name], second.perception[name])
        np.testing.assert_allclose(first.perception[name], array, atol=1e-4)
    other_image = plan_sample(planner, dataclasses.replace(sample, images=get_driving_sequences()[1].images))
    assert np.abs(other_image.waypoints - early.waypoints).max() > 1e-3


def test_cached_reply_log_probs_match_training_loss(planner):
    """The cached keys have one head for each query head, and the reply's keys have fewer."""
    method, sample = planner.method, get_driving_sequences()[0]
    assert method.decoder.config.num_kv_heads < method.decoder.config.num_heads
    plan = plan_sample(planner, sample, question="Why?", max_new_tokens=4)
    tokens = plan.tokens["answer"]
    arrays = method.processor._encode_inputs(sample, "Why?", tokens, 1024)
    arrays |= {"response": np.array(tokens), "response_length": np.array(len(tokens))}
    inputs = ModelInputs.from_batch(collate_examples([arrays]))
    compute_loss = jax.jit(lambda params: method.compute_losses(params, inputs, ["text"])["text"])
    total, count = jax.device_get(compute_loss(planner.params))
    assert (count, -total) == (4, pytest.approx(sum(plan.log_probs), abs=1e-4))


def test_plan_latents_are_query_outputs_of_last_mixed_layer(planner):
    method, sample = planner.method, get_driving_sequences()[0]
    early = plan_sample(planner, sample, latents=True)
    full = plan_sample(planner, sample, latents=True, question="Why?", max_new_tokens=4)
    inputs = encode_inputs(method, [sample], ())

    @jax.jit
    def compute_group_states(params):
        features = method.encode_images(params, inputs.images)
        return method.network.run_mixed_layers(params, inputs, features, with_text=False).layer_outputs[-1].states

    states = jax.device_get(compute_group_states(planner.params))
    expected = np.concatenate([states[name][0] for name in ("detection_ffn", "lanes_ffn", "plan_ffn")])
    for plan in (early, full):
        assert plan.latents.shape == expected.shape
        assert compute_relative_error(plan.latents, expected) < 1e-4


def test_plan_rejects_latents_without_queries():
    with pytest.raises(InputError, match="cannot compute latent states"):
        plan_sample(make_planner(get_method().with_settings(NO_QUERIES), {}), get_driving_sequences()[0], latents=True)


def test_planner_keeps_memory_until_reset(planner):
    first, second, third = get_driving_sequences()[:3]
    without_memory = plan_sample(planner, second).waypoints
    plan_with_memory(planner, first)
    saved_memory, after_first = planner.memory, plan_with_memory(planner, second)
    assert np.abs(after_first - without_memory).max() > 1e-3
    planner.memory = saved_memory
    np.testing.assert_array_equal(plan_with_memory(planner, second), after_first)
    planner.memory = saved_memory
    planner.reset()
    np.testing.assert_array_equal(plan_with_memory(planner, second), without_memory)
    for previous in (third, dataclasses.replace(first, time=-2.0)):  # The time decreases, or the gap is too long.
        plan_with_memory(planner, previous)
        np.testing.assert_array_equal(plan_with_memory(planner, second), without_memory)


def test_question_about_frame_changes_no_plan(planner):
    planner.reset()
    expected = [plan_with_memory(planner, sample) for sample in get_driving_sequences()[:3]]
    planner.reset()
    for sample, waypoints in zip(get_driving_sequences()[:3], expected, strict=True):
        np.testing.assert_allclose(plan_with_memory(planner, sample), waypoints, atol=1e-4)
        plan_sample(planner, get_driving_sequences()[5])  # Without a pose and a time, this frame is in no sequence.
        frame_metadata = {"pose": sample.pose, "time": START_TIME + sample.time}
        plan = plan_sample(planner, sample, question="Why?", max_new_tokens=4, **frame_metadata)
        np.testing.assert_allclose(plan.waypoints, waypoints, atol=1e-4)


def test_prepare_accepts_single_camera_without_list(planner):
    sample = get_driving_sequences()[0]
    single, listed = (planner.prepare(sample.images[0], sample.ego, cameras=cameras) for cameras in (CAMERA, [CAMERA]))
    np.testing.assert_array_equal(single.arrays["camera_rays"], listed.arrays["camera_rays"])


@pytest.mark.parametrize(("time_scale", "expects_warning"), [(1, False), (0, True), (1e6, True)])
def test_check_sequences_warns_if_times_prevent_memory(caplog, time_scale, expects_warning):
    scaled = [dataclasses.replace(sample, time=time_scale * sample.time) for sample in get_driving_sequences()]
    samples = InMemoryDataSource(scaled, get_driving_sequences().drives)
    processor = get_method().processor
    processor.check_sequences(samples, samples.drives)
    processor.compute_assets(processor.settings, samples)
    assert caplog.text.count("get no memory") == 2 * expects_warning


def test_model_trained_with_can_bus_requires_it_at_inference(export_directory):
    sources, sample = ("detection", "lanes", "reasoning", "can_bus"), get_driving_sequences()[0]
    planner = Planner.from_pretrained(export_directory, sources=sources, preload=False)
    method = planner.method
    for process_sample in (planner.prepare_sample, method.make_validator()):
        with pytest.raises(InputError, match="trained with CAN bus values"):
            process_sample(sample)
    assert "`can_bus` is missing" in method.make_validator(method.loss_names)(sample).warnings.values()
    request = planner.prepare(sample.images, sample.ego, cameras=CAMERA, can_bus=np.arange(13))
    assert request.arrays["status"][1:].tolist() == list(range(13))


def test_infer_selects_reply_or_plan_for_each_row(planner, run_infer, tmp_path):
    first, second, third = get_driving_sequences()[:3]
    question = dataclasses.replace(second, task="drivelm/planning", prompt="<image> is the front view. Why?")
    write_test_set([first, second, question, third], epath.Path(tmp_path))
    rows = run_infer("out.json", "--max_new_tokens=4")
    assert [bool(row["output_text"]) for row in rows] == [False, False, True, False]
    reply = rows.pop(2)
    assert reply["waypoints"] is None and reply["boxes"] and not reply.keys() & {"float_pred", "attention"}
    planner.reset()
    expected = [plan_with_memory(planner, sample) for sample in (first, second, third)]
    np.testing.assert_allclose([row["waypoints"] for row in rows], expected, atol=1e-5)


@pytest.mark.parametrize("family", ["internvl", "qwen3_vl", "qwen2_5_vl"])
def test_paper_stages_support_every_backbone_with_and_without_lora(family):
    method = get_method(family)
    for rank in (0, 2):
        config = make_onedrive_config("nuscenes", lora__rank=rank, lora__targets="layers_1/.*/q_proj$")
        shapes = get_parameter_shapes(method, config)
        first, second, _ = build_stages(config, 64, shapes, method.loss_names, method.disabled_names)
        assert any(path.startswith("vision/") for path in first.trainable)
        assert {path.partition("/")[0] for path in second.trainable} == {"plan", "plan_ffn", *["decoder"][:rank]}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"cameras": ()}, "needs `cameras`"),
        ({"images": get_driving_sequences()[0].images * 2, "cameras": CAMERA}, "1 `cameras` for 2 image"),
        ({"images": get_driving_sequences()[0].images * 2, "cameras": [CAMERA] * 2}, "takes 1 image"),
        ({"cameras": CAMERA.to_json()}, "should be a latentvla_jax.Camera"),
        ({"cameras": dataclasses.replace(CAMERA, rotation=np.eye(4))}, "`rotation`.* 3x3"),
        ({"cameras": dataclasses.replace(CAMERA, intrinsics=np.zeros((3, 3)))}, "focal"),
        ({"cameras": dataclasses.replace(CAMERA, position=np.full(3, np.nan))}, "`position`"),
        ({"pose": get_driving_sequences()[0].pose.T, "time": 0}, "last column"),
        ({"pose": np.diag([1, -1, 1, 1]), "time": 0}, "be a rotation"),
        ({"can_bus": np.zeros(18)}, "`can_bus`"),
        ({"pose": np.eye(4)}, "both pose and time"),
        ({"pose": np.eye(3), "time": 0}, "4 x 4"),
        ({"pose": np.eye(4), "time": float("nan")}, "`time`"),
        ({"ego": None, "prompt": "Drive."}, "motion"),
        ({"answer_prefix": "["}, "not accept an answer_prefix"),
    ],
)
def test_plan_names_invalid_argument(planner, arguments, message):
    sample = get_driving_sequences()[0]
    with pytest.raises(InputError, match=message):
        planner.plan(**{"images": sample.images, "ego": sample.ego, "cameras": sample.cameras} | arguments)


def test_infer_follows_sequences_and_resumes_to_same_rows(planner, run_infer, tmp_path, monkeypatch):
    order = [2, 4, 0, 3, 1]
    write_test_set([get_driving_sequences()[index] for index in order], epath.Path(tmp_path))
    with open(tmp_path / "test.jsonl", "a") as file:
        file.write('{"truncated')

    def infer_valid_rows(output_name):
        *rows, invalid_row = run_infer(output_name)
        assert "line 6" in invalid_row["error"]
        return [{key: row[key] for key in ("waypoints", "boxes", "lanes", "fingerprint")} for row in rows]

    rows, expected = infer_valid_rows("complete.json"), []
    for sample in get_driving_sequences()[:5]:
        if not sample.time:
            planner.reset()
        expected.append(plan_with_memory(planner, sample))
    np.testing.assert_allclose([row["waypoints"] for row in rows], np.array(expected)[order], atol=1e-5)
    assert len(read_boxes(rows[0]).boxes) == 28
    assert read_lanes(rows[0])[0][0].shape == (11, 3)

    add_row, added_rows = ResultWriter.add_row, []

    def interrupt_after_two_rows(self, row):
        add_row(self, row)
        added_rows.append(row)
        if len(added_rows) == 2:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="130"):
        patch.setattr(ResultWriter, "add_row", interrupt_after_two_rows)
        infer_valid_rows("resumed.json")
    assert infer_valid_rows("resumed.json") == rows

    # Replacing the image of a sequence's second frame changes the rows of that frame and of the next.
    (tmp_path / "0004.png").write_bytes((tmp_path / "0001.png").read_bytes())
    pairs = zip(infer_valid_rows("complete.json"), rows, strict=True)
    assert [new["waypoints"] != old["waypoints"] for new, old in pairs] == [True, False, False, False, True]


@pytest.mark.slow
@pytest.mark.parametrize("family", ["internvl", "qwen3_vl"])
def test_scan_with_remat_keeps_gradients(family):
    method = get_method(family, **TWO_MIXED_LAYERS)
    params, inputs = make_random_params(method), encode_inputs(method, get_driving_sequences()[:2], method.loss_names)

    def compute_gradients(method):
        def compute_total_loss(params):
            return sum(total for total, _ in method.compute_losses(params, inputs, method.loss_names).values())

        return flatten_dict(jax.device_get(jax.jit(jax.grad(compute_total_loss))(params)))

    unrolled = compute_gradients(method)
    scanned = compute_gradients(method.with_stack_config(LayerStackConfig("full", scan_layers=True)))
    assert {path[0] for path, grad in unrolled.items() if grad.any()} == set(method.component_names)
    max_gradient = max(np.abs(grad).max() for grad in unrolled.values())
    assert max(np.abs(scanned[path] - grad).max() for path, grad in unrolled.items()) < 1e-4 * max_gradient


@pytest.mark.slow
def test_query_group_attends_only_to_earlier_groups():
    """The detection and lane queries also attend to each other, but never to the planning queries."""
    method = get_method("internvl", **TWO_MIXED_LAYERS)
    params, inputs = make_random_params(method), encode_inputs(method, get_driving_sequences()[:1], ())

    @jax.jit
    def predict_perception(params):
        return method.prefill(params, inputs, method.encode_images(params, inputs.images))[1].perception

    def find_affected_outputs(component_name):
        scaled = jax.tree.map(lambda leaf: 1.5 * np.asarray(leaf), params[component_name])
        before, after = jax.device_get([predict_perception(p) for p in (params, params | {component_name: scaled})])
        return {name for name in ("boxes", "lanes", "waypoints") if (before[name] != after[name]).any()}

    assert find_affected_outputs("plan_ffn") == {"waypoints"}
    assert (
        find_affected_outputs("lanes_ffn") == find_affected_outputs("detection_ffn") == {"boxes", "lanes", "waypoints"}
    )
