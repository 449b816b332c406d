"""Row reductions on a CPU, where very short rows are shuffled so that vectors run across them."""

from clinfer_server.backends.opencl.compiler.codegen.kernel import Grid
from clinfer_server.backends.opencl.compiler.codegen.row_reduction import RowReduction
from clinfer_server.backends.opencl.compiler.ir import index as ix
from clinfer_server.backends.opencl.targets.cpu.writer import MAX_SHUFFLED_STRIDE, CpuWriter


def write_cpu_row_reduction(writer: CpuWriter, variant: int) -> Grid:
    return _CpuRows(writer).write(variant)


class _CpuRows(RowReduction):
    def _is_too_short(self) -> bool:
        length, rows = self.nest.reduced[-1].extent, ix.evaluate(self.nest.axes[-1].extent)
        is_short = isinstance(length, int) and length <= MAX_SHUFFLED_STRIDE
        return is_short and rows >= self.spec.target.hardware.vector_width
