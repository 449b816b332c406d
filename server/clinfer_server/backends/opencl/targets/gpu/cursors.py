"""Cursors: pointers that follow a loop's counter, so that its loads need no index arithmetic.

This is strength reduction. Mesa's compilers neither do it nor hoist invariants, and would spend several
times a small tile's multiply-adds on its addresses.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import NamedTuple

from clinfer_server.backends.opencl.compiler.codegen.kernel_writer import KernelWriter, stored_type
from clinfer_server.backends.opencl.compiler.ir import expr as ex
from clinfer_server.backends.opencl.compiler.ir import index as ix
from clinfer_server.backends.opencl.compiler.ir.expr import Expr
from clinfer_server.backends.opencl.compiler.ir.index import Size, Variable


class _Cursor(NamedTuple):
    name: str
    address: Size
    stride: Size


class Cursors:
    """For one loop, whose counter goes up by one from `start`. They are declared in `before_loop`."""

    def __init__(
        self,
        writer: KernelWriter,
        counter: Variable,
        start: Size,
        before_loop: Callable[[], AbstractContextManager[None]],
    ) -> None:
        self._writer, self._counter, self._start, self._before_loop = writer, counter, start, before_loop
        self._cursors: dict[tuple[object, ...], _Cursor] = {}

    def read(self, load: Expr) -> str | None:
        """The C text of a load in the loop, as it is stored; None if no cursor can follow it."""
        writer, mask = self._writer, load.mask
        address, lane_stride = writer.first_lane(load.address), writer.lane_stride(load.address)
        stride = ix.stride_of(address, self._counter)
        if stride is None or lane_stride is None or self._counter in mask.variables or writer.varies(mask):
            return None
        # Where the mask fails, the cursor reads from the tensor's start, which saves a branch at each load.
        span = stride * self._counter.index + load.address - address
        is_always_read = mask is ex.TRUE or ix.is_within(span, load.tensor.size)
        # Unmasked loads share a cursor if they lie a fixed distance apart.
        key = load.tensor, mask, address - (ix.factors(address).get((), 0) if mask is ex.TRUE else 0)
        if key not in self._cursors:
            self._cursors[key] = _Cursor(self._declare(load, address, stride), address, stride)
        cursor = self._cursors[key]

        def pointer(lane: int) -> str:
            offset = address - cursor.address + lane * lane_stride
            return f"({cursor.name} + (int){writer.size(offset)})" if offset != 0 else cursor.name

        raw_type = stored_type(writer.spec.stored_as(load.tensor), width := writer.width_of(load))
        if width > 1 and lane_stride == 1:
            is_aligned = writer.is_aligned_vector(load.address)
            text = (
                f"*(global const {raw_type}*){pointer(0)}" if is_aligned else f"vload{width}(0, {pointer(0)})"
            )
        else:
            text = f"({raw_type})({', '.join(f'*{pointer(lane)}' for lane in range(width))})"
        if mask is ex.TRUE:
            return text
        text = writer.let(f"const {raw_type}", text) if is_always_read else text
        return f"({raw_type})({writer.value(mask)} ? {text} : ({raw_type})(0))"

    def _declare(self, load: Expr, address: Size, stride: Size) -> str:
        writer = self._writer
        with self._before_loop(), writer.reading_by(None):
            pointer = writer.pointer(load.tensor, ix.substitute(address, {self._counter: self._start}))
            if load.mask is not ex.TRUE:
                elsewhere = writer.pointer(load.tensor, stride * self._start)
                pointer = f"{writer.value(load.mask)} ? {pointer} : {elsewhere}"
            element = stored_type(writer.spec.stored_as(load.tensor))
            return writer.let(f"global const {element}*", pointer, "cursor")

    def advance(self) -> None:
        """End a pass of the loop."""
        for name, _, stride in self._cursors.values():
            if stride != 0:
                self._writer.line(f"{name} += (int){self._writer.size(stride)};")
