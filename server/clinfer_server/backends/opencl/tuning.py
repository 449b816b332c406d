"""Tuning results: for a kernel as its generator would write it, the variant that proved quickest."""

from collections.abc import Sequence

from clinfer_server.backends.opencl.context import Context
from clinfer_server.backends.opencl.kernels import generate
from clinfer_server.backends.opencl.kernels.kernel import Job, Kernel


def best_known(context: Context, jobs: Sequence[Job]) -> list[Kernel]:
    return [_best_known(context, job) for job in jobs]


def remember(context: Context, default: Kernel, variant: int) -> None:
    context.tunings.put(default.name, str(variant).encode())


def _best_known(context: Context, job: Job) -> Kernel:
    default = generate(job)
    variant = int(context.tunings.get(default.name) or 0) if default.grid.variants > 1 else 0
    return generate(job, variant) if variant else default
