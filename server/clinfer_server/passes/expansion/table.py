"""The table of expansions, by operator."""

from collections.abc import Callable, Sequence

from clinfer_server.passes.registry import Registry

Expansion = Callable[..., str | Sequence[str] | None]
"""Takes a `Builder`, the inputs by position and the attributes by name, and returns the outputs' names.

An input that is left out is "". None keeps the node as it is, for a form that has no expansion.
"""

EXPANSIONS: Registry[Expansion] = Registry()
expansion = EXPANSIONS.register
