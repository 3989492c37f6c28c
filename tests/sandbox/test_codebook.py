import numpy as np
import pytest

from latentvla_jax.sandbox.codebook import FrameCodebook
from latentvla_jax.sandbox.render import render
from latentvla_jax.sandbox.world import make_scene


def make_noise(*shape):
    return np.random.default_rng(0).integers(0, 256, shape, np.uint8)


def test_encode_selects_nearest_patch():
    codebook, frame = FrameCodebook(make_noise(16, 4, 4, 3)), make_noise(8, 12, 3)[::-1]
    grid = codebook.encode(frame)
    assert grid.shape == (2, 3)
    for row, column in np.ndindex(2, 3):
        window = np.s_[4 * row : 4 * row + 4, 4 * column : 4 * column + 4]
        nearest = np.square(codebook.patches - frame[window].astype(int)).sum(axis=(1, 2, 3)).argmin()
        assert grid[row, column] == nearest
        np.testing.assert_array_equal(codebook.decode(grid)[window], codebook.patches[nearest])


def test_fit_is_lossless_with_fewer_patches_than_codes():
    frame = make_noise(16, 16, 3)
    codebook = FrameCodebook.fit([frame], codes=10)
    np.testing.assert_array_equal(codebook.decode(codebook.encode(frame)), frame)


def test_fit_is_deterministic_and_reconstructs_held_out_frames():
    frames = np.array([render(make_scene(seed), size=(64, 32)) for seed in range(120)])
    codebook = FrameCodebook.fit(frames[:100], codes=128)
    np.testing.assert_array_equal(codebook.patches, FrameCodebook.fit(frames[:100], codes=128).patches)
    held_out = frames[100:].astype(float)
    decoded = np.array([codebook.decode(codebook.encode(frame)) for frame in frames[100:]])
    assert np.square(decoded - held_out).mean() < 0.25 * held_out.var(axis=0).mean()


def test_codebook_rejects_invalid_frame_size_and_codes():
    codebook = FrameCodebook(make_noise(4, 8, 8, 3))
    with pytest.raises(ValueError, match="20x16"):
        codebook.encode(make_noise(16, 20, 3))
    with pytest.raises(ValueError, match="0 to 3"):
        codebook.decode(np.array([[0, -1]]))
