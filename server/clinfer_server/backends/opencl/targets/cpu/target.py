"""The CPU target."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from clinfer_server.backends.opencl.compiler.codegen.kernel import Grid, Kernel, KernelText
from clinfer_server.backends.opencl.compiler.codegen.table import Generators, write_body
from clinfer_server.backends.opencl.compiler.ir.index import Size
from clinfer_server.backends.opencl.compiler.ir.recurrence import Recurrence
from clinfer_server.backends.opencl.compiler.ir.suppression import Suppression
from clinfer_server.backends.opencl.compiler.ir.tensor import Map, Matmul, Reduce, Tensor
from clinfer_server.backends.opencl.compiler.ir.verified import VerifiedMap
from clinfer_server.backends.opencl.compiler.lowering import winograd
from clinfer_server.backends.opencl.compiler.lowering.attention import Attention
from clinfer_server.backends.opencl.compiler.lowering.contraction import Contraction
from clinfer_server.backends.opencl.compiler.lowering.packed_dot import BFLOAT16, PackedDots
from clinfer_server.backends.opencl.compiler.lowering.window_geometry import WindowDimension
from clinfer_server.backends.opencl.compiler.passes.kernel_spec import KernelSpec, TileFusion
from clinfer_server.backends.opencl.compiler.target import Heuristics
from clinfer_server.backends.opencl.compiler.template import Template
from clinfer_server.backends.opencl.device.device_context import DeviceContext
from clinfer_server.backends.opencl.launch.launcher import Built
from clinfer_server.backends.opencl.launch.separate import build_separately
from clinfer_server.backends.opencl.targets.base import DeviceTarget
from clinfer_server.backends.opencl.targets.cpu import tile_fusion
from clinfer_server.backends.opencl.targets.cpu.attention import write_cpu_attention
from clinfer_server.backends.opencl.targets.cpu.block_lowering import BlockMatmul, Int8BlockMatmul
from clinfer_server.backends.opencl.targets.cpu.block_matmul import (
    write_block_matmul,
    write_int8_block_matmul,
)
from clinfer_server.backends.opencl.targets.cpu.convolution import lower_convolution
from clinfer_server.backends.opencl.targets.cpu.features import dot_instructions
from clinfer_server.backends.opencl.targets.cpu.matmul import write_cpu_matmul
from clinfer_server.backends.opencl.targets.cpu.matmul_lowering import lower_matmul
from clinfer_server.backends.opencl.targets.cpu.persistent import (
    build_cpu_persistent,
    has_few_buffers,
    is_quicker_inline,
)
from clinfer_server.backends.opencl.targets.cpu.recurrence import (
    ACCUMULATORS,
    should_loop,
    write_cpu_recurrence,
)
from clinfer_server.backends.opencl.targets.cpu.row_pruning import pick_rows_early
from clinfer_server.backends.opencl.targets.cpu.row_reduction import write_cpu_row_reduction
from clinfer_server.backends.opencl.targets.cpu.suppression import write_cpu_suppression
from clinfer_server.backends.opencl.targets.cpu.top_k import TopK, top_positions, write_top_k
from clinfer_server.backends.opencl.targets.cpu.transposed_convolution import lower_transposed
from clinfer_server.backends.opencl.targets.cpu.transposes import write_cpu_map
from clinfer_server.backends.opencl.targets.cpu.verified import write_verified
from clinfer_server.backends.opencl.targets.cpu.writer import CpuWriter
from clinfer_server.backends.protocol import CompileOptions, Progress
from clinfer_server.graph import Graph

LEAST_BFLOAT16_WEIGHTS = 1 << 23
"""bfloat16 has 8 bits. That moves large networks' outputs by under 1%, but compact ones' by several."""

_GENERATORS: Generators[CpuWriter] = {
    Attention: write_cpu_attention,
    BlockMatmul: write_block_matmul,
    Int8BlockMatmul: write_int8_block_matmul,
    Map: write_cpu_map,
    Matmul: write_cpu_matmul,
    Recurrence: write_cpu_recurrence,
    Reduce: write_cpu_row_reduction,
    Suppression: write_cpu_suppression,
    TopK: write_top_k,
    VerifiedMap: write_verified,
}


@dataclass(frozen=True)
class CpuTarget(DeviceTarget):
    is_large: bool = False
    """Whether the network has enough weights to bear bfloat16."""
    weight_budget: int = 0
    """By how many elements Winograd's method may grow one layer's weights."""

    heuristics = Heuristics(
        items_per_unit=1,
        splits_serial_loops=False,
        defers_softmax_scale=True,
        separable_pooling_gain=2,
        allows_planar_windows=True,
        min_looped_window_taps=0,
        min_looped_window_results=0,
        window_rows_per_item=8,
        tunes_windows=False,
        interleaves_taps=True,
        allows_vector_tails=True,
        retiling_ratio=math.inf,
        update_block=1024,
    )

    @property
    def dots(self) -> PackedDots:
        dots = dot_instructions(self.hardware.features) if self.options.packed_dots else {}
        is_reduced = self.options.precision == "fp16"
        return PackedDots(
            [dot for dot in dots if dot.is_int8], BFLOAT16 in dots and is_reduced and self.is_large
        )

    @property
    def widens_float16(self) -> bool:
        return True

    @property
    def max_window_tile(self) -> int:
        """AVX2 has 16 vector registers, where AVX-512 and NEON have 32."""
        return 6 if self.hardware.vector_width == 8 else 8

    @property
    def block_panel_width(self) -> int:
        return 2 * self.hardware.vector_width

    def for_network(self, graph: Graph, options: CompileOptions) -> Self:
        is_large = sum(array.size for array in graph.constants.values()) >= LEAST_BFLOAT16_WEIGHTS
        return replace(self, options=options, is_large=is_large, weight_budget=winograd.weight_budget(graph))

    def lower_matmul(self, contraction: Contraction) -> Tensor:
        return lower_matmul(contraction, self, self.dots)

    def lower_convolution(
        self, x: Tensor, w: Tensor, window: Sequence[WindowDimension], group: int
    ) -> Tensor:
        return lower_convolution(x, w, window, group, self, self.dots, self.weight_budget)

    def lower_transposed_convolution(
        self, x: Tensor, w: Tensor, window: Sequence[WindowDimension], group: int
    ) -> Tensor | None:
        return lower_transposed(x, w, window, group, self)

    def lower_top_k(self, keys: Tensor, count: Size) -> Tensor:
        return top_positions(keys, count)

    def should_loop_recurrence(self, weights: int, length: Size, batch: Size) -> bool:
        return should_loop(weights, length, batch, self.hardware.compute_units)

    def recurrent_panel_rows(self, rows: Size) -> Size:
        panel = ACCUMULATORS * self.hardware.vector_width
        return panel if rows % panel == 0 else rows

    def rewrite_graph(self, graph: Graph) -> Graph:
        return pick_rows_early(graph) if self.options.fusion else graph

    def fuse_tiles(self, specs: list[KernelSpec], outputs: Sequence[Tensor]) -> list[KernelSpec]:
        return tile_fusion.fuse(specs, outputs) if self.options.tile_fusion else specs

    def write_kernel(self, spec: KernelSpec, variant: int) -> Kernel:
        writer = CpuWriter(spec)
        grid = (
            _write_fused(writer, spec.tile_fusion)
            if spec.tile_fusion
            else write_body(writer, variant, _GENERATORS)
        )
        return writer.finish(grid)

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
        is_wanted = self.options.persistent_kernels and context.device.kind == "cpu"
        if not (is_wanted and has_few_buffers(kernels, buffer_count)):
            return Built(context, build_separately(context, kernels, template.steps, progress))
        is_inline = template.is_fixed and is_quicker_inline(kernels, template.lay_out({}).workloads)
        context = (is_inline and context.inline) or context
        return Built(context, build_cpu_persistent(context, kernels, buffer_count, progress))


def _write_fused(writer: CpuWriter, fusion: TileFusion) -> Grid:
    """A work-group runs every member for one tile."""
    writer.define(fusion.tile, "group")
    for tensor in fusion.scratch:
        writer.declare(tensor)
    methods = []
    for writer.spec in fusion.members:
        with writer.block():
            methods.append(write_body(writer, 0, _GENERATORS).method)
            writer.line("FREE_REGISTERS();")
    methods = [method.removesuffix(" input").removesuffix(" output") for method in methods if method]
    return Grid(fusion.tile.extent, 1, " + ".join(dict.fromkeys(methods)))
