import dataclasses

import numpy as np
import pytest
import shapely

from latentvla_jax.data.readers.log import LogSamples, Objects
from latentvla_jax.data.readers.road_map import MapLane, RoadMap
from latentvla_jax.utils.errors import InputError
from tests.fixtures.driving_logs import make_straight_frames


def make_frames(poses, **fields):
    return [
        dataclasses.replace(f, pose=p) for f, p in zip(make_straight_frames(len(poses), **fields), poses, strict=True)
    ]


def make_lane(*points, successors=(), group=""):
    return MapLane(np.array(points, float), successors, group)


ROAD = [shapely.box(-50, -2, 20, 6), shapely.box(20.05, -2, 200, 6)]
FORK = {
    "in": make_lane((-50, 0), (20, 0), successors=("left", "on"), group="1"),
    "left": make_lane((20, 0), (24, 4), (24, 90), group="2"),
    "on": make_lane((20, 0), (200, 0), group="3"),
    "beside": make_lane((-50, 4), (200, 4)),
    "against": make_lane((200, 0.1), (-50, 0.1)),
}


def test_log_samples_estimate_motion_from_history_only():
    times = np.array([0, 0.5, 0.95, 1.5, *np.arange(2, 6, 0.5)])
    north = [(0, 2 * t + 0.75 * t**2 if t <= 1.5 else 3 + t, np.pi / 2) for t in times]
    frames = [dataclasses.replace(frame, time=time) for frame, time in zip(make_frames(north), times, strict=True)]
    (sample,) = LogSamples("drive", frames)
    np.testing.assert_allclose([sample.ego.velocity, sample.ego.acceleration], [(4.25, 0), (1.5, 0)], atol=1e-9)
    assert (sample.log, sample.time, sample.ego.command) == ("drive", 1.5, "MOVE FORWARD")


def test_log_samples_do_not_span_gaps():
    frames = make_straight_frames(27)
    assert [sample.token for sample in LogSamples("drive", frames[:13] + frames[14:])] == ["a3", "a4", "a17", "a18"]


def test_log_samples_reject_wrong_frame_rate():
    with pytest.raises(InputError, match=r"0\.5 s apart, not 0\.1 s"):
        LogSamples("drive", [dataclasses.replace(frame, time=frame.time / 5) for frame in make_straight_frames()])


@pytest.mark.parametrize("frame_count", [0, 11])
def test_log_samples_warn_about_log_too_short_for_sample(frame_count, caplog):
    assert len(LogSamples("drive", make_straight_frames(frame_count))) == 0
    assert f"log drive has {frame_count} frames, and a plan needs 12" in caplog.text


def test_unannotated_frame_has_no_reasoning():
    assert LogSamples("drive", make_straight_frames(objects=None))[0].reasoning == ""


def test_tracks_are_in_current_ego_frame():
    frames = make_straight_frames(12)
    for index, frame in enumerate(frames):
        boxes = {"cone": (20 - frame.pose[0], 0, 0.7, 1, 1, 1, 0), "far": (150, 0, 0, 4, 2, 2, 0)}
        if index > 5:
            boxes["late"] = (5, 0, 1, 4, 2, 2, 0)
        frames[index] = dataclasses.replace(frame, objects=Objects(list(boxes), list(boxes), list(boxes.values())))
    (sample,) = LogSamples("drive", frames)
    cone, late = sample.scene.tracks
    np.testing.assert_allclose(cone.box_at(4.0), (14, 0, 0.7, 1, 1, 1, 0))
    assert (late.times[0], late.compute_speed(2.0)) == (1.5, 4.0)
    assert sample.reasoning.startswith("There is a stopped cone 14 m ahead.")


def test_route_follows_driven_lane():
    turning = (
        [(x, 0, 0) for x in (8, 11, 14, 17)] + [(20, 0, np.pi / 4)] + [(24, y, np.pi / 2) for y in range(4, 25, 3)]
    )
    (sample,) = LogSamples("drive", make_frames(turning, route={"1", "3"}), RoadMap(ROAD, FORK))
    assert sample.reasoning == (
        "The road curves to the left. The road's edge is 0.9 m to the right. "
        "There is nothing in the lane ahead. So the ego should maintain speed and turn left."
    )


@pytest.mark.parametrize(
    ("route", "start"), [({"1", "2"}, "The road leads to a junction"), ({"1", "3"}, "The road runs")]
)
def test_route_follows_planned_lanes_beyond_future(route, start):
    (sample,) = LogSamples(
        "drive", make_straight_frames(12, 0.0, route=route, red_lights={"left"}), RoadMap(ROAD, FORK)
    )
    assert sample.reasoning.startswith(start)
    assert ("red light 20 m ahead" in sample.reasoning) == ("2" in route)


def test_lane_change_is_distinguished_from_map_boundary():
    road_map = RoadMap(ROAD, {"short": make_lane((-50, 0), (10, 0))})
    keeping, changing = ([(2 * i, np.clip(i - 4, 0, max_offset), 0) for i in range(12)] for max_offset in (0, 4))
    assert LogSamples("drive", make_frames(keeping), road_map)[0].reasoning.endswith("keep lane.")
    assert LogSamples("drive", make_frames(changing), road_map)[0].reasoning.endswith("change to the left lane.")


def test_road_edges_exclude_polygon_gaps_and_include_islands():
    halves = [shapely.box(-50, -9, 50, -0.05), shapely.box(-50, 0.05, 50, 9)]
    island = shapely.box(-50, -9, 50, 9).difference(shapely.box(0, 2.5, 30, 4))
    assert LogSamples("drive", make_straight_frames(), RoadMap(halves))[0].reasoning.startswith("No road edge is near.")
    assert "edge is 1.4 m to the left" in LogSamples("drive", make_straight_frames(), RoadMap([island]))[0].reasoning


def test_every_frame_truncates_at_gaps_and_checks_frame_rate():
    frames = make_straight_frames(16)
    samples = list(LogSamples("drive", frames[:4] + frames[6:], every_frame=True))
    assert [len(sample.scene.future) for sample in samples] == [3, 2, 1, 0, 8, 8, *range(7, -1, -1)]
    for sample in samples:
        np.testing.assert_allclose(np.array(sample.ego.history)[:, 0], [-6, -4, -2])
    with pytest.raises(InputError, match="apart, not 1 s"):
        LogSamples("drive", frames[::2], every_frame=True)


def test_log_samples_require_only_two_future_images():
    frames = make_straight_frames(12)
    (sample,) = LogSamples("drive", frames[:6] + [dataclasses.replace(frame, images={}) for frame in frames[6:]])
    assert (len(sample.future_images), len(sample.clip), len(LogSamples("drive", frames)[0].clip)) == (2, 0, 8)
