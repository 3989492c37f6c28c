"""Detects training samples whose frame is also in the test data, by content rather than by name."""

import collections
import contextlib
import itertools
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from etils import epath
from PIL import Image

from latentvla_jax.data.images import read_pixels
from latentvla_jax.data.sample import ImageInput, Sample
from latentvla_jax.tokenization.trajectory import parse_waypoints
from latentvla_jax.utils.cache import compute_digest, compute_json_digest
from latentvla_jax.utils.errors import InputError
from latentvla_jax.utils.files import get_file_size
from latentvla_jax.utils.parallel import map_in_threads

_THUMBNAIL_SIZE = (32, 16)
_MAX_LUMINANCE_DIFFERENCE = 6  # Out of 255, in any pixel of a thumbnail. Re-encoding and resizing stay below it.
_MAX_CANDIDATES = 16  # The most test images that are decoded for one training sample.
_MIN_PROMPT_NUMBERS = 4  # Fewer numbers are not an ego state, and may be the same in every prompt.
_DOMINANT_COLOR_COUNT = 16
_MIN_DOMINANT_COLOR_FRACTION = 0.25  # Photographs have about 0.1, and sandbox frames over 0.3 even as JPEG.
# In the answers' units.
_MAX_ENDPOINT_DIFFERENCE = 0.11
_TWO_DECIMAL_TOLERANCE = 0.011
_ONE_DECIMAL_TOLERANCE = 0.056
_MAX_STATIONARY_DISPLACEMENT = 0.5
_SANDBOX_SCENE_PATTERN = re.compile(r"sandbox-\d+")
_DECIMAL_PATTERN = re.compile(r"\d\.\d+")


class _MatchKeys(NamedTuple):
    """The values that are compared without reading an image. Each is empty or zero if the sample has no such value.

    Attributes:
        image_size: the bytes of the encoded front image.
        answer_digest: of the prompt and an answer that is not a trajectory.
        ego_digest: of the decimal numbers in the prompt.
        coordinates: the x and y of each waypoint, flattened.
    """

    image_size: int = 0
    answer_digest: str = ""
    ego_digest: str = ""
    coordinates: tuple[float, ...] = ()
    log: str = ""
    token: str = ""

    @property
    def sandbox_scene(self) -> str:
        scene_name = self.log or self.token
        return scene_name if _SANDBOX_SCENE_PATTERN.fullmatch(scene_name) else ""


class _TrajectoryIndex:
    """Finds the trajectories that equal another one of the same length, except for rounding."""

    def __init__(self, indices: Sequence[int], keys: Sequence[_MatchKeys]) -> None:
        self._indices = np.array(sorted(indices, key=lambda index: keys[index].coordinates[-2:]))
        self._coordinates = np.array([keys[index].coordinates for index in self._indices])
        self._endpoint_x = self._coordinates[:, -2].copy()
        self._tolerances = _compute_rounding_tolerance(self._coordinates)

    def find_matches(self, coordinates: np.ndarray) -> list[int]:
        bounds = coordinates[-2] - _ONE_DECIMAL_TOLERANCE, coordinates[-2] + _ONE_DECIMAL_TOLERANCE
        window = slice(*self._endpoint_x.searchsorted(bounds))
        tolerances = np.maximum(self._tolerances[window], _compute_rounding_tolerance(coordinates))
        return self._indices[window][np.abs(self._coordinates[window] - coordinates).max(1) <= tolerances].tolist()


class HeldOutIndex:
    """An index of the test samples' frames. Worker processes can unpickle it.

    A training sample has the frame of a test sample in two cases:

    - Their front images are the same bytes, unless the image is synthetic and the trajectories contradict each other.
    - Their front images differ only by re-encoding or resizing, and `_find_candidates` returns the test sample.

    Images are read only for equal file sizes and for candidates. Invalid test samples are left to data validation.
    """

    def __init__(self, samples: Sequence[Sample], thread_count: int) -> None:
        self._samples = samples
        self._keys = list(map_in_threads(self._read_match_keys, range(len(samples)), thread_count))
        self._indices_by_size: dict[int, list[int]] = collections.defaultdict(list)
        self._indices_by_text: dict[str, list[int]] = collections.defaultdict(list)
        indices_by_length = collections.defaultdict(list)
        for index, keys in enumerate(self._keys):
            self._indices_by_size[keys.image_size].append(index)
            if keys.coordinates:
                indices_by_length[len(keys.coordinates)].append(index)
            elif text_digest := keys.answer_digest or keys.ego_digest:
                self._indices_by_text[text_digest].append(index)
        self._trajectories_by_length = {
            length: _TrajectoryIndex(indices, self._keys) for length, indices in indices_by_length.items()
        }
        self._digests_by_size: dict[int, np.ndarray] = {}
        self._is_synthetic_by_digest: dict[str, bool] = {}
        self._thumbnails_by_index: dict[int, np.ndarray] = {}
        self.fingerprint = compute_json_digest(self._keys)

    def check_sample(self, sample: Sample) -> None:
        """Raises InputError if a test sample has the frame of the training sample `sample`."""
        keys, image = _get_match_keys(sample), sample.front_image
        for index in itertools.chain(self._find_identical_images(keys, image), self._find_similar_images(keys, image)):
            # Independent sandbox scenes of an empty road can be identical by chance.
            if not _are_known_and_different(keys.sandbox_scene, self._keys[index].sandbox_scene):
                raise InputError(
                    f"data.test has the same frame ({self._samples[index].source_location}). Use disjoint splits or, "
                    "for an overfitting check, set data.allow_shared_frames=true."
                )

    def _read_match_keys(self, index: int) -> _MatchKeys:
        with contextlib.suppress(InputError):
            return _get_match_keys(self._samples[index])
        return _MatchKeys()

    def _find_identical_images(self, keys: _MatchKeys, image: ImageInput) -> Iterator[int]:
        size = keys.image_size
        if not (size and (indices := self._indices_by_size.get(size)) and (digest := _compute_image_digest(image))):
            return
        if size not in self._digests_by_size:
            images = (self._samples[index].front_image for index in indices)
            self._digests_by_size[size] = np.array(list(map(_compute_image_digest, images)))
        for index in itertools.compress(indices, self._digests_by_size[size] == digest):
            if digest not in self._is_synthetic_by_digest:
                self._is_synthetic_by_digest[digest] = _is_synthetic_image(image)
            if not (self._is_synthetic_by_digest[digest] and _have_different_endpoints(keys, self._keys[index])):
                yield index

    def _find_similar_images(self, keys: _MatchKeys, image: ImageInput) -> Iterator[int]:
        if not (indices := self._find_candidates(keys)):
            return
        thumbnail = _make_thumbnail(image)
        for index in indices:
            if index not in self._thumbnails_by_index:
                self._thumbnails_by_index[index] = _make_thumbnail(self._samples[index].front_image)
            if np.abs(self._thumbnails_by_index[index] - thumbnail).max() <= _MAX_LUMINANCE_DIFFERENCE:
                yield index

    def _find_candidates(self, keys: _MatchKeys) -> list[int]:
        """Returns the test samples with the answer of `keys`, and those without an answer that have its ego state.

        A value that more than `_MAX_CANDIDATES` test samples share identifies no frame, and gives no candidates.
        """
        groups = [self._indices_by_text.get(digest, []) for digest in (keys.answer_digest, keys.ego_digest)]
        if trajectories := self._trajectories_by_length.get(len(keys.coordinates)):
            groups.append(trajectories.find_matches(np.array(keys.coordinates)))
        indices = [index for group in groups if len(group) <= _MAX_CANDIDATES for index in group][:_MAX_CANDIDATES]
        # Distinct frames of a stationary vehicle have equal thumbnails, so their identifiers must match too.
        if not keys.coordinates:
            return [index for index in indices if not _are_known_and_different(keys.log, self._keys[index].log)]
        if max(map(abs, keys.coordinates)) <= _MAX_STATIONARY_DISPLACEMENT:
            return [index for index in indices if _have_same_identifier(keys, self._keys[index])]
        return indices


def _get_match_keys(sample: Sample) -> _MatchKeys:
    image = sample.front_image
    keys = _MatchKeys(log=sample.log, token=sample.token)
    if isinstance(image, str | os.PathLike | bytes):
        keys = keys._replace(image_size=len(image) if isinstance(image, bytes) else get_file_size(image) or 0)
    if len(numbers := _DECIMAL_PATTERN.findall(sample.prompt)) >= _MIN_PROMPT_NUMBERS:
        keys = keys._replace(ego_digest=compute_json_digest(numbers))
    if sample.task or (waypoints := parse_waypoints(sample.answer)) is None or waypoints.shape[1] < 2:
        return keys._replace(answer_digest=sample.answer and compute_json_digest([sample.prompt, sample.answer]))
    return keys._replace(coordinates=tuple(waypoints[:, :2].astype(float).round(2).ravel().tolist()))


def _compute_rounding_tolerance(coordinates: np.ndarray) -> np.ndarray:
    """Returns the rounding error that each trajectory can have, given `coordinates` of shape [..., 2 * waypoints]."""
    has_one_decimal = np.abs(coordinates - coordinates.round(1)).max(-1) < 1e-6
    return np.where(has_one_decimal, _ONE_DECIMAL_TOLERANCE, _TWO_DECIMAL_TOLERANCE)


def _are_known_and_different(first: str, second: str) -> bool:
    return bool(first and second) and first != second


def _have_same_identifier(first: _MatchKeys, second: _MatchKeys) -> bool:
    """Compares the tokens if both samples have one, and otherwise the logs."""
    if first.token and second.token:
        return first.token == second.token and not _are_known_and_different(first.log, second.log)
    return bool(first.log) and first.log == second.log


def _have_different_endpoints(first: _MatchKeys, second: _MatchKeys) -> bool:
    if not first.coordinates or len(first.coordinates) != len(second.coordinates):
        return False
    return np.abs(np.subtract(first.coordinates[-2:], second.coordinates[-2:])).max() > _MAX_ENDPOINT_DIFFERENCE


def _is_synthetic_image(image: ImageInput) -> bool:
    """Returns whether a few colors cover most of `image`, as in a placeholder or a flat-shaded rendering."""
    with contextlib.suppress(InputError):
        return _compute_dominant_color_fraction(read_pixels(image)) >= _MIN_DOMINANT_COLOR_FRACTION
    return True


def _compute_dominant_color_fraction(pixels: np.ndarray) -> float:
    stride = max(1, min(pixels.shape[:2]) // 64)
    _, counts = np.unique(pixels[::stride, ::stride] @ np.array([1 << 16, 1 << 8, 1]), return_counts=True)
    return np.sort(counts)[-_DOMINANT_COLOR_COUNT:].sum() / counts.sum()


def _compute_image_digest(image: Any) -> str:
    """Returns the digest of an encoded image or image file, or an empty string if the file is unreadable."""
    with contextlib.suppress(OSError):
        return compute_digest(image if isinstance(image, bytes) else epath.Path(image).read_bytes())
    return ""


def _make_thumbnail(image: ImageInput) -> np.ndarray:
    """Returns the luminance as float32 [16, 32]. An invalid image is all NaN, which matches nothing."""
    with contextlib.suppress(InputError):
        luminance = Image.fromarray(read_pixels(image)).convert("L")
        return np.asarray(luminance.resize(_THUMBNAIL_SIZE, Image.Resampling.BILINEAR), np.float32)
    return np.full(_THUMBNAIL_SIZE[::-1], np.nan, np.float32)
