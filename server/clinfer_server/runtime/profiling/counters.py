"""Plain counts for metrics. A run adds one to its plan's count; workloads are added up when asked for."""

import itertools
import math
import threading
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from clinfer.descriptions import Workload
from clinfer_server.backends.names import COPY, SYNC
from clinfer_server.backends.protocol import PlanInfo

_QUEUE_BOUNDS = (1e-5, 1e-4, 2.5e-4, 1e-3, 2.5e-3, 0.01, 0.025, 0.1, 0.25, 1, 2.5, 10, math.inf)
_SIZE_BOUNDS = (1, 2, 4, 8, 16, 32, 64, 128, math.inf)
_KEPT_PLANS = 64


@dataclass(frozen=True)
class NetworkStatistics:
    """Totals since the name was first loaded. Workloads are keyed by backend and name."""

    name: str
    workloads: Mapping[tuple[str, str], int]
    sampled_seconds: Mapping[tuple[str, str], float]
    """The time that workloads took in the `sampled_runs` runs that were timed."""
    sampled_runs: int
    copied_bytes: int
    shared_bytes: int
    queued: int
    running: int
    device_bytes: int
    queue_buckets: Sequence[tuple[float, int]]
    """For each bound in seconds, how many requests waited no longer."""
    queue_seconds: float
    batches: int
    batched_requests: int
    size_buckets: Sequence[tuple[float, int]]
    """For each bound, how many runs served no more requests."""


@dataclass(frozen=True)
class Statistics:
    networks: Sequence[NetworkStatistics]
    imports: int
    imported_bytes: int
    request_bytes: int
    device_busy_seconds: float
    compile_seconds: float
    cache_hits: int
    cache_misses: int
    specialising: int
    """How many hot shapes are waiting for their own kernels."""
    sequences: int = 0
    device_tensors: int = 0
    device_tensor_bytes: int = 0


@dataclass(slots=True)
class PlanCounter:
    """Counts the runs of one family of plans. It holds the info of one, but not their memory."""

    info: PlanInfo
    runs: int = 0


@dataclass(slots=True)
class Transfers:
    """The tensors that went into and out of one backend."""

    copies: int = 0
    syncs: int = 0
    copied_bytes: int = 0
    shared_bytes: int = 0


class Counters:
    def __init__(self) -> None:
        self.plans: dict[object, PlanCounter] = {}
        self.transfers: dict[str, Transfers] = defaultdict(Transfers)
        self.waits = [0] * len(_QUEUE_BOUNDS)
        self.run_sizes = [0] * len(_SIZE_BOUNDS)
        self._batched_requests = 0
        self._queue_seconds = 0.0
        self._retired: Counter[tuple[str, str]] = Counter()
        self._sampled_seconds: dict[tuple[str, str], float] = defaultdict(float)
        self._sampled_runs = 0
        self._lock = threading.Lock()

    def add_plan(self, plan_info: PlanInfo) -> PlanCounter:
        with self._lock:
            if len(self.plans) >= _KEPT_PLANS:
                self._retired.update(_workloads([self.plans.pop(next(iter(self.plans)))]))
            return self.plans.setdefault(plan_info.family, PlanCounter(plan_info))

    def add_wait(self, seconds: float) -> None:
        self.waits[bisect_left(_QUEUE_BOUNDS, seconds)] += 1
        self._queue_seconds += seconds

    def add_batch(self, requests: int) -> None:
        self.run_sizes[bisect_left(_SIZE_BOUNDS, requests)] += 1
        self._batched_requests += requests

    def add_sample(self, trace: Iterable[tuple[Workload, int, int]]) -> None:
        with self._lock:
            self._sampled_runs += 1
            for workload, start, end in trace:
                self._sampled_seconds[workload.backend, workload.name] += (end - start) / 1e9

    def snapshot(self, name: str, queued: int, running: int, device_bytes: int) -> NetworkStatistics:
        with self._lock:
            workloads = self._retired + _workloads(self.plans.values())
            sampled_seconds = dict(self._sampled_seconds)
        transfers = dict(self.transfers)
        for backend, each in transfers.items():
            workloads.update({(backend, COPY): each.copies, (backend, SYNC): each.syncs})
        return NetworkStatistics(
            name=name,
            workloads=workloads,
            sampled_seconds=sampled_seconds,
            sampled_runs=self._sampled_runs,
            copied_bytes=sum(each.copied_bytes for each in transfers.values()),
            shared_bytes=sum(each.shared_bytes for each in transfers.values()),
            queued=queued,
            running=running,
            device_bytes=device_bytes,
            queue_buckets=list(zip(_QUEUE_BOUNDS, itertools.accumulate(self.waits), strict=True)),
            queue_seconds=self._queue_seconds,
            batches=sum(self.run_sizes[1:]),
            batched_requests=self._batched_requests,
            size_buckets=list(zip(_SIZE_BOUNDS, itertools.accumulate(self.run_sizes), strict=True)),
        )


def _workloads(plans: Iterable[PlanCounter]) -> Counter[tuple[str, str]]:
    counts: Counter[tuple[str, str]] = Counter()
    for counter in plans:
        for workload in counter.info.workloads:
            counts[workload.backend, workload.name] += counter.runs
    return counts
