"""A device's programs are each compiled once."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from clinfer_server.backends.opencl.device.device_context import DeviceContext


def test_threads_that_need_one_source_share_one_compile(native, tmp_path):
    source = "kernel void shared_by_threads(global int* x) { *x = 1; }"
    with closing(DeviceContext(native.context.device, tmp_path)) as context, ThreadPoolExecutor(3) as threads:
        list(threads.map(context.build, [[source]] * 3))
        assert (context.statistics.cache_misses, context.statistics.cache_hits) == (1, 2)
