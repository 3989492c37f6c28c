"""Parsing of `--config` and `--config.KEY=VALUE`, for the commands that take a config."""

import argparse
from collections.abc import Sequence
from typing import Any


def parse_with_config(parser: argparse.ArgumentParser, argv: Sequence[str]) -> tuple[argparse.Namespace, Any]:
    """Adds `--config` to `parser`, and returns the flags and the loaded config."""
    parser.add_argument("--config", required=True, help="configs/onevl.py[:PRESET] or onevl[:PRESET]")
    flags, overrides = parse_with_overrides(parser, argv)

    from latentvla_jax.training.config import load_config

    return flags, load_config(flags.config, overrides)


def parse_with_overrides(
    parser: argparse.ArgumentParser, argv: Sequence[str]
) -> tuple[argparse.Namespace, dict[str, str]]:
    """Returns the flags of `parser`, and the unparsed value of each `--config.KEY`."""
    parser.epilog = "Any key of the config can be set, as in --config.batch_size=32. See docs/training.md."
    remaining, other_arguments, overrides = list(argv), [], {}
    while remaining:
        argument = remaining.pop(0)
        flag, equals, value = argument.partition("=")
        if not flag.startswith("--config."):
            other_arguments.append(argument)
        elif equals or (remaining and not remaining[0].startswith("--")):
            overrides[flag.removeprefix("--config.")] = value if equals else remaining.pop(0)
        else:
            parser.error(f"{flag} needs a value")
    return parser.parse_args(other_arguments), overrides


def parse_positive_int(text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) <= 1_000_000:
        raise argparse.ArgumentTypeError(f"{text} is not between 1 and 1,000,000")
    return int(text)
