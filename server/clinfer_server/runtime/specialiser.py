"""Shape specialisation: compiles in the background for the shapes that run often.

A hot shape gets exact kernels. Shapes that vary share general ones, which are tiled anew for sizes far from
every example so far.
"""

import logging
import threading
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Executor, Future
from functools import partial

import numpy as np

from clinfer.tensor_info import Array
from clinfer_server.backends.protocol import Executable, PlanInfo
from clinfer_server.graph.onnx_proto import SHAPE_DATA_SIZE

log = logging.getLogger(__name__)

MAX_SHAPES = 16
MAX_TILINGS = 8
HOT_RUNS = 32
_HOT_BATCHES = 4 * HOT_RUNS
"""A batch's shape follows the load, so only one that prevails will keep coming."""
_WINDOW = MAX_SHAPES * HOT_RUNS
"""Counts start again after so many runs, so a shape is hot only with its share of the traffic."""


class Specialiser:
    """Works for one executable. All share a few threads, so that compiling leaves cores free.

    It has one job at a time, so the next is chosen by the traffic at that moment.
    """

    def __init__(self, executable: Executable, background: Executor, *, has_caches: bool = False) -> None:
        """With `has_caches`, each step has a new shape, so only one that comes many times in a row is hot."""
        self._has_caches = has_caches
        self._executable = executable
        self._background = background
        self.settled: PlanInfo | None = None
        """That of the last plan which nothing would be compiled for. Its runs need not be noted."""
        self._job: Future[None] | None = None
        self._lock = threading.Lock()
        self._claims_left: dict[Hashable, int] = {}
        self._tilings_left = MAX_TILINGS
        self._runs = 0
        self._runs_by_shapes: dict[Hashable, int] = {}
        self._bound_shapes: set[Hashable] = set()
        self._had_many_bound = False
        self._far_sizes: list[int] = []
        """The elements of recent inputs that were far from every example."""

    @property
    def pending(self) -> int:
        return int(bool(self._job and not self._job.done()))

    def claim(self, inputs: Sequence[Array]) -> bool:
        """Note that these shapes get their own kernels. False if they have them, or if too many do.

        Shapes with a small input may be claimed twice, for the sizes that its values may decide.
        """
        shapes = tuple(array.shape for array in inputs)
        if not self._can_claim(shapes):
            return False
        allowed = 1 + any(array.size <= SHAPE_DATA_SIZE for array in inputs)
        self._claims_left[shapes] = self._claims_left.get(shapes, allowed) - 1
        return True

    def note_run(self, inputs: Sequence[Array], plan_info: PlanInfo, is_batch: bool, is_bound: bool) -> None:
        """Inputs that are bound to imports are hot at once, unless those too have many shapes."""
        shapes = tuple([array.shape for array in inputs])
        can_claim, can_tile = self._can_claim(shapes), plan_info.is_far_from_example and self._tilings_left
        if not (can_claim or can_tile):
            self.settled = plan_info
            return
        self._runs += 1
        if self._runs > _WINDOW:
            self._had_many_bound = len(self._bound_shapes) > MAX_SHAPES
            self._runs, self._runs_by_shapes, self._bound_shapes, self._far_sizes = 1, {}, set(), []
        counts = self._runs_by_shapes
        if self._has_caches and not is_batch and shapes not in counts:
            counts.clear()
        counts[shapes] = runs = counts.get(shapes, 0) + 1
        is_hot = runs >= (_HOT_BATCHES if is_batch else HOT_RUNS)
        if is_bound and not (is_batch or self._has_caches):
            self._bound_shapes.add(shapes)
            is_hot |= not self._had_many_bound and len(self._bound_shapes) <= MAX_SHAPES
        if is_hot and can_claim:
            with self._lock:
                if not self.pending and self.claim(inputs):
                    counts[shapes] = 0
                    self._submit(partial(self._executable.plan, specialise=True), inputs)
        elif can_tile:
            with self._lock:
                if not self.pending and self._tilings_left and self._is_typical_far(inputs):
                    self._tilings_left -= 1
                    self._submit(self._executable.tile_for, inputs)

    def stop(self, then: Callable[[], None]) -> None:
        """Drop a job that waits, and call `then` as soon as none is running."""
        if self._job and not self._job.cancel():
            self._job.add_done_callback(lambda _: then())
        else:
            then()

    def _can_claim(self, shapes: Hashable) -> bool:
        return bool(self._claims_left.get(shapes, len(self._claims_left) < MAX_SHAPES))

    def _is_typical_far(self, inputs: Sequence[Array]) -> bool:
        """Whether far inputs come often, and these are in the middle half of them by size."""
        size = sum(array.size for array in inputs)
        self._far_sizes.append(size)
        ranked = sorted(self._far_sizes)
        quarter = len(ranked) // 4
        return len(ranked) >= HOT_RUNS and ranked[quarter] <= size <= ranked[-1 - quarter]

    def _submit(self, compile_for: Callable[[Sequence[Array]], object], inputs: Sequence[Array]) -> None:
        # The caller's memory may change or go. Only small tensors have values that select a plan.
        kept = [a.copy() if a.size <= SHAPE_DATA_SIZE else np.zeros(a.shape, a.dtype) for a in inputs]

        def job() -> None:
            try:
                compile_for(kept)
            except Exception as error:
                log.warning("shapes %s keep the general kernels: %s", [a.shape for a in kept], error)

        self._far_sizes = []
        self._job = self._background.submit(job)
