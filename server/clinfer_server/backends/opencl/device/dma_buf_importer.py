"""Importing a dma-buf into a device, or saying why it has to be copied."""

from functools import cached_property

import numpy as np
import pyopencl as cl

from clinfer.errors import Error, InvalidArgumentError
from clinfer.tensor_info import Array
from clinfer_server.backends.opencl.compiler.ir.derived import MAX_HOST_ELEMENTS
from clinfer_server.backends.opencl.device import driver
from clinfer_server.backends.opencl.device.device_context import DeviceContext
from clinfer_server.backends.opencl.device.import_checks import read_by_kernel
from clinfer_server.backends.opencl.device.import_extensions import ArmImport, DirectImport, ExternalMemory
from clinfer_server.backends.protocol import DmaBufTensor


class DmaBufImporter:
    """Only a Linux driver can make a dma-buf, so the known-answer test reads the callers' own."""

    def __init__(self, context: DeviceContext) -> None:
        self._context = context
        self._passed: set[str] = set()
        """Whole dma-bufs and sub-buffers are tested apart, since a driver may get only one right."""

    def import_tensor(self, tensor: DmaBufTensor) -> "DmaBufImport | str":
        device, extension = self._context.device, self._extension
        if not device.handle.host_unified_memory:
            return "the device has memory of its own, to which a dma-buf is copied"
        if not extension:
            return "the driver has no extension that imports a dma-buf"
        if tensor.staging.size <= MAX_HOST_ELEMENTS:
            return f"the host reads a tensor of up to {MAX_HOST_ELEMENTS} elements, which may decide a shape"
        if tensor.offset and not extension.allows_sub_buffers:
            return f"{extension.name} takes only a tensor at the start of a dma-buf"
        if tensor.offset % device.alignment:
            return f"the device needs a dma-buf's offset aligned to {device.alignment} bytes"
        imported = DmaBufImport(self, extension, tensor)
        imported.is_verified()
        return imported.failure or imported

    def verify(self, imported: "DmaBufImport", tensor: DmaBufTensor) -> bool:
        """Whether a kernel has read from some dma-buf what the host did.

        Zeros prove nothing. Nor does a dma-buf that is being filled, as a camera's may be at its import.
        """
        kind = "sub-buffer" if tensor.offset else "whole"
        if kind in self._passed:
            return True
        try:
            expected = _read_by_host(tensor)
            with imported:
                contents = read_by_kernel(self._context, imported, expected.size)
            if np.array_equal(contents, expected):
                if expected.any():
                    self._passed.add(kind)
            elif np.array_equal(_read_by_host(tensor), expected):
                imported.failure = "the device read other bytes from the dma-buf than the host did"
        except InvalidArgumentError:  # the host cannot read it now, which is no fault of the driver
            return False
        except Error as error:
            imported.failure = str(error)
        return kind in self._passed and not imported.failure

    @cached_property
    def _extension(self) -> ExternalMemory | ArmImport | None:
        return ExternalMemory.find(self._context) or ArmImport.find(self._context, "dma_buf")


class DmaBufImport(DirectImport):
    """A tensor in a dma-buf. Kernels may use it inside a `with` block."""

    def __init__(
        self, importer: DmaBufImporter, extension: ExternalMemory | ArmImport, tensor: DmaBufTensor
    ) -> None:
        whole = extension.dma_buf(tensor)
        with driver.reporting("import a part of the dma-buf"):
            part = whole.get_sub_region(tensor.offset, tensor.staging.nbytes) if tensor.offset else whole
        super().__init__(part, tensor.staging)
        self._importer, self._extension = importer, extension
        self._source: tuple[DmaBufTensor, cl.Buffer] | None = tensor, whole
        self.failure = ""

    def is_verified(self) -> bool:
        assert self._source
        return not self.failure and self._importer.verify(self, self._source[0])

    def close(self) -> None:
        super().close()
        self._source = None

    def __enter__(self) -> None:
        assert self._source
        self._extension.acquire(self._source[1])

    def __exit__(self, *_: object) -> None:
        assert self._source
        self._extension.release(self._source[1])


def _read_by_host(tensor: DmaBufTensor) -> Array:
    tensor.fill_staging()
    return tensor.staging.reshape(-1).view(np.uint8).copy()
