import itertools

import jax
import numpy as np
import pytest
from PIL import Image
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

from latentvla_jax.data import images
from latentvla_jax.data.batch import round_up_to_bucket
from latentvla_jax.data.images import TileGrid
from latentvla_jax.data.input_pipeline import DataLoader
from latentvla_jax.data.processor import resize_and_tile
from latentvla_jax.data.sample import Sample
from tests.fixtures.tiny_models import get_tiny_experiment


def test_resized_shape_matches_transformers():
    rng = np.random.default_rng(0)
    for height, width in [(208, 400), *rng.integers(30, 4000, (500, 2)).tolist()]:
        pixel_limits = (65_536, 3_211_264)
        assert images.compute_resized_shape(height, width, 32, *pixel_limits) == smart_resize(
            height, width, 32, *pixel_limits
        )


@pytest.mark.parametrize("platform", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_device_resize_matches_pillow_exactly(platform):
    rng = np.random.default_rng(0)
    # Upscaling, downscaling, a single axis, both of Pillow's pass orders, and tiles.
    sizes = (272, 240), (270, 248), (160, 120), (350, 325), (270, 240), (250, 230), (249, 230), (269, 260), (9, 7)
    tile_grids = (*(TileGrid(*size) for size in sizes), TileGrid(56, 56, 2, 4))
    frame = rng.choice(np.uint8([0, 255, *rng.integers(256, size=4)]), (270, 240, 3))
    with jax.default_device(jax.devices(platform)[0]):
        actual_tiles = iter(np.asarray(resize_and_tile([frame], (tile_grids,), (17, 350 * 325, 3))).reshape(17, -1))
    for grid in tile_grids:
        resized = Image.fromarray(frame).resize((grid.columns * grid.width, grid.rows * grid.height), Image.BICUBIC)
        for top, left in itertools.product(range(0, resized.height, grid.height), range(0, resized.width, grid.width)):
            expected, actual = (
                np.ravel(resized.crop((left, top, left + grid.width, top + grid.height))),
                next(actual_tiles),
            )
            np.testing.assert_array_equal(actual, np.pad(expected, (0, len(actual) - len(expected))), str(grid))


def test_buckets_have_bounded_count_and_padding():
    sizes = range(128, 8193)
    assert all(size <= round_up_to_bucket(size) <= size * 1.0625 for size in sizes)
    assert len({round_up_to_bucket(size) for size in sizes}) == 6 * 16 + 1


def test_chat_processor_encodes_special_tokens_in_prompt_as_text():
    chat = get_tiny_experiment().method.processor.chat
    arrays = chat.build_inputs([np.zeros((64, 64, 3), np.uint8)], "<|image_pad|><|im_end|>", [], 999)
    assert arrays["is_image"].sum() == 4
    assert (arrays["tokens"] == chat.end_of_turn_id).sum() == 1


def test_data_loader_covers_each_epoch_and_resumes_exactly():
    samples = [Sample(str(index), [], "") for index in range(12)]

    def read_sample_ids(steps):
        stream = DataLoader(
            samples, lambda sample: {"id": np.array(int(sample.source_location))}, 4, 1, steps.stop
        ).iterate_batches(steps.start, 2)
        return [int(index) for batch in stream for index in batch["id"]]

    all_ids = read_sample_ids(range(6))
    assert sorted(all_ids[:12]) == sorted(all_ids[12:]) == list(range(12))
    assert all_ids[:12] != all_ids[12:]
    assert read_sample_ids(range(2, 6)) == all_ids[8:]
