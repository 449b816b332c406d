"""Dropping the traceback of an error that is passed on as a value."""

from typing import TypeVar

from clinfer.errors import Error

E = TypeVar("E", bound=Exception)


def detached(error: E) -> E:
    """One of clinfer's errors loses its frames. Any other needs them for the log.

    Frames hold tensors, and their callers' frames. One that also holds the error makes a cycle, which would
    keep all that until the garbage collector ran.
    """
    if isinstance(error, Error):
        error.__context__ = error.__cause__ = error.__traceback__ = None
    return error
