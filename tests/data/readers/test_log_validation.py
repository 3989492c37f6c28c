import json
import math

import numpy as np
import pytest

from latentvla_jax.data.readers.log import Frame, LogSamples
from latentvla_jax.tokenization.prompts import parse_ego_state
from latentvla_jax.tokenization.trajectory import parse_waypoints
from latentvla_jax.utils.errors import InputError

COURSES = np.radians(np.arange(10, 360, 25))


def make_poses(course=1.0, speed=10.0, yaw_rate=0.0, count=16):
    """Returns poses [count, 3] on an arc that starts in the direction `course`."""
    headings = course + yaw_rate * np.arange(count) / 2
    points = np.cumsum(speed / 2 * np.exp(1j * (headings - yaw_rate / 4))) + (30 + 40j)
    return np.column_stack([points.real, points.imag, headings])


def make_samples(poses, velocity=None, **options):
    frames = [Frame(f"t{i}", i / 2, pose, {"front": "a.jpg"}, velocity=velocity) for i, pose in enumerate(poses)]
    return LogSamples("drive", frames, **options)


@pytest.mark.parametrize("split_at_jumps", [False, True])
@pytest.mark.parametrize("speed", [3.0, 20.0])
@pytest.mark.parametrize(
    ("convert", "message"),
    [
        (np.degrees, "probably in degrees:"),
        (lambda x: (90 - np.degrees(x)) % 360, "compass heading in degrees"),
        (lambda x: math.pi / 2 - x, "compass heading in radians"),
        (np.negative, "radians clockwise"),
    ],
)
def test_log_samples_identify_heading_convention(convert, message, speed, split_at_jumps):
    for course in COURSES:
        poses = make_poses(course, speed, yaw_rate=0.15)
        poses[:, 2] = convert(poses[:, 2])
        with pytest.raises(InputError, match=f"log drive: `heading` .*{message}"):
            make_samples(poses, split_at_jumps=split_at_jumps)


@pytest.mark.parametrize(
    ("poses", "message"),
    [
        (make_poses() * (1e-5, 1e-5, 1) + (-122.4, 37.8, 0), "longitude and latitude"),
        (make_poses(speed=2.0) * (1e-5, 1e-5, 1) + (1.3, 103.8, 0), "longitude and latitude"),
        (make_poses() * (1000, 1000, 1), "millimeters"),
        (make_poses(speed=-20.0), "`heading` .* 180 degrees"),
        (make_poses(90.0, 0.0, yaw_rate=0.1), "`heading` .* probably in degrees"),
        (make_poses() + np.outer(np.arange(16) == 6, (0, 12, 0)), r"frame 7 \(t6\): `y` changes by 16.2 meters"),
        (make_poses() + np.outer(np.arange(16) == 15, (-40, 0, 0)), r"frame 16 \(t15\): `x`"),
        (make_poses(count=60) + np.outer(np.arange(60) == 6, (0, 0, 2)), r"frame 7 \(t6\): `heading` changes by 2.00"),
        (make_poses() * (1e300, 1, 1), "frame 1 .* out of range"),
    ],
)
def test_log_samples_reject_implausible_poses(poses, message):
    with pytest.raises(InputError, match=message):
        make_samples(poses)


@pytest.mark.parametrize(
    ("velocity", "message"), [((36, 0), "km/h"), ((22.4, 0), "mph"), ((5.4, 8.4), "world frame"), ((3.05, 0), "feet")]
)
def test_log_samples_reject_velocity_that_contradicts_poses(velocity, message):
    with pytest.raises(InputError, match=f"log drive: `velocity` .*{message}"):
        make_samples(make_poses(), velocity)


@pytest.mark.parametrize(
    ("speed", "yaw_rate", "noise"),
    [(0, 0, 0), (0, 0, 1e-4), (0, 0, 0.3), (0.3, 0, 0), (-3, 0, 0), (-2, 0.3, 0), (5, 1, 0), (10, 0, 0.3), (70, 0, 0)],
)
def test_log_samples_accept_standstill_reversing_turns_and_noise(speed, yaw_rate, noise):
    rng = np.random.default_rng(0)
    for course in COURSES:
        poses = make_poses(course, speed, yaw_rate, 40) + rng.normal(0, noise, (40, 3)) * (1, 1, 0.01)
        assert len(make_samples(poses, (speed, 0))) == len(make_samples(poses)) == 29


def add_position_noise(poses, standard_deviation, seed=0):
    return poses + np.random.default_rng(seed).normal(0, standard_deviation, poses.shape) * (1, 1, 0)


def make_stop_and_go_poses(stationary_count, moving_count):
    poses = make_poses(count=moving_count)
    return np.concatenate([np.repeat(poses[:1], stationary_count, axis=0), poses])


@pytest.mark.parametrize(
    "poses",
    [
        add_position_noise(make_poses(count=60), 2.0),
        add_position_noise(make_stop_and_go_poses(150, 50), 1.0),
        make_poses() + np.outer(np.arange(16) == 6, (150, 0, 0)),
    ],
)
def test_log_samples_reject_geographic_coordinates_with_noise_or_outlier(poses):
    with pytest.raises(InputError, match="longitude and latitude"):
        make_samples(poses * (1e-5, 1e-5, 1) + (11.5, 48.1, 0))


def test_log_samples_accept_mostly_stationary_log_in_meters():
    assert len(make_samples(make_stop_and_go_poses(200, 6))) == 195


@pytest.mark.parametrize("speed", [2.0, 7.0])
def test_log_samples_reject_heading_offset_by_pi_at_low_speed(speed):
    with pytest.raises(InputError, match=r"convert it with heading \+ pi"):
        make_samples(make_poses(speed=speed, count=120) + np.array([0, 0, math.pi]))


def test_log_samples_accept_repeated_short_reversals():
    positions = np.cumsum(np.tile(np.repeat([1.0, -1.0], 30), 8))
    assert len(make_samples(np.outer(positions, (1, 0, 0)))) == 469


@pytest.mark.parametrize("speed", [0.0, 10.0])
def test_log_samples_accept_moderate_noise_and_report_excessive_noise(speed):
    poses = make_poses(speed=speed, count=600)
    assert len(make_samples(add_position_noise(poses, 0.5), (speed, 0))) == 589
    for standard_deviation in (0.7, 1.0, 2.0):
        with pytest.raises(InputError, match=r"have noise .* Smooth the positions"):
            make_samples(add_position_noise(poses, standard_deviation, seed=1), (speed, 0))


def test_log_samples_truncate_selected_frame_at_implausible_acceleration():
    poses = make_poses(course=0.0) + np.outer(np.arange(16) > 6, (30, 0, 0))
    (sample,) = make_samples(poses, frame_indices=[3], split_at_jumps=True)
    assert len(sample.scene.future) == 3


def test_log_samples_accept_real_navsim_poses(data):
    for row in json.loads((data / "navsim/navtest/released_results_200.json").read_text()):
        history = parse_ego_state(row["messages"][0]["content"][1]["text"]).history
        future = parse_waypoints(row["GT"])  # A few real scenes span a dropped frame.
        (sample,) = make_samples([*history, (0, 0, 0), *future], frame_indices=[3], split_at_jumps=True)
        np.testing.assert_allclose(sample.scene.future, future, atol=1e-9)


@pytest.mark.parametrize(
    ("create", "name"),
    [
        (lambda: LogSamples("drive", None), "frames"),
        (lambda: LogSamples("drive", [{"time": 0}]), r"frames\[0\]"),
        (lambda: LogSamples("drive", [], road_map={}), "road_map"),
        (lambda: Frame("t", 0, (0, 0, 0), "a.jpg"), "images"),
        (lambda: Frame("t", 0, (0, 0, 0), {}, {"front": np.eye(3)}), r"cameras\[0\]"),
        (lambda: Frame("t", 0, (0, 0, 0), {}, route="12"), "route"),
    ],
)
def test_log_types_name_argument_of_wrong_type(create, name):
    with pytest.raises(InputError, match=f"^`{name}` should be"):
        create()
