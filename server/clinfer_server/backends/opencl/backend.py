"""The `opencl` backend."""

from dataclasses import replace
from pathlib import Path

import platformdirs
import pyopencl as cl

from clinfer.errors import ResourceExhaustedError
from clinfer.tensor_info import Array
from clinfer_server.backends.opencl.compiler.lowering import lower, winograd
from clinfer_server.backends.opencl.device import driver
from clinfer_server.backends.opencl.device.buffers import Imported
from clinfer_server.backends.opencl.device.device_context import Context
from clinfer_server.backends.opencl.device.discovery import select_device
from clinfer_server.backends.opencl.execution.executable import OpenCLExecutable
from clinfer_server.backends.opencl.targets.cpu.row_pruning import pick_rows_early
from clinfer_server.backends.protocol import CompileOptions
from clinfer_server.graph import Graph, Node

LEAST_BFLOAT16_WEIGHTS = 1 << 23
"""bfloat16 has 8 bits. That moves large networks' outputs by under 1%, but compact ones' by several."""


class OpenCLBackend:
    name = "opencl"

    def __init__(
        self,
        device: str | None = None,
        cache_dir: Path | None = None,
        *,
        portable: bool = False,
        max_bytes: int | None = None,
    ) -> None:
        self.device = select_device(device)
        self.context = Context(self.device, cache_dir or platformdirs.user_cache_path("clinfer"), max_bytes)
        self.statistics = self.context.statistics
        self.target = self.device.target(portable=portable)

    def refusal(self, node: Node, graph: Graph) -> str | None:
        return lower.refusal(node, graph, self.target)

    def prepare(self, graph: Graph, options: CompileOptions) -> OpenCLExecutable:
        is_reduced = options.precision == "fp16"
        is_large = sum(array.size for array in graph.constants.values()) >= LEAST_BFLOAT16_WEIGHTS
        target = replace(
            self.target,
            half_precision=is_reduced and not self.target.is_cpu,
            bfloat16_products=is_reduced and is_large and self.target.bfloat16_products,
            winograd=options.winograd,
            spare_weights=winograd.spare_weights(graph),
        )
        if target.is_cpu and options.fusion:
            graph = pick_rows_early(graph)
        return OpenCLExecutable(self.context, graph, target, fusion=options.fusion)

    def close(self) -> None:
        self.context.close()

    def import_memory(self, array: Array) -> Imported | str:
        if not array.size:
            return "the tensor is empty"
        if past := array.ctypes.data % self.device.alignment:
            needed = self.device.alignment
            return f"the device needs memory aligned to {needed} bytes; this starts {past} bytes past that"
        try:
            return Imported(self.context, array)
        except ResourceExhaustedError as error:
            return str(error)
        except cl.Error as error:
            return f"the device would not take the memory ({driver.status_name(error.code)})"
