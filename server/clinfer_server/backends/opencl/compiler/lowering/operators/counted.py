"""The bounded forms of the counted operators, which `segmenting.counted` describes.

Where an input's size may be 0, every tensor here vanishes with it, the count included, so no kernel runs.
"""

from collections.abc import Callable
from contextlib import suppress

from clinfer_server.backends.opencl.compiler.ir import expr as ex
from clinfer_server.backends.opencl.compiler.ir import host, views
from clinfer_server.backends.opencl.compiler.ir import index as ix
from clinfer_server.backends.opencl.compiler.ir.expr import Expr
from clinfer_server.backends.opencl.compiler.ir.index import Shape, Size
from clinfer_server.backends.opencl.compiler.ir.ragged import RaggedUpdate
from clinfer_server.backends.opencl.compiler.ir.reductions import reduction
from clinfer_server.backends.opencl.compiler.ir.suppression import Box, Suppression
from clinfer_server.backends.opencl.compiler.ir.tensor import (
    Assignment,
    Refusal,
    Tensor,
    Update,
    compute,
    copy,
    view,
)
from clinfer_server.backends.opencl.compiler.ir.views import axis_of, describe, expect
from clinfer_server.backends.opencl.compiler.lowering.operators.cumulative import running_totals
from clinfer_server.backends.opencl.compiler.lowering.operators.elementwise import convert
from clinfer_server.backends.opencl.compiler.lowering.operators.table import NodeContext, operator
from clinfer_server.backends.opencl.compiler.lowering.operators.top_k import ordering_key

_MOST_SPARE_SLOTS = 1024
"""Up to here, room for the most boxes that may be kept is made even if there turn out to be fewer boxes."""
_WRITERS_OF_A_ROW = 32
_MOST_UNIQUE, _MOST_UNIQUE_BESIDE_CPU = 4096, 512
"""Every pair is compared, so `cpu` is quicker for all but a few elements."""


def _expect_count(context: NodeContext, outputs: int) -> None:
    if len(context.node.outputs) <= outputs:
        raise Refusal(f"{context.node.op} has no kernel inside a Scan or a function")


def _one_unless_zero(size: Size) -> Size:
    return ix.extent(ix.ceil_div(size, 1 << 31)) if ix.may_be_zero(size) else min(ix.evaluate(size), 1)


def _last(totals: Tensor) -> Tensor:
    return view([_one_unless_zero(totals.size)], lambda _: totals[(totals.size - 1,)])


def _nothing(*shape: int) -> list[Tensor]:
    return [views.full((0, *shape), 0, ex.INT64), views.full([0], 0, ex.INT32)]


def _positions_of_true(mask: Tensor, context: NodeContext) -> list[Tensor]:
    """A row of coordinates for each element that is not zero, and their count. Found by a prefix sum."""
    if mask.size == 0:
        return _nothing(mask.rank)
    flat = views.reshape(mask, [mask.size])
    flags = view(flat.shape, lambda i: ex.cast(ex.cast(flat[i], ex.BOOL), ex.INT32))
    totals = running_totals("sum", flags, 0, 0, 0, context.target)

    def step(_: Tensor, i: Shape, axis: Shape) -> Assignment:
        # The totals are read and not the mask, which a client could rewrite in between.
        before = totals.load((i[0] - 1,), ex.within(i[0] - 1, flat.size))
        coordinates = [ex.number(each, ex.INT64) for each in ix.unflatten(i[0], mask.shape)]
        return Assignment((ex.as_index(before), *axis), ex.choose(axis[0], coordinates), totals[i] > before)

    rows = Update(
        (flat.size, mask.rank), ex.INT64, start=None, parallel=flat.shape, serial=[mask.rank], step=step
    )
    return [rows, _last(totals)]


@operator("NonZero")
def non_zero(x: Tensor, *, context: NodeContext) -> list[Tensor]:
    """As in ONNX Runtime, a scalar is a vector of one."""
    _expect_count(context, 1)
    return _positions_of_true(x if x.rank else views.reshape(x, [1]), context)


@operator("Compress")
def compress(x: Tensor, condition: Tensor, *, axis: int | None = None, context: NodeContext) -> list[Tensor]:
    """The positions to take. A condition may be shorter than its axis, and what is beyond that is ignored."""
    _expect_count(context, 1)
    length = x.size if axis is None else x.shape[axis_of(axis, x.rank)]
    flat = views.reshape(condition, [condition.size])
    rows, count = _positions_of_true(views.narrow(flat, 0, 0, min(flat.size, length)), context)
    return [views.reshape(rows, [rows.size]), count]


@operator("NonMaxSuppression")
def non_max_suppression(
    boxes: Tensor,
    scores: Tensor,
    most: Tensor | None = None,
    overlap: Tensor | None = None,
    least_score: Tensor | None = None,
    *,
    center_point_box: int = 0,
    context: NodeContext,
) -> list[Tensor]:
    _expect_count(context, 1)
    if scores.rank != 3:
        raise ValueError(f"scores must have three axes, not the shape {describe(scores.shape)}")
    if center_point_box not in (0, 1):
        raise ValueError(f"its center_point_box is {center_point_box}, which is neither 0 nor 1")
    images, classes, count = scores.shape
    expect("boxes", boxes, (images, count, 4))
    threshold = _overlap_threshold(overlap)
    wanted = views.scalar(most) if most else ex.literal(0, ex.INT64)
    if scores.size == 0 or (capacity := _capacity(wanted, count)) == 0:
        return _nothing(3)
    shape = (_one_unless_zero(count), images, classes)
    scores = copy(scores, order=(0, 1, 2)) if classes != 1 and copy(scores).order[-1] != 2 else scores

    def candidate(row: Shape, position: Size) -> tuple[Expr, Expr, Box]:
        score = ex.cast(scores[(*row[1:], position)], ex.FLOAT32)
        given = [ex.cast(boxes[row[1], position, part], ex.FLOAT32) for part in range(4)]
        takes_part = score > ex.cast(views.scalar(least_score), ex.FLOAT32) if least_score else ex.TRUE
        return takes_part, ordering_key(score, 1), _corners(given, center_point_box)

    limit = ex.cast(ex.clamp(wanted, 0, ex.number(capacity, wanted.dtype)), ex.INT32)
    found = Suppression(shape, count, capacity, candidate, limit, threshold)
    counts = view([ix.product(shape)], lambda i: found.kept_count(ix.unflatten(i[0], shape)))
    totals = running_totals("sum", counts, 0, 0, 0, context.target)
    writers = _WRITERS_OF_A_ROW if context.target.heuristics.splits_serial_loops else 1

    def step(_: Tensor, outer: Shape, inner: Shape) -> Assignment:
        (*row, writer, column), flat = outer, ix.flatten(outer[:3], shape)
        slot, start = inner[0] * writers + writer, totals[(flat,)] - found.kept_count(tuple(row))
        values = [*map(ex.number, row[1:]), found.kept_position(tuple(row), slot)]
        return Assignment((ex.as_index(start) + slot, column), ex.cast(ex.choose(column, values), ex.INT64))

    rows = RaggedUpdate(
        (counts.size * capacity, 3),
        ex.INT64,
        parallel=(*shape, writers, 3),
        most=ix.ceil_div(capacity, writers),
        count=lambda i: (found.kept_count(i[:3]) + ex.number(writers - 1 - i[3])) / writers,
        step=step,
    )
    return [rows, _last(totals)]


def _overlap_threshold(given: Tensor | None) -> Expr:
    """One that only the device knows is not checked."""
    if given is None:
        return ex.literal(0, ex.FLOAT32)
    threshold = ex.cast(views.scalar(given), ex.FLOAT32)
    with suppress(Refusal):
        known = host.scalar(given)
        if not host.assume((known >= 0) & (known <= 1)):
            raise ValueError("its iou_threshold must be from 0 to 1")
    return threshold


def _capacity(wanted: Expr, boxes: Size) -> Size:
    """A bound on the boxes that a row keeps, with no guard on how many it has."""
    if wanted.op != "literal":
        return boxes
    most = max(int(wanted.value), 0)
    if isinstance(boxes, int):
        return min(most, boxes)
    return most if most <= _MOST_SPARE_SLOTS else boxes


def _corners(given: Box, is_centred: int) -> Box:
    first, second = given[:2], given[2:]
    if is_centred:
        halves = [ex.apply("fence", size * 0.5) for size in second]
        return [*map(Expr.__sub__, first, halves), *map(Expr.__add__, first, halves)]
    pairs = list(zip(first, second, strict=True))
    return [*(ex.where(a >= b, b, a) for a, b in pairs), *(ex.where(a >= b, a, b) for a, b in pairs)]


@operator("Unique")
def unique(
    x: Tensor, *, axis: int | None = None, sorted: int = 1, context: NodeContext
) -> list[Tensor | None]:
    """Where each distinct item first is, which of them each item is, and how often each occurs."""
    _expect_count(context, 4)
    if axis is None:
        items = views.reshape(x, [x.size, 1])
    else:
        axis = axis_of(axis, x.rank)
        others = [each for each in range(x.rank) if each != axis]
        shape = x.shape[axis], ix.product(x.shape[each] for each in others)
        items = views.reshape(views.transpose(x, [axis, *others]), shape)
    count = items.shape[0]
    if count == 0:
        empty, counter = _nothing()
        return [None, empty, empty, empty, counter]
    most = _MOST_UNIQUE_BESIDE_CPU if context.target.options.may_refuse_part else _MOST_UNIQUE
    if items.size == 0 or items.size > most:
        raise Refusal(f"Unique has a kernel for 1 to {most:,} elements")
    order = _comparisons(items)

    def tally(condition: Callable[[Size, Size], Expr]) -> Tensor:
        """For each item, how many others meet the condition."""
        return reduction("sum", [count], [count], lambda i, j: ex.cast(condition(i[0], j[0]), ex.INT32))

    def first(i: Shape, j: Shape) -> Expr:
        return ex.where(ex.equal(order[(*i, *j)], 0), ex.number(j[0]), ex.number(i[0]))

    firsts = reduction("min", [count], [count], first)
    is_first = compute([count], lambda i: ex.equal(firsts[i], ex.number(i[0])))
    places = tally(lambda i, j: is_first[(j,)] & (order[i, j] > 0 if sorted else firsts[(i,)] > ex.number(j)))

    def by_place(values: Tensor) -> Tensor:
        def step(_: Tensor, i: Shape, __: Shape) -> Assignment:
            return Assignment((ex.as_index(places[i]),), ex.cast(values[i], ex.INT64), is_first[i])

        return Update([count], ex.INT64, start=None, parallel=[count], serial=(), step=step)

    distinct = reduction(
        "sum", [_one_unless_zero(count)], [count], lambda _, j: ex.cast(is_first[j], ex.INT32)
    )
    occurrences = tally(lambda i, j: ex.equal(firsts[(i,)], firsts[(j,)]))
    return [None, by_place(firsts), convert(places, ex.INT64), by_place(occurrences), distinct]


def _comparisons(items: Tensor) -> Tensor:
    """For each pair of rows, a number with the sign of their difference in lexicographic order."""
    count, width = items.shape
    numbers = convert(items, ex.INT32) if items.dtype == ex.BOOL else items
    keys = copy(view(items.shape, lambda i: ordering_key(numbers[i], 1)))

    def sign(pair: Shape, column: Size) -> Expr:
        a, b = (keys[row, column] for row in pair)
        return ex.cast(a > b, ex.INT32) - ex.cast(a < b, ex.INT32)

    def earliness(pair: Shape, column: Shape) -> Expr:
        """Greatest at the first column that differs, and odd if the first row is greater there."""
        found = sign(pair, column[0])
        return ex.where(
            ex.equal(found, 0), 0, ex.number(2 * (width - column[0])) + ex.cast(found > 0, ex.INT32)
        )

    if width == 1:
        return view([count, count], lambda pair: sign(pair, 0))
    marks = reduction("max", [count, count], [width], earliness)
    return view(marks.shape, lambda pair: ex.where((marks[pair] & 1) > 0, marks[pair], -marks[pair]))
