"""Lowering a matmul for a CPU: a gather, dot products along K (GEMV), or a GEMM over packed panels."""

from dataclasses import replace

from clinfer_server.backends.opencl.compiler.ir import expr as ex
from clinfer_server.backends.opencl.compiler.ir import index as ix
from clinfer_server.backends.opencl.compiler.ir.expr import Expr
from clinfer_server.backends.opencl.compiler.ir.index import Size
from clinfer_server.backends.opencl.compiler.ir.reductions import combiner
from clinfer_server.backends.opencl.compiler.ir.tensor import (
    Axes,
    Map,
    Matmul,
    Reduce,
    Tensor,
    auxiliary,
    axes_of,
    index_of,
)
from clinfer_server.backends.opencl.compiler.ir.views import without_repeats
from clinfer_server.backends.opencl.compiler.lowering.attention import Attention
from clinfer_server.backends.opencl.compiler.lowering.contraction import Contraction
from clinfer_server.backends.opencl.compiler.lowering.packed_dot import (
    PackedDots,
    converted_load,
    pack_operands,
)
from clinfer_server.backends.opencl.compiler.lowering.packing import can_pack, pack
from clinfer_server.backends.opencl.compiler.target import Target
from clinfer_server.backends.opencl.targets.cpu.attention import as_cpu_attention
from clinfer_server.backends.opencl.targets.cpu.block_lowering import lower_block_matmul
from clinfer_server.backends.opencl.targets.cpu.narrow_floats import loads_narrow_input
from clinfer_server.backends.opencl.targets.cpu.one_hot import as_gather

# The time for each multiplication, by how many vectors a register tile spans. AVX2 has half the registers.
_SPAN_COSTS = {3: 1.0, 4: 1.0, 2: 1.0, 1: 1.2}
_AVX2_SPAN_COSTS = {2: 1.0, 3: 1.02, 1: 1.3}
_HORIZONTAL_SUM_COST = 16
_FEW_ROWS = 24


def panel_width(columns: Size, target: Target) -> int:
    """BLIS's NR: the columns of a panel and of a register tile, chosen to leave little padding."""
    if not isinstance(columns, int):
        return 2 * target.hardware.vector_width
    vectors = -(-columns // target.hardware.vector_width)
    costs = _AVX2_SPAN_COSTS if target.hardware.vector_width == 8 else _SPAN_COSTS
    return target.hardware.vector_width * min(
        costs, key=lambda span: -(-vectors // span) * span * costs[span]
    )


def lower_matmul(contraction: Contraction, target: Target, dots: PackedDots) -> Tensor:
    axes, k_axes, dtype = contraction.axes, contraction.steps, contraction.dtype
    if len(k_axes) == 1 and (row := as_gather(contraction.a, contraction.b, k_axes[0])) is not None:
        return Map(axes, row, dtype, order=tuple(range(len(axes))))
    if blocks := lower_block_matmul(replace(contraction, a=_widened(contraction.a)), dots):
        return blocks
    if attention := _as_attention(contraction, target):
        return contraction.result(attention, attention.finish)
    contraction = contraction.unscaled()
    a, b = contraction.a, contraction.b
    batch, rows, columns = contraction.batch, contraction.rows, contraction.columns
    # With few rows, putting `b` in panels for each run would take longer than the matmul.
    # The example decides that, so a decoder's step is tiled for its one row and still takes any number.
    is_thin = not can_pack(b) and _prefers_dot_products(b, ix.evaluate(ix.count(rows)), k_axes, target)
    if is_thin or _prefers_dot_products(a, ix.count(columns), k_axes, target):
        b = pack(b, (), (), (*batch, *columns, *k_axes), 1) if can_pack(b) else b
        sums = Reduce(axes, k_axes, a * b, combiner("sum", a.dtype), a.dtype)[index_of(axes)]
        return Map(axes, sums * contraction.scale, dtype)
    if packed := pack_operands(contraction, dots):
        panels = _in_panels(packed.b, batch, rows, columns, packed.k_axes, target)
        return packed._replace(b=panels).result(contraction)
    b = _in_panels(b, batch, rows, columns, k_axes, target)
    return contraction.result(Matmul(axes, k_axes, columns, _widened(a), b, method=contraction.method))


def _as_attention(contraction: Contraction, target: Target) -> Attention | None:
    if not (target.options.fusion and target.options.flash_attention) or can_pack(contraction.b):
        return None
    axes, steps, columns = contraction.axes, contraction.steps, contraction.columns
    return as_cpu_attention(Matmul(axes, steps, columns, contraction.a, contraction.b, method=""), target)


def _widened(a: Expr) -> Expr:
    return converted_load(a, lambda x: x) if loads_narrow_input(a) else a


def _prefers_dot_products(a: Expr, count: Size, k_axes: Axes, target: Target) -> bool:
    """Whether there are so few columns that vectors had better run along K."""
    k = ix.count(k_axes)
    if not (k_axes and isinstance(count, int) and a.op == "load"):
        return False
    width = min(target.hardware.vector_width, ix.evaluate(k_axes[-1].extent))
    is_unit_stride = ix.stride_of(a.address, k_axes[-1]) == 1
    return is_unit_stride and count * (3 * ix.evaluate(k) / width + _HORIZONTAL_SUM_COST) < ix.evaluate(k)


def is_contiguous(b: Expr, columns: Axes) -> bool:
    """Whether any run of columns can be read as vectors, so that a panel may start anywhere."""
    return (
        b.op == "load"
        and b.mask is ex.TRUE
        and len(columns) == 1
        and ix.stride_of(b.address, columns[0]) == 1
    )


def _in_panels(b: Expr, batch: Axes, rows: Axes, columns: Axes, k_axes: Axes, target: Target) -> Expr:
    """`b`, such that whole panels of columns can be read as vectors."""
    count = ix.count(columns)
    width = panel_width(count, target)
    if can_pack(b):
        return pack(b, batch, columns, k_axes, width)
    is_read_once = ix.evaluate(ix.count(rows)) <= _FEW_ROWS
    can_move_back = isinstance(count, int) and count > width and is_read_once
    if is_contiguous(b, columns) and (ix.is_multiple(count, width) or can_move_back):
        return b
    panel, lane = axes_of([ix.ceil_div(count, width), width])
    column = panel.index * width + lane.index
    element = ex.masked(ex.within(column, count), ex.substitute(b, ix.unflatten_loops(column, columns)))
    element, matrices, matrix = without_repeats(element, batch)
    own = (*matrices, panel, *k_axes, lane)
    panels = auxiliary(Map(own, element, order=tuple(range(len(own))), is_anchor=True, method="pack"))
    return panels[(*matrix, ix.position(columns) // width, *index_of(k_axes), ix.position(columns) % width)]
