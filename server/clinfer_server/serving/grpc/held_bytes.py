"""A total for the requests and replies that a front end holds, with eviction as in admission control."""

import threading
from collections import Counter
from functools import partial

from clinfer.errors import ResourceExhaustedError
from clinfer_server.serving.grpc.call import ServerCall

MAX_HELD_BYTES = 4 << 30
"""The largest request and the largest reply fit together."""


class HeldBytes:
    """Past the limit, the connection that holds the most loses its call that holds the most."""

    def __init__(self, limit: int = MAX_HELD_BYTES) -> None:
        self._limit = limit
        self._total = 0
        self._held: dict[ServerCall, int] = {}
        self._lock = threading.Lock()

    def add(self, call: ServerCall, size: int) -> None:
        """A negative size gives bytes back, as the end of the call does. This may cancel the call."""
        with self._lock:
            is_new = call not in self._held
            self._held[call] = self._held.get(call, 0) + size
            self._total += size
            victims = self._evict() if self._total > self._limit else ()
        if is_new:
            call.on_end(partial(self._forget, call))
        for victim in victims:
            victim.cancel(
                ResourceExhaustedError(
                    f"messages in progress may total {self._limit:,} bytes, and this connection holds the "
                    "most; send fewer at once, read the replies, or use shared memory"
                )
            )

    def _forget(self, call: ServerCall) -> None:
        with self._lock:
            self._total -= self._held.pop(call, 0)

    def _evict(self) -> list[ServerCall]:
        victims = []
        while self._total > self._limit:
            by_peer: Counter[str] = Counter()
            for call, size in self._held.items():
                by_peer[call.peer] += size
            victims.append(max(self._held, key=lambda call: (by_peer[call.peer], self._held[call])))
            self._total -= self._held.pop(victims[-1])
        return victims
