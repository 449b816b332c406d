"""The order in which a kernel's limits are lowered, when it does not fit a device.

Each step rules out the kernel that failed, and a limit never rises again. So the steps end, at the latest at
one work-item with no local memory.
"""

from clinfer_server.backends.opencl.compiler.passes.kernel_spec import KernelLimits

_LEAST_COOPERATING_ITEMS = 64
"""A smaller group gains too little from local memory to be worth another build."""


def fits(needs: KernelLimits, limits: KernelLimits) -> bool:
    limits = _attainable(limits)
    return needs.group_size <= limits.group_size and needs.local_memory <= limits.local_memory


def lowered(needs: KernelLimits, reported: KernelLimits | None = None) -> KernelLimits | None:
    """The limits to try after a kernel with those needs failed, or None if it is as small as can be.

    `reported` is what the driver allows that kernel. It gives no such cause for a failed build or launch.
    """
    if reported and not fits(needs, reported):
        return _attainable(reported._replace(group_size=min(needs.group_size, reported.group_size)))
    if needs.local_memory and needs.group_size > _LEAST_COOPERATING_ITEMS:
        return needs._replace(group_size=needs.group_size // 2)
    if needs.local_memory:
        return needs._replace(local_memory=0)
    return KernelLimits(max(1, needs.group_size // 4), 0) if needs.group_size > 1 else None


def _attainable(limits: KernelLimits) -> KernelLimits:
    """A driver may report less than the smallest kernel needs. Only a launch can then rule that one out."""
    return KernelLimits(max(1, limits.group_size), max(0, limits.local_memory))
