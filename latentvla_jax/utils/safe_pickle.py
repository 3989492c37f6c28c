"""A restricted unpickler. Every class or function that a pickle names is looked up in an allowlist, never imported."""

import contextvars
import functools
import io
import math
import pickle
import pickletools
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from latentvla_jax.utils.errors import InputError

_NUMPY_CORE_MODULES = ("core", "_core")  # NumPy 1 and NumPy 2.
# Booleans, numbers, strings and objects. Structured dtypes are excluded, because a file could forge their layout.
_ALLOWED_DTYPE_KINDS = "biufcSUO"
_CONTAINER_TYPES = frozenset({list, tuple, dict, set, frozenset})
_MAX_DEPTH = 64
_MAX_ITEM_BYTES = 1 << 20
_MAX_EMPTY_ARRAY_CELLS = 1 << 16  # Iterating over an array of shape (n, 0) creates n objects.
_MAX_EXPANSION = 4  # Protocol 2 decodes the same data twice: from text to bytes, and from bytes to an array.

# The bytes that the current load may still decode. A pickle can pass one memoized buffer to any number of arrays.
_remaining_bytes: contextvars.ContextVar[list[int]] = contextvars.ContextVar("remaining_bytes")


def load_restricted_pickle(
    content: bytes,
    allowed: Mapping[str, Any],
    persistent_load: Callable[[Any], Any] | None = None,
    max_opcodes: int = 1 << 27,
) -> Any:
    """Returns the pickled value, which may contain built-in types, NumPy arrays and scalars, and types in `allowed`.

    The load time is not bounded: comparing two equal dict keys of nested, shared tuples takes exponential time.

    Args:
        allowed: maps each "module.name" to the stub that replaces it. The file controls a stub's arguments.
        persistent_load: resolves the file's references to external data, such as a checkpoint's storages.
        max_opcodes: the approximate limit on the number of opcodes, each of which may create an object.

    Raises:
        InputError: the pickle is corrupt, names a global that is not allowed, or declares more data than it contains.
    """
    _check_opcodes(content, max_opcodes)
    allowlist = {**_DEFAULT_ALLOWLIST, **allowed}

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            if f"{module}.{name}" not in allowlist:
                raise InputError(f"The pickle names {module}.{name}, which is not allowed in this file format.")
            return allowlist[f"{module}.{name}"]

        def persistent_load(self, reference: Any) -> Any:
            if persistent_load is None:
                raise InputError("The pickle has a persistent reference to external data, which is not supported.")
            return persistent_load(reference)

    max_size = _MAX_EXPANSION * len(content) + _MAX_ITEM_BYTES
    reset_token = _remaining_bytes.set([max_size])
    try:
        value = Unpickler(io.BytesIO(content)).load()
        _check_expansion(value, max_size)
        return value
    except InputError:
        raise
    except Exception as error:  # The pickle module documents no narrower set of exceptions for corrupt input.
        raise InputError(f"The file is corrupt, or not a pickle ({type(error).__name__}: {error}).") from error
    finally:
        _remaining_bytes.reset(reset_token)


# The unpickler allocates a declared length, or a memo table up to an index, before it reads the data. The opcodes are
# therefore scanned first. `pickletools.genops` is much slower than loading, so a regular expression skips those that
# cannot allocate much.

_OPCODES = {ord(opcode.code): opcode for opcode in pickletools.opcodes}
_OPCODES_PER_MATCH = 1024
_LENGTH_FIELD_SIZES = {
    pickletools.TAKEN_FROM_ARGUMENT4: 4,
    pickletools.TAKEN_FROM_ARGUMENT4U: 4,
    pickletools.TAKEN_FROM_ARGUMENT8U: 8,
}


@functools.cache
def _compile_skip_patterns() -> tuple[re.Pattern[bytes], re.Pattern[bytes]]:
    """Returns the patterns of exactly `_OPCODES_PER_MATCH` bounded opcodes, and of any number of them."""

    def match_opcodes(argument_size: int) -> bytes:
        codes = bytes(
            code
            for code, opcode in _OPCODES.items()
            if (opcode.arg.n if opcode.arg else 0) == argument_size
            and opcode.name not in ("STOP", "FRAME", "PUT", "LONG_BINPUT", "GLOBAL", "INST")
        )
        return b"[%s]" % re.escape(codes)

    def match_short_data(padding: bytes) -> bytes:
        return b"(?:%s)" % b"|".join(rb"\x%02x%s.{%d}" % (size, padding, size) for size in range(256))

    alternatives = [
        *(match_opcodes(size) + b"." * size for size in (0, 1, 4, 8, 2)),
        match_opcodes(pickletools.TAKEN_FROM_ARGUMENT1) + match_short_data(b""),
        match_opcodes(pickletools.TAKEN_FROM_ARGUMENT4U) + match_short_data(rb"\x00\x00\x00"),
        rb"r..[\x00-\x0f]\x00",  # LONG_BINPUT below 2**20, whose table takes at most 16 MiB.
        rb"p\d{1,6}\n",  # PUT, likewise.
        match_opcodes(pickletools.UP_TO_NEWLINE) + rb"[^\n]*+\n",
        rb"[ci][^\n]*+\n[^\n]*+\n",  # GLOBAL and INST.
    ]
    opcode = b"(?:%s)" % b"|".join(alternatives)
    return re.compile(opcode + b"{%d}+" % _OPCODES_PER_MATCH, re.DOTALL), re.compile(opcode + b"*+", re.DOTALL)


def _check_opcodes(content: bytes, max_opcodes: int) -> None:
    """Raises unless every length and memo index before the STOP opcode is possible for the size of `content`."""
    full_run, partial_run = _compile_skip_patterns()
    position = opcode_count = frame_end = 0
    while opcode_count <= max_opcodes:
        end = frame_end if position < frame_end else len(content)  # An opcode must not cross the end of its frame.
        match = full_run.match(content, position, end) or partial_run.match(content, position, end)
        if match and match.end() > position:
            opcode_count += min(match.end() - position, _OPCODES_PER_MATCH)
            position = match.end()
            if match.re is full_run or position == frame_end:
                continue
        opcode = _OPCODES.get(content[position]) if position < end else None
        if opcode and opcode.name == "STOP":
            return
        name = opcode.name if opcode else ""
        argument_size = opcode.arg.n if opcode and opcode.arg else 0
        field_size = argument_size if name in ("FRAME", "LONG_BINPUT") else _LENGTH_FIELD_SIZES.get(argument_size)
        if not field_size or (name == "FRAME" and position < frame_end):
            raise _make_corruption_error(f"invalid or truncated opcode at byte {position:,}")
        data_start = position + 1 + field_size
        value = int.from_bytes(content[position + 1 : data_start], "little")
        if name == "LONG_BINPUT":
            if value > position or data_start > end:
                raise _make_corruption_error(f"memo index {value:,} at byte {position:,}")
        elif data_start + value > end:
            raise _make_corruption_error(f"{name} at byte {position:,} declares {value:,} bytes, more than remain")
        frame_end = data_start + value if name == "FRAME" else frame_end
        position = data_start if name in ("FRAME", "LONG_BINPUT") else data_start + value
        opcode_count += 1
    raise InputError(f"The pickle has more than {max_opcodes:,} opcodes, the limit for this file format.")


def _check_expansion(value: Any, max_items: int) -> None:
    """Raises if the built-in containers of `value` have over `max_items` items, counting each reference separately."""
    item_counts: dict[int, int] = {}

    def count_items(container: Any, depth: int) -> int:
        if depth > _MAX_DEPTH:
            raise InputError(f"The pickle's values are nested more than {_MAX_DEPTH} levels deep.")
        if id(container) not in item_counts:
            items = (*container, *container.values()) if type(container) is dict else container
            nested_counts = (count_items(item, depth + 1) for item in items if type(item) in _CONTAINER_TYPES)
            item_counts[id(container)] = len(items) + sum(nested_counts)
        return item_counts[id(container)]

    if type(value) in _CONTAINER_TYPES and count_items(value, 1) > max_items:
        raise InputError(f"The pickle's shared references expand to more than {max_items:,} items.")


def _make_corruption_error(reason: str) -> InputError:
    return InputError(f"The file is corrupt, or not a pickle ({reason}).")


def _reserve_bytes(byte_count: int) -> None:
    """Counts `byte_count` against the limit of the current load, if there is one."""
    if remaining := _remaining_bytes.get(None):
        remaining[0] -= byte_count
        if remaining[0] < 0:
            raise InputError(f"The pickle's arrays are more than {_MAX_EXPANSION} times as large as the file.")


def _check_shape(shape: Any) -> None:
    if not isinstance(shape, tuple) or len(shape) > 64 or not all(type(size) is int and size >= 0 for size in shape):
        raise ValueError("An array shape must be a tuple of non-negative integers")
    if 0 in shape and math.prod(filter(None, shape)) > _MAX_EMPTY_ARRAY_CELLS:
        raise ValueError(f"An empty array has the shape {shape}")


class _DtypeStub:
    """A wrapper that hides the dtype from the file, whose forged flags would make NumPy read bytes as pointers."""

    __slots__ = ("numpy_dtype",)

    def __init__(self, type_code: str, align: bool = False, copy: bool = True) -> None:
        if not isinstance(type_code, str) or np.dtype(type_code).kind not in _ALLOWED_DTYPE_KINDS:
            raise InputError(f"The pickle contains an array of the unsupported dtype {type_code!r}.")
        self.numpy_dtype = np.dtype(type_code)
        if self.numpy_dtype.itemsize > _MAX_ITEM_BYTES:
            raise InputError(f"The pickle's dtype {type_code!r} has items of more than {_MAX_ITEM_BYTES:,} bytes.")

    def __setstate__(self, state: tuple) -> None:
        self.numpy_dtype = self.numpy_dtype.newbyteorder(state[1])


class _ValidatedArray(np.ndarray):
    """An array that validates `__setstate__`, which fills object arrays and all arrays of protocols below 5."""

    def __setstate__(self, state: tuple) -> None:  # type: ignore[override]
        version, shape, dtype, is_fortran_order, content = state
        dtype = _unwrap_dtype(dtype)
        _check_shape(shape)
        if len(content) != math.prod(shape) * (1 if dtype.hasobject else max(dtype.itemsize, 1)):
            raise ValueError(f"Array content of length {len(content)} does not match shape {shape}")
        _reserve_bytes(len(content))
        super().__setstate__((version, shape, dtype, is_fortran_order, content))

    def __array_wrap__(self, array: np.ndarray, context: Any = None, return_scalar: bool = False) -> Any:
        """Makes arithmetic return plain NumPy arrays and scalars."""
        return array[()] if return_scalar else array.view(np.ndarray)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.view(np.ndarray).__reduce_ex__(protocol)


def _unwrap_dtype(dtype: _DtypeStub) -> np.dtype:
    if type(dtype) is not _DtypeStub:
        raise TypeError(f"Expected a dtype, not {type(dtype).__name__}")
    return dtype.numpy_dtype


def _make_empty_array(array_class: Any, shape: tuple, type_code: bytes) -> np.ndarray:
    return _ValidatedArray(0, np.int8)


def _decode_array(buffer: bytes, dtype: _DtypeStub, shape: tuple, order: Any, axes: Any = None) -> np.ndarray:
    _check_shape(shape)
    flat = np.frombuffer(buffer, _unwrap_dtype(dtype))
    return flat.reshape(shape, order=order) if axes is None else flat.reshape(shape).transpose(axes)


def _decode_scalar(dtype: _DtypeStub, content: bytes) -> Any:
    _reserve_bytes(len(content))
    return np.frombuffer(content, _unwrap_dtype(dtype))[0] if content else _unwrap_dtype(dtype).type()


class _DeferredCall(BaseException):
    """A call's arguments. Exceptions are the only subclassable types that store them without running Python code."""


class _LazyScalar(_DeferredCall):
    def __float__(self) -> float:
        return float(_decode_scalar(*self.args))

    def __index__(self) -> int:
        return _decode_scalar(*self.args).__index__()


class _LazyArray(_DeferredCall):
    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(_decode_array(*self.args), dtype)


LAZY_NUMPY_STUBS = {
    f"numpy.{core}.{name}": stub
    for core in _NUMPY_CORE_MODULES
    for name, stub in {"multiarray.scalar": _LazyScalar, "numeric._frombuffer": _LazyArray}.items()
}
"""Allowlist entries for a file whose NumPy values are mostly unused. `float`, `int` and `np.array` decode them."""


def _encode_latin1(text: str = "", encoding: str = "latin1") -> bytes:
    """Restores bytes from protocol 2, which has no bytes type and serializes them as Latin-1 text."""
    _reserve_bytes(len(text))
    return text.encode("latin1")


_DEFAULT_ALLOWLIST = {
    "_codecs.encode": _encode_latin1,
    "__builtin__.bytes": _encode_latin1,
    "numpy.dtype": _DtypeStub,
    "numpy.ndarray": None,  # Valid pickles only pass it as an argument. Calling it could cast any bytes to objects.
    **{
        f"numpy.{core}.{name}": stub
        for core in _NUMPY_CORE_MODULES
        for name, stub in {
            "multiarray._reconstruct": _make_empty_array,
            "multiarray.scalar": _decode_scalar,
            "numeric._frombuffer": _decode_array,
        }.items()
    },
}
