"""Local connections that repeat a request: which express takes them, and how it answers them."""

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
from clinfer_server.serving.admission import Place
from clinfer_server.serving.handler import Repeat, WorkloadHandler
from clinfer_server.serving.local.event_loop import PATIENCE_SECONDS, Express

_PEEK = socket.MSG_PEEK | socket.MSG_DONTWAIT
_WITHOUT_WAITING = socket.MSG_NOSIGNAL | socket.MSG_DONTWAIT
_QUICK_SECONDS = 300e-6
_SLOW_RUNS_FORGIVEN = 3
"""On a busy machine any run can be slow now and then."""
_KNOWN_FRAMES = 64
_poll: Callable[[object, int, int], int] = ctypes.PyDLL(None).poll
"""Unlike `select.poll`, it keeps the interpreter's lock, which a busy server would be slow to get back."""


class Expresses:
    """One for each network, so that none waits in another's queue."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._in_use: WeakValueDictionary[object, Express[Regular]] = WeakValueDictionary()

    def of(self, network: str, seconds: float) -> "Express[Regular] | None":
        """For a request that took so long. A network that batches gets a thread for each of its lanes."""
        if batching := self._engine.batching(network):
            express = Express(Regular.answer_all, *batching)
        elif seconds < _QUICK_SECONDS:
            express = Express(lambda members: [members[0].answer_if_quick()])
        else:
            return None
        return self._in_use.setdefault((network, batching), express)


@dataclass(slots=True)
class _Known:
    repeat: Repeat
    slow_runs: int = 0


class Regular(ABC):
    """A connection's memory of the frames that had to wait, and were then quick."""

    def __init__(self, sock: socket.socket, place: Place, handler: WorkloadHandler) -> None:
        self._socket, self._place, self._handler = sock, place, handler
        self._hang_up = (ctypes.c_int * 2)(sock.fileno(), 0)
        """A `struct pollfd` that asks for no event. A hang-up is always reported."""
        self._turn_came: float | None = None
        """When the request in hand left the queue, if it had to wait."""
        self._peeked: float | None = None
        """When a frame that is still unread was first seen."""
        self._known: dict[bytes, _Known] = {}
        """By frame. All are for one network."""
        self._network = ""

    def fileno(self) -> int:
        return self._socket.fileno()

    @abstractmethod
    def answer(self) -> "Express[Regular] | None":
        """Read one frame and reply. Returns the express that should answer the next, if any."""

    def has_hung_up(self) -> bool:
        """That is how a client cancels."""
        return _poll(self._hang_up, 1, 0) > 0

    def answer_if_quick(self) -> bool:
        began = monotonic()
        try:
            known = self._known.get(self._socket.recv(frames.FIRST_READ, _PEEK))
            if known is None or known.slow_runs == _SLOW_RUNS_FORGIVEN:
                return False
            self.answer()
        except OSError:
            return False  # the connection's own thread will meet it too, and clean up
        is_quick = monotonic() - (self._turn_came or began) < _QUICK_SECONDS
        known.slow_runs = 0 if is_quick else known.slow_runs + 1
        return True

    @staticmethod
    def answer_all(members: "Sequence[Regular]") -> list[bool]:
        """Frames stay unread until they are served, so the members' own threads can deal with any fault."""
        arrived = monotonic()
        waiting = {member: frame for member in members if (frame := member._peek_at_known(arrived))}
        if not waiting:
            return [False] * len(members)
        repeats = [member._known[frame].repeat for member, frame in waiting.items()]
        outcomes = members[0]._handler.handle_together(
            repeats, arrived, [member.has_hung_up for member in waiting]
        )
        served = dict(zip(waiting, outcomes, strict=True))
        return [served.get(member, False) and member._conclude(waiting[member]) for member in members]

    def _note_turn(self) -> None:
        self._turn_came = monotonic()

    def _remember(self, frame: bytes, seconds: float, expresses: Expresses) -> "Express[Regular] | None":
        """`frame` is a whole request with no inline output, which took that long once its turn had come."""
        if seconds >= PATIENCE_SECONDS:
            return None
        repeat = self._handler.repeat_of(frame[frames.HEADER.size :])
        if express := expresses.of(repeat.head.network, seconds):
            if repeat.head.network != self._network or len(self._known) >= _KNOWN_FRAMES:
                self._known, self._network = {}, repeat.head.network
            self._known[frame] = _Known(repeat)
        return express

    def _peek_at_known(self, now: float) -> bytes | None:
        self._peeked = self._place.heard = now
        try:
            frame = self._socket.recv(frames.FIRST_READ, _PEEK)
        except OSError:
            return None
        return frame if frame in self._known and not self.has_hung_up() else None

    def _conclude(self, frame: bytes) -> bool:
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
