"""The output of code generation: a kernel's source, its arguments and its grid."""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from clinfer_server.backends.opencl.compiler.ir.index import Size, evaluate
from clinfer_server.backends.opencl.compiler.ir.tensor import Constant, Tensor
from clinfer_server.backends.opencl.compiler.passes.kernel_spec import KernelLimits
from clinfer_server.backends.opencl.compiler.target import Hardware

_COOPERATION = re.compile("barrier|sub_group|__asm__")
_ITEMS_TO_FILL_A_UNIT = 64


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
    busy_items: int | None = None
    """How many of a group's work-items have work for the example's sizes, if not all."""


class Pace(NamedTuple):
    """A bound on a kernel's speed, on a device with a job timeout."""

    timeout_seconds: float
    group_rate: float
    """The operations and bytes a second of one group."""
    concurrent_groups: int


class Launching(NamedTuple):
    """What a kernel's program allows, beyond one launch of its whole grid."""

    has_trial: bool = False
    """A launch that does nothing, to learn whether the driver accepts it."""
    any_group_size: bool = False
    """Work-groups of any size that divides the grid's."""
    pace: Pace | None = None
    """Launches of a range of its groups, to stay within a job timeout."""


class KernelText(NamedTuple):
    """A kernel without its IR: what a target needs to put it in a program."""

    name: str
    declarations: Sequence[str]
    body: str
    preamble: str
    local_bytes: int
    local_declaration: str
    group_size: int
    example_groups: int
    registers: int
    slowdown: int
    weight_bytes: Sequence[int]
    """For each of its tensors. Those that are not weights have 0."""
    size_count: int
    launching: Launching

    @property
    def needs(self) -> KernelLimits:
        return KernelLimits(self.group_size, self.local_bytes)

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
    launching: Launching = Launching()  # noqa: RUF009
    variant: int = 0

    def launched_on(self, hardware: Hardware) -> "Kernel":
        is_independent = not (self.local_bytes or _COOPERATION.search(self.preamble + self.body))
        any_group_size = is_independent and hardware.has_kernel_limits and not hardware.needs_group_size
        pace = None
        if timeout := hardware.job_timeout:
            share = min(1, (self.grid.busy_items or self.grid.group_size) / _ITEMS_TO_FILL_A_UNIT)
            pace = Pace(timeout.seconds, timeout.unit_rate * share, hardware.compute_units)
        return replace(self, launching=Launching(hardware.has_kernel_limits, any_group_size, pace))

    @cached_property
    def name(self) -> str:
        """Equal kernels have one name, and are compiled once."""
        text = f"{self.declarations}{self.grid.group_size} {self.local_bytes}{self.body}"
        text += "any group size" * self.launching.any_group_size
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
            evaluate(self.grid.groups),
            self.grid.registers,
            self.grid.slowdown,
            [tensor.nbytes if isinstance(tensor, Constant) else 0 for tensor in self.tensors],
            len(self.sizes),
            self.launching,
        )
