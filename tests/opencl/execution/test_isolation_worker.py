"""The process in which a device is checked and timed."""

import fcntl
import os
import signal
import subprocess
import sys
import time

from clinfer_server.backends.opencl.device.build_pool import python_environment
from tests.servers import wait_until

PARENT = """
import sys, functools, pathlib
from clinfer_server.backends.opencl.device.device_context import DeviceCaches
from clinfer_server.backends.opencl.device.discovery import select_device
from clinfer_server.backends.opencl.execution.isolation import run_isolated
from tests.opencl.execution.test_isolation_worker import hang_as_an_orphan
folder = pathlib.Path(sys.argv[1])
run_isolated(DeviceCaches(select_device(None), folder), functools.partial(hang_as_an_orphan, folder), 300)
"""


def hang_as_an_orphan(folder, context):
    with (folder / "lock").open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        os.kill(os.getppid(), signal.SIGKILL)
        time.sleep(300)


def is_unlocked(path):
    with path.open() as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
    return True


def test_it_ends_with_the_server(tmp_path):
    parent = subprocess.run([sys.executable, "-c", PARENT, tmp_path], env=python_environment())
    assert parent.returncode == -signal.SIGKILL
    wait_until(lambda: is_unlocked(tmp_path / "lock"))
