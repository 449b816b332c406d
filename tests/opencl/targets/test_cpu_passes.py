"""A CPU's own lowerings and passes: Winograd, tile fusion, one-hot matmuls and Gather pushdown."""

import numpy as np
import pytest

import clinfer
from clinfer_server import Sketch
from tests.opencl.harness import noise, prepare, with_target
from tests.opencl.targets.test_cpu_kernels import check, cpu  # noqa: F401


@pytest.fixture
def one_core(cpu):  # noqa: F811
    """Whether tile fusion applies depends on the number of cores."""
    return with_target(cpu, compute_units=1)


def test_winograd_takes_other_windows_than_3x3(one_core):
    g = clinfer.Graph(opset=21)
    line, image = g.input("line", (2, 48, 203)), g.input("image", (1, 48, 21, 19))
    results = [
        g.op("Conv", line, noise(64, 48, 5), noise(64), pads=[2, 1]),
        g.op("Conv", image, noise(64, 48, 5, 5), pads=[2] * 4),
        g.op("Conv", image, noise(64, 48, 1, 7), pads=[0, 3, 0, 3], strides=[2, 1]),
        g.op("Conv", image, noise(64, 48, 3, 3)),
    ]
    used = check(
        one_core, g, results, {"line": noise(2, 48, 203), "image": noise(1, 48, 21, 19)}, tolerance=3e-5
    )
    assert {"winograd 4", "winograd 2x2", "winograd 4x4"} <= set(used)


def test_winograd_grows_the_weights_by_less_than_half(one_core):
    g = clinfer.Graph(opset=21)
    x = g.input("x", (1, 256, 32, 32))
    for seed in range(4):
        x = g.op("Conv", x, noise(256, 256, 3, 3, seed=seed), pads=[1] * 4)
    with prepare(one_core, g.to_onnx({"y": x})) as executable:
        assert executable.describe([noise(1, 256, 32, 32)]).weight_bytes < 1.5 * 4 * 256 * 256 * 9 * 4


def test_kernels_with_large_intermediates_are_fused_by_tiles(one_core):
    g = clinfer.Graph(opset=21)
    x = g.input("x", (2, 48, 60, 24))
    image = g.op("Transpose", x, perm=[0, 3, 1, 2])
    spread = g.relu(g.op("Conv", image, noise(24, 1, 3, 3), group=24, pads=[1] * 4))
    mixed = g.op("Conv", spread, noise(48, 24, 1, 1))
    q, k, v = (g.input(name, (1, 6, 150, 32)) for name in "qkv")
    scores = g.op("MatMul", q, g.op("Transpose", k, perm=[0, 1, 3, 2]))
    results = [g.op("MatMul", g.softmax(scores), v), g.op("Conv", mixed, noise(48, 48, 3, 3), pads=[1] * 4)]
    feeds = {"x": noise(2, 48, 60, 24)} | {name: noise(1, 6, 150, 32, seed=ord(name)) for name in "qkv"}
    used = check(one_core, g, results, feeds, tolerance=3e-5, flash_attention=False)
    assert sorted(used) == ["pack + direct + rows", "window + direct", "winograd 4x4"]


def test_a_tiled_intermediate_that_is_also_an_output_is_stored_whole(one_core):
    g = clinfer.Graph(opset=21)
    hidden = g.relu(g.op("MatMul", g.input("x", (1200, 20)), noise(20, 100)))
    results = [hidden, g.op("MatMul", hidden, noise(100, 7))]
    assert len(check(one_core, g, results, {"x": noise(1200, 20)})) == 1


@pytest.mark.parametrize("corner", [1, np.inf])
def test_a_one_hot_matmul_is_a_gather_unless_a_weight_is_infinite(one_core, corner):
    g, table = clinfer.Graph(opset=21), noise(9, 20)
    table[0, 0] = corner
    hot = g.op("Cast", g.op("Equal", g.input("x", (5, 1), np.int32), np.arange(9, dtype=np.int32)), to=1)
    feeds = {"x": np.int32([[3], [-1], [8], [9], [0]])}
    assert ("direct" in check(one_core, g, [g.op("MatMul", hot, table)], feeds)) == np.isinf(corner)


def test_a_transposed_convolution_without_overlap_is_one_kernel(one_core):
    g = clinfer.Graph(opset=21)
    x = g.input("x", (2, 8, 5, 7))
    y = g.relu(g.op("ConvTranspose", x, noise(8, 6, 2, 3), noise(12), strides=[2, 3], group=2))
    assert check(one_core, g, [y], {"x": noise(2, 8, 5, 7)}) == ["direct"]


@pytest.mark.parametrize(("row", "is_pruned"), [(0, True), ([-1], True), (2, False)])
def test_only_the_picked_row_of_a_sequence_is_computed(one_core, row, is_pruned):
    g = clinfer.Graph(opset=21)
    x = g.op("MatMul", g.input("x", (2, 9, 16)), noise(16, 16)) + noise(1, 16)
    hidden = g.op("Gelu", g.op("MatMul", g.op("LayerNormalization", x, noise(16)), noise(16, 32)))
    y = g.op("Gather", g.op("MatMul", hidden, noise(32, 16)) + x, np.int64(row), axis=1)
    feeds = {"x": noise(2, 9, 16)}
    check(one_core, g, [y], feeds)
    with prepare(one_core, g.to_onnx({"y": y})) as executable:
        flops = sum(workload.flops for workload in executable.describe([feeds["x"]]).workloads)
    assert (flops < 2 * 2 * 9 * 16 * 32) == is_pruned


def test_tile_fusion_does_not_let_a_second_matmul_into_a_sketch():
    g = clinfer.Graph(opset=21)
    sketch = Sketch(g)
    hidden = sketch.add(g.op("MatMul", g.input("x", (4800, 20)), noise(20, 100)))
    assert "one anchor" in sketch.check(g.op("MatMul", hidden, noise(100, 32)))
