"""The table of generators: for each class of anchor, the function that writes its kernel."""

from collections.abc import Callable

from clinfer_server.backends.opencl.ir.tensor import Tensor
from clinfer_server.backends.opencl.kernels.kernel import Grid
from clinfer_server.backends.opencl.kernels.memory import KernelWriter

Generator = Callable[[KernelWriter, int], Grid]
"""It is given the number of a variant, and says how the kernel is launched."""

GENERATORS: dict[type[Tensor], Generator] = {}


def generator(anchor: type[Tensor]) -> Callable[[Generator], Generator]:
    return lambda write: GENERATORS.setdefault(anchor, write)
