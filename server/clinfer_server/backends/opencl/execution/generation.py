"""Generating a graph's kernels and packing its weights in a compile worker, and what that hands back."""

from collections import deque
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from clinfer.tensor_info import Array
from clinfer_server.backends.cgroups import usable_cores
from clinfer_server.backends.opencl.compiler.codegen.kernel import Kernel, KernelText
from clinfer_server.backends.opencl.compiler.descriptions import Description
from clinfer_server.backends.opencl.compiler.ir.tensor import Constant
from clinfer_server.backends.opencl.compiler.repetition import Compiled, compile_graph
from clinfer_server.backends.opencl.compiler.schedule import LoweringRefusedError, Schedule
from clinfer_server.backends.opencl.compiler.target import Target
from clinfer_server.backends.opencl.compiler.template import FIRST_PORT, Template
from clinfer_server.backends.opencl.device.disk_cache import DiskCache
from clinfer_server.backends.opencl.execution.lowered_limits import LoweredLimits
from clinfer_server.backends.opencl.execution.tuning_cache import best_known
from clinfer_server.backends.protocol import NodeRefusedError
from clinfer_server.backends.worker.channel import Channel
from clinfer_server.graph import Graph

_MOST_THREADS = 4


class Generated(NamedTuple):
    """All that the device needs of a schedule but its weights' contents. It holds none of the kernels' IR."""

    template: Template
    kernels: Sequence[KernelText]
    weight_bytes: Mapping[Hashable, int]
    """The size of each constant, by its key."""
    first_weights: int
    """The first buffer index after the ports."""

    @classmethod
    def of(
        cls, scheduled: Schedule, kernels: Sequence[Kernel], descriptions: Sequence[Description] = ()
    ) -> "Generated":
        return cls(
            Template(scheduled, kernels, descriptions),
            [kernel.as_text() for kernel in kernels],
            {key: each.nbytes for key, each in _constants(kernels).items()},
            FIRST_PORT + len(scheduled.inputs) + len(scheduled.outputs),
        )


@dataclass(frozen=True)
class CompileJob:
    """The arguments of `schedule`, and what is known of kernels. Its methods run in a compile worker."""

    graph: Graph
    examples: Sequence[Array]
    target: Target
    tunings: DiskCache
    limits: LoweredLimits
    exact: bool
    pinned: bool = False

    def template(self) -> Template:
        return Template(*self._compiled())

    def converse(self, channel: Channel) -> None:
        """Send what is generated, and then the contents of the constants that the server asks for."""
        compiled = self._compiled()
        channel.send(Generated.of(*compiled))
        for content in packed(compiled.kernels, channel.receive()):
            channel.write(content)

    def _compiled(self) -> Compiled:
        return compile_graph(
            self.graph, self.examples, self.target, self._kernels, exact=self.exact, pinned=self.pinned
        )

    def _kernels(self, scheduled: Schedule) -> list[Kernel]:
        try:
            return self.limits.fitted(scheduled.specs, best_known(self.tunings, scheduled.specs))
        except NodeRefusedError as error:
            raise LoweringRefusedError.under(scheduled.conditions(), error.node, error.reason) from error


def packed(kernels: Sequence[Kernel], keys: Iterable[Hashable]) -> Iterator[Array]:
    """The bytes of those constants. A few are packed ahead of the reader, and no more, to bound memory."""
    constants, threads = _constants(kernels), min(_MOST_THREADS, usable_cores())
    ahead: deque[Future[Array]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for key in keys:
            ahead.append(pool.submit(_bytes_of, constants[key]))
            if len(ahead) > threads:
                yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()


def _constants(kernels: Sequence[Kernel]) -> dict[Hashable, Constant]:
    return {t.key: t for kernel in kernels for t in kernel.tensors if isinstance(t, Constant)}


def _bytes_of(constant: Constant) -> Array:
    return np.ascontiguousarray(constant.make()).reshape(-1).view(np.uint8)
