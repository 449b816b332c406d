"""The types and shapes of a graph's tensors, while its nodes are expanded one by one."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace

from clinfer.errors import InvalidModelError
from clinfer.tensor_info import Array, DType, TensorInfo
from clinfer_server.graph import Graph, Node
from clinfer_server.graph.inference import infer_tensors
from clinfer_server.graph.structure import constants_by_name, tensors_by_name, topologically_sorted


class KnownTensors(Mapping[str, TensorInfo]):
    """Inference loses shapes at a fused node, and finds them again once that is expanded.

    So a tensor is inferred when it is first asked for, from the nodes that have been added until then.
    """

    def __init__(self, graph: Graph) -> None:
        self.opsets = graph.opsets
        self.constants = constants_by_name(graph)
        self._infos = tensors_by_name(graph)
        self._uninferred: dict[str, Node] = {}

    def add_node(self, node: Node) -> None:
        self._uninferred.update((name, node) for name in node.outputs if name)

    def add_constant(self, name: str, value: Array) -> None:
        self.constants[name] = value
        self._infos[name] = TensorInfo(name, value.dtype, value.shape)

    def dtype(self, name: str) -> DType | None:
        info = self._infos.get(name) or self.get(name)
        return info.dtype if info else None

    def __getitem__(self, name: str) -> TensorInfo:
        if name in self._uninferred:
            self._infer(self._take_uninferred(name))
        return self._infos[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._infos)

    def __len__(self) -> int:
        return len(self._infos)

    def _take_uninferred(self, name: str) -> list[Node]:
        """Removes and returns the uninferred nodes that the tensor depends on."""
        nodes, pending = [], [name]
        while pending:
            if node := self._uninferred.get(pending.pop()):
                for output in node.outputs:
                    self._uninferred.pop(output, None)
                nodes.append(node)
                pending += node.reads
        return nodes[::-1]

    def _infer(self, nodes: list[Node]) -> None:
        made = [name for node in nodes for name in node.outputs if name]
        read = {name for node in nodes for name in node.reads}.difference(made)
        part = Graph(
            nodes=topologically_sorted(nodes),
            inputs=tuple(sorted(read.difference(self.constants))),
            outputs=(),
            constants={name: self.constants[name] for name in read if name in self.constants},
            tensors=self._described([*read, *made]),
            opsets=self.opsets,
        )
        with suppress(InvalidModelError):  # The whole graph's inference reports it.
            found = infer_tensors(part).tensors
            self._infos |= {
                name: _merged(found[name], self._infos.get(name)) for name in made if name in found
            }

    def _described(self, names: Iterable[str]) -> dict[str, TensorInfo]:
        return {name: self._infos[name] for name in names if name in self._infos}


def _merged(new: TensorInfo, old: TensorInfo | None) -> TensorInfo:
    if old is None or old.shape is None:
        return new
    if new.shape is None or len(new.shape) != len(old.shape):
        return old
    sizes = zip(new.shape, old.shape, strict=True)
    return replace(new, shape=tuple(a if isinstance(a, int) or b is None else b for a, b in sizes))
