"""Backend initialization with fake accelerator plugins. JAX initializes once, so each case has its own process."""

import os
import subprocess
import sys

import pytest
from jax._src.hardware_utils import has_visible_nvidia_gpu

pytestmark = pytest.mark.skipif(has_visible_nvidia_gpu(), reason="a real GPU would initialize beside the fake plugin")

CUDA_PLUGIN_PATH = "jax_plugins/xla_cuda_fake.py"
RAISING_CUDA_PLUGIN = {CUDA_PLUGIN_PATH: "def initialize():\n    raise RuntimeError('fake driver is too old')\n"}
UNIMPORTABLE_CUDA_PLUGIN = {CUDA_PLUGIN_PATH: "raise ImportError('fake libcudart is missing')\n"}
CUDA_PLUGIN_WITHOUT_GPU = {
    CUDA_PLUGIN_PATH: "import jax.extend.backend\n"
    "def initialize():\n"
    "    jax.extend.backend.register_backend_factory('cuda', lambda: None, fail_quietly=False)\n"
}
UNLOADABLE_TPU_PLUGIN = {"libtpu.py": "def get_library_path():\n    return __file__ + '.fake.so'\n"}
INITIALIZE = "import logging, sys; logging.basicConfig(level='INFO'); from latentvla_jax.utils import runtime; "
INITIALIZE += "runtime.initialize_backend(*sys.argv[1:])"


@pytest.fixture
def run_python(tmp_path, pytestconfig):
    def run_with_plugin(plugin_files, platforms, *arguments):
        for name, source in plugin_files.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(source)
        environment = {key: value for key, value in os.environ.items() if key != "JAX_PLATFORMS"}
        environment |= {"PYTHONPATH": os.pathsep.join([str(tmp_path), str(pytestconfig.rootpath)])}
        environment |= {"JAX_PLATFORMS": platforms} if platforms else {}
        command = [sys.executable, *arguments]
        return subprocess.run(command, cwd=pytestconfig.rootpath, env=environment, capture_output=True, text=True)

    return run_with_plugin


@pytest.mark.parametrize(
    ("plugin_files", "platforms", "backend", "cause"),
    [
        (UNIMPORTABLE_CUDA_PLUGIN, None, "cuda", "fake libcudart is missing"),
        (CUDA_PLUGIN_WITHOUT_GPU, None, "cuda", "no NVIDIA GPU"),
        (CUDA_PLUGIN_WITHOUT_GPU, "cuda", "cuda", "no NVIDIA GPU"),
        (CUDA_PLUGIN_WITHOUT_GPU, "cuda,cpu", "cuda", "no NVIDIA GPU"),
        (UNLOADABLE_TPU_PLUGIN, None, "tpu", "libtpu.py.fake.so"),
        (UNLOADABLE_TPU_PLUGIN, "tpu,cpu", "tpu", "libtpu.py.fake.so"),
    ],
)
def test_initialize_backend_raises_with_cause(run_python, plugin_files, platforms, backend, cause):
    last_line = run_python(plugin_files, platforms, "-c", INITIALIZE).stderr.splitlines()[-1]
    assert f"BackendInitializationError: The {backend} backend failed to initialize" in last_line
    assert cause in last_line


@pytest.mark.parametrize(
    ("plugin_files", "platforms", "arguments"),
    [({}, None, []), (RAISING_CUDA_PLUGIN, "cpu", []), (RAISING_CUDA_PLUGIN, None, ["cpu"])],
)
def test_initialize_backend_logs_cpu_if_requested_or_no_plugin(run_python, plugin_files, platforms, arguments):
    result = run_python(plugin_files, platforms, "-c", INITIALIZE, *arguments)
    assert result.returncode == 0, result.stderr
    assert "Platform: cpu. Devices: 8 x cpu" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "exit_status"),
    [
        (["launch/train.py", "--config=onevl:smoke", "--workdir={}/run"], os.EX_IOERR),
        (["launch/infer.py", "--model_path=model", "--test_set_path=test.json", "--output_path={}/results.json"], 1),
        (["launch/benchmark.py", "latency", "--size=toy"], 1),
    ],
)
def test_command_exits_if_plugin_fails(run_python, tmp_path, arguments, exit_status):
    result = run_python(RAISING_CUDA_PLUGIN, None, *(argument.format(tmp_path) for argument in arguments))
    assert result.returncode == exit_status
    assert result.stderr.splitlines()[-1] == (
        "error: The cuda backend failed to initialize: RuntimeError: fake driver is too old. "
        "To run on the CPU instead, set JAX_PLATFORMS=cpu."
    )
