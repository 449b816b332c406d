"""The engine's side of the front ends' processes: it starts them, reads their channels, and replaces them."""

import logging
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Collection
from time import monotonic

import numpy as np

from clinfer.errors import Error, UnavailableError
from clinfer_server.runtime import Engine, RunSlot
from clinfer_server.serving.front_end.arena import Arena
from clinfer_server.serving.front_end.channel import Channel
from clinfer_server.serving.front_end.forwarding import ForwardedCalls
from clinfer_server.serving.front_end.front_end import FrontEndSettings
from clinfer_server.serving.front_end.remote_submitter import RemoteWorkloads
from clinfer_server.serving.grpc.interceptor import CallAdmission, ServeControl
from clinfer_server.serving.local.event_loop import EventLoop
from clinfer_server.serving.workload import Submitter

log = logging.getLogger(__name__)

_RETRY_SECONDS = 1.0
"""After a front end that could not start."""
_ENVIRONMENT = {
    "OPENBLAS_NUM_THREADS": "1",  # a front end does no arithmetic
    "MALLOC_ARENA_MAX": "1",  # glibc cannot give back the top of any heap but its first
}


class Supervisor:
    """To the server it is what a `FrontEnd` in the same process would be."""

    def __init__(
        self,
        settings: FrontEndSettings,
        submitter: Submitter,
        serve_control: ServeControl,
        engine: Engine,
        loop: EventLoop,
    ) -> None:
        self.settings, self.submitter, self.serve_control = settings, submitter, serve_control
        self.engine, self.loop = engine, loop
        self.admission = CallAdmission()
        self.restarts = 0
        self._draining = threading.Event()
        self._lock = threading.Lock()
        try:
            self._processes = [_Process(self) for _ in range(settings.processes)]
        except OSError as error:
            raise UnavailableError(f"cannot start a front end: {error}; try fewer --workers") from None
        self._keepers = [
            threading.Thread(target=self._keep, args=(index,), name="clinfer-supervisor", daemon=True)
            for index in range(settings.processes)
        ]
        for keeper in self._keepers:
            keeper.start()

    def wait_until_listening(self) -> None:
        for process in self._processes.copy():
            process.is_settled.wait()
            if not process.has_listened:
                raise UnavailableError("a front end ended as it started; --workers 0 serves without them")

    def pids(self) -> list[int]:
        return [process.popen.pid for process in self._processes]

    def cancel_streams(self, keys: Collection[str]) -> None:
        for process in self._processes:
            process.channel.send("cancel_streams", keys)

    def drain(self) -> None:
        with self._lock:
            self._draining.set()
            for process in self._processes:
                process.channel.send("drain")

    def wait(self, deadline: float) -> bool:
        """After `drain`: whether every front end ended in time. Any other is killed."""
        for keeper in self._keepers:
            keeper.join(deadline - monotonic())
        in_time = not any(keeper.is_alive() for keeper in self._keepers)
        for process in self._processes:
            process.popen.kill()
        return in_time

    def _keep(self, index: int) -> None:
        process = self._processes[index]
        while True:
            status = process.popen.wait()
            process.is_settled.wait()
            if self._draining.is_set():
                return
            log.warning("front end %d ended with status %d; starting another", process.popen.pid, status)
            pause = 0 if process.has_listened else _RETRY_SECONDS
            while not self._replace(index, pause):
                if self._draining.is_set():
                    return
                pause = _RETRY_SECONDS
            process = self._processes[index]

    def _replace(self, index: int, pause: float) -> bool:
        self._draining.wait(pause)
        with self._lock:
            if self._draining.is_set():
                return False
            try:
                self._processes[index] = _Process(self)
                self.restarts += 1
            except (OSError, Error) as error:
                log.error("cannot start a front end: %s", error)
                return False
        return True


class _Process:
    """One front end. It has arenas of its own, since requests of the one before may still be running."""

    def __init__(self, supervisor: Supervisor) -> None:
        self.has_listened = False
        self.is_settled = threading.Event()
        """Set once it listens, or has ended."""
        inputs, outputs = Arena(), Arena()
        ours, theirs = socket.socketpair()
        with theirs:
            self.popen = _start([theirs.fileno(), inputs.descriptor, outputs.descriptor])
        self.channel = channel = Channel(ours)
        inputs.imported = supervisor.engine.pin(np.frombuffer(inputs.memory, np.uint8))
        self._workloads = workloads = RemoteWorkloads(channel, inputs, outputs, supervisor.submitter)
        self._calls = calls = ForwardedCalls(channel, inputs, supervisor.admission, supervisor.serve_control)
        self._handlers: dict[str, Callable[..., RunSlot | None]] = {
            "submit": workloads.submit,
            "abandon": workloads.abandon,
            "open": calls.open,
            "received": calls.received,
            "sent": calls.sent,
            "ended": calls.ended,
            "listening": self._on_listening,
            "log": lambda record: logging.getLogger(record.name).handle(record),
        }
        self._loop = supervisor.loop
        self._loop.add(channel.fileno(), self._read)
        channel.send("settings", supervisor.settings)

    def _read(self) -> None:
        """On the event loop. All that has come is submitted before any runs, so it can share a batch."""
        try:
            messages = self.channel.receive()
            if self.channel.has_hung_up():  # these would overwrite what their callers have run since
                messages = [message for message in messages if message[0] != "submit"]
            for name, *arguments in messages:
                if slot := self._handlers[name](*arguments):
                    self._loop.defer(slot)
        except Exception as exception:
            if not isinstance(exception, EOFError):
                log.exception("cannot go on with front end %d", self.popen.pid)
            self._close()

    def _on_listening(self) -> None:
        self.has_listened = True
        self.is_settled.set()

    def _close(self) -> None:
        """A front end that is still alive ends when it sees this."""
        self._loop.remove(self.channel.fileno())
        self.channel.close()
        self._workloads.wanted.clear()
        self._calls.end_all()
        self._handlers.clear()  # they lead back here, which would keep the arenas
        self.is_settled.set()


def _start(descriptors: list[int]) -> "subprocess.Popen[bytes]":
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("CLINFER_")}
    return subprocess.Popen(
        [sys.executable, "-P", "-m", f"{__package__}.process", *map(str, descriptors)],
        env=inherited | _ENVIRONMENT | {"PYTHONPATH": os.pathsep.join(sys.path)},
        stdin=subprocess.DEVNULL,
        pass_fds=descriptors,
        process_group=0,  # Ctrl-C is for the engine, which drains
    )
