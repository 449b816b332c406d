"""A worker's main loop: it holds one network's subgraphs, and answers until the server disconnects."""

import select
import socket
import threading
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from clinfer.errors import Error
from clinfer.tensor_info import Array
from clinfer_server.backends.protocol import HostTensor
from clinfer_server.backends.worker import memory
from clinfer_server.backends.worker.exchange import Exchange, TensorRef
from clinfer_server.backends.worker.messages import Code, receive, send
from clinfer_server.graph import Graph, release_pages

_IDLE_MILLISECONDS = 2000
_LONGEST_NUMBER = 32
_COPIES_OF_OUTPUTS = 3
"""One here, one in the exchange and one in the server. RLIMIT_DATA counts only the first."""


class LoadedGraph(Protocol):
    """A subgraph, as a library has loaded it."""

    def run(self, inputs: Sequence[Array]) -> Sequence[Array]:
        """Raises a clinfer.Error or a MemoryError."""

    def stop(self) -> None:
        """Have the run that is under way on another thread fail soon."""


class WorkerLoop:
    def __init__(self, memory_limit: int, requests: int, stops: int, exchange: int) -> None:
        self._memory_limit = memory_limit
        self._requests = socket.socket(fileno=requests)
        self._stops = socket.socket(fileno=stops)
        self._exchange = Exchange(exchange)
        self._loaded: dict[int, LoadedGraph] = {}
        self._running: dict[int, LoadedGraph] = {}
        """By the run's number, so that a late request to stop one run cannot stop the next."""
        self._stopping = threading.Lock()

    def serve(self) -> None:
        memory.confine(self._memory_limit)
        memory.allow_threads(1)
        threading.Thread(target=self._stop_runs, daemon=True).start()
        waiting = select.poll()
        waiting.register(self._requests, select.POLLIN)
        while True:
            if not waiting.poll(_IDLE_MILLISECONDS):
                memory.trim()
                waiting.poll()
            if self._answer() != Code.RUN:
                memory.trim()

    def _answer(self) -> int:
        code, arguments, _ = receive(self._requests)
        try:
            send(self._requests, Code.DONE, _ACTIONS[code](self, *arguments))
        except MemoryError:
            send(self._requests, Code.FAILED, (MemoryError, ()))
        except Error as error:
            send(self._requests, Code.FAILED, (type(error), tuple(vars(error).values()) or error.args))
        return code

    def _call(self, function: Callable[[], object]) -> object:
        return function()

    def _load(self, key: int, graph: Graph, loader: Callable[[Graph], LoadedGraph]) -> None:
        self._unload(key)
        self._loaded[key] = loader(graph)
        release_pages(graph)  # the library has its own copy, or reads them back

    def _unload(self, key: int) -> None:
        self._loaded.pop(key, None)

    def _run(self, key: int, number: int, refs: Sequence[TensorRef], end: int) -> tuple[list[TensorRef], int]:
        loaded = self._running[number] = self._loaded[key]
        try:
            outputs = loaded.run(self._exchange.read(refs, end))
        finally:
            with self._stopping:
                del self._running[number]
        if _COPIES_OF_OUTPUTS * sum(array.nbytes for array in outputs) > self._memory_limit:
            raise MemoryError
        return self._exchange.write([HostTensor(array) for array in outputs], end)

    def _stop_runs(self) -> None:
        while number := self._stops.recv(_LONGEST_NUMBER):
            with self._stopping:
                if int(number) in self._running:
                    self._running[int(number)].stop()


def serve_graphs(memory_limit: int, *descriptors: int) -> None:
    WorkerLoop(memory_limit, *descriptors).serve()


_ACTIONS: dict[int, Callable[..., Any]] = {
    Code.CALL: WorkerLoop._call,
    Code.LOAD: WorkerLoop._load,
    Code.RUN: WorkerLoop._run,
    Code.UNLOAD: WorkerLoop._unload,
}
