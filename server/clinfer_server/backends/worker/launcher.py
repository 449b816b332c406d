"""Starts and ends workers, through the fork server that all of a process's runtimes share."""

import os
import signal
import socket
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, ClassVar

from clinfer.errors import UnavailableError
from clinfer_server.backends.worker import memory
from clinfer_server.backends.worker.child import serve_graphs
from clinfer_server.backends.worker.messages import Code, receive, send


def socket_pair(kind: socket.SocketKind = socket.SOCK_STREAM) -> tuple[socket.socket, socket.socket]:
    pair = socket.socketpair(type=kind)
    for end in pair:
        end.setblocking(True)  # whatever a host program has made the default
    return pair


def describe_end(status: int) -> str:
    return (status < 0 and signal.strsignal(-status)) or f"exit status {status}"


class _Parent:
    """One process of the fork server. It is killed when nothing refers to it, and its workers end with it."""

    def __init__(self, modules: Sequence[str] = ()) -> None:
        self._socket, theirs = socket_pair()
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("CLINFER_")}
        program = "-m", f"{__package__}.fork_server"
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-P", *program, str(theirs.fileno()), str(os.getpid()), *modules],
                env=inherited | memory.ENVIRONMENT | {"PYTHONPATH": os.pathsep.join(sys.path)},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                process_group=0,  # Ctrl-C is for the parent, which lets requests finish
            )
        self._close = weakref.finalize(self, _close, self._socket, process, os.getpid())
        self._lock = threading.Lock()

    def ask(self, code: Code, arguments: object, descriptors: Sequence[int] = ()) -> Any:
        """Raises EOFError or OSError if it has ended."""
        with self._lock:
            try:
                send(self._socket, code, arguments, descriptors)
                return receive(self._socket)[1]
            except BaseException:  # also for KeyboardInterrupt, since the reply would go to the next request
                self._close()
                raise


def _close(sock: socket.socket, process: "subprocess.Popen[bytes]", owner: int) -> None:
    sock.close()
    if os.getpid() == owner:  # and not a fork of it
        process.kill()
        process.wait()


class Process:
    """A worker process."""

    def __init__(self, parent: _Parent, pid: int) -> None:
        self._parent: _Parent | None = parent
        self._pid, self._status = pid, -signal.SIGKILL.value
        self._lock = threading.Lock()

    def end(self) -> int:
        """Kill it, unless that has been done, and give its exit status as `subprocess` would."""
        with self._lock:
            parent, self._parent = self._parent, None
            if parent:
                with suppress(EOFError, OSError):
                    self._status = parent.ask(Code.KILL, (self._pid,))
        return self._status


class ForkServer:
    """It starts when it is first needed, and again if it has died."""

    _by_pid: ClassVar["weakref.WeakValueDictionary[int, ForkServer]"] = weakref.WeakValueDictionary()

    def __init__(self) -> None:
        self._parent: _Parent | None = None
        self._lock = threading.Lock()

    @classmethod
    def shared(cls) -> "ForkServer":
        """This process's, which lasts as long as something refers to it."""
        return cls._by_pid.setdefault(os.getpid(), cls())

    def launch(self, modules: Sequence[str]) -> None:
        """Start it ahead of need, importing these modules. A failure is left for `fork` to report."""
        with self._lock, suppress(OSError):
            self._parent = self._parent or _Parent(modules)

    def fork(
        self, name: str, preload: Callable[[], object], serve: Callable[..., None], descriptors: Sequence[int]
    ) -> Process:
        """Call `preload` in the fork server, then `serve(*descriptors)` in a new process of that name."""
        request = Code.FORK, (name, preload, serve), descriptors
        with self._lock:
            pid = None
            if parent := self._parent:
                with suppress(EOFError, OSError):
                    pid = parent.ask(*request)
            if parent is None or pid is None:
                parent = self._parent = _Parent()
                pid = parent.ask(*request)
        if isinstance(pid, OSError):
            raise pid
        return Process(parent, pid)


class WorkerLauncher:
    """Starts one runtime's workers for `cpu` and `reference`."""

    def __init__(self, memory_limit: int | None) -> None:
        self.memory_limit = memory_limit or memory.default_limit()
        self._fork_server: ForkServer | None = ForkServer.shared()
        self._started: weakref.WeakSet[Process] = weakref.WeakSet()
        self._lock = threading.Lock()

    def start(self, preload: Callable[[], object], descriptors: Sequence[int]) -> Process:
        """`preload` imports the worker's library, in the fork server."""
        with self._lock:
            if not self._fork_server:
                raise UnavailableError("the runtime is closed")
            serve = partial(serve_graphs, self.memory_limit)
            self._started.add(
                process := self._fork_server.fork("clinfer-worker", preload, serve, descriptors)
            )
        return process

    def close(self) -> None:
        with self._lock:
            self._fork_server = None
            for process in self._started:
                process.end()
