"""Importing a caller's memory into a device, or saying why it has to be copied."""

import mmap
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, partial
from typing import NamedTuple

from clinfer.errors import DeviceError, ResourceExhaustedError
from clinfer.tensor_info import Array
from clinfer_server.backends.opencl.device import driver
from clinfer_server.backends.opencl.device.buffers import Imported
from clinfer_server.backends.opencl.device.device_context import DeviceContext
from clinfer_server.backends.opencl.device.dma_buf_importer import DmaBufImporter
from clinfer_server.backends.opencl.device.facts import facts_of
from clinfer_server.backends.opencl.device.import_checks import (
    copy_by_command,
    copy_by_kernel,
    is_used_in_place,
)
from clinfer_server.backends.opencl.device.import_extensions import ArmImport, CoherentImport
from clinfer_server.backends.protocol import DmaBufTensor


class _Method(NamedTuple):
    """A way to import host memory, and what it needs of the address and the size."""

    make: Callable[[Array], Imported]
    alignment: int
    size_multiple: int = 1

    def import_array(self, array: Array) -> Imported | str:
        if past := array.ctypes.data % self.alignment:
            needed = self.alignment
            return f"the device needs memory aligned to {needed} bytes; this starts {past} bytes past that"
        if array.nbytes % self.size_multiple:
            needed = self.size_multiple
            return f"the device needs a size that is a multiple of {needed} bytes; this has {array.nbytes}"
        with driver.reporting("import the memory"):
            return self.make(array)


class Importer:
    """OpenCL lets a driver keep a copy of USE_HOST_PTR memory, and has no query for it. So it is tested."""

    def __init__(self, context: DeviceContext) -> None:
        self._context = context
        self._host_pointer = _Method(partial(Imported, context), context.device.alignment)
        self._dma_bufs = DmaBufImporter(context)

    def import_memory(self, memory: Array | DmaBufTensor) -> Imported | str:
        try:
            if isinstance(memory, DmaBufTensor):
                return self._dma_bufs.import_tensor(memory)
            if not memory.size:
                return "the tensor is empty"
            if not self._method:
                return "the driver keeps a copy of host memory, and has no working extension to import it"
            return self._method.import_array(memory)
        except (DeviceError, ResourceExhaustedError, OSError) as error:
            return str(error)

    def working_memory(self, array: Array) -> Imported | str:
        """For memory that the host never reads, so that a driver's copy of it does as well."""
        return self._host_pointer.import_array(array)

    @cached_property
    def _method(self) -> _Method | None:
        """For a device with memory of its own, a vendor's driver pins the pages and moves them by DMA.

        Mesa's does not: what it cannot use in place, the host copies.
        """
        facts = facts_of(self._context.device)
        if facts.has_own_memory and not facts.is_mesa:
            return self._host_pointer
        return self._arm_import() or self._host_pointer_in_place()

    def _arm_import(self) -> _Method | None:
        """Two imports may not share a page, and a cache that is not coherent is maintained in whole lines."""
        if extension := ArmImport.find(self._context, "host"):
            line = max(self._context.device.handle.global_mem_cacheline_size, 64)
            method = _Method(extension.host_memory, mmap.PAGESIZE, line)
            with suppress(DeviceError):
                if is_used_in_place(self._context, method.make, copy_by_kernel, mmap.PAGESIZE, line):
                    return method
        return None

    def _host_pointer_in_place(self) -> _Method | None:
        """On a CPU, a command to sync such memory would only wake the driver's threads."""
        make = partial(CoherentImport if self._context.device.kind == "cpu" else Imported, self._context)
        page = mmap.PAGESIZE

        def works(alignment: int, size_multiple: int) -> bool:
            with suppress(DeviceError), driver.reporting("test an import"):
                return is_used_in_place(self._context, make, copy_by_command, alignment, size_multiple)
            return False

        if not works(page, page):
            return None
        powers = [1 << bits for bits in range(page.bit_length() - 1)]
        alignment = next((n for n in powers if n >= self._host_pointer.alignment and works(n, page)), page)
        return _Method(make, alignment, next((n for n in powers if works(alignment, n)), page))
