"""Local connections that repeat a request: which express takes them, and how it answers them."""

import contextlib
import select
import socket
from abc import ABC, abstractmethod
from collections.abc import Sequence
from time import monotonic
from weakref import WeakValueDictionary

from clinfer.wire import frames
from clinfer_server.runtime import Engine
from clinfer_server.serving.express import PATIENCE_SECONDS, Express
from clinfer_server.serving.places import Place
from clinfer_server.serving.workloads import Repeat, WorkloadHandler

_PEEK = socket.MSG_PEEK | socket.MSG_DONTWAIT
_WITHOUT_WAITING = socket.MSG_NOSIGNAL | socket.MSG_DONTWAIT
_QUICK_SECONDS = 300e-6
_SLOW_RUNS_FORGIVEN = 3
"""On a busy machine any run can be slow now and then."""
_KNOWN_FRAMES = 64


class Expresses:
    """Tiny networks share one. A network that batches has its own, with a thread for each of its lanes."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.for_tiny: Express[Regular] = Express(lambda members: [members[0].answer_if_quick()])
        self._for_batches: WeakValueDictionary[object, Express[Regular]] = WeakValueDictionary()

    def for_batches(self, network: str) -> "Express[Regular] | None":
        if batching := self._engine.batching(network):
            return self._for_batches.setdefault((network, batching), Express(Regular.answer_all, *batching))
        return None


class Regular(ABC):
    """A connection's memory of the frames that had to wait, and were then quick."""

    def __init__(self, sock: socket.socket, place: Place, handler: WorkloadHandler) -> None:
        self._socket, self._place, self._handler = sock, place, handler
        self._hangup = select.poll()
        self._hangup.register(sock, select.POLLHUP)
        self._turn_came: float | None = None
        """When the request in hand left the queue, if it had to wait."""
        self._peeked: float | None = None
        """When a frame that is still unread was first seen."""
        self._quick: dict[bytes, int] = {}
        """For tiny networks: each frame, with the number of slow runs that it has had since."""
        self._joinable: dict[bytes, Repeat] = {}
        self._network = ""

    def fileno(self) -> int:
        return self._socket.fileno()

    @abstractmethod
    def answer(self) -> "Express[Regular] | None":
        """Read one frame and reply. Returns the express that should answer the next, if any."""

    def answer_if_quick(self) -> bool:
        began = monotonic()
        try:
            frame = self._socket.recv(frames.FIRST_READ, _PEEK)
            slow_runs = self._quick.get(frame, _SLOW_RUNS_FORGIVEN)
            if slow_runs == _SLOW_RUNS_FORGIVEN:
                return False
            self.answer()
        except OSError:
            return False  # the connection's own thread will meet it too, and clean up
        self._quick[frame] = 0 if monotonic() - (self._turn_came or began) < _QUICK_SECONDS else slow_runs + 1
        return True

    @staticmethod
    def answer_all(members: "Sequence[Regular]") -> list[bool]:
        """Frames stay unread until they are served, so the members' own threads can deal with any fault."""
        arrived = monotonic()
        known = {member: frame for member in members if (frame := member._joinable_frame(arrived))}
        repeats = [member._joinable[frame] for member, frame in known.items()]
        outcomes = members[0]._handler.handle_together(repeats, arrived) if known else ()
        served = dict(zip(known, outcomes, strict=True))
        return [served.get(member, False) and member._conclude(known[member]) for member in members]

    def _cancelled(self) -> bool:
        self._turn_came = monotonic()  # the runtime asks only if the request waits, and last at its turn
        return bool(self._hangup.poll(0))

    def _remember(self, frame: bytes, seconds: float, expresses: Expresses) -> "Express[Regular] | None":
        """`frame` is a whole request with no inline output, which took that long once its turn had come."""
        if seconds >= PATIENCE_SECONDS:
            return None
        if len(self._quick) + len(self._joinable) >= _KNOWN_FRAMES:
            self._quick, self._joinable = {}, {}
        repeat = self._handler.repeat_of(frame[frames.HEADER.size :])
        if express := expresses.for_batches(repeat.head.network):
            self._joinable[frame], self._network = repeat, repeat.head.network
            return express
        if seconds < _QUICK_SECONDS:
            self._quick[frame] = 0
            return expresses.for_tiny
        return None

    def _joinable_frame(self, now: float) -> bytes | None:
        self._peeked = self._place.heard = now
        try:
            frame = self._socket.recv(frames.FIRST_READ, _PEEK)
        except OSError:
            return None
        repeat = self._joinable.get(frame)
        return frame if repeat and repeat.head.network == self._network else None

    def _conclude(self, frame: bytes) -> bool:
        """A client that lets its replies pile up is dropped, since the rest of the batch must not wait."""
        reply, self._peeked = self._joinable[frame].head.reply, None
        try:
            self._socket.recv(len(frame))
            self._socket.sendall(frames.HEADER.pack(len(reply), frames.OK) + reply, _WITHOUT_WAITING)
        except OSError:
            with contextlib.suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)
            return False
        return True
