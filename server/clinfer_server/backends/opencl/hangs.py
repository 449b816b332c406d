"""Notices a wait for the device that does not end. OpenCL can neither stop a kernel nor time it out."""

import threading
from collections.abc import Callable

_TICKS = 8
"""In the time that a wait may take. Counting them, unlike a clock, leaves out a pause of the process."""


class HangWatch:
    """Each wait for the device goes in a `with` block of this."""

    def __init__(self) -> None:
        self._tick = 0
        self._began: dict[int, int] = {}
        """By thread."""
        self._stopped = threading.Event()

    def __enter__(self) -> None:
        self._began[threading.get_ident()] = self._tick

    def __exit__(self, *_: object) -> None:
        del self._began[threading.get_ident()]

    def start(self, seconds: float, on_hang: Callable[[], None]) -> None:
        threading.Thread(
            target=self._watch, args=(seconds, on_hang), name="clinfer-hangs", daemon=True
        ).start()

    def stop(self) -> None:
        self._stopped.set()

    def _watch(self, seconds: float, on_hang: Callable[[], None]) -> None:
        while not self._stopped.wait(min(seconds / _TICKS, threading.TIMEOUT_MAX)):
            self._tick += 1
            if any(self._tick - began > _TICKS for began in self._began.copy().values()):
                on_hang()
                return
