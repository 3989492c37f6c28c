"""`latentvla train`."""

import argparse
import json
import logging
import os
import sys
import traceback
from collections.abc import Sequence
from typing import Any

from latentvla_jax.cli.config_flags import parse_positive_int, parse_with_config
from latentvla_jax.cli.flags import describe_os_error
from latentvla_jax.utils.errors import InputError

log = logging.getLogger(__name__)


def main(parser: argparse.ArgumentParser, argv: Sequence[str]) -> None:
    parser.add_argument("--workdir", help="default: runs/METHOD-PRESET. Rerunning the command resumes from it.")
    parser.add_argument(
        "--distributed", action="store_true", help="initialize jax.distributed, for a multi-host pod or cluster"
    )
    parser.add_argument(
        "--profile",
        type=parse_positive_int,
        nargs="?",
        const=3,
        default=0,
        metavar="STEPS",
        help="trace a few steps of each stage",
    )
    flags, config = parse_with_config(parser, argv)
    flags.workdir = flags.workdir or f"runs/{config.method}-{config.preset}"

    # The launchers do not retry exit status 1, invalid input. Other errors may be transient, and get other statuses.
    try:
        _run_training(config, flags)
    except InputError:
        raise
    except OSError as error:
        print(f"error: {describe_os_error(error, [flags.workdir])}", file=sys.stderr)
        sys.exit(os.EX_IOERR)
    except Exception:
        traceback.print_exc()
        sys.exit(os.EX_SOFTWARE)


def _run_training(config: Any, flags: argparse.Namespace) -> None:
    from latentvla_jax.driving.pdm.chunking import enable_cpu_backend
    from latentvla_jax.training.storage_errors import suppress_orbax_logs
    from latentvla_jax.utils import distributed
    from latentvla_jax.utils.runtime import initialize_backend, set_gpu_memory_fraction

    suppress_orbax_logs()
    set_gpu_memory_fraction()
    enable_cpu_backend()
    initialize_backend(
        initialize_distributed=lambda: distributed.initialize_distributed(flags.distributed), log_devices=False
    )
    if data_description := config.data.train or (
        config.data.sandbox_scenes and "the synthetic sandbox, with no downloads"
    ):
        model_description = config.init_from or "a small model from random weights"
        log.info("%s, preset %r: training %s on %s", config.method, config.preset, model_description, data_description)
        other_presets = (preset for preset in config.presets if preset != config.preset)
        log.info("Other presets, as --config=FILE:PRESET: %s", ", ".join(other_presets))

    from latentvla_jax.training.run import run_training

    scores = run_training(config, flags.workdir, flags.profile)
    if distributed.is_coordinator():
        print(json.dumps(scores, indent=2))
