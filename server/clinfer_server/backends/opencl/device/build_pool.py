"""Compiling in child processes, side by side.

A compiler's memory, and any crash of it, stay out of the server. PoCL also holds one lock while it generates
code and for each launch, so in the server a compile would stall every network for seconds.
"""

import contextlib
import logging
import os
import subprocess
import sys
import threading
from multiprocessing import Pipe
from pathlib import Path

from clinfer.errors import DeviceError
from clinfer_server.backends.opencl.device import pocl
from clinfer_server.backends.opencl.device.discovery import Device

log = logging.getLogger(__name__)

PYTHON = (sys.executable, "-P")
_MOST_CHILDREN = 4
_IDLE_SECONDS = 5


def python_environment() -> dict[str, str]:
    """With this, `PYTHON` finds the same modules as this process."""
    return os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}


def compile_error(complaint: str) -> DeviceError:
    log.error("a kernel did not compile: %s", complaint)
    return DeviceError("the OpenCL compiler failed on a kernel; the server's log has its message")


class _Child:
    def __init__(self, device: Device, options: str) -> None:
        self._connection, theirs = Pipe()
        program = Path(__file__).with_name("build_child.py")
        # Two cards of one model differ only in their place, and the other one may not be ours to use.
        twins = [each for each in device.handle.platform.get_devices() if each.name == device.handle.name]
        which = [device.platform, device.handle.name, str(twins.index(device.handle))]
        with theirs:
            self.process = subprocess.Popen(
                [*PYTHON, program, str(theirs.fileno()), options, *which],
                env=python_environment() | pocl.environment(),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                process_group=0,  # Ctrl-C is for the parent
            )
        self.timer: threading.Timer | None = None

    def compile(self, program: str | bytes) -> bytes | str:
        """The binary, or else the compiler's complaint."""
        try:
            self._connection.send(program)
            reply: bytes | str = self._connection.recv()
        except (EOFError, OSError):
            raise DeviceError(
                f"the OpenCL compiler's process ended with status {self.process.wait()};"
                " it may have run out of memory, or the driver crashed"
            ) from None
        return reply

    def close(self) -> None:
        self._connection.close()
        self.process.kill()
        self.process.wait()


class Compilers:
    """Children are started when there is work, and end when they are idle or their parent is gone."""

    def __init__(self, device: Device, options: str) -> None:
        self._device, self._options = device, options
        self.count = min(_MOST_CHILDREN, len(os.sched_getaffinity(0)))
        self._permits = threading.Semaphore(self.count)
        self._idle: list[_Child] = []

    def compile(self, program: str | bytes) -> bytes:
        """The binary for OpenCL C, or for a binary that the driver still has to finish."""
        with self._permits:
            child = self._take()
            try:
                reply = child.compile(program)
            except BaseException:
                child.close()
                raise
            child.timer = threading.Timer(_IDLE_SECONDS, self._retire, [child])
            child.timer.daemon = True
            child.timer.start()
            self._idle.append(child)
        if isinstance(reply, str):
            raise compile_error(reply)
        return reply

    def close(self) -> None:
        while child := self._wake():
            child.close()

    def _take(self) -> _Child:
        while child := self._wake():
            if child.process.poll() is None:
                return child
            child.close()
        try:
            return _Child(self._device, self._options)
        except OSError as error:
            raise DeviceError(f"could not start a process for the OpenCL compiler: {error}") from error

    def _wake(self) -> _Child | None:
        try:
            child = self._idle.pop()
        except IndexError:
            return None
        if child.timer:
            child.timer.cancel()
        return child

    def _retire(self, child: _Child) -> None:
        with contextlib.suppress(ValueError):  # it was just given work
            self._idle.remove(child)
            child.close()
