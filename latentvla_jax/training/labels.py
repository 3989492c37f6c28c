"""Checks that the data has labels for the losses of each stage."""

import logging
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from ml_collections import ConfigDict

from latentvla_jax.data.data_source import to_data_source
from latentvla_jax.data.row_validation import map_valid_items
from latentvla_jax.data.sample import Sample
from latentvla_jax.methods.base import Method
from latentvla_jax.training.experiment import Experiment, sample_evenly
from latentvla_jax.training.frame_codebooks import (
    describe_codebook,
    get_codebook_id,
    get_data_assets,
    has_frame_loss,
    is_same_codebook,
)
from latentvla_jax.training.initialization import get_parameter_shapes
from latentvla_jax.training.stages import Stage
from latentvla_jax.training.trainer import build_experiment_stages
from latentvla_jax.utils.errors import InputError

log = logging.getLogger(__name__)


def find_unlabeled_losses(method: Method, stage: Stage, samples: Sequence[Sample]) -> dict[str, str]:
    """Maps each loss of `stage` for which none of `samples` has a label to the name of that label.

    Reads the samples in random order, and stops as soon as every loss has a label.
    """
    processor, unlabeled = method.with_settings(stage.settings).processor, None
    order = np.random.default_rng(0).permutation(len(samples)).tolist()
    for missing in map_valid_items(lambda index: processor.get_missing_labels(samples[index]), order):
        unlabeled = {loss: missing[loss] for loss in unlabeled or stage.losses if loss in missing}
        if not unlabeled:
            break
    return unlabeled or {}


def find_unlabeled_training_losses(experiment: Experiment, stage: Stage) -> dict[str, str]:
    """Returns the result of `find_unlabeled_losses` for the samples that `stage` trains on."""
    samples = experiment.hard_subset if stage.hard_only and experiment.hard_subset else experiment.train
    return find_unlabeled_losses(experiment.method, stage, samples)


def check_stage_labels(config: ConfigDict, experiment: Experiment, stages: Sequence[Stage] = ()) -> None:
    """Raises InputError if no training sample has the label of a loss, or the test data has another frame codebook.

    `stages` are built from `config` unless they are passed in.
    """
    stages = stages or build_experiment_stages(config, experiment, get_parameter_shapes(experiment.method, config))
    _check_training_labels(config, experiment, stages)
    if config.validate_every and any(has_frame_loss(experiment.method, stage) for stage in stages):
        _check_test_codebook(experiment)


def _check_test_codebook(experiment: Experiment) -> None:
    train_id = get_codebook_id(experiment.assets)
    test_id = get_codebook_id(get_data_assets(to_data_source(experiment.test)))
    if test_id and not is_same_codebook(train_id, test_id):
        raise InputError(
            f"The future frames of data.test use {test_id}, but those of data.train use {describe_codebook(train_id)}. "
            "Prepare both with the same frame tokenizer. --frame_tokenizer=RECORDS reuses a fitted codebook."
        )


def _check_training_labels(config: ConfigDict, experiment: Experiment, stages: Iterable[Stage]) -> None:
    method, messages = experiment.method, []
    for stage in stages:
        for loss, label in find_unlabeled_training_losses(experiment, stage).items():
            if loss in method.processor.required_teachers:
                continue  # Data validation requires a teacher array in every row, and explains how to compute it.
            if (component := method.loss_components.get(loss)) in config.settings:
                remedy = f"pass --config.settings.{component}=false"
            elif len(stage.losses) > 1:
                remedy = f"pass --config.stages.{stage.name}.losses.{loss}=0"
            else:
                remedy = "remove the stage from --config.stage_order"
            rows = "row of data.hard_scenes" if stage.hard_only else "training row"
            messages.append(
                f"Stage {stage.name} trains the loss {loss!r}, but no {rows} has {label}. Add it, or {remedy}."
            )
    if messages:
        raise InputError("\n".join(messages))


def select_validation_samples(config: ConfigDict, experiment: Experiment, stage: Stage) -> list[Sample]:
    """Returns a fixed selection of test samples. Empty if validation is disabled, and for a GRPO stage."""
    if not config.validate_every or stage.grpo:
        return []
    return sample_evenly(experiment.test, config.data.validation_samples)


def report_unvalidated_losses(
    config: ConfigDict, experiment: Experiment, stages: Iterable[Stage]
) -> Mapping[str, Mapping[str, str]]:
    """Logs and returns, by stage name, the losses whose label is missing from all validation samples."""
    unvalidated: dict[str, dict[str, str]] = {}
    for stage in stages:
        samples = select_validation_samples(config, experiment, stage)
        for loss, label in find_unlabeled_losses(experiment.method, stage, samples).items():
            unvalidated.setdefault(stage.name, {})[loss] = label
            log.warning(
                f"Stage {stage.name} cannot validate the loss {loss!r}: none of the {len(samples)} validation rows of "
                f"data.test has {label}. validation_{loss} and validation_loss will be null in metrics.jsonl"
            )
    return unvalidated
