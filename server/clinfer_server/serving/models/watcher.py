"""`--watch`: loads, reloads and unloads models as their files change.

It polls, since a change on a network file system or behind a link raises no event.
"""

import logging
import threading
from collections.abc import Iterable, Iterator
from time import monotonic, time

from clinfer.errors import CancelledError, Error, UnavailableError
from clinfer_server.serving.models.catalog import Catalog
from clinfer_server.serving.models.files import Stamp, is_open_for_writing
from clinfer_server.serving.models.repository import Repository

log = logging.getLogger(__name__)

POLL_SECONDS = 1.0
UNSURE_SECONDS = 10.0
"""How long a file must stay unchanged where the system does not say whether it is being written."""
_MOST_LOAD = 0.02
"""The share of the time that polling may take, since requests need the GIL too."""


class Watcher:
    """A model is taken once two polls find its files the same, and no process has one open for writing."""

    def __init__(self, repository: Repository) -> None:
        self._repository = repository
        self._taken: dict[str, Stamp] = {}
        self._changed: dict[str, tuple[Stamp, float]] = {}
        """What was last seen of a model that is yet to be taken, and since when."""
        self._busy: dict[str, str] = {}
        """What the log last said that a model waits for."""
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, name="clinfer-watch", daemon=True)

    def start(self) -> None:
        """Load what is there, but for what is being written. Raises if all of it fails."""
        catalog = self._repository.catalog()
        catalog.check_settings()
        first = dict(self._changes(catalog))
        if pause := _seconds_until_sure(first.values()):
            log.info("waiting %.1f s, since files have just changed and may still be open for writing", pause)
            self._stopped.wait(pause)
            catalog = self._repository.catalog()
        with self._repository.starting(lambda: bool(self._changed)):
            for name, stamp in self._changes(catalog):
                self._take(name, stamp, catalog, UNSURE_SECONDS if stamp == first.get(name) else 0)
        self._thread.start()

    def stop(self, deadline: float) -> bool:
        """False if a load is still running then."""
        self._stopped.set()
        if self._thread.is_alive():
            self._thread.join(max(deadline - monotonic(), 0))
        return not self._thread.is_alive()

    def _run(self) -> None:
        pause, last_failure = POLL_SECONDS, ""
        while not self._stopped.wait(pause):
            try:
                pause, last_failure = max(POLL_SECONDS, self.poll() / _MOST_LOAD), ""
            except CancelledError:
                return
            except Exception as error:
                if str(error) != last_failure:
                    log.error(
                        "cannot look for changes: %s", error, exc_info=not isinstance(error, Error | OSError)
                    )
                last_failure = str(error)

    def poll(self) -> float:
        """Returns the seconds that looking took."""
        began, before = monotonic(), self._changed.copy()
        catalog = self._repository.catalog()
        changes = list(self._changes(catalog))
        took = monotonic() - began
        for name, stamp in changes:
            if self._changed[name] is before.get(name):
                self._take(name, stamp, catalog, began - self._changed[name][1])
        return took

    def _changes(self, catalog: Catalog) -> Iterator[tuple[str, Stamp]]:
        for name in catalog.choices | self._taken | self._changed:
            stamp = catalog.stamp(name)
            if stamp == self._taken.get(name):
                self._changed.pop(name, None)
                continue
            if name not in self._changed or self._changed[name][0] != stamp:
                self._changed[name] = stamp, monotonic()
            yield name, stamp

    def _take(self, name: str, stamp: Stamp, catalog: Catalog, quiet_seconds: float) -> None:
        def check_unchanged() -> None:
            if self._repository.catalog().stamp(name) != stamp:
                raise UnavailableError("its files changed during the load; it will be tried again")

        old = self._taken.get(name, {})
        states = {file: is_open_for_writing(file) for file in stamp if stamp[file] != old.get(file)}
        if written := ", ".join(str(file) for file in sorted(states) if states[file]):
            if self._busy.get(name) != written:
                log.info("%r waits for %s, which is open for writing", name, written)
            self._busy[name] = written
        elif quiet_seconds >= UNSURE_SECONDS or None not in states.values():
            self._repository.update(name, catalog, self._stopped.is_set, check_unchanged)
            self._taken[name] = stamp
            self._busy.pop(name, None)
            del self._changed[name]
            if name not in catalog.choices:
                del self._taken[name]


def _seconds_until_sure(stamps: Iterable[Stamp]) -> float:
    """Until the files whose writers cannot be seen have been unchanged for long enough."""
    ages = (
        time() - changed_ns / 1e9
        for stamp in stamps
        for file, (*_, changed_ns) in stamp.items()
        if is_open_for_writing(file) is None
    )
    return UNSURE_SECONDS - max(min([UNSURE_SECONDS, *ages]), 0)
