"""A compile worker's main loop: it runs one job after another, until the server disconnects."""

import gc
import logging
import os
import socket
import traceback
from collections.abc import Callable
from logging.handlers import QueueHandler

from clinfer.errors import Error, ResourceExhaustedError
from clinfer_server.backends.worker import memory
from clinfer_server.backends.worker.channel import Channel
from clinfer_server.backends.worker.messages import Code

_NICENESS = 5
"""Requests come first, but a server that is never idle must still finish a load."""
_ALLOCATIONS_BETWEEN_COLLECTIONS = 100_000
"""Most of what a job allocates lives until it ends."""


class _LogSender(QueueHandler):
    def __init__(self, channel: Channel) -> None:
        logging.Handler.__init__(self)
        self._channel = channel

    def enqueue(self, record: logging.LogRecord) -> None:
        self._channel.send(record, Code.LOG)


def serve_jobs(descriptor: int) -> None:
    os.nice(_NICENESS)
    memory.make_expendable()
    gc.set_threshold(_ALLOCATIONS_BETWEEN_COLLECTIONS)
    channel = Channel(socket.socket(fileno=descriptor))
    logging.basicConfig(level=logging.INFO, format="%(message)s", handlers=[_LogSender(channel)], force=True)
    while True:
        _run(channel.receive(), channel)
        gc.collect()  # the garbage may keep an unloaded model's file open


def _run(job: Callable[[Channel], object], channel: Channel) -> None:
    try:
        channel.send(job(channel))
    except Error as error:
        channel.send(error, Code.RAISED)
    except MemoryError:
        channel.send(ResourceExhaustedError("the host has too little memory for this model"), Code.RAISED)
    except Exception:  # a fault in clinfer, which the server logs
        channel.send(RuntimeError(f"in a compile worker:\n{traceback.format_exc()}"), Code.RAISED)
