"""Sessions, and the device tensors that clients hold by id."""

import secrets
import threading
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from time import monotonic

from clinfer.errors import NotFoundError, ResourceExhaustedError
from clinfer.retention import KeptTensor
from clinfer_server.runtime.memory.device_tensors import DeviceTensor

TENSOR_PREFIX = "tensor-"
"""It tells a device tensor's id from an import's."""


@dataclass(slots=True)
class _Entry:
    tensor: DeviceTensor
    session: str
    last_used: float


class Sessions:
    """Tensors that are made outside a session share the session "", and end when they have been idle."""

    def __init__(self, limit: int, idle_seconds: float) -> None:
        self._limit, self._idle_seconds = limit, idle_seconds
        self._by_owner: dict[Hashable, str] = {}
        self._held: dict[str, set[str]] = {"": set()}
        """By session, its tensors' ids."""
        self._entries: dict[str, _Entry] = {}
        self._lock = threading.Lock()

    def open(self, owner: Hashable) -> str:
        with self._lock:
            session = self._by_owner.setdefault(owner, secrets.token_hex(16))
            self._held.setdefault(session, set())
        return session

    def close(self, owner: Hashable) -> str | None:
        """Returns the session, if the owner had one."""
        with self._lock:
            session = self._by_owner.pop(owner, None)
            for key in self._held.pop(session) if session else ():
                del self._entries[key]
        return session

    def check(self, session: str) -> None:
        if session not in self._held:
            raise NotFoundError("the session has ended: its connection was lost, or the server restarted")

    def add(self, tensors: Mapping[str, DeviceTensor], session: str) -> dict[str, KeptTensor]:
        """All or none."""
        kept = {
            name: KeptTensor(TENSOR_PREFIX + secrets.token_hex(16), x.dtype, x.shape)
            for name, x in tensors.items()
        }
        with self._lock:
            self.check(session)
            if len(self._held[session]) + len(kept) > self._limit:
                raise ResourceExhaustedError(f"a client may hold {self._limit} device tensors; release some")
            for name, (key, _, _) in kept.items():
                self._entries[key] = _Entry(tensors[name], session, monotonic())
                self._held[session].add(key)
        return kept

    def find(self, key: str, what: str = "the device tensor") -> DeviceTensor:
        if (entry := self._entries.get(key)) is None:
            raise NotFoundError(
                f"{what} is unknown: it was released, the client that made it has gone, or the server "
                "restarted; compute it again"
            )
        entry.last_used = monotonic()
        return entry.tensor

    def release(self, key: str) -> None:
        """A request that was given the tensor keeps its memory until it ends."""
        with self._lock:
            if entry := self._entries.pop(key, None):
                self._held[entry.session].remove(key)

    def release_idle(self) -> None:
        oldest = monotonic() - self._idle_seconds
        with self._lock:
            idle = [key for key in self._held[""] if self._entries[key].last_used < oldest]
        for key in idle:
            self.release(key)

    def sizes(self) -> list[int]:
        return [entry.tensor.nbytes for entry in self._entries.copy().values()]
