"""Flag parsing that all commands share."""

import subprocess
import sys

import pytest

from latentvla_jax.cli.main import COMMANDS, main


@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        ("trian", "you meant 'train'?"),
        ("train --confg=onevl", "Did you mean --config?"),
        ("train --config=onevl --confg.seed=1", "Did you mean --config.seed?"),
        ("train --config=onevl --batch_size 4", "--config.batch_size=VALUE"),
        ("train --config=onevl --config.seed", "--config.seed needs a value"),
        ("infer --model-path m --output_path o", "Did you mean --model_path?"),
        ("evaluate --benchmark=navsm --results r", "you meant 'navsim'?"),
        ("prepare nuscene", "you meant 'nuscenes'?"),
        ("prepare sandbox --outptu=o", "Did you mean --output?"),
        ("study --seed 1", "Did you mean --seeds?"),
        ("memory --config=onevl --device=8", "Did you mean --devices?"),
        ("export --workdir=w --output_path=o --dtype=bf16", "you meant 'bfloat16'?"),
        ("benchmark latncy", "you meant 'latency'?"),
        ("benchmark latency --repeat=2", "Did you mean --repeats?"),
    ],
)
def test_misspelled_flag_prints_one_line_with_closest_match(command_line, message, capsys):
    with pytest.raises(SystemExit) as exit_info:
        main(command_line.split())
    [error_line] = capsys.readouterr().err.splitlines()
    assert exit_info.value.code == 2 and message in error_line


def test_help_imports_no_slow_library():
    program = f"""
import contextlib, sys
from latentvla_jax.cli.main import main
for command in {[*COMMANDS, "prepare navsim", "prepare check", "benchmark latency"]}:
    with contextlib.suppress(SystemExit):
        main([*command.split(), "--help"])
sys.exit(" ".join({{"jax", "scipy", "matplotlib", "grain"}} & sys.modules.keys()) or 0)
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "") and result.stdout.count("usage:") == len(COMMANDS) + 3
