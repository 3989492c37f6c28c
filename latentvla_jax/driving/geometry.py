"""Plane geometry. A pose is (x, y, heading); a box is (x, y, z, length, width, height, heading)."""

import itertools
import math

import numpy as np

# The corners of a unit box, at index `4 * front + 2 * left + top`.
_UNIT_CORNERS = np.array(list(itertools.product((-0.5, 0.5), repeat=3)))


def wrap_angle(angle: float) -> float:
    """Returns `angle` wrapped to [-pi, pi]."""
    return math.remainder(angle, math.tau)


def make_yaw_matrix(heading: float) -> np.ndarray:
    """Returns the [3, 3] matrix of the rotation about z by `heading`."""
    cos, sin = math.cos(heading), math.sin(heading)
    return np.array([[cos, -sin, 0.0], [sin, cos, 0.0], [0.0, 0.0, 1.0]])


def from_frame(poses: np.ndarray, frame: np.ndarray) -> np.ndarray:
    """Transforms `poses` [..., 3] from the local coordinates of the pose `frame` [3] to its parent coordinates."""
    return poses @ make_yaw_matrix(frame[2]).T + frame


def to_frame(poses: np.ndarray, frame: np.ndarray) -> np.ndarray:
    """Transforms `poses` [..., 3] to the local coordinates of the pose `frame` [3]. Inverts `from_frame`."""
    return (poses - frame) @ make_yaw_matrix(frame[2])


def interpolate_pose(times: np.ndarray, poses: np.ndarray, time: float) -> np.ndarray:
    """Returns the pose [3] at `time`, interpolated linearly between `poses` [T, 3] at ascending `times` [T]."""
    if not times[0] <= time <= times[-1]:
        raise ValueError(f"time={time} s is outside the recorded range of {times[0]} to {times[-1]} s.")
    next_index = int(times.searchsorted(time))
    if times[next_index] == time:
        return poses[next_index]
    delta = poses[next_index] - poses[next_index - 1]
    delta[2] = wrap_angle(delta[2])
    return poses[next_index - 1] + delta * (time - times[next_index - 1]) / (times[next_index] - times[next_index - 1])


def compute_box_corners(boxes: np.ndarray) -> np.ndarray:
    """Returns the corners [..., 8, 3] of centered `boxes` [..., 7], at index `4 * front + 2 * left + top`."""
    corners = boxes[..., None, 3:6] * _UNIT_CORNERS
    rotated = (corners[..., 0] + 1j * corners[..., 1]) * np.exp(1j * boxes[..., 6:])
    corners[..., 0], corners[..., 1] = rotated.real, rotated.imag
    return corners + boxes[..., None, :3]


def are_points_in_polygon(points: np.ndarray, polygon: np.ndarray) -> np.ndarray:
    """Returns whether [...] each of `points` [..., 2] is in the simple `polygon` [N, 2].

    Edges are half-open, so a point on an edge that two polygons share is in exactly one of them. `shapely.contains_xy`
    excludes it from both, and is slower on the sandbox's default frame size.
    """
    x, y = points[..., 0].copy(), points[..., 1].copy()
    inside = np.zeros(x.shape, bool)
    vertices = polygon.tolist()
    for (x0, y0), (x1, y1) in itertools.pairwise([vertices[-1], *vertices]):
        if y0 != y1:
            inside ^= ((y0 > y) != (y1 > y)) & (x < x0 + (y - y0) * ((x1 - x0) / (y1 - y0)))
    return inside


def resample_line(line: np.ndarray, count: int) -> np.ndarray:
    """Returns `count` equally spaced points [count, D] along the polyline `line` [N, D], including both ends."""
    arc_lengths = np.concatenate([[0.0], np.sqrt(np.square(line[1:] - line[:-1]).sum(axis=1)).cumsum()])
    sample_distances = np.arange(count) * (arc_lengths[-1] / (count - 1))
    return np.array([np.interp(sample_distances, arc_lengths, axis) for axis in line.T]).T


def locate_on_line(points: np.ndarray, line: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Projects `points` [P, 2] onto the polyline `line` [N, 2], which must not repeat a vertex.

    Returns:
        For each point: the arc length of its projection [P], its signed distance from the line, positive on the left
            [P], and the line's heading at the projection [P].
    """
    vertices = line[:, 0] + 1j * line[:, 1]
    segments = vertices[1:] - vertices[:-1]
    lengths = np.abs(segments)
    local = ((points[:, 0] + 1j * points[:, 1])[:, None] - vertices[:-1]) * (lengths / segments)
    arc_lengths = np.minimum(np.maximum(local.real, 0.0), lengths)
    distances = np.abs(local - arc_lengths)
    nearest = distances.argmin(axis=1)
    nearest_index = np.arange(len(points)), nearest
    segment_starts = lengths.cumsum() - lengths
    offsets = np.copysign(distances[nearest_index], local.imag[nearest_index])
    return segment_starts[nearest] + arc_lengths[nearest_index], offsets, np.angle(segments[nearest])
