"""What things cost on a GPU. OpenCL reports none of this, so each row in `targets.choice` gives its own."""

from dataclasses import dataclass

from clinfer_server.backends.opencl.compiler.costs import Rates


@dataclass(frozen=True)
class GpuCosts:
    float32: Rates
    float16: Rates
    multiplications: float
    """Multiply-adds per cycle of a compute unit, without matrix instructions."""
    fetched_bytes: float
    """Bytes per cycle that a compute unit can copy from global to local memory."""
    fetch_cycles: float
    """The latency of such a copy."""
    # What limits occupancy. The work-groups that are resident on one compute unit share these:
    registers: int
    local_memory: int
    items: int
