"""A roofline cost model, for passes that choose between plans."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Rates:
    """A device's rates at one precision. `flops`, `memory_bytes` and `bus_bytes` are per second."""

    element_bytes: int
    flops: float
    memory_bytes: float
    bus_bytes: float
    kernel_seconds: float
    """The fixed cost of a kernel on the device."""
    launch_seconds: float
    """The host's time for a launch when it is idle; `busy_launch_seconds` is that under load."""
    busy_launch_seconds: float

    def seconds(self, moved_bytes: int, flops: int) -> float:
        return moved_bytes / self.memory_bytes + flops / self.flops
