"""The table of shared generators, by the class of the anchor or its nearest base."""

from collections.abc import Callable, Mapping
from typing import TypeAlias, TypeVar

from clinfer_server.backends.opencl.compiler.codegen.kernel import Grid
from clinfer_server.backends.opencl.compiler.codegen.kernel_writer import KernelWriter
from clinfer_server.backends.opencl.compiler.codegen.maps import write_map
from clinfer_server.backends.opencl.compiler.codegen.ragged import write_ragged, write_ragged_update
from clinfer_server.backends.opencl.compiler.codegen.row_reduction import write_rows
from clinfer_server.backends.opencl.compiler.codegen.updates import write_update
from clinfer_server.backends.opencl.compiler.codegen.window_reduction import write_window
from clinfer_server.backends.opencl.compiler.ir.ragged import RaggedReduce, RaggedUpdate
from clinfer_server.backends.opencl.compiler.ir.tensor import Map, Reduce, Tensor, Update, WindowReduce

W = TypeVar("W", bound=KernelWriter)
Generators: TypeAlias = Mapping[type[Tensor], Callable[[W, int], Grid]]
"""A generator writes a kernel's body in the variant of that number, and says how it is launched."""

SHARED: Generators[KernelWriter] = {
    Map: write_map,
    RaggedReduce: write_ragged,
    RaggedUpdate: write_ragged_update,
    Reduce: write_rows,
    Update: write_update,
    WindowReduce: write_window,
}
"""A target adds or replaces some."""


def write_body(writer: W, variant: int, own: Generators[W]) -> Grid:
    sketch = writer.spec.sketch
    kind = Reduce if type(sketch.anchor) is Map and sketch.accumulations else type(sketch.anchor)
    generators: Generators[W] = {**SHARED, **own}
    return next(generators[each] for each in kind.__mro__ if each in generators)(writer, variant)
