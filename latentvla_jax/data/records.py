"""Training records: the MessagePack format of a sample, ArrayRecord shards and their manifest."""

import bisect
import contextlib
import dataclasses
import functools
import itertools
import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import ml_dtypes  # noqa: F401  (registers the dtype name "bfloat16" with NumPy)
import msgpack
import numpy as np
import safetensors.numpy
from array_record.python.array_record_module import ArrayRecordReader
from etils import epath

from latentvla_jax.data.data_source import DataSource
from latentvla_jax.data.plausibility import check_sample
from latentvla_jax.data.sample import Sample, ego_state_to_dict, group_sequences
from latentvla_jax.driving.camera import Camera
from latentvla_jax.driving.scene import EgoState, Lane, Scene, Track, TrafficLight
from latentvla_jax.tokenization.frames import format_frames
from latentvla_jax.utils.cache import compute_json_digest, compute_stream_digest
from latentvla_jax.utils.errors import InputError, add_error_context
from latentvla_jax.utils.files import get_file_stat
from latentvla_jax.utils.parallel import map_in_threads

# A sample is serialized as two MessagePack maps. The second contains the teacher arrays, which are read lazily.

_SCALAR_FIELDS = ("prompt", "answer", "reasoning", "token", "system", "latent_block", "log", "time")
_VERSION_2_FIELDS = ("task", "pose", "can_bus", "lanes", "questions")
_ARRAY_EXTENSION_CODE = 1  # The MessagePack extension type of [dtype name, shape, little-endian bytes].
RECORD_DECODE_ERRORS = (ValueError, TypeError, LookupError, AttributeError, SyntaxError, RuntimeError)


def serialize_sample(sample: Sample, future_grids: Sequence[np.ndarray], shared_offset: int = 0) -> tuple[bytes, bytes]:
    """Returns the serialized record and teacher arrays of `sample`, whose images must all be `bytes`.

    Args:
        future_grids: the grid of codes of each future frame.
        shared_offset: if nonzero, the images and teacher arrays are omitted, and are read from the record that many
            samples earlier.
    """
    record = {name: getattr(sample, name) for name in (*_SCALAR_FIELDS, *_VERSION_2_FIELDS, "ego", "camera", "scene")}
    record |= {
        "future_images": list(sample.future_images),
        "future": [np.asarray(grid, np.int32) for grid in future_grids],
        "cameras": list(sample.cameras),
        "reference": json.dumps(dict(sample.reference)),
    }
    teachers = {}
    if shared_offset:
        record["shares"] = shared_offset
    else:
        image_indices = {image: index for index, image in enumerate(sample.images)}
        record["images"] = list(sample.images)
        # A view that is also in `images` is stored as its index there.
        record["views"] = {name: image_indices.get(view, view) for name, view in sample.views.items()}
        teachers = {name: np.asarray(array) for name, array in sorted(sample.teachers.items())}
        record["teachers"] = list(teachers)
    try:
        return msgpack.packb(record, default=_pack_value), msgpack.packb(teachers, default=_pack_value)
    except UnicodeEncodeError as error:
        raise InputError("The sample's text is not valid Unicode.") from error


def deserialize_sample(read_map: Callable[[int, int], bytes], source_location: str) -> Sample:
    """Inverts `serialize_sample`.

    `read_map(samples_back, map_index)` returns map 0 or 1 of the sample that is `samples_back` before this one.
    """
    with _wrap_record_errors(source_location):
        record = _unpack_map(read_map(0, 0))
        if shared_offset := record.get("shares", 0):
            record = _unpack_map(read_map(shared_offset, 0)) | record
        teachers = record["teachers"]
        if not isinstance(teachers, dict):  # Format version 1 stores the arrays here, and version 2 their names.
            read_teachers = functools.partial(read_map, shared_offset, 1)
            teachers = _LazyTeacherArrays(tuple(teachers), read_teachers, source_location)
        images, views = record["images"], record["views"]
        camera = record["camera"] and Camera(**record["camera"])
        cameras = tuple(Camera(**fields) for fields in record.get("cameras", ()))
        return Sample(
            source_location=f"{source_location} ({record['token']})" if record["token"] else source_location,
            images=images,
            future=functools.cache(functools.partial(format_frames, record["future"])),
            future_images=record["future_images"],
            views={name: images[view] if isinstance(view, int) else view for name, view in views.items()},
            teachers=teachers,
            ego=record["ego"] and EgoState(**record["ego"]),
            camera=camera,
            cameras=cameras or ((camera,) if camera and len(images) == 1 else ()),
            reference=json.loads(record.get("reference", "{}")),
            scene=record["scene"] and _unpack_scene(record["scene"]),
            **{name: record[name] for name in _SCALAR_FIELDS},
            **{name: record[name] for name in _VERSION_2_FIELDS if name in record},
        )


class _LazyTeacherArrays(Mapping):
    """Teacher arrays, which are all read on the first access to one."""

    def __init__(self, names: tuple[str, ...], read_content: Callable[[], bytes], source_location: str) -> None:
        self._names, self._source_location = names, source_location
        self._load_arrays = functools.cache(lambda: _unpack_map(read_content()))

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self._names:
            raise KeyError(name)
        with _wrap_record_errors(self._source_location):
            return self._load_arrays()[name]

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


@contextlib.contextmanager
def _wrap_record_errors(source_location: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except RECORD_DECODE_ERRORS as error:
        raise InputError(f"{source_location} is not a valid record: {error!r}.") from error


def _unpack_map(content: bytes) -> dict[str, Any]:
    return msgpack.unpackb(content, ext_hook=_unpack_array, use_list=False)


def _pack_value(value: Any) -> Any:
    if isinstance(value, EgoState):
        return ego_state_to_dict(value)
    if dataclasses.is_dataclass(value):
        return vars(value)
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, np.ndarray) and (value.dtype.kind in "biuf" or value.dtype.name == "bfloat16"):
        native = value.astype(value.dtype.newbyteorder("="), copy=False)
        return msgpack.ExtType(_ARRAY_EXTENSION_CODE, msgpack.packb([value.dtype.name, value.shape, native.tobytes()]))
    raise InputError(f"A record stores text, bytes and numeric arrays, not {getattr(value, 'dtype', type(value))}.")


def _unpack_array(extension_code: int, content: bytes) -> np.ndarray:
    dtype, shape, values = msgpack.unpackb(content)
    return np.frombuffer(values, dtype).reshape(shape)


def _unpack_scene(fields: dict[str, Any]) -> Scene:
    nested_fields: dict[str, Any] = {
        "ego": EgoState(**fields["ego"]),
        "cameras": {name: Camera(**camera) for name, camera in fields["cameras"].items()},
        "tracks": tuple(Track(**track) for track in fields["tracks"]),
        "lanes": tuple(Lane(**lane) for lane in fields["lanes"]),
        "route": fields["route"] and Lane(**fields["route"]),
        "lights": tuple(TrafficLight(**light) for light in fields["lights"]),
    }
    return Scene(**fields | nested_fields)


# The record directory.

RECORD_FORMAT_VERSION = 2
MANIFEST_FILE = "records.json"
RECORD_ASSETS_FILE = "assets.safetensors"
WRITER_OPTIONS = "group_size:1,zstd:1"  # One record per chunk, so that a random read decompresses only that record.

_MAX_BYTES_VERIFIED_ON_OPEN = 64 << 20
_OPEN_THREADS = 8
_REPAIR_ADVICE = "Copy it again, or run `prepare` again."


@dataclasses.dataclass(frozen=True)
class Shard:
    """A shard's entry in the manifest.

    Attributes:
        sha256: the digest of its records, not of the file.
        probe_sha256: the result of `compute_probe_digest`. Empty if an earlier release wrote the manifest.
        first_token: the token of its first sample. Empty if the manifest lists none.
    """

    name: str
    record_count: int
    size: int
    sha256: str
    probe_sha256: str
    first_token: str


class ArrayRecordDataSource(DataSource):
    """The samples of a record directory that `prepare` has completed, in the order of their logs.

    Opening compares every shard with the manifest: completely for a small directory, and otherwise by its size and
    its first and last sample. Data validation always compares the complete digests, through `file_checks`.
    """

    def __init__(self, directory: str | os.PathLike) -> None:
        self.directory = epath.Path(os.path.expanduser(directory))
        self.frame_tokenizer, self._shards = _read_manifest(self.directory / MANIFEST_FILE)
        self._file_stats = {shard.name: get_file_stat(self.directory / shard.name) for shard in self._shards}
        for shard in self._shards:
            if not (file_stat := self._file_stats[shard.name]) or file_stat[0] != shard.size:
                raise InputError(f"{self.directory / shard.name} is missing or truncated. Copy or prepare it again.")
        self._offsets = [0, *itertools.accumulate(shard.record_count for shard in self._shards)]
        if not len(self):
            raise InputError(f"{self.directory} contains no records.")
        self.assets = read_assets(self.directory) if self.frame_tokenizer.startswith("codebook:") else {}
        is_small = sum(shard.size for shard in self._shards) <= _MAX_BYTES_VERIFIED_ON_OPEN
        list(map_in_threads(self._verify_shard if is_small else self._probe_shard, self._shards, _OPEN_THREADS))

    def _verify_shard(self, shard: Shard) -> None:
        self._check_match(shard, compute_shard_digest(self.directory / shard.name) == shard.sha256)

    def _probe_shard(self, shard: Shard) -> None:
        path = self.directory / shard.name
        if shard.probe_sha256:
            self._check_match(shard, compute_probe_digest(path) == shard.probe_sha256)
        elif shard.first_token:
            with _open_shard_once(path) as reader:
                has_same_token = reader.num_records() and _unpack_map(reader.read([0])[0])["token"] == shard.first_token
            self._check_match(shard, has_same_token)

    def _check_match(self, shard: Shard, is_match: bool) -> None:
        if not is_match:
            raise InputError(
                f"{self.directory / shard.name} does not contain the records that {MANIFEST_FILE} lists for it. "
                f"{_REPAIR_ADVICE}"
            )

    @property
    def file_checks(self) -> dict[str, Callable[[], None]]:
        return {
            os.fspath(self.directory / shard.name): functools.partial(self._verify_shard, shard)
            for shard in self._shards
        }

    def __len__(self) -> int:
        return self._offsets[-1]

    def __getitem__(self, index: Any) -> Any:
        index = range(len(self))[index]
        shard_index = bisect.bisect_right(self._offsets, index) - 1
        shard, index_in_shard = self._shards[shard_index], index - self._offsets[shard_index]
        source_location = f"{self.directory}, record {index + 1}"

        def read_map(samples_back: int, map_index: int) -> bytes:
            try:
                reader = _open_shard(os.fspath(self.directory / shard.name), shard.sha256, self._file_stats[shard.name])
                maps_per_sample = reader.num_records() // shard.record_count  # 1 in format version 1.
                return reader.read([(index_in_shard - samples_back) * maps_per_sample + map_index])[0]
            except RECORD_DECODE_ERRORS as error:
                message = f"{source_location}: {shard.name} is corrupt ({error}). Delete it and prepare again."
                raise InputError(message) from error

        sample = deserialize_sample(read_map, source_location)
        with add_error_context(sample.source_location):
            check_sample(sample)
        return sample

    @functools.cached_property
    def digest(self) -> str:
        return compute_json_digest([self.frame_tokenizer, *(shard.sha256 for shard in self._shards)])

    @functools.cached_property
    def drives(self) -> list[np.ndarray]:
        """The sample indices of each log, in time order. They come from the manifest, except in format version 1."""

        def parse_logs(logs: Any) -> list[tuple[str, float]]:
            return [(str(log), float(time)) for log, times in logs for time in times]

        return group_sequences(self._collect_values("logs", parse_logs, lambda sample: (sample.log, sample.time)))

    @functools.cached_property
    def tokens(self) -> list[str]:
        """The token of each sample, from the manifest if it lists them."""
        return self._collect_values("tokens", lambda tokens: list(map(str, tokens)), lambda sample: sample.token)

    def _collect_values[T](
        self, key: str, parse_entry: Callable[[Any], list[T]], get_value: Callable[[Sample], T]
    ) -> list[T]:
        """Returns one value per sample: from `key` in its shard's manifest entry, or else from its record."""
        values: list[T] = []
        with _open_manifest(self.directory / MANIFEST_FILE) as manifest:
            for entry, start, end in zip(manifest["shards"], self._offsets[:-1], self._offsets[1:], strict=True):
                if key in entry:
                    values += parse_entry(entry[key])
                else:
                    values += [get_value(self[index]) for index in range(start, end)]
            if len(values) != len(self):
                raise ValueError(f"`{key}` has {len(values)} values for {len(self)} records")
        return values

    def __str__(self) -> str:
        return str(self.directory)


@functools.lru_cache(maxsize=512)
def _open_shard(path: str, *cache_keys: Any) -> ArrayRecordReader:
    """Returns a reader that threads share. `cache_keys` must change if the shard is rewritten."""
    return _create_reader(path)


def _create_reader(path: str) -> ArrayRecordReader:
    reader = ArrayRecordReader(path, "readahead_buffer_size:0,max_parallelism:0", file_reader_buffer_size=1 << 15)
    if not reader.ok():
        reader.close()  # Raises the reader's error.
    return reader


@contextlib.contextmanager
def _open_shard_once(path: str | os.PathLike) -> Iterator[ArrayRecordReader]:
    """Yields an uncached reader. A decoding error in the block becomes an `InputError` that names `path`."""
    try:
        with contextlib.closing(_create_reader(os.fspath(path))) as reader:
            yield reader
    except RECORD_DECODE_ERRORS as error:
        raise InputError(f"{path} is corrupt ({error}). {_REPAIR_ADVICE}") from error


def compute_shard_digest(path: str | os.PathLike) -> str:
    """Returns the digest of all records of a shard, which the manifest stores as `sha256`."""
    with _open_shard_once(path) as reader:
        return compute_stream_digest(reader.read([index])[0] for index in range(reader.num_records()))


def compute_probe_digest(path: str | os.PathLike) -> str:
    """Returns the digest of a shard's record count and its first and last sample, stored as `probe_sha256`."""
    with _open_shard_once(path) as reader:
        indices = range(reader.num_records())
        records = (reader.read([index])[0] for index in (*indices[:2], *indices[-2:]))
        return compute_stream_digest([str(len(indices)), *records])


def _read_manifest(path: epath.Path) -> tuple[str, list[Shard]]:
    """Returns the frame tokenizer's identifier and the shards."""
    with _open_manifest(path) as manifest:
        shards = [
            Shard(
                str(entry["name"]),
                int(entry["records"]),
                entry["size"],
                str(entry["sha256"]),
                str(entry.get("probe_sha256", "")),
                str(next(iter(entry.get("tokens", ())), "")),
            )
            for entry in manifest["shards"]
        ]
        return str(manifest["frame_tokenizer"]), shards


@contextlib.contextmanager
def _open_manifest(path: epath.Path) -> Iterator[dict[str, Any]]:
    """Yields the parsed manifest. A decoding error in the block becomes an `InputError` that names `path`."""
    if not path.exists():
        raise InputError(
            f"{path.parent} has no {MANIFEST_FILE}. If `prepare` was interrupted there, run it again until it finishes."
        )
    try:
        manifest = json.loads(path.read_bytes())
        if (version := manifest["version"]) not in range(1, RECORD_FORMAT_VERSION + 1):
            raise InputError(
                f"{path} has format version {version}, and this release reads up to {RECORD_FORMAT_VERSION}."
            )
        yield manifest
    except InputError:
        raise
    except RECORD_DECODE_ERRORS as error:
        raise InputError(f"{path} is corrupt ({error!r}). Delete it and prepare again.") from error


def read_assets(directory: epath.Path) -> dict[str, np.ndarray]:
    try:
        return safetensors.numpy.load((directory / RECORD_ASSETS_FILE).read_bytes())
    except (OSError, safetensors.SafetensorError) as error:
        raise InputError(f"Cannot read {directory / RECORD_ASSETS_FILE}: {error}") from error
