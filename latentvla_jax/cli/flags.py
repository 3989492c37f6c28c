"""One-line errors for commands: a parser that suggests the closest valid flag, and the message for a full disk."""

import argparse
import difflib
import errno
import re
import tempfile
from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

_FLAG_PATTERN = re.compile(r"(--[\w.-]+)(=|$)")
_OUTPUT_FLAGS = ("--workdir", "--output", "--output_path", "--report", "--report_path", "--per_sample", "--submission")
_DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class FlagParser(argparse.ArgumentParser):
    """An `ArgumentParser` that disallows abbreviations, and reports unknown flags before missing ones."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self.allow_abbrev, self.suggest_on_error = False, True

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message.rstrip('.')}{'' if message.endswith('?') else '.'} See `{self.prog} --help`.\n")

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        # Otherwise a misspelled required flag would be reported only as missing. Subparsers check their own flags.
        if not any(action.nargs == argparse.PARSER for action in self._actions):
            self._reject_unknown_flags(match[1] for match in map(_FLAG_PATTERN.match, args) if match)
        return super().parse_known_args(args, namespace)

    def _reject_unknown_flags(self, flags: Iterable[str]) -> None:
        valid_flags = [name for action in self._actions for name in action.option_strings]
        for flag in (flag for flag in flags if flag not in valid_flags):
            name, dot, key = flag[2:].partition(".")
            close_matches = difflib.get_close_matches(name, [name[2:] for name in valid_flags], n=1)
            hint = f" A config key is set as --config.{flag[2:]}=VALUE." if "--config" in valid_flags else ""
            self.error(
                f"Unknown flag {flag}." + (f" Did you mean --{close_matches[0]}{dot}{key}?" if close_matches else hint)
            )


def find_output_paths(argv: Sequence[str]) -> list[str]:
    """Returns the values of the flags in `argv` that name a command's outputs."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument(*_OUTPUT_FLAGS, dest="paths", action="append", nargs="?", default=[])
    return list(filter(None, parser.parse_known_args(argv)[0].paths))


def describe_os_error(error: OSError, output_paths: Sequence[str]) -> str:
    """Returns the message of `error`. For a full disk, names its file or, if it has none, the paths being written."""
    if error.errno not in _DISK_FULL_ERRNOS:
        return str(error)
    candidates = [*output_paths, "redirected output", f"temporary files in {tempfile.tempdir or '$TMPDIR'}"]
    location = error.filename or f"{', '.join(candidates[:-1])} or {candidates[-1]}"
    return f"Cannot write {location}: {error.strerror}. Free disk space, then rerun the command."
