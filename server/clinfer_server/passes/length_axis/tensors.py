"""The abstract domain: where a tensor's padding lies."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from clinfer.tensor_info import DType
from clinfer_server.passes.batch_axis.facts import Fact
from clinfer_server.passes.batch_axis.sizes import Size, UnprovedError, has_rows


class Axis(NamedTuple):
    size: Size
    outer: Size = 1
    """A padded axis is `outer` equal runs, each with padding at its end, as a Reshape leaves it."""

    @property
    def is_plain(self) -> bool:
        """Whether an element has the index along it that it would have alone."""
        return self.outer == 1 and not has_rows(self.size)


@dataclass(eq=False)
class Tensor:
    name: str
    fact: Fact
    axes: Sequence[Axis]
    padded: Sequence[int]
    """The axes whose size varies."""
    values: Sequence[Size] | None
    holds_length: bool
    """Whether a value varies. A run computes the padded one, which suits only shapes."""
    source: "tuple[Tensor, Mapping[int, int]] | None" = None
    """The tensor that this is a view of, and its axis for each padded one."""
    bound: Size | None = None
    """Every element, padding too, is an index below this. For row numbers, it bounds the offsets."""
    softmax_axis: int | None = None
    """Along it the padding is zero, unless the whole line is NaN."""
    is_zero_padded: bool = False
    """Whether it is a cache or a view of one, whose padding reads as zeros with no mask."""

    @property
    def dtype(self) -> DType:
        if self.fact.dtype is None:
            raise UnprovedError(f"reads {self.name!r}, whose type is unknown")
        return self.fact.dtype

    @property
    def rank(self) -> int:
        return self.fact.rank

    @property
    def varies(self) -> bool:
        return bool(self.padded) or self.holds_length

    @property
    def has_own_rows(self) -> bool:
        """Whether it has a batch axis with no padding, so that each row can be given a length."""
        return self.fact.axis is not None and self.fact.axis not in self.padded

    def length(self, axis: int) -> Size:
        """The size of an axis along which an operator counts positions."""
        if axis % self.rank in self.padded and not self.axes[axis].is_plain:
            raise UnprovedError("works along an axis in which the length is merged with another")
        return self.axes[axis].size
