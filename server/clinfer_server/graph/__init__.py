"""The one graph type: ONNX's operators over named tensors, with NumPy constants."""

from clinfer_server.graph.graph import Graph, Node
from clinfer_server.graph.pages import release_pages

__all__ = ["Graph", "Node", "release_pages"]
