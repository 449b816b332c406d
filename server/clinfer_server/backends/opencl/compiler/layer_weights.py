"""The weights of a few compiled layers, from which those of any other layer are packed in the same way."""

from collections.abc import Hashable, Sequence
from contextvars import ContextVar
from functools import cached_property, partial

from clinfer.tensor_info import Array
from clinfer_server.backends.opencl.compiler.ir.tensor import Constant
from clinfer_server.graph import Graph
from clinfer_server.graph.layers import Layers
from clinfer_server.graph.pages import content_key

_shift: ContextVar[int | None] = ContextVar("shift", default=None)
"""While a copy is packed: by how many layers it is further on."""


class _LayerWeight(Constant):
    """One weight of a compiled layer. `versions` has that weight of each layer but the first."""

    def __init__(self, versions: Sequence[Constant], own: int, layer: int) -> None:
        super().__init__(versions[own].key, map(int, versions[own].shape), versions[own].dtype, self._make)
        self.versions, self._own, self._layer = versions, own, layer
        self.was_read = False
        """Whether the compiler saw its values, and so may have written them into a kernel."""

    @cached_property
    def contents(self) -> Hashable:
        return self.versions[self._own].contents

    def at(self, shift: int) -> Constant | None:
        return next(iter(self.versions[self._layer - 1 + shift :]), None)

    def _make(self) -> Array:
        if (shift := _shift.get()) is None:
            self.was_read = True
            return self.versions[self._own].make()
        return self.versions[self._layer - 1 + shift].make()


class LayerWeights:
    """A derived constant's key holds its sources' keys, so replacing those gives another layer's key."""

    def __init__(self, graph: Graph, layers: Layers, kept: Sequence[int]) -> None:
        """`kept` are the layers that are compiled, after the first."""
        self.constants = {name: Constant.borrowed(array, name) for name, array in graph.constants.items()}
        """For lowering, by name."""
        self._extra = len(layers.nodes) - 1 - len(kept)
        self._layered: list[_LayerWeight] = []
        for names in zip(*layers.tensors[1:], strict=True):
            if names[0] in self.constants:
                versions = [self.constants.pop(name) for name in names]
                for layer, whole in enumerate(kept, 1):
                    self.constants[names[whole - 1]] = weight = _LayerWeight(versions, whole - 1, layer)
                    self._layered.append(weight)
        self._renamings: dict[int, dict[Hashable, Hashable] | None] = {}

    def are_interchangeable(self) -> bool:
        """Whether all layers have the values that the compiler read, and each key stands for one weight."""
        read = (weight.versions for weight in self._layered if weight.was_read)
        are_equal = all(len({content_key(each.make()) for each in versions}) == 1 for versions in read)
        return are_equal and all(self._renaming(shift) is not None for shift in range(self._extra + 1))

    def corresponds(self, first: Constant, later: Constant, shift: int) -> bool:
        """Whether `later` is `first`, so many of the compiled layers on."""
        return self._key(first, shift) == self._key(later, 0)

    def copy(self, constant: Constant, shift: int) -> Constant:
        """The same derivation, from the weights so many layers on."""
        shape = [int(size) for size in constant.shape]
        return Constant(self._key(constant, shift), shape, constant.dtype, partial(_made, constant, shift))

    def _key(self, constant: Constant, shift: int) -> Hashable:
        return _renamed(constant.key, self._renaming(shift) or {})

    def _renaming(self, shift: int) -> dict[Hashable, Hashable] | None:
        """None if weights that happen to be equal in a compiled layer differ in that other one."""
        if shift not in self._renamings:
            pairs: set[tuple[Hashable, Hashable]] = set()
            for old in self.constants.values():
                if new := old.at(shift) if isinstance(old, _LayerWeight) else old:
                    pairs.add((old.key, new.key))
                    if "contents" in vars(old):
                        pairs.add((old.contents, new.contents))
            self._renamings[shift] = renaming if len(renaming := dict(pairs)) == len(pairs) else None
        return self._renamings[shift]


def _renamed(key: Hashable, renaming: dict[Hashable, Hashable]) -> Hashable:
    if not isinstance(key, tuple):
        return key
    return renaming.get(key) or tuple(_renamed(part, renaming) for part in key)


def _made(constant: Constant, shift: int) -> Array:
    token = _shift.set(shift)
    try:
        return constant.make()
    finally:
        _shift.reset(token)
