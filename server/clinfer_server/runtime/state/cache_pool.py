"""The memory of one network's in-place caches: pools in which each sequence has one run of entries.

A new run goes in the middle of the largest gap, and grows where it is until it meets the next. Only then is
it moved. If no gap has room, all runs move to larger pools.
"""

import threading
from bisect import bisect_right, insort
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from operator import attrgetter

import numpy as np

from clinfer.errors import ResourceExhaustedError
from clinfer.tensor_info import Array
from clinfer_server.backends.protocol import DeviceMemory, EntryMove, HostTensor
from clinfer_server.backends.run_slot import WouldWaitError
from clinfer_server.passes.state.in_place import Pool
from clinfer_server.runtime.memory.device_tensors import DeviceTensor, TensorKeeper

_FIRST_ENTRIES = 4096
_FIRST_BYTES = 256 << 20
_FIRST_SHARE = 8
"""At first the pools take no more than this fraction of the memory limit."""
_MOST_ELEMENTS = 2**31 - 1
"""Kernels index a tensor with 32 bits."""

_start = attrgetter("start")


@dataclass(eq=False, slots=True)
class Extent:
    """A sequence's run of entries. With a size of 0, it has none."""

    start: int = 0
    size: int = 0


class PoolTensor(DeviceTensor):
    """The one device tensor that changes. Runs that write it never overlap."""

    __slots__ = ("longest",)
    longest: int

    @property
    def array(self) -> Array:
        """A stand-in with room for any sequence, for a run that only compiles."""
        planes, _, entry_size = self.shape
        return np.zeros((planes, self.longest, entry_size), self.dtype)


class CachePool:
    """Only the holder of the network's one run slot may call `reserve`, so nothing moves under a run."""

    def __init__(self, pools: Sequence[Pool], keeper: TensorKeeper, memory: DeviceMemory) -> None:
        self._pools, self._keeper, self._memory = pools, keeper, memory
        self._entry_bytes = sum(x.planes * x.entry_size * x.dtype.itemsize for x in pools)
        self._most = min(_MOST_ELEMENTS // (x.planes * x.entry_size) for x in pools)
        first_bytes = min(_FIRST_BYTES, keeper.budget.limit // _FIRST_SHARE)
        self._first = max(min(_FIRST_ENTRIES, first_bytes // self._entry_bytes), 1)
        self._extents: list[Extent] = []
        """By their starts."""
        self._lock = threading.Lock()
        self._entries = self._first
        self.tensors = self._allocate(self._first)
        """By input. It is replaced when any run but the one that grows has moved."""

    @property
    def nbytes(self) -> int:
        return self._entries * self._entry_bytes

    def reserve(self, extent: Extent, size: int) -> None:
        """Let the run have at least that many entries. It keeps those that it has, also if this raises."""
        with self._lock:
            if size <= extent.size:
                return
            if not extent.size or extent.start + size > self._limit_of(extent):
                self._relocate(extent, size)
            extent.size = size
            for tensor in self.tensors.values():
                tensor.longest = max(tensor.longest, size)

    def free(self, extent: Extent) -> None:
        """For a sequence with no step in progress. After the last, the pools go back to their first size."""
        with self._lock:
            if extent.size:
                del self._extents[bisect_right(self._extents, extent.start, key=_start) - 1]
                extent.size = 0
            if not self._extents and self._entries > self._first:
                with suppress(ResourceExhaustedError, WouldWaitError):
                    self.tensors, self._entries = self._allocate(self._first), self._first

    def _limit_of(self, extent: Extent) -> int:
        following = bisect_right(self._extents, extent.start, key=_start)
        return self._extents[following].start if following < len(self._extents) else self._entries

    def _relocate(self, extent: Extent, size: int) -> None:
        ends = [0, *(each.start + each.size for each in self._extents)]
        limits = [*map(_start, self._extents), self._entries]
        room, first = max((limit - end, end) for end, limit in zip(ends, limits, strict=True))
        # With no room to grow in, it would soon move again.
        if room < (2 * size if self._extents else size):
            try:
                return self._repack(extent, size)
            except ResourceExhaustedError:
                if room < size:
                    raise
        start = first and first + (room - size) // 2
        if extent.size:
            self._move(self.tensors, [EntryMove(extent.start, start, extent.size)])
            self._extents.remove(extent)
        extent.start = start
        return insort(self._extents, extent, key=_start)

    def _repack(self, extent: Extent, size: int) -> None:
        """Move all runs to new pools, and share the spare entries among them by their sizes."""
        sizes = {each: each.size for each in self._extents} | {extent: size}
        needed = sum(sizes.values())
        if needed > self._most:
            raise ResourceExhaustedError(
                f"this network's caches may have {self._most:,} entries in all, and need {needed:,}; "
                "close some sequences"
            )
        entries = min(self._first << (2 * needed // self._first).bit_length(), self._most)
        while True:
            try:
                tensors = self._allocate(entries)
                break
            except ResourceExhaustedError:
                if entries == needed:
                    raise
                entries = (entries + needed) // 2
        moves, start = [], 0
        for each, own in sizes.items():
            moves.append(EntryMove(each.start, start, each.size))
            start += own * entries // needed
        self._move(tensors, moves)
        for each, move in zip(sizes, moves, strict=True):
            each.start = move.target
        for tensor in tensors.values():
            tensor.longest = max(sizes.values())
        self._extents, self.tensors, self._entries = list(sizes), tensors, entries

    def _move(self, targets: dict[str, PoolTensor], moves: Sequence[EntryMove]) -> None:
        for name, source in self.tensors.items():
            self._memory.move_entries(source.tensor, targets[name].tensor, moves)

    def _allocate(self, entries: int) -> dict[str, PoolTensor]:
        def made(tensor: HostTensor) -> PoolTensor:
            pool = PoolTensor(self._keeper, tensor)
            pool.longest = 1
            return pool

        return {
            x.name: made(self._memory.empty_pool((x.planes, entries, x.entry_size), x.dtype))
            for x in self._pools
        }
