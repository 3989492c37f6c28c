"""Runs a study in its working directory and writes its results."""

import json
import logging
from collections.abc import Sequence
from typing import Any

from latentvla_jax.study.configs import StudyEntry
from latentvla_jax.study.report import draw_gradient_norms, draw_trade_off, format_markdown_table, summarize_seeds
from latentvla_jax.study.runs import run_entries
from latentvla_jax.training.workdir import is_run_directory
from latentvla_jax.utils.errors import InputError, add_error_context
from latentvla_jax.utils.files import check_writable, resolve_path, wrap_write_errors, write_atomically
from latentvla_jax.utils.runtime import initialize_backend

log = logging.getLogger(__name__)

_STUDY_FILE, _TABLE_FILE = "study.json", "table.md"
_TRADE_OFF_FILE, _GRADIENT_NORMS_FILE = "trade_off.png", "gradient_norms.png"


def run_study(entries: Sequence[StudyEntry], seeds: Sequence[int], workdir: str, steps: int = 0) -> dict[str, Any]:
    """Starts or resumes the study, writes its table and charts, and returns the content of `study.json`.

    Args:
        steps: the total number of steps of every run; 0 keeps the stage lengths of each config.
    """
    directory = resolve_path(workdir)
    if len(set(seeds)) < len(seeds) or not all(0 <= seed < 2**31 for seed in seeds):
        raise InputError(f"--seeds must be distinct integers from 0 to {2**31 - 1}, not {list(seeds)}.")
    for name in (_TABLE_FILE, _TRADE_OFF_FILE, _GRADIENT_NORMS_FILE):
        if (directory / name).exists() and not (directory / _STUDY_FILE).exists():
            raise InputError(f"{directory} is not a study's directory, but contains {name}. Pass another --workdir.")
    if is_run_directory(directory):
        raise InputError(f"{directory} is a single run's directory. Pass another --workdir.")
    with add_error_context("--workdir"):
        check_writable(directory)
    initialize_backend(log_devices=False)  # Each run logs them.
    with wrap_write_errors(directory):
        results = run_entries(entries, seeds, steps, directory)
    rows = {label: summarize_seeds(seed_results) for label, seed_results in results.items()}
    record = {"format_version": 1, "seeds": list(seeds), "configs": rows}
    write_atomically(directory / _STUDY_FILE, json.dumps(record, indent=2) + "\n")
    table = format_markdown_table(rows)
    write_atomically(directory / _TABLE_FILE, table)
    draw_trade_off(directory / _TRADE_OFF_FILE, rows)
    method_names = {entry.label: entry.config.method for entry in entries}
    draw_gradient_norms(directory / _GRADIENT_NORMS_FILE, results, method_names)
    log.info("Means with 95%% intervals over seeds and scenes. The charts are in %s\n%s", directory, table)
    return record
