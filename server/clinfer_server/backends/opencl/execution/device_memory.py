"""Memory for the tensors that stay on the device from one request to another."""

from collections.abc import Sequence
from typing import cast

import numpy as np

from clinfer.descriptions import Shape
from clinfer.tensor_info import Array, DType
from clinfer_server.backends.opencl.device.buffers import Resident
from clinfer_server.backends.opencl.device.device_context import DeviceContext
from clinfer_server.backends.opencl.execution.segments.resident_pool import ResidentPool, unpooled_tensor
from clinfer_server.backends.opencl.execution.segments.runner import DeviceRunner
from clinfer_server.backends.protocol import EntryMove, HostTensor


class OpenCLMemory:
    """Every method waits for its transfers, as a run does for its kernels. So any queue may come next."""

    def __init__(self, context: DeviceContext) -> None:
        self._context = context
        self._pool = ResidentPool(context)
        self._runner = DeviceRunner(self._pool, timed=False)
        self.budget = context.memory

    def empty(self, shape: Shape, dtype: DType) -> HostTensor:
        return self._pool.tensor(shape, dtype)

    def empty_pool(self, shape: Shape, dtype: DType) -> HostTensor:
        return unpooled_tensor(self._context, shape, dtype)

    def upload(self, array: Array) -> HostTensor:
        tensor = self._pool.tensor(array.shape, array.dtype)
        memory, array = cast(Resident, tensor.imported), np.asarray(array, order="C")
        if memory.is_mirrored:
            tensor.array[...] = array
        if array.size:
            with self._context.watchdog:
                self._runner.move([memory.write(array)])
        return tensor

    def download(self, tensor: HostTensor) -> Array:
        with self._context.watchdog:
            return self._runner.host([tensor])[0]

    def move_entries(self, source: HostTensor, target: HostTensor, moves: Sequence[EntryMove]) -> None:
        planes, _, entry_size = source.array.shape
        unit = entry_size * source.array.itemsize
        pitches = source.array.shape[1] * unit, target.array.shape[1] * unit
        old, new = cast(Resident, source.imported), cast(Resident, target.imported)
        copies = [
            new.copy_rows(old, (a * unit, b * unit), pitches, n * unit, planes) for a, b, n in moves if n
        ]
        with self._context.watchdog:
            self._runner.move(copies)
