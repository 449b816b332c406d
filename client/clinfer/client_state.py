"""The state that a client shares with its networks and bindings: the runtime, and the futures' threads."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from time import monotonic

from clinfer.errors import DeadlineExceededError, NotFoundError, UnavailableError
from clinfer.runtime_api import Outputs, Pending, PreparedCall, RuntimeApi

MAX_IN_FLIGHT = 64
"""Further futures wait in the client."""
_MOST_RELEASED = 4096
"""In one message."""


class ClientState:
    def __init__(self, api: RuntimeApi) -> None:
        self.api = api
        self.abandoned: list[list[str]] = []
        """The import ids of dropped bindings. A finaliser must not do I/O, so they are cleared later."""
        self.unused: list[str] = []
        """The same for device tensors and sequences. The next request that makes any carries these."""
        self._threads = ThreadPoolExecutor(MAX_IN_FLIGHT, "clinfer-future")

    def submit(self, call: PreparedCall, timeout: float | None) -> Future[Outputs]:
        self.api.check_usable()
        future = Pending()
        try:
            self._threads.submit(_resolve, future, call, None if timeout is None else monotonic() + timeout)
        except RuntimeError as error:
            raise UnavailableError(f"the client takes no more requests: {error}") from None
        return future

    def clear(self, ids: Sequence[str], *, wait: bool = True) -> None:
        with suppress(NotFoundError, UnavailableError):  # they went with their network or connection
            self.api.clear_imported(ids, wait=wait)

    def clear_abandoned(self) -> None:
        with suppress(IndexError):
            while True:
                self.clear(self.abandoned.pop(), wait=False)

    def take_unused(self) -> tuple[str, ...]:
        ids: list[str] = []
        with suppress(IndexError):
            while len(ids) < _MOST_RELEASED:
                ids.append(self.unused.pop())
        return tuple(ids)

    def release(self, own: str) -> None:
        with suppress(UnavailableError):  # it went with the session
            self.api.release([own, *self.take_unused()])

    def close(self) -> None:
        self._threads.shutdown(wait=False)
        self.api.close()


def _resolve(future: Pending, call: PreparedCall, deadline: float | None) -> None:
    """The future stays pending until it has a result, so that it can be cancelled all the way."""
    try:
        timeout = None if deadline is None else deadline - monotonic()
        if timeout is not None and timeout <= 0:
            raise DeadlineExceededError("the deadline passed before the request was sent")
        outputs = {} if future.cancelled() else call(timeout, future)
    except Exception as error:
        if future.commit():
            future.set_exception(error)
    else:
        if future.commit():
            future.set_result(outputs)
