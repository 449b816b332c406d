"""What things cost on a GPU. OpenCL reports none of this, so each row in `targets.choice` names its own."""

from dataclasses import dataclass

from clinfer_server.backends.opencl.compiler.costs import Rates


@dataclass(frozen=True)
class GpuCosts:
    float32: Rates
    float16: Rates
    multiplications: float
    """For each cycle of a compute unit, without matrix instructions."""
    fetched_bytes: float
    """Into local memory, for each cycle of a compute unit."""
    fetch_cycles: float
    """From asking for a tile until it has landed."""
    # What the groups that are resident on one compute unit share:
    registers: int
    local_memory: int
    items: int
