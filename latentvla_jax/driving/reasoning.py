"""Rule-generated reasoning text: the road, the critical object, then the decision."""

import math

import numpy as np

from latentvla_jax.driving.geometry import locate_on_line, wrap_angle
from latentvla_jax.driving.scene import EGO_FRONT, EGO_WIDTH, STATIONARY_SPEED, STEP_SECONDS, Lane, Scene, Track

_MAX_OBJECT_DISTANCE = 40.0  # Meters ahead within which an object or a light is mentioned.
_BEND_LOOKAHEAD = 20.0  # Meters ahead at which the road's direction is measured.
_TURN_THRESHOLD = 0.15  # Radians.
_SPEED_CHANGE_THRESHOLD = 1.0  # m/s over the complete plan.
_STOP_SPEED_THRESHOLD = 1.0  # m/s. A plan with a lower final speed is a stop.
_MAX_EDGE_DISTANCE = 3.0  # Meters from the ego's side within which a road edge is mentioned.
_DEFAULT_LANE_WIDTH = 3.5


def describe(scene: Scene) -> str:
    """Returns up to four sentences. The road's shape requires `scene.route`, and its edge `scene.edges`."""
    sentences = [] if scene.route is None else [_describe_road(scene, scene.route)]
    if scene.edges:
        sentences.append(_describe_edge(scene))
    sentences.append(_describe_critical_object(scene, scene.route or _make_lane_from_future(scene)))
    return " ".join([*sentences, f"So the ego should {meta_action(scene)}."])


def meta_action(scene: Scene) -> str:
    """Returns the action of the ground-truth future, such as "decelerate and keep lane"."""
    return f"{_classify_speed_action(scene)} and {_classify_steering_action(scene)}"


def _classify_speed_action(scene: Scene) -> str:
    previous_point = scene.future[-2, :2] if len(scene.future) > 1 else (0.0, 0.0)
    final_speed = math.dist(previous_point, scene.future[-1, :2]) / STEP_SECONDS
    speed_change = final_speed - math.hypot(*scene.ego.velocity)
    if final_speed < _STOP_SPEED_THRESHOLD:
        return "stop"
    if abs(speed_change) < _SPEED_CHANGE_THRESHOLD:
        return "maintain speed"
    return "accelerate" if speed_change > 0 else "decelerate"


def _classify_steering_action(scene: Scene) -> str:
    heading = scene.future[-1, 2]
    if scene.ego.command != "MOVE FORWARD" and abs(heading) > _TURN_THRESHOLD:
        return f"turn {_get_side(heading)}"
    if scene.route is not None:
        offset = locate_on_line(scene.future[-1:, :2], scene.route.centreline)[1][0]
        if abs(offset) > scene.route.width / 2:
            return f"change to the {_get_side(offset)} lane"
    return "keep lane"


def _describe_road(scene: Scene, route: Lane) -> str:
    if scene.lights:
        return "The road leads to a junction."
    headings = locate_on_line(np.array([[0.0, 0.0], [_BEND_LOOKAHEAD, 0.0]]), route.centreline)[2]
    heading_change = wrap_angle(headings[1] - headings[0])
    if abs(heading_change) < _TURN_THRESHOLD:
        return "The road runs straight ahead."
    return f"The road curves to the {_get_side(heading_change)}."


def _describe_edge(scene: Scene) -> str:
    """Describes the nearest road edge to the side of the rear axle or the front bumper."""
    segments = np.concatenate([np.hstack([edge[:-1], edge[1:]]) for edge in scene.edges])
    offsets = []
    for x in (0.0, EGO_FRONT):
        x0, y0, x1, y1 = segments[(segments[:, 0] > x) != (segments[:, 2] > x)].T
        offsets += (y0 + (y1 - y0) * (x - x0) / (x1 - x0)).tolist()
    offset = min(offsets, key=abs, default=math.inf)
    gap = max(abs(offset) - EGO_WIDTH / 2, 0.0)
    return (
        f"The road's edge is {gap:.1f} m to the {_get_side(offset)}."
        if gap < _MAX_EDGE_DISTANCE
        else "No road edge is near."
    )


def _make_lane_from_future(scene: Scene) -> Lane:
    """Returns a substitute route for a scene without a map: the ground-truth path, extended in a straight line."""
    points = [np.zeros(2)]
    for point in scene.future[:, :2]:
        if math.dist(point, points[-1]) > 1.0:  # Shorter steps are dominated by noise.
            points.append(point)
    heading = scene.future[-1, 2]
    extension = points[-1] + 2 * _MAX_OBJECT_DISTANCE * np.array([math.cos(heading), math.sin(heading)])
    return Lane(np.array([*points, extension]), _DEFAULT_LANE_WIDTH)


def _describe_critical_object(scene: Scene, route: Lane) -> str:
    """Describes the nearest agent or red light in the lane, or otherwise a green light."""
    tracks = [track for track in scene.tracks if track.times[0] <= 0 <= track.times[-1]]
    names = [_describe_track(track) for track in tracks] + [f"{light.state} light" for light in scene.lights]
    positions = [track.box_at(0.0)[:2] for track in tracks]
    positions += [light.stop_line.mean(axis=0) for light in scene.lights]
    arc_lengths, offsets, _ = locate_on_line(np.array([(0.0, 0.0), *positions]), route.centreline)
    candidates = [
        (name == "green light", distance, name)
        for name, distance, offset in zip(names, arc_lengths[1:] - arc_lengths[0], offsets[1:], strict=True)
        if 0 < distance < _MAX_OBJECT_DISTANCE and abs(offset) < route.width / 2
    ]
    if not candidates:
        return "There is nothing in the lane ahead."
    _, distance, name = min(candidates)
    return f"There is a {name} {distance:.0f} m ahead."


def _describe_track(track: Track) -> str:
    return f"{'stopped' if track.compute_speed(0.0) < STATIONARY_SPEED else 'moving'} {track.category}"


def _get_side(signed_value: float) -> str:
    return "left" if signed_value > 0 else "right"
