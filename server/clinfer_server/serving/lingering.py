"""Staying awake for a lone local client that sends one request straight after another.

Waking a sleeping core takes a fifth as long as a small model's run on a GPU.
"""

import os
import select
from time import monotonic

SECONDS = 250e-6


class Lingering:
    """One for all connections, since a thread that stays awake would be in the way of any other."""

    def __init__(self) -> None:
        self._latest = -1, 0.0
        """The descriptor that was answered last, and when."""

    def after_reply(self, descriptor: int, arrived: float) -> None:
        """If the request came straight after the last reply, wait a moment for the next."""
        before, replied = self._latest
        self._latest = latest = descriptor, monotonic()
        if before != descriptor or arrived - replied > SECONDS:
            return
        readable = select.poll()
        readable.register(descriptor, select.POLLIN)
        while not readable.poll(0) and self._latest is latest and monotonic() - latest[1] < SECONDS:
            os.sched_yield()  # the client may be waiting for this very core
