"""A node with what a proof knows of its inputs. The contexts of both proofs build on it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from clinfer_server.graph import Node
from clinfer_server.passes.batch_axis.sizes import UnprovedError

T = TypeVar("T")


@dataclass
class NodeOperands(Generic[T]):
    node: Node
    inputs: Sequence[T | None]

    def __getitem__(self, index: int) -> T:
        if (operand := self.get(index)) is None:
            raise UnprovedError(f"lacks input {index}")
        return operand

    def get(self, index: int) -> T | None:
        return self.inputs[index] if index < len(self.inputs) else None

    @property
    def present(self) -> list[int]:
        return [index for index, operand in enumerate(self.inputs) if operand]

    def attribute(self, name: str, default: Any = None) -> Any:
        return self.node.attributes.get(name, default)
