"""The reader of nuScenes' JSON tables, and of its CAN bus, OpenLane-V2 and OmniDrive data."""

import collections
import dataclasses
import functools
import logging
import math
import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import shapely
from etils import epath

from latentvla_jax.data.readers.dataset import Dataset, LoadingCache, Part
from latentvla_jax.data.readers.log import Frame, LogSamples, Objects, parse_unit_quaternion
from latentvla_jax.data.readers.questions import get_required_text, make_multiview_question
from latentvla_jax.data.readers.road_map import RoadMap
from latentvla_jax.data.sample import SURROUND_VIEWS, Sample
from latentvla_jax.driving.camera import Camera
from latentvla_jax.driving.scene import Scene
from latentvla_jax.tokenization.prompts import parse_ego_state
from latentvla_jax.tokenization.trajectory import to_finite_array
from latentvla_jax.utils.cache import compute_digest
from latentvla_jax.utils.errors import InputError, make_unknown_name_error
from latentvla_jax.utils.files import get_file_size, glob_paths, read_json, resolve_path, wrap_parse_errors

log = logging.getLogger(__name__)

# Optional extensions

_CAN_FIELDS = {"orientation": 4, "accel": 3, "rotation_rate": 3, "vel": 3}
_MAX_CAN_GAP = 500_000  # microseconds; messages come every 20,000


def _index_files(directory: epath.Path, pattern: str, flag: str) -> dict[str, epath.Path]:
    """Returns the files in `directory` that match `pattern`, keyed by stem."""
    files = {path.stem: path for path in glob_paths(directory, pattern)}
    if not files:
        raise InputError(f"{flag} should be a directory with the files {pattern}, and {directory} has none.")
    return files


class CanBusReader:
    """The CAN bus expansion's can_bus directory. A few scenes have no messages."""

    def __init__(self, directory: str | os.PathLike) -> None:
        self.directory = resolve_path(directory)
        self._paths = _index_files(self.directory, "*_pose.json", "--can_bus")

    def has_data(self, scene: str) -> bool:
        return f"{scene}_pose" in self._paths

    def read_values(self, scene: str, timestamps: list[float]) -> list[np.ndarray | None]:
        """Returns the values [13] of the last message at or before each timestamp, or of the first message if none is.

        An entry is None if that message is more than 0.5 s from the timestamp.
        """
        if not self.has_data(scene):
            return [None] * len(timestamps)
        with wrap_parse_errors(path := self._paths[f"{scene}_pose"]):
            if not (messages := sorted(read_json(path), key=lambda message: message["utime"])):
                return [None] * len(timestamps)
            times = to_finite_array([message["utime"] for message in messages], (len(messages),), "`utime`")
            latest = np.maximum(times.searchsorted(timestamps, side="right") - 1, 0)
            return [
                np.concatenate([to_finite_array(messages[i][key], (n,), f"`{key}`") for key, n in _CAN_FIELDS.items()])
                if abs(times[i] - timestamp) <= _MAX_CAN_GAP
                else None
                for i, timestamp in zip(latest, timestamps, strict=True)
            ]


class OpenLaneReader:
    """OpenLane-V2 subset B. Frames are keyed by the front image's timestamp and use the ego frame at that time."""

    def __init__(self, directory: str | os.PathLike) -> None:
        self.directory = resolve_path(directory)
        self._paths = _index_files(self.directory, "*/*/info/*.json", "--openlane")

    def has_data(self, timestamp: object) -> bool:
        return str(timestamp) in self._paths

    def read_lanes(self, timestamp: object, transform: np.ndarray) -> list[np.ndarray] | None:
        """Returns the centerlines [points, 3] after `transform` [4, 4], or None if the frame is unannotated."""
        if not self.has_data(timestamp):
            return None
        with wrap_parse_errors(path := self._paths[str(timestamp)]):
            if (annotation := read_json(path).get("annotation")) is None:
                return None
            lines = [lane["points"] for lane in annotation["lane_centerline"]]
            points = [to_finite_array(line, (len(line), 3), "A centerline's `points`") for line in lines]
            return [line @ transform[:3, :3].T + transform[:3, 3] for line in points]


class QuestionAnswer(NamedTuple):
    category: str
    question: str
    reply: str


class OmniDriveReader:
    """A directory of CATEGORY/SPLIT/SAMPLE_TOKEN.json files, for any of keywords, desc, vqa and conv."""

    def __init__(self, directory: str | os.PathLike) -> None:
        self.directory = resolve_path(directory)
        categories = [
            category for category in ("keywords", "desc", "vqa", "conv") if (self.directory / category).is_dir()
        ]
        if not categories:
            raise InputError(
                f"--omnidrive should contain the directories conv, desc, keywords or vqa: {self.directory} has none."
            )
        self._paths = {
            category: _index_files(self.directory, f"{category}/*/*.json", "--omnidrive") for category in categories
        }

    def has_data(self, token: str) -> bool:
        return any(token in files for files in self._paths.values())

    def read_questions(self, token: str) -> list[QuestionAnswer]:
        """Returns the questions on frame `token`.

        `keywords` and `desc` files store only a reply, so they get fixed questions.
        """
        pairs = []
        for category, path in ((category, files[token]) for category, files in self._paths.items() if token in files):
            with wrap_parse_errors(path):
                content = read_json(path)
                if category == "keywords":
                    content = [{"question": "In a few words, what will you do next?", "answer": content}]
                elif category == "desc":
                    content = [{"question": "Describe the driving scene.", "answer": content["description"]}]
                pairs += [
                    QuestionAnswer(category, get_required_text(pair, "question"), get_required_text(pair, "answer"))
                    for pair in content
                ]
        return pairs


# Tables

TableRow = dict[str, Any]
# The columns to load. The other columns and the sweeps account for most of the tables' memory.
_COLUMNS = {
    "scene": ("name", "log_token"),
    "log": ("location",),
    "sample": ("scene_token", "timestamp"),
    "sensor": ("channel", "modality"),
    "calibrated_sensor": ("sensor_token", "translation", "rotation", "camera_intrinsic"),
    "sample_data": (
        *("sample_token", "ego_pose_token", "calibrated_sensor_token"),
        *("filename", "timestamp", "width", "height"),
    ),
    "ego_pose": ("translation", "rotation"),
    "sample_annotation": ("sample_token", "instance_token", "translation", "size", "rotation"),
    "instance": ("category_token",),
    "category": ("name",),
}
# Keyed by the second word of a label such as "vehicle.bus.rigid". By default that word is the noun.
_NOUNS = {
    "construction": "construction vehicle",
    "emergency": "emergency vehicle",
    "trafficcone": "traffic cone",
    "pushable_pullable": "object",
}
_COMMAND_STEP = 6  # OmniDrive and OneDrive derive the command from the waypoint at 3 s.
_make_log_samples = functools.partial(LogSamples, split_at_jumps=True, command_step=_COMMAND_STEP)


class NuScenesReader:
    """Reader of the tables in `root`/`version`. Images and maps/expansion are under `root`.

    `can_bus`, `openlane` and `omnidrive` are the directories of those optional downloads. The names in `splits` are
    validated before the large tables are read, which takes minutes.
    """

    def __init__(
        self,
        root: str | os.PathLike,
        version: str,
        can_bus: str = "",
        openlane: str = "",
        omnidrive: str = "",
        splits: Sequence[str] = (),
    ) -> None:
        self.root = resolve_path(root)
        self.directory = self.root / version
        versions = [path.parent.name for path in glob_paths(self.root, "*/scene.json")]
        if versions and not self.directory.is_dir():
            raise make_unknown_name_error("--version", version, versions)
        self._tables = {"scene": self._read_table("scene")}
        for split in splits:
            self._select_scenes(split)
        self._can_bus = CanBusReader(can_bus) if can_bus else None
        self._openlane = OpenLaneReader(openlane) if openlane else None
        self._omnidrive = OmniDriveReader(omnidrive) if omnidrive else None
        unfiltered_tables = (name for name in _COLUMNS if name not in ("scene", "sample_data", "ego_pose"))
        self._tables |= {name: self._read_table(name) for name in unfiltered_tables}
        self._tables["sample_data"] = self._read_table("sample_data", lambda row: row["is_key_frame"])
        with wrap_parse_errors(self.directory):
            poses = {row["ego_pose_token"] for row in self._tables["sample_data"].values()}
            self._samples = self._group_rows("sample", "scene_token")
            self._data = self._group_rows("sample_data", "sample_token")
            self._annotations = self._group_rows("sample_annotation", "sample_token")
        self._tables["ego_pose"] = self._read_table("ego_pose", lambda row: row["token"] in poses)
        maps = self.root / "maps" / "expansion"
        self._maps = (
            LoadingCache(lambda location: read_nuscenes_map(maps / f"{location}.json")) if maps.is_dir() else None
        )
        if not self._maps:
            log.warning("Without the map expansion in %s the reasoning omits road edges", maps)

    def read_dataset(self, split: str, every_frame: bool = False) -> Dataset:
        """Returns the dataset of `split`: "all", or the key of a list of scene names in splits.json.

        With `every_frame`, key frames near a scene's start and end are included. The last ones have no answer.
        """
        dataset = self._build_dataset(split, functools.partial(self._read_log, every_frame=every_frame))
        flags = {"--every_frame": "given"} if every_frame else {}
        return dataclasses.replace(dataset, inputs={**dataset.inputs, **flags}, test_rows_include_scenes=True)

    def read_questions(self, split: str) -> Dataset:
        """Returns one sample, with six views and the ego motion, per OmniDrive question on the key frames of `split`.

        CAN bus values default to `root`/can_bus, where the expansion archive unpacks.
        """
        if not self._can_bus and (self.root / "can_bus").is_dir():
            self._can_bus = CanBusReader(str(self.root / "can_bus"))
        dataset = self._build_dataset(split, self._read_question_samples)
        parts = [dataclasses.replace(part, name=f"questions {part.name}") for part in dataset.parts]
        return dataclasses.replace(dataset, parts=parts, needs_tokenizer=False, test_rows_include_scenes=True)

    def _select_scenes(self, split: str) -> dict[str, TableRow]:
        """Returns the scenes of `split`, keyed and sorted by name."""
        with wrap_parse_errors(self.directory / "scene.json"):
            scenes = {str(scene["name"]): scene for scene in self._tables["scene"].values()}
        names = sorted(scenes if split == "all" else self._read_split(split))
        if missing := [name for name in names if name not in scenes]:
            raise InputError(f"{self.directory} is missing {len(missing)} scenes of the split {split!r}: {missing[0]}")
        return {name: scenes[name] for name in names}

    def _build_dataset(self, split: str, read: Callable[[TableRow], Sequence[Sample]]) -> Dataset:
        scenes = self._select_scenes(split)
        sizes = [get_file_size(self.directory / f"{name}.json") for name in _COLUMNS]
        version = compute_digest(repr([sizes, bool(self._maps)]))
        parts = [Part(f"{name} {version}", functools.partial(read, scene), name) for name, scene in scenes.items()]
        extras = self._validate_extras(list(scenes.values()), split)
        return Dataset(parts, inputs={"--root": str(self.root), "--version": self.directory.name, **extras})

    def _validate_extras(self, scenes: Sequence[TableRow], split: str) -> dict[str, str]:
        """Returns the directory of each optional download, keyed by flag.

        Raises if one covers no key frame of `scenes`.
        """
        frames = [(scene["name"], sample["token"]) for scene in scenes for sample in self._samples[scene["token"]]]
        sources: dict[str, tuple[Any, Callable[[str, str], Any]]] = {
            "--can_bus": (self._can_bus, lambda scene, token: scene),
            "--openlane": (self._openlane, lambda scene, token: self._get_front_timestamp(token)),
            "--omnidrive": (self._omnidrive, lambda scene, token: token),
        }
        for flag, (source, key) in sources.items():
            with wrap_parse_errors(self.directory):
                missing_count = sum(not source.has_data(key(*frame)) for frame in frames) if source else 0
            if missing_count and missing_count == len(frames):
                raise InputError(f"{flag}={source.directory} has no data for the key frames of the split {split!r}.")
            if missing_count:
                log.warning("%s has no data for %d of the %d key frames of %r", flag, missing_count, len(frames), split)
        return {flag: str(source.directory) for flag, (source, _) in sources.items() if source}

    def read_frames(self, scene_token: str) -> list[Frame]:
        frames = []
        for sample in self._samples[scene_token]:
            with wrap_parse_errors(f"{self.directory}, sample {sample['token']}"):
                frames.append(self._build_frame(sample))
        if self._can_bus:
            name = self._get_row("scene", scene_token)["name"]
            times = [row["timestamp"] for row in self._samples[scene_token]]
            values = self._can_bus.read_values(name, times)
            frames = [dataclasses.replace(frame, can_bus=can) for frame, can in zip(frames, values, strict=True)]
        return sorted(frames, key=lambda frame: frame.time)

    def _read_log(self, scene: TableRow, every_frame: bool) -> LogSamples:
        with wrap_parse_errors(f"{self.directory}, {scene['name']}"):
            road_map = self._maps(self._get_row("log", scene["log_token"])["location"]) if self._maps else None
        frames = self.read_frames(scene["token"])
        return _make_log_samples(scene["name"], frames, road_map, every_frame=every_frame)

    def _read_question_samples(self, scene: TableRow) -> list[Sample]:
        if not self._omnidrive:
            raise InputError("Set --omnidrive to the directory of OmniDrive's questions.")
        samples, frames = [], [dataclasses.replace(frame, objects=None) for frame in self.read_frames(scene["token"])]
        for frame, frame_sample in zip(frames, _make_log_samples(scene["name"], frames, every_frame=True), strict=True):
            with wrap_parse_errors(source_location := f"{self.directory}, sample {frame.token}"):
                views = {name: frame.images[name] for name in SURROUND_VIEWS}
            cameras = tuple(frame.cameras[name] for name in SURROUND_VIEWS)
            # Rounded as in the prompt, to match the input at inference.
            ego = parse_ego_state(frame_sample.prompt) or frame_sample.ego
            frame_fields = {name: getattr(frame_sample, name) for name in ("log", "time", "pose", "can_bus")}
            frame_fields |= {"ego": ego, "scene": Scene(ego, np.zeros((0, 3)), dict(frame.cameras))}
            for index, (category, question, reply) in enumerate(self._omnidrive.read_questions(frame.token)):
                token = f"{frame.token}_{index}"
                sample = make_multiview_question(
                    source_location, token, f"omnidrive/{category}", views, question, reply
                )
                samples.append(dataclasses.replace(sample, camera=cameras[-1], cameras=cameras, **frame_fields))
        return samples

    def _get_front_timestamp(self, sample_token: str) -> int | None:
        for data in self._data[sample_token]:
            calibration = self._get_row("calibrated_sensor", data["calibrated_sensor_token"])
            if self._get_row("sensor", calibration["sensor_token"])["channel"] == "CAM_FRONT":
                return data["timestamp"]
        return None

    def _read_split(self, name: str) -> set[str]:
        path = self.directory / "splits.json"
        if not path.exists():
            raise InputError(f"The split {name!r} needs {path}, as docs/datasets.md shows. 'all' selects every scene.")
        with wrap_parse_errors(path):
            splits = read_json(path)
            if name not in splits.keys():  # noqa: SIM118  (a list would pass `in`)
                raise make_unknown_name_error("split", name, [*splits, "all"])
            if not isinstance(splits[name], list):
                raise InputError(f"{name!r} should be a list of scene names.")
            return set(map(str, splits[name]))

    def _read_table(self, name: str, predicate: Callable[[TableRow], bool] = lambda row: True) -> dict[str, TableRow]:
        path, columns = self.directory / f"{name}.json", ("token", *_COLUMNS[name])
        if not path.exists():
            raise InputError(f"Table {path} does not exist. Check --root and --version.")
        with wrap_parse_errors(path):
            rows = read_json(
                path, lambda row: {key: row[key] for key in columns if key in row} if predicate(row) else None
            )
            if not isinstance(rows, list):
                raise InputError("A table should be a JSON array of objects.")
            return {row["token"]: row for row in rows if row is not None}

    def _group_rows(self, table: str, column: str) -> dict[str, list[TableRow]]:
        groups = collections.defaultdict(list)
        for row in self._tables[table].values():
            groups[row[column]].append(row)
        return groups

    def _get_row(self, table: str, token: str) -> TableRow:
        if token not in self._tables[table]:
            raise InputError(f"{table}.json has no row with the token {token}.")
        return self._tables[table][token]

    def _build_frame(self, sample: TableRow) -> Frame:
        channels = {}
        for data in self._data[sample["token"]]:
            calibration = self._get_row("calibrated_sensor", data["calibrated_sensor_token"])
            sensor = self._get_row("sensor", calibration["sensor_token"])
            channels[sensor["channel"]] = (
                sensor,
                data,
                calibration,
                _parse_transform(self._get_row("ego_pose", data["ego_pose_token"])),
            )
        if "CAM_FRONT" not in channels:
            raise InputError("sample_data.json has no key frame of CAM_FRONT for this sample.")
        # A sample's timestamp is its lidar sweep's. Each camera triggers at another time, with another ego pose.
        ego = channels.get("LIDAR_TOP", channels["CAM_FRONT"])[-1]
        to_ego, images, cameras = np.linalg.inv(ego), {}, {}
        for channel, (sensor, data, calibration, sensor_ego_pose) in sorted(channels.items()):
            if sensor["modality"] == "camera":
                name = channel.removeprefix("CAM_").lower()
                camera_to_ego = to_ego @ sensor_ego_pose @ _parse_transform(calibration)
                extrinsics = {"rotation": camera_to_ego[:3, :3], "position": camera_to_ego[:3, 3]}
                cameras[name] = Camera.from_json(data | extrinsics | {"intrinsics": calibration["camera_intrinsic"]})
                images[name] = os.path.join(self.root, data["filename"])
        # The test split's annotation table is empty, which means unannotated, not free of objects.
        objects = self._build_objects(sample, to_ego) if self._tables["sample_annotation"] else None
        _, front, _, sensor_ego_pose = channels["CAM_FRONT"]
        questions = self._omnidrive.read_questions(sample["token"]) if self._omnidrive else ()
        return Frame(
            token=sample["token"],
            time=sample["timestamp"] / 1e6,
            pose=(ego[0, 3], ego[1, 3], _compute_heading(ego)),
            images=images,
            cameras=cameras,
            objects=objects,
            ego_to_world=ego,
            lanes=self._openlane.read_lanes(front["timestamp"], to_ego @ sensor_ego_pose) if self._openlane else None,
            questions=[(question, reply) for _, question, reply in questions],
        )

    def _build_objects(self, sample: TableRow, to_ego: np.ndarray) -> Objects:
        ids, labels, boxes = [], [], []
        for annotation in self._annotations[sample["token"]]:
            box_to_ego = to_ego @ _parse_transform(annotation)
            width, length, height = annotation["size"]
            ids.append(annotation["instance_token"])
            labels.append(self._get_row("category", self._get_row("instance", ids[-1])["category_token"])["name"])
            boxes.append((*box_to_ego[:3, 3], length, width, height, _compute_heading(box_to_ego)))
        return Objects(ids, [_get_noun(label) for label in labels], np.array(boxes, float), labels)


def read_nuscenes_map(path: epath.Path) -> RoadMap:
    """Reads the drivable area from the map expansion file `path`."""
    with wrap_parse_errors(path):
        layers = read_json(path)
        nodes = {node["token"]: (node["x"], node["y"]) for node in layers["node"]}
        polygons = {polygon["token"]: polygon for polygon in layers["polygon"]}
        drivable = []
        for polygon in (polygons[token] for area in layers["drivable_area"] for token in area["polygon_tokens"]):
            holes = [[nodes[token] for token in hole["node_tokens"]] for hole in polygon["holes"]]
            outline = [nodes[token] for token in polygon["exterior_node_tokens"]]
            drivable.append(shapely.Polygon(outline, [hole for hole in holes if hole]))
        return RoadMap(drivable)


def _parse_transform(row: TableRow) -> np.ndarray:
    """Returns the [4, 4] transform of `row`'s `rotation` (w, x, y, z) and `translation`."""
    matrix = np.eye(4)
    # SciPy's `Rotation.from_quat` is slower per call, and its different rounding would change the records' digests.
    w, x, y, z = parse_unit_quaternion(row, "rotation")
    skew = np.array([[0, -z, y], [z, 0, -x], [-y, x, 0]])
    matrix[:3, :3] += 2 * (w * skew + skew @ skew)
    matrix[:3, 3] = to_finite_array(row["translation"], (3,), "`translation`")
    return matrix


def _compute_heading(matrix: np.ndarray) -> float:
    return math.atan2(matrix[1, 0], matrix[0, 0])


def _get_noun(label: str) -> str:
    word = label.split(".")[:2][-1]
    return _NOUNS.get(word, word.replace("_", " "))
