"""A tensor's second name, which a TFLite file's signature gives it."""

from collections.abc import Iterable, Mapping
from typing import TypeVar

from clinfer.errors import InvalidArgumentError
from clinfer.runtime_api import Outputs
from clinfer.tensor_info import Array, TensorInfo

T = TypeVar("T")


def aliases_of(tensors: Iterable[TensorInfo]) -> dict[str, str]:
    """Alias -> name."""
    return {tensor.alias: tensor.name for tensor in tensors if tensor.alias and tensor.alias != tensor.name}


def by_name(values: Mapping[str, T], aliases: Mapping[str, str]) -> Mapping[str, T]:
    """The values, with each alias replaced by its tensor's name."""
    if not aliases:
        return values
    for key in values:
        if key in aliases and aliases[key] in values:
            raise InvalidArgumentError(f"tensor {aliases[key]!r} is given twice, once as {key!r}")
    return {aliases.get(key, key): value for key, value in values.items()}


class AliasedArrays(Outputs):
    """Arrays by name, which an alias also looks up."""

    def __init__(self, arrays: Mapping[str, Array], aliases: Mapping[str, str]) -> None:
        super().__init__(arrays)
        self.aliases = aliases

    def __missing__(self, key: str) -> Array:
        if self.aliases.get(key) not in self:
            raise KeyError(key)
        return self[self.aliases[key]]
