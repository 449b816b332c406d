"""The program of a front end's process. Its arguments are the descriptors of its channel and two arenas."""

import logging
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from logging.handlers import QueueHandler

from clinfer_server.serving.front_end.arena import Arena
from clinfer_server.serving.front_end.channel import Channel, Message
from clinfer_server.serving.front_end.forwarding import Forwarder
from clinfer_server.serving.front_end.front_end import FrontEnd
from clinfer_server.serving.front_end.preprocessing import Preprocessing
from clinfer_server.serving.front_end.remote_submitter import RemoteSubmitter
from clinfer_server.serving.garbage_collection import collect_seldom

log = logging.getLogger(__spec__.name)


class _LogToEngine(QueueHandler):
    """The server has one log, in one format."""

    def __init__(self, channel: Channel) -> None:
        logging.Handler.__init__(self)
        self._channel = channel

    def enqueue(self, record: logging.LogRecord) -> None:
        self._channel.send("log", record)


def main(socket_descriptor: int, inputs_descriptor: int, outputs_descriptor: int) -> None:
    drain = threading.Event()
    # systemd sends it to every process. Only the engine can end a drain, so it also says when one starts.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    sys.setswitchinterval(0.0005)
    channel = Channel(socket.socket(fileno=socket_descriptor))
    logging.basicConfig(format="%(message)s", handlers=[_LogToEngine(channel)])
    inputs, outputs = Arena(inputs_descriptor), Arena(outputs_descriptor)
    submitter, forwarder = RemoteSubmitter(channel, inputs, outputs), Forwarder(channel, inputs)
    messages = _messages(channel)
    _, settings = next(messages)
    front_end = FrontEnd(settings, Preprocessing(submitter), forwarder.forward)
    handlers: dict[str, Callable[..., None]] = {
        "answer": submitter.answer,
        "operate": forwarder.operate,
        "cancel_streams": front_end.cancel_streams,
        "drain": drain.set,
    }
    threading.Thread(target=_obey, args=(messages, handlers), name="clinfer-channel", daemon=True).start()
    collect_seldom()
    channel.send("listening")
    drain.wait()
    front_end.drain()
    front_end.wait(None)  # the engine has the time limit
    os._exit(0)


def _messages(channel: Channel) -> Iterator[Message]:
    """The process ends with the channel, so no front end outlives an engine that was killed."""
    try:
        while True:
            yield from channel.receive()
    except EOFError:
        os._exit(0)
    except Exception:
        log.exception("a front end cannot read its channel")
        os._exit(1)


def _obey(messages: Iterator[Message], handlers: Mapping[str, Callable[..., None]]) -> None:
    for name, *arguments in messages:
        try:
            handlers[name](*arguments)
        except Exception:
            log.exception("a front end failed unexpectedly")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
