"""The matrix product on a GPU: what kind of problem it is, and so which tiling and which kernel."""

from clinfer.tensor_info import DType
from clinfer_server.backends.opencl.compiler.codegen.kernel import Grid
from clinfer_server.backends.opencl.compiler.codegen.kernel_writer import KernelWriter
from clinfer_server.backends.opencl.compiler.codegen.matmul import Matrix
from clinfer_server.backends.opencl.compiler.ir import expr as ex
from clinfer_server.backends.opencl.compiler.ir import index as ix
from clinfer_server.backends.opencl.compiler.ir.index import Variable
from clinfer_server.backends.opencl.targets.gpu.multistage import LockstepProduct
from clinfer_server.backends.opencl.targets.gpu.staging import Staging
from clinfer_server.backends.opencl.targets.gpu.tilings import CREW, Problem, ranked, registers
from clinfer_server.backends.opencl.targets.nvidia.warp_specialised import PipelinedProduct


def write_gpu_product(writer: KernelWriter, variant: int) -> Grid:
    matrix, target = Matrix(writer), writer.job.target
    on_tensor_cores = target.has_tensor_cores and matrix.product.dtype == ex.FLOAT32
    is_half = on_tensor_cores and target.half_precision
    staged_type = ex.FLOAT16 if is_half else matrix.product.dtype
    batches, rows, columns, depth = map(
        ix.evaluate, (matrix.batches, matrix.rows, matrix.columns, matrix.depth)
    )
    can_pipeline = on_tensor_cores and target.has_warpgroups and _is_regular(matrix, staged_type)
    problem = Problem(
        batches, rows, columns, depth, staged_type.itemsize, on_tensor_cores, _epilogue(matrix), can_pipeline
    )
    tilings = [t for t in ranked(problem, target) if t.stages > 1 or isinstance(matrix.depth, int)]
    tiling = tilings[variant % len(tilings)]
    kernel = (
        PipelinedProduct(writer, tiling, staged_type)
        if tiling.teams
        else LockstepProduct(writer, tiling, staged_type, on_tensor_cores=on_tensor_cores)
    )
    cores = f"{'float16' if is_half else 'split float32'} tensor cores" if on_tensor_cores else "portable"
    return kernel.write()._replace(
        method=f"{matrix.product.method}, {cores}, {tiling}",
        variants=len(tilings),
        registers=registers(tiling, problem.element_bytes),
    )


def _epilogue(matrix: Matrix) -> int:
    """Operations for each result, with a function or a full-sized operand counted as eight."""
    parts = list(ex.walk(*(store.value for store in matrix.writer.job.stores)))
    slow = sum(
        part.op in ("div", "erf", "exp", "tanh")
        or (part.op == "load" and part.args[0].size == matrix.product.size)
        for part in parts
    )
    return sum(part.op != "literal" for part in parts) + 8 * slow


def _is_regular(matrix: Matrix, staged_type: DType) -> bool:
    """Whether the results are whole vectors, and every chunk of the operands can be copied as it lies."""
    product, staging = matrix.product, Staging(matrix.writer, CREW, staged_type)
    length = staging.chunk_length
    if not (ix.is_multiple(matrix.columns, 4) and ix.is_multiple(matrix.depth, length)):
        return False
    chunk = Variable(ix.extent(matrix.depth // length))
    with matrix.writer.lanes(length) as lane:
        depth = ix.spread_over(chunk.index * length + lane, product.depth)
        return all(staging.can_copy(ex.substitute(operand, depth)) for operand in product.factors)
