"""Linux's dma-bufs, in which cameras and video decoders give their frames."""

import errno
import fcntl
import mmap
import os
import struct
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import numpy as np

from clinfer.errors import InvalidArgumentError
from clinfer.shared_memory import SharedMemory

_DMA_BUF_IOCTL_SYNC = 0x40086200
_READ, _WRITE, _END = 1, 2, 4


class DmaBuf(SharedMemory):
    """A dma-buf that someone else made. It has a descriptor of its own, so the caller may close theirs.

    Its arrays are read-only if the descriptor is.
    """

    def __init__(self, descriptor: int) -> None:
        try:
            self._descriptor = os.dup(descriptor)
            weakref.finalize(self, os.close, self._descriptor)
            self.size = os.fstat(self._descriptor).st_size
            access = mmap.ACCESS_WRITE if is_writable(self._descriptor) else mmap.ACCESS_READ
            self._bytes = np.frombuffer(mmap.mmap(self._descriptor, self.size, access=access), np.uint8)
        except (OSError, OverflowError, TypeError, ValueError) as error:
            raise InvalidArgumentError(
                f"cannot map descriptor {descriptor!r} as a dma-buf: {error}"
            ) from None

    def cpu_access(self) -> AbstractContextManager[None]:
        """Read and write its arrays inside this block, and run networks outside it."""
        return cpu_access(self._descriptor, writes=self._bytes.flags.writeable)


def is_writable(descriptor: int) -> bool:
    return fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDWR


@contextmanager
def cpu_access(descriptor: int, *, writes: bool) -> Iterator[None]:
    """The CPU's caches agree with the dma-buf when the block starts, and again when it ends."""
    direction = _READ | _WRITE if writes else _READ
    _sync(descriptor, direction)
    try:
        yield
    finally:
        _sync(descriptor, direction | _END)


def _sync(descriptor: int, flags: int) -> None:
    while True:
        try:
            fcntl.ioctl(descriptor, _DMA_BUF_IOCTL_SYNC, struct.pack("Q", flags))
        except OSError as error:
            if error.errno not in (errno.EINTR, errno.EAGAIN):
                raise InvalidArgumentError(f"cannot synchronise the dma-buf: {error.strerror}") from None
        else:
            return
