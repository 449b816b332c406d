"""Python's cyclic collector, for a process that serves. A collection stops every request."""

import gc

_NEW_OBJECTS = 20_000
"""That set off a collection. With Python's 700, the requests in flight would be enough."""


def collect_seldom() -> None:
    """Call it once the process has started. What exists then, such as its imports, is never walked."""
    gc.freeze()
    gc.set_threshold(_NEW_OBJECTS)
