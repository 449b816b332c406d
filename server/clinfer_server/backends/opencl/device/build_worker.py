"""The worker of `build_pool`: it compiles programs to binaries until its parent closes the connection.

It is run by path and imports nothing of clinfer, so that it starts quickly.
"""

import contextlib
import os
import sys
from multiprocessing.connection import Connection
from typing import Any, cast

import pyopencl as cl

_NICENESS = 5
"""Requests come first, but a server that is never idle must still finish a load."""
_STDERR = 2


def failure_of(error: cl.Error, program: Any, device: cl.Device) -> tuple[int, str]:
    """The status of a failed build, and its log."""
    with contextlib.suppress(cl.Error, UnicodeError):  # a build that never began has no log
        return error.code, program.get_build_info(device, cl.program_build_info.LOG) if program else ""
    return error.code, ""


def main(connection: str, printed: str, options: str, platform: str, name: str, ordinal: str) -> None:
    """`printed` is a file that takes what the driver prints, so that the parent has it after a crash."""
    os.nice(_NICENESS)
    inherited = os.dup(_STDERR)
    os.dup2(int(printed), _STDERR)
    device = namesakes(platform, name)[int(ordinal)]
    context = cl.Context([device])
    with Connection(int(connection)) as parent, contextlib.suppress(EOFError, ConnectionError):
        while True:
            given, creates_kernels = parent.recv()
            origin = (given,) if isinstance(given, str) else ([device], [given])
            program = None
            try:
                program = cl._cl._Program(context, *origin)
                program._build(options.encode(), None)
                if creates_kernels:
                    program.all_kernels()
                binary = bytes(cast(list[bytes], program.get_info(cl.program_info.BINARIES))[0])
            except cl.Error as error:
                parent.send(failure_of(error, program, device))
            else:
                with contextlib.suppress(OSError):
                    os.write(inherited, take_text(_STDERR).encode())
                parent.send(binary)


def namesakes(platform_name: str, device_name: str) -> list[cl.Device]:
    """Two cards of one model differ only in their order, and the other one may not be ours to use."""
    found = []
    for platform in cl.get_platforms():
        with contextlib.suppress(cl.Error):  # one broken platform must not hide the others
            if platform.name == platform_name:
                found += [each for each in platform.get_devices() if each.name == device_name]
    return found


def take_text(descriptor: int) -> str:
    """What the file holds. It is left empty."""
    text = os.pread(descriptor, os.fstat(descriptor).st_size, 0).decode(errors="replace")
    os.ftruncate(descriptor, 0)
    os.lseek(descriptor, 0, os.SEEK_SET)
    return text


if __name__ == "__main__":
    main(*sys.argv[1:])
