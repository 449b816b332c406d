"""Lowering a matmul for a CPU: as a look-up, as dot products along the depth, or over packed panels."""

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
from clinfer_server.backends.opencl.compiler.lowering.contraction import Contraction
from clinfer_server.backends.opencl.compiler.lowering.packing import can_pack, pack
from clinfer_server.backends.opencl.compiler.target import Target
from clinfer_server.backends.opencl.targets.cpu.one_hot import picked
from clinfer_server.backends.opencl.targets.cpu.packed_dot import PER_WORD, PackedDots, in_words

# The time for each multiplication, by how many vectors a register tile spans. AVX2 has half the registers.
_SPAN_COSTS = {3: 1.0, 4: 1.0, 2: 1.0, 1: 1.2}
_AVX2_SPAN_COSTS = {2: 1.0, 3: 1.02, 1: 1.3}
_SUMMING_A_VECTOR = 16
_FEW_ROWS = 24


def panel_width(columns: Size, target: Target) -> int:
    """How many columns a CPU's register tile spans: a number of vectors that leaves little padding."""
    if not isinstance(columns, int):
        return 2 * target.hardware.vector_width
    vectors = -(-columns // target.hardware.vector_width)
    costs = _AVX2_SPAN_COSTS if target.hardware.vector_width == 8 else _SPAN_COSTS
    return target.hardware.vector_width * min(
        costs, key=lambda span: -(-vectors // span) * span * costs[span]
    )


def lower_matmul(contraction: Contraction, target: Target, dots: PackedDots) -> Tensor:
    axes, steps, dtype = contraction.axes, contraction.steps, contraction.dtype
    if len(steps) == 1 and (row := picked(contraction.a, contraction.b, steps[0])) is not None:
        return Map(axes, row, dtype, order=tuple(range(len(axes))))
    contraction = contraction.unscaled()
    a, b = contraction.a, contraction.b
    batch, rows, columns = contraction.batch, contraction.rows, contraction.columns
    # With few rows, putting `b` in panels for each run would take longer than the product.
    is_thin = not can_pack(b) and _is_too_narrow(b, rows, steps, target)
    if is_thin or _is_too_narrow(a, columns, steps, target):
        b = pack(b, (), (), (*batch, *columns, *steps), 1) if can_pack(b) else b
        sums = Reduce(axes, steps, a * b, combiner("sum", a.dtype), a.dtype)[index_of(axes)]
        return Map(axes, sums * contraction.scale, dtype)
    if words := in_words(a, b, (*batch, *columns), steps, dots):
        steps, a, b = words.steps, words.a, words.b
    b = _in_panels(b, batch, rows, columns, steps, target)
    matmul = Matmul(axes, steps, columns, a, b, method=contraction.method)
    if not words:
        return contraction.result(matmul)
    matmul.words, matmul.dtype, matmul.method = words.kind, words.dtype, f"{matmul.method} {words.kind}"
    matmul.per_step = PER_WORD[words.kind]
    return contraction.result(matmul, words.finish)


def _is_too_narrow(a: Expr, columns: Axes, steps: Axes, target: Target) -> bool:
    """Whether so few columns would fill the vectors that these had better run along the depth."""
    count, depth = (ix.count(axes) for axes in (columns, steps))
    if not (steps and isinstance(count, int) and a.op == "load"):
        return False
    width = min(target.hardware.vector_width, ix.evaluate(steps[-1].extent))
    is_straight = ix.stride_of(a.address, steps[-1]) == 1
    return is_straight and count * (3 * ix.evaluate(depth) / width + _SUMMING_A_VECTOR) < ix.evaluate(depth)


def runs_straight(b: Expr, columns: Axes) -> bool:
    """Whether any run of columns can be read as vectors, so that a panel may start anywhere."""
    return (
        b.op == "load"
        and b.mask is ex.TRUE
        and len(columns) == 1
        and ix.stride_of(b.address, columns[0]) == 1
    )


def _in_panels(b: Expr, batch: Axes, rows: Axes, columns: Axes, steps: Axes, target: Target) -> Expr:
    """`b`, such that whole panels of columns can be read as vectors."""
    count = ix.count(columns)
    width = panel_width(count, target)
    if can_pack(b):
        return pack(b, batch, columns, steps, width)
    is_read_once = ix.evaluate(ix.count(rows)) <= _FEW_ROWS
    can_move_back = isinstance(count, int) and count > width and is_read_once
    if runs_straight(b, columns) and (ix.is_multiple(count, width) or can_move_back):
        return b
    panel, lane = axes_of([ix.ceil_div(count, width), width])
    column = panel.index * width + lane.index
    element = ex.guarded(ex.within(column, count), ex.substitute(b, ix.spread_over(column, columns)))
    own = (*batch, panel, *steps, lane)
    panels = auxiliary(Map(own, element, order=tuple(range(len(own))), is_anchor=True, method="pack"))
    return panels[
        (*index_of(batch), ix.position(columns) // width, *index_of(steps), ix.position(columns) % width)
    ]
