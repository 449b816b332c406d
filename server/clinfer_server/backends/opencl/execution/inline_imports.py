"""Importing large inline tensors for one run, on a CPU device, which can use them in place.

A copy in the execution context's own buffers would double a request's memory, and be kept afterwards.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

import numpy as np
import pyopencl as cl

from clinfer.descriptions import Shape
from clinfer.tensor_info import Array, DType
from clinfer.wire.alignment import LARGE_BYTES, aligned_bytes
from clinfer_server.backends.opencl.device.buffers import Imported
from clinfer_server.backends.opencl.device.device_context import DeviceContext
from clinfer_server.backends.protocol import HostTensor


def new_output(shape: Shape, dtype: DType) -> Array:
    return np.ndarray(shape, dtype, aligned_bytes(math.prod(shape) * dtype.itemsize))


@contextmanager
def temporarily_imported(context: DeviceContext, tensors: Sequence[HostTensor]) -> Iterator[list[HostTensor]]:
    """The tensors, with those that are large and aligned imported until the block ends."""
    imported = [_imported(context, tensor) for tensor in tensors]
    try:
        yield imported
    finally:
        for before, after in zip(tensors, imported, strict=True):
            if after.imported and not before.imported:
                after.imported.close()


def _imported(context: DeviceContext, tensor: HostTensor) -> HostTensor:
    array, imported, parts = tensor
    if not (imported or parts or array.nbytes < LARGE_BYTES or array.ctypes.data % context.device.alignment):
        with suppress(cl.Error):
            return HostTensor(array, Imported(context, array))
    return tensor
