"""A pool of workers that run the OpenCL compiler in parallel.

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
_MOST_WORKERS = 4
_IDLE_SECONDS = 5


def python_environment() -> dict[str, str]:
    """With this, `PYTHON` finds the same modules as this process."""
    return os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}


def compile_error(build_log: str) -> DeviceError:
    log.error("a kernel did not compile: %s", build_log)
    return DeviceError("the OpenCL compiler failed on a kernel; the server's log has its message")


class _BuildWorker:
    def __init__(self, device: Device, options: str) -> None:
        self._connection, theirs = Pipe()
        program = Path(__file__).with_name("build_worker.py")
        # Two cards of one model differ only in their order, and the other one may not be ours to use.
        namesakes = [each for each in device.handle.platform.get_devices() if each.name == device.handle.name]
        which = [device.platform, device.handle.name, str(namesakes.index(device.handle))]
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
        """The binary, or else the compiler's error log."""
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


class BuildPool:
    """Workers are started when there is work, and end when they are idle or their parent is gone."""

    def __init__(self, device: Device, options: str) -> None:
        self._device, self._options = device, options
        self.count = min(_MOST_WORKERS, len(os.sched_getaffinity(0)))
        self._permits = threading.Semaphore(self.count)
        self._idle: list[_BuildWorker] = []

    def compile(self, program: str | bytes) -> bytes:
        """The binary for OpenCL C, or for a binary that the driver still has to finish."""
        with self._permits:
            worker = self._take()
            try:
                reply = worker.compile(program)
            except BaseException:
                worker.close()
                raise
            worker.timer = threading.Timer(_IDLE_SECONDS, self._retire, [worker])
            worker.timer.daemon = True
            worker.timer.start()
            self._idle.append(worker)
        if isinstance(reply, str):
            raise compile_error(reply)
        return reply

    def close(self) -> None:
        while worker := self._pop_idle():
            worker.close()

    def _take(self) -> _BuildWorker:
        while worker := self._pop_idle():
            if worker.process.poll() is None:
                return worker
            worker.close()
        try:
            return _BuildWorker(self._device, self._options)
        except OSError as error:
            raise DeviceError(f"could not start a process for the OpenCL compiler: {error}") from error

    def _pop_idle(self) -> _BuildWorker | None:
        try:
            worker = self._idle.pop()
        except IndexError:
            return None
        if worker.timer:
            worker.timer.cancel()
        return worker

    def _retire(self, worker: _BuildWorker) -> None:
        with contextlib.suppress(ValueError):  # it was just given work
            self._idle.remove(worker)
            worker.close()
