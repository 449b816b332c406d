"""How much arithmetic a tensor takes."""

from clinfer_server.backends.opencl.compiler.ir import index as ix
from clinfer_server.backends.opencl.compiler.ir.index import Size
from clinfer_server.backends.opencl.compiler.ir.tensor import Matmul, Reduce, Tensor, Update
from clinfer_server.backends.opencl.targets.cpu.packed_dot import PER_WORD
from clinfer_server.backends.opencl.targets.nvidia.attention_pattern import Attention


def flops(tensor: Tensor) -> Size:
    if isinstance(tensor, Attention):
        scores = ix.count((*tensor.batch, *tensor.rows, *tensor.depth))
        return 2 * scores * (tensor.head.extent + tensor.columns[0].extent)
    if isinstance(tensor, Matmul | Reduce):
        loops = tensor.depth if isinstance(tensor, Matmul) else tensor.reduced
        each = (
            2 * PER_WORD.get(tensor.words, 1) if isinstance(tensor, Matmul) else 1 + (tensor.operations > 0)
        )
        return tensor.size * ix.count(loops) * each
    elements = ix.count((*tensor.parallel, *tensor.steps)) if isinstance(tensor, Update) else tensor.size
    return elements * tensor.operations
