"""The released SmolVLM-256M weights and the real NAVSIM frames."""

import json
import os
import pathlib
import subprocess
import sys

import pytest

from latentvla_jax.training.presets import SMOLVLM_MODEL

_DOWNLOAD_SCRIPT = """
import sys
from latentvla_jax.weights.model_directory import SAFETENSORS_FILE, ModelDirectory
print(ModelDirectory(sys.argv[1]).get_file_path(SAFETENSORS_FILE))
"""


@pytest.fixture(scope="session")
def smolvlm_directory(data):
    """Downloads the model by name into the user's Hugging Face cache, in a subprocess as the tests run offline."""
    environment = {key: value for key, value in os.environ.items() if key not in ("HF_HUB_OFFLINE", "XDG_CACHE_HOME")}
    environment["HF_HUB_ETAG_TIMEOUT"] = "600"  # A very large inherited value overflows the HTTP client's poll call.
    command = [sys.executable, "-c", _DOWNLOAD_SCRIPT, SMOLVLM_MODEL]
    process = subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE, text=True)
    return pathlib.Path(process.stdout.strip()).parent


@pytest.fixture(scope="session")
def navsim_rows(data):
    """The rows of `navsim/test.json`, as (image path, prompt, ground-truth answer)."""
    rows = json.loads((data / "navsim" / "test.json").read_text())
    return [(data / "navsim" / row["images"][0], row["messages"][0]["content"], row["GT"]) for row in rows]
