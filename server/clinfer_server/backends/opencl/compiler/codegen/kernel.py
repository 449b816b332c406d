"""The output of code generation: a kernel's source, its arguments and its grid."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from clinfer_server.backends.opencl.compiler.ir.index import Size
from clinfer_server.backends.opencl.compiler.ir.tensor import Tensor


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
