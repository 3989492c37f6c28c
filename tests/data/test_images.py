import io
import random
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageFile

from latentvla_jax.data.images import read_image_size, read_pixels, resize_into
from latentvla_jax.utils.errors import InputError

RGB = np.random.default_rng(0).integers(0, 256, (24, 40, 3), np.uint8)
GRAY = RGB[..., :1].repeat(3, axis=-1)
# The stored pixels of the upright image `RGB` for each EXIF orientation.
PIXELS_BY_ORIENTATION = {
    1: RGB,
    2: RGB[:, ::-1],
    3: RGB[::-1, ::-1],
    4: RGB[::-1],
    5: RGB.swapaxes(0, 1),
    6: np.rot90(RGB),
    7: RGB[::-1, ::-1].swapaxes(0, 1),
    8: np.rot90(RGB, -1),
}


def encode_image(image, image_format="PNG", **options):
    image = image if isinstance(image, Image.Image) else Image.fromarray(np.ascontiguousarray(image))
    image.save(file := io.BytesIO(), image_format, **options)
    return file.getvalue()


def encode_16_bit_png(pixels, size=None):
    """Returns an RGB PNG with 16 bits per channel, which Pillow cannot write."""

    def make_chunk(name, body):
        return struct.pack(">I", len(body)) + name + body + struct.pack(">I", zlib.crc32(name + body))

    header = struct.pack(">IIBBBBB", *(size or pixels.shape[1::-1]), 16, 2, 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in pixels))
    return b"\x89PNG\r\n\x1a\n" + make_chunk(b"IHDR", header) + make_chunk(b"IDAT", rows) + make_chunk(b"IEND", b"")


def encode_palette_png():
    image = Image.fromarray(RGB[..., 0])
    image.putpalette(np.arange(256, dtype=np.uint8).repeat(3).tobytes())
    return encode_image(image, transparency=bytes(range(256)))


VALID_IMAGES = {
    "gray": (encode_image(GRAY[..., 0]), GRAY),
    "gray and alpha": (encode_image(RGB[..., :2]), GRAY),
    "RGBA": (encode_image(np.dstack([RGB, RGB[..., 0]])), RGB),
    "palette": (encode_palette_png(), GRAY),
    "16-bit gray": (encode_image(GRAY[..., 0] * np.uint16(257)), GRAY),
    "16-bit gray TIFF": (encode_image(GRAY[..., 0] * np.uint16(257), "TIFF"), GRAY),
    "16-bit color": (encode_16_bit_png(RGB * np.uint16(257)), RGB),
    "CMYK": (encode_image(Image.fromarray(RGB).convert("CMYK"), "TIFF"), RGB),
    "trailing bytes": (encode_image(RGB) + b"camera notes", RGB),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", VALID_IMAGES)
def test_read_pixels_converts_common_formats_to_rgb(tmp_path, name):
    content, expected = VALID_IMAGES[name]
    (path := tmp_path / "前 view.JPG").write_bytes(content)
    for image_input in (path, str(path), content, Image.open(io.BytesIO(content))):
        np.testing.assert_array_equal(read_pixels(image_input), expected)
        assert read_image_size(image_input) == (24, 40)


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", PIXELS_BY_ORIENTATION)
def test_read_pixels_applies_exif_orientation(image_format, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    options = {"JPEG": {"quality": 100, "subsampling": 0}, "WEBP": {"lossless": True}}.get(image_format, {})
    content = encode_image(PIXELS_BY_ORIENTATION[orientation], image_format, exif=exif, **options)
    np.testing.assert_allclose(read_pixels(content), RGB.astype(int), atol=5 * (image_format == "JPEG"))
    assert read_image_size(content) == (24, 40)


@pytest.mark.parametrize("image_format", ["JPEG", "PNG"])
def test_read_image_size_does_not_decode_pixels(monkeypatch, image_format):
    content = encode_image(RGB, image_format)
    monkeypatch.setattr(ImageFile.ImageFile, "load", None)
    assert read_image_size(content) == (24, 40)


@pytest.mark.parametrize("read_image", [read_pixels, read_image_size])
@pytest.mark.parametrize("image_format", ["JPEG", "PNG"])
@pytest.mark.parametrize("padding", [0, 5000])
def test_image_readers_detect_truncation_despite_padding_and_pillow_setting(
    monkeypatch, tmp_path, read_image, image_format, padding
):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)  # Other libraries set this on import.
    save_options = {"comment": b"\xff\xd9"} if image_format == "JPEG" else {}
    (tmp_path / "frame").write_bytes(encode_image(RGB, image_format, **save_options)[:-200] + bytes(padding))
    with pytest.raises(InputError, match="frame: The file is truncated"):
        read_image(tmp_path / "frame")


INVALID_IMAGES = {
    "low 12 of its 16 bits": encode_image(GRAY[..., 0] * np.uint16(16)),
    "low 12 of": encode_16_bit_png(RGB.astype(np.uint16)),
    "do not fit in 16 bits": encode_image(GRAY[..., 0] * np.int32(1000), "TIFF"),
    "floats": encode_image(GRAY[..., 0].astype(np.float32), "TIFF"),
    "PostScript": encode_image(RGB, "EPS"),
    "not an image": b"<html>Not found</html>",
    "9000x9000 image is over the limit": encode_16_bit_png(RGB, size=(9000, 9000)),
}


@pytest.mark.parametrize("message", INVALID_IMAGES)
def test_read_pixels_rejects_ambiguous_or_oversized_image(tmp_path, message):
    (tmp_path / "frame").write_bytes(INVALID_IMAGES[message])
    with pytest.raises(InputError, match=f"frame: .*{message}"):
        read_pixels(tmp_path / "frame")


@pytest.mark.filterwarnings("ignore")
def test_read_pixels_returns_header_size_or_input_error_under_fuzzing():
    rng, outcomes = random.Random(0), set()
    for content in [encode_image(RGB, image_format) for image_format in ("JPEG", "PNG", "WEBP")] * 100:
        start = rng.randrange(rng.choice([200, len(content)]))
        mutated = content[:start] + rng.randbytes(rng.randrange(3)) + content[start + rng.randrange(3) :]
        try:
            shape = read_pixels(mutated).shape
        except InputError:
            outcomes.add("rejected")
        else:
            assert shape == (*read_image_size(mutated), 3)
            outcomes.add("read")
    assert outcomes == {"read", "rejected"}


def test_resize_matches_pillow_for_random_sizes():
    rng = np.random.default_rng(0)
    sizes = [(1080, 256, 1088, 256), (900, 256, 896, 256), (720, 255, 704, 255), (1, 1, 32, 32)]
    for height, width, height_delta in rng.integers((17, 1, -30), (1500, 40, 30), (150, 3)).tolist():
        sizes.append((height, width + 15, max(height + height_delta, 1), width + 15 + int(rng.choice([0, 0, 1, -9]))))
    for height, width, *size in sizes:
        # The values 0 and 255 overshoot the most, which tests the clipping.
        pixels = rng.choice(np.uint8([0, 255, *rng.integers(256, size=4)]), (height, width, 3))
        resize_into(pixels, output := np.empty((*size, 3), np.uint8))
        np.testing.assert_array_equal(output, Image.fromarray(pixels).resize(size[::-1], Image.Resampling.BICUBIC))


def test_resize_matches_pillow_for_real_frames(data):
    for path in (data / "navsim" / "frames").iterdir():
        resize_into(read_pixels(path), output := np.empty((1088, 1920, 3), np.uint8))
        np.testing.assert_array_equal(output, Image.open(path).resize((1920, 1088), Image.Resampling.BICUBIC))
