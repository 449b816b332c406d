"""OpenCL C from sketches. Each kind of anchor has one generator."""

from clinfer_server.backends.opencl.ir.attention import Attention
from clinfer_server.backends.opencl.ir.tensor import Product, Reduce, Update
from clinfer_server.backends.opencl.kernels.attention import write_attention
from clinfer_server.backends.opencl.kernels.kernel import Job, Kernel
from clinfer_server.backends.opencl.kernels.maps import write_map, write_update
from clinfer_server.backends.opencl.kernels.memory import KernelWriter
from clinfer_server.backends.opencl.kernels.product_cpu import write_cpu_product
from clinfer_server.backends.opencl.kernels.product_gpu import write_gpu_product
from clinfer_server.backends.opencl.kernels.rows import write_rows
from clinfer_server.backends.opencl.kernels.windows import write_window


def generate(job: Job, variant: int = 0) -> Kernel:
    """Variant 0 is the generator's own best guess; a tuner may try the others."""
    if isinstance(job.sketch.anchor, Attention):
        write = write_attention
    elif isinstance(job.sketch.anchor, Product):
        write = write_cpu_product if job.target.is_cpu else write_gpu_product
    elif isinstance(job.sketch.anchor, Update):
        write = write_update
    elif isinstance(job.sketch.anchor, Reduce) and job.sketch.anchor.method:
        write = write_window
    else:
        write = write_rows if job.sketch.accumulations else write_map
    writer = KernelWriter(job)
    return writer.finish(write(writer, variant))
