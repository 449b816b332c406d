"""The models under the server's paths. A caller picks among them by name, never by path."""

import logging
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from weakref import WeakKeyDictionary

from clinfer.defaults import MODEL_SUFFIXES
from clinfer.descriptions import NetworkInfo, NetworkOptions
from clinfer.errors import CancelledError, Error, InvalidArgumentError, NotFoundError
from clinfer.progress import progress_bar
from clinfer_server.backends.cancellation import Cancelled, holding
from clinfer_server.backends.protocol import Progress
from clinfer_server.runtime import Engine
from clinfer_server.runtime.network import LoadedNetwork
from clinfer_server.runtime.versions import pinned_name
from clinfer_server.serving.failures import public
from clinfer_server.serving.metrics.request_log import RequestLog
from clinfer_server.serving.models.catalog import Catalog
from clinfer_server.serving.models.config_fields import ignored_fields
from clinfer_server.serving.models.config_file import CONFIG
from clinfer_server.serving.models.loader import Loader, Served
from clinfer_server.serving.models.scan import as_text, choices_at, scan
from clinfer_server.serving.models.versions import Choice, Model

log = logging.getLogger(__name__)

Check = Callable[[], None]
"""Called between reading a model and serving it. If it raises, the load fails."""


class Repository:
    """The paths and the settings file are read again for each load, so a load is also a reload.

    Each version loads, or fails, on its own.
    """

    def __init__(
        self,
        engine: Engine,
        requests: RequestLog,
        paths: Sequence[Path],
        named: Mapping[str, Path],
        settings: Path | None,
        defaults: NetworkOptions,
    ) -> None:
        self._engine = engine
        self._requests = requests
        self._paths = paths
        self._named = named
        self._settings = settings
        self._defaults = defaults
        self._served: WeakKeyDictionary[LoadedNetwork, Served] = WeakKeyDictionary()
        self._failures: dict[str, dict[str, str]] = {}
        """Model -> network -> why its last load failed."""
        self._taken_over: set[str] = set()
        """The networks that a caller has unloaded or replaced. `update` leaves them so."""
        self._logged: set[str] = set()
        self._is_starting = False
        self._loading = threading.Lock()
        self._failures_lock = threading.Lock()

    def catalog(self) -> Catalog:
        return Catalog(scan(self._paths, self._named), self._settings)

    def load_all(self) -> None:
        """Raises if a path holds no model, or if none loads."""
        for path in self._paths:
            choices = [choice for _, choice in choices_at(path)]
            if not any(choice.models or choice.why_none for choice in choices):
                for choice in choices:
                    self._log_passed_over(choice)
                raise InvalidArgumentError(
                    f"{path} holds no {' or '.join(MODEL_SUFFIXES)} file, and no <name>/<version>/model.onnx"
                )
        catalog = self.catalog()
        catalog.check_settings()
        with self.starting():
            for name in catalog.choices:
                self.update(name, catalog)

    @contextmanager
    def starting(self, is_waiting: Callable[[], bool] = lambda: False) -> Iterator[None]:
        """Failures are logged at its end, or raised if nothing serves and nothing is yet to be loaded."""
        self._is_starting = True
        try:
            yield
        finally:
            self._is_starting = False
        failures = self._engine.load_failures.values()
        if failures and not (self._engine.networks() or is_waiting()):
            raise InvalidArgumentError("\n".join(failures))
        for failure in failures:
            log.error("%s", failure)

    def load(self, name: str, cancelled: Cancelled | None = None) -> NetworkInfo:
        """Every version of a model. A network serves until its successor is warm, and stays if that fails."""
        with holding(self._loading, cancelled):
            catalog = self.catalog()
            for gone in self._failures.copy().keys() - catalog.choices.keys():
                self._note_failures(gone, {})
            choice = catalog.choices.get(name, Choice())
            if choice.why_none:
                raise InvalidArgumentError(choice.why_none)
            if not choice.models:
                raise NotFoundError(
                    f"the server's paths hold no model {name[:200]!r}; they hold {catalog.names}"
                )
            self._taken_over -= set(choice.networks(name))
            if errors := self._load_versions(name, catalog, cancelled, lambda: None, only_changed=False):
                raise errors[-1]
            return self._engine.describe(name)

    def update(
        self, name: str, catalog: Catalog, cancelled: Cancelled | None = None, check: Check = lambda: None
    ) -> None:
        """Load a model's versions that have changed, and unload those that are gone. Logs any failure."""
        with holding(self._loading, cancelled):
            if not catalog.choices.get(name, Choice()).is_unreadable or not self.versions(name):
                self._load_versions(name, catalog, cancelled, check, only_changed=True)

    def load_upload(
        self,
        name: str,
        model: bytes | memoryview,
        options: NetworkOptions,
        progress: Progress,
        cancelled: Cancelled,
    ) -> NetworkInfo:
        """It may take the name of a model under the paths, but not its version."""
        was_served = name in self._networks_of(None)
        info = self._engine.load(name, model, options, progress, cancelled)
        if was_served:
            self._taken_over.add(name)
        return info

    def unload(self, name: str) -> None:
        """With a model's name, all its versions, and the record of those that failed."""
        names, has_failed = self._networks_of(name), name in self._failures
        if not (names or has_failed) or any(network.name == name for network in self._engine.networks()):
            names.add(self._engine.find(name).info.name)
        self._taken_over |= names & self._networks_of(None)
        if has_failed:
            self._taken_over.add(name)
            self._note_failures(name, {})
        self._unload(names)

    def find(self, name: str, version: str = "") -> tuple[LoadedNetwork, Served | None]:
        """Without a version, the newest. An upload has no `Served`."""
        try:
            network = self._engine.find(wanted := pinned_name(name, version) if version else name)
        except NotFoundError:
            if version and wanted not in self._engine.load_failures and (others := self.versions(name)):
                raise NotFoundError(
                    f"network {name!r} is served in version {' and '.join(others)}, not {version[:200]!r}"
                ) from None
            raise
        return network, self._served.get(network)

    def loaded(self) -> list[tuple[NetworkInfo, Served | None]]:
        found = []
        for info in self._engine.networks():
            with suppress(NotFoundError):
                network, served = self.find(info.name)
                found.append((network.info, served))
        return found

    def versions(self, name: str) -> list[str]:
        """Those of a model that are loaded, in order."""
        infos = (info for info, served in self.loaded() if (served.name if served else info.name) == name)
        return sorted({info.version for info in infos}, key=int)

    def _networks_of(self, model: str | None) -> set[str]:
        """Those loaded from the paths: of that model, or of any."""
        return {info.name for info, served in self.loaded() if served and model in (None, served.name)}

    def _load_versions(
        self, name: str, catalog: Catalog, cancelled: Cancelled | None, check: Check, *, only_changed: bool
    ) -> list[Error]:
        """The newest comes last, so that the version which it replaces can be pinned throughout."""
        choice = catalog.choices.get(name, Choice())
        self._log_passed_over(choice)
        for stale in catalog.stale_settings():
            self._log_once(logging.WARNING, stale)
        wanted, errors = choice.networks(name), dict[str, Error]()
        for network, model in reversed(wanted.items()):
            if only_changed and self._is_current(network, name, model, catalog):
                continue
            try:
                self._load_version(network, name, model, catalog, cancelled, check)
            except CancelledError:
                raise
            except Exception as exception:
                errors[network] = public(exception)
        if name in errors:
            serving = (info.version for info in self._engine.networks() if info.name == name)
            unwanted = {pinned_name(name, version) for version in serving} & self._networks_of(name)
        else:
            unwanted = self._networks_of(name) - wanted.keys()
        self._unload(unwanted)
        if not wanted:
            self._taken_over.discard(name)
        if choice.why_none:
            errors[name] = InvalidArgumentError(choice.why_none)
        for error in () if self._is_starting else errors.values():
            log.error("%s", error)
        self._note_failures(name, errors)
        return list(errors.values())

    def _note_failures(self, name: str, errors: Mapping[str, Error]) -> None:
        with self._failures_lock:
            self._failures[name] = {network: as_text(str(error)) for network, error in errors.items()}
            if not errors:
                del self._failures[name]
            self._engine.repository_failures = dict(
                item for each in self._failures.values() for item in each.items()
            )

    def _is_current(self, network: str, name: str, model: Model, catalog: Catalog) -> bool:
        loaded = (served for info, served in self.loaded() if info.name == network)
        served = next(loaded, None)
        if {name, network} & self._taken_over:
            return True
        return served is not None and served.inputs == catalog.inputs(name, model)

    def _load_version(
        self,
        network: str,
        name: str,
        model: Model,
        catalog: Catalog,
        cancelled: Cancelled | None,
        check: Check,
    ) -> None:
        def keep(loaded: LoadedNetwork, served: Served) -> None:
            check()
            self._served[loaded] = served

        choice = catalog.choices[name]
        if network != name and network in catalog.names:
            model = model._replace(fault=f"another model has the name {network!r}")
        log.info("loading %s", model.path)
        with progress_bar() as report:
            loader = Loader(self._engine, catalog, name, model, self._defaults)
            info = loader.load(network, keep, partial(report, "compile"), cancelled)
        if choice.folder and (ignored := "; ".join(ignored_fields(choice.config, name))):
            self._log_once(logging.WARNING, f"{choice.folder / CONFIG}: ignoring {ignored}")
        backends = ", ".join(dict.fromkeys(step.backend for step in info.placement))
        log.info("loaded %r on %s%s", network, backends, f", version {info.version}" if choice.folder else "")

    def _unload(self, names: set[str]) -> None:
        for name in sorted(names, reverse=True):
            with suppress(NotFoundError):
                self._engine.unload(name)
                self._requests.forget_unloaded()
                log.info("unloaded %r", name)

    def _log_passed_over(self, choice: Choice) -> None:
        for warning in choice.warnings:
            self._log_once(logging.WARNING, f"skipping {warning}")
        for note in choice.passed_over:
            self._log_once(logging.INFO, f"skipping {note}")

    def _log_once(self, level: int, message: str) -> None:
        if message not in self._logged:
            self._logged.add(message)
            log.log(level, "%s", message)
