"""Known-answer tests of imports: whether the device works on the very memory that the host does."""

import mmap
from collections.abc import Callable
from contextlib import closing
from ctypes import c_size_t
from typing import TypeAlias

import numpy as np
import pyopencl as cl

from clinfer.shared_memory import SharedMemory
from clinfer.tensor_info import Array
from clinfer_server.backends.opencl.device import driver
from clinfer_server.backends.opencl.device.buffers import Memory, transfer
from clinfer_server.backends.opencl.device.device_context import DeviceContext

Copy: TypeAlias = Callable[[DeviceContext, Memory, Memory, int], None]
"""Has the device copy that many bytes from one buffer to another, and waits."""

_COPY_KERNEL = """\
kernel void copy_bytes(global const uchar* source, global uchar* target) {
    target[get_global_id(0)] = source[get_global_id(0)];
}
"""


def copy_by_command(context: DeviceContext, source: Memory, target: Memory, size: int) -> None:
    queue = context.queue()
    with context.watchdog, driver.reporting("test an import"):
        cl.enqueue_copy(queue, target.buffer, source.buffer, byte_count=size)
        queue.finish()


def copy_by_kernel(context: DeviceContext, source: Memory, target: Memory, size: int) -> None:
    kernel, queue = driver.KernelHandle(context.build([_COPY_KERNEL])[0], "copy_bytes"), context.queue()
    kernel.set_buffer(0, source.buffer)
    kernel.set_buffer(1, target.buffer)
    launch = driver.handle(kernel), 1, None, (c_size_t * 1)(size), None, 0, None, None
    with context.watchdog:
        transfer(driver.handle(queue), [(driver.enqueue_kernel, launch), (driver.finish, ())])


def is_used_in_place(
    context: DeviceContext, make: Callable[[Array], Memory], copy: Copy, alignment: int, size_multiple: int
) -> bool:
    """Whether each side sees what the other wrote, with no transfer, in memory no better aligned than that.

    The memory is a memfd's, as clients' is: some drivers use only private pages in place.
    """
    layout = (2 * mmap.PAGESIZE + size_multiple,), np.uint8, alignment
    source, target = (SharedMemory(4 * mmap.PAGESIZE).tensor(*layout).array for _ in range(2))
    with closing(make(source)) as source_memory, closing(make(target)) as target_memory:
        for seed in range(2):  # a driver may copy at the first use
            source[...] = np.random.default_rng(seed).integers(1, 256, source.size)
            copy(context, source_memory, target_memory, source.size)
            if not np.array_equal(source, target):
                return False
    return True


def read_by_kernel(context: DeviceContext, memory: Memory, size: int) -> Array:
    contents = np.empty(size, np.uint8)
    with closing(Memory(context.allocate(size))) as copy:
        copy_by_kernel(context, memory, copy, size)
        queue = context.queue()
        with context.watchdog:
            transfer(driver.handle(queue), [copy.read(contents), (driver.finish, ())])
    return contents
