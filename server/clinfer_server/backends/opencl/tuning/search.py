"""The autotuner: a search, within a time budget, for quicker variants of a network's kernels.

Each variant is checked and timed alone. The winners are then timed in the network, where the caches are
as they will be, and saved only if they win there too.
"""

import logging
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from clinfer.descriptions import Workload
from clinfer.tensor_info import Array
from clinfer_server.backends.opencl.compiler.codegen import generate
from clinfer_server.backends.opencl.compiler.codegen.kernel import Kernel
from clinfer_server.backends.opencl.execution import tuning_cache
from clinfer_server.backends.opencl.execution.executable import OpenCLExecutable
from clinfer_server.backends.opencl.execution.plan import OpenCLPlan
from clinfer_server.backends.opencl.tuning.trials import (
    CANDIDATE_FAULTS,
    KernelBenchmark,
    plan_of,
    time_plans,
)
from clinfer_server.backends.protocol import Progress

log = logging.getLogger(__name__)

_LEAST_GAIN = 1.03
"""A variant must win by more than the clock's noise."""


@dataclass(frozen=True)
class TuningResult:
    """For the steps that share one kernel: their time together, and the method that won."""

    workload: Workload
    steps: int
    variants: int
    tried: int
    default_seconds: float
    best_seconds: float


@dataclass
class _Search:
    """The state of the search for the steps that share one kernel."""

    steps: list[int]
    untried: list[int]
    best: int
    gain: float = _LEAST_GAIN
    spent: float = 0
    benchmark: KernelBenchmark | None = field(default=None, repr=False)


class Tuner:
    def __init__(self, executable: OpenCLExecutable, inputs: Sequence[Array]) -> None:
        self._executable, self._inputs = executable, inputs
        self._schedule = executable.schedule(inputs, exact=True)
        self.defaults = [generate(spec) for spec in self._schedule.specs]

    def tune(self, seconds: float, progress: Progress | None = None) -> list[TuningResult]:
        """Try variants for so long, the most promising first; then save the winners."""
        searches = list(self._searches())
        if not searches:
            return []
        default = self._plan(self.defaults)
        (timing,) = time_plans([default], self._inputs)
        searches.sort(key=lambda search: -timing.seconds[search.steps].sum())
        total, deadline = sum(len(search.untried) for search in searches), time.monotonic() + seconds
        while (open_searches := [s for s in searches if s.untried]) and time.monotonic() < deadline:
            # Fair queueing by time spent: a kernel that is slow to compile uses up only its own share.
            self._advance(min(open_searches, key=lambda s: s.spent / (timing.seconds[s.steps].sum() + 1e-9)))
            if progress:
                progress(total - sum(len(search.untried) for search in searches), total)
        for search in searches:
            if search.benchmark:
                search.benchmark.close()
        return list(self._confirm(searches, default))

    def _searches(self) -> Iterator[_Search]:
        """An earlier run's winner is tried first, and stands if there is no time to."""
        shared: dict[str, list[int]] = {}
        for step, kernel in enumerate(self.defaults):
            if kernel.grid.variants > 1:
                shared.setdefault(tuning_cache.identity(kernel), []).append(step)
        for steps in shared.values():
            spec, default = self._schedule.specs[steps[0]], self.defaults[steps[0]]
            saved, _ = tuning_cache.recall(self._executable.context.tunings, spec, default)
            yield _Search(steps, sorted(range(1, default.grid.variants), key=lambda v: v != saved), saved)

    def _advance(self, search: _Search) -> None:
        started, variant = time.monotonic(), search.untried.pop(0)
        spec, default = self._schedule.specs[search.steps[0]], self.defaults[search.steps[0]]
        try:
            search.benchmark = search.benchmark or KernelBenchmark(
                self._executable, self._schedule, spec, default
            )
            gain = search.benchmark.gain(generate(spec, variant))
        except CANDIDATE_FAULTS as error:
            log.debug("variant %d of %s does not run: %s", variant, default.name, error)
            gain = 0
        if gain > search.gain:
            search.best, search.gain = variant, gain
        elif variant == search.best:
            search.best = 0
        search.spent += time.monotonic() - started

    def _confirm(self, searches: Sequence[_Search], default: OpenCLPlan) -> Iterator[TuningResult]:
        winners = list(self.defaults)
        for search in searches:
            for step in search.steps if search.best else ():
                winners[step] = generate(self._schedule.specs[step], search.best)
        timings = time_plans([default, self._plan(winners)], self._inputs)
        for search in searches:
            first, variants = search.steps[0], self.defaults[search.steps[0]].grid.variants
            before, after = (float(timing.seconds[search.steps].sum()) for timing in timings)
            wins = bool(search.best) and before > after * _LEAST_GAIN
            tuning_cache.remember(
                self._executable.context.tunings, self.defaults[first], search.best * wins, winners[first]
            )
            tried = variants - len(search.untried)
            workload = timings[wins].workloads[first]
            yield TuningResult(
                workload, len(search.steps), variants, tried, before, after if wins else before
            )

    def _plan(self, kernels: Sequence[Kernel]) -> OpenCLPlan:
        return plan_of(self._executable, self._schedule, kernels, self._inputs)
