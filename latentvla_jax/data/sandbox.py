"""The sandbox as a data source, with exact teacher targets."""

import functools
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from etils import epath
from PIL import Image

from latentvla_jax.data.data_source import DataSource
from latentvla_jax.data.rows import to_row
from latentvla_jax.data.sample import POINTS_PER_LANE, Sample, validate_views
from latentvla_jax.data.teachers import TEACHER_AXES, TEACHER_CLASSES, get_span_ends
from latentvla_jax.driving.geometry import resample_line
from latentvla_jax.driving.reasoning import describe
from latentvla_jax.driving.scene import PLAN_STEPS, STEP_SECONDS, Scene
from latentvla_jax.sandbox import shapes
from latentvla_jax.sandbox.codebook import FrameCodebook
from latentvla_jax.sandbox.render import PixelLabels, cast_label_rays, render
from latentvla_jax.sandbox.world import CAMERAS, make_scene
from latentvla_jax.tokenization.frames import format_frames
from latentvla_jax.tokenization.prompts import IMAGE_TAG, PROMPT_FORMATS

# Teacher arrays: exact targets from low-resolution ray casts, computed on first access.

GEOMETRY_GRID = (4, 8)  # The rows and columns of "geometry" and "dynamics".
FEATURE_GRID = (8, 16)
LABEL_GRID = (16, 32)
SPAN_END_TIMES = get_span_ends([STEP_SECONDS * (step + 1) for step in range(PLAN_STEPS)])

_MAX_DEPTH = 40.0  # Meters. The positions of farther points, including the sky, are clamped to this depth.
_DISTANCE_SCALE = 10.0  # Meters. Normalizes positions and inverse depths to about 1.
_TEACHER_CLASS_NAMES = {"car": "vehicle", "truck": "vehicle", "marking": "road marking"}
# Maps each sandbox class index to a teacher class index.
_TEACHER_CLASS_INDICES = np.array(
    [
        TEACHER_CLASSES.index(name)
        if (name := _TEACHER_CLASS_NAMES.get(sandbox_name, sandbox_name)) in TEACHER_CLASSES
        else 0
        for sandbox_name in shapes.CLASSES
    ],
    np.uint8,
)
_ONE_HOT = np.eye(len(shapes.CLASSES), dtype=np.float32)


class SandboxTeachers(Mapping):
    """`Sample.teachers` of a `scene` whose `images` come from the cameras `views`.

    A cell of "geometry" or "dynamics" has 12 channels: its mean inverse depth, its mean position (x, y, z in the
    current ego frame), and the fraction of each of the sandbox's 8 classes. A cell of "features" also has 12: its mean
    color, its mean inverse depth and the same fractions.
    """

    def __init__(self, scene: Scene, views: Sequence[str], images: Sequence[np.ndarray]) -> None:
        self._scene, self._views, self._images = scene, views, images

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in TEACHER_AXES:
            raise KeyError(name)
        return getattr(self, f"_{name}")

    def __contains__(self, name: object) -> bool:
        return name in TEACHER_AXES

    def __iter__(self) -> Iterator[str]:
        return iter(TEACHER_AXES)

    def __len__(self) -> int:
        return len(TEACHER_AXES)

    @functools.cached_property
    def _geometry(self) -> np.ndarray:
        return self._compute_front_grids((0.0,))[0]

    @functools.cached_property
    def _dynamics(self) -> np.ndarray:
        return self._compute_front_grids(SPAN_END_TIMES)

    @functools.cached_property
    def _features(self) -> np.ndarray:
        depth, classes = self._labels
        colors = _average_pool(np.stack(self._images), FEATURE_GRID) / 255
        label_channels = np.concatenate([_DISTANCE_SCALE / depth[..., None], _ONE_HOT[classes]], axis=-1)
        return np.concatenate([colors, _average_pool(label_channels, FEATURE_GRID)], axis=-1)

    @functools.cached_property
    def _classes(self) -> np.ndarray:
        """The class map. "road edge" is every road pixel with a verge pixel among its four neighbors."""
        classes = self._labels.classes
        verge = np.pad(classes == shapes.CLASSES.index("verge"), ((0, 0), (1, 1), (1, 1)))
        near_verge = verge[:, :-2, 1:-1] | verge[:, 2:, 1:-1] | verge[:, 1:-1, :-2] | verge[:, 1:-1, 2:]
        labels = _TEACHER_CLASS_INDICES[classes]
        labels[near_verge & (classes == shapes.CLASSES.index("road"))] = TEACHER_CLASSES.index("road edge")
        return labels

    @functools.cached_property
    def _depth(self) -> np.ndarray:
        return np.where(np.isinf(self._labels.depth), np.float32(0), self._labels.depth)

    @functools.cached_property
    def _labels(self) -> PixelLabels:
        cameras = [self._scene.get_camera(name, 0.0, LABEL_GRID[::-1]) for name in self._views]
        return cast_label_rays(
            cameras,
            shapes.make_ground_polygons(self._scene),
            [shapes.make_solid_boxes(self._scene, 0.0)] * len(cameras),
        )

    def _compute_front_grids(self, times: Sequence[float]) -> np.ndarray:
        """Returns [times, rows, columns, 12] for the front camera at `times`, from four rays per cell."""
        scene, size = self._scene, (2 * GEOMETRY_GRID[1], 2 * GEOMETRY_GRID[0])
        cameras = [scene.get_camera("front", time, size) for time in times]
        depth, classes = cast_label_rays(
            cameras, shapes.make_ground_polygons(scene), [shapes.make_solid_boxes(scene, time) for time in times]
        )
        clamped_depths = np.minimum(depth, _MAX_DEPTH)[..., None]
        points = np.stack(
            [
                camera.position + camera.compute_rays() * clamped
                for camera, clamped in zip(cameras, clamped_depths, strict=True)
            ]
        )
        channels = [_DISTANCE_SCALE / depth[..., None], points / _DISTANCE_SCALE, _ONE_HOT[classes]]
        return _average_pool(np.concatenate(channels, axis=-1), GEOMETRY_GRID)


def _average_pool(images: np.ndarray, grid: tuple[int, int]) -> np.ndarray:
    """Returns float32 means [N, rows, columns, channels] over the cells of `images` [N, height, width, channels]."""
    image_count, height, width, channels = images.shape
    rows, columns = grid
    pixels_per_cell = height * width // (rows * columns)
    row_sums = images.reshape(image_count, rows, height // rows, -1).sum(axis=2, dtype=np.float32)
    return row_sums.reshape(image_count, rows, columns, -1, channels).sum(axis=3) / np.float32(pixels_per_cell)


# Samples, each of which is generated from its seed on access.

FRAME_SIZE = (128, 64)
FUTURE_SIZE = (64, 32)
FUTURE_TIMES = (0.5, 1.0)
FIRST_TEST_SEED = 1 << 40  # Far larger than any training scene's seed.
LANE_RADIUS = 30.0  # Meters from the ego.

_CODEBOOK_SCENE_COUNT = 128
_LANE_RESAMPLE_POINTS = 800  # About 0.25 m apart.


def _render_future_frames(scene: Scene) -> list[np.ndarray]:
    return [render(scene, time=time, size=FUTURE_SIZE) for time in FUTURE_TIMES]


@functools.cache
def fit_sandbox_codebook() -> FrameCodebook:
    """Returns the codebook of the first scenes' future frames. It is deterministic, so callers share one instance."""
    scenes = map(make_scene, range(_CODEBOOK_SCENE_COUNT))
    return FrameCodebook.fit(frame for scene in scenes for frame in _render_future_frames(scene))


def _clip_lanes(scene: Scene) -> np.ndarray:
    """Returns float32 [n, POINTS_PER_LANE, 3]: the segment of each centerline within `LANE_RADIUS` of the ego."""
    lines = [resample_line(lane.centreline, _LANE_RESAMPLE_POINTS) for lane in scene.lanes]
    segments = [line[np.hypot(*line.T) <= LANE_RADIUS] for line in lines]
    segments = [segment for segment in segments if len(segment) > POINTS_PER_LANE]
    lanes = np.zeros((len(segments), POINTS_PER_LANE, 3), np.float32)
    for lane, segment in zip(lanes, segments, strict=True):
        lane[:, :2] = resample_line(segment, POINTS_PER_LANE)
    return lanes


class SandboxSamples(DataSource):
    """The scenes of `seeds`, each with one image from every camera in `views`."""

    def __init__(self, seeds: range, codebook: FrameCodebook, views: Sequence[str] = ("front",)) -> None:
        self.seeds, self.codebook, self.views = seeds, codebook, validate_views(views, CAMERAS)
        self.assets = {} if codebook is None else {"frame_codebook": codebook.patches}

    def __len__(self) -> int:
        return len(self.seeds)

    def __getitem__(self, index: Any) -> Any:
        seed, prompt_format = self.seeds[index], PROMPT_FORMATS["sandbox"]
        scene = make_scene(seed)
        images = [render(scene, name, size=FRAME_SIZE) for name in self.views]
        cameras = tuple(scene.cameras[name].with_size(*FRAME_SIZE) for name in self.views)
        return Sample(
            source_location=f"sandbox scene {seed}",
            images=images,
            prompt=IMAGE_TAG * len(images) + prompt_format.format_question(scene.ego),
            answer=prompt_format.trajectory.format_waypoints(scene.future),
            reasoning=describe(scene),
            future=lambda: format_frames([self.codebook.encode(frame) for frame in _render_future_frames(scene)]),
            ego=scene.ego,
            camera=cameras[-1],
            token=f"sandbox-{seed}",
            scene=scene,
            teachers=SandboxTeachers(scene, self.views, images),
            views=dict(zip(self.views, images, strict=True)),
            cameras=cameras,
            lanes=_clip_lanes(scene),
        )


def write_test_set(samples: Sequence[Sample], output_directory: epath.Path) -> None:
    """Writes `test.jsonl` and its images to `output_directory`, as input for `infer`."""
    output_directory.mkdir(parents=True, exist_ok=True)
    rows = []
    for index, sample in enumerate(samples):
        suffixes = [f"-{view}" for view in sample.views] if len(sample.images) > 1 else [""]
        file_names = [f"{index:04}{suffix}.png" for suffix in suffixes]
        for file_name, image in zip(file_names, sample.images, strict=True):
            with (output_directory / file_name).open("wb") as file:
                Image.fromarray(np.asarray(image)).save(file, "PNG")
        rows.append(to_row(sample, file_names))
    (output_directory / "test.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
