"""Waiting for a queue's commands. A coroutine is suspended meanwhile, and a thread blocks."""

from ctypes import byref, c_int, c_size_t, c_void_p, sizeof

import pyopencl as cl

from clinfer_server.backends.coroutines import in_coroutine, suspend_until
from clinfer_server.backends.opencl.device import driver

_STATUS = int(cl.event_info.COMMAND_EXECUTION_STATUS), c_size_t(sizeof(c_int))


def finish(queue: c_void_p) -> int:
    """The driver's status. The marker only says when `clFinish` will return at once."""
    if in_coroutine() and not driver.enqueue_marker(queue, 0, None, byref(marker := c_void_p())):
        state = c_int()
        query = marker, *_STATUS, byref(state), None
        if not driver.flush(queue):
            # CL_COMPLETE is 0, and a command that failed has a negative state.
            suspend_until(lambda: bool(driver.event_info(*query)) or state.value <= 0)
        driver.release_event(marker)
    status: int = driver.finish(queue)
    return status
