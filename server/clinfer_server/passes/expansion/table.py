"""The table of expansions, by operator."""

from collections.abc import Callable, Sequence
from typing import TypeVar, cast

from clinfer_server.passes.registry import Registry

Expansion = Callable[..., str | Sequence[str] | None]
"""Takes a `Builder`, the inputs by position and the attributes by name, and returns the outputs' names.

An input that is left out is "", and so is an output that the expansion does not give. The node stays as it
is if it has an input or an attribute that the function does not name, or an output that is not given, or
if the function returns None or raises ValueError.
"""

EXPANSIONS: Registry[Expansion] = Registry()

_F = TypeVar("_F", bound=Expansion)


def expansion(*ops: str) -> Callable[[_F], _F]:
    """The function keeps its own type, since one expansion may call another."""
    return cast(Callable[[_F], _F], EXPANSIONS.register(*ops))
