"""The reader of NAVSIM and OpenScene: split files, nuPlan maps and logs."""

import collections
import contextlib
import dataclasses
import functools
import logging
import math
import os
import pathlib
import sqlite3
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyproj
import shapely
from etils import epath

from latentvla_jax.data.readers.dataset import Dataset, LoadingCache, Part
from latentvla_jax.data.readers.log import HISTORY_STEPS, Frame, LogSamples, Objects, parse_unit_quaternion
from latentvla_jax.data.readers.road_map import MapLane, RoadMap
from latentvla_jax.data.sample import Sample
from latentvla_jax.driving.camera import Camera
from latentvla_jax.driving.scene import PLAN_STEPS
from latentvla_jax.tokenization.prompts import PROMPT_FORMATS
from latentvla_jax.tokenization.trajectory import to_finite_array
from latentvla_jax.utils import safe_pickle
from latentvla_jax.utils.cache import compute_digest
from latentvla_jax.utils.errors import InputError, make_unknown_name_error
from latentvla_jax.utils.files import find_misspelled_keys, get_file_size, read_file, resolve_path, wrap_parse_errors
from latentvla_jax.utils.safe_yaml import read_yaml

log = logging.getLogger(__name__)

# Split files

MAX_SPLIT_BYTES = 32 << 20  # navtrain's 103,288 tokens take under 3 MB.

_NULL = (None, "", "~", "null", "Null", "NULL")
_KEYS = ("log_names", "tokens", "frame_interval", "num_history_frames", "num_future_frames", "has_route", "max_scenes")
_BOOLEANS = {"true": True, "yes": True, "false": False, "no": False}
_TWO_STAGE_KEYS = (
    "reactive_all_mapping",
    "include_synthetic_scenes",
    "reactive_synthetic_initial_tokens",
    "non_reactive_synthetic_initial_tokens",
    "synthetic_scene_tokens",
)


@dataclasses.dataclass(frozen=True)
class SceneFilter:
    """The devkit's `SceneFilter`, plus the `directory` under navsim_logs. A field that is None does not filter."""

    directory: str | None = None
    log_names: frozenset[str] | None = None
    tokens: frozenset[str] | None = None
    history_frames: int = 4
    future_frames: int = 10
    frame_interval: int = 1
    has_route: bool = True

    def select_frames(self, frames: Sequence[dict[str, Any]]) -> list[int]:
        """Returns the indices of the `frames` that pass the filter."""
        return [
            index
            for index in range(self.history_frames - 1, len(frames) - self.future_frames, self.frame_interval)
            if (self.tokens is None or frames[index]["token"] in self.tokens)
            and (not self.has_route or len(frames[index]["roadblock_ids"]))
        ]

    def compute_fingerprint(self) -> str:
        values = [sorted(value) if isinstance(value, frozenset) else value for value in vars(self).values()]
        return compute_digest(repr(values))


def read_scene_filter(path: epath.Path) -> SceneFilter:
    """Reads a scene filter, or the file in train_test_split/ that names one and a `data_split`."""
    fields, directory = _read_yaml(path), None
    if "data_split" in fields:
        with wrap_parse_errors(path):
            directory = str(fields["data_split"])
            (name,) = (entry["scene_filter"] for entry in fields["defaults"] if isinstance(entry, dict))
            path = path.parent / "scene_filter" / f"{name}.yaml"
        fields = _read_yaml(path)
    with wrap_parse_errors(path):
        # Ignoring a misspelled key would disable its filter.
        for key, suggestion in find_misspelled_keys(tuple(fields), _KEYS).items():
            raise make_unknown_name_error("key", key, [suggestion])
        if not fields.keys() & {"log_names", "tokens", "frame_interval"}:
            raise InputError("A scene filter should have `log_names`, `tokens` or `frame_interval`.")
        if fields.get("max_scenes") not in _NULL:
            raise InputError("`max_scenes` depends on the order of files on disk. List the `tokens` instead.")
        history = _parse_count(fields, "num_history_frames", default=4, minimum=HISTORY_STEPS + 1)
        future = _parse_count(fields, "num_future_frames", default=10, minimum=PLAN_STEPS)
        interval = _parse_count(fields, "frame_interval", default=history + future, minimum=1)
        if (has_route := _BOOLEANS.get(str(fields.get("has_route", True)).lower())) is None:
            raise InputError("`has_route` should be true or false.")
        return SceneFilter(
            directory,
            _parse_names(fields, "log_names"),
            _parse_names(fields, "tokens"),
            history,
            future,
            interval,
            has_route,
        )


def _read_yaml(path: epath.Path) -> dict[str, Any]:
    with wrap_parse_errors(path):
        # Load all values as strings: an unquoted token such as 0123456701234567 would parse as a number.
        fields = read_yaml(path, MAX_SPLIT_BYTES, typed=False)
        if not isinstance(fields, dict):
            raise InputError("Expected one of the devkit's files in train_test_split/ or its scene_filter/.")
        for key in _TWO_STAGE_KEYS:
            if (value := fields.get(key)) and value not in _NULL and _BOOLEANS.get(str(value).lower(), True):
                raise InputError(
                    f"`{key}` is set, so this is a two-stage split, whose synthetic scenes are not supported. "
                    "Use a one-stage split, such as navtest."
                )
        return fields


def _parse_count(fields: dict[str, Any], key: str, default: int, minimum: int) -> int:
    value = fields.get(key)
    if value in _NULL:
        return default
    if not isinstance(value, str) or not value.isdecimal() or int(value) < minimum:
        raise InputError(f"`{key}` should be an integer of at least {minimum}, got {value!r:.40}.")
    return int(value)


def _parse_names(fields: dict[str, Any], key: str) -> frozenset[str] | None:
    names = fields.get(key)
    if names in _NULL:
        return None
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise InputError(f"`{key}` should be a list of names, or null.")
    return frozenset(names)


# Maps

DRIVABLE_LAYERS = ("lane_groups_polygons", "intersections", "carpark_areas")

_HEADER_BYTES, _ENVELOPE_BYTES = 8, (0, 32, 48, 48, 64)
_GEOMETRY_QUERY = """
    SELECT column_name, organization, organization_coordsys_id, definition
    FROM gpkg_geometry_columns JOIN gpkg_spatial_ref_sys USING (srs_id) WHERE table_name = ?
"""


def find_nuplan_map(root: pathlib.Path, location: str) -> pathlib.Path:
    paths = sorted((root / location).glob("*/map.gpkg"))
    if len(paths) != 1:
        raise InputError(
            f"{root / location} should contain one VERSION/map.gpkg, not {len(paths)}. "
            'Check --maps, or disable maps with --maps="".'
        )
    return paths[0]


def read_nuplan_map(path: pathlib.Path) -> RoadMap:
    """Reads nuPlan's `map.gpkg`, a GeoPackage: an SQLite file with one table per layer."""
    with wrap_parse_errors(path):
        try:
            uri = f"{path.absolute().as_uri()}?mode=ro&immutable=1"
            with contextlib.closing(sqlite3.connect(uri, uri=True)) as database:
                return _parse_map_database(database)
        except (sqlite3.Error, shapely.errors.ShapelyError, pyproj.exceptions.ProjError) as error:
            raise InputError(f"The file is not a nuPlan map ({error}).") from error


def _parse_map_database(database: sqlite3.Connection) -> RoadMap:
    target_crs = dict(database.execute("SELECT key, value FROM meta"))["projectedCoordSystem"]
    drivable = [row[0] for layer in DRIVABLE_LAYERS for row in _read_features(database, layer, target_crs)]
    groups = {
        _format_id(lane): _format_id(group)
        for lane, group in database.execute("SELECT fid, lane_group_fid FROM lanes_polygons")
    }
    successors = collections.defaultdict(list)
    connector_query = (
        "SELECT fid, exit_lane_fid, entry_lane_fid, lane_group_connector_fid FROM lane_connectors ORDER BY fid"
    )
    for row in database.execute(connector_query):
        connector, exit_lane, entry_lane, groups[_format_id(row[0])] = map(_format_id, row)
        successors[exit_lane].append(connector)
        successors[connector].append(entry_lane)
    lanes = {}
    for line, lane, connector in _read_features(
        database, "baseline_paths", target_crs, "lane_fid", "lane_connector_fid"
    ):
        name = _format_id(lane) or _format_id(connector)
        lanes[name] = MapLane(shapely.get_coordinates(line), tuple(successors[name]), groups.get(name, ""))
    return RoadMap(drivable, lanes)


def _format_id(value: Any) -> str:
    """Returns `value` as a string id, as in the logs. A column with null values may store ids as floats."""
    return "" if value in (None, "") else str(int(float(value)))


def _read_features(database: sqlite3.Connection, layer: str, target_crs: str, *columns: str) -> list[tuple]:
    """Returns (geometry in `target_crs`, *`columns`) for each row of `layer`."""
    layer_metadata = database.execute(_GEOMETRY_QUERY, (layer,)).fetchone()
    if not layer_metadata:
        raise InputError(f"Layer {layer} is missing.")
    column, organization, code, definition = layer_metadata
    column = '"{}"'.format(column.replace('"', '""'))
    query = f"SELECT {', '.join([column, *columns])} FROM {layer} WHERE {column} IS NOT NULL ORDER BY rowid"
    rows = database.execute(query).fetchall()
    source_crs = f"EPSG:{code}" if organization.upper() == "EPSG" else definition
    project = pyproj.Transformer.from_crs(source_crs, target_crs, always_xy=True).transform
    stored = shapely.from_wkb([blob[_HEADER_BYTES + _ENVELOPE_BYTES[blob[3] >> 1 & 7] :] for blob, *_ in rows])
    shapes = shapely.transform(stored, lambda xy: np.column_stack(project(xy[:, 0], xy[:, 1], errcheck=True)))
    return [(shape, *row[1:]) for shape, row in zip(shapes, rows, strict=True) if not shape.is_empty]


# Logs

NAVSIM_CAMERAS = {
    "CAM_F0": "front",
    "CAM_L0": "front_left",
    "CAM_L1": "left",
    "CAM_L2": "back_left",
    "CAM_R0": "front_right",
    "CAM_R1": "right",
    "CAM_R2": "back_right",
    "CAM_B0": "back",
}
NAVSIM_IMAGE_SIZE = (1920, 1080)
# The one-hot `driving_command`. Its last entry is "unknown", for which the prompt has no word.
NAVSIM_COMMANDS = ("TURN LEFT", "MOVE FORWARD", "TURN RIGHT", "MOVE FORWARD")
MAX_LOG_BYTES = 2 << 30

_NOUNS = {"traffic_cone": "traffic cone", "czone_sign": "construction sign", "generic_object": "object"}
_SEARCH_ORDER = ("trainval", "test", "mini")  # Search order for a log: mini duplicates some logs of trainval.


class NavsimReader:
    """Reader of `root`, which contains navsim_logs/ and sensor_blobs/. Each log is a pickled list of frames.

    `maps` defaults to NUPLAN_MAPS_ROOT, then `root`/maps. An empty string disables maps.
    """

    def __init__(self, root: str | os.PathLike, maps: str | None = None) -> None:
        self.root = resolve_path(root)
        if not (logs := self.root / "navsim_logs").is_dir():
            raise InputError(f"Directory {logs} does not exist. --root should be the devkit's OPENSCENE_DATA_ROOT.")
        self._log_directories = sorted(path.name for path in logs.iterdir() if path.is_dir())
        self._map_directory = directory = _find_maps(self.root, maps)
        self._maps = (
            LoadingCache(lambda location: read_nuplan_map(find_nuplan_map(directory, location))) if directory else None
        )

    def read_dataset(self, split: str) -> Dataset:
        """Returns the dataset of `split`: a devkit YAML file, or a subdirectory of navsim_logs/ for all its scenes.

        Scenes whose history or future spans a gap in time or a jump of the pose are omitted, as their labels are wrong.
        """
        return self._build_dataset(split, self._read_training_log)

    def read_test_dataset(self, split: str, constant_command: bool = False) -> Dataset:
        """Returns every scene that the devkit selects for `split`, with the devkit's history and future.

        The benchmark includes scenes that span a dropped frame. Only a step that exceeds `MAX_SPEED` removes an answer.
        With `constant_command`, every prompt's command is MOVE FORWARD, as in the test file of the OneVL paper.
        """
        if not constant_command:
            return self._build_dataset(split, self._read_test_log)
        dataset = self._build_dataset(split, lambda *log: list(map(_remove_command, self._read_test_log(*log))))
        return dataclasses.replace(dataset, inputs={**dataset.inputs, "--constant_command": "given"})

    def _build_dataset(self, split: str, read_log: Callable[[epath.Path, SceneFilter], Sequence[Sample]]) -> Dataset:
        if split not in self._log_directories and not resolve_path(split).exists():
            raise InputError(
                f"The split {split!r} is neither a file, such as the devkit's train_test_split/navtrain.yaml, "
                f"nor a subdirectory of {self.root / 'navsim_logs'}: {', '.join(self._log_directories)}."
            )
        scene_filter = SceneFilter(split) if split in self._log_directories else read_scene_filter(resolve_path(split))
        version = scene_filter.compute_fingerprint()
        parts = [
            Part(
                f"{path.name} {get_file_size(path)} {version}",
                functools.partial(read_log, path, scene_filter),
                path.stem,
            )
            for path in _find_logs(self.root, self._log_directories, scene_filter)
        ]
        inputs = {"--root": str(self.root), "--maps": str(self._map_directory or "")}
        return Dataset(
            parts, listed_token_count=None if scene_filter.tokens is None else len(scene_filter.tokens), inputs=inputs
        )

    def _read_training_log(self, path: epath.Path, split: SceneFilter) -> Sequence[Sample]:
        frames, road_map, frame_indices = self._read_log(path, split)
        if not frame_indices:
            return []
        samples = LogSamples(path.stem, frames, road_map, split_at_jumps=True)
        samples.frame_indices = sorted(set(samples.frame_indices).intersection(frame_indices))
        return samples

    def _read_test_log(self, path: epath.Path, split: SceneFilter) -> LogSamples:
        return LogSamples(path.stem, *self._read_log(path, split), split_at_jumps=True)

    def _read_log(self, path: epath.Path, split: SceneFilter) -> tuple[list[Frame], RoadMap | None, list[int]]:
        """Returns the frames of the log at `path`, its map, and the indices of the frames that `split` selects."""
        with wrap_parse_errors(path):
            entries = safe_pickle.load_restricted_pickle(read_file(path, MAX_LOG_BYTES), {})
            if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
                raise InputError("A log should be a list of frames, each a dict.")
            if not (frame_indices := split.select_frames(entries)):
                return [], None, []
            road_map = self._maps(entries[0]["map_location"]) if self._maps else None
        frames, sensor_directory = [], os.fspath(self.root / "sensor_blobs" / path.parent.name)
        for number, entry in enumerate(entries, 1):
            with wrap_parse_errors(f"{path}, frame {number}"):
                frames.append(_parse_frame(entry, sensor_directory))
        return frames, road_map, frame_indices


def _remove_command(sample: Sample) -> Sample:
    """Returns `sample` with the command MOVE FORWARD in its inputs. Its labels are unchanged."""
    assert sample.ego is not None
    ego = dataclasses.replace(sample.ego, command="MOVE FORWARD")
    return dataclasses.replace(sample, ego=ego, prompt=PROMPT_FORMATS["navsim"].format_prompt(ego))


def _find_maps(root: epath.Path, maps: str | None) -> pathlib.Path | None:
    if maps is None:
        maps = os.environ.get("NUPLAN_MAPS_ROOT") or (os.fspath(root / "maps") if os.path.isdir(root / "maps") else "")
    if not maps:
        log.warning("Without --maps the reasoning omits road edges, red lights and lane changes")
        return None
    directory = pathlib.Path(maps).expanduser()
    if not directory.is_dir():
        raise InputError(f'Map path {maps} is not a local directory. Set --maps, or --maps="".')
    return pathlib.Path(os.path.abspath(directory))


def _find_logs(root: epath.Path, directories: list[str], split: SceneFilter) -> list[epath.Path]:
    def get_priority(directory: str) -> tuple[bool, int]:
        return not (root / "sensor_blobs" / directory).is_dir(), (*_SEARCH_ORDER, directory).index(directory)

    log_paths: dict[str, epath.Path] = {}
    for directory in sorted((name for name in directories if split.directory in (None, name)), key=get_priority):
        for path in sorted((root / "navsim_logs" / directory).iterdir()):
            if path.suffix.lower() == ".pkl" and not path.name.startswith("."):
                log_paths.setdefault(path.stem, path)
    names, log_root = sorted(log_paths if split.log_names is None else split.log_names), root / "navsim_logs"
    if missing := [name for name in names if name not in log_paths]:
        raise InputError(
            f"{log_root / (split.directory or '')} is missing {len(missing)} of the split's logs: {missing[0]}.pkl"
        )
    if not names:
        raise InputError(f"Found no logs (.pkl) for this split in {log_root / (split.directory or '*')}.")
    return [log_paths[name] for name in names]


def _parse_frame(entry: dict[str, Any], sensor_directory: str) -> Frame:
    x, y, _ = to_finite_array(entry["ego2global_translation"], (3,), "`ego2global_translation`")
    motion = to_finite_array(entry["ego_dynamic_state"], (4,), "`ego_dynamic_state`")
    lidar_to_ego = to_finite_array(entry["lidar2ego"], (4, 4), "`lidar2ego`")
    cameras = {NAVSIM_CAMERAS.get(name.upper(), name): camera for name, camera in entry["cams"].items()}
    if "front" not in cameras:
        raise InputError("`cams` has no CAM_F0.")
    return Frame(
        token=str(entry["token"]),
        time=entry["timestamp"] / 1e6,
        pose=(x, y, _compute_yaw(parse_unit_quaternion(entry, "ego2global_rotation"))),
        images={name: os.path.join(sensor_directory, camera["data_path"]) for name, camera in cameras.items()},
        cameras={name: _parse_camera(camera, lidar_to_ego) for name, camera in cameras.items()},
        velocity=motion[:2],
        acceleration=motion[2:],
        command=NAVSIM_COMMANDS[to_finite_array(entry["driving_command"], (4,), "`driving_command`").argmax()],
        objects=_parse_objects(entry["anns"]) if entry.get("anns") else None,
        route=frozenset(map(str, entry["roadblock_ids"])),
        # Other states include amber and unknown, so they are not labeled green.
        red_lights=frozenset(str(lane) for lane, is_red in entry.get("traffic_lights", ()) if is_red),
    )


def _compute_yaw(quaternion: np.ndarray) -> float:
    """Returns pyquaternion's yaw, as the devkit does. On a slope it differs from the direction of the x axis."""
    w, x, y, z = quaternion
    return math.atan2(2 * (w * z - x * y), 1 - 2 * (y * y + z * z))


def _parse_camera(fields: dict[str, Any], lidar_to_ego: np.ndarray) -> Camera:
    rotation = to_finite_array(fields["sensor2lidar_rotation"], (3, 3), "`sensor2lidar_rotation`")
    position = to_finite_array(fields["sensor2lidar_translation"], (3,), "`sensor2lidar_translation`")
    intrinsics = to_finite_array(fields["cam_intrinsic"], (3, 3), "`cam_intrinsic`")
    return Camera(
        intrinsics,
        lidar_to_ego[:3, :3] @ rotation,
        lidar_to_ego[:3, :3] @ position + lidar_to_ego[:3, 3],
        *NAVSIM_IMAGE_SIZE,
    )


def _parse_objects(annotations: dict[str, Any]) -> Objects:
    labels = [str(name) for name in annotations["gt_names"]]
    nouns = [_NOUNS.get(label, label) for label in labels]
    return Objects(annotations["track_tokens"], nouns, annotations["gt_boxes"], labels)
