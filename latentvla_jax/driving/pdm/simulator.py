"""The LQR tracker and kinematic bicycle model that convert a plan into the states to score."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from latentvla_jax.driving.pdm.chunking import map_in_chunks
from latentvla_jax.driving.pdm.scene import DT, STEPS, compute_time_offsets_us, unwrap_headings
from latentvla_jax.driving.scene import PLAN_STEPS, STEP_SECONDS

ROLLOUT_CHUNK_SIZE = 128  # Rollouts in one kernel call.
_WHEELBASE = 3.089
_LQR_HORIZON = 10
_STOPPING_SPEED = 0.2


class Rollouts(NamedTuple):
    """The states of the rear axle. `frames` is [N, 4, STEPS] of (x, y, cos, sin); the other fields are [N, STEPS]."""

    frames: Any
    heading: Any
    speed: Any
    ax: Any
    ay: Any
    yaw_rate: Any
    yaw_acceleration: Any


def interpolate_plans(plans: np.ndarray, times_us: np.ndarray) -> np.ndarray:
    """Returns the poses [N, STEPS, 3] of `plans` [N, 8, 3] that start at `times_us` [N]."""
    knots = unwrap_headings(np.pad(plans, ((0, 0), (1, 0), (0, 0))))
    knot_times = np.pad(
        compute_time_offsets_us(times_us, STEP_SECONDS * np.arange(1, PLAN_STEPS + 1)), ((0, 0), (1, 0))
    )
    times = np.clip(compute_time_offsets_us(times_us, DT * np.arange(STEPS)), 0, knot_times[:, -1:])
    knot_index = (knot_times[:, None, 1:-1] <= times[..., None]).sum(axis=-1)
    plan_index = np.arange(len(plans))[:, None]
    fraction = (times - knot_times[plan_index, knot_index]) / np.diff(knot_times)[plan_index, knot_index]
    return knots[plan_index, knot_index] + fraction[..., None] * np.diff(knots, axis=1)[plan_index, knot_index]


def simulate_tracking(poses: np.ndarray, motions: np.ndarray) -> Rollouts:
    """Simulates tracking `poses` [N, STEPS, 3] from the origin, with initial `motions` [N, 4] of (vx, vy, ax, ay)."""
    return map_in_chunks(_simulate_chunk, ROLLOUT_CHUNK_SIZE, poses, motions)


def _wrap_angle(angle: jax.Array) -> jax.Array:
    return angle - 2 * np.pi * jnp.round(angle / (2 * np.pi))


def _make_speed_filter() -> np.ndarray:
    """Returns the least-squares matrix [40, 40] that maps step distances to speeds."""
    integral = np.tril(np.full((STEPS - 1, STEPS - 1), DT))
    integral[:, 0] = 1.0
    # The official jerk penalty in fact penalizes the accelerations in all rows except the last. This reproduces it.
    penalty = np.eye(STEPS - 1)
    penalty[0, 0], penalty[-2, -1], penalty[-1, -2] = 0.0, -1.0, -1.0
    design = DT * integral
    return integral @ np.linalg.solve(design.T @ design + 1e-4 * penalty, design.T)


def _fit_curvatures(speeds: jax.Array, heading_deltas: jax.Array) -> jax.Array:
    """Returns smoothness-regularized curvatures [40, N] that fit `heading_deltas` at `speeds`.

    The official least-squares problem is tridiagonal in the curvatures, so two sweeps replace its pseudo-inverse.
    """
    stiffness = 0.01 / DT**2

    def sweep_forward(carry: tuple, step: tuple) -> tuple:
        weight, evidence = carry[0] + step[0], carry[1] + step[1]
        retention = stiffness / (stiffness + weight)
        return (retention * weight, retention * evidence), (weight, evidence)

    def sweep_backward(next_curvature: jax.Array, step: tuple) -> tuple:
        curvature = (step[1] + stiffness * next_curvature) / (step[0] + stiffness)
        return curvature, curvature

    prior = jnp.full_like(speeds[0], 1e-10), jnp.zeros_like(speeds[0])
    forward_result: Any = jax.lax.scan(sweep_forward, prior, ((DT * speeds) ** 2, DT * speeds * heading_deltas))
    weights, evidence = forward_result[1]
    return jax.lax.scan(sweep_backward, evidence[-1] / weights[-1], (weights, evidence), reverse=True)[1]


def _compute_steering_rate(
    errors: tuple, speed: jax.Array, acceleration: jax.Array, curvatures: jax.Array
) -> jax.Array:
    """Returns the constant steering rate that minimizes the (lateral, heading, steering) `errors` at the horizon."""
    lateral, heading, steering = errors
    lateral_gain = heading_gain = jnp.zeros_like(speed)  # The derivative of each error with respect to the rate.
    for step in range(_LQR_HORIZON):
        step_distance = (speed + step * DT * acceleration) * DT
        lateral, lateral_gain = lateral + step_distance * heading, lateral_gain + step_distance * heading_gain
        heading += step_distance * (steering / _WHEELBASE - curvatures[step])
        heading_gain += step_distance * step * DT / _WHEELBASE
    gradient = lateral_gain * lateral + 10 * heading_gain * _wrap_angle(heading)
    return -gradient / (lateral_gain**2 + 10 * heading_gain**2 + 1)


def _step_bicycle_model(state: tuple, target: tuple) -> tuple[tuple, tuple]:
    x, y, heading, speed, ax, steering = state
    (plan_x, plan_y, plan_heading), (plan_cos, plan_sin), plan_speed, curvatures = target
    is_stopping = (speed <= _STOPPING_SPEED) & (plan_speed <= _STOPPING_SPEED)
    command = jnp.where(is_stopping, 0.5, 10 / 11) * (plan_speed - speed)
    errors = (y - plan_y) * plan_cos - (x - plan_x) * plan_sin, _wrap_angle(heading - plan_heading), steering
    rate = jnp.where(is_stopping, 0.0, _compute_steering_rate(errors, speed, command, curvatures))
    ax += (command - ax) * DT / (DT + 0.2)  # Both commands act through a first-order lag.
    state = (
        x + speed * jnp.cos(heading) * DT,
        y + speed * jnp.sin(heading) * DT,
        heading + speed * jnp.tan(steering) / _WHEELBASE * DT,
        speed + ax * DT,
        ax,
        jnp.clip(steering + rate * DT / (DT + 0.05) * DT, -np.pi / 3, np.pi / 3),
    )
    return state, state


@jax.jit
def _simulate_chunk(poses: jax.Array, motions: jax.Array) -> Rollouts:
    plan = poses.transpose(1, 2, 0)  # [STEPS, 3, N]
    dx, dy, heading_deltas = jnp.diff(plan, axis=0).swapaxes(0, 1)
    directions = jnp.stack([jnp.cos(plan[:-1, 2]), jnp.sin(plan[:-1, 2])], axis=1)
    speeds = _make_speed_filter() @ (dx * directions[:, 0] + dy * directions[:, 1])
    curvatures = _fit_curvatures(speeds, _wrap_angle(heading_deltas))
    horizon_indices = np.minimum(np.arange(STEPS - 1)[:, None] + np.arange(_LQR_HORIZON + 1), STEPS - 2)
    targets = plan[:-1], directions, speeds[horizon_indices[:, -1]], curvatures[horizon_indices[:, :-1]]

    vx, vy, initial_ax, initial_ay = motions.T
    zero = jnp.zeros_like(vx)
    initial_state = zero, zero, zero, vx, initial_ax, zero
    next_states = jax.lax.scan(_step_bicycle_model, initial_state, targets)[1]
    x, y, heading, speed, ax, steering = (
        jnp.vstack(values).T for values in zip(initial_state, next_states, strict=True)
    )
    yaw_rate = speed * jnp.tan(steering) / _WHEELBASE
    return Rollouts(
        frames=jnp.stack([x, y, jnp.cos(heading), jnp.sin(heading)], axis=1),
        heading=heading,
        speed=jnp.abs(speed).at[:, 0].set(jnp.hypot(vx, vy)),
        ax=ax,
        ay=jnp.zeros_like(ax).at[:, 0].set(initial_ay),
        yaw_rate=yaw_rate,
        yaw_acceleration=jnp.diff(yaw_rate, prepend=0.0) / DT,
    )
