"""Each package imports only the packages that precede it in `PACKAGE_ORDER`."""

import pathlib
import re

SOURCE_ROOT = pathlib.Path(__file__).parents[1] / "latentvla_jax"
PACKAGE_ORDER = [
    "utils",
    "driving",
    "sandbox",
    "layers",
    "models",
    "tokenization",
    "data",
    "weights",
    "methods",
    "inference",
    "evaluation",
    "training",
    "study",
    "prepare",
    "benchmarks",
    "cli",
]


def test_package_imports_no_later_package():
    paths = list(SOURCE_ROOT.glob("*/**/*.py"))
    assert len(paths) > 50
    for path in paths:
        imported_packages = set(re.findall(r"latentvla_jax\.(\w+)", path.read_text()))
        later_packages = PACKAGE_ORDER[PACKAGE_ORDER.index(path.relative_to(SOURCE_ROOT).parts[0]) + 1 :]
        assert not imported_packages & set(later_packages), path
