"""How many workload requests there were, how they ended and how long they took."""

import threading
from bisect import bisect_left
from collections import defaultdict
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field
from time import monotonic

from clinfer.errors import Error, NotFoundError
from clinfer.wire import status
from clinfer_server.runtime import Engine
from clinfer_server.serving.failures import public

LATENCY_BOUNDS = tuple(step * 10.0**power for power in range(-5, 2) for step in (1, 2.5, 5))


@dataclass(slots=True)
class Requests:
    statuses: dict[str, int] = field(default_factory=lambda: defaultdict(int))
    buckets: list[int] = field(default_factory=lambda: [0] * (len(LATENCY_BOUNDS) + 1))
    seconds: float = 0.0
    failed_seconds: float = 0.0


class RequestLog:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._lock = threading.Lock()
        self._series: defaultdict[tuple[str, str], Requests] = defaultdict(Requests)

    def record(self, network: str, transport: str, arrived: float, outcome: str = "OK") -> None:
        seconds = monotonic() - arrived
        if ":" in network:  # NAME:VERSION may pin the network NAME
            with suppress(NotFoundError):
                network = self._engine.find(network).info.name
        with self._lock:
            requests = self._series[network, transport]
            requests.statuses[outcome] += 1
            requests.buckets[bisect_left(LATENCY_BOUNDS, seconds)] += 1
            requests.seconds += seconds
            if outcome != "OK":
                requests.failed_seconds += seconds

    def record_failure(self, network: str, transport: str, arrived: float, exception: Exception) -> Error:
        """Returns what the caller is told."""
        error = public(exception)
        try:
            self._engine.describe(network)
        except NotFoundError:
            network = ""  # a name that a caller made up must not become a metric's label
        self.record(network, transport, arrived, status.code_of(error).name)
        return error

    def forget_unloaded(self) -> None:
        networks = {"", *(network.name for network in self._engine.networks())}
        with self._lock:
            for key in [key for key in self._series if key[0] not in networks]:
                del self._series[key]

    def snapshot(self) -> dict[tuple[str, str], Requests]:
        """By network and transport."""
        with self._lock:
            return deepcopy(dict(self._series))
