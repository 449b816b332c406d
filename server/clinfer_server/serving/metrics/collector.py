"""Prometheus metrics. Requests only add to plain counters; all else is done when they are scraped."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import accumulate

import psutil
from prometheus_client import CollectorRegistry, ProcessCollector
from prometheus_client.core import CounterMetricFamily as Counter
from prometheus_client.core import GaugeMetricFamily as Gauge
from prometheus_client.core import HistogramMetricFamily as Histogram
from prometheus_client.core import InfoMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from clinfer.v1 import runtime_pb2 as pb
from clinfer_server.runtime import Engine
from clinfer_server.serving.front_end.supervisor import Supervisor
from clinfer_server.serving.metrics.request_log import LATENCY_BOUNDS, RequestLog

# The metric's type, name and help, and the field of the runtime's statistics that holds it.
_OF_THE_SERVER = (
    (Gauge, "imports", "Live imports.", "imports"),
    (Gauge, "import_memory_bytes", "Memory of the live imports.", "imported_bytes"),
    (Gauge, "sequences", "Open sequences.", "sequences"),
    (Gauge, "device_tensors", "Tensors that are kept on the device.", "device_tensors"),
    (Gauge, "device_tensor_bytes", "Their memory.", "device_tensor_bytes"),
    (Gauge, "request_bytes", "Inline inputs of the requests in flight.", "request_bytes"),
    (Counter, "device_busy_seconds", "Time with at least one run on the device.", "device_busy_seconds"),
    (Gauge, "specialising", "Hot shapes that wait for kernels of their own.", "specialising"),
    (Counter, "compile_seconds", "Time spent compiling OpenCL programs.", "compile_seconds"),
    (Counter, "program_cache_hits", "Programs read from the cache.", "cache_hits"),
    (Counter, "program_cache_misses", "Programs that had to be compiled.", "cache_misses"),
)
_OF_A_NETWORK = (
    (Counter, "copied_bytes", "Tensor bytes that were copied.", "copied_bytes"),
    (Counter, "imported_bytes", "Tensor bytes that were used in place.", "shared_bytes"),
    (Gauge, "queued_requests", "Requests that wait for their turn.", "queued"),
    (Gauge, "running_requests", "Requests that are running.", "running"),
    (Gauge, "device_memory_bytes", "Device memory held for weights and intermediates.", "device_bytes"),
    (Counter, "sampled_runs", "Runs whose workloads were timed.", "sampled_runs"),
    (Counter, "batches", "Runs that served several requests.", "batches"),
    (Counter, "batched_requests", "Requests that were served in batches.", "batched_requests"),
)
_OF_A_WORKLOAD = (
    ("workloads", "Workloads that were run, copies and syncs among them.", "workloads"),
    ("workload_sampled_seconds", "Time that workloads took in the sampled runs.", "sampled_seconds"),
)
_SETTINGS = ("backends", "precision", "max_batch")


def make_registry(
    engine: Engine, info: pb.ServerInfo, log: RequestLog, supervisor: Supervisor | None
) -> CollectorRegistry:
    registry = CollectorRegistry()
    registry.register(_ServerCollector(engine, info, log))
    registry.register(_FrontEndCollector(supervisor))
    ProcessCollector(registry=registry)
    return registry


class _ServerCollector(Collector):
    def __init__(self, engine: Engine, info: pb.ServerInfo, log: RequestLog) -> None:
        self._engine = engine
        self._info = info
        self._log = log

    def collect(self) -> Iterator[Metric]:
        labels = {"version": self._info.version, "device": self._info.device}
        yield InfoMetricFamily("clinfer_server", "The server's version and device.", labels)
        yield from self._model_metrics()
        yield from self._runtime_metrics()
        yield from self._request_metrics()

    def _model_metrics(self) -> Iterator[Metric]:
        networks, failures = self._engine.networks(), self._engine.load_failures
        described = InfoMetricFamily("clinfer_network", "A network's version, device and settings.")
        for info in networks:
            labels = {"network": info.name, "version": info.version, "device": info.device}
            described.add_metric([], labels | {key: info.settings.get(key, "") for key in _SETTINGS})
        failed = Gauge("clinfer_load_failed", "Whether a model's last load failed.", labels=["network"])
        for name in sorted({*failures, *(info.name for info in networks)}):
            failed.add_metric([name], name in failures)
        yield from (described, failed)

    def _runtime_metrics(self) -> Iterator[Metric]:
        statistics = self._engine.statistics()
        yield Gauge("clinfer_networks", "Loaded networks.", len(statistics.networks))
        for kind, name, text, field in _OF_THE_SERVER:
            yield kind(f"clinfer_{name}", text, getattr(statistics, field))
        for kind, name, text, field in _OF_A_NETWORK:
            family = kind(f"clinfer_{name}", text, labels=["network"])
            for network in statistics.networks:
                family.add_metric([network.name], getattr(network, field))
            yield family
        for name, text, field in _OF_A_WORKLOAD:
            family = Counter(f"clinfer_{name}", text, labels=["network", "backend", "workload"])
            for network in statistics.networks:
                for labels, value in getattr(network, field).items():
                    family.add_metric([network.name, *labels], value)
            yield family
        queue = Histogram("clinfer_queue_seconds", "Time that requests waited to run.", labels=["network"])
        sizes = Histogram("clinfer_batch_size", "Requests that a run served.", labels=["network"])
        for network in statistics.networks:
            queue.add_metric([network.name], _buckets(network.queue_buckets), network.queue_seconds)
            served = network.size_buckets[0][1] + network.batched_requests
            sizes.add_metric([network.name], _buckets(network.size_buckets), served)
        yield from (queue, sizes)

    def _request_metrics(self) -> Iterator[Metric]:
        labels = ["network", "transport"]
        counts = Counter("clinfer_requests", "Workload requests, by gRPC status.", labels=[*labels, "status"])
        latency = Histogram(
            "clinfer_request_seconds", "From a request's arrival to its reply.", labels=labels
        )
        for key, requests in self._log.snapshot().items():
            for status, count in requests.statuses.items():
                counts.add_metric([*key, status], count)
            cumulative = zip((*LATENCY_BOUNDS, float("inf")), accumulate(requests.buckets), strict=True)
            latency.add_metric(key, _buckets(list(cumulative)), requests.seconds)
        yield from (counts, latency)


class _FrontEndCollector(Collector):
    def __init__(self, supervisor: Supervisor | None) -> None:
        self._supervisor = supervisor

    def collect(self) -> Iterator[Metric]:
        pids, restarts = (self._supervisor.pids(), self._supervisor.restarts) if self._supervisor else ([], 0)
        yield Counter("clinfer_front_end_restarts", "Front ends that were replaced.", restarts)
        cpu = Counter("clinfer_front_end_cpu_seconds", "A front end's processor time.", labels=["front_end"])
        memory = Gauge("clinfer_front_end_memory_bytes", "Its resident memory.", labels=["front_end"])
        for index, pid in enumerate(pids):
            with suppress(psutil.Error):  # it has just ended
                process = psutil.Process(pid)
                cpu.add_metric([str(index)], sum(process.cpu_times()[:2]))
                memory.add_metric([str(index)], process.memory_info().rss)
        yield from (cpu, memory)


def _buckets(cumulative: Sequence[tuple[float, int]]) -> list[tuple[str, float]]:
    return [(floatToGoString(round(bound, 9)), count) for bound, count in cumulative]  # type: ignore[no-untyped-call]
