"""Tables of the numbers that a driver or a kernel reads, filled in for a shape in one operation."""

from collections.abc import Sequence

import numpy as np

from clinfer.tensor_info import Array
from clinfer_server.backends.opencl.compiler.size_function import Number, Slot


class Table:
    def __init__(self, entries: Sequence[Number]) -> None:
        self.values = np.array([0 if isinstance(each, Slot) else each for each in entries], np.uint32)
        """It stays at one address, so a prepared call may point into it."""
        slots = {place: each.position for place, each in enumerate(entries) if isinstance(each, Slot)}
        self.open_places = np.array(list(slots), np.intp)
        self._slots = np.array(list(slots.values()), np.intp)

    def fill(self, numbers: Array) -> Array:
        self.values[self.open_places] = numbers[self._slots]
        return self.values
