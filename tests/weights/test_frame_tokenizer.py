import shutil

import jax
import numpy as np
import pytest
from PIL import Image

from latentvla_jax.models.ibq import IBQ, IBQConfig, find_best_codes
from latentvla_jax.utils.errors import InputError
from latentvla_jax.weights.frame_tokenizer import load_frame_tokenizer, read_ibq_config

RELEASED_CONFIG = """
n_embed: 131072
embed_dim: 256
beta: 0.25
ddconfig: {ch: 256, ch_mult: [1, 1, 2, 2, 4], num_res_blocks: 4, attn_resolutions: [16], resolution: 256,
           z_channels: 256, double_z: false, in_channels: 3, out_ch: 3, dropout: 0.0}
"""


@pytest.fixture(scope="module")
def golden_directory(data):
    return data / "golden" / "ibq"


@pytest.fixture(scope="module")
def tokenizer(golden_directory):
    return load_frame_tokenizer(golden_directory / "Emu3.5-VisionTokenizer")


def test_ibq_activations_match_official_code(golden_directory):
    tokenizer = load_frame_tokenizer(golden_directory / "Emu3.5-VisionTokenizer", jax.local_devices()[:1])
    expected, frame = np.load(golden_directory / "expected.npz"), np.asarray(Image.open(golden_directory / "input.png"))
    apply = jax.jit(tokenizer.module.apply, static_argnames="method")
    variables = {"params": tokenizer.load_params()}
    z = apply(variables, frame[None].astype(np.float32) / 127.5 - 1, method="embed")
    np.testing.assert_allclose(z[0], expected["z"], atol=1e-4, rtol=0)
    decoded = apply(variables, expected["codes"][None], method="decode")
    np.testing.assert_allclose(decoded[0], expected["decoded"], atol=1e-4, rtol=0)


def test_frame_tokenizer_matches_official_codes_and_images_on_every_device(golden_directory, tokenizer):
    frame, expected = (
        np.asarray(Image.open(golden_directory / "input.png")),
        np.load(golden_directory / "expected.npz")["codes"],
    )
    is_golden = np.array([1, 0, 0, 1, 0, 1], bool)  # More frames than devices, and not a multiple.
    codes = tokenizer.encode([frame if use_golden else frame[::-1] for use_golden in is_golden])
    assert codes.dtype == np.int32
    assert [np.array_equal(grid, expected) for grid in codes] == is_golden.tolist()
    images = tokenizer.decode(codes)
    assert images.dtype == np.uint8
    errors = np.abs(images.astype(int) - np.asarray(Image.open(golden_directory / "decoded.png")))
    assert (errors.max((1, 2, 3)) <= 1).tolist() == is_golden.tolist()
    assert errors[0].mean() < 0.01  # Rounding instead of truncating would give 0.5.
    assert tokenizer.encode(np.zeros((0, 32, 48, 3), np.uint8)).shape == (0, 2, 3)


def test_released_config_yields_released_parameter_count(tmp_path):
    (tmp_path / "config.yaml").write_text(RELEASED_CONFIG)
    assert read_ibq_config(tmp_path / "config.yaml") == IBQConfig()
    shapes = jax.eval_shape(lambda: IBQ().init(jax.random.key(0), method="init_params"))
    assert sum(leaf.size for leaf in jax.tree.leaves(shapes)) == 455_336_963


@pytest.mark.parametrize("chunk_size", [7, 25, 4096])
def test_find_best_codes_returns_first_argmax(chunk_size):
    rng = np.random.default_rng(chunk_size)
    z, codebook = rng.integers(-2, 3, (5, 40, 3)), rng.integers(-2, 3, (100, 3))  # Small integers produce many ties.
    codebook[-1] = 3
    codes = find_best_codes(z.astype(np.float32), codebook.astype(np.float32), chunk_size)
    np.testing.assert_array_equal(codes, (z @ codebook.T).argmax(-1))


def test_frame_tokenizer_resizes_like_official_recipe(tokenizer):
    expected_sizes = {(1080, 1920): (384, 688), (900, 1600): (384, 688), (64, 64): (512, 512), (1920, 1080): (688, 384)}
    assert {size: tokenizer.compute_resized_shape(*size) for size in expected_sizes} == expected_sizes
    frame = np.random.default_rng(0).integers(0, 256, (450, 800, 3), np.uint8)
    np.testing.assert_array_equal(tokenizer.resize(frame), Image.fromarray(frame).resize((688, 384), Image.BICUBIC))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda tokenizer: tokenizer.encode(np.zeros((32, 32, 3), np.uint8)), r"uint8 \[n, height, width, 3\]"),
        (lambda tokenizer: tokenizer.encode(np.zeros((1, 32, 32, 3))), "not float64"),
        (
            lambda tokenizer: tokenizer.encode(np.zeros((1, 1080, 1920, 3), np.uint8)),
            "1920x1080 is not a multiple of the patch size 16: resize it",
        ),
        (lambda tokenizer: tokenizer.decode([[[512]]]), "codes must be from 0 to 511"),
        (lambda tokenizer: tokenizer.decode([[[-1]]]), "codes must be from 0 to 511"),
        (lambda tokenizer: tokenizer.decode(np.zeros((1, 100, 100), int)), "8,192 codes"),
        (lambda tokenizer: tokenizer.compute_resized_shape(1, 10_000), "10000x1 frame is too narrow"),
    ],
)
def test_frame_tokenizer_rejects_invalid_arrays(tokenizer, call, message):
    with pytest.raises(InputError, match=message):
        call(tokenizer)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("n_embed: 512", "n_embed: 600", r"quantize.embedding.weight is \(512, 24\) and should be \(600, 24\)"),
        ("num_res_blocks: 1", "num_res_blocks: 1000000", "config.yaml: `num_res_blocks`"),
        ("  ch: 32", "  ch: 33", "multiples of 32"),
        ("ddconfig", "other", "config.yaml: The file must contain `n_embed`"),
        ("512", "!!python/object/apply:os.getpid []", "config.yaml: The file is not valid YAML"),
        (
            "n_embed: 512",
            "a0: &a0 [0]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(30)),
            r"config.yaml: Line \d+: The aliases expand",
        ),
    ],
)
def test_load_frame_tokenizer_rejects_invalid_config(golden_directory, tmp_path, old, new, message):
    directory = golden_directory / "Emu3.5-VisionTokenizer"
    shutil.copy(directory / "model.ckpt", tmp_path)
    (tmp_path / "config.yaml").write_text((directory / "config.yaml").read_text().replace(old, new))
    with pytest.raises(InputError, match=message):
        load_frame_tokenizer(tmp_path)
