"""What work costs on a GPU: a roofline model, for the passes that weigh one plan against another."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Rates:
    """A device's rates at one precision. Those of bytes and operations are for a second."""

    element_bytes: int
    flops: float
    memory_bytes: float
    bus_bytes: float
    kernel_seconds: float
    """What one more kernel adds on the device, however little it does."""
    launch_seconds: float
    """What a launch takes of an idle host."""
    busy_launch_seconds: float

    def seconds(self, moved_bytes: int, flops: int) -> float:
        return moved_bytes / self.memory_bytes + flops / self.flops
