"""The runtime's entry point: networks by name, imports, and requests. Every method is thread-safe."""

import contextlib
import logging
import math
import re
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, get_args

from clinfer import fast_paths
from clinfer.defaults import BACKENDS
from clinfer.descriptions import Direction, Import, NetworkInfo, NetworkOptions, Precision, Shape
from clinfer.errors import (
    InvalidArgumentError,
    NotFoundError,
    ResourceExhaustedError,
    UnavailableError,
)
from clinfer.profile import Profile
from clinfer.retention import Retention
from clinfer.tensor_info import Array, TensorInfo
from clinfer_server.backends.budget import Budget
from clinfer_server.backends.cancellation import Cancelled, check_wanted, holding
from clinfer_server.backends.onnxruntime import CpuBackend
from clinfer_server.backends.protocol import Backend, CompileOptions, Progress
from clinfer_server.backends.reference import ReferenceBackend
from clinfer_server.backends.worker.compile_pool import CompilePool
from clinfer_server.backends.worker.launcher import WorkerLauncher
from clinfer_server.backends.worker.memory import default_limit
from clinfer_server.formats.reader import ModelSource
from clinfer_server.runtime import media_dispatcher
from clinfer_server.runtime.background import BackgroundExecutor
from clinfer_server.runtime.device_watch import DeviceWatch
from clinfer_server.runtime.devices import OpenDevice, chosen, open_devices
from clinfer_server.runtime.dispatcher import Call, Dispatcher
from clinfer_server.runtime.loading.in_force import with_devices, with_settings
from clinfer_server.runtime.loading.processing import validated_with_processing
from clinfer_server.runtime.loading.reading import read_graph
from clinfer_server.runtime.loading.state import StateWishes, with_state
from clinfer_server.runtime.loading.validated_model import ValidatedModel
from clinfer_server.runtime.memory.device_tensors import TensorKeeper
from clinfer_server.runtime.memory.imports import ImportEntry, ImportTable
from clinfer_server.runtime.memory.leases import Leases
from clinfer_server.runtime.memory.regions import Registration
from clinfer_server.runtime.memory.views import RegionSlice, TensorView, slice_over
from clinfer_server.runtime.network import LoadedNetwork
from clinfer_server.runtime.pipeline import PipelineSpec
from clinfer_server.runtime.prepared import PreparedCache
from clinfer_server.runtime.profiling.counters import Counters, Statistics
from clinfer_server.runtime.profiling.profiler import Profiler
from clinfer_server.runtime.replicas import ReplicatedNetwork
from clinfer_server.runtime.request import Operand
from clinfer_server.runtime.scheduling.job import Waiter
from clinfer_server.runtime.scheduling.request_bytes import RequestBytes
from clinfer_server.runtime.scheduling.scheduler import RetiredError
from clinfer_server.runtime.settings import Settings
from clinfer_server.runtime.state.retainer import Retainer
from clinfer_server.runtime.state.sessions import Sessions
from clinfer_server.runtime.versions import split_pinned
from clinfer_server.runtime.weighing import with_fused_nodes
from clinfer_server.thread_pool import ThreadPool

if TYPE_CHECKING:
    from clinfer_server.runtime.tuning import Tuned

log = logging.getLogger(__name__)

_NETWORK_NAME = re.compile(r"[^\x00-\x1f\x7f]{1,200}")
_DEFAULT_OPTIONS = NetworkOptions()


class Engine:
    def __init__(self, settings: Settings | None = None) -> None:
        self.settings = settings = settings or Settings()
        _check_backends(settings.backends)
        self._fast_paths = fast_paths.enabled()
        compiler = ["clinfer_server.backends.opencl"] if "opencl" in settings.backends else []
        self._compile_pool = CompilePool([__name__, *compiler])
        self._compile_pool.warm_up()
        self.devices = open_devices(settings, self._compile_pool)
        self._opencl = self.devices[0].backend if self.devices else None
        self.device = self._opencl.device if self._opencl else None
        self._launcher = WorkerLauncher(settings.max_worker_bytes)
        every: dict[str, Backend | None] = {
            "opencl": self._opencl,
            "cpu": CpuBackend(self._launcher),
            "reference": ReferenceBackend(self._launcher),
        }
        self._available = {name: backend for name, backend in every.items() if backend}
        self.backends = tuple(name for name in settings.backends if name in self._available)
        self._networks: dict[str, LoadedNetwork] = {}
        self.repository_failures: Mapping[str, str] = {}
        """Name -> why its last load failed. The model repository replaces it."""
        self._lost: list[LoadedNetwork] = []
        """Those whose device was lost. They are never freed, since its driver may hang."""
        self._prepared = PreparedCache()
        self._imports = ImportTable(settings.max_imports, self._prepared.invalidate)
        self._leases = Leases(settings.queue_depth)
        self.threads = ThreadPool()
        self._waiting_threads = ThreadPool()
        """For jobs that wait for runs. With no thread to spare, they must not hold the one that runs need."""
        self.request_bytes = RequestBytes(settings.max_request_bytes or default_limit() * 2 // 3)
        self._background = BackgroundExecutor()
        self._lock = threading.Lock()
        self._closed = False
        self._loading = threading.Semaphore(settings.concurrent_loads)
        self._loads = Budget(
            settings.concurrent_loads + settings.load_queue_depth,
            "{limit} loads are running or waiting, the limit; try again later",
        )
        self._watch = DeviceWatch(self.devices, settings.max_run_seconds, self._go_on_without)
        self.device_lost = self._watch.lost
        self._sessions = Sessions(settings.max_device_tensors, settings.idle_seconds)
        host_bytes = settings.max_device_bytes or default_limit() // 2
        self._host_keeper = TensorKeeper(None, None, host_bytes)
        self._dispatcher = Dispatcher(
            self._find,
            self._imports,
            partial(Retainer, self._find, self._loaded, self._sessions, self._waiting_threads),
            self._prepared,
            self._leases,
            self.request_bytes,
            self._watch,
            self._waiting_threads,
        )
        self._media = media_dispatcher.MediaDispatcher(
            self._dispatcher, self._find, self._imports, settings.queue_depth
        )
        self.submit = self._media.submit
        self.find = self._find
        self._retainer = self._dispatcher.retainer
        self.open_session, self.release_ids = self._sessions.open, self._retainer.release

    def load(
        self,
        name: str,
        source: ModelSource,
        options: NetworkOptions = _DEFAULT_OPTIONS,
        progress: Progress | None = None,
        cancelled: Cancelled | None = None,
        before_serving: Callable[[LoadedNetwork], None] | None = None,
    ) -> NetworkInfo:
        """Compile and warm a network, then put it in the place of any other of that name.

        Until then the old one serves. Its imports, counters and profile carry over. A load that is cancelled
        changes nothing: it would undo whatever its caller did next. Nor does it if
        `before_serving` raises.
        """
        self._check_room(name)
        with self._load_permit(cancelled):
            old = self._networks.get(name)
            profiler = old.profiler if old else Profiler(Counters())
            model = self._validated(name, source, options, profiler.counters)
            devices = self._devices_for(options)[: 1 if model.state else None]
            shared = model, self.settings, profiler, self.threads, self._waiting_threads, progress
            keepers = (each.keeper for each in devices or self.devices if not each.is_lost)
            network = (
                ReplicatedNetwork(*shared, devices)
                if len(devices) > 1
                else LoadedNetwork(*shared, next(keepers, self._host_keeper))
            )
        retired: LoadedNetwork | None = network
        try:
            network.devices = devices if network.uses_device else ()
            network.info = with_settings(network.info, model, options)
            self._note_devices(network)
            if before_serving:
                before_serving(network)
            with self._lock:
                check_wanted(cancelled)
                self._check_room(name)
                retired, self._networks[name] = self._networks.get(name), network
                self._prepared.invalidate()
        finally:
            if retired:
                retired.close()
        return network.info

    def validate(
        self,
        name: str,
        source: ModelSource,
        options: NetworkOptions = _DEFAULT_OPTIONS,
        cancelled: Cancelled | None = None,
    ) -> NetworkInfo:
        """What `load` would return, with nothing compiled or kept."""
        with self._load_permit(cancelled):
            return self._validated(name, source, options, Counters()).validate()

    def validated_on(
        self, backend: Backend, name: str, source: ModelSource, options: NetworkOptions
    ) -> ValidatedModel:
        """The model, with that backend in the place of this engine's own of the same name."""
        return self._validated(name, source, options, Counters(), backend)

    def tune(
        self,
        name: str,
        source: ModelSource,
        options: NetworkOptions,
        seconds: float,
        progress: Progress | None = None,
    ) -> "Tuned":
        """Search for quicker kernels and save them for later loads. Nothing is loaded."""
        from clinfer_server.runtime.tuning import tune  # It loads the OpenCL drivers.

        return tune(self._validated(name, source, options, Counters()), seconds, progress)

    def unload(self, name: str) -> None:
        """Clears the network's imports too. Requests that were admitted finish first."""
        with self._lock:
            network = self._find(name)
            name = network.info.name
            del self._networks[name]
            self._imports.clear_network(name)
            self._prepared.invalidate()
        network.close()
        self._leases.wait_for_network(name)

    @property
    def load_failures(self) -> Mapping[str, str]:
        """Name -> why its last load failed, or why it no longer serves."""
        lost = (each.info for each in self._lost if each.info.name not in self._networks)
        return {info.name: f"its device, {info.device}, was lost" for info in lost} | dict(
            self.repository_failures
        )

    def describe(self, name: str) -> NetworkInfo:
        """Under the name that was given, so that a client keeps the version that it pinned."""
        info = self._find(name).info
        return info if info.name == name else replace(info, name=name)

    def networks(self) -> list[NetworkInfo]:
        return [network.info for _, network in sorted(self._networks.copy().items())]

    def output_infos(
        self,
        name: str,
        shapes: Mapping[str, Shape],
        cancelled: Cancelled | None = None,
        *,
        open_sizes: bool = True,
    ) -> list[TensorInfo]:
        """The outputs for these input shapes. Sizes that depend on the data are open, or a dummy run's."""
        while True:
            with contextlib.suppress(RetiredError), self._watch.checking():
                return media_dispatcher.output_infos(
                    self._find(name), shapes, cancelled, open_sizes=open_sizes
                )

    def import_tensors(
        self, name: str, direction: Direction, slices: Mapping[str, RegionSlice], owner: Hashable = None
    ) -> dict[str, Import]:
        """Bind memory to inputs or outputs until it is cleared, or its owner released. All or nothing."""
        network = self._find(name)
        imports, reasons = [], []
        for tensor, given in slices.items():
            user, region_slice = media_dispatcher.import_target(network, direction, tensor, given)
            port = user.ports[direction == "output"][tensor]
            port.check(region_slice.dtype, region_slice.shape)
            view = region_slice.new_view()
            if direction == "output" and view.mapped and not view.array.flags.writeable:
                raise InvalidArgumentError(f"output {tensor!r} needs writable memory, got a read-only array")
            imports.append(ImportEntry(port.binding, view, owner))
            reasons.append(user.copy_reason(direction, port.info.name, view))
        with self._lock:
            self._find(name)
            ids = self._imports.add(imports, owner)
        made = zip(slices, ids, reasons, strict=True)
        return {tensor: Import(import_id, not reason, reason) for tensor, import_id, reason in made}

    def clear_imported(
        self, ids: Iterable[str], cancelled: Cancelled | None = None, *, wait: bool = True
    ) -> None:
        """With `wait`, no run uses the memory afterwards, even that of an id which was cleared before."""
        keys = set(ids)
        try:
            self._imports.clear(keys)
        finally:
            if wait:
                self.wait_until_quiescent(lambda registration: registration.key in keys, cancelled)

    def pin(self, memory: Array) -> object:
        """Import memory that will hold inline tensors, until what is returned is dropped.

        That pins it on a device with memory of its own, which then uploads any part of it at full speed.
        Any other would gain nothing, and its driver might commit every page.
        """
        view = TensorView(slice_over(memory))
        for device in self.devices:
            if device.backend.target.hardware.has_own_memory and not device.is_lost:
                view.on(device.backend)
        return view

    def release(self, owner: Hashable) -> None:
        """Clear all that a client imported, and end its session."""
        self._imports.release(owner)
        self._retainer.close_session(owner)

    def read_tensor(self, tensor_id: str) -> Array:
        with self._watch.checking():
            return self._sessions.find(tensor_id).array

    def wait_until_quiescent(
        self, chosen: Callable[[Registration], bool], cancelled: Cancelled | None = None
    ) -> None:
        """Wait for the requests that write the chosen memory, and for the abandoned ones that read it."""
        self._leases.wait_for_memory(chosen, cancelled)

    def enqueue(
        self,
        name: str,
        inputs: Mapping[str, Operand],
        outputs: Mapping[str, RegionSlice | str | None] | None = None,
        deadline: float = math.inf,
        cancelled: Cancelled | None = None,
        key: Hashable = None,
        caller: Hashable = None,
        retention: Retention | None = None,
    ) -> dict[str, Array]:
        """Submit a `Call` with these fields, and wait. Without `cancelled`, Ctrl-C cancels it."""
        waiter: Waiter[dict[str, Array]] = Waiter()
        cancelled = cancelled or waiter.is_interrupted
        call = Call(name, inputs, outputs, deadline, cancelled, key, caller, retention=retention)
        if slot := self.submit(call, waiter):
            slot.run_once()
        return waiter.result()

    def warm_up(
        self, name: str, inputs: Mapping[str, Operand], outputs: Mapping[str, str], key: Hashable
    ) -> None:
        self._media.warm_up(Call(name, inputs, outputs, key=key))

    def set_profiling(self, name: str, enabled: bool) -> None:
        self._find(name).profiler.switch(enabled)

    def profile(self, name: str) -> Profile:
        return self._find(name).profiler.profile()

    def is_idle(self) -> bool:
        return not any(network.scheduler.running for network in self._networks.copy().values())

    def statistics(self) -> Statistics:
        networks = self._networks.copy().values()
        counts = [network.statistics() for network in networks]
        sizes, kept = self._imports.sizes(), self._sessions.sizes()
        compilers = [device.backend.statistics for device in self.devices]
        busy = [device.backend.context.watchdog.busy_seconds for device in self.devices]
        return Statistics(
            networks=[replace(each, queued=each.queued + self._leases.waiting(each.name)) for each in counts],
            imports=len(sizes),
            imported_bytes=sum(sizes),
            request_bytes=self.request_bytes.used,
            device_busy_seconds=sum(busy) / max(len(busy), 1),
            compile_seconds=sum(each.compile_seconds for each in compilers),
            cache_hits=sum(each.cache_hits for each in compilers),
            cache_misses=sum(each.cache_misses for each in compilers),
            specialising=sum(network.specialising for network in networks),
            sequences=sum(len(network.stepper.sequences) for network in networks if network.stepper),
            device_tensors=len(kept),
            device_tensor_bytes=sum(kept),
        )

    def close(self) -> None:
        with self._lock:
            self._closed = True
        for name in self._networks.copy():
            with contextlib.suppress(NotFoundError):
                self.unload(name)
        self._retainer.close()
        self._media.close()
        self._background.shutdown(wait=False)
        self.threads.shutdown()
        self._waiting_threads.shutdown()
        self._launcher.close()
        self._compile_pool.close()
        for device in self.devices:
            if not device.is_lost:
                device.backend.close()

    def _devices_for(self, options: NetworkOptions) -> list[OpenDevice]:
        return (
            chosen(self.devices, options.devices) if "opencl" in (options.backends or self.backends) else []
        )

    def _note_devices(self, network: LoadedNetwork) -> None:
        network.info = with_devices(network.info, network.devices, has_choice=len(self.devices) > 1)

    def _go_on_without(self, device: OpenDevice) -> None:
        for name, network in self._networks.copy().items():
            if device not in network.devices:
                continue
            if network.go_on_without_lost():
                self._note_devices(network)
                continue
            log.error("%r is out of service, since its device was lost", name)
            with self._lock:
                self._lost.append(network)
                if self._networks.get(name) is network:
                    del self._networks[name]
                    self._prepared.invalidate()

    def _loaded(self) -> Iterable[LoadedNetwork]:
        return self._networks.copy().values()

    def _find(self, name: str) -> LoadedNetwork:
        try:
            return self._networks[name]
        except KeyError:
            model, version = split_pinned(name)
        if (newest := self._networks.get(model)) and newest.info.version == version:
            return newest
        if reason := self.load_failures.get(name) or self.load_failures.get(model):
            raise NotFoundError(f"there is no network {name[:200]!r}: {reason}")
        raise NotFoundError(f"there is no network {name[:200]!r}; loaded are {sorted(self._networks.copy())}")

    @contextlib.contextmanager
    def _load_permit(self, cancelled: Cancelled | None) -> Iterator[None]:
        """Limits loads: each holds a few times its model's size, and takes the GIL from requests."""
        with self._loads.holding(1), holding(self._loading, cancelled), self._watch.checking():
            yield

    def _check_room(self, name: str) -> None:
        if self._closed:
            raise UnavailableError("the runtime is closed")
        if not _NETWORK_NAME.fullmatch(name):
            raise InvalidArgumentError(
                f"a network's name is 1 to 200 printable characters, got {name[:200]!r}"
            )
        if name not in self._networks and len(self._networks) >= self.settings.max_networks:
            raise ResourceExhaustedError(f"{len(self._networks)} networks are loaded, the limit; unload one")

    def _validated(
        self, name: str, source: ModelSource, options: NetworkOptions, counters: Counters, *others: Backend
    ) -> ValidatedModel:
        return validated_with_processing(
            partial(self._validated_graph, name, counters, others), source, options
        )

    def _validated_graph(
        self,
        name: str,
        counters: Counters,
        others: Sequence[Backend],
        source: ModelSource,
        options: NetworkOptions,
    ) -> ValidatedModel:
        wanted = options.backends or self.backends
        _check_backends(wanted)
        first = self._devices_for(options)[:1]
        available = self._available | {each.name: each for each in (*(d.backend for d in first), *others)}
        backends = {each: available[each] for each in wanted if each in available}
        if not backends:
            raise NotFoundError("this runtime has no OpenCL device; add 'cpu' to the network's backends")
        precision = options.precision or self.settings.precision
        if precision not in get_args(Precision):
            raise InvalidArgumentError(f"expected a precision in {get_args(Precision)}, got {precision!r}")
        compile_options = CompileOptions(
            precision,
            options.fusion,
            options.winograd,
            persistent_kernels=self._fast_paths.persistent_kernels,
            tile_fusion=self._fast_paths.tile_fusion,
            flash_attention=self._fast_paths.flash_attention,
            overlapped_upload=self._fast_paths.overlapped_upload,
            packed_dots=self._fast_paths.packed_dots,
            half_arithmetic=self._fast_paths.half_arithmetic,
            repeated_layers=self._fast_paths.repeated_layers,
            matrix_vector=self._fast_paths.matrix_vector,
            may_refuse_part="cpu" in backends,
        )
        # The cache is on a disk, where the folder for temporary files is often in memory.
        read = partial(
            read_graph,
            self._compile_pool,
            source,
            options.hints,
            self.settings.cache_folder,
            signature=options.signature,
            backends=tuple(backends),
            state=None if options.state is None else StateWishes(options, self._fast_paths.in_place_caches),
        )
        graph, expanded, metadata = read()
        limit = self.settings.max_tensor_bytes
        spec = PipelineSpec(
            graph,
            backends,
            dict(options.hints),
            compile_options,
            counters,
            self._background,
            self._compile_pool,
            limit,
            self.settings.loop_seconds,
            border_model=first[0].border_model if first else None,
            shapes=options.shapes,
        )
        spec = with_fused_nodes(spec, expanded, lambda fused: read(fused).graph)
        spec, state = with_state(spec, options, metadata, in_place=self._fast_paths.in_place_caches)
        return ValidatedModel(name, spec, options, metadata, state)


def _check_backends(names: Sequence[str]) -> None:
    if not names or not set(names) <= set(BACKENDS):
        raise InvalidArgumentError(f"expected backends among {list(BACKENDS)}, got {list(names)}")
