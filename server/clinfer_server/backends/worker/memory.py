"""A worker's memory: its limit, and a heap that keeps nothing of an earlier request."""

import ctypes
import resource
from contextlib import suppress
from pathlib import Path

import psutil

from clinfer_server.backends.cgroups import memory_limits

ENVIRONMENT = {
    # Blocks in glibc's cache for each thread would skip the clearing. Huge pages make a large heap quick.
    "GLIBC_TUNABLES": "glibc.malloc.tcache_count=0:glibc.malloc.hugetlb=1",
    "LD_PRELOAD": "",  # another allocator would clear nothing
    "OPENBLAS_NUM_THREADS": "1",  # a process that forks must have one thread
}

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_PERTURB, _M_ARENA_MAX = -1, -4, -6, -8
_STACK_IF_UNLIMITED = 2 << 20

_libc = ctypes.CDLL(None)
_most_data = 0
"""In a worker: its data size at start plus its memory limit."""


def default_limit() -> int:
    """Three quarters of the container's memory, or else of the machine's. The rest is for the server."""
    return min([int(psutil.virtual_memory().total), *memory_limits()]) * 3 // 4


def confine(limit: int) -> None:
    """Let this process allocate `limit` more bytes, all zeros when allocated and overwritten when freed."""
    global _most_data
    _libc.mallopt(_M_PERTURB, 0xFF)
    # One heap that keeps its pages from run to run, since a new page costs far more than clearing one.
    _libc.mallopt(_M_ARENA_MAX, 1)
    _libc.mallopt(_M_MMAP_MAX, 0)
    _libc.mallopt(_M_TRIM_THRESHOLD, -1)
    _most_data = psutil.Process().memory_info().data + limit
    allow_threads(0)
    make_expendable()


def make_expendable() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a request must not be able to fill the disk
    with suppress(OSError):  # if the system runs out of memory, it ends a worker and not the server
        Path("/proc/self/oom_score_adj").write_text("1000")


def allow_threads(count: int) -> None:
    """Raise the limit for `count` more threads, since it counts each one's whole stack, used or not."""
    stack, _ = resource.getrlimit(resource.RLIMIT_STACK)
    stack = _STACK_IF_UNLIMITED if stack == resource.RLIM_INFINITY else stack
    size = _most_data + stack * (psutil.Process().num_threads() - 1 + count)
    _, most = resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(
        resource.RLIMIT_DATA, (size if most == resource.RLIM_INFINITY else min(size, most), most)
    )


def trim() -> None:
    """Give the heap's free pages back to the system."""
    _libc.malloc_trim(0)
