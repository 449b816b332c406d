"""Searching for quicker variants of a network's kernels, timed where they run."""

import itertools
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from clinfer.descriptions import Workload
from clinfer.errors import DeviceError
from clinfer.tensor_info import Array
from clinfer_server.backends.opencl import tuning
from clinfer_server.backends.opencl.executable import OpenCLExecutable
from clinfer_server.backends.opencl.kernels import generate
from clinfer_server.backends.opencl.kernels.kernel import Kernel
from clinfer_server.backends.protocol import HostTensor, Progress

_RUNS = 9
_LEAST_GAIN = 0.03
"""A variant must win by more than the clock's noise."""


class Trial(NamedTuple):
    """One run of the network with each kernel at the same variant; `seconds` is by step."""

    workloads: Sequence[Workload]
    seconds: Array
    outputs: Sequence[Array]


@dataclass(frozen=True)
class Finding:
    """For the steps that share one kernel: their time together, and the method that won."""

    workload: Workload
    steps: int
    default_seconds: float
    best_seconds: float


class Tuner:
    def __init__(self, executable: OpenCLExecutable, inputs: Sequence[Array]) -> None:
        self._executable, self._inputs = executable, inputs
        self._schedule = executable.schedule(inputs, exact=True)
        self.defaults = [generate(job) for job in self._schedule.jobs]
        self.variants = max((kernel.grid.variants for kernel in self.defaults), default=1)

    def tune(self, seconds: float, progress: Progress | None = None) -> list[Finding]:
        """Try variants, the most promising first, until the time is up; then save the winners."""
        deadline = time.monotonic() + seconds
        trials = {0: self.trial(self.defaults)}
        for variant in itertools.takewhile(lambda _: time.monotonic() < deadline, range(1, self.variants)):
            try:
                trial = self.trial(self.kernels(variant))
            except DeviceError:  # such as a variant that needs more registers than the device has
                continue
            if all(map(self._agrees, trial.outputs, trials[0].outputs)):
                trials[variant] = trial
            if progress:
                progress(variant + 1, self.variants)
        return list(self._save(trials))

    def kernels(self, variant: int) -> list[Kernel]:
        pairs = zip(self._schedule.jobs, self.defaults, strict=True)
        return [
            generate(job, variant) if variant < default.grid.variants else default for job, default in pairs
        ]

    def trial(self, kernels: Sequence[Kernel]) -> Trial:
        plan = self._executable.sized(self._executable.build(self._schedule, kernels), self._inputs)
        assert plan is not None
        inputs, unbound = [HostTensor(array) for array in self._inputs], [None] * len(self._schedule.outputs)
        results = [plan.run(inputs, unbound, timed=True) for _ in range(_RUNS)]
        times = np.median([[span.end - span.start for span in result.spans] for result in results], axis=0)
        return Trial(plan.outline.workloads, times / 1e9, results[0].outputs)

    def _agrees(self, found: Array, expected: Array) -> bool:
        """Variants add in different orders, which may also tip a rounding to float16 or to an integer."""
        is_coarse = expected.dtype != np.float32 or self._executable.target.half_precision
        a, b = (
            np.nan_to_num(array.astype(np.float64), posinf=1e38, neginf=-1e38) for array in (found, expected)
        )
        return bool(np.linalg.norm(a - b) <= (1e-2 if is_coarse else 1e-4) * np.linalg.norm(b))

    def _save(self, trials: dict[int, Trial]) -> Iterator[Finding]:
        steps: dict[str, list[int]] = {}
        for step, kernel in enumerate(self.defaults):
            steps.setdefault(kernel.name, []).append(step)
        for same in steps.values():
            default = self.defaults[same[0]]
            times = {v: float(t.seconds[same].sum()) for v, t in trials.items() if v < default.grid.variants}
            best = min(times, key=lambda variant: times[variant] * (1 + _LEAST_GAIN * bool(variant)))
            if default.grid.variants > 1:
                tuning.remember(self._executable.context, default, best)
                yield Finding(trials[best].workloads[same[0]], len(same), times[0], times[best])
