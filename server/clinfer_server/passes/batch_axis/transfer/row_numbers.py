"""Transfer functions for tensors that number the rows, such as PyTorch's `arange(n)` in `x[arange(n), i]`.

A row's number differs between a batch and a lone run, so it may only be used to make each row index itself.
Hugging Face's transformers read their attention masks that way. Exporters write it in two forms: GatherND
with (row, i) tuples, and Gather from the flattened tensor at `row * length + i`.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

from clinfer_server.passes.batch_axis.facts import Fact, RowNumbers
from clinfer_server.passes.batch_axis.sizes import ROWS, Size, UnprovedError, has_rows, is_count
from clinfer_server.passes.batch_axis.transfer.context import TRANSFER_FUNCTIONS, TransferContext

_VIEWS = ("Expand", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze")


def transfer_row_numbers(ctx: TransferContext) -> Sequence[Fact]:
    """For a node that reads row numbers."""
    numbered = [index for index in ctx.present if ctx[index].row_numbers]
    function = None if ctx.node.domain else _TRANSFER_FUNCTIONS.get(ctx.node.op)
    has_scales = any(ctx[index].per_request for index in ctx.present)
    if function and len(numbered) == 1 and not has_scales and (results := function(ctx, numbered[0])):
        return results
    raise UnprovedError(f"reads {ctx.node.inputs[numbered[0]]!r}, which numbers the rows of the batch")


def is_non_negative(ctx: TransferContext) -> bool:
    """Whether the node's result is known to have no negative element."""
    if ctx.node.domain or not ctx.get(0):
        return False
    if ctx.node.op == "Range":
        return ctx[0].values == (0,) and ctx[2].values == (1,)
    if ctx.node.op == "Add":
        return any(ctx[index].is_non_negative and ctx[1 - index].values == (0,) for index in (0, 1))
    return ctx.node.op in _VIEWS and ctx[0].is_non_negative


def _ordinary(ctx: TransferContext) -> Fact:
    """The result as if the row numbers were data."""
    inputs = [fact and replace(fact, row_numbers=None) for fact in ctx.inputs]
    [y] = TRANSFER_FUNCTIONS[ctx.node.op](as_data := replace(ctx, inputs=inputs))
    ctx.signature = as_data.signature
    return y


def _numbered(y: Fact, numbers: RowNumbers) -> list[Fact] | None:
    if y.axis is None or y.shape[y.axis] != ROWS:
        return None
    return [replace(y, outer=1, row_numbers=numbers)]


def _numbers(ctx: TransferContext, index: int) -> RowNumbers:
    return ctx[index].row_numbers or RowNumbers()


def _view(ctx: TransferContext, index: int) -> list[Fact] | None:
    numbers = _numbers(ctx, index)
    return None if index or numbers.is_tuple else _numbered(_ordinary(ctx), numbers)


def _multiply(ctx: TransferContext, index: int) -> list[Fact] | None:
    match ctx[1 - index].values:
        case (factor,) if _numbers(ctx, index) == RowNumbers(1) and is_count(factor) and not has_rows(factor):
            return _numbered(_ordinary(ctx), RowNumbers(factor))
    return _opaque(ctx, index)


def _add(ctx: TransferContext, index: int) -> list[Fact] | None:
    numbers, offset = _numbers(ctx, index), ctx[1 - index]
    if numbers == RowNumbers(numbers.stride) and offset.is_shared and offset.is_non_negative:
        return _numbered(_ordinary(ctx), RowNumbers(numbers.stride, has_offset=True))
    return _opaque(ctx, index)


def _opaque(ctx: TransferContext, index: int) -> list[Fact] | None:
    """Only the result's shape may be read. PyTorch broadcasts indices to the shape of their Max."""
    return _numbered(_ordinary(ctx), RowNumbers())


def _concat(ctx: TransferContext, index: int) -> list[Fact] | None:
    x = ctx[index]
    if index or x.row_numbers != RowNumbers(1) or x.shape[-1] != 1 or ctx.axis() != x.rank - 1:
        return None
    return _numbered(_ordinary(ctx), RowNumbers(1, is_tuple=True))


def _gather(ctx: TransferContext, index: int) -> list[Fact] | None:
    """All rows have the same offsets. One that leaves the last row leaves the tensor, so the run fails."""
    data, indices, numbers, axis = ctx.take(0), ctx.take(1), _numbers(ctx, 1), ctx.axis()
    if numbers.stride is None or numbers.is_tuple or not _has_rows_along(data, axis, numbers.stride):
        return None
    return [Fact((*data.shape[:axis], *indices.shape, *data.shape[axis + 1 :]))]


def _gather_tuples(ctx: TransferContext, index: int) -> list[Fact] | None:
    data, (*leading, length) = ctx.take(0), ctx.take(1).shape
    if not (_numbers(ctx, 1).is_tuple and isinstance(length, int) and _has_rows_along(data, 0, 1)):
        return None
    return None if ctx.attribute("batch_dims") else [Fact((*leading, *data.shape[length:]))]


def _has_rows_along(data: Fact, axis: int, stride: Size) -> bool:
    return data.axis == axis and data.shape[axis] == ROWS * stride and data.outer in (1, None)


_TRANSFER_FUNCTIONS: dict[str, Callable[[TransferContext, int], Sequence[Fact] | None]] = {
    **dict.fromkeys(_VIEWS, _view),
    "Shape": lambda ctx, index: [_ordinary(ctx)],
    "Mul": _multiply,
    "Add": _add,
    "Max": _opaque,
    "Concat": _concat,
    "Gather": _gather,
    "GatherND": _gather_tuples,
}
"""Each is given the index of the input that has the row numbers, and gives None where it proves nothing."""
