import numpy as np
import pytest

from latentvla_jax.driving.scene import EgoState, compute_waypoint_distances, plan_constant_velocity


def test_constant_velocity_plan_starts_one_step_ahead():
    np.testing.assert_allclose(plan_constant_velocity(EgoState((4.0, 1.0)), steps=2), [[2, 0.5, 0], [4, 1, 0]])


def test_waypoint_distances_ignore_headings():
    np.testing.assert_allclose(
        compute_waypoint_distances(np.array([[[3, 4, 9], [0, 1, 9]]]), np.zeros((1, 2, 3))), [[5, 1]]
    )


def test_waypoint_distances_reject_length_mismatch():
    with pytest.raises(ValueError, match="1 waypoints"):
        compute_waypoint_distances(np.zeros((1, 3)), np.zeros((8, 3)))
