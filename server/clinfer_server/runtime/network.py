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
from clinfer_server.runtime.loading.request_warm_up import Rehearser
from clinfer_server.runtime.loading.validated_model import Blueprint
from clinfer_server.runtime.loading.warm_up import (
    Survey,
    has_loop,
    rehearse,
    settle,
    warm_up,
    warm_up_batches,
)
from clinfer_server.runtime.memory.attachments import Attachment
from clinfer_server.runtime.pipeline import Pipeline
from clinfer_server.runtime.profiling.counters import NetworkStatistics
from clinfer_server.runtime.profiling.profiler import Profiler, Trace
from clinfer_server.runtime.request import Request
from clinfer_server.runtime.scheduler import Scheduler
from clinfer_server.runtime.settings import Settings

log = logging.getLogger(__name__)


class Network:
    def __init__(
        self, blueprint: Blueprint, settings: Settings, profiler: Profiler, progress: Progress | None
    ) -> None:
        proof = blueprint.proof if blueprint.proof and not blueprint.proof.membership else None
        pipeline, survey = settle(
            blueprint.recipe,
            lambda each: warm_up(each, blueprint.shapes, progress, proof, blueprint.max_batch),
        )
        self._pipeline = pipeline
        self._pipelines = [pipeline]
        """The last runs batches."""
        try:
            self._pipelines += _pipeline_for_batches(blueprint, pipeline, survey, progress)
        except BaseException:
            pipeline.close()
            raise
        if blueprint.unbatched_reason:
            log.warning("%r runs unbatched: %s", blueprint.name, blueprint.unbatched_reason)
        release_pages(blueprint.recipe.graph)
        self.info = blueprint.describe(pipeline, survey)
        self.ports = blueprint.ports
        self.profiler = profiler
        self.counters = blueprint.recipe.counters
        self._blueprint = blueprint
        self.rehearser = Rehearser(blueprint.recipe.graph, survey)
        self.has_loop = has_loop(pipeline)
        self._loop_seconds = settings.loop_seconds if self.has_loop else math.inf
        batcher = None
        if blueprint.proof:
            last = self._pipelines[-1]
            batcher = RowBatcher(
                blueprint.max_batch, blueprint.proof, last, partial(self._execute, last), profiler
            )
        self._batcher = batcher
        # A Loop may take any time, so each of its requests needs a thread that watches its deadline.
        is_joinable = batcher and not self.has_loop
        self.batching = (blueprint.max_batch, pipeline.concurrency) if is_joinable else None
        self.scheduler = Scheduler(pipeline.concurrency, settings.queue_depth, self.counters, batcher)

    def run(self, request: Request) -> dict[str, Array]:
        trace = self.profiler.begin() if request.counted else None
        results = self._execute(self._pipeline, request, trace)
        if trace is not None:
            self.profiler.record(trace)
        return results

    def run_together(
        self, requests: Sequence[Request], deadline: float, cancelled: Cancelled | None
    ) -> list[bool]:
        """Take one turn for those that fit the first. A request that is not served can be run again."""
        served, batcher, arrived = [False] * len(requests), self.scheduler.batcher, monotonic()
        outputs = len(self.info.outputs)
        if not (batcher and self.batching) or any(
            len(each.targets) < outputs or each.overlaps() for each in requests
        ):
            return served
        places = [0, *(1 + place for place in batcher.choose(requests[0], requests[1:]))]

        def run(_: Request) -> dict[str, Array]:
            batch = [requests[place] for place in places]
            for _ in batch[1:]:
                self.counters.add_wait(monotonic() - arrived)
            if len(batch) > 1 and (outcomes := batcher.run(batch)):
                for place, outcome in zip(places, outcomes, strict=True):
                    served[place] = not isinstance(outcome, Error)
                return {}
            for place, request in zip(places, batch, strict=True):
                with without_waiting(), contextlib.suppress(Error, WouldWaitError):
                    self.run(request)
                    served[place] = True
            return {}

        self.scheduler.submit(Request({}, {}, deadline=deadline, cancelled=cancelled), run)
        return served

    def output_infos(self, shapes: Mapping[str, Shape], cancelled: Cancelled | None) -> list[TensorInfo]:
        shapes, graph = self._blueprint.complete(shapes), self._pipeline.recipe.graph

        def find(_: Request) -> dict[str, Array]:
            try:
                return {**graph.constants, **rehearse(self._pipeline, shapes, only_shapes=True).values}
            except InvalidArgumentError as error:
                raise InvalidArgumentError(
                    f"{error} (the outputs' shapes were sought with made-up values)"
                ) from None

        return infos_for(
            graph, shapes, lambda: self.scheduler.submit(Request({}, {}, cancelled=cancelled), find)
        )

    def copy_reason(self, direction: Direction, name: str, attachment: Attachment) -> str:
        """Why this memory is copied when it is that input or output, or "" if it is not."""
        stages = self._pipeline.stages
        users = [s for s in stages if name in (s.graph.inputs if direction == "input" else s.graph.outputs)]
        if direction == "output" and not users:
            return "the output is a constant or an input, so no workload writes it"
        return next(filter(None, (attachment.copy_reason(stage.backend) for stage in users)), "")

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
    blueprint: Blueprint, pipeline: Pipeline, survey: Survey, progress: Progress | None
) -> list[Pipeline]:
    """One, if batches need a graph of their own."""
    proof = blueprint.proof
    if not (proof and proof.membership):
        return []
    shapes = {name: survey.values[name].shape for name in pipeline.recipe.graph.inputs}
    warm = partial(
        warm_up_batches, shapes=shapes, progress=progress, proof=proof, max_batch=blueprint.max_batch
    )
    try:
        return [settle(replace(pipeline.recipe, graph=proof.graph), warm)[0]]
    except UnsupportedError as error:
        blueprint.give_up_batching(f"each request needs a scale of its own, and for that {error}")
        return []
