"""Validates a config against its data, model and mesh, and builds each stage's training step and data loader."""

import functools
import logging
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from jax.sharding import Mesh
from ml_collections import ConfigDict

from latentvla_jax.data.batch import HostBatch, collate_examples
from latentvla_jax.data.data_source import to_data_source
from latentvla_jax.data.input_pipeline import DataLoader
from latentvla_jax.data.sample import Sample
from latentvla_jax.layers.sharding import FlatParams
from latentvla_jax.methods.capabilities import has_memory
from latentvla_jax.methods.model_inputs import Batch
from latentvla_jax.training.experiment import Experiment
from latentvla_jax.training.initialization import get_parameter_shapes, has_added_tokens
from latentvla_jax.training.memory_estimate import ArraySpecs, MemoryEstimate, select_stack_config
from latentvla_jax.training.rollout import Rollout
from latentvla_jax.training.stages import Stage, build_stages
from latentvla_jax.training.train_step import BatchSharder, TrainStep, pad_to_global_shape
from latentvla_jax.utils.errors import InputError, add_error_context

log = logging.getLogger(__name__)


class StageRuntime(NamedTuple):
    """The objects that run one stage. `largest_batch` contains specs, not arrays. Only GRPO has a `rollout`."""

    train_step: TrainStep
    data_loader: DataLoader
    batch_sharder: BatchSharder
    largest_batch: ArraySpecs
    memory_estimate: MemoryEstimate
    rollout: Rollout | None = None

    def prepare_batch(self, params: FlatParams, local_batch: HostBatch, stage_step: int) -> Batch:
        """Returns the global batch of `stage_step`. In a GRPO stage, first adds the completions and their rewards."""
        if self.rollout:
            indices_and_seeds = [
                self.data_loader.get_sample_and_seed(stage_step, index) for index in self.batch_sharder.local_indices
            ]
            local_batch = self.rollout(params, local_batch, indices_and_seeds)
        return self.batch_sharder.shard_batch(local_batch)


def build_experiment_stages(config: ConfigDict, experiment: Experiment, paths: Collection[str]) -> list[Stage]:
    """Returns the stages of `config` for `experiment`, whose parameters have the given `paths`."""
    method = experiment.method
    return build_stages(
        config,
        len(experiment.train),
        paths,
        method.loss_names,
        method.disabled_names,
        len(experiment.hard_subset or ()),
    )


def build_validated_stages(config: ConfigDict, experiment: Experiment, mesh: Mesh) -> list[Stage]:
    """Returns the stages of `config`. Raises InputError if they cannot train the method on `mesh`. Reads no samples."""
    stages = build_experiment_stages(config, experiment, get_parameter_shapes(experiment.method, config))
    for stage in stages:
        BatchSharder(mesh, stage.batch_size, config.micro_batch_size)  # Validates the batch size.
    trains_embeddings = any("decoder/embed_tokens/weight" in stage.trainable for stage in stages)
    if not trains_embeddings and has_added_tokens(experiment.method):
        raise InputError(
            "The settings add tokens to the vocabulary, but no stage trains their embeddings. "
            "With adapters, add decoder/(embed_tokens|lm_head) to --config.lora.also_train."
        )
    hard_only_names = [stage.name for stage in stages if config.stages[stage.name].hard_only]
    if hard_only_names and not experiment.hard_subset:
        log.info("data.hard_scenes is not set, so %s will use all scenes", " and ".join(hard_only_names))
    return stages


class Trainer:
    """The builder of each stage's runtime, for training, `memory` and benchmarks. It has no weights or files.

    Attributes:
        stages: the result of `build_validated_stages`, which is called unless the result is passed in.
        shapes: the float32 spec of every parameter, by path.
        trained_paths: the paths of the parameters that any stage trains.
    """

    def __init__(self, config: ConfigDict, experiment: Experiment, mesh: Mesh, stages: Sequence[Stage] = ()) -> None:
        self.config, self.experiment, self.mesh = config, experiment, mesh
        self.stages = list(stages) or build_validated_stages(config, experiment, mesh)
        self.shapes = get_parameter_shapes(experiment.method, config)
        self.trained_paths = frozenset().union(*(stage.trainable for stage in self.stages))

    def get_data_seed(self, stage: Stage) -> int:
        """Returns the shuffle seed of `stage`, which differs between stages."""
        return (self.config.seed * 1009 + stage.steps.start) % 2**32

    def build_stage_runtime(self, stage: Stage, params: Any, capacity: int, use_buckets: bool = True) -> StageRuntime:
        """Returns the runtime of `stage` for the shapes and dtypes of `params`, on devices with `capacity` bytes."""
        config, experiment = self.config, self.experiment
        sharder = BatchSharder(self.mesh, stage.batch_size, config.micro_batch_size)
        method = experiment.method.with_settings(stage.settings)
        params = stage.add_reference_params(params, lambda leaf: leaf)
        samples, shape_table = experiment.train, experiment.stage_shapes.get(stage.name, experiment.shapes)
        if stage.hard_only and (hard_subset := experiment.hard_subset):
            samples = hard_subset
            shape_table = shape_table and {key: shapes[hard_subset.indices] for key, shapes in shape_table.items()}
        rollout = Rollout(method, stage.grpo, samples, config.data.metric_cache, sharder) if stage.grpo else None
        encode_example: Any = (
            rollout.encode_example
            if rollout
            else functools.partial(method.processor.encode_example, losses=stage.losses)
        )
        if rollout or not use_buckets:
            shape_table = None
        sequences = to_data_source(samples).drives if has_memory(method) else ()
        seed = self.get_data_seed(stage)
        loader = DataLoader(
            samples,
            encode_example,
            stage.batch_size,
            seed,
            len(stage.steps),
            shape_table,
            sequences,
            method.processor.token_array_names,
        )
        largest_batch = sharder.make_abstract_batch(loader.buckets.max_shapes, loader.dtypes)
        stack_config, estimate = select_stack_config(method, stage, config, sharder, params, largest_batch, capacity)
        train_step = TrainStep(method.with_stack_config(stack_config), stage, config, self.mesh, params)
        return StageRuntime(train_step, loader, sharder, largest_batch, estimate, rollout)

    def build_validation_batch(self, stage: Stage, samples: Sequence[Sample]) -> Batch:
        """Returns the global batch of `samples`, which are repeated if necessary to fill the last micro-batch."""
        train_sharder = BatchSharder(self.mesh, stage.batch_size, self.config.micro_batch_size)
        micro_batch_size = train_sharder.micro_batch_shape[1]
        batch_size = -(-len(samples) // micro_batch_size) * micro_batch_size
        sharder = BatchSharder(self.mesh, batch_size, train_sharder.examples_per_device)
        method, examples = self.experiment.method.with_settings(stage.settings), []
        for index in sharder.local_indices:
            sample = samples[index % len(samples)]
            with add_error_context(sample.source_location):
                examples.append(method.processor.encode_example(sample, stage.losses))
        return sharder.shard_batch(pad_to_global_shape(collate_examples(examples)))
