"""Values for a graph's inputs that take its other branches."""

from collections.abc import Iterator

from clinfer_server.graph import Graph
from clinfer_server.graph.structure import constants_by_name, walk
from clinfer_server.runtime.loading.dummy_inputs import sample_value

_COMPARISONS = ("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual")
_KEEP_THE_VALUE = ("Cast", "Gather", "Identity", "Reshape", "Squeeze", "Unsqueeze")
_LOGIC = ("And", "Not", "Or", "Xor")


def branch_values(graph: Graph) -> Iterator[tuple[str, object]]:
    """An input and a value, for each new way in which one input turns the comparisons before an If."""
    for name, tests in _tests(graph).items():
        dtype = graph.tensors[name].dtype
        near = (value + step for _, value in tests for step in (0, 1, -1))
        seen: set[tuple[bool, ...]] = set()
        for value in (sample_value(graph, name), *((0, 1) if dtype.kind == "b" else near)):
            if not isinstance(value, int | float) or (dtype.kind == "u" and value < 0):
                continue
            if (answers := tuple(_answer(op, value, limit) for op, limit in tests)) not in seen:
                if seen:
                    yield name, value
                seen.add(answers)


def _answer(op: str, value: float, limit: float) -> bool:
    if op == "Equal":
        return value == limit
    return value < limit if op in ("Less", "GreaterOrEqual") else value > limit


def _tests(graph: Graph) -> dict[str, list[tuple[str, float]]]:
    """For each input, the comparisons with a constant by which it decides a condition."""
    producers = {name: node for each in walk(graph) for name, node in each.producers.items()}
    pending = [(node.inputs[0], ("Equal", 0.0)) for node in producers.values() if node.op == "If"]
    constants = constants_by_name(graph) if pending else {}
    tests: dict[str, list[tuple[str, float]]] = {}
    seen = set()
    while pending:
        name, test = item = pending.pop()
        if item in seen:
            continue
        seen.add(item)
        if name in graph.inputs:
            tests.setdefault(name, []).append(test)
        elif (node := producers.get(name)) is None:
            continue
        elif node.op in _COMPARISONS:
            for side in (0, 1):
                limit = constants.get(node.inputs[1 - side])
                if limit is not None and limit.size == 1 and limit.dtype.kind in "biuf":
                    op = _mirrored(node.op) if side else node.op
                    pending.append((node.inputs[side], (op, limit.item())))
        elif node.op in (*_KEEP_THE_VALUE, *_LOGIC):
            pending += ((each, test) for each in node.inputs[: None if node.op in _LOGIC else 1])
    return tests


def _mirrored(op: str) -> str:
    return op.replace("Less", "Greater") if op.startswith("Less") else op.replace("Greater", "Less")
