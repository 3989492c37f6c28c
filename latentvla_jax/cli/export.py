"""`latentvla export`."""

import argparse
from collections.abc import Sequence


def main(parser: argparse.ArgumentParser, argv: Sequence[str]) -> None:
    parser.add_argument("--workdir", required=True, help="the run's directory")
    parser.add_argument("--output_path", required=True, help="a new or empty directory")
    parser.add_argument("--step", type=int, help="default: the latest checkpoint")
    parser.add_argument("--dtype", choices=("bfloat16", "float32"), help="default: each tensor keeps its dtype")
    flags = parser.parse_args(argv)

    from latentvla_jax.training.export import export_checkpoint
    from latentvla_jax.training.storage_errors import suppress_orbax_logs

    suppress_orbax_logs()
    export_checkpoint(flags.workdir, flags.output_path, flags.step, flags.dtype)
