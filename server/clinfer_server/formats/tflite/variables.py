"""Variables: tensors that an operator updates, and resources that ASSIGN_VARIABLE sets.

Those that are kept between calls become an input and an output of the graph, which a sequence pairs.
"""

from collections.abc import Collection, Hashable
from typing import TYPE_CHECKING, NamedTuple

from clinfer.tensor_info import Array, TensorInfo

if TYPE_CHECKING:
    from clinfer_server.formats.tflite.builder import Builder, Value


class KeptVariable(NamedTuple):
    input: TensorInfo
    first: Array


class Variables:
    def __init__(self, main: "Builder", kept: Collection[Hashable]) -> None:
        """Those that are not `kept` start every call from their first values."""
        self.main, self._wanted = main, kept
        self.kept: dict[Hashable, KeptVariable] = {}
        self.assigned: dict[Hashable, Value] = {}
        """What each holds at this point of the call, if that has changed it."""

    def read(self, key: Hashable, name: str, first: Array) -> "Value":
        if key in self.assigned:
            return self.assigned[key]
        if key not in self._wanted:
            return first
        if key not in self.kept:
            info = TensorInfo(self.main.totals.names.fresh(name or "variable"), first.dtype, first.shape)
            self.kept[key] = KeptVariable(info, first)
        return self.kept[key].input.name
