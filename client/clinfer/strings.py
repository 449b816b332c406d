"""Tensors of strings: NumPy arrays of `str` objects, their encoding, and their limits in a request.

An element that is not UTF-8, such as an image's file, stays `bytes`. A model's own inputs refuse it.
"""

import math
import struct
from collections.abc import Iterable, Iterator

import numpy as np

from clinfer.errors import InvalidArgumentError, ResourceExhaustedError
from clinfer.tensor_info import Array

MAX_STRINGS = 1 << 20
MAX_STRING_BYTES = 1 << 28
"""Each is for all of a request's inputs. Every string becomes an object, so they cost more than numbers."""

_LENGTH = struct.Struct("<I")


def as_strings(name: str, value: object) -> Array:
    """From text, bytes, or lists or arrays of them. NumPy's own string types would drop a last NUL."""
    if isinstance(value, list | tuple):
        if value and all(isinstance(item, np.ndarray) and item.dtype == np.uint8 for item in value):
            return np.stack(value)  # frames, which an input of images takes too
        value = [bytes(item) if isinstance(item, bytearray | memoryview) else item for item in value]
    array = np.array(value, object, order="C")
    flat = array.reshape(-1)
    for index, item in enumerate(flat.tolist()):
        if type(item) is str:
            continue
        if not isinstance(item, str | bytes):
            raise InvalidArgumentError(
                f"input {name!r} holds strings, but element {index} is a {type(item).__name__}"
            )
        flat[index] = _decoded(item) if isinstance(item, bytes) else str.__str__(item)
    return array


def encode(name: str, array: Array) -> bytes:
    """Each string in UTF-8, after its length. The Open Inference Protocol has the same encoding."""
    return b"".join([part for text in _encoded(name, array) for part in (_LENGTH.pack(len(text)), text)])


def decode(name: str, shape: tuple[int, ...], data: bytes | memoryview) -> Array:
    return from_utf8(name, shape, _split(name, data, math.prod(shape)))


def from_utf8(name: str, shape: tuple[int, ...], texts: Iterable[bytes | memoryview]) -> Array:
    return np.array([_decoded(text) for text in texts], object).reshape(shape)


def utf8_bytes(name: str, array: Array) -> int:
    """Raises unless every element is text."""
    if bytes in map(type, array.flat):
        raise _not_utf8(name, f"element {list(map(type, array.flat)).index(bytes)} is not")
    return sum(map(len, _encoded(name, array)))


def check_limits(count: int, size: int) -> None:
    if count > MAX_STRINGS or size > MAX_STRING_BYTES:
        raise ResourceExhaustedError(
            f"a request may have {MAX_STRINGS:,} strings of {MAX_STRING_BYTES:,} bytes in all, "
            f"got {count:,} of {size:,}; send them in several requests"
        )


def check_encoded(tensors: Iterable[tuple[tuple[int, ...], int]]) -> None:
    """The limits, from each tensor's shape and encoded bytes, so that nothing is decoded first."""
    count = size = 0
    for shape, encoded in tensors:
        count, size = count + min(math.prod(shape), encoded // _LENGTH.size), size + encoded
    check_limits(count, size - _LENGTH.size * count)


def _encoded(name: str, array: Array) -> Iterator[bytes]:
    try:
        yield from [each if type(each) is bytes else str.encode(each) for each in array.ravel().tolist()]
    except TypeError:
        raise InvalidArgumentError(f"tensor {name!r} must hold numbers, booleans or strings") from None
    except UnicodeEncodeError as error:
        raise _not_utf8(name, error) from None


def _decoded(text: bytes | memoryview) -> str | bytes:
    try:
        return str(text, "utf-8")
    except UnicodeDecodeError:
        return bytes(text)


def _not_utf8(name: str, error: UnicodeError | str) -> InvalidArgumentError:
    return InvalidArgumentError(f"tensor {name!r}: a model's strings are UTF-8, but {error}")


def _split(name: str, data: bytes | memoryview, count: int) -> Iterator[bytes | memoryview]:
    end = found = 0
    while found < count and (start := end + _LENGTH.size) <= len(data):
        end = start + _LENGTH.unpack_from(data, end)[0]
        if end > len(data):
            break
        found += 1
        yield data[start:end]
    if (found, end) != (count, len(data)):
        raise InvalidArgumentError(
            f"tensor {name!r}: its {len(data)} bytes are not {count} strings, each after its 4-byte length"
        )
