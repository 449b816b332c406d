"""Running variants of a kernel alone, to check each against the default and to time it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from clinfer.descriptions import Workload
from clinfer.errors import DeviceError, InvalidArgumentError, ResourceExhaustedError, UnsupportedError
from clinfer.tensor_info import Array, DType
from clinfer_server.backends.opencl.compiler.codegen.kernel import Kernel
from clinfer_server.backends.opencl.compiler.ir.tensor import Constant, Input, Tensor
from clinfer_server.backends.opencl.compiler.passes.kernel_spec import KernelSpec
from clinfer_server.backends.opencl.compiler.schedule import Schedule
from clinfer_server.backends.opencl.compiler.target import Target
from clinfer_server.backends.opencl.execution.executable import OpenCLExecutable
from clinfer_server.backends.opencl.execution.plan import OpenCLPlan
from clinfer_server.backends.protocol import HostTensor

CANDIDATE_FAULTS = (DeviceError, InvalidArgumentError, ResourceExhaustedError, UnsupportedError)
"""What a kernel that is being tried may raise, without ending the search."""
_RUNS = 9


class Timing(NamedTuple):
    """A plan's workloads, and the seconds that each takes."""

    workloads: Sequence[Workload]
    seconds: Array


def run(
    plan: OpenCLPlan, inputs: Sequence[Array], *, timed: bool = False
) -> tuple[Sequence[Array], list[int]]:
    unbound = [None] * len(plan.info.outputs or ())
    result = plan.run([HostTensor(array) for array in inputs], unbound, timed=timed)
    return result.outputs, [span.end - span.start for span in result.spans]


def plan_of(
    executable: OpenCLExecutable, scheduled: Schedule, kernels: Sequence[Kernel], inputs: Sequence[Array]
) -> OpenCLPlan:
    plan = executable.instantiate(executable.build(scheduled, kernels, for_timing=True), inputs)
    assert plan is not None
    return plan


def time_plans(plans: Sequence[OpenCLPlan], inputs: Sequence[Array]) -> list[Timing]:
    """The plans' runs are interleaved, so that other work on the machine slows them alike."""
    times = [[run(plan, inputs, timed=True)[1] for plan in plans] for _ in range(_RUNS)]
    return [
        Timing(plan.info.workloads, np.quantile(own, 0.25, axis=0) / 1e9)
        for plan, own in zip(plans, zip(*times, strict=True), strict=True)
    ]


class KernelBenchmark:
    """One spec as a network of its own, so that no later layer can hide a wrong result."""

    def __init__(
        self, network: OpenCLExecutable, scheduled: Schedule, spec: KernelSpec, default: Kernel
    ) -> None:
        reads = [tensor for tensor in spec.sketch.inputs if not isinstance(tensor, Constant)]
        writes = list(dict.fromkeys(store.tensor for store in spec.stores))
        names = [tuple(f"port {tensor.serial}" for tensor in side) for side in (reads, writes)]
        graph = replace(scheduled.graph, inputs=names[0], outputs=names[1])
        self._schedule = Schedule(graph, reads, writes, [spec], scheduled.guards, scheduled.stored_as)
        self._executable = OpenCLExecutable(network.context, graph, network.target, network.workers)
        random = np.random.default_rng(0)
        self._inputs, self._others = (
            [_random_input(tensor, scheduled.stored_as(tensor), random) for tensor in reads] for _ in range(2)
        )
        self._default = self._plan(default)

    def gain(self, kernel: Kernel) -> float:
        """How many times quicker than the default the kernel is; 0 if its results differ."""
        plan = self._plan(kernel)
        expected, _ = run(self._default, self._inputs)
        run(self._default, self._others)  # or an element that the kernel forgets would be right by chance
        found, _ = run(plan, self._inputs)
        if not all_agree(found, expected, self._executable.target):
            return 0
        default, own = (float(t.seconds.sum()) for t in time_plans([self._default, plan], self._inputs))
        return default / max(own, 1e-9)

    def close(self) -> None:
        self._executable.close()

    def _plan(self, kernel: Kernel) -> OpenCLPlan:
        return plan_of(self._executable, self._schedule, [kernel], self._inputs)


def _random_input(tensor: Tensor, dtype: DType, random: np.random.Generator) -> Array:
    """Random values. Wide integers may be indices, so they are zero."""
    shape = tuple(map(int, tensor.shape))
    if isinstance(tensor, Input) and tensor.decides_plan:
        return tensor.example
    if dtype.kind == "f":
        return np.asarray(random.standard_normal(shape, np.float32), dtype)
    return np.asarray(
        random.integers(2 if dtype.kind == "b" else 128 if dtype.itemsize == 1 else 1, size=shape), dtype
    )


def all_agree(found: Sequence[Array], expected: Sequence[Array], target: Target) -> bool:
    tolerance = 1e-2 if target.half_precision else 1e-3
    return all(_agrees(a, b, tolerance) for a, b in zip(found, expected, strict=True))


def _agrees(found: Array, expected: Array, tolerance: float) -> bool:
    """Variants add in different orders, which may also tip a rounding to an integer by one."""
    a, b = found.astype(np.float64), expected.astype(np.float64)
    if expected.dtype.kind != "f":
        return bool(np.allclose(a, b, rtol=0, atol=int(expected.dtype.kind != "b")))
    sizes = np.abs(b[np.isfinite(b) & (b != 0)])
    typical = float(np.median(sizes)) if sizes.size else 0.0
    return bool(np.allclose(a, b, rtol=tolerance, atol=tolerance * typical, equal_nan=True))
