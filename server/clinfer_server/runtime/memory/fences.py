"""Waiting for the devices that are still using a request's dma-bufs, as a decoder may be.

A request does so before it is queued, so that the network's other requests go ahead.
"""

from time import monotonic

from clinfer.errors import DeadlineExceededError, InvalidArgumentError
from clinfer_server.backends.cancellation import POLL_SECONDS, check_wanted
from clinfer_server.runtime.memory.views import DmaBufView
from clinfer_server.runtime.request import Request

_MOST_SECONDS = 10


def is_fenced(request: Request, seconds: float = 0) -> bool:
    """Whether a device is writing an input or using an output, even after a wait of that long."""
    return any(
        isinstance(tensor, DmaBufView) and tensor.dma_buf.is_fenced(seconds, writes=writes)
        for tensors, writes in ((request.values, False), (request.targets, True))
        for tensor in tensors.values()
    )


def wait_for_fences(request: Request) -> None:
    limit = monotonic() + _MOST_SECONDS
    while is_fenced(request, min(POLL_SECONDS, max(request.deadline - monotonic(), 0))):
        check_wanted(request.cancelled)
        if monotonic() >= request.deadline:
            raise DeadlineExceededError(
                "the deadline passed while another device was using the dma-buf; nothing was run"
            )
        if monotonic() >= limit:
            raise InvalidArgumentError(f"another device was still using the dma-buf after {_MOST_SECONDS} s")
