import jax
import jax.numpy as jnp
import numpy as np
import optax

from latentvla_jax.training.optimizer import make_optimizer
from latentvla_jax.training.stages import Stage
from tests.fixtures.tiny_models import load_smoke_config


def test_optimizer_matches_optax_clipped_adamw_updates_and_state():
    rng, schedule, optimizer_config = (
        np.random.default_rng(0),
        optax.linear_schedule(0.1, 0.01, 6),
        load_smoke_config().optimizer,
    )
    params = {
        "a/weight": jnp.asarray(rng.normal(size=(3, 4))),
        "a/bias": jnp.ones(3),
        "b/weight": jnp.ones((2, 2)),
    }
    optimizer = make_optimizer(
        Stage("s", range(6), 1, frozenset({"a/weight", "a/bias"}), {}, schedule), optimizer_config
    )
    adamw = optax.adamw(schedule, 0.9, 0.95, weight_decay=0.05, mask=lambda tree: {k: "weight" in k for k in tree})
    reference_optimizer = optax.multi_transform(
        {"train": optax.chain(optax.clip_by_global_norm(1.0), adamw), "frozen": optax.set_to_zero()},
        {path: "train" if path[0] == "a" else "frozen" for path in params},
    )
    state, expected_state = optimizer.init(params), reference_optimizer.init(params)
    for gradient_scale in (10, 0.01, 0, 3, 0.1):
        grads = {path: jnp.asarray(rng.normal(0, gradient_scale, leaf.shape)) for path, leaf in params.items()}
        updates, state = optimizer.update(grads, state, params, seed=jnp.uint32(0), finite=True)
        expected, expected_state = reference_optimizer.update(grads, expected_state, params)
        jax.tree.map(lambda *x: np.testing.assert_allclose(*x, rtol=1e-5), (updates, state), (expected, expected_state))
