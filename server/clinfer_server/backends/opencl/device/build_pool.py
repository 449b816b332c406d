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
from signal import SIGHUP, SIGINT, SIGKILL, SIGTERM

from clinfer.errors import DeviceError
from clinfer_server.backends.cgroups import usable_cores
from clinfer_server.backends.opencl.device import build_worker, driver, pocl
from clinfer_server.backends.opencl.device.build_worker import namesakes, take_text
from clinfer_server.backends.opencl.device.discovery import Device
from clinfer_server.backends.opencl.device.messages import excerpt
from clinfer_server.backends.worker.idle_pool import IdlePool

log = logging.getLogger(__name__)

PYTHON = (sys.executable, "-P")
_MOST_WORKERS = 4


def python_environment() -> dict[str, str]:
    """With this, `PYTHON` finds the same modules as this process."""
    return os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}


def was_killed(status: int) -> bool:
    """Whether a process was ended from outside, which says nothing about what it was doing."""
    return -status in (SIGHUP, SIGINT, SIGKILL, SIGTERM)


class BuildFailedError(DeviceError):
    """The compiler rejected a program, or crashed on it. A smaller kernel may still build."""


def compile_error(status: int, messages: str) -> BuildFailedError:
    """The server's log gets all that the compiler said, and the caller its errors."""
    failure = f"the OpenCL compiler failed on a kernel ({driver.status_name(status)})"
    log.warning("%s", f"{failure}\n{messages}".strip())
    return BuildFailedError(_with_words(failure, messages))


def _with_words(failure: str, messages: str) -> str:
    return f"{failure}: {words}" if (words := excerpt(messages)) else failure


class _BuildWorker:
    def __init__(self, device: Device, options: str) -> None:
        self._connection, theirs = Pipe()
        self._printed = os.fdopen(os.memfd_create("compiler"), "rb")
        name, files = device.handle.name, [theirs.fileno(), self._printed.fileno()]
        which = [device.platform, name, str(namesakes(device.platform, name).index(device.handle))]
        with theirs:
            self.process = subprocess.Popen(
                [*PYTHON, build_worker.__file__, *map(str, files), options, *which],
                env=python_environment() | pocl.environment(),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=files,
                process_group=0,  # Ctrl-C is for the parent
            )
        self._is_busy = False

    @property
    def is_ready(self) -> bool:
        return not self._is_busy and self.process.poll() is None

    def compile(self, program: str | bytes, creates_kernels: bool) -> bytes:
        self._is_busy = True
        try:
            self._connection.send((program, creates_kernels))
            reply: bytes | tuple[int, str] = self._connection.recv()
        except (EOFError, OSError):
            failure = (
                f"the OpenCL compiler's process ended with status {self.process.wait()};"
                " it may have run out of memory, or the driver crashed"
            )
            kind = DeviceError if was_killed(self.process.returncode) else BuildFailedError
            raise kind(_with_words(failure, take_text(self._printed.fileno()))) from None
        self._is_busy = False
        if isinstance(reply, tuple):
            status, build_log = reply
            raise compile_error(status, f"{build_log}\n{take_text(self._printed.fileno())}")
        return reply

    def close(self) -> None:
        self._connection.close()
        self._printed.close()
        self.process.kill()
        self.process.wait()


class BuildPool:
    def __init__(self, device: Device, options: str) -> None:
        self.count = min(_MOST_WORKERS, usable_cores())
        self._permits = threading.Semaphore(self.count)
        self._workers = IdlePool(partial(_start, device, options))

    def compile(self, program: str | bytes, *, creates_kernels: bool = False) -> bytes:
        """The binary for OpenCL C, or for a binary that the driver still has to finish."""
        with self._permits, self._workers.worker() as worker:
            return worker.compile(program, creates_kernels)

    def close(self) -> None:
        self._workers.close()


def _start(device: Device, options: str) -> _BuildWorker:
    try:
        return _BuildWorker(device, options)
    except OSError as error:
        raise DeviceError(f"could not start a process for the OpenCL compiler: {error}") from error
