"""Motion primitives: trajectory quantization, vocabulary clustering and the text format.

A primitive is a step (dx, dy, dyaw) in the previous pose's frame.
"""

import dataclasses
import functools
import re

import numpy as np
import scipy

from latentvla_jax.driving.geometry import from_frame, to_frame
from latentvla_jax.tokenization.trajectory import MAX_INTEGER_DIGITS, TrajectoryFormat, extract_final_answer

ORIGIN_POSE = np.zeros(3)

_VEHICLE_CORNERS = np.array([2.4 + 1j, 2.4 - 1j, -2.4 - 1j, -2.4 + 1j])  # The corners of a 4.8 x 2.0 m car.
_MIN_HEADING_STEP = 0.25  # Meters. The direction of a shorter step is dominated by rounding.


def wrap_angles(angles: np.ndarray) -> np.ndarray:
    """Returns `angles` wrapped to [-pi, pi]. Angles in that range are returned exactly."""
    return angles - 2 * np.pi * np.round(angles / (2 * np.pi))


def compute_relative_steps(poses: np.ndarray) -> np.ndarray:
    """Returns the steps [..., n, 3] from the origin through `poses` [..., n, 3], each in the previous pose's frame."""
    deltas = np.diff(poses, axis=-2, prepend=0.0)
    local_deltas = (deltas[..., 0] + 1j * deltas[..., 1]) * np.exp(-1j * (poses[..., 2] - deltas[..., 2]))
    return np.stack([local_deltas.real, local_deltas.imag, wrap_angles(deltas[..., 2])], -1)


def compute_step_corners(steps: np.ndarray) -> np.ndarray:
    """Returns the vehicle's corners [4, n, 2] after each of `steps` [n, 3]."""
    points = steps[:, 0] + 1j * steps[:, 1] + _VEHICLE_CORNERS[:, None] * np.exp(1j * steps[:, 2])
    return np.stack([points.real, points.imag], -1)


def compute_corner_distances(corners: np.ndarray, other_corners: np.ndarray) -> np.ndarray:
    """Returns the mean distance [n, m] between corresponding `corners` [4, n, 2] and `other_corners` [4, m, 2]."""
    total = scipy.spatial.distance.cdist(corners[0], other_corners[0])
    for corner in range(1, len(_VEHICLE_CORNERS)):
        total += scipy.spatial.distance.cdist(corners[corner], other_corners[corner])
    return np.divide(total, len(_VEHICLE_CORNERS), out=total)


def append_headings(points: np.ndarray) -> np.ndarray:
    """Returns poses [n, 3] for `points` [n, 2].

    Each heading is parallel to the preceding step, forward or in reverse.
    """
    heading, headings = 0.0, []
    for dx, dy in np.diff(points, axis=0, prepend=0.0):
        if np.hypot(dx, dy) > _MIN_HEADING_STEP:
            heading += wrap_angles(2 * (np.arctan2(dy, dx) - heading)) / 2
        headings.append(heading)
    return np.column_stack([points, headings])


def compute_path_headings(poses: np.ndarray) -> np.ndarray:
    """Returns the direction [n] from each of `poses` [n, 3] to the next. The last direction is repeated.

    A pose keeps its heading if the forward step is at most `_MIN_HEADING_STEP`, because the direction of a very short
    or reverse step is not the heading.
    """
    if len(poses) < 2:
        return poses[:, 2]
    deltas = np.diff(poses[:, :2], axis=0)
    dx, dy = np.vstack([deltas, deltas[-1]]).T
    return np.where(
        dx * np.cos(poses[:, 2]) + dy * np.sin(poses[:, 2]) > _MIN_HEADING_STEP, np.arctan2(dy, dx), poses[:, 2]
    )


class MotionVocabulary:
    """A set of motion `primitives` [n, 3]."""

    def __init__(self, primitives: np.ndarray) -> None:
        self.primitives, self._corners = primitives, compute_step_corners(primitives)

    def find_nearest(self, start: np.ndarray, target: np.ndarray, count: int) -> np.ndarray:
        """Returns the ids of the `count` primitives from `start` that end nearest to `target`, nearest first."""
        distances = compute_corner_distances(compute_step_corners(to_frame(target, start)[None]), self._corners)[0]
        nearest_ids = np.argpartition(distances, count)[:count] if count < len(distances) else np.arange(len(distances))
        return nearest_ids[np.argsort(distances[nearest_ids])]

    def apply_primitive(self, pose: np.ndarray, primitive: int) -> np.ndarray:
        return from_frame(self.primitives[primitive], pose)

    def select_primitives(self, poses: np.ndarray, ranks: np.ndarray, start: np.ndarray = ORIGIN_POSE) -> list[int]:
        """Returns a primitive id for each of `poses` [n, 3]. Rank 0 selects the nearest primitive, rank 1 the next.

        Each search starts from the pose after the selected primitives, so errors do not accumulate.
        """
        primitive_ids = []
        for target, rank in zip(poses, ranks, strict=True):
            primitive_ids.append(int(self.find_nearest(start, target, rank + 1)[-1]))
            start = self.apply_primitive(start, primitive_ids[-1])
        return primitive_ids

    def compute_poses(self, primitive_ids: list[int], start: np.ndarray = ORIGIN_POSE) -> np.ndarray:
        """Returns the poses [n, 3] after each of `primitive_ids`, applied in sequence from `start`."""
        return np.array([start := self.apply_primitive(start, primitive) for primitive in primitive_ids])


# Exact greedy density-peak clustering of steps into motion primitives, without materializing neighbor pairs.

# Coordinates are multiples of 1 cm, so many steps are exactly one radius apart. The tolerance makes them neighbors.
_RADIUS_TOLERANCE = 1e-9
_DISTANCE_BLOCK_SIZE = 1 << 16  # Distances per block, chosen to fit the CPU cache.
_MAX_LEAF_SIZE = 32  # Splitting a group of at most this size costs more than it saves.


def cluster_steps(steps: np.ndarray, max_primitives: int, radius: float, min_density: int) -> np.ndarray:
    """Returns at most `max_primitives` primitives [n, 3] for `steps` [m, 3].

    The density of a step is the number of other steps within `radius`. Primitive 0 is the zero step. Each further peak
    is the densest step that is not within `radius` of an earlier peak and has at least `min_density`. Its primitive is
    the mean of the steps within `radius`. Ties go to the step with the lower index.
    """
    # The result is sorted by dx.
    steps, first_indices, multiplicities = np.unique(steps, axis=0, return_index=True, return_counts=True)
    corners, max_distance = compute_step_corners(steps), radius + _RADIUS_TOLERANCE

    def find_neighbors(step: np.ndarray) -> np.ndarray:
        # The corner distance is at least the difference in dx, so only this dx range can contain neighbors.
        low, high = dx.searchsorted([step[0] - 2 * max_distance, step[0] + 2 * max_distance])
        return low + np.flatnonzero(
            compute_corner_distances(compute_step_corners(step[None]), corners[:, low:high])[0] <= max_distance
        )

    dx, covered, primitives = steps[:, 0].copy(), np.zeros(len(steps), bool), [np.zeros(3)]
    covered[find_neighbors(primitives[0])] = True
    uncovered = np.flatnonzero(~covered)
    density = count_neighbors(corners[:, uncovered], corners, multiplicities, max_distance) - 1
    order = np.lexsort((first_indices[uncovered], -density))
    for peak in uncovered[order[density[order] >= min_density]]:
        if len(primitives) == max_primitives:
            break
        if not covered[peak]:
            covered[members := find_neighbors(steps[peak])] = True
            primitives.append(np.average(steps[members], axis=0, weights=multiplicities[members]))
    return np.array(primitives)


def count_neighbors(
    group: np.ndarray, others: np.ndarray, multiplicities: np.ndarray, max_distance: float
) -> np.ndarray:
    """Returns, for each step in `group`, the sum of `multiplicities` [m] over the `others` within `max_distance`.

    `group` [4, n, 2] and `others` [4, m, 2] are corners. By the triangle inequality, most of `others` are neighbors of
    all of a compact group or of none of it. Only the remaining shell is passed to the recursive calls on the two halves
    of the group, and it shrinks at each level.
    """
    group_size = group.shape[1]
    if not group_size:
        return np.zeros(0, int)
    low, high = group.min(1, keepdims=True), group.max(1, keepdims=True)
    center = (low + high) / 2
    group_radius = compute_corner_distances(center, group).max() + _RADIUS_TOLERANCE
    center_distances = compute_corner_distances(center, others)[0]
    inside = center_distances < max_distance - group_radius
    counts = np.full(group_size, multiplicities @ inside)
    shell = np.flatnonzero(~inside & (center_distances <= max_distance + group_radius))
    others, multiplicities = others.take(shell, axis=1), multiplicities[shell]
    if group_size <= _MAX_LEAF_SIZE or group_size * len(shell) <= _DISTANCE_BLOCK_SIZE:
        for start in range(0, len(shell), block_width := _DISTANCE_BLOCK_SIZE // group_size):
            block = slice(start, start + block_width)
            counts += (compute_corner_distances(group, others[:, block]) <= max_distance) @ multiplicities[block]
        return counts
    corner, _, axis = np.unravel_index((high - low).argmax(), low.shape)
    for half in np.array_split(np.argpartition(group[corner, :, axis], group_size // 2), 2):
        counts[half] += count_neighbors(group.take(half, axis=1), others, multiplicities, max_distance)
    return counts


# Motion primitives as text: `[<MT17>+[0.03, -0.01], <MT4>+[-0.02, 0.00]]`, or `[<MT17>, <MT4>]` without offsets.

PRIMITIVE_PATTERN = re.compile(r"<MT(0|[1-9]\d{0,5}+)>", re.ASCII)
OFFSET_START = "+["


def format_primitive_token(index: int) -> str:
    return f"<MT{index}>"


@dataclasses.dataclass(frozen=True)
class MotionTokenFormat:
    """The serialization of steps: a primitive token, then `dims` offset numbers (or none) with exactly `decimals`."""

    primitive_count: int
    dims: int
    decimals: int

    @property
    def tokens(self) -> tuple[str, ...]:
        """The added tokens. An offset starts with one token for either sign, so all plans have the same token count."""
        offset_tokens = (OFFSET_START + "-", OFFSET_START) if self.dims else ()
        return *map(format_primitive_token, range(self.primitive_count)), *offset_tokens

    @functools.cached_property
    def offset_format(self) -> TrajectoryFormat:
        return TrajectoryFormat(1, self.dims, self.decimals, negative_zero=False, padded=True)

    @functools.cached_property
    def number_pattern(self) -> re.Pattern[str]:
        return re.compile(rf"-?\d{{1,{MAX_INTEGER_DIGITS}}}+\.\d{{{self.decimals}}}", re.ASCII)

    @functools.cached_property
    def _step_pattern(self) -> re.Pattern[str]:
        numbers = ", ".join([f"({self.number_pattern.pattern})"] * self.dims)
        return re.compile(PRIMITIVE_PATTERN.pattern + (rf"\+\[{numbers}\]" if self.dims else ""), re.ASCII)

    def format_steps(self, primitive_ids: list[int], offsets: np.ndarray) -> str:
        """Returns the text between the answer tags. `offsets` is [steps, dims]."""
        suffixes = ["+" + self.offset_format.format_point(offset) if self.dims else "" for offset in offsets.tolist()]
        steps = (format_primitive_token(index) + suffix for index, suffix in zip(primitive_ids, suffixes, strict=True))
        return f"[{', '.join(steps)}]"

    def parse_steps(self, text: str) -> tuple[list[int], np.ndarray] | None:
        """Returns the primitive ids and offsets in an assistant turn, or None unless it has exactly this format."""
        answer = extract_final_answer(text)[0].strip()
        steps = list(self._step_pattern.finditer(answer))
        if not steps or answer != f"[{', '.join(step[0] for step in steps)}]":
            return None
        primitive_ids = [int(step[1]) for step in steps]
        offsets = np.array([[float(number) for number in step.groups()[1:]] for step in steps])
        return (primitive_ids, offsets) if max(primitive_ids) < self.primitive_count else None
