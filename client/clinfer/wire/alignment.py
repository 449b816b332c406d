"""The alignment of large tensors within messages, which lets a CPU device use them in place."""

import numpy as np

from clinfer.tensor_info import Array

ALIGNMENT = 128
"""Of OpenCL's largest type, which is what a device asks of a buffer."""

LARGE_BYTES = 1 << 20


def aligned_bytes(size: int) -> Array:
    """Unlike a bytearray, they are not zeroed first."""
    if size < LARGE_BYTES:
        return np.empty(size, np.uint8)
    room = np.empty(size + ALIGNMENT, np.uint8)
    return room[-room.ctypes.data % ALIGNMENT :][:size]
