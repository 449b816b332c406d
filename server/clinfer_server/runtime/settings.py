"""What an operator chooses for a whole runtime."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from clinfer.descriptions import Precision

BACKENDS = ("opencl", "cpu", "reference")


@dataclass(frozen=True)
class Settings:
    device: str | None = None
    """Selects the OpenCL device. Without it, a GPU is preferred."""
    backends: Sequence[str] = BACKENDS
    """The preference list of networks that bring none. Without `opencl` in it, no device is opened."""
    precision: Precision = "fp32"
    portable: bool = False
    """Use the plain OpenCL C 1.2 kernels that any GPU runs, whatever this device could do better."""
    cache_dir: Path | None = None
    queue_depth: int = 256
    """How many requests may wait for one network."""
    max_networks: int = 256
    max_imports: int = 4096
    """How many imports one client may hold."""
    max_tensor_bytes: int = 4 << 30
    loop_seconds: float = 60
    """How long a Loop may run for one request."""
