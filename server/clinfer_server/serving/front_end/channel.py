"""The socket between the engine and a front end. It carries the messages of all calls, pickled."""

import ctypes
import pickle
import socket
import struct
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeAlias

from clinfer.wire.frames import SEND_BUFFER_BYTES
from clinfer_server.serving.admission import hang_up

Message: TypeAlias = tuple[Any, ...]
"""The name of what the receiver is to do, then the arguments."""

_LENGTH = struct.Struct("<Q")
_READ_BYTES = 1 << 18
_WITHOUT_WAITING = int(socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)
_send: Callable[[int, bytes, int, int], int] = ctypes.PyDLL(None).send
"""libc's send. Unlike a socket's it keeps the GIL, which a busy process would be slow to get back."""


class Channel:
    """Any thread may send, and none waits for the other process. One thread at a time receives."""

    def __init__(self, sock: socket.socket) -> None:
        sock.setblocking(True)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, SEND_BUFFER_BYTES)
        self._socket = sock
        self._lock = threading.Lock()
        self._backlog: deque[memoryview] = deque()
        """What the socket had no room for. A thread sends it, and lives for as long as there is some."""
        self._is_closed = False
        self._room = memoryview(bytearray(_READ_BYTES))
        self._unread = bytearray()

    def fileno(self) -> int:
        return self._socket.fileno()

    def send(self, *message: object) -> None:
        """If the other process has gone, the message is dropped, and `receive` says so."""
        body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        frame = _LENGTH.pack(len(body)) + body
        with self._lock:
            if self._is_closed:
                return
            if self._backlog:
                self._backlog.append(memoryview(frame))
                return
            sent = _send(self._socket.fileno(), frame, min(len(frame), _READ_BYTES), _WITHOUT_WAITING)
            if sent < len(frame):
                self._backlog.append(memoryview(frame)[max(sent, 0) :])
                try:
                    threading.Thread(target=self._flush, name="clinfer-channel", daemon=True).start()
                except RuntimeError:  # with no thread for the rest of the frame, no later one could be read
                    self._backlog.clear()
                    self.hang_up()

    def receive(self) -> list[Message]:
        """The messages that one read completes. Raises EOFError if the other process has gone."""
        try:
            count = self._socket.recv_into(self._room)
        except OSError:
            count = 0
        if not count:
            raise EOFError
        unread, messages, start = self._unread, [], 0
        unread += self._room[:count]
        while (body := start + _LENGTH.size) <= len(unread):
            end = body + _LENGTH.unpack_from(unread, start)[0]
            if end > len(unread):
                break
            messages.append(pickle.loads(memoryview(unread)[body:end]))
            start = end
        del unread[:start]
        return messages

    def has_hung_up(self) -> bool:
        """Whether the other process has gone, even if some of its messages are still unread."""
        return _send(self._socket.fileno(), b"", 0, _WITHOUT_WAITING) < 0

    def hang_up(self) -> None:
        """Both ends then read to the end."""
        hang_up(self._socket)

    def close(self) -> None:
        self.hang_up()
        with self._lock:
            self._is_closed = True
            if not self._backlog:  # or that thread might write to whatever gets the descriptor next
                self._socket.close()

    def _flush(self) -> None:
        while True:
            with suppress(OSError):
                self._socket.sendall(self._backlog[0], socket.MSG_NOSIGNAL)
            with self._lock:
                self._backlog.popleft()
                if not self._backlog:
                    if self._is_closed:
                        self._socket.close()
                    return
