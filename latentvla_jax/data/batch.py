"""The types of examples and batches, and their padding to a few shapes, each of which is compiled once."""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np

Arrays = dict[str, np.ndarray]
"""Named host arrays, such as the assets of a method."""

Example = dict[str, np.ndarray]
"""The named arrays of one sample, without a batch axis."""

HostBatch = dict[str, np.ndarray]
"""The arrays of several examples, padded and stacked along a new axis 0."""

Shapes = Mapping[str, tuple[int, ...]]


@dataclasses.dataclass(frozen=True)
class TokenArrayNames:
    """The names of an example's token arrays. An example need not have every array that is named.

    Attributes:
        sequences: arrays [tokens, ...] whose axis 0 a decoder processes. Length buckets minimize their padding.
        patches: arrays [images, patches, ...] of image patches. Length buckets minimize their padding too.
        counts: scalar token counts, whose distributions data validation reports under "lengths".
    """

    sequences: tuple[str, ...] = ()
    patches: tuple[str, ...] = ()
    counts: tuple[str, ...] = ()

    def extend(self, sequences: tuple[str, ...] = (), counts: tuple[str, ...] = ()) -> "TokenArrayNames":
        """Returns a copy with `sequences` and `counts` appended."""
        return dataclasses.replace(self, sequences=self.sequences + sequences, counts=self.counts + counts)


def round_up_to_bucket(size: int, min_step: int = 8) -> int:
    """Rounds `size` up to one of 16 sizes per power of two, which adds at most 6%, or to a multiple of `min_step`."""
    step = max(min_step, 1 << max(size.bit_length() - 5, 0))
    return -(-max(size, 1) // step) * step


def pad_to_bucket(values: Sequence | np.ndarray, min_step: int = 8) -> np.ndarray:
    """Returns `values` as int32, zero-padded along axis 0 to `round_up_to_bucket(len(values), min_step)`."""
    values = np.asarray(values, np.int32)
    output = np.zeros((round_up_to_bucket(len(values), min_step), *values.shape[1:]), np.int32)
    output[: len(values)] = values
    return output


def compute_max_shapes(examples: Sequence[Example]) -> Shapes:
    """Returns the elementwise maximum of each array's shape over `examples`."""
    return {
        key: tuple(map(max, zip(*(example[key].shape for example in examples), strict=True))) for key in examples[0]
    }


def collate_examples(examples: Sequence[Example], min_shapes: Shapes | None = None) -> HostBatch:
    """Stacks `examples`. Each array is zero-padded to its maximum shape over `examples` and `min_shapes`."""
    batch = {}
    for key, shape in compute_max_shapes(examples).items():
        shape = tuple(map(max, shape, min_shapes[key])) if min_shapes else shape
        batch[key] = np.zeros((len(examples), *shape), examples[0][key].dtype)
        for batch_index, example in enumerate(examples):
            batch[key][batch_index, ...][tuple(slice(size) for size in example[key].shape)] = example[key]
    return batch
