"""Computes `Sample.teachers` for each record, from teacher models or from precomputed files."""

import dataclasses
import io
import os
import pathlib
import tokenize
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from etils import epath

from latentvla_jax.data.images import read_pixels
from latentvla_jax.data.sample import ImageInput, Sample
from latentvla_jax.data.teachers import SPAN_COUNT, TEACHER_AXES, get_span_ends, validate_teacher_array
from latentvla_jax.prepare import teacher_models
from latentvla_jax.prepare.teacher_models import Size
from latentvla_jax.utils.arguments import check_instance
from latentvla_jax.utils.errors import InputError, add_error_context, make_unknown_name_error
from latentvla_jax.utils.files import get_file_stat, read_file, resolve_path
from latentvla_jax.utils.type_checks import validate_value

DEFAULT_TEACHER_SIZE = (1120, 560)  # LECDrive's
MAX_SIDE = 4096
MAX_ARRAY_BYTES = 1 << 30

_DENSE_TARGETS = ("classes", "depth")


@dataclasses.dataclass(frozen=True)
class TeacherOptions:
    """The flags that docs/teachers.md explains. Sizes are (width, height).

    Attributes:
        models: a directory or hub name for any of the names in `data.teachers.TEACHER_AXES`.
        arrays: a directory with NAME/TOKEN.npy.
    """

    models: Mapping[str, str] = dataclasses.field(default_factory=dict)
    arrays: str | os.PathLike | None = None
    input_size: Size | None = None
    grid_size: Size | None = None
    map_size: Size | None = None

    def __post_init__(self) -> None:
        check_instance("models", self.models, Mapping, 'a dict such as {"features": NAME}')
        for name, location in self.models.items():
            check_instance(f"models[{name!r}]", location, str | os.PathLike, "a directory or hub name")
        check_instance("arrays", self.arrays, str | os.PathLike | None, "a path")
        for name in ("input_size", "grid_size", "map_size"):
            validate_value(name, getattr(self, name), tuple[int, int] | None)


class TeacherArraySource:
    """A callable that returns a sample's teacher arrays, with the same names and shapes for all samples.

    Attributes:
        inputs: the values that determine the arrays, keyed by flag.
    """

    def __init__(self, options: TeacherOptions) -> None:
        sizes = {
            "--teacher_input": options.input_size,
            "--grid_size": options.grid_size,
            "--map_size": options.map_size,
        }
        for flag, size in sizes.items():
            if size and not all(0 < side <= MAX_SIDE for side in size):
                raise InputError(f"The sides of {flag} should be from 1 to {MAX_SIDE}, not {size[0]}x{size[1]}.")
        self._options = options
        self._directories = _find_array_directories(resolve_path(options.arrays)) if options.arrays else {}
        if duplicates := sorted(self._directories.keys() & options.models.keys()):
            raise InputError(
                f"--{duplicates[0]} and {self._directories[duplicates[0]]} provide the same target. Remove one."
            )
        if not self._directories and not options.models:
            raise InputError("A target's size needs a teacher, such as --features=MODEL or --teacher_arrays=DIRECTORY.")
        self._models = _load_models(options)
        self._shapes: dict[str, tuple[int, ...]] = {}
        self.inputs: dict[str, Any] = {flag: list(size) for flag, size in sizes.items() if size}
        self.inputs |= {f"--{name}": model.fingerprint for name, model in self._models.items()}
        if self._directories:
            self.inputs["--teacher_arrays"] = sorted(map(str, self._directories.values()))

    def __call__(self, sample: Sample) -> dict[str, np.ndarray]:
        arrays = {}
        for name, path in self.find_files(sample).items():
            with add_error_context(str(path)):
                arrays[name] = self._to_stored_array(name, _load_array(path), sample, self._options.map_size)
        for name, model in self._models.items():
            with add_error_context(f"--{name}"):
                view_arrays = [model(read_pixels(image)) for image in _select_input_images(name, sample)]
                map_size = self._options.map_size or DEFAULT_TEACHER_SIZE
                if name in _DENSE_TARGETS:  # Cameras may differ in size.
                    view_arrays = [_resize_nearest(array, map_size) for array in view_arrays]
                arrays[name] = self._to_stored_array(
                    name, view_arrays[0] if name == "geometry" else np.stack(view_arrays), sample, map_size
                )
        return arrays

    def list_source_files(self, sample: Sample) -> list[ImageInput]:
        """Returns the precomputed files and future frames that the arrays of `sample` depend on, besides its images."""
        with add_error_context("--dynamics"):
            clip = _select_input_images("dynamics", sample) if "dynamics" in self._models else ()
        return [*self.find_files(sample).values(), *clip]

    def find_files(self, sample: Sample) -> dict[str, epath.Path]:
        """Returns each target's precomputed file, named after `sample.token` or else the front image's stem."""
        image_stem = (
            pathlib.PurePath(sample.front_image).stem if isinstance(sample.front_image, str | os.PathLike) else ""
        )
        stems = [stem for stem in dict.fromkeys((sample.token, image_stem)) if stem and os.path.basename(stem) == stem]
        files = {}
        for name, directory in self._directories.items():
            paths = [directory / f"{stem}.npy" for stem in stems]
            if not (existing_paths := [path for path in paths if get_file_stat(path)]):
                expected = " or ".join(map(str, paths)) or "token that could name a file"
                raise InputError(f"--teacher_arrays: found no {expected}.")
            files[name] = existing_paths[0]
        return files

    def _to_stored_array(self, name: str, array: np.ndarray, sample: Sample, map_size: Size | None) -> np.ndarray:
        array = validate_teacher_array(name, array, len(sample.images))
        if size := map_size if name in _DENSE_TARGETS else self._options.grid_size:
            array = _resize_nearest(array, size) if name in _DENSE_TARGETS else _resize_area(array, size)
        shape = array.shape[TEACHER_AXES[name][0] == "views" :]
        if (expected_shape := self._shapes.setdefault(name, shape)) != shape:
            raise InputError(
                f"{name!r} has the shape {list(shape)} here, but {list(expected_shape)} for other samples."
            )
        # float16 keeps three significant digits, unless the values overflow it or are all near zero.
        return array.astype(np.float16) if name != "classes" and 1e-2 < np.abs(array).max() < 6e4 else array


def _find_array_directories(root: epath.Path) -> dict[str, epath.Path]:
    subdirectories = [path for path in sorted(root.iterdir()) if path.is_dir()] if root.is_dir() else []
    directories = {path.name: path for path in subdirectories if not path.name.startswith((".", "_"))}
    with add_error_context(f"--teacher_arrays={root}"):
        for name in sorted(directories.keys() - TEACHER_AXES.keys()):
            raise make_unknown_name_error("teacher directory", name, TEACHER_AXES)
        if not directories:
            raise InputError(f"Expected a subdirectory for each target: {', '.join(TEACHER_AXES)}.")
    return directories


def _load_models(options: TeacherOptions) -> dict[str, Any]:
    models: dict[str, Any] = {}
    features: dict[str, teacher_models.FeatureTeacher] = {}  # One model may serve several targets.
    for name, location in options.models.items():
        if name not in TEACHER_AXES:
            raise make_unknown_name_error("teacher", name, TEACHER_AXES)
        with add_error_context(f"--{name}={location}"):
            if name == "classes":
                models[name] = teacher_models.SegmentationTeacher(location, options.map_size or DEFAULT_TEACHER_SIZE)
            elif name == "depth":
                models[name] = teacher_models.DepthTeacher(location)
            else:
                if location not in features:
                    features[location] = teacher_models.FeatureTeacher(
                        location, options.input_size or DEFAULT_TEACHER_SIZE
                    )
                models[name] = features[location]
    return models


def _select_input_images(name: str, sample: Sample) -> Sequence[ImageInput]:
    if name == "geometry":
        return [sample.front_image]
    if name != "dynamics":
        return sample.images
    if len(clip := sample.clip or sample.future_images) < SPAN_COUNT:
        raise InputError(
            f"The teacher needs {SPAN_COUNT} or more future frames, such as a row's `future_images`, not {len(clip)}."
        )
    return get_span_ends(clip)


def _load_array(path: epath.Path) -> np.ndarray:
    content = io.BytesIO(read_file(path, MAX_ARRAY_BYTES))
    try:
        return np.lib.format.read_array(content, allow_pickle=False)
    except (ValueError, TypeError, SyntaxError, OverflowError, MemoryError, tokenize.TokenError) as error:
        raise InputError(f"The file is not one array of numbers, as numpy.save writes it ({error}).") from error


def _resize_nearest(maps: np.ndarray, size: Size) -> np.ndarray:
    """Resizes `maps` [..., height, width] by nearest neighbor. Averaging would mix labels, and depths across edges."""
    rows, columns = (
        (2 * np.arange(new) + 1) * old // (2 * new) for old, new in zip(maps.shape[-2:], size[::-1], strict=True)
    )
    return maps[..., rows[:, None], columns]


def _resize_area(grids: np.ndarray, size: Size) -> np.ndarray:
    """Resizes `grids` [..., rows, columns, channels] to `size` by area averaging."""

    def compute_weights(old: int, new: int) -> np.ndarray:
        """Returns [new, old], the fraction of each new cell that overlaps each old cell."""
        covered = np.clip(np.linspace(0, old, new + 1)[:, None] - np.arange(old), 0, 1)
        return (np.diff(covered, axis=0) * new / old).astype(np.float32)

    row_weights, column_weights = (
        compute_weights(old, new) for old, new in zip(grids.shape[-3:-1], size[::-1], strict=True)
    )
    return np.einsum("ir,...rjd->...ijd", row_weights, column_weights @ grids, optimize=True)
