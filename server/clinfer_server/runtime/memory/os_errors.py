"""The system's errors about shared memory, as a caller gets them."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager

from clinfer.errors import InvalidArgumentError, ResourceExhaustedError


@contextmanager
def translated(action: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        exhausted = error.errno in (errno.ENOMEM, errno.ENOSPC, errno.EDQUOT, errno.EMFILE, errno.ENFILE)
        kind = ResourceExhaustedError if exhausted else InvalidArgumentError
        raise kind(f"cannot {action}: {error.strerror}") from None
