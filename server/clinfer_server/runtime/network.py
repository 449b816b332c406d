"""One loaded version of a network."""

import contextlib
import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from time import monotonic

from clinfer.descriptions import Direction, Shape
from clinfer.errors import Error, InvalidArgumentError, UnsupportedError
from clinfer.tensor_info import Array, TensorInfo
from clinfer_server.backends.cancellation import Cancelled, RunLimit, run_limit
from clinfer_server.backends.protocol import Progress
from clinfer_server.backends.run_slot import WouldWaitError, without_waiting
from clinfer_server.graph.pages import release_pages
from clinfer_server.runtime.batching import RowBatcher
from clinfer_server.runtime.loading.output_shapes import infos_for
from clinfer_server.runtime.loading.request_warm_up import DummyRequests
from clinfer_server.runtime.loading.validated_model import ValidatedModel
from clinfer_server.runtime.loading.warm_up import (
    WarmUpReport,
    dummy_run,
    has_loop,
    retry_with_fallback,
    warm_up,
    warm_up_batches,
)
from clinfer_server.runtime.memory.views import TensorView
from clinfer_server.runtime.pipeline import Pipeline
from clinfer_server.runtime.profiling.counters import NetworkStatistics
from clinfer_server.runtime.profiling.profiler import Profiler, Trace
from clinfer_server.runtime.request import Request
from clinfer_server.runtime.scheduler import Scheduler
from clinfer_server.runtime.settings import Settings

log = logging.getLogger(__name__)


class LoadedNetwork:
    def __init__(
        self, model: ValidatedModel, settings: Settings, profiler: Profiler, progress: Progress | None
    ) -> None:
        proof = model.proof if model.proof and not model.proof.membership else None
        pipeline, report = retry_with_fallback(
            model.spec,
            lambda each: warm_up(each, model.shapes, progress, proof, model.max_batch),
        )
        self._pipeline = pipeline
        self._pipelines = [pipeline]
        """The last runs batches."""
        try:
            self._pipelines += _pipeline_for_batches(model, pipeline, report, progress)
        except BaseException:
            pipeline.close()
            raise
        if model.unbatched_reason:
            log.warning("%r runs unbatched: %s", model.name, model.unbatched_reason)
        release_pages(model.spec.graph)
        self.info = model.describe(pipeline, report)
        self.ports = model.ports
        self.profiler = profiler
        self.counters = model.spec.counters
        self._model = model
        self.dummy_requests = DummyRequests(model.spec.graph, report)
        self.has_loop = has_loop(pipeline)
        self._loop_seconds = settings.loop_seconds if self.has_loop else math.inf
        batcher = None
        if model.proof:
            last = self._pipelines[-1]
            batcher = RowBatcher(model.max_batch, model.proof, last, partial(self._execute, last), profiler)
        self._batcher = batcher
        # A Loop may take any time, so each of its requests needs a thread that watches its deadline.
        is_joinable = batcher and not self.has_loop
        self.batching = (model.max_batch, pipeline.concurrency) if is_joinable else None
        self.scheduler = Scheduler(pipeline.concurrency, settings.queue_depth, self.counters, batcher)

    def run(self, request: Request) -> dict[str, Array]:
        trace = self.profiler.begin() if request.counted else None
        results = self._execute(self._pipeline, request, trace)
        if trace is not None:
            self.profiler.record(trace)
        return results

    def run_batch(
        self, requests: Sequence[Request], deadline: float, cancelled: Cancelled | None
    ) -> list[bool]:
        """Run those that fit the first in one slot, and say which were served. The rest can be run again."""
        served, batcher, arrived = [False] * len(requests), self.scheduler.batcher, monotonic()
        outputs = len(self.info.outputs)
        if not (batcher and self.batching) or any(
            len(each.targets) < outputs or each.overlaps() for each in requests
        ):
            return served
        indices = [0, *(1 + index for index in batcher.choose(requests[0], requests[1:]))]

        def run(_: Request) -> dict[str, Array]:
            batch = [requests[index] for index in indices]
            for _ in batch[1:]:
                self.counters.add_wait(monotonic() - arrived)
            if len(batch) > 1 and (outcomes := batcher.run(batch)):
                for index, outcome in zip(indices, outcomes, strict=True):
                    served[index] = not isinstance(outcome, Error)
                return {}
            for index, request in zip(indices, batch, strict=True):
                with without_waiting(), contextlib.suppress(Error, WouldWaitError):
                    self.run(request)
                    served[index] = True
            return {}

        self.scheduler.submit(Request({}, {}, deadline=deadline, cancelled=cancelled), run)
        return served

    def output_infos(
        self, shapes: Mapping[str, Shape], cancelled: Cancelled | None, *, open_sizes: bool
    ) -> list[TensorInfo]:
        shapes, graph = self._model.complete(shapes), self._pipeline.spec.graph

        def find(_: Request) -> dict[str, Array]:
            try:
                return {**graph.constants, **dummy_run(self._pipeline, shapes, only_shapes=True).values}
            except InvalidArgumentError as error:
                raise InvalidArgumentError(
                    f"{error} (the outputs' shapes were sought with made-up values)"
                ) from None

        return infos_for(
            graph,
            shapes,
            lambda: self.scheduler.submit(Request({}, {}, cancelled=cancelled), find),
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
        pending = sum(stage.specialiser.pending for stage in self._pipeline.all_stages)
        return pending + bool((batcher := self._batcher) and batcher.is_preparing)

    def statistics(self) -> NetworkStatistics:
        stages = (stage for pipeline in self._pipelines for stage in pipeline.all_stages)
        device_bytes = sum(stage.executable.device_bytes for stage in stages)
        return self.counters.snapshot(
            self.info.name, self.scheduler.queued, self.scheduler.running, device_bytes
        )

    def close(self) -> None:
        """Let the requests that were admitted finish, then free the device's memory."""
        self.scheduler.retire()
        batcher, self._batcher = self._batcher, None  # It refers back to the network.
        if batcher:
            batcher.stop(then=self._close_pipelines)
        else:
            self._close_pipelines()

    def _close_pipelines(self) -> None:
        for pipeline in self._pipelines:
            pipeline.close()

    def _execute(self, pipeline: Pipeline, request: Request, trace: Trace | None) -> dict[str, Array]:
        run_limit.set(RunLimit(self._loop_seconds, request.cancelled, request.deadline))
        return pipeline.run(request, trace)


def _pipeline_for_batches(
    model: ValidatedModel, pipeline: Pipeline, report: WarmUpReport, progress: Progress | None
) -> list[Pipeline]:
    """A second pipeline if batches need a graph of their own, or else none."""
    proof = model.proof
    if not (proof and proof.membership):
        return []
    shapes = {name: report.values[name].shape for name in pipeline.spec.graph.inputs}
    warm = partial(warm_up_batches, shapes=shapes, progress=progress, proof=proof, max_batch=model.max_batch)
    try:
        return [retry_with_fallback(replace(pipeline.spec, graph=proof.graph), warm)[0]]
    except UnsupportedError as error:
        model.give_up_batching(f"each request needs a scale of its own, and for that {error}")
        return []
