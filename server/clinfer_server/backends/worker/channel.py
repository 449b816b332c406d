"""The connection between the server and a compile worker, as either side uses it."""

import logging
import socket
from typing import Any

from clinfer.tensor_info import Array
from clinfer.wire import frames
from clinfer_server.backends.worker.messages import Code, receive, send_with_weights


class Channel:
    """Its methods raise EOFError or ConnectionError if the other side has ended."""

    def __init__(self, sock: socket.socket) -> None:
        self.socket = sock
        self.has_failed = False
        """Whether the last message was the job's error, after which the worker waits for another job."""

    def send(self, message: object, code: Code = Code.MESSAGE) -> None:
        send_with_weights(self.socket, code, message)

    def receive(self) -> Any:
        """The next message. A worker's log records are logged here, and its error is raised."""
        while True:
            code, message, _ = receive(self.socket, frames.HEADER.size)
            if code == Code.LOG:
                if (logger := logging.getLogger(message.name)).isEnabledFor(message.levelno):
                    logger.handle(message)
                continue
            self.has_failed = code == Code.RAISED
            if not self.has_failed:
                return message
            try:
                raise message
            finally:
                del message  # its traceback refers to this frame

    def write(self, content: Array) -> None:
        """Send bytes for `read_into`."""
        self.send(content.nbytes)
        self.socket.sendall(content.data, socket.MSG_NOSIGNAL)

    def read_into(self, memory: Array) -> None:
        """Receive bytes straight into their place, with the GIL released."""
        size, rest = self.receive(), memory.data
        assert size == len(rest)
        while rest:
            if not (count := self.socket.recv_into(rest, 0, socket.MSG_WAITALL)):
                raise EOFError
            rest = rest[count:]
