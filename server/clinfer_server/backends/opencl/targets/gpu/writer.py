"""A GPU's kernel writer: one work-item for each iteration of the parallel loops."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from clinfer.tensor_info import DType
from clinfer_server.backends.opencl.compiler.codegen import approximations
from clinfer_server.backends.opencl.compiler.codegen.grid import decode
from clinfer_server.backends.opencl.compiler.codegen.kernel import Grid
from clinfer_server.backends.opencl.compiler.codegen.kernel_writer import KernelWriter
from clinfer_server.backends.opencl.compiler.codegen.writer import check_count
from clinfer_server.backends.opencl.compiler.ir import index as ix
from clinfer_server.backends.opencl.compiler.ir.index import Variable
from clinfer_server.backends.opencl.compiler.ir.tensor import Tensor
from clinfer_server.backends.opencl.compiler.passes.kernel_spec import KernelSpec
from clinfer_server.backends.opencl.compiler.target import Target
from clinfer_server.backends.opencl.targets.gpu.staging import Staging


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
