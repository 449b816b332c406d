"""Starts and ends workers, through a fork server that is itself started when the first is needed."""

import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from clinfer.errors import UnavailableError
from clinfer_server.backends.worker import memory
from clinfer_server.backends.worker.messages import Code, receive, send


class _ForkServer:
    def __init__(self) -> None:
        self._socket, theirs = socket.socketpair()
        self._socket.setblocking(True)  # whatever a host program has made the default
        theirs.setblocking(True)
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("CLINFER_")}
        program = "-m", f"{__package__}.fork_server"
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", *program, str(theirs.fileno()), str(os.getpid())],
                env=inherited | memory.ENVIRONMENT | {"PYTHONPATH": os.pathsep.join(sys.path)},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                process_group=0,  # Ctrl-C is for the parent, which lets requests finish
            )

    def ask(self, code: Code, arguments: object, descriptors: Sequence[int] = ()) -> Any:
        """Raises EOFError or OSError if it has ended."""
        try:
            send(self._socket, code, arguments, descriptors)
            return receive(self._socket)[1]
        except BaseException:  # also for KeyboardInterrupt, since the reply would go to the next request
            self.close()
            raise

    def close(self) -> None:
        """Its workers end with it."""
        self._socket.close()
        self._process.kill()
        self._process.wait()


class WorkerLauncher:
    def __init__(self, memory_limit: int | None) -> None:
        self.memory_limit = memory_limit or memory.default_limit()
        self._fork_server: _ForkServer | None = None
        self._lock = threading.Lock()
        self._closed = False

    def start(self, preload: Callable[[], object], descriptors: Sequence[int]) -> Callable[[], int]:
        """Start a worker. What is returned kills it, and gives its exit status as `subprocess` would.

        `preload` imports the worker's library, in the fork server.
        """
        request = Code.FORK, (preload, self.memory_limit), descriptors
        with self._lock:
            if self._closed:
                raise UnavailableError("the runtime is closed")
            pid = None
            if parent := self._fork_server:
                with suppress(EOFError, OSError):
                    pid = parent.ask(*request)
            if parent is None or pid is None:
                parent = self._fork_server = _ForkServer()
                pid = parent.ask(*request)
        if isinstance(pid, OSError):
            raise pid

        def kill() -> int:
            with self._lock, suppress(EOFError, OSError):
                return int(parent.ask(Code.KILL, (pid,)))
            return -signal.SIGKILL

        return kill

    def close(self) -> None:
        with self._lock:
            self._closed = True
            if self._fork_server:
                self._fork_server.close()
