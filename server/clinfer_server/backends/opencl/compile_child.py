"""A program that turns OpenCL C into binaries for its parent, until the parent hangs up.

It is run by path and imports nothing of clinfer, so that it starts quickly.
"""

import contextlib
import os
import sys
from multiprocessing.connection import Connection
from typing import cast

_NICENESS = 5
"""Requests come first, but a server that is never idle must still finish a load."""


def main(descriptor: int, device_name: str, options: str) -> None:
    os.nice(_NICENESS)
    import pyopencl as cl

    devices = (each for platform in cl.get_platforms() for each in platform.get_devices())
    device = next(each for each in devices if f"{each.name.strip()} {each.driver_version}" == device_name)
    context = cl.Context([device])
    with Connection(descriptor) as parent, contextlib.suppress(EOFError, ConnectionError):
        while True:
            program = cl._cl._Program(context, parent.recv())
            try:
                program._build(options.encode(), None)
            except cl.Error:
                parent.send(program.get_build_info(device, cl.program_build_info.LOG))
            else:
                parent.send(bytes(cast(list[bytes], program.get_info(cl.program_info.BINARIES))[0]))


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2], sys.argv[3])
