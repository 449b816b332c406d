"""Memory that a caller shares with the runtime: sealed memfds, dma-bufs and named POSIX segments."""

import fcntl
import mmap
import os
import stat
import weakref
from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import cache
from typing import Any, Literal

import numpy as np

from clinfer.errors import InvalidArgumentError, NotFoundError, PermissionDeniedError, ResourceExhaustedError
from clinfer.shared_memory import segment_path
from clinfer.tensor_info import Array
from clinfer_server.runtime.memory.dma_bufs import DmaBufRange, is_dma_buf
from clinfer_server.runtime.memory.mappings import map_shared
from clinfer_server.runtime.memory.os_errors import translated

NamedMode = Literal["off", "copy", "map"]

THIS_PROCESS = (0, 0)
"""In the place of a file's device and inode, for memory that is known by its address."""

_LARGEST_REGION = 64 << 30


class Segment:
    """An open named segment. Its owner can shrink it at any time, which only its descriptor survives."""

    def __init__(self, name: str, descriptor: int) -> None:
        self.name = name
        self._descriptor = descriptor
        weakref.finalize(self, os.close, descriptor)

    @property
    def unlinked(self) -> bool:
        return not os.fstat(self._descriptor).st_nlink

    def check(self, end: int) -> None:
        """Raise unless the segment still exists, and reaches to byte `end`."""
        status = os.fstat(self._descriptor)
        if not status.st_nlink:
            raise InvalidArgumentError(f"segment {self.name!r} was unlinked; make a new one and import that")
        if status.st_size < end:
            raise InvalidArgumentError(
                f"segment {self.name!r} has shrunk: expected at least {end} bytes, found {status.st_size}"
            )

    def read(self, offset: int, into: Array) -> None:
        self._transfer(offset, into, reading=True)

    def write(self, offset: int, source: Array) -> None:
        self._transfer(offset, source, reading=False)

    def _transfer(self, offset: int, array: Array, *, reading: bool) -> None:
        end = offset + array.nbytes
        rest = array.reshape(-1).view(np.uint8).data
        while rest:
            self.check(end)
            with translated(f"{'read' if reading else 'write'} segment {self.name!r}"):
                done = (os.preadv if reading else os.pwritev)(self._descriptor, [rest], end - len(rest))
            rest = rest[done:]


@dataclass(eq=False, slots=True)
class Registration:
    """What lets requests name some memory: an import, or a region of Triton's protocol."""

    key: str
    owner: Hashable
    allows_overtaking: bool = False
    """Whether requests may write it at once. perf_analyzer gives all of its requests one output."""
    is_revoked: bool = False
    """Set before its leases are waited for, which stops a request that had already looked it up."""


@dataclass(frozen=True, eq=False)
class Region:
    """A block of bytes. It is unmapped once nothing refers to it, so a running request keeps it alive.

    Two regions with the same `file` are views of one address space, in which this one begins at `start`.
    """

    size: int
    file: tuple[int, int]
    start: int = 0
    memory: Array | None = None
    """The bytes, or None if they must go through `segment`."""
    segment: Segment | None = None
    registration: Registration | None = None
    recent: dict[object, Any] = field(default_factory=dict)
    """Views that were imported for one call, kept because a device is slow to pin memory."""
    dma_buf: DmaBufRange | None = None
    """If the bytes are in one, `memory` is its staging memory."""


def check_fit(offset: int, size: int, room: int) -> None:
    if offset < 0 or size < 0 or offset + size > room:
        raise InvalidArgumentError(
            f"{size} bytes at offset {offset} do not fit in shared memory of {room} bytes"
        )


def region_over(array: Array) -> Region:
    """The memory of a contiguous array in this process."""
    memory = array.reshape(-1).view(np.uint8)
    return Region(array.nbytes, THIS_PROCESS, memory.ctypes.data, memory)


def allocate_region(size: int) -> Region:
    """Private memory that starts on a page, which suits every device."""
    with translated(f"allocate {size} bytes"):
        return region_over(np.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE), np.uint8))


def map_descriptor(descriptor: int, offset: int, size: int, caller: Hashable = None) -> Region:
    """Part of a dma-buf or of a memfd."""
    if not is_dma_buf(descriptor):
        return map_memfd(descriptor, offset, size, caller)
    with translated("use the dma-buf"):
        status = os.fstat(descriptor)
        check_fit(offset, size, _size_of(status))
        dma_buf = DmaBufRange(descriptor, offset, size, caller)
    return Region(size, (status.st_dev, status.st_ino), offset, dma_buf.staging, dma_buf=dma_buf)


def map_memfd(descriptor: int, offset: int, size: int, caller: Hashable = None) -> Region:
    """Part of a memfd that no one can shrink, so that touching it never faults. It keeps no descriptor."""
    with translated("use the descriptor"):
        # Huge-page memfds lie on another device. They can fault although they are sealed.
        if os.fstat(descriptor).st_dev != _memfd_device():
            raise InvalidArgumentError(
                "the descriptor is not a plain memfd or a dma-buf; make one with memfd_create"
            )
        if not fcntl.fcntl(descriptor, fcntl.F_GET_SEALS) & fcntl.F_SEAL_SHRINK:
            raise InvalidArgumentError(
                "the memfd is not sealed against shrinking; make it with MFD_ALLOW_SEALING, "
                "and add F_SEAL_SHRINK"
            )
        status = os.fstat(descriptor)  # Only a size that is read after the seal is final.
        check_fit(offset, size, _size_of(status))
        return Region(
            size,
            (status.st_dev, status.st_ino),
            offset,
            map_shared(descriptor, offset, offset + size, caller),
        )


def open_segment(name: str, mode: NamedMode, caller: Hashable = None) -> Region:
    """Open a segment that `shm_open` made. It is never created, resized or unlinked here."""
    if mode == "off":
        raise PermissionDeniedError(
            "named shared memory is off; start the server with --named-shm copy, "
            "or with --named-shm map if every local client is trusted"
        )
    path = segment_path(name)
    with translated(f"open segment {name!r}"):
        try:
            descriptor = os.open(path, os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK)
        except FileNotFoundError:
            raise NotFoundError(
                f"there is no segment {name!r} in the server's /dev/shm; a client in another container "
                "must share that folder, or its IPC namespace, with the server"
            ) from None
        segment = Segment(name, descriptor)
        status = os.fstat(descriptor)
        if not stat.S_ISREG(status.st_mode):
            raise InvalidArgumentError(f"{name!r} is not a shared-memory segment")
        memory = map_shared(descriptor, 0, _size_of(status), caller) if mode == "map" else None
        if memory is not None and memory.size:  # Touching a page that a full tmpfs cannot give is a SIGBUS.
            os.posix_fallocate(descriptor, 0, memory.size)
        return Region(status.st_size, (status.st_dev, status.st_ino), memory=memory, segment=segment)


@cache
def _memfd_device() -> int:
    with os.fdopen(os.memfd_create("probe")) as probe:
        return os.fstat(probe.fileno()).st_dev


def _size_of(status: os.stat_result) -> int:
    if status.st_size > _LARGEST_REGION:
        raise ResourceExhaustedError(f"shared memory may have {_LARGEST_REGION} bytes, got {status.st_size}")
    return status.st_size
