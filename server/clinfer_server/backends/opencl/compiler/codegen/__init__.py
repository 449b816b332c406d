"""Code generation: OpenCL C from kernel specs, with one generator for each kind of anchor."""

from clinfer_server.backends.opencl.compiler.codegen.kernel import Kernel
from clinfer_server.backends.opencl.compiler.ir.tensor import Refusal
from clinfer_server.backends.opencl.compiler.passes.kernel_spec import KernelSpec
from clinfer_server.backends.protocol import NodeRefusedError


def generate(spec: KernelSpec, variant: int = 0) -> Kernel:
    """The spec's kernel. Variant 0 is the generator's default; the tuner may try the others."""
    try:
        return spec.target.write_kernel(spec, variant)
    except Refusal as error:
        node = next(tensor.node for tensor in spec.sketch.values if tensor.node)
        raise NodeRefusedError(node.name, str(error)) from error
