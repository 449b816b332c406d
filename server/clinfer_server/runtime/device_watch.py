"""Tells a device that is lost from one command that failed."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from clinfer.errors import DeviceError

if TYPE_CHECKING:
    from clinfer_server.backends.opencl.device.device_context import DeviceContext

log = logging.getLogger(__name__)


class DeviceWatch:
    def __init__(self, context: "DeviceContext | None", max_run_seconds: float) -> None:
        self.lost = threading.Event()
        """Set once the device hangs, or fails the simplest command. Only a new process can bring it back."""
        self._context = context
        self._max_run_seconds = max_run_seconds
        if context:
            context.watchdog.start(max_run_seconds, self._give_up)

    def diagnosed(self, error: DeviceError) -> DeviceError:
        """A driver gives the same codes for one bad kernel and for a lost device, so the device is tried."""
        if not self._context or self._context.responds():
            return error
        self.lost.set()
        return DeviceError(f"the device was lost: {error}. After a restart, load and import again")

    @contextmanager
    def checking(self) -> Iterator[None]:
        try:
            yield
        except DeviceError as error:
            raise self.diagnosed(error) from None

    def _give_up(self) -> None:
        log.error(
            "a run has been on the device for over %g s more than its size explains (--max-run-seconds)",
            self._max_run_seconds,
        )
        self.lost.set()
