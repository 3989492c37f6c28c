BASE := $(or $(PYTHON),python$(shell cat .python-version))
BIN := .venv/bin
PYTEST := $(BIN)/python -m pytest -n 2 --dist loadfile --no-loadscope-reorder

# Many containers set this, and then each process that the tests start compiles its imports again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-fast test-slow test-slow-ci test-wheel lint gpu-check

demo: .venv/.installed
	$(BIN)/python launch/train.py --config=configs/onevl.py

# mypy uses one core, so it runs beside the tests.
test: .venv/.installed-dev
	$(MAKE) --no-print-directory --jobs=2 lint test-fast

test-fast: .venv/.installed-dev
	$(PYTEST)

test-slow: .venv/.installed-dev
	$(PYTEST) -m slow

test-slow-ci: .venv/.installed-dev
	$(PYTEST) -m "slow and not long" --durations=20

test-wheel:
	tests/wheel.sh $(BASE)

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Installs nothing and needs no network: PYTHON must already have this package's dependencies.
gpu-check:
	PYTHON=$(PYTHON) launch/gpu_check.sh $(PART)

.venv/.installed: pyproject.toml
	$(BIN)/python -c 'import sys; assert sys.version_info >= (3, 14)' 2>/dev/null || $(BASE) -m venv --clear .venv
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

# The tests import little of PyTorch and transformers, and compiling all of them would add a minute.
.venv/.installed-dev: .venv/.installed
	$(BIN)/python -m pip install --quiet --no-compile --editable ".[dev]"
	touch $@
