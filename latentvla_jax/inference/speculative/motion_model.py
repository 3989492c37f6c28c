"""The motion model that forecasts each number of a trajectory for the proposers."""

import cmath
from collections.abc import Callable
from math import atan2, cos, hypot, remainder, sin, sqrt, tau
from typing import NamedTuple

from latentvla_jax.tokenization.prompts import PromptFormat, parse_ego_state, parse_position_history

# Forecasts each number of a trajectory from the preceding numbers, assuming a smooth path.
#
# A path is a sequence of steps. The longitudinal delta (change in length) and the lateral delta of a step both vary
# slowly, so each is extrapolated with a scale that tracks its recent errors. Lengths and headings are in units of the
# answer's last decimal, so the rounding error is the same for every benchmark.

NumberForecast = tuple[float, float, Callable[[float], "NumberForecast"]]
"""The center and scale of a number, and the function from its actual value to the forecast of the next number."""

Trend = tuple[float, float, float, float]
"""(predicted next value, scale of that prediction, last value, saturated error of the last prediction)."""

_MIN_STEP_LENGTH = 3.0  # The direction of a shorter step is dominated by rounding.
_ERROR_SATURATION = 1.2  # Errors up to this size are mostly rounding, so they have separate coefficients.
_MIN_VARIANCE = 0.05  # Added to the variance of every position forecast.

# Fitted on the NAVSIM rows listed at `MOTION_MODELS`. The round constants in this file are shared by all fits.
_HEADING_PER_TURN = 0.94  # Heading change per unit of change in the path's direction.
# Heading change per unit of difference between the path's direction and the heading.
_HEADING_PER_DIRECTION_ERROR = 0.19
_LATERAL_PER_HEADING_ERROR = 2.5  # Lateral delta per unit of heading forecast error.


class TrendCoefficients(NamedTuple):
    """Weights of the last two values and of their saturated errors, then the scale's minimum and error weight."""

    last: float
    earlier: float
    last_error: float
    earlier_error: float
    min_scale: float
    error_weight: float


class MotionModel(NamedTuple):
    """The coefficients that extrapolate the steps of one benchmark's paths."""

    longitudinal_delta: TrendCoefficients
    lateral_delta: TrendCoefficients


class PathState(NamedTuple):
    """The state of a partial path: its endpoint, its last step, that step's trends, and any (heading, last error)."""

    x: float
    y: float
    length: float
    direction: float
    longitudinal_delta: Trend
    lateral_delta: Trend
    heading: tuple[float, float] | None


def forecast_waypoint(model: MotionModel, units: int, path_state: PathState) -> NumberForecast:
    """Returns the forecast of the next waypoint's x, which chains to all later numbers. One radian is `units`."""
    x0, y0, length, direction, longitudinal_trend, lateral_trend, _ = path_state
    longitudinal_delta, longitudinal_scale, _, _ = longitudinal_trend
    lateral_delta, lateral_scale, _, _ = lateral_trend
    direction += lateral_delta / (length + _MIN_STEP_LENGTH)
    length = max(length + longitudinal_delta, 0.0)
    cosine, sine = cos(direction), sin(direction)
    center_x, center_y = x0 + length * cosine, y0 + length * sine
    # Longitudinal and lateral errors are independent, so x and y are correlated on a diagonal path.
    longitudinal_variance = longitudinal_scale * longitudinal_scale + _MIN_VARIANCE
    lateral_variance = lateral_scale * lateral_scale + _MIN_VARIANCE
    variance_x = longitudinal_variance * cosine * cosine + lateral_variance * sine * sine

    def forecast_y(x: float) -> NumberForecast:
        def forecast_after_y(y: float) -> NumberForecast:
            next_state = _advance_path(model, path_state, x, y)
            if path_state.heading is None:
                return forecast_waypoint(model, units, next_state)
            turn = next_state.direction - path_state.direction
            return _forecast_heading(model, units, next_state, path_state.heading, turn)

        error = x - center_x
        slope = (longitudinal_variance - lateral_variance) * cosine * sine / variance_x
        variance_factor = 0.9 + 0.1 * error * error / variance_x
        scale_y = sqrt(variance_factor * longitudinal_variance * lateral_variance / variance_x)
        return center_y + slope * error, scale_y, forecast_after_y

    return center_x, sqrt(variance_x), forecast_y


def _advance_path(model: MotionModel, path_state: PathState, x: float, y: float) -> PathState:
    x0, y0, last_length, direction, longitudinal_delta, lateral_delta, heading = path_state
    length = hypot(x - x0, y - y0)
    turn = remainder(atan2(y - y0, x - x0) - direction, tau) if length >= _MIN_STEP_LENGTH else 0.0
    longitudinal_delta = _update_trend(model.longitudinal_delta, longitudinal_delta, length - last_length)
    lateral_delta = _update_trend(model.lateral_delta, lateral_delta, turn * (last_length + _MIN_STEP_LENGTH))
    return PathState(x, y, length, direction + turn, longitudinal_delta, lateral_delta, heading)


def _update_trend(coefficients: TrendCoefficients, trend: Trend, value: float) -> Trend:
    last, earlier, last_error, earlier_error, min_scale, error_weight = coefficients
    expected, scale, previous, previous_saturated = trend
    error = value - expected
    saturated = _saturate_error(error)
    return (
        last * value + earlier * previous + last_error * saturated + earlier_error * previous_saturated,
        min_scale + error_weight * abs(error - saturated) + 0.3 * scale + 0.03 * abs(value),
        value,
        saturated,
    )


def _saturate_error(error: float) -> float:
    return error / hypot(1.0, error / _ERROR_SATURATION)


def _forecast_heading(
    model: MotionModel, units: int, path_state: PathState, last_heading: tuple[float, float], turn: float
) -> NumberForecast:
    x, y, length, direction, longitudinal_delta, lateral_delta, _ = path_state
    last, last_error = last_heading
    confidence = length / (length + 5 * _MIN_STEP_LENGTH)
    change = confidence * (_HEADING_PER_TURN * turn * units + _HEADING_PER_DIRECTION_ERROR * (direction * units - last))

    def forecast_after_heading(heading: float) -> NumberForecast:
        error = heading - last - change
        corrected_trend = (
            lateral_delta[0] + _LATERAL_PER_HEADING_ERROR * length * (error - _saturate_error(error)) / units,
            *lateral_delta[1:],
        )
        return forecast_waypoint(
            model, units, PathState(x, y, length, direction, longitudinal_delta, corrected_trend, (heading, error))
        )

    return last + change, 0.3 + 0.3 * abs(last_error) + 0.1 * abs(change), forecast_after_heading


# The fitted forecast coefficients of each benchmark.


class InitialCoefficients(NamedTuple):
    """The scales of the first step, and the weights that predict its deltas from the prompt's ego motion."""

    longitudinal_scale: float
    lateral_scale: float
    speed_difference: float = 0.0
    acceleration: float = 0.0
    direction: float = 0.0


# Fitted by maximum likelihood on even-numbered rows only, so that the odd-numbered rows are held out:
#   navsim    35 human trajectories, and 2 outputs of the released model counted three times
#   roadwork  200 outputs of the released model; initial values are not fitted: five points are usually prefilled
#   apr1      100 outputs of the released model
#   sandbox   the expert's plans for the 200 even seeds below 400
MOTION_MODELS = {
    "navsim": MotionModel(
        longitudinal_delta=TrendCoefficients(1.22, -0.26, -0.5, 0.18, 1.29, 0.53),
        lateral_delta=TrendCoefficients(1.1, -0.14, -0.29, 0.36, 0.84, 0.1),
    ),
    "roadwork": MotionModel(
        longitudinal_delta=TrendCoefficients(-0.22, 0.04, -1.35, 0.45, 0.0, 0.76),
        lateral_delta=TrendCoefficients(0.46, 0.27, -1.17, 0.34, 0.34, 0.52),
    ),
    "apr1": MotionModel(
        longitudinal_delta=TrendCoefficients(0.8, -0.03, 1.4, 0.86, 0.7, 0.33),
        lateral_delta=TrendCoefficients(0.93, -0.08, 1.87, 1.15, 0.55, 0.34),
    ),
    "sandbox": MotionModel(
        longitudinal_delta=TrendCoefficients(0.84, 0.0, -0.49, 0.51, 0.77, 0.13),
        lateral_delta=TrendCoefficients(0.91, -0.01, -0.59, 0.45, 0.19, 0.82),
    ),
}
INITIAL_COEFFICIENTS = {
    "navsim": InitialCoefficients(
        longitudinal_scale=2.77, lateral_scale=1.87, speed_difference=0.31, acceleration=0.9, direction=1.71
    ),
    "roadwork": InitialCoefficients(longitudinal_scale=5.0, lateral_scale=4.0),
    "apr1": InitialCoefficients(longitudinal_scale=1.14, lateral_scale=1.81, speed_difference=2.49, direction=2.33),
    "sandbox": InitialCoefficients(longitudinal_scale=1.3, lateral_scale=1.05),
}


# Initializes a trajectory forecast from the ego motion in a prompt.


class _RecentMotion(NamedTuple):
    """Recent motion in the answer's coordinates (x + iy). The unit of time is the interval between waypoints.

    `first_point` is the (center, scale) of the first waypoint, if that is not one step from the origin.
    """

    last_step: complex
    earlier_step: complex
    speed: float
    acceleration: float = 0.0
    first_point: tuple[complex, float] | None = None


def forecast_from_prompt(prompt: str, prompt_format: PromptFormat) -> NumberForecast:
    """Returns the forecast of the first number of the answer to `prompt`."""
    units = 10**prompt_format.trajectory.decimals
    motion = _extract_recent_motion(prompt_format.name, prompt, units)
    model = MOTION_MODELS.get(prompt_format.name, MOTION_MODELS["navsim"])
    heading = (0.0, 0.0) if prompt_format.trajectory.dims == 3 else None
    if motion is None:
        step = 3.0 * units  # A typical step in urban traffic, also used as its scale.
        default_state = PathState(0.0, 0.0, step, 0.0, (0.0, step, 0.0, 0.0), (0.0, step / 50, 0.0, 0.0), heading)
        return forecast_waypoint(model, units, default_state)
    path_state = _make_initial_path_state(motion, INITIAL_COEFFICIENTS[prompt_format.name])._replace(heading=heading)
    if motion.first_point is None:
        return forecast_waypoint(model, units, path_state)
    center, scale = motion.first_point

    def forecast_y(x: float) -> NumberForecast:
        return center.imag, scale, lambda y: forecast_waypoint(model, units, path_state._replace(x=x, y=y))

    return center.real, scale, forecast_y


def _extract_recent_motion(format_name: str, prompt: str, units: int) -> _RecentMotion | None:
    if format_name == "roadwork":  # The path runs up the image, from the middle of its lower edge.
        return _RecentMotion(-16j, -16j, 16.0, first_point=(520 + 950j, 60.0))
    ego = parse_ego_state(prompt)
    if ego is None:
        return None
    speed, acceleration = ego.velocity[0] * units, ego.acceleration[0] * units
    history = parse_position_history(prompt) if format_name == "apr1" else ego.history
    match format_name, [complex(x * units, y * units) for x, y, *_ in history]:
        case "navsim", [_, earlier, last, *_]:
            # The speed in the prompt is 3% higher than the speed computed from the positions.
            return _RecentMotion(-last, last - earlier, speed * 0.5 * 0.968, acceleration * 0.5**2)
        case "apr1", [earlier, _, _, last, _, _, _, _]:
            # Despite its label, the history covers 1.5 s, and its fourth point is one 0.9 s step in the past. The
            # acceleration is unsigned, and the first waypoint is only 0.1 s ahead.
            earlier_step = (last - earlier) * 0.9 / 0.6
            return _RecentMotion(-last, earlier_step, speed * 0.9, first_point=(speed * 0.1, 0.3))
        case "sandbox", _:
            return _RecentMotion(speed * 0.5, speed * 0.5, speed * 0.5)
    return None


def _make_initial_path_state(motion: _RecentMotion, coefficients: InitialCoefficients) -> PathState:
    length = abs(motion.last_step)
    is_moving = min(length, abs(motion.earlier_step)) > 5
    direction = cmath.phase(motion.last_step) if is_moving else 0.0
    last_longitudinal = length - abs(motion.earlier_step)
    last_lateral = length * cmath.phase(motion.last_step / motion.earlier_step) if is_moving else 0.0
    longitudinal = (
        coefficients.speed_difference * (motion.speed - length) + coefficients.acceleration * motion.acceleration
    )
    lateral = -coefficients.direction * direction * length
    longitudinal_trend = (
        longitudinal,
        coefficients.longitudinal_scale + 0.1 * abs(longitudinal),
        last_longitudinal,
        0.0,
    )
    lateral_trend = (lateral, coefficients.lateral_scale + 0.1 * abs(lateral), last_lateral, 0.0)
    return PathState(0.0, 0.0, length, direction, longitudinal_trend, lateral_trend, None)
