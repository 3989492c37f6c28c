import hashlib
import os
import subprocess
import sys

import pytest

from latentvla_jax.utils.cache import DiskCache, compute_digest, compute_json_digest, compute_stream_digest

KEYS = [compute_digest(letter) for letter in "abc"]


def test_digests_equal_sha256_of_concatenated_bytes():
    expected = hashlib.sha256("é1".encode()).hexdigest()
    assert compute_digest("é", b"1") == compute_stream_digest(iter(["é1"])) == expected
    assert compute_json_digest({"b": 1, "a": "é"}) == hashlib.sha256(b'{"b": 1, "a": "\\u00e9"}').hexdigest()
    assert compute_json_digest({"b": 1, "a": 2}, sort_keys=True) == hashlib.sha256(b'{"a": 2, "b": 1}').hexdigest()


def test_disk_cache_stores_each_entry_as_one_plain_file(tmp_path):
    cache = DiskCache(tmp_path / "new", ".json")
    assert cache.read(KEYS[0]) is None and cache.write(KEYS[0], "{}")
    assert cache.read(KEYS[0]) == (tmp_path / "new" / f"{KEYS[0]}.json").read_bytes() == b"{}"
    cache.delete(KEYS[0])
    assert not list(cache.directory.iterdir())


def test_unwritable_disk_cache_misses_without_raising(tmp_path):
    (tmp_path / "file").touch()
    for cache in (DiskCache(tmp_path / "file" / "cache"), DiskCache(tmp_path / "full", min_free_bytes=2**70)):
        assert cache.get_write_error() and not cache.write(KEYS[0], b"x") and cache.read(KEYS[0]) is None
        cache.delete(KEYS[0])
        cache.prune()


@pytest.mark.parametrize("limit", [{"max_entries": 2}, {"max_bytes": 25}])
def test_disk_cache_prunes_only_least_recently_used_entries(tmp_path, limit):
    cache = DiskCache(tmp_path, ".npz", **limit)
    for key, access_time in zip(KEYS, (3, 1, 2), strict=True):
        cache.write(key, bytes(10))
        os.utime(tmp_path / f"{key}.npz", (access_time, 0))
    (tmp_path / "notes.txt").write_bytes(bytes(100))
    cache.prune()
    assert {path.stem for path in tmp_path.iterdir()} == {KEYS[0], KEYS[2], "notes"}


def test_cache_and_sizes_do_not_import_jax():
    program = "import sys, latentvla_jax.utils.cache, latentvla_jax.utils.sizes; sys.exit('jax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0
