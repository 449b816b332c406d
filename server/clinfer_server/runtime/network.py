"""One loaded version of a network."""

import logging
from collections.abc import Mapping
from concurrent.futures import Executor
from functools import partial

from clinfer.descriptions import Direction, Shape
from clinfer.errors import InvalidArgumentError
from clinfer.tensor_info import Array, TensorInfo
from clinfer_server.backends.cancellation import Cancelled
from clinfer_server.backends.protocol import Progress
from clinfer_server.graph.pages import release_pages
from clinfer_server.runtime.batching.batcher import Batcher
from clinfer_server.runtime.batching.joining import Joiner
from clinfer_server.runtime.loading.output_shapes import infos_for
from clinfer_server.runtime.loading.request_warm_up import DummyRequests
from clinfer_server.runtime.loading.validated_model import ValidatedModel
from clinfer_server.runtime.loading.warm_up import (
    dummy_run,
    retry_with_fallback,
    warm_up,
)
from clinfer_server.runtime.memory.views import TensorView
from clinfer_server.runtime.profiling.counters import NetworkStatistics
from clinfer_server.runtime.profiling.profiler import Profiler
from clinfer_server.runtime.request import Request
from clinfer_server.runtime.scheduling.scheduler import Scheduler
from clinfer_server.runtime.settings import Settings
from clinfer_server.runtime.stage import Stage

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
    ) -> None:
        # Whoever sets a ceiling expects batches, so the general kernels are tiled for them from the start.
        proof = model.proof if model.max_batch and model.proof and not model.proof.membership else None
        pipeline, report = retry_with_fallback(
            model.spec,
            lambda each: warm_up(each, model.shapes, progress, proof, model.max_batch or 0),
        )
        if model.max_batch and model.unbatched_reason:
            log.warning("%r runs unbatched: %s", model.name, model.unbatched_reason)
        release_pages(model.spec.graph)
        self.info = model.describe(pipeline, report)
        self.ports = model.ports
        self.profiler = profiler
        self.counters = model.spec.counters
        self.dummy_requests = DummyRequests(model.spec.graph, report)
        self.has_loop = pipeline.has_loop
        self._model = model
        self._pipeline = pipeline
        joiner = Joiner(model.proof, model.length_proof, pipeline, profiler) if model.proof else None
        self._for_batches = joiner.pipelines if joiner else []
        batcher = Batcher(joiner, model.max_batch) if joiner else None
        self.scheduler = Scheduler(
            pipeline.concurrency, settings.queue_depth, self.counters, threads, waiting_threads, batcher
        )

    def run(self, request: Request) -> dict[str, Array]:
        trace = self.profiler.begin() if request.counted else None
        results = self._pipeline.run(request, trace)
        if trace is not None:
            self.profiler.record(trace)
        return results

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

        return infos_for(
            graph,
            shapes,
            lambda: self.scheduler.run(Request({}, {}, cancelled=cancelled, counted=False), find),
            open_sizes=open_sizes,
        )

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
        return self.counters.snapshot(
            self.info.name, self.scheduler.queued, self.scheduler.running, device_bytes
        )

    def close(self) -> None:
        """Let the requests that were admitted finish, then free the device's memory."""
        self.scheduler.retire()
        close = self._pipeline.close
        for each in self._for_batches:
            close = partial(each.close, then=close)
        close()

    @property
    def _stages(self) -> list[Stage]:
        pipelines = [self._pipeline, *(each.own for each in self._for_batches if each.own)]
        return [stage for pipeline in pipelines for stage in pipeline.all_stages]
