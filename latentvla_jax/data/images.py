"""Decodes, resizes and tiles images on the host. Resizing is bit-identical to Pillow's."""

import contextlib
import dataclasses
import functools
import io
import itertools
import math
import os
import re
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

import numpy as np
from etils import epath
from PIL import ExifTags, Image, ImageOps

from latentvla_jax.data.sample import ImageInput
from latentvla_jax.utils.errors import InputError

MAX_PIXELS = 80_000_000
MAX_TILES = 64
_MAX_ASPECT_RATIO = 200
_END_MARKERS = {"JPEG": b"\xff\xd9", "MPO": b"\xff\xd9", "PNG": b"IEND\xaeB`\x82"}
_16_BIT_RAW_MODE = re.compile(";16[BLN]")  # Pillow's raw modes for 16-bit data. For color it keeps the high bytes.
_TRANSPOSED_ORIENTATIONS = (5, 6, 7, 8)  # EXIF orientations that swap height and width.


WEIGHT_BITS = 22
_WEIGHT_SCALE = 2.0**WEIGHT_BITS
_BLOCK_VALUES = 3 << 16  # The approximate number of values resampled at a time, which fits in the CPU cache.


class PlaceholderImage(np.ndarray):
    """A placeholder for pixels of which only the shape is used. It takes no memory and is never resized."""


def make_placeholder_image(shape: tuple[int, ...]) -> PlaceholderImage:
    return np.broadcast_to(np.uint8(0), shape).view(PlaceholderImage)


def read_pixels(source: ImageInput) -> np.ndarray:
    """Returns `source` as RGB uint8 [height, width, 3], with its EXIF orientation applied."""
    if isinstance(source, str | os.PathLike | bytes):
        with _open_image(source) as image:
            is_16_bit = any(_16_BIT_RAW_MODE.search(str(tile.args)) for tile in getattr(image, "tile", ()))
            ImageOps.exif_transpose(image, in_place=True)
            return _convert_to_rgb(image, is_16_bit)
    if isinstance(source, Image.Image):
        with _wrap_image_errors("the image"):
            _validate_image(source)
            return _convert_to_rgb(ImageOps.exif_transpose(source))
    pixels = source if isinstance(source, PlaceholderImage) else np.asarray(source)
    if pixels.dtype != np.uint8 or pixels.ndim != 3 or pixels.shape[2] != 3 or not pixels.size:
        raise InputError(f"An image should be uint8 [height, width, 3], not {pixels.dtype} {list(pixels.shape)}.")
    _validate_image_size(*pixels.shape[:2])
    return pixels


def read_image_size(source: ImageInput) -> tuple[int, int]:
    """Returns the height and width of `read_pixels(source)`, reading only a file's header and end marker."""
    if not isinstance(source, str | os.PathLike | bytes):
        height, width, _ = read_pixels(source).shape
        return height, width
    with _open_image(source) as image:
        # The PNG plugin's `getexif` decodes the pixels, and a TIFF's size already reflects its orientation.
        is_transposed = (
            image.format != "TIFF"
            and Image.Image.getexif(image).get(ExifTags.Base.Orientation) in _TRANSPOSED_ORIENTATIONS
        )
        return (image.width, image.height) if is_transposed else (image.height, image.width)


@contextlib.contextmanager
def _wrap_image_errors(name: object) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError as error:
        root_options = "data.image_root, --image_base_path or prepare's --root"
        raise InputError(f"Image {name} does not exist. Check {root_options}.") from error
    except Image.UnidentifiedImageError as error:
        raise InputError(f"Cannot read {name}: not an image, or its header is truncated.") from error
    except MemoryError:
        raise
    except Exception as error:  # Pillow's plugins raise many exception types for a corrupt file.
        raise InputError(f"Cannot read {name}: {error}") from error


@contextlib.contextmanager
def _open_image(source: str | os.PathLike | bytes) -> Iterator[Image.Image]:
    """Yields the image with only its header read, and converts errors to an `InputError` that names it."""
    with (
        _wrap_image_errors("the encoded image" if isinstance(source, bytes) else source),
        io.BytesIO(source) if isinstance(source, bytes) else epath.Path(source).open("rb") as file,
    ):
        image = Image.open(file)
        _validate_image(image)
        _check_end_marker(file, _END_MARKERS.get(image.format or ""))
        yield image


def _validate_image(image: Image.Image) -> None:
    _validate_image_size(image.height, image.width)
    if image.format == "EPS":  # Pillow would run it through Ghostscript.
        raise InputError(
            "PostScript is not supported, because decoding it runs a program. Save the image as PNG or JPEG."
        )
    if image.mode == "F":
        raise InputError("The pixels are floats, whose range is unknown. Save the image with 8 or 16 bits per channel.")


def _validate_image_size(height: int, width: int) -> None:
    if height * width > MAX_PIXELS:
        raise InputError(f"A {width}x{height} image is over the limit of {MAX_PIXELS:,} pixels.")


def _check_end_marker(file: IO[bytes], marker: bytes | None) -> None:
    """Detects truncation without decoding, even if the file is zero-padded, which Pillow would decode as pixels."""
    if marker is None:
        return
    header_end = file.tell()
    file.seek(-len(marker), os.SEEK_END)
    if file.read() != marker:  # Some cameras append data after the marker. No format exceeds 8 bytes per pixel.
        file.seek(header_end)
        if marker not in file.read(8 * MAX_PIXELS):
            raise InputError("The file is truncated: its end marker is missing.")


def _convert_to_rgb(image: Image.Image, is_16_bit: bool = False) -> np.ndarray:
    """Returns RGB pixels. Alpha is dropped, as in the official OneVL training code."""
    if image.mode.startswith("I"):  # Pillow would clip these to white.
        values, is_16_bit = np.asarray(image), True
        if values.min() < 0 or values.max() >= 1 << 16:
            raise InputError("The pixel values do not fit in 16 bits, so the white level is unknown.")
        image = Image.fromarray((values >> 8).astype(np.uint8))
    elif image.mode == "P":  # A direct conversion to RGB warns about palette transparency.
        image = image.convert("RGBA")
    pixels = np.asarray(image if image.mode == "RGB" else image.convert("RGB"))
    if is_16_bit and pixels.max() < 16:
        raise InputError(
            "The image uses at most the low 12 of its 16 bits, so the white level is unknown. Save it with 8 bits "
            "per channel, or scale it to 16 bits."
        )
    return pixels


def resample_vertically(rows: np.ndarray, out: np.ndarray) -> None:
    """Resamples uint8 `rows` [height, bytes] to the height of `out` with Pillow's bicubic filter, as matmuls.

    The output is identical to Pillow's: its weights are integer multiples of 2**-22, so in float64 every product and
    sum is exact, in any order. It takes about half of Pillow's time for small changes of height, where long runs of
    output rows read consecutive windows of input rows.
    """
    first_rows, weights = compute_filter_weights(len(rows), len(out), Image.Resampling.BICUBIC)
    tap_count, block_height = weights.shape[1], max(_BLOCK_VALUES // rows.shape[1], 1)
    source, sums = np.empty((block_height + tap_count - 1, rows.shape[1])), np.empty((block_height, 1, rows.shape[1]))
    windows = np.lib.stride_tricks.sliding_window_view(source, tap_count, axis=0).swapaxes(1, 2)
    run_starts = np.flatnonzero(np.diff(first_rows) != 1) + 1
    for start, stop in itertools.pairwise(sorted({*range(0, len(out), block_height), *run_starts.tolist(), len(out)})):
        count, first_row = stop - start, first_rows[start]
        source[: count + tap_count - 1] = rows.take(
            range(first_row, first_row + count + tap_count - 1), axis=0, mode="clip"
        )
        # Computes twice the value, so that rounding is an integer increment and shift.
        values = np.matmul(2 * weights[start:stop, None], windows[:count], out=sums[:count])[:, 0].astype(np.int16)
        values += 1
        values >>= 1
        out[start:stop] = values.clip(np.int16(0), np.int16(255), out=values)


def _evaluate_bicubic(x: np.ndarray) -> np.ndarray:
    return np.where(x < 1, (1.5 * x - 2.5) * x * x + 1, (((x - 5) * x + 8) * x - 4) * -0.5)


def _evaluate_lanczos(x: np.ndarray) -> np.ndarray:
    return np.sinc(x) * np.sinc(x / 3)


_RESAMPLING_KERNELS = {
    Image.Resampling.BICUBIC: (_evaluate_bicubic, 2),
    Image.Resampling.LANCZOS: (_evaluate_lanczos, 3),
}
"""The kernel function and the support radius of each Pillow filter."""


@functools.lru_cache(16)
def compute_filter_weights(size: int, new_size: int, resample: Image.Resampling) -> tuple[np.ndarray, np.ndarray]:
    """Returns each output row's first source row, which may be negative, and the weights [new_size, taps]."""
    kernel, radius = _RESAMPLING_KERNELS[resample]
    scale = size / new_size
    filter_scale, centers = max(scale, 1.0), (np.arange(new_size) + 0.5) * scale
    first_rows, end_rows = (np.floor(centers + offset * filter_scale + 0.5).astype(int) for offset in (-radius, radius))
    rows = first_rows + np.arange((end_rows - first_rows).max())[:, None]
    x = np.abs((rows - centers + 0.5) * (1 / filter_scale))
    weights = kernel(x) * ((x < radius) & (rows >= 0) & (rows < np.minimum(end_rows, size)))
    weights /= weights.sum(0)
    return first_rows, np.ascontiguousarray(
        np.trunc(weights * _WEIGHT_SCALE + np.copysign(0.5, weights)).T / _WEIGHT_SCALE
    )


def compute_resized_shape(
    height: int, width: int, token_size: int, min_pixels: int, max_pixels: int
) -> tuple[int, int]:
    """Implements Qwen's `smart_resize`: the nearest multiples of `token_size` with an area within the limits."""
    if max(height, width) > _MAX_ASPECT_RATIO * min(height, width):
        raise InputError(f"A {width}x{height} image is more than {_MAX_ASPECT_RATIO} times as long as it is wide.")
    rows, columns = round(height / token_size), round(width / token_size)
    if rows * columns * token_size**2 > max_pixels:
        downscale = math.sqrt(height * width / max_pixels)
        rows, columns = (max(1, math.floor(side / downscale / token_size)) for side in (height, width))
    elif rows * columns * token_size**2 < min_pixels:
        upscale = math.sqrt(min_pixels / (height * width))
        rows, columns = (math.ceil(side * upscale / token_size) for side in (height, width))
    return rows * token_size, columns * token_size


def scale_to_longest_edge(height: int, width: int, longest_edge: int) -> tuple[int, int]:
    """Returns SmolVLM's intermediate (height, width): the same aspect ratio, with an even shorter edge."""
    aspect_ratio = width / height
    shorter_edge = int(longest_edge / aspect_ratio if width >= height else longest_edge * aspect_ratio)
    shorter_edge = max(shorter_edge + shorter_edge % 2, 1)
    return (shorter_edge, longest_edge) if width >= height else (longest_edge, shorter_edge)


def resize_into(pixels: np.ndarray, out: np.ndarray, resample: Image.Resampling = Image.Resampling.BICUBIC) -> None:
    """Resizes uint8 [height, width, 3] into a contiguous `out`."""
    is_small_vertical_resize = pixels.shape[1] == out.shape[1] and abs(len(pixels) - len(out)) * 16 < len(out)
    if pixels.shape == out.shape:
        out[:] = pixels
    elif is_small_vertical_resize and resample == Image.Resampling.BICUBIC:
        resample_vertically(pixels.reshape(len(pixels), -1), out.reshape(len(out), -1))
    else:
        out[:] = Image.fromarray(pixels).resize(out.shape[1::-1], resample)


class TileGrid(NamedTuple):
    """An image resized to `rows` x `columns` tiles of `height` x `width` pixels.

    If `prescale_edge` is not 0, the image is first resized so that its longest edge has that many pixels.
    """

    height: int
    width: int
    rows: int = 1
    columns: int = 1
    resample: Image.Resampling = Image.Resampling.BICUBIC
    prescale_edge: int = 0

    @property
    def tile_count(self) -> int:
        return self.rows * self.columns

    @property
    def resized_shape(self) -> tuple[int, int]:
        return self.rows * self.height, self.columns * self.width

    def get_intermediate_sizes(self, height: int, width: int) -> list[tuple[int, int]]:
        """Returns each (height, width) that an image of this size is resized to before `resized_shape`."""
        return [scale_to_longest_edge(height, width, self.prescale_edge)] if self.prescale_edge else []

    def compute_token_grid(self, token_size: int) -> np.ndarray:
        """Returns each token's sequence index. Tiles are consecutive, and each is in raster order."""
        token_rows, token_columns = self.height // token_size, self.width // token_size
        order = np.arange(self.tile_count * token_rows * token_columns).reshape(
            self.rows, self.columns, token_rows, token_columns
        )
        return order.swapaxes(1, 2).reshape(self.rows * token_rows, -1)

    def compute_token_centers(self, token_size: int) -> np.ndarray:
        """Returns [tokens, (x, y)] in sequence order, as fractions of the image size."""
        grid = self.compute_token_grid(token_size)
        centers = np.empty((grid.size, 2), np.float32)
        centers[grid] = ((np.moveaxis(np.indices(grid.shape), 0, -1) + 0.5) / grid.shape)[..., ::-1]
        return centers

    def split_tiles(self, resized: Any) -> Any:
        """Splits the `resized` image, a NumPy or JAX array, into [tiles, bytes]."""
        return resized.reshape(self.rows, self.height, self.columns, -1).swapaxes(1, 2).reshape(self.tile_count, -1)

    def write_tiles(self, frame: np.ndarray, output: np.ndarray) -> None:
        """Resizes `frame`, and writes each tile to the start of its row of the contiguous `output` [tiles, ...]."""
        tiles = output.reshape(self.tile_count, -1)[:, : self.height * self.width * 3]
        for size in self.get_intermediate_sizes(*frame.shape[:2]):
            resize_into(frame, intermediate := np.empty((*size, 3), np.uint8), self.resample)
            frame = intermediate
        if self.tile_count == 1:
            return resize_into(frame, tiles.reshape(self.height, self.width, 3), self.resample)
        resize_into(frame, resized := np.empty((*self.resized_shape, 3), np.uint8), self.resample)
        tiles[:] = self.split_tiles(resized)


@dataclasses.dataclass(frozen=True)
class ImageTiling:
    """InternVL's rule: at most `max_tiles` squares of `tile_size` pixels, and a thumbnail if there are several.

    SmolVLM's rule is the case `max_tiles=1`. `resample` and `prescale_edge` are those of `TileGrid`.
    """

    tile_size: int
    max_tiles: int
    resample: Image.Resampling = Image.Resampling.BICUBIC
    prescale_edge: int = 0

    def __post_init__(self) -> None:
        if not isinstance(self.max_tiles, int) or not 1 <= self.max_tiles <= MAX_TILES:
            raise InputError(f"max_tiles must be an integer from 1 to {MAX_TILES}, not {self.max_tiles!r}.")

    def _make_tile_grid(self, rows: int, columns: int) -> TileGrid:
        return TileGrid(self.tile_size, self.tile_size, rows, columns, self.resample, self.prescale_edge)

    @functools.cached_property
    def _candidate_grids(self) -> list[TileGrid]:
        """All tile grids, in order of increasing tile count."""
        counts = range(1, self.max_tiles + 1)
        return [
            self._make_tile_grid(tile_count // columns, columns)
            for tile_count in counts
            for columns in counts
            if tile_count % columns == 0
        ]

    def select_tile_grids(self, height: int, width: int) -> list[TileGrid]:
        """Returns the grid with the closest aspect ratio, followed by a thumbnail if it has several tiles.

        Ties go to the largest grid whose area is less than twice the image's.
        """
        aspect_errors = [
            abs(width / height - tile_grid.columns / tile_grid.rows) for tile_grid in self._candidate_grids
        ]
        min_error = min(aspect_errors)
        nearest = [
            tile_grid
            for tile_grid, error in zip(self._candidate_grids, aspect_errors, strict=True)
            if error == min_error
        ]
        large_enough = [
            tile_grid for tile_grid in nearest if 2 * height * width > tile_grid.tile_count * self.tile_size**2
        ]
        tile_grid = large_enough[-1] if large_enough else nearest[0]
        return [tile_grid, self._make_tile_grid(1, 1)] if tile_grid.tile_count > 1 else [tile_grid]
