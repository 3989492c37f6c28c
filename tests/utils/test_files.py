import errno
import os
import pwd

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from latentvla_jax.utils import files
from latentvla_jax.utils.errors import InputError


def test_read_file_accepts_unknown_owner_and_rejects_invalid_paths(tmp_path, monkeypatch):
    monkeypatch.setattr(pwd, "getpwuid", lambda uid: {}[uid])
    (path := tmp_path / "a").write_bytes(b"abc")
    assert (files.read_file(path, 3), files.get_file_size(path)) == (b"abc", 3)
    for invalid_path, message in (
        (path, "larger than"),
        (tmp_path, "is a directory"),
        (tmp_path / "b", "No such file"),
    ):
        with pytest.raises(InputError, match=message):
            files.read_file(invalid_path, 2)


def test_glob_paths_escapes_directory_name(tmp_path):
    for name in ("b.json", "a.json", ".c.json"):
        files.write_atomically(tmp_path / "run[1]" / name, "")
    assert [path.name for path in files.glob_paths(tmp_path / "run[1]", "*.json")] == ["a.json", "b.json"]


@pytest.mark.parametrize("is_remote", [False, True])
def test_interrupted_atomic_write_leaves_only_old_file(tmp_path, monkeypatch, is_remote):
    monkeypatch.setattr(MemoryFileSystem, "store", {})
    directory = "memory://bucket" if is_remote else str(tmp_path)
    files.write_atomically(f"{directory}/a", "old")
    with pytest.raises(KeyboardInterrupt), files.open_atomic_path(f"{directory}/a") as path:
        path.write_text("partial")
        raise KeyboardInterrupt
    filesystem, _ = fsspec.url_to_fs(directory)
    assert list(map(filesystem.cat, filesystem.find(directory))) == [b"old"]


def test_check_writable_leaves_no_files(tmp_path):
    files.check_writable(tmp_path / "new/deeper")
    assert not list(tmp_path.iterdir())
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="file is not a directory"):
        files.check_writable(tmp_path / "file/deeper")


def test_atomic_write_error_names_target(tmp_path):
    with (
        pytest.raises(OSError, match=r"No space left on device: .*/a\.json'") as raised,
        files.open_atomic_path(tmp_path / "a.json"),
    ):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    assert raised.value.errno == errno.ENOSPC
    assert not list(tmp_path.iterdir())


def test_file_functions_expand_home_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    files.write_atomically("~/a.json", "[1]")
    assert (tmp_path / "a.json").read_text() == "[1]"
    assert (files.read_json("~/a.json"), files.get_file_size("~/a.json")) == ([1], 3)


def test_read_json_rejects_deep_nesting(tmp_path):
    (tmp_path / "a.json").write_text("[" * 1_000_000)
    with pytest.raises(InputError, match="nested too deeply"):
        files.read_json(tmp_path / "a.json")
