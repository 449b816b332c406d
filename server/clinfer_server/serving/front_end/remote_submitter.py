"""Workloads over a channel: the front end's end, which submits them, and the engine's, which answers."""

import itertools
import threading
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from clinfer.errors import CancelledError, Error, ResourceExhaustedError
from clinfer_server.serving.failures import picklable, public
from clinfer_server.serving.front_end.arena import IN_MESSAGE_BYTES, Arena, Block, Packed
from clinfer_server.serving.front_end.channel import Channel
from clinfer_server.serving.grpc.held_bytes import MAX_HELD_BYTES
from clinfer_server.serving.workload import Cancellable, Completion, Origin, Result, Submitter, Workload

if TYPE_CHECKING:
    from clinfer_server.runtime import RunSlot


class RemoteSubmitter:
    """In the front end. A workload's block of `inputs` is not used again until the engine has answered."""

    def __init__(self, channel: Channel, inputs: Arena, outputs: Arena) -> None:
        self._channel, self._inputs, self._outputs = channel, inputs, outputs
        self._numbers = itertools.count()
        self._pending: dict[int, tuple[Cancellable, Completion, Block | None]] = {}
        self._pending_bytes = 0
        self._unused: list[Block] = []
        """Blocks of `outputs` that have been sent on. The next workload tells the engine."""
        self._lock = threading.Lock()
        """It also keeps a cancellation from overtaking its workload."""

    def submit(
        self, workload: Workload, origin: Origin, arrived: float, call: Cancellable, done: Completion
    ) -> None:
        if self._pending_bytes > MAX_HELD_BYTES:  # of calls that have ended too, if the engine has stalled
            done(ResourceExhaustedError("the engine has yet to answer earlier requests; try again later"))
            return
        network, inputs, *rest, error = workload
        packed: Packed = None, {}
        try:
            packed = self._inputs.pack(inputs)
        except Exception as exception:
            error = public(exception)
        number = next(self._numbers)
        with self._lock:
            self._pending[number] = call, done, packed[0]
            self._pending_bytes += _size_of(packed[0])
            if call.has_ended():
                error = CancelledError("the request was cancelled")
            unused = [self._unused.pop() for _ in range(len(self._unused))]
            rest.append(error and picklable(error))
            self._channel.send("submit", number, network, packed, rest, tuple(origin), arrived, unused)

    def cancel(self, call: Cancellable) -> None:
        with self._lock:
            if numbers := [number for number, (owner, _, _) in self._pending.items() if owner is call]:
                self._channel.send("abandon", numbers)

    def answer(self, number: int, outcome: Packed | Error, version: str = "") -> None:
        with self._lock:
            _, done, block = self._pending.pop(number)
            self._pending_bytes -= _size_of(block)
        if block:
            self._inputs.free(block)
        if isinstance(outcome, Error):
            done(outcome)
            return
        try:
            outputs = self._outputs.unpack(outcome, self._unused)
        except Exception as exception:
            done(public(exception))
        else:
            done(Result(outputs, version))


def _size_of(block: Block | None) -> int:
    return block[1] if block else IN_MESSAGE_BYTES


class RemoteWorkloads:
    """In the engine: the workloads of one front end."""

    def __init__(self, channel: Channel, inputs: Arena, outputs: Arena, submitter: Submitter) -> None:
        self._channel, self._inputs, self._outputs = channel, inputs, outputs
        self._submitter = submitter
        self.wanted: set[int] = set()
        """Those that are neither answered nor abandoned."""

    def submit(
        self,
        number: int,
        network: str,
        packed: Packed,
        rest: Sequence[Any],
        origin: Sequence[Any],
        arrived: float,
        unused: Sequence[Block],
    ) -> "RunSlot | None":
        for block in unused:
            self._outputs.free(block)
        try:
            workload = Workload(network, self._inputs.unpack(packed), *rest)
        except Exception as exception:
            workload = Workload(network, error=public(exception))
        self.wanted.add(number)
        call, done = _Pending(self.wanted, number), partial(self._answer, number)
        return self._submitter.submit(workload, Origin(*origin), arrived, call, done)

    def abandon(self, numbers: Sequence[int]) -> None:
        self.wanted.difference_update(numbers)

    def _answer(self, number: int, outcome: Result | Error) -> None:
        self.wanted.discard(number)
        if isinstance(outcome, Error):
            self._channel.send("answer", number, picklable(outcome))
            return
        try:
            self._channel.send("answer", number, self._outputs.pack(outcome.outputs), outcome.version)
        except Exception as exception:
            self._answer(number, public(exception))


class _Pending:
    """A thread keeps its last request's, so it must not lead to the arenas."""

    __slots__ = ("_number", "_wanted")

    def __init__(self, wanted: set[int], number: int) -> None:
        self._wanted, self._number = wanted, number

    def has_ended(self) -> bool:
        return self._number not in self._wanted
