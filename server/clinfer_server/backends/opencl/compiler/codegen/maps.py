"""The generator for Map: elementwise chains, copies, gathers and unrolled windows."""

import itertools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import TypeAlias

from clinfer_server.backends.opencl.compiler.codegen.grid import overlapping
from clinfer_server.backends.opencl.compiler.codegen.kernel import Grid
from clinfer_server.backends.opencl.compiler.codegen.kernel_writer import KernelWriter
from clinfer_server.backends.opencl.compiler.codegen.nest import LoopNest, vector_width, widest_vector
from clinfer_server.backends.opencl.compiler.ir import expr as ex
from clinfer_server.backends.opencl.compiler.ir import index as ix
from clinfer_server.backends.opencl.compiler.ir.index import Size, Variable
from clinfer_server.backends.opencl.compiler.ir.tensor import Map
from clinfer_server.backends.opencl.compiler.passes.kernel_spec import KernelSpec

Revision: TypeAlias = Callable[[Sequence[ex.Substituter]], None]
"""It is called before a tile is stored, with a substituter for each of its elements."""


def write_map(writer: KernelWriter, variant: int, revise: Revision | None = None) -> Grid:
    target, anchor = writer.target, writer.spec.sketch.anchor
    tile = _tile(writer.spec)
    items = ix.evaluate(anchor.size // target.hardware.vector_width // ix.product(tile.values()))
    is_optional = bool(tile) and target.heuristics.tunes_windows
    is_tiled = not is_optional or (items < target.items_to_saturate) == bool(variant)
    grid = write_tiles(writer, is_tiled=is_tiled, max_width=_widest_in_registers(writer.spec), revise=revise)
    return grid._replace(variants=1 + is_optional)


def _widest_in_registers(spec: KernelSpec) -> int:
    """A compiler may have every load in flight at once, and every call with a value of its own besides."""
    if not (registers := spec.target.heuristics.registers_per_item):
        return spec.target.hardware.vector_width
    parts = list(ex.walk(*(store.value for store in spec.stores)))
    calls = sum("(" in ex.OPERATIONS[part.op].source for part in parts if part.op in ex.OPERATIONS)
    vectors = max(1, sum(part.op == "load" for part in parts) + 2 * calls)
    return 1 << max(0, (registers // vectors).bit_length() - 1)


def _tile(spec: KernelSpec) -> dict[Variable, int]:
    anchor = spec.sketch.anchor
    assert isinstance(anchor, Map)
    return {anchor.axes[axis]: length for axis, length in anchor.tile.items() if anchor.shape[axis] != 1}


def write_tiles(
    writer: KernelWriter,
    *,
    max_width: int,
    is_tiled: bool = True,
    revise: Revision | None = None,
    over_grid: Callable[[Sequence[Variable], int], AbstractContextManager[Grid]] | None = None,
) -> Grid:
    """Each pass of the loops computes a tile of vectors, or one vector. `over_grid` replaces the writer's."""
    spec, anchor = writer.spec, writer.spec.sketch.anchor
    tile = _tile(spec) if is_tiled else {}
    nest = LoopNest(spec, apart=tile)
    across = next((axis for axis in reversed(nest.axes) if axis not in tile), Variable(1))
    overlaps = may_overlap(spec) and isinstance(across.extent, int)
    width = widest_vector(across, spec.target) if overlaps else vector_width(across.extent, spec.target)
    width = min(width, max_width)
    steps = {**dict.fromkeys(nest.axes, 1), **tile, across: width}
    loops = {axis: Variable(ix.extent(ix.ceil_div(axis.extent, step))) for axis, step in steps.items()}
    origin = {axis: loop.index * steps[axis] for axis, loop in loops.items()}

    def write_lanes(lane: Size) -> None:
        start = origin | {across: origin[across] + lane}
        offsets = itertools.product(*map(range, tile.values()))
        places = {
            o: nest.at(start | {a: start[a] + i for a, i in zip(tile, o, strict=True)}) for o in offsets
        }
        if revise:
            revise(list(places.values()))
        values = [at(spec.sketch.values[anchor]) for at in places.values()] if tile else []
        if all(map(_is_always_inside, ex.loads_in(*values))):
            for value in values:
                writer.value(value)
        write_tile(places, start, ())

    def write_tile(
        places: dict[tuple[int, ...], ex.Substituter], start: dict[Variable, Size], at: tuple[int, ...]
    ) -> None:
        """Each element's bounds check nests in that of the one before, so that it can reuse its values."""
        if len(at) == len(tile):
            return writer.store_all(spec.stores, places[at])
        axis = list(tile)[len(at)]

        def write_from(offset: int) -> None:
            write_tile(places, start, (*at, offset))
            if offset + 1 < tile[axis]:
                inside = ex.within(start[axis] + offset + 1, axis.extent)
                if inside is not ex.FALSE:
                    with writer.when(inside):
                        write_from(offset + 1)

        return write_from(0)

    work = nest.work * int(ix.product(tile.values()))
    with (over_grid or writer.over_grid)(list(loops.values()), work) as grid:
        if overlaps:
            origin[across] = overlapping(writer, loops[across].index, width, across.extent)
        writer.each_lane(origin[across], width if overlaps else across.extent, width, write_lanes)
    return grid._replace(method=anchor.method)


def may_overlap(spec: KernelSpec) -> bool:
    """Whether the last vector may move back and repeat some results, in place of a tail."""
    return spec.target.heuristics.allows_vector_tails and not any(map(spec.may_overwrite, spec.sketch.inputs))


def _is_always_inside(load: ex.Expr) -> bool:
    return all(map(ix.is_within, load.index, load.tensor.shape))
