"""Draws the perception images of several scenes in one PNG file."""

from collections.abc import Mapping, Sequence

import numpy as np
from etils import epath
from PIL import Image, ImageDraw

from latentvla_jax.utils.files import open_atomic_path

_GRID_WIDTH, _TILE_HEIGHT, _CAPTION_HEIGHT, _TILE_GAP = 1600, 220, 16, 6


def draw_perception_grid(path: epath.Path, scenes: Sequence[Mapping[str, np.ndarray]]) -> None:
    """Lays out captioned images of equal height from left to right. Each scene starts a new row."""
    tiles, top = [], _TILE_GAP
    for images in scenes:
        left = _TILE_GAP
        for caption, pixels in images.items():
            image = Image.fromarray(pixels).convert("RGB")
            scale = min(_TILE_HEIGHT / image.height, (_GRID_WIDTH - 2 * _TILE_GAP) / image.width)
            size = max(round(scale * image.width), 1), max(round(scale * image.height), 1)
            if left + size[0] > _GRID_WIDTH:
                left, top = _TILE_GAP, top + _CAPTION_HEIGHT + _TILE_HEIGHT + _TILE_GAP
            tile = Image.new("RGB", (size[0], _CAPTION_HEIGHT + size[1]), "white")
            ImageDraw.Draw(tile).text((0, 0), caption, "black", font_size=12)
            tile.paste(
                image.resize(size, Image.Resampling.NEAREST if scale > 1 else Image.Resampling.BOX),
                (0, _CAPTION_HEIGHT),
            )
            tiles.append((tile, (left, top)))
            left += size[0] + _TILE_GAP
        top += _CAPTION_HEIGHT + _TILE_HEIGHT + 4 * _TILE_GAP
    canvas = Image.new("RGB", (max((x + tile.width for tile, (x, _) in tiles), default=0) + _TILE_GAP, top), "white")
    for tile, corner in tiles:
        canvas.paste(tile, corner)
    with open_atomic_path(path) as temporary_path:
        canvas.save(temporary_path, "png")
