"""A sequence: runs of one network that hand their state on, in the server."""

import secrets
import threading
import weakref
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from time import monotonic
from typing import TYPE_CHECKING, Any, Self

from clinfer.client_state import ClientState
from clinfer.errors import DeadlineExceededError, InvalidArgumentError
from clinfer.retention import Step

if TYPE_CHECKING:
    from clinfer.network import Destinations, Inputs, Network


class Steps:
    """Numbers a sequence's steps, one at a time.

    Each names the last that succeeded here. So a step that timed out, or whose reply was lost, is undone by
    the next, and a step can be sent twice.
    """

    def __init__(self, state: ClientState) -> None:
        self._state = state
        self._id = secrets.token_hex(16)
        self._attempts = self._succeeded = 0
        self._abandon = weakref.finalize(self, state.unused.append, self._id)

    @contextmanager
    def next(self) -> Iterator[Step]:
        if not self._abandon.alive:
            raise InvalidArgumentError("the sequence is closed; start another with net.sequence()")
        self._attempts = number = self._attempts + 1
        yield Step(self._id, number, self._succeeded, starts=not self._succeeded)
        self._succeeded = number

    def close(self) -> None:
        if self._abandon.detach() and self._attempts:
            self._state.release(self._id)


class Sequence:
    """Made by `Network.sequence`. Threads that share one take turns."""

    def __init__(self, network: "Network", state: ClientState) -> None:
        self._network = network
        self._steps = Steps(state)
        self._turn = threading.Lock()

    def run(
        self,
        inputs: "Inputs",
        outputs: "Destinations | None" = None,
        *,
        keep: Collection[str] = (),
        timeout: float | None = None,
    ) -> dict[str, Any]:
        """One step, as `Network.run`. If it raises, the next step finds the state as it was."""
        network, began = self._network, monotonic()
        if not self._turn.acquire(timeout=-1 if timeout is None else min(max(timeout, 0), 1e9)):
            raise DeadlineExceededError("the deadline passed while an earlier step of the sequence ran")
        try:
            with self._steps.next() as step:
                call = network._prepare(inputs, outputs, network._retention(keep, step))
                return network._results(call(timeout and timeout - (monotonic() - began), None), keep)
        finally:
            self._turn.release()

    def close(self) -> None:
        """Free the state."""
        self._steps.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
