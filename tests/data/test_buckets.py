import numpy as np
import pytest

from latentvla_jax.data.batch import TokenArrayNames, round_up_to_bucket
from latentvla_jax.data.input_pipeline import DataLoader, count_token_positions, plan_buckets
from latentvla_jax.data.sample import Sample

TOKEN_ARRAY_NAMES = TokenArrayNames(("tokens", "language_target", "visual_target"), ("pixels",))


def make_shape_tables(seed, sample_count=6000):
    """Returns the exact and the rounded shapes of samples with 3 image sizes, 1 or 4 images, and optional futures."""
    rng = np.random.default_rng(seed)
    image_counts, tokens_per_image = (
        rng.choice([1, 4], sample_count, p=[0.8, 0.2]),
        rng.choice([220, 1400, 2040], sample_count),
    )
    exact = {
        "tokens": (image_counts * tokens_per_image + rng.integers(300, 520, sample_count))[:, None],
        "pixels": np.stack([image_counts, 4 * tokens_per_image], -1),
        "language_target": rng.integers(40, 110, (sample_count, 1)),
        "visual_target": rng.choice([1, 2525], (sample_count, 1), p=[0.1, 0.9]),
    }
    rounded = {key: np.vectorize(lambda size: round_up_to_bucket(int(size)))(sizes) for key, sizes in exact.items()}
    rounded["pixels"][:, 0] = image_counts
    return exact, rounded


def make_data_loader(table, steps, batch_size=16):
    def encode(sample):
        index = int(sample.source_location)
        return {key: np.zeros(shapes[index], np.int8) for key, shapes in table.items()} | {"id": np.array(index)}

    samples = [Sample(str(index), [], "") for index in range(len(table["tokens"]))]
    return DataLoader(
        samples,
        encode,
        batch_size,
        7,
        steps,
        table | {"id": np.zeros((len(samples), 0), int)},
        token_array_names=TOKEN_ARRAY_NAMES,
    )


@pytest.mark.parametrize("seed", range(3))
def test_buckets_pad_under_10_percent_and_keep_every_sample(seed):
    exact, table = make_shape_tables(seed)
    loader = make_data_loader(table, steps=1125)  # Three epochs, over two windows.
    assignments = [loader.get_sample_and_shapes(step, batch_index) for step in range(1125) for batch_index in range(16)]
    assert (np.bincount([index for index, _ in assignments]) == 3).all()
    assert all((table[key][index] <= shapes[key]).all() for index, shapes in assignments[::7] for key in table)
    padded_positions = (
        sum(
            count_token_positions({key: np.array(shapes[key]) for key in table}, TOKEN_ARRAY_NAMES)
            for _, shapes in assignments[::16]
        )
        * 16
    )
    assert 3 * count_token_positions(exact, TOKEN_ARRAY_NAMES).sum() > 0.9 * padded_positions
    assert 3 * count_token_positions(exact, TOKEN_ARRAY_NAMES).sum() < 0.5 * len(assignments) * count_token_positions(
        {key: shapes.max(0) for key, shapes in table.items()}, TOKEN_ARRAY_NAMES
    )


def test_buckets_merge_samples_of_equal_size():
    exact, table = make_shape_tables(0)
    has_same_size = (exact["pixels"] == [1, 8160]).all(-1) & (exact["visual_target"][:, 0] > 1)
    assert (
        len(make_data_loader({key: shapes[has_same_size] for key, shapes in table.items()}, 1000).buckets.shapes) == 1
    )


def test_data_loader_returns_each_hosts_shard_from_any_step():
    loader = make_data_loader(make_shape_tables(0, 200)[1], steps=40, batch_size=4)
    assert len(loader.buckets.shapes) > 1
    global_batches = list(loader.iterate_batches(0, threads=2))
    for batch_indices in ([0, 2], [1, 3]):
        for local_batch, batch in zip(loader.iterate_batches(25, 2, batch_indices), global_batches[25:], strict=True):
            assert all(np.array_equal(local_batch[key], batch[key][batch_indices]) for key in batch)


def test_buckets_depend_on_declared_arrays_and_not_on_their_names():
    _, table = make_shape_tables(0, 500)
    expected = plan_buckets(table, 1000, TOKEN_ARRAY_NAMES)
    renamed = dict(zip("abcd", table.values(), strict=True)) | {"undeclared_target": table["tokens"][::-1]}
    actual = plan_buckets(renamed, 1000, TokenArrayNames(("a",), patches=("b",)).extend(sequences=("c", "d")))
    assert len(expected.shapes) > 1
    np.testing.assert_array_equal(actual.index, expected.index)
