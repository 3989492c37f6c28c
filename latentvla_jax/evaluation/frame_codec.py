"""The `--frame_tokenizer`, which decodes predicted codes and encodes ground-truth frames."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from latentvla_jax.inference.frame_decoder import CodebookFrameDecoder, FrameDecoder, decode_frames
from latentvla_jax.methods.export import MANIFEST, open_method
from latentvla_jax.sandbox.codebook import FrameCodebook
from latentvla_jax.utils.errors import InputError
from latentvla_jax.weights.frame_tokenizer import MAX_CODES_PER_FRAME, load_frame_tokenizer
from latentvla_jax.weights.model_directory import ModelDirectory


class FrameCodec(NamedTuple):
    """A frame decoder and its encoder, which maps a uint8 frame [height, width, 3] to codes [rows, columns]."""

    frame_decoder: FrameDecoder
    encode: Callable[[np.ndarray], np.ndarray]
    max_codes_per_frame: int = MAX_CODES_PER_FRAME

    @classmethod
    def load(cls, location: str) -> "FrameCodec":
        """Loads the codebook of the export at `location`, or Emu3.5's vision tokenizer if it is not an export."""
        directory = ModelDirectory(location)
        if not directory.find_file(MANIFEST):
            tokenizer = load_frame_tokenizer(location)
            return cls(tokenizer, lambda frame: tokenizer.encode(frame[None])[0])
        assets = open_method(directory, None, {}).assets
        if "frame_codebook" not in assets:
            raise InputError(f"--frame_tokenizer={location} has no frame codebook. Pass Emu3.5's vision tokenizer.")
        return cls(CodebookFrameDecoder(assets["frame_codebook"]), FrameCodebook(assets["frame_codebook"]).encode)

    def decode_grids(self, grids: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Returns a uint8 frame [height, width, 3] for each grid of codes [rows, columns]."""
        max_code, code_count = max((grid.max() for grid in grids), default=0), self.frame_decoder.codebook_size
        if max_code >= code_count:
            raise InputError(f"Frame code {max_code} is out of range: --frame_tokenizer has {code_count:,} codes.")
        return decode_frames(self.frame_decoder, grids)
