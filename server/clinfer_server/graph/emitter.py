"""Builds a list of nodes from nested calls, for a rewrite that replaces one node by several."""

from typing import Any

import numpy as np

from clinfer.tensor_info import Array
from clinfer_server.graph.graph import Node
from clinfer_server.graph.structure import Names


class Emitter:
    """The nodes and constants of one graph or subgraph. New ones are named after `prefix`."""

    def __init__(self, names: Names, prefix: str = "") -> None:
        self.names = names
        self.prefix = prefix
        self.nodes: list[Node] = []
        self.constants: dict[str, Array] = {}

    def emit(self, op: str, *inputs: str | Array | np.generic, output: str = "", **attributes: Any) -> str:
        """Append a node and return its output's name, by default the node's own. Arrays become constants."""
        names = [given if isinstance(given, str) else self.constant(given) for given in inputs]
        while not names[-1]:
            names.pop()
        name = self.names.fresh(f"{self.prefix}/{op}")
        self.nodes.append(Node(name, op, tuple(names), (output or name,), attributes))
        return output or name

    def size(self, name: str, axis: int) -> str:
        """The tensor's size along the axis, as a one-element vector."""
        return self.emit("Gather", self.emit("Shape", name), np.array([axis], np.int64))

    def constant(self, value: Array | np.generic) -> str:
        self.constants[name := self.names.fresh(f"{self.prefix}/constant")] = np.asarray(value)
        return name
