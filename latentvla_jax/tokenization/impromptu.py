"""Writes and parses the prompt of the Impromptu benchmark, which states the motion at every past pose.

The text is that of the official OneVL test rows. Rows with three past poses use one wording. The rows that come from
nuScenes have up to six, and differ from it in three details. The stated integer speed is the current one, as in those
rows. Most other official rows derive it from their future waypoints, which an ego state does not have.
"""

import math
import re

import numpy as np
from numpy.typing import ArrayLike

from latentvla_jax.driving.scene import STEP_SECONDS, EgoState
from latentvla_jax.tokenization.trajectory import DECIMAL_PATTERN, TrajectoryFormat, to_finite_array
from latentvla_jax.utils.errors import InputError, make_unknown_name_error

IMPROMPTU_REQUEST = "predict the vehicle's movement trajectory for the next 5 seconds (sampled every 0.5 seconds)"
IMPROMPTU_COMMANDS = {
    "MOVE FORWARD": "go straight",
    "TURN LEFT": "turn left",
    "TURN RIGHT": "turn right",
    "MOVE FORWARD AND TURN LEFT": "go straight and turn left",
    "MOVE FORWARD AND TURN RIGHT": "go straight and turn right",
}

_DEFAULT_HISTORY_LENGTH = 3
_MAX_HISTORY_LENGTH = 6
_MIN_HEADING_DISTANCE = 0.25  # Meters. The direction of a shorter displacement is dominated by rounding.
_NUMBER_FORMAT = TrajectoryFormat(points=1, dims=2, decimals=2)

_TEMPLATE = (
    "You are an autonomous driving expert system, and you can access:\n"
    "1. Ego vehicle speed information: Your current speed is {speed} m/s. \n"
    "2. Navigation information: the navigation command is {command}. \n"
    "3. Front view of the vehicle: front view <image>. \n"
    "4. Ego vehicle pose over the past 1.5 seconds: Provided are the previous ego vehicle {status_noun} recorded over "
    "the last {seconds:.1f} seconds (at 0.5-second intervals). This includes the x and y coordinates of the ego "
    "vehicle. Positive x means forward direction while positive y means leftwards. The data is presented in the "
    "format [x, y]:{separator}{statuses}. \n"
    "Based on the above navigation information, ego vehicle speed information, multi-view camera images, and ego "
    "vehicle pose over the past 1.5 seconds, infer the vehicle's future driving plan, analyze the reasons for it, and "
    f"finally {IMPROMPTU_REQUEST}, including x and y coordinates in the BEV view (unit: meters). Positive x indicates "
    "the forward direction, and positive y indicates the left direction. \n"
    "Strictly follow the output format below:\n"
    "<think>\n<decision>KEEP,STRAIGHT.</decision>\n"
    "<cause> The decision to maintain the current speed and go straight is likely due to the clear road ahead and the "
    "absence of immediate obstacles or traffic, ensuring a smooth and safe continuation of the journey. The navigation "
    "command to turn right after going straight suggests that the current path is part of a planned route, "
    "necessitating adherence to the given directions.</cause></think>\n"
    "<answer> [[5.28, -0.01], [10.42, -0.02], [15.39, -0.05], [20.15, -0.10], [24.67, -0.17], [28.90, -0.28], "
    "[32.86, -0.41], [36.56, -0.55], [40.01, -0.70], [43.21, -0.85]].\n</answer>\n"
)
_STATUS_TEMPLATE = "(t-{}s) [{}, {}], Acceleration: X {}, Y {} m/s^2, Velocity: X {}, Y {} m/s"
_STATUS_PATTERN = re.compile(f"({DECIMAL_PATTERN})".join(map(re.escape, _STATUS_TEMPLATE.split("{}"))), re.ASCII)
_COMMAND_PATTERN = re.compile(r"the navigation command is '?([a-z ]{1,60}+)'?\.")


def format_impromptu_question(ego: EgoState) -> str:
    """Returns the prompt for `ego`, with one image tag. Past velocities and accelerations are estimated if missing."""
    if ego.command not in IMPROMPTU_COMMANDS:
        raise make_unknown_name_error("command", str(ego.command), IMPROMPTU_COMMANDS)
    if (pose_count := len(ego.history)) not in range(1, _MAX_HISTORY_LENGTH + 1):
        raise InputError(
            f"The ego history must have 1 to {_MAX_HISTORY_LENGTH} poses {STEP_SECONDS} s apart "
            f"(usually {_DEFAULT_HISTORY_LENGTH}), got {pose_count}."
        )
    statuses = _compute_statuses(ego)
    times = STEP_SECONDS * np.arange(pose_count, -1, -1)
    status_texts = (
        _STATUS_TEMPLATE.format(*map(_NUMBER_FORMAT.format_number, row)) for row in np.column_stack([times, statuses])
    )
    command, is_nuscenes_wording = IMPROMPTU_COMMANDS[ego.command], pose_count != _DEFAULT_HISTORY_LENGTH
    return _TEMPLATE.format(
        speed=int(math.hypot(*statuses[-1, 4:])),
        command=f"'{command}'" if is_nuscenes_wording else command,
        status_noun="status" if is_nuscenes_wording else "statuses",
        separator="" if is_nuscenes_wording else "\n",
        seconds=times[0],
        statuses=", ".join(status_texts),
    )


def _compute_statuses(ego: EgoState) -> np.ndarray:
    """Returns (x, y, ax, ay, vx, vy) [past poses + 1, 6] at each past pose and at the current pose."""
    history = to_finite_array(ego.history, (len(ego.history), 3), "The ego history (x, y, heading)")
    poses = np.vstack([history, np.zeros(3)])
    rotations = np.exp(1j * poses[:, 2])

    def to_complex(vectors: np.ndarray) -> np.ndarray:
        return vectors[:, 0] + 1j * vectors[:, 1]

    def complete_series(name: str, current: ArrayLike, past: ArrayLike, integral: np.ndarray) -> np.ndarray:
        """Returns the `past` and `current` vectors. `integral` is differentiated if `past` is empty."""
        if np.size(past):
            vectors = to_finite_array(past, (len(history), 2), f"The ego's past {name}")
        else:
            derivative = np.gradient(integral, STEP_SECONDS, edge_order=min(len(history), 2)) / rotations
            vectors = np.column_stack([derivative.real, derivative.imag])[:-1].round(6) + 0.0  # Avoids "-0.0".
        return np.vstack([vectors, to_finite_array(current, (2,), f"The ego {name}")])

    velocities = complete_series("velocity", ego.velocity, ego.history_velocities, to_complex(poses))
    accelerations = complete_series(
        "acceleration", ego.acceleration, ego.history_accelerations, to_complex(velocities) * rotations
    )
    return np.column_stack([poses[:, :2], accelerations, velocities])


def parse_impromptu_ego_state(prompt: str) -> EgoState | None:
    """Returns the ego state in an Impromptu prompt, or None. The prompt has no headings, so they are estimated."""
    statuses = [tuple(map(float, numbers)) for numbers in _STATUS_PATTERN.findall(prompt)]
    if not statuses or [status[0] / STEP_SECONDS for status in reversed(statuses)] != list(range(len(statuses))):
        return None
    *past, current = statuses
    positions = [status[1:3] for status in statuses]
    command = _COMMAND_PATTERN.search(prompt)
    return EgoState(
        velocity=current[5:],
        acceleration=current[3:5],
        history=tuple(
            (*position, heading) for position, heading in zip(positions, _estimate_headings(positions), strict=False)
        ),
        command=command[1].replace("go straight", "move forward").upper() if command else EgoState.command,
        history_velocities=tuple(status[5:] for status in past),
        history_accelerations=tuple(status[3:5] for status in past),
    )


def _estimate_headings(positions: list[tuple[float, ...]]) -> list[float]:
    """Returns the heading at each position but the last, parallel to the chord between its neighbors."""
    heading, headings = 0.0, []
    for index in reversed(range(len(positions) - 1)):
        (start_x, start_y), (end_x, end_y) = positions[max(index - 1, 0)], positions[index + 1]
        if math.hypot(end_x - start_x, end_y - start_y) > _MIN_HEADING_DISTANCE:
            # The remainder modulo pi keeps the heading of a reversing vehicle.
            heading += math.remainder(math.atan2(end_y - start_y, end_x - start_x) - heading, math.pi)
        headings.append(round(math.remainder(heading, 2 * math.pi), 4))
    return headings[::-1]
