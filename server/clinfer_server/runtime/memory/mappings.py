"""Shared mappings that hold no descriptor, as those of `mmap.mmap` do: imports must not use them all up."""

import ctypes
import mmap
import os
import resource
import threading
import weakref
from collections import Counter
from collections.abc import Hashable
from ctypes import c_int, c_int64, c_size_t, c_void_p
from functools import cache

import numpy as np

from clinfer.errors import ResourceExhaustedError
from clinfer.tensor_info import Array


class _Shares:
    """A total of which no caller may hold more than is left free, so that there is some for the next."""

    def __init__(self, limit: int, unit: str) -> None:
        self._limit, self._unit, self._free = limit, unit, limit
        self._held: Counter[Hashable] = Counter()
        self._lock = threading.RLock()  # the collector can give something back on a thread that holds it

    def take(self, amount: int, caller: Hashable, holder: object) -> None:
        """The amount comes back once nothing refers to `holder`."""
        with self._lock:
            if (held := self._held[caller]) + amount > self._free - amount:
                raise ResourceExhaustedError(
                    f"the server has at most {self._limit:,} {self._unit} of shared memory, and this caller "
                    f"has its share: {held:,}, with {self._free:,} free; clear some imports first"
                )
            self._add(amount, caller)
        weakref.finalize(holder, self._add, -amount, caller).atexit = False

    def _add(self, amount: int, caller: Hashable) -> None:
        with self._lock:
            self._free -= amount
            self._held[caller] += amount
            if not self._held[caller]:
                del self._held[caller]


# Without addresses or mappings left, the process could not even start a thread.
_mapped_bytes = _Shares(16 << 40, "bytes")
_mapped_parts = _Shares(32768, "parts")

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.argtypes, _libc.mmap.restype = (c_void_p, c_size_t, c_int, c_int, c_int, c_int64), c_void_p
_libc.munmap.argtypes = (c_void_p, c_size_t)
_MAP_FAILED = c_void_p(-1).value


@cache
def _descriptors() -> _Shares:
    """Half are left for connections. The limit is read late, since a server raises it."""
    return _Shares(resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2, "descriptors")


def hold_descriptors(count: int, caller: Hashable, holder: object) -> None:
    """Count descriptors against the caller's share, until nothing refers to `holder`."""
    _descriptors().take(count, caller, holder)


class _Mapping:
    def __init__(self, descriptor: int, first: int, size: int, caller: Hashable, writable: bool) -> None:
        _mapped_parts.take(1, caller, self)
        _mapped_bytes.take(size, caller, self)
        protection = mmap.PROT_READ | mmap.PROT_WRITE if writable else mmap.PROT_READ
        address = _libc.mmap(None, size, protection, mmap.MAP_SHARED, descriptor, first)
        if address == _MAP_FAILED:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        weakref.finalize(self, _libc.munmap, address, size).atexit = False
        self.__array_interface__ = {
            "data": (address, not writable),
            "shape": (size,),
            "typestr": "u1",
            "version": 3,
        }


def map_shared(descriptor: int, start: int, end: int, caller: Hashable, *, writable: bool = True) -> Array:
    """Those bytes of a file. They are unmapped once nothing refers to them."""
    if start == end:
        return np.empty(0, np.uint8)
    first = start - start % mmap.ALLOCATIONGRANULARITY
    return np.asarray(_Mapping(descriptor, first, end - first, caller, writable))[start - first :]
