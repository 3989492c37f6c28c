"""The first half of a GRPO step, driven by the host: samples a group of plans for each scene, and computes rewards."""

import functools
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from flax.traverse_util import unflatten_dict
from jax.sharding import NamedSharding, PartitionSpec

from latentvla_jax.data.batch import Example, HostBatch, round_up_to_bucket
from latentvla_jax.data.sample import Sample
from latentvla_jax.inference.generation import Generator
from latentvla_jax.inference.outputs import Plan
from latentvla_jax.inference.request import Request
from latentvla_jax.layers.sharding import FlatParams
from latentvla_jax.methods.base import Method
from latentvla_jax.methods.capabilities import init_batch_memory
from latentvla_jax.tokenization.prompts import detect_prompt_format
from latentvla_jax.training.experiment import sample_evenly
from latentvla_jax.training.grpo import GRPOConfig, RewardFunction, compute_advantages, get_reward_names
from latentvla_jax.training.train_step import BatchSharder

_LENGTH_SAMPLE_COUNT = 64


class Rollout:
    """Samples completions on each local device, with a full copy of the policy in its compute dtype.

    The samples depend only on the weights and on each example's seed, and so not on the mesh or on resumption.

    Attributes:
        max_tokens: the maximum length of a completion.
        seconds: the durations of "sampling" and "reward" in the last call.
    """

    def __init__(
        self, method: Method, config: GRPOConfig, samples: Sequence[Sample], metric_cache: str, sharder: BatchSharder
    ) -> None:
        self.method, self.config, self._samples, self._sharder = method, config, samples, sharder
        self._metric_cache, self._assistant_prefix = metric_cache, method.processor.get_assistant_prefix()
        response_length = max(map(method.processor.count_response_tokens, sample_evenly(samples, _LENGTH_SAMPLE_COUNT)))
        completion_length = response_length - len(self._assistant_prefix.tokens) + 1
        self.max_tokens = config.max_new_tokens or round_up_to_bucket(completion_length + completion_length // 4)
        self.seconds: dict[str, float] = {}
        self._replicate = jax.jit(self._cast_params, out_shardings=NamedSharding(sharder.mesh, PartitionSpec()))

    def encode_example(self, sample: Sample) -> Example:
        """Returns the prompt's arrays, and zeros for the arrays that `__call__` fills in."""
        group_size = self.config.group
        return self.method.processor.encode_prompt(sample, low_latency=False).arrays | {
            "completion_ids": np.zeros((group_size, self.max_tokens), np.int32),
            "completion_lengths": np.zeros(group_size, np.int32),
            "old_log_probs": np.zeros((group_size, self.max_tokens), np.float32),
            **{name: np.zeros(group_size, np.float32) for name in ("advantages", *get_reward_names(self.config))},
        }

    def __call__(self, params: FlatParams, batch: HostBatch, indices_and_seeds: Sequence[tuple[int, int]]) -> HostBatch:
        """Fills in and returns this host's `batch`. `indices_and_seeds` has each example's (sample index, seed)."""
        start_time = time.perf_counter()
        samples = [self._samples[index] for index, _ in indices_and_seeds]
        seeds = np.stack(
            [np.random.SeedSequence(seed).generate_state(self.config.group) for _, seed in indices_and_seeds]
        )
        requests = [self._make_request(sample, batch, index) for index, sample in enumerate(samples)]
        groups = self.sample_groups(params, requests, seeds)
        for index, member in np.ndindex(seeds.shape):
            plan = groups[index][member]
            length = batch["completion_lengths"][index, member] = len(plan.log_probs)
            batch["completion_ids"][index, member, :length] = plan.tokens["answer"]
            batch["old_log_probs"][index, member, :length] = plan.log_probs
        sampled_time = time.perf_counter()
        rewards = self._reward_function.compute_rewards(
            samples, [[plan.waypoints for plan in group] for group in groups]
        )
        total = np.sum([weight * rewards[name] for name, weight in self.config.weights.items()], axis=0)
        batch["advantages"][:] = compute_advantages(total)
        values = total, *(rewards[name] for name in self.config.weights)
        for name, value in zip(get_reward_names(self.config), values, strict=True):
            batch[name][:] = value
        self.seconds = {"sampling": sampled_time - start_time, "reward": time.perf_counter() - sampled_time}
        return batch

    def sample_groups(self, params: FlatParams, requests: Sequence[Request], seeds: np.ndarray) -> list[list[Plan]]:
        """Returns a group of plans for each request. Each device decodes one micro-batch of scenes at a time."""
        names = self.method.available_outputs["answer"]
        replicated = self._replicate({path: leaf for path, leaf in params.items() if path.partition("/")[0] in names})
        chunk_size, devices, generator = (
            self._sharder.examples_per_device,
            self._sharder.mesh.local_devices,
            self._generator,
        )
        chunks = [slice(start, start + chunk_size) for start in range(0, len(requests), chunk_size)]

        def sample_on_device(device_index: int) -> list[list[list[Plan]]]:
            device = devices[device_index]
            local_params = unflatten_dict({path: _get_local_copy(x, device) for path, x in replicated.items()}, sep="/")
            with jax.default_device(device):
                options = self.config.temperature, self.max_tokens, init_batch_memory(self.method, 1)
                return [
                    generator.sample_answers(local_params, requests[chunk], seeds[chunk], *options)
                    for chunk in chunks[device_index :: len(devices)]
                ]

        with ThreadPoolExecutor(len(devices)) as pool:
            by_device = list(pool.map(sample_on_device, range(len(devices))))
        return [
            group for index in range(len(chunks)) for group in by_device[index % len(devices)][index // len(devices)]
        ]

    @functools.cached_property
    def _reward_function(self) -> RewardFunction:
        return RewardFunction(self._metric_cache, self.config)

    @functools.cached_property
    def _generator(self) -> Generator:
        platform = self._sharder.mesh.local_devices[0].platform
        # A group already saturates a CPU, and too few draft tokens of sampled text are accepted to pay for more.
        return Generator(self.method, self.config.draft_nodes or (1 if platform == "cpu" else None), platform)

    def _cast_params(self, params: Mapping[str, jax.Array]) -> FlatParams:
        """Casts matrices to their component's compute dtype, as `Planner` does when it loads an export."""
        dtypes = {path: self.method.get_component(path.partition("/")[0]).compute_dtype for path in params}
        return {path: x.astype(dtypes[path]) if x.ndim > 1 and dtypes[path] else x for path, x in params.items()}

    def _make_request(self, sample: Sample, batch: HostBatch, index: int) -> Request:
        arrays = {name: array[index] for name, array in batch.items()}
        return Request(arrays, self._assistant_prefix, sample.prompt, detect_prompt_format(sample.prompt))


def _get_local_copy(array: jax.Array, device: Any) -> jax.Array:
    return next(shard.data for shard in array.addressable_shards if shard.device == device)
