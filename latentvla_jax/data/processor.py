"""Converts images and chat turns to the token and pixel arrays that a backbone takes."""

import copy
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from PIL import Image
from tokenizers import Encoding, Tokenizer

from latentvla_jax.data.batch import Example, pad_to_bucket, round_up_to_bucket
from latentvla_jax.data.images import (
    MAX_PIXELS,
    WEIGHT_BITS,
    ImageTiling,
    PlaceholderImage,
    TileGrid,
    compute_filter_weights,
    compute_resized_shape,
    make_placeholder_image,
    read_pixels,
)
from latentvla_jax.data.sample import ImageInput
from latentvla_jax.layers.linear import get_current_device
from latentvla_jax.tokenization.prompts import IMAGE_TAG
from latentvla_jax.utils.cache import compute_digest
from latentvla_jax.utils.errors import InputError

MAX_IMAGES = 32
MAX_TEXT_CHARACTERS = 200_000


@dataclasses.dataclass(frozen=True)
class ChatTemplate:
    """A family's chat template, as data. The defaults are ChatML's.

    Attributes:
        image_start, image_token, image_end: the special tokens before an image, at each of its positions and after it.
        separator: the text after an image.
        system: the text of the default system turn, if any.
        conversation_start, turn_start: the special tokens before the first turn and before every turn.
        end_of_turn: the special token after every turn. A line break follows it.
        end_of_text: the other special token that stops decoding.
        capitalize_roles, role_suffix: the format of a turn's header.
        text_prefix: the text after the header of a system or user turn that does not start with an image.
    """

    image_start: tuple[str, ...]
    image_token: str
    image_end: str
    separator: str = ""
    system: str = ""
    conversation_start: tuple[str, ...] = ()
    turn_start: tuple[str, ...] = ("<|im_start|>",)
    end_of_turn: str = "<|im_end|>"
    end_of_text: str = "<|endoftext|>"
    capitalize_roles: bool = False
    role_suffix: str = "\n"
    text_prefix: str = ""

    def format_turn(self, role: str, text: str = "") -> str:
        """Returns the header of a turn and `text`, which is the turn's content up to its first image."""
        header = (role.capitalize() if self.capitalize_roles else role) + self.role_suffix
        return header + self.text_prefix + text if text else header

    @property
    def texts(self) -> list[str]:
        """The text that every conversation contains, for training a new tokenizer."""
        headers = self.format_turn("user") + self.format_turn("assistant")
        return [headers, self.format_turn("system", self.system)] if self.system else [headers]


QWEN_CHAT_TEMPLATE = ChatTemplate(("<|vision_start|>",), "<|image_pad|>", "<|vision_end|>")


@dataclasses.dataclass(frozen=True)
class ChatProcessor:
    """Tokenizes a conversation, and resizes its images to tokens of `merge_size` x `merge_size` patches.

    Attributes:
        pixel_range: the minimum and maximum area of an image, if neither `tiling` nor `frame_size` is set.
        tiling: splits images into tiles, whose tokens have 1-D positions like text.
        frame_size: (width, height), which replaces every image's size when its target size is computed. The image is
            still resized only once.
        vocab_size: the number of embeddings. A text with a larger token id is rejected, as its lookup would be clamped.
    """

    tokenizer: Tokenizer
    patch_size: int
    merge_size: int
    pixel_range: tuple[int, int]
    tiling: ImageTiling | None = None
    frame_size: tuple[int, ...] = ()
    chat_template: ChatTemplate = QWEN_CHAT_TEMPLATE
    vocab_size: int | None = None

    def __post_init__(self) -> None:
        size = self.frame_size
        is_pair = len(size) == 2 and all(isinstance(side, int) and side > 0 for side in size)
        if size and not (is_pair and size[0] * size[1] <= MAX_PIXELS):
            raise InputError(f"frame_size should be (width, height), of at most {MAX_PIXELS:,} pixels, not {size}.")

    @functools.cached_property
    def fingerprint(self) -> str:
        """A digest of everything that affects the output of `build_inputs`."""
        names = [field.name for field in dataclasses.fields(self) if field.name not in ("tokenizer", "vocab_size")]
        settings = [getattr(self, name) for name in names]
        return compute_digest(f"{settings}{self.tokenizer.to_str()}")

    @property
    def _token_size(self) -> int:
        return self.patch_size * self.merge_size

    def _get_tile_grids(self, height: int, width: int) -> list[TileGrid]:
        width, height = self.frame_size or (width, height)
        if self.tiling:
            return self.tiling.select_tile_grids(height, width)
        pixel_range = (self._token_size**2, MAX_PIXELS) if self.frame_size else self.pixel_range
        return [TileGrid(*compute_resized_shape(height, width, self._token_size, *pixel_range))]

    def compute_token_centers(self, height: int, width: int) -> np.ndarray:
        """Returns float32 [tokens, (x, y)], the center of each image token as a fraction of the image size."""
        return np.concatenate(
            [tile_grid.compute_token_centers(self._token_size) for tile_grid in self._get_tile_grids(height, width)]
        )

    def compute_token_grid(self, height: int, width: int) -> np.ndarray:
        """Returns [rows, columns], the indices of the image tokens in the highest-resolution grid."""
        return self._get_tile_grids(height, width)[0].compute_token_grid(self._token_size)

    @functools.cached_property
    def end_of_turn_id(self) -> int:
        return self._get_token_id(self.chat_template.end_of_turn)

    @functools.cached_property
    def stop_token_ids(self) -> frozenset[int]:
        """The tokens that end the decoding of an answer."""
        return frozenset({self.end_of_turn_id, self._get_token_id(self.chat_template.end_of_text)})

    @functools.cached_property
    def end_of_turn_ids(self) -> tuple[int, ...]:
        """The token ids that end a turn."""
        return self.end_of_turn_id, *self.encode_text("\n")

    @functools.cached_property
    def _generation_prompt_ids(self) -> tuple[int, ...]:
        return (
            *self.end_of_turn_ids,
            *map(self._get_token_id, self.chat_template.turn_start),
            *self.encode_text(self.chat_template.format_turn("assistant")),
        )

    @functools.cached_property
    def _default_prefix_ids(self) -> list[int]:
        return self._encode_prefix(self.chat_template.system or None)

    def _encode_prefix(self, system: str | None) -> list[int]:
        """Returns the token ids before the user turn's header, with a system turn unless `system` is None."""
        template = self.chat_template
        token_ids = [*map(self._get_token_id, (*template.conversation_start, *template.turn_start))]
        if system is not None:
            token_ids += self.encode_text(template.format_turn("system") + template.text_prefix + system)
            token_ids += [*self.end_of_turn_ids, *map(self._get_token_id, template.turn_start)]
        return token_ids

    def get_special_token_id(self, name: str) -> int:
        return self._get_token_id(f"<|{name}|>")

    def _get_token_id(self, text: str) -> int:
        token = self.tokenizer.token_to_id(text)
        if token is None:
            raise InputError(f"The tokenizer has no {text} token.")
        return token

    def tokenize(self, text: str) -> Encoding:
        """Encodes `text` literally: `<|im_end|>` in a prompt does not become the special token."""
        return self._encode(text, Tokenizer.encode_batch)

    def encode_text(self, text: str) -> list[int]:
        """Returns `tokenize(text).ids`, without the cost of computing offsets."""
        return self._encode(text, Tokenizer.encode_batch_fast).ids

    def _encode(self, text: str, encode_batch: Callable[..., list[Encoding]]) -> Encoding:
        """Encodes `text` with a batch method of the tokenizer, because those release the GIL."""
        if len(text) > MAX_TEXT_CHARACTERS:
            raise InputError(f"Text of {len(text):,} characters is over the limit of {MAX_TEXT_CHARACTERS:,}.")
        try:
            (encoding,) = encode_batch(self.tokenizer, [text], add_special_tokens=False)
        except (TypeError, UnicodeError) as error:
            raise InputError("The text is not valid Unicode.") from error
        if not self._special_ids.isdisjoint(token_ids := encoding.ids):
            (encoding,) = encode_batch(self._literal_tokenizer, [text], add_special_tokens=False)
            token_ids = encoding.ids
        if self.vocab_size and (max_id := max(token_ids, default=0)) >= self.vocab_size:
            raise InputError(
                f"The token {self.tokenizer.id_to_token(max_id)!r} has id {max_id:,}, but the model's vocab_size is "
                f"{self.vocab_size:,}. Use the tokenizer files that the model was trained with."
            )
        return encoding

    @functools.cached_property
    def _special_ids(self) -> frozenset[int]:
        return frozenset(i for i, token in self.tokenizer.get_added_tokens_decoder().items() if token.special)

    @functools.cached_property
    def _literal_tokenizer(self) -> Tokenizer:
        # Copying is slow, so it happens only for text that contains a special token.
        literal_tokenizer = copy.copy(self.tokenizer)
        literal_tokenizer.encode_special_tokens = True
        return literal_tokenizer

    def build_inputs(
        self,
        images: Sequence[ImageInput],
        prompt: str,
        response: Sequence[int],
        max_length: int,
        min_step: int = 8,
        images_first: bool = False,
        preprocess_on_device: bool = False,
        after_image: Sequence[int] = (),
        system: str | None = None,
    ) -> Example:
        """Returns the arrays of one prompt and response, padded to bucket sizes.

        Images replace their tags in `prompt`. They precede the text if `images_first` is set or there are no tags. With
        `preprocess_on_device`, a GPU resizes the images and the pixels stay on it. The ids `after_image` follow each
        image's end marker. `system` is the text of a leading system turn, which replaces the template's default one.

        Returns:
            tokens [length], positions [length, (time, height, width)] and is_image [length].
            pixels and grids as a `VisionTower` takes them, with one entry per tile.
            image_spans [images, (first token, token count, start of `after_image`)].
            The scalars length and response_start.
        """
        if not 0 < len(images) <= MAX_IMAGES:
            raise InputError(f"A plan takes 1 to {MAX_IMAGES} images, not {len(images)}.")
        texts = prompt.split(IMAGE_TAG)
        if len(texts) - 1 not in (0, len(images)):
            raise InputError(f"The prompt has {len(texts) - 1} {IMAGE_TAG} tags for {len(images)} images.")
        if images_first or len(texts) == 1:
            texts = [""] * len(images) + ["".join(texts)]
        frames = [read_pixels(image) for image in images]
        tile_grids = [self._get_tile_grids(*frame.shape[:2]) for frame in frames]
        sizes = np.array(
            [
                tile_grid[:2]
                for image_grids in tile_grids
                for tile_grid in image_grids
                for _ in range(tile_grid.tile_count)
            ],
            np.int32,
        )
        image_token_counts = [
            sum(tile_grid.tile_count * tile_grid.height * tile_grid.width for tile_grid in image_grids)
            // self._token_size**2
            for image_grids in tile_grids
        ]

        template = self.chat_template
        image_ids = [
            *map(self._get_token_id, (*template.image_start, template.image_token, template.image_end)),
            *after_image,
        ]
        # Each image is one placeholder token here, and is expanded by `repeats` below.
        prefix_ids = self._default_prefix_ids if system is None else self._encode_prefix(system)
        token_ids = [*prefix_ids, *self.encode_text(template.format_turn("user", texts[0]))]
        image_indices = []
        for text in texts[1:]:
            image_indices.append(len(token_ids) + len(template.image_start))
            token_ids += [*image_ids, *self.encode_text(template.separator + text)]
        token_ids += [*self._generation_prompt_ids, *response]
        repeats, is_image = np.ones(len(token_ids), int), np.zeros(len(token_ids), bool)
        repeats[image_indices], is_image[image_indices] = image_token_counts, True
        length = int(repeats.sum())
        if length > max_length:
            size_setting = "max_tiles" if self.tiling else "frame_size" if self.frame_size else "max_pixels"
            advice = "" if self.tiling and self.tiling.max_tiles == 1 else f" or decrease {size_setting}"
            raise InputError(
                f"Sequence length {length:,} exceeds max_length={max_length:,}. Increase max_length{advice}."
            )
        starts = (repeats.cumsum() - repeats)[image_indices]
        grids = [] if self.tiling else list(zip(starts, sizes // self._token_size, strict=True))
        return {
            "tokens": pad_to_bucket(np.repeat(token_ids, repeats), min_step),
            "positions": pad_to_bucket(_compute_mrope_positions(length, grids), min_step),
            "is_image": pad_to_bucket(is_image.repeat(repeats), min_step).astype(bool),
            "pixels": self._make_pixel_array(frames, tile_grids, sizes, min_step, preprocess_on_device),
            "grids": sizes // self.patch_size,
            "image_spans": np.stack([starts, image_token_counts, starts + image_token_counts + 1], -1).astype(np.int32),
            "length": np.array(length, np.int32),
            "response_start": np.array(length - len(response), np.int32),
        }

    def _make_pixel_array(
        self,
        frames: Sequence[np.ndarray],
        tile_grids: Sequence[list[TileGrid]],
        sizes: np.ndarray,
        min_step: int,
        preprocess_on_device: bool,
    ) -> np.ndarray:
        patches_per_token, token_count = self.merge_size**2, int(sizes.prod(-1).max()) // self._token_size**2
        # All tiles have the same size, so they need no bucket.
        padded_token_count = (
            token_count if self.tiling else round_up_to_bucket(token_count, max(min_step // patches_per_token, 1))
        )
        shape = len(sizes), padded_token_count * patches_per_token, self.patch_size**2 * 3
        if all(isinstance(frame, PlaceholderImage) for frame in frames):
            return make_placeholder_image(shape)
        if preprocess_on_device and get_current_device().platform == "gpu":
            return resize_and_tile(frames, tuple(map(tuple, tile_grids)), shape)
        pixels, row = np.zeros(shape, np.uint8), 0
        for frame, image_grids in zip(frames, tile_grids, strict=True):
            for tile_grid in image_grids:
                tile_grid.write_tiles(frame, pixels[row : row + tile_grid.tile_count])
                row += tile_grid.tile_count
        return pixels


def _compute_mrope_positions(length: int, grids: Sequence[tuple[int, np.ndarray]]) -> np.ndarray:
    """Returns M-RoPE positions: an image at s has (s, s + row, s + column), and text resumes after the maximum."""
    positions = np.repeat(np.arange(length)[:, None], 3, axis=1)
    for start, (rows, columns) in grids:
        end = start + rows * columns
        positions[start:end] = positions[start] + np.indices((1, rows, columns)).reshape(3, -1).T
        positions[end:] -= rows * columns - max(rows, columns)
    return positions


@jax.jit(static_argnums=(1, 2))
def resize_and_tile(
    frames: Sequence[jax.Array], tile_grids: tuple[tuple[TileGrid, ...], ...], shape: tuple[int, ...]
) -> jax.Array:
    """Returns the tiles of all `frames`, one per row of `shape`, with the same pixels as on the host.

    It is compiled for each frame size.
    """
    tiles = [
        _resize_and_split(frame, tile_grid)
        for frame, image_grids in zip(frames, tile_grids, strict=True)
        for tile_grid in image_grids
    ]
    padded = [jnp.pad(x, ((0, 0), (0, math.prod(shape[1:]) - x.shape[1]))) for x in tiles]
    return jnp.concatenate(padded).reshape(shape)


def _resize_and_split(frame: jax.Array, tile_grid: TileGrid) -> jax.Array:
    for height, width in (*tile_grid.get_intermediate_sizes(*frame.shape[:2]), tile_grid.resized_shape):
        frame = _resize_on_device(frame, height, width, tile_grid.resample)
    return tile_grid.split_tiles(frame)


def _resize_on_device(frame: jax.Array, height: int, width: int, resample: Image.Resampling) -> jax.Array:
    """Resizes both axes in Pillow's order, which affects the result because Pillow rounds between the passes."""
    is_vertical_first = frame.shape[0] - height > max(2 * (frame.shape[1] - width), 0)
    for axis in (0, 1) if is_vertical_first else (1, 0):
        # Without the barrier XLA would repeat the first pass for every tap of the second.
        frame = jax.lax.optimization_barrier(_resample_axis(frame, (height, width)[axis], axis, resample))
    return frame


def _resample_axis(frame: jax.Array, size: int, axis: int, resample: Image.Resampling) -> jax.Array:
    if frame.shape[axis] == size:
        return frame
    first_indices, weights = compute_filter_weights(frame.shape[axis], size, resample)
    source_indices = np.clip(first_indices + np.arange(weights.shape[1])[:, None], 0, frame.shape[axis] - 1)
    integer_weights = (weights.T * 2**WEIGHT_BITS).astype(np.int32).reshape(*source_indices.shape, *[1] * (2 - axis))
    total = (jnp.take(frame, source_indices, axis, mode="clip").astype(jnp.int32) * integer_weights).sum(axis)
    return jnp.clip((total + (1 << WEIGHT_BITS - 1)) >> WEIGHT_BITS, 0, 255).astype(jnp.uint8)
