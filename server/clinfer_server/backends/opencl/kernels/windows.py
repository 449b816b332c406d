"""Sliding windows: a row of neighbouring results in registers, with vectors across the channels."""

from contextlib import ExitStack

from clinfer_server.backends.opencl.ir import expr as ex
from clinfer_server.backends.opencl.ir import index as ix
from clinfer_server.backends.opencl.ir.index import Size, Variable
from clinfer_server.backends.opencl.ir.tensor import Reduce
from clinfer_server.backends.opencl.kernels.grid import count, over_device, overlapping
from clinfer_server.backends.opencl.kernels.kernel import Grid
from clinfer_server.backends.opencl.kernels.memory import KernelWriter
from clinfer_server.backends.opencl.kernels.writer import c_type

_LONGEST_ROW = 8
_LONGEST_RUN = 8


def write_window(writer: KernelWriter, variant: int) -> Grid:
    window, target = writer.job.sketch.anchor, writer.job.target
    assert isinstance(window, Reduce)
    *outer, across, channels = writer.job.sketch.axes
    longest = (6 if target.vector_width == 8 else _LONGEST_ROW) >> variant
    length = _row_length(ix.evaluate(across.extent), longest)
    width = min(target.vector_width, 1 << int(channels.extent).bit_length() - 1)
    tile = Variable(ix.extent(ix.ceil_div(across.extent, length)))
    chunk = Variable(ix.ceil_div(channels.extent, width))
    work = 2 * length * int(count(window.reduced))
    # A few rows of results follow one another, while the inputs that they share are in the nearest cache.
    down = outer.pop() if len(outer) > 1 else Variable(1)
    most = _LONGEST_RUN if target.is_cpu else 1
    run = Variable(next(n for n in range(most, 0, -1) if ix.is_multiple(down.extent, n)))
    runs = Variable(down.extent // run.extent)
    with over_device(writer, [*outer, runs, tile, chunk, run], work) as grid, writer.lanes(width) as lane:
        writer.define(down, writer.size(runs.index * run.extent + run.index))
        first = overlapping(writer, tile.index, length, across.extent)
        channel = overlapping(writer, chunk.index, width, channels.extent) + lane
        if ix.is_within(first + length - 1, across.extent):
            _write_row(writer, window, first, length, channel)
        else:
            with writer.when(ex.within(first + length - 1, across.extent)):
                whole = writer.variable(across.extent - length + 1, writer.size(first))
                _write_row(writer, window, whole, length, channel)
            with writer.block("else"), writer.loop(place := Variable(across.extent), writer.size(first)):
                _write_row(writer, window, place.index, 1, channel)
    return grid._replace(method=window.method, variants=1 if target.is_cpu else 3)


def _row_length(outputs: int, most: int) -> int:
    """Longer rows share more loads, and keep more sums in flight."""
    return min(range(1, most + 1), key=lambda length: -(-outputs // length) * (max(length, 4) + 2))


def _write_row(writer: KernelWriter, window: Reduce, first: Size, length: int, channel: Size) -> None:
    """The window's rows are a loop. The taps of one row are unrolled, so that neighbours share loads."""
    ((result, term, (combine, identity)),) = writer.job.sketch.accumulations
    *_, across, channels = writer.job.sketch.axes
    *window_rows, taps = window.reduced
    places = [{across: first + i, channels: channel} for i in range(length)]
    type_name = c_type(identity.dtype, writer.width)
    totals = [writer.let(type_name, writer.vector(identity), "total") for _ in places]
    with ExitStack() as stack:
        for loop in window_rows:
            stack.enter_context(writer.loop(loop, unroll=1))
        is_optional = term.op == "where" and term.args[2] is identity
        if is_optional and term.args[0].variables.isdisjoint((across, taps, channels)):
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
        for store in writer.job.stores:
            writer.store(store, at)
