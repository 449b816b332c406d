"""System shared memory: parts of named segments. Each caller has names of its own for them."""

import threading
import time
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple, cast

from clinfer.descriptions import Shape
from clinfer.errors import InvalidArgumentError, NotFoundError, ResourceExhaustedError
from clinfer.tensor_info import DType
from clinfer_server.backends.cancellation import Cancelled
from clinfer_server.runtime import Engine, NamedMode, Region, RegionSlice, Registration, open_segment
from clinfer_server.serving.auth import is_local
from clinfer_server.serving.imports import require_local
from clinfer_server.serving.oip.callers import Caller, Callers

MAX_NAME_LENGTH = 255
_SWEEP_SECONDS = 0.5


class Registered(NamedTuple):
    key: str
    segment: Region
    offset: int
    size: int

    def region_slice(self, offset: int, size: int, dtype: DType, shape: Shape | None) -> RegionSlice:
        """`offset` counts from the start of what was registered, and nothing may reach past its end."""
        if offset < 0 or size < 0 or offset + size > self.size:
            raise InvalidArgumentError(
                f"{size} bytes at offset {offset} do not fit in a region of {self.size} bytes"
            )
        return RegionSlice(self.segment, self.offset + offset, dtype, shape, size)

    def revoke(self) -> None:
        cast(Registration, self.segment.registration).is_revoked = True


class Regions:
    """Removing a region stops new requests. One that has its lease keeps the memory until it ends."""

    def __init__(self, mode: NamedMode, port: int, limit: int, http_port: int | None = None) -> None:
        self._mode: NamedMode = mode
        self._limit = limit
        self._callers = Callers(port, http_port)
        self._owned: dict[Caller, dict[str, Registered]] = {}
        self._lock = threading.Lock()
        self._sweeping = False

    def register(self, peer: str, name: str, key: str, offset: int, size: int) -> None:
        require_local(is_local(peer))
        if not 0 < len(name) <= MAX_NAME_LENGTH:
            raise InvalidArgumentError(
                f"a region's name has 1 to {MAX_NAME_LENGTH} characters, got {len(name)}"
            )
        caller = self._callers.identify(peer)
        segment = open_segment(key, self._mode, caller)
        if offset + size > segment.size:
            raise InvalidArgumentError(
                f"{size} bytes at offset {offset} do not fit in segment {key!r} of {segment.size} bytes"
            )
        segment = replace(segment, registration=Registration(name, caller, allows_overtaking=True))
        with self._lock:
            owned = self._owned.setdefault(caller, {})
            if name not in owned and len(owned) >= self._limit:
                raise ResourceExhaustedError(
                    f"a client may hold {self._limit} regions; unregister some first"
                )
            if replaced := owned.get(name):
                replaced.revoke()
            owned[name] = Registered(key, segment, offset, size)
            if not self._sweeping:
                threading.Thread(target=self._sweep, name="clinfer-regions", daemon=True).start()
                self._sweeping = True

    def unregister(self, peer: str, name: str, engine: Engine, cancelled: Cancelled) -> None:
        """An empty name stands for all of the caller's. As in Triton, an unknown one is no error."""
        if not (is_local(peer) and self._mode != "off"):
            return
        caller = self._callers.identify(peer)
        with self._lock:
            owned = self._owned.get(caller, {})
            for each in owned.keys() & [name] if name else list(owned):
                owned.pop(each).revoke()
        engine.wait_until_quiescent(
            lambda used: used.is_revoked and used.owner == caller and name in ("", used.key), cancelled
        )

    def of(self, peer: str, *, wait: bool = True) -> dict[str, Registered]:
        if not (self._owned and is_local(peer)):
            return {}
        return self._owned.get(self._callers.identify(peer, wait=wait), {})

    def _sweep(self) -> None:
        """gRPC does not say when a client has gone, so this looks for as long as any has regions."""
        while True:
            time.sleep(_SWEEP_SECONDS)
            with self._lock:
                self._owned = {
                    caller: owned
                    for caller, owned in self._owned.items()
                    if owned and not self._callers.is_gone(caller)
                }
                if not self._owned:
                    self._sweeping = False
                    return


def find(owned: Mapping[str, Registered], name: str) -> Registered:
    try:
        return owned[name]
    except KeyError:
        raise NotFoundError(
            f"this client has no shared-memory region {name!r}; register it from the process that uses it, "
            "and again after the server restarts"
        ) from None
