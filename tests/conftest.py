import gc
import logging
import os
import pathlib
import shutil

# Before JAX starts: eight CPU devices for the mesh tests, no hub, and all caches kept in the checkout.
ROOT = pathlib.Path(__file__).parents[1]
os.environ["JAX_NUM_CPU_DEVICES"] = "8"
os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["XDG_CACHE_HOME"] = str(ROOT / ".pytest_cache" / "home")
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(ROOT / ".pytest_cache" / "jax"))
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
# Idle OpenBLAS and OpenMP threads spin. Beside a second pytest worker, that slows NumPy and PyTorch several times.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("OMP_NUM_THREADS", "1")
# Tiny models spend their time compiling, and unoptimised machine code compiles several times faster.
# Its loops run up to 50 times slower, so a test with large arrays uses the `optimized` marker.
if not shutil.which("nvidia-smi"):
    os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
    os.environ.setdefault("JAX_OPTIMIZATION_LEVEL", "O0")
# Source locations and module names in compiled programs serve only a profiler, and slow tracing and lowering.
os.environ.setdefault("JAX_TRACEBACK_IN_LOCATIONS_LIMIT", "0")
os.environ.setdefault("JAX_INCLUDE_FULL_TRACEBACKS_IN_LOCATIONS", "0")
os.environ.setdefault("FLAX_PROFILE", "0")
# Imports and tracing allocate many long-lived objects, which the default threshold of 2,000 scans repeatedly.
gc.set_threshold(200_000)

import jax  # noqa: E402
import pytest  # noqa: E402

# The test directories with the longest files. The others mostly have files of a few seconds.
EXPENSIVE_DIRECTORIES = ("pretrained", "training", "benchmarks", "inference", "models", "prepare", "methods", "tests")


def pytest_collection_modifyitems(items):
    """Schedules the expensive directories first, so that both workers finish at about the same time."""
    ranks = {name: rank for rank, name in enumerate(EXPENSIVE_DIRECTORIES)}
    items.sort(key=lambda item: ranks.get(item.path.parent.name, len(ranks)))


def pytest_collection_finish():
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and jax.default_backend() != "gpu":
        pytest.skip("needs a GPU")
    if os.environ.get("JAX_DISABLE_MOST_OPTIMIZATIONS") == "1":
        jax.config.update("jax_disable_most_optimizations", not item.get_closest_marker("optimized"))


@pytest.fixture(autouse=True)
def reset_logging():
    """A command takes over the library's logger, and may leave it with a closed stream."""
    logger = logging.getLogger("latentvla_jax")
    logger.handlers, logger.propagate = [], True


@pytest.fixture
def retraced(monkeypatch):
    """For a test that patches what a layer calls: a layer's trace is otherwise shared with other tests."""
    from latentvla_jax.layers import remat

    monkeypatch.setattr(remat, "_apply_layer", remat._apply_layer.__wrapped__)


@pytest.fixture(scope="session")
def data():
    """The directory of real files and golden outputs, which is not part of the repository."""
    directory = pathlib.Path(os.environ.get("LATENTVLA_TEST_DATA", ROOT.parent / "shared" / "data")).resolve()
    if not directory.is_dir():
        pytest.skip(f"no test data in {directory}: set LATENTVLA_TEST_DATA")
    return directory


@pytest.fixture(scope="session")
def tiny(data):
    """A tiny random checkpoint in the released layout."""
    return data / "tiny_onevl"


@pytest.fixture(scope="session")
def tiny_export(tmp_path_factory):
    """An export of a random OneVL with the sandbox's tokenizer and codebook. It needs no test data."""
    from tests.fixtures.tiny_models import write_tiny_export

    return write_tiny_export(tmp_path_factory.mktemp("tiny_export") / "export")
