"""Expands TFLite's sparse weights: a tree of dense and compressed levels over blocked dimensions."""

import math
from typing import Any

import numpy as np
import tflite

from clinfer.tensor_info import Array

_INDEX_VECTORS = {
    tflite.SparseIndexVector.Int32Vector: tflite.Int32Vector,
    tflite.SparseIndexVector.Uint16Vector: tflite.Uint16Vector,
    tflite.SparseIndexVector.Uint8Vector: tflite.Uint8Vector,
}


def densify(values: Array, shape: tuple[int, ...], sparsity: Any) -> Array:
    rank = len(shape)
    if not sparsity.TraversalOrderLength() == rank + sparsity.BlockMapLength() <= 2 * rank:
        raise ValueError("a sparse tensor's levels do not fit its shape")
    order = sparsity.TraversalOrderAsNumpy().tolist()
    levels = [sparsity.DimMetadata(index) for index in range(len(order))]

    # Each blocked dimension is split in two: the blocks, and the positions within one.
    sizes = list(shape)
    strides = [math.prod(shape[axis + 1 :]) for axis in range(rank)]
    for block in range(sparsity.BlockMapLength()):
        axis, size = sparsity.BlockMap(block), levels[order.index(rank + block)].DenseSize()
        sizes.append(size)
        strides.append(strides[axis])
        sizes[axis] //= size
        strides[axis] *= size
    if sorted(order) != list(range(len(sizes))) or min(sizes) < 1 or math.prod(sizes) != math.prod(shape):
        raise ValueError("a sparse tensor's blocks do not fit its shape")

    positions: Array = np.zeros(1, np.int64)
    for axis, level in zip(order, levels, strict=True):
        if level.Format() == tflite.DimensionType.DENSE:
            positions = np.add.outer(positions, np.arange(sizes[axis]) * strides[axis]).ravel()
            continue
        counts = np.diff(_indices(level.ArraySegmentsType(), level.ArraySegments()))
        indices = _indices(level.ArrayIndicesType(), level.ArrayIndices())
        if counts.sum() != len(indices) or counts.max() > sizes[axis]:
            raise ValueError("a sparse tensor's segments do not fit its indices")
        positions = np.repeat(positions, counts) + indices * strides[axis]
    dense = np.zeros(math.prod(shape), values.dtype)
    dense[positions] = values
    return dense.reshape(shape)


def _indices(kind: int, table: Any) -> Array:
    vector = _INDEX_VECTORS[kind]()
    vector.Init(table.Bytes, table.Pos)
    return np.asarray(vector.ValuesAsNumpy(), np.int64)
