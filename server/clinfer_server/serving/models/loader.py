"""Loads one version of a model, with its config.pbtxt and its settings."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from clinfer.descriptions import NetworkInfo, NetworkOptions
from clinfer.errors import InvalidArgumentError
from clinfer.tensor_info import Array
from clinfer_server.backends.cancellation import Cancelled
from clinfer_server.backends.protocol import Progress
from clinfer_server.runtime import Engine
from clinfer_server.runtime.memory.imports import ImportTable
from clinfer_server.runtime.network import LoadedNetwork
from clinfer_server.runtime.request import check_request
from clinfer_server.serving.failures import picklable, public
from clinfer_server.serving.models.catalog import Catalog
from clinfer_server.serving.models.config_options import options_of, recorded_samples
from clinfer_server.serving.models.ensembles import labels_of, source_of
from clinfer_server.serving.models.interface import Interface
from clinfer_server.serving.models.versions import Model

log = logging.getLogger(__name__)


class Served(NamedTuple):
    """What is known of a network that came from the server's paths."""

    name: str
    """The model's, which all its versions share."""
    inputs: object
    """The catalog's, from before the load."""
    interface: Interface | None
    """If it has a config.pbtxt."""


class Loader:
    def __init__(
        self, engine: Engine, catalog: Catalog, name: str, model: Model, defaults: NetworkOptions
    ) -> None:
        self._engine, self._catalog, self._name, self._model = engine, catalog, name, model
        self._choice = catalog.choices[name]
        self._defaults = defaults

    def load(
        self,
        network: str,
        keep: Callable[[LoadedNetwork, Served], None],
        progress: Progress,
        cancelled: Cancelled | None,
    ) -> NetworkInfo:
        """`keep` is called just before the network serves. An error says which model it is about."""
        try:
            return self._load(network, keep, progress, cancelled)
        except Exception as exception:
            error = (
                InvalidArgumentError(str(exception))
                if isinstance(exception, OSError)
                else picklable(public(exception))
            )
            sources = ["its config.pbtxt"] if self._choice.config.ByteSize() else []
            if self._catalog.table(self._name) is not None:
                sources.append(f"its settings in {self._catalog.settings}")
            about = f"{self._model.path} with {' and '.join(sources)}" if sources else self._model.path
            raise type(error)(f"cannot load {about}: {error}") from None

    def _load(
        self,
        network: str,
        keep: Callable[[LoadedNetwork, Served], None],
        progress: Progress,
        cancelled: Cancelled | None,
    ) -> NetworkInfo:
        model, config = self._model, self._choice.config
        folder = self._choice.folder or model.path.parent
        inputs = self._catalog.inputs(self._name, model)
        source = source_of(self._catalog, self._name, model)
        configured = options_of(config, folder, self._defaults, self._on_cpu())
        options, labels = self._with_settings(configured), labels_of(self._catalog, self._name)
        is_compiled = False

        def before_serving(loaded: LoadedNetwork) -> None:
            nonlocal is_compiled
            is_compiled = True
            outputs = [
                replace(info, labels=labels.get(info.name, info.labels)) for info in loaded.info.outputs
            ]
            loaded.info = replace(loaded.info, version=model.version, outputs=outputs)
            interface = Interface(config, loaded.info, labels) if config.ByteSize() else None
            if interface and interface.has_queue_policies:
                loaded.scheduler.use_priorities()
            if interface and not loaded.stepper:  # a sample would lack the state
                _run_samples(loaded, recorded_samples(config, folder, interface.inputs), cancelled)
            keep(loaded, Served(self._name, inputs, interface))

        try:
            return self._engine.load(network, source, options, progress, cancelled, before_serving)
        except InvalidArgumentError as error:
            if is_compiled or not configured.shapes or options.shapes is not configured.shapes:
                raise
            reason = str(error)
        # A sound config may leave an input out, or give a scalar dims. Only `Interface` can judge it.
        options = replace(options, shapes=())
        info = self._engine.load(network, source, options, progress, cancelled, before_serving)
        log.info("%r is warmed for guessed shapes, and not for its config.pbtxt's: %s", network, reason)
        return info

    def _with_settings(self, options: NetworkOptions) -> NetworkOptions:
        self._catalog.check_settings()
        if not self._catalog.settings or (table := self._catalog.table(self._name)) is None:
            return options
        from clinfer_server.serving.models.network_settings import with_table  # Pydantic is slow to import.

        return with_table(options, self._name, table, self._catalog.settings)

    def _on_cpu(self) -> dict[str, Sequence[str]]:
        """A server with only `opencl` on GPUs has no choice, and an empty list means its own."""
        if any(device.kind == "cpu" for device in self._engine.devices):
            return {"devices": ["cpu"]}
        return {"backends": [name for name in self._engine.backends if name != "opencl"]}


def _run_samples(
    network: LoadedNetwork, samples: Mapping[str, Mapping[str, Array]], cancelled: Cancelled | None
) -> None:
    for name, inputs in samples.items():
        try:
            request = check_request(network.ports, ImportTable(0, lambda: None), inputs, None)
            request.counted, request.cancelled = False, cancelled
            network.scheduler.run(request, network.run)
        except InvalidArgumentError as error:
            raise InvalidArgumentError(f"model_warmup {name!r}: {error}") from None
