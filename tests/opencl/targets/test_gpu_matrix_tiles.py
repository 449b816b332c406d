"""A GPU with matrix instructions needs only a tiling and an inner tile. Here `dot` is the instruction."""

import itertools

import pytest

import clinfer
from clinfer_server.backends.opencl.targets.gpu.inner_tile import Accumulators, InnerTile
from clinfer_server.backends.opencl.targets.gpu.target import GpuTarget
from clinfer_server.backends.opencl.targets.gpu.tilings import Tiling
from tests.opencl.harness import assert_close, noise, prepare, run, with_target


class DotTiling(Tiling):
    """Subgroups of 16, and float16 only."""

    SUBGROUP_SIZE = 16

    @classmethod
    def candidates(cls, element_bytes):
        if element_bytes == 2:
            yield cls(32, 16, 16, 8, splits=1, k_blocks=1, stages=2)

    def label(self, element_bytes):
        return "dot"


class DotTile(InnerTile):
    """A work-item has one row of its subgroup's tile."""

    def __init__(self, writer, tiling, staging):
        super().__init__(writer, tiling, staging)
        self.names = [writer.let("float", "0") for _ in range(tiling.subgroup_columns)]

    def multiply(self):
        for (column, name), chunk, part in itertools.product(enumerate(self.names), range(4), (0, 1)):
            left = "left + " + self.tiling.left.at("subgroup_row + lane", "subgroup_chunk", 0, chunk)
            right = "right + " + self.tiling.right.at("subgroup_column", "subgroup_chunk", column, chunk)
            a, b = (f"vload_half4({part}, (local const half*)({pointer}))" for pointer in (left, right))
            self.writer.line(f"{name} += dot({a}, {b});")

    def accumulators(self):
        return (Accumulators("lane", str(column), [name]) for column, name in enumerate(self.names))


class DotTarget(GpuTarget):
    matrix_tiles = {DotTiling: DotTile}  # noqa: RUF012


@pytest.mark.parametrize(("precision", "label"), [("fp16", "dot"), ("fp32", "portable")])
def test_a_new_inner_tile_takes_the_types_that_it_has_tilings_for(portable, precision, label):
    backend = with_target(portable, DotTarget(portable.target.hardware, costs=portable.target.costs))
    x, weights, graph = noise(45, 100), noise(100, 21), clinfer.Graph()
    graph.output("y", graph.input("x", x.shape) @ weights)
    with prepare(backend, graph.to_onnx(), precision=precision) as executable:
        assert executable.describe([x]).workloads[-1].method.split(", ")[1] == label
        assert_close(run(executable, {"x": x}), {"y": x @ weights}, 2e-3)
