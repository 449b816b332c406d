"""The table of operators.

An operator is a function. It takes the node's inputs by position (None for one that is left out) and its
attributes by name, so a parameter that moved from attribute to input between opsets needs no conversion.
An attribute that the function does not name refuses the node. A parameter `context` gets a `NodeContext`.
It raises ValueError for inputs that ONNX forbids, and Refusal for those that it has no kernel for.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from clinfer_server.backends.opencl.compiler.ir.tensor import Tensor
from clinfer_server.backends.opencl.compiler.target import Target
from clinfer_server.graph import Graph, Node

Lower = Callable[..., Tensor | Sequence[Tensor | None]]
F = TypeVar("F", bound=Lower)
T = TypeVar("T")


@dataclass(frozen=True)
class NodeContext:
    """What an operator may need besides its inputs and attributes."""

    node: Node
    opset: int
    target: Target
    run_subgraph: Callable[[Graph, Sequence[Tensor]], list[Tensor]]


class OperatorLowering(NamedTuple):
    lower: Lower
    parameters: frozenset[str]


OPERATORS: dict[str, OperatorLowering] = {}


def operator(*ops: str, attributes_of: Callable[..., object] | None = None) -> Callable[[F], F]:
    """`attributes_of` is the function that this one hands its other attributes to."""

    def register(function: F) -> F:
        handed_on = inspect.getfullargspec(attributes_of).kwonlyargs if attributes_of else []
        parameters = frozenset([*inspect.signature(function).parameters, *handed_on])
        OPERATORS.update(dict.fromkeys(ops, OperatorLowering(function, parameters)))
        return function

    return register


def chosen(attribute: str, value: str, options: Mapping[str, T]) -> T:
    if value not in options:
        raise ValueError(f"its {attribute} is {value!r}, which is none of {', '.join(options)}")
    return options[value]
