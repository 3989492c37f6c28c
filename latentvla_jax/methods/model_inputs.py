"""The typed arrays that a `Method` receives, and the state that it passes to the decode loop."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import flax.struct
import jax

from latentvla_jax.layers.sharding import gather_positions
from latentvla_jax.models.decoder import DecoderOutput, KVCache

Batch = Mapping[str, jax.Array]
"""Named arrays with a leading batch axis, as the input pipeline stacks a `Processor`'s examples."""


class ImageInputs(NamedTuple):
    """The vision tower's inputs, with one entry for each image or tile.

    Attributes:
        pixels: uint8 [batch, tiles, patches, values].
        grids: [batch, tiles, (rows, columns)], in patches.
    """

    pixels: jax.Array
    grids: jax.Array


@flax.struct.dataclass
class ModelInputs:
    """A batch of right-padded sequences.

    Attributes:
        tokens: [batch, length].
        positions: [batch, length, (time, height, width)], the rotary positions.
        is_image: bool [batch, length], true where an image feature replaces the token.
        image_spans: [batch, images, (first token, token count, first position after the image's end marker)].
        length: [batch], the token count without padding.
        response_start: [batch], the position of the assistant's first token.
        images: the pixels. None once they have been encoded at inference.
        response: [batch, response length], the target tokens. None at inference.
        response_length: [batch]. None at inference.
        extras: the arrays that the method's processor adds, by name.
        memory: the state from earlier frames, for a method that implements `SupportsMemory`.
    """

    tokens: jax.Array
    positions: jax.Array
    is_image: jax.Array
    image_spans: jax.Array
    length: jax.Array
    response_start: jax.Array
    images: Any = None
    response: Any = None
    response_length: Any = None
    extras: Batch = flax.struct.field(default_factory=dict)
    memory: Batch = flax.struct.field(default_factory=dict)

    @classmethod
    def from_batch(cls, batch: Mapping[str, Any], memory: Batch | None = None) -> "ModelInputs":
        """Sorts the arrays of `batch` into fields. Those that are not fields become `extras`.

        An array of `batch` replaces the array of the same name in `memory`.
        """
        extras = dict(batch)
        memory = {name: extras.pop(name, array) for name, array in (memory or {}).items()}
        images = ImageInputs(extras.pop("pixels"), extras.pop("grids"))
        fields = {name: extras.pop(name) for name in _ARRAY_FIELDS if name in extras}
        return cls(**fields, images=images, extras=extras, memory=memory)

    @property
    def batch_size(self) -> int:
        return len(self.tokens)


_ARRAY_FIELDS = [f.name for f in dataclasses.fields(ModelInputs) if f.name not in ("images", "extras", "memory")]


class PrefillState(NamedTuple):
    """The state from which decoding starts.

    Attributes:
        hidden: [batch, hidden size], the last position's hidden state before the final norm.
        cache: the KV cache.
        lengths: [batch], the number of filled slots in `cache`.
        positions: [batch], the next rotary position, which differs from the length after an image.
    """

    hidden: jax.Array
    cache: KVCache
    lengths: jax.Array
    positions: jax.Array


def make_prefill_state(decoder_output: DecoderOutput, positions: jax.Array, lengths: jax.Array) -> PrefillState:
    """Returns the state after the first `lengths` [batch] tokens of a sequence with rotary `positions`."""
    last_index = lengths - 1
    next_positions = gather_positions(positions, last_index)[:, 0] + 1
    return PrefillState(
        gather_positions(decoder_output.hidden, last_index), decoder_output.cache, lengths, next_positions
    )
