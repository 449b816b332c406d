"""The table of expansions, by operator."""

from collections.abc import Callable, Sequence

from clinfer_server.passes.registry import Registry

Expansion = Callable[..., str | Sequence[str] | None]
"""Takes a `Builder`, the inputs by position and the attributes by name, and returns the outputs' names.

An input that is left out is "", and so is an output that the expansion does not give. The node stays as it
is if it has an input or an attribute that the function does not name, or an output that is not given, or
if the function returns None or raises ValueError.
"""

EXPANSIONS: Registry[Expansion] = Registry()
expansion = EXPANSIONS.register
