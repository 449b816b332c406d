"""The cores and memory that this process may use, which its control groups may limit."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath


def usable_cores(root: Path = Path("/")) -> int:
    """Those that it may run on, or fewer under a quota. Every count of threads or workers follows this."""
    quotas = _limits(root, "cpu", "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
    allowed = (math.ceil(quota / period) for quota, period in quotas if quota > 0)
    return min([len(os.sched_getaffinity(0)), *allowed])


def memory_limits(root: Path = Path("/")) -> list[int]:
    return [limit for (limit,) in _limits(root, "memory", "memory.max", "memory.limit_in_bytes")]


def _limits(root: Path, controller: str, version_2: str, *version_1: str) -> Iterator[list[int]]:
    """The numbers in those files, for this process's group and for each group above it."""
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if controllers and controller not in controllers.split(","):
                continue
            tree, files = (controller, version_1) if controllers else ("", (version_2,))
            for ancestor in (group, *PurePosixPath(group).parents):
                folder = root / f"sys/fs/cgroup/{tree}/{ancestor}"
                with suppress(OSError, ValueError):  # a container sees only part of the tree; "max"
                    yield [int(word) for file in files for word in (folder / file).read_text().split()]
