"""The target interface: all that the compiler knows of a device, and the decisions that it delegates.

A target keeps three things apart: what the device is (`Hardware`), which methods are faster on it
(`Heuristics`), and what the user asked for (`CompileOptions`). Shared code reads these and calls the hooks
of `Target`; it never asks what kind of device it has. The implementations are in `targets`.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, NamedTuple, Self

from clinfer_server.backends.protocol import CompileOptions

if TYPE_CHECKING:
    from clinfer_server.backends.opencl.compiler.codegen.kernel import Kernel
    from clinfer_server.backends.opencl.compiler.ir.index import Size
    from clinfer_server.backends.opencl.compiler.ir.tensor import Input, Tensor
    from clinfer_server.backends.opencl.compiler.lowering.contraction import Contraction
    from clinfer_server.backends.opencl.compiler.lowering.window_geometry import WindowDimension
    from clinfer_server.backends.opencl.compiler.passes.batch_slicing import SlicedSketches
    from clinfer_server.backends.opencl.compiler.passes.fusion import KernelSketch
    from clinfer_server.backends.opencl.compiler.passes.kernel_spec import KernelSpec
    from clinfer_server.graph import Graph


class JobTimeout(NamedTuple):
    """The watchdog of a GPU that drives a display: its driver resets it if one submission runs too long."""

    seconds: float
    unit_rate: float
    """Operations and bytes a second. A compute unit is at least this quick, on any kernel that fills it."""


@dataclass(frozen=True)
class Hardware:
    """A device's limits and capabilities."""

    compute_units: int
    vector_width: int
    """The most floats in one of a work-item's vectors."""
    max_group_size: int
    local_memory: int
    """The bytes of local memory that a work-group can declare in plain OpenCL C."""
    has_float64: bool = False
    has_own_memory: bool = False
    """Whether the device's memory is separate from the host's, so that inputs cross a bus."""
    features: frozenset[str] = frozenset()
    """Optional instructions. Only the target that names them reads them."""
    subgroup_size: int = 32
    """The work-items that usually run in lockstep. A driver may choose otherwise, so this is only a hint."""
    has_local_memory: bool = True
    """Whether local memory is a memory of its own, and not just global memory behind the same cache."""
    has_kernel_limits: bool = False
    """Whether a kernel within the limits above may still not fit, so that each is tried once it is built."""
    needs_group_size: bool = True
    """Whether its compiler budgets registers by a kernel's declared group size. Others allocate them first,
    and then say how large a group may be."""
    job_timeout: JobTimeout | None = None
    has_int64: bool = True
    rounds_division: bool = True
    """Whether a float32 quotient is correctly rounded. OpenCL allows an error of up to 3 ulp."""
    max_buffer_bytes: float = math.inf


@dataclass(frozen=True)
class Heuristics:
    """Settings of the shared operators and generators. They affect speed, and at most the rounding."""

    items_per_unit: int
    """How many independent work-items saturate a compute unit."""
    splits_serial_loops: bool
    """Whether a scan or scatter with few independent rows is parallelised, at the cost of more kernels."""
    defers_softmax_scale: bool
    """Whether softmax leaves the division by a row's sum to its consumer, so a matmul scales its results."""
    separable_pooling_gain: int
    """The factor by which pooling one axis at a time must cut the work, to pay for its extra kernels."""
    allows_planar_windows: bool
    """Whether a window reduction may be vectorised along a channel's rows, and not only across channels."""
    min_looped_window_taps: int
    """The fewest taps for which a window reduction is a loop, since unrolling would spill registers."""
    min_looped_window_results: int
    """The fewest results for each compute unit for which it is a loop. Less work is unrolled regardless."""
    window_rows_per_item: int
    """The most consecutive rows of a window reduction for one work-item, which reuses their cached inputs."""
    tunes_windows: bool
    """Whether a window reduction's tile is tuned, since a small layer may gain more from more work-items."""
    interleaves_taps: bool
    """Whether a transposed convolution puts each tap axis after its spatial axis, to fuse as a reshape."""
    allows_vector_tails: bool
    """Whether a loop may use vectors whose width does not divide it, and end on a tail or an overlap."""
    retiling_ratio: float
    """How many times larger or smaller than their example inputs must be, for general kernels to gain from
    being tiled for them."""
    update_block: int | None
    """Cache blocking for scans and scatters: about how many contiguous elements a work-item takes through
    one step before the next. With None, each work-item has a single vector."""
    registers_per_item: int | None = None
    """How many floats a work-item of a map or a window reduction may hold, if it must be fitted to that.
    A window's rows are then a loop that the driver cannot unroll."""


@dataclass(frozen=True)
class Target(ABC):
    """A device, a network's options, and the hooks for each phase of the compiler.

    A new target sets `heuristics` and implements the abstract methods. The other hooks are optional.
    """

    hardware: Hardware
    options: CompileOptions = field(default_factory=CompileOptions)

    @property
    @abstractmethod
    def heuristics(self) -> Heuristics: ...

    @property
    def items_to_saturate(self) -> int:
        """How many independent work-items saturate the device."""
        return self.hardware.compute_units * self.heuristics.items_per_unit

    @property
    def half_precision(self) -> bool:
        """Whether the operands of matmuls and window reductions are stored as float16."""
        return False

    @property
    def widens_float16(self) -> bool:
        """Whether a model's float16 intermediates are stored as float32, since converting them costs more."""
        return False

    @property
    def max_window_tile(self) -> int:
        """How many neighbouring results of a window reduction a work-item can accumulate in registers."""
        return 8

    @property
    def block_panel_width(self) -> int:
        """How many columns of block weights lie side by side."""
        return 8

    def for_network(self, graph: Graph, options: CompileOptions) -> Self:
        """This target, configured to compile the graph with the user's options."""
        return replace(self, options=options)

    # Lowering

    @abstractmethod
    def lower_matmul(self, contraction: Contraction) -> Tensor:
        """The contraction as IR, with its operands in the layout that this target's matmul kernel reads."""

    @abstractmethod
    def lower_convolution(
        self, x: Tensor, w: Tensor, window: Sequence[WindowDimension], group: int
    ) -> Tensor:
        """A convolution without its bias, by the algorithm that is fastest on this target."""

    def lower_transposed_convolution(
        self, x: Tensor, w: Tensor, window: Sequence[WindowDimension], group: int
    ) -> Tensor | None:
        """A transposed convolution without its bias, or None for the shared matmul and col2im."""
        return None

    def lower_top_k(self, keys: Tensor, count: Size) -> Tensor | None:
        """The indices of each row's `count` greatest integer keys, best first, or None for the default."""
        return None

    @abstractmethod
    def should_loop_recurrence(self, weights: int, length: Size, batch: Size) -> bool:
        """Whether a layer with so many recurrent weights loops over time in one kernel, or is unrolled."""

    def recurrent_panel_rows(self, rows: Size) -> Size:
        """The height of the panels that a looped layer's weights are packed in. It divides `rows`."""
        return rows

    # Passes

    def rewrite_graph(self, graph: Graph) -> Graph:
        """The graph after this target's own rewrites, before it is lowered."""
        return graph

    def slice_batch(
        self, sketches: list[KernelSketch], inputs: Sequence[Input], outputs: Sequence[Tensor]
    ) -> SlicedSketches | None:
        """The first kernels split along the batch to overlap its upload, or None. All sizes are fixed."""
        return None

    def fuse_tiles(self, specs: list[KernelSpec], outputs: Sequence[Tensor]) -> list[KernelSpec]:
        """The specs after tile fusion, which runs consecutive kernels tile by tile. All sizes are fixed."""
        return specs

    # Code generation

    @abstractmethod
    def write_kernel(self, spec: KernelSpec, variant: int) -> Kernel:
        """The spec's OpenCL C. Variant 0 is the default, and the kernel's grid says how many there are."""
