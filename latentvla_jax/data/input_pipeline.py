"""The Grain input pipeline, which groups samples into length buckets and batches them.

A batch depends only on the seed and the step: not on the hosts, the devices or the step at which a run resumed.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence

import grain
import numpy as np

from latentvla_jax.data.batch import Example, HostBatch, Shapes, TokenArrayNames, collate_examples, compute_max_shapes
from latentvla_jax.data.sample import Sample
from latentvla_jax.utils.errors import add_error_context

# Length buckets: the fewest batch shapes, and therefore compilations, that keep padding small.

MAX_BUCKETS = 16
# The target. It adds to each sample's rounding to a bucket size, which is 3% on average and at most 6%.
_MAX_PADDING_FRACTION = 0.035
_MIN_STEPS_PER_BUCKET = 8  # A bucket with fewer steps does not amortize its compilation.
_PATCHES_PER_TOKEN = 4

ShapeTable = Mapping[str, np.ndarray]
"""Maps each array's name to its shape in every sample: [samples, dimensions]."""


@dataclasses.dataclass(frozen=True)
class Buckets:
    """A bucket assignment. Sample i is padded to `shapes[index[i]]`, or to `shapes[0]` if `index` is None."""

    shapes: list[Shapes]
    index: np.ndarray | None = None

    @property
    def max_shapes(self) -> Shapes:
        """The elementwise maximum of the buckets' shapes."""
        return {
            key: tuple(map(max, zip(*(shapes[key] for shapes in self.shapes), strict=True))) for key in self.shapes[0]
        }


def count_token_positions(shapes: ShapeTable, names: TokenArrayNames) -> np.ndarray:
    """Returns the number [...] of sequence and image tokens that the models process, for shapes [..., dimensions]."""
    sequence_tokens = sum(shape[..., 0] for key, shape in shapes.items() if key in names.sequences)
    image_tokens = sum(
        shape[..., :2].prod(-1) // _PATCHES_PER_TOKEN for key, shape in shapes.items() if key in names.patches
    )
    return np.asarray(sequence_tokens + image_tokens, np.int64)


def plan_buckets(table: ShapeTable, num_steps: int, names: TokenArrayNames) -> Buckets:
    """Starts with one bucket, and greedily applies the split that saves the most padding until the target is met."""
    sample_count = len(next(iter(table.values())))
    required_positions = count_token_positions(table, names).sum()
    min_bucket_size = sample_count * _MIN_STEPS_PER_BUCKET / num_steps
    groups = [np.arange(sample_count)]
    splits = [_find_best_split(table, groups[0], min_bucket_size, names)]
    max_shapes = {key: shapes.max(0) for key, shapes in table.items()}
    padded_positions = int(count_token_positions(max_shapes, names)) * sample_count
    while len(groups) < MAX_BUCKETS and padded_positions * (1 - _MAX_PADDING_FRACTION) > required_positions:
        best_index = max(range(len(groups)), key=lambda index: splits[index][0])
        saved_positions, subgroups = splits[best_index]
        if not saved_positions:
            break
        padded_positions -= saved_positions
        groups[best_index : best_index + 1] = subgroups
        splits[best_index : best_index + 1] = [
            _find_best_split(table, subgroup, min_bucket_size, names) for subgroup in subgroups
        ]
    bucket_shapes: list[Shapes] = [
        {key: tuple(shapes[group].max(0).tolist()) for key, shapes in table.items()} for group in groups
    ]
    bucket_indices = np.zeros(sample_count, np.int8)
    for bucket_index, group in enumerate(groups):
        bucket_indices[group] = bucket_index
    return Buckets(bucket_shapes, bucket_indices)


def _find_best_split(
    table: ShapeTable, group: np.ndarray, min_bucket_size: float, names: TokenArrayNames
) -> tuple[int, list[np.ndarray]]:
    """Returns the token positions that the best threshold on one dimension saves, and the two subgroups of `group`."""
    table = {key: shapes[group] for key, shapes in table.items() if key in names.sequences + names.patches}
    counts = np.arange(1, len(group) + 1)
    best_split: tuple[int, list[np.ndarray]] = (0, [])
    for sizes in (column for shapes in table.values() for column in shapes.T if np.ptp(column)):
        order = np.argsort(sizes, kind="stable")
        # The padded positions of a bucket with the first, or the last, `counts` samples of `order`.
        prefix_costs, suffix_costs = (
            count_token_positions({key: np.maximum.accumulate(shapes[indices]) for key, shapes in table.items()}, names)
            * counts
            for indices in (order, order[::-1])
        )
        is_valid = (np.diff(sizes[order]) > 0) & (np.minimum(counts[:-1], counts[-2::-1]) >= min_bucket_size)
        savings = np.where(is_valid, prefix_costs[-1] - prefix_costs[:-1] - suffix_costs[-2::-1], 0)
        if savings.max() > best_split[0]:
            best_split = int(savings.max()), np.split(group[order], [savings.argmax() + 1])
    return best_split


# Batches.

_PROBE_SAMPLE_COUNT = 64
_WINDOW_STEPS = 1024  # Samples are regrouped by bucket within windows of this many steps.


class DataLoader:
    """The `steps` batches of a stage, reshuffled every epoch.

    With a `table` of every sample's shapes, each batch comes from one length bucket, and `token_array_names` selects
    the arrays whose padding the buckets minimize. Without a table, batches are padded at least to the shapes of the
    first 64 samples, so that most batches share one compilation.

    With `drives`, the time-ordered sample indices of each driving sequence, every batch index iterates over
    sequences frame by frame.
    """

    def __init__(
        self,
        samples: Sequence[Sample],
        encode: Callable[[Sample], Example],
        batch_size: int,
        seed: int,
        steps: int,
        table: ShapeTable | None = None,
        drives: Sequence[np.ndarray] = (),
        token_array_names: TokenArrayNames | None = None,
    ) -> None:
        self._samples, self._encode, self._sequences = samples, encode, drives
        self._batch_size, self._seed, self._num_steps = batch_size, seed, steps
        self._order = grain.MapDataset.range(len(samples)).shuffle(seed).repeat()
        self._get_epoch_frames = functools.lru_cache(2)(self._shuffle_sequences)
        self._get_window_batches = functools.lru_cache(2)(self._group_window)
        probe_count = 1 if table else min(len(samples), _PROBE_SAMPLE_COUNT)
        probe_examples = [self.load_example(self._order[position]) for position in range(probe_count)]
        self.dtypes = {key: array.dtype for key, array in probe_examples[0].items()}
        self.buckets = Buckets([compute_max_shapes(probe_examples)])
        if table:
            if token_array_names is None:
                raise ValueError("token_array_names is required with a shape table.")
            # Sequences cannot be regrouped, so they are planned as one step, which always results in one bucket.
            bucketed_steps = 1 if drives else steps
            self.buckets = plan_buckets({key: table[key] for key in self.dtypes}, bucketed_steps, token_array_names)

    def load_example(self, index: int, augmentation_seed: int | None = None) -> Example:
        """Reads and encodes the sample at `index`."""
        sample = self._samples[index]
        with add_error_context(sample.source_location):
            return self._encode(dataclasses.replace(sample, augmentation_seed=augmentation_seed))

    def get_sample_and_seed(self, step: int, batch_index: int) -> tuple[int, int]:
        """Returns the index of the sample at `batch_index` in the batch of `step`, and its augmentation seed."""
        sample_index, _ = self.get_sample_and_shapes(step, batch_index)
        return sample_index, (self._seed << 64) + step * self._batch_size + batch_index

    def get_sample_and_shapes(self, step: int, batch_index: int) -> tuple[int, Shapes]:
        """Returns the index of the sample at `batch_index` in the batch of `step`, and the batch's padded shapes."""
        if self._sequences:  # An epoch's sequences are concatenated, and each batch index reads one contiguous block.
            block_size = -(-len(self._samples) // self._batch_size)
            frames = self._get_epoch_frames(step // block_size)
            return int(frames[(batch_index * block_size + step % block_size) % len(frames)]), self.buckets.shapes[0]
        if len(self.buckets.shapes) == 1:
            return self._order[step * self._batch_size + batch_index], self.buckets.shapes[0]
        sample_indices, shapes = self._get_window_batches(step // _WINDOW_STEPS)[step % _WINDOW_STEPS]
        return int(sample_indices[batch_index]), shapes

    def iterate_batches(
        self, start_step: int, threads: int, batch_indices: Sequence[int] | None = None
    ) -> grain.IterDataset:
        """Returns the batches from `start_step` on. `batch_indices` selects one host's examples of each batch."""
        batch_indices = range(self._batch_size) if batch_indices is None else batch_indices
        local_batch_size = len(batch_indices)

        def load_position(position: int) -> tuple[Example, Shapes]:
            step, batch_index = position // local_batch_size, batch_indices[position % local_batch_size]
            _, shapes = self.get_sample_and_shapes(step, batch_index)
            return self.load_example(*self.get_sample_and_seed(step, batch_index)), shapes

        def collate_batch(loaded: Sequence[tuple[Example, Shapes]]) -> HostBatch:
            return collate_examples([example for example, _ in loaded], loaded[0][1])

        positions = grain.MapDataset.range(start_step * local_batch_size, self._num_steps * local_batch_size)
        options = grain.ReadOptions(num_threads=threads, prefetch_buffer_size=local_batch_size + threads)
        return positions.map(load_position).to_iter_dataset(options).batch(local_batch_size, batch_fn=collate_batch)

    def _shuffle_sequences(self, epoch: int) -> np.ndarray:
        """Returns the sample indices of all sequences, concatenated in the random order of `epoch`."""
        order = np.random.default_rng([self._seed, epoch]).permutation(len(self._sequences))
        return np.concatenate([self._sequences[index] for index in order])

    def _group_window(self, window: int) -> list[tuple[np.ndarray, Shapes]]:
        """Returns a window's batches in random order: each bucket's full batches, and mixed ones of the remainders."""
        batch_size, buckets = self._batch_size, self.buckets
        assert buckets.index is not None
        start_step, end_step = window * _WINDOW_STEPS, min((window + 1) * _WINDOW_STEPS, self._num_steps)
        positions = range(start_step * batch_size, end_step * batch_size)
        sample_indices = np.array([self._order[position] for position in positions])
        batches, remainders = [], []
        for bucket_index, shapes in enumerate(buckets.shapes):
            members = sample_indices[buckets.index[sample_indices] == bucket_index]
            batched, remainder = np.split(members, [len(members) // batch_size * batch_size])
            batches += [(indices, shapes) for indices in batched.reshape(-1, batch_size)]
            remainders.append(remainder)
        batches += [(indices, buckets.max_shapes) for indices in np.concatenate(remainders).reshape(-1, batch_size)]
        return [batches[index] for index in np.random.default_rng([self._seed, window]).permutation(len(batches))]
