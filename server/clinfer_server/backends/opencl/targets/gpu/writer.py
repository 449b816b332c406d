"""A GPU's kernel writer: one work-item for each iteration of the parallel loops."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from clinfer.tensor_info import DType
from clinfer_server.backends.opencl.compiler.codegen import approximations
from clinfer_server.backends.opencl.compiler.codegen.grid import decode
from clinfer_server.backends.opencl.compiler.codegen.kernel import Grid, Kernel
from clinfer_server.backends.opencl.compiler.codegen.kernel_writer import KernelWriter
from clinfer_server.backends.opencl.compiler.codegen.writer import c_type, check_count
from clinfer_server.backends.opencl.compiler.ir import expr as ex
from clinfer_server.backends.opencl.compiler.ir import index as ix
from clinfer_server.backends.opencl.compiler.ir.expr import Expr
from clinfer_server.backends.opencl.compiler.ir.index import Variable
from clinfer_server.backends.opencl.compiler.ir.tensor import Constant, Refusal, Tensor
from clinfer_server.backends.opencl.compiler.passes.kernel_spec import KernelSpec
from clinfer_server.backends.opencl.compiler.target import Target
from clinfer_server.backends.opencl.targets.gpu import division
from clinfer_server.backends.opencl.targets.gpu.features import FLOAT16, UNLISTED_INT64
from clinfer_server.backends.opencl.targets.gpu.staging import Staging

_INT64 = re.compile(r"(\b|_)u?long\d*\b")
_HALF_CONVERSIONS = """\
#ifdef cl_khr_fp16
#pragma OPENCL EXTENSION cl_khr_fp16 : enable
#define LOAD_HALF(n, bits) convert_float##n(as_half##n(bits))
#define STORE_HALF(n, value, bits) bits = as_ushort##n(convert_half##n(value))
#else
#define LOAD_HALF(n, bits) vload_half##n(0, (const half*)&bits)
#define STORE_HALF(n, value, bits) vstore_half##n(value, 0, (half*)&bits)
#endif
"""
"""Mesa's compilers put a variable in scratch memory to give `vload_half` its address."""


def group_size(items: int, target: Target, limit: int = 256) -> int:
    """A work-group size: a power of two, small enough that every compute unit gets work."""
    size = min(limit, 1 << target.hardware.max_group_size.bit_length() - 1)
    while size > 64 and items < size * target.hardware.compute_units * 2:
        size //= 2
    return size


class GpuWriter(KernelWriter):
    def __init__(self, spec: KernelSpec) -> None:
        is_half = spec.target.half_precision
        super().__init__(
            spec, approximations.to_half_precision if is_half else approximations.to_full_precision
        )
        if is_half and FLOAT16 in spec.target.hardware.features:
            self.preamble += _HALF_CONVERSIONS
            self._half_load, self._half_store = "LOAD_HALF({n}, {bits})", "STORE_HALF({n}, {value}, {bits});"
        self._corrects_division = not spec.target.hardware.rounds_division and division.has_discontinuity(
            spec
        )

    def finish(self, grid: Grid) -> Kernel:
        """Refuses a kernel that needs what the device lacks."""
        kernel, hardware = super().finish(grid), self.target.hardware
        has_int64 = hardware.has_int64 or UNLISTED_INT64 in hardware.features
        if not has_int64 and _INT64.search(f"{kernel.declarations}{kernel.body}"):
            raise Refusal("the device has no 64-bit integers (cles_khr_int64)")
        largest = max((each.nbytes for each in kernel.tensors if isinstance(each, Constant)), default=0)
        if largest > (limit := hardware.max_buffer_bytes):
            raise Refusal(f"it has a weight of {largest:,} bytes; the device allows {limit:,} in one buffer")
        return kernel

    def _text(self, expr: Expr) -> str:
        """Where registers are counted, `erf` takes scalars: under Mesa, a vector's uses scratch memory."""
        width = self.width_of(expr)
        if expr.op != "erf" or width == 1 or self.target.heuristics.registers_per_item is None:
            return super()._text(expr)
        name = self.value(expr.args[0])
        return f"({c_type(expr.dtype, width)})({', '.join(f'erf({name}.s{i:x})' for i in range(width))})"

    def _expansion(self, expr: Expr) -> Expr | None:
        if not (self._corrects_division and expr.op == "div" and expr.dtype == ex.FLOAT32):
            return super()._expansion(expr)
        name = self.let(f"const {c_type(expr.dtype, self.width_of(expr))}", self._text(expr))
        return division.corrected(self.named(name, expr.dtype, is_uniform=not self.varies(expr)), *expr.args)

    @contextmanager
    def over_grid(self, loops: Sequence[Variable], work: int) -> Iterator[Grid]:
        check_count(total := ix.count(loops))
        size = group_size(ix.evaluate(total), self.target)
        position = self.let("const uint", f"group * {size} + item", "i")
        with self.block(f"if ({position} < {self.size(total)})"):
            decode(self, position, [loop for loop in loops if loop.extent != 1])
            yield Grid(ix.ceil_div(total, size), size, busy_items=min(size, ix.evaluate(total)))

    def declare(self, tensor: Tensor) -> None:
        """Keep the tensor in a work-item's private memory."""
        self._scratch[tensor] = name = self.fresh("scratch")
        self.line(f"{self._raw_type(tensor)} {name}[{tensor.size}];")

    def staging(self, group_size: int, dtype: DType) -> Staging:
        """How so many work-items bring tiles of that type into local memory."""
        return Staging(self, group_size, dtype)
