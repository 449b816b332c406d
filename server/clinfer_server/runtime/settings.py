"""What an administrator chooses for a whole runtime."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import platformdirs

from clinfer.defaults import BACKENDS, MAX_RUN_SECONDS, Precision


@dataclass(frozen=True)
class Settings:
    device: str | Sequence[str] | None = None
    """Selects the OpenCL device, or one for each of several selectors. Without it, a GPU is preferred."""
    backends: Sequence[str] = BACKENDS
    """The preference list of networks that bring none. Without `opencl` in it, no device is opened."""
    precision: Precision = "fp32"
    portable: bool = False
    """Use the plain OpenCL C 1.2 kernels that any GPU runs, whatever this device could do better."""
    cache_dir: Path | str | None = None
    queue_depth: int = 384
    """How many requests may wait for one network: one each of 256 callers, and what streams read ahead."""
    max_networks: int = 256
    max_imports: int = 4096
    """How many imports one client may hold."""
    max_device_tensors: int = 4096
    """How many one client may hold."""
    max_sequences: int = 16384
    """Of one network."""
    idle_seconds: float = 600
    """How long an unused sequence lasts unless its network says, and a device tensor outside any session."""
    max_tensor_bytes: int = 4 << 30
    max_request_bytes: int | None = None
    """Of all inline requests in flight. Without it, half of the container's or machine's memory."""
    max_device_bytes: int | None = None
    """Of all networks on one device. Without it, nine tenths of what the device has."""
    max_worker_bytes: int | None = None
    """Of one network on `cpu` or `reference`. Without it, 3/4 of the container's or machine's memory."""
    max_run_seconds: float = MAX_RUN_SECONDS
    """A device that takes longer over one run counts as lost."""
    concurrent_loads: int = 4
    load_queue_depth: int = 60
    """How many more loads may wait to start."""
    loop_seconds: float = 60
    """How long a Loop may run for one request."""

    @property
    def cache_folder(self) -> Path:
        return Path(self.cache_dir or platformdirs.user_cache_path("clinfer"))
