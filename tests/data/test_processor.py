"""Each family's inputs, against transformers' processors and images whose pixel values encode their coordinates."""

import numpy as np
import pytest
import transformers
from PIL import Image
from transformers.models.got_ocr2.image_processing_pil_got_ocr2 import get_optimal_tiled_canvas

from latentvla_jax.data.images import ImageTiling, make_placeholder_image
from latentvla_jax.data.tokenizer import train_tokenizer
from latentvla_jax.utils.errors import InputError
from latentvla_jax.weights.backbone import create_backbone
from latentvla_jax.weights.hf_configs import BACKBONE_FAMILIES

TOKENIZER = train_tokenizer(["user\nassistant\n"])


def make_chat_processor(family, max_tiles=12, frame_size=(), max_pixels=4096**2, **vision):
    return create_backbone(TOKENIZER, {}, vision, family).make_chat_processor(64**2, max_pixels, max_tiles, frame_size)


def extract_tiles(chat, frame):
    arrays = chat.build_inputs([frame], "", [], 100_000)
    shapes = arrays["grids"] * chat.patch_size
    return [
        tile.ravel()[: height * width * 3].reshape(height, width, 3)
        for tile, (height, width) in zip(arrays["pixels"], shapes, strict=True)
    ]


@pytest.mark.parametrize("max_tiles", [1, 2, 6, 12, 40])
def test_tiling_selects_same_grid_as_transformers(max_tiles):
    rng, tiling = np.random.default_rng(0), ImageTiling(448, max_tiles)
    tied_sizes = rng.integers(1, 20, (200, 2)) * 112
    for height, width in np.concatenate([tied_sizes, rng.integers(1, 4000, (200, 2))]).tolist():
        tile_grid = tiling.select_tile_grids(height, width)[0]
        assert (tile_grid.columns, tile_grid.rows) == get_optimal_tiled_canvas(
            (height, width), (448, 448), 1, max_tiles
        )


@pytest.mark.parametrize(("size", "count"), [((1080, 1920), 9), ((300, 310), 1), ((900, 290), 4)])
def test_tiles_and_thumbnail_match_transformers_pixels(size, count):
    frame = np.random.default_rng(0).integers(0, 256, (*size, 3), np.uint8)
    processor_options = {"do_rescale": False, "do_normalize": False, "crop_to_patches": True}
    processor = transformers.GotOcr2ImageProcessorPil(size={"height": 448, "width": 448}, **processor_options)
    expected = np.stack(processor(Image.fromarray(frame))["pixel_values"]).transpose(0, 2, 3, 1)
    assert len(expected) == count
    np.testing.assert_array_equal(extract_tiles(make_chat_processor("internvl"), frame), expected)


@pytest.mark.parametrize("family", BACKBONE_FAMILIES)
def test_token_centers_match_pixel_coordinates(family):
    height, width = 600, 1000
    y, x = np.indices((height, width)) + 0.5
    frame = np.round(np.stack([x / width, y / height, 0 * x], -1) * 255).astype(np.uint8)
    chat = make_chat_processor(family)
    token_size = chat.patch_size * chat.merge_size
    token_means = [
        tile.reshape(len(tile) // token_size, token_size, -1, token_size, 3).mean((1, 3)).reshape(-1, 3)
        for tile in extract_tiles(chat, frame)
    ]
    centers, grid = chat.compute_token_centers(height, width), chat.compute_token_grid(height, width)
    np.testing.assert_allclose(centers, np.concatenate(token_means)[:, :2] / 255, atol=2 / 255)
    rows, columns = np.indices(grid.shape) + 0.5
    np.testing.assert_allclose(centers[grid], np.stack([columns / grid.shape[1], rows / len(grid)], -1), atol=1e-6)
    smolvlm_grids = dict.fromkeys(("idefics3", "smolvlm"), (8, 8))
    assert grid.shape == {"qwen3_vl": (19, 31), "qwen2_5_vl": (21, 36), "internvl": (32, 48), **smolvlm_grids}[family]


@pytest.mark.parametrize("family", BACKBONE_FAMILIES)
def test_image_spans_locate_image_tokens_and_following_tokens(family):
    chat, sizes = make_chat_processor(family), [(100, 300), (500, 400)]
    arrays = chat.build_inputs(
        [make_placeholder_image((*size, 3)) for size in sizes], "a<image>b<image>c", [1], 9999, after_image=[7, 8]
    )
    is_image = np.zeros_like(arrays["is_image"])
    for (start, count, next_index), size in zip(arrays["image_spans"], sizes, strict=True):
        is_image[start : start + count] = True
        assert count == len(chat.compute_token_centers(*size))
        assert arrays["tokens"][start + count : next_index].tolist() == [
            chat.tokenizer.token_to_id(chat.chat_template.image_end)
        ]
        assert arrays["tokens"][next_index : next_index + 2].tolist() == [7, 8]
    np.testing.assert_array_equal(arrays["is_image"], is_image)


def test_frame_size_resizes_once_and_overrides_pixel_limits():
    frame = np.random.default_rng(0).integers(0, 256, (1080, 1920, 3), np.uint8)
    chat = make_chat_processor("qwen2_5_vl", frame_size=(1120, 560), max_pixels=100**2)
    expected = Image.fromarray(frame).resize((1120, 560), Image.Resampling.BICUBIC)
    np.testing.assert_array_equal(extract_tiles(chat, frame), [expected])
    assert chat.compute_token_grid(7, 7).shape == (20, 40)


def test_fingerprint_depends_on_every_layout_setting():
    chat_processors = [
        # smolvlm has the same layout as idefics3.
        *(make_chat_processor(family, patch_size=16) for family in BACKBONE_FAMILIES if family != "smolvlm"),
        make_chat_processor("internvl", patch_size=16, max_tiles=6),
        make_chat_processor("qwen3_vl", frame_size=(64, 32)),
        make_chat_processor("qwen3_vl", max_pixels=100**2),
        create_backbone(TOKENIZER, {}, {}).with_tokens(["new"]).make_chat_processor(64**2, 4096**2, 12),
    ]
    assert len({chat.fingerprint for chat in chat_processors}) == len(chat_processors)
    assert make_chat_processor("qwen3_vl").fingerprint == chat_processors[0].fingerprint


@pytest.mark.parametrize(
    "options",
    [
        {"max_tiles": 0},
        {"max_tiles": 10**9},
        {"frame_size": (5,)},
        {"frame_size": (0, 5)},
        {"frame_size": (10**6,) * 2},
    ],
)
def test_chat_processor_rejects_invalid_sizes(options):
    with pytest.raises(InputError, match=next(iter(options))):
        make_chat_processor("internvl", **options)
