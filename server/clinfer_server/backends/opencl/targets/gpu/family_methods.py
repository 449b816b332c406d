"""How each family of GPUs computes the layers other than plain matmuls."""

from dataclasses import dataclass, replace

from clinfer_server.backends.opencl.compiler.target import Heuristics

_HEURISTICS = Heuristics(
    items_per_unit=256,
    splits_serial_loops=True,
    defers_softmax_scale=False,
    separable_pooling_gain=4,
    allows_planar_windows=False,
    min_looped_window_taps=25,
    min_looped_window_results=256,
    window_rows_per_item=1,
    tunes_windows=True,
    interleaves_taps=False,
    allows_vector_tails=False,
    retiling_ratio=2,
    update_block=None,
)


@dataclass(frozen=True)
class Methods:
    heuristics: Heuristics = _HEURISTICS
    attention_queries: int = 0
    """How many queries fit in a work-item's registers. With 0, attention is never fused."""
    allows_winograd: bool = False


PORTABLE = Methods()
"""As timed on an H200."""
LARGE_REGISTER_FILE = Methods(
    replace(_HEURISTICS, min_looped_window_taps=10, min_looped_window_results=0, registers_per_item=96),
    attention_queries=4,
    allows_winograd=True,
)
"""For 128 registers to a work-item, or more: Intel and AMD."""
SMALL_REGISTER_FILE = Methods(
    replace(_HEURISTICS, min_looped_window_taps=0, min_looped_window_results=0, registers_per_item=48),
    attention_queries=2,
    allows_winograd=True,
)
"""For 64 registers, or for work-groups that shrink as a kernel takes more: Mali, Adreno and VideoCore."""
