"""The generator for WindowReduce, with register tiling: a work-item accumulates a row of results.

The row runs `across` the second last axis in memory, and vectors `along` the last: the channels, or each
channel's own rows.
"""

import math
from contextlib import ExitStack

from clinfer_server.backends.opencl.compiler.codegen.grid import overlapping, overlapping_if_room
from clinfer_server.backends.opencl.compiler.codegen.kernel import Grid
from clinfer_server.backends.opencl.compiler.codegen.kernel_writer import KernelWriter
from clinfer_server.backends.opencl.compiler.codegen.nest import widest_vector
from clinfer_server.backends.opencl.compiler.codegen.writer import c_type
from clinfer_server.backends.opencl.compiler.ir import expr as ex
from clinfer_server.backends.opencl.compiler.ir import index as ix
from clinfer_server.backends.opencl.compiler.ir.index import Size, Variable
from clinfer_server.backends.opencl.compiler.ir.tensor import WindowReduce
from clinfer_server.backends.opencl.compiler.passes.fusion import KernelSketch

_MAX_UNROLLED_TAPS = 49


def write_window(writer: KernelWriter, variant: int) -> Grid:
    window, target = writer.spec.sketch.anchor, writer.target
    assert isinstance(window, WindowReduce)
    *outer, across, along = writer.spec.sketch.axes
    longest = target.max_window_tile >> variant
    length = _row_length(ix.evaluate(across.extent), longest)
    is_known = isinstance(along.extent, int)
    width = widest_vector(along, target) if is_known else target.hardware.vector_width
    if registers := target.heuristics.registers_per_item:
        width, length = _fitted(writer.spec.sketch, width, longest, registers)
    tile = Variable(ix.extent(ix.ceil_div(across.extent, length)))
    chunk = Variable(ix.extent(ix.ceil_div(along.extent, width)))
    work = 2 * length * int(ix.count(window.reduced))
    # A few rows of results follow one another, while the inputs that they share are in the nearest cache.
    down = outer.pop() if len(outer) > 1 else Variable(1)
    most = target.heuristics.window_rows_per_item
    rows = next(n for n in range(most, 0, -1) if ix.evaluate(down.extent) % n == 0)
    run, runs = Variable(rows), Variable(ix.extent(ix.ceil_div(down.extent, rows)))
    row = runs.index * rows + run.index

    def write(lane: Size) -> None:
        lanes = start + lane
        if ix.is_within(first + length - 1, across.extent):
            _write_row(writer, window, first, length, lanes)
        else:
            with writer.when(ex.within(first + length - 1, across.extent)):
                whole = writer.variable(across.extent - length + 1, writer.size(first))
                _write_row(writer, window, whole, length, lanes)
            with writer.block("else"), writer.loop(place := Variable(across.extent), writer.size(first)):
                _write_row(writer, window, place.index, 1, lanes)

    with (
        writer.over_grid([*outer, runs, tile, chunk, run], work) as grid,
        writer.when(ex.within(row, down.extent)),
    ):
        writer.define(down, writer.size(row))
        first = overlapping_if_room(writer, tile.index, length, across.extent)
        start = overlapping(writer, chunk.index, width, along.extent)
        writer.each_lane(start, width if is_known else along.extent, width, write)
    return grid._replace(method=window.method, variants=3 if target.heuristics.tunes_windows else 1)


def _row_length(outputs: int, most: int) -> int:
    """Longer rows share more loads, and keep more sums in flight."""
    return min(range(1, most + 1), key=lambda length: -(-outputs // length) * (max(length, 4) + 2))


def _fitted(sketch: KernelSketch, widest: int, longest: int, registers: int) -> tuple[int, int]:
    """The width and length with the fewest loads, of those whose sums and loads all fit in the registers."""
    across, taps, term = sketch.axes[-2], _unrolled_taps(sketch), sketch.accumulations[0].term
    outputs, loads = ix.evaluate(across.extent), set[ex.Expr]()
    costs = {(1, 1): math.inf}
    for length in range(1, longest + 1):
        places = ({across: across.index + length - 1, taps: tap} for tap in range(int(taps.extent)))
        loads.update(ex.loads_in(*(ex.substitute(term, place) for place in places)))
        for width in (1 << bit for bit in range(widest.bit_length())):
            if (length + len(loads)) * width <= registers:
                costs[width, length] = -(-outputs // length) * (length + len(loads)) / width
    return min(costs, key=costs.__getitem__)


def _unrolled_taps(sketch: KernelSketch) -> Variable:
    """Neighbours share the taps along the same input axis as `across`. If few, those are unrolled."""
    across, loads = sketch.axes[-2], ex.loads_in(sketch.accumulations[0].term)
    assert isinstance(sketch.anchor, WindowReduce)
    shared = (
        tap
        for tap in sketch.anchor.reduced
        if any({tap, across} <= ix.variables_of(i) for load in loads for i in load.index)
    )
    return next((tap for tap in shared if int(tap.extent) <= _MAX_UNROLLED_TAPS), Variable(1))


def _write_row(writer: KernelWriter, window: WindowReduce, first: Size, length: int, lanes: Size) -> None:
    """The window's rows are a loop. The taps of one row are unrolled, so that neighbours share loads."""
    ((result, term, (combine, identity)),) = writer.spec.sketch.accumulations
    *_, across, along = writer.spec.sketch.axes
    taps = _unrolled_taps(writer.spec.sketch)
    looped_taps = [tap for tap in window.reduced if tap is not taps and tap.extent != 1]
    places = [{across: first + i, along: lanes} for i in range(length)]
    type_name = c_type(identity.dtype, writer.width)
    totals = [writer.let(type_name, writer.vector(identity), "total") for _ in places]
    with ExitStack() as stack:
        for loop in looped_taps:
            stop = writer.as_argument(loop.extent) if writer.target.heuristics.registers_per_item else ""
            stack.enter_context(writer.loop(loop, stop=stop, unroll=1))
        is_optional = term.op == "where" and term.args[2] is identity
        if is_optional and term.args[0].variables.isdisjoint((across, taps, along)):
            stack.enter_context(writer.when(term.args[0]))
            term = term.args[1]
        for total, place in zip(totals, places, strict=True):
            value = writer.named(total, identity.dtype)
            for tap in range(int(taps.extent)):
                value = combine(value, ex.substitute(term, place | {taps: tap}))
            writer.line(f"{total} = {writer.vector(value)};")
    for total, place in zip(totals, places, strict=True):
        at = ex.Substituter(place)
        writer.assume(at(result), total)
        writer.store_all(writer.spec.stores, at)
