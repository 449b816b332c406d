"""How many front ends a server starts by default."""

import math
import os
from contextlib import suppress
from pathlib import Path

_FEWEST_CORES = 6
"""With fewer, the engine, the device's driver and the callers need them all."""
_MOST = 8
"""More can read requests faster than one engine can take them."""
_QUOTA_FILES = (("cpu.max",), ("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"))
"""In versions 2 and 1 of control groups: the processor time allowed in each period, and the period."""


def default_count(cores: int, device_kind: str | None) -> int:
    """0 where networks run on the processor: they need the cores, and are slower than one front end."""
    if device_kind in (None, "cpu") or cores < _FEWEST_CORES:
        return 0
    return min(cores // 2, _MOST)


def usable_cores(group: Path = Path("/sys/fs/cgroup")) -> int:
    """Those that this process may run on, or fewer if its container has a quota."""
    cores = len(os.sched_getaffinity(0))
    for files in _QUOTA_FILES:
        with suppress(OSError, ValueError):  # "max"
            quota, period = (int(word) for file in files for word in (group / file).read_text().split())
            if quota > 0:
                cores = min(cores, math.ceil(quota / period))
    return cores
