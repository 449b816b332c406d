"""A Loop's scan output: the items of all iterations, end to end in one buffer on the device."""

from typing import cast

import numpy as np

from clinfer.errors import InvalidArgumentError
from clinfer.tensor_info import Array
from clinfer_server.backends.opencl.compiler.ir.derived import MAX_HOST_ELEMENTS
from clinfer_server.backends.opencl.compiler.schedule import check_elements
from clinfer_server.backends.opencl.device.buffers import Resident, Transfer
from clinfer_server.backends.opencl.execution.segments.resident_pool import array_over
from clinfer_server.backends.opencl.execution.segments.runner import DeviceRunner
from clinfer_server.backends.protocol import HostTensor
from clinfer_server.graph import Node

_MOST_PENDING_BYTES = 1 << 20
_MOST_PENDING_BUFFERS = 16
_MOST_PENDING_ARRAYS = 4096


class ScanOutput:
    """Items are copied several at a time, since a wait for the device costs as much as a small body."""

    def __init__(self, loop: Node, runner: DeviceRunner) -> None:
        self._loop, self._runner = loop, runner
        self._pending: list[HostTensor] = []
        self._stack: HostTensor | None = None
        self._count = self._stored = self._most_pending = 0
        self._first: Array

    def append(self, item: HostTensor) -> None:
        array = item.array
        if not self._count:
            self._first = np.broadcast_to(np.zeros((), array.dtype), array.shape)
            most = _MOST_PENDING_ARRAYS if self._is_on_host else _MOST_PENDING_BUFFERS
            self._most_pending = min(most, _MOST_PENDING_BYTES // (array.nbytes or 1))
        elif array.shape != self._first.shape or array.dtype != self._first.dtype:
            raise InvalidArgumentError(
                f"{self._loop} must give a scan output one shape and type, not {self._first.dtype} "
                f"{list(self._first.shape)} and then {array.dtype} {list(array.shape)}"
            )
        self._count += 1
        if array.size:
            # The host has a small item's values, so its buffer can be used again.
            self._pending.append(
                HostTensor(array.copy()) if self._is_on_host else self._runner.resident(item)
            )
            if len(self._pending) >= self._most_pending:
                self._store()

    def finish(self) -> HostTensor:
        """There is at least one item."""
        shape = (self._count, *self._first.shape)
        if self._stack is None and self._is_on_host:
            return HostTensor(
                np.array([item.array for item in self._pending], self._first.dtype).reshape(shape)
            )
        if self._pending:
            self._store()
        assert self._stack
        return self._stack._replace(array=array_over(cast(Array, self._stack.array.base), shape))

    @property
    def _is_on_host(self) -> bool:
        return self._first.size <= MAX_HOST_ELEMENTS

    def _store(self) -> None:
        """Copy the pending items. The pool's sizes are powers of two, so the buffer seldom has to grow."""
        size, old = self._first.nbytes, self._stack
        check_elements(self._count * self._first.size)
        transfers: list[Transfer] = []
        if old is None or _memory(old).size < self._count * size:
            self._stack = self._runner.pool.tensor((self._count, *self._first.shape), self._first.dtype)
            if old:
                transfers.append(_memory(self._stack).copy(_memory(old), self._stored * size))
        stack = _memory(cast(HostTensor, self._stack))
        if self._is_on_host:
            rows = np.array([item.array for item in self._pending])
            transfers.append(stack.write(rows, self._stored * size))
        else:
            places = enumerate(self._pending, self._stored)
            transfers += (stack.copy(_memory(item), size, row * size) for row, item in places)
        self._runner.move(transfers)
        self._pending, self._stored = [], self._count


def _memory(tensor: HostTensor) -> Resident:
    return cast(Resident, tensor.imported)
