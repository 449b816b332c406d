"""An open device: its OpenCL context, queues, memory and programs."""

import contextlib
import mmap
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import pyopencl as cl

from clinfer.errors import ResourceExhaustedError
from clinfer.tensor_info import Array
from clinfer_server.backends.budget import Budget
from clinfer_server.backends.opencl.device import driver
from clinfer_server.backends.opencl.device.discovery import Device
from clinfer_server.backends.opencl.device.disk_cache import DiskCache
from clinfer_server.backends.opencl.device.programs import CompileCounts, Programs, cache_scope
from clinfer_server.backends.opencl.device.spare_memory import NoRoomError, SpareMemory
from clinfer_server.backends.opencl.device.watchdog import Watchdog

Program: TypeAlias = cl.Program

_USABLE_MEMORY = 0.9
"""By default. The rest is for the driver, the programs and the host."""
_PAST_THE_LIMIT = (
    "{wanted:,} more bytes of device memory are needed, and {used:,} of the {limit:,} allowed are in use; "
    "unload a network, or raise --max-device-memory (in process, max_device_bytes)"
)


class _Buffer(cl.Buffer):
    """Unlike pyopencl's own, it can be referred to weakly."""


class DeviceCaches:
    """What is kept on disk about a device. Reading it does not open the device."""

    def __init__(self, device: Device, cache_dir: Path) -> None:
        self.device, self.cache_dir = device, cache_dir
        scope = cache_scope(device)
        self.tunings = DiskCache(cache_dir / "tunings", scope)
        self.verdicts = DiskCache(cache_dir / "verdicts", scope)
        self.calibrations = DiskCache(cache_dir / "calibrations", scope)


class DeviceContext(DeviceCaches):
    def __init__(
        self,
        device: Device,
        cache_dir: Path,
        max_bytes: int | None = None,
        sharing: "DeviceContext | None" = None,
    ) -> None:
        """A context that is `sharing` another's has the same buffers, and programs and queues of its own."""
        super().__init__(device, cache_dir)
        limit = max_bytes or int(device.memory_bytes * _USABLE_MEMORY)
        self.memory: Budget = sharing.memory if sharing else Budget(limit, _PAST_THE_LIMIT)
        self.spare: SpareMemory = sharing.spare if sharing else SpareMemory()
        self.watchdog: Watchdog = sharing.watchdog if sharing else Watchdog()
        self.import_holders: dict[Any, object] = sharing.import_holders if sharing else {}
        """For each import that a run is using, that run's `ImportLocks`."""
        with driver.reporting(f"open {device.name}"):
            handles = [each.handle for each in (device, device.inline) if each]
            self.handle: cl.Context = sharing.handle if sharing else cl.Context(handles)
            # Made now, so that probing the device later needs no memory.
            self._probe = self.queue(), cl.Buffer(self.handle, cl.mem_flags.READ_WRITE, 4)
            self._write_probe()
        self.statistics: CompileCounts = sharing.statistics if sharing else CompileCounts()
        self._programs = Programs(self.handle, device, cache_dir, self.statistics)
        self.build = self._programs.build
        self.inline = DeviceContext(device.inline, cache_dir, sharing=self) if device.inline else None

    def queue(self, *, timed: bool = False) -> cl.CommandQueue:
        properties = cl.command_queue_properties.PROFILING_ENABLE if timed else 0
        with driver.reporting("make a queue"):
            return cl.CommandQueue(self.handle, self.device.handle, properties)  # type: ignore[arg-type]

    def responds(self) -> bool:
        """False once the context is lost, as after a reset, a fault in a kernel, or an unplugging."""
        try:
            self._write_probe()
        except cl.Error:
            return False
        return True

    def allocate(self, size: int) -> cl.Buffer:
        if size > (limit := self.device.handle.max_mem_alloc_size):
            raise ResourceExhaustedError(f"a buffer of {size:,} bytes is needed; the device allows {limit:,}")
        with driver.reporting(f"allocate {size:,} bytes"):
            return self._charge(size, partial(self._new_buffer, max(size, 1)))

    def wrap(self, memory: Array, *, writable: bool) -> cl.Buffer:
        """A device with memory of its own keeps a copy there, which counts against the limit."""
        mirrored = 0 if self.device.handle.host_unified_memory else memory.nbytes
        return self._charge(mirrored, partial(self._buffer_over, memory, writable))

    def close(self) -> None:
        self.watchdog.stop()
        self._programs.close()
        if self.inline:
            self.inline.close()

    def _charge(self, size: int, make: Callable[[], _Buffer]) -> _Buffer:
        def attempt() -> _Buffer:
            try:
                return self.memory.spend(size, make)
            except ResourceExhaustedError as error:
                raise (NoRoomError if size <= self.memory.limit else ResourceExhaustedError)(
                    str(error)
                ) from None

        try:
            return attempt()
        except NoRoomError:
            return self.spare.with_room(attempt)

    def _new_buffer(self, size: int) -> _Buffer:
        if self.device.kind != "cpu":
            return _Buffer(self.handle, cl.mem_flags.READ_WRITE, size)
        # Our own mapping can use huge pages, and goes back to the system when it is dropped.
        try:
            memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        except OSError:
            raise ResourceExhaustedError(f"the host has too little memory for {size:,} bytes") from None
        with contextlib.suppress(OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
        return self._buffer_over(memory, writable=True)

    def _buffer_over(self, memory: Any, writable: bool) -> _Buffer:
        access = cl.mem_flags.READ_WRITE if writable else cl.mem_flags.READ_ONLY
        return _Buffer(self.handle, access | cl.mem_flags.USE_HOST_PTR, hostbuf=memory)

    def _write_probe(self) -> None:
        queue, buffer = self._probe
        with self.watchdog:
            cl.enqueue_copy(queue, buffer, bytes(buffer.size))
            queue.finish()
