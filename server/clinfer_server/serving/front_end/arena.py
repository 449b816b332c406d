"""An arena: a memfd through which one process hands tensors to another, with one copy.

Both keep its start mapped. A message's tensors take one block there, which the writer reuses once it is told
to. A block that finds no room is written past the mapped part, at an offset that is never used again, and the
reader gives its pages back to the system.
"""

import ctypes
import mmap
import os
import threading
import weakref
from bisect import bisect
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np

from clinfer import strings
from clinfer.errors import ResourceExhaustedError
from clinfer.tensor_info import Array
from clinfer.wire.alignment import ALIGNMENT

MAPPED_BYTES = 32 << 20
IN_MESSAGE_BYTES = 16 << 10
"""Tensors of up to this total travel in the message itself."""

Block: TypeAlias = tuple[int, int]
"""Its offset and size."""
Packed: TypeAlias = tuple[Block | None, dict[str, Any]]
"""An array has become a plain tuple: its type, its shape, and its bytes or offset in the block.

For strings those describe the encoding, and the array's own shape follows.
"""

_PUNCH_HOLE = 3
"""FALLOC_FL_PUNCH_HOLE with FALLOC_FL_KEEP_SIZE."""
_fallocate = ctypes.CDLL(None).fallocate64
_fallocate.argtypes = (ctypes.c_int, ctypes.c_int, ctypes.c_int64, ctypes.c_int64)


class FreeList:
    """First fit, so that the same few pages are used again and stay in the processor's cache."""

    def __init__(self, size: int) -> None:
        self._free: list[Block] = [(0, size)]

    def take(self, size: int) -> int | None:
        for index, (offset, room) in enumerate(self._free):
            if room >= size:
                self._free[index : index + 1] = [(offset + size, room - size)] if room > size else []
                return offset
        return None

    def give_back(self, offset: int, size: int) -> None:
        free = self._free
        first = last = bisect(free, (offset, size))
        if last < len(free) and free[last][0] == offset + size:
            size, last = size + free[last][1], last + 1
        if first and sum(free[first - 1]) == offset:
            first -= 1
            offset, size = free[first][0], size + free[first][1]
        free[first:last] = [(offset, size)]


class Arena:
    def __init__(self, descriptor: int | None = None) -> None:
        """A new arena, or the one with this descriptor, which it then owns."""
        self.descriptor = os.memfd_create("front-end-arena") if descriptor is None else descriptor
        weakref.finalize(self, os.close, self.descriptor).atexit = False
        if descriptor is None:
            os.ftruncate(self.descriptor, MAPPED_BYTES)
        self.memory = mmap.mmap(self.descriptor, MAPPED_BYTES)
        self.imported: object = None
        """Keeps the device's import of the mapped part."""
        self._free = FreeList(MAPPED_BYTES)
        self._end = MAPPED_BYTES
        self._lock = threading.Lock()

    def pack(self, tensors: Mapping[str, Any], *, will_free: bool = True) -> Packed:
        """Copy the arrays, those of strings encoded. Any other value is left to be pickled.

        If the writer will not call `free`, the block goes past the mapped part.
        """
        packed, arrays, size = dict(tensors), [], 0
        string_shapes = {}
        for name, array in tensors.items():
            if isinstance(array, np.ndarray):
                if array.dtype.hasobject:
                    string_shapes[name], array = (
                        array.shape,
                        np.frombuffer(strings.encode(name, array), np.uint8),
                    )
                arrays.append((name, array, size))
                size += array.nbytes + -array.nbytes % ALIGNMENT
        block = self._write(arrays, size, will_free) if size > IN_MESSAGE_BYTES else None
        for name, array, offset in arrays:
            dtype = array.dtype.char if array.dtype.isbuiltin == 1 else array.dtype  # a dtype pickles slowly
            packed[name] = dtype, array.shape, offset if block else array.tobytes()
            if name in string_shapes:
                packed[name] += (string_shapes[name],)
        return block, packed

    def unpack(self, packed: Packed, unused: list[Block] | None = None) -> dict[str, Any]:
        """Arrays over the block. Once the last has gone, a block that needs `free` is added to `unused`."""
        block, tensors = packed[0], packed[1].copy()  # the message may be kept for longer
        memory = self._read(block, unused) if block else None
        for name, value in tensors.items():
            if type(value) is tuple:
                dtype, shape, data = value[:3]
                tensors[name] = (
                    np.ndarray(shape, dtype, memory, data) if block else np.ndarray(shape, dtype, data)
                )
                if len(value) > 3:
                    tensors[name] = strings.decode(name, value[3], tensors[name].data)
        return tensors

    def free(self, block: Block) -> None:
        """For the writer, once the reader has finished with the block."""
        if block[0] < MAPPED_BYTES:
            with self._lock:
                self._free.give_back(*block)

    def _write(self, arrays: list[tuple[str, Array, int]], size: int, will_free: bool) -> Block:
        size += -size % mmap.ALLOCATIONGRANULARITY
        with self._lock:
            if not will_free or (start := self._free.take(size)) is None:
                start, self._end = self._end, self._end + size
        if start < MAPPED_BYTES:
            for _, array, offset in arrays:
                np.ndarray(array.shape, array.dtype, self.memory, start + offset)[...] = array
            return start, size
        try:
            os.pwrite(self.descriptor, b"\0", start + size - 1)  # the file grows to the block's end
            for _, array, offset in arrays:
                rest = array.ravel().view(np.uint8).data
                while rest:
                    rest = rest[os.pwrite(self.descriptor, rest, start + offset + array.nbytes - len(rest)) :]
        except (OSError, MemoryError):
            self._discard(start, size)
            raise _no_memory(size) from None
        return start, size

    def _read(self, block: Block, unused: list[Block] | None) -> Array:
        """NumPy makes this array the base of every view of it, so it goes last."""
        start, size = block
        memory: Array
        if start < MAPPED_BYTES:
            memory = np.ndarray(size, np.uint8, self.memory, start)
            if unused is not None:
                weakref.finalize(memory, unused.append, block).atexit = False
            return memory
        try:
            mapping = mmap.mmap(self.descriptor, size, mmap.MAP_SHARED | mmap.MAP_POPULATE, offset=start)
        except OSError:
            self._discard(start, size)
            raise _no_memory(size) from None
        memory = np.ndarray(size, np.uint8, mapping)
        weakref.finalize(memory, self._discard, start, size).atexit = False
        return memory

    def _discard(self, start: int, size: int) -> None:
        _fallocate(self.descriptor, _PUNCH_HOLE, start, size)


def _no_memory(size: int) -> ResourceExhaustedError:
    return ResourceExhaustedError(f"the server has no memory for {size:,} bytes of this request's tensors")
