"""An order of nodes that suits kernel fusion, for files whose nodes ONNX Runtime has sorted its own way."""

from collections.abc import Sequence
from itertools import takewhile

from clinfer_server.graph import Node


def deepest_last(nodes: Sequence[Node]) -> tuple[Node, ...]:
    """A depth-first order that makes each node's deepest operand last. `nodes` are in topological order.

    So nothing comes between the links of a long chain: attention's values and mask come before its scores.
    """
    producers = {name: node for node in nodes for name in node.outputs}
    sources = {node: [producers[name] for name in node.reads if name in producers] for node in nodes}
    depths: dict[Node, int] = {}
    for node in nodes:
        depths[node] = 1 + max((depths[source] for source in sources[node]), default=0)
    read = {source for each in sources.values() for source in each}
    # The casts of inputs that a file starts with share a kernel if they stay together.
    ordered = dict.fromkeys(takewhile(lambda node: not sources[node], nodes))
    pending = [node for node in reversed(nodes) if node not in read]
    while pending:
        if missing := [source for source in sources[pending[-1]] if source not in ordered]:
            pending.append(min(missing, key=depths.__getitem__))
        else:
            ordered[pending.pop()] = None
    return tuple(ordered)
