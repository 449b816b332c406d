"""The costs of each family of GPUs. Only the H200's are fitted to timings.

The others come from the figures that the vendor publishes for one device of the family. Vendors give no
latencies, so `fetch_cycles` and the times of a launch are estimates.
"""

from dataclasses import replace

from clinfer_server.backends.opencl.compiler.costs import Rates
from clinfer_server.backends.opencl.targets.gpu.costs import GpuCosts

_H200_FLOAT32 = Rates(
    element_bytes=4,
    flops=50e12,
    memory_bytes=2.5e12,
    bus_bytes=50e9,
    kernel_seconds=2.5e-6,
    launch_seconds=6e-6,
    busy_launch_seconds=8e-6,
)
H200 = GpuCosts(
    float32=_H200_FLOAT32,
    float16=replace(_H200_FLOAT32, element_bytes=2, flops=250e12),
    multiplications=140,
    fetched_bytes=61,
    fetch_cycles=880,
    registers=65536,
    local_memory=227 << 10,
    items=2048,
)


def _published(
    *,
    units: int,
    hertz: float,
    multiplications: int,
    memory_bytes: float,
    fetch_cycles: int,
    registers: int,
    local_memory: int,
    items: int,
    bus_bytes: float | None = None,
    float16_gain: int = 2,
    launch_seconds: float = 10e-6,
) -> GpuCosts:
    """The costs of a device with so many compute units. Without `bus_bytes`, it has the host's memory."""
    float32 = Rates(
        element_bytes=4,
        flops=2 * multiplications * units * hertz,
        memory_bytes=memory_bytes,
        bus_bytes=bus_bytes or memory_bytes,
        kernel_seconds=launch_seconds / 2,
        launch_seconds=launch_seconds,
        busy_launch_seconds=launch_seconds,
    )
    return GpuCosts(
        float32=float32,
        float16=replace(float32, element_bytes=2, flops=float16_gain * float32.flops),
        multiplications=multiplications,
        fetched_bytes=4 * memory_bytes / units / hertz,  # caches serve most of a matmul's reads
        fetch_cycles=fetch_cycles,
        registers=registers,
        local_memory=local_memory,
        items=items,
    )


MALI_G52 = _published(
    units=4,
    hertz=0.8e9,
    multiplications=24,
    memory_bytes=10e9,
    fetch_cycles=300,
    registers=768 * 32,
    local_memory=32 << 10,
    items=768,
    launch_seconds=40e-6,
)
MALI_G610 = _published(
    units=4,
    hertz=1e9,
    multiplications=64,
    memory_bytes=34e9,
    fetch_cycles=300,
    registers=2048 * 32,
    local_memory=32 << 10,
    items=2048,
    launch_seconds=30e-6,
)
ADRENO_740 = _published(
    units=6,
    hertz=0.68e9,
    multiplications=256,
    memory_bytes=67e9,
    fetch_cycles=300,
    registers=48 << 10,
    local_memory=32 << 10,
    items=2048,
    launch_seconds=30e-6,
)
VIDEOCORE_7 = _published(
    units=1,
    hertz=0.96e9,
    multiplications=48,
    memory_bytes=17e9,
    fetch_cycles=300,
    registers=12 * 16 * 128,
    local_memory=32 << 10,
    items=12 * 16 * 4,
    float16_gain=1,
    launch_seconds=50e-6,
)
IRIS_XE = _published(
    units=6,
    hertz=1.3e9,
    multiplications=128,
    memory_bytes=68e9,
    fetch_cycles=400,
    registers=112 * 1024,
    local_memory=128 << 10,
    items=112 * 16,
)
ARC_A770 = _published(
    units=32,
    hertz=2.1e9,
    multiplications=128,
    memory_bytes=560e9,
    bus_bytes=25e9,
    fetch_cycles=600,
    registers=128 * 1024,
    local_memory=128 << 10,
    items=128 * 16,
)
RADEON_RX_6800 = _published(
    units=30,
    hertz=2.1e9,
    multiplications=128,
    memory_bytes=512e9,
    bus_bytes=25e9,
    fetch_cycles=600,
    registers=128 << 10,
    local_memory=128 << 10,
    items=2048,
)
INSTINCT_MI210 = _published(
    units=104,
    hertz=1.7e9,
    multiplications=64,
    memory_bytes=1.6e12,
    bus_bytes=25e9,
    fetch_cycles=700,
    registers=128 << 10,
    local_memory=64 << 10,
    items=2048,
)
