"""Shape specialisation: compiles kernels for hot shapes in the background, while general ones serve."""

import logging
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, Future

import numpy as np

from clinfer.tensor_info import Array
from clinfer_server.backends.protocol import Executable
from clinfer_server.graph.onnx_proto import SHAPE_DATA_SIZE

log = logging.getLogger(__name__)

_MOST_SHAPES = 16


class Specialiser:
    """Works for one executable. All share one thread, so that compiling takes one core at most."""

    def __init__(self, executable: Executable, background: Executor) -> None:
        self._executable = executable
        self._background = background
        self._claims: Counter[object] = Counter()
        self._jobs: list[Future[None]] = []

    @property
    def pending(self) -> int:
        return sum(not job.done() for job in self._jobs)

    def claim(self, inputs: Sequence[Array]) -> bool:
        """Note that these shapes get their own kernels. False if they have them, or if too many do.

        Shapes with a small input may be claimed twice, for the sizes that its values may decide.
        """
        shapes = tuple(array.shape for array in inputs)
        allowed = 1 + any(array.size <= SHAPE_DATA_SIZE for array in inputs)
        if self._claims[shapes] >= allowed or (
            shapes not in self._claims and len(self._claims) >= _MOST_SHAPES
        ):
            return False
        self._claims[shapes] += 1
        return True

    def offer(self, inputs: Sequence[Array]) -> None:
        if self.claim(inputs):
            # The caller's memory may change or go. Only small tensors have values that select a plan.
            kept = [a.copy() if a.size <= SHAPE_DATA_SIZE else np.zeros(a.shape, a.dtype) for a in inputs]
            self._jobs.append(self._background.submit(self._compile, kept))

    def stop(self, then: Callable[[], None]) -> None:
        """Drop the jobs that wait, and call `then` as soon as none is running."""
        started = [job for job in self._jobs if not job.cancel()]
        if started:
            started[-1].add_done_callback(lambda _: then())
        else:
            then()

    def _compile(self, inputs: Sequence[Array]) -> None:
        try:
            self._executable.plan(inputs, specialise=True)
        except Exception as error:
            log.warning("shapes %s keep the general kernels: %s", [a.shape for a in inputs], error)
