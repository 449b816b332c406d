"""Graphs and nodes. Both are immutable: a pass returns a new graph that shares the constants."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any

from clinfer.tensor_info import Array, Dimension, TensorInfo


@dataclass(frozen=True, eq=False)
class Node:
    """One ONNX operator. An empty input or output name is an optional one that is left out.

    Attribute values are int, float, str, Array, Graph, or tuples of these.
    """

    name: str
    op: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: Mapping[str, Any] = field(default_factory=dict)
    domain: str = ""

    @property
    def subgraphs(self) -> Iterator["Graph"]:
        return (value for value in self.attributes.values() if isinstance(value, Graph))

    @property
    def may_be_random(self) -> bool:
        return self.op.startswith(("Bernoulli", "Dropout", "Multinomial", "Random"))

    @cached_property
    def reads(self) -> tuple[str, ...]:
        """Every tensor that the node needs: its inputs, and what its subgraphs capture."""
        captured = (name for graph in self.subgraphs for name in graph.captures)
        return tuple(dict.fromkeys(name for name in (*self.inputs, *captured) if name))

    def __str__(self) -> str:
        return f"node {self.name!r} ({self.op})"


@dataclass(frozen=True, eq=False)
class Graph:
    """Nodes in topological order. Node names are unique, and so are tensor names.

    `tensors` describes every input and output, and each other tensor whose type is known.
    `opsets` maps a domain to its version; the default domain is "".
    `declared` has the shapes that the file gives, in subgraphs too. Unlike `tensors`, it may be wrong.
    `file_names` has what the file calls those of a subgraph's inputs and outputs that had to be renamed.
    """

    nodes: tuple[Node, ...]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    constants: Mapping[str, Array]
    tensors: Mapping[str, TensorInfo]
    opsets: Mapping[str, int]
    declared: Mapping[str, tuple[Dimension, ...]] = field(default_factory=dict)
    file_names: Mapping[str, str] = field(default_factory=dict)

    def __getstate__(self) -> dict[str, Any]:
        """Without the cached properties."""
        return {each.name: getattr(self, each.name) for each in fields(self)}

    @cached_property
    def producers(self) -> Mapping[str, Node]:
        return {name: node for node in self.nodes for name in node.outputs if name}

    @cached_property
    def consumers(self) -> Mapping[str, list[Node]]:
        consumers: dict[str, list[Node]] = {}
        for node in self.nodes:
            for name in node.reads:
                consumers.setdefault(name, []).append(node)
        return consumers

    @cached_property
    def captures(self) -> tuple[str, ...]:
        """The tensors that a subgraph takes from the graphs around it."""
        own = {*self.inputs, *self.constants, *self.producers}
        return tuple(name for name in dict.fromkeys((*self.consumers, *self.outputs)) if name not in own)
