"""Hard example mining: finds the scenes in which a model's sampled plans have the lowest mean PDMS."""

import json
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tqdm
from etils import epath

from latentvla_jax.data.batch import round_up_to_bucket
from latentvla_jax.data.sample import Sample
from latentvla_jax.data.sources import open_samples
from latentvla_jax.inference.planner import Planner
from latentvla_jax.inference.request import Request
from latentvla_jax.training.grpo import MAX_GROUP_SIZE, GRPOConfig, RewardFunction
from latentvla_jax.utils.errors import InputError, add_error_context
from latentvla_jax.utils.files import check_writable, read_json, resolve_path, wrap_parse_errors, write_atomically

_SCENES_PER_BATCH = 4
_SAVE_INTERVAL = 256  # scenes


def compute_mean_pdms(
    planner: Planner, samples: Sequence[Sample], reward_function: RewardFunction, num_plans: int, start: int = 0
) -> Iterator[list[float]]:
    """Yields the mean PDMS of each sample from index `start`, in batches. Plans are seeded by the sample's index."""

    def prepare_request(sample: Sample) -> Request:
        with add_error_context(sample.source_location):
            return planner.prepare_sample(sample)

    for first in range(start, len(samples), _SCENES_PER_BATCH):
        # The last sample is repeated, so that every batch has the same size and compiles once.
        indices = np.arange(first, first + _SCENES_PER_BATCH).clip(max=len(samples) - 1)
        scenes = [samples[index] for index in indices.tolist()]
        max_new_tokens = round_up_to_bucket(planner.method.processor.compute_max_new_tokens(scenes), 128)
        seeds = indices[:, None] * num_plans + np.arange(num_plans)
        groups = planner.sample(list(map(prepare_request, scenes)), seeds, 1.0, max_new_tokens)
        waypoints = [[plan.waypoints for plan in group] for group in groups]
        means = reward_function.compute_rewards(scenes, waypoints)["pdms"].mean(-1)
        yield means[: len(samples) - first].tolist()


def write_hard_scenes(
    model_path: str, data: str, image_root: str, metric_cache: str, output: str, share: float, plans: int
) -> dict[str, Any]:
    """Writes the tokens of the hardest scenes, hardest first, for `data.hard_scenes`.

    Partial scores are saved to `output`.unfinished, from which an interrupted call resumes.
    """
    if not 0 < share <= 1:
        raise InputError(f"--share should be above 0 and at most 1, not {share}.")
    if plans > MAX_GROUP_SIZE:
        raise InputError(f"--plans should be at most {MAX_GROUP_SIZE}, not {plans}.")
    if (target := resolve_path(output)).exists():
        raise InputError(f"--output: {target} already exists. Choose a new path.")
    with add_error_context("--output"):
        check_writable(target.parent)
    samples, reward_function = open_samples(data, image_root), RewardFunction(metric_cache, GRPOConfig(endpoint=0))
    planner = Planner.from_pretrained(model_path, preload=False)
    if planner.method.plan_output != "answer":
        raise InputError(f"--model_path: {planner.method.name} does not plan in text, so it has no plans to sample.")
    tokens = [
        _validate_token(sample, reward_function) for sample in tqdm.tqdm(samples, "Checking", unit="scene", delay=1)
    ]

    model_directory, progress_path = planner.method.backbone.directory, target.with_name(f"{target.name}.unfinished")
    fingerprint = json.dumps(
        [model_directory and model_directory.compute_fingerprint(), samples.digest, reward_function.fingerprint, plans]
    )
    scores = _load_progress(progress_path, fingerprint)
    try:
        with tqdm.tqdm(desc="Planning", total=len(samples), initial=len(scores), unit="scene") as bar:
            for means in compute_mean_pdms(planner, samples, reward_function, plans, start=len(scores)):
                scores += means
                bar.update(len(means))
                if len(scores) % _SAVE_INTERVAL == 0:
                    _save_progress(progress_path, fingerprint, scores)
    finally:
        if scores:
            _save_progress(progress_path, fingerprint, scores)
    if not any(scores):
        progress_path.unlink()
        raise InputError(f"All plans of {model_path} score zero, so it cannot rank scenes. Use a trained model.")
    mean_scores = np.array(scores)
    hardest = np.argsort(mean_scores, kind="stable")[: math.ceil(share * len(mean_scores))]
    write_atomically(target, "".join(f"{tokens[index]}\n" for index in hardest))
    progress_path.unlink()
    return {
        "scenes": len(mean_scores),
        "hard": len(hardest),
        "pdms": mean_scores.mean(),
        "hard_pdms": mean_scores[hardest].mean(),
    }


def _validate_token(sample: Sample, reward_function: RewardFunction) -> str:
    with add_error_context(sample.source_location):
        reward_function.validate_sample(sample)
        if not sample.token.isprintable() or not sample.token.strip():
            raise InputError("The row needs a printable, non-empty `token`.")
    return sample.token


def _load_progress(path: epath.Path, fingerprint: str) -> list[float]:
    if not path.exists():
        return []
    with wrap_parse_errors(path):
        progress = read_json(path)
        if progress["job"] != fingerprint:
            raise InputError(
                "The file has scores of another model, data or --plans. Delete it, or choose a new --output."
            )
        return list(map(float, progress["scores"]))


def _save_progress(path: epath.Path, fingerprint: str, scores: list[float]) -> None:
    write_atomically(path, json.dumps({"job": fingerprint, "scores": scores}))
