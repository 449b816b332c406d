"""A network's weights on the device: uploaded once for all its executables, and freed once unused."""

import threading
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias
from weakref import WeakKeyDictionary

import numpy as np
import pyopencl as cl

from clinfer.tensor_info import Array
from clinfer_server.backends.opencl.compiler.template import UNIT, Location, units
from clinfer_server.backends.opencl.device import driver
from clinfer_server.backends.opencl.device.buffers import Memory
from clinfer_server.backends.opencl.device.device_context import DeviceContext

ReadNext: TypeAlias = Callable[[Array], None]
"""Fills an array with the bytes of the next constant."""
Pack: TypeAlias = Callable[[Sequence[Hashable]], ReadNext]
"""Starts packing the constants that have these keys, in this order."""


class WeightSet(NamedTuple):
    """The weights of one template: its buffers by buffer index, and where each constant lies."""

    buffers: Mapping[int, Memory]
    locations: Mapping[Hashable, Location]


class _Place(NamedTuple):
    offset: int
    """In units."""
    size: int
    """In bytes."""


class _Contents(NamedTuple):
    offsets: Mapping[Hashable, int]
    """Where each constant lies in the buffer."""
    users: list[object]
    """The open shares that read it. Its bytes count for the first."""


class WeightShare:
    """One executable's use of its network's weights."""

    def __init__(self, weights: "Weights") -> None:
        self._weights = weights

    @property
    def device_bytes(self) -> int:
        """A buffer that several shares read counts for one of them."""
        return sum(memory.size for memory, (_, users) in self._weights.buffers() if users[:1] == [self])

    def upload(self, sizes: Mapping[Hashable, int], pack: Pack, first_index: int) -> WeightSet:
        """`sizes` has each constant's bytes. `pack` is called once, for those that the device lacks."""
        return self._weights.upload(self, sizes, pack, first_index)

    def close(self) -> None:
        self._weights.release(self)


class Weights:
    def __init__(self, context: DeviceContext) -> None:
        self._context = context
        self._contents: WeakKeyDictionary[Memory, _Contents] = WeakKeyDictionary()
        """A buffer lasts as long as a template that reads it."""
        self._lock = threading.Lock()

    def share(self) -> WeightShare:
        return WeightShare(self)

    def buffers(self) -> list[tuple[Memory, _Contents]]:
        """Unlike iterating, this is safe while another thread uploads."""
        alive = (memory for reference in self._contents.keyrefs() if (memory := reference()))
        return [(memory, contents) for memory in alive if (contents := self._contents.get(memory))]

    def upload(self, user: object, sizes: Mapping[Hashable, int], pack: Pack, first_index: int) -> WeightSet:
        with self._lock:
            buffers = [each for each, (offsets, _) in self.buffers() if not sizes.keys().isdisjoint(offsets)]
            stored = {key for memory in buffers for key in self._contents[memory].offsets}
            missing = {key: size for key, size in sizes.items() if key not in stored}
            buffers += self._new_buffers(missing, pack(list(missing)))
            locations: dict[Hashable, Location] = {}
            for index, memory in enumerate(buffers, first_index):
                offsets, users = self._contents[memory]
                locations |= {key: (index, offset) for key, offset in offsets.items()}
                if user not in users:
                    users.append(user)
        return WeightSet(dict(enumerate(buffers, first_index)), locations)

    def release(self, user: object) -> None:
        """Free what only this user reads, even if something still refers to its templates."""
        with self._lock:
            for memory, (_, users) in self.buffers():
                if users == [user]:
                    del self._contents[memory]
                    memory.close()
                elif user in users:
                    users.remove(user)

    def _new_buffers(self, sizes: Mapping[Hashable, int], read: ReadNext) -> Iterator[Memory]:
        """As few as the device's limit on one buffer allows."""
        limit = self._context.device.handle.max_mem_alloc_size // UNIT
        batch: dict[Hashable, _Place] = {}
        end = 0
        for key, size in sizes.items():
            if batch and end + units(size) > limit:
                yield self._new_buffer(batch, end, read)
                batch, end = {}, 0
            batch[key] = _Place(end, size)
            end += units(size)
        if batch:
            yield self._new_buffer(batch, end, read)

    def _new_buffer(self, places: Mapping[Hashable, _Place], size: int, read: ReadNext) -> Memory:
        memory, queue = Memory(self._context.allocate(size * UNIT)), self._context.queue()
        fill = _fill_in_place if self._context.device.kind == "cpu" else _fill
        with driver.reporting("store the weights"):
            fill(queue, memory.buffer, list(places.values()), read)
            queue.finish()  # a blocking write need not have reached the device, where other queues look
        self._contents[memory] = _Contents({key: place.offset for key, place in places.items()}, [])
        return memory


def _fill(queue: cl.CommandQueue, buffer: cl.Buffer, places: Sequence[_Place], read: ReadNext) -> None:
    staging = np.empty(max(place.size for place in places), np.uint8)
    for offset, size in places:
        read(staging[:size])
        cl.enqueue_copy(queue, buffer, staging[:size], dst_offset=offset * UNIT)


def _fill_in_place(
    queue: cl.CommandQueue, buffer: cl.Buffer, places: Sequence[_Place], read: ReadNext
) -> None:
    """For a CPU, whose driver would copy on a thread that runs every network, a page fault at a time."""
    memory, _ = cl.enqueue_map_buffer(
        queue, buffer, cl.map_flags.WRITE, 0, (buffer.size,), np.dtype(np.uint8)
    )
    with memory.base:
        for offset, size in places:
            read(memory[offset * UNIT :][:size])
