"""The parts of a Loop node, by name."""

from typing import NamedTuple

from clinfer_server.graph.graph import Graph, Node


class LoopCarried(NamedTuple):
    """The tensor names of one loop-carried value."""

    initial: str
    body_input: str
    body_output: str
    final: str


def is_loop(node: Node) -> bool:
    return (node.domain, node.op) == ("", "Loop")


def loop_carried(loop: Node) -> list[LoopCarried]:
    body = loop.attributes["body"]
    names = zip(loop.inputs[2:], body.inputs[2:], body.outputs[1:], loop.outputs, strict=False)
    return [LoopCarried(*each) for each in names]


def fits_its_body(loop: Node) -> bool:
    """Whether its inputs and outputs are as many as its body's. ONNX's checker does not compare them."""
    body, carried = loop.attributes["body"], len(loop.inputs[2:])
    return len(body.inputs) == 2 + carried and carried <= len(loop.outputs) == len(body.outputs) - 1


def passed_on(name: str, graph: Graph) -> str:
    """The tensor that Identity nodes pass on under this name."""
    while (node := graph.producers.get(name)) and (node.domain, node.op) == ("", "Identity"):
        name = node.inputs[0]
    return name
