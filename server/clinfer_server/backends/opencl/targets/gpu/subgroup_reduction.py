"""Row reductions by subgroup operations: a subgroup takes a row, with no local memory and no barrier.

The kernel asks for the size and number of its subgroups as it runs, so it is right for any.
"""

from collections.abc import Mapping
from contextlib import ExitStack

from clinfer_server.backends.opencl.compiler.codegen.grid import decode
from clinfer_server.backends.opencl.compiler.codegen.kernel import Grid
from clinfer_server.backends.opencl.compiler.codegen.row_reduction import RowReduction
from clinfer_server.backends.opencl.compiler.codegen.writer import check_count
from clinfer_server.backends.opencl.compiler.ir import expr as ex
from clinfer_server.backends.opencl.compiler.ir import index as ix
from clinfer_server.backends.opencl.compiler.ir.expr import Expr
from clinfer_server.backends.opencl.compiler.ir.index import Variable
from clinfer_server.backends.opencl.targets.gpu.features import SUBGROUPS
from clinfer_server.backends.opencl.targets.gpu.writer import group_size

_OPERATIONS: Mapping[object, str] = {Expr.__add__: "add", ex.maximum: "max", ex.minimum: "min"}
_MAX_STEPS_PER_LANE = 8
"""Rows that are few and longer gain more from a whole work-group each."""

_DECLARATIONS = """\
#ifdef cl_khr_subgroups
#pragma OPENCL EXTENSION cl_khr_subgroups : enable
#elif !defined(cl_intel_subgroups)
// Clang declares these only from OpenCL C 2.0 on.
__attribute__((overloadable)) uint get_num_sub_groups(void);
__attribute__((overloadable)) uint get_sub_group_id(void);
__attribute__((overloadable)) uint get_sub_group_local_id(void);
__attribute__((overloadable)) uint get_sub_group_size(void);
__attribute__((overloadable, convergent)) int sub_group_any(int);
__attribute__((overloadable, convergent)) float sub_group_reduce_add(float);
__attribute__((overloadable, convergent)) float sub_group_reduce_max(float);
__attribute__((overloadable, convergent)) float sub_group_reduce_min(float);
#endif
"""


class SubgroupReduction(RowReduction):
    def is_suitable(self) -> bool:
        """Whether the device has the operations, and the rows would keep its lanes busy."""
        target = self.writer.target
        hardware, lanes = target.hardware, target.hardware.subgroup_size
        rows, steps = ix.evaluate(ix.count(self.rows)), ix.evaluate(ix.count(self.steps))
        return (
            SUBGROUPS in hardware.features
            and hardware.max_group_size >= lanes
            and hardware.local_memory > 0  # a driver may make the operations from barriers
            and all(
                each.term.dtype == ex.FLOAT32 and each.combiner.combine in _OPERATIONS
                for each in self.spec.sketch.accumulations
            )
            and self.along
            and 2 * steps >= lanes
            and (steps <= _MAX_STEPS_PER_LANE * lanes or rows * lanes >= target.items_to_saturate)
        )

    def write(self, variant: int) -> Grid:
        writer, lanes = self.writer, self.writer.target.hardware.subgroup_size
        writer.preamble += _DECLARATIONS
        check_count(total := ix.count(self.rows))
        size = group_size(ix.evaluate(total) * lanes, writer.target)
        rows_per_group = max(1, size // lanes)
        first = writer.let("const uint", f"group * {rows_per_group}", "i")
        end = writer.let("const uint", f"min({first} + {rows_per_group}, {writer.size(total)})", "i")
        with writer.block(
            f"for (uint row = {first} + get_sub_group_id(); row < {end}; row += get_num_sub_groups())"
        ):
            decode(writer, "row", self.rows)
            self._write_rows()
        return Grid(ix.ceil_div(total, rows_per_group), size, "rows, by subgroups")

    def _enter_steps(self, stack: ExitStack) -> None:
        step = Variable(ix.count(self.steps))
        stack.enter_context(self.writer.loop(step, "get_sub_group_local_id()", step="get_sub_group_size()"))
        decode(self.writer, self.writer.size(step.index), self.steps)

    def _whole(self, position: int, share: Expr) -> Expr:
        """OpenCL does not say what the greatest or least of numbers and a NaN is."""
        writer = self.writer
        operation = _OPERATIONS[self.spec.sketch.accumulations[position].combiner.combine]
        own = writer.value(share)
        total = writer.let("float", f"sub_group_reduce_{operation}({own})")
        if operation != "add":
            writer.line(f"{total} = sub_group_any(isnan({own})) ? NAN : {total};")
        return writer.named(total, ex.FLOAT32)

    def _stores_the_row(self) -> Expr:
        return self.writer.named("(get_sub_group_local_id() == 0)", ex.BOOL)
