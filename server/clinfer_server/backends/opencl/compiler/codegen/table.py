"""The table of generators: for each class of anchor, the function that writes its kernel."""

from collections.abc import Callable

from clinfer_server.backends.opencl.compiler.codegen.kernel import Grid
from clinfer_server.backends.opencl.compiler.codegen.kernel_writer import KernelWriter
from clinfer_server.backends.opencl.compiler.ir.tensor import Tensor

Generator = Callable[[KernelWriter, int], Grid]
"""It is given the number of a variant, and says how the kernel is launched."""

GENERATORS: dict[type[Tensor], Generator] = {}


def generator(anchor: type[Tensor]) -> Callable[[Generator], Generator]:
    return lambda write: GENERATORS.setdefault(anchor, write)
