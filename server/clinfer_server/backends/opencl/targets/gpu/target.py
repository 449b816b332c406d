"""The GPU target: portable as it stands, and the base of those with matrix instructions.

To add a GPU that has such instructions, subclass `InnerTile` to emit them and `Tiling` to say which shapes
they take and what those cost. Name the pair in a subclass's `matrix_tiles`, and give that a row in
`targets.choice`, with known-answer tests that use the instructions.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar, Self

from clinfer.tensor_info import DType
from clinfer_server.backends.opencl.compiler.codegen.kernel import Grid, Kernel, KernelText
from clinfer_server.backends.opencl.compiler.codegen.table import Generators, write_body
from clinfer_server.backends.opencl.compiler.costs import Rates
from clinfer_server.backends.opencl.compiler.ir import expr as ex
from clinfer_server.backends.opencl.compiler.ir.index import Size
from clinfer_server.backends.opencl.compiler.ir.recurrence import Recurrence
from clinfer_server.backends.opencl.compiler.ir.suppression import Suppression
from clinfer_server.backends.opencl.compiler.ir.tensor import Input, Matmul, Reduce, Tensor
from clinfer_server.backends.opencl.compiler.ir.verified import VerifiedMap
from clinfer_server.backends.opencl.compiler.lowering import winograd
from clinfer_server.backends.opencl.compiler.lowering.attention import Attention, as_attention
from clinfer_server.backends.opencl.compiler.lowering.contraction import Contraction
from clinfer_server.backends.opencl.compiler.lowering.packing import can_pack, pack
from clinfer_server.backends.opencl.compiler.lowering.window_geometry import WindowDimension
from clinfer_server.backends.opencl.compiler.lowering.winograd import InputTransform
from clinfer_server.backends.opencl.compiler.passes.batch_slicing import SlicedSketches, slice_for_overlap
from clinfer_server.backends.opencl.compiler.passes.fusion import KernelSketch
from clinfer_server.backends.opencl.compiler.passes.kernel_spec import KernelSpec
from clinfer_server.backends.opencl.compiler.target import Heuristics
from clinfer_server.backends.opencl.compiler.template import PlanStep, Template
from clinfer_server.backends.opencl.device.device_context import DeviceContext
from clinfer_server.backends.opencl.launch.launcher import Built, LauncherFactory
from clinfer_server.backends.opencl.launch.overlap import OverlappedLauncher, steps_by_slice
from clinfer_server.backends.opencl.launch.separate import build_separately
from clinfer_server.backends.opencl.targets.base import DeviceTarget
from clinfer_server.backends.opencl.targets.gpu import family_methods
from clinfer_server.backends.opencl.targets.gpu.attention import write_attention
from clinfer_server.backends.opencl.targets.gpu.attention_tilings import MAX_HEAD_SIZE, gains
from clinfer_server.backends.opencl.targets.gpu.convolution import lower_convolution
from clinfer_server.backends.opencl.targets.gpu.costs import GpuCosts
from clinfer_server.backends.opencl.targets.gpu.family_methods import Methods
from clinfer_server.backends.opencl.targets.gpu.features import FLOAT16
from clinfer_server.backends.opencl.targets.gpu.inner_tile import InnerTile
from clinfer_server.backends.opencl.targets.gpu.matmul import (
    MatmulKernels,
    write_local_matmul,
    write_register_matmul,
    write_tiled_matmul,
)
from clinfer_server.backends.opencl.targets.gpu.matrix_vector import is_matrix_vector, write_matrix_vector
from clinfer_server.backends.opencl.targets.gpu.multistage import MultistageMatmul
from clinfer_server.backends.opencl.targets.gpu.packed_dots import lower_packed_matmul
from clinfer_server.backends.opencl.targets.gpu.recurrence import MAX_LOOPED_WEIGHTS, write_gpu_recurrence
from clinfer_server.backends.opencl.targets.gpu.register_tilings import panel_width
from clinfer_server.backends.opencl.targets.gpu.row_reduction import write_gpu_row_reduction
from clinfer_server.backends.opencl.targets.gpu.suppression import write_gpu_suppression
from clinfer_server.backends.opencl.targets.gpu.tile_families import (
    ANY_DEVICE,
    PORTABLE,
    LocalTiles,
    RegisterTiles,
    TileFamily,
)
from clinfer_server.backends.opencl.targets.gpu.tilings import Tiling, TilingLimits
from clinfer_server.backends.opencl.targets.gpu.winograd import write_input_transform, write_output_transform
from clinfer_server.backends.opencl.targets.gpu.writer import GpuWriter
from clinfer_server.backends.protocol import CompileOptions, Progress
from clinfer_server.graph import Graph


@dataclass(frozen=True, kw_only=True)
class GpuTarget(DeviceTarget):
    costs: GpuCosts
    tile_families: tuple[TileFamily, ...] = PORTABLE
    """Those worth timing on this kind of GPU, the likeliest first."""
    tile_family: str = ""
    """The name of the one to use, if not the first."""
    methods: Methods = family_methods.PORTABLE
    weight_budget: int = 0
    """By how many elements Winograd's method may grow one layer's weights."""

    matrix_tiles: ClassVar[Mapping[type[Tiling], type[InnerTile]]] = {}
    """The inner tiles with matrix instructions, by the kind of tiling that each takes."""

    @property
    def heuristics(self) -> Heuristics:
        return self.methods.heuristics

    @property
    def half_precision(self) -> bool:
        return self.options.precision == "fp16"

    def _multiplies_in_half(self, matmul: Matmul) -> bool:
        """Not quantised activations: their float32 sums are exact, and the next rounding magnifies errors."""
        is_allowed = (
            self.half_precision and self.options.half_arithmetic and FLOAT16 in self.hardware.features
        )
        is_quantised = all(load.dtype.kind != "f" for load in ex.loads_in(matmul.a))
        return is_allowed and matmul.dtype == ex.FLOAT32 and not is_quantised

    @property
    def rates(self) -> Rates:
        return self.costs.float16 if self.half_precision else self.costs.float32

    @property
    def limits(self) -> TilingLimits:
        hardware = self.hardware
        return TilingLimits(
            hardware.compute_units, hardware.max_group_size, hardware.local_memory, self.costs
        )

    @property
    def usable_tile_families(self) -> tuple[TileFamily, ...]:
        """What `tile_family` can choose from. Matrix instructions leave no choice."""
        if self.matrix_tiles:
            return ()
        return tuple(family for family in self.tile_families if family.features <= self.hardware.features)

    @property
    def _family(self) -> TileFamily:
        families = self.usable_tile_families or PORTABLE
        return next((family for family in families if family.name == self.tile_family), families[0])

    def for_network(self, graph: Graph, options: CompileOptions) -> Self:
        budget = winograd.weight_budget(graph) if self.methods.allows_winograd else 0
        return replace(self, options=options, weight_budget=budget)

    def lower_matmul(self, contraction: Contraction) -> Tensor:
        contraction = contraction.unscaled()
        if packed := lower_packed_matmul(contraction, self):
            return packed
        steps, columns, b = contraction.steps, contraction.columns, contraction.b
        if can_pack(b):
            panel = panel_width(columns) if isinstance(self._family, RegisterTiles) else 1
            b = pack(b, contraction.batch, columns, steps, panel, ex.FLOAT16 if self.half_precision else None)
        matmul = Matmul(contraction.axes, steps, columns, contraction.a, b, method=contraction.method)
        if self.options.flash_attention and isinstance(fused := self._fuse_matmuls(matmul), Attention):
            return contraction.result(fused, fused.finish)
        return contraction.result(matmul)

    def _fuse_matmuls(self, matmul: Matmul) -> Matmul:
        """The matmul, or one that also computes an earlier matmul, as flash attention does."""
        queries = self.methods.attention_queries
        attention = as_attention(matmul, MAX_HEAD_SIZE) if queries and self.options.fusion else None
        is_quicker = attention and gains(attention, queries, self, self.costs.float32, self.rates)
        return attention if attention and is_quicker else matmul

    def lower_convolution(
        self, x: Tensor, w: Tensor, window: Sequence[WindowDimension], group: int
    ) -> Tensor:
        return lower_convolution(x, w, window, group, self, self.rates, self.weight_budget)

    def should_loop_recurrence(self, weights: int, length: Size, batch: Size) -> bool:
        return weights <= MAX_LOOPED_WEIGHTS

    def slice_batch(
        self, sketches: list[KernelSketch], inputs: Sequence[Input], outputs: Sequence[Tensor]
    ) -> SlicedSketches | None:
        can_overlap = self.hardware.has_own_memory and self.options.overlapped_upload
        return slice_for_overlap(sketches, inputs, outputs, self.rates) if can_overlap else None

    def write_kernel(self, spec: KernelSpec, variant: int) -> Kernel:
        writer = GpuWriter(spec)
        return writer.finish(write_body(writer, variant, self._generators))

    @property
    def _generators(self) -> Generators[GpuWriter]:
        return {
            Attention: partial(write_attention, queries=self.methods.attention_queries),
            InputTransform: write_input_transform,
            Matmul: self._write_matmul,
            Recurrence: write_gpu_recurrence,
            Reduce: write_gpu_row_reduction,
            Suppression: write_gpu_suppression,
            VerifiedMap: write_output_transform,
        }

    def _write_matmul(self, writer: GpuWriter, variant: int) -> Grid:
        """Unless it has few rows: with matrix instructions if they take it, or as the tile family says."""
        matmul, family, limits = writer.spec.sketch.anchor, self._family, self.limits
        assert isinstance(matmul, Matmul)
        if is_matrix_vector(matmul, self):
            return write_matrix_vector(writer, variant)
        grid = None
        if matmul.dtype == ex.FLOAT32:
            staged_type = ex.FLOAT16 if self.half_precision else ex.FLOAT32
            kernels = self._matmul_kernels(writer, staged_type)
            grid = write_tiled_matmul(writer, variant, kernels, staged_type, limits)
        operand_type = ex.FLOAT16 if self._multiplies_in_half(matmul) else matmul.dtype
        if not grid and isinstance(family, LocalTiles) and not matmul.dot:
            grid = write_local_matmul(writer, variant, family, operand_type, limits)
        families = (family, *self.usable_tile_families, ANY_DEVICE)
        family = next(each for each in families if isinstance(each, RegisterTiles))
        return grid or write_register_matmul(writer, variant, family, operand_type, limits)

    def _matmul_kernels(self, writer: GpuWriter, staged_type: DType) -> MatmulKernels:
        return {kind: partial(MultistageMatmul, inner_tile=tile) for kind, tile in self.matrix_tiles.items()}

    def build(
        self,
        context: DeviceContext,
        template: Template,
        kernels: Sequence[KernelText],
        buffer_count: int,
        progress: Progress | None,
        *,
        for_timing: bool,
    ) -> Built:
        *first, last = steps_by_slice(template.slicing)
        launchers = [
            self._build_separately(context, kernels[each], template.steps[each], progress) for each in first
        ]
        persistent = (
            None
            if for_timing
            else self._build_persistent(context, template, kernels, last, buffer_count, progress)
        )
        launchers.append(
            persistent or self._build_separately(context, kernels[last], template.steps[last], progress)
        )
        return Built(
            context,
            partial(OverlappedLauncher, template.slicing, launchers) if template.slicing else launchers[0],
        )

    def _build_separately(
        self,
        context: DeviceContext,
        kernels: Sequence[KernelText],
        steps: Sequence[PlanStep],
        progress: Progress | None,
    ) -> LauncherFactory:
        return build_separately(context, kernels, steps, progress)

    def _build_persistent(
        self,
        context: DeviceContext,
        template: Template,
        kernels: Sequence[KernelText],
        steps: slice,
        buffer_count: int,
        progress: Progress | None,
    ) -> LauncherFactory | None:
        """Those steps with fewer launches, if the target has a persistent kernel and they gain by it."""
        return None
