import math

import numpy as np
import pytest

from latentvla_jax.driving import geometry


def test_from_frame_and_to_frame_are_inverses():
    facing_left = np.array([10.0, 5.0, math.pi / 2])
    local = np.array([[2.0, 1.0, 0.25]])
    parent = np.array([[9.0, 7.0, math.pi / 2 + 0.25]])
    np.testing.assert_allclose(geometry.from_frame(local, facing_left), parent)
    np.testing.assert_allclose(geometry.to_frame(parent, facing_left), local)


def test_interpolate_pose_wraps_heading_and_rejects_extrapolation():
    times, poses = np.array([0.0, 1.0]), np.array([[0.0, 0.0, 3.0], [2.0, 4.0, -3.0]])
    np.testing.assert_allclose(geometry.interpolate_pose(times, poses, 0.5), [1.0, 2.0, math.pi])
    with pytest.raises(ValueError, match="outside"):
        geometry.interpolate_pose(times, poses, 1.5)


def test_box_corners_rotate_with_heading():
    corners = geometry.compute_box_corners(np.array([10.0, 0.0, 1.0, 4.0, 2.0, 2.0, math.pi / 2]))
    np.testing.assert_allclose(corners[[0, 7]], [[11.0, -2.0, 0.0], [9.0, 2.0, 2.0]])


def test_are_points_in_polygon_handles_concave_polygon():
    l_shape = np.array([[0, 0], [2, 0], [2, 1], [1, 1], [1, 2], [0, 2]], float)
    points = np.random.default_rng(0).uniform(-1, 3, (500, 2))
    expected = ((points > 0) & (points < 2)).all(axis=1) & (points < 1).any(axis=1)
    np.testing.assert_array_equal(geometry.are_points_in_polygon(points, l_shape), expected)


def test_are_points_in_polygon_assigns_shared_edge_to_one_polygon():
    square, point = np.array([[0, 0], [1, 0], [1, 1], [0, 1]], float), np.array([[1.0, 0.5]])
    polygons = square, square + np.array([1, 0])
    assert [geometry.are_points_in_polygon(point, polygon).item() for polygon in polygons] == [False, True]


def test_locate_on_line_returns_arc_length_offset_and_heading():
    line = np.array([[0.0, 0.0], [10.0, 0.0], [10.0, 10.0]])
    arc_lengths, offsets, headings = geometry.locate_on_line(np.array([[3.0, 1.0], [12.0, 4.0]]), line)
    np.testing.assert_allclose([arc_lengths, offsets, headings], [[3, 14], [1, -2], [0, math.pi / 2]])
