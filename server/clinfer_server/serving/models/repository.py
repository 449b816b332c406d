"""The models under the server's paths. A caller picks among them by name, never by path."""

import logging
import threading
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

from clinfer.defaults import MODEL_SUFFIXES
from clinfer.descriptions import NetworkInfo, NetworkOptions
from clinfer.errors import Error, InvalidArgumentError, NotFoundError
from clinfer.progress import progress_bar
from clinfer_server.backends.cancellation import Cancelled, holding
from clinfer_server.backends.protocol import Progress
from clinfer_server.runtime import Engine
from clinfer_server.serving.metrics.request_log import RequestLog
from clinfer_server.serving.models.config_file import CONFIG
from clinfer_server.serving.models.versions import FIRST_VERSION, Choice, Model, choose_version

log = logging.getLogger(__name__)


class Repository:
    """The paths and the settings file are read again for each load, so a load is also a reload."""

    def __init__(
        self,
        engine: Engine,
        requests: RequestLog,
        paths: Sequence[Path],
        named: Mapping[str, Path],
        config: Path | None,
        defaults: NetworkOptions,
    ) -> None:
        self._engine = engine
        self._requests = requests
        self._paths = paths
        self._named = named
        self._config = config
        self._defaults = defaults
        self._versions: dict[str, str] = {}
        self.find = engine.find
        self._loading = threading.Lock()

    def scan(self) -> dict[str, Model]:
        return {name: model for name, (model, _) in self._choices().items()}

    def load_all(self) -> None:
        """A model with a faulty layout or config is skipped, unless its path holds no sound one."""
        skipped: set[str] = set()
        for path in self._paths:
            choices = list(_choices_at(path))
            has_sound_model = any(choice.model and not choice.fault for _, choice in choices)
            for name, choice in choices:
                if not choice.model:
                    _log_what_is_passed_over(choice)
                elif choice.fault and has_sound_model:
                    log.error("skipping %s: %s", choice.model.path, choice.fault)
                    skipped.add(name)
            if not any(choice.model for _, choice in choices):
                raise InvalidArgumentError(
                    f"{path} holds no {' or '.join(MODEL_SUFFIXES)} file, and no <name>/<version>/model.onnx"
                )
        models = self.scan()
        self._options(list(models))  # a mistake is reported even if there is nothing to load
        for name in models:
            if name not in skipped:
                self.load(name)

    def load(self, name: str, cancelled: Cancelled | None = None) -> NetworkInfo:
        """Any network of that name serves until the new one is warm, and stays if that fails."""
        with holding(self._loading, cancelled):
            models = self._choices()
            if name not in models:
                raise NotFoundError(
                    f"the server's paths hold no model {name[:200]!r}; they hold {list(models)}"
                )
            (path, version), choice = models[name]
            _log_what_is_passed_over(choice)
            if choice.fault:
                raise InvalidArgumentError(f"cannot load {path}: {choice.fault}")
            options = self._options(list(models)).get(name)
            log.info("loading %s", path)
            try:
                with progress_bar() as report:
                    info = self._engine.load(
                        name, path, options or self._defaults, partial(report, "compile"), cancelled
                    )
            except Error as error:
                settings = f" with its settings in {self._config}" if options else ""
                raise type(error)(f"cannot load {path}{settings}: {error}") from None
            self._versions[name] = version
        log.info("loaded %r on %s", name, ", ".join(dict.fromkeys(step.backend for step in info.placement)))
        return info

    def load_upload(
        self,
        name: str,
        model: bytes | memoryview,
        options: NetworkOptions,
        progress: Progress,
        cancelled: Cancelled,
    ) -> NetworkInfo:
        """It may take the name of a model under the paths, but not its version."""
        info = self._engine.load(name, model, options, progress, cancelled)
        self._versions.pop(name, None)
        return info

    def unload(self, name: str) -> None:
        self._engine.unload(name)
        self._versions.pop(name, None)
        self._requests.forget_unloaded()

    def version(self, name: str) -> str:
        return self._versions.get(name, FIRST_VERSION)

    def served(self, name: str, wanted: str) -> tuple[NetworkInfo, str]:
        """A loaded network and its version, which must be the `wanted` one unless that is empty."""
        network, version = self._engine.describe(name), self.version(name)
        if wanted not in ("", version):
            raise NotFoundError(f"network {name!r} is served in version {version}, not {wanted[:200]!r}")
        return network, version

    def _choices(self) -> dict[str, tuple[Model, Choice]]:
        models = {name: (Model(path), Choice()) for name, path in self._named.items()}
        for name, choice in (each for path in self._paths for each in _choices_at(path)):
            if model := choice.model:
                first, _ = models.setdefault(name, (model, choice))
                if first.path.resolve() != model.path.resolve():
                    raise InvalidArgumentError(
                        f"{first.path} and {model.path} would have one name; give one as NAME=FILE"
                    )
        return models

    def _options(self, names: Sequence[str]) -> dict[str, NetworkOptions]:
        if self._config is None:
            return {}
        from clinfer_server.serving.models.network_settings import (
            read_settings,  # Pydantic is slow to import.
        )

        return read_settings(self._config, names, self._defaults)


def _choices_at(path: Path) -> Iterator[tuple[str, Choice]]:
    if path.is_file():
        yield path.stem, Choice(Model(path))
        return
    own = choose_version(path)
    if own.model or (path / CONFIG).exists():
        yield (path.resolve() if path.name in ("", "..") else path).name, own
    for entry in sorted(path.glob("[!.]*")):
        if entry.is_dir():
            choice = choose_version(entry)
            if not (choice.model or choice.warnings):
                choice.warnings.append(f"{entry}: it has no <version>/model.onnx")
            if choice.model or not (own.model and entry.name.isdigit()):
                yield entry.name, choice
        elif entry.suffix in MODEL_SUFFIXES:
            yield entry.stem, Choice(Model(entry))


def _log_what_is_passed_over(choice: Choice) -> None:
    for warning in choice.warnings:
        log.warning("skipping %s", warning)
    for note in choice.passed_over:
        log.info("skipping %s", note)
