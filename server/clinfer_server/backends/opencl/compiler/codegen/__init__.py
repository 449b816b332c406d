"""Code generation: OpenCL C from kernel specs, with one generator for each kind of anchor."""

from dataclasses import replace

from clinfer_server.backends.opencl.compiler.codegen.kernel import Kernel
from clinfer_server.backends.opencl.compiler.codegen.limits import fits, lowered
from clinfer_server.backends.opencl.compiler.ir.tensor import Refusal
from clinfer_server.backends.opencl.compiler.passes.kernel_spec import KernelLimits, KernelSpec
from clinfer_server.backends.protocol import NodeRefusedError


def generate(spec: KernelSpec, variant: int = 0) -> Kernel:
    """The spec's kernel. Variant 0 is the generator's default; the tuner may try the others."""
    hardware = spec.target.hardware
    try:
        kernel = (_within_limits if hardware.has_kernel_limits else spec.target.write_kernel)(spec, variant)
    except Refusal as error:
        raise NodeRefusedError(spec.node_name, str(error)) from error
    return replace(kernel.launched_on(hardware), variant=variant)


def _within_limits(spec: KernelSpec, variant: int) -> Kernel:
    """A generator that refuses the spec's limits, or passes them, is given lower ones until it has a form."""
    trial, refusal = spec, Refusal("its kernel has no form that is small enough for the device")
    while True:
        try:
            kernel = trial.target.write_kernel(trial, variant)
        except Refusal as error:
            refusal = error
        else:
            if fits(KernelLimits(kernel.grid.group_size, kernel.local_bytes), spec.limits):
                return kernel
        if (limits := lowered(trial.limits)) is None:
            raise refusal
        trial = spec.within(limits)
