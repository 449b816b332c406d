"""A graph on the device: its weights, the kernels compiled for it so far, and a plan for each shape met."""

import contextlib
import ctypes
import gc
import math
import threading
from collections.abc import Hashable, Sequence
from functools import partial
from typing import cast

import numpy as np

from clinfer.errors import InvalidArgumentError
from clinfer.tensor_info import Array, TensorInfo
from clinfer.wire.alignment import LARGE_BYTES
from clinfer_server.backends.opencl.bindings import Compiled, Sized
from clinfer_server.backends.opencl.borrowing import borrowed, new_output
from clinfer_server.backends.opencl.chain import MAX_BUFFERS, build_chain, is_brief
from clinfer_server.backends.opencl.context import Context
from clinfer_server.backends.opencl.ir.host import MAX_ELEMENTS
from clinfer_server.backends.opencl.ir.tensor import Constant
from clinfer_server.backends.opencl.kernels.kernel import Kernel
from clinfer_server.backends.opencl.lane import Lane, Lanes
from clinfer_server.backends.opencl.launches import Launchers, build_separately
from clinfer_server.backends.opencl.relay import build_relay, is_launch_bound
from clinfer_server.backends.opencl.schedule import Schedule, schedule
from clinfer_server.backends.opencl.sections import Sections, steps_by_section
from clinfer_server.backends.opencl.target import Target
from clinfer_server.backends.opencl.template import FIRST_PORT, Template
from clinfer_server.backends.opencl.tuning import best_known
from clinfer_server.backends.opencl.weights import Weights
from clinfer_server.backends.protocol import HostTensor, NodeRefusedError, Outline, Progress, Result
from clinfer_server.graph import Graph, release_pages

MAX_PLANS = 256
MAX_TEMPLATES = 64
_STEPS_WORTH_COLLECTING = 32


class OpenCLPlan:
    def __init__(self, lanes: Lanes, sized: Sized, inputs: Sequence[Array]) -> None:
        self._lanes, self.sized = lanes, sized
        self.compiled, self.outline = sized.compiled, sized.outline
        self._outputs = [
            (cast(tuple[int, ...], info.shape), info.dtype) for info in sized.outline.outputs or ()
        ]
        sizes = [*(a.nbytes for a in inputs), *(math.prod(s) * t.itemsize for s, t in self._outputs)]
        self._borrows = self.compiled.context.device.kind == "cpu" and max(sizes, default=0) >= LARGE_BYTES

    def can_share(self, input_index: int, output_index: int) -> bool:
        return (input_index, output_index) in self.compiled.template.in_place

    def run(
        self, inputs: Sequence[HostTensor], outputs: Sequence[HostTensor | None], *, timed: bool = False
    ) -> Result:
        if self._borrows:
            return self._run_borrowing(inputs, outputs, timed)
        filled = [given or HostTensor(np.empty(*kind)) for given, kind in zip(outputs, self._outputs)]  # noqa: B905
        return self._lanes.run(self.sized, [*inputs, *filled], len(inputs), timed)

    def _run_borrowing(
        self, inputs: Sequence[HostTensor], outputs: Sequence[HostTensor | None], timed: bool
    ) -> Result:
        """An output that is given may overlap an input, so it is left as it is."""
        pairs = zip(outputs, self._outputs, strict=True)
        new = [HostTensor(new_output(*kind)) for given, kind in pairs if given is None]
        with borrowed(self.compiled.context, [*inputs, *new]) as tensors:
            made = iter(tensors[len(inputs) :])
            filled = [given or next(made) for given in outputs]
            return self._lanes.run(self.sized, [*tensors[: len(inputs)], *filled], len(inputs), timed)


class OpenCLExecutable:
    def __init__(self, context: Context, graph: Graph, target: Target, *, fusion: bool) -> None:
        self.context, self.graph, self.target, self._fusion = context, graph, target, fusion
        # A second lane lets one run's transfers overlap another's kernels.
        self.concurrency = 1 if context.device.handle.host_unified_memory else 2
        self._weights = Weights(context, FIRST_PORT + len(graph.inputs) + len(graph.outputs))
        self._compiled: list[Compiled] = []
        self._deciding: list[int] = []
        self._plans: dict[Hashable, OpenCLPlan] = {}
        self._refusals: dict[Hashable, tuple[str, str]] = {}
        unknown = TensorInfo("", np.dtype(np.void), None)
        ports = [graph.tensors.get(name, unknown) for name in (*graph.inputs, *graph.outputs)]
        self.lanes = Lanes(self.concurrency, partial(Lane, context, ports, self._weights))
        self._lock = threading.Lock()
        self._compiling = {exact: threading.Lock() for exact in (False, True)}
        self._uploading = threading.Lock()

    @property
    def device_bytes(self) -> int:
        return sum(slab.size for slab in self._weights.slabs) + sum(x.device_bytes for x in self.lanes.made)

    def outline(self, inputs: Sequence[Array]) -> Outline:
        scheduled = self.schedule(inputs, exact=True)
        return Template(scheduled, best_known(self.context, scheduled.jobs)).lay_out({}).outline

    def plan(
        self, inputs: Sequence[Array], *, specialise: bool = False, progress: Progress | None = None
    ) -> OpenCLPlan:
        if not specialise and (plan := self._plans.get(self._key(inputs))):
            return plan
        # Shared memory can change under us, and a plan must be filed under the values that it was made for.
        inputs = [array.copy() if array.size <= MAX_ELEMENTS else array for array in inputs]
        if plan := self._existing(inputs, exact=specialise):
            return plan
        request = (specialise, *((x.shape, x.size <= MAX_ELEMENTS and x.tobytes()) for x in inputs))
        if refusal := self._refusals.get(request):
            raise NodeRefusedError(*refusal)
        with self._compiling[specialise]:
            try:
                return self._existing(inputs, exact=specialise) or self._compile(inputs, specialise, progress)
            except NodeRefusedError as error:
                if len(self._refusals) >= MAX_PLANS:
                    self._refusals.clear()
                self._refusals[request] = error.node, error.reason
                raise

    def schedule(self, inputs: Sequence[Array], *, exact: bool) -> Schedule:
        return schedule(self.graph, inputs, self.target, exact=exact, fusion=self._fusion)

    def build(
        self,
        scheduled: Schedule,
        kernels: Sequence[Kernel],
        progress: Progress | None = None,
        *,
        for_timing: bool = False,
    ) -> Compiled:
        template = Template(scheduled, kernels)
        with self._uploading:
            self._weights.upload(t for kernel in kernels for t in kernel.tensors if isinstance(t, Constant))
            release_pages(self.graph)
        slots = FIRST_PORT + len(scheduled.inputs) + len(scheduled.outputs) + len(self._weights.slabs)
        if self.target.is_cpu and self.context.device.kind == "cpu" and slots <= MAX_BUFFERS:
            is_inline = template.is_exact and is_brief(template.lay_out({}).outline.workloads)
            context = (is_inline and self.context.inline) or self.context
            return Compiled(template, context, build_chain(context, kernels, slots, progress))
        may_relay = self.target.has_warpgroups and template.is_exact and not for_timing
        workloads = template.lay_out({}).outline.workloads if may_relay else ()

        def launchers(steps: slice) -> Launchers:
            own = self.context, kernels[steps], template.steps[steps]
            is_last = steps.stop is None
            is_relayed = may_relay and is_last and is_launch_bound(workloads[steps], self.target)
            return (is_relayed and build_relay(*own, slots, progress)) or build_separately(*own, progress)

        sections = list(map(launchers, steps_by_section(template.slicing)))
        together = partial(Sections, template.slicing, sections) if template.slicing else sections[0]
        return Compiled(template, self.context, together)

    def sized(self, compiled: Compiled, inputs: Sequence[Array]) -> OpenCLPlan | None:
        if (values := compiled.template.match(inputs)) is None:
            return None
        layout = compiled.template.lay_out(values)
        dispatches = compiled.template.dispatches(layout, self._weights.locations)
        return OpenCLPlan(self.lanes, Sized(compiled, layout.outline, dispatches), inputs)

    def close(self) -> None:
        with self._lock:
            self._plans, self._compiled = {}, []
            self.lanes.close()
            self._weights.slabs.clear()

    def _key(self, inputs: Sequence[Array]) -> Hashable:
        return (*[array.shape for array in inputs], *[inputs[i].tobytes() for i in self._deciding])

    def _existing(self, inputs: Sequence[Array], *, exact: bool) -> OpenCLPlan | None:
        for compiled in reversed(self._compiled):
            if (compiled.template.is_exact or not exact) and (plan := self.sized(compiled, inputs)):
                return self._remember(inputs, plan)
        return None

    def _compile(self, inputs: Sequence[Array], exact: bool, progress: Progress | None) -> OpenCLPlan:
        scheduled = self.schedule(inputs, exact=exact)
        compiled = self.build(scheduled, best_known(self.context, scheduled.jobs), progress)
        del scheduled
        if len(compiled.template.steps) >= _STEPS_WORTH_COLLECTING:
            gc.collect()  # the IR is garbage now, and a request should not be the one to find that out
        plan = self.sized(compiled, inputs)
        assert plan is not None
        if exact:
            _warm(plan, inputs)
        with self._lock:
            # Exact ones go last, where they are looked for first; the first generic one is never dropped.
            templates = sorted([*self._compiled, compiled], key=lambda each: each.template.is_exact)
            if len(templates) > MAX_TEMPLATES:
                templates.remove(self._compiled[1])
            self._compiled = templates
            self._deciding = sorted({*self._deciding, *compiled.template.deciding})
        _return_free_memory()
        return self._remember(inputs, plan)

    def _remember(self, inputs: Sequence[Array], plan: OpenCLPlan) -> OpenCLPlan:
        with self._lock:
            key = self._key(inputs)
            known = self._plans.get(key)
            if known and (known.compiled is plan.compiled or known.compiled.template.is_exact):
                return known
            if len(self._plans) >= MAX_PLANS:
                del self._plans[next(iter(self._plans))]
            self._plans[key] = plan
        return plan


def _warm(plan: OpenCLPlan, inputs: Sequence[Array]) -> None:
    """Drivers finish a kernel at its first launch, whatever it then makes of the values."""
    blank = [HostTensor(np.zeros(array.shape, array.dtype)) for array in inputs]
    with contextlib.suppress(InvalidArgumentError):
        plan.run(blank, [None] * len(plan.outline.outputs or ()))


def _return_free_memory() -> None:
    """Compiling and packing weights take tens of megabytes for a moment, and glibc would keep the pages."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
