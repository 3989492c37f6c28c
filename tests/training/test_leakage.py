"""Which pairs of a training and a test sample have the same frame, and how many images the comparison decodes."""

import dataclasses
import io
import pickle

import numpy as np
import pytest
from PIL import Image

from latentvla_jax.data.sample import Sample
from latentvla_jax.training import leakage
from latentvla_jax.utils.errors import InputError

PIXELS = np.asarray(Image.fromarray(np.random.default_rng(0).integers(0, 256, (8, 16, 3), np.uint8)).resize((256, 128)))
WAYPOINTS = np.arange(1, 9)[:, None] * [2.37, 0.13, 0.01]
PROMPT = "<image>Velocity: [4.74, 0.26]. Acceleration: [0.12, -0.03]."


def encode_image(pixels, quality=95):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "JPEG", quality=quality)
    return file.getvalue()


def format_answer(waypoints, decimals=2):
    return ", ".join(map(str, waypoints.round(decimals).tolist()))


def make_sample(**changes):
    sample = Sample(
        prompt=PROMPT, images=[encode_image(PIXELS)], answer=format_answer(WAYPOINTS), source_location="row 1"
    )
    return dataclasses.replace(sample, **changes)


def is_rejected(training_sample, *test_samples):
    index = pickle.loads(pickle.dumps(leakage.HeldOutIndex(test_samples, 1)))
    try:
        index.check_sample(training_sample)
    except InputError:
        return True
    return False


@pytest.fixture
def decoded_images(monkeypatch):
    images, read_pixels = [], leakage.read_pixels
    monkeypatch.setattr(leakage, "read_pixels", lambda image: images.append(image) or read_pixels(image))
    return images


@pytest.mark.parametrize("offset", [0.2, 5])
def test_identical_bytes_with_other_trajectory_are_rejected_unless_synthetic(offset):
    answer = format_answer(WAYPOINTS + offset)
    assert is_rejected(make_sample(answer=answer), make_sample())
    placeholder = [encode_image(np.zeros_like(PIXELS))]
    assert not is_rejected(make_sample(images=placeholder, answer=answer), make_sample(images=placeholder))


@pytest.mark.parametrize("answer", [format_answer(WAYPOINTS, 1), format_answer(WAYPOINTS, 4), ""])
def test_reencoded_image_is_rejected_with_rounded_or_missing_test_answer(answer):
    test_sample = make_sample(answer=answer)
    assert is_rejected(make_sample(images=[encode_image(PIXELS, 70)]), test_sample)
    assert not is_rejected(make_sample(images=[encode_image(PIXELS[::-1])]), test_sample)


def test_reencoded_image_is_rejected_with_rounded_training_answer():
    assert is_rejected(
        make_sample(images=[encode_image(PIXELS, 70)], answer=format_answer(WAYPOINTS, 1)), make_sample()
    )


@pytest.mark.parametrize(
    ("training_identifiers", "test_identifiers", "expected"),
    [
        ({"log": "a", "token": "1"}, {"log": "b", "token": "2"}, False),
        ({"log": "a", "token": "1"}, {"log": "a", "token": "2"}, False),
        ({}, {}, False),
        ({"token": "1"}, {"token": "1"}, True),
        ({"log": "a"}, {"log": "a"}, True),
    ],
)
def test_similar_stationary_frames_are_rejected_only_with_same_identifier(
    training_identifiers, test_identifiers, expected
):
    pixels, answer = PIXELS.copy(), format_answer(WAYPOINTS * 0)
    pixels[64, 128] = 0
    training_sample = make_sample(images=[encode_image(pixels)], answer=answer, **training_identifiers)
    assert is_rejected(training_sample, make_sample(answer=answer, **test_identifiers)) == expected
    assert is_rejected(training_sample, dataclasses.replace(training_sample, **test_identifiers))


def test_similar_question_frames_of_different_logs_are_accepted():
    test_sample = make_sample(answer="No.", log="a")
    training_sample = dataclasses.replace(test_sample, images=[encode_image(PIXELS, 70)])
    assert is_rejected(training_sample, test_sample)
    assert not is_rejected(dataclasses.replace(training_sample, log="b"), test_sample)


@pytest.mark.parametrize("answer", [format_answer(WAYPOINTS * 0), format_answer(WAYPOINTS), "No.", ""])
def test_frequent_answer_decodes_no_image(answer, decoded_images):
    test_samples = [make_sample(answer=answer, log="a")] * 50
    assert not is_rejected(make_sample(images=[encode_image(PIXELS, 70)], answer=answer, log="a"), *test_samples)
    assert not decoded_images


def test_other_trajectory_and_ego_state_decode_no_image(decoded_images):
    training_sample = make_sample(
        prompt=PROMPT.replace("4.74", "4.78"), images=[encode_image(PIXELS, 70)], answer=format_answer(WAYPOINTS + 0.03)
    )
    assert not is_rejected(training_sample, make_sample(), make_sample(answer=""))
    assert not decoded_images
