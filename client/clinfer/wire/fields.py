"""Just enough of protobuf's wire format to find and place a field's bytes without copying them."""

from collections.abc import Iterator
from typing import TypeAlias, TypeVar

from google.protobuf.message import DecodeError, Message

from clinfer.errors import InvalidArgumentError

Buffer: TypeAlias = bytes | memoryview
M = TypeVar("M", bound=Message)

MAX_MESSAGE_BYTES = 2**31 - 1
PREFIX_BYTES = 6

_LENGTH_DELIMITED = 2
_FIXED_WIDTHS = {1: 8, 5: 4}


class OverrunError(InvalidArgumentError):
    def __init__(self, key: int, end: int) -> None:
        super().__init__("the message is not valid protobuf: a field runs past its end")
        self.key, self.end = key, end


def parse(kind: type[M], message: Buffer) -> M:
    try:
        return kind.FromString(bytes(message))
    except DecodeError:
        raise InvalidArgumentError(f"the message is not a valid {kind.DESCRIPTOR.full_name}") from None


def prefix(number: int, length: int) -> bytes:
    """What precedes a field's bytes. The length always takes five bytes, which protobuf allows."""
    digits = [length >> shift & 0x7F | 0x80 for shift in (0, 7, 14, 21)]
    return bytes([key_of(number), *digits, length >> 28 & 0x7F])


def key_of(number: int) -> int:
    """What starts a field that holds bytes or a message."""
    return number << 3 | _LENGTH_DELIMITED


def fields(message: Buffer, within: slice = slice(None)) -> Iterator[tuple[int, int, int, int]]:
    """Each field's key, where it starts, where its bytes start (after their length), and where it ends."""
    start, limit, _ = within.indices(len(message))
    while start < limit:
        key, value = _varint(message, start)
        if key & 7 == _LENGTH_DELIMITED:
            length, value = _varint(message, value)
            end = value + length
        else:
            end = value + _FIXED_WIDTHS[key & 7] if key & 7 in _FIXED_WIDTHS else _varint(message, value)[1]
        if end > limit:
            raise OverrunError(key, end)
        yield key, start, value, end
        start = end


def split(message: Buffer, number: int, limit: int, within: slice = slice(None)) -> tuple[bytes, list[slice]]:
    """A copy of a message without the fields of that number, and where each of their values lies."""
    rest: list[Buffer] = []
    values: list[slice] = []
    wanted = key_of(number)
    for count, (key, start, value, end) in enumerate(fields(message, within)):
        if count == limit:
            raise InvalidArgumentError(f"the message has more than {limit} fields")
        if key == wanted:
            values.append(slice(value, end))
        else:
            rest.append(message[start:end])
    return b"".join(rest), values


def _varint(message: Buffer, position: int) -> tuple[int, int]:
    value = shift = 0
    for byte in message[position : position + 10]:
        position += 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value, position
        shift += 7
    raise InvalidArgumentError("the message is not valid protobuf: a number does not end")
