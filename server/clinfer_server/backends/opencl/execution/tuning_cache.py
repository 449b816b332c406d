"""Tuning results: for a kernel as its generator would write it, the variant that proved quickest."""

from collections.abc import Sequence

from clinfer_server.backends.opencl.compiler.codegen import generate
from clinfer_server.backends.opencl.compiler.codegen.kernel import Job, Kernel
from clinfer_server.backends.opencl.compiler.ir import index as ix
from clinfer_server.backends.opencl.device.device_context import Context


def identity(kernel: Kernel) -> str:
    """Its code, its grid and its size arguments: one source can serve problems of many sizes."""
    return f"{kernel.name}{[ix.evaluate(size) for size in (kernel.grid.groups, *kernel.sizes)]}"


def best_known(context: Context, jobs: Sequence[Job]) -> list[Kernel]:
    return [recall(context, job, generate(job))[1] for job in jobs]


def remember(context: Context, default: Kernel, variant: int, winner: Kernel) -> None:
    context.tunings.put(identity(default), f"{variant} {identity(winner)}".encode())


def recall(context: Context, job: Job, default: Kernel) -> tuple[int, Kernel]:
    """The saved variant, if the generator still writes the very kernel that was checked and timed."""
    if default.grid.variants > 1 and (saved := context.tunings.get(identity(default))):
        number, _, winner = saved.decode().partition(" ")
        if (variant := int(number)) and identity(kernel := generate(job, variant)) == winner:
            return variant, kernel
    return 0, default
