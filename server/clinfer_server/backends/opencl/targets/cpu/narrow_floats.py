"""16-bit floats on a CPU, which stores only a network's inputs, outputs and weights as such."""

from clinfer_server.backends.opencl.compiler.ir.expr import Expr
from clinfer_server.backends.opencl.compiler.ir.tensor import Input


def loads_narrow_input(value: Expr) -> bool:
    """Whether it had better read a float32 copy: a micro-kernel would convert it again for every panel."""
    return value.op == "load" and isinstance(value.tensor, Input) and value.tensor.dtype != value.dtype
