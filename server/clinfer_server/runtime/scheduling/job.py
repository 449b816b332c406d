"""A job: a request that was submitted with a completion."""

import math
import threading
from collections.abc import Callable, Hashable
from time import monotonic
from typing import TYPE_CHECKING, Generic, TypeAlias, TypeVar

from clinfer.errors import CancelledError, DeadlineExceededError, Error
from clinfer.runtime_api import Outputs
from clinfer_server.runtime.request import Request

if TYPE_CHECKING:
    from clinfer_server.runtime.batching.policy import Block
    from clinfer_server.runtime.scheduling.scheduler import RunSlot

T = TypeVar("T")

Outcome: TypeAlias = Outputs | Exception
Completion: TypeAlias = Callable[[Outcome], None]
"""Called once, on any thread. It must not wait, since the network's next run may follow on that thread."""


class Job:
    __slots__ = ("alone", "block", "caller", "done", "event_loop", "queued_at", "request", "run")

    def __init__(
        self, request: Request, run: Callable[[Request], Outputs], done: Completion, caller: Hashable = None
    ) -> None:
        self.request, self.run, self.done, self.caller = request, run, done, caller
        self.queued_at = 0.0
        """When it joined the queue, if it did."""
        self.event_loop: Callable[[RunSlot], None] | None = None
        """Takes its slot, if it was queued by a loop that runs coroutines."""
        self.alone = False
        """Whether it joins no batch."""
        self.block: Block | None = None
        """What it would add to a batch, once the batcher has looked."""

    def reason_to_drop(self, where: str = "in the queue; nothing was run") -> Error | None:
        """Why nobody wants the result any more."""
        request = self.request
        if request.deadline < math.inf and monotonic() >= request.deadline:
            return DeadlineExceededError(f"the deadline passed {where}")
        policy = request.queue_policy
        if policy and not policy.delays and self.queued_at and monotonic() - self.queued_at >= policy.timeout:
            return DeadlineExceededError(f"the model's timeout of {policy.timeout:g} s passed {where}")
        if request.cancelled and request.cancelled():
            return CancelledError("the request was cancelled")
        return None

    def complete(self, outcome: Outcome) -> None:
        self.done(outcome)


class Waiter(Generic[T]):
    """A completion that one thread waits for. It costs a tenth of a `Future`."""

    __slots__ = ("_is_done", "_is_interrupted", "_outcome")

    def __init__(self) -> None:
        self._is_interrupted = False
        self._is_done = threading.Lock()
        self._is_done.acquire()

    def __call__(self, outcome: T | Exception) -> None:
        self._outcome = outcome
        self._is_done.release()

    def is_interrupted(self) -> bool:
        return self._is_interrupted

    def result(self) -> T:
        try:
            self._is_done.acquire()
        except BaseException:  # KeyboardInterrupt, after which the job must not go on using its memory
            self._is_interrupted = True
            if not hasattr(self, "_outcome"):
                self._is_done.acquire()
            raise
        # An exception that its own traceback leads back to would keep the request's memory mapped.
        outcome = self._outcome
        del self._outcome
        try:
            if isinstance(outcome, Exception):
                raise outcome
            return outcome
        finally:
            del outcome
