"""A k-means frame tokenizer, which maps each square patch to the nearest learned patch."""

import dataclasses
from collections.abc import Iterable

import numpy as np

_MAX_PATCHES = 8192  # With `_KMEANS_ITERATIONS`, this bounds the run time of `fit`.
_KMEANS_ITERATIONS = 8


@dataclasses.dataclass(frozen=True, eq=False)
class FrameCodebook:
    """A codebook of `patches`, uint8 [codes, p, p, 3]."""

    patches: np.ndarray

    @classmethod
    def fit(cls, frames: Iterable[np.ndarray], codes: int = 256, patch: int = 8, seed: int = 0) -> "FrameCodebook":
        """Runs k-means on the patches of uint8 `frames`, each [height, width, 3]."""
        rng = np.random.default_rng(seed)
        points = np.concatenate([_split_patches(frame, patch).reshape(-1, patch * patch * 3) for frame in frames])
        points = _center_pixels(points[rng.permutation(len(points))[:_MAX_PATCHES]])
        centroids = _init_centroids(points, codes, rng)
        for _ in range(_KMEANS_ITERATIONS):
            nearest = _find_nearest_centroids(points, centroids)
            for code in np.unique(nearest):
                centroids[code] = points[nearest == code].mean(axis=0)
        return cls((centroids + 128).round().astype(np.uint8).reshape(codes, patch, patch, 3))

    def encode(self, frame: np.ndarray) -> np.ndarray:
        """Returns the int32 codes [height / p, width / p] of a uint8 `frame` [height, width, 3]."""
        grid = _split_patches(frame, self.patches.shape[1])
        centroids = _center_pixels(self.patches.reshape(len(self.patches), -1))
        codes = _find_nearest_centroids(_center_pixels(grid.reshape(-1, grid.shape[2])), centroids)
        return codes.reshape(grid.shape[:2]).astype(np.int32)

    def decode(self, grid: np.ndarray) -> np.ndarray:
        """Returns the uint8 frame [rows * p, columns * p, 3] for the codes in `grid` [rows, columns]."""
        grid = np.asarray(grid)
        if grid.min() < 0 or grid.max() >= len(self.patches):
            raise ValueError(
                f"Codes must be in the range 0 to {len(self.patches) - 1}, got {grid.min()} to {grid.max()}."
            )
        return self.patches[grid].swapaxes(1, 2).reshape(len(grid) * self.patches.shape[1], -1, 3)


def _split_patches(frame: np.ndarray, patch: int) -> np.ndarray:
    """Returns the flattened patches [rows, columns, patch * patch * 3] of `frame`."""
    height, width, _ = frame.shape
    if height % patch or width % patch:
        raise ValueError(f"Frame size {width}x{height} is not divisible by patch={patch}.")
    rows, columns = height // patch, width // patch
    return frame.reshape(rows, patch, columns, patch, 3).swapaxes(1, 2).reshape(rows, columns, -1)


def _center_pixels(pixels: np.ndarray) -> np.ndarray:
    """Returns `pixels` - 128. Dot products of 8x8 patches are then exact in float32, so codes do not depend on BLAS."""
    return pixels.astype(np.float32) - 128


def _find_nearest_centroids(points: np.ndarray, centroids: np.ndarray) -> np.ndarray:
    """Returns the index [N] of the nearest of `centroids` [K, D] to each of `points` [N, D]."""
    return (points @ centroids.T - np.einsum("kd,kd->k", centroids, centroids) / 2).argmax(axis=1)


def _init_centroids(points: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Returns k-means++ initial centroids [count, D].

    Most patches are one color, so uniform sampling gives duplicates.
    """
    norms = np.einsum("nd,nd->n", points, points)
    squared_distances = np.full(len(points), np.inf)
    selected_indices = [0]
    while len(selected_indices) < count:
        squared_distances = np.minimum(
            squared_distances, norms + norms[selected_indices[-1]] - 2 * (points @ points[selected_indices[-1]])
        )
        cumulative = np.maximum(squared_distances, 0.0).cumsum()
        selected_indices.append(int(cumulative.searchsorted(rng.random() * cumulative[-1])))
    return points[selected_indices]
