"""Choosing a GPU's matmul kernel: the tiling that the cost model ranks first, or a tuned one."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

from clinfer.tensor_info import DType
from clinfer_server.backends.opencl.compiler.codegen.kernel import Grid
from clinfer_server.backends.opencl.compiler.codegen.matmul import MatmulKernel
from clinfer_server.backends.opencl.compiler.ir import expr as ex
from clinfer_server.backends.opencl.compiler.ir import index as ix
from clinfer_server.backends.opencl.targets.gpu.half_multistage import HalfMultistageMatmul, HalfTiling
from clinfer_server.backends.opencl.targets.gpu.half_register_matmul import HalfRegisterMatmul
from clinfer_server.backends.opencl.targets.gpu.inner_tile import PortableTile
from clinfer_server.backends.opencl.targets.gpu.multistage import MultistageMatmul
from clinfer_server.backends.opencl.targets.gpu.operand import operands_of
from clinfer_server.backends.opencl.targets.gpu.packed_register_matmul import PackedRegisterMatmul
from clinfer_server.backends.opencl.targets.gpu.register_matmul import RegisterMatmul
from clinfer_server.backends.opencl.targets.gpu.register_tilings import (
    RegisterProblem,
    largest_divisor,
    ranked_register_tilings,
)
from clinfer_server.backends.opencl.targets.gpu.tile_families import LocalTiles, RegisterTiles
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


def write_tiled_matmul(
    writer: GpuWriter, variant: int, kernels: MatmulKernels, staged_type: DType, limits: TilingLimits
) -> Grid | None:
    """One of the kernels that stage their operands in local memory; None if no tiling of theirs fits."""
    kernel = MatmulKernel(writer)
    tilings = ranked(SearchSpace(tuple(kernels), limits), _problem(kernel, staged_type))
    # One stage holds all of K, so it will not do if K is open.
    tilings = [tiling for tiling in tilings if tiling.stages > 1 or isinstance(kernel.k, int)]
    if not tilings:
        return None
    tiling = tilings[variant % len(tilings)]
    grid = kernels[type(tiling)](writer, tiling, staged_type).write()
    return grid._replace(
        method=f"{kernel.matmul.method}, {tiling.label(staged_type.itemsize)}, {tiling}",
        variants=len(tilings),
        registers=tiling.registers(staged_type.itemsize),
    )


def write_local_matmul(
    writer: GpuWriter, variant: int, family: LocalTiles, operand_type: DType, limits: TilingLimits
) -> Grid | None:
    """The multistage kernel with plain multiply-adds, if one fits."""
    limits = family.within(limits)
    kernels: MatmulKernels
    if operand_type == ex.FLOAT16:
        kernels = {HalfTiling: partial(HalfMultistageMatmul, local_memory=limits.local_memory)}
    else:
        kernels = {
            Tiling: partial(MultistageMatmul, inner_tile=PortableTile, local_memory=limits.local_memory)
        }
    return write_tiled_matmul(writer, variant, kernels, operand_type, limits)


def write_register_matmul(
    writer: GpuWriter,
    variant: int,
    family: RegisterTiles,
    operand_type: DType,
    limits: TilingLimits,
) -> Grid:
    """The register-tiled kernel, which fits any limits."""
    kernel = MatmulKernel(writer)
    left, right = operands_of(matmul := kernel.matmul, operand_type == ex.FLOAT16)
    if matmul.dot:
        left = replace(left, expr=writer.as_int32(left.expr))
    tensors = len(writer.spec.sketch.inputs) + len(writer.spec.stores)
    problem = RegisterProblem(
        _problem(kernel, operand_type),
        ix.evaluate(left.inner_k.extent),
        largest_divisor(left.inner_k.extent),
        left.layout,
        right.layout,
        tensors,
        matmul.b_zero != 0,
    )
    tilings = ranked_register_tilings(family, limits, problem)
    tiling = tilings[variant % len(tilings)]
    kind = PackedRegisterMatmul if matmul.dot else HalfRegisterMatmul if tiling.is_half else RegisterMatmul
    grid = kind(writer, tiling, left, right).write()
    return grid._replace(
        method=f"{matmul.method}, register tiles, {tiling}",
        variants=len(tilings),
        registers=tiling.registers(problem),
    )


def _problem(kernel: MatmulKernel, operand_type: DType) -> MatmulProblem:
    batches, rows, columns, k = map(ix.evaluate, (kernel.batches, kernel.rows, kernel.columns, kernel.k))
    is_open = not isinstance(kernel.rows, int)
    return MatmulProblem(batches, rows, columns, k, operand_type.itemsize, _epilogue_cost(kernel), is_open)


def _epilogue_cost(kernel: MatmulKernel) -> int:
    """Operations per result. A division, a transcendental function or a full-sized operand adds eight."""
    parts = list(ex.walk(*(store.value for store in kernel.writer.spec.stores)))
    slow = sum(
        part.op in ("div", "erf", "exp", "tanh")
        or (part.op == "load" and part.args[0].size == kernel.matmul.size)
        for part in parts
    )
    return sum(part.op != "literal" for part in parts) + 8 * slow
