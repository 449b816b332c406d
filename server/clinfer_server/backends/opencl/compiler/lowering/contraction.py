"""Building matrix products, with their operands in the form that the device's kernel reads best."""

from collections.abc import Callable, Iterable

from numpy.typing import DTypeLike

from clinfer_server.backends.opencl.compiler.ir import expr as ex
from clinfer_server.backends.opencl.compiler.ir import index as ix
from clinfer_server.backends.opencl.compiler.ir.expr import Expr
from clinfer_server.backends.opencl.compiler.ir.index import Shape, Size
from clinfer_server.backends.opencl.compiler.ir.reductions import combiner, reduction
from clinfer_server.backends.opencl.compiler.ir.tensor import (
    Axes,
    Map,
    Product,
    Reduce,
    Tensor,
    auxiliary,
    axes_of,
    index_of,
    reads_only_weights,
)
from clinfer_server.backends.opencl.compiler.lowering.packing import can_pack, pack
from clinfer_server.backends.opencl.compiler.target import Target
from clinfer_server.backends.opencl.targets.cpu.one_hot import picked
from clinfer_server.backends.opencl.targets.cpu.packed_dot import in_words
from clinfer_server.backends.opencl.targets.nvidia.attention_pattern import as_attention

Operand = Callable[[Shape, Shape], Expr]

# The time for each multiplication, by how many vectors a register tile spans. AVX2 has half the registers.
_SPAN_COSTS = {3: 1.0, 4: 1.0, 2: 1.0, 1: 1.2}
_AVX2_SPAN_COSTS = {2: 1.0, 3: 1.02, 1: 1.3}
_SUMMING_A_VECTOR = 16
_FEW_ROWS = 24


def panel_width(columns: Size, target: Target) -> int:
    """How many columns a CPU's register tile spans: a number of vectors that leaves little padding."""
    if not isinstance(columns, int):
        return 2 * target.vector_width
    vectors = -(-columns // target.vector_width)
    costs = _AVX2_SPAN_COSTS if target.vector_width == 8 else _SPAN_COSTS
    return target.vector_width * min(costs, key=lambda span: -(-vectors // span) * span * costs[span])


def contract(
    shape: Iterable[Size],
    depth: Iterable[Size],
    left: Operand,
    right: Operand,
    dtype: DTypeLike,
    target: Target,
    method: str = "direct",
) -> Tensor:
    """For each index of `shape`, the sum of `left(index, step) * right(index, step)` over `depth`."""
    axes, steps = axes_of(shape), axes_of(depth)
    a, b = (operand(index_of(axes), index_of(steps)) for operand in (left, right))
    if a.dtype not in (ex.FLOAT32, ex.INT32) or any(step.extent == 0 for step in steps):
        extents = [[axis.extent for axis in part] for part in (axes, steps)]
        return reduction("sum", *extents, lambda i, k: left(i, k) * right(i, k), dtype)  # type: ignore[call-arg, arg-type]
    steps = tuple(step for step in steps if step.extent != 1)
    if reads_only_weights(a) and not reads_only_weights(b):
        a, b = b, a
    if target.is_cpu and len(steps) == 1 and (row := picked(a, b, steps[0])) is not None:
        return Map(axes, row, dtype, order=tuple(range(len(axes))))
    (a, a_factor), (b, b_factor) = factored(a, steps), factored(b, steps)
    columns = tuple(axis for axis in axes if axis in b.variables - a.variables)
    batch = tuple(axis for axis in axes if axis in b.variables & a.variables)
    rows = tuple(axis for axis in axes if axis not in b.variables)
    # With few rows, putting `b` in panels for each run would take longer than the product.
    is_thin = not can_pack(b) and _is_too_narrow(b, rows, steps, target)
    if target.is_cpu and (is_thin or _is_too_narrow(a, columns, steps, target)):
        b = pack(b, (), (), (*batch, *columns, *steps), 1) if can_pack(b) else b
        sums = Reduce(axes, steps, a * b, combiner("sum", a.dtype), a.dtype)[index_of(axes)]
        return Map(axes, sums * (a_factor * b_factor), dtype)
    if words := in_words(a, b, (*batch, *columns), steps, target):
        steps, a, b = words.steps, words.a, words.b
    if target.is_cpu:
        b = _in_panels(b, batch, rows, columns, steps, target)
    elif can_pack(b):
        b = pack(b, batch, columns, steps, 1, ex.FLOAT16 if target.half_precision else None)
    product = Product(axes, steps, columns, a, b, method=method)
    if target.has_tensor_cores:
        product = as_attention(product, target) or product
    if words:
        product.words, product.dtype, product.method = words.kind, words.dtype, f"{method} {words.kind}"
    sums = product[index_of(axes)]
    result = (words.finish(sums) if words else sums) * (a_factor * b_factor)
    return product if result.op == "load" and product.dtype == dtype else Map(axes, result, dtype)


def factored(operand: Expr, steps: Axes) -> tuple[Expr, Expr]:
    """Split off a factor that is the same at every step, such as the scale of quantised weights."""
    if operand.op == "mul":
        for varying, factor in (operand.args, operand.args[::-1]):
            if factor.variables.isdisjoint(steps):
                return varying, factor
    return operand, ex.literal(1, operand.dtype)


def _is_too_narrow(a: Expr, columns: Axes, steps: Axes, target: Target) -> bool:
    """Whether so few columns would fill the vectors that these had better run along the depth."""
    count, depth = (ix.count(axes) for axes in (columns, steps))
    if not (steps and isinstance(count, int) and a.op == "load"):
        return False
    width = min(target.vector_width, ix.evaluate(steps[-1].extent))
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
    panels = auxiliary(Map(own, element, order=tuple(range(len(own))), method="pack"))
    return panels[
        (*index_of(batch), ix.position(columns) // width, *index_of(steps), ix.position(columns) % width)
    ]
