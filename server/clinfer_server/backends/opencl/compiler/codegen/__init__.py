"""OpenCL C from sketches. Each kind of anchor has one generator, which its module puts in the table."""

from clinfer_server.backends.opencl.compiler.codegen import updates, window_reduction  # noqa: F401 (they fill the table)
from clinfer_server.backends.opencl.compiler.codegen.kernel import Bands, Grid, Job, Kernel
from clinfer_server.backends.opencl.compiler.codegen.kernel_writer import KernelWriter
from clinfer_server.backends.opencl.compiler.codegen.maps import write_map
from clinfer_server.backends.opencl.compiler.codegen.row_reduction import write_rows
from clinfer_server.backends.opencl.compiler.codegen.table import GENERATORS, generator
from clinfer_server.backends.opencl.compiler.ir.tensor import Map, Product, Refusal
from clinfer_server.backends.opencl.targets.cpu.matmul import write_cpu_product
from clinfer_server.backends.opencl.targets.gpu.matmul import write_gpu_product
from clinfer_server.backends.opencl.targets.nvidia.attention import write_attention
from clinfer_server.backends.opencl.targets.nvidia.attention_pattern import Attention
from clinfer_server.backends.protocol import NodeRefusedError


@generator(Product)
def _write_product(writer: KernelWriter, variant: int) -> Grid:
    return (write_cpu_product if writer.job.target.is_cpu else write_gpu_product)(writer, variant)


@generator(Map)
def _write_map(writer: KernelWriter, variant: int) -> Grid:
    return (write_rows if writer.job.sketch.accumulations else write_map)(writer, variant)


generator(Attention)(write_attention)


def generate(job: Job, variant: int = 0) -> Kernel:
    """Variant 0 is the generator's own best guess; a tuner may try the others."""
    writer = KernelWriter(job)
    try:
        return writer.finish(_write_bands(writer, job.bands) if job.bands else _write(writer, variant))
    except Refusal as error:
        node = next(tensor.node for tensor in job.sketch.values if tensor.node)
        raise NodeRefusedError(node.name, str(error)) from error


def _write_bands(writer: KernelWriter, bands: Bands) -> Grid:
    writer.define(bands.band, "group")
    for tensor in bands.scratch:
        writer.declare(tensor)
    methods = []
    for writer.job in bands.stages:
        with writer.block():
            methods.append(_write(writer, 0).method)
            writer.line("FREE_REGISTERS();")
    methods = [method.removesuffix(" input").removesuffix(" output") for method in methods if method]
    return Grid(bands.band.extent, 1, " + ".join(dict.fromkeys(methods)))


def _write(writer: KernelWriter, variant: int) -> Grid:
    return GENERATORS[type(writer.job.sketch.anchor)](writer, variant)
