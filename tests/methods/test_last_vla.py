"""LaST-VLA: the latent block, the structured mask, the adapters' losses, and planning."""

import dataclasses
import functools
import json
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from etils import epath
from flax.traverse_util import flatten_dict

from latentvla_jax.cli.main import main
from latentvla_jax.data.row_validation import validate_dataset
from latentvla_jax.data.sandbox import SandboxSamples
from latentvla_jax.inference.planner import Planner
from latentvla_jax.layers.attention import compute_attention
from latentvla_jax.methods.export import write_export
from latentvla_jax.methods.last_vla.method import LastVLA, build_structured_mask
from latentvla_jax.methods.last_vla.processor import LastVLAProcessor
from latentvla_jax.models import decoder
from latentvla_jax.training.config import load_config
from latentvla_jax.training.initialization import get_parameter_shapes
from latentvla_jax.training.stages import build_stages
from latentvla_jax.utils.errors import InputError
from tests.fixtures.last_vla import get_sandbox_samples, get_toy_last_vla
from tests.fixtures.method_runner import encode_inputs, make_planner
from tests.fixtures.tiny_models import compute_relative_error, make_random_params

DYNAMICS_COUNT, GEOMETRY_COUNT = 6, 4  # The numbers of latents in the smoke preset.
LATENT_COUNT = DYNAMICS_COUNT + GEOMETRY_COUNT


def make_uneven_samples():
    """Returns two samples. The second has two images, with text between them."""
    first, second = get_sandbox_samples()[:2]
    return [first, dataclasses.replace(second, images=[*first.images, *second.images], prompt="<image>Go.<image>")]


@functools.cache
def get_params(family):
    return make_random_params(get_toy_last_vla(family))


@functools.cache
def get_uneven_inputs(family):
    """Returns the inputs of `make_uneven_samples` and their image features, neither of which depends on the mask."""
    method = get_toy_last_vla(family)
    inputs = encode_inputs(method, make_uneven_samples())
    return inputs, jax.jit(method.encode_images)(get_params(family), inputs.images)


@pytest.fixture(scope="module")
def masked_method():
    return get_toy_last_vla("internvl").with_settings({"structured_mask": True})


@pytest.fixture(scope="module")
def masked_hidden(masked_method):
    """The decoder's hidden states for `make_uneven_samples` under the structured mask."""
    run_decoder = jax.jit(lambda *arguments: masked_method.run_decoder(*arguments).hidden)
    return np.asarray(run_decoder(get_params("internvl"), *get_uneven_inputs("internvl")))


def test_compute_assets_ignores_samples_without_teachers():
    method, no_teachers = get_toy_last_vla("qwen3_vl"), dataclasses.replace(get_sandbox_samples()[0], teachers={})
    np.testing.assert_equal(
        LastVLAProcessor.compute_assets(method.settings, [no_teachers, *get_sandbox_samples()]), method.assets
    )
    assert LastVLAProcessor.compute_assets(method.settings, [no_teachers]) == {}


def test_latent_block_is_between_prompt_and_answer():
    processor, sample = get_toy_last_vla("internvl").processor, get_sandbox_samples()[0]
    arrays, tokenizer = processor.encode_example(sample, ["main"]), processor.backbone.tokenizer
    block = [
        tokenizer.id_to_token(token) for token in arrays["tokens"][arrays["latent_start"] : arrays["response_start"]]
    ]
    expected_names = ["dynamics"] * DYNAMICS_COUNT + ["geometry"] * GEOMETRY_COUNT + ["latents"]
    assert [token[2:].split("-")[0] for token in block] == expected_names
    assert len(set(block)) == len(block)
    response = arrays["response"][: arrays["response_length"]]
    np.testing.assert_array_equal(arrays["tokens"][arrays["response_start"] : arrays["length"]], response)
    assert tokenizer.decode(response) == f"<answer>{sample.answer}</answer>\n"
    prompt_arrays = processor.encode_prompt(sample).arrays
    length = prompt_arrays["length"]
    np.testing.assert_array_equal(prompt_arrays["tokens"][:length], arrays["tokens"][:length])
    assert not set(processor.chat.encode_text(block[0])) & set(
        processor.latent_block
    )  # User text never becomes a latent.


def test_adapters_use_front_image_at_any_index():
    processor = get_toy_last_vla("internvl").processor
    sample = SandboxSamples(range(1), None, ("left", "front", "right"))[0]
    three_views, one_view = (
        processor.encode_example(example, ["geometry"]) for example in (sample, get_sandbox_samples()[0])
    )
    expected = one_view["geometry_token_indices"] + three_views["image_spans"][0, 1]
    np.testing.assert_array_equal(three_views["geometry_token_indices"], expected)


def test_questions_preset_needs_no_dynamics_teacher():
    settings = LastVLA.make_settings(load_config("last_vla:questions", {}).settings.to_dict())
    assert [stream.name for stream in settings.supervised_streams] == ["geometry"]


def test_validation_rejects_frame_without_answer():
    sample = dataclasses.replace(get_sandbox_samples()[0], answer="")
    with pytest.raises(InputError, match=r"no answer.*without --every_frame"):
        validate_dataset([sample], get_toy_last_vla("internvl").make_validator(), None)


def test_structured_mask_matches_paper():
    # One letter for each token: image, prompt, dynamics, geometry or answer.
    allowed_keys = {"i": "i", "p": "p", "d": "ipd", "g": "ipg", "a": "pdga"}
    latents = "d" * DYNAMICS_COUNT + "g" * GEOMETRY_COUNT
    sequences = [f"ppiiipp{latents}aa", f"iipi{latents}aaaaa"]
    is_image, method = np.array([list(sequence) for sequence in sequences]) == "i", get_toy_last_vla("internvl")
    inputs = dataclasses.replace(
        encode_inputs(method, get_sandbox_samples()[:2], ()),
        tokens=np.zeros(is_image.shape, np.int32),
        is_image=is_image,
        extras={"latent_start": np.array([7, 4])},
    )
    mask = jax.jit(lambda: build_structured_mask(inputs, method.settings.streams).to_bits().to_attention_mask())()
    expected = [[[key in allowed_keys[query] for key in sequence] for query in sequence] for sequence in sequences]
    assert mask.tolist() == expected


@pytest.mark.parametrize(
    ("family", "is_masked"), [("internvl", True), ("qwen3_vl", True), pytest.param("internvl", False, id="control")]
)
@pytest.mark.usefixtures("retraced")
def test_structured_mask_routes_image_only_through_independent_streams(monkeypatch, family, is_masked):
    method = get_toy_last_vla(family).with_settings({"structured_mask": is_masked})  # A copy, so it can be patched.
    params, (inputs, features) = get_params(family), get_uneven_inputs(family)
    offsets = np.arange(inputs.tokens.shape[1]) - inputs.extras["latent_start"][:, None]
    is_latent = ((offsets >= 0) & (offsets < LATENT_COUNT))[..., None, None]

    def compute_weighted_loss(loss_weights, image_arrays, embedding, stop_at_latents):
        def attend_with_stop_gradient(q, *kv, **options):
            kv = (jnp.where(is_latent & stop_at_latents, jax.lax.stop_gradient(x), x) for x in kv)
            return compute_attention(q, *kv, **options)

        patched_features = features._replace(tokens=image_arrays[0], deepstack=image_arrays[1:])
        monkeypatch.setattr(decoder, "compute_attention", attend_with_stop_gradient)
        monkeypatch.setattr(method, "encode_images", lambda *_: patched_features)
        patched_params = params | {"decoder": params["decoder"] | {"embed_tokens": {"weight": embedding}}}
        losses = method.compute_losses(patched_params, inputs, method.loss_names)
        return jnp.stack([losses[name][0] for name in ("main", "dynamics", "geometry")]) @ loss_weights

    assert len(features.deepstack) == (family == "qwen3_vl")
    image_arrays, embedding = (features.tokens, *features.deepstack), params["decoder"]["embed_tokens"]["weight"]
    grad_function = jax.jit(jax.grad(compute_weighted_loss, (1, 2)))

    def compute_gradients(loss_weights, stop_at_latents=False):
        """Returns the gradients of `image_arrays` and of `embedding`."""
        return jax.device_get(grad_function(loss_weights, image_arrays, embedding, stop_at_latents))

    answer, dynamics, geometry = np.eye(3, dtype=np.float32)
    assert [grad.any() for grad in compute_gradients(answer, True)[0]] == [not is_masked] * len(image_arrays)
    assert all(grad.any() for grad in compute_gradients(answer)[0])
    stream_token_ids = np.split(np.array(method.processor.latent_block[:-1]), [DYNAMICS_COUNT])
    embedding_grads = (compute_gradients(loss_weights)[1] for loss_weights in (dynamics, geometry))
    has_gradient = [[grad[ids].any() for ids in stream_token_ids] for grad in embedding_grads]
    assert has_gradient == [[True, False], [not is_masked, True]]


def run_reference_adapter(params, image_tokens, latents):
    """Yields one group's prediction cell by cell, for an adapter with one block and one attention head."""
    weights = {path: np.asarray(leaf, np.float64) for path, leaf in flatten_dict(params, sep="/").items()}

    def apply_linear(name, x):
        return x @ weights[f"{name}/weight"].T + weights.get(f"{name}/bias", 0)

    def apply_norm(name, x):
        return (x - x.mean()) / np.sqrt(x.var() + 1e-5) * weights[f"{name}/weight"] + weights[f"{name}/bias"]

    latents = np.stack([apply_linear("latent_input", apply_norm("latent_norm", latent)) for latent in latents])
    for token, position in zip(image_tokens, weights["positions/weight"], strict=True):
        x = apply_linear("image_input", apply_norm("image_norm", token)) + position
        query = apply_linear("cross_0/query", apply_norm("cross_0/attention_norm", x))
        attention = np.exp(apply_linear("cross_0/key", latents) @ query / math.sqrt(len(query)))
        x += apply_linear("cross_0/mix", attention / attention.sum() @ apply_linear("cross_0/value", latents))
        hidden = apply_linear("cross_0/fc1", apply_norm("cross_0/mlp_norm", x))
        x += apply_linear("cross_0/fc2", np.array([h * (1 + math.erf(h / math.sqrt(2))) / 2 for h in hidden]))
        yield apply_linear("output", apply_norm("output_norm", x))


def test_losses_match_numpy_reference():
    method, params = get_toy_last_vla("internvl"), get_params("internvl")
    samples = [
        *make_uneven_samples(),
        dataclasses.replace(get_sandbox_samples()[2], teachers={}),
    ]  # The last is held out.
    inputs = encode_inputs(method, samples)

    @jax.jit
    def run_model(params):
        features = method.encode_images(params, inputs.images)
        hidden = method.run_decoder(params, inputs, features).hidden
        log_probs = jax.nn.log_softmax(method.bind_component("decoder", params).compute_logits(hidden))
        return method.compute_losses(params, inputs, method.loss_names), features.tokens, hidden, log_probs

    losses, image_tokens, hidden, log_probs = jax.device_get(run_model(params))
    latent_starts = inputs.extras["latent_start"]
    token_losses = [
        -log_probs[index, position - 1, inputs.tokens[index, position]]
        for index in range(len(samples))
        for position in range(latent_starts[index] + LATENT_COUNT + 1, inputs.length[index])
    ]
    np.testing.assert_allclose(losses["main"], (sum(token_losses), len(token_losses)), rtol=1e-5)

    # A frame is two tiles of 2 x 2 tokens, then a thumbnail. Each token covers 2 x 2 of the teacher's 4 x 8 cells.
    cell_tokens = np.kron([[0, 1, 4, 5], [2, 3, 6, 7]], np.ones((2, 2), int)).ravel()
    for name, groups in {"dynamics": [[0, 1], [2, 3], [4, 5]], "geometry": [[6, 7, 8, 9]]}.items():
        all_cells = (
            np.stack([sample.teachers[name] for sample in get_sandbox_samples()]).reshape(-1, 12).astype(np.float64)
        )
        mean, std = all_cells.mean(0), all_cells.std(0)
        total = 0.0
        for index, sample in enumerate(samples[:2]):
            cells = image_tokens[index, 12 * index + cell_tokens] * inputs.extras[f"{name}_is_visible"][index, :, None]
            latents = hidden[index, latent_starts[index] + np.array(groups)]
            predicted = [list(run_reference_adapter(params[f"{name}_adapter"], cells, group)) for group in latents]
            target = (sample.teachers[name].reshape(len(groups), -1, 12) - mean) / np.where(std, std, 1)
            total += np.mean((np.array(predicted) - target) ** 2)
        np.testing.assert_allclose(losses[name], (total, 2), rtol=1e-5)


@pytest.mark.parametrize("rate", [0.0, 0.25, 1.0])
def test_image_mask_hides_entire_tokens_at_rate_and_changes_with_draw(rate):
    method = get_toy_last_vla("internvl").with_settings({"image_mask_rate": rate})
    samples = [
        dataclasses.replace(get_sandbox_samples()[0], augmentation_seed=(7 << 64) + offset)
        for offset in (0, *range(100))
    ]
    extras = encode_inputs(method, samples).extras
    is_visible = extras["geometry_is_visible"].reshape(-1, 2, 2, 4, 2)
    assert (is_visible == is_visible[:, :, :1, :, :1]).all()
    assert 1 - is_visible.mean() == pytest.approx(rate, abs=0.05)
    assert (is_visible[0] == is_visible[1]).all()
    streams_differ = (extras["geometry_is_visible"] != extras["dynamics_is_visible"]).any()
    assert (is_visible != is_visible[0]).any() == streams_differ == (0 < rate < 1)


def test_cached_decoding_under_mask_matches_training(masked_method, masked_hidden):
    inputs, features = get_uneven_inputs("internvl")

    @jax.jit
    def run_with_cache(params):
        state, _ = masked_method.prefill(params, dataclasses.replace(inputs, length=inputs.response_start), features)
        embeddings = masked_method.bind_component("decoder", params).embed(inputs.response[:, :8])
        return masked_method.run_decoder_with_cache(params, state, embeddings).hidden

    cached_hidden = np.asarray(run_with_cache(get_params("internvl")))
    for index, start in enumerate(inputs.response_start):
        assert compute_relative_error(cached_hidden[index], masked_hidden[index, start : start + 8]) < 1e-5


def test_plan_latents_are_hidden_states_of_latent_tokens(masked_method, masked_hidden):
    sample, (inputs, _) = make_uneven_samples()[0], get_uneven_inputs("internvl")
    planner = make_planner(masked_method, get_params("internvl"))
    plan = planner.plan(sample.images, prompt=sample.prompt, answer=False, latents=True)
    tokens = map(masked_method.backbone.tokenizer.id_to_token, inputs.tokens[0].tolist())
    expected = masked_hidden[0, [token.startswith(("<|dynamics-", "<|geometry-")) for token in tokens]]
    assert plan.latents.shape == expected.shape == (LATENT_COUNT, masked_hidden.shape[-1])
    assert compute_relative_error(plan.latents, expected) < 1e-5


def test_model_without_streams_prefills_but_rejects_latents():
    method, sample = (
        get_toy_last_vla("internvl").with_settings({"dynamics_latents": 0, "geometry_latents": 0}),
        get_sandbox_samples()[0],
    )
    _, latents = jax.eval_shape(method.prefill, get_params("internvl"), *get_uneven_inputs("internvl"))
    assert not latents.size
    with pytest.raises(InputError, match="cannot compute latent states"):
        make_planner(method, {}).plan(sample.images, prompt=sample.prompt, latents=True)


def test_training_validation_requires_teacher_unless_adapter_is_disabled():
    method, teachers = get_toy_last_vla("internvl"), {"dynamics": get_sandbox_samples()[1].teachers["dynamics"]}
    sample = dataclasses.replace(get_sandbox_samples()[1], teachers=teachers, source_location="row 601")
    with pytest.raises(InputError, match=r"'geometry'.*`prepare`.*geometry_adapter=false"):
        method.make_validator(method.loss_names)(sample)
    for settings in ({"geometry_adapter": False}, {"geometry_latents": 0}):
        assert method.with_settings(settings).make_validator(method.loss_names)(sample).arrays["dynamics_has_teacher"]
    validate_held_out = method.make_validator()
    assert not validate_held_out(sample).arrays["geometry_has_teacher"]
    with pytest.raises(InputError, match=r"'geometry'.*\[2, 2, 12\].*\[4, 8, 12\]"):
        validate_held_out(dataclasses.replace(sample, teachers={"geometry": np.zeros((2, 2, 12))}))


@pytest.mark.parametrize(
    ("settings", "supervised", "block_length"),
    [
        ({}, {"dynamics", "geometry"}, LATENT_COUNT + 1),
        ({"geometry_adapter": False}, {"dynamics"}, LATENT_COUNT + 1),
        ({"dynamics_latents": 0}, {"geometry"}, GEOMETRY_COUNT + 1),
        ({"dynamics_latents": 0, "geometry_latents": 0}, set(), 0),
    ],
)
def test_stages_match_paper_without_disabled_streams(settings, supervised, block_length):
    method, config = get_toy_last_vla("internvl").with_settings(settings), load_config("last_vla:navsim", {})
    stages = build_stages(
        config, 6400, get_parameter_shapes(method, config), method.loss_names, method.disabled_names, 640
    )
    assert [len(stage.steps) for stage in stages] == [20, 200, 20]
    assert stages[0].losses == {"main": 0.01} | dict.fromkeys(supervised, 1.0)
    assert stages[1].losses == {"main": 1.0} | dict.fromkeys(supervised, 0.01)
    adapters = [{path.split("_adapter/")[0] for path in stage.trainable if "_adapter/" in path} for stage in stages]
    assert adapters == [supervised, supervised, set()]
    is_masked = [method.with_settings(stage.settings).uses_structured_mask for stage in stages]
    assert is_masked == [bool(block_length), False, False]
    assert len(method.processor.latent_block) == block_length


@pytest.mark.parametrize("settings", [{"image_mask_rate": 1.5}, {"geometry_latents": 10**6}, {"adapter_width": 40}])
def test_make_settings_names_invalid_setting(settings):
    with pytest.raises(InputError, match=next(iter(settings))):
        LastVLA.make_settings(settings)


def test_synthetic_sample_has_full_size_targets():
    settings = LastVLA.make_settings({})
    sample = LastVLAProcessor.complete_synthetic_sample(
        settings, dataclasses.replace(get_sandbox_samples()[0], teachers={})
    )
    arrays = LastVLAProcessor(get_toy_last_vla("internvl").backbone, settings).encode_example(
        sample, LastVLA.loss_names
    )
    assert arrays["geometry_has_teacher"]
    assert arrays["geometry_features"].shape == (1, 21 * 37, 2048)


def assert_speculative_decoding_matches_plain(model_directory, data, tmp_path):
    def run_infer(draft_nodes):
        output_path = tmp_path / f"{draft_nodes}.json"
        paths = (
            f"--model_path={model_directory}",
            f"--test_set_path={data}/navsim/test.json",
            f"--output_path={output_path}",
        )
        flags = "--keep_image_size", "--allow_other_prompts", "--max_new_tokens=16", "--device=cpu:0"
        main(["infer", *paths, *flags, f"--draft_nodes={draft_nodes}"])
        return json.loads(output_path.read_text())

    plain, speculative = run_infer(1), run_infer(16)
    assert len(plain) == 4
    assert all(row["output_text"] for row in plain)
    assert [row["output_text"] for row in speculative] == [row["output_text"] for row in plain]
    np.testing.assert_allclose(*([row["avg_log_prob"] for row in rows] for rows in (speculative, plain)), rtol=1e-4)


def test_export_without_adapters_plans_real_frames(masked_method, data, tmp_path):
    params = {name: tree for name, tree in get_params("internvl").items() if "adapter" not in name}
    write_export(epath.Path(tmp_path / "export"), masked_method, params, {})
    assert_speculative_decoding_matches_plain(tmp_path / "export", data, tmp_path)


@pytest.mark.slow
def test_first_stage_export_keeps_structured_mask(data, tmp_path):
    workdir = f"--workdir={tmp_path}/run"
    keys = "stage_order=align,plan", "mesh=(1,-1,2)", "remat=True", "scan_layers=True", "model.text.num_hidden_layers=2"
    main(["train", "--config=last_vla:smoke", workdir, *(f"--config.{key}" for key in keys)])
    main(["export", workdir, "--step=3", f"--output_path={tmp_path}/aligned"])
    aligned, final = (Planner.from_pretrained(tmp_path / name) for name in ("aligned", "run/export"))
    assert (aligned.method.uses_structured_mask, final.method.uses_structured_mask) == (True, False)
    assert set(final.params) == {"vision", "decoder"}
    assert final.method.assets["geometry_scale"].shape == (12,)
    assert_speculative_decoding_matches_plain(tmp_path / "run" / "export", data, tmp_path)


@pytest.mark.slow
def test_train_learns_and_evaluates_question_rows(data, tmp_path):
    frame = str(next((data / "navsim" / "frames").iterdir()))
    turns = [{"role": "user", "content": "<image>Is the nearest car moving?"}]
    rows = [{"messages": turns, "images": [frame], "task": "motion_state", "GT": reply} for reply in ("yes", "no")]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    command = ["train", "--config=last_vla:smoke", f"--workdir={tmp_path}/run", "--config.stage_order=plan"]
    command += [f"--config.data.train={tmp_path}/rows.jsonl", "--config.settings.max_tiles=1"]
    with pytest.raises(SystemExit, match=r"rows.jsonl, line 1: .*prepare"):
        main(command)
    main([*command, "--config.settings.dynamics_adapter=False", "--config.settings.geometry_adapter=False"])
    metrics = [json.loads(line) for line in (tmp_path / "run" / "metrics.jsonl").read_text().splitlines()]
    assert metrics[-1]["main"] < metrics[0]["main"]
    assert json.loads((tmp_path / "run" / "eval.json").read_text())["samples"] == 2
