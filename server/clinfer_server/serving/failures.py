"""The one place where an exception becomes what a caller is told."""

import logging

from clinfer.errors import Error, InternalError, ResourceExhaustedError
from clinfer.wire import status
from clinfer_server.media.preprocessor import StalePreprocessorError
from clinfer_server.tracebacks import detached

log = logging.getLogger(__name__)


def public(exception: Exception) -> Error:
    """Only clinfer's own messages are fit for callers; any other goes to the log."""
    if isinstance(exception, Error):
        return detached(exception)
    if isinstance(exception, MemoryError):
        return ResourceExhaustedError("the server ran out of memory for this request")
    log.error("a request failed unexpectedly", exc_info=exception)
    return InternalError("the server failed unexpectedly; its log has the details")


def picklable(error: Error) -> Error:
    """As the caller would get it: of a public class, with nothing but its message."""
    if isinstance(error, StalePreprocessorError):  # which is for a front end, not for a caller
        return error
    return status.from_proto(status.to_proto(error))
