"""Times every run while a profile is being taken, and a small sample of runs at all other times."""

import threading
from collections import deque
from time import perf_counter_ns

from clinfer.descriptions import Workload
from clinfer.profile import Event, Profile
from clinfer_server.runtime.profiling.counters import Counters

Trace = list[tuple[Workload, int, int]]
"""The workloads of one run, with their start and end by `perf_counter_ns`."""

_KEPT_EVENTS = 20_000
_FIRST_SAMPLE = 8
SAMPLE_PERIOD = 500


class Profiler:
    def __init__(self, counters: Counters) -> None:
        self.counters = counters
        self._enabled = False
        self._until_sample = _FIRST_SAMPLE
        self._events: deque[tuple[int, Workload, int, int]] = deque(maxlen=_KEPT_EVENTS)
        self._origin = self._runs = self._recorded = 0
        self._lock = threading.Lock()

    def switch(self, enabled: bool) -> None:
        """Switching on starts an empty profile. Switching off keeps what there is."""
        with self._lock:
            self._enabled = enabled
            if enabled:
                self._events.clear()
                self._origin = perf_counter_ns()
                self._runs = self._recorded = 0

    def count_untimed(self) -> bool:
        """Count a run as untimed, or return False if it is to be timed."""
        if self._until_sample <= 1 or self._enabled:
            return False
        self._until_sample -= 1
        return True

    def begin(self) -> Trace | None:
        """A trace to fill and `record`, if this run is to be timed."""
        if self.count_untimed():
            return None
        self._until_sample = SAMPLE_PERIOD
        return []

    def record(self, trace: Trace) -> None:
        self.counters.add_sample(trace)
        with self._lock:
            if self._enabled:
                self._events.extend((self._runs, *timed) for timed in trace)
                self._runs += 1
                self._recorded += len(trace)

    def profile(self) -> Profile:
        with self._lock:
            kept, origin, recorded = list(self._events), self._origin, self._recorded
        events = [
            Event(**vars(workload), run=run, start=(start - origin) / 1e9, duration=(end - start) / 1e9)
            for run, workload, start, end in kept
        ]
        return Profile(events, recorded - len(events))
