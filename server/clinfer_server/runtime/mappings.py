"""Shared mappings that hold no descriptor, as those of `mmap.mmap` do: imports must not use them all up."""

import ctypes
import mmap
import os
import weakref
from ctypes import c_int, c_int64, c_size_t, c_void_p

import numpy as np

from clinfer.tensor_info import Array
from clinfer_server.backends.budget import Budget

# Of all clients together. Without addresses or mappings left, the process could not even start a thread.
_PAST_THE_LIMIT = "the server maps at most {limit:,} %s of shared memory; clear some imports first"
_mapped_bytes = Budget(16 << 40, _PAST_THE_LIMIT % "bytes")
_mapped_parts = Budget(32768, _PAST_THE_LIMIT % "parts")

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.argtypes, _libc.mmap.restype = (c_void_p, c_size_t, c_int, c_int, c_int, c_int64), c_void_p
_libc.munmap.argtypes = (c_void_p, c_size_t)
_MAP_FAILED = c_void_p(-1).value


class _Mapping:
    def __init__(self, descriptor: int, first: int, size: int) -> None:
        address = _libc.mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED, descriptor, first)
        if address == _MAP_FAILED:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        weakref.finalize(self, _libc.munmap, address, size).atexit = False
        self.__array_interface__ = {"data": (address, False), "shape": (size,), "typestr": "u1", "version": 3}


def map_shared(descriptor: int, start: int, end: int) -> Array:
    """Those bytes of a file. They are unmapped once nothing refers to them."""
    if start == end:
        return np.empty(0, np.uint8)
    first = start - start % mmap.ALLOCATIONGRANULARITY
    size = end - first
    mapping = _mapped_parts.spend(
        1, lambda: _mapped_bytes.spend(size, lambda: _Mapping(descriptor, first, size))
    )
    return np.asarray(mapping)[start - first :]
