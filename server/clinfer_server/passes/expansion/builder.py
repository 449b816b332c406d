"""What an expansion writes its nodes with."""

from collections.abc import Mapping

from clinfer.tensor_info import Array, TensorInfo
from clinfer_server.graph import Node
from clinfer_server.graph.emitter import Emitter
from clinfer_server.graph.structure import Names


class Builder(Emitter):
    """An emitter for one node, with what is known of the tensors in its scope."""

    def __init__(
        self,
        node: Node,
        names: Names,
        tensors: Mapping[str, TensorInfo],
        values: Mapping[str, Array],
        opset: int,
    ) -> None:
        super().__init__(names, node.name)
        self.node, self.tensors, self.values, self.opset = node, tensors, values, opset
