"""Just enough of protobuf's wire format to find and place a field's bytes without copying them."""

from typing import TypeAlias, TypeVar

from google.protobuf.message import DecodeError, Message

from clinfer.errors import InvalidArgumentError

Buffer: TypeAlias = bytes | memoryview
M = TypeVar("M", bound=Message)

MAX_MESSAGE_BYTES = 2**31 - 1
PREFIX_BYTES = 6

_LENGTH_DELIMITED = 2
_FIXED_WIDTHS = {1: 8, 5: 4}


def parse(kind: type[M], message: Buffer) -> M:
    try:
        return kind.FromString(bytes(message))
    except DecodeError:
        raise InvalidArgumentError(f"the message is not a valid {kind.DESCRIPTOR.full_name}") from None


def prefix(number: int, length: int) -> bytes:
    """What precedes a field's bytes. The length always takes five bytes, which protobuf allows."""
    digits = [length >> shift & 0x7F | 0x80 for shift in (0, 7, 14, 21)]
    return bytes([number << 3 | _LENGTH_DELIMITED, *digits, length >> 28 & 0x7F])


def split(message: Buffer, number: int, limit: int, within: slice = slice(None)) -> tuple[bytes, list[slice]]:
    """A copy of a message without the fields of that number, and where each of their values lies."""
    rest: list[Buffer] = []
    values: list[slice] = []
    position, end, _ = within.indices(len(message))
    for _ in range(limit + 1):
        if position == end:
            return b"".join(rest), values
        start = position
        key, position = _varint(message, position)
        if key & 7 in _FIXED_WIDTHS:
            position += _FIXED_WIDTHS[key & 7]
        else:
            length, position = _varint(message, position)
            if key & 7 == _LENGTH_DELIMITED:
                position += length
        if position > end:
            raise InvalidArgumentError("the message is not valid protobuf: a field runs past its end")
        if key == number << 3 | _LENGTH_DELIMITED:
            values.append(slice(position - length, position))
        else:
            rest.append(message[start:position])
    raise InvalidArgumentError(f"the message has more than {limit} fields")


def _varint(message: Buffer, position: int) -> tuple[int, int]:
    value = shift = 0
    for byte in message[position : position + 10]:
        position += 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value, position
        shift += 7
    raise InvalidArgumentError("the message is not valid protobuf: a number does not end")
