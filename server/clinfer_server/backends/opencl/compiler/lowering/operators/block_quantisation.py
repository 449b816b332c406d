"""Operators on block weights: MatMulNBits, GatherBlockQuantized, and DequantizeLinear of packed constants."""

import math
from collections.abc import Callable, Hashable, Sequence

import numpy as np

from clinfer.tensor_info import Array, DType
from clinfer_server.backends.opencl.compiler.ir import expr as ex
from clinfer_server.backends.opencl.compiler.ir import index as ix
from clinfer_server.backends.opencl.compiler.ir import views
from clinfer_server.backends.opencl.compiler.ir.expr import Expr
from clinfer_server.backends.opencl.compiler.ir.index import Shape
from clinfer_server.backends.opencl.compiler.ir.tensor import Constant, Refusal, Tensor, compute, view
from clinfer_server.backends.opencl.compiler.ir.views import axis_of, describe, replaced
from clinfer_server.backends.opencl.compiler.lowering.block_weights import (
    BlockFormat,
    BlockWeights,
    Source,
    packed_codes,
    unpacked_codes,
)
from clinfer_server.backends.opencl.compiler.lowering.operators.matmul import matmul
from clinfer_server.backends.opencl.compiler.lowering.operators.table import NodeContext, operator
from clinfer_server.backends.opencl.compiler.target import Target

_UINT8 = np.dtype(np.uint8)
SUB_BYTE_BITS = {"int4": 4, "uint4": 4, "int2": 2, "uint2": 2}
"""By a type's name. The graph holds each element of these in a byte."""
_BITS = {**SUB_BYTE_BITS, "int8": 8, "uint8": 8}
_INT8_ACCURACY = 4


def _source(what: str, x: Tensor, how: Hashable, dtype: DType, arrange: Callable[[Array], Array]) -> Source:
    """`how` names what `arrange` does."""
    if not isinstance(x, Constant) or x.size == 0:
        raise Refusal(f"block weights have a kernel only if their {what} are constant and not empty")
    make = x.make
    return Source((x.contents, x.dtype.name, how), dtype, lambda: arrange(make()))


def _rows(what: str, x: Tensor, rows: int, length: int) -> Source:
    """A constant of any shape that has so many rows of that length."""
    if x.size not in (0, rows * length):
        raise ValueError(f"its {what} must have {rows} x {length} elements, not {describe(x.shape)}")
    return _source(what, x, rows, x.dtype, lambda array: array.reshape(rows, length))


def _from_bytes(
    form: BlockFormat,
    codes: Source,
    scales: Tensor,
    zeros: Tensor | None,
    target: Target,
    *,
    allows_int8: bool = False,
) -> BlockWeights:
    """Microsoft's form. Zero points are packed as the codes are, unless they are floats."""
    columns, blocks, bits = form.columns, form.blocks, form.bits
    zero: Source | int = 2 ** (bits - 1)
    if zeros and zeros.dtype == _UINT8:
        packed = _rows("zero points", zeros, columns, -(-blocks * bits // 8))
        zero = Source((packed.key, bits), _UINT8, lambda: unpacked_codes(packed.make(), bits)[:, :blocks])
    elif zeros:
        zero = _rows("zero points", zeros, columns, blocks)
    steps = _rows("scales", scales, columns, blocks)
    return BlockWeights(form, codes, steps, zero, target.block_panel_width, allows_int8=allows_int8)


def _check_packing(bits: int, block_size: int) -> None:
    if block_size < 1:
        raise ValueError(f"its block_size must be positive, not {block_size}")
    if bits not in (2, 4, 8):
        raise Refusal(f"block weights have kernels for 2, 4 and 8 bits, not {bits}")


@operator("com.microsoft.MatMulNBits")
def matmul_n_bits(
    a: Tensor,
    codes: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    block_numbers: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
    weight_prepacked: int = 0,
    context: NodeContext,
) -> Tensor:
    _check_packing(bits, block_size)
    if weight_prepacked or codes.dtype != _UINT8 or block_size * bits % 8:
        raise Refusal("MatMulNBits has a kernel only for plain uint8 weights, with blocks of whole bytes")
    form = BlockFormat(N, K, block_size, bits)
    packed = _rows("codes", codes, N, form.blocks * block_size * bits // 8)
    if block_numbers and not _is_in_order(block_numbers, form):
        raise Refusal("MatMulNBits has no kernel for a g_idx that reorders K")
    allows_int8 = accuracy_level == _INT8_ACCURACY
    weights = _from_bytes(form, packed, scales, zeros, context.target, allows_int8=allows_int8)
    result = matmul(a, view((K, N), lambda i: weights.element(i[1], i[0])), context.target)
    if not bias:
        return result
    views.expect("its bias", bias, [N])
    return compute(result.shape, lambda i: result[i] + bias[i[-1:]], a.dtype)


def _is_in_order(block_numbers: Tensor, form: BlockFormat) -> bool:
    in_order = np.arange(form.length) // form.block
    return isinstance(block_numbers, Constant) and np.array_equal(
        block_numbers.make()[: form.length], in_order
    )


def is_block_weight(q: Tensor, scale: Tensor, zero_point: Tensor | None, block_size: int) -> bool:
    """Whether DequantizeLinear's operands are for `dequantised_weights`."""
    is_constant = all(isinstance(x, Constant) and x.size != 0 for x in (q, scale, zero_point) if x)
    return q.dtype.name in SUB_BYTE_BITS or (q.dtype.name in _BITS and block_size > 0 and is_constant)


def dequantised_weights(
    q: Tensor, scale: Tensor, zero_point: Tensor | None, axis: int, block_size: int, target: Target
) -> Callable[[Shape], Expr]:
    """ONNX's form, with a code in each element. Without blocks, all that shares a scale is one block."""
    shape, bits = tuple(map(int, q.shape)), _BITS[q.dtype.name]
    if scale.size == 1:
        k_axes, block_size = list(range(q.rank - 1)), 0
    elif block_size > 0:
        k_axes = [axis := axis_of(axis, q.rank)]
        views.expect("its scale", scale, replaced(shape, axis, -(-shape[axis] // block_size)))
    else:
        k_axes = [other for other in range(q.rank) if other != axis_of(axis, q.rank)]
        views.expect("its scale", scale, [shape[axis]])
    if zero_point and (zero_point.size, zero_point.dtype) != (scale.size, q.dtype):
        raise ValueError("its zero point must have the type of its input, and the shape of its scale")
    column_axes = [other for other in range(q.rank) if other not in k_axes]
    columns, length = (math.prod(shape[each] for each in axes) for axes in (column_axes, k_axes))
    form = BlockFormat(columns, length, block_size or length, bits)
    order, offset = (*column_axes, *k_axes), 0 if q.dtype.name.startswith("u") else 2 ** (bits - 1)
    how = (shape, order, form)

    def unsigned(codes: Array) -> Array:
        raised: Array = (codes.view(_UINT8) ^ offset) & 2**bits - 1
        return raised

    def by_column(array: Array) -> Array:
        return array.transpose(order).reshape(columns, -1)

    def by_block(array: Array) -> Array:
        if block_size:
            return by_column(array.reshape(scale.shape))  # type: ignore[arg-type]
        return np.broadcast_to(array.reshape(-1, 1), (columns, 1))

    weights = BlockWeights(
        form,
        _source("codes", q, how, _UINT8, lambda codes: packed_codes(by_column(unsigned(codes)), bits)),
        _source("scales", scale, how, scale.dtype, by_block),
        _source("zero points", zero_point, how, _UINT8, lambda zeros: by_block(unsigned(zeros)))
        if zero_point
        else offset,
        target.block_panel_width,
    )
    return lambda i: weights.element(_position(i, shape, column_axes), _position(i, shape, k_axes))


def _position(index: Shape, shape: Shape, axes: Sequence[int]) -> ix.Size:
    return ix.flatten([index[axis] for axis in axes], [shape[axis] for axis in axes])


def _dequantised_bytes(
    data: Tensor, scales: Tensor, zeros: Tensor | None, bits: int, block_size: int, target: Target
) -> Tensor:
    """Microsoft's form, with its codes and its blocks along the last axis."""
    *outer, count = map(int, data.shape)
    form = BlockFormat(math.prod(outer), count * 8 // bits, block_size, bits)
    weights = _from_bytes(form, _rows("codes", data, form.columns, count), scales, zeros, target)
    return view((*outer, form.length), lambda i: weights.element(ix.flatten(i[:-1], outer), i[-1]))


@operator("com.microsoft.GatherBlockQuantized")
def gather_block_quantised(
    data: Tensor,
    indices: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
    context: NodeContext,
) -> Tensor:
    """Unlike Gather, it gives zeros for an index that is out of range."""
    _check_packing(bits, block_size)
    axis, along = axis_of(gather_axis, data.rank), axis_of(quantize_axis, data.rank)
    if data.dtype.name in SUB_BYTE_BITS:
        table: Tensor = view(
            data.shape, dequantised_weights(data, scales, zeros, along, block_size, context.target)
        )
    elif data.dtype == _UINT8 and axis == 0 and 0 < along == data.rank - 1:
        table = _dequantised_bytes(data, scales, zeros, bits, block_size, context.target)
    else:
        raise Refusal(f"GatherBlockQuantized has no kernel for {data.dtype} data along these axes")
    end, size = axis + indices.rank, int(table.shape[axis])

    def element(i: Shape) -> Expr:
        index = ex.cast(indices[i[axis:end]], ex.INT64)
        row = ex.cast(ex.clamp(ex.where(index < 0, index + size, index), 0, size - 1), ex.INT32)
        value = table[(*i[:axis], ex.as_index(row), *i[end:])]
        return ex.where((index >= -size) & (index < size), value, 0)

    return compute(replaced(table.shape, axis, *indices.shape), element, scales.dtype)
