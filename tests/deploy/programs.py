"""Other people's servers, on loopback."""

import os
import shutil
import socket
import subprocess
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"


def find(program):
    path = shutil.which(program, path=f"{os.environ['PATH']}:/usr/sbin")
    assert path, f"install {program}; docs/contributing.md names the packages"
    return path


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return f"127.0.0.1:{listener.getsockname()[1]}"


@contextmanager
def running(program, *arguments, **options):
    with subprocess.Popen([find(program), *arguments], **options) as process:
        try:
            yield process
        finally:
            process.kill()
