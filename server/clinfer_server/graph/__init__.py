"""The one graph type: ONNX's operators over named tensors, with NumPy constants."""

from clinfer_server.graph.graph import Graph, Node

__all__ = ["Graph", "Node"]
