"""The abstract domain: what is known about a tensor, whichever requests make up the batch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from clinfer.tensor_info import Array, DType
from clinfer_server.passes.batch_axis.sizes import (
    Size,
    UnprovedError,
    derived,
    fresh,
    has_rows,
    has_rows_twice,
)

MOST_VALUES = 64
"""The values of larger tensors are not tracked: they are data, not shapes."""

EXACT_IN_FLOAT = 2**24


@dataclass(frozen=True)
class RowNumbers:
    """Integers that depend on a row's position in the batch: `row * stride`, or else in an unknown way."""

    stride: Size | None = None
    has_offset: bool = False
    """Whether a shared tensor with no negative element has been added."""
    is_tuple: bool = False
    """Whether only the first element along the last axis is a row number."""


@dataclass(frozen=True)
class Fact:
    """A tensor is of one of five kinds.

    | kind | shown by | each request alone would have |
    | --- | --- | --- |
    | batched | `ROWS` in one size | its own rows of it |
    | row numbers | `row_numbers` | the same shape, numbered from its own first row |
    | holds the batch size | `ROWS` in `values` | the same, with its own number of rows |
    | per request | `per_request` | one of its own, as of a dynamic scale |
    | shared | none of these | the same |
    """

    sizes: tuple[Size, ...] | None
    """None if even the rank is unknown, which only a shared tensor's may be."""
    outer: Size | None = 1
    """The batch axis is [outer, rows, inner], flattened. None: nothing varies along it, so any split fits."""
    values: tuple[Size, ...] | None = None
    per_request: bool = False
    row_numbers: RowNumbers | None = None
    is_non_negative: bool = field(default=False, compare=False)
    dtype: DType | None = field(default=None, compare=False)
    axis: int | None = field(init=False)

    def __post_init__(self) -> None:
        axes = [axis for axis, size in enumerate(self.sizes or ()) if has_rows(size)]
        if len(axes) > 1 or any(has_rows_twice(self.shape[axis]) for axis in axes):
            raise UnprovedError("has the size of the batch in its shape twice")
        if any(isinstance(size, int) and not 0 <= size < 2**63 for size in self.sizes or ()):
            raise UnprovedError("has a size that no tensor can have")
        object.__setattr__(self, "axis", axes[0] if axes else None)
        if not axes:
            object.__setattr__(self, "outer", 1)

    @property
    def shape(self) -> tuple[Size, ...]:
        if self.sizes is None:
            raise UnprovedError("reads a tensor whose rank is unknown")
        return self.sizes

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Size:
        return math.prod(self.shape)

    @property
    def fixed_shape(self) -> tuple[int, ...] | None:
        fixed = tuple(size for size in self.sizes or () if isinstance(size, int))
        return fixed if fixed == self.sizes else None

    @property
    def holds_batch_size(self) -> bool:
        return any(map(has_rows, self.values or ()))

    @property
    def is_shared(self) -> bool:
        return self.axis is None and not self.per_request and not self.holds_batch_size

    @property
    def array(self) -> Array:
        """The values, as an array of sizes."""
        assert self.fixed_shape is not None
        return np.array(self.values, object).reshape(self.fixed_shape)

    def with_symbols(self) -> "Fact":
        """A small shared tensor may hold sizes, so each value that is unknown gets a symbol."""
        shape = self.fixed_shape
        if self.values is not None or self.per_request or shape is None or math.prod(shape) > MOST_VALUES:
            return self
        return replace(self, values=tuple(fresh(is_count=False) for _ in range(math.prod(shape))))


def of_values(values: Sequence[Size] | Size | Array) -> Fact:
    array = np.asarray(values, object)
    if array.size > MOST_VALUES:
        raise UnprovedError("computes with the size of the batch")
    return Fact(array.shape, values=tuple(array.flat))


def of_constant(array: Array) -> Fact:
    def size_of(value: float) -> Size:
        if isinstance(value, int) or (value.is_integer() and abs(value) < EXACT_IN_FLOAT):
            return int(value)
        return derived("number", value, is_count=False)

    is_tracked = array.size <= MOST_VALUES and array.dtype.char in "?bBhHiIlLqQefd"
    values = tuple(map(size_of, array.ravel().tolist())) if is_tracked else None
    is_index = array.dtype == np.int64 and bool(((array >= 0) & (array < 2**31)).all())
    return Fact(array.shape, values=values, is_non_negative=is_index, dtype=array.dtype)
