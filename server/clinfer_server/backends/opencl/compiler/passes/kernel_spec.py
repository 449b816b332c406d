"""The input of code generation: a kernel's sketch, its stores, and its members if it is tile-fused."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from clinfer.tensor_info import DType
from clinfer_server.backends.opencl.compiler.ir.expr import Expr, loads_in
from clinfer_server.backends.opencl.compiler.ir.index import Shape, Size, Variable
from clinfer_server.backends.opencl.compiler.ir.tensor import Input, Map, Tensor
from clinfer_server.backends.opencl.compiler.passes.fusion import KernelSketch
from clinfer_server.backends.opencl.compiler.target import Target


class Store(NamedTuple):
    """A kernel's write of `value` to the element of `tensor` at the index `place`."""

    tensor: Tensor
    place: Shape
    value: Expr

    @property
    def address(self) -> Size:
        return self.tensor.address(self.place)


class PrivateTile(Tensor):
    """One tile of an intermediate tensor, in a work-item's private memory."""


class TileFusion(NamedTuple):
    """Consecutive kernels as members of one: a work-item runs them all, in order, for each tile."""

    tile: Variable
    members: Sequence["KernelSpec"]
    scratch: Sequence[PrivateTile]


class KernelLimits(NamedTuple):
    """The most that one kernel's work-group may use."""

    group_size: int
    local_memory: int
    """In bytes. A kernel that may use none has no barrier either."""


@dataclass(frozen=True)
class KernelSpec:
    """A sketch, which of its tensors go to memory, and the type that each tensor is stored as."""

    sketch: KernelSketch
    stores: Sequence[Store]
    stored_as: Callable[[Tensor], DType]
    target: Target
    tile_fusion: TileFusion | None = None
    is_tile_fused: bool = False
    """Whether it is a member of a tile-fused kernel, so that a single work-item runs all its loops."""

    @property
    def node_name(self) -> str:
        """The first node that it computes. A copy of an input has none."""
        return next((tensor.node.name for tensor in self.sketch.values if tensor.node), "")

    @property
    def limits(self) -> KernelLimits:
        hardware = self.target.hardware
        return KernelLimits(hardware.max_group_size, hardware.local_memory)

    def within(self, limits: KernelLimits) -> "KernelSpec":
        """This spec for a device with no more than those limits, which is how its generator learns them."""
        group_size, local_memory = map(min, self.limits, limits)
        hardware = replace(self.target.hardware, max_group_size=group_size, local_memory=local_memory)
        return replace(self, target=replace(self.target, hardware=hardware))

    def may_overwrite(self, tensor: Tensor) -> bool:
        """Whether the result can share the input's memory: each element is written where it was read."""
        anchor = self.sketch.anchor
        is_plain = isinstance(anchor, Map) and not (
            anchor.is_anchor or self.sketch.accumulations or self.tile_fusion
        )
        if not (is_plain and isinstance(tensor, Input) and len(self.stores) == 1):
            return False
        (store,) = self.stores
        addresses = {load.address for load in loads_in(store.value) if load.tensor is tensor}
        return tensor.dtype.itemsize == store.tensor.dtype.itemsize and addresses <= {store.address}
