import argparse

import pytest

from latentvla_jax.utils.errors import InputError
from latentvla_jax.utils.sizes import parse_size


def test_parse_size_returns_width_and_height():
    assert parse_size("1920x1080") == parse_size("1920X1080") == (1920, 1080)
    assert parse_size("32x64", min_side=32, max_side=64) == (32, 64)


@pytest.mark.parametrize("text", ["big", "64", "64x", "-64x64", "64x64x3", "31x64", "64x65"])
def test_parse_size_rejects_invalid_text(text):
    with pytest.raises(InputError, match=f"'{text}'.* from 32 to 64"):
        parse_size(text, min_side=32, max_side=64)


def test_parse_size_error_reaches_argparse_users(capsys):
    parser = argparse.ArgumentParser()
    parser.add_argument("--image_size", type=parse_size)
    with pytest.raises(SystemExit):
        parser.parse_args(["--image_size=0x9"])
    assert "--image_size: Size '0x9' should be like 1920x1080" in capsys.readouterr().err
