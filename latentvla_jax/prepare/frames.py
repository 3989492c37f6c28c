"""Encodes a sample's images for storage, and tokenizes its future frames."""

import collections
import contextlib
import dataclasses
import io
import itertools
import os
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence

import numpy as np
from etils import epath
from PIL import Image

from latentvla_jax.data.batch import Arrays
from latentvla_jax.data.images import read_pixels, resize_into
from latentvla_jax.data.readers.dataset import Dataset
from latentvla_jax.data.records import RECORD_ASSETS_FILE, read_assets
from latentvla_jax.data.sample import ImageInput, Sample
from latentvla_jax.data.sandbox import FUTURE_SIZE
from latentvla_jax.sandbox.codebook import FrameCodebook
from latentvla_jax.tokenization.frames import parse_frames
from latentvla_jax.utils.cache import compute_digest
from latentvla_jax.utils.errors import InputError, add_error_context
from latentvla_jax.utils.files import get_file_stat, resolve_path

_CODEBOOK_FRAME_COUNT, _CODEBOOK_PART_COUNT = 256, 64  # The sample of the dataset to which a codebook is fitted.


def is_image_available(image: ImageInput) -> bool:
    return not isinstance(image, str | os.PathLike) or get_file_stat(image) is not None


def encode_image(image: ImageInput) -> tuple[bytes, np.ndarray]:
    """Returns (encoded bytes, pixels) of `image`.

    Arrays are encoded as PNG. Decoding verifies that a file is intact.
    """
    pixels = read_pixels(image)
    if isinstance(image, bytes):
        return image, pixels
    if isinstance(image, str | os.PathLike):
        return epath.Path(image).read_bytes(), pixels
    Image.fromarray(pixels).save(png := io.BytesIO(), "PNG")
    return png.getvalue(), pixels


def rescale_cameras(sample: Sample, shapes: Sequence[tuple[int, ...]]) -> Sample:
    """Returns `sample` with its cameras rescaled to the image `shapes`, because users resize images but not logs."""
    if sample.cameras and len(sample.cameras) != len(shapes):
        raise InputError(f"The sample has {len(sample.cameras)} cameras for {len(shapes)} images.")
    cameras = tuple(camera.with_size(*shape[1::-1]) for camera, shape in zip(sample.cameras, shapes, strict=False))
    camera = sample.camera and sample.camera.with_size(*shapes[-1][1::-1])
    return dataclasses.replace(sample, camera=camera, cameras=cameras)


def embed_images(sample: Sample, all_cameras: bool) -> Sample:
    """Returns `sample` with its images and views as encoded bytes, as a record stores them."""
    images, pixels = zip(*map(encode_image, sample.images), strict=True)
    content_by_id = {id(image): content for image, content in zip(sample.images, images, strict=True)}
    views = {
        name: content_by_id.get(id(image)) or encode_image(image)[0]
        for name, image in sample.views.items()
        if all_cameras or id(image) in content_by_id
    }
    sample = rescale_cameras(sample, [frame.shape for frame in pixels])
    return dataclasses.replace(sample, images=images, views=views)


@dataclasses.dataclass(frozen=True)
class FutureFrameEncoder:
    """Encodes future frames with the Emu3.5 tokenizer, or with a small codebook fitted to the dataset.

    Attributes:
        name: changes whenever the codes' meaning does.
        encode: resized frames, uint8 [n, height, width, 3], to int32 [n, rows, columns].
        assets: the arrays that a model needs to decode the codes to images.
    """

    name: str
    resize: Callable[[ImageInput], np.ndarray]
    encode: Callable[[np.ndarray], np.ndarray]
    assets: Arrays = dataclasses.field(default_factory=dict)
    lock: threading.Lock = dataclasses.field(default_factory=threading.Lock)


def load_future_frame_encoder(location: str | None, dataset: Dataset) -> FutureFrameEncoder | None:
    """Loads `location`: "none", "codebook", records whose codebook to reuse, or a tokenizer (default: Emu3.5's)."""
    if location == "none" or not dataset.needs_tokenizer:
        return None
    if location == "codebook":
        if not (frames := list(_sample_codebook_frames(dataset))):
            raise InputError("No future frame could be read, so no codebook can be fitted. Check --root.")
        return _make_codebook_encoder(FrameCodebook.fit(frames))
    if location and get_file_stat(resolve_path(location) / RECORD_ASSETS_FILE):
        return _make_codebook_encoder(FrameCodebook(read_assets(resolve_path(location))["frame_codebook"]))

    from latentvla_jax.weights.frame_tokenizer import RELEASED_FRAME_TOKENIZER, load_frame_tokenizer

    try:
        tokenizer = load_frame_tokenizer(location or RELEASED_FRAME_TOKENIZER)
    except (InputError, OSError) as error:
        raise type(error)(f"{error} (--frame_tokenizer=codebook and =none need no weights.)") from error
    return FutureFrameEncoder(f"ibq:{tokenizer.fingerprint}", tokenizer.resize, tokenizer.encode)


def _make_codebook_encoder(codebook: FrameCodebook) -> FutureFrameEncoder:
    return FutureFrameEncoder(
        f"codebook:{compute_digest(codebook.patches.tobytes())[:16]}",
        _resize_future_frame,
        lambda frames: np.stack([codebook.encode(frame) for frame in frames]),
        {"frame_codebook": codebook.patches},
    )


def _resize_future_frame(image: ImageInput) -> np.ndarray:
    resized = np.empty((*FUTURE_SIZE[::-1], 3), np.uint8)
    resize_into(read_pixels(image), resized)
    return resized


def _sample_codebook_frames(dataset: Dataset) -> Iterator[np.ndarray]:
    parts = dataset.parts[:: -(-len(dataset.parts) // _CODEBOOK_PART_COUNT)]
    for part in parts:
        images = (
            image for sample in part.read_samples() for image in sample.future_images if is_image_available(image)
        )
        for image in itertools.islice(images, _CODEBOOK_FRAME_COUNT // len(parts)):
            with contextlib.suppress(InputError):  # The error is raised later, with the sample's location.
                yield _resize_future_frame(image)


def encode_future_frames(
    samples: Sequence[Sample], encoder: FutureFrameEncoder | None, allow_missing: bool
) -> list[list[np.ndarray]]:
    """Returns each sample's code grids. Existing future tokens are kept, and a shared frame is encoded once."""
    grids: list[list[np.ndarray]] = []
    keys: list[list[Hashable]] = []
    frames: dict[Hashable, np.ndarray] = {}
    for sample in samples:
        with add_error_context(sample.source_location):
            grids.append(parse_frames(sample.future()))
            if grids[-1] and encoder and encoder.assets:
                raise InputError("The sample already has future tokens, which are incompatible with a fitted codebook.")
            images = _get_available_frames(sample.future_images, allow_missing) if encoder and not grids[-1] else ()
            keys.append([image if isinstance(image, str) else id(image) for image in images])
            for key, image in zip(keys[-1], images, strict=True):
                if encoder and key not in frames:
                    frames[key] = encoder.resize(image)
    codes = _encode_frames(encoder, frames) if encoder else {}
    return [
        existing_grids or [codes[key] for key in sample_keys]
        for existing_grids, sample_keys in zip(grids, keys, strict=True)
    ]


def _encode_frames(encoder: FutureFrameEncoder, frames: dict[Hashable, np.ndarray]) -> dict[Hashable, np.ndarray]:
    by_shape = collections.defaultdict(list)
    for key, frame in frames.items():
        by_shape[frame.shape].append(key)
    codes: dict[Hashable, np.ndarray] = {}
    for keys in by_shape.values():
        batch = np.stack([frames[key] for key in keys])
        with encoder.lock:  # Serializes access to the accelerator.
            codes.update(zip(keys, encoder.encode(batch), strict=True))
    return codes


def _get_available_frames(images: Sequence[ImageInput], allow_missing: bool) -> Sequence[ImageInput]:
    missing = [image for image in images if not is_image_available(image)]
    if missing and not allow_missing:
        raise InputError(
            f"Future frame {missing[0]!s} does not exist. Some downloads, such as navtrain, omit future frames: "
            "--allow_missing_future keeps such samples, without future tokens."
        )
    return () if missing else images
