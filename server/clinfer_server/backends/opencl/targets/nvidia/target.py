"""NVIDIA's targets: one for `mma.sync`, and one that adds Hopper's instructions and persistent kernel."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

from clinfer.tensor_info import DType
from clinfer_server.backends.opencl.compiler.codegen.kernel import Kernel, KernelText
from clinfer_server.backends.opencl.compiler.codegen.table import Generators, write_body
from clinfer_server.backends.opencl.compiler.ir import expr as ex
from clinfer_server.backends.opencl.compiler.ir.tensor import Matmul
from clinfer_server.backends.opencl.compiler.lowering.attention import Attention, as_attention
from clinfer_server.backends.opencl.compiler.passes.kernel_spec import KernelSpec
from clinfer_server.backends.opencl.compiler.template import PlanStep, Template
from clinfer_server.backends.opencl.device.device_context import DeviceContext
from clinfer_server.backends.opencl.launch.launcher import LauncherFactory
from clinfer_server.backends.opencl.launch.separate import build_separately
from clinfer_server.backends.opencl.targets.gpu.matmul import MatmulKernels
from clinfer_server.backends.opencl.targets.gpu.multistage import MultistageMatmul
from clinfer_server.backends.opencl.targets.gpu.target import GpuTarget
from clinfer_server.backends.opencl.targets.gpu.tilings import TilingLimits
from clinfer_server.backends.opencl.targets.gpu.writer import GpuWriter
from clinfer_server.backends.opencl.targets.nvidia import hopper
from clinfer_server.backends.opencl.targets.nvidia.attention import write_attention
from clinfer_server.backends.opencl.targets.nvidia.inner_tiles import MmaTile, WgmmaTile
from clinfer_server.backends.opencl.targets.nvidia.persistent import build_hopper_persistent, is_launch_bound
from clinfer_server.backends.opencl.targets.nvidia.tf32 import Tf32Matmul
from clinfer_server.backends.opencl.targets.nvidia.tilings import (
    MmaTiling,
    WarpSpecialisedTiling,
    WgmmaTiling,
)
from clinfer_server.backends.opencl.targets.nvidia.warp_specialised import (
    WarpSpecialisedMatmul,
    can_specialise,
)
from clinfer_server.backends.opencl.targets.nvidia.writer import HopperWriter, NvidiaWriter
from clinfer_server.backends.protocol import Progress


@dataclass(frozen=True, kw_only=True)
class MmaTarget(GpuTarget):
    matrix_tiles: ClassVar = {MmaTiling: MmaTile}
    _writer: ClassVar[type[NvidiaWriter]] = NvidiaWriter
    _has_wgmma: ClassVar[bool] = False
    _max_head_size: ClassVar[int] = 64
    """For flash attention, whose tiles must fit the local memory."""

    def _fuse_matmuls(self, matmul: Matmul) -> Matmul:
        return as_attention(matmul, self._max_head_size) or matmul

    def write_kernel(self, spec: KernelSpec, variant: int) -> Kernel:
        writer = self._writer(spec)
        attention = partial(write_attention, limits=self.limits, has_wgmma=self._has_wgmma)
        generators: Generators[NvidiaWriter] = {**self._generators, Attention: attention}
        return writer.finish(write_body(writer, variant, generators))

    def _matmul_kernels(self, writer: GpuWriter, staged_type: DType) -> MatmulKernels:
        kernel = MultistageMatmul if staged_type == ex.FLOAT16 else Tf32Matmul
        return {kind: partial(kernel, inner_tile=tile) for kind, tile in self.matrix_tiles.items()}


@dataclass(frozen=True, kw_only=True)
class HopperTarget(MmaTarget):
    matrix_tiles: ClassVar = {MmaTiling: MmaTile, WgmmaTiling: WgmmaTile}
    _writer = HopperWriter
    _has_wgmma = True
    _max_head_size = 128

    @property
    def limits(self) -> TilingLimits:
        return super().limits._replace(local_memory=hopper.LOCAL_MEMORY)

    def _matmul_kernels(self, writer: GpuWriter, staged_type: DType) -> MatmulKernels:
        kernels = super()._matmul_kernels(writer, staged_type)
        if can_specialise(writer, staged_type):
            return {**kernels, WarpSpecialisedTiling: WarpSpecialisedMatmul}
        return kernels

    def _build_separately(
        self,
        context: DeviceContext,
        kernels: Sequence[KernelText],
        steps: Sequence[PlanStep],
        progress: Progress | None,
    ) -> LauncherFactory:
        return build_separately(context, kernels, steps, progress, hopper.edit_ptx)

    def _build_persistent(
        self,
        context: DeviceContext,
        template: Template,
        kernels: Sequence[KernelText],
        steps: slice,
        buffer_count: int,
        progress: Progress | None,
    ) -> LauncherFactory | None:
        if not (
            self.options.persistent_kernels and is_launch_bound(template.example_work[steps], self.rates)
        ):
            return None
        return build_hopper_persistent(context, kernels[steps], template.steps[steps], buffer_count, progress)
