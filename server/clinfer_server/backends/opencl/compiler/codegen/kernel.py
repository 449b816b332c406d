"""What goes into a kernel generator, and what comes out."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from clinfer.tensor_info import DType
from clinfer_server.backends.opencl.compiler.ir.expr import Expr, loads_in
from clinfer_server.backends.opencl.compiler.ir.index import Shape, Size, Variable
from clinfer_server.backends.opencl.compiler.ir.tensor import Input, Map, Tensor
from clinfer_server.backends.opencl.compiler.passes.fusion import KernelSketch
from clinfer_server.backends.opencl.compiler.target import Target


class Store(NamedTuple):
    tensor: Tensor
    place: Shape
    value: Expr

    @property
    def address(self) -> Size:
        return self.tensor.address(self.place)


class Scratch(Tensor):
    """One band of a tensor, in a work-item's private memory."""


class Bands(NamedTuple):
    """One work-item for each value of `band` runs the stages in order."""

    band: Variable
    stages: Sequence["Job"]
    scratch: Sequence[Scratch]


@dataclass(frozen=True)
class Job:
    """A sketch, which of its tensors go to memory, and the type that each tensor is stored as."""

    sketch: KernelSketch
    stores: Sequence[Store]
    stored_as: Callable[[Tensor], DType]
    target: Target
    bands: Bands | None = None

    def may_overwrite(self, tensor: Tensor) -> bool:
        """Whether the result can share the input's memory: each element is written where it was read."""
        anchor = self.sketch.anchor
        is_plain = isinstance(anchor, Map) and not (anchor.method or self.sketch.accumulations or self.bands)
        if not (is_plain and isinstance(tensor, Input) and len(self.stores) == 1):
            return False
        (store,) = self.stores
        addresses = {load.address for load in loads_in(store.value) if load.tensor is tensor}
        return tensor.dtype.itemsize == store.tensor.dtype.itemsize and addresses <= {store.address}


class Grid(NamedTuple):
    """How a kernel is launched. `variants` counts the ways that its generator could have written it."""

    groups: Size
    group_size: int
    method: str = ""
    variants: int = 1
    registers: int = 0
    """An estimate for each work-item, from generators that can need many."""


@dataclass(frozen=True, eq=False)
class Kernel:
    """A kernel takes a buffer and an offset for each of `tensors`, then each of `sizes`."""

    declarations: Sequence[str]
    body: str
    tensors: Sequence[Tensor]
    sizes: Sequence[Size]
    grid: Grid
    fault: Tensor | None
    """The flag that it raises when an index is out of range."""
    local_bytes: int
    local_declaration: str
    """Declares `shared`, of `local_bytes`, for a kernel that is launched by itself."""
    preamble: str = ""
    """Definitions that the body needs."""

    @cached_property
    def name(self) -> str:
        """Equal kernels have one name, and are compiled once."""
        text = f"{self.declarations}{self.grid.group_size} {self.local_bytes}{self.body}"
        return "k" + hashlib.blake2b(text.encode(), digest_size=10).hexdigest()
