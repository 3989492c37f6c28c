"""GRPO (arXiv 2402.03300): the PDMS, format and endpoint rewards, and the objective over groups of completions."""

import dataclasses
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from latentvla_jax.data.metric_cache import MetricCaches
from latentvla_jax.data.sample import Sample
from latentvla_jax.driving import pdm
from latentvla_jax.driving.scene import PLAN_STEPS, get_plan_error
from latentvla_jax.evaluation.options import PROTOCOLS
from latentvla_jax.inference.generation import MAX_DRAFT_NODES
from latentvla_jax.inference.outputs import MAX_GENERATED_TOKENS
from latentvla_jax.layers.linear import Params
from latentvla_jax.methods.base import Losses, Method
from latentvla_jax.methods.model_inputs import Batch, ModelInputs
from latentvla_jax.models.decoder import compute_token_log_probs
from latentvla_jax.tokenization.prompts import detect_prompt_format
from latentvla_jax.tokenization.trajectory import parse_waypoints
from latentvla_jax.utils.cache import compute_digest
from latentvla_jax.utils.errors import InputError

GRPO_LOSSES = ("policy", "kl")
MAX_GROUP_SIZE = 256
_SCORER_VERSION = "v1.1"
_DEFAULT_ENDPOINT_TIERS = (2, 4, 6, 10, 15)  # In meters.

PlanGroups = Sequence[Sequence[np.ndarray | None]]
"""The sampled plans of each scene. None represents an answer that is not a trajectory."""


@dataclasses.dataclass(frozen=True)
class GRPOConfig:
    """The `grpo` keys of a stage's config.

    Attributes:
        group: the number of plans sampled for each scene.
        clip: each token's probability ratio is clipped to [1 - clip, 1 + clip].
        max_new_tokens: truncates answers; 0 for 1.25 times the longest of a selection of ground-truth answers.
        draft_nodes: as in `Planner`; 0 selects it by device.
        pdms, format, endpoint: the weights of the rewards.
        endpoint_tiers: error thresholds in the answers' units. Each one reached costs an equal fraction of the reward.
    """

    group: int = 8
    temperature: float = 1.0
    clip: float = 0.2
    max_new_tokens: int = 0
    draft_nodes: int = 0
    pdms: float = 1.0
    format: float = 1.0
    endpoint: float = 1.0
    endpoint_tiers: Sequence[int] = _DEFAULT_ENDPOINT_TIERS

    def __post_init__(self) -> None:
        if not 2 <= self.group <= MAX_GROUP_SIZE:
            raise InputError(
                f"group must be between 2 and {MAX_GROUP_SIZE}, because plans are compared, not {self.group}."
            )
        for name, maximum in (("draft_nodes", MAX_DRAFT_NODES), ("max_new_tokens", MAX_GENERATED_TOKENS)):
            if getattr(self, name) > maximum:
                raise InputError(f"{name} must be at most {maximum:,}, not {getattr(self, name)}.")
        if not self.endpoint_tiers:
            raise InputError("endpoint_tiers is empty. To disable the endpoint reward, set endpoint to 0.")
        if not self.weights:
            raise InputError("pdms, format and endpoint are all 0. At least one reward needs a positive weight.")

    @property
    def weights(self) -> dict[str, float]:
        """The nonzero reward weights, by name."""
        return {name: getattr(self, name) for name in ("pdms", "format", "endpoint") if getattr(self, name)}


class RewardFunction:
    """The reward function. It reads scenes from the `metric_cache` directory, or else from the samples' annotations."""

    def __init__(self, metric_cache: str, config: GRPOConfig) -> None:
        self._config = config
        self._caches = MetricCaches(metric_cache) if metric_cache and config.pdms else None
        if self._caches:
            pdm.find_version(_SCORER_VERSION).check_source(self._caches.load(self._caches.tokens[0]).source)

    @property
    def source(self) -> str:
        """The source of the scenes, as run records store it. Empty if the PDMS reward is disabled."""
        if not self._config.pdms:
            return ""
        return "metric caches" if self._caches else "annotations"

    @property
    def fingerprint(self) -> str:
        """A cache key that changes whenever the results of `validate_sample` could."""
        return compute_digest(repr((self._config, self._caches and self._caches.tokens)))

    def validate_sample(self, sample: Sample) -> np.ndarray:
        """Returns the ground-truth waypoints of `sample`. Raises InputError if its rewards cannot be computed."""
        config, prompt_format = self._config, detect_prompt_format(sample.prompt)
        if sample.task or (ground_truth := parse_waypoints(sample.answer)) is None:
            raise InputError("Rewards need a row whose answer is a trajectory.")
        is_in_image = (
            prompt_format and prompt_format.name in PROTOCOLS and PROTOCOLS[prompt_format.name].in_image_coordinates
        )
        if is_in_image and config.endpoint and tuple(config.endpoint_tiers) == _DEFAULT_ENDPOINT_TIERS:
            raise InputError("The answer is in image points, but the default grpo.endpoint_tiers are meters. Set them.")
        if not config.pdms:
            return ground_truth
        if ground_truth.shape != (PLAN_STEPS, 3):
            raise InputError(f"PDMS needs 8 x 3 waypoints, not {ground_truth.shape}. For GRPO, set grpo.pdms to 0.")
        if self._caches:
            if not sample.token:
                raise InputError("The row has no `token`, which identifies its metric cache.")
            self._caches.get_path(sample.token)
        elif not (sample.scene and sample.scene.route and sample.scene.drivable):
            raise InputError("PDMS needs NAVSIM's metric caches for this row: data.metric_cache, or --metric_cache.")
        return ground_truth

    def compute_rewards(self, samples: Sequence[Sample], groups: PlanGroups) -> dict[str, np.ndarray]:
        """Returns each reward as an array [scenes, plans]. All are 0 for a plan that is not a valid trajectory."""
        plans, endpoint_errors = [], []
        for sample, group in zip(samples, groups, strict=True):
            ground_truth = self.validate_sample(sample)
            invalid_plan = np.full(ground_truth.shape, np.nan)
            waypoints = np.array([invalid_plan if get_plan_error(plan, ground_truth.shape) else plan for plan in group])
            plans.append(waypoints)
            endpoint_errors.append(np.abs(waypoints[:, -1, :2] - ground_truth[-1, :2]).sum(-1))
        errors = np.array(endpoint_errors)
        rewards = {
            "format": np.isfinite(errors) * 1.0,
            "endpoint": (errors[..., None] < np.asarray(self._config.endpoint_tiers)).mean(-1),
        }
        if self._config.pdms:
            scenes = [self._load_scene(sample) for sample in samples]
            rewards["pdms"] = pdm.score(scenes, np.stack(plans), _SCORER_VERSION)["score"]
        return rewards

    def _load_scene(self, sample: Sample) -> pdm.ScoringScene:
        if self._caches:
            return self._caches.load(sample.token)
        assert sample.scene
        return pdm.from_scene(sample.scene)


def get_reward_names(config: GRPOConfig) -> list[str]:
    """Returns the batch keys of the total reward and of each weighted term, which are also their metric names."""
    return ["reward", *(f"reward_{name}" for name in config.weights)]


def compute_advantages(rewards: np.ndarray) -> np.ndarray:
    """Standardizes `rewards` [scenes, group] within each group."""
    return (rewards - rewards.mean(-1, keepdims=True)) / (rewards.std(-1, ddof=1, keepdims=True) + 1e-4)


def compute_completion_log_probs(method: Method, params: Params, inputs: ModelInputs, temperature: float) -> jax.Array:
    """Returns [scenes, group, tokens]. Latents have no probability, but receive gradients through the KV cache."""
    completion_ids = inputs.extras["completion_ids"]
    state, _ = method.prefill(params, inputs, method.encode_images(params, inputs.images))

    def compute_hidden_states(x: jax.Array) -> jax.Array:
        hidden = method.run_decoder_with_cache(params, state, x).hidden
        return jnp.concatenate([state.hidden[:, None], hidden[:, :-1]], axis=1)

    hidden = jax.vmap(compute_hidden_states, 1, 1)(method.bind_component("decoder", params).embed(completion_ids))
    flat_hidden = hidden.reshape(inputs.batch_size, -1, hidden.shape[-1])
    flat_ids = completion_ids.reshape(inputs.batch_size, -1)
    log_probs = compute_token_log_probs(method.decoder, params["decoder"], flat_hidden, flat_ids, temperature)
    return log_probs.reshape(completion_ids.shape)


def compute_grpo_objective(
    log_probs: jax.Array, reference_log_probs: jax.Array, rollouts: Batch, clip: float
) -> Losses:
    """Each term is a mean over a completion's tokens, then over completions. "clipped" is the fraction of tokens."""
    lengths, advantages = rollouts["completion_lengths"], rollouts["advantages"][..., None]
    completion_mask = jnp.arange(log_probs.shape[-1]) < lengths[..., None]
    # The mask is applied before the exponentials, which could overflow on padding.
    ratio = jnp.exp(jnp.where(completion_mask, log_probs - rollouts["old_log_probs"], 0))
    log_ratio = jnp.where(completion_mask, reference_log_probs - log_probs, 0)
    unclipped, clipped = ratio * advantages, jnp.clip(ratio, 1 - clip, 1 + clip) * advantages
    terms: Mapping[str, jax.Array] = {
        "policy": -jnp.where(clipped < unclipped, clipped, unclipped),
        "kl": jnp.expm1(log_ratio) - log_ratio,
        "clipped": clipped < unclipped,
    }
    completion_count = jnp.asarray(lengths.size)
    return {
        name: (((term * completion_mask).sum(-1) / lengths).sum(), completion_count) for name, term in terms.items()
    }


def compute_grpo_losses(
    method: Method, params: Params, reference_params: Params, inputs: ModelInputs, config: GRPOConfig
) -> Losses:
    """Returns the terms of `compute_grpo_objective`, and the mean rewards as metrics."""
    log_probs = compute_completion_log_probs(method, params, inputs, config.temperature)
    reference_log_probs = compute_completion_log_probs(method, reference_params, inputs, config.temperature)
    rollouts = inputs.extras
    rewards = {name: (rollouts[name].sum(), jnp.asarray(rollouts[name].size)) for name in get_reward_names(config)}
    return (
        compute_grpo_objective(log_probs, jax.lax.stop_gradient(reference_log_probs), rollouts, config.clip) | rewards
    )
