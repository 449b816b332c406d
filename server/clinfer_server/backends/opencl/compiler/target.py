"""What the kernel generator knows about the device and the user's choices."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Target:
    """`is_cpu` chooses work-items that loop over wide vectors; otherwise many small ones share tiles."""

    is_cpu: bool
    vector_width: int
    compute_units: int
    max_group_size: int
    local_memory: int
    has_float64: bool = False
    has_tensor_cores: bool = False
    has_warpgroups: bool = False
    has_vnni: bool = False
    int8_products: bool = False
    bfloat16_products: bool = False
    """Whether to use a CPU's instructions for dot products of such numbers."""
    half_precision: bool = False
    bands: bool = True
    """Whether a CPU may run several kernels as one, band by band."""
    slices: bool = False
    """Whether a GPU has memory of its own, and may start on a batch while the rest is uploaded."""
    winograd: bool = True
    spare_weights: int = 0
    """By how many elements Winograd's method may grow one layer's weights."""

    def seconds(self, moved_bytes: int, flops: int) -> float:
        """Roughly what such work takes on a large GPU."""
        return moved_bytes / 2.5e12 + flops / (250e12 if self.half_precision else 50e12)

    @property
    def busy_items(self) -> int:
        """How many independent work-items keep the device busy."""
        return self.compute_units * (1 if self.is_cpu else 256)
