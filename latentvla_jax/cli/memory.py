"""`latentvla memory`."""

import argparse
import json
from collections.abc import Sequence

from latentvla_jax.cli.config_flags import parse_positive_int, parse_with_config
from latentvla_jax.training.accelerators import ACCELERATORS, get_accelerator_bytes


def main(parser: argparse.ArgumentParser, argv: Sequence[str]) -> None:
    parser.add_argument("--devices", type=parse_positive_int, default=1, help="chips, not cores: a v5p-32 has 16")
    parser.add_argument("--device_kind", default="h100", help=f"{', '.join(ACCELERATORS)}; default: h100")
    parser.add_argument(
        "--device_gb", type=parse_positive_int, help="each device's memory, for an unlisted --device_kind"
    )
    parser.add_argument("--stages", default="", help="the stages to report, such as stage2,head")
    parser.add_argument("--no_compile", action="store_true", help="estimate from shapes only, in seconds")
    flags, config = parse_with_config(parser, argv)

    from latentvla_jax.training.aot_compile import build_memory_report
    from latentvla_jax.utils.runtime import enable_compilation_cache

    enable_compilation_cache()
    capacity = flags.device_gb * 10**9 if flags.device_gb else get_accelerator_bytes(flags.device_kind)
    stage_names = [name for name in flags.stages.split(",") if name]
    report = build_memory_report(config, flags.devices, capacity, stage_names, not flags.no_compile)
    print(json.dumps({"device_kind": "unlisted" if flags.device_gb else flags.device_kind} | report, indent=2))
