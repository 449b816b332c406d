"""How many workload requests there were, how they ended and how long they took."""

import threading
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Collection
from copy import deepcopy
from dataclasses import dataclass, field

LATENCY_BOUNDS = tuple(step * 10.0**power for power in range(-5, 2) for step in (1, 2.5, 5))


@dataclass(slots=True)
class Requests:
    statuses: Counter[str] = field(default_factory=Counter)
    buckets: list[int] = field(default_factory=lambda: [0] * (len(LATENCY_BOUNDS) + 1))
    seconds: float = 0.0


class RequestLog:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._series: defaultdict[tuple[str, str], Requests] = defaultdict(Requests)

    def record(self, network: str, transport: str, status: str, seconds: float) -> None:
        with self._lock:
            requests = self._series[network, transport]
            requests.statuses[status] += 1
            requests.buckets[bisect_left(LATENCY_BOUNDS, seconds)] += 1
            requests.seconds += seconds

    def keep_only(self, networks: Collection[str]) -> None:
        """Forget unloaded networks. The empty name, which stands for any unknown network, stays."""
        with self._lock:
            for key in [key for key in self._series if key[0] and key[0] not in networks]:
                del self._series[key]

    def snapshot(self) -> dict[tuple[str, str], Requests]:
        """By network and transport."""
        with self._lock:
            return deepcopy(dict(self._series))
