"""Orbax checkpoints: the parameters by path and, in the middle of a stage, that stage's `TrainState`."""

import contextlib
import json
import logging
import time
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import orbax.checkpoint as ocp
from etils import epath
from flax.traverse_util import flatten_dict, unflatten_dict
from jax.sharding import Mesh

from latentvla_jax.layers.sharding import FlatParams, make_sharded_specs
from latentvla_jax.training.storage_errors import get_root_cause, is_storage_unavailable
from latentvla_jax.training.train_step import TrainState
from latentvla_jax.utils import distributed
from latentvla_jax.utils.errors import InputError
from latentvla_jax.utils.files import is_remote_path, move_path

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
_RESTORE_CONCURRENT_GB = 8  # The host memory that one restore may use. Orbax's default is 96.


class CorruptCheckpointError(InputError):
    """A checkpoint whose files are missing or differ from those that were saved."""


class RestoredCheckpoint(NamedTuple):
    """The content of one checkpoint.

    Attributes:
        metadata: the JSON item "about".
        optimizer: the leaves of the `TrainState` by their stored names; None at the end of a stage.
    """

    step: int
    metadata: dict[str, Any]
    params: FlatParams
    optimizer: dict[str, jax.Array] | None


def list_checkpoint_steps(directory: epath.Path) -> list[int]:
    """Returns the steps of the complete checkpoints in `directory`, in ascending order."""
    # `ocp.utils.checkpoint_steps` would also report a user's copy, such as `backup_500`, as step 500.
    paths = _list_directory(directory)
    return sorted(int(path.name) for path in paths if path.name.isdecimal() and not _is_incomplete(path))


def _list_directory(directory: epath.Path) -> list[epath.Path]:
    return list(directory.iterdir()) if directory.exists() else []


def _is_incomplete(path: epath.Path) -> bool:
    """Orbax commits a local checkpoint by renaming it. A bucket cannot rename, so there it adds a marker file."""
    if is_remote_path(path) and path.name.isdecimal():
        return not (path / "commit_success.txt").exists()
    return "orbax-checkpoint-tmp" in path.name


def read_checkpoint(directory: epath.Path, step: int, mesh: Mesh, optimizer: bool = True) -> RestoredCheckpoint:
    """Reads each array directly into its shards on `mesh` and verifies the checksums. Any mesh may have written it."""
    path = directory / str(step)
    with distributed.synchronize_errors(CorruptCheckpointError), _wrap_read_errors(path):
        metadata = json.loads((path / "about" / "metadata").read_text())
        version = metadata["format_version"]
    if version != FORMAT_VERSION:
        raise InputError(f"Checkpoint {path} has format_version={version}, which needs a newer latentvla_jax.")
    with distributed.synchronize_errors(CorruptCheckpointError), _wrap_read_errors(path):
        specs = {name: jax.ShapeDtypeStruct(tuple(shape), dtype) for name, (shape, dtype) in metadata["arrays"].items()}
        target = unflatten_dict(make_sharded_specs(mesh, specs), sep="/")
        items = {"params": flatten_dict(_read_item(path / "params", target), sep="/")}
        if optimizer and ("optimizer" in metadata.get("checksums", ()) or (path / "optimizer").exists()):
            stored_specs = ocp.StandardCheckpointHandler().metadata(path / "optimizer")
            # A moment's name ends with its parameter's path, with dots for slashes. It gets that parameter's sharding.
            specs = make_sharded_specs(mesh, {name.replace(".", "/"): spec for name, spec in stored_specs.items()})
            target = {name.replace("/", "."): spec for name, spec in specs.items()}
            items["optimizer"] = _read_item(path / "optimizer", target)
    for item, arrays in items.items():
        if "checksums" in metadata and int(_compute_checksum(arrays)) != metadata["checksums"][item]:
            raise CorruptCheckpointError(f"Checkpoint {path} is corrupt: the checksum of {item!r} does not match.")
    return RestoredCheckpoint(step, metadata, items["params"], items.get("optimizer"))


def read_latest_checkpoint(directory: epath.Path, mesh: Mesh) -> RestoredCheckpoint | None:
    """Returns the latest valid checkpoint, or None if there are no checkpoints.

    Corrupt checkpoints of later steps are moved to `damaged/`, not deleted.
    """
    errors_by_step: dict[int, str] = {}
    for step in reversed(list_checkpoint_steps(directory)):
        try:
            checkpoint = read_checkpoint(directory, step, mesh)
        except CorruptCheckpointError as error:
            errors_by_step[step] = str(error)
            continue
        with distributed.synchronize_errors():
            for corrupt_step, message in errors_by_step.items() if distributed.is_coordinator() else ():
                destination = directory.parent / "damaged" / f"{corrupt_step}-{time.strftime('%Y%m%d-%H%M%S')}"
                destination.parent.mkdir(parents=True, exist_ok=True)
                move_path(directory / str(corrupt_step), destination)
                log.warning("%s Falling back to step %d. Moved the corrupt files to %s", message, step, destination)
        return checkpoint
    if errors_by_step:
        raise InputError(
            f"{' '.join(errors_by_step.values())} No checkpoint is valid. To restart from step 0, move {directory}."
        )
    return None


def restore_train_state(checkpoint: RestoredCheckpoint, abstract_state: TrainState) -> TrainState:
    """Returns the arrays of `checkpoint.optimizer` with the structure and shardings of `abstract_state`."""
    arrays = checkpoint.optimizer
    if arrays is None:
        raise InputError(f"The checkpoint of step {checkpoint.step} has no optimizer state. Move or delete it.")
    leaves = [jax.device_put(arrays[name], spec.sharding) for name, spec in flatten_train_state(abstract_state).items()]
    return jax.tree.unflatten(jax.tree.structure(abstract_state), leaves)


def flatten_train_state(state: TrainState) -> dict[str, Any]:
    """Returns the leaves of `state` in tree order, by their names in checkpoint format 1.

    An array is named by the last two keys of its path, as in "mu.decoder.norm.weight" or "memory.NAME", so that the
    name does not depend on how optax nests its state. A scalar is named by its full path in `opt_state`, which is
    prefixed with "0." if the method has a memory.
    """
    scalar_prefix = "0." if state.memory else ""

    def format_name(path: tuple[Any, ...], leaf: Any) -> str:
        prefix, keys = ("", path[-2:]) if leaf.ndim else (scalar_prefix, path[1:])
        return prefix + jax.tree_util.keystr(keys, simple=True, separator=".").replace("/", ".")

    return {format_name(path, leaf): leaf for path, leaf in jax.tree.leaves_with_path(state)}


class CheckpointManager:
    """An asynchronous checkpoint writer that retains the latest two. Incomplete checkpoints are never visible."""

    def __init__(self, directory: epath.Path) -> None:
        self._directory = directory
        with distributed.synchronize_errors():
            for step in self._remove_incomplete_checkpoints():
                log.warning("Discarded the incomplete checkpoint of step %s", step)
        self._manager = ocp.CheckpointManager(directory, options=ocp.CheckpointManagerOptions(max_to_keep=2))

    def __enter__(self) -> "CheckpointManager":
        return self

    def __exit__(self, *exc_info: object) -> None:
        with self._wrap_write_errors():
            self._manager.close()  # Waits for the pending save.

    def save(self, step: int, metadata: Mapping[str, Any], params: FlatParams, state: TrainState | None = None) -> None:
        """Starts to write the checkpoint of `step` in the background."""
        items = {"params": params} | ({} if state is None else {"optimizer": flatten_train_state(state)})
        header = {
            "format_version": FORMAT_VERSION,
            **metadata,
            "checksums": {item: int(_compute_checksum(arrays)) for item, arrays in items.items()},
            "arrays": {path: [leaf.shape, leaf.dtype.name] for path, leaf in params.items()},
        }
        items["params"] = unflatten_dict(params, sep="/")
        save_args = {item: ocp.args.StandardSave(arrays) for item, arrays in items.items()}
        with self._wrap_write_errors():
            self._manager.save(step, args=ocp.args.Composite(about=ocp.args.JsonSave(header), **save_args), force=True)

    def check_for_errors(self) -> None:
        """Raises OSError if the background save has failed. Otherwise the next save, hours later, would report it."""
        with self._wrap_write_errors():
            if not self._manager.is_saving_in_progress():
                # Orbax's own `check_for_errors` misses the errors that its finalization step has caught.
                self._manager.wait_until_finished()

    @contextlib.contextmanager
    def _wrap_write_errors(self) -> Iterator[None]:
        try:
            yield
        except (MemoryError, jax.errors.JaxRuntimeError):
            raise
        except Exception as error:  # Orbax propagates plain Exceptions from its storage layer.
            with contextlib.suppress(Exception):
                self._manager.wait_until_finished()
            with contextlib.suppress(OSError):  # Abandoned writes may still complete. The next start removes them.
                self._remove_incomplete_checkpoints()
            latest_step = max(list_checkpoint_steps(self._directory), default=None)
            recovery = f"resumes from step {latest_step}, which is intact" if latest_step else "restarts from step 0"
            raise OSError(
                f"Cannot write a checkpoint in {self._directory}: {get_root_cause(error)}. "
                f"If the disk is full, free disk space. The same command then {recovery}."
            ) from error

    def _remove_incomplete_checkpoints(self) -> list[str]:
        """Deletes them on the coordinator, and returns their steps."""
        paths = list(filter(_is_incomplete, _list_directory(self._directory))) if distributed.is_coordinator() else []
        for path in paths:
            path.rmtree(missing_ok=True)
        return [path.name.partition(".")[0] for path in paths]


@contextlib.contextmanager
def _wrap_read_errors(path: epath.Path) -> Iterator[None]:
    try:
        yield
    except (MemoryError, jax.errors.JaxRuntimeError):
        raise
    except Exception as error:
        if is_storage_unavailable(error):
            raise OSError(
                f"Cannot read checkpoint {path}: {get_root_cause(error)}. "
                "Storage is unavailable; no files were modified."
            ) from error
        raise CorruptCheckpointError(f"Checkpoint {path} is corrupt: {get_root_cause(error)}.") from error


def _read_item(path: epath.Path, target: Any) -> Any:
    # A Checkpointer would leave the other hosts blocked at its barrier if one host's shard were corrupt.
    handler = ocp.StandardCheckpointHandler(restore_concurrent_gb=_RESTORE_CONCURRENT_GB)
    return handler.restore(path, args=ocp.args.StandardRestore(target))


@jax.jit
def _compute_checksum(arrays: Mapping[str, jax.Array]) -> jax.Array:
    """Returns the sum of all bit patterns modulo 2**32, on any mesh. The storage format verifies no array data."""
    words = (jax.lax.bitcast_convert_type(x, f"uint{8 * x.dtype.itemsize}") for x in arrays.values())
    return jnp.stack([x.sum(dtype=jnp.uint32) for x in words]).sum(dtype=jnp.uint32)
