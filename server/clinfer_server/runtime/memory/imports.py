"""The imports that are alive, by id."""

import secrets
import threading
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple, cast

from clinfer.descriptions import Direction
from clinfer.errors import InvalidArgumentError, NotFoundError, ResourceExhaustedError
from clinfer_server.runtime.memory.regions import Registration
from clinfer_server.runtime.memory.views import TensorView


class ImportEntry(NamedTuple):
    binding: tuple[str, Direction, str]
    """The network, and its input or output."""
    view: TensorView
    owner: Hashable


class ImportTable:
    """Removing an import stops new requests. One that has its lease keeps the memory until it ends."""

    def __init__(self, limit: int, on_removal: Callable[[], None]) -> None:
        self._on_removal = on_removal
        self._limit = limit
        self._imports: dict[str, ImportEntry] = {}
        self._owned: dict[Hashable, set[str]] = {}
        self._lock = threading.Lock()

    def add(self, imports: Sequence[ImportEntry], owner: Hashable) -> list[str]:
        if any(imported.view.segment for imported in imports):
            self._drop_unlinked()
        ids = [secrets.token_hex(16) for _ in imports]
        for key, imported in zip(ids, imports, strict=True):
            imported.view.registration = Registration(key, owner)
        with self._lock:
            if len(self._owned.get(owner, ())) + len(ids) > self._limit:
                raise ResourceExhaustedError(f"a client may hold {self._limit} imports; clear some first")
            self._imports.update(zip(ids, imports, strict=True))
            self._owned.setdefault(owner, set()).update(ids)
        return ids

    def find(self, import_id: str, binding: tuple[str, Direction, str]) -> TensorView:
        imported = self._imports.get(import_id)
        if imported is None:
            raise _unknown(f"the import given for {binding[1]} {binding[2]!r}")
        if imported.binding != binding:
            expected, given = ("{1} {2!r} of network {0!r}".format(*b) for b in (binding, imported.binding))
            raise InvalidArgumentError(f"expected an import for {expected}, got one for {given}")
        return imported.view

    def clear(self, ids: Iterable[str]) -> None:
        """Clears every id that is known, even if it then raises for one that is not."""
        ids = set(ids)
        if missing := len(ids) - self._remove(ids):
            raise _unknown(f"{missing} of the {len(ids)} imports to clear")

    def release(self, owner: Hashable) -> None:
        with self._lock:
            ids = self._owned.pop(owner, set())
        self._remove(ids)

    def clear_network(self, network: str) -> None:
        self._remove(key for key, imported in self._imports.copy().items() if imported.binding[0] == network)

    def sizes(self) -> list[int]:
        return [imported.view.nbytes for imported in self._imports.copy().values()]

    def _drop_unlinked(self) -> None:
        """A client that names segments has no socket whose closing would tell that it is gone."""
        segments = ((key, imported.view.segment) for key, imported in self._imports.copy().items())
        self._remove([key for key, segment in segments if segment and segment.unlinked])

    def _remove(self, ids: Iterable[str]) -> int:
        with self._lock:
            removed = {key: self._imports.pop(key) for key in ids if key in self._imports}
            for key, imported in removed.items():
                self._owned.get(imported.owner, set()).discard(key)
                cast(Registration, imported.view.registration).is_revoked = True
            if removed:
                self._on_removal()
        return len(removed)


def _unknown(what: str) -> NotFoundError:
    return NotFoundError(
        f"{what} is unknown: it was cleared, its network was unloaded, or the server restarted; "
        "import the memory again"
    )
