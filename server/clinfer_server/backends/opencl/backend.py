"""The `opencl` backend."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from weakref import WeakValueDictionary

import platformdirs

from clinfer_server.backends.opencl.compiler.lowering import lower
from clinfer_server.backends.opencl.compiler.segmenting.on_host import needs_segments
from clinfer_server.backends.opencl.device.importer import Importer
from clinfer_server.backends.opencl.execution.device_choice import choose_device
from clinfer_server.backends.opencl.execution.device_memory import OpenCLMemory
from clinfer_server.backends.opencl.execution.executable import OpenCLExecutable
from clinfer_server.backends.opencl.execution.segments.executable import SegmentedExecutable
from clinfer_server.backends.opencl.execution.weights import Weights
from clinfer_server.backends.opencl.tuning.calibration import Calibrator
from clinfer_server.backends.opencl.tuning.family_search import with_tuned_family
from clinfer_server.backends.protocol import CompileOptions
from clinfer_server.backends.worker.compile_pool import CompilePool
from clinfer_server.graph import Graph, Node


class OpenCLBackend:
    name = "opencl"

    def __init__(
        self,
        device: str | None = None,
        cache_dir: Path | None = None,
        *,
        portable: bool = False,
        max_bytes: int | None = None,
        workers: CompilePool | None = None,
        taken: Collection[int] = (),
    ) -> None:
        self._workers = workers or CompilePool([__name__])
        cache_dir = cache_dir or platformdirs.user_cache_path("clinfer")
        self.context, self.target = choose_device(
            device, cache_dir, portable=portable, max_bytes=max_bytes, taken=taken
        )
        self.device, self.statistics = self.context.device, self.context.statistics
        self.importer = Importer(self.context)
        self.import_memory = self.importer.import_memory
        self.memory = OpenCLMemory(self.context)
        self._calibrator = Calibrator(self.context)
        self._weights: WeakValueDictionary[object, Weights] = WeakValueDictionary()

    def refusal(self, node: Node, graph: Graph) -> str | None:
        return lower.refusal(node, graph, self.target)

    def prepare(self, graph: Graph, options: CompileOptions) -> OpenCLExecutable | SegmentedExecutable:
        if is_segmented := needs_segments(graph):
            # A tensor that is on the device already has no upload to overlap.
            options = replace(options, overlapped_upload=False)
        target = self._calibrator.calibrated(self.target.for_network(graph, options))
        weights = self._weights.setdefault(options.network, Weights(self.context))

        def executable(nodes: Graph) -> OpenCLExecutable:
            tuned = with_tuned_family(self.context.tunings, nodes, target)
            return OpenCLExecutable(self.context, nodes, tuned, self._workers, weights)

        return SegmentedExecutable(self.context, graph, executable) if is_segmented else executable(graph)

    def close(self) -> None:
        self._workers.close()
        self.context.close()
