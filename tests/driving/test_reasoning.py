import numpy as np
import pytest

from latentvla_jax.driving.reasoning import describe, meta_action
from latentvla_jax.driving.scene import EgoState, Lane, Scene, Track, TrafficLight

STRAIGHT_LANE = Lane(np.array([[-20.0, 0.0], [80.0, 0.0]]), 4.0)


def make_test_scene(
    final_speed=5.0, final_y=0.0, heading=0.0, command="MOVE FORWARD", route=STRAIGHT_LANE, **annotations
):
    x = 0.5 * np.linspace(5.0, final_speed, 8).cumsum()
    future = np.column_stack([x, np.linspace(0, final_y, 8), np.linspace(0, heading, 8)])
    return Scene(EgoState((5.0, 0.0), command=command), future, route=route, **annotations)


def make_car(x, y, speed=0.0):
    return Track(0, "car", (4.0, 2.0, 1.5), np.array([0.0, 1.0]), np.array([[x, y, 0], [x + speed, y, 0]]))


def make_light(state, x):
    return TrafficLight(state, np.zeros(7), np.array([[x, -2.0], [x, 2.0]]))


@pytest.mark.parametrize(
    ("motion", "action"),
    [
        ({}, "maintain speed and keep lane"),
        ({"final_speed": 8.0, "heading": 1.0}, "accelerate and keep lane"),
        ({"final_speed": 0.0, "command": "TURN LEFT"}, "stop and keep lane"),
        ({"final_speed": 2.0, "heading": -1.0, "command": "TURN RIGHT"}, "decelerate and turn right"),
        ({"final_y": 3.5}, "maintain speed and change to the left lane"),
    ],
)
def test_meta_action_describes_future(motion, action):
    assert meta_action(make_test_scene(**motion)) == action


def test_describe_selects_nearest_object_in_lane():
    tracks = make_car(-8, 0), make_car(6, 4), make_car(30, 0), make_car(14.2, 0.5, speed=3)
    assert describe(make_test_scene(tracks=tracks)) == (
        "The road runs straight ahead. There is a moving car 14 m ahead. "
        "So the ego should maintain speed and keep lane."
    )


@pytest.mark.parametrize(("state", "expected"), [("red", "red light 10 m"), ("green", "stopped car 20 m")])
def test_describe_prefers_light_over_farther_car_only_if_red(state, expected):
    assert expected in describe(make_test_scene(tracks=(make_car(20, 0),), lights=(make_light(state, 10),)))


def test_describe_measures_distance_along_curved_route():
    curved_lane = Lane(np.array([[-20.0, 0.0], [10.0, 0.0], [40.0, -40.0]]), 4.0)
    text = describe(make_test_scene(route=curved_lane, tracks=(make_car(18, 0), make_car(19, -12))))
    assert text.startswith("The road curves to the right. There is a stopped car 25 m ahead.")


def test_describe_omits_road_without_route():
    assert describe(make_test_scene(route=None)).startswith("There is nothing in the lane ahead. So")


def test_describe_uses_future_path_without_route():
    text = describe(make_test_scene(route=None, final_y=14.0, heading=0.6, tracks=(make_car(10, -1), make_car(16, 11))))
    assert text.startswith("There is a stopped car 20 m ahead.")


@pytest.mark.parametrize(
    ("edges", "sentence"),
    [
        ([[[-9, -2], [9, -2]], [[9, 3], [-9, 3]]], "The road's edge is 0.9 m to the right."),
        ([[[0, 6], [8.098, 0]]], "The road's edge is 1.9 m to the left."),
        ([[[-9, 5], [9, 5]], [[6, -9], [6, 9]]], "No road edge is near."),
    ],
)
def test_describe_reports_nearest_lateral_edge(edges, sentence):
    assert f"straight ahead. {sentence} There is" in describe(make_test_scene(edges=tuple(np.array(edges, float))))
