"""The one place where an exception becomes what a caller is told."""

import logging
from typing import NoReturn

import grpc

from clinfer.errors import CancelledError, Error, InternalError, ResourceExhaustedError
from clinfer.wire import status

log = logging.getLogger(__name__)


def public(exception: Exception) -> Error:
    """Only clinfer's own messages are fit for callers; any other goes to the log."""
    if isinstance(exception, Error):
        return exception
    if isinstance(exception, grpc.RpcError):  # raised by a stream of requests whose sender has gone
        return CancelledError("the caller ended the call")
    if isinstance(exception, MemoryError):
        return ResourceExhaustedError("the server ran out of memory for this request")
    log.error("a request failed unexpectedly", exc_info=exception)
    return InternalError("the server failed unexpectedly; its log has the details")


def abort(context: grpc.ServicerContext, exception: Exception) -> NoReturn:
    error = public(exception)
    described = status.to_proto(error)
    context.set_trailing_metadata(((status.KIND_KEY, described.kind),))
    context.abort(status.code_of(error), described.message)
