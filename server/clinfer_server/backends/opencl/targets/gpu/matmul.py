"""Choosing a GPU's matmul kernel: the tiling that the cost model ranks first, or a tuned one."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeAlias

from clinfer.tensor_info import DType
from clinfer_server.backends.opencl.compiler.codegen.kernel import Grid
from clinfer_server.backends.opencl.compiler.codegen.matmul import MatmulKernel
from clinfer_server.backends.opencl.compiler.ir import expr as ex
from clinfer_server.backends.opencl.compiler.ir import index as ix
from clinfer_server.backends.opencl.targets.gpu.inner_tile import PortableTile
from clinfer_server.backends.opencl.targets.gpu.multistage import MultistageMatmul
from clinfer_server.backends.opencl.targets.gpu.tiled_matmul import TiledMatmul
from clinfer_server.backends.opencl.targets.gpu.tilings import (
    MatmulProblem,
    SearchSpace,
    Tiling,
    TilingLimits,
    ranked,
)
from clinfer_server.backends.opencl.targets.gpu.writer import GpuWriter

MatmulKernels: TypeAlias = Mapping[type[Tiling], Callable[[GpuWriter, Any, DType], TiledMatmul]]
"""For each kind of tiling, the kernel that runs it."""

_PORTABLE: MatmulKernels = {Tiling: partial(MultistageMatmul, inner_tile=PortableTile)}


def write_matmul(
    writer: GpuWriter, variant: int, kernels: MatmulKernels, staged_type: DType, limits: TilingLimits
) -> Grid:
    """`kernels` use matrix instructions on `staged_type`. The portable kernel takes what they cannot."""
    kernel = MatmulKernel(writer)
    tilings = _tilings(kernel, kernels, staged_type, limits) if kernel.matmul.dtype == ex.FLOAT32 else []
    if not tilings:
        kernels, staged_type = _PORTABLE, kernel.matmul.dtype
        tilings = _tilings(kernel, kernels, staged_type, limits)
    tiling = tilings[variant % len(tilings)]
    grid = kernels[type(tiling)](writer, tiling, staged_type).write()
    return grid._replace(
        method=f"{kernel.matmul.method}, {tiling.label(staged_type.itemsize)}, {tiling}",
        variants=len(tilings),
        registers=tiling.registers(staged_type.itemsize),
    )


def _tilings(
    kernel: MatmulKernel, kernels: MatmulKernels, staged_type: DType, limits: TilingLimits
) -> list[Tiling]:
    """The best first. One stage holds all of K, so it will not do if K is open."""
    batches, rows, columns, k = map(ix.evaluate, (kernel.batches, kernel.rows, kernel.columns, kernel.k))
    is_open = not isinstance(kernel.rows, int)
    problem = MatmulProblem(batches, rows, columns, k, staged_type.itemsize, _epilogue_cost(kernel), is_open)
    tilings = ranked(SearchSpace(tuple(kernels), limits), problem)
    return [tiling for tiling in tilings if tiling.stages > 1 or isinstance(kernel.k, int)]


def _epilogue_cost(kernel: MatmulKernel) -> int:
    """Operations per result. A division, a transcendental function or a full-sized operand adds eight."""
    parts = list(ex.walk(*(store.value for store in kernel.writer.spec.stores)))
    slow = sum(
        part.op in ("div", "erf", "exp", "tanh")
        or (part.op == "load" and part.args[0].size == kernel.matmul.size)
        for part in parts
    )
    return sum(part.op != "literal" for part in parts) + 8 * slow
