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
from clinfer.tensor_info import Array, DType

_SEGMENT_NAME = re.compile(r"/?(?!\.\.?$)([^/\0]{1,255})")


class _MemfdMapping(mmap.mmap):
    """The base of every array over a memfd. It keeps the descriptor, so that any of them can be imported."""

    descriptor: int


class SharedMemory:
    """A zero-filled memfd, sealed so that its size is final.

    There is nothing to close: the memory stays mapped for as long as any array refers to it.
    """

    def __init__(self, size: int) -> None:
        if size < 0:
            raise InvalidArgumentError(f"shared memory needs a size of 0 or more, got {size}")
        try:
            self._use(_map_new_memfd(max(size, 1)), size)  # an empty file cannot be mapped
        except (OSError, OverflowError) as error:
            raise ResourceExhaustedError(f"cannot make {size} bytes of shared memory: {error}") from None

    def _use(self, mapping: _MemfdMapping, size: int) -> None:
        self.size, self._descriptor, self._bytes = size, mapping.descriptor, np.frombuffer(mapping, np.uint8)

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


def _map_new_memfd(size: int) -> _MemfdMapping:
    descriptor = os.memfd_create("clinfer", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
    try:
        os.ftruncate(descriptor, size)
        fcntl.fcntl(descriptor, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW)
        mapping = _MemfdMapping(descriptor, 0)
    except BaseException:
        os.close(descriptor)
        raise
    mapping.descriptor = descriptor
    weakref.finalize(mapping, os.close, descriptor)
    return mapping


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


def as_shared_tensor(array: Array) -> SharedTensor | None:
    """The array as a shared tensor, if it lies in a `SharedMemory`'s memfd and could be imported."""
    owner: object = array
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.obj if isinstance(owner, memoryview) else owner.base
    if not (isinstance(owner, _MemfdMapping) and array.flags.c_contiguous and _is_shareable(array.dtype)):
        return None
    memory = SharedMemory.__new__(SharedMemory)
    memory._use(owner, len(owner))
    return SharedTensor(memory, array.ctypes.data - memory._bytes.ctypes.data, array)


def _is_shareable(dtype: DType) -> bool:
    return dtype.kind in "biufc" and dtype.isnative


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
    if element.kind in "OSTU":
        raise InvalidArgumentError("shared memory holds numbers; send strings inline")
    if not _is_shareable(element):
        raise InvalidArgumentError(f"shared memory holds numbers in native byte order, got {element}")
    if not np.iterable(shape) or not all(isinstance(size, int | np.integer) and size >= 0 for size in shape):
        raise InvalidArgumentError(f"a shape is a sequence of whole numbers of 0 or more, got {shape!r}")
    return math.prod(map(int, shape)) * element.itemsize
