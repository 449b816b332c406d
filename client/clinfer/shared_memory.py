"""Memory that a server can use in place."""

import fcntl
import math
import mmap
import os
import re
import weakref
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import DTypeLike

from clinfer.errors import InvalidArgumentError, NotFoundError, ResourceExhaustedError
from clinfer.tensor_info import Array

_SEGMENT_NAME = re.compile(r"/?(?!\.\.?$)([^/\0]{1,255})")


class SharedMemory:
    """A zero-filled memfd, sealed so that its size is final.

    There is nothing to close: the memory stays mapped for as long as any array refers to it.
    """

    def __init__(self, size: int) -> None:
        if size < 0:
            raise InvalidArgumentError(f"shared memory needs a size of 0 or more, got {size}")
        self.size = size
        try:
            self._descriptor = os.memfd_create("clinfer", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
            weakref.finalize(self, os.close, self._descriptor)
            os.ftruncate(self._descriptor, max(size, 1))  # an empty file cannot be mapped
            fcntl.fcntl(self._descriptor, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW)
            self._bytes = np.frombuffer(mmap.mmap(self._descriptor, 0), np.uint8)
        except (OSError, OverflowError) as error:
            raise ResourceExhaustedError(f"cannot make {size} bytes of shared memory: {error}") from None

    def fileno(self) -> int:
        return self._descriptor

    def tensor(self, shape: Sequence[int], dtype: DTypeLike, offset: int = 0) -> "SharedTensor":
        """A tensor at a byte offset. Multiples of `mmap.PAGESIZE` suit every device."""
        size = byte_size(shape, dtype)
        if not 0 <= offset <= self.size - size:
            raise InvalidArgumentError(
                f"{size} bytes at offset {offset} do not fit in shared memory of {self.size} bytes"
            )
        return SharedTensor(self, offset, self._bytes[offset : offset + size].view(dtype).reshape(shape))


class NamedMemory(SharedMemory):
    """A POSIX segment that someone else made, and will unlink. A server needs --named-shm to import it.

    It has a mapping of its own, so its arrays stay readable after that owner has closed the segment.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        try:
            self._descriptor = os.open(segment_path(name), os.O_RDWR | os.O_NOFOLLOW)
            weakref.finalize(self, os.close, self._descriptor)
            self._bytes = np.frombuffer(mmap.mmap(self._descriptor, 0), np.uint8)
        except FileNotFoundError:
            raise NotFoundError(f"there is no segment {name!r} in /dev/shm; create it first") from None
        except (OSError, ValueError) as error:
            raise InvalidArgumentError(f"cannot map segment {name!r}: {error}") from None
        self.size = self._bytes.size

    def current_name(self) -> str:
        """Once it is unlinked, the name could lead a server to other memory."""
        if not os.fstat(self._descriptor).st_nlink:
            raise InvalidArgumentError(f"segment {self._name!r} was unlinked; make a new one and import that")
        return self._name


def segment_path(name: str) -> str:
    if not (match := _SEGMENT_NAME.fullmatch(name)):
        raise InvalidArgumentError(f"a segment's name is one word such as '/frames', got {name[:300]!r}")
    return f"/dev/shm/{match[1]}"


@dataclass(frozen=True, eq=False)
class SharedTensor:
    """A tensor in shared memory. Read and write it through `array`."""

    memory: SharedMemory
    offset: int
    array: Array


def allocate(layouts: Sequence[tuple[Sequence[int], DTypeLike]]) -> list[SharedTensor]:
    """A tensor for each shape and type, all in one memfd, each starting on a page."""
    offsets = [0]
    for layout in layouts:
        offsets.append(offsets[-1] + -(-byte_size(*layout) // mmap.PAGESIZE) * mmap.PAGESIZE)
    memory = SharedMemory(offsets.pop())
    return [memory.tensor(*layout, offset) for layout, offset in zip(layouts, offsets, strict=True)]


def byte_size(shape: Sequence[int], dtype: DTypeLike) -> int:
    try:
        element = np.dtype(dtype)
    except TypeError:
        raise InvalidArgumentError(f"{dtype!r} is not a NumPy type; use one such as 'float32'") from None
    if element.kind not in "biufc" or not element.isnative:
        raise InvalidArgumentError(f"shared memory holds numbers in native byte order, got {element}")
    if not np.iterable(shape) or not all(isinstance(size, int | np.integer) and size >= 0 for size in shape):
        raise InvalidArgumentError(f"a shape is a sequence of whole numbers of 0 or more, got {shape!r}")
    return math.prod(map(int, shape)) * element.itemsize
