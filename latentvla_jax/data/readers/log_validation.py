"""Checks that the poses of a log are physically plausible, and identifies the likely unit of those that are not."""

import math
from collections.abc import Callable

import numpy as np

from latentvla_jax.driving.limits import (
    MAX_LABEL_ACCELERATION,
    MAX_MEAN_ACCELERATION,
    MAX_REVERSE_DISTANCE,
    MAX_REVERSE_SPEED,
    MAX_SPEED,
    MAX_YAW_RATE,
)
from latentvla_jax.driving.scene import STATIONARY_SPEED, STEP_SECONDS
from latentvla_jax.utils.errors import InputError

STEP_TOLERANCE = 0.2  # seconds; a step that differs more from `STEP_SECONDS` is a gap

_WINDOW_STEPS = 4  # Steps are summed over windows of this length, in which position noise cancels.
_MIN_WINDOW_DISTANCE = 2.0  # meters; a shorter window has no reliable direction
_MIN_TRAVEL_DISTANCE = 10.0  # meters; headings of a log that travels less are not compared with its direction
_MAX_HEADING_ERROR = 0.35  # radians, the mean angle between the heading and the direction of travel
_MAX_EXPLAINED_HEADING_ERROR = 0.1  # The same limit, if another convention has less than a third of the error.
_MAX_STATIONARY_HEADING_RANGE = 0.02
_MAX_GEOGRAPHIC_STEP, _MIN_GEOGRAPHIC_EXTENT = 1e-3, 5e-5  # degrees: 111 m and 5.6 m of latitude
_MAX_NOISE_STEP_RATIO = 6  # With white noise alone, neither a step nor the extent exceeds this many median steps.
_MIN_SIGNAL_TO_NOISE = 8  # The displacement of a moving window, in standard deviations of the position noise.
_MAX_NOISE_JUMP = 15  # The largest difference between adjacent steps that noise explains, in the same unit.
_MIN_REPORTED_NOISE, _MAX_POSITION_NOISE = 0.15, 0.75  # meters, the standard deviation per axis
_MIN_NOISE_SAMPLE_COUNT = 9  # One outlier affects 4 third differences, which must not determine their median.
_MAX_RELATIVE_VELOCITY_ERROR = 0.3

# Maps each convention to its conversion to radians counterclockwise from the x axis, and to that conversion as code.
_HEADING_CONVENTIONS: dict[str, tuple[Callable[[np.ndarray], np.ndarray], str]] = {
    "in degrees": (np.radians, "radians(heading)"),
    "a compass heading in degrees, clockwise from north": (lambda x: np.radians(90 - x), "radians(90 - heading)"),
    "a compass heading in radians, clockwise from north": (lambda x: math.pi / 2 - x, "pi / 2 - heading"),
    "in radians clockwise": (np.negative, "-heading"),
    "in degrees clockwise": (lambda x: -np.radians(x), "-radians(heading)"),
    f"offset by pi, since no vehicle reverses more than {MAX_REVERSE_DISTANCE:g} m or at {MAX_REVERSE_SPEED:g} m/s": (
        lambda x: x + math.pi,
        "heading + pi",
    ),
}
# Maps each ratio of the stated speed to the speed of the poses to its cause.
_SPEED_RATIO_CAUSES = {
    3.6: "`velocity` is probably in km/h",
    2.237: "`velocity` is probably in mph",
    1.0: "`velocity` is probably in the world frame",
    0.3048: "`x` and `y` are probably in feet",
}


class LogMotion:
    """The steps between a log's `poses` [N, 3] at `times` [N]. Step i is from frame i to frame i + 1.

    Attributes:
        is_gap: [N - 1], whether a step does not last `STEP_SECONDS`.
        is_jump: [N - 1], whether a step changes the position or heading faster than a vehicle can.
    """

    def __init__(self, times: np.ndarray, poses: np.ndarray) -> None:
        self._poses, self._durations = poses, np.diff(times)
        self._steps = np.diff(poses[:, 0] + 1j * poses[:, 1])
        self.is_gap = np.abs(self._durations - STEP_SECONDS) > STEP_TOLERANCE
        self._velocities = np.where(self.is_gap, np.nan, self._steps / np.where(self.is_gap, 1, self._durations))
        # An erroneous step differs from both adjacent steps. `fmin` ignores an adjacent step that is missing or a gap.
        changes = np.abs(np.diff(self._velocities, prepend=np.nan, append=np.nan))
        accelerations = np.fmin(changes[:-1], changes[1:]) / STEP_SECONDS
        self._is_position_jump = (accelerations > MAX_MEAN_ACCELERATION) | (np.abs(self._velocities) > MAX_SPEED)
        self._position_noise = _estimate_position_noise(self._velocities * STEP_SECONDS)
        self._is_noise_jump = accelerations * STEP_SECONDS**2 < _MAX_NOISE_JUMP * self._position_noise
        self._turns = np.abs(_wrap_angles(np.diff(poses[:, 2])))
        self.is_jump = self._is_position_jump | (~self.is_gap & (self._turns > MAX_YAW_RATE * self._durations))

    def find_long_steps(self) -> np.ndarray:
        """Returns [N - 1], whether a step is too long for a label, in which every step lasts `STEP_SECONDS`."""
        lengths = np.abs(self._steps)
        is_long = lengths > MAX_SPEED * STEP_SECONDS
        indices = np.flatnonzero(np.abs(np.diff(self._steps)) > MAX_LABEL_ACCELERATION * STEP_SECONDS**2)
        is_long[indices + (lengths[indices + 1] > lengths[indices])] = True  # The longer step of each pair.
        return is_long

    def check_frame_rate(self) -> None:
        if len(self._durations) and abs((median := np.median(self._durations)) - STEP_SECONDS) > STEP_TOLERANCE / 3:
            hint = " `time` is probably in milliseconds or a smaller unit." if median >= 10 else ""
            raise InputError(f"Frames should be {STEP_SECONDS} s apart, not {median:.3g} s.{hint}")

    def check_position_unit(self) -> None:
        """Raises InputError if most steps are too long for meters."""
        speeds = np.abs(self._velocities[~self.is_gap])
        fast_speeds = speeds[speeds > MAX_SPEED]
        if len(fast_speeds) > max(_WINDOW_STEPS, (speeds > STATIONARY_SPEED).sum() / 2):
            raise InputError(
                f"`x` and `y` should be in meters, but imply a speed of {np.median(fast_speeds):,.0f} m/s. "
                "They are probably in centimeters or millimeters."
            )

    def check_not_geographic(self) -> None:
        """Raises InputError if the positions are a path in degrees, which in meters would be a standstill."""
        steps, magnitudes = self._steps[~self.is_gap], np.abs(self._poses[:, :2]).max(axis=0, initial=0)
        if len(steps) < _WINDOW_STEPS or not (1 < magnitudes.max() <= 360 and magnitudes.min() <= 90):
            return
        median_step = np.median(np.abs(steps))
        is_outlier = np.abs(steps) > max(_MAX_GEOGRAPHIC_STEP, _MAX_NOISE_STEP_RATIO * median_step)
        # A window that consists of such steps is motion in meters, in a log that is mostly stationary.
        if median_step >= _MAX_GEOGRAPHIC_STEP or (_sum_windows(is_outlier) == _WINDOW_STEPS).any():
            return
        path = np.cumsum(np.where(is_outlier, 0, steps))
        extent = max(np.ptp(path.real), np.ptp(path.imag))
        if extent > max(_MIN_GEOGRAPHIC_EXTENT, _MAX_NOISE_STEP_RATIO * median_step):
            x, y, _ = self._poses[0]
            raise InputError(
                f"`x` and `y` should be in meters, but start at ({x:g}, {y:g}) and span only {extent:.2g}. They are "
                "probably longitude and latitude in degrees: project them to meters, such as UTM. "
                "If the vehicle is stationary, set each frame's `velocity`."
            )

    def check_position_noise(self) -> None:
        """Raises InputError if the positions are too noisy to be labels."""
        if self._position_noise > _MAX_POSITION_NOISE:
            raise InputError(f"{self._describe_noise()} The limit is {_MAX_POSITION_NOISE} m.")

    def check_heading_unit(self) -> None:
        """Raises InputError if the headings do not point in the direction of travel, or against it when reversing."""
        headings, requirement = self._poses[:, 2], "`heading` should be in radians counterclockwise from the x axis"
        is_valid = _sum_windows(self.is_gap | self._is_position_jump) == 0
        distances = np.abs(_sum_windows(self._steps))
        min_distance = max(_MIN_WINDOW_DISTANCE, _MIN_SIGNAL_TO_NOISE * self._position_noise)
        weights = np.where(is_valid & (distances > min_distance), distances, 0)
        if weights.sum() < _MIN_TRAVEL_DISTANCE * _WINDOW_STEPS:
            if np.abs(headings).max(initial=0) > 2 * math.tau and np.ptp(headings) > _MAX_STATIONARY_HEADING_RANGE:
                raise InputError(f"{requirement}, but reaches {np.abs(headings).max():g}. It is probably in degrees.")
            return
        directions = np.sign(_sum_windows(_rotate_to_ego_frame(self._steps, headings)).real)
        odometer = np.cumsum(directions * weights) / _WINDOW_STEPS
        reverse_distance = (np.maximum.accumulate(odometer) - odometer).max()
        is_slow = distances < MAX_REVERSE_SPEED * _WINDOW_STEPS * STEP_SECONDS
        may_reverse = is_slow & (reverse_distance <= MAX_REVERSE_DISTANCE)

        def compute_mean_error(radians: np.ndarray) -> float:
            errors = np.abs(np.angle(_sum_windows(_rotate_to_ego_frame(self._steps, radians))))
            return float(np.average(np.where(may_reverse, np.minimum(errors, math.pi - errors), errors), 0, weights))

        if (error := compute_mean_error(headings)) <= _MAX_EXPLAINED_HEADING_ERROR:
            return
        errors = {name: compute_mean_error(convert(headings)) for name, (convert, _) in _HEADING_CONVENTIONS.items()}
        message = f"{requirement}, but differs from the direction of travel by {math.degrees(error):.0f} degrees."
        # Several conventions may fit a straight drive. The most common one is listed first.
        name = min(errors, key=lambda name: round(errors[name], 2))
        if errors[name] < error / 3:
            raise InputError(f"{message} It is probably {name}: convert it with {_HEADING_CONVENTIONS[name][1]}.")
        if error > _MAX_HEADING_ERROR:
            hint = f" {self._describe_noise()}" if self._position_noise > _MIN_REPORTED_NOISE else ""
            raise InputError(f"{message} Check its unit and zero direction, and the order of `x` and `y`.{hint}")

    def check_velocities(self, velocities: np.ndarray) -> None:
        """Raises InputError if the stated ego-frame `velocities` [N, 2], NaN where unknown, contradict the poses."""
        stated = _sum_windows((velocities[1:] + velocities[:-1]) @ (0.5, 0.5j)) / _WINDOW_STEPS
        measured = _sum_windows(_rotate_to_ego_frame(self._velocities, self._poses[:, 2])) / _WINDOW_STEPS
        is_moving = np.maximum(np.abs(stated), np.abs(measured)) > _MIN_WINDOW_DISTANCE / STEP_SECONDS
        stated, measured = stated[is_moving], measured[is_moving]
        is_wrong = np.abs(stated - measured) > _MAX_RELATIVE_VELOCITY_ERROR * np.abs(measured)
        if is_wrong.sum() <= max(_WINDOW_STEPS, len(is_wrong) / 2):
            return
        stated_speed, measured_speed = np.abs(stated).mean(), np.abs(measured).mean()
        causes = [
            f" {cause}."
            for ratio, cause in _SPEED_RATIO_CAUSES.items()
            if math.isclose(stated_speed, ratio * measured_speed, rel_tol=0.1)
        ]
        raise InputError(
            f"`velocity` should be in m/s in the ego frame, but averages ({stated.mean().real:.1f}, "
            f"{stated.mean().imag:.1f}) where the poses imply ({measured.mean().real:.1f}, "
            f"{measured.mean().imag:.1f}).{''.join(causes)}"
        )

    def describe_largest_jump(self) -> tuple[int, str]:
        """Returns the index of the frame after the largest jump, and a sentence that describes the jump."""
        if self._is_position_jump.any():
            # Rounded, so that the step to an outlier is reported rather than the equally long step from it.
            index = int(np.where(self._is_position_jump, np.log1p(np.abs(self._steps)).round(), -1).argmax())
            step = self._steps[index]
            column = "x" if abs(step.real) >= abs(step.imag) else "y"
            change = f"`{column}` changes by {max(abs(step.real), abs(step.imag)):,.1f} meters"
            cause = "a position outlier, or a value in another unit or coordinate frame"
            if self._is_noise_jump[index] and self._position_noise > _MIN_REPORTED_NOISE:
                return index + 1, f"{change} in {self._durations[index]:.2g} s. {self._describe_noise()}"
        else:
            index = int(np.where(self.is_jump, self._turns, -1).argmax())
            change, cause = f"`heading` changes by {self._turns[index]:.2f} radians", "an outlier, or in degrees"
        return index + 1, f"{change} in {self._durations[index]:.2g} s, which no vehicle can. It is probably {cause}."

    def _describe_noise(self) -> str:
        return (
            f"`x` and `y` have noise with a standard deviation of about {self._position_noise:.2f} m, which the labels "
            "would contain. Smooth the positions, such as with a Kalman filter."
        )


def _estimate_position_noise(steps: np.ndarray) -> float:
    """Returns the standard deviation per axis of white position noise, from complex `steps` that are NaN at gaps."""
    differences = np.abs(np.diff(steps, 2))  # The third differences of the positions cancel constant acceleration.
    differences = differences[np.isfinite(differences)]
    if len(differences) < _MIN_NOISE_SAMPLE_COUNT:
        return 0.0
    # Each axis has 20 times the variance of the noise, and the median of a Rayleigh distribution is sigma * sqrt(ln 4).
    return float(np.median(differences)) / math.sqrt(20 * math.log(4))


def _sum_windows(values: np.ndarray) -> np.ndarray:
    """Returns the sum of each `_WINDOW_STEPS` consecutive `values`."""
    return np.convolve(values, np.ones(_WINDOW_STEPS), "valid") if len(values) >= _WINDOW_STEPS else np.zeros(0)


def _rotate_to_ego_frame(vectors: np.ndarray, headings: np.ndarray) -> np.ndarray:
    """Rotates each step's complex world-frame vector [N - 1] by the mean of the `headings` [N] at its ends."""
    return vectors * np.exp(-1j * (headings[:-1] + _wrap_angles(np.diff(headings)) / 2))


def _wrap_angles(angles: np.ndarray) -> np.ndarray:
    return (angles + math.pi) % math.tau - math.pi
