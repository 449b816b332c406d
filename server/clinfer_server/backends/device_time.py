"""When a run was on its device, for traces."""

from contextvars import ContextVar
from dataclasses import dataclass


@dataclass(slots=True)
class DeviceTime:
    """From the first upload to the last download, by `time.monotonic`. With no `device`, it used none."""

    device: str = ""
    began: float = 0.0
    ended: float = 0.0

    def add(self, device: str, began: float, ended: float) -> None:
        self.device, self.began, self.ended = device, self.began or began, ended


device_time: ContextVar[DeviceTime | None] = ContextVar("device_time", default=None)
"""Set during a run that is traced."""
