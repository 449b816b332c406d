"""A graph on the device: its weights, the templates compiled for it so far, and a plan for each shape met."""

import contextlib
import ctypes
import logging
import threading
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from clinfer.errors import InvalidArgumentError, ResourceExhaustedError
from clinfer.tensor_info import Array, TensorInfo
from clinfer_server.backends.opencl.compiler.codegen.kernel import Kernel
from clinfer_server.backends.opencl.compiler.conditions import Conditions
from clinfer_server.backends.opencl.compiler.ir.derived import snapshot
from clinfer_server.backends.opencl.compiler.passes.kernel_spec import KernelLimits
from clinfer_server.backends.opencl.compiler.schedule import LoweringRefusedError, Schedule, schedule
from clinfer_server.backends.opencl.compiler.template import Template
from clinfer_server.backends.opencl.device.device_context import DeviceContext
from clinfer_server.backends.opencl.execution.context import ContextPool, ExecutionContext
from clinfer_server.backends.opencl.execution.generation import CompileJob, Generated, packed
from clinfer_server.backends.opencl.execution.lowered_limits import LoweredLimits
from clinfer_server.backends.opencl.execution.plan import OpenCLPlan, lay_out
from clinfer_server.backends.opencl.execution.plan_cache import MAX_PLANS, PlanCache
from clinfer_server.backends.opencl.execution.segments.resident_pool import unpooled_tensor
from clinfer_server.backends.opencl.execution.templates import CompiledTemplate
from clinfer_server.backends.opencl.execution.weights import ReadNext, Weights, WeightSet
from clinfer_server.backends.opencl.launch.trial import KernelsRejectedError
from clinfer_server.backends.opencl.targets.base import DeviceTarget
from clinfer_server.backends.protocol import (
    HostTensor,
    NodeRefusedError,
    PartRefusedError,
    PlanInfo,
    Progress,
)
from clinfer_server.backends.run_slot import slot_released
from clinfer_server.backends.worker.compile_pool import CompilePool
from clinfer_server.graph import Graph
from clinfer_server.graph.append_to_cache import POOL, is_append

log = logging.getLogger(__name__)

MAX_VALUE_TEMPLATES = 8
"""Compiles for new branches, axes and empty tensors. With k such choices there are 2**k combinations."""


class _CachedRefusal(NamedTuple):
    shapes: Hashable
    conditions: Conditions
    node: str
    reason: str


class OpenCLExecutable:
    def __init__(
        self,
        context: DeviceContext,
        graph: Graph,
        target: DeviceTarget,
        workers: CompilePool,
        weights: Weights | None = None,
    ) -> None:
        """`weights` are those of its network, if that may have other executables."""
        self.context, self.graph, self.target, self.workers = context, graph, target, workers
        # A second execution context lets one run's transfers overlap another's kernels.
        self.concurrency = 2 if target.hardware.has_own_memory else 1
        self._weights = (weights or Weights(context)).share()
        self._refusals: deque[_CachedRefusal] = deque(maxlen=MAX_PLANS)
        self._value_templates = 0
        self._limits = LoweredLimits(context.tunings)
        unknown = TensorInfo("", np.dtype(np.void), None)
        ports = [graph.tensors.get(name, unknown) for name in (*graph.inputs, *graph.outputs)]
        self.pool = ContextPool(self.concurrency, partial(ExecutionContext, context, ports))
        self._plans = PlanCache(partial(lay_out, self.pool))
        self._lock = threading.Lock()
        self._compiling = {exact: threading.Lock() for exact in (False, True)}

    @property
    def device_bytes(self) -> int:
        return self._weights.device_bytes + sum(x.device_bytes for x in self.pool.made)

    def describe(self, inputs: Sequence[Array]) -> PlanInfo:
        return self.workers.call(self._job(inputs, self._limits, exact=True).template).lay_out({}).info

    def plan(
        self, inputs: Sequence[Array], *, specialise: bool = False, progress: Progress | None = None
    ) -> OpenCLPlan:
        if not specialise and (plan := self._plans.get(inputs)):
            return plan
        # A plan must be cached under the values that it was made for.
        inputs = list(map(snapshot, inputs))
        if plan := self._plans.find(inputs, exact=specialise):
            if specialise and not plan.compiled.template.is_fixed and self._plans.is_steady(plan.compiled):
                # Values that never vary are as good as constants, and are written in too.
                with slot_released(self._compiling[True]):
                    return self._compile(inputs, progress, exact=True, pinned=True)
            return plan
        shapes = (specialise, *(array.shape for array in inputs))
        for refusal in self._refusals.copy():
            if refusal.shapes == shapes and refusal.conditions.match(inputs) is not None:
                raise NodeRefusedError(refusal.node, refusal.reason)
        is_for_values = not specialise and self._is_for_values(inputs)
        self._check_value_templates(is_for_values)
        with slot_released(self._compiling[specialise]):
            if plan := self._plans.find(inputs, exact=specialise):
                return plan
            self._check_value_templates(is_for_values)
            try:
                plan = self._compile(inputs, progress, exact=specialise)
            except LoweringRefusedError as error:
                self._refusals.append(_CachedRefusal(shapes, error.conditions, error.node, error.reason))
                raise
            self._value_templates += is_for_values
            return plan

    def tile_for(self, inputs: Sequence[Array]) -> None:
        with self._compiling[True]:
            self._compile(list(map(snapshot, inputs)), None, exact=False, warm=True)

    def _is_for_values(self, inputs: Sequence[Array]) -> bool:
        """Whether the data calls for a new template. An input is empty if an earlier part found nothing."""
        templates = (compiled.template for compiled in self._plans.templates)
        is_empty = not all(array.size for array in inputs)
        return is_empty or any(each.conditions.fails_on_values(inputs) for each in templates)

    def _check_value_templates(self, is_for_values: bool) -> None:
        is_spent = self._value_templates >= MAX_VALUE_TEMPLATES
        if is_for_values and is_spent and self.target.options.may_refuse_part:
            reason = "requests take too many combinations of branches and empty tensors to compile each"
            raise PartRefusedError(self.graph.nodes[0].name, reason)

    def schedule(self, inputs: Sequence[Array], *, exact: bool, pinned: bool = False) -> Schedule:
        return schedule(self.graph, inputs, self.target, exact=exact, pinned=pinned)

    def build(
        self,
        scheduled: Schedule,
        kernels: Sequence[Kernel],
        progress: Progress | None = None,
        *,
        for_timing: bool = False,
    ) -> CompiledTemplate:
        """For tools that choose the kernels themselves, and so have the IR in this process."""

        def generate_within(limits: LoweredLimits) -> tuple[Generated, WeightSet]:
            def pack(keys: Sequence[Hashable]) -> ReadNext:
                contents = packed(fitted, keys)
                return lambda memory: np.copyto(memory, next(contents))

            fitted = limits.fitted(scheduled.specs, kernels)
            generated = Generated.of(scheduled, fitted)
            return generated, self._weights.upload(generated.weight_bytes, pack, generated.first_weights)

        return self._build(generate_within, progress, for_timing=for_timing)

    def as_built(self, scheduled: Schedule, kernels: Sequence[Kernel]) -> list[Kernel]:
        """What `build` made of the kernels: those that did not fit the device were generated again."""
        return self._limits.fitted(scheduled.specs, kernels)

    def instantiate(self, compiled: CompiledTemplate, inputs: Sequence[Array]) -> OpenCLPlan | None:
        values = compiled.template.conditions.match(inputs)
        return None if values is None else lay_out(self.pool, compiled, values, inputs)

    def close(self) -> None:
        with self._lock:
            self._plans = PlanCache(partial(lay_out, self.pool))
            self.pool.close()
            self._weights.close()

    def _job(
        self, inputs: Sequence[Array], limits: LoweredLimits, *, exact: bool, pinned: bool = False
    ) -> CompileJob:
        examples = list(map(snapshot, inputs))
        return CompileJob(self.graph, examples, self.target, self.context.tunings, limits, exact, pinned)

    def _build(
        self,
        generate_within: Callable[[LoweredLimits], tuple[Generated, WeightSet]],
        progress: Progress | None,
        *,
        for_timing: bool,
    ) -> CompiledTemplate:
        """Generate and build until the device accepts every kernel."""
        limits = known = self._limits
        while True:
            (template, kernels, _, first_weights), weights = generate_within(limits)
            buffer_count = first_weights + len(weights.buffers)
            try:
                built = self.target.build(
                    self.context, template, kernels, buffer_count, progress, for_timing=for_timing
                )
            except KernelsRejectedError as error:
                limits = limits.adding(_lower_limits(template, error))
            else:
                if limits is not known:
                    limits.save()
                    self._limits = limits
                return CompiledTemplate(template, weights, *built)

    def _compile(
        self,
        inputs: Sequence[Array],
        progress: Progress | None,
        *,
        exact: bool,
        pinned: bool = False,
        warm: bool = False,
    ) -> OpenCLPlan:
        def generate_within(limits: LoweredLimits) -> tuple[Generated, WeightSet]:
            def pack(keys: Sequence[Hashable]) -> ReadNext:
                worker.send(keys)
                return worker.read_into

            job = self._job(inputs, limits, exact=exact, pinned=pinned)
            with self.workers.conversation(job.converse) as worker:
                generated: Generated = worker.receive()
                return generated, self._weights.upload(generated.weight_bytes, pack, generated.first_weights)

        compiled = self._build(generate_within, progress, for_timing=False)
        try:
            plan = self.instantiate(compiled, inputs)
        except NodeRefusedError:  # only these sizes are, and they must not be compiled for again
            self._keep(compiled)
            raise
        assert plan is not None
        if exact or warm:
            _warm_up(plan, self.graph, inputs)
        plans = self._keep(compiled)
        _return_free_memory()
        return plans.find(inputs, exact=exact) or plan

    def _keep(self, compiled: CompiledTemplate) -> PlanCache[OpenCLPlan]:
        with self._lock:
            self._plans = plans = self._plans.adding(compiled)
        return plans


def _lower_limits(template: Template, error: KernelsRejectedError) -> dict[str, KernelLimits]:
    """Refuses the node of a kernel that has none."""
    limits = {}
    for step, node in zip(template.steps, template.nodes, strict=True):
        if rejected := error.kernels.get(step.kernel):
            if rejected.limits is None:
                raise LoweringRefusedError.under(template.conditions, node, rejected.reason) from error
            log.debug("generating %s again within %s: %s", step.kernel, rejected.limits, rejected.reason)
            limits[step.kernel] = rejected.limits
    return limits


def _warm_up(plan: OpenCLPlan, graph: Graph, inputs: Sequence[Array]) -> None:
    """Run on zeros, since drivers finish compiling at a kernel's first launch. The run itself may fail.

    A pool of caches is large and mostly unread, so its stand-in is neither uploaded nor kept.
    """
    pools = {node.inputs[POOL] for node in graph.nodes if is_append(node)}
    with contextlib.suppress(InvalidArgumentError, *([ResourceExhaustedError] if pools else [])):
        zeros = [
            unpooled_tensor(plan.compiled.context, x.shape, x.dtype)
            if name in pools
            else HostTensor(np.zeros(x.shape, x.dtype))
            for name, x in zip(graph.inputs, inputs, strict=True)
        ]
        plan.run(zeros, [None] * len(plan.info.outputs or ()))


def _return_free_memory() -> None:
    """Loading programs takes tens of megabytes for a moment, and glibc would keep the pages."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
