"""Joins waiting requests along their first dimension. Nothing ever waits for a batch to fill."""

import math
from collections.abc import Callable, Sequence
from time import perf_counter_ns

from clinfer.errors import Error, InvalidArgumentError, ResourceExhaustedError
from clinfer.tensor_info import Array
from clinfer_server.graph import Graph, Node
from clinfer_server.runtime.pipeline import Pipeline
from clinfer_server.runtime.profiler import Profiler, Trace
from clinfer_server.runtime.request import Request, Stack

Execute = Callable[[Request, Trace | None], dict[str, Array]]

_SELECTING = ("Compress", "NonMaxSuppression", "NonZero", "Unique")
_SMALLEST_GATHERED = 128 << 10
"""Smaller inputs are joined here: that beats a transfer for each, and their values may decide shapes."""


def check_batchable(graph: Graph) -> None:
    for info in (graph.tensors[name] for name in (*graph.inputs, *graph.outputs)):
        if info.dtype.hasobject or (
            info.shape is not None and (not info.shape or type(info.shape[0]) is int)
        ):
            raise InvalidArgumentError(
                "batching needs numbers with an open first dimension in every input and output, "
                f"but {info.name!r} is {info.dtype} {list(info.shape or ())}; leave max_batch out"
            )
    selectors = _Selections(graph).selectors
    for name in filter(selectors.__contains__, graph.outputs):
        raise InvalidArgumentError(
            f"batching needs one row of output for each row of input, but {name!r} is made from what "
            f"{selectors[name]} selects; leave max_batch out"
        )


class _Selections:
    """Finds tensors whose rows may be any caller's, even if their number happens to fit."""

    def __init__(self, graph: Graph) -> None:
        self.selectors: dict[str, Node] = {}
        self._varying = set(graph.inputs)
        self._places: set[str] = set()
        """What NonZero found. A scatter to those puts each value back in its row."""
        self._follow(graph)

    def _follow(self, graph: Graph) -> None:
        for node in graph.nodes:
            is_size = node.op in ("Shape", "Size")
            if not is_size and not self._varying.isdisjoint(node.reads):
                self._varying.update(node.outputs, *(inner.inputs for inner in node.subgraphs))
            if node.op == "NonZero" or (not is_size and not self._places.isdisjoint(node.inputs[:1])):
                self._places.update(node.outputs)
            for inner in node.subgraphs:
                self._follow(inner)
            if selector := self._selector(node):
                self.selectors.update(dict.fromkeys(node.outputs, selector))

    def _selector(self, node: Node) -> Node | None:
        deciding = node.inputs[1:] if node.op == "Compress" else node.inputs
        if node.op in _SELECTING and not self._varying.isdisjoint(deciding):
            return node
        sources = [*node.inputs, *(name for inner in node.subgraphs for name in inner.outputs)]
        if node.op.startswith("Scatter") and node.inputs[1] in self._places:
            sources = sources[:1]
        return next(filter(None, map(self.selectors.get, sources)), None)


class RowBatcher:
    def __init__(self, max_rows: int, pipeline: Pipeline, execute: Execute, profiler: Profiler) -> None:
        self._max_rows = max_rows
        self._pipeline = pipeline
        self._execute = execute
        self._profiler = profiler

    def choose(self, first: Request, waiting: Sequence[Request]) -> list[int]:
        rows, chosen = _rows(first), []
        for place, request in enumerate(waiting if rows else ()):
            more = _rows(request)
            alike = all(v.shape[1:] == first.values[name].shape[1:] for name, v in request.values.items())
            if more and alike and rows + more <= self._max_rows:
                rows += more
                chosen.append(place)
        return chosen

    def run(self, requests: Sequence[Request]) -> Sequence[dict[str, Array] | Error]:
        trace = self._profiler.begin()
        joined = self._run_joined(requests, trace)
        if joined is None:  # Running each alone finds the one at fault.
            outcomes = [_outcome(self._execute, request, trace) for request in requests]
        else:
            outcomes, first = [], 0
            for request in requests:
                rows = slice(first, first := first + _rows(request))
                outcomes.append(
                    _outcome(self._hand_out, request, {n: a[rows] for n, a in joined.items()}, trace)
                )
            self._pipeline.recipe.counters.batches += 1
            self._pipeline.recipe.counters.batched_requests += len(requests)
        if trace is not None:
            self._profiler.record(trace)
        return outcomes

    def _run_joined(self, requests: Sequence[Request], trace: Trace | None) -> dict[str, Array] | None:
        rows = sum(map(_rows, requests))
        deadlines = [request.deadline for request in requests if request.deadline is not None]
        batch = Request({}, {}, joined=True, deadline=min(deadlines, default=None))
        batch.cancelled = lambda: any(request.cancelled and request.cancelled() for request in requests)
        try:
            for name in requests[0].values:
                stack = Stack([request.values[name] for request in requests])
                is_small = math.prod(stack.shape) * stack.dtype.itemsize < _SMALLEST_GATHERED
                batch.values[name] = stack.array if is_small else stack
            results = self._execute(batch, trace)
        except (Error, MemoryError):
            return None
        return results if all(array.shape[:1] == (rows,) for array in results.values()) else None

    def _hand_out(self, request: Request, rows: dict[str, Array], trace: Trace | None) -> dict[str, Array]:
        request.overlaps()
        results = {}
        for name, array in rows.items():
            start = perf_counter_ns()
            # A view would lead its holder to the other requests' rows.
            results[name] = request.deliver(name, array) if name in request.targets else array.copy()
            self._pipeline.note_copy(name, "out of a batch", array.nbytes, start, trace)
        return results


def _rows(request: Request) -> int:
    """0 if its inputs disagree, or have no first dimension."""
    sizes = {value.shape[0] if value.shape else 0 for value in request.values.values()}
    return sizes.pop() if len(sizes) == 1 else 0


def _outcome(action: Callable[..., dict[str, Array]], *arguments: object) -> dict[str, Array] | Error:
    try:
        return action(*arguments)
    except Error as error:
        error.__context__ = None
        return error.with_traceback(None)  # Its frames hold the memory of the whole batch.
    except MemoryError:
        return ResourceExhaustedError("the host is out of memory")
