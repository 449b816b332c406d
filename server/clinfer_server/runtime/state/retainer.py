"""What a request with a `Retention` goes through before the dispatcher, and after it."""

import math
import threading
from collections.abc import Callable, Hashable, Iterable
from concurrent.futures import Executor
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING, Any

from clinfer.errors import DeadlineExceededError, InvalidArgumentError
from clinfer.retention import Retention, Step
from clinfer_server.backends.cancellation import check_wanted
from clinfer_server.backends.run_slot import WouldWaitError
from clinfer_server.runtime.memory.device_tensors import DeviceTensor
from clinfer_server.runtime.network import LoadedNetwork
from clinfer_server.runtime.request import Request
from clinfer_server.runtime.scheduling.job import Completion, Outcome
from clinfer_server.runtime.scheduling.scheduler import RetiredError, RunSlot
from clinfer_server.runtime.state.sequences import Sequence, SequenceTable, lost
from clinfer_server.runtime.state.sessions import TENSOR_PREFIX, Sessions
from clinfer_server.tracebacks import detached

if TYPE_CHECKING:
    from clinfer_server.runtime.dispatcher import Call, Dispatcher

_SWEEP_SECONDS = 1.0


class Retainer:
    def __init__(
        self,
        find: Callable[[str], LoadedNetwork],
        networks: Callable[[], Iterable[LoadedNetwork]],
        sessions: Sessions,
        threads: Executor,
        dispatcher: "Dispatcher",
    ) -> None:
        self.dispatcher, self.sessions, self.threads = dispatcher, sessions, threads
        self._find, self._networks = find, networks
        self._closed = threading.Event()
        self._never_swept = threading.Lock()

    def submit(self, call: "Call", retention: Retention, done: Completion) -> RunSlot | None:
        try:
            if retention.release:
                self.release(retention.release)
            network = call.only_on or self._find(call.network)
            if self._never_swept.acquire(blocking=False):
                threading.Thread(target=self._sweep, name="clinfer-expiry", daemon=True).start()
            run = _RetainingRun(self, call, retention, network, done)
            if not (retention.step and network.stepper):
                return run.start()
            session = retention.session
            sequence = network.stepper.sequences.enter(retention.step, session, partial(self._resume, run))
        except Exception as error:
            failure = detached(error)
        else:
            return run.start(sequence) if sequence else None
        done(failure)
        return None

    def release(self, ids: Iterable[str]) -> None:
        tables = self._tables()
        for key in ids:
            if key.startswith(TENSOR_PREFIX):
                self.sessions.release(key)
            else:
                for table in tables:
                    table.close(key)

    def close_session(self, owner: Hashable) -> None:
        if session := self.sessions.close(owner):
            for table in self._tables():
                table.close_session(session)

    def close(self) -> None:
        self._closed.set()

    def _resume(self, run: "_RetainingRun", sequence: Sequence) -> None:
        """The step before is being answered, on a thread that must not wait."""

        def start() -> None:
            if slot := run.start(sequence):
                slot.run_once()

        self.threads.submit(start)

    def _tables(self) -> list[SequenceTable]:
        return [network.stepper.sequences for network in self._networks() if network.stepper]

    def _sweep(self) -> None:
        while not self._closed.wait(_SWEEP_SECONDS):
            self.sessions.release_idle()
            for table in self._tables():
                table.close_idle()


class _RetainingRun:
    """Nothing is kept, and no state changes, until the run has succeeded and is still wanted."""

    def __init__(
        self, retainer: Retainer, call: "Call", retention: Retention, network: LoadedNetwork, done: Completion
    ) -> None:
        self._retainer, self._call, self._retention = retainer, call, retention
        self._network, self._done = network, done
        self._sequence: Sequence | None = None
        self._keep: list[str] = []

    def start(self, sequence: Sequence | None = None) -> RunSlot | None:
        self._sequence = sequence
        call = self._call._replace(key=None, only_on=self._network, retention=None)
        return self._retainer.dispatcher.submit(call, self._finish, self._prepare)

    def _prepare(self, request: Request) -> None:
        keep, step, session, _ = self._retention
        network, stepper = self._network, self._network.stepper
        if keep or (step and step.starts):
            self._retainer.sessions.check(session)
        names = frozenset(network.ports[1][name].info.name for name in keep)
        self._keep = [(request.aliases or {}).get(name, name) for name in names]
        if texts := [name for name in names if network.ports[1][name].dtype.hasobject]:
            raise InvalidArgumentError(f"output {texts[0]!r} holds strings, and only numbers can be kept")
        if both := request.targets.keys() & names:
            raise InvalidArgumentError(
                f"output {min(both)!r} is to be kept, and written to memory; choose one"
            )
        request.keeper, request.kept, request.alone = network.keeper, names, bool(keep)
        if stepper and step and self._sequence:
            self._base = self._sequence.base_of(step)
            self._length = stepper.prepare(request, step, self._sequence, self._base)
        elif stepper:
            raise network.needs_sequence()
        elif step and step.number:  # Triton's clients may name a sequence for any model.
            raise (
                InvalidArgumentError(f"network {network.info.name!r} has no state")
                if step.starts
                else lost(step)
            )

    def _finish(self, outcome: Outcome) -> None:
        step, stepper = self._retention.step, self._network.stepper
        try:
            if not isinstance(outcome, Exception):
                outcome = self._retained(outcome, step)
        except WouldWaitError:  # a coroutine cannot make room for what is kept
            self._retainer.threads.submit(self._finish, outcome)
            return
        except Exception as error:
            outcome = detached(error)
        if stepper and self._sequence:
            stepper.sequences.leave(self._sequence)
        if not isinstance(outcome, RetiredError) or self._call.only_on:
            self._done(outcome)
        elif slot := self._retainer.submit(self._call, self._retention, self._done):
            slot.hand_off()

    def _retained(self, outputs: dict[str, Any], step: Step | None) -> dict[str, Any]:
        call, stepper, keeper = self._call, self._network.stepper, self._network.keeper
        check_wanted(call.cancelled)
        if call.deadline < math.inf and monotonic() >= call.deadline:
            raise DeadlineExceededError("the deadline passed during the run; nothing was kept")
        tensors = stepper.next_tensors(outputs, self._base) if stepper else {}
        if self._keep:
            results = ((name, outputs[name]) for name in self._keep)
            kept = {name: x if isinstance(x, DeviceTensor) else keeper.uploaded(x) for name, x in results}
            outputs.update(self._retainer.sessions.add(kept, self._retention.session))
        if stepper and step and self._sequence:
            outputs = stepper.without_state(outputs)
            self._sequence.commit(step, self._length, tensors)
        return outputs
