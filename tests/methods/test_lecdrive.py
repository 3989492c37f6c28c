"""LECDrive's heads and losses against PyTorch, and the method from samples to plans."""

import dataclasses
import functools
import json
import pathlib
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import transformers
from etils import epath
from PIL import Image
from torch.nn import functional

from latentvla_jax import InputError, Planner
from latentvla_jax.cli.main import main
from latentvla_jax.data import sandbox
from latentvla_jax.data.readers.questions import read_drivelm
from latentvla_jax.data.row_validation import validate_dataset
from latentvla_jax.data.teachers import TEACHER_CLASSES
from latentvla_jax.inference.outputs import OutputOptions
from latentvla_jax.layers.remat import LayerStackConfig
from latentvla_jax.methods.export import write_export
from latentvla_jax.methods.lecdrive.experts import EXPERT_GRID, EXPERT_TOKENS, make_expert_head, scale_layer_indices
from latentvla_jax.methods.lecdrive.method import HEAD_NAMES, LECDrive
from latentvla_jax.methods.lecdrive.perception_report import score_dense_predictions
from latentvla_jax.methods.lecdrive.processor import LECDriveProcessor
from latentvla_jax.tokenization.trajectory import parse_waypoints
from latentvla_jax.training.aot_compile import make_synthetic_sample
from latentvla_jax.training.config import load_config
from latentvla_jax.training.experiment import Experiment, build_experiment
from latentvla_jax.training.initialization import get_parameter_shapes
from latentvla_jax.training.trainer import build_experiment_stages
from tests.fixtures.method_runner import encode_inputs, get_param_shapes, make_planner
from tests.fixtures.tiny_models import compute_relative_error, make_random_params


@pytest.fixture(scope="module", autouse=True)
def cached_codebook():
    """Fits the codebook once, because that is most of the time that `build_experiment` takes."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sandbox, "fit_sandbox_codebook", functools.cache(sandbox.fit_sandbox_codebook))
        yield


def make_config(method_name="lecdrive", **overrides):
    overrides = {"data__sandbox_scenes": 4, "model__text__num_hidden_layers": 3} | overrides
    return load_config(f"{method_name}:smoke", {key.replace("__", "."): str(value) for key, value in overrides.items()})


@pytest.fixture(scope="module")
def experiment():
    return build_experiment(make_config())


@pytest.fixture(scope="module")
def method(experiment):
    return experiment.method


@pytest.fixture(scope="module")
def samples(experiment):
    return [experiment.train[index] for index in range(3)]


@pytest.fixture(scope="module")
def params(method):
    return make_random_params(method)


@pytest.fixture(scope="module")
def export_directory(method, params, tmp_path_factory):
    directory = tmp_path_factory.mktemp("lecdrive")
    write_export(epath.Path(directory), method, params, method.assets)
    return directory


@pytest.fixture(scope="module")
def planner(export_directory):
    return Planner.from_pretrained(export_directory, draft_nodes=1)


@pytest.fixture(scope="module")
def training_outputs(method, params, samples):
    """The first sample's tokens, the decoder's hidden states for them, and its "features" loss."""
    inputs = encode_inputs(method, samples[:1], ("features",))

    @jax.jit
    def run_model(params):
        hidden = method.run_decoder(params, inputs, method.encode_images(params, inputs.images)).hidden
        return hidden[0], method.compute_losses(params, inputs, ("features",))["features"]

    return inputs.tokens[0], *jax.device_get(run_model(params))


def run_torch_head(params, shuffle_factors, shape, states):
    """Returns the head's output with the channels first, as in the paper."""
    layers = jax.tree.map(lambda leaf: torch.tensor(np.asarray(leaf)), params)

    def apply_pointwise(x, layer):
        return functional.conv2d(x, layer["weight"][..., None, None], layer["bias"])

    x = functional.pixel_shuffle(states.permute(0, 3, 1, 2), shuffle_factors[0])
    for index, factor in enumerate(shuffle_factors[1:]):
        x = functional.pixel_shuffle(apply_pointwise(x, layers[f"widen_{index}"]), factor)
    if "conv" not in layers:
        return functional.interpolate(apply_pointwise(x, layers["out"]), shape[:2], mode="bilinear")
    x = functional.interpolate(x, shape[:2], mode="bilinear")
    x = functional.conv2d(x, layers["conv"]["weight"], layers["conv"]["bias"], padding=1).relu()
    return apply_pointwise(x, layers["out"])


@pytest.mark.parametrize(("expert", "shape"), [("features", (9, 19, 5)), ("classes", (19, 37)), ("depth", (7, 33))])
def test_expert_head_matches_torch(expert, shape):
    head = make_expert_head(expert, 64, 3, EXPERT_GRID, shape)
    assert head.shuffle_factors[:2] == (2, 2)
    rng = np.random.default_rng(0)
    states = rng.normal(size=(2, *EXPERT_GRID, 192)).astype(np.float32)
    shapes = jax.eval_shape(lambda: head.init(jax.random.key(0), states))["params"]
    params = jax.tree.map(lambda leaf: rng.normal(0, 0.2, leaf.shape).astype(np.float32), shapes)
    expected = run_torch_head(params, head.shuffle_factors, shape, torch.tensor(states)).permute(0, 2, 3, 1)
    assert compute_relative_error(jax.jit(head.apply)({"params": params}, states), expected) < 1e-5


def test_full_size_heads_match_paper():
    def get_architecture(expert, target_shape):
        head = make_expert_head(expert, 3584, 4, EXPERT_GRID, target_shape)
        layers = jax.eval_shape(lambda: head.init(jax.random.key(0), jnp.zeros((1, 1, 1, 4 * 3584))))["params"]
        return head.shuffle_factors, {name: layer["weight"].shape for name, layer in layers.items()}

    assert get_architecture("features", (35, 70, 1280)) == ((8, 2), {"widen_0": (896, 224), "out": (1280, 224)})
    body = {"widen_0": (3584, 224), "widen_1": (3584, 224), "conv": (224, 224, 3, 3)}
    assert get_architecture("depth", (560, 1120)) == ((8, 4, 4), body | {"out": (1, 224)})
    assert get_architecture("classes", (560, 1120)) == ((8, 4, 4), body | {"out": (7, 224)})
    assert get_architecture("depth", (140, 280))[0] == (8, 2, 4)
    assert scale_layer_indices((4, 10, 18, 28), 28) == [4, 10, 18, 28]
    assert scale_layer_indices((4, 10, 18, 28), 3) == [1, 2, 2, 3]


@pytest.mark.parametrize(
    ("settings", "remat"),
    [
        pytest.param({}, None, id="default"),
        pytest.param({"experts": ("depth", "classes"), "tap_layers": (28,)}, "full", id="reordered with remat"),
        pytest.param({"heads_on_images": True}, None, id="heads on images", marks=pytest.mark.slow),
    ],
)
def test_expert_losses_match_transformers_per_sample(method, samples, settings, remat, tmp_path):
    method = method.with_settings(settings)
    method = method.with_stack_config(LayerStackConfig(remat)) if remat else method
    first, second, held_out = samples
    teachers = {name: first.teachers[name][1:].copy() for name in HEAD_NAMES}
    teachers["depth"][0, -1, :3] = 0.0, 60.0, 60.5
    one_view = dataclasses.replace(first, images=first.images[1:], prompt=first.prompt[7:], teachers=teachers)
    samples = [one_view, second, dataclasses.replace(held_out, teachers={})]
    params, inputs = make_random_params(method), encode_inputs(method, samples)
    write_export(epath.Path(tmp_path), method, {name: params[name] for name in ("vision", "decoder")}, method.assets)
    model = transformers.Qwen2_5_VLForConditionalGeneration.from_pretrained(tmp_path).model.language_model

    @jax.jit
    def run_model(params, inputs):
        losses = method.compute_losses(params, inputs, method.available_losses)
        return losses, method.encode_images(params, inputs.images).tokens

    losses, image_tokens = jax.device_get(run_model(params, inputs))

    predictions = {name: [] for name in method.settings.experts}
    for index, length in enumerate(inputs.length[:2]):
        tokens, is_image = torch.tensor(inputs.tokens[index, :length]), torch.tensor(inputs.is_image[index, :length])
        with torch.no_grad():
            x = model.embed_tokens(tokens)
            x[is_image] = torch.tensor(image_tokens[index, : int(is_image.sum())])
            positions = torch.tensor(inputs.positions[index, :length].T[:, None])
            layers = model(inputs_embeds=x[None], position_ids=positions, output_hidden_states=True).hidden_states
        states = torch.cat([layers[layer][0] for layer in ([3] if "tap_layers" in settings else [1, 2, 2, 3])], -1)
        for name, outputs in predictions.items():
            is_expert = tokens == method.processor.chat.tokenizer.token_to_id(EXPERT_TOKENS[name])
            grid = states[is_image if "heads_on_images" in settings else is_expert].reshape(index + 1, 2, 4, -1)
            head = method.get_component(HEAD_NAMES[name]).module
            outputs.append(run_torch_head(params[HEAD_NAMES[name]], head.shuffle_factors, head.shape, grid))
    for name, outputs in predictions.items():
        predicted = torch.cat(outputs)
        target = torch.tensor(np.concatenate([sample.teachers[name] for sample in samples[:2]]))
        if name == "features":
            expected = functional.mse_loss(predicted.permute(0, 2, 3, 1), target)
        elif name == "classes":
            expected = functional.cross_entropy(predicted, target.long(), weight=torch.tensor([0.2] + [1.0] * 6))
        else:
            is_valid = (target > 0) & (target <= 60)
            expected = functional.smooth_l1_loss(predicted[:, 0][is_valid], target[is_valid])
        assert losses[name][0] / losses[name][1] == pytest.approx(expected.item(), rel=1e-4)
    assert losses.keys() == {"main", *predictions}


@pytest.mark.parametrize(
    "experts", [("features", "classes", "depth"), ("classes", "features", "depth"), ("depth",), ()]
)
def test_expert_tokens_follow_each_view(method, samples, experts):
    method, sample = method.with_settings({"experts": experts}), samples[0]
    texts = {"features": "<DINO_TOKEN>" * 8, "depth": "<DEPTH_TOKEN>" * 8}
    texts["classes"] = "vehicle, pedestrian, traffic sign, traffic light, road marking, road edge:" + "<SAM_TOKEN>" * 8
    view = "<|vision_start|>" + "<|image_pad|>" * 8 + "<|vision_end|>" + "".join(texts[name] for name in experts)
    processor = method.processor
    for arrays in (processor.encode_example(sample, ("main",)), processor.encode_prompt(sample).arrays):
        text = processor.chat.tokenizer.decode(arrays["tokens"][: arrays["length"]], skip_special_tokens=False)
        assert f"user\n{view}{view}Command:" in text
    config = make_config()
    (stage,) = build_experiment_stages(
        config, Experiment(method, [sample], (), {}, {}), get_parameter_shapes(method, config)
    )
    assert stage.losses.keys() == {"main", *experts} and ("perception" in method.available_outputs) == bool(experts)


def test_documented_ablations_are_distinct_models(method, samples):
    page = (pathlib.Path(__file__).parents[2] / "docs" / "lecdrive.md").read_text()
    rows, signatures = re.findall(r"^\|[^|]+\|([^|]*)\| \d\d\.\d\d \|$", page, re.MULTILINE), set()
    for row in rows:
        overrides = {f"settings__{key}": value for key, value in re.findall(r"`(\w+)=([^`]*)`", row)}
        variant = method.with_settings(make_config(**overrides).settings.to_dict())
        tokens = variant.processor.encode_example(samples[0], variant.available_losses)["tokens"]
        sizes = tuple(
            variant.get_component(HEAD_NAMES[expert]).module.hidden_size for expert in variant.settings.experts
        )
        signatures.add((variant.processor.chat.tokenizer.decode(tokens, skip_special_tokens=False), sizes))
    assert len(signatures) == len(rows) == 11


def test_plan_loads_heads_only_for_perception_which_matches_training(method, samples, planner, training_outputs):
    sample = samples[0]
    request = planner.prepare(sample.images, sample.ego)
    assert request.prompt == sample.prompt
    assert planner.run_requests([request], OutputOptions(answer=False))[0].perception is None
    assert planner.params.keys() == {"vision", "decoder"}
    perception = planner.plan(sample.images, sample.ego, answer=False, perception=True).perception
    expected_shapes = {name: sample.teachers[name].shape for name in HEAD_NAMES}
    assert {name: array.shape for name, array in perception.items()} == expected_shapes
    _, _, (total, weight) = training_outputs
    squared_error = np.square(perception["features"] - sample.teachers["features"]).mean()
    assert squared_error == pytest.approx(total / weight, rel=1e-4)
    with_teachers = method.processor.draw_perception(perception, sample)
    without_teachers = method.processor.draw_perception(perception, dataclasses.replace(sample, teachers={}))
    assert [image.shape for image in with_teachers.values()] == [(64, 256, 3), (16, 32, 3), (32, 64, 3), (32, 64, 3)]
    assert without_teachers["depth"].shape == (16, 64, 3)
    assert {image.dtype for image in with_teachers.values()} == {np.dtype("uint8")}
    with pytest.raises(InputError, match="takes 2 image"):
        planner.plan(sample.images[0], sample.ego)


def test_plan_latents_are_hidden_states_of_expert_tokens(method, samples, planner, training_outputs):
    plan = planner.plan(samples[0].images, samples[0].ego, answer=False, latents=True)
    tokens, hidden, _ = training_outputs
    expected = hidden[np.isin(tokens, [method.backbone.tokenizer.token_to_id(text) for text in EXPERT_TOKENS.values()])]
    assert plan.latents.shape == expected.shape == (2 * 3 * 8, hidden.shape[-1])  # Views x experts x tokens.
    assert compute_relative_error(plan.latents, expected) < 1e-5


@pytest.mark.parametrize("settings", [{"experts": ()}, {"heads_on_images": True}], ids=str)
def test_model_without_expert_tokens_prefills_but_rejects_latents(method, params, samples, settings):
    method = method.with_settings(settings)
    inputs = encode_inputs(method, samples[:1], ())
    _, latents = jax.eval_shape(lambda: method.prefill(params, inputs, method.encode_images(params, inputs.images)))
    assert not latents.states.size
    with pytest.raises(InputError, match="cannot compute latent states"):
        make_planner(method, {}).plan(samples[0].images, samples[0].ego, latents=True)


def test_score_dense_predictions_matches_numpy_reference(samples):
    targets = {name: np.stack([sample.teachers[name] for sample in samples]) for name in HEAD_NAMES}
    predictions = {name: np.roll(array, 1, axis=0) for name, array in targets.items()}
    perceptions = ({name: array[index] for name, array in predictions.items()} for index in range(3))
    scores = score_dense_predictions(perceptions, samples)
    depth = np.ma.masked_where((targets["depth"] <= 0) | (targets["depth"] > 60), targets["depth"].astype(float))
    for name, target in (("depth", depth), ("features", targets["features"].astype(float))):
        constant = target.mean() if name == "depth" else target.mean((0, 1, 2, 3))
        by_suffix = {"": predictions[name], "_constant": constant, "_pixel_constant": target.mean(0)}
        for suffix, predicted in by_suffix.items():
            assert scores[f"{name}_rmse{suffix}"] == pytest.approx(np.sqrt(((target - predicted) ** 2).mean()))
    target = targets["classes"]
    by_suffix = {
        "": predictions["classes"],
        "_constant": np.bincount(target.flat).argmax(),
        "_pixel_constant": (target[..., None] == np.arange(len(TEACHER_CLASSES))).sum(0).argmax(-1),
    }
    for suffix, predicted in by_suffix.items():
        masks = [(target == label, predicted == label) for label in np.unique(target)]
        ious = [(is_true & is_predicted).sum() / (is_true | is_predicted).sum() for is_true, is_predicted in masks]
        assert scores[f"classes_accuracy{suffix}"] == pytest.approx((target == predicted).mean())
        assert scores[f"classes_miou{suffix}"] == pytest.approx(np.mean(ious))
    no_teachers = dataclasses.replace(samples[0], teachers={})
    assert score_dense_predictions([{"depth": predictions["depth"][0]}], [no_teachers]) == {}


def test_validation_requires_teachers_only_for_training_samples(method, samples):
    depth_only = [dataclasses.replace(sample, teachers={"depth": sample.teachers["depth"]}) for sample in samples]
    with pytest.raises(InputError, match=r"scene 2: .*'features'.*losses.features to 0"):
        validate_dataset([*samples[:2], depth_only[2]], method.make_validator(method.loss_names), None, 1)
    depth_method = method.with_settings({"experts": ("depth",)})
    assert depth_method.make_validator(method.loss_names)(depth_only[0]).arrays["depth_has_teacher"].all()
    assert not method.make_validator(["main", "depth"])(depth_only[0]).arrays["features_has_teacher"].any()
    validate_held_out = method.make_validator()
    validate_dataset([samples[0], *depth_only], validate_held_out, None, 1, held_out=True)
    with pytest.raises(InputError, match=r"'depth' has the \[height, width\] \[3, 4\], but"):
        validate_held_out(dataclasses.replace(samples[0], teachers={"depth": np.ones((2, 3, 4))}))


@pytest.mark.parametrize(
    "settings",
    [{"experts": ["dept"]}, {"experts": ["depth"] * 2}, {"tap_layers": [29]}, {"heads_on_images": True}],
    ids=str,
)
def test_make_settings_names_invalid_setting(settings):
    with pytest.raises(InputError, match=next(iter(settings)).rstrip("s")):
        LECDrive.make_settings(settings)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_vl", "internvl"])
@pytest.mark.parametrize("heads_on_images", [False, True])
def test_gradients_trace_with_other_backbones(samples, family, heads_on_images):
    config = make_config(model__family=family, settings__heads_on_images=heads_on_images, dtype="bfloat16")
    if family == "internvl":
        config.model.vision.image_size = 64
    method = build_experiment(config).method
    inputs = encode_inputs(method, samples[:1])

    def compute_total_loss(params):
        return sum(total for total, _ in method.compute_losses(params, inputs, method.loss_names).values())

    assert jax.eval_shape(jax.value_and_grad(compute_total_loss), get_param_shapes(method))[0].dtype == jnp.float32


@pytest.mark.parametrize("method_name", ["answer_only", "explicit_cot", "onevl"])
def test_motion_token_encoding_round_trips_in_text_methods(method_name):
    experiment = build_experiment(make_config(method_name, settings__trajectory_encoding="motion"))
    processor, loss_names, sample = experiment.method.processor, experiment.method.loss_names, experiment.train[1]
    examples = [
        processor.encode_example(dataclasses.replace(sample, augmentation_seed=draw), loss_names)
        for draw in (None, 1, 2)
    ]
    responses = [arrays["response"][: arrays["response_length"]].tolist() for arrays in examples]
    assert len(set(map(tuple, responses))) == 3 and len(set(map(len, responses))) == 1
    prefix_tokens = processor.get_assistant_prefix().tokens
    for response in responses:
        text = processor.chat.tokenizer.decode(response, skip_special_tokens=False)
        assert response[: len(prefix_tokens)] == prefix_tokens and text.count("<MT") == 8
        np.testing.assert_allclose(
            processor.encoding.parse_answer(text)[:, :2], parse_waypoints(sample.answer)[:, :2], atol=0.005 + 1e-9
        )


@pytest.mark.slow
def test_train_and_infer_answer_questions_on_real_drivelm_frames(data, tmp_path):
    """The teachers' arrays are synthetic, computed from the frames' pixels."""
    root = data / "drivelm"
    scenes = json.loads((root / "train_sample.json").read_text())
    for frame in (frame for scene in scenes.values() for frame in scene["key_frames"].values()):
        frame["QA"] = {"behavior": frame["QA"]["behavior"]}
    (questions := tmp_path / "questions.json").write_text(json.dumps(scenes))
    for sample in (sample for part in read_drivelm(str(questions), str(root)).parts for sample in part.open()):
        pixels = np.stack([np.asarray(Image.open(image).resize((16, 8))) for image in sample.images])
        arrays = {"features": pixels / 255, "classes": pixels[..., 0] // 40, "depth": pixels[..., 1] / 8}
        for name, array in arrays.items():
            (tmp_path / name).mkdir(exist_ok=True)
            np.save(tmp_path / name / f"{sample.token}.npy", array)
    records, workdir = tmp_path / "records", tmp_path / "run"
    splits = f"--split={questions}", f"--test_split={questions}", "--allow_shared_frames"
    main(["prepare", "drivelm", f"--root={root}", *splits, f"--output={records}", f"--teacher_arrays={tmp_path}"])
    overrides = {
        "data.train": records,
        "data.test": records / "test.jsonl",
        "data.allow_shared_frames": True,
        "settings.frame_size": "64,32",
        "settings.trajectory_encoding": "digits",
        "steps_per_stage": 80,
        "stages.joint.learning_rate": 0.02,
        "stages.joint.warmup_steps": 5,
    }
    flags = [f"--config.{key}={value}" for key, value in overrides.items()]
    main(["train", "--config=lecdrive:smoke", f"--workdir={workdir}", *flags])
    metrics = [json.loads(line) for line in (workdir / "metrics.jsonl").read_text().splitlines()]
    assert all(metrics[-1][loss] < 0.8 * metrics[0][loss] for loss in ("main", *HEAD_NAMES))
    output_path = tmp_path / "results.json"
    flags = [f"--model_path={workdir / 'export'}", f"--test_set_path={records / 'test.jsonl'}", "--max_new_tokens=40"]
    main(["infer", *flags, f"--output_path={output_path}"])
    rows = json.loads(output_path.read_text())
    assert len(rows) == 9 and all("The ego vehicle is" in row["output_text"] for row in rows)


@pytest.mark.parametrize(("preset", "view_count"), [("navsim", 3), ("drivelm", 6), ("nuinstruct", 6)])
def test_synthetic_sample_has_view_count_of_preset(preset, view_count):
    settings = LECDrive.make_settings(load_config(f"lecdrive:{preset}", {}).settings.to_dict())
    sample = LECDriveProcessor.complete_synthetic_sample(settings, make_synthetic_sample((32, 32)))
    assert len(sample.images) == len(sample.image_views) == len(sample.teachers["depth"]) == view_count
