"""A plan: a compiled template for one set of shapes, which runs in its executable's execution contexts."""

import math
from collections.abc import Sequence
from typing import cast

import numpy as np

from clinfer.tensor_info import Array
from clinfer.wire.alignment import LARGE_BYTES
from clinfer_server.backends.opencl.compiler.ir.index import Values
from clinfer_server.backends.opencl.execution.context import ContextPool
from clinfer_server.backends.opencl.execution.inline_imports import new_output, temporarily_imported
from clinfer_server.backends.opencl.execution.templates import (
    BoundLauncher,
    CompiledTemplate,
    TemplateInstance,
)
from clinfer_server.backends.protocol import (
    HostTensor,
    Result,
)


class OpenCLPlan:
    def __init__(self, pool: ContextPool, instance: TemplateInstance, inputs: Sequence[Array]) -> None:
        self._pool, self.instance = pool, instance
        self.compiled, self.info = instance.compiled, instance.layout.info
        self._outputs = [(cast(tuple[int, ...], info.shape), info.dtype) for info in self.info.outputs or ()]
        sizes = [*(a.nbytes for a in inputs), *(math.prod(s) * t.itemsize for s, t in self._outputs)]
        self._imports_inline = (
            self.compiled.context.device.kind == "cpu" and max(sizes, default=0) >= LARGE_BYTES
        )

    def count_launches(self) -> int:
        """How many kernel launches a run makes: fewer than its workloads, if a persistent kernel has some."""
        bound = BoundLauncher(self.compiled, self.compiled.context.queue())
        bound.set_layout(self.instance.layout)
        return bound.launcher.launch_count

    def can_share(self, input_index: int, output_index: int) -> bool:
        return (input_index, output_index) in self.compiled.template.in_place

    def run(
        self, inputs: Sequence[HostTensor], outputs: Sequence[HostTensor | None], *, timed: bool = False
    ) -> Result:
        if self._imports_inline:
            return self._run_importing(inputs, outputs, timed)
        filled = [given or HostTensor(np.empty(*kind)) for given, kind in zip(outputs, self._outputs)]  # noqa: B905
        return self._pool.run(self.instance, [*inputs, *filled], len(inputs), timed)

    def _run_importing(
        self, inputs: Sequence[HostTensor], outputs: Sequence[HostTensor | None], timed: bool
    ) -> Result:
        """An output that the caller gave may overlap an input, so it is not imported."""
        pairs = zip(outputs, self._outputs, strict=True)
        new = [HostTensor(new_output(*kind)) for given, kind in pairs if given is None]
        with temporarily_imported(self.compiled.context, [*inputs, *new]) as tensors:
            made = iter(tensors[len(inputs) :])
            filled = [given or next(made) for given in outputs]
            return self._pool.run(self.instance, [*tensors[: len(inputs)], *filled], len(inputs), timed)


def lay_out(
    pool: ContextPool, compiled: CompiledTemplate, values: Values, inputs: Sequence[Array]
) -> OpenCLPlan:
    layout = compiled.template.lay_out(values, compiled.template.ratio(inputs))
    return OpenCLPlan(pool, TemplateInstance(compiled, layout), inputs)
