"""The geometry to render for a scene: ground polygons and solid boxes, each with a color and a class."""

from typing import NamedTuple

import numpy as np

from latentvla_jax.driving.scene import STATIONARY_SPEED, Scene, Track, TrafficLight

CLASSES = ("sky", "verge", "road", "marking", "car", "truck", "pedestrian", "traffic light")

Color = tuple[int, int, int]

SKY_COLOR = (150, 195, 245)
_VERGE_COLOR = (165, 190, 115)
_ROAD_COLOR = (45, 45, 52)
_MARKING_COLOR = (235, 235, 235)
_POLE_COLOR = (90, 90, 90)
_SIGNAL_COLORS = {"red": (255, 20, 20), "green": (0, 255, 130)}
# Agents are never red or green, which are reserved for signals.
_AGENT_COLORS = {
    "car": ((50, 100, 235), (105, 90, 225), (40, 140, 215)),
    "truck": ((255, 200, 30),),
    "pedestrian": ((190, 60, 200),),
}
_GROUND_PLANE = 1000.0 * np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]])
_STOP_BAND_WIDTH = 3.0  # Meters. A stop line of realistic width would be thinner than a pixel.


class GroundPolygon(NamedTuple):
    """A `polygon` [N, 2] on the ground."""

    polygon: np.ndarray
    color: Color
    category: str


class SolidBox(NamedTuple):
    """A `box` [7] whose rear face may be a lamp of another color."""

    box: np.ndarray
    color: Color
    category: str
    rear_lamp_color: Color | None = None


def make_ground_polygons(scene: Scene) -> list[GroundPolygon]:
    """Returns the ground polygons of `scene` in drawing order."""
    return [
        GroundPolygon(_GROUND_PLANE, _VERGE_COLOR, "verge"),
        *(GroundPolygon(polygon, _ROAD_COLOR, "road") for polygon in scene.drivable),
        *(GroundPolygon(polygon, _MARKING_COLOR, "marking") for polygon in scene.markings),
        *(_make_stop_band(light) for light in scene.lights),
    ]


def make_solid_boxes(scene: Scene, time: float) -> list[SolidBox]:
    """Returns the boxes of all traffic lights and agents at `time`."""
    signals = [solid for light in scene.lights for solid in _make_traffic_light_solids(light)]
    return signals + [_make_agent_solid(track, time) for track in scene.tracks]


def _make_stop_band(light: TrafficLight) -> GroundPolygon:
    """Returns the road just past the stop line, in the color of `light`, so that a small image shows its state."""
    right, left = light.stop_line
    lateral = left - right
    forward = np.array([lateral[1], -lateral[0]]) * (_STOP_BAND_WIDTH / np.hypot(*lateral))
    return GroundPolygon(
        np.array([right, left, left + forward, right + forward]), _SIGNAL_COLORS[light.state], "marking"
    )


def _make_traffic_light_solids(light: TrafficLight) -> tuple[SolidBox, SolidBox]:
    x, y, z, _, _, height, heading = light.box.tolist()
    clearance = z - height / 2
    pole = np.array([x, y, clearance / 2, 0.4, 0.4, clearance, heading])
    color = _SIGNAL_COLORS[light.state]
    return SolidBox(pole, _POLE_COLOR, "traffic light"), SolidBox(light.box, color, "traffic light", color)


def _make_agent_solid(track: Track, time: float) -> SolidBox:
    colors = _AGENT_COLORS[track.category]
    is_braking = track.category != "pedestrian" and not track.parked and track.compute_speed(time) < STATIONARY_SPEED
    brake_light = _SIGNAL_COLORS["red"] if is_braking else None
    return SolidBox(track.box_at(time), colors[track.id % len(colors)], track.category, brake_light)
