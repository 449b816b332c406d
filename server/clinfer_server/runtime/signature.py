"""Checks tensors against what a network declares."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence

from clinfer.aliases import aliases_of
from clinfer.descriptions import Direction, Shape
from clinfer.errors import InvalidArgumentError, ResourceExhaustedError
from clinfer.tensor_info import Dimension, DType, TensorInfo, shape_text, type_text


class Port:
    """One input or output. A tensor with its `dtype` and `last_shape` needs no `check`.

    Strings have no `last_shape`, since their bytes must be counted each time.
    """

    def __init__(self, network: str, direction: Direction, info: TensorInfo, max_bytes: int) -> None:
        self.binding = (network, direction, info.name)
        self.info = info
        self.dtype = info.dtype
        self.last_shape: Shape | None = None
        self._label = f"{direction} {info.name!r}"
        self._max_bytes = max_bytes

    def check(self, dtype: DType, shape: Shape | None) -> None:
        if dtype != self.dtype:
            raise InvalidArgumentError(
                f"{self._label}: expected type {type_text(self.dtype)}, got {type_text(dtype)}"
            )
        if shape is None:
            return
        declared = self.info.shape
        if min(shape, default=0) < 0 or (declared is not None and not _fits(shape, declared)):
            raise InvalidArgumentError(
                f"{self._label}: expected shape {shape_text(declared)}, got {shape_text(shape)}"
            )
        check_size(self._label, dtype, shape, self._max_bytes)
        self.last_shape = None if dtype.hasobject else shape


class Ports(dict[str, Port]):
    """A network's inputs, or its outputs, by name. An alias also looks one up."""

    def __init__(
        self,
        network: str,
        direction: Direction,
        infos: Iterable[TensorInfo],
        max_bytes: int,
        optional: Collection[str] = (),
    ) -> None:
        super().__init__({info.name: Port(network, direction, info, max_bytes) for info in infos})
        self.aliases = aliases_of(port.info for port in self.values())
        self._network, self._optional = network, optional
        self._direction = direction

    def __missing__(self, name: str) -> Port:
        if name in self.aliases:
            return self[self.aliases[name]]
        raise InvalidArgumentError(
            f"network {self._network!r} has no {self._direction} {name!r}; "
            f"expected one of {[*self, *self.aliases]}"
        )

    def require_all(self, given: Collection[str]) -> None:
        if missing := [name for name in self if name not in given and name not in self._optional]:
            raise InvalidArgumentError(
                f"{self._direction} {missing[0]!r} is missing: expected {list(self)}, got {list(given)}"
            )


def check_size(label: str, dtype: DType, shape: Sequence[Dimension], max_bytes: int) -> None:
    """An open size counts as 1."""
    size = math.prod(size for size in shape if isinstance(size, int)) * dtype.itemsize
    if size > max_bytes:
        raise ResourceExhaustedError(
            f"{label} of shape {shape_text(shape)} needs {size} bytes, and a tensor may have {max_bytes}"
        )


def describe_shapes(shapes: Mapping[str, Shape]) -> str:
    return ", ".join(f"{name!r} of shape {shape_text(shape)}" for name, shape in shapes.items())


def _fits(shape: Shape, declared: Sequence[Dimension]) -> bool:
    return len(shape) == len(declared) and all(
        size == fixed for size, fixed in zip(shape, declared, strict=True) if isinstance(fixed, int)
    )
