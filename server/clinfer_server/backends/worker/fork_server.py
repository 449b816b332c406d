"""The fork server: a process that forks workers for its parent, until the parent disconnects or exits.

It has one thread, so it can fork safely, and it has imported the libraries, so a worker starts in
milliseconds and shares their pages. It never sees a model or a tensor.
"""

import ctypes
import gc
import os
import select
import signal
import socket
import sys
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import NoReturn

from clinfer_server.backends.worker.messages import Code, import_modules, receive, send

_PR_SET_PDEATHSIG, _PR_SET_NAME = 1, 15
_ORPHAN_CHECK_MILLISECONDS = 500
"""If the parent has forked, its end of the socket can outlive it."""

_libc = ctypes.CDLL(None)


def end_with_parent() -> None:
    """Have this process killed when the thread that started it ends."""
    _libc.prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))


def main(descriptor: int, parent: int, modules: Sequence[str]) -> None:
    _libc.prctl(_PR_SET_NAME, b"clinfer-fork")
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if the parent ignores it, no exit status is kept
    import_modules(modules)
    with socket.socket(fileno=descriptor) as sock, suppress(EOFError, ConnectionError):
        waiting = select.poll()
        waiting.register(sock, select.POLLIN)
        while os.getppid() == parent:
            if waiting.poll(_ORPHAN_CHECK_MILLISECONDS):
                code, arguments, descriptors = receive(sock)
                reply = _fork(sock, descriptors, *arguments) if code == Code.FORK else _kill(*arguments)
                send(sock, Code.DONE, reply)


def _fork(
    sock: socket.socket,
    descriptors: Sequence[int],
    name: str,
    preload: Callable[[], object],
    serve: Callable[..., None],
) -> int | OSError:
    preload()
    gc.freeze()  # a collection in a worker would copy every page that holds an object
    parent = os.getpid()
    try:
        if not (pid := os.fork()):
            sock.close()
            _work(parent, name, partial(serve, *descriptors))
    except OSError as error:
        return error
    finally:
        for descriptor in descriptors:
            os.close(descriptor)
    return pid


def _work(parent: int, name: str, serve: Callable[[], None]) -> NoReturn:
    try:
        _libc.prctl(_PR_SET_NAME, name.encode())
        end_with_parent()
        if os.getppid() == parent:
            serve()
    except MemoryError:
        os.kill(os.getpid(), signal.SIGKILL)  # as the system would
    except (EOFError, ConnectionError):
        pass
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def _kill(pid: int) -> int:
    """Only this reaps a worker, so its pid cannot have passed to another process."""
    os.kill(pid, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3:])
