"""Keeping within a GPU's job timeout: long launches are split into ranges of groups, with flushes between.

A driver times each submission, which may be all that was enqueued since the last flush. Times are upper
bounds, from a kernel's operations and bytes: a needless flush costs microseconds, and a reset costs the
device.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from clinfer.tensor_info import Array
from clinfer_server.backends.opencl.compiler.codegen.kernel import KernelText

MOST_GROUPS = 65_535
"""In one launch. OpenCL has no query for it, and some GPUs count groups in 16 bits."""
_SHARE_OF_TIMEOUT = 0.5
"""For one submission. The display needs its turns too."""


class GroupRange(NamedTuple):
    step: int
    first: int
    groups: int
    flushes_first: bool


class Pacer:
    """Bounds the time of some consecutive kernels, and cuts them into submissions."""

    def __init__(self, kernels: Sequence[KernelText], group_sizes: Sequence[int]) -> None:
        """The kernels have a pace, and are launched with those group sizes."""
        paces = [pace for kernel in kernels if (pace := kernel.launching.pace)]
        self._budget, self._units = paces[0].timeout_seconds * _SHARE_OF_TIMEOUT, paces[0].concurrent_groups
        self._rates = np.array([pace.group_rate for pace in paces])
        pairs = zip(kernels, group_sizes, strict=True)
        self._most_groups = np.array([MOST_GROUPS // (kernel.group_size // size) for kernel, size in pairs])

    def ranges(self, groups: Array, work: Array) -> list[GroupRange] | None:
        """The launches, given each kernel's operations and bytes. None if none is split or flushed."""
        seconds = work / np.maximum(groups, 1) / self._rates
        is_short = (seconds * np.ceil(groups / self._units)).sum() <= self._budget
        if is_short and (groups <= self._most_groups).all():
            return None
        return list(self._ranges(groups.tolist(), seconds.tolist()))

    def _ranges(self, groups: Sequence[int], seconds: Sequence[float]) -> Iterator[GroupRange]:
        """A wave is a group for each compute unit. A kernel's ranges are even, so that none is a remnant."""
        budget, spent = self._budget, 0.0
        for step, (total, wave_seconds) in enumerate(zip(groups, seconds, strict=True)):
            if not total:
                continue
            waves = max(1, int(budget / wave_seconds) if wave_seconds * total > budget else total)
            parts = max(1, -(-total // min(waves * self._units, int(self._most_groups[step]))))
            for part in range(parts):
                first, end = total * part // parts, total * (part + 1) // parts
                cost = -(-(end - first) // self._units) * wave_seconds
                flushes = spent > 0 and spent + cost > budget
                spent = cost if flushes else spent + cost
                yield GroupRange(step, first, end - first, flushes)
