"""The baselines against transformers' model, which runs one sample and one complete uncached pass at a time."""

import dataclasses
import functools
import shutil

import jax
import numpy as np
import pytest
import torch
import transformers
from etils import epath
from flax.traverse_util import flatten_dict
from PIL import Image
from torch.nn import functional

from latentvla_jax import InputError, Planner
from latentvla_jax.data.sandbox import write_test_set
from latentvla_jax.inference.outputs import OutputOptions
from latentvla_jax.inference.speculative.tree import make_replay_proposer
from latentvla_jax.layers.remat import LayerStackConfig
from latentvla_jax.methods import METHODS
from latentvla_jax.methods.baselines import assign_steps_to_latents, split_reasoning_steps
from latentvla_jax.methods.export import MANIFEST, RELEASED_MODELS, open_method, write_export
from latentvla_jax.training.config import load_config
from latentvla_jax.training.experiment import build_experiment
from latentvla_jax.training.initialization import get_parameter_shapes
from latentvla_jax.training.trainer import build_experiment_stages
from latentvla_jax.weights.backbone import read_backbone
from latentvla_jax.weights.model_directory import ModelDirectory
from tests.fixtures.method_runner import encode_inputs, get_param_shapes, make_planner
from tests.fixtures.tiny_models import (
    compute_relative_error,
    get_tiny_experiment,
    load_smoke_config,
    make_random_params,
)

STEPS = [["It bends.", "A car is 12.5 m ahead.", "So stop."], ["All clear!", "Go on.", "Keep lane.", "Mind the kerb."]]
LOSS_WEIGHTS = {"main": 1.0, "teacher": 0.7, "distillation": 3.0, "steps": 0.4}
START_MARKER, END_MARKER = "<|start-latent|>", "<|end-latent|>"


def make_method(name, backbone=None, **settings):
    method_class = METHODS[name]
    backbone = backbone or get_tiny_experiment().method.backbone
    return method_class(backbone, method_class.make_settings({"min_pixels": 1024, "images_first": False} | settings))


@functools.cache
def get_samples():
    """Returns two samples whose prompts, reasoning and answers differ in length."""
    first, second = (get_tiny_experiment().train[index] for index in range(2))
    second = dataclasses.replace(second, prompt=f"Look: {second.prompt}", answer="[1.5, 0.0, -0.1]")
    return [
        dataclasses.replace(sample, reasoning=" ".join(steps))
        for sample, steps in zip((first, second), STEPS, strict=True)
    ]


@functools.cache
def _get_all_params():
    return make_random_params(make_method("sim_cot"))


def get_params(method):
    """Returns random parameters. Every baseline's components are a subset of SIM-CoT's, so all share them."""
    return {name: _get_all_params()[name] for name in method.component_names}


@pytest.fixture(scope="module")
def qwen_backbone(tiny):
    return read_backbone(ModelDirectory(tiny))


@pytest.fixture(scope="module")
def explicit_cot_export(tmp_path_factory):
    method, directory = make_method("explicit_cot"), tmp_path_factory.mktemp("explicit_cot") / "export"
    write_export(epath.Path(directory), method, get_params(method), {})
    return directory


def copy_without_manifest(export_directory, directory):
    return shutil.copytree(export_directory, directory, ignore=shutil.ignore_patterns(MANIFEST))


class TorchReference:
    """A baseline in PyTorch. `weights` has every tensor under its name in an export."""

    def __init__(self, method, params):
        self.method, self.config = method, transformers.Qwen3VLConfig.from_dict(method.backbone.config)
        self.image_processor = transformers.Qwen2VLImageProcessorPil.from_dict(method.backbone.preprocessor)
        tensors = {name: torch.tensor(np.asarray(x)) for name, x in self.key_by_tensor_name(params).items()}
        self.weights = {name: x.requires_grad_() for name, x in tensors.items() if name.startswith("_latent")}
        self.model = self._load_model("", tensors)
        self.step_decoder = self._load_model("_step_decoder.", tensors) if "step_decoder" in params else None

    def _load_model(self, prefix, tensors):
        model = transformers.Qwen3VLForConditionalGeneration(self.config)
        for name, weight in model.named_parameters():
            if prefix + name in tensors:
                weight.data, self.weights[prefix + name] = tensors[prefix + name], weight
        return model

    def key_by_tensor_name(self, tree):
        return {
            self.method.get_component(name).get_tensor_name(path): leaf
            for name in tree
            for path, leaf in flatten_dict(tree[name]).items()
        }

    def encode_text(self, text):
        return self.method.backbone.tokenizer.encode(text, add_special_tokens=False).ids

    def run_model(self, sample, prefix_ids, latents=(), suffix_ids=()):
        """Runs the complete sequence: the prompt, `prefix_ids`, the embeddings `latents`, and `suffix_ids`."""
        pixels = self.image_processor([Image.fromarray(sample.images[0])], return_tensors="pt")
        image = "<|vision_start|>" + "<|image_pad|>" * int(pixels["image_grid_thw"].prod() // 4) + "<|vision_end|>"
        prompt_ids = self.encode_text(
            f"<|im_start|>user\n{sample.prompt.replace('<image>', image)}<|im_end|>\n<|im_start|>assistant\n"
        )
        ids = torch.tensor([[*prompt_ids, *prefix_ids, *[0] * len(latents), *suffix_ids]])
        start = len(prompt_ids) + len(prefix_ids)

        def insert_latents(module, inputs, x):
            return torch.cat(
                [x[:, :start], *(latent[None, None] for latent in latents), x[:, start + len(latents) :]], 1
            )

        with self.model.get_input_embeddings().register_forward_hook(insert_latents):
            token_types = (ids == self.config.image_token_id).int()
            return self.model(
                input_ids=ids, mm_token_type_ids=token_types, use_cache=False, output_hidden_states=True, **pixels
            )

    def run_step_decoder(self, latent, ids):
        embeddings = torch.cat([latent[None], self.step_decoder.get_input_embeddings()(torch.tensor(ids))])
        return self.step_decoder(inputs_embeds=embeddings[None])

    def generate_latents(self, sample):
        def get_layer(index):
            return [self.weights[f"_latent_projection.{index}.{name}"] for name in ("weight", "bias")]

        latents = []
        for _ in range(self.method.settings.num_latent):
            state = self.run_model(sample, self.encode_text(START_MARKER), latents).hidden_states[-1][0, -1]
            if self.method.name != "coconut":
                state = functional.linear(functional.gelu(functional.linear(state, *get_layer(0))), *get_layer(2))
                state = functional.layer_norm(state, state.shape, *get_layer(3))
            latents.append(state)
        return latents

    def compute_loss_terms(self, sample, steps):
        """Returns, for each loss, the list of values to average."""
        name, settings = self.method.name, self.method.settings
        answer = self.encode_text(f"<answer>{sample.answer}</answer><|im_end|>\n")
        remaining_steps = steps[getattr(settings, "replaced_steps", 0) :]
        reasoning_and_answer = self.encode_text(f"<think>{' '.join(remaining_steps)}</think>") + answer
        response = reasoning_and_answer if settings.think else answer
        if name in ("answer_only", "explicit_cot"):
            return {"main": compute_token_losses(self.run_model(sample, response), response)}
        latents = self.generate_latents(sample)
        student = self.run_model(
            sample, self.encode_text(START_MARKER), latents, self.encode_text(END_MARKER) + response
        )
        terms = {"main": compute_token_losses(student, response)}
        if name != "coconut":
            teacher = self.run_model(sample, reasoning_and_answer)
            position = len(self.encode_text("<answer>")) - 1 - len(answer)
            layers = zip(student.hidden_states, teacher.hidden_states, strict=True)
            states = [(actual[0, position], target[0, position].detach()) for actual, target in layers]
            terms["teacher"] = compute_token_losses(teacher, reasoning_and_answer)
            terms["distillation"] = [
                functional.smooth_l1_loss(state, target) / target.std() for state, target in states
            ]
        if name == "sim_cot":
            terms["steps"] = []
            for latent, step in zip(latents, [" ".join(steps[:-2]), *steps[-2:]], strict=True):
                target = self.encode_text(f"{step}<|im_end|>")
                terms["steps"].append(
                    torch.stack(compute_token_losses(self.run_step_decoder(latent, target), target)).mean()
                )
        return terms


def compute_token_losses(output, last_tokens):
    logits = output.logits[0, -len(last_tokens) - 1 : -1]
    return list(functional.cross_entropy(logits, torch.tensor(last_tokens), reduction="none"))


@pytest.mark.parametrize(
    ("name", "settings", "stack_config"),
    [
        pytest.param("answer_only", {}, LayerStackConfig(), marks=pytest.mark.slow),
        ("explicit_cot", {}, LayerStackConfig()),
        pytest.param("coconut", {"num_latent": 0, "think": True}, LayerStackConfig(), marks=pytest.mark.slow),
        ("coconut", {"num_latent": 2, "think": True, "replaced_steps": 1}, LayerStackConfig("full", scan_layers=True)),
        pytest.param("coconut", {"num_latent": 3}, LayerStackConfig(), marks=pytest.mark.slow),
        pytest.param(
            "codi", {"num_latent": 3}, LayerStackConfig("attention", scan_layers=True), marks=pytest.mark.slow
        ),
        ("sim_cot", {"num_latent": 3}, LayerStackConfig()),  # Includes all of CODI's losses.
    ],
)
def test_losses_and_gradients_match_transformers(name, settings, stack_config):
    method = make_method(name, **settings).with_stack_config(stack_config)
    params, inputs = get_params(method), encode_inputs(method, get_samples(), method.loss_names)

    def compute_total_loss(params):
        losses = method.compute_losses(params, inputs, method.loss_names)
        means = {loss: total / weight for loss, (total, weight) in losses.items()}
        return sum(LOSS_WEIGHTS[loss] * mean for loss, mean in means.items()), means

    grads, means = jax.jit(jax.grad(compute_total_loss, has_aux=True))(params)
    reference = TorchReference(method, params)
    first, second = (reference.compute_loss_terms(*case) for case in zip(get_samples(), STEPS, strict=True))
    expected = {loss: torch.stack(first[loss] + second[loss]).mean() for loss in first}
    assert {loss: float(mean) for loss, mean in means.items()} == pytest.approx(
        {loss: mean.item() for loss, mean in expected.items()}, rel=1e-5
    )
    sum(LOSS_WEIGHTS[loss] * mean for loss, mean in expected.items()).backward()
    for tensor_name, grad in reference.key_by_tensor_name(grads).items():
        assert compute_relative_error(grad, reference.weights[tensor_name].grad) < 1e-3, tensor_name


@torch.no_grad()
def test_sim_cot_export_matches_uncached_answer_reasoning_and_latents(tmp_path):
    method = make_method("sim_cot", num_latent=3)
    params = get_params(method)
    write_export(epath.Path(tmp_path / "export"), method, params, {})
    planner, reference = Planner.from_pretrained(tmp_path / "export"), TorchReference(method, params)
    requests = [planner.prepare_sample(sample) for sample in get_samples()]
    options = OutputOptions(reasoning=True, latents=True, max_new_tokens=5, max_explain_tokens=2)
    for sample, plan in zip(get_samples(), planner.run_requests(requests, options), strict=True):
        latents, tokens = reference.generate_latents(sample), plan.tokens["answer"]
        assert compute_relative_error(plan.latents, torch.stack(latents)) < 1e-4
        suffix_ids = reference.encode_text(f"{END_MARKER}<answer>") + tokens
        output = reference.run_model(sample, reference.encode_text(START_MARKER), latents, suffix_ids)
        assert output.logits[0, -6:-1].argmax(-1).tolist() == tokens
        expected_log_probs = [-loss.item() for loss in compute_token_losses(output, tokens)]
        np.testing.assert_allclose(plan.log_probs, expected_log_probs, atol=1e-4)
        for latent, step in zip(latents, np.reshape(plan.tokens["reasoning"], (3, 2)).tolist(), strict=True):
            assert reference.run_step_decoder(latent, step[:1]).logits[0].argmax(-1).tolist() == step


# CODI has the same prefill as SIM-CoT, which the test above covers.
@pytest.mark.parametrize("name", ["coconut", pytest.param("codi", marks=pytest.mark.slow)])
@torch.no_grad()
def test_plan_latents_match_transformers(name):
    method, sample = make_method(name, num_latent=2), get_samples()[0]
    params = get_params(method)
    plan = make_planner(method, params).plan(sample.images, prompt=sample.prompt, answer=False, latents=True)
    expected = torch.stack(TorchReference(method, params).generate_latents(sample))
    assert (plan.latents.shape, plan.latents.dtype) == (expected.shape, np.float32)
    assert compute_relative_error(plan.latents, expected) < 1e-4


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("answer_only", {}),
        ("explicit_cot", {}),
        ("coconut", {"num_latent": 0}),
        ("sim_cot", {"num_latent": 0}),
        ("onevl", {"num_latent": 0, "num_latent_vis": 0}),
    ],
)
def test_plan_rejects_latents_for_model_without_latent_tokens(name, settings):
    planner, sample = make_planner(make_method(name, **settings), {}), get_samples()[0]
    with pytest.raises(InputError, match=f"{name} model cannot compute latent states"):
        planner.plan(sample.images, prompt=sample.prompt, latents=True)


@pytest.mark.parametrize("post_norm_states", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_onevl_plan_latents_are_hidden_states_of_latent_block(post_norm_states):
    method, sample = (
        get_tiny_experiment().method.with_settings({"post_norm_states": post_norm_states}),
        get_samples()[0],
    )
    params = get_params(make_method("answer_only"))
    plan = make_planner(method, params).plan(sample.images, prompt=sample.prompt, answer=False, latents=True)
    reference, settings = TorchReference(method, params), method.settings
    block = (
        f"<|start-latent-vis|>{'<|latent-vis|>' * settings.num_latent_vis}<|end-latent-vis|>"
        f"{START_MARKER}{'<|latent|>' * settings.num_latent}{END_MARKER}"
    )
    block_ids, norm_calls = reference.encode_text(block), []
    final_norm = reference.model.model.language_model.norm
    with torch.no_grad(), final_norm.register_forward_hook(lambda _, x, y: norm_calls.append((x[0], y))):
        reference.run_model(sample, block_ids)
    [(before_norm, after_norm)] = norm_calls
    expected = (after_norm if post_norm_states else before_norm)[0, -len(block_ids) :]
    assert plan.latents.shape == expected.shape
    assert compute_relative_error(plan.latents, expected) < 1e-4


@pytest.mark.parametrize(
    ("name", "settings"), [("explicit_cot", {}), ("codi", {}), ("coconut", {"think": True}), ("answer_only", {})]
)
@pytest.mark.parametrize("uses_qwen_tokenizer", [True, False])
def test_assistant_prefix_starts_training_response(name, settings, uses_qwen_tokenizer, request):
    backbone = request.getfixturevalue("qwen_backbone") if uses_qwen_tokenizer else None
    processor = make_method(name, backbone, **settings).processor
    prefix_tokens = processor.get_assistant_prefix().tokens
    for sample in get_samples():
        response_tokens = processor.chat.encode_text(processor.format_response(processor.settings, sample))
        assert response_tokens[: len(prefix_tokens)] == prefix_tokens


def test_from_pretrained_identifies_released_baseline_by_name_or_method(explicit_cot_export, tmp_path):
    with pytest.raises(InputError, match="trained as explicit_cot, not codi"):
        Planner.from_pretrained(explicit_cot_export, method="codi")
    directory = copy_without_manifest(explicit_cot_export, tmp_path / "Baseline_cot_NAVSIM")
    planner = Planner.from_pretrained(directory, dtype="float32", draft_nodes=1, image_sizes=())
    assert (planner.method.name, planner.prompt_format.name) == ("explicit_cot", "navsim")
    request, chat = planner.prepare_sample(get_samples()[0]), planner.method.processor.chat
    assert request.assistant_prefix.text == ""
    recorded_ids = [*chat.encode_text("<think>Stop.</think><answer>[1.0, 2.0, 0.0]</answer>"), chat.end_of_turn_id]
    planner.generator.wrap_proposer = lambda output, request, proposer: make_replay_proposer(proposer, recorded_ids)
    [plan] = planner.run_requests([request], OutputOptions(answer=False, reasoning=True))
    assert (plan.reasoning, plan.answer) == ("Stop.", "[1.0, 2.0, 0.0]")
    renamed = shutil.move(directory, tmp_path / "mine")
    with pytest.raises(InputError, match="Set method"):
        Planner.from_pretrained(renamed)
    assert Planner.from_pretrained(renamed, method="explicit_cot").method.settings.think


@pytest.mark.parametrize("name", RELEASED_MODELS)
def test_open_method_identifies_released_model_by_exact_name(explicit_cot_export, tmp_path, name):
    method = open_method(ModelDirectory(copy_without_manifest(explicit_cot_export, tmp_path / name.upper())), None, {})
    assert (method.name, method.settings.prompt_format) == RELEASED_MODELS[name][:2]
    assert np.ravel(method.settings.image_sizes).tolist() == ([1920, 1080] if name.endswith("navsim") else [])


@pytest.mark.parametrize(
    "name",
    [
        "my_Baseline_cot_NAVSIM",
        "Baseline_cot_NAVSIM_v2",
        "not_OneVL_NAVSIM",
        "onevl",
        "run_navsim",
        "OneVL_NAVSIM/model",
    ],
)
def test_open_method_ignores_partial_match_of_released_name(explicit_cot_export, tmp_path, name):
    directory = ModelDirectory(copy_without_manifest(explicit_cot_export, tmp_path / name))
    with pytest.raises(InputError, match="Set method"):
        open_method(directory, None, {})
    assert open_method(directory, None, {}, "explicit_cot").settings.prompt_format is None


def test_missing_reasoning_has_no_teacher_targets_and_is_rejected_for_entire_file(tmp_path):
    unlabeled = dataclasses.replace(get_samples()[0], reasoning="")
    report = make_method("sim_cot", num_latent=2).make_validator()(unlabeled)
    assert not report.arrays["teacher_length"] and not report.arrays["step_counts"].any() and report.warnings
    processor = make_method("explicit_cot").processor
    assert processor.compute_max_new_tokens([unlabeled]) > 1024 > processor.compute_max_new_tokens(get_samples())
    write_test_set([unlabeled], epath.Path(tmp_path))
    with pytest.raises(InputError, match="no `think_steps`"):
        build_experiment(
            load_config("coconut:smoke", {"data.train": str(tmp_path / "test.jsonl")}), validate_data=False
        )


def test_assign_steps_to_latents_assigns_each_step_once():
    assert split_reasoning_steps(" It is 1.5 m off.  Stop!\nNow ") == ["It is 1.5 m off.", "Stop!", "Now"]
    assert assign_steps_to_latents("A. B. C.", 2) == ["A. B.", "C."]
    assert assign_steps_to_latents("A. B.", 3) == ["A.", "B.", ""]
    assert assign_steps_to_latents("", 2) == ["", ""]


def test_coconut_curriculum_ends_at_exported_settings():
    config = load_config("coconut:navsim", {})
    stages = [config.stages[name] for name in config.stage_order]
    assert [stage.settings.get("num_latent", config.settings.num_latent) for stage in stages] == [0, 2, 4, 6, 6]
    assert [stage.settings.get("think", False) for stage in stages] == [True, True, True, True, False]
    assert sum(stage.epochs for stage in stages) == 6


@pytest.mark.parametrize(
    ("settings", "expected_stages", "expected_decoders"),
    [
        ({"visual_decoder": False}, ["stage0", "stage1", "stage2", "head"], {"language_decoder"}),
        ({"language_decoder": False}, ["pretrain", "stage0", "stage1", "stage2", "head"], {"visual_decoder"}),
        ({"num_latent": 9, "num_latent_vis": 0}, ["stage0", "stage1", "stage2", "head"], {"language_decoder"}),
        ({"num_latent": 0, "num_latent_vis": 0}, ["stage0", "stage2"], set()),
    ],
)
def test_onevl_ablation_drops_disabled_stages_components_and_losses(settings, expected_stages, expected_decoders):
    config = load_smoke_config(**{f"settings__{key}": value for key, value in settings.items()})
    method = get_tiny_experiment().method.with_settings(settings)
    experiment = dataclasses.replace(get_tiny_experiment(), method=method)
    stages = {
        stage.name: stage for stage in build_experiment_stages(config, experiment, get_parameter_shapes(method, config))
    }
    assert list(stages) == expected_stages
    assert {name for name in method.component_names if name.endswith("_decoder")} == expected_decoders
    loss_names, sample = stages["stage2"].losses, experiment.train[0]
    method.make_validator(loss_names)(sample)
    inputs = encode_inputs(method, [sample], loss_names)
    losses = jax.eval_shape(lambda params: method.compute_losses(params, inputs, loss_names), get_param_shapes(method))
    assert set(losses) == set(loss_names) == {"main", *(name.removesuffix("_decoder") for name in expected_decoders)}
