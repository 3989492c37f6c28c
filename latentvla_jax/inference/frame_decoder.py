"""Decodes a model's predicted frame codes to images, with its own codebook or with the frame tokenizer."""

import itertools
import logging
import os
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from latentvla_jax.models.ibq import IBQConfig
from latentvla_jax.sandbox.codebook import FrameCodebook
from latentvla_jax.tokenization.frames import repair_frames
from latentvla_jax.utils.cache import compute_digest
from latentvla_jax.utils.errors import InputError
from latentvla_jax.weights.frame_tokenizer import MAX_CODES_PER_FRAME, RELEASED_FRAME_TOKENIZER, load_frame_tokenizer

log = logging.getLogger(__name__)

AUTO_TOKENIZER = "auto"
TokenizerLocation = str | os.PathLike | None
_MAX_CODEBOOK_SIZE = 10**6


class FrameDecoder(Protocol):
    """Decodes grids of codes below `codebook_size`. `fingerprint` identifies its weights."""

    codebook_size: int
    fingerprint: str

    def decode(self, codes: np.ndarray) -> np.ndarray:
        """int32 [n, rows, columns] -> uint8 [n, height, width, 3]."""


class CodebookFrameDecoder:
    """The `FrameDecoder` of a model that was trained in the sandbox."""

    def __init__(self, patches: np.ndarray) -> None:
        self._codebook, self.codebook_size = FrameCodebook(patches), len(patches)
        self.fingerprint = compute_digest(patches.tobytes())

    def decode(self, codes: np.ndarray) -> np.ndarray:
        return np.stack([self._codebook.decode(grid) for grid in codes])


def load_frame_decoder(tokenizer: TokenizerLocation, processor: Any, devices: Sequence[Any]) -> FrameDecoder | None:
    """Returns the decoder for a `processor` with `SupportsFutureFrames`, or None.

    A tokenizer that the caller names must load. If the default one does not, the result is None and a warning.
    """
    is_explicit, codebook_size = tokenizer not in (AUTO_TOKENIZER, None), processor.frame_vocabulary.codebook_size
    if "frame_codebook" in processor.assets:
        if is_explicit:
            raise InputError(f"This model has its own frame codebook, so {tokenizer} cannot decode its frames.")
        return CodebookFrameDecoder(processor.assets["frame_codebook"])
    if tokenizer is None:
        return None
    if is_explicit:
        return _load_matching_tokenizer(tokenizer, processor, devices)
    reason: object = f"the model's {codebook_size:,} codes are not those of {RELEASED_FRAME_TOKENIZER}."
    if codebook_size == IBQConfig().codebook_size:
        try:
            return _load_matching_tokenizer(RELEASED_FRAME_TOKENIZER, processor, devices)
        except (InputError, OSError) as error:
            reason = error
    log.warning("Future frames stay as tokens until frame_tokenizer names a directory that can decode them: %s", reason)
    return None


def _load_matching_tokenizer(location: str | os.PathLike, processor: Any, devices: Sequence[Any]) -> FrameDecoder:
    """Loads a frame tokenizer, and raises if it is not the one that encoded the model's training frames."""
    decoder, codebook_size = load_frame_tokenizer(location, devices), processor.frame_vocabulary.codebook_size
    advice = "Pass the tokenizer that encoded the training frames."
    if decoder.codebook_size != codebook_size:
        raise InputError(
            f"The model has {codebook_size:,} frame codes, but frame_tokenizer {location} has "
            f"{decoder.codebook_size:,}. {advice}"
        )
    trained_id = processor.assets.get("frame_tokenizer")
    if trained_id is not None and trained_id.tobytes() != f"ibq:{decoder.fingerprint}".encode():
        raise InputError(f"The model was trained on the codes of other weights than those of {location}. {advice}")
    return decoder


def parse_future_text(text: str, decoder: FrameDecoder | None) -> tuple[dict[int, np.ndarray], list[str]]:
    """Returns the grids that `decoder` can decode, by frame number, and a description of each error in `text`."""
    return repair_frames(text, decoder.codebook_size if decoder else _MAX_CODEBOOK_SIZE, MAX_CODES_PER_FRAME)


def decode_frames(decoder: FrameDecoder, grids: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Returns an image for each grid. Consecutive grids of one shape are decoded as a batch."""
    return [image for _, group in itertools.groupby(grids, np.shape) for image in decoder.decode(np.stack(list(group)))]
