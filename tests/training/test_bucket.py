"""A `gs://` workdir, on an in-memory file system that fakes the bucket. Orbax's writes are not covered."""

import io
import json

import aiohttp
import fsspec
import pytest
from etils import epath
from fsspec.implementations.memory import MemoryFile, MemoryFileSystem
from fsspec.registry import _registry
from gcsfs.retry import validate_response
from tensorboardX import record_writer

from latentvla_jax.data.row_file import RowFile
from latentvla_jax.layers.sharding import make_mesh
from latentvla_jax.methods.export import MANIFEST
from latentvla_jax.training import checkpointing, workdir_lock
from latentvla_jax.training.train_loop import MetricLogger
from latentvla_jax.training.workdir import is_exported, read_run_record, write_run_record
from latentvla_jax.utils.errors import InputError
from latentvla_jax.utils.files import resolve_path
from latentvla_jax.weights.hf_export import _publish_files, discard_interrupted_save
from tests.fixtures.tiny_models import load_smoke_config


class FakeBucket(MemoryFileSystem):
    """A file system without empty directories or appending, in which an object is visible only once it is closed."""

    protocol = ("gs", "gcs")

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(str(path).removeprefix("gs://"))

    def mkdir(self, path, create_parents=True, **options):
        pass

    def makedirs(self, path, exist_ok=False):
        pass

    def rmdir(self, path):
        pass

    def exists(self, path, **options):
        path = self._strip_protocol(path)
        return any(name == path or name.startswith(f"{path}/") for name in list(self.store))

    def _open(self, path, mode="rb", **options):
        assert mode in ("rb", "wb"), "An object can only be read or replaced."
        return BucketReader(self.cat_file(path)) if mode == "rb" else BucketWriter(self, path)

    def pipe_file(self, path, value, mode="overwrite", **options):
        path = self._strip_protocol(path)
        if mode == "create" and path in self.store:
            raise FileExistsError(path)
        self.store[path] = MemoryFile(self, path, value)


class BucketReader(io.BytesIO):
    def readline(self):  # Like fsspec's, it has no size parameter.
        return super().readline()


class BucketWriter(io.BytesIO):
    def __init__(self, bucket, path):
        super().__init__()
        self.bucket, self.path = bucket, path

    def close(self):
        if not self.closed:
            self.bucket.pipe_file(self.path, self.getvalue())
        super().close()


@pytest.fixture
def workdir(monkeypatch):
    """Returns a fake bucket path, after replacing every client of the real service."""
    monkeypatch.setattr(FakeBucket, "store", {})
    for protocol in FakeBucket.protocol:
        monkeypatch.setitem(_registry, protocol, FakeBucket)
    monkeypatch.setattr(epath.backend.fsspec_backend, "_get_filesystem", fsspec.filesystem)
    monkeypatch.setattr(record_writer, "GCSRecordWriter", lambda path: BucketWriter(FakeBucket(), path))
    monkeypatch.setattr(record_writer.RecordWriter, "flush", lambda self: None)
    monkeypatch.setattr(checkpointing.ocp, "CheckpointManager", lambda *_, **__: None)
    monkeypatch.setattr(workdir_lock, "HEARTBEAT_SECONDS", 0.2)
    directory = resolve_path("gs://test/run")
    assert isinstance(directory._backend.fs(directory), FakeBucket)
    return directory


def list_names(directory):
    return sorted(path.name for path in directory.iterdir())


def test_lock_rejects_second_job_while_lease_is_renewed(workdir):
    with workdir_lock.lock_workdir(workdir):
        with pytest.raises(InputError, match="Another job"), workdir_lock.lock_workdir(workdir):
            pass
        assert list_names(workdir) == [".lease"]
    assert not workdir.exists()


def test_lock_acquires_expired_lease(workdir):
    (workdir / ".lease").write_text("elsewhere process 1\nkilled")
    with workdir_lock.lock_workdir(workdir):
        assert "elsewhere" not in (workdir / ".lease").read_text()


def test_metric_logger_has_each_step_once_after_resume(workdir):
    for start, steps in (0, (1, 2, 3)), (2, (3, 4)):
        metric_logger = MetricLogger(workdir, start)
        for step in steps:
            metric_logger.write("stage0", step, {"loss": start})
        # Read before closing, which a killed job never does.
        rows = [json.loads(line) for line in (workdir / "metrics.jsonl").read_text().splitlines()]
        metric_logger.close()
    assert [(row["step"], row["loss"]) for row in rows] == [(1, 0), (2, 0), (3, 2), (4, 2)]
    assert list_names(workdir) == ["metrics.jsonl", "tensorboard"]


def test_run_record_rejects_changes_once_checkpoint_is_committed(workdir):
    write_run_record(workdir, load_smoke_config(seed=0), {})
    (workdir / "checkpoints/2/about/metadata").write_text("{}")
    write_run_record(workdir, load_smoke_config(seed=1), {})
    (workdir / "checkpoints/2/commit_success.txt").write_text("")
    with pytest.raises(InputError, match="seed: 1 -> 2"):
        write_run_record(workdir, load_smoke_config(seed=2), {})
    assert read_run_record(workdir)["config"]["seed"] == 1
    assert list_names(workdir) == ["checkpoints", "run.json"]


def test_checkpoint_without_commit_marker_is_discarded(workdir):
    directory = workdir / "checkpoints"
    assert checkpointing.list_checkpoint_steps(directory) == []
    for name in "2/params/d/0", "2/commit_success.txt", "20/params/d/0", "20/about/metadata":
        (directory / name).write_text("")
    assert checkpointing.list_checkpoint_steps(directory) == [2]
    checkpointing.CheckpointManager(directory)
    assert list_names(directory) == ["2"]
    assert list_names(directory / "2") == ["commit_success.txt", "params"]


def raise_forbidden(*_):
    validate_response(403, b'{"error": {"message": "no storage.objects.get access"}}', "b/test/o")


def raise_disconnected(*_):
    raise aiohttp.ServerDisconnectedError


@pytest.mark.parametrize("raise_error", [raise_forbidden, raise_disconnected])
def test_restore_raises_oserror_when_bucket_is_unavailable(workdir, monkeypatch, raise_error):
    (workdir / "checkpoints/2/commit_success.txt").write_text("")
    monkeypatch.setattr(FakeBucket, "cat_file", raise_error)
    with pytest.raises(OSError, match="Cannot read checkpoint gs://test/run/checkpoints/2"):
        checkpointing.read_latest_checkpoint(workdir / "checkpoints", make_mesh((-1, -1, 1)))


def test_export_is_recognized_only_when_complete(workdir):
    staging, target = workdir / ".export.latentvla-partial-0", workdir / "export"
    files = ["model.safetensors", "config.json", "tokenizer.json", MANIFEST]
    for name in "model.safetensors", MANIFEST:
        (staging / name).write_text("first")
    with pytest.raises(FileNotFoundError):  # Stops halfway, like a killed process.
        _publish_files(staging, files, target)
    assert list_names(target) == ["config.json", "model.safetensors"]
    assert not is_exported(workdir)
    with pytest.raises(InputError, match="already contains a model"):
        _publish_files(staging, files, target)

    discard_interrupted_save(target)
    assert list_names(workdir) == ["export"]
    for name in files:
        (staging / name).write_text("second")
    _publish_files(staging, files, target)
    assert is_exported(workdir)
    assert list_names(workdir) == ["export"]
    assert {(target / name).read_text() for name in files} == {"second"}


def test_row_file_reads_from_bucket(workdir):
    (workdir / "rows.jsonl").write_text('{"id": 1}\n{"id": 2}\n')
    assert RowFile(workdir / "rows.jsonl")[1] == {"id": 2}
