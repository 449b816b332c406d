"""The shared memory through which tensors pass between the server and one worker.

A worker never maps a caller's own memory. So no caller can change a tensor between its being checked and its
being used, a run that is stopped has written nothing, and a stray read finds no other request's tensors.
"""

import mmap
import os
from collections.abc import Sequence

import numpy as np

from clinfer.descriptions import Shape
from clinfer.errors import ResourceExhaustedError
from clinfer.tensor_info import Array, DType
from clinfer_server.backends.protocol import HostTensor

TensorRef = tuple[Shape, str | DType, int] | Array
"""A tensor's shape, type and offset. Strings are Python objects, so their array goes in the message."""

_ALIGNMENT = 64
_SMALLEST_BYTES = 1 << 20
_MOST_SPARE_BYTES = 32 << 20
"""A run that leaves most of the memory unused, and this much more, gives the pages back to the system."""


class Exchange:
    """A memfd that holds a run's inputs, then its outputs. One side uses it at a time; either may grow it."""

    def __init__(self, descriptor: int) -> None:
        """Takes ownership of the descriptor."""
        self._file = os.fdopen(descriptor, "r+b", buffering=0)
        self._map(_SMALLEST_BYTES)
        self._used = self._resident = 0

    def fileno(self) -> int:
        return self._file.fileno()

    def write(self, tensors: Sequence[HostTensor], start: int) -> tuple[list[TensorRef], int]:
        """Lay the tensors out from `start`. Returns their references and the end offset."""
        refs: list[TensorRef] = []
        for array, _, parts in tensors:
            dtype = array.dtype
            if dtype.hasobject:
                refs.append(np.concatenate([part.array for part in parts]) if parts else array)
                continue
            last = start + array.nbytes
            end = last + -last % _ALIGNMENT
            self._reserve(end)
            copy: Array = np.ndarray(array.shape, dtype, self._memory, start)
            if parts:
                np.concatenate([part.array for part in parts], out=copy)
            else:
                copy[...] = array
            if dtype.kind == "b":  # ONNX Runtime adds the bytes up, and a client can send any
                np.not_equal(copy.view(np.uint8), 0, out=copy)
            self._memory[last:end] = bytes(end - last)
            refs.append((array.shape, dtype.char if dtype.isbuiltin == 1 else dtype, start))
            start = end
        return refs, start

    def read(self, refs: Sequence[TensorRef], end: int) -> list[Array]:
        """Views that last until the next run."""
        self._reserve(end)
        return [
            np.ndarray(ref[0], ref[1], self._memory, ref[2]) if isinstance(ref, tuple) else ref
            for ref in refs
        ]

    def begin(self, inputs: Sequence[HostTensor]) -> tuple[list[TensorRef], int]:
        """In the server: write a run's inputs, and clear what the last run left beyond them."""
        refs, end = self.write(inputs, 0)
        self._bytes[end : self._used] = 0
        self._used = end
        return refs, end

    def finish(self, refs: Sequence[TensorRef], end: int) -> list[Array]:
        """In the server: read a run's outputs."""
        outputs = self.read(refs, end)
        self._used, self._resident = end, max(self._resident, end)
        if self._resident > 2 * end + _MOST_SPARE_BYTES:
            self._memory.madvise(mmap.MADV_REMOVE, end + -end % mmap.PAGESIZE)
            self._resident = end
        return outputs

    def close(self) -> None:
        """The memory is freed with the last view of it."""
        self._file.close()

    def _reserve(self, end: int) -> None:
        if end > len(self._memory):
            self._map(end + end // 4)

    def _map(self, size: int) -> None:
        try:
            if os.fstat(self.fileno()).st_size < size:
                self._file.truncate(size)
            self._memory = mmap.mmap(self.fileno(), size)
        except OSError as error:
            raise ResourceExhaustedError(
                f"cannot share {size} bytes with a worker: {error.strerror}"
            ) from None
        self._bytes = np.frombuffer(self._memory, np.uint8)
