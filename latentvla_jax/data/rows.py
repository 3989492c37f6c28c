"""Converts JSON rows in OneVL's or ShareGPT's format to samples and back, and reads a row file as a data source."""

import base64
import contextlib
import functools
import json
import os
import re
import urllib.parse
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tqdm

from latentvla_jax.data.data_source import DataSource
from latentvla_jax.data.plausibility import check_sample
from latentvla_jax.data.row_file import RowFile
from latentvla_jax.data.sample import (
    CAN_BUS_SIZE,
    POINTS_PER_LANE,
    QUESTION_BENCHMARKS,
    Sample,
    ego_state_to_dict,
    group_sequences,
)
from latentvla_jax.driving.camera import Camera
from latentvla_jax.driving.scene import EgoState, Scene, Track
from latentvla_jax.tokenization.prompts import IMAGE_TAG, PROMPT_FORMATS, detect_prompt_format, parse_ego_state
from latentvla_jax.tokenization.trajectory import convert_planning_tags, parse_waypoints, to_finite_array
from latentvla_jax.utils.cache import compute_digest, compute_stream_digest
from latentvla_jax.utils.errors import InputError, add_error_context
from latentvla_jax.utils.files import find_misspelled_keys, get_file_stat, wrap_parse_errors

# Chat turns.

_CONTENT_PART_FORMATS = '{"type": "text", "text": ...} or {"type": "image", "image": PATH}'
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}


class ChatTurns(NamedTuple):
    """The text of each turn, with an image tag for each image part, and the paths in the user's image parts."""

    system: str
    user: str
    assistant: str
    images: list[str]


def parse_turns(row: dict[str, Any]) -> ChatTurns:
    """Parses `messages`, or else ShareGPT's `conversations`. The key `system` may replace a system turn."""
    key = "conversations" if row.get("conversations") and not row.get("messages") else "messages"
    turns = parse_messages(row.get(key), key)
    if not (system := row.get("system")) or not isinstance(system, str):
        return turns
    if turns.system not in ("", system):
        raise InputError(f"`system` differs from the system turn of `{key}`. Keep one of the two.")
    return turns._replace(system=system)


def parse_messages(messages: Any, key: str = "messages") -> ChatTurns:
    """Parses a list of turns. `key` is its name in error messages."""
    if not isinstance(messages, list) or not all(isinstance(message, dict) for message in messages):
        raise InputError(f"`{key}` should be a list of objects with `role` and `content`, or with `from` and `value`.")
    roles = [str(message.get("role") or message.get("from")).strip().lower() for message in messages]
    roles = [_SHAREGPT_ROLES.get(role, role) for role in roles]
    roles_after_system = roles[1:] if roles[:1] == ["system"] else roles
    if roles_after_system not in (["user"], ["user", "assistant"]):
        raise InputError(
            f"`{key}` should be a user turn, with at most a system turn before it and an assistant turn after it, "
            f"not {roles!s:.200}."
        )
    texts, images = dict.fromkeys(("system", "user", "assistant"), ""), []
    for role, message in zip(roles, messages, strict=True):
        texts[role], image_paths = _parse_content(
            message.get("content") if message.get("role") else message.get("value")
        )
        if image_paths and role != "user":
            raise InputError(f"Only the user turn may have images, not the {role} turn.")
        images += image_paths
    if not texts["user"]:
        raise InputError("The user turn has no `content`.")
    return ChatTurns(**texts, images=images)


def _parse_content(content: Any) -> tuple[str, list[str]]:
    """Returns the text and the image paths of a message's `content`."""
    if isinstance(content, str | None):
        return content or "", []
    if not isinstance(content, list):
        raise InputError(f"`content` should be a string or a list of parts: {_CONTENT_PART_FORMATS}.")
    texts, image_paths = [], []
    for part in content:
        match part:
            case str(text) | {"text": str(text)}:
                texts.append(text)
            case {"image": str(path)} | {"image_url": str(path) | {"url": str(path)}}:
                texts.append(IMAGE_TAG)
                image_paths.append(path)
            case {"type": "image", "path": str(path)} | {"type": "image", "url": str(path)}:
                texts.append(IMAGE_TAG)
                image_paths.append(path)
            case {"type": "image"}:  # The path is in the row's `images`.
                texts.append(IMAGE_TAG)
            case _:
                raise InputError(f"Each part of `content` should be {_CONTENT_PART_FORMATS}, not {part!r:.80}.")
    return "".join(texts), image_paths


# Optional structured fields.

_TRACK_DECIMALS = 4  # 0.1 mm


def scene_to_json(scene: Scene) -> dict[str, Any]:
    """Returns the ego's motion and the tracks. The map and the cameras are omitted."""
    tracks = [
        {name: getattr(track, name) for name in ("id", "category", "label", "parked")}
        | {name: _round_track_values(getattr(track, name)) for name in ("size", "elevation", "times", "poses")}
        for track in scene.tracks
    ]
    return {"ego": ego_state_to_dict(scene.ego), "future": scene.future.tolist(), "tracks": tracks}


def _round_track_values(values: Any) -> Any:
    return np.asarray(values, float).round(_TRACK_DECIMALS).tolist()


def _parse_array_list(values: Any, item_shape: tuple[int, ...], name: str) -> np.ndarray:
    """Returns the list `values` as an array [n, *item_shape]. n may be 0."""
    if not isinstance(values, list):
        raise InputError(f"{name} should be a list.")
    return to_finite_array(values, (len(values), *item_shape), name) if values else np.zeros((0, *item_shape))


def _parse_scene(fields: Any) -> Scene:
    with wrap_parse_errors("`scene`"):
        ego = fields["ego"]
        velocity, acceleration = (to_finite_array(ego[key], (2,), f"`{key}`") for key in ("velocity", "acceleration"))
        history = tuple(map(tuple, _parse_array_list(ego["history"], (3,), "`history`").tolist()))
        ego_state = EgoState(tuple(velocity.tolist()), tuple(acceleration.tolist()), history, str(ego["command"]))
        future = _parse_array_list(fields["future"], (3,), "`future`")
        return Scene(ego_state, future, tracks=tuple(map(_parse_track, fields["tracks"])))


def _parse_track(fields: dict[str, Any]) -> Track:
    times = _parse_array_list(fields["times"], (), "A track's `times`")
    if not len(times) or (np.diff(times) <= 0).any():
        raise InputError("A track's `times` should be non-empty and strictly increasing.")
    length, width, height = to_finite_array(fields["size"], (3,), "A track's `size`").tolist()
    return Track(
        id=int(fields["id"]),
        category=str(fields["category"]),
        size=(length, width, height),
        times=times,
        poses=to_finite_array(fields["poses"], (len(times), 3), "A track's `poses`"),
        parked=bool(fields["parked"]),
        elevation=float(to_finite_array(fields["elevation"], (), "A track's `elevation`")),
        label=str(fields["label"]),
    )


def _parse_cameras(value: Any) -> tuple[Camera, ...]:
    if not isinstance(value, list):
        raise InputError("`cameras` should be a list with a camera for each image.")
    return tuple(map(Camera.from_json, value))


def _parse_pose(value: Any) -> np.ndarray:
    pose = to_finite_array(value, (4, 4), "`pose`")
    rotation = pose[:3, :3]
    is_rotation = (
        np.abs(rotation).max() <= 2
        and np.allclose(rotation @ rotation.T, np.eye(3), atol=1e-2)
        and np.linalg.det(rotation) > 0
    )
    if not is_rotation or not np.allclose(pose[3], (0, 0, 0, 1), atol=1e-2):
        raise InputError("`pose` should be a rotation with the position as its last column.")
    return pose


def _parse_questions(value: Any) -> tuple[tuple[str, str], ...]:
    def is_text_pair(pair: Any) -> bool:
        return isinstance(pair, list) and [type(text) for text in pair] == [str, str]

    if not isinstance(value, list) or not all(map(is_text_pair, value)):
        raise InputError("`questions` should be a list of [question, reply] pairs of strings.")
    return tuple((question, reply) for question, reply in value)


def _make_type_checker(key: str, expected_type: type, type_description: str) -> Callable[[Any], Any]:
    def check_type(value: Any) -> Any:
        if not isinstance(value, expected_type):
            raise InputError(f"`{key}` should be {type_description}.")
        return value

    return check_type


FIELD_PARSERS: dict[str, Callable[[Any], Any]] = {
    "task": _make_type_checker("task", str, "a string"),
    "reference": _make_type_checker("reference", dict, "an object"),
    "log": _make_type_checker("log", str, "a string"),
    "time": lambda value: float(to_finite_array(value, (), "`time`")),
    "camera": Camera.from_json,
    "cameras": _parse_cameras,
    "pose": _parse_pose,
    "can_bus": lambda value: to_finite_array(value, (CAN_BUS_SIZE,), "`can_bus`").astype(np.float32),
    "lanes": lambda value: _parse_array_list(value, (POINTS_PER_LANE, 3), "`lanes`").astype(np.float32),
    "questions": _parse_questions,
    "scene": _parse_scene,
}
"""Maps each row key that is also a field of `Sample` to the parser of its JSON value, which may raise `InputError`."""


# Complete rows.

_SPECIAL_TOKEN_PATTERN = re.compile(r"<\|[a-z_-]+\|>")
_LATENT_TOKEN_PATTERN = re.compile(r"<\|[a-z_-]{0,20}latent[a-z_-]{0,20}\|>")
_MAX_PATH_CHARACTERS = 4096
_TARGET_KEYS = ("think_steps", "future_image_tokens", "future_images", "can_bus")
_IMAGE_ROOT_PROBE_ROWS = 100


def get_text_field(row: dict[str, Any], key: str) -> str:
    value = row.get(key)
    if not isinstance(value, str | None):
        raise InputError(f"`{key}` should be a string.")
    return value or ""


class _InlineImage(bytes):
    """An encoded image that is stored in a row. Its `str` is a short name that results use instead of a path."""

    def __str__(self) -> str:
        return f"inline-{compute_digest(self)[:16]}"


def get_image_names(row: dict[str, Any]) -> list[str]:
    """Returns the row's unresolved image paths, from `images`, `image` or the image parts of the user turn."""
    return list(map(str, _merge_images(row, [] if row.get("images") else parse_turns(row).images)))


def _merge_images(row: dict[str, Any], message_images: list[str]) -> list[str | _InlineImage]:
    # Rows with `images` or image parts may use the key `image` for something else.
    key = "image" if row.get("image") and not row.get("images") and not message_images else "images"
    images = _parse_images(row.get(key) or message_images, key)
    names = [_strip_file_scheme(str(image)) for image in images]
    if message_images and list(map(_strip_file_scheme, message_images)) != names:
        raise InputError("`images` and the image parts of the user turn name different files. Keep one of the two.")
    return images


def _parse_images(value: Any, key: str) -> list[str | _InlineImage]:
    return [_parse_image(item, key) for item in (value if isinstance(value, list) and value else [value])]


def _parse_image(value: Any, key: str) -> str | _InlineImage:
    """Parses a path, or an object with `bytes` and `path`. As in the `datasets` library, `bytes` takes precedence."""
    if isinstance(value, dict) and (content := value.get("bytes")):
        try:
            return _InlineImage(content if isinstance(content, list) else base64.b64decode(content, validate=True))
        except (TypeError, ValueError) as error:
            raise InputError(f"`bytes` in `{key}` should be null, Base64 text or a list of bytes ({error}).") from error
    path = value.get("path") if isinstance(value, dict) else value
    if not isinstance(path, str) or not path:
        raise InputError(f"`{key}` should be a path or a list of one or more paths, or objects with `path` or `bytes`.")
    if path.startswith(("http://", "https://", "data:")) or len(path) > _MAX_PATH_CHARACTERS:
        raise InputError(f"`{key}` should name files, not URLs or inline data: {path[:60]!r}.")
    return path


def _strip_file_scheme(name: str) -> str:
    return re.sub(r"^file://(localhost(?=/))?", "", name)


def _is_absolute_path(path: str) -> bool:
    return os.path.isabs(os.path.expanduser(path)) or "://" in path


def resolve_image_path(name: str, image_root: str) -> str:
    """Returns the path of the image `name` under `image_root`.

    The official OneVL data prefixes unescaped paths with file://, whereas a standard file URI is percent-encoded and
    Windows paths contain backslashes. The literal path is used if it exists, and otherwise the decoded path.
    """
    path = _strip_file_scheme(name)
    if "://" in path:
        return path
    literal_path = os.path.join(image_root, os.path.expanduser(path))
    unescaped = path if path == name else urllib.parse.unquote(path)
    decoded_path = os.path.join(image_root, os.path.expanduser(unescaped.replace("\\", "/")))
    return decoded_path if decoded_path != literal_path and not get_file_stat(literal_path) else literal_path


def _extract_tag_content(text: str, tag: str) -> str | None:
    _, opening_tag, remainder = text.partition(f"<{tag}>")
    return remainder.partition(f"</{tag}>")[0] if opening_tag else None


def _extract_answer(response: str) -> str:
    """Returns the answer in `response`. Tags after `</think>` take precedence, as the reasoning may mention them."""
    if (converted := convert_planning_tags(response)).endswith("</answer>"):
        response = converted
    after_reasoning = response.rpartition("</think>")[2]
    answer = _extract_tag_content(after_reasoning if "<answer>" in after_reasoning else response, "answer")
    return _SPECIAL_TOKEN_PATTERN.sub("", after_reasoning) if answer is None else answer


def parse_ground_truth(row: dict[str, Any]) -> str:
    """Returns `GT` in OneVL's text format, or "". `GT` is text, text in answer tags or a list of waypoints."""
    value = row.get("GT")
    if isinstance(value, list):
        return _serialize_waypoints(value)
    if not isinstance(value, str | None):
        raise InputError("`GT` should be text or a list of waypoints.")
    return _extract_answer(value or "")


def _serialize_waypoints(points: list[Any]) -> str:
    """Returns `points`, unrounded, in the format of the benchmark with this shape, including its outer brackets."""
    text = json.dumps(points)
    if (waypoints := parse_waypoints(text)) is None:
        return text[1:-1]
    for prompt_format in PROMPT_FORMATS.values():
        trajectory_format = prompt_format.trajectory
        if waypoints.shape == (trajectory_format.points, trajectory_format.dims):
            if all(round(number, trajectory_format.decimals) == number for number in waypoints.ravel().tolist()):
                return trajectory_format.format_waypoints(waypoints)
            return text if trajectory_format.outer_brackets else text[1:-1]
    return text[1:-1]


def get_row_token(row: dict[str, Any]) -> str:
    """Returns the dataset's identifier of the row's frame, from `token` or `id`, or an empty string."""
    return next((str(row[key]) for key in ("token", "id") if row.get(key) is not None), "")


def _parse_optional_fields(
    row: dict[str, Any], parsers: Mapping[str, Callable[[Any], Any]]
) -> tuple[dict[str, Any], dict[str, str]]:
    """Returns the parsed fields, and the reason for each invalid one. Other tools may use these keys differently."""
    fields, invalid_fields = {}, {}
    for key, parse_field in parsers.items():
        if row.get(key) or (key == "lanes" and row.get(key) == []):  # A road may have no lanes.
            try:
                fields[key] = parse_field(row[key])
            except InputError as error:
                invalid_fields[key] = str(error)
    return fields, invalid_fields


def _is_question(task: str, prompt: str, answer: str) -> bool:
    """Returns whether a row with a `task` is a question. Other tools set `task` on planning rows too."""
    if detect_prompt_format(prompt):
        return False
    if task.partition("/")[0] in QUESTION_BENCHMARKS:
        return True
    waypoints = parse_waypoints(answer)
    return waypoints is None or len(waypoints) == 1  # A single point is a location, not a trajectory.


def to_sample(row: dict[str, Any], source_location: str, image_root: str) -> Sample:
    """Converts a row and checks its plausibility. A latent block is only recorded: the method generates its own."""

    def resolve_images(images: list[str | _InlineImage]) -> list[str | bytes]:
        return [resolve_image_path(image, image_root) if isinstance(image, str) else image for image in images]

    def parse_future_images(value: Any) -> list[str | bytes]:
        return resolve_images(_parse_images(value, "future_images"))

    with add_error_context(source_location):
        system, prompt, response, message_images = parse_turns(row)
        answer, future_tokens = _extract_answer(response), get_text_field(row, "future_image_tokens")
        images = resolve_images(_merge_images(row, message_images))
        fields, invalid_fields = _parse_optional_fields(row, FIELD_PARSERS | {"future_images": parse_future_images})
        for key, suggestion in find_misspelled_keys(tuple(row), _TARGET_KEYS).items():
            invalid_fields[key] = f"Unknown key; did you mean `{suggestion}`?"
        if "cameras" in fields and len(fields["cameras"]) != len(images):
            invalid_fields["cameras"] = f"`cameras` has {len(fields.pop('cameras'))} entries for {len(images)} images."
        if "cameras" in fields:
            fields.setdefault("camera", fields["cameras"][-1])
        elif "camera" in fields and len(images) == 1:
            fields["cameras"] = (fields["camera"],)
        answer = answer if answer.strip() else parse_ground_truth(row)
        if "task" in fields and not _is_question(fields["task"], prompt, answer):
            del fields["task"]
        sample = Sample(
            source_location=source_location,
            images=images,
            prompt=prompt,
            answer=answer,
            reasoning=get_text_field(row, "think_steps") or _extract_tag_content(response, "think") or "",
            future=lambda: future_tokens,
            ego=parse_ego_state(prompt),
            token=get_row_token(row),
            system=system,
            latent_block="".join(_LATENT_TOKEN_PATTERN.findall(response)),
            invalid_fields=invalid_fields,
            future_images=fields.pop("future_images", []),
            **fields,
        )
        check_sample(sample)
        return sample


def to_row(sample: Sample, images: Sequence[str], future_images: Sequence[str] = ()) -> dict[str, Any]:
    """Converts `sample` to a row of a test file. `images` and `future_images` are the paths of its images."""
    turns = {"system": sample.system, "user": sample.prompt}
    row = {
        "token": sample.token,
        "task": sample.task,
        "messages": [{"role": role, "content": text} for role, text in turns.items() if text],
        "images": list(images),
        "GT": sample.answer,
        "think_steps": sample.reasoning,
        "camera": sample.camera and sample.camera.to_json(),
        "future_images": list(future_images),
        "reference": dict(sample.reference),
        "cameras": [camera.to_json() for camera in sample.cameras] if len(sample.cameras) > 1 else [],
        "questions": [list(pair) for pair in sample.questions],
    }
    arrays = {"pose": sample.pose, "can_bus": sample.can_bus, "lanes": sample.lanes}
    return (
        {key: value for key, value in row.items() if value}
        | ({"log": sample.log, "time": sample.time} if sample.log else {})
        | {key: array.tolist() for key, array in arrays.items() if array is not None}
    )


class JsonDataSource(DataSource):
    """The samples of a row file.

    Image paths are relative to `image_root`. By default that is the working directory, as in the official OneVL code,
    or the row file's directory if only that contains the first rows' images.
    """

    def __init__(self, path: str, image_root: str = "") -> None:
        self.rows = RowFile(path)
        self.image_root = os.path.expanduser(image_root) if image_root else self._find_image_root()

    def _find_image_root(self) -> str:
        file_directory = os.fspath(self.rows.path.parent)
        in_working_directory, in_file_directory = self._find_images(""), self._find_images(file_directory)
        if in_working_directory and in_file_directory and os.path.realpath(file_directory) != os.getcwd():
            raise InputError(
                f"The images of {self.rows.path} could be under the working directory ({in_working_directory[0]}) "
                f"or under {file_directory}. Set --image_base_path or data.image_root."
            )
        return file_directory if in_file_directory and not in_working_directory else ""

    def _find_images(self, image_root: str) -> list[str]:
        """Returns the relative image paths of the first rows that exist under `image_root`."""
        paths = []
        for index in range(min(len(self), _IMAGE_ROOT_PROBE_ROWS)):
            with contextlib.suppress(InputError):
                names = [
                    name
                    for name in get_image_names(self.rows[index])
                    if not _is_absolute_path(_strip_file_scheme(name))
                ]
                paths += [resolve_image_path(name, image_root) for name in names]
        return [path for path in paths if get_file_stat(path)]

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: Any) -> Any:
        return to_sample(self.rows[index], self.rows.get_source_location(index), self.image_root)

    @functools.cached_property
    def digest(self) -> str:
        """The digest of the parsed rows, independent of their formatting. Computing it reads the entire file."""
        indices = tqdm.trange(len(self), desc="Hashing", unit="row", delay=1, leave=False)
        return compute_stream_digest(json.dumps(self.rows[index], sort_keys=True) for index in indices)

    @functools.cached_property
    def drives(self) -> list[np.ndarray]:
        """The row indices of each `log`, ordered by `time`. Computing them reads the entire file."""
        parsers = {key: FIELD_PARSERS[key] for key in ("log", "time")}
        row_fields = (_parse_optional_fields(self.rows[index], parsers)[0] for index in range(len(self)))
        return group_sequences((fields.get("log", ""), fields.get("time", 0.0)) for fields in row_fields)

    @functools.cached_property
    def tokens(self) -> list[str]:
        """The token of each row, or "" for an invalid row. Computing them reads the entire file."""
        tokens = [""] * len(self)
        for index in range(len(self)):
            with contextlib.suppress(InputError):
                tokens[index] = get_row_token(self.rows[index])
        return tokens

    @property
    def fingerprint(self) -> str:
        return json.dumps([str(self.rows.path), self.rows.fingerprint, self.image_root])
