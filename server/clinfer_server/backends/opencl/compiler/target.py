"""The target interface: all that the compiler knows of a device, and the parts that it leaves to one.

A target keeps three things apart: what the device is (`Hardware`), which methods are quicker on it
(`Heuristics`), and what the user asked for (`CompileOptions`). The families of devices are in `targets`.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, ClassVar, Self

from clinfer_server.backends.protocol import CompileOptions

if TYPE_CHECKING:
    from clinfer_server.backends.opencl.compiler.codegen.kernel import Kernel
    from clinfer_server.backends.opencl.compiler.ir.index import Size
    from clinfer_server.backends.opencl.compiler.ir.tensor import Input, Tensor
    from clinfer_server.backends.opencl.compiler.lowering.contraction import Contraction
    from clinfer_server.backends.opencl.compiler.lowering.window_geometry import Slide
    from clinfer_server.backends.opencl.compiler.passes.batch_slicing import Sliced
    from clinfer_server.backends.opencl.compiler.passes.fusion import KernelSketch
    from clinfer_server.backends.opencl.compiler.passes.kernel_spec import KernelSpec
    from clinfer_server.graph import Graph


@dataclass(frozen=True)
class Hardware:
    """What a device is."""

    compute_units: int
    vector_width: int
    """How many floats a work-item's vectors hold."""
    max_group_size: int
    local_memory: int
    """The bytes that a work-group can use in plain OpenCL C."""
    has_float64: bool = False
    has_own_memory: bool = False
    """Whether inputs must cross a bus to reach it."""
    features: frozenset[str] = frozenset()
    """Optional instructions, by the names that its family's target knows."""


@dataclass(frozen=True)
class Heuristics:
    """The choices of the shared operators and generators that differ between families of devices."""

    items_per_unit: int
    """How many independent work-items keep a compute unit busy."""
    splits_serial_loops: bool
    """Whether scans and scatters with too few rows are cut into blocks, at the price of more passes."""
    defers_softmax_scale: bool
    """Whether the division by a row's sum is left to the reader: a matmul then scales its results instead."""
    separable_pooling_gain: int
    """By what factor pooling one axis at a time must cut the work, to pay for its extra kernels."""
    planar_windows: bool
    """Whether a window's vectors may run along the rows of one channel, and not across the channels."""
    least_looped_taps: int
    least_looped_results: int
    """From this size, and so many results for each compute unit, a window is a loop and is not unrolled."""
    window_rows: int
    """How many rows of a window's results one work-item computes, while their inputs are in its cache."""
    tunes_windows: bool
    """Whether a window's tile is worth tuning, since a small layer may gain more from more work-items."""
    interleaves_taps: bool
    """Whether a transposed convolution stores each tap beside its place, so that fusion sees a reshape."""
    wide_tails: bool
    """Whether a loop keeps its widest vectors if they do not divide it, and ends on a tail or an overlap."""
    update_block: int | None = None
    """Cache blocking for scans and scatters: about how many contiguous elements a work-item takes through
    one step before the next. With None, each work-item has a single vector."""


@dataclass(frozen=True)
class Target(ABC):
    hardware: Hardware
    options: CompileOptions = field(default_factory=CompileOptions)
    heuristics: ClassVar[Heuristics]

    @property
    def busy_items(self) -> int:
        """How many independent work-items keep the device busy."""
        return self.hardware.compute_units * self.heuristics.items_per_unit

    @property
    def half_precision(self) -> bool:
        """Whether what matmuls and windows read is stored as float16."""
        return False

    @property
    def max_window_tile(self) -> int:
        """How many neighbouring results of a window reduction a work-item can accumulate in registers."""
        return 8

    def for_network(self, graph: Graph, options: CompileOptions) -> Self:
        return replace(self, options=options)

    # Lowering

    @abstractmethod
    def matmul(self, contraction: Contraction) -> Tensor:
        """The contraction, with its operands in the layout that this target's kernel reads best."""

    @abstractmethod
    def convolution(self, x: Tensor, w: Tensor, window: Sequence[Slide], group: int) -> Tensor:
        """A convolution without its bias, by the method that is quickest here."""

    def transposed_convolution(
        self, x: Tensor, w: Tensor, window: Sequence[Slide], group: int
    ) -> Tensor | None:
        """A transposed convolution without its bias, if this target has a method of its own."""
        return None

    def top_k(self, keys: Tensor, count: Size) -> Tensor | None:
        """The positions of each row's greatest integers, if this target has a method of its own."""
        return None

    @abstractmethod
    def loops_recurrence(self, weights: int, length: Size, batch: Size) -> bool:
        """Whether a recurrent layer with so many recurrent weights is one kernel, and is not unrolled."""

    def recurrent_panel(self, rows: Size) -> Size:
        """How many rows of a looped layer's recurrent weights are packed side by side."""
        return rows

    # Passes

    def rewrite_graph(self, graph: Graph) -> Graph:
        return graph

    def slice_batch(
        self, sketches: list[KernelSketch], inputs: Sequence[Input], outputs: Sequence[Tensor]
    ) -> Sliced | None:
        """For fixed sizes: the first kernels cut along the batch, so that they overlap its upload."""
        return None

    def fuse_tiles(self, specs: list[KernelSpec], outputs: Sequence[Tensor]) -> list[KernelSpec]:
        """For fixed sizes: consecutive kernels merged, so that they run tile by tile."""
        return specs

    # Code generation

    @abstractmethod
    def write(self, spec: KernelSpec, variant: int) -> Kernel:
        """The kernel, by this target's writer, and its own generator for the anchor if it has one."""
