"""Helpers for the tests of a GPU's generators."""

from clinfer_server.backends.opencl.compiler.codegen import generate
from clinfer_server.backends.protocol import HostTensor


def methods(executable, feeds):
    arrays = [feeds[name] for name in executable.graph.inputs]
    return [workload.method for workload in executable.describe(arrays).workloads]


def within(executable, example, limits):
    """General kernels within lower limits than lowering saw, and a function that runs them on that shape."""
    inputs, outputs = executable.graph.inputs, executable.graph.outputs
    arrays = [example[name] for name in inputs]
    scheduled = executable.schedule(arrays, exact=False)
    kernels = [generate(spec.within(limits)) for spec in scheduled.specs]
    plan = executable.instantiate(executable.build(scheduled, kernels), arrays)

    def run(feeds):
        result = plan.run([HostTensor(feeds[name]) for name in inputs], [None] * len(outputs))
        return dict(zip(outputs, result.outputs, strict=True))

    return run, kernels
