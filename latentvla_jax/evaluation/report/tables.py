"""The per-example scores of plans, as a CSV file."""

import numpy as np
from etils import epath

from latentvla_jax.evaluation.report.writers import write_csv
from latentvla_jax.evaluation.scores import ScoredResults


def write_plan_table(path: epath.Path, scored: ScoredResults) -> None:
    """Writes one row per model and example."""
    names = (name for model in scored.models for name, values in model.columns.items() if not np.isnan(values).all())
    metrics = list(dict.fromkeys(names))
    rows = []
    for model in scored.models:
        for index, (example, prediction) in enumerate(zip(scored.examples, model.predictions, strict=True)):
            images = example.identity.images or prediction.identity.images
            identifiers = example.name, example.identity.token, images[-1] if images else ""
            values = [float(model.columns[name][index]) if name in model.columns else np.nan for name in metrics]
            texts = prediction.failure, prediction.text, prediction.reasoning
            rows.append((*identifiers, model.name, int(prediction.plan is None), *values, *texts))
    write_csv(path, [*metrics, "failure", "output_text", "reasoning"], rows)
