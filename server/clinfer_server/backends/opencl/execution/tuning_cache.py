"""The tuning cache: from a kernel's default variant to the one that proved quickest."""

from collections.abc import Sequence

from clinfer_server.backends.opencl.compiler.codegen import generate
from clinfer_server.backends.opencl.compiler.codegen.kernel import Kernel
from clinfer_server.backends.opencl.compiler.ir import index as ix
from clinfer_server.backends.opencl.compiler.passes.kernel_spec import KernelSpec
from clinfer_server.backends.opencl.device.disk_cache import DiskCache


def identity(kernel: Kernel) -> str:
    """Its code, its grid and its size arguments: one source can serve problems of many sizes."""
    return f"{kernel.name}{[ix.evaluate(size) for size in (kernel.grid.groups, *kernel.sizes)]}"


def best_known(tunings: DiskCache, specs: Sequence[KernelSpec]) -> list[Kernel]:
    return [recall(tunings, spec, generate(spec))[1] for spec in specs]


def remember(tunings: DiskCache, default: Kernel, variant: int, winner: Kernel) -> None:
    tunings.put(identity(default), f"{variant} {identity(winner)}".encode())


def recall(tunings: DiskCache, spec: KernelSpec, default: Kernel) -> tuple[int, Kernel]:
    """The saved variant, if the generator still writes the very kernel that was checked and timed."""
    if default.grid.variants > 1 and (saved := tunings.get(identity(default))):
        number, _, winner = saved.decode().partition(" ")
        if (variant := int(number)) and identity(kernel := generate(spec, variant)) == winner:
            return variant, kernel
    return 0, default
