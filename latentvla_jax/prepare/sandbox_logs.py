"""Writes sandbox scenes in NAVSIM's directory layout, as example input for `prepare`. Each scene is one log."""

import contextlib
import math
import pathlib
import pickle
import sqlite3
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyproj
import shapely
import tqdm
import yaml
from PIL import Image

from latentvla_jax.data.readers.log import FUTURE_FRAME_STEPS, HISTORY_STEPS
from latentvla_jax.data.readers.navsim import NAVSIM_CAMERAS, NAVSIM_COMMANDS, NAVSIM_IMAGE_SIZE
from latentvla_jax.data.sandbox import FIRST_TEST_SEED, FRAME_SIZE
from latentvla_jax.driving.geometry import from_frame, locate_on_line, to_frame
from latentvla_jax.driving.scene import PLAN_STEPS, STEP_SECONDS, Scene
from latentvla_jax.prepare.shard_writer import list_output_entries
from latentvla_jax.sandbox.render import render
from latentvla_jax.sandbox.world import make_scene
from latentvla_jax.utils.errors import InputError
from latentvla_jax.utils.files import open_atomic_path, write_atomically

SANDBOX_MAP_LOCATION = "us-ma-boston"

_UNFINISHED = ".unfinished"
_UTM_CRS, _CORNER = "epsg:32619", (330_000.0, 4_690_000.0)  # Boston's UTM zone, and a point in it.
_SPACING, _SCENES_PER_ROW = 600.0, 300
_IDS_PER_SCENE = 16
_APPROACH, _CONNECTOR = 1, 2  # A scene's route is a lane, followed by a connector from the stop line.
_LAYERS = {
    "lane_groups_polygons": (),
    "intersections": (),
    "carpark_areas": (),
    "lanes_polygons": ("lane_group_fid",),
    "lane_connectors": ("exit_lane_fid", "entry_lane_fid", "lane_group_connector_fid"),
    "baseline_paths": ("lane_fid", "lane_connector_fid"),
}
_SCHEMA = """
    PRAGMA application_id = 1196444487; PRAGMA user_version = 10200;
    CREATE TABLE gpkg_spatial_ref_sys (
        srs_name TEXT, srs_id INTEGER PRIMARY KEY, organization TEXT, organization_coordsys_id INTEGER,
        definition TEXT, description TEXT);
    CREATE TABLE gpkg_contents (
        table_name TEXT PRIMARY KEY, data_type TEXT, identifier TEXT, description TEXT, last_change DATETIME,
        min_x DOUBLE, min_y DOUBLE, max_x DOUBLE, max_y DOUBLE, srs_id INTEGER);
    CREATE TABLE gpkg_geometry_columns (
        table_name TEXT, column_name TEXT, geometry_type_name TEXT, srs_id INTEGER, z TINYINT, m TINYINT);
    CREATE TABLE meta (fid INTEGER PRIMARY KEY, key TEXT, value TEXT);
    INSERT INTO gpkg_contents (table_name, data_type) VALUES ('meta', 'attributes');
"""


def write_sandbox_logs(root: pathlib.Path, scenes: int, test_scenes: int) -> None:
    """Writes navsim_logs/, sensor_blobs/, maps/, and the splits train.yaml and test.yaml.

    If an earlier call with the same sizes was interrupted, `root` is overwritten.
    """
    marker_path, sizes = root / _UNFINISHED, f"{scenes} {test_scenes}"
    if list_output_entries(root) and not (marker_path.exists() and marker_path.read_text() == sizes):
        raise InputError(f"{root} is not empty. Choose a new --output.")
    write_atomically(marker_path, sizes)
    splits = {
        ("train", "trainval"): range(scenes),
        ("test", "test"): range(FIRST_TEST_SEED, FIRST_TEST_SEED + test_scenes),
    }
    layers: dict[str, list[tuple]] = {name: [] for name in _LAYERS}
    scene_index = 0
    for (split, directory), seeds in splits.items():
        (root / "navsim_logs" / directory).mkdir(parents=True, exist_ok=True)
        for seed in tqdm.tqdm(seeds, split, unit="scene", delay=1):
            scene, scene_index = make_scene(seed), scene_index + 1
            frames = _make_log_entries(scene, seed, scene_index)
            (root / "navsim_logs" / directory / f"sandbox-{seed}.pkl").write_bytes(pickle.dumps(frames, 5))
            _write_images(scene, frames, root / "sensor_blobs" / directory)
            _add_roads(layers, scene, scene_index)
        scene_filter = {
            "num_history_frames": HISTORY_STEPS + 1,
            "num_future_frames": PLAN_STEPS,
            "frame_interval": 1,
            "has_route": True,
            "log_names": [f"sandbox-{seed}" for seed in seeds],
            "tokens": [_make_token(seed, 0) for seed in seeds],
        }
        (root / f"{split}.yaml").write_text(yaml.safe_dump(scene_filter, sort_keys=False))
    write_nuplan_map(root / "maps" / SANDBOX_MAP_LOCATION / "1.0" / "map.gpkg", layers)
    marker_path.unlink()


def _make_token(seed: int, step: int) -> str:
    return f"{seed:015x}{step + HISTORY_STEPS:x}"


def _get_world_pose(scene_index: int) -> np.ndarray:
    """Returns the world pose of a scene. Scenes are spaced on a grid, each with a different heading."""
    row, column = divmod(scene_index, _SCENES_PER_ROW)
    return np.array([_CORNER[0] + _SPACING * column, _CORNER[1] + _SPACING * row, float(scene_index)])


def _make_log_entries(scene: Scene, seed: int, scene_index: int) -> list[dict[str, Any]]:
    """Returns the log entries, with only the keys that a planner reads. All repeat the current velocity and command."""
    frames, ids = [], scene_index * _IDS_PER_SCENE
    cameras = {
        key: scene.cameras[name].with_size(*NAVSIM_IMAGE_SIZE)
        for key, name in NAVSIM_CAMERAS.items()
        if name in scene.cameras
    }
    for step in range(-HISTORY_STEPS, PLAN_STEPS + 1):
        time, token = step * STEP_SECONDS, _make_token(seed, step)
        pose = scene.interpolate_ego_pose(time)
        x, y, heading = from_frame(pose, _get_world_pose(scene_index))
        boxes = np.reshape([track.box_at(time) for track in scene.tracks], (-1, 7))
        boxes[:, [0, 1, 6]] = to_frame(boxes[:, [0, 1, 6]], pose)
        frame = {
            "token": token,
            "timestamp": 1_600_000_000_000_000 + round(time * 1e6),
            "log_name": f"sandbox-{seed}",
            "map_location": SANDBOX_MAP_LOCATION,
            "roadblock_ids": [str(ids + _APPROACH), str(ids + _CONNECTOR)],
            "ego2global_translation": np.array([x, y, 0.0]),
            "ego2global_rotation": np.array([math.cos(heading / 2), 0.0, 0.0, math.sin(heading / 2)]),
            "lidar2ego": np.eye(4),
            "ego_dynamic_state": [*scene.ego.velocity, *scene.ego.acceleration],
            "driving_command": np.eye(4, dtype=int)[NAVSIM_COMMANDS.index(scene.ego.command)],
            "traffic_lights": [(ids + _CONNECTOR, light.state == "red") for light in scene.lights],
            "cams": {
                key: {
                    "data_path": f"sandbox-{seed}/{key}/{token}.jpg",
                    "cam_intrinsic": camera.intrinsics,
                    "sensor2lidar_rotation": camera.rotation,
                    "sensor2lidar_translation": camera.position,
                }
                for key, camera in cameras.items()
            },
            "anns": {
                "gt_boxes": boxes,
                "gt_names": np.array(["pedestrian" if t.category == "pedestrian" else "vehicle" for t in scene.tracks]),
                "track_tokens": [f"{track.id:016x}" for track in scene.tracks],
            },
        }
        frames.append(frame)
    return frames


def _write_images(scene: Scene, frames: Sequence[dict[str, Any]], sensor_directory: pathlib.Path) -> None:
    """Writes images for the current and future frames only, as in the navtrain download."""
    for step in (0, *FUTURE_FRAME_STEPS):
        for key, camera in frames[HISTORY_STEPS + step]["cams"].items():
            if step == 0 or key == "CAM_F0":
                (path := sensor_directory / camera["data_path"]).parent.mkdir(parents=True, exist_ok=True)
                Image.fromarray(render(scene, NAVSIM_CAMERAS[key], step * STEP_SECONDS, FRAME_SIZE)).save(
                    path, quality=95
                )


def _add_roads(layers: dict[str, list[tuple]], scene: Scene, scene_index: int) -> None:
    def to_world(points: np.ndarray) -> np.ndarray:
        return from_frame(np.pad(points, ((0, 0), (0, 1))), _get_world_pose(scene_index))[:, :2]

    assert scene.route is not None
    lane, connector = scene_index * _IDS_PER_SCENE + _APPROACH, scene_index * _IDS_PER_SCENE + _CONNECTOR
    line = scene.route.centreline
    layers["lane_groups_polygons"] += [(None, shapely.Polygon(to_world(road))) for road in scene.drivable]
    if scene.lights:
        stop = np.array([[scene.lights[0].stop_line[0, 0], 0.0]])
        beyond = locate_on_line(line, line)[0] > locate_on_line(stop, line)[0] + 1e-6
        line, connector_line = (
            np.vstack([line[~beyond], stop]),
            shapely.LineString(to_world(np.vstack([stop, line[beyond]]))),
        )
        layers["lane_connectors"].append((connector, connector_line, lane, None, connector))
        layers["baseline_paths"].append((None, connector_line, None, connector))
    approach = shapely.LineString(to_world(line))
    layers["lanes_polygons"].append((lane, approach.buffer(scene.route.width / 2, cap_style="flat"), lane))
    layers["baseline_paths"].append((None, approach, lane, None))


def write_nuplan_map(path: pathlib.Path, layers: dict[str, list[tuple]]) -> None:
    """Writes a GeoPackage in degrees. A layer's rows are (fid or None, geometry in Boston's UTM zone, *columns)."""
    to_degrees = pyproj.Transformer.from_crs(_UTM_CRS, "epsg:4326", always_xy=True).transform

    def encode_geometry(shape: Any) -> bytes:
        in_degrees = shapely.transform(shape, lambda points: np.column_stack(to_degrees(*points.T)))
        return struct.pack("<2sBBi", b"GP", 0, 1, 4326) + in_degrees.wkb

    with open_atomic_path(path) as staging, contextlib.closing(sqlite3.connect(staging)) as database, database:
        database.executescript(_SCHEMA)
        definition = pyproj.CRS(4326).to_wkt("WKT1_GDAL")
        database.execute("INSERT INTO gpkg_spatial_ref_sys VALUES ('WGS 84', 4326, 'EPSG', 4326, ?, '')", [definition])
        database.execute("INSERT INTO meta VALUES (1, 'projectedCoordSystem', ?)", [_UTM_CRS])
        for name, columns in _LAYERS.items():
            declared = ["fid INTEGER PRIMARY KEY", "geom GEOMETRY", *(f"{column} INTEGER" for column in columns)]
            database.execute(f"CREATE TABLE {name} ({', '.join(declared)})")
            database.execute("INSERT INTO gpkg_contents (table_name, data_type) VALUES (?, 'features')", [name])
            database.execute("INSERT INTO gpkg_geometry_columns VALUES (?, 'geom', 'GEOMETRY', 4326, 0, 0)", [name])
            rows = [(fid, encode_geometry(shape), *others) for fid, shape, *others in layers.get(name, ())]
            database.executemany(f"INSERT INTO {name} VALUES ({', '.join('?' * len(declared))})", rows)
