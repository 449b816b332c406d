"""A total for the bytes of inline requests in flight, shared among callers by a dynamic threshold."""

import threading
from collections import Counter
from collections.abc import Hashable

from clinfer.errors import ResourceExhaustedError


class RequestBytes:
    """A caller may hold no more than is still free, so a flood always leaves room for others."""

    def __init__(self, limit: int) -> None:
        self.used = 0
        self._limit = limit
        self._held: Counter[Hashable] = Counter()
        self._lock = threading.Lock()

    def acquire(self, caller: Hashable, size: int) -> None:
        """One request always fits if there is no other."""
        with self._lock:
            held = self._held[caller]
            if self.used and held + size > self._limit - self.used:
                raise ResourceExhaustedError(
                    f"requests in flight hold {self.used} of the {self._limit} bytes that they may "
                    f"(--max-request-memory), {held} of them this caller's, so there is no room for "
                    f"{size} more; try again later, or use shared memory"
                )
            self._held[caller] += size
            self.used += size

    def release(self, caller: Hashable, size: int) -> None:
        with self._lock:
            self.used -= size
            self._held[caller] -= size
            if not self._held[caller]:
                del self._held[caller]
