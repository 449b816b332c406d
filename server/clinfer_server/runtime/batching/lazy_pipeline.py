"""A pipeline for batches, whose compiling is done in the background. Meanwhile requests run alone."""

import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from time import monotonic

from clinfer.errors import UnsupportedError
from clinfer.runtime_api import Outputs
from clinfer_server.backends.run_slot import WouldWaitError, without_waiting
from clinfer_server.graph import Graph
from clinfer_server.passes.batch_axis import UnprovedError
from clinfer_server.runtime.loading.warm_up import retry_with_fallback
from clinfer_server.runtime.pipeline import Pipeline
from clinfer_server.runtime.profiling.profiler import Trace
from clinfer_server.runtime.request import Request

log = logging.getLogger(__name__)

_LONGEST_BACK_OFF_SECONDS = 600


class LazyPipeline:
    def __init__(self, main: Pipeline, make_graph: Callable[[], Graph] | None = None) -> None:
        """It is the network's `main` pipeline, unless batches need a graph of their own."""
        self._spec, self._make_graph = main.spec, make_graph
        self._pipeline = None if make_graph else main
        self.own: Pipeline | None = None
        """The pipeline of that graph, once it is made."""
        self.is_refused = False
        """Whether no backend runs that graph."""
        self._compiling: Future[None] | None = None
        self._failures, self._retry_at = 0, 0.0
        self._lock = threading.Lock()

    @property
    def is_compiling(self) -> bool:
        return self._compiling is not None and not self._compiling.done()

    def run(self, batch: Request, trace: Trace | None) -> Outputs:
        """Raises WouldWaitError if it has to compile first."""
        try:
            if not self._pipeline:
                raise WouldWaitError
            with without_waiting():
                return self._pipeline.run(batch, trace)
        except WouldWaitError:
            with self._lock:
                if not self.is_compiling and monotonic() >= self._retry_at:
                    copy = Request({**batch.arrays()}, {}, joined=True, counted=False)
                    self._compiling = self._spec.background.submit(self._compile, copy)
            raise

    def close(self, then: Callable[[], None]) -> None:
        """Close its own pipeline and call `then`, as soon as nothing runs in the background."""

        def finish(_: object = None) -> None:
            if self.own:
                self.own.close()
            then()

        if self._compiling is None or self._compiling.cancel():
            finish()
        else:
            self._compiling.add_done_callback(finish)

    def _compile(self, batch: Request) -> None:
        try:
            if self._pipeline:
                self._pipeline.run(batch, None)
            elif self._make_graph:
                spec = replace(self._spec, graph=self._make_graph())
                self._pipeline = self.own = retry_with_fallback(spec, partial(_run, batch))[0]
        except Exception as error:
            if not self._pipeline and isinstance(error, UnprovedError | UnsupportedError):
                log.warning("some requests cannot be joined after all: %s", error)
                self.is_refused = True
                return
            # It may be the batch's fault, or the moment's. One that lasts must not keep a core compiling.
            log.info("a batch could not be compiled: %s", error)
            self._retry_at = monotonic() + min(2**self._failures - 1, _LONGEST_BACK_OFF_SECONDS)
            self._failures += 1
        else:
            self._failures = 0


def _run(batch: Request, pipeline: Pipeline) -> None:
    pipeline.run(batch, None)
