"""Taint analysis: finds the outputs whose shapes depend on the inputs' values, not just on their shapes."""

from collections.abc import Iterable, Sequence

from clinfer_server.graph.graph import Graph, Node

_ALL, _AFTER_THE_FIRST, _NONE = slice(None), slice(1, None), slice(0)

_DECIDING_INPUTS = {
    **dict.fromkeys(("ConstantOfShape", "NonMaxSuppression", "NonZero", "Range", "Unique"), _ALL),
    **dict.fromkeys(("BlackmanWindow", "HammingWindow", "HannWindow"), _ALL),
    **dict.fromkeys(("ImageDecoder", "StringNormalizer", "StringSplit"), _ALL),
    **dict.fromkeys(("Expand", "Reshape", "Squeeze", "Tile", "Unpack", "Unsqueeze"), _AFTER_THE_FIRST),
    **dict.fromkeys(("Compress", "DynamicSlice", "Slice", "Split", "TopK"), _AFTER_THE_FIRST),
    **dict.fromkeys(("AffineGrid", "CenterCropPad", "Col2Im", "DFT", "Resize", "Upsample"), _AFTER_THE_FIRST),
    **dict.fromkeys(("SequenceAt", "SequenceErase", "SplitToSequence"), _AFTER_THE_FIRST),
    **dict.fromkeys(("MaxUnpool", "SequenceInsert"), slice(2, 3)),
    **dict.fromkeys(("OneHot", "Pad", "STFT"), slice(1, None, 2)),
    **dict.fromkeys(("Loop", "MelWeightMatrix"), slice(2)),
    "If": slice(1),
    # Microsoft's
    **dict.fromkeys(("BeamSearch", "GreedySearch", "Sampling", "WhisperBeamSearch"), _ALL),
    **dict.fromkeys(("DynamicTimeWarping", "Tokenizer"), _ALL),
    **dict.fromkeys(("Attention", "MultiHeadAttention", "QAttention", "RotaryEmbedding"), _NONE),
    **dict.fromkeys(("EmbedLayerNormalization", "GatherBlockQuantized", "QEmbedLayerNormalization"), _NONE),
}
"""By operator, the inputs whose values decide an output's shape. A reduction's axes do too."""


def is_counted(node: Node) -> bool:
    """Whether it selects elements, so that the size of its result is a count that only a run can tell."""
    return not node.domain and node.op in ("Compress", "NonMaxSuppression", "NonZero", "Unique")


def data_dependent_outputs(graph: Graph) -> set[str]:
    """The outputs that may have different shapes in two runs on inputs of the same shapes."""
    taint, size = _Taint(graph.inputs), -1
    while size < (size := len(taint.values) + len(taint.shapes)):  # to a fixed point, because of Loops
        taint.propagate(graph)
    return taint.shapes.intersection(graph.outputs)


class _Taint:
    """The tensors whose values depend on the data, and those among them whose shapes do."""

    def __init__(self, inputs: Iterable[str]) -> None:
        self.values = set(inputs)
        self.shapes: set[str] = set()

    def propagate(self, graph: Graph) -> None:
        for node in graph.nodes:
            sources, deciding = list(node.reads), list(deciding_inputs(node, graph))
            for body in node.subgraphs:
                for position, name in enumerate(body.inputs):
                    self._derive(body, name, _sources_of_input(node, body, position))
                self.propagate(body)
                sources += body.outputs
                if node.op == "Loop":
                    deciding += body.outputs[:1]
            if node.op in ("Shape", "Size"):
                sources = [name for name in sources if name in self.shapes]
            for name in filter(None, node.outputs):
                if node.may_be_random:
                    self.values.add(name)
                self._derive(graph, name, sources, deciding)

    def _derive(self, graph: Graph, name: str, sources: Sequence[str], deciding: Sequence[str] = ()) -> None:
        if not self.values.isdisjoint(sources):
            self.values.add(name)
        is_fixed = name in graph.tensors and graph.tensors[name].is_fixed
        if not (is_fixed or (self.shapes.isdisjoint(sources) and self.values.isdisjoint(deciding))):
            self.shapes.add(name)


def deciding_inputs(node: Node, graph: Graph) -> Sequence[str]:
    """The inputs whose values decide the shape of one of the node's outputs."""
    if node.op in _DECIDING_INPUTS:
        return node.inputs[_DECIDING_INPUTS[node.op]]
    if node.domain in ("", "ai.onnx.ml"):
        return node.inputs[_AFTER_THE_FIRST if node.op.startswith("Reduce") else _NONE]
    # Other domains gain operators all the time, so any integer that could hold a size is taken for one.
    types = ((name, graph.tensors[name].dtype if name in graph.tensors else None) for name in node.reads)
    return [name for name, dtype in types if dtype is None or (dtype.kind in "iu" and dtype.itemsize > 2)]


def _sources_of_input(node: Node, body: Graph, position: int) -> Sequence[str]:
    if node.op != "Loop":
        return (*node.reads, *body.outputs)
    return (*node.inputs[position : position + 1], body.outputs[position - 1]) if position else ()
