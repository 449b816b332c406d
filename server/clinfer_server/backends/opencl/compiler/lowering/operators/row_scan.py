"""A Scan whose body is a small recurrent cell, as one kernel that loops over the steps.

The body must treat each row of its states alone, and make each scan output a copy of a state.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from clinfer_server.backends.opencl.compiler.ir import expr as ex
from clinfer_server.backends.opencl.compiler.ir import index as ix
from clinfer_server.backends.opencl.compiler.ir import views
from clinfer_server.backends.opencl.compiler.ir.index import Size
from clinfer_server.backends.opencl.compiler.ir.recurrence import Recurrence
from clinfer_server.backends.opencl.compiler.ir.tensor import Map, Tensor, View, copy, view
from clinfer_server.backends.opencl.compiler.lowering.operators.elementwise import EXPRESSIONS
from clinfer_server.backends.opencl.compiler.lowering.operators.recurrent import times_row
from clinfer_server.backends.opencl.compiler.lowering.operators.table import NodeContext
from clinfer_server.backends.opencl.compiler.lowering.unrolling import at_step
from clinfer_server.graph import Graph, Node

_MOST_KEPT = 4096
"""The elements that a step may keep on a core's stack, or in a work-group's local memory."""


class RowScan:
    def __init__(
        self, body: Graph, states: Sequence[Tensor], sequences: Sequence[Tensor], context: NodeContext
    ) -> None:
        """The sequences have their steps along the first axis."""
        self._body, self._states, self._sequences, self._context = body, states, sequences, context
        names = (*body.captures, *body.constants)
        self._invariants = dict(zip(names, self._lowered((), {}, names), strict=True))
        sources = [_source(body, name) for name in body.outputs]
        self._next_states, self._scan_outputs = sources[: len(states)], sources[len(states) :]
        self._nodes = []
        """Those that read a state or a step's input."""
        for node in body.nodes:
            if self._invariants.keys() >= set(node.reads):
                self._invariants.update(self._results(node, self._invariants))
            else:
                self._nodes.append(node)

    def is_better_looped(self) -> bool:
        if not self._states or any(x.rank != 3 for x in self._sequences) or self._states[0].rank != 2:
            return False
        (batch, width), length = self._states[0].shape, self._sequences[0].shape[0]
        matrices = [self._invariants.get(node.inputs[1]) for node in self._nodes if node.op == "MatMul"]
        if not (
            all(x.dtype == ex.FLOAT32 and x.rank == 2 and x.shape[1] == width for x in self._states)
            and all(isinstance(x.shape[-1], int) and x.shape[-1] for x in (*self._states, *self._sequences))
            and all(ix.same(x.shape[-2], batch) for x in (*self._states, *self._sequences))
            and all(x and x.rank == 2 and x.dtype == ex.FLOAT32 and isinstance(x.size, int) for x in matrices)
            and all(map(self._keeps_rows_apart, self._nodes))
            and None not in self._copied_states()
        ):
            return False
        weights = sum(int(x.size) for x in matrices if x)
        kept = 2 * len(self._states) * int(width) + sum(int(size) for x in matrices if x for size in x.shape)
        return (
            weights > 0
            and kept <= _MOST_KEPT
            and self._context.target.should_loop_recurrence(weights, length, batch)
        )

    def results(self, *, backwards: bool) -> tuple[list[Tensor], list[Tensor]]:
        """The last states, and each scan output with a step's result at the place of its input."""
        length = self._sequences[0].shape[0]
        every = Recurrence(self._states, length, self._advance, backwards=backwards)
        history = [at_step(every, which) for which in range(len(self._states))]
        outputs = [history[which or 0] for which in self._copied_states()]
        return [at_step(x, 0 if backwards else length - 1) for x in history], outputs

    def _keeps_rows_apart(self, node: Node) -> bool:
        if node.domain or node.op not in (
            *EXPRESSIONS,
            "Cast",
            "Clip",
            "Gather",
            "Identity",
            "MatMul",
            "Split",
        ):
            return False
        if node.op == "Split":
            return node.attributes.get("axis") in (1, -1)
        if node.op == "Gather":
            return node.inputs[0] in self._invariants and self._invariants[node.inputs[0]].rank == 1
        invariants = (self._invariants[name] for name in node.reads if name in self._invariants)
        return node.op == "MatMul" or all(
            x.shape[:-1] in ((), (1,)) and isinstance(x.size, int) for x in invariants
        )

    def _copied_states(self) -> list[int | None]:
        """For each scan output, the state that it is a copy of."""
        states = self._next_states
        return [states.index(name) if name in states else None for name in self._scan_outputs]

    def _advance(self, step: Size, row: Size, states: Sequence[Tensor]) -> list[Tensor]:
        def row_of(x: Tensor) -> Tensor:
            return view((1, x.shape[2]), lambda i: x[step, row, i[1]], x.dtype)

        given = zip(self._body.inputs, (*states, *map(row_of, self._sequences)), strict=True)
        tensors = {**self._invariants, **dict(given)}
        stored: dict[str, Tensor] = {}
        for node in self._nodes:
            if node.op == "MatMul":
                x, weights = (tensors[name] for name in node.inputs)
                views.expect("a matmul's left operand", x, (1, weights.shape[0]))
                x = copy(x, order=(0, 1)) if isinstance(x, View) else x
                tensors[node.outputs[0]] = times_row(
                    views.transpose(weights, (1, 0)), x, self._context.target
                )
            else:
                tensors.update((name, _inlined(x)) for name, x in self._results(node, tensors).items())
            for name in set(node.outputs).intersection(self._next_states):  # a later state may read it
                tensors[name] = stored[name] = copy(tensors[name], order=(0, 1))
        results = [stored.get(name) or copy(tensors[name], order=(0, 1)) for name in self._next_states]
        for old, new in zip(states, results, strict=True):
            views.expect("each step's state", new, old.shape)
        return results

    def _results(self, node: Node, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        inputs, names = {name: tensors[name] for name in node.reads}, tuple(filter(None, node.outputs))
        return dict(zip(names, self._lowered((node,), inputs, names), strict=True))

    def _lowered(
        self, nodes: tuple[Node, ...], inputs: Mapping[str, Tensor], outputs: tuple[str, ...]
    ) -> list[Tensor]:
        constants = {} if nodes else self._body.constants
        part = replace(self._body, nodes=nodes, inputs=tuple(inputs), outputs=outputs, constants=constants)
        return self._context.run_subgraph(part, list(inputs.values()))


def _source(graph: Graph, name: str) -> str:
    while (node := graph.producers.get(name)) and node.op == "Identity":
        name = node.inputs[0]
    return name


def _inlined(x: Tensor) -> Tensor:
    """Each stored tensor would cost the kernel a loop, and on a GPU a barrier."""
    return View(x.axes, x.expr, x.dtype) if isinstance(x, Map) else x
