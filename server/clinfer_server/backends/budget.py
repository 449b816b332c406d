"""A limit on the sum of what many owners hold."""

import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from clinfer.errors import ResourceExhaustedError

T = TypeVar("T")


class Budget:
    def __init__(self, limit: int, refusal: str) -> None:
        """`refusal` is a message that may have the fields `wanted`, `used` and `limit`."""
        self.limit = limit
        self.used = 0
        self._refusal = refusal
        self._lock = threading.RLock()  # the collector can give something back on a thread that holds it

    @contextmanager
    def holding(self, amount: int) -> Iterator[None]:
        self._take(amount)
        try:
            yield
        finally:
            self._give_back(amount)

    def spend(self, amount: int, make: Callable[[], T]) -> T:
        """The amount is held until nothing refers to what is made."""
        self._take(amount)
        try:
            made = make()
        except BaseException:
            self._give_back(amount)
            raise
        weakref.finalize(made, self._give_back, amount).atexit = False
        return made

    def _take(self, amount: int) -> None:
        with self._lock:
            if self.used + amount > self.limit:
                raise ResourceExhaustedError(
                    self._refusal.format(wanted=amount, used=self.used, limit=self.limit)
                )
            self.used += amount

    def _give_back(self, amount: int) -> None:
        with self._lock:
            self.used -= amount
