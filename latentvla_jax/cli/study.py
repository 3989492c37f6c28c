"""`latentvla study`."""

import argparse
import json
from collections.abc import Sequence

from latentvla_jax.cli.config_flags import parse_positive_int, parse_with_overrides

# The rows of the OneVL paper's comparison.
_DEFAULT_SPECS = (
    "answer_only",
    "explicit_cot",
    "coconut",
    "codi",
    "sim_cot",
    "onevl stage_order=pretrain,stage0,stage1,stage2",  # Text plans do not use the head.
    # This starts from random weights, so it uses the learning rate of stage0.
    "onevl_unstaged=onevl stage_order=stage2 stages.stage2.learning_rate=3e-3",
)
_DEFAULT_STEPS = 450


def main(parser: argparse.ArgumentParser, argv: Sequence[str]) -> None:
    parser.add_argument(
        "--configs",
        nargs="+",
        metavar="SPEC",
        help="each is '[LABEL=]CONFIG[:PRESET] [KEY=VALUE ...]'; default: the six methods and unstaged OneVL, as demos",
    )
    parser.add_argument("--seeds", type=int, nargs="+", default=(42, 43, 44), help="default: 42 43 44")
    parser.add_argument(
        "--steps",
        type=parse_positive_int,
        help=f"every run's optimizer steps; default: as in each config or, without --configs, {_DEFAULT_STEPS}",
    )
    parser.add_argument("--workdir", default="runs/study", help="repeating the command resumes the study there")
    flags, overrides = parse_with_overrides(parser, argv)

    from latentvla_jax.driving.pdm.chunking import enable_cpu_backend
    from latentvla_jax.study.configs import parse_study_entries
    from latentvla_jax.study.study import run_study
    from latentvla_jax.training.storage_errors import suppress_orbax_logs
    from latentvla_jax.utils.runtime import set_gpu_memory_fraction

    suppress_orbax_logs()
    set_gpu_memory_fraction()
    enable_cpu_backend()
    steps = flags.steps or (0 if flags.configs else _DEFAULT_STEPS)
    entries = parse_study_entries(flags.configs or _DEFAULT_SPECS, overrides)
    print(json.dumps(run_study(entries, flags.seeds, flags.workdir, steps), indent=2))
