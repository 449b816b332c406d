"""How many front ends a server starts by default."""

_FEWEST_CORES = 6
"""With fewer, the engine, the device's driver and the callers need them all."""
_MOST = 8
"""More can read requests faster than one engine can take them."""


def default_count(cores: int, device_kind: str | None) -> int:
    """0 where networks run on the processor: they need the cores, and are slower than one front end."""
    if device_kind in (None, "cpu") or cores < _FEWEST_CORES:
        return 0
    return min(cores // 2, _MOST)
