"""Warm-up: running a pipeline on dummy inputs to compile it, or previewing what such a run would do."""

import contextlib
import logging
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from time import monotonic
from typing import TypeVar

import numpy as np

from clinfer.descriptions import Shape, Workload
from clinfer.errors import (
    DeadlineExceededError,
    InvalidArgumentError,
    ResourceExhaustedError,
    UnsupportedError,
)
from clinfer.shapes import guess_shape
from clinfer.tensor_info import Array
from clinfer_server.backends.cancellation import RunLimit, run_limit
from clinfer_server.backends.cgroups import usable_cores
from clinfer_server.backends.names import workload_name
from clinfer_server.backends.protocol import (
    HostTensor,
    NodeRefusedError,
    PlanInfo,
    Progress,
    ShapesRejectedError,
)
from clinfer_server.backends.run_slot import without_taking_turns
from clinfer_server.passes.batch_axis import Proof
from clinfer_server.runtime.loading.dummy_inputs import has_past, may_decide_a_shape, sample_inputs
from clinfer_server.runtime.loading.examples import Kind, guess_shapes, is_modest, request_kinds
from clinfer_server.runtime.pipeline import Pipeline, PipelineSpec
from clinfer_server.runtime.stage import Stage

log = logging.getLogger(__name__)

T = TypeVar("T")

_DUMMY_LOOP_SECONDS = 1.0
_MOST_COMPILES = 4
_MOST_REPAIRS = 16


@dataclass
class WarmUpReport:
    """What one run does and needs."""

    values: dict[str, Array]
    placement: list[Workload] = field(default_factory=list)
    weight_bytes: int = 0
    arena_bytes: int = 0
    seconds: float = 0
    """The time that it ran for, if it did."""

    def add(self, stage: Stage, plan_info: PlanInfo) -> None:
        self.placement += (
            replace(copy, bytes=self.values[name].nbytes) for name, copy in stage.boundaries.items()
        )
        self.placement += plan_info.workloads
        self.weight_bytes += plan_info.weight_bytes
        self.arena_bytes += plan_info.arena_bytes


def retry_with_fallback(spec: PipelineSpec, attempt: Callable[[Pipeline], T]) -> tuple[Pipeline, T]:
    """Move refused nodes to their next backend until `attempt` gets through."""
    pipeline = Pipeline(spec)
    while True:
        try:
            return pipeline, attempt(pipeline)
        except NodeRefusedError as refusal:
            pipeline.close()
            pipeline = Pipeline(pipeline.placement.avoiding(refusal))
        except BaseException:
            pipeline.close()
            raise


def warm_up(
    pipeline: Pipeline,
    wanted: Sequence[Mapping[str, Shape]],
    progress: Progress | None,
    proof: Proof | None = None,
    max_batch: int = 0,
) -> WarmUpReport:
    """Compile and run the general kernels for each kind of request, then those for the `wanted` shapes.

    The general ones are tiled for a wanted shape, or else for the first guess that the graph takes; with a
    `proof`, for half of `max_batch` rows. A sound graph may reject dummy values, so that fails nothing.
    """
    graph = pipeline.spec.graph
    kinds = request_kinds(graph)

    def general(kind: Kind) -> WarmUpReport | None:
        def run(shapes: Mapping[str, Shape]) -> WarmUpReport:
            example = proof.with_rows(shapes, max(max_batch // 2, 2)) if proof else shapes
            if kind is kinds[0]:
                return dummy_run(pipeline, example, kind.values, progress=progress)
            return dummy_run(pipeline, example, kind.values, fall_back=True)

        listed = (shapes for shapes in wanted if has_past(graph, shapes) == kind.is_step)
        # What only a later kind needs must not move a node for the first, or fail the load.
        with contextlib.suppress(*(() if kind is kinds[0] else (UnsupportedError, ResourceExhaustedError))):
            return _first_taken(run, [*listed, *guess_shapes(graph, kind)])
        return None

    report = None
    exact: list[WarmUpReport] = []
    with contextlib.suppress(DeadlineExceededError):
        report = next(filter(None, _side_by_side(general, kinds)), None)
        if report and proof and not wanted:
            wanted = [proof.with_rows({name: report.values[name].shape for name in graph.inputs}, 1)]
        for shapes in wanted:
            try:
                exact.append(dummy_run(pipeline, shapes, specialise=True, progress=progress))
            except InvalidArgumentError as error:
                log.warning("no warm-up with %s: %s", shapes, error)
    if report := exact[0] if exact else report:
        return report
    log.warning("the network took no made-up input, so its first request may wait for the compiler")
    return preview(pipeline, wanted)


def _side_by_side(work: Callable[[Kind], T], kinds: Sequence[Kind]) -> list[T]:
    """Each kind needs kernels of its own, so no compile has to wait for another."""
    if len(kinds) == 1:
        return [work(kinds[0])]

    def alone(kind: Kind) -> T:
        with without_taking_turns():
            return work(kind)

    with ThreadPoolExecutor(min(_MOST_COMPILES, usable_cores())) as threads:
        return list(threads.map(alone, kinds))


def _first_taken(run: Callable[[Mapping[str, Shape]], T], guesses: list[Mapping[str, Shape]]) -> T | None:
    """Try the guesses, and after them what the compiler makes of those that an operator rejects."""
    most = len(guesses) + _MOST_REPAIRS
    for shapes in guesses:
        try:
            return run(shapes)
        except InvalidArgumentError as error:
            log.debug("no warm-up with %s: %s", shapes, error)
            if isinstance(error, ShapesRejectedError) and len(guesses) < most:
                repaired = {
                    name: tuple(error.repair.get((name, axis), size) for axis, size in enumerate(shape))
                    for name, shape in shapes.items()
                }
                if repaired not in guesses and is_modest(repaired.values()):
                    guesses.append(repaired)
    return None


def dummy_run(
    pipeline: Pipeline,
    shapes: Mapping[str, Shape],
    values: Mapping[str, object] | None = None,
    *,
    specialise: bool = False,
    progress: Progress | None = None,
    fall_back: bool = False,
    only_shapes: bool = False,
) -> WarmUpReport:
    """One run on dummy inputs, which no counter sees. `values` are for those that pick a branch.

    With `fall_back`, nodes fall back as for a request. With `only_shapes`, the last stage is planned but not
    run if that tells its shapes.
    """
    report = WarmUpReport(sample_inputs(pipeline.spec.graph, shapes, values))
    run_limit.set(RunLimit(_DUMMY_LOOP_SECONDS) if pipeline.has_loop else None)

    def run(stage: Stage, is_last: bool) -> None:
        graph = stage.graph
        arrays = [report.values[name] for name in graph.inputs]
        exact = specialise or all(graph.tensors[name].is_fixed for name in graph.inputs)
        if exact:
            stage.specialiser.claim(arrays)
        plan = stage.executable.plan(arrays, specialise=exact, progress=progress)
        stage.check_plan_info(plan.info)
        if only_shapes and is_last and (known := plan.info.outputs) is not None:
            blanks = (np.broadcast_to(0, guess_shape(info)) for info in known)
            report.values.update(zip(graph.outputs, blanks, strict=True))
            return
        began = monotonic()
        result = plan.run([HostTensor(array) for array in arrays], stage.unbound)
        report.seconds += monotonic() - began
        report.add(stage, plan.info)
        report.values.update(zip(graph.outputs, result.outputs, strict=True))

    pipeline.walk(run, fall_back=fall_back)
    return report


def preview(
    pipeline: Pipeline, wanted: Sequence[Mapping[str, Shape]], *, strict: bool = False
) -> WarmUpReport:
    """What a run would do, with nothing compiled or run. A stage that takes no guess lists its nodes.

    If `strict`, it raises instead, for as long as dummy values cannot be the cause.
    """
    best, fewest = WarmUpReport({}), len(pipeline.stages) + 1
    for shapes in wanted[:1] or guess_shapes(pipeline.spec.graph):
        report, rejections = WarmUpReport(sample_inputs(pipeline.spec.graph, shapes)), 0
        for stage in pipeline.stages:
            graph = stage.graph
            arrays = [report.values[name] for name in graph.inputs]
            strict = strict and not any(map(may_decide_a_shape, arrays))
            try:
                plan_info = stage.executable.describe(arrays)
            except InvalidArgumentError:
                if strict:
                    raise
                plan_info = _node_by_node(stage)
                rejections += 1
            stage.check_plan_info(plan_info)
            report.add(stage, plan_info)
            if strict and plan_info.outputs is None:  # a library on the host only tells by running
                strict = False
                if not pipeline.has_loop:
                    stage.executable.plan(arrays).run([HostTensor(array) for array in arrays], stage.unbound)
            infos = plan_info.outputs or [graph.tensors[name] for name in graph.outputs]
            made = dict(zip(graph.outputs, map(guess_shape, infos), strict=True))
            report.values.update(sample_inputs(graph, made))
        if not rejections:
            return report
        if rejections < fewest:
            best, fewest = report, rejections
    return best


def _node_by_node(stage: Stage) -> PlanInfo:
    workloads = [Workload(workload_name(n.op), stage.backend.name, (n.name,)) for n in stage.graph.nodes]
    return PlanInfo(workloads, None, sum(value.nbytes for value in stage.graph.constants.values()), 0)
