"""Wrong argument types, `~`, a full disk and a corrupt compilation cache."""

import errno
import os
import shutil

import jax
import pytest
from jax.experimental.compilation_cache import compilation_cache

import latentvla_jax
from latentvla_jax import InputError
from latentvla_jax.cli.main import COMMANDS, main
from latentvla_jax.utils.runtime import enable_compilation_cache


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((None,), "spec=None"),
        (({"method": "onevl"},), "spec="),
        (("onevl", ["batch_size=2"]), "overrides="),
        (("onevl", {1: 2}), "Unknown config key '1'"),
        (("onevl", {"data": "rows.jsonl"}), "Unknown config key 'data'"),
    ],
)
def test_load_config_rejects_wrong_argument_type(arguments, message):
    with pytest.raises(InputError, match=message):
        latentvla_jax.load_config(*arguments)


@pytest.mark.parametrize(
    ("name", "value"),
    [("config", "onevl:smoke"), ("config", {}), ("workdir", None), ("workdir", ""), ("profile_steps", "3")],
)
def test_train_rejects_wrong_argument_type(tmp_path, name, value):
    arguments = {"config": latentvla_jax.load_config("onevl:smoke"), "workdir": tmp_path, name: value}
    with pytest.raises(InputError, match=f"^{name}=.* is invalid"):
        latentvla_jax.train(**arguments)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [("batchsize", 4, "Did you mean 'batch_size'"), ("seed", None, "config.seed is missing")],
)
def test_train_rejects_invalid_assignment_to_config(tmp_path, key, value, message):
    config = latentvla_jax.load_config("onevl:smoke")
    config[key] = value
    with pytest.raises(InputError, match=message):
        latentvla_jax.train(config, tmp_path)


def test_load_config_expands_home_directory(tmp_path, monkeypatch, pytestconfig):
    monkeypatch.setenv("HOME", str(tmp_path))
    shutil.copy(pytestconfig.rootpath / "configs" / "codi.py", tmp_path / "custom.py")
    assert latentvla_jax.load_config("~/custom.py:smoke").method == "codi"


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize(("filename", "expected"), [(None, "out/a"), ("out/a/b.json", "out/a/b.json:")])
def test_full_disk_error_names_path(monkeypatch, command, filename, expected):
    def raise_disk_full(parser, argv):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), filename)

    monkeypatch.setattr(f"latentvla_jax.cli.{command}.main", raise_disk_full)
    with pytest.raises(SystemExit, match=f"Cannot write {expected}.*No space left on device"):
        main([command, "--output_path", "out/a"])


@pytest.fixture
def cache_directory(tmp_path):
    previous_directory = jax.config.values["jax_compilation_cache_dir"]
    jax.config.update("jax_compilation_cache_dir", str(tmp_path))
    compilation_cache.reset_cache()
    yield tmp_path
    jax.config.update("jax_compilation_cache_dir", previous_directory)
    compilation_cache.reset_cache()


@pytest.mark.parametrize("truncated_size", [0, 100])
def test_truncated_compilation_cache_entry_is_replaced(cache_directory, truncated_size):
    enable_compilation_cache()
    assert jax.jit(lambda x: x * 3)(2) == 6
    (entry,) = cache_directory.glob("*lambda*-cache")
    entry.write_bytes(entry.read_bytes()[:truncated_size])
    assert jax.jit(lambda x: x * 3)(2) == 6
    assert entry.stat().st_size > truncated_size
