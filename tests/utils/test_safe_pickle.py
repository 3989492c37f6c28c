import collections
import functools
import io
import pickle
import random
import types

import numpy as np
import pytest

from latentvla_jax.utils import safe_pickle
from latentvla_jax.utils.errors import InputError

ARRAYS = [
    np.arange(6.0).reshape(2, 3),
    np.asfortranarray(np.arange(6, dtype=">i4").reshape(2, 3)),
    np.arange(24, dtype=np.float32).reshape(2, 3, 4).transpose(1, 0, 2),
    np.zeros((0, 7)),
    np.array(["vehicle", "bicycle"]),
    np.array([None, "a", 3], object),
    np.array([True, False]),
    np.float32(1.5),
    np.str_("cone"),
    np.str_(""),
]


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_load_matches_standard_unpickler_on_arrays_and_scalars(protocol):
    content = pickle.dumps(ARRAYS, protocol)
    for actual, expected in zip(safe_pickle.load_restricted_pickle(content, {}), pickle.loads(content), strict=True):
        np.testing.assert_array_equal(actual, expected, strict=True)
        np.testing.assert_array_equal(pickle.loads(pickle.dumps(actual)), expected)


def test_load_reads_numpy_1_module_names():
    content = pickle.dumps(ARRAYS[0], 2).replace(b"numpy._core", b"numpy.core")
    array = safe_pickle.load_restricted_pickle(content, {})
    assert array.tolist() == ARRAYS[0].tolist()
    assert type(array + 1) is np.ndarray and type(array.sum()) is np.float64


def test_load_instantiates_only_allowed_classes():
    content = pickle.dumps(collections.OrderedDict(a=1))
    assert safe_pickle.load_restricted_pickle(content, {"collections.OrderedDict": dict}) == {"a": 1}
    with pytest.raises(InputError, match=r"collections\.OrderedDict"):
        safe_pickle.load_restricted_pickle(content, {})
    stub_class = type("Stub", (), {})
    record = safe_pickle.load_restricted_pickle(
        pickle.dumps(types.SimpleNamespace(x=2)), {"types.SimpleNamespace": stub_class}
    )
    assert type(record) is stub_class and record.x == 2


class PickledCall:
    def __init__(self, *reduced):
        self.reduced = reduced

    def __reduce__(self):
        return self.reduced


def test_load_does_not_execute_pickled_call(tmp_path):
    with pytest.raises(InputError, match="not allowed"):
        safe_pickle.load_restricted_pickle(pickle.dumps(PickledCall(open, (str(tmp_path / "created"), "w"))), {})
    assert not (tmp_path / "created").exists()


@pytest.mark.parametrize(
    "value",
    [
        np.zeros(2, "i4,f4"),
        PickledCall(np.ndarray, ((1,), "O", bytes(8))),
        PickledCall(*np.empty(1, object).__reduce__()[:2], (1, (10**9,), np.dtype(object), False, [None])),
    ],
)
def test_load_rejects_unsafe_arrays(value):
    with pytest.raises(InputError):
        safe_pickle.load_restricted_pickle(pickle.dumps(value), {})


def test_load_resolves_persistent_references_with_callback():
    file = io.BytesIO()

    class Pickler(pickle.Pickler):
        def persistent_id(self, value):
            return ("storage", 7) if value is ... else None

    Pickler(file).dump([...])
    assert safe_pickle.load_restricted_pickle(file.getvalue(), {}, persistent_load=lambda reference: reference[1]) == [
        7
    ]
    with pytest.raises(InputError, match="external data"):
        safe_pickle.load_restricted_pickle(file.getvalue(), {})


def test_corrupt_pickle_raises_only_input_error():
    content, rng, rejected_count = pickle.dumps(ARRAYS, 5), random.Random(0), 0
    for _ in range(500):
        corrupt_content = bytearray(content[: rng.choice([len(content), rng.randrange(1, len(content))])])
        corrupt_content[rng.randrange(len(corrupt_content))] = rng.randrange(256)
        try:
            safe_pickle.load_restricted_pickle(bytes(corrupt_content), {})
        except InputError:
            rejected_count += 1
    assert rejected_count > 250


def test_lazy_numpy_stubs_decode_to_same_values():
    values = np.float32(0.1), np.int64(2**60 + 1), np.arange(6.0).reshape(2, 3).T
    float_value, integer_value, array = safe_pickle.load_restricted_pickle(
        pickle.dumps(values, 5), safe_pickle.LAZY_NUMPY_STUBS
    )
    assert (float(float_value), int(integer_value)) == (float(values[0]), 2**60 + 1)
    np.testing.assert_array_equal(np.array(array), values[2])


def make_array_call(shape, dtype, content):
    return PickledCall(*np.empty(1).__reduce__()[:2], (1, shape, np.dtype(dtype), False, content))


SHARED_BUFFER = bytes(1 << 16)
UNBOUNDED_PICKLES = {
    "memo": (b"\x80\x04Nr\x00\x00\x00\x08.", "memo index 134,217,728"),
    "text_memo": (b"Np134217728\n.", "invalid or truncated opcode"),
    "bytes": (b"\x80\x04\x8e" + (1 << 31).to_bytes(8, "little") + b".", "BINBYTES8 at byte 2 declares"),
    "bytearray": (b"\x80\x05\x96" + (1 << 31).to_bytes(8, "little") + b".", "BYTEARRAY8 at byte 2 declares"),
    "text": (b"X\xff\xff\xff\x7f.", "BINUNICODE at byte 0 declares"),
    "frame": (b"\x80\x04\x95" + (1 << 31).to_bytes(8, "little") + b".", "FRAME at byte 2 declares"),
    "split_frame": (b"\x80\x04\x95\x03" + bytes(7) + b"C\x06a" + bytes(5) + b".", "invalid or truncated opcode"),
    "empty_array": (pickle.dumps(np.zeros((10**9, 0)), 4), "empty array has the shape"),
    "empty_buffer": (pickle.dumps(np.zeros((10**9, 0)), 5), "empty array has the shape"),
    "text_shape": (pickle.dumps(make_array_call(("a", 1 << 31), "u1", b"")), "tuple of non-negative integers"),
    "empty_items": (pickle.dumps(make_array_call((1 << 31,), "S0", b"")), "does not match shape"),
    "large_items": (pickle.dumps(np.dtype("S2000000000")), "items of more than"),
    "shared_lists": (pickle.dumps(functools.reduce(lambda item, _: [item] * 9, range(12), 0)), "references expand"),
    "cycle": (b"]q\x00h\x00a.", "nested more than 64"),
    "shared_buffer": (
        pickle.dumps([make_array_call((1 << 16,), "u1", SHARED_BUFFER) for _ in range(100)]),
        "times as large as the file",
    ),
}


@pytest.mark.parametrize("name", UNBOUNDED_PICKLES)
def test_load_rejects_sizes_that_exceed_the_file(name):
    content, message = UNBOUNDED_PICKLES[name]
    with pytest.raises(InputError, match=message):
        safe_pickle.load_restricted_pickle(content, {})


@pytest.mark.parametrize("protocol", range(6))
def test_load_accepts_long_pickle_up_to_max_opcodes(protocol):
    values = [[str(index), index * 10**12, 0.5, "r" * (index % 300)] for index in range(2000)] + ["r" * 70_000]
    content = pickle.dumps(values, protocol)
    assert safe_pickle.load_restricted_pickle(content, {}) == values
    with pytest.raises(InputError, match="more than 1,000 opcodes"):
        safe_pickle.load_restricted_pickle(content, {}, max_opcodes=1000)
