"""Resolves a config into its data sources and method, and validates the training samples."""

import contextlib
import dataclasses
import functools
import json
import logging
import pickle
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental import multihost_utils
from ml_collections import ConfigDict

from latentvla_jax.data import sandbox
from latentvla_jax.data.batch import Arrays
from latentvla_jax.data.data_source import DataSource
from latentvla_jax.data.input_pipeline import ShapeTable
from latentvla_jax.data.input_summary import INPUT_SETTING_NAMES
from latentvla_jax.data.metric_cache import MetricCaches
from latentvla_jax.data.row_validation import (
    SINGLE_PROCESS,
    ProcessGroup,
    SampleReport,
    map_valid_items,
    validate_dataset,
)
from latentvla_jax.data.sample import Sample
from latentvla_jax.data.sources import SubsetDataSource, open_samples, read_scene_tokens, select_listed_scenes
from latentvla_jax.data.tokenizer import train_tokenizer
from latentvla_jax.methods import find_method
from latentvla_jax.methods.base import Method
from latentvla_jax.methods.processor import SampleValidator, build_tokenizer_corpus
from latentvla_jax.training.frame_codebooks import get_data_assets
from latentvla_jax.training.grpo import GRPOConfig, RewardFunction
from latentvla_jax.training.initialization import merge_pretrained_assets
from latentvla_jax.training.leakage import HeldOutIndex
from latentvla_jax.utils import distributed
from latentvla_jax.utils.cache import compute_digest
from latentvla_jax.utils.errors import InputError, add_error_context
from latentvla_jax.weights.backbone import create_backbone, read_backbone, select_backbone_family
from latentvla_jax.weights.model_directory import ModelDirectory

log = logging.getLogger(__name__)

_FIT_SAMPLE_COUNT = 256


class ValidationSpec(NamedTuple):
    """The function that validates one sample, and the cache key of its results: two arguments of `validate_dataset`."""

    validate_sample: Callable[[Sample], SampleReport]
    cache_key: str


def build_stage_methods(config: ConfigDict, method: Method) -> dict[str, Method]:
    """Returns the method of each stage that overrides a setting, by stage name."""
    methods = {name: method.with_settings(config.stages[name].settings) for name in config.stage_order}
    return {name: stage_method for name, stage_method in methods.items() if stage_method.settings != method.settings}


def build_reward_functions(config: ConfigDict, method: Method) -> dict[str, RewardFunction]:
    """Returns the reward function of each GRPO stage, by stage name."""
    names = [name for name in config.stage_order if "grpo" in config.stages[name]]
    if names and method.plan_output != "answer":
        raise InputError(f"Stage {names[0]} samples answers, but {config.method} does not plan in text.")
    return {name: RewardFunction(config.data.metric_cache, GRPOConfig(**config.stages[name].grpo)) for name in names}


def build_validation_specs(
    config: ConfigDict, method: Method, hard_tokens: Collection[str], held_out_index: HeldOutIndex | None
) -> dict[str, ValidationSpec]:
    """Returns the spec of `method`, including rewards, under "", then that of each stage whose method differs.

    Args:
        hard_tokens: the scene tokens of the hard subset.
        held_out_index: the test frames, which no training sample may have.
    """
    reward_checks = [
        (reward_function, hard_tokens if config.stages[name].hard_only else ())
        for name, reward_function in build_reward_functions(config, method).items()
    ]
    loss_names = sorted(
        {loss for name in config.stage_order for loss, weight in config.stages[name].losses.items() if weight}
    )
    reward_keys = [function.fingerprint + ",".join(sorted(tokens)) for function, tokens in reward_checks]
    validator = method.make_validator(loss_names)
    validate_sample = functools.partial(_validate_training_sample, validator, reward_checks, held_out_index)
    cache_key = ",".join([validator.fingerprint, *reward_keys, held_out_index.fingerprint if held_out_index else ""])
    return {"": ValidationSpec(validate_sample, cache_key)} | {
        name: make_validation_spec(stage_method.make_validator(trained_losses=()))
        for name, stage_method in build_stage_methods(config, method).items()
        if stage_method.make_validator(loss_names).fingerprint != validator.fingerprint
    }


def make_validation_spec(validator: SampleValidator) -> ValidationSpec:
    return ValidationSpec(validator, validator.fingerprint)


def _validate_training_sample(
    validator: SampleValidator,
    reward_checks: Sequence[tuple[RewardFunction, Collection[str]]],
    held_out_index: HeldOutIndex | None,
    sample: Sample,
) -> SampleReport:
    """Each reward function applies to the scene tokens paired with it, or to all samples if there are none."""
    for reward_function, tokens in reward_checks:
        if not tokens or sample.token in tokens:
            reward_function.validate_sample(sample)
    report = validator(sample)
    if held_out_index:
        held_out_index.check_sample(sample)
    return report


@dataclasses.dataclass(frozen=True)
class Experiment:
    """A method and its data.

    Attributes:
        test: the held-out samples; empty if there are none.
        assets: the arrays that were fitted to the training data.
        digests: identify the content of the data. Empty before data validation.
        shapes: the array shapes of every training sample. None for generated data, which is too costly to measure.
        stage_shapes: the same for each stage that overrides the method's settings.
        hard_subset: the subset that `data.hard_scenes` lists, if any.
    """

    method: Method
    train: Sequence[Sample]
    test: Sequence[Sample]
    assets: Arrays
    digests: dict[str, str]
    shapes: ShapeTable | None = None
    stage_shapes: Mapping[str, ShapeTable | None] = dataclasses.field(default_factory=dict)
    hard_subset: SubsetDataSource | None = None


def sample_evenly(samples: Sequence[Sample], count: int, block_size: int = 1) -> list[Sample]:
    """Returns at most `count` samples, in evenly spaced blocks of `block_size` consecutive samples.

    Invalid samples are skipped, because data validation reports them. If all are invalid, raises the first error.
    """
    total_blocks, selected_blocks = (-(-size // block_size) for size in (len(samples), count))
    starts = np.linspace(0, total_blocks - 1, min(selected_blocks, total_blocks), dtype=int) * block_size
    indices = [index for start in starts.tolist() for index in range(len(samples))[start : start + block_size]][:count]
    return list(map_valid_items(samples.__getitem__, indices)) or [samples[index] for index in indices]


def build_experiment(config: ConfigDict, validate_data: bool = True, assets: Arrays | None = None) -> Experiment:
    """Returns the experiment of `config`.

    Args:
        validate_data: whether to validate every sample.
        assets: the stored assets of a run that is being resumed. By default they are fitted to the data.
    """
    if not validate_data:
        return _create_experiment(config, assets)
    with _synchronize_if_distributed():
        experiment = _create_experiment(config, assets)
    return validate_experiment_data(config, experiment)


def validate_experiment_data(config: ConfigDict, experiment: Experiment) -> Experiment:
    """Validates every sample, and returns `experiment` with its digests and shapes. The hosts divide the work."""
    with _synchronize_if_distributed():
        if config.data.test_metric_cache:  # Otherwise a missing cache would be reported only after training.
            reward_function = RewardFunction(config.data.test_metric_cache, GRPOConfig(endpoint=0))
            scored_samples = sample_evenly(experiment.test or experiment.train, config.data.test_samples)
            with add_error_context("data.test_metric_cache"):
                MetricCaches(config.data.test_metric_cache).check_tokens(s.token for s in scored_samples if s.token)
            for sample in scored_samples:
                with add_error_context(f"data.test_metric_cache, for {sample.source_location}"):
                    reward_function.validate_sample(sample)
        specs = build_training_validation_specs(config, experiment)
    processes = SINGLE_PROCESS
    if jax.distributed.is_initialized():
        processes = ProcessGroup(jax.process_index(), jax.process_count(), _all_gather_results)
    method, thread_count = experiment.method, config.data.threads
    results = {
        name: _validate_samples(experiment.train, spec, thread_count, processes, held_out=False)
        for name, spec in specs.items()
    }
    train_digest, shapes, summary = results.pop("")
    method = apply_input_settings(config, method, summary)
    test_spec = make_validation_spec(method.make_validator())
    test_digest, _, _ = _validate_samples(experiment.test, test_spec, thread_count, processes, held_out=True)
    digests = {"training_rows": train_digest, "test_rows": test_digest}
    for name, reward_function in build_reward_functions(config, method).items():
        digests[f"{name}_scenes"] = reward_function.source
    if experiment.hard_subset:
        digests["hard_rows"] = compute_digest(experiment.hard_subset.indices.astype("<i8").tobytes())
    stage_shapes = {name: shape_table for name, (_, shape_table, _) in results.items()}
    return dataclasses.replace(experiment, method=method, digests=digests, shapes=shapes, stage_shapes=stage_shapes)


def apply_input_settings(config: ConfigDict, method: Method, summary: Mapping[str, Any]) -> Method:
    """Returns `method` with the inputs in the validation `summary` of all rows. `infer_settings` reads a selection."""
    settings = {name: summary[name] for name in INPUT_SETTING_NAMES if name in summary and name not in config.settings}
    return method.with_settings(settings) if settings else method


def build_training_validation_specs(config: ConfigDict, experiment: Experiment) -> dict[str, ValidationSpec]:
    """Returns the result of `build_validation_specs` for the training samples of `experiment`."""
    hard_tokens = read_scene_tokens(config.data.hard_scenes) if experiment.hard_subset else ()
    must_be_disjoint = config.data.train and config.data.test and not config.data.allow_shared_frames
    held_out_index = HeldOutIndex(experiment.test, config.data.threads) if must_be_disjoint else None
    return build_validation_specs(config, experiment.method, hard_tokens, held_out_index)


def _synchronize_if_distributed() -> contextlib.AbstractContextManager:
    """Prevents a host from starting data validation after another failed. Starts no backend in a single process."""
    return distributed.synchronize_errors() if jax.distributed.is_initialized() else contextlib.nullcontext()


def _open_data_sources(config: ConfigDict) -> tuple[DataSource, Sequence[Sample]]:
    """Returns the training samples and the test samples."""
    data = config.data
    train: DataSource
    test: Sequence[Sample] = ()
    if data.train:
        train = open_samples(data.train, data.image_root)
    elif not data.sandbox_scenes:
        raise InputError(f"The {config.preset} preset needs your data: --config.data.train=RECORDS or ROWS.jsonl")
    else:
        codebook, views = sandbox.fit_sandbox_codebook(), tuple(data.sandbox_views)
        train = sandbox.SandboxSamples(range(data.sandbox_scenes), codebook, views)
        test_seeds = range(sandbox.FIRST_TEST_SEED, sandbox.FIRST_TEST_SEED + data.test_samples)
        test = sandbox.SandboxSamples(test_seeds, codebook, views)
    if data.test:
        test = open_samples(data.test, data.image_root)
    return train, test


def _create_experiment(config: ConfigDict, stored_assets: Arrays | None) -> Experiment:
    method_class = find_method(config.method)
    train, test = _open_data_sources(config)
    assets = get_data_assets(train)
    init_directory = ModelDirectory(config.init_from) if config.init_from else None
    fit_samples = sample_evenly(train, _FIT_SAMPLE_COUNT)
    settings = method_class.make_settings(
        method_class.processor_class.infer_settings(fit_samples, assets) | config.settings.to_dict()
    )
    if stored_assets:
        assets = stored_assets
    else:
        fitted_assets = method_class.processor_class.compute_assets(settings, train)
        if init_directory:
            fitted_assets = merge_pretrained_assets(fitted_assets, init_directory, settings.trajectory_encoding)
        assets |= fitted_assets
    if init_directory:
        backbone = read_backbone(init_directory)
    else:
        text_config, vision_config = config.model.text.to_dict(), config.model.vision.to_dict()
        family = select_backbone_family(vision_config, config.model.family)
        tokenizer = train_tokenizer(
            build_tokenizer_corpus(
                method_class.processor_class, settings, assets, fit_samples, family.chat_template.texts
            )
        )
        backbone = create_backbone(tokenizer, text_config, vision_config, family.name)
    hard_subset = select_listed_scenes(train, config.data.hard_scenes) if config.data.hard_scenes else None
    method = method_class(backbone, settings, config.dtype, assets=assets)
    _check_data_matches_stages(config, method, fit_samples)
    return Experiment(method, train, test, assets, {}, hard_subset=hard_subset)


def _check_data_matches_stages(config: ConfigDict, method: Method, samples: Sequence[Sample]) -> None:
    if config.data.hard_scenes and not any(config.stages[name].hard_only for name in config.stage_order):
        raise InputError("No stage uses data.hard_scenes. Select one, as in --config.stages.grpo.hard_only=true.")
    methods = (method, *build_stage_methods(config, method).values())
    if any(variant.processor.needs_reasoning for variant in methods) and not any(
        sample.reasoning for sample in samples
    ):
        raise InputError(f"{config.method} learns from reasoning, but the training rows have no `think_steps`.")


def _all_gather_results(compute_result: Callable[[], Any]) -> list[Any]:
    """Returns the result of `compute_result` on each host. The pickles come from this job, never from a file."""
    with distributed.synchronize_errors():
        local_pickle = pickle.dumps(compute_result())
    (max_size,) = distributed.all_reduce_max([len(local_pickle)])
    padded_pickle = np.frombuffer(local_pickle.ljust(max_size), np.uint8)  # Unpickling ignores trailing bytes.
    return [pickle.loads(row.tobytes()) for row in multihost_utils.process_allgather(padded_pickle)]


def _validate_samples(
    samples: Sequence[Sample], spec: ValidationSpec, thread_count: int, processes: ProcessGroup, held_out: bool
) -> tuple[str, ShapeTable | None, dict[str, Any]]:
    """Returns the digest, the array shapes and the summary of `samples`. Generated samples are not validated."""
    if not samples or isinstance(samples, sandbox.SandboxSamples):
        return "", None, {}
    result = validate_dataset(samples, *spec, thread_count, held_out=held_out, process_group=processes)
    log.info("Checked %d rows: %s", len(samples), json.dumps(result.summary))
    return result.digest, result.shapes, result.summary
