"""When a local connection moves to its network's event loop, and how its requests are answered there."""

import contextlib
import ctypes
import socket
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from time import monotonic
from weakref import WeakValueDictionary

from clinfer.wire import frames
from clinfer_server.runtime import Engine
from clinfer_server.serving.admission import Permit
from clinfer_server.serving.handler import Repeat, WorkloadHandler
from clinfer_server.serving.local.event_loop import STALL_SECONDS, EventLoop

_PEEK = socket.MSG_PEEK | socket.MSG_DONTWAIT
_WITHOUT_WAITING = socket.MSG_NOSIGNAL | socket.MSG_DONTWAIT
_QUICK_SECONDS = 300e-6
_MOST_SLOW_RUNS = 3
"""In a row, before a frame leaves the loop. On a busy machine any run can be slow now and then."""
_KNOWN_FRAMES = 64
_poll: Callable[[object, int, int], int] = ctypes.PyDLL(None).poll
"""libc's poll. Unlike `select.poll` it keeps the GIL, which a busy server would be slow to get back."""


class EventLoops:
    """An event loop for each network, so that none waits in another's queue."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._in_use: WeakValueDictionary[object, EventLoop[PollableConnection]] = WeakValueDictionary()

    def of(self, network: str, seconds: float) -> "EventLoop[PollableConnection] | None":
        """The loop for a request that took so long, if any. With batching, it has a thread for each slot."""
        if batching := self._engine.batching(network):
            loop = EventLoop(PollableConnection.answer_all, *batching)
        elif seconds < _QUICK_SECONDS:
            loop = EventLoop(lambda connections: [connections[0].answer_if_quick()])
        else:
            return None
        return self._in_use.setdefault((network, batching), loop)


@dataclass(slots=True)
class _Known:
    repeat: Repeat
    slow_runs: int = 0


class PollableConnection(ABC):
    """A connection that remembers which frames were queued and then quick: the event loop answers those."""

    def __init__(self, sock: socket.socket, permit: Permit, handler: WorkloadHandler) -> None:
        self._socket, self._permit, self._handler = sock, permit, handler
        self._hang_up = (ctypes.c_int * 2)(sock.fileno(), 0)
        """A `struct pollfd` that asks for no event. A hang-up is always reported."""
        self._dequeued: float | None = None
        """When the request in hand left the queue, if it had to wait."""
        self._peeked: float | None = None
        """When a frame that is still unread was first seen."""
        self._known: dict[bytes, _Known] = {}
        """By frame. All are for one network."""
        self._network = ""

    def fileno(self) -> int:
        return self._socket.fileno()

    @abstractmethod
    def answer(self) -> "EventLoop[PollableConnection] | None":
        """Read one frame and reply. Returns the event loop that should answer the next, if any."""

    def has_hung_up(self) -> bool:
        """That is how a client cancels."""
        return _poll(self._hang_up, 1, 0) > 0

    def answer_if_quick(self) -> bool:
        began = monotonic()
        try:
            known = self._known.get(self._socket.recv(frames.FIRST_READ, _PEEK))
            if known is None or known.slow_runs == _MOST_SLOW_RUNS:
                return False
            self.answer()
        except OSError:
            return False  # the connection's own thread will meet it too, and clean up
        is_quick = monotonic() - (self._dequeued or began) < _QUICK_SECONDS
        known.slow_runs = 0 if is_quick else known.slow_runs + 1
        return True

    @staticmethod
    def answer_all(connections: "Sequence[PollableConnection]") -> list[bool]:
        """Answer as a batch. Frames stay unread until served, so a connection's thread can handle a fault."""
        arrived = monotonic()
        waiting = {
            connection: frame for connection in connections if (frame := connection._peek_at_known(arrived))
        }
        if not waiting:
            return [False] * len(connections)
        repeats = [connection._known[frame].repeat for connection, frame in waiting.items()]
        outcomes = connections[0]._handler.handle_batch(
            repeats, arrived, [connection.has_hung_up for connection in waiting]
        )
        served = dict(zip(waiting, outcomes, strict=True))
        return [
            served.get(connection, False) and connection._reply(waiting[connection])
            for connection in connections
        ]

    def _note_dequeued(self) -> None:
        self._dequeued = monotonic()

    def _remember(
        self, frame: bytes, seconds: float, loops: EventLoops
    ) -> "EventLoop[PollableConnection] | None":
        """`frame` is a whole request with no inline output, which took that long after leaving the queue."""
        if seconds >= STALL_SECONDS:
            return None
        repeat = self._handler.repeat_of(frame[frames.HEADER.size :])
        if loop := loops.of(repeat.head.network, seconds):
            if repeat.head.network != self._network or len(self._known) >= _KNOWN_FRAMES:
                self._known, self._network = {}, repeat.head.network
            self._known[frame] = _Known(repeat)
        return loop

    def _peek_at_known(self, now: float) -> bytes | None:
        self._peeked = self._permit.last_active = now
        try:
            frame = self._socket.recv(frames.FIRST_READ, _PEEK)
        except OSError:
            return None
        return frame if frame in self._known and not self.has_hung_up() else None

    def _reply(self, frame: bytes) -> bool:
        """A client that lets its replies pile up is dropped, since the rest of the batch must not wait."""
        reply, self._peeked = self._known[frame].repeat.head.reply, None
        try:
            self._socket.recv(len(frame))
            self._socket.sendall(frames.HEADER.pack(len(reply), frames.OK) + reply, _WITHOUT_WAITING)
        except OSError:
            with contextlib.suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)
            return False
        return True
