#!/usr/bin/env bash
# Builds the wheel, installs it alone with the newest dependencies, and uses it outside the checkout.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
"${1:?Usage: wheel.sh PYTHON}" -m venv "$scratch/venv"
cd "$scratch"
unset PYTHONPATH
export XDG_CACHE_HOME=$scratch/cache HF_HUB_OFFLINE=1

export PATH=$scratch/venv/bin:$PATH
pip wheel --quiet --no-deps --wheel-dir dist "$checkout"
pip install --quiet --no-compile dist/*.whl
python -c 'import jax, sys; print("Python", sys.version.split()[0], "with jax", jax.__version__)'

latentvla train --config=onevl:smoke --workdir=run
python -c 'import latentvla_jax as p; assert p.train(p.load_config("onevl:smoke", {"log_every": 2}), "run")["samples"] == 2'
latentvla infer --model_path run/export --test_set_path run/test/test.jsonl --output_path results.json --head_only
latentvla evaluate --benchmark=sandbox --results results.json --report=report >scores.json
python -c 'import json; scores = json.load(open("scores.json")); assert (scores["samples"], scores["failed"]) == (2, 0), scores'
test -s report/index.html
echo "The wheel trains, plans and scores."
