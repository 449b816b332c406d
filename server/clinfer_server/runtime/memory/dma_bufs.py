"""A caller's dma-buf, and copies to and from it that no exporter can turn into a signal."""

import ctypes
import os
import select
import weakref
from collections.abc import Hashable

from clinfer.dma_buf import cpu_access, is_writable
from clinfer.errors import InvalidArgumentError
from clinfer_server.runtime.memory.mappings import hold_descriptors, map_shared
from clinfer_server.runtime.memory.os_errors import translated

_DMA_BUF_MAGIC = 0x444D4142
_LATE_FENCE_SECONDS = 0.1
"""A driver's fence for the server's own kernel can outlast that kernel by a moment."""
_DESCRIPTORS = 3
"""The dma-buf's, the staging memfd's, and one that a driver may hold."""

_libc = ctypes.CDLL(None)


def is_dma_buf(descriptor: int) -> bool:
    """By its file system, in which only the kernel makes files. A name or an ioctl could be imitated."""
    status = (ctypes.c_long * 32)()  # room for a `struct statfs`, whose first field is the type
    return not _libc.fstatfs(descriptor, status) and status[0] == _DMA_BUF_MAGIC


class DmaBufRange:
    """Some bytes of a dma-buf, and `staging` memory of that size, which the host uses in their place.

    An exporter can take pages away, and touching them is then a SIGBUS. So only the kernel touches the
    mapping, in reads and writes of the staging memfd, where that is an error.
    """

    def __init__(self, descriptor: int, offset: int, size: int, caller: Hashable) -> None:
        hold_descriptors(_DESCRIPTORS, caller, self)
        self.descriptor = self._owned(os.dup(descriptor))
        self.offset, self.is_writable = offset, is_writable(descriptor)
        # From the start, since some exporters ignore a mapping's offset.
        self._mapping = map_shared(descriptor, 0, offset + size, caller, writable=self.is_writable)[offset:]
        self._memfd = self._owned(os.memfd_create("clinfer-staging"))
        os.ftruncate(self._memfd, size)
        self.staging = map_shared(self._memfd, 0, size, caller)
        self.staging.flags.writeable = self.is_writable

    def is_fenced(self, seconds: float, *, writes: bool) -> bool:
        """Whether a device is in the way even after that long. Only one that writes is in a reader's way."""
        fences = select.poll()
        fences.register(self.descriptor, select.POLLOUT if writes else select.POLLIN)
        return not fences.poll(seconds * 1000)

    def check_fences(self, *, writes: bool) -> None:
        """For a run, which has waited for them already, and holds up others if it waits again."""
        if self.is_fenced(_LATE_FENCE_SECONDS, writes=writes):
            raise InvalidArgumentError("another device began to use the dma-buf during the request")

    def copy_to_staging(self) -> None:
        self._copy(writes=False)

    def copy_from_staging(self) -> None:
        self._copy(writes=True)

    def _copy(self, *, writes: bool) -> None:
        self.check_fences(writes=writes)
        move, action = (os.preadv, "write") if writes else (os.pwritev, "read")
        done = 0
        with cpu_access(self.descriptor, writes=writes), translated(f"{action} the dma-buf"):
            while done < self._mapping.size:
                done += move(self._memfd, [self._mapping.data[done:]], done)

    def _owned(self, descriptor: int) -> int:
        weakref.finalize(self, os.close, descriptor).atexit = False
        return descriptor
