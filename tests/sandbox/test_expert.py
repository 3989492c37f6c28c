import numpy as np

from latentvla_jax.sandbox.world import Obstacle, RoadPath, compute_max_initial_speed, plan_expert_trajectory


def test_slower_lead_vehicle_shortens_plan():
    distances = [plan_expert_trajectory(RoadPath(), 6.0, Obstacle(15.0, speed))[-1, 0] for speed in (0.0, 3.0, 6.0)]
    assert np.diff([*distances, plan_expert_trajectory(RoadPath(), 6.0)[-1, 0]]).min() > 2


def test_expert_slows_down_and_follows_tight_curve():
    plan = plan_expert_trajectory(RoadPath(1 / 20, -10.0, 50.0), 8.0)
    np.testing.assert_allclose(np.hypot(plan[:, 0], plan[:, 1] - 20), 20)
    assert 20 * plan[-1, 2] < 8.0 * 4 < plan_expert_trajectory(RoadPath(), 8.0)[-1, 0]


def test_expert_stops_before_obstacle_from_max_initial_speed():
    for gap in np.linspace(1.5, 25.0, 50):
        stop_line = Obstacle(gap)
        distance = plan_expert_trajectory(RoadPath(), compute_max_initial_speed(RoadPath(), stop_line), stop_line)[
            -1, 0
        ]
        assert distance < gap - 0.5


def test_plan_is_continuous_in_obstacle_gap():
    plans = [plan_expert_trajectory(RoadPath(), 5.0, Obstacle(gap)) for gap in np.arange(9.0, 20.0, 0.1)]
    assert np.abs(np.diff(plans, axis=0)).max() < 0.15
