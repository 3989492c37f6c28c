"""A study's results table and charts."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from etils import epath
from matplotlib.figure import Figure
from scipy import stats

from latentvla_jax.study.runs import RunResult
from latentvla_jax.utils.files import wrap_write_errors

_MAX_PANEL_COLUMNS = 3
# The heading, scale factor and number of decimals of each column.
TABLE_COLUMNS = {
    "pdms": ("PDMS", 100, 1),
    "ade": ("ADE", 1, 2),
    "fde": ("FDE", 1, 2),
    "meta_action": ("Meta-action, %", 100, 1),
    "latency_ms": ("Latency, ms", 1, 1),
}


def compute_mean_and_margin(values: np.ndarray) -> dict[str, Any]:
    """Returns the mean of `values` [seeds, scenes] and the half-width of its 95% interval.

    Seeds and scenes are both random samples. The Student's t margins of their means are added in quadrature.
    """
    values = values[:, ~np.isnan(values).any(0)]
    margins = [
        stats.t.ppf(0.975, len(means) - 1) * stats.sem(means)
        for means in (values.mean(1), values.mean(0))
        if len(means) > 1
    ]
    return {"mean": float(values.mean()), "margin": float(np.linalg.norm(margins)), "seeds": values.mean(1).tolist()}


def summarize_seeds(results: Sequence[RunResult]) -> dict[str, Any]:
    """Returns the table row of one config, given the result of each seed."""
    names = [name for name in TABLE_COLUMNS if all(np.isfinite(r.columns.get(name, np.nan)).any() for r in results)]
    first_result = results[0]
    return {name: compute_mean_and_margin(np.stack([result.columns[name] for result in results])) for name in names} | {
        "steps": first_result.metrics[-1]["step"],
        "parsed": float(np.mean([result.scores["parsed"] for result in results])),
        "ade_constant_velocity": first_result.scores.get("ade_constant_velocity"),
        "pdms_reference": first_result.scores.get("reference"),
        "first_grad_norm": _average_initial_grad_norms(results),
    }


def _average_initial_grad_norms(results: Sequence[RunResult]) -> dict[str, float]:
    """Returns the mean over seeds of the unclipped gradient norm at the first step of each stage."""
    norms: dict[str, list[float]] = {}
    for result in results:
        for stage, rows in itertools.groupby(result.metrics, lambda row: row["stage"]):
            if (norm := next(rows)["grad_norm"]) is not None:
                norms.setdefault(stage, []).append(norm)
    return {stage: float(np.mean(values)) for stage, values in norms.items()}


def format_markdown_table(rows: Mapping[str, Mapping[str, Any]]) -> str:
    names = [name for name in TABLE_COLUMNS if any(name in row for row in rows.values())]

    def format_cell(row: Mapping[str, Any], name: str) -> str:
        _, scale, decimals = TABLE_COLUMNS[name]
        return " ± ".join(f"{row[name][key] * scale:.{decimals}f}" for key in ("mean", "margin")) if name in row else ""

    lines = [["Config", *(TABLE_COLUMNS[name][0] for name in names), "Parsed, %"], ["---"] * (len(names) + 2)]
    lines += [
        [f"`{label}`", *(format_cell(row, name) for name in names), f"{100 * row['parsed']:.1f}"]
        for label, row in rows.items()
    ]
    references = sorted({row["pdms_reference"] for row in rows.values()} - {None})
    notes = (f"\nPDMS is approximate: its reference is {reference}.\n" for reference in references)
    return "".join([*(f"| {' | '.join(line)} |\n" for line in lines), *notes])


def draw_trade_off(path: epath.Path, rows: Mapping[str, Mapping[str, Any]]) -> None:
    """Plots accuracy against latency, with the confidence intervals of the table."""
    names = [name for name in ("pdms", "ade") if all(name in row for row in rows.values())]
    figure = Figure(figsize=(4.8 * len(names) + 1.6, 3.8), layout="constrained")
    for axes, name in zip(figure.subplots(1, len(names), squeeze=False)[0], names, strict=True):
        heading, scale, _ = TABLE_COLUMNS[name]
        for row in rows.values():
            x, y = row["latency_ms"], row[name]
            axes.errorbar(
                x["mean"], y["mean"] * scale, y["margin"] * scale, x["margin"], "o", elinewidth=0.8, capsize=2
            )
        axes.set(
            xlabel="Latency of a plan, ms", ylabel=f"{heading} ({'higher' if name == 'pdms' else 'lower'} is better)"
        )
        axes.grid(alpha=0.3)
    figure.legend(axes.containers, rows, loc="outside right center", frameon=False)
    _save_figure(figure, path)


def draw_gradient_norms(
    path: epath.Path, results: Mapping[str, Sequence[RunResult]], method_names: Mapping[str, str]
) -> None:
    """Plots one panel per method, with one line per run and a marker at the first step of each stage."""
    panels = list(dict.fromkeys(method_names.values()))
    column_count = min(len(panels), _MAX_PANEL_COLUMNS)
    row_count = -(-len(panels) // column_count)
    figure = Figure(figsize=(3.8 * column_count + 0.4, 2.6 * row_count + 0.4), layout="constrained")
    grid = figure.subplots(row_count, column_count, sharey=True, squeeze=False).ravel()
    for color_index, (label, runs) in enumerate(results.items()):
        axes = grid[panels.index(method_names[label])]
        for seed_index, rows in enumerate(run.metrics for run in runs):
            steps, norms = np.array([(row["step"], row["grad_norm"]) for row in rows], float).T
            stage_starts = [i for i, row in enumerate(rows) if not i or row["stage"] != rows[i - 1]["stage"]]
            style = {"color": f"C{color_index}", "linewidth": 0.8, "markevery": stage_starts, "markersize": 4}
            axes.semilogy(steps, norms, "o-", label=None if seed_index else label, **style)
        axes.legend(frameon=False)
        axes.grid(True, alpha=0.3)
    for axes in grid[len(panels) :]:
        axes.remove()
    figure.supxlabel("Step (a dot marks the first of a stage)")
    figure.supylabel("Gradient norm, before clipping")
    _save_figure(figure, path)


def _save_figure(figure: Figure, path: epath.Path) -> None:
    with wrap_write_errors(path), path.open("wb") as file:
        figure.savefig(file, format="png", dpi=90)
