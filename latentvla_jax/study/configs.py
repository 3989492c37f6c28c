"""Parses the labeled configs that a study compares."""

import re
import shlex
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ml_collections import ConfigDict

from latentvla_jax.training.config import load_config
from latentvla_jax.utils.errors import InputError, add_error_context

_LABEL_PATTERN = re.compile(r"\w[\w.-]{0,63}", re.ASCII)


class StudyEntry(NamedTuple):
    """One row of the results table. `label` is also the name of its directory."""

    label: str
    config: ConfigDict


def parse_study_entries(specs: Sequence[str], shared_overrides: Mapping[str, str]) -> list[StudyEntry]:
    """Parses specs `[LABEL=]CONFIG[:PRESET] [KEY=VALUE ...]`. A spec's keys take precedence over `shared_overrides`."""
    entries: dict[str, StudyEntry] = {}
    for spec in specs:
        with add_error_context(f"--configs {spec!r}"):
            entry = _parse_entry(spec, shared_overrides)
            if entry.label.lower() in entries:
                raise InputError(f"Two configs have the label {entry.label}. Prefix one with LABEL=.")
        entries[entry.label.lower()] = entry
    return list(entries.values())


def _parse_entry(spec: str, shared_overrides: Mapping[str, str]) -> StudyEntry:
    try:
        labeled_name, *assignments = shlex.split(spec)
        overrides = dict(assignment.removeprefix("--config.").split("=", 1) for assignment in assignments)
    except ValueError as error:
        raise InputError("Expected [LABEL=]CONFIG[:PRESET] [KEY=VALUE ...].") from error
    if "seed" in {*overrides, *shared_overrides}:
        raise InputError("The key seed cannot be overridden in a study. Use --seeds.")
    label, _, name = labeled_name.rpartition("=")
    config = load_config(name, {**shared_overrides, **overrides})
    if not _LABEL_PATTERN.fullmatch(label := label or config.method):
        raise InputError(f"Label {label!r} must be at most 64 letters, digits, dots, dashes and underscores.")
    return StudyEntry(label, config)
