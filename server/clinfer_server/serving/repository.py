"""The models under the paths that the operator gave. A caller picks among them by name, never by path."""

import logging
import re
import threading
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from clinfer.defaults import MODEL_SUFFIXES
from clinfer.descriptions import NetworkInfo, NetworkOptions
from clinfer.errors import Error, InvalidArgumentError, NotFoundError
from clinfer.progress import progress_bar
from clinfer_server.backends.cancellation import Cancelled, holding
from clinfer_server.backends.protocol import Progress
from clinfer_server.runtime import Engine
from clinfer_server.serving.request_log import RequestLog

log = logging.getLogger(__name__)

_IN_A_VERSION = ("model.onnx", "model.tflite", "model.onnx/model.onnx")
_FIRST_VERSION = "1"


class Model(NamedTuple):
    path: Path
    version: str = _FIRST_VERSION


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
        self._loading = threading.Lock()

    def scan(self) -> dict[str, Model]:
        models = {name: Model(path) for name, path in self._named.items()}
        for path in self._paths:
            for name, model in _models_at(path):
                if models.setdefault(name, model).path.resolve() != model.path.resolve():
                    raise InvalidArgumentError(
                        f"{models[name].path} and {model.path} would have one name; give one as NAME=FILE"
                    )
        return models

    def load_all(self) -> None:
        for path in self._paths:
            if not any(_models_at(path)):
                raise InvalidArgumentError(
                    f"{path} holds no {' or '.join(MODEL_SUFFIXES)} file, and no <name>/<version>/model.onnx"
                )
            for config in sorted([*path.glob("config.pbtxt"), *path.glob("*/config.pbtxt")]):
                if _latest_version(config.parent):
                    log.info("%s is not read; settings come from --config", config)
                else:
                    log.warning("skipping %s: it has no ONNX or TFLite version", config.parent)
        models = self.scan()
        self._options(list(models))  # a mistake is reported even if there is nothing to load
        for name in models:
            self.load(name)

    def load(self, name: str, cancelled: Cancelled | None = None) -> NetworkInfo:
        """Any network of that name serves until the new one is warm, and stays if that fails."""
        with holding(self._loading, cancelled):
            models = self.scan()
            if name not in models:
                raise NotFoundError(
                    f"the server's paths hold no model {name[:200]!r}; they hold {list(models)}"
                )
            path, version = models[name]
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
        self, name: str, model: bytes, options: NetworkOptions, progress: Progress, cancelled: Cancelled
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
        return self._versions.get(name, _FIRST_VERSION)

    def served(self, name: str, wanted: str) -> tuple[NetworkInfo, str]:
        """A loaded network and its version, which must be the `wanted` one unless that is empty."""
        network, version = self._engine.describe(name), self.version(name)
        if wanted not in ("", version):
            raise NotFoundError(f"network {name!r} is served in version {version}, not {wanted[:200]!r}")
        return network, version

    def _options(self, names: Sequence[str]) -> dict[str, NetworkOptions]:
        if self._config is None:
            return {}
        from clinfer_server.serving.network_settings import read_settings  # Pydantic is slow to import.

        return read_settings(self._config, names, self._defaults)


def _models_at(path: Path) -> Iterator[tuple[str, Model]]:
    if path.is_file():
        yield path.stem, Model(path)
        return
    if latest := _latest_version(path):
        yield (path.resolve() if path.name in ("", "..") else path).name, latest
    for entry in sorted(path.glob("[!.]*")):
        if entry.suffix in MODEL_SUFFIXES and not entry.is_dir():
            yield entry.stem, Model(entry)
        elif latest := _latest_version(entry):
            yield entry.name, latest


def _latest_version(folder: Path) -> Model | None:
    """In Triton's layout."""
    versions = (
        Model(version / file, version.name)
        for version in folder.glob("*/")
        if re.fullmatch(r"0|[1-9][0-9]*", version.name)
        for file in _IN_A_VERSION
        if (version / file).is_file()
    )
    return max(versions, key=lambda model: int(model.version), default=None)
