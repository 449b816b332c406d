"""A device's programs, each compiled once and kept on disk."""

import contextlib
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TypeAlias
from weakref import WeakValueDictionary

import pyopencl as cl

from clinfer.errors import DeviceError
from clinfer_server.backends.opencl.device import driver, pocl
from clinfer_server.backends.opencl.device.build_pool import BuildPool, compile_error
from clinfer_server.backends.opencl.device.build_worker import failure_of
from clinfer_server.backends.opencl.device.discovery import Device
from clinfer_server.backends.opencl.device.disk_cache import DiskCache
from clinfer_server.backends.protocol import Progress

BinaryEdit: TypeAlias = Callable[[str, bytes], bytes]
"""A target's edit of a compiled program: from the source and the driver's binary to a new binary."""


@dataclass
class CompileCounts:
    compile_seconds: float = 0.0
    cache_hits: int = 0
    cache_misses: int = 0
    lock: threading.Lock = field(default_factory=threading.Lock)


def build_options(device: Device) -> str:
    rounds_correctly = device.handle.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT
    return "-cl-std=CL1.2 -w" + (" -cl-fp32-correctly-rounded-divide-sqrt" if rounds_correctly else "")


def cache_scope(device: Device) -> str:
    """All that decides what a source compiles to. It is part of every key in the disk caches."""
    return f"{device.handle.platform.version}|{device.name}|{device.driver}|{build_options(device)}"


class Programs:
    def __init__(self, context: cl.Context, device: Device, cache_dir: Path, counts: CompileCounts) -> None:
        self._context, self._device, self._counts = context, device, counts
        self._options = build_options(device)
        self._binaries = DiskCache(cache_dir / "programs", cache_scope(device))
        self._pool = BuildPool(device, self._options)
        self._in_use: WeakValueDictionary[str, cl.Program] = WeakValueDictionary()
        self._building: WeakValueDictionary[str, threading.Lock] = WeakValueDictionary()

    def build(
        self,
        sources: Sequence[str],
        progress: Progress | None = None,
        edit: BinaryEdit | None = None,
        *,
        creates_kernels: bool = False,
    ) -> list[cl.Program]:
        """With `creates_kernels`, a worker does so first: some drivers exit there if one does not fit."""
        distinct = list(dict.fromkeys(sources))
        programs: dict[str, cl.Program] = {}
        report = progress or (lambda done, total: None)
        report(0, len(distinct))
        with ThreadPoolExecutor(self._pool.count) as threads:  # they only wait for the workers
            built = threads.map(partial(self._program, edit, creates_kernels), distinct)
            for source, program in zip(distinct, built, strict=True):
                programs[source] = self._in_use[source] = program
                report(len(programs), len(distinct))
        return [programs[source] for source in sources]

    def close(self) -> None:
        self._pool.close()

    def _program(self, edit: BinaryEdit | None, creates_kernels: bool, source: str) -> cl.Program:
        """One thread at a time for each source.

        Build workers share PoCL's folder. Two that build one source can get a binary that is cut short, and
        that aborts every process which loads it.
        """
        with self._counts.lock:
            building = self._building.setdefault(source, threading.Lock())
        with building:
            return self._find_or_compile(edit, creates_kernels, source)

    def _find_or_compile(self, edit: BinaryEdit | None, creates_kernels: bool, source: str) -> cl.Program:
        if program := self._in_use.get(source) or self._from_disk(source):
            with self._counts.lock:
                self._counts.cache_hits += 1
            return program
        started = time.perf_counter()
        binary = self._pool.compile(source, creates_kernels=creates_kernels)
        if edit and (edited := edit(source, binary)) is not binary:
            binary = edited
            self._pool.compile(binary)  # the driver caches what it assembles, so loading it is quick
        self._binaries.put(source, binary)
        program = self._load(binary)
        with self._counts.lock:
            self._counts.cache_misses += 1
            self._counts.compile_seconds += time.perf_counter() - started
        return program

    def _from_disk(self, source: str) -> cl.Program | None:
        if self._device.kind == "cpu":
            pocl.check_room()
        with contextlib.suppress(DeviceError):
            return self._load(binary) if (binary := self._binaries.get(source)) else None
        return None

    def _load(self, binary: bytes) -> cl.Program:
        """This bypasses pyopencl's own cache: it is not checksummed, and it takes a lock on its folder."""
        handle = self._device.handle
        with driver.reporting("take a program"):
            program = cl._cl._Program(self._context, [handle], [binary])
        try:
            program._build(self._options.encode(), [handle])
        except cl.Error as error:
            raise compile_error(*failure_of(error, program, handle)) from error
        return cl.Program(program)
