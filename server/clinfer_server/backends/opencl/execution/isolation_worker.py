"""The worker of `isolation`: it opens the device, runs one job, and reports the verdict."""

import logging
import pickle
import signal
import sys
from contextlib import closing
from pathlib import Path

from clinfer.errors import DeviceError, Error, NotFoundError, ResourceExhaustedError
from clinfer_server.backends.opencl.device.device_context import DeviceContext
from clinfer_server.backends.opencl.device.discovery import select_device
from clinfer_server.backends.opencl.execution.isolation import Verdict, report
from clinfer_server.backends.opencl.targets.base import TargetError
from clinfer_server.backends.worker.fork_server import end_with_parent

_MOST_OPENING_SECONDS = 60


class _NoDeviceError(Exception):
    pass


def main() -> None:
    end_with_parent()  # or a kernel that hangs would keep the device
    logging.disable()  # the verdict says it all
    index, label, cache_dir, job = pickle.load(sys.stdin.buffer)
    try:
        with closing(_open(index, label, cache_dir)) as context:
            job(context)
        verdict = Verdict("passed")
    except _NoDeviceError as error:
        verdict = Verdict("no device", str(error))
    except TargetError as error:
        verdict = Verdict("failed", str(error))
    except (MemoryError, ResourceExhaustedError) as error:
        verdict = Verdict("no room", str(error) or "the host has too little memory")
    except Exception as error:
        verdict = Verdict("aborted", str(error) if isinstance(error, Error) else repr(error))
    report(verdict=verdict)


def _open(index: int, label: str, cache_dir: Path) -> DeviceContext:
    report(is_open=False)
    signal.alarm(_MOST_OPENING_SECONDS)
    try:
        device = select_device(str(index))
        if device.label != label:
            raise NotFoundError("the drivers list other devices in a new process")
        context = DeviceContext(device, cache_dir)
    except (DeviceError, NotFoundError) as error:
        raise _NoDeviceError(error) from error
    signal.alarm(0)
    report(is_open=True, step="building")
    return context


if __name__ == "__main__":
    main()
