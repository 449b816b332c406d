"""One loaded version of a network."""

import logging
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from functools import partial

from clinfer.descriptions import Direction, Shape
from clinfer.errors import InvalidArgumentError, UnavailableError
from clinfer.tensor_info import Array, TensorInfo
from clinfer_server.backends.cancellation import Cancelled
from clinfer_server.backends.protocol import Progress
from clinfer_server.graph.pages import release_pages
from clinfer_server.runtime.batching.batcher import Batcher
from clinfer_server.runtime.batching.joining import Joiner
from clinfer_server.runtime.devices import OpenDevice
from clinfer_server.runtime.loading.output_shapes import infos_for
from clinfer_server.runtime.loading.request_warm_up import DummyRequests
from clinfer_server.runtime.loading.validated_model import ValidatedModel
from clinfer_server.runtime.loading.warm_up import (
    WarmUpReport,
    dummy_run,
    retry_with_fallback,
    warm_up,
)
from clinfer_server.runtime.memory.device_tensors import TensorKeeper
from clinfer_server.runtime.memory.views import TensorView
from clinfer_server.runtime.pipeline import Pipeline
from clinfer_server.runtime.profiling.counters import NetworkStatistics
from clinfer_server.runtime.profiling.profiler import Profiler
from clinfer_server.runtime.request import Request
from clinfer_server.runtime.scheduling.scheduler import Scheduler
from clinfer_server.runtime.settings import Settings
from clinfer_server.runtime.stage import Stage
from clinfer_server.runtime.state.steps import StepJoiner, Stepper

log = logging.getLogger(__name__)


class LoadedNetwork:
    def __init__(
        self,
        model: ValidatedModel,
        settings: Settings,
        profiler: Profiler,
        threads: Executor,
        waiting_threads: Executor,
        progress: Progress | None,
        keeper: TensorKeeper,
    ) -> None:
        self.keeper = keeper
        self.devices: Sequence[OpenDevice] = ()
        """Those that it runs on. The engine sets them."""
        self.stepper = None
        if model.state:
            limits = settings.max_sequences, model.sequence_idle_seconds or settings.idle_seconds
            self.stepper = Stepper(model.state, model.spec.graph, keeper, *limits)
        pipeline, report = retry_with_fallback(model.spec, partial(_warm_up_and_prove, model, progress))
        rows, lengths, unbatched_reason, _ = model.proofs()
        if model.max_batch and unbatched_reason:
            log.warning("%r runs unbatched: %s", model.name, unbatched_reason)
        release_pages(model.spec.graph)
        self.info = model.describe(pipeline, report)
        self.uses_device = any(workload.backend == "opencl" for workload in report.placement)
        self.ports = model.ports
        self.profiler = profiler
        self.counters = model.spec.counters
        self.dummy_requests = DummyRequests(model.spec.graph, report)
        self.has_loop = pipeline.has_loop
        self._model = model
        self._pipeline = pipeline
        joining = partial(StepJoiner, self.stepper) if self.stepper else Joiner
        self.joiner = joiner = joining(rows, lengths, pipeline, profiler) if rows else None
        self._for_batches = joiner.pipelines if joiner else []
        batcher = Batcher(joiner, model.max_batch) if joiner else None
        # OpenCL does not define a buffer that two queues write at once, as they would a pool of caches.
        self.slots = 1 if self.stepper and self.stepper.pool else pipeline.concurrency
        self.scheduler = Scheduler(
            self.slots,
            settings.queue_depth,
            self.counters,
            threads,
            waiting_threads,
            batcher,
            is_asynchronous=pipeline.concurrency > 1,
        )
        self.processing = model.processing
        self.resizer: LoadedNetwork | None = None
        """What turns frames into the input, for images. It has this network's name and counters."""
        try:
            if model.resizer:
                self.resizer = LoadedNetwork(
                    model.resizer, settings, profiler, threads, waiting_threads, None, keeper
                )
        except BaseException:
            self.close()
            raise

    def run(self, request: Request) -> dict[str, Array]:
        trace = self.profiler.begin() if request.counted else None
        if self.stepper and request.extent:
            results = self.stepper.run([request], partial(self._pipeline.run, request, trace))
        else:
            results = self._pipeline.run(request, trace)
        if trace is not None:
            self.profiler.record(trace)
        return results

    def needs_sequence(self) -> InvalidArgumentError:
        return InvalidArgumentError(
            f"network {self.info.name!r} has state, so each request must belong to a sequence: use "
            "net.sequence(), or the parameters sequence_id and sequence_start"
        )

    def output_infos(
        self, shapes: Mapping[str, Shape], cancelled: Cancelled | None, *, open_sizes: bool
    ) -> list[TensorInfo]:
        shapes, graph = self._model.complete(shapes), self._pipeline.spec.graph

        def find(_: Request) -> dict[str, Array]:
            try:
                return {
                    **graph.constants,
                    **dummy_run(self._pipeline, shapes, fall_back=True, only_shapes=True).values,
                }
            except InvalidArgumentError as error:
                raise InvalidArgumentError(
                    f"{error} (the outputs' shapes were sought with made-up values)"
                ) from None

        infos = infos_for(
            graph,
            shapes,
            lambda: self.scheduler.run(Request({}, {}, cancelled=cancelled, counted=False), find),
            open_sizes=open_sizes,
        )
        return [info for info in infos if info.name in self.ports[1]]

    def copy_reason(self, direction: Direction, name: str, view: TensorView) -> str:
        """Why this memory is copied when it is that input or output, or "" if it is not."""
        stages = self._pipeline.stages
        users = [s for s in stages if name in (s.graph.inputs if direction == "input" else s.graph.outputs)]
        if direction == "output" and not users:
            return "the output is a constant or an input, so no workload writes it"
        return next(filter(None, (view.copy_reason(stage.backend) for stage in users)), "")

    @property
    def specialising(self) -> int:
        pending = sum(stage.specialiser.pending for stage in self._stages)
        return pending + sum(each.is_compiling for each in self._for_batches)

    def statistics(self) -> NetworkStatistics:
        device_bytes = sum(stage.executable.device_bytes for stage in self._stages)
        device_bytes += self.stepper.device_bytes if self.stepper else 0
        return self.counters.snapshot(
            self.info.name, self.scheduler.queued, self.scheduler.running, device_bytes
        )

    def go_on_without_lost(self) -> bool:
        """After one of its devices is lost. If it cannot go on, the requests that wait are refused."""
        for network in filter(None, (self, self.resizer)):
            for job in network.scheduler.abandon():
                job.complete(UnavailableError("the network's device was lost; nothing was run"))
        return False

    def close(self) -> None:
        """Let the requests that were admitted finish, then free the device's memory."""
        if self.resizer:
            self.resizer.close()
        self.scheduler.retire()
        if self.stepper:
            self.stepper.sequences.close_all()
        close = self._pipeline.close
        for each in self._for_batches:
            close = partial(each.close, then=close)
        close()

    @property
    def _stages(self) -> list[Stage]:
        pipelines = [self._pipeline, *(each.own for each in self._for_batches if each.own)]
        own = [stage for pipeline in pipelines for stage in pipeline.all_stages]
        return own + self.resizer._stages if self.resizer else own


def _warm_up_and_prove(model: ValidatedModel, progress: Progress | None, pipeline: Pipeline) -> WarmUpReport:
    with ThreadPoolExecutor(1) as beside:
        proofs = beside.submit(model.proofs)
        # Whoever sets a ceiling expects batches, so the general kernels are tiled for them from the start.
        rows = proofs.result().rows if model.max_batch else None
        proof = rows if rows and not rows.membership else None
        report = warm_up(pipeline, model.shapes, progress, proof, model.max_batch or 0)
        proofs.result()
    return report
