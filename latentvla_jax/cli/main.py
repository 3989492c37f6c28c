"""`latentvla COMMAND`, which is also `python launch/COMMAND.py`."""

import argparse
import importlib
import logging
import pathlib
import signal
import sys
from collections.abc import Sequence

from latentvla_jax.cli.flags import FlagParser, describe_os_error, find_output_paths
from latentvla_jax.utils.errors import InputError, Terminated

COMMANDS = {
    "train": "train a method through all its stages, then export and score it",
    "infer": "plan every row of a test file",
    "evaluate": "score result files, and write a report",
    "prepare": "turn a dataset into training records, or validate training rows",
    "study": "train and score several configs over several seeds, and compare them",
    "memory": "compile each stage for N devices, and report whether it fits in memory",
    "export": "write a training checkpoint as a Hugging Face model directory",
    "benchmark": "measure the speed of planning, training, data and scoring",
}
_RESUMABLE_COMMANDS = ("train", "infer", "prepare", "study")


def main(argv: Sequence[str] | None = None) -> None:
    epilog = "\n".join(f"  {name:10} {summary}" for name, summary in COMMANDS.items())
    epilog += "\n\nEvery command accepts --plugin=FILE.py, a module that registers a custom method."
    parser = FlagParser("latentvla", epilog=epilog, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("command", choices=COMMANDS)
    argv = sys.argv[1:] if argv is None else argv
    name = parser.parse_args(argv[:1] or ["--help"]).command
    plugin_parser = argparse.ArgumentParser(f"latentvla {name}", add_help=False, allow_abbrev=False)
    plugin_parser.add_argument("--plugin", action="append", default=[])
    flags, command_argv = plugin_parser.parse_known_args(argv[1:])

    logger = logging.getLogger("latentvla_jax")
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%H:%M:%S"))
    logger.handlers, logger.propagate = [handler], False
    logger.setLevel(logging.INFO)

    try:
        for plugin in flags.plugin:
            _import_plugin(pathlib.Path(plugin).expanduser().resolve())
        command = importlib.import_module(f"latentvla_jax.cli.{name}")
        command.main(FlagParser(f"latentvla {name}", description=COMMANDS[name]), command_argv)
    except InputError as error:
        sys.exit(f"error: {error}")
    except OSError as error:
        sys.exit(f"error: {describe_os_error(error, find_output_paths(command_argv))}")
    except Terminated as termination:
        print(termination, file=sys.stderr)
        sys.exit(128 + signal.SIGTERM)
    except KeyboardInterrupt:
        hint = " The same command resumes from the saved state." if name in _RESUMABLE_COMMANDS else ""
        print(f"Interrupted.{hint}", file=sys.stderr)
        sys.exit(128 + signal.SIGINT)


def _import_plugin(path: pathlib.Path) -> None:
    """Imports `path` as a top-level module, so that worker processes can import its classes too."""
    if not path.is_file() or path.suffix != ".py" or "." in path.stem:
        raise InputError(f"--plugin: {path} should be a Python module, named like my_method.py.")
    sys.path.append(str(path.parent))
    module = importlib.import_module(path.stem)
    if pathlib.Path(getattr(module, "__file__", None) or "").resolve() != path:
        raise InputError(f"--plugin: The module name {path.stem} is already in use. Rename {path}.")
