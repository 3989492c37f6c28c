"""Small files that declare gigabytes of data are rejected without allocating them."""

import subprocess
import sys

import pytest

from tests.utils.test_safe_pickle import UNBOUNDED_PICKLES
from tests.utils.test_safe_yaml import make_alias_chain

SCRIPT = """
import os, pathlib, resource, sys

os.environ["OPENBLAS_NUM_THREADS"] = "1"  # Each thread reserves address space.
resource.setrlimit(resource.RLIMIT_AS, (10**9, 10**9))

from latentvla_jax.utils.errors import InputError
from latentvla_jax.utils.safe_pickle import load_restricted_pickle
from latentvla_jax.utils.safe_yaml import read_yaml

for path in map(pathlib.Path, sys.argv[1:]):
    try:
        read_yaml(path) if path.suffix == ".yaml" else load_restricted_pickle(path.read_bytes(), {})
        print("accepted")
    except InputError as error:
        print(repr(str(error)))
assert "jax" not in sys.modules
"""


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux enforces RLIMIT_AS.")
def test_oversized_inputs_are_rejected_within_1_gb_of_address_space(tmp_path):
    cases = {f"{name}.pkl": case for name, case in UNBOUNDED_PICKLES.items()} | {
        "lists.yaml": (make_alias_chain("[%s]", 9, 9).encode(), "The aliases expand"),
        "merges.yaml": (make_alias_chain("{<<: [%s]}", 9, 9).encode(), "The aliases expand"),
    }
    for name, (content, _) in cases.items():
        (tmp_path / name).write_bytes(content)
    command = [sys.executable, "-c", SCRIPT, *(str(tmp_path / name) for name in cases)]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    # A MemoryError also becomes an InputError, so the message must be that of the size check.
    for (name, (_, expected)), message in zip(cases.items(), result.stdout.splitlines(), strict=True):
        assert expected in message, name
