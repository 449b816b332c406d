"""The server's side of a worker: loads subgraphs there, runs them, and restarts a process that has died."""

import itertools
import logging
import math
import os
import select
import signal
import socket
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from time import monotonic
from typing import Any, Concatenate, ParamSpec, TypeVar, cast

from clinfer.errors import Error, InvalidArgumentError, ResourceExhaustedError
from clinfer.tensor_info import Array
from clinfer_server.backends.cancellation import RunClock, run_limit
from clinfer_server.backends.protocol import HostTensor
from clinfer_server.backends.worker.child import LoadedGraph
from clinfer_server.backends.worker.exchange import Exchange
from clinfer_server.backends.worker.launcher import WorkerLauncher, describe_end, socket_pair
from clinfer_server.backends.worker.messages import Code, receive, send, send_with_weights
from clinfer_server.graph import Graph

log = logging.getLogger(__name__)

P = ParamSpec("P")
T = TypeVar("T")

_LEAST_SECONDS_TO_STOP = 0.25
_STOP_REPEAT_MILLISECONDS = 10


@dataclass(frozen=True)
class Library:
    name: str
    preload: Callable[[], object]
    """Imports it and does its one-time work, in the fork server. It must start no thread."""


Loader = Callable[[Graph], LoadedGraph]
"""It is pickled, and called in the worker. Loaders that are equal give the same result."""


class CrashError(InvalidArgumentError):
    """The library crashed its worker process."""


class Worker:
    """Its process starts on first use, and ends when its last graph is unloaded. Calls are serialised."""

    def __init__(self, launcher: WorkerLauncher, library: Library) -> None:
        self._launcher = launcher
        self._library = library
        self._process: _Process | None = None
        self._lock = threading.Lock()

    def call(self, function: Callable[[], T]) -> T:
        return cast(T, self._with_process(_Process.call, function))

    def load(self, graph: Graph, loader: Loader) -> None:
        """Load the graph with this loader, unless that has been done."""
        if not ((process := self._process) and process.loaded.get(graph) == loader):
            self._with_process(_Process.load, graph, loader)

    def run(
        self, graph: Graph, loader: Loader, inputs: Sequence[HostTensor], outputs: Sequence[HostTensor | None]
    ) -> list[Array]:
        """The outputs that are given are written only if the run succeeds, and after it."""
        return self._with_process(_Process.run, graph, loader, inputs, outputs)

    def unload(self, graph: Graph) -> None:
        with self._lock, suppress(EOFError, ConnectionError):  # the next use finds that it has ended
            if self._process and self._process.loaded.keys() <= {graph}:
                self._end()
            elif self._process:
                self._process.unload(graph)

    def _with_process(
        self, action: Callable[Concatenate["_Process", P], T], *arguments: P.args, **keywords: P.kwargs
    ) -> T:
        with self._lock:
            try:
                if self._process:
                    try:
                        return action(self._process, *arguments, **keywords)
                    except ConnectionError:  # it ended with the request unread, so that is not the cause
                        self._reap()
                self._process = self._start()
                return action(self._process, *arguments, **keywords)
            except (EOFError, ConnectionError):
                raise self._reap() from None
            except MemoryError:
                raise ResourceExhaustedError(
                    f"{self._library.name} ran out of memory; {self._limit_in_words}"
                ) from None
            finally:
                if self._process and self._process.is_busy:  # it would not stop, or the wait was interrupted
                    self._end()

    @property
    def _limit_in_words(self) -> str:
        return f"a network's worker may use {self._launcher.memory_limit >> 20} MiB (--max-worker-memory)"

    def _start(self) -> "_Process":
        try:
            return _Process(self._launcher, self._library)
        except (EOFError, OSError) as error:
            reason = str(error) or "the server's log has the cause"
            raise ResourceExhaustedError(
                f"cannot start a worker for {self._library.name}: {reason}"
            ) from None

    def _end(self) -> int:
        process, self._process = self._process, None
        assert process
        return process.end()

    def _reap(self) -> Error:
        status = self._end()
        cause = describe_end(status)
        log.warning("a worker for %s ended (%s); its network gets a new one", self._library.name, cause)
        if status in (-signal.SIGKILL, -signal.SIGTERM):
            return ResourceExhaustedError(
                f"the worker for {self._library.name} was killed, perhaps for lack of memory; "
                f"{self._limit_in_words}. The next request gets a new one"
            )
        return CrashError(f"{self._library.name} crashed in its worker ({cause})")


class _Process:
    """One worker process. Its methods raise EOFError or ConnectionError if the process has ended."""

    def __init__(self, launcher: WorkerLauncher, library: Library) -> None:
        with ExitStack() as ours, ExitStack() as theirs:

            def pair(kind: socket.SocketKind) -> tuple[socket.socket, int]:
                near, far = socket_pair(kind)
                return ours.enter_context(near), theirs.enter_context(far).fileno()

            self._requests, requests = pair(socket.SOCK_STREAM)
            self._stops, stops = pair(socket.SOCK_SEQPACKET)
            self._exchange = Exchange(os.memfd_create("worker"))
            ours.callback(self._exchange.close)
            self._process = launcher.start(library.preload, [requests, stops, self._exchange.fileno()])
            self._resources = ours.pop_all()
        self._replies = select.poll()
        self._replies.register(self._requests, select.POLLIN)
        self._run_numbers = itertools.count()
        self._loading_seconds = 0.0
        self.loaded: dict[Graph, Loader] = {}
        self.is_busy = False

    def call(self, function: Callable[[], object]) -> Any:
        self._send(Code.CALL, function)
        return self._reply()

    def load(self, graph: Graph, loader: Loader) -> None:
        """No deadline stops it: callers with short ones would keep a network from ever coming back."""
        if self.loaded.get(graph) == loader:
            return
        self.loaded.pop(graph, None)
        start, self.is_busy = monotonic(), True
        send_with_weights(self._requests, Code.LOAD, (id(graph), graph, loader))
        self._reply()
        self._loading_seconds = max(self._loading_seconds, monotonic() - start)
        self.loaded[graph] = loader

    def unload(self, graph: Graph) -> None:
        self.loaded.pop(graph, None)
        self._send(Code.UNLOAD, id(graph))
        self._reply()

    def run(
        self, graph: Graph, loader: Loader, inputs: Sequence[HostTensor], outputs: Sequence[HostTensor | None]
    ) -> list[Array]:
        self.load(graph, loader)
        number = next(self._run_numbers)
        refs, end = self._exchange.begin(inputs)
        self._send(Code.RUN, id(graph), number, refs, end)
        if limit := run_limit.get():
            self._wait(RunClock(limit), number)
        results = self._exchange.finish(*self._reply())
        for index, given in enumerate(outputs):
            if given:
                given.array[...] = results[index]
            results[index] = given.array if given else results[index].copy()
        return results

    def end(self) -> int:
        with self._resources:
            return self._process.end()

    def _send(self, code: Code, *arguments: object) -> None:
        self.is_busy = True
        send(self._requests, code, arguments)

    def _reply(self) -> Any:
        code, message, _ = receive(self._requests)
        self.is_busy = False
        if code == Code.FAILED:
            kind, arguments = message
            raise kind(*arguments)
        return message

    def _wait(self, clock: RunClock, number: int) -> None:
        try:
            while not self._replies.poll(math.ceil(clock.seconds_to_next_check * 1000)):
                clock.check()
        except Error:
            with suppress(EOFError, OSError):
                self._stop(number)
            raise

    def _stop(self, number: int) -> None:
        """Ask for a stop, which comes only between nodes. Wait no longer than a restart would take."""
        end = monotonic() + max(self._loading_seconds, _LEAST_SECONDS_TO_STOP)
        while monotonic() < end:
            self._stops.send(b"%d" % number, socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)
            if self._replies.poll(_STOP_REPEAT_MILLISECONDS):
                with suppress(Error, MemoryError):
                    self._exchange.finish(*self._reply())
                return
