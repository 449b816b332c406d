"""A pool of workers that run the OpenCL compiler in parallel.

A compiler's memory, and any crash of it, stay out of the server. PoCL also holds one lock while it generates
code and for each launch, so in the server a compile would stall every network for seconds.
"""

import logging
import os
import subprocess
import sys
import threading
from functools import partial
from multiprocessing import Pipe
from pathlib import Path

from clinfer.errors import DeviceError
from clinfer_server.backends.opencl.device import pocl
from clinfer_server.backends.opencl.device.discovery import Device
from clinfer_server.backends.worker.idle_pool import IdlePool

log = logging.getLogger(__name__)

PYTHON = (sys.executable, "-P")
_MOST_WORKERS = 4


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
        self._is_busy = False

    @property
    def is_ready(self) -> bool:
        return not self._is_busy and self.process.poll() is None

    def compile(self, program: str | bytes) -> bytes | str:
        """The binary, or else the compiler's error log."""
        self._is_busy = True
        try:
            self._connection.send(program)
            reply: bytes | str = self._connection.recv()
        except (EOFError, OSError):
            raise DeviceError(
                f"the OpenCL compiler's process ended with status {self.process.wait()};"
                " it may have run out of memory, or the driver crashed"
            ) from None
        self._is_busy = False
        return reply

    def close(self) -> None:
        self._connection.close()
        self.process.kill()
        self.process.wait()


class BuildPool:
    def __init__(self, device: Device, options: str) -> None:
        self.count = min(_MOST_WORKERS, len(os.sched_getaffinity(0)))
        self._permits = threading.Semaphore(self.count)
        self._workers = IdlePool(partial(_start, device, options))

    def compile(self, program: str | bytes) -> bytes:
        """The binary for OpenCL C, or for a binary that the driver still has to finish."""
        with self._permits, self._workers.worker() as worker:
            reply = worker.compile(program)
        if isinstance(reply, str):
            raise compile_error(reply)
        return reply

    def close(self) -> None:
        self._workers.close()


def _start(device: Device, options: str) -> _BuildWorker:
    try:
        return _BuildWorker(device, options)
    except OSError as error:
        raise DeviceError(f"could not start a process for the OpenCL compiler: {error}") from error
