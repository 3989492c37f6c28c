"""Loads a directory of NAVSIM metric caches, and caches the parsed scenes on disk."""

import functools
import json
import logging
import os
import re
import zlib
from collections.abc import Generator, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import safetensors.numpy
from etils import epath

from latentvla_jax.data.metric_cache.parser import MAX_PICKLE_BYTES, parse_metric_cache
from latentvla_jax.driving.pdm.scene import InitialEgoState, Polygons, ScoringScene
from latentvla_jax.utils.cache import DiskCache, compute_digest, get_cache_directory
from latentvla_jax.utils.errors import InputError, add_error_context
from latentvla_jax.utils.files import get_file_stat, glob_paths, read_file
from latentvla_jax.utils.parallel import get_cpu_count, map_in_processes

log = logging.getLogger(__name__)

# The disk cache of parsed scenes. Reading an entry is much faster than parsing a metric cache.
#
# An entry is a checksum followed by safetensors data, so it cannot execute code. An invalid entry is a cache miss.

SCENE_FORMAT_VERSION = 1  # Increment it whenever parsing changes.
MAX_CACHE_BYTES = 20 * 2**30  # Enough for navtrain and navtest together.
_MIN_FREE_BYTES = 2 * 2**30
_CHECKSUM_BYTES = 32
_POLYGON_FIELDS = ("areas", "lights")


def open_scene_cache() -> DiskCache:
    return DiskCache(get_cache_directory("scenes"), max_bytes=MAX_CACHE_BYTES, min_free_bytes=_MIN_FREE_BYTES)


def load_cached_scene(cache: DiskCache, path: str, file_stat: Any) -> ScoringScene | None:
    """Returns the scene of the file at `path` if it was saved with the same `file_stat`, and otherwise None."""
    if (content := cache.read(_compute_scene_key(path))) is None:
        return None
    checksum, body = content[:_CHECKSUM_BYTES], content[_CHECKSUM_BYTES:]
    return _deserialize_scene(body) if checksum == _compute_checksum(body, path, file_stat) else None


def save_cached_scene(cache: DiskCache, path: str, file_stat: Any, scene: ScoringScene) -> None:
    """Stores `scene`, unless the disk is read-only or nearly full. A skipped write only slows the next load."""
    body = _serialize_scene(scene)
    cache.write(_compute_scene_key(path), _compute_checksum(body, path, file_stat) + body)


def _compute_scene_key(path: str) -> str:
    return compute_digest(os.fsencode(path))[:32]


def _compute_checksum(body: bytes, path: str, file_stat: Any) -> bytes:
    """Returns the checksum of the entry's content, its source file and the format version."""
    return bytes.fromhex(compute_digest(repr((SCENE_FORMAT_VERSION, path, file_stat, zlib.crc32(body)))))


def _serialize_scene(scene: ScoringScene) -> bytes:
    fields = dict(vars(scene))
    fields["time_us"], fields["motion"] = fields.pop("start")
    for name in _POLYGON_FIELDS:
        fields.update({f"{name}.{field}": array for field, array in fields.pop(name)._asdict().items()})
    arrays = {name: np.ascontiguousarray(value) for name, value in fields.items() if isinstance(value, np.ndarray)}
    metadata = json.dumps({name: value for name, value in fields.items() if name not in arrays})
    return safetensors.numpy.save({**arrays, "plain": np.frombuffer(metadata.encode(), np.uint8)})


def _deserialize_scene(body: bytes) -> ScoringScene:
    fields: dict[str, Any] = safetensors.numpy.load(body)
    fields.update(json.loads(fields.pop("plain").tobytes()))
    fields["start"] = InitialEgoState(fields.pop("time_us"), fields.pop("motion"))
    for name in _POLYGON_FIELDS:
        fields[name] = Polygons(*(fields.pop(f"{name}.{field}") for field in Polygons._fields))
    return ScoringScene(**fields)


# Loads scenes from a directory of metric caches: `<log>/<scenario type>/<token>/metric_cache.pkl`.

_FILE_PATTERN = "*/*/*/metric_cache.pkl"
_INDEX_TOKEN_PATTERN = re.compile(rb"[/\\]([\w-]{1,255})[/\\]metric_cache\.pkl")
_MAX_NAMED_TOKENS = 20
_MAX_WORKERS = 16
_FILES_PER_TASK = 16
_MISSES_BEFORE_WORKERS = 64  # Starting the workers takes about as long as parsing this many files.
_PRUNE_INTERVAL = 4096  # Parsed scenes.


class MetricCaches:
    """The scenes of a metric cache directory, by token.

    The directory's index contains paths of the machine that built it, so files are found by their layout instead.

    Args:
        folder: the directory that NAVSIM's `run_metric_caching` wrote.
        keep_parsed: whether to cache parsed scenes in the user's cache directory.
    """

    def __init__(self, folder: str | os.PathLike, *, keep_parsed: bool = True) -> None:
        if not isinstance(folder, str | os.PathLike):
            raise InputError(f"folder should be the path of a metric cache directory, not {type(folder).__name__}.")
        self.folder = epath.Path(os.path.expanduser(folder))
        self._scene_cache = open_scene_cache() if keep_parsed else None
        self._scenes_until_prune, self._has_warned = 0, False
        self._paths: dict[str, str] = {}
        if not self.folder.is_dir():
            raise InputError(f"Metric cache {folder} is not a directory.")
        for path in map(os.fspath, glob_paths(self.folder, _FILE_PATTERN)):
            token = os.path.basename(os.path.dirname(path))
            if self._paths.setdefault(token, path) != path:
                raise InputError(f"Scene {token} has two metric caches: {self._paths[token]} and {path}.")
        if not self._paths:
            raise InputError(
                f"{folder} contains no <log>/<type>/<token>/metric_cache.pkl. Pass the parent directory of the logs."
            )
        self.tokens = tuple(self._paths)

    def __len__(self) -> int:
        return len(self.tokens)

    def __contains__(self, token: object) -> bool:
        return token in self._paths

    @functools.cached_property
    def indexed_tokens(self) -> list[str]:
        """The tokens that the index in `metadata/` lists, including those whose files are missing."""
        contents = (index_file.read_bytes() for index_file in glob_paths(self.folder, "metadata/*.csv"))
        return [token.decode() for content in contents for token in _INDEX_TOKEN_PATTERN.findall(content)]

    def check_tokens(self, tokens: Iterable[str]) -> None:
        """Raises an error that names the `tokens` without a metric cache, if there are any."""
        if missing := [token for token in dict.fromkeys(tokens) if token not in self._paths]:
            names = ", ".join(f"{token!r:.200}" for token in missing[:_MAX_NAMED_TOKENS])
            more = f" and {len(missing) - _MAX_NAMED_TOKENS:,} more" if len(missing) > _MAX_NAMED_TOKENS else ""
            raise InputError(f"{self.folder} has no metric cache for {len(missing):,} scene(s): {names}{more}.")

    def get_path(self, token: str) -> str:
        if not isinstance(token, str):
            raise InputError(f"token should be a string, not {type(token).__name__}.")
        if token not in self._paths:
            raise InputError(f"{self.folder} has no metric cache for scene {token!r}.")
        return self._paths[token]

    def load(self, token: str) -> ScoringScene:
        path = self.get_path(token)
        return _look_up_scene(self._scene_cache, path) or self._parse_locally(path)

    def iterate_scenes(self, tokens: Sequence[str], workers: int | None = None) -> Generator[ScoringScene, None, None]:
        """Yields the scenes of `tokens` in order, with a bounded number in memory.

        After 64 cache misses, `workers` processes load the remaining scenes. The default is one per CPU, up to 16.
        """
        self.check_tokens(tokens)
        paths = [self._paths[token] for token in tokens]
        workers = min(get_cpu_count(), _MAX_WORKERS) if workers is None else workers
        miss_count = 0
        for index, path in enumerate(paths):
            if workers > 1 and miss_count == _MISSES_BEFORE_WORKERS:
                yield from self._load_in_workers(paths[index:], workers)
                return
            scene = _look_up_scene(self._scene_cache, path)
            miss_count += scene is None
            yield scene or self._parse_locally(path)

    def _load_in_workers(self, paths: Sequence[str], workers: int) -> Iterator[ScoringScene]:
        tasks = (paths[start : start + _FILES_PER_TASK] for start in range(0, len(paths), _FILES_PER_TASK))
        for scenes in map_in_processes(functools.partial(_load_scenes, self._scene_cache), tasks, workers):
            for scene in scenes:
                self._maintain_cache()
                yield scene

    def _parse_locally(self, path: str) -> ScoringScene:
        self._maintain_cache()
        return _parse_and_cache_scene(self._scene_cache, path)

    def _maintain_cache(self) -> None:
        """Prunes the scene cache periodically, and warns once if it is not writable.

        It is called for each scene that may be cached, and in the main process, whose log the user sees.
        """
        if not (cache := self._scene_cache):
            return
        if not self._scenes_until_prune:
            cache.prune()
        self._scenes_until_prune = (self._scenes_until_prune - 1) % _PRUNE_INTERVAL
        if not self._has_warned and (write_error := cache.get_write_error()):
            self._has_warned = True
            log.warning(
                "Cannot cache parsed scenes in %s (%s), so the next run will parse them again. "
                "Set XDG_CACHE_HOME to use another directory",
                cache.directory,
                write_error,
            )


def _look_up_scene(cache: DiskCache | None, path: str) -> ScoringScene | None:
    return load_cached_scene(cache, path, get_file_stat(path)) if cache else None


def _parse_and_cache_scene(cache: DiskCache | None, path: str) -> ScoringScene:
    file_stat = get_file_stat(path)  # Before the read, so that a concurrent change invalidates the entry.
    with add_error_context(path):
        scene = parse_metric_cache(read_file(path, MAX_PICKLE_BYTES))
    if cache and file_stat:
        save_cached_scene(cache, path, file_stat, scene)
    return scene


def _load_scenes(cache: DiskCache | None, paths: Sequence[str]) -> list[ScoringScene]:
    return [_look_up_scene(cache, path) or _parse_and_cache_scene(cache, path) for path in paths]
