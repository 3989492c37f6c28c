"""The stages of a run. Each has its own trainable parameters, loss weights and optimizer."""

import dataclasses
import logging
import math
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

import optax
from ml_collections import ConfigDict

from latentvla_jax.training import grpo
from latentvla_jax.training.grpo import GRPOConfig
from latentvla_jax.utils.errors import InputError, make_unknown_name_error

log = logging.getLogger(__name__)

REFERENCE_PREFIX = "reference/"
"""Prefixes the paths of the reference policy: a frozen copy of the trainable parameters, kept during a GRPO stage."""


@dataclasses.dataclass(frozen=True, eq=False)
class Stage:
    """One resolved training stage.

    Attributes:
        steps: the stage's range of the run's global steps.
        trainable: the paths of the parameters that it trains.
        losses: the weight of each loss.
        settings: its overrides of the method's settings.
    """

    name: str
    steps: range
    batch_size: int
    trainable: frozenset[str]
    losses: Mapping[str, float]
    schedule: optax.Schedule
    settings: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    hard_only: bool = False
    grpo: GRPOConfig | None = None

    def add_reference_params(self, params: Mapping[str, Any], copy_leaf: Callable[[Any], Any]) -> dict[str, Any]:
        """Returns `params` with the reference policy added, if this is a GRPO stage and it is missing."""
        missing = [path for path in sorted(self.trainable) if self.grpo and REFERENCE_PREFIX + path not in params]
        return {**params, **{REFERENCE_PREFIX + path: copy_leaf(params[path]) for path in missing}}

    def split_params(self, params: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """Returns the trainable parameters and the frozen parameters."""
        frozen = {path: leaf for path, leaf in params.items() if path not in self.trainable}
        return {path: leaf for path, leaf in params.items() if path in self.trainable}, frozen


def drop_reference_params(params: Mapping[str, Any]) -> dict[str, Any]:
    return {path: leaf for path, leaf in params.items() if not path.startswith(REFERENCE_PREFIX)}


def build_stages(
    config: ConfigDict,
    sample_count: int,
    paths: Collection[str],
    loss_names: Collection[str],
    disabled_names: Collection[str] = (),
    hard_sample_count: int = 0,
) -> list[Stage]:
    """Returns the stages of `config` for a dataset of `sample_count` samples.

    Args:
        paths: the paths of the model's parameters.
        loss_names: the method's losses.
        disabled_names: the components and losses that the settings disable. A stage with no other loss is dropped.
        hard_sample_count: the size of the hard subset; 0 if there is none.
    """
    stages: list[Stage] = []
    for name in config.stage_order:
        stage_config = config.stages[name]
        batch_size = config.batch_size * stage_config.batch_multiple
        hard_only = bool(hard_sample_count and stage_config.hard_only)
        epoch_size = hard_sample_count if hard_only else sample_count
        step_count = stage_config.steps or math.ceil(stage_config.epochs * epoch_size / batch_size)
        if not step_count:
            continue
        step_count = config.steps_per_stage or step_count
        weights = {loss: weight for loss, weight in stage_config.losses.items() if weight}
        grpo_config = GRPOConfig(**stage_config.grpo) if "grpo" in stage_config else None
        valid_losses = grpo.GRPO_LOSSES if grpo_config else loss_names
        for loss in weights.keys() - valid_losses:
            raise make_unknown_name_error("loss", loss, valid_losses)
        if weights and not weights.keys() - disabled_names:
            log.info("Skipping stage %s: the settings disable all its losses", name)
            continue
        weights = {loss: weight for loss, weight in weights.items() if loss not in disabled_names}
        patterns = [pattern for pattern in stage_config.train if pattern.partition("/")[0] not in disabled_names]
        trainable = frozenset(
            path for path in _match_paths(patterns, paths) if not _is_frozen_by_lora(path, config.lora)
        )
        if not trainable or not weights:
            raise InputError(
                f"Stage {name} trains nothing: check its `train` and `losses`, or remove it from stage_order."
            )
        warmup_steps = min(stage_config.warmup_steps, step_count // 4)  # A short stage must still reach its peak.
        schedule = optax.warmup_cosine_decay_schedule(0.0, stage_config.learning_rate, warmup_steps, step_count)
        start_step = stages[-1].steps.stop if stages else 0
        steps, settings = range(start_step, start_step + step_count), dict(stage_config.settings)
        stages.append(Stage(name, steps, batch_size, trainable, weights, schedule, settings, hard_only, grpo_config))
    if not stages:
        raise InputError(f"stage_order={tuple(config.stage_order)} has no stage to run.")
    return stages


def _match_paths(patterns: Collection[str], paths: Collection[str]) -> list[str]:
    """Returns the paths that start with one of `patterns`. Raises InputError for a pattern without a match."""
    matched_paths = []
    for pattern in patterns:
        matches = [path for path in paths if re.match(f"(?:{pattern})(/|$)", path)]
        if not matches:
            raise make_unknown_name_error("parameter path", pattern, sorted({path.partition("/")[0] for path in paths}))
        matched_paths += matches
    return matched_paths


def _is_frozen_by_lora(path: str, lora: ConfigDict) -> bool:
    """Returns whether adapters are trained instead of the parameter at `path`."""
    is_exempt = path.endswith(("/lora_a", "/lora_b")) or (lora.also_train and re.match(lora.also_train, path))
    return bool(lora.rank) and path.partition("/")[0] in lora.parts and not is_exempt
