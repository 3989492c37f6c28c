"""`prepare check`: training's data validation, with every frame decoded and cached results ignored."""

import functools
from typing import Any

from ml_collections import ConfigDict

from latentvla_jax.data.row_validation import validate_dataset
from latentvla_jax.training.experiment import (
    apply_input_settings,
    build_experiment,
    build_training_validation_specs,
    make_validation_spec,
)
from latentvla_jax.training.labels import check_stage_labels
from latentvla_jax.utils.errors import InputError


def validate_config_data(config: ConfigDict, strict: bool = False) -> dict[str, Any]:
    """Returns the validation summary of `data.train`, with that of `data.test` under "test"."""
    if not config.data.train:
        raise InputError("Set --config.data.train to a row file, a directory of records or a mixture.")
    experiment = build_experiment(config, validate_data=False)
    method, threads = experiment.method, config.data.threads
    check = functools.partial(validate_dataset, threads=threads, full_validation=True, strict=strict)
    base_spec, *stage_specs = build_training_validation_specs(config, experiment).values()
    summary = check(experiment.train, *base_spec).summary
    for spec in stage_specs:
        check(experiment.train, *spec, full_validation=False)  # The frames have just been decoded.
    check_stage_labels(config, experiment)
    if not experiment.test:
        return summary
    method = apply_input_settings(config, method, summary)
    test_spec = make_validation_spec(method.make_validator())
    return summary | {"test": check(experiment.test, *test_spec, held_out=True).summary}
