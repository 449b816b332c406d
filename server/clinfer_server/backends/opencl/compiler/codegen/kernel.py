"""The output of code generation: a kernel's source, its arguments and its grid."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from clinfer_server.backends.opencl.compiler.ir.index import Size
from clinfer_server.backends.opencl.compiler.ir.tensor import Constant, Tensor


class Grid(NamedTuple):
    """How a kernel is launched. `variants` counts the ways that its generator could have written it."""

    groups: Size
    group_size: int
    method: str = ""
    variants: int = 1
    registers: int = 0
    """An estimate of the registers for each work-item, from generators that can need many."""
    slowdown: int = 1
    """How many times longer it takes for each byte than a kernel that streams whole vectors."""


class KernelText(NamedTuple):
    """A kernel without its IR: what a target needs to put it in a program."""

    name: str
    declarations: Sequence[str]
    body: str
    preamble: str
    local_bytes: int
    local_declaration: str
    group_size: int
    groups: int | None
    """None if the number is open."""
    registers: int
    slowdown: int
    weight_bytes: Sequence[int]
    """For each of its tensors. Those that are not weights have 0."""
    size_count: int

    @property
    def tensor_count(self) -> int:
        return len(self.weight_bytes)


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

    def as_text(self) -> KernelText:
        return KernelText(
            self.name,
            self.declarations,
            self.body,
            self.preamble,
            self.local_bytes,
            self.local_declaration,
            self.grid.group_size,
            self.grid.groups if isinstance(self.grid.groups, int) else None,
            self.grid.registers,
            self.grid.slowdown,
            [tensor.nbytes if isinstance(tensor, Constant) else 0 for tensor in self.tensors],
            len(self.sizes),
        )
