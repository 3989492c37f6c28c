"""Process-wide JAX settings, backend initialization and device lookup."""

import contextlib
import functools
import importlib.metadata
import importlib.util
import logging
import os
import pkgutil
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.extend.backend
from etils import epath
from jax._src import compilation_cache

from latentvla_jax.utils.cache import get_cache_directory
from latentvla_jax.utils.errors import InputError

log = logging.getLogger(__name__)

# Compiler options that dispatch GPU matmuls to cuBLAS, which is at least as fast as XLA's generated kernels and
# avoids autotuning them.
CUBLAS_COMPILER_OPTIONS = {"xla_gpu_enable_triton_gemm": False}

_PLUGIN_NAMESPACE = "jax_plugins"
_NO_GPU_CAUSE = "JAX found no NVIDIA GPU. Check that `nvidia-smi` lists one, with driver version 580 or later"


class BackendInitializationError(OSError):
    """An installed or requested accelerator backend failed to initialize. Not an `InputError`: a retry may succeed."""


def enable_compilation_cache() -> None:
    """Enables JAX's persistent compilation cache, unless JAX_COMPILATION_CACHE_DIR already configures it."""
    _replace_corrupt_cache_entries()
    # GPU hosts shard autotuning among themselves, and only process 0 writes the cache. Without a shared cache
    # directory, the other processes would wait for a process 0 that has nothing to compile.
    shards_autotuning = jax.distributed.is_initialized() and jax.default_backend() == "gpu"
    if jax.config.values["jax_compilation_cache_dir"] is None and not shards_autotuning:
        jax.config.update("jax_compilation_cache_dir", str(get_cache_directory("programs")))
        # JAX's default threshold is 1 second, but a command's many small programs add up to several seconds.
        if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
            jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)


@functools.cache
def _replace_corrupt_cache_entries() -> None:
    """Makes JAX delete a cache entry that it cannot load, so that the recompiled program is stored again.

    JAX writes entries in place and never overwrites one, so a full disk or a killed process would otherwise cause a
    recompilation in every later run. JAX has no public hook for this.
    """
    load_executable = compilation_cache.get_executable_and_time

    def load_or_delete(cache_key: str, *args: Any, **kwargs: Any) -> Any:
        try:
            return load_executable(cache_key, *args, **kwargs)
        except Exception as error:  # The type depends on the compression library and on the backend.
            path = epath.Path(jax.config.values["jax_compilation_cache_dir"]) / f"{cache_key}-cache"
            path.unlink()
            log.info("Replacing the unreadable compilation cache entry %s: %s", path, error)
            return None, None

    compilation_cache.get_executable_and_time = load_or_delete  # type: ignore[assignment]


def set_gpu_memory_fraction() -> None:
    """Raises JAX's GPU memory fraction from 75% to 92%, unless the environment sets it. NCCL needs the remainder."""
    if not {"XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"} & os.environ.keys():
        os.environ["XLA_CLIENT_MEM_FRACTION"] = "0.92"


def find_devices(name: str | None) -> list[Any]:
    """Returns the local devices that match `name` ("cpu", "cuda:0", "tpu:1"), or all of the default backend."""
    platform, _, index = (name or "").partition(":")
    try:
        devices = jax.local_devices(backend=platform or None)
        return [devices[int(index)]] if index else devices
    except (RuntimeError, ValueError, IndexError) as error:
        raise InputError(f"--device={name} is not among this machine's devices: {jax.local_devices()}.") from error


def describe_devices() -> str:
    """Returns a log line with the default platform, the device counts and the JAX version."""
    devices = jax.local_devices()
    description = f"Platform: {jax.default_backend()}. Devices: {len(devices)} x {devices[0].device_kind}"
    if jax.process_count() > 1:
        description += f" in this process, {jax.device_count()} in {jax.process_count()} processes"
    return f"{description}. JAX {jax.__version__}"


def initialize_backend(
    device_name: str | None = None, initialize_distributed: Callable[[], None] | None = None, log_devices: bool = True
) -> None:
    """Initializes JAX's backends. Call it before any other use of a device. Later calls only repeat the check.

    JAX falls back to the CPU if a plugin's import or `initialize()` raises, if the CUDA plugin finds no GPU (even
    with JAX_PLATFORMS=cuda,cpu), or if the TPU client fails. This function raises in each of those cases.

    Args:
        device_name: the value of --device. "cpu" skips the accelerator backends, as JAX_PLATFORMS=cpu does.
        initialize_distributed: called first, because `jax.distributed` must be initialized before any backend.
        log_devices: whether to log the platform and the devices.

    Raises:
        BackendInitializationError: an accelerator is installed or listed in JAX_PLATFORMS, and none initialized.
    """
    if (device_name or "").partition(":")[0] == "cpu":
        jax.config.update("jax_platforms", "cpu")
    accelerators = _get_expected_accelerators()
    with _capture_plugin_errors() as causes:
        try:
            if initialize_distributed:
                initialize_distributed()
            has_failed = bool(accelerators) and jax.extend.backend.backends().keys() == {"cpu"}
        except RuntimeError as error:
            if not str(error).startswith("Unable to initialize backend"):
                raise
            has_failed = True
            causes.append(str(error))
        except AssertionError:  # JAX asserts if it skipped every entry of JAX_PLATFORMS, as for "cuda" without a GPU.
            if not accelerators:
                raise
            has_failed = True
    if has_failed:
        cause = "; ".join(causes or map(_get_backend_error, accelerators)).rstrip(".")
        raise BackendInitializationError(
            f"The {' or '.join(accelerators) or 'JAX'} backend failed to initialize: {cause}. "
            "To run on the CPU instead, set JAX_PLATFORMS=cpu."
        )
    if log_devices:
        log.info(describe_devices())


def _get_expected_accelerators() -> list[str]:
    """Returns the accelerator platforms in JAX_PLATFORMS or, if it is unset, those with an installed plugin."""
    if platforms := jax.config.values["jax_platforms"]:
        return [platform for platform in platforms.split(",") if platform != "cpu"]
    # The two sources that JAX's plugin discovery reads.
    plugin_names = [entry_point.value for entry_point in importlib.metadata.entry_points(group=_PLUGIN_NAMESPACE)]
    if namespace := importlib.util.find_spec(_PLUGIN_NAMESPACE):
        plugin_names += [module.name for module in pkgutil.iter_modules(namespace.submodule_search_locations)]
    is_installed = {
        "cuda": any("cuda" in name for name in plugin_names),
        "tpu": bool(importlib.util.find_spec("libtpu") or os.environ.get("TPU_LIBRARY_PATH")),
    }
    return [platform for platform in is_installed if is_installed[platform]]


@contextlib.contextmanager
def _capture_plugin_errors() -> Iterator[list[str]]:
    """Collects the plugin errors that JAX logs instead of raising. The records still reach their handlers."""
    causes: list[str] = []

    def record_error(record: logging.LogRecord) -> bool:
        if record.getMessage().startswith("Jax plugin configuration error"):
            error = record.exc_info[1] if record.exc_info else None
            causes.append(f"{type(error).__name__}: {error}" if error else record.getMessage())
        return True

    logger = logging.getLogger("jax._src.xla_bridge")
    logger.addFilter(record_error)
    try:
        yield causes
    finally:
        logger.removeFilter(record_error)


def _get_backend_error(platform: str) -> str:
    """Returns the error that JAX recorded for `platform`. It records none if it skipped CUDA for lack of a GPU."""
    try:
        jax.devices(platform)
    except (RuntimeError, AssertionError) as error:
        if "failed to initialize" in str(error):
            return str(error)
    return _NO_GPU_CAUSE
