"""Tensors that outlive a request, on the device. Each is freed when the last reference to it goes."""

import math

import numpy as np

from clinfer.descriptions import Shape
from clinfer.tensor_info import Array, DType
from clinfer_server.backends.budget import Budget
from clinfer_server.backends.protocol import Backend, DeviceMemory, HostTensor

_PAST_THE_LIMIT = (
    "{wanted:,} more bytes are needed for tensors that are kept, and {used:,} of the {limit:,} allowed are "
    "in use; release some, or raise --max-device-memory (in process, max_device_bytes)"
)


class DeviceTensor:
    """Once its run has ended it never changes, so any number of queues may read it at once."""

    __slots__ = ("dtype", "keeper", "shape", "tensor")

    def __init__(self, keeper: "TensorKeeper", tensor: HostTensor) -> None:
        self.keeper, self.tensor = keeper, tensor
        self.dtype: DType = tensor.array.dtype
        self.shape: Shape = tensor.array.shape

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def array(self) -> Array:
        """A copy in host memory."""
        memory = self.keeper.memory
        return memory.download(self.tensor) if memory and self.tensor.imported else self.tensor.array.copy()

    def on(self, backend: Backend) -> HostTensor:
        return (
            self.tensor
            if backend is self.keeper.backend or not self.tensor.imported
            else HostTensor(self.array)
        )


class TensorKeeper:
    """Makes device tensors. Where there is no device they lie in host memory, under a limit too."""

    def __init__(self, backend: Backend | None, memory: DeviceMemory | None, max_host_bytes: int) -> None:
        self.backend, self.memory = backend, memory
        self.budget = memory.budget if memory else Budget(max_host_bytes, _PAST_THE_LIMIT)

    def output_of(self, backend: Backend, shape: Shape, dtype: DType) -> DeviceTensor | None:
        """For that backend to fill, if it is the device's."""
        if self.memory and backend is self.backend:
            return DeviceTensor(self, self.memory.empty(shape, dtype))
        return None

    def uploaded(self, array: Array) -> DeviceTensor:
        if self.memory and not array.dtype.hasobject:
            return DeviceTensor(self, self.memory.upload(array))
        return self.on_host(array)

    def on_host(self, array: Array) -> DeviceTensor:
        """For a result that may well be wanted on the host next. It is copied, since a run may reuse it."""
        return DeviceTensor(
            self, HostTensor(self.budget.spend(array.nbytes, lambda: np.array(array, order="C")))
        )
