"""Importing a caller's memory into a device, or saying why it has to be copied."""

import pyopencl as cl

from clinfer.errors import ResourceExhaustedError
from clinfer.tensor_info import Array
from clinfer_server.backends.opencl.device import driver
from clinfer_server.backends.opencl.device.buffers import Imported
from clinfer_server.backends.opencl.device.device_context import DeviceContext


class Importer:
    def __init__(self, context: DeviceContext) -> None:
        self._context = context

    def import_memory(self, array: Array) -> Imported | str:
        if not array.size:
            return "the tensor is empty"
        needed = self._context.device.alignment
        if past := array.ctypes.data % needed:
            return f"the device needs memory aligned to {needed} bytes; this starts {past} bytes past that"
        try:
            return Imported(self._context, array)
        except ResourceExhaustedError as error:
            return str(error)
        except cl.Error as error:
            return f"the device would not take the memory ({driver.status_name(error.code)})"
