"""One open device: its memory, and its programs, compiled once and kept on disk."""

import contextlib
import logging
import mmap
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias
from weakref import WeakValueDictionary

import pyopencl as cl

from clinfer.errors import DeviceError, ResourceExhaustedError
from clinfer.tensor_info import Array
from clinfer_server.backends.budget import Budget
from clinfer_server.backends.opencl import driver, hopper, pocl
from clinfer_server.backends.opencl.cache import DiskCache
from clinfer_server.backends.opencl.compilers import Compilers
from clinfer_server.backends.opencl.device import Device
from clinfer_server.backends.opencl.hangs import HangWatch
from clinfer_server.backends.protocol import Progress

log = logging.getLogger(__name__)

Program: TypeAlias = cl.Program

_USABLE_MEMORY = 0.9
"""By default. The rest is for the driver, the programs and the host."""
_PAST_THE_LIMIT = (
    "{wanted:,} more bytes of device memory are needed, and {used:,} of the {limit:,} allowed are in use; "
    "unload a network, or raise --max-device-memory"
)


class _Buffer(cl.Buffer):
    """Unlike pyopencl's own, it can be referred to weakly."""


@dataclass
class Statistics:
    compile_seconds: float = 0.0
    cache_hits: int = 0
    cache_misses: int = 0


class Context:
    def __init__(
        self, device: Device, cache_dir: Path, max_bytes: int | None = None, sharing: "Context | None" = None
    ) -> None:
        """A context that is `sharing` another's has the same buffers, and programs and queues of its own."""
        self.device = device
        limit = max_bytes or int(device.memory_bytes * _USABLE_MEMORY)
        self.memory: Budget = sharing.memory if sharing else Budget(limit, _PAST_THE_LIMIT)
        self.watched: HangWatch = sharing.watched if sharing else HangWatch()
        with driver.reporting(f"open {device.name}"):
            handles = [each.handle for each in (device, device.inline) if each]
            self.handle: cl.Context = sharing.handle if sharing else cl.Context(handles)
            # Made now, so that trying the device later needs no memory.
            self._probe = self.queue(), cl.Buffer(self.handle, cl.mem_flags.READ_WRITE, 4)
            self._write_probe()
        self.statistics: Statistics = sharing.statistics if sharing else Statistics()
        self._options = "-cl-std=CL1.2 -w"
        if device.handle.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT:
            self._options += " -cl-fp32-correctly-rounded-divide-sqrt"
        scope = f"{device.handle.platform.version}|{device.name}|{device.driver}|{self._options}"
        self._binaries = DiskCache(cache_dir / "programs", scope)
        self.tunings = DiskCache(cache_dir / "tunings", scope)
        self._compilers = Compilers(device, self._options) if device.kind == "cpu" else None
        self._programs: WeakValueDictionary[str, Program] = WeakValueDictionary()
        self._lock: threading.Lock = sharing._lock if sharing else threading.Lock()
        self.inline = Context(device.inline, cache_dir, sharing=self) if device.inline else None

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
            return self.memory.spend(size, partial(self._new_buffer, max(size, 1)))

    def wrap(self, memory: Array, *, writable: bool) -> cl.Buffer:
        """A device with memory of its own keeps a copy there, which counts against the limit."""
        mirrored = 0 if self.device.handle.host_unified_memory else memory.nbytes
        return self.memory.spend(mirrored, partial(self._buffer_over, memory, writable))

    def build(self, sources: Sequence[str], progress: Progress | None = None) -> list[Program]:
        distinct = list(dict.fromkeys(sources))
        programs: dict[str, Program] = {}
        report = progress or (lambda done, total: None)
        report(0, len(distinct))
        # The threads only wait for child processes. A GPU's compiler gains nothing from them.
        with ThreadPoolExecutor(self._compilers.count if self._compilers else 1) as pool:
            built = (pool.map if self._compilers else map)(self._program, distinct)
            for source, program in zip(distinct, built, strict=True):
                programs[source] = program
                report(len(programs), len(distinct))
        return [programs[source] for source in sources]

    def close(self) -> None:
        self.watched.stop()
        if self._compilers:
            self._compilers.close()
        if self.inline:
            self.inline.close()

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
        with self.watched:
            cl.enqueue_copy(queue, buffer, bytes(buffer.size))
            queue.finish()

    def _program(self, source: str) -> Program:
        program = self._programs.get(source)
        if program is None and self._compilers:
            pocl.check_room()
        if program is None and (binary := self._binaries.get(source)):
            with contextlib.suppress(DeviceError):
                program = self._built([self.device.handle], [binary])
        is_hit, started = program is not None, time.perf_counter()
        if program is None:
            program = self._compile(source)
        with self._lock:
            self._programs[source] = program
            self.statistics.cache_hits += is_hit
            self.statistics.cache_misses += not is_hit
            self.statistics.compile_seconds += 0 if is_hit else time.perf_counter() - started
        return program

    def _compile(self, source: str) -> Program:
        if self._compilers is None:
            program = self._built(source)
            if hopper.MARK in source:
                program = self._built([self.device.handle], [hopper.unlocked(driver.binary_of(program))])
            self._binaries.put(source, driver.binary_of(program))
            return program
        binary = self._compilers.compile(source)
        if isinstance(binary, str):
            raise _compile_error(binary)
        self._binaries.put(source, binary)
        return self._built([self.device.handle], [binary])

    def _built(self, *origin: Any) -> Program:
        """pyopencl's own cache is passed by: it is not checksummed, and it takes a lock on its folder."""
        with driver.reporting("take a program"):
            program = cl._cl._Program(self.handle, *origin)
        try:
            program._build(self._options.encode(), [self.device.handle])
        except cl.Error as error:
            message: object = driver.status_name(error.code)
            with contextlib.suppress(cl.Error):  # a build that never began has no log
                message = program.get_build_info(self.device.handle, cl.program_build_info.LOG)
            raise _compile_error(str(message)) from error
        return cl.Program(program)


def _compile_error(message: str) -> DeviceError:
    log.error("a kernel did not compile: %s", message)
    return DeviceError("the OpenCL compiler failed on a kernel; the server's log has its message")
