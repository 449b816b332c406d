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


def default_count() -> int:
    return count_for(usable_cores())


def count_for(cores: int) -> int:
    return min(cores // 2, _MOST) if cores >= _FEWEST_CORES else 0


def usable_cores(group: Path = Path("/sys/fs/cgroup")) -> int:
    """Those that this process may run on, or fewer if its container has a quota."""
    cores = len(os.sched_getaffinity(0))
    for files in _QUOTA_FILES:
        with suppress(OSError, ValueError):  # "max"
            quota, period = (int(word) for file in files for word in (group / file).read_text().split())
            if quota > 0:
                cores = min(cores, math.ceil(quota / period))
    return cores
