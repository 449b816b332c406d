"""Tells a device that is lost from one command that failed."""

import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from clinfer.errors import DeviceError
from clinfer_server.runtime.devices import OpenDevice

log = logging.getLogger(__name__)


class DeviceWatch:
    """A device is lost once it hangs, or fails the simplest command. Only a new process can bring it back."""

    def __init__(
        self,
        devices: Sequence[OpenDevice],
        max_run_seconds: float,
        go_on_without: Callable[[OpenDevice], None],
    ) -> None:
        """`go_on_without` is called once for each device that is lost, but for the last."""
        self.lost = threading.Event()
        """Set once every device is."""
        self._devices = devices
        self._max_run_seconds = max_run_seconds
        self._go_on_without = go_on_without
        self._lock = threading.Lock()
        for device in devices:
            device.backend.context.watchdog.start(max_run_seconds, partial(self._give_up, device))

    def diagnosed(self, error: DeviceError) -> DeviceError:
        """A driver gives the same codes for one bad kernel and for a lost device, so each one is tried."""
        lost = [each for each in self._devices if not (each.is_lost or each.backend.context.responds())]
        for device in lost:
            self._lose(device)
        if self.lost.is_set():
            return DeviceError(f"the device was lost: {error}. After a restart, load and import again")
        return DeviceError(f"device {lost[0]} was lost: {error}") if lost else error

    @contextmanager
    def checking(self) -> Iterator[None]:
        try:
            yield
        except DeviceError as error:
            raise self.diagnosed(error) from None

    def _give_up(self, device: OpenDevice) -> None:
        log.error(
            "a run has been on the device for over %g s more than its size explains (--max-run-seconds)",
            self._max_run_seconds,
        )
        self._lose(device)

    def _lose(self, device: OpenDevice) -> None:
        with self._lock:
            if device.is_lost:
                return
            device.is_lost = True
            is_last = all(each.is_lost for each in self._devices)
        if is_last:
            self.lost.set()
        else:
            log.error("device %s was lost; the others go on, and only a restart can open it again", device)
            self._go_on_without(device)
