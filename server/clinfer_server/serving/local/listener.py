"""The local socket's file, and the connections to it."""

import grp
import logging
import os
import socket
import stat
import struct
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import platformdirs

from clinfer.errors import InvalidArgumentError, ResourceExhaustedError, UnavailableError
from clinfer_server.serving.admission import AdmissionControl, Permit, hang_up
from clinfer_server.serving.settings import MAX_CALLS

log = logging.getLogger(__name__)

_CREDENTIALS = struct.Struct("iII")
"""A process, its user and its group."""


def default_path(host: str, port: int) -> Path:
    folder = platformdirs.user_runtime_path("clinfer")
    try:
        folder.parent.mkdir(0o700, parents=True, exist_ok=True)
        folder.mkdir(0o700, exist_ok=True)
    except OSError as error:
        raise UnavailableError(f"cannot make {folder}: {error.strerror}; choose a --socket") from None
    if any(path.lstat().st_uid not in (0, os.geteuid()) for path in (folder, folder.parent)):
        raise UnavailableError(f"{folder} belongs to another user; choose a --socket")
    return folder / f"{host}-{port}.sock"


class LocalListener:
    """Only the server's user can connect, and `group` if there is one."""

    def __init__(
        self,
        path: Path,
        group: str | None,
        serve: Callable[[socket.socket, Permit, Callable[[], None]], None],
    ) -> None:
        """`serve` takes a connection, and the function that closes it. It must not wait."""
        self._path = path
        self._serve = serve
        self._connections: set[socket.socket] = set()
        self._closed = threading.Condition()
        self._admission = AdmissionControl(MAX_CALLS, "local connections")
        self._stopping = False
        group_id = _group_id(group) if group else -1
        self._listener = socket.socket(socket.AF_UNIX)
        try:
            _remove_if_stale(path)
            self._listener.bind(str(path))
            path.chmod(0o660 if group else 0o600)  # nobody can connect before listen()
            os.chown(path, -1, group_id)
            self._listener.listen(MAX_CALLS)
        except OSError as error:
            self._listener.close()
            raise UnavailableError(f"cannot listen on {path}: {error}; choose another --socket") from None
        self._acceptor = threading.Thread(target=self._accept, name="clinfer-accept", daemon=True)
        self._acceptor.start()

    def stop(self) -> None:
        """Take no more connections or requests. Those in progress are still answered."""
        if self._stopping:
            return
        self._stopping = True
        self._path.unlink(missing_ok=True)
        self._listener.shutdown(socket.SHUT_RDWR)
        self._acceptor.join()
        self._listener.close()
        for connection in list(self._connections):
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RD)

    def wait(self, deadline: float) -> bool:
        """Whether every connection ended in time."""
        with self._closed:
            return self._closed.wait_for(lambda: not self._connections, deadline - time.monotonic())

    def _accept(self) -> None:
        while not self._stopping:
            try:
                connection, _ = self._listener.accept()
            except OSError as error:
                if not self._stopping:
                    log.warning("cannot accept a local connection: %s", error)
                    time.sleep(0.5)  # out of descriptors, until a client leaves
                continue
            self._admit(connection)

    def _admit(self, connection: socket.socket) -> None:
        peer = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
        process, user, _ = _CREDENTIALS.unpack(peer)
        # A process in another container has no number here.
        permit = Permit(user, process or connection, partial(hang_up, connection))
        self._connections.add(connection)
        try:
            self._admission.acquire(permit)
        except ResourceExhaustedError:
            self._close(connection, permit)
        else:
            self._serve(connection, permit, partial(self._close, connection, permit))

    def _close(self, connection: socket.socket, permit: Permit) -> None:
        self._admission.release(permit)
        connection.close()
        with self._closed:
            self._connections.remove(connection)
            self._closed.notify_all()


def _group_id(group: str) -> int:
    try:
        return int(group) if group.isdecimal() else grp.getgrnam(group).gr_gid
    except KeyError:
        raise InvalidArgumentError(
            f"there is no group {group!r}; give --socket-group a name or number"
        ) from None


def _remove_if_stale(path: Path) -> None:
    """A killed server leaves its socket behind. Anything else at the path is left for bind() to refuse."""
    with suppress(FileNotFoundError), socket.socket(socket.AF_UNIX) as probe:
        if stat.S_ISSOCK(path.lstat().st_mode):
            try:
                probe.connect(str(path))
            except ConnectionRefusedError:
                path.unlink()
