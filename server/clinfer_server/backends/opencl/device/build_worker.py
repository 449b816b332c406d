"""The worker of `build_pool`: it compiles programs to binaries until its parent closes the connection.

It is run by path and imports nothing of clinfer, so that it starts quickly.
"""

import contextlib
import os
import sys
from multiprocessing.connection import Connection
from typing import cast

_NICENESS = 5
"""Requests come first, but a server that is never idle must still finish a load."""


def main(descriptor: str, options: str, platform_name: str, device_name: str, ordinal: str) -> None:
    os.nice(_NICENESS)
    import pyopencl as cl

    platforms = (each for each in cl.get_platforms() if each.name == platform_name)
    devices = (each for platform in platforms for each in platform.get_devices())
    device = [each for each in devices if each.name == device_name][int(ordinal)]
    context = cl.Context([device])
    with Connection(int(descriptor)) as parent, contextlib.suppress(EOFError, ConnectionError):
        while True:
            given = parent.recv()
            origin = (given,) if isinstance(given, str) else ([device], [given])
            program = cl._cl._Program(context, *origin)
            try:
                program._build(options.encode(), None)
            except cl.Error:
                parent.send(program.get_build_info(device, cl.program_build_info.LOG))
            else:
                parent.send(bytes(cast(list[bytes], program.get_info(cl.program_info.BINARIES))[0]))


if __name__ == "__main__":
    main(*sys.argv[1:])
