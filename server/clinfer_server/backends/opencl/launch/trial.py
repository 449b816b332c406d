"""Trying each built kernel on its device, which may allow it less than the device's own limits.

A driver says so in one of three ways: a lower limit for the kernel, a failed build, or a refused launch.
"""

import ctypes
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import NamedTuple
from uuid import uuid4

import pyopencl as cl

from clinfer.errors import DeviceError
from clinfer_server.backends.cgroups import usable_cores
from clinfer_server.backends.opencl.compiler.codegen.kernel import KernelText
from clinfer_server.backends.opencl.compiler.codegen.limits import fits, lowered
from clinfer_server.backends.opencl.compiler.passes.kernel_spec import KernelLimits
from clinfer_server.backends.opencl.device import driver
from clinfer_server.backends.opencl.device.build_pool import BuildFailedError
from clinfer_server.backends.opencl.device.device_context import DeviceContext, Program
from clinfer_server.backends.opencl.launch.launcher import launch_arguments
from clinfer_server.backends.opencl.launch.program import PACK, TRIAL_OFFSET, pack_count, source_of
from clinfer_server.backends.protocol import Progress

_REFUSALS = (
    cl.status_code.INVALID_WORK_GROUP_SIZE,
    cl.status_code.INVALID_WORK_ITEM_SIZE,
    cl.status_code.OUT_OF_RESOURCES,
)


class Accepted(NamedTuple):
    program: Program
    group_size: int
    """To launch it with."""


class Rejected(NamedTuple):
    reason: str
    limits: KernelLimits | None
    """To generate it again with, or None if that would not help."""


class KernelsRejectedError(DeviceError):
    def __init__(self, kernels: Mapping[str, Rejected]) -> None:
        super().__init__(next(iter(kernels.values())).reason)
        self.kernels = kernels
        """By name."""


def build_and_try(
    context: DeviceContext, kernels: Sequence[KernelText], progress: Progress | None
) -> list[Accepted]:
    """Raises KernelsRejectedError with all that do not fit, so that they are generated again together."""
    distinct = {kernel.name: _for_device(context, kernel) for kernel in kernels}
    accepted: dict[str, Accepted] = {}
    rejected: dict[str, Rejected] = {}
    report = progress or (lambda done, total: None)
    report(0, len(distinct))
    queue = context.queue()
    with ThreadPoolExecutor(usable_cores()) as threads:  # they only wait for the build workers
        programs = threads.map(partial(_build, context), distinct.values())
        for kernel, built in zip(distinct.values(), programs, strict=True):
            outcome = built if isinstance(built, Rejected) else _try(context, queue, kernel, built)
            if isinstance(outcome, Rejected):
                rejected[kernel.name] = outcome
            else:
                accepted[kernel.name] = outcome
                report(len(accepted), len(distinct))
    if rejected:
        raise KernelsRejectedError(rejected)
    return [accepted[kernel.name] for kernel in kernels]


def group_sizes(kernel: KernelText, reported: KernelLimits) -> list[int]:
    """Those that the kernel can be launched with, within the driver's limits for it. The largest is first."""
    size = kernel.group_size
    sizes = range(size, 0, -1) if kernel.launching.any_group_size else [size]
    return [
        each for each in sizes if size % each == 0 and fits(KernelLimits(each, kernel.local_bytes), reported)
    ]


def _for_device(context: DeviceContext, kernel: KernelText) -> KernelText:
    """A trial launch returns early, which PoCL miscompiles if work-items cooperate. A CPU needs none."""
    if context.device.kind == "cpu" and not kernel.launching.any_group_size:
        return kernel._replace(launching=kernel.launching._replace(has_trial=False))
    return kernel


def _build(context: DeviceContext, kernel: KernelText) -> Program | Rejected:
    device = context.device.handle
    # Each pack is aligned to its size.
    pack_bytes, pointer_bytes = PACK * 4, kernel.tensor_count * device.address_bits // 8
    needed = (-(-pointer_bytes // pack_bytes) + pack_count(kernel)) * pack_bytes
    if needed > (limit := device.max_parameter_size):
        return Rejected(f"its kernel has {needed:,} bytes of arguments; the device allows {limit:,}", None)
    build = partial(context.build, [source_of(kernel)], creates_kernels=True)
    with suppress(BuildFailedError):  # lower limits are kept, so only a failure that recurs may cause them
        return build()[0]
    try:
        return build()[0]
    except BuildFailedError as error:
        if not (limits := lowered(kernel.needs)):
            _check_compiler(context)
        return Rejected(str(error), limits)


def _check_compiler(context: DeviceContext) -> None:
    """One that can build nothing, as on a full disk, must fail the load and not refuse each node in turn."""
    context.build([f"kernel void uncached_{uuid4().hex}(global int* x) {{ *x = 0; }}"])


def _try(
    context: DeviceContext, queue: cl.CommandQueue, kernel: KernelText, program: Program
) -> Accepted | Rejected:
    """The reported limits are not enough: some drivers only repeat the group size that a kernel declares."""
    handle = driver.KernelHandle(program, kernel.name)
    reported = _reported_limits(context, kernel, handle)
    reason = (
        f"the driver allows its kernel {reported.group_size} work-items"
        f" and {reported.local_memory:,} bytes of local memory"
    )
    for position in range(kernel.tensor_count):
        handle.set_buffer(position, None)
    numbers = (ctypes.c_uint * PACK)(TRIAL_OFFSET)
    driver.set_arguments(handle.argument(kernel.tensor_count + i, numbers) for i in range(pack_count(kernel)))
    for size in group_sizes(kernel, reported):
        if not kernel.launching.has_trial:
            return Accepted(program, size)
        launch = partial(_launch, context, queue, handle, size)
        if (status := launch()) in _REFUSALS:  # as with a build, it must recur
            status = launch()
        if not status:
            return Accepted(program, size)
        if status not in _REFUSALS or not context.responds():
            raise driver.failure(status, "launch a kernel")
        reason = f"the driver refuses to launch its kernel ({driver.status_name(status)})"
    return Rejected(reason, lowered(kernel.needs, reported))


def _launch(context: DeviceContext, queue: cl.CommandQueue, handle: driver.KernelHandle, size: int) -> int:
    """The status of one work-group."""
    with context.watchdog:
        arguments = launch_arguments(queue, handle, ctypes.c_size_t(size), size)
        status: int = driver.enqueue_kernel(*arguments, None) or driver.finish(driver.handle(queue))
    return status


def _reported_limits(context: DeviceContext, kernel: KernelText, handle: driver.KernelHandle) -> KernelLimits:
    """Any local memory that the driver adds to the kernel's own leaves it that much less."""
    device = context.device.handle
    group_size, used = handle.limits(device)
    return KernelLimits(group_size, device.local_mem_size - max(0, used - kernel.local_bytes))
